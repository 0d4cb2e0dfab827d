//! What each project asks of each pool at this moment, and what it has spent.

use std::collections::BTreeMap;

use stoker_common::api::Allowance;
use stoker_common::{Duration, Gpus, Needs, PoolName, Project, Reason, State, Timestamp};

use crate::billing;
use crate::model::Book;
use crate::state::PlannerState;

/// One project's unfinished jobs in one pool.
#[derive(Clone, Debug, Default)]
pub struct Load {
    /// Why each queued job waits.
    pub waiting: Vec<Reason>,
    /// The longest that one of them has waited for its next attempt.
    pub oldest_wait: Duration,
    /// How many are starting or running.
    pub running: u32,
    /// The GPUs that those hold.
    pub gpus: Gpus,
    /// How many of those GPUs have no reading, and so may be busy or not.
    pub unread_gpus: Gpus,
    /// The rest, each counted by how busy it is.
    pub used_gpus: f64,
}

impl PlannerState {
    /// How many of a project's jobs are in the queue, or wait for their parents.
    pub fn queued(&self, project: &Project) -> usize {
        self.cluster.jobs.waiting_in(project)
    }

    /// What has been spent and is not stored yet: the time of live attempts and nodes.
    pub fn unposted(&self) -> Book {
        billing::unposted(&self.cluster)
    }

    /// A project's budget, if it has one, and what it has spent of that this month.
    pub fn allowance(&self, project: &Project, now: Timestamp) -> Option<Allowance> {
        self.accounting.allowance(&self.cluster, project, now)
    }

    /// Why a project may start nothing more this month, if that is so.
    pub fn over_budget(&self, project: &Project, now: Timestamp) -> Option<String> {
        self.accounting.over_budget(&self.cluster, project, now)
    }

    /// For each pool and project that has unfinished jobs.
    pub fn loads(&self, now: Timestamp) -> BTreeMap<(PoolName, Project), Load> {
        let mut loads = BTreeMap::<_, Load>::new();
        for entry in self.cluster.jobs.all() {
            let job = &entry.job;
            let load = loads.entry((job.pool.clone(), job.project.clone())).or_default();
            if job.state == State::Queued {
                let why = job.reason.or_else(|| Some(self.wait_of(entry)?.reason));
                let since = job.attempts.last().and_then(|it| it.finished_at);
                load.waiting.push(why.unwrap_or(Reason::PoolFull));
                let since = since.or(job.unblocked_at()).unwrap_or(now);
                load.oldest_wait = load.oldest_wait.max(now.since(since));
            } else if let Some(attempt) = entry.live_attempt() {
                let gpus = Needs { gpus: attempt.resources.gpus, ..job.needs }.all_gpus();
                (load.running, load.gpus) = (load.running + 1, load.gpus + gpus);
                match job.progress.gpu.as_ref().and_then(|gpu| gpu.utilization) {
                    Some(percent) => {
                        load.used_gpus += gpus.as_f64() * f64::from(percent.min(100)) / 100.0
                    }
                    None => load.unread_gpus = load.unread_gpus + gpus,
                }
            }
        }
        loads
    }
}
