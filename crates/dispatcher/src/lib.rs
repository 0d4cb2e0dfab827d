//! The dispatcher: an engine that owns all state, and the adapters around it.
//!
//! Adapters send what has happened to the engine. It asks the planner what follows, commits that
//! with one sync, and only then replies, publishes and tells executors and providers what to do.
//!
//! This crate's Rust API is internal to Stoker and may change in any release.

mod announce;
mod api;
mod assignment;
mod data_dir;
mod doctor;
mod engine;
mod executor;
mod gitlab;
mod links;
mod metrics;
mod nats;
mod provider;
mod registry;
mod storage;
mod store;
mod vault;
mod words;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use secrecy::SecretString;
use stoker_common::config::{Config, ExecutorKind};
use stoker_common::document::Invalid;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use data_dir::{TOKEN_FILE, URL_FILE};
pub use doctor::{Finding, Verdict, examine};
pub use executor::kubernetes::check_worker_source;
pub use executor::local::WorkerProgram;
pub use executor::{check, run_locally};

use data_dir::DataDir;
use engine::{Engine, Handle};
use gitlab::Gitlab;
use storage::logs::Logs;
use storage::retention::Janitor;
use store::Store;
use vault::Vault;

/// How to run a dispatcher.
pub struct Options {
    /// The operator's config, which has passed [`check`].
    pub config: Config,
    /// Where to serve HTTP.
    pub listen: SocketAddr,
    /// Where state and logs are kept.
    pub data_dir: PathBuf,
    /// The admin token. Without one, it is kept in the data folder.
    pub token: Option<SecretString>,
    /// How local pools start a worker.
    pub worker: WorkerProgram,
}

/// Why a dispatcher could not start or had to stop.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The config cannot be used as it is.
    #[error(transparent)]
    Config(#[from] Invalid),
    /// Something it depends on failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// For `map_err`: says what was being done when the error came.
    fn when<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |error| Self::Failed(format!("{doing}: {error}"))
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// A running dispatcher.
pub struct Dispatcher {
    /// Where it can be reached from this machine.
    pub url: String,
    /// The address it listens on.
    pub address: SocketAddr,
    /// The admin token.
    pub token: SecretString,
    engine: Handle,
    logs: Arc<Logs>,
    gitlab: Option<Arc<Gitlab>>,
    engine_thread: tokio::task::JoinHandle<Result<(), store::Error>>,
    adapters: JoinSet<()>,
    _data_dir: DataDir,
}

impl Dispatcher {
    /// Opens the store, adopts what is running, and starts serving.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options { mut config, listen, data_dir, token, worker } = options;
        let data_dir = DataDir::open(&data_dir).await?;
        let listener = TcpListener::bind(listen).await.map_err(Error::when(format!(
            "cannot listen on {listen}; choose another address with --listen"
        )))?;
        let address =
            listener.local_addr().map_err(Error::when("cannot read the listening address"))?;
        let url = format!("http://{}", reachable(address));
        let token = token.map_or_else(|| data_dir.admin_token(), Ok)?;

        let store = Arc::new(Store::open(&data_dir.store())?);
        let stored_meta = store.meta()?;
        let vault = Arc::new(Vault::new(
            &data_dir.encryption_key(config.encryption_key.as_ref(), stored_meta.is_none())?,
        )?);
        let meta = vault.vouch_for(stored_meta)?;
        assignment::check_secrets(&config)?;
        let objects = storage::open(&config.storage, &data_dir.objects()).await?;
        let logs = Arc::new(Logs::new(objects.clone()));
        let files = Arc::new(storage::Files::new(objects, config.storage.clone()));
        let nats = config.nats.as_ref().map(nats::Settings::resolve).transpose()?;

        let kinds: BTreeSet<_> = config.pools.values().map(|pool| pool.executor).collect();
        let gpus = if kinds.contains(&ExecutorKind::Local) {
            executor::local::fit_to_machine(&mut config).await
        } else {
            Vec::new()
        };
        let config = Arc::new(config);
        let instance = meta.instance.clone();
        let (mut engine, handle) = Engine::new(
            config.clone(),
            store.clone(),
            vault.clone(),
            logs.clone(),
            files.clone(),
            meta,
        )?;

        let gitlab =
            Gitlab::open(&handle, (&store, &vault, &logs), &instance, data_dir.checkouts()).await?;

        let (mut adapters, mut providers) = (JoinSet::new(), Vec::new());
        for kind in kinds {
            let link = executor::Link {
                config: config.clone(),
                engine: handle.clone(),
                vault: vault.clone(),
                gitlab: gitlab.clone(),
            };
            let orders = engine.attach(kind);
            match kind {
                ExecutorKind::Local => {
                    let machine = executor::local::Machine {
                        url: url.clone(),
                        dir: data_dir.attempts(),
                        worker: worker.clone(),
                        gpus: gpus.clone(),
                    };
                    adapters.spawn(executor::local::run(link, machine, orders))
                }
                ExecutorKind::Kubernetes => {
                    let cluster =
                        executor::kubernetes::Cluster::connect(&config, instance.clone(), address)
                            .await?;
                    let cluster = Arc::new(cluster);
                    for (name, pool) in config.pools_on(kind) {
                        let task = provider::task(provider::Link {
                            name,
                            pool,
                            cluster: &cluster,
                            data_dir: &data_dir,
                            engine: handle.clone(),
                            orders: engine.attach_provider(name),
                        })?;
                        providers.extend(task);
                    }
                    adapters.spawn(executor::kubernetes::run(link, cluster, orders))
                }
            };
        }
        adapters.spawn(registry::serve(handle.clone(), engine.attach_registries()));
        let engine_thread = engine.start()?;
        providers.into_iter().for_each(|task| drop(adapters.spawn(task)));

        let state = api::Shared {
            engine: handle.clone(),
            store: store.clone(),
            logs: logs.clone(),
            vault,
            gitlab: gitlab.clone(),
            admin: vault::Password::new(&token),
            local: assignment::LocalFolders {
                checkpoints: data_dir.checkpoints(),
                caches: data_dir.caches(),
                are_temporary: worker.tethered,
            },
        };
        let checkpoints = data_dir.checkpoints();
        adapters.spawn(Janitor { files, store: store.clone(), checkpoints }.run());
        adapters.spawn(logs.clone().store_tails_regularly());
        adapters.spawn(api::serve(listener, state));
        gitlab.iter().for_each(|gitlab| drop(adapters.spawn(gitlab.clone().run())));
        if let Some(settings) = nats {
            nats::start(settings, handle.clone(), store, instance, &mut adapters).await;
        }
        data_dir.announce(&url)?;
        Ok(Self {
            url,
            address,
            token,
            engine: handle,
            logs,
            gitlab,
            engine_thread,
            adapters,
            _data_dir: data_dir,
        })
    }

    /// Serves until `stop` resolves or something fails. Workers are left running, to be adopted.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let adapter_failure = tokio::select! {
            () = stop => None,
            () = self.engine.stopped() => None,
            Some(ended) = self.adapters.join_next() => Some(ended),
        };
        if let Some(gitlab) = &self.gitlab {
            gitlab.stop_polling().await;
        }
        self.engine.shut_down().await;
        self.logs.store_tails().await;
        self.adapters.shutdown().await;
        self.engine_thread.await.map_err(Error::when("the engine failed"))??;
        match adapter_failure {
            None => Ok(()),
            Some(ended) => Err(Error::Failed(
                ended.map_or_else(|panic| panic.to_string(), |()| "an adapter stopped".to_owned()),
            )),
        }
    }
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
