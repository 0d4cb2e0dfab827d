//! What a dispatcher keeps for as long as its process lives.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use secrecy::SecretString;
use stoker_common::config::Config;
use stoker_common::document::{Invalid, ensure};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::dispatcher::Options;
use crate::api::{self, Gateway, Reloader};
use crate::clients::nats;
use crate::executor::local::WorkerProgram;
use crate::failover::jetstream::Commits;
use crate::failover::{Leader, Snapshots, Standby};
use crate::storage::{self, Files, Objects};
use crate::store::{DataDir, Store, Vault};
use crate::util::{Error, tls};

pub(crate) struct Host {
    /// Where it can be reached from this machine.
    pub(crate) url: String,
    pub(crate) address: SocketAddr,
    /// Where other dispatchers reach it.
    advertised: SocketAddr,
    pub(crate) token: SecretString,
    pub(crate) worker: WorkerProgram,
    pub(crate) store: Arc<Store>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) objects: Objects,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) identity: Option<Arc<tls::Identity>>,
    pub(crate) reloader: Reloader,
    _tasks: JoinSet<()>,
    /// Last, so that its lock outlasts the store.
    pub(crate) data_dir: DataDir,
}

impl Host {
    /// Listens from now on, and holds requests until the gateway is opened.
    pub(crate) async fn open(options: &Options, reloader: Reloader) -> Result<Self, Error> {
        let Options { config, listen, advertise, token, .. } = options;
        let has_failover = config.failover.is_some();
        let same = "needs every dispatcher to have the same admin token; set STOKER_TOKEN";
        ensure(!has_failover || token.is_some(), "failover", same)?;
        let is_named = !has_failover || !advertise.unwrap_or(*listen).ip().is_unspecified();
        let name =
            "needs the address at which the other dispatchers reach this one; pass --advertise";
        ensure(is_named, "failover", name)?;

        let mut data_dir = DataDir::open(&options.data_dir).await?;
        data_dir.checkpoints = options.checkpoints.clone().unwrap_or(data_dir.checkpoints);
        data_dir.packages = options.packages.clone().unwrap_or(data_dir.packages);
        let listener = TcpListener::bind(listen).await.map_err(Error::when(format!(
            "cannot listen on {listen}; choose another address with --listen"
        )))?;
        let address =
            listener.local_addr().map_err(Error::when("cannot read the listening address"))?;
        let url = match (&config.tls, config.worker_urls().next()) {
            (None, _) => format!("http://{}", reachable(address)),
            // The certificate is more likely to have that name than this address.
            (Some(_), Some(url)) => url.to_owned(),
            (Some(_), None) => format!("https://{}", reachable(address)),
        };
        let token = token.clone().map_or_else(|| data_dir.admin_token(), Ok)?;
        let identity = config.tls.as_ref().map(tls::Identity::load).transpose()?.map(Arc::new);

        let store = Arc::new(data_dir.open_store(has_failover)?);
        let meta = store.meta()?;
        let key = data_dir.encryption_key(config.encryption_key.as_ref(), meta.is_none())?;
        let vault = Arc::new(Vault::new(&key)?);
        vault.verify_key(meta)?;
        let objects = storage::open(&config.storage, &data_dir.objects()).await?;

        let (gateway, mut tasks) = (Gateway::new(has_failover), JoinSet::new());
        let acceptor = identity.clone().map(tls::Identity::acceptor);
        tasks.spawn(api::serve(listener, acceptor, gateway.clone().router()));
        identity.iter().for_each(|it| drop(tasks.spawn(it.clone().follow_renewals())));
        Ok(Self {
            url,
            address,
            advertised: advertise.unwrap_or(address),
            token,
            worker: options.worker.clone(),
            store,
            vault,
            objects,
            gateway,
            identity,
            reloader,
            _tasks: tasks,
            data_dir,
        })
    }

    pub(crate) fn as_leader(&self) -> Leader {
        let certificate = self.identity.as_ref().and_then(|it| it.fingerprint());
        Leader { address: self.advertised, certificate, admin: Some(self.vault.mark(&self.token)) }
    }
}

/// `None` without failover. It contacts nothing.
pub(crate) fn standby(
    config: &Config,
    (store, vault): (&Arc<Store>, &Arc<Vault>),
    objects: &Objects,
    scratch: &std::path::Path,
) -> Result<Option<Standby>, Invalid> {
    let Some((settings, nats)) = config.failover.zip(config.nats.as_ref()) else { return Ok(None) };
    let files = Arc::new(Files::new(objects.clone(), config.storage.clone()));
    Ok(Some(Standby {
        settings,
        stream: Commits::new(nats::Settings::resolve(nats)?, settings.stream_replicas),
        store: store.clone(),
        vault: vault.clone(),
        snapshots: Snapshots { files, scratch: scratch.to_owned() },
    }))
}

/// Refuses a new config that differs in what a host is made from.
pub(crate) fn require_same(old: &Config, new: &Config) -> Result<(), Invalid> {
    [
        ("encryption_key", old.encryption_key == new.encryption_key),
        ("failover", old.failover == new.failover),
        ("nats", old.failover.is_none() || old.nats == new.nats),
        ("storage.path", old.storage.path == new.storage.path),
        ("storage.s3", old.storage.s3 == new.storage.s3),
        ("tls", old.tls.is_some() == new.tls.is_some()),
    ]
    .into_iter()
    .try_for_each(|(field, is_same)| ensure(is_same, field, "has changed, which takes a restart"))
}

/// A wildcard address can be listened on, but not connected to.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
