//! Read-only views of the planner. They use placement's own verdicts, so they cannot disagree with
//! it.

use std::collections::BTreeMap;

use stoker_common::api::{Explanation, NodeStatus, NodeVerdict, PoolStatus};
use stoker_common::config::Pool;
use stoker_common::{Cause, Job, JobId, PoolName, Resources, State};

use crate::queue::Class;
use crate::{Entry, Node, Planner, placement};

impl Planner {
    /// An unfinished job's record now: with its latest progress, and why it waits.
    pub fn job(&self, id: JobId) -> Option<Job> {
        let mut job = self.jobs.get(&id)?.job.clone();
        self.say_why_it_waits(&mut job);
        Some(job)
    }

    /// An unfinished job, its place in the queue, and what each node means for it.
    pub fn explain(&self, id: JobId) -> Option<Explanation> {
        let queued = self.jobs.get(&id).filter(|entry| entry.is_in_queue());
        let mut nodes = Vec::new();
        if let Some(class) = queued.map(|entry| Class::of(&entry.job))
            && let Ok(pool) = self.open_pool(&class)
        {
            nodes.extend(self.fits(&class, pool).map(|(node, fit)| NodeVerdict {
                node: node.name.clone(),
                message: fit.describe(node),
            }));
        }
        Some(Explanation {
            job: self.job(id)?,
            position: queued.map(|entry| self.queue.position(entry)),
            nodes,
        })
    }

    /// Every pool's nodes and load.
    pub fn pools(&self) -> Vec<PoolStatus> {
        let mut queued = BTreeMap::<_, usize>::new();
        for entry in self.jobs.values().filter(|entry| entry.job.state == State::Queued) {
            *queued.entry(&entry.job.pool).or_default() += 1;
        }
        let status = |(name, pool): (&PoolName, &Pool)| PoolStatus {
            name: name.clone(),
            executor: pool.executor,
            node: pool.node,
            max: pool.max,
            slots: pool.slots,
            price: pool.price,
            currency: self.config.currency.clone(),
            queued: queued.get(name).copied().unwrap_or(0),
            running: self.fleet.attempts_in(name) as usize,
            nodes: self
                .fleet
                .nodes_of(name)
                .map(|(node, obstacle)| self.node_status(pool, node, obstacle))
                .collect(),
            message: self.fleet.trouble(name).map(str::to_owned).or_else(|| {
                placement::unmatched(pool).filter(|_| self.fleet.nodes_of(name).next().is_none())
            }),
        };
        self.config.pools.iter().map(status).collect()
    }

    fn node_status(&self, pool: &Pool, node: &Node, obstacle: Option<&str>) -> NodeStatus {
        let is_small = !pool.usable().fits_in(node.allocatable);
        let small = is_small.then(|| {
            format!("is smaller than the config declares, which leaves jobs {}", pool.usable())
        });
        NodeStatus {
            name: node.name.clone(),
            ready: obstacle.is_none(),
            message: obstacle.map(str::to_owned).or(small),
            allocatable: Some(node.allocatable)
                .filter(|offer| offer.cpus != Resources::UNLIMITED.cpus),
            allocated: self.fleet.allocated(node),
            other: node.other,
        }
    }

    pub(crate) fn wait_of(&self, entry: &Entry) -> Option<Cause> {
        self.queue.wait(&Class::of(&entry.job)).filter(|_| entry.is_in_queue()).cloned()
    }

    /// The reason for waiting belongs to a whole class, so it is added on the way out, not stored.
    pub(crate) fn say_why_it_waits(&self, job: &mut Job) {
        if job.state == State::Queued && job.reason.is_none() {
            job.set_cause(self.jobs.get(&job.id).and_then(|entry| self.wait_of(entry)));
        }
    }
}
