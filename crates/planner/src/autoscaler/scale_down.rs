//! Gives back the nodes that Stoker bought, once they are idle and the time paid for is used.

use stoker_common::config::Pool;
use stoker_common::{Duration, PoolName, Reason, Timestamp};

use crate::autoscaler::{Autoscaler, idle_timeout};
use crate::billing::billed;
use crate::cluster::Cluster;
use crate::model::{Exit, NodePhase, NodeRecord, Notice, PoolRecord, Step};
use crate::node_lifecycle::silence::FailureDetector;
use crate::nodes::Set;

/// The least that is left to spare, beyond the time that releases have taken.
const LEAST_MARGIN: Duration = Duration::seconds(3);

pub(crate) fn release_idle(cluster: &mut Cluster, autoscaler: &mut Autoscaler, step: &mut Step) {
    autoscaler.release_times.clear();
    for (name, pool) in &step.config.pools {
        for (time, node) in leavers(cluster, autoscaler, name, pool) {
            if !step.poll(time) {
                autoscaler.release_times.insert(node, time);
                continue;
            }
            cluster.nodes.edit(&node, |record| {
                // An autoscaler takes its own look before it removes a node, and until then the
                // node may as well be of use.
                let is_removed = pool.provider.r#type.is_exclusive() || record.is_condemned();
                let needs_cordon = is_removed && record.phase >= NodePhase::Joined;
                let cordoning = Exit::Cordoning { since: step.now };
                record.exit = Some(if needs_cordon { cordoning } else { Exit::Terminating });
                record.task = None;
                record.leaving_since = Some(step.now).filter(|_| record.hold.is_none());
            });
        }
    }
}

/// The pool's nodes that are to go if nothing changes, each with its time.
fn leavers(
    cluster: &Cluster,
    autoscaler: &Autoscaler,
    name: &PoolName,
    pool: &Pool,
) -> Vec<(Timestamp, String)> {
    let (mut leavers, mut idle, nodes) = (Vec::new(), Vec::new(), &cluster.nodes);
    if !cluster.pools.is_known(name) {
        return leavers;
    }
    let has_learned = autoscaler.learners.has_learned(cluster, name);
    let awaited = cluster.jobs.awaited_nodes();
    // While an order stands, a machine that is released would only fill it.
    let listing = cluster.pools.provider(name).listing.as_ref();
    let is_short = cluster.pools.blockage(name, cluster.now).is_some()
        && listing.is_some_and(|it| it.unfilled() == 0);
    for (node, record) in nodes.records(name, Set::Idle).filter(|it| !awaited.contains(it.0)) {
        if record.is_condemned() && !record.is_kept {
            leavers.push((cluster.now, node.clone()));
        } else if is_short && record.awaits_gang() && record.hold.is_none() {
            // The rest are not coming, so there is nothing to finish its boot or to wait for.
            let time = release_time(record, pool, cluster.pools.record(name), cluster.now);
            idle.extend(record.machine().map(|_| (time, node.clone())));
        } else if record.hold.is_none() && record.ready_at.is_some() && record.task.is_none() {
            let is_unfit = nodes.get(node).is_unfit(&cluster.config);
            let timeout =
                if has_learned && !is_unfit { Duration::ZERO } else { idle_timeout(pool) };
            let earliest = cluster.now.max(record.freed_at + timeout);
            let time = release_time(record, pool, cluster.pools.record(name), earliest);
            if is_unfit { &mut leavers } else { &mut idle }.push((time, node.clone()));
        }
    }
    // A node that cannot be used does not fill the floor, or it would never go.
    let serving = nodes.count(name, Set::Serving) - nodes.count(name, Set::Unfit);
    let floor = autoscaler.windows.floor(cluster, name, pool);
    let floor = floor.max(autoscaler.learners.floors(cluster, name).keep);
    idle.sort();
    leavers.extend(idle.into_iter().take(serving.saturating_sub(floor) as usize));
    leavers
}

/// When to start, for a node to be gone by the end of the time that is paid for at `earliest`.
fn release_time(
    node: &NodeRecord,
    pool: &Pool,
    record: &PoolRecord,
    earliest: Timestamp,
) -> Timestamp {
    let (Some(price), Some(purchase)) = (pool.price, &node.purchase) else { return earliest };
    let paid = billed(price, earliest.since(purchase.billed_from));
    // Leaving a moment too late costs a whole increment, so a longer one gets more margin.
    let margin = Duration::from_millis(price.increment.millis() / 30);
    let margin = margin.max(LEAST_MARGIN).min(price.increment);
    earliest.max(purchase.billed_from + paid - (record.release_lead() + margin))
}

/// The executor has cordoned a node, and has then counted the pods that would die with it.
pub(crate) fn cordoned(
    cluster: &mut Cluster,
    detector: &mut FailureDetector,
    step: &mut Step,
    (name, since): (&str, Timestamp),
    guests: Result<u32, String>,
) {
    let is_asked = |record: &&NodeRecord| record.exit == Some(Exit::Cordoning { since });
    let Some(record) = cluster.nodes.record(name).filter(is_asked) else { return };
    match guests {
        Ok(0) if cluster.nodes.get(name).is_busy() => detector.confirm(cluster, step, name, since),
        Ok(0) => _ = cluster.nodes.edit(name, |record| record.exit = Some(Exit::Terminating)),
        // This fresh count stands until the executor reports the node again.
        Ok(guests) => cluster.nodes.update(name, |entry| {
            entry.record.iter_mut().for_each(|it| (it.exit, it.freed_at) = (None, step.now));
            entry.observed.iter_mut().for_each(|node| node.guests = guests);
        }),
        Err(failure) => {
            let cause = Reason::ProviderError.because(format!("cannot release {name}: {failure}"));
            step.notify(&record.pool, Notice::Trouble(cause));
            cluster.nodes.update(name, |entry| entry.cordon_failure = Some(failure));
        }
    }
}
