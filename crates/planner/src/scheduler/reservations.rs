//! Room that is kept for queued jobs. Each round of placement works it out anew.

use std::collections::BTreeMap;

use stoker_common::{Job, JobId, PoolName};

use crate::model::Holding;

/// Room on a node that jobs further back in the queue may not take.
#[derive(Clone, Debug)]
pub(crate) struct Reservation {
    pub(crate) job: JobId,
    pub(crate) priority: i32,
    pub(crate) pool: PoolName,
    pub(crate) node: String,
    pub(crate) takes: Holding,
    /// It will be there as soon as the attempts that are stopping have ended.
    pub(crate) is_imminent: bool,
}

impl Reservation {
    pub(crate) fn new(job: &Job, node: &str, takes: Holding, is_imminent: bool) -> Self {
        let (priority, pool, node) = (job.priority, job.pool.clone(), node.to_owned());
        Self { job: job.id, priority, pool, node, takes, is_imminent }
    }
}

/// A job has at most one.
#[derive(Clone, Default)]
pub(crate) struct Reservations {
    by_node: BTreeMap<String, BTreeMap<JobId, Reservation>>,
    /// What those add up to.
    totals: BTreeMap<String, Holding>,
    nodes: BTreeMap<JobId, String>,
}

impl Reservations {
    pub(crate) fn add(&mut self, new: Reservation) {
        let earlier = self.nodes.insert(new.job, new.node.clone());
        if let Some(old) = earlier.and_then(|node| self.by_node.get_mut(&node)?.remove(&new.job)) {
            *self.totals.entry(old.node).or_default() -= &old.takes;
        }
        *self.totals.entry(new.node.clone()).or_default() += &new.takes;
        self.by_node.entry(new.node.clone()).or_default().insert(new.job, new);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn of(&self, job: JobId) -> Option<&Reservation> {
        self.by_node.get(self.nodes.get(&job)?)?.get(&job)
    }

    pub(crate) fn imminent(&self, job: JobId) -> Option<&Reservation> {
        self.of(job).filter(|it| it.is_imminent)
    }

    pub(crate) fn on(&self, node: &str) -> impl Iterator<Item = &Reservation> + use<'_> {
        self.by_node.get(node).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn total_on(&self, node: &str) -> Holding {
        self.totals.get(node).cloned().unwrap_or_default()
    }
}
