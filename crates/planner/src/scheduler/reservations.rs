//! Room that is kept for queued jobs. Each round of placement works it out anew.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::{Job, JobId};

use crate::model::{Allocation, Holding};

/// Room on some nodes that jobs further back in the queue may not take.
#[derive(Clone, Debug)]
pub(crate) struct Reservation {
    pub(crate) job: JobId,
    pub(crate) priority: i32,
    pub(crate) takes: Allocation,
    /// All that the job needs will be there as soon as the attempts that are stopping have ended.
    pub(crate) is_imminent: bool,
}

impl Reservation {
    pub(crate) fn new(job: &Job, parts: BTreeMap<String, Holding>, is_imminent: bool) -> Self {
        let takes = Allocation { pool: job.pool.clone(), parts };
        Self { job: job.id, priority: job.priority, takes, is_imminent }
    }
}

/// A job has at most one.
#[derive(Clone, Default)]
pub(crate) struct Reservations {
    by_job: BTreeMap<JobId, Reservation>,
    /// The jobs that have room on each node, and what that adds up to.
    by_node: BTreeMap<String, (BTreeSet<JobId>, Holding)>,
}

impl Reservations {
    pub(crate) fn add(&mut self, new: Reservation) {
        for (node, part) in self.by_job.remove(&new.job).into_iter().flat_map(|it| it.takes.parts) {
            let (jobs, total) = self.by_node.entry(node).or_default();
            jobs.remove(&new.job);
            *total -= &part;
        }
        for (node, part) in &new.takes.parts {
            let (jobs, total) = self.by_node.entry(node.clone()).or_default();
            jobs.insert(new.job);
            *total += part;
        }
        self.by_job.insert(new.job, new);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }

    pub(crate) fn of(&self, job: JobId) -> Option<&Reservation> {
        self.by_job.get(&job)
    }

    pub(crate) fn imminent(&self, job: JobId) -> Option<&Reservation> {
        self.of(job).filter(|it| it.is_imminent)
    }

    pub(crate) fn on(&self, node: &str) -> impl Iterator<Item = &Reservation> + use<'_> {
        self.by_node.get(node).into_iter().flat_map(|it| &it.0).filter_map(|&job| self.of(job))
    }

    pub(crate) fn total_on(&self, node: &str) -> Holding {
        self.by_node.get(node).map(|(_, total)| total.clone()).unwrap_or_default()
    }
}
