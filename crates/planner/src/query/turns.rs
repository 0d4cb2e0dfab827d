//! Unfinished jobs, in the order that they are served.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::{Job, State};

use crate::jobs::Rank;
use crate::scheduler::FairShareOrder;
use crate::state::PlannerState;

impl PlannerState {
    /// One job of each unfinished submission. First are those that have a node, then those that wait
    /// for their turn, and last those that a limit or another job holds back.
    pub fn in_turn(&self) -> Vec<&Job> {
        let (cluster, mut turns) = (&self.cluster, BTreeMap::new());
        for pool in cluster.config.pools.keys() {
            let (queue, mut usage) = (cluster.jobs.queue.of_pool(pool), cluster.jobs.usage.clone());
            let (mut order, mut turn) = (FairShareOrder::new(cluster, &queue), 0);
            while let Some((rank, class)) = order.pop(&cluster.config, &usage) {
                if usage.limit(&cluster.config, &class).is_none() {
                    turn += 1;
                    turns.insert(rank.id, turn);
                    usage.serve(&class);
                    order.push(queue.after(&class, rank), class);
                }
            }
        }
        let mut entries = Vec::from_iter(cluster.jobs.all());
        entries.sort_by_cached_key(|entry| match entry.job.state {
            State::Queued => (*turns.get(&entry.job.id).unwrap_or(&usize::MAX), Rank::of(entry)),
            _ => (0, Rank::of(entry)),
        });
        let mut seen = BTreeSet::new();
        entries.into_iter().map(|it| &it.job).filter(|job| seen.insert(job.whole())).collect()
    }
}
