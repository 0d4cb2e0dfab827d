//! Executors run attempts on nodes.
//!
//! The seam is two channels. An executor is a task that takes the planner's effects from its
//! [`Batches`], and tells the engine what it sees of nodes and attempts. It decides nothing, and
//! holds no state that it could not find again after a restart.
//!
//! Kubernetes and local pools each have a loop of their own. Any other back end is a folder that
//! implements [`polling::Backend`], and a variant of [`Remote`]. Executors use the engine's handle,
//! and know nothing of where jobs come from.

pub(crate) mod azure_batch;
pub(crate) mod checkpoints;
pub(crate) mod doctor;
mod endpoints;
mod folders;
mod isolation;
pub(crate) mod kubernetes;
pub(crate) mod local;
mod polling;
mod pool;
mod slurm;
mod tpu;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use stoker_common::config::{Config, ExecutorKind, Pool, Provider};
use stoker_common::document::Invalid;
use stoker_common::{AttemptId, Job};
use stoker_planner::{Input, Status};

pub(crate) use endpoints::Endpoints;
pub(crate) use isolation::Isolation;
pub(crate) use pool::PoolContext;

use crate::clients::registry::Login;
use crate::engine::{Batch, Batches, Handle};
use crate::failover::Fence;
use crate::store::Vault;

/// Gives the login that came with a job for the registry of an image, if one did.
pub(crate) type PullCredentials = Arc<dyn Fn(&Job, &str) -> Option<Login> + Send + Sync>;

/// What every executor is given.
#[derive(Clone)]
pub(crate) struct ExecutorContext {
    pub(crate) config: Arc<Config>,
    pub(crate) engine: Handle,
    pub(crate) vault: Arc<Vault>,
    pub(crate) fence: Fence,
    pub(crate) pull_credentials: PullCredentials,
    pub(crate) isolation: Arc<Isolation>,
}

impl ExecutorContext {
    async fn observe(&self, attempt: AttemptId, status: Status) {
        self.engine.tell(Input::Observed { attempt, status }).await;
    }
}

/// The executor of one pool on Slurm, Azure Batch or Cloud TPU.
pub(crate) enum Remote {
    Slurm(Box<slurm::Partition>),
    AzureBatch(Box<azure_batch::Tasks>),
    Tpu(Box<tpu::Machines>),
}

impl Remote {
    /// `None` for any other pool. Credentials are read now, and nothing is contacted yet.
    pub(crate) fn open(pool: PoolContext) -> Result<Option<Self>, Invalid> {
        let Pool { slurm, azure_batch, tpu, .. } = pool.settings.clone();
        Ok(match (slurm, azure_batch, tpu) {
            (Some(it), ..) => Some(Self::Slurm(slurm::Partition::new(pool, it).into())),
            (_, Some(it), _) => Some(Self::AzureBatch(azure_batch::Tasks::new(pool, &it)?.into())),
            (.., Some(it)) => Some(Self::Tpu(tpu::Machines::new(pool, it)?.into())),
            _ => None,
        })
    }

    pub(crate) fn run(self, context: ExecutorContext, batches: Batches) -> BoxFuture<'static, ()> {
        match self {
            Self::Slurm(it) => polling::run(context, *it, batches).boxed(),
            Self::AzureBatch(it) => polling::run(context, *it, batches).boxed(),
            Self::Tpu(it) => polling::run(context, *it, batches).boxed(),
        }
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
        pool.selector.clear();
        pool.gpu_sharing = None;
        (pool.checkpoints, pool.cache, pool.shared_dir) = (None, None, None);
        (pool.slurm, pool.azure_batch, pool.tpu) = (None, None, None);
        (pool.on_node_start, pool.check, pool.on_node_ready) = (None, None, None);
    }
}

#[cfg(test)]
mod tests {
    use stoker_common::document::read;
    use stoker_common::{JobId, Timestamp};
    use stoker_planner::{Planner, record, route};

    use super::*;

    #[test]
    fn a_local_job_that_comes_before_its_executor_is_up_is_told_of_no_labels() {
        let mut config: Config = read(b"{}").unwrap();
        run_locally(&mut config);
        let (spec, now) = (read(b"{model: ppo, command: x}").unwrap(), Timestamp::default());
        let (id, resolved) = (JobId::from_bits(1), route(&config, &spec).unwrap());
        let job = Box::new(record(id, "default".parse().unwrap(), &spec, resolved, now));
        let mut planner = Planner::new(config.into(), Default::default(), now);
        planner.step([Input::Submit { number: 1, job }], now);
        assert_eq!(planner.job(id).unwrap().message.unwrap(), "ci-rl has no nodes");
    }
}
