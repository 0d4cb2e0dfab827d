//! Executors run attempts on nodes.
//!
//! The seam is two channels. An executor is a task that takes the planner's effects from its
//! [`Orders`], and tells the engine what it sees of nodes and attempts. It decides nothing, and
//! holds no state that it could not find again after a restart.

pub(crate) mod kubernetes;
pub(crate) mod local;

use std::sync::Arc;

use stoker_common::AttemptId;
use stoker_common::config::{Config, ExecutorKind};
use stoker_common::document::Invalid;
use stoker_planner::{Effect, Input, Status};
use tokio::sync::mpsc;

use crate::engine::Handle;
use crate::vault::Vault;

/// One batch of effects for each commit. The first batch, which may be empty, names every attempt
/// that is live, so whatever else an executor finds of its own is left over and can be removed.
pub(crate) type Orders = mpsc::UnboundedReceiver<Vec<Effect>>;

/// What every executor is given.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) config: Arc<Config>,
    pub(crate) engine: Handle,
    pub(crate) vault: Arc<Vault>,
}

impl Link {
    async fn observe(&self, attempt: AttemptId, status: Status) {
        self.engine.tell(Input::Observed { attempt, status }).await;
    }
}

/// Checks the parts of a config that only an executor understands. It contacts nothing.
pub fn check(config: &Config) -> Result<(), Invalid> {
    let mut on_kubernetes = config.pools_on(ExecutorKind::Kubernetes);
    on_kubernetes.try_for_each(|(name, pool)| kubernetes::check_template(name, pool))
}

/// Makes every pool local. Routing stays as it is, and nothing costs anything.
pub fn run_locally(config: &mut Config) {
    for pool in config.pools.values_mut() {
        (pool.executor, pool.price) = (ExecutorKind::Local, None);
    }
}
