//! Queued jobs, grouped by pool and size.
//!
//! If the first job of a class does not fit, none of it does. So placement looks at one job per
//! class, however long the queue is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use stoker_common::{Cause, Job, JobId, KindName, Needs, PoolName, RouteReason};

use crate::Entry;

/// Jobs that any node would treat alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    pub(crate) pool: PoolName,
    pub(crate) needs: Needs,
    /// The kind whose other pools they may fall back to. `None` if they name their pool.
    pub(crate) kind: Option<KindName>,
}

impl Class {
    pub(crate) fn of(job: &Job) -> Self {
        let kind = (job.route.reason != RouteReason::Pool).then(|| job.kind.clone());
        Self { pool: job.pool.clone(), needs: job.needs, kind }
    }
}

/// Sorts by priority, then age. A retried job keeps its age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: Reverse<i32>,
    number: u64,
    pub(crate) id: JobId,
}

impl Rank {
    pub(crate) fn of(entry: &Entry) -> Self {
        Self { priority: Reverse(entry.job.priority), number: entry.number, id: entry.job.id }
    }
}

#[derive(Default)]
struct Line {
    ranks: BTreeSet<Rank>,
    /// Why the last placement left these jobs here.
    wait: Option<Cause>,
}

#[derive(Default)]
pub(crate) struct Queue {
    lines: BTreeMap<Class, Line>,
}

impl Queue {
    pub(crate) fn add(&mut self, entry: &Entry) {
        self.lines.entry(Class::of(&entry.job)).or_default().ranks.insert(Rank::of(entry));
    }

    pub(crate) fn remove(&mut self, entry: &Entry) {
        if let Some(line) = self.lines.get_mut(&Class::of(&entry.job)) {
            line.ranks.remove(&Rank::of(entry));
        }
    }

    /// Drops the classes that have emptied, and returns the first job of each other.
    pub(crate) fn heads(&mut self) -> BTreeMap<Rank, Class> {
        self.lines.retain(|_, line| !line.ranks.is_empty());
        self.lines.keys().filter_map(|class| Some((self.head(class)?, class.clone()))).collect()
    }

    pub(crate) fn head(&self, class: &Class) -> Option<Rank> {
        self.lines.get(class)?.ranks.first().copied()
    }

    pub(crate) fn after(&self, class: &Class, rank: Rank) -> Option<Rank> {
        self.lines.get(class)?.ranks.range((Excluded(rank), Unbounded)).next().copied()
    }

    pub(crate) fn wait(&self, class: &Class) -> Option<&Cause> {
        self.lines.get(class)?.wait.as_ref()
    }

    pub(crate) fn set_wait(&mut self, class: &Class, wait: Cause) {
        if let Some(line) = self.lines.get_mut(class) {
            line.wait = Some(wait);
        }
    }

    /// A queued job's place in its pool, from 1.
    pub(crate) fn position(&self, entry: &Entry) -> usize {
        let ahead = self.lines.iter().filter(|(class, _)| class.pool == entry.job.pool);
        1 + ahead.map(|(_, line)| line.ranks.range(..Rank::of(entry)).count()).sum::<usize>()
    }
}
