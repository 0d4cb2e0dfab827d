//! The engine and its adapters, for one config and one term as leader.
//!
//! A restart, a reload and a takeover all start one of these, which adopts whatever is running.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use stoker_common::config::{Config, ExecutorKind};
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};

use super::backends::Backends;
use super::host::Host;
use super::{restore, retention};
use crate::admission::Admission;
use crate::api::{self, assignment};
use crate::clients::nats::Settings;
use crate::clients::registry::Registries;
use crate::credentials::{Keyring, Links, Revocations};
use crate::engine::{Engine, EngineError, Handle, Message};
use crate::executor::{self, ExecutorContext, Isolation, Remote};
use crate::failover::{Fence, Leadership};
use crate::gitlab::{self, Gitlab};
use crate::metrics::{self, Metrics};
use crate::notify::{self, Notifier};
use crate::search::Search;
use crate::storage::Files;
use crate::storage::logs::Logs;
use crate::storage::packages::Catalogs;
use crate::storage::retention::Janitor;
use crate::util::{Error, tls};
use crate::{nats, provider};

/// How long the ends of logs are given to be stored. Their workers still have them.
const TAIL_PATIENCE: Duration = Duration::from_secs(5);
/// A leader whose engine has not answered for this many seconds makes way for a standby.
const HUNG_SECONDS: u32 = 60;
/// How many workdirs are read at once to find their `packages`.
const WORKDIR_READERS: usize = 2;

pub(crate) struct Service {
    engine: Handle,
    fence: Fence,
    has_failover: bool,
    logs: Arc<Logs>,
    gitlab: Option<Arc<Gitlab>>,
    engine_thread: JoinHandle<Result<(), EngineError>>,
    adapters: JoinSet<()>,
}

/// Reads every secret and credential that a config names, and contacts nothing. So a mistake is
/// found before a working service is stopped, and before a standby is needed.
pub(crate) async fn preflight(host: &Host, config: &Config) -> Result<(), Error> {
    assignment::check_secrets(config)?;
    notify::check_secrets(config)?;
    metrics::token(config)?;
    config.nats.iter().try_for_each(|it| Settings::resolve(it).map(drop))?;
    config.gitlab.iter().try_for_each(gitlab::check_secrets)?;
    let identity = config.tls.as_ref().map(tls::Identity::load).transpose()?;
    if let Some(misfit) = identity.and_then(|it| it.misfit(config)) {
        tracing::warn!("{misfit}; unless a proxy answers there, no job can start");
    }
    tls::authority(config)?;
    let shared = Arc::new(config.clone());
    Registries::new(shared.clone(), None)?;
    for pool in Backends::open(host, &shared, "").await?.pools {
        Remote::open(pool)?;
    }
    Isolation::new(shared, host.worker.clone(), (&host.store, &host.data_dir))?.check().await?;
    Ok(provider::check(config)?)
}

