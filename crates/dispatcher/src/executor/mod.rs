//! Executors run attempts on nodes.
//!
//! The seam is two channels. An executor is a task that takes the planner's effects from its
//! [`Orders`], and tells the engine what it sees of nodes and attempts. It decides nothing, and
//! holds no state that it could not find again after a restart.

pub(crate) mod kubernetes;
pub(crate) mod local;

use std::sync::Arc;

use stoker_common::AttemptId;
use stoker_common::config::{Config, ExecutorKind, Provider};
use stoker_common::document::Invalid;
use stoker_common::protocol::setting::{CA, OTHER_URLS, URL};
use stoker_planner::{Chore, Effect, Input, Status};
use tokio::sync::mpsc;

use crate::engine::Handle;
use crate::gitlab::Gitlab;
use crate::vault::Vault;

/// One batch for each commit. The first, which may be empty, names every attempt and task that is
/// live, so whatever else an executor finds of its own is left over and can be removed.
pub(crate) type Orders = mpsc::UnboundedReceiver<Batch>;

#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) effects: Vec<Effect>,
    /// Only an executor that uses images is given any.
    pub(crate) chores: Vec<Chore>,
}

/// How a worker finds the dispatcher.
#[derive(Clone, Default)]
pub(crate) struct Contact {
    pub(crate) url: String,
    others: Vec<String>,
    ca: Option<String>,
}

impl Contact {
    /// `None` if there is no URL.
    pub(crate) fn new<'a>(
        config: &Config,
        urls: impl IntoIterator<Item = &'a str>,
    ) -> Result<Option<Self>, Invalid> {
        let (mut urls, ca) = (urls.into_iter().map(str::to_owned), crate::tls::authority(config)?);
        Ok(urls.next().map(|url| Self { url, others: urls.collect(), ca }))
    }

    fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let others = (!self.others.is_empty()).then(|| self.others.join(","));
        let all = [(URL, Some(self.url.clone())), (OTHER_URLS, others), (CA, self.ca.clone())];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}

/// What every executor is given.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    pub(crate) engine: Handle,
    pub(crate) vault: Arc<Vault>,
    pub(crate) gitlab: Option<Arc<Gitlab>>,
}

impl Link {
    async fn observe(&self, attempt: AttemptId, status: Status) {
        self.engine.tell(Input::Observed { attempt, status }).await;
    }
}

/// Checks the parts of a config that only the planner or an executor understands. It contacts
/// nothing.
pub fn check(config: &Config) -> Result<(), Invalid> {
    stoker_planner::check_schedules(config)?;
    kubernetes::check_volumes(config)?;
    let mut on_kubernetes = config.pools_on(ExecutorKind::Kubernetes);
    on_kubernetes.try_for_each(|(name, pool)| kubernetes::check_template(name, pool))
}

/// Makes every pool local. Routing stays as it is, and nothing costs anything.
pub fn run_locally(config: &mut Config) {
    for pool in config.pools.values_mut() {
        (pool.executor, pool.price) = (ExecutorKind::Local, None);
        (pool.provider, pool.min, pool.images) = (Provider::default(), 0, None);
        (pool.checkpoints, pool.cache) = (None, None);
        (pool.on_node_start, pool.check, pool.on_node_ready) = (None, None, None);
    }
}
