//! Matches a provider's machines with records and with the nodes that join, and measures new nodes.
//!
//! The provider's list is the truth about what is owned: whatever is on it is adopted, and nothing
//! is written off until it has left it.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::{Cause, PoolName, Reason};

use crate::cluster::Cluster;
use crate::images::ImageCache;
use crate::model::{
    Exit, Hold, Listing, Machine, MachineState, NodePhase, NodeRecord, Notice, PoolRecord,
    Purchase, Step,
};
use crate::node_lifecycle::quarantine::quarantine;
use crate::nodes::{NodeTable, Set};

/// Returns why a machine could not be made, if that is news.
pub(super) fn match_listing(
    cluster: &mut Cluster,
    step: &mut Step,
    pool: &PoolName,
    listing: &Listing,
) -> Option<Cause> {
    let owned = cluster.nodes.records(pool, Set::Owned);
    let mut names: BTreeMap<String, String> =
        owned.filter_map(|(name, it)| Some((it.machine()?.into(), name.clone()))).collect();
    let listed: BTreeSet<_> = listing.machines.iter().map(|machine| &machine.id).collect();
    for (_, name) in names.extract_if(.., |id, _| !listed.contains(id)) {
        write_off(cluster, step, &name);
    }
    let mut shortage = None;
    for machine in &listing.machines {
        let name = names.entry(machine.id.clone()).or_insert_with(|| adopt(cluster, pool, machine));
        let exit = cluster.nodes.record(name).and_then(|record| record.exit);
        if machine.state != MachineState::Present && exit != Some(Exit::Terminating) {
            cluster.nodes.edit(name, |record| {
                (record.exit, record.task) = (Some(Exit::Terminating), None);
                if let MachineState::Unobtainable(why) = &machine.state {
                    record.hold = Some(Hold::Quarantined(format!("could not be made: {why}")));
                    shortage = Some(Reason::OutOfStock.because(why));
                }
            });
        }
    }
    shortage
}

/// A machine is no longer listed, so it no longer costs anything.
fn write_off(cluster: &mut Cluster, step: &mut Step, name: &str) {
    let Some(record) = cluster.nodes.record(name).cloned() else { return };
    if record.exit.is_none() && record.ready_at.is_none() && !record.is_condemned() {
        quarantine(cluster, step, name, "was gone from its provider before it was ready");
    }
    step.notify(&record.pool, Notice::Released(name.to_owned()));
    let pool = cluster.pools.edit(&record.pool);
    record.leaving_since.inspect(|&since| pool.note_release(step.now.since(since)));
    // That has made room in the quota, and perhaps in the stock, unless it was too little before.
    let was_of_use = record.ready_at.is_some() && !record.awaits_gang();
    if let Some(backoff) = pool.backoff.as_mut().filter(|_| was_of_use) {
        backoff.until = backoff.until.min(step.now);
    }
    // An autoscaler's node stays in the cluster for a while, and so does a hold on it.
    cluster.nodes.update(name, |entry| {
        entry.record.take_if(|_| entry.observed.is_none());
        entry.record.iter_mut().for_each(|it| (it.purchase, it.exit) = (None, None));
    });
}

/// Gives a new machine a record, and that record's name. It fills the oldest request, if any.
fn adopt(cluster: &mut Cluster, pool: &PoolName, machine: &Machine) -> String {
    let Cluster { nodes, pools, now, .. } = cluster;
    let oldest = nodes.records(pool, Set::Requested).min_by_key(|(_, record)| record.since);
    let request = oldest.filter(|_| machine.state != MachineState::Leaving).map(|it| it.0.clone());
    let is_timed = request.is_some();
    let grown_at = pools.provider(pool).grown_at.filter(|_| is_timed);
    let billed_from = machine.created_at.or(grown_at).unwrap_or(*now);
    let unasked = NodeRecord::new(pool.clone(), NodePhase::Booting, *now);
    let name = request.unwrap_or_else(|| nodes.enrol(unasked));
    nodes.edit(&name, |record| {
        record.hold = pools.record(pool).is_draining.then_some(Hold::Draining);
        record.phase = NodePhase::Booting;
        let (machine, is_for_gang) = (Some(machine.id.clone()), record.awaits_gang());
        record.purchase = Some(Purchase { machine, billed_from, is_timed, is_for_gang });
    });
    name
}