impl Service {
    pub(crate) async fn start(
        host: &Host,
        config: &Config,
        leadership: Option<&Arc<Leadership>>,
    ) -> Result<Self, Error> {
        let (Host { store, vault, data_dir, .. }, mut config) = (host, config.clone());
        let has_local = config.pools_on(ExecutorKind::Local).next().is_some();
        let gpus = match has_local {
            true => executor::local::fit_to_machine(&mut config).await,
            false => Vec::new(),
        };
        let config = Arc::new(config);
        let logs = Arc::new(Logs::new(host.objects.clone(), config.storage.max_log));
        let files = Arc::new(Files::new(host.objects.clone(), config.storage.clone()));
        let metrics = Arc::new(Metrics::new(&config));
        let fence = leadership.map(|it| it.fence()).unwrap_or_default();

        let (state, outputs) = ((store.clone(), vault.clone()), (logs.clone(), metrics.clone()));
        // Reading a long queue back must not hold a heartbeat up.
        let making = (config.clone(), leadership.cloned());
        let making =
            tokio::task::spawn_blocking(|| Engine::new(making.0, state, outputs, making.1));
        let (mut engine, handle) = making.await.map_err(Error::when("the engine failed"))??;
        engine.core.recall(restore::attempts_since(store, &files).await?);
        let instance = engine.core.meta().instance.clone();

        let admission = Arc::new(Admission {
            config: config.clone(),
            registries: Registries::new(config.clone(), Some(store.clone()))?,
            files: files.clone(),
            store: store.clone(),
            catalogs: Catalogs::new(host.objects.clone(), &data_dir.packages)
                .map_err(|it| Error::Failed(it.detail))?,
            engine: handle.clone(),
            scratch: data_dir.root.clone(),
            readers: Semaphore::new(WORKDIR_READERS),
        });
        let revocations = Revocations::open(data_dir, config.failover.is_some())
            .map_err(Error::when("cannot keep a log of revoked tokens in the data folder"))?;
        let keyring =
            Keyring::load(handle.clone(), (store, vault.clone()), &host.token, revocations);
        let keyring = Arc::new(keyring?);
        let links = Arc::new(Links::load(config.clone(), store, keyring.clone())?);
        let (state, folder) = ((store, vault, &logs), data_dir.checkouts());
        let gitlab = Gitlab::open(&admission, state, &links, &metrics, &instance, folder).await?;
        let nats = config.nats.as_ref().map(Settings::resolve).transpose()?;

        let isolation =
            Arc::new(Isolation::new(config.clone(), host.worker.clone(), (store, data_dir))?);
        let logins = gitlab.clone();
        let context = ExecutorContext {
            isolation: isolation.clone(),
            config: config.clone(),
            engine: handle.clone(),
            vault: vault.clone(),
            fence: fence.clone(),
            pull_credentials: Arc::new(move |job, image| {
                logins.as_ref()?.accepted(job)?.login(image)
            }),
        };
        let backends = Backends::open(host, &config, &instance).await?;
        let mut tasks = backends.tasks(host, &mut engine, &context, &metrics, gpus)?;
        tasks.push(admission.clone().resolve_tags(engine.effects.attach_registries()).boxed());
        let (store, checkpoints) = (store.clone(), data_dir.checkpoints.clone());
        let folder = config.storage.path.clone().unwrap_or_else(|| data_dir.objects());
        let folder = config.storage.s3.is_none().then_some(folder);
        let janitor = Janitor { files: files.clone(), store: store.clone(), checkpoints, folder };
        tasks.push(retention::run(admission.clone(), janitor).boxed());
        let notifier = Notifier {
            config: config.clone(),
            engine: handle.clone(),
            store: store.clone(),
            links: links.clone(),
        };
        tasks.push(notifier.run().boxed());
        tasks.extend(gitlab.clone().map(|gitlab| gitlab.run(fence.clone()).boxed()));

        let engine_thread = engine.start().await;
        let mut adapters = JoinSet::new();
        tasks.into_iter().for_each(|task| drop(adapters.spawn(fence.clone().guard(task))));
        adapters.spawn(logs.clone().store_tails_regularly());
        let search = Arc::new(Search::new(store.clone()));
        adapters.spawn(search.clone().follow(handle.last_event.clone()));
        let shared = api::Shared {
            search,
            config: config.clone(),
            admission: admission.clone(),
            metrics: metrics.clone(),
            files,
            sessions: Arc::default(),
            engine: handle.clone(),
            store: store.clone(),
            logs: logs.clone(),
            vault: vault.clone(),
            gitlab: gitlab.clone(),
            isolation,
            keyring,
            links,
            throttle: api::Throttle::new(config.limits.requests_per_second),
            reloader: host.reloader.clone(),
            scratch: data_dir.root.clone(),
        };
        host.gateway.open(api::router(shared), fence.clone());
        if let Some(settings) = nats {
            nats::start(settings, admission, (store, metrics), fence.clone(), &mut adapters).await;
        }
        let has_failover = config.failover.is_some();
        Ok(Self { engine: handle, fence, has_failover, logs, gitlab, engine_thread, adapters })
    }

    /// Returns when the engine has stopped, or with why the service must be.
    pub(crate) async fn failure(&mut self) -> Option<Error> {
        tokio::select! {
            biased;
            () = self.engine.stopped() => None,
            Some(ended) = self.adapters.join_next() => Some(Error::Failed(
                ended.map_or_else(|panic| panic.to_string(), |()| "an adapter stopped".to_owned()),
            )),
            () = hangs(&self.engine, &self.fence), if self.has_failover => Some(Error::Hung),
        }
    }

    /// Workers are left running, to be adopted. Requests that are under way get `patience`.
    pub(crate) async fn stop(mut self, host: &Host, patience: Duration) -> Result<(), Error> {
        if let Some(gitlab) = self.gitlab.as_ref().filter(|_| self.fence.is_open()) {
            gitlab.stop_polling().await;
        }
        host.gateway.close(patience).await;
        self.engine.send(Message::ShutDown).await;
        let ended = self.engine_thread.await;
        self.adapters.shutdown().await;
        match ended.map_err(Error::when("the engine failed"))? {
            Ok(()) => drop(tokio::time::timeout(TAIL_PATIENCE, self.logs.store_tails()).await),
            Err(EngineError::Deposed) => {}
            Err(EngineError::Store(error)) => return Err(error.into()),
        }
        Ok(())
    }
}

/// Time in which it may be waiting for NATS does not count.
async fn hangs(engine: &Handle, fence: &Fence) {
    loop {
        let silence = async {
            for _ in 0..HUNG_SECONDS {
                tokio::time::sleep(Duration::from_secs(1)).await;
                fence.pass().await;
            }
        };
        tokio::select! {
            () = silence => return,
            _ = engine.ask(None, |_| ()) => tokio::time::sleep(Duration::from_secs(5)).await,
        }
    }
}
