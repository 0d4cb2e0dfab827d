//! The order in which queued jobs are considered.
//!
//! In each pool, the project that holds least goes first, and of equals the one that has gone
//! longest without a start. Within a project it is priority, then age. In a pool that preempts,
//! priority comes before all that, or a job could be stopped for one that then did not get its room.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use stoker_common::config::Config;
use stoker_common::{PoolName, Project};

use crate::queue::{Class, Queue, Rank};
use crate::tally::Tally;

/// The next job of each class that is still being considered.
pub(crate) struct Turns {
    heads: BTreeMap<(PoolName, Project), BTreeMap<Rank, Class>>,
}

impl Turns {
    pub(crate) fn of(queue: &Queue) -> Self {
        let mut turns = Self { heads: BTreeMap::new() };
        queue.heads().for_each(|(rank, class)| turns.push(rank, class.clone()));
        turns
    }

    /// Takes the next job. Its class is not heard from again unless it is put back.
    pub(crate) fn next(&mut self, config: &Config, tally: &Tally) -> Option<(Rank, Class)> {
        let mut winners = BTreeMap::new();
        for (holder, heads) in &self.heads {
            let Some(&rank) = heads.keys().next() else { continue };
            let preempts = config.pools.get(&holder.0).is_some_and(|pool| pool.preempt);
            let urgency = if preempts { rank.priority } else { Reverse(0) };
            let claim = ((urgency, tally.share(holder), rank), holder);
            let best = winners.entry(&holder.0).or_insert(claim);
            *best = claim.min(*best);
        }
        // Pools can share nodes and a project's quota, so their winners have an order too.
        let (_, (_, project)) = winners.values().min()?;
        let its_own = winners.values().filter(|(_, holder)| holder.1 == *project);
        let holder = its_own.min_by_key(|((.., rank), _)| rank)?.1.clone();
        self.heads.get_mut(&holder)?.pop_first()
    }

    /// Puts the class back, with the job that follows `rank`.
    pub(crate) fn go_on(&mut self, queue: &Queue, rank: Rank, class: Class) {
        if let Some(next) = queue.after(&class, rank) {
            self.push(next, class);
        }
    }

    fn push(&mut self, rank: Rank, class: Class) {
        let holder = (class.pool.clone(), class.project.clone());
        self.heads.entry(holder).or_default().insert(rank, class);
    }
}
