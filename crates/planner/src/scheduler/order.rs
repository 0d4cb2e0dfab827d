//! The order in which queued jobs are considered.
//!
//! In each pool, the project that holds least goes first, and of equals the one that has gone
//! longest without a start. Within a project it is [`Rank`]. In a pool that preempts, priority
//! comes before all that, or a job could be stopped for one that then did not get its room.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use stoker_common::config::Config;
use stoker_common::{Cause, PoolName, Project, Reason};

use crate::cluster::Cluster;
use crate::jobs::{Queue, Rank, SchedulingClass, Usage};
use crate::model::JobEntry;
use crate::nodes::Set;

/// The next job of each class that is still being considered.
pub(crate) struct FairShareOrder {
    /// For each pool that shares GPUs with others, all of them. They take turns as one.
    cohorts: BTreeMap<PoolName, Vec<PoolName>>,
    heads: BTreeMap<(Vec<PoolName>, Project), BTreeMap<Rank, SchedulingClass>>,
}

impl FairShareOrder {
    pub(crate) fn new(cluster: &Cluster, queue: &Queue) -> Self {
        let cohort = |pool: &PoolName| {
            let node =
                cluster.nodes.observed(cluster.nodes.names(pool, Set::Contested).first()?)?;
            Some((pool.clone(), node.pools.keys().cloned().collect()))
        };
        let cohorts = cluster.config.pools.keys().filter_map(cohort).collect();
        let mut order = Self { cohorts, heads: BTreeMap::new() };
        queue.heads().for_each(|(rank, class)| order.push(Some(rank), class.clone()));
        order
    }

    /// Takes the next job. Its class is not heard from again unless it is put back.
    pub(crate) fn pop(
        &mut self,
        config: &Config,
        usage: &Usage,
    ) -> Option<(Rank, SchedulingClass)> {
        let mut winners = BTreeMap::new();
        for (holder @ (cohort, project), heads) in &self.heads {
            let Some((&rank, class)) = heads.first_key_value() else { continue };
            let preempts = config.pools.get(&class.pool).is_some_and(|pool| pool.preempt);
            let urgency = if preempts { rank.priority } else { Reverse(0) };
            let claim = ((urgency, usage.share(cohort, project), rank), holder);
            let best = winners.entry(cohort).or_insert(claim);
            *best = claim.min(*best);
        }
        // A project's quota spans pools, so their winners go by priority and age.
        let (_, holder) = winners.into_values().min_by_key(|((.., rank), _)| *rank)?;
        self.heads.get_mut(&holder.clone())?.pop_first()
    }

    /// Puts a class back, if it has a next job.
    pub(crate) fn push(&mut self, next: Option<Rank>, class: SchedulingClass) {
        let Some(rank) = next else { return };
        let cohort = self.cohorts.get(&class.pool).cloned().unwrap_or(vec![class.pool.clone()]);
        self.heads.entry((cohort, class.project.clone())).or_default().insert(rank, class);
    }
}

/// As [`Usage::limit`]. A job that has waited long for quota or shards also has them kept for it,
/// as it would room on a node, or other jobs could pass it for ever.
pub(crate) fn hold_back(
    cluster: &Cluster,
    usage: &mut Usage,
    entry: &JobEntry,
    class: &SchedulingClass,
) -> Option<Cause> {
    let cause = usage.limit(&cluster.config, class)?;
    match cause.reason {
        Reason::GpuQuota if cluster.has_aged(entry) => usage.reserve_quota(class),
        Reason::PoolFull if cluster.has_aged(entry) => usage.reserve_shards(class),
        _ => {}
    }
    Some(cause)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{submit, with};

    #[test]
    fn the_project_that_holds_least_goes_next_unless_the_pool_preempts() {
        for (settings, expected) in [("", "abbba"), ("preempt: true", "aabbb")] {
            with(settings, &[], |cluster, step| {
                (0..2).for_each(|_| _ = submit(cluster, step, "a", "gpus: 4, priority: 1"));
                (0..3).for_each(|_| _ = submit(cluster, step, "b", "gpus: 1"));
                let (mut usage, mut seen) = (Usage::default(), String::new());
                let mut order = FairShareOrder::new(cluster, &cluster.jobs.queue);
                while let Some((rank, class)) = order.pop(step.config, &usage) {
                    seen += class.project.as_str();
                    usage.serve(&class);
                    order.push(cluster.jobs.queue.after(&class, rank), class);
                }
                assert_eq!(seen, expected);
            });
        }
    }
}
