//! A dispatcher's life: standing by, leading, reloading and stopping.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use secrecy::SecretString;
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::host::{self, Host};
use super::service::{self, Service};
use crate::api::Reloader;
use crate::executor::local::WorkerProgram;
use crate::failover::{Leader, Leadership, Standby};
use crate::util::{Error, tls};

/// How long requests that are under way are waited for.
const AT_SHUTDOWN: Duration = Duration::from_secs(10);
const AT_RELOAD: Duration = Duration::from_millis(500);
const FENCE_CHECK: Duration = Duration::from_millis(200);

type Reload = oneshot::Sender<Result<(), Error>>;

/// Reads the config as it is now.
pub type ConfigSource = Box<dyn Fn() -> Result<Config, Invalid> + Send + Sync>;

/// How to run a dispatcher.
pub struct Options {
    /// The operator's config, which has passed [`check`](crate::executor::check).
    pub config: Config,
    /// Where it comes from, if it can be reloaded.
    pub source: Option<ConfigSource>,
    /// Where to serve HTTP.
    pub listen: SocketAddr,
    /// Where other dispatchers reach this one, if not at `listen`.
    pub advertise: Option<SocketAddr>,
    /// Where state and logs are kept.
    pub data_dir: PathBuf,
    /// Where local jobs' checkpoints are kept, if not in `data_dir`.
    pub checkpoints: Option<PathBuf>,
    /// Where local jobs' Python environments are kept, if not in `data_dir`.
    pub packages: Option<PathBuf>,
    /// The admin token. Without one, it is kept in the data folder.
    pub token: Option<SecretString>,
    /// How local pools start a worker.
    pub worker: WorkerProgram,
}

/// A running dispatcher.
pub struct Dispatcher {
    /// Where it can be reached from this machine.
    pub url: String,
    /// The address it listens on.
    pub address: SocketAddr,
    /// The admin token.
    pub token: SecretString,
    role: Role,
    lifecycle: Lifecycle,
}

enum Role {
    Alone(Service),
    OneOfSeveral(Box<Standby>),
}

struct Lifecycle {
    host: Arc<Host>,
    config: Config,
    source: Option<ConfigSource>,
    reloads: mpsc::Receiver<Reload>,
    stopping: CancellationToken,
}

impl Dispatcher {
    /// Opens the store and starts serving. Without failover, it has adopted what is running.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let (reloader, reloads) = mpsc::channel(8);
        let host = Arc::new(Host::open(&options, Reloader(reloader)).await?);
        let Options { config, source, .. } = options;
        service::preflight(&host, &config).await?;
        host.data_dir.write_address(&host.url, tls::authority(&config)?.as_deref())?;
        let state = (&host.store, &host.vault);
        let role = match host::standby(&config, state, &host.objects, &host.data_dir.root)? {
            Some(standby) => Role::OneOfSeveral(Box::new(standby)),
            None => Role::Alone(Service::start(&host, &config, None).await?),
        };
        let (url, address, token) = (host.url.clone(), host.address, host.token.clone());
        let lifecycle =
            Lifecycle { host, config, source, reloads, stopping: CancellationToken::new() };
        Ok(Self { url, address, token, role, lifecycle })
    }

    /// It works while [`Self::run_until`] does.
    pub fn reloader(&self) -> Reloader {
        self.lifecycle.host.reloader.clone()
    }

    /// Resolves once no local worker is left. A worker tidies up after its job has ended.
    pub fn workers_gone(&self) -> impl Future<Output = ()> + use<> {
        let attempts = self.lifecycle.host.data_dir.attempts();
        async move {
            while attempts.read_dir().is_ok_and(|mut folders| folders.next().is_some()) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    }

    /// Serves until `stop` resolves or something fails. Workers are left running, to be adopted.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { role, mut lifecycle, .. } = self;
        let stopping = lifecycle.stopping.clone();
        let mut living = pin!(async {
            match role {
                Role::Alone(service) => lifecycle.serve(service, None).await,
                Role::OneOfSeveral(standby) => lifecycle.take_turns(standby.into()).await,
            }
        });
        tokio::select! {
            outcome = &mut living => return outcome,
            () = stop => stopping.cancel(),
        }
        living.await
    }
}

impl Lifecycle {
    async fn take_turns(&mut self, standby: Arc<Standby>) -> Result<(), Error> {
        while let Some(leadership) = self.stand_by(&standby).await? {
            tracing::info!(term = leadership.term, "this dispatcher leads");
            let (host, term, duties) = (self.host.clone(), leadership.clone(), standby.clone());
            let stopping = self.stopping.clone();
            tokio::spawn(async move {
                // A shutdown does not wait for NATS to come back.
                let is_stranded = async {
                    while !stopping.is_cancelled() || term.fence().is_open() {
                        tokio::time::sleep(FENCE_CHECK).await;
                    }
                };
                tokio::select! {
                    () = duties.keep(&term, || host.as_leader()) => {}
                    () = is_stranded => term.end(),
                    () = term.ended() => {}
                }
            });
            let outcome = self.lead(&leadership).await;
            leadership.resign().await;
            outcome?;
            if !self.stopping.is_cancelled() {
                tracing::warn!("another dispatcher has taken the lead");
            }
        }
        Ok(())
    }

