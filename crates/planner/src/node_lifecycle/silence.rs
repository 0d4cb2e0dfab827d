//! Gives up on a node that has died under a job, without waiting for the job's lease.
//!
//! A node is dead when the cluster and all its workers have lost it, while the other nodes answer.
//! Its cordon comes first, because the answer shows that the dispatcher is not the one cut off. It
//! may still be running the job, so the retry waits until its machine has gone.

use std::collections::BTreeSet;

use stoker_common::config::Attempts;
use stoker_common::{Reason, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Exit, Hold, JobEntry, NodeRecord, Status, Step};
use crate::node_lifecycle::quarantine::quarantine;
use crate::nodes::Set;

/// One node may be quiet by a fault of its own, and one more for every so many that there are.
const NODES_PER_FAULT: usize = 20;

/// Tells a dead node from an outage.
#[derive(Clone, Default)]
pub(crate) struct FailureDetector {
    /// When the fault was last seen to be wider than one node. Nodes come back from that one by
    /// one, so each gets its whole time again.
    outage_at: Timestamp,
    is_outage: bool,
}

impl FailureDetector {
    /// Cordons each dead node, and takes that back if it shows life before the answer.
    pub(crate) fn watch(&mut self, cluster: &mut Cluster, step: &mut Step) {
        self.look_for_an_outage(cluster);
        let nodes = &cluster.nodes;
        let leaving = step.config.pools.keys().flat_map(|pool| nodes.names(pool, Set::Leaving));
        let suspects = nodes.silent().iter().chain(leaving).filter(|it| nodes.get(it).is_busy());
        for name in suspects.cloned().collect::<BTreeSet<_>>() {
            let exit = cluster.nodes.record(&name).and_then(|record| record.exit);
            if exit == Some(Exit::Terminating) {
                continue;
            }
            let is_dead = self.dead_at(cluster, &name).is_some_and(|time| step.poll(time));
            if is_dead != exit.is_some() {
                let cordoning = Exit::Cordoning { since: step.now };
                cluster.nodes.edit(&name, |record| record.exit = is_dead.then_some(cordoning));
            }
        }
    }

    /// The cluster has answered the cordon, from `asked`, of a node that still has attempts.
    pub(crate) fn confirm(
        &mut self,
        cluster: &mut Cluster,
        step: &mut Step,
        name: &str,
        asked: Timestamp,
    ) {
        let timeout = step.config.attempts.node_timeout;
        self.look_for_an_outage(cluster);
        // The dispatcher has been cut off, and the worker has had no time to find it again.
        if step.now.since(asked) > timeout {
            self.outage_at = step.now;
        }
        let is_dead = self.dead_at(cluster, name).is_some_and(|time| time <= step.now);
        cluster.nodes.edit(name, |record| record.exit = is_dead.then_some(Exit::Terminating));
        if !is_dead {
            return;
        }
        let is_spot = cluster.nodes.observed(name).is_some_and(|node| node.is_spot);
        let reason = if is_spot { Reason::Reclaimed } else { Reason::NodeLost };
        let why = format!("has been silent for {timeout}");
        let status = Status::Vanished(reason.because(format!("node {name} {why}")));
        let attempts = cluster.jobs_on(name).flat_map(|entry| entry.ranks_on(name));
        for attempt in attempts.collect::<Vec<_>>() {
            cluster.update_job(step, attempt.job, |job| job.observe(attempt, status.clone()));
        }
        quarantine(cluster, step, name, &why);
    }

    /// Only a node that can be released at once is worth giving up on. On any other the retry has
    /// to wait for the lease anyway, and the job may as well have that long to come back.
    fn dead_at(&self, cluster: &Cluster, name: &str) -> Option<Timestamp> {
        let entry = cluster.nodes.get(name);
        let (record, node) = entry.record.as_ref().zip(entry.observed.as_ref())?;
        let can_go = record.is_owned()
            && record.hold != Some(Hold::Paused)
            && !record.is_kept
            && node.guests == 0
            && cluster.pools.is_known(&record.pool);
        let timeout = cluster.config.attempts.node_timeout;
        let last_sign = last_heard(cluster, name).unwrap_or_default();
        let last_sign = last_sign.max(self.outage_at).max(cluster.awake_since);
        // The cluster takes most of a minute to notice, so it need not say so for as long.
        can_go.then_some((last_sign + timeout).max(entry.silent_since? + timeout.half()))
    }

    fn look_for_an_outage(&mut self, cluster: &Cluster) {
        let silent = cluster.nodes.silent().iter().map(|name| cluster.nodes.get(name));
        let first = silent.filter(|it| it.is_busy()).filter_map(|it| it.silent_since).min();
        let is_outage = first.is_some_and(|first| {
            let nodes = cluster.nodes.all().filter(|(_, entry)| entry.observed.is_some());
            let quiet = nodes.clone().filter(|(name, _)| is_quiet(cluster, name, first));
            quiet.count() > 1 + nodes.count() / NODES_PER_FAULT
        });
        if std::mem::replace(&mut self.is_outage, is_outage) || is_outage {
            self.outage_at = cluster.now;
        }
    }
}

/// A rank whose machine neither the provider nor the cluster has keeps no job from its next attempt.
pub(crate) fn lift_fences(cluster: &mut Cluster, step: &mut Step) {
    let mut gone = Vec::new();
    for JobEntry { job, .. } in cluster.jobs.fenced() {
        let Some(attempt) = job.attempts.last().filter(|it| cluster.pools.is_known(&it.pool))
        else {
            continue;
        };
        let is_gone = |&rank: &u32| {
            let entry = attempt.node_of(rank).map(|node| cluster.nodes.get(node));
            entry.is_some_and(|it| it.observed.is_none() && it.record.is_none())
        };
        gone.extend((0..attempt.width()).filter(is_gone).map(|rank| (job.id, rank)));
    }
    for (id, rank) in gone {
        cluster.update_job(step, id, |job| job.clear(rank, None));
    }
}

fn last_heard(cluster: &Cluster, node: &str) -> Option<Timestamp> {
    let calls = cluster.jobs_on(node).flat_map(JobEntry::heard);
    calls.filter(|(_, from)| from.is_some_and(|it| it == node)).map(|(time, _)| time).max()
}

/// Whether a node may have a part in a fault that began at `first`. One that had been down for a
/// whole lease by then has none, and nor has one that is on its way in or out.
fn is_quiet(cluster: &Cluster, name: &str, first: Timestamp) -> bool {
    let Attempts { lease, node_timeout, .. } = cluster.config.attempts;
    let is_down = cluster.nodes.get(name).silent_since.is_some_and(|since| first < since + lease);
    let is_mute =
        last_heard(cluster, name).is_some_and(|at| at + node_timeout.half() <= cluster.now);
    let is_passing = |it: &NodeRecord| {
        it.is_owned() && (it.ready_at.is_none() || it.exit == Some(Exit::Terminating))
    };
    (is_down || is_mute) && !cluster.nodes.record(name).is_some_and(is_passing)
}