/// Whether another pool's provider lists the machine too, and that pool has its node.
pub(super) fn is_another_s(nodes: &NodeTable, machine: &Machine, pool: &PoolName) -> bool {
    nodes.all().any(|(_, entry)| {
        entry.observed.as_ref().is_some_and(|node| machine.is(node))
            && entry.record.as_ref().is_some_and(|it| it.is_owned() && it.pool != *pool)
    })
}

/// Gives each machine that has joined its name in the cluster.
pub(crate) fn recognise(cluster: &mut Cluster) {
    let Cluster { config, nodes, pools, .. } = cluster;
    let mut joined = Vec::new();
    for name in nodes.dirty() {
        let is_claimed = nodes.record(&name).is_some_and(NodeRecord::is_owned);
        let Some(node) = nodes.observed(&name).filter(|_| !is_claimed) else { continue };
        // Labels can come late, or be wrong, and even then its pods are looked at first.
        let alias = config.pools.keys().find_map(|pool| {
            let machines = &pools.provider(pool).listing.as_ref()?.machines;
            let id = &machines.iter().find(|machine| machine.is(node))?.id;
            nodes.records(pool, Set::Booting).find(|(_, record)| record.machine() == Some(id))
        });
        joined.extend(alias.map(|(alias, _)| (alias.clone(), name)));
    }
    for (alias, name) in joined {
        let earlier = nodes.record(&name).cloned();
        let Some(bought) = nodes.replace(&alias, None) else { continue };
        let record = match earlier {
            None => NodeRecord { phase: NodePhase::Joined, ..bought },
            // It was there all along, so it says nothing about how long a boot takes.
            Some(earlier) if earlier.since < bought.since => NodeRecord {
                pool: bought.pool,
                purchase: bought.purchase.map(|it| Purchase { is_timed: false, ..it }),
                freed_at: bought.freed_at,
                ..earlier
            },
            Some(earlier) => {
                let NodeRecord { pool, purchase, since, hold, exit, .. } = bought;
                let hold = earlier.hold.clone().or(hold);
                NodeRecord { pool, purchase, since, hold, exit, ..earlier }
            }
        };
        nodes.replace(&name, Some(record));
    }
}

/// The newest node is the best guide to the size of the next.
pub(crate) fn learn_sizes(Cluster { config, nodes, pools, .. }: &mut Cluster) {
    for (name, pool) in &config.pools {
        let newest = nodes.newest(name).filter(|(at, _)| Some(*at) > pools.record(name).resumed_at);
        let Some(node) = newest.and_then(|(_, node)| nodes.observed(node)) else { continue };
        let shortfall = PoolRecord::shortfall_of(pool, node.allocatable - node.daemons);
        if shortfall != pools.record(name).shortfall {
            pools.edit(name).shortfall = shortfall;
        }
    }
}

/// Notes how long each new node took from being asked for to having all that it can get.
pub(crate) fn time_boots(cluster: &mut Cluster, images: &ImageCache) {
    let Cluster { config, nodes, pools, now, .. } = cluster;
    for name in nodes.dirty() {
        let Some((record, _)) = nodes.record(&name).zip(nodes.observed(&name)) else { continue };
        let cache = images.on(&name);
        let is_done = |image: &String| cache.has(image) || cache.failure(image).is_some();
        if record.purchase.as_ref().is_some_and(|it| it.is_timed)
            && record.ready_at.is_some()
            && images.stock(&record.pool).iter().flatten().all(is_done)
        {
            // A wild figure would keep a window's node for ever, and so never be replaced.
            let most = config.pools.get(&record.pool).map(|it| it.boot_timeout + it.start_timeout);
            pools
                .edit(&record.pool)
                .note_boot(now.since(record.since).min(most.unwrap_or_default()));
            nodes.edit(&name, NodeRecord::stop_timing);
        }
    }
}