    /// Gives the lead, unless the dispatcher is to stop first.
    async fn stand_by(&mut self, standby: &Standby) -> Result<Option<Arc<Leadership>>, Error> {
        let host = self.host.clone();
        let tell = |leader: Option<&Leader>| {
            // Its own last term's messages may be the latest.
            let other = leader.filter(|it| it.address != host.as_leader().address);
            if host.gateway.forward_to(other)
                && let Some(leader) = other
            {
                tracing::info!("standing by for the leader at {}", leader.address);
                // No refusal, because that is how the token is changed without a break.
                if leader.admin != host.as_leader().admin {
                    tracing::warn!(
                        "the leader has another STOKER_TOKEN, which stops working when this \
                         dispatcher takes over"
                    );
                }
            }
        };
        let mut waiting = pin!(standby.stand_by(&host.data_dir, || host.as_leader(), tell));
        loop {
            tokio::select! {
                biased;
                () = self.stopping.cancelled() => {
                    host.gateway.close(AT_SHUTDOWN).await;
                    return Ok(None);
                }
                leadership = &mut waiting => {
                    host.gateway.forward_to(None);
                    return leadership.map(Some);
                }
                Some(reply) = self.reloads.recv() => {
                    let outcome = self.reread().await.map(|config| self.adopt(config));
                    answer(reply, outcome);
                }
            }
        }
    }

    /// The config is read again first, because the last leader's may have been reloaded.
    async fn lead(&mut self, leadership: &Arc<Leadership>) -> Result<(), Error> {
        let newer = self.reread().await.inspect_err(log_rejection).ok();
        let (service, outcome) = self.start(newer, Some(leadership)).await?;
        let _ = outcome.inspect_err(log_rejection);
        self.serve(service, Some(leadership)).await
    }

    /// Returns when the dispatcher is to stop, or no longer leads.
    async fn serve(
        &mut self,
        mut service: Service,
        leadership: Option<&Arc<Leadership>>,
    ) -> Result<(), Error> {
        loop {
            let deposed = async {
                match leadership {
                    Some(leadership) => leadership.ended().await,
                    None => std::future::pending().await,
                }
            };
            let reply = tokio::select! {
                biased;
                () = deposed => return service.stop(&self.host, Duration::ZERO).await,
                () = self.stopping.cancelled() => return service.stop(&self.host, AT_SHUTDOWN).await,
                failure = service.failure() => {
                    if !matches!(failure, Some(Error::Hung)) {
                        service.stop(&self.host, Duration::ZERO).await?;
                    }
                    return failure.map_or(Ok(()), Err);
                }
                Some(reply) = self.reloads.recv() => reply,
            };
            let outcome;
            (service, outcome) = match self.reread().await {
                Ok(config) => {
                    service.stop(&self.host, AT_RELOAD).await?;
                    self.start(Some(config), leadership).await?
                }
                Err(error) => (service, Err(error)),
            };
            answer(reply, outcome);
        }
    }

    /// Starts with `newer` if that can be done, and else with the config that it has, and says which.
    async fn start(
        &mut self,
        newer: Option<Config>,
        leadership: Option<&Arc<Leadership>>,
    ) -> Result<(Service, Result<(), Error>), Error> {
        let mut outcome = Ok(());
        if let Some(config) = newer {
            match Service::start(&self.host, &config, leadership).await {
                Ok(service) => {
                    self.adopt(config);
                    return Ok((service, Ok(())));
                }
                Err(error) => outcome = Err(error),
            }
        }
        Ok((Service::start(&self.host, &self.config, leadership).await?, outcome))
    }

    async fn reread(&self) -> Result<Config, Error> {
        let none = || Invalid::whole("this dispatcher has no config file to read again");
        let config = self.source.as_ref().ok_or_else(none)?()?;
        host::require_same(&self.config, &config)?;
        service::preflight(&self.host, &config).await?;
        Ok(config)
    }

    /// It has passed its preflight and may be in use, so nothing here undoes it.
    fn adopt(&mut self, config: Config) {
        let Host { identity, data_dir, url, .. } = &*self.host;
        let follow = || {
            if let (Some(identity), Some(tls)) = (identity, &config.tls) {
                identity.replace(tls)?;
            }
            data_dir.write_address(url, tls::authority(&config)?.as_deref())
        };
        if let Err(error) = follow() {
            tracing::warn!("{error}");
        }
        self.config = config;
    }
}

fn answer(reply: Reload, outcome: Result<(), Error>) {
    match &outcome {
        Ok(()) => tracing::info!("the config is reloaded"),
        Err(error) => log_rejection(error),
    }
    let _ = reply.send(outcome);
}

fn log_rejection(error: &Error) {
    tracing::error!("the config is kept as it was: {error}");
}
