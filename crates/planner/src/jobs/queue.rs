//! Queued jobs, grouped by pool, project and size.
//!
//! If the first job of a class does not fit, none of it does. So placement looks at one job per
//! class, however long the queue is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use stoker_common::{Cause, Job, JobId, KindName, Needs, PoolName, Project, RouteReason};

use crate::model::JobEntry;

/// Jobs that any node, and any limit, would treat alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SchedulingClass {
    pub(crate) pool: PoolName,
    pub(crate) needs: Needs,
    /// The kind whose other pools they may fall back to. `None` if they name their pool.
    pub(crate) kind: Option<KindName>,
    pub(crate) allowed_pools: Option<Vec<PoolName>>,
    pub(crate) project: Project,
    /// Their sweep, if it limits how many run at once, with that limit.
    pub(crate) sweep: Option<(JobId, u32)>,
    /// The job that has yet to build their packages.
    pub(crate) builder: Option<JobId>,
    /// The jobs and sweeps that they still need.
    pub(crate) parents: Vec<JobId>,
}

impl SchedulingClass {
    pub(crate) fn of(job: &Job) -> Self {
        let kind = (job.route.reason != RouteReason::Pool).then(|| job.kind.clone());
        let (project, sweep) = (job.project.clone(), job.sweep.zip(job.parallel));
        let (allowed_pools, builder) = (job.allowed_pools.clone(), job.awaited_builder());
        Self {
            pool: job.pool.clone(),
            needs: job.needs,
            kind,
            allowed_pools,
            project,
            sweep,
            builder,
            parents: job.awaited_parents().collect(),
        }
    }

    /// Whether they wait for nothing but room.
    pub(crate) fn may_start(&self) -> bool {
        self.builder.is_none() && self.parents.is_empty()
    }
}

/// Sorts by priority, then by whether a caller's clock is running, then by age. A retried job keeps
/// its age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) priority: Reverse<i32>,
    can_wait: bool,
    number: u64,
    pub(crate) id: JobId,
}

impl Rank {
    pub(crate) fn of(entry: &JobEntry) -> Self {
        let JobEntry { job, number, .. } = entry;
        let can_wait = !job.is_awaited();
        Self { priority: Reverse(job.priority), can_wait, number: *number, id: job.id }
    }
}

#[derive(Clone, Default)]
struct ClassQueue {
    ranks: BTreeSet<Rank>,
    /// Why the last placement left these jobs here.
    wait: Option<Cause>,
    /// The furthest job that the last reconciliation looked at, unless it went on past the end.
    reach: Option<Rank>,
}

#[derive(Clone, Default)]
pub(crate) struct Queue {
    classes: BTreeMap<SchedulingClass, ClassQueue>,
}

impl Queue {
    pub(crate) fn add(&mut self, class: &SchedulingClass, rank: Rank) {
        self.classes.entry(class.clone()).or_default().ranks.insert(rank);
    }

    pub(crate) fn remove(&mut self, class: &SchedulingClass, rank: Rank) {
        self.classes.get_mut(class).map(|queue| queue.ranks.remove(&rank));
    }

    /// The first job of each class.
    pub(crate) fn heads(&self) -> impl Iterator<Item = (Rank, &SchedulingClass)> {
        self.classes.iter().filter_map(|(class, queue)| Some((*queue.ranks.first()?, class)))
    }

    /// A copy that has only one pool's classes, less those that wait for parents.
    pub(crate) fn of_pool(&self, pool: &PoolName) -> Self {
        let own = self
            .classes
            .iter()
            .filter(|(class, _)| class.pool == *pool && class.parents.is_empty());
        Self { classes: own.map(|(class, queue)| (class.clone(), queue.clone())).collect() }
    }

    pub(crate) fn after(&self, class: &SchedulingClass, rank: Rank) -> Option<Rank> {
        self.classes.get(class)?.ranks.range((Excluded(rank), Unbounded)).next().copied()
    }

    /// Drops the classes that have emptied, and forgets how far the others were looked at.
    pub(crate) fn rewind(&mut self) {
        self.classes.retain(|_, queue| {
            queue.reach = queue.ranks.first().copied();
            queue.reach.is_some()
        });
    }

    /// As [`after`](Self::after), and notes that the job is being looked at.
    pub(crate) fn advance(&mut self, class: &SchedulingClass, rank: Rank) -> Option<Rank> {
        let next = self.after(class, rank);
        let reach = &mut self.classes.get_mut(class)?.reach;
        *reach = reach.zip(next).map(|(reach, next)| reach.max(next));
        next
    }

    /// Whether a job stands behind all that were looked at, where it changes nothing.
    pub(crate) fn hides(&self, class: &SchedulingClass, rank: Rank) -> bool {
        self.classes.get(class).and_then(|queue| queue.reach).is_some_and(|reach| reach < rank)
    }

    pub(crate) fn is_alone(&self, class: &SchedulingClass) -> bool {
        self.classes.get(class).is_some_and(|queue| queue.ranks.len() == 1)
    }

    pub(crate) fn wait(&self, class: &SchedulingClass) -> Option<&Cause> {
        self.classes.get(class)?.wait.as_ref()
    }

    pub(crate) fn set_wait(&mut self, class: &SchedulingClass, wait: Cause) {
        if let Some(queue) = self.classes.get_mut(class) {
            queue.wait = Some(wait);
        }
    }

    /// Notes that the class's first job has been looked at, and must wait.
    pub(crate) fn park(&mut self, class: &SchedulingClass, wait: Cause) {
        if let Some(queue) = self.classes.get_mut(class) {
            (queue.wait, queue.reach) = (Some(wait), queue.ranks.first().copied());
        }
    }
}
