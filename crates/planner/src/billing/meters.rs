//! Times each node from when it is first paid for until it has gone.

use std::collections::BTreeSet;

use stoker_common::config::{Pool, Price};
use stoker_common::{Day, Duration, PoolName, Timestamp};

use crate::billing::Accounting;
use crate::billing::charges::{Charge, Part};
use crate::cluster::Cluster;
use crate::model::entry::Phase;
use crate::model::{Book, Meter, NodeRecord, Step};

/// The time that a node is billed for after `used`.
pub(crate) fn billed(price: Price, used: Duration) -> Duration {
    let increment = price.increment.millis().max(1);
    Duration::from_millis(used.millis().next_multiple_of(increment)).max(price.minimum)
}

/// Opens, books and closes the meters of the dirty nodes.
pub(crate) fn read_meters(accounting: &mut Accounting, cluster: &mut Cluster, step: &mut Step) {
    // The first posting of each day books all idle time until then, so that a change of price does
    // not reach back past the last job.
    let is_posting = !step.plan.spent.is_empty();
    let until = if is_posting { Day::of(step.now).start() } else { Timestamp::default() };
    let is_sweep = accounting.swept_until < Some(until);
    if is_sweep {
        accounting.swept_until = Some(until);
        cluster.nodes.touch_all();
    }
    let dirty = cluster.nodes.dirty();
    for (name, pool) in step.config.pools.iter().filter(|(_, pool)| pool.executor.shows_nodes()) {
        let stored = cluster.pools.record(name).meters.keys();
        let mut gone = if is_sweep { stored.cloned().collect() } else { BTreeSet::new() };
        let (mut book, mut kept) = (Book::new(), BTreeSet::new());
        for node in &dirty {
            let entry = cluster.nodes.get(node);
            gone.extend(key(name, node, entry.saved.as_ref()));
            let Some(key) = key(name, node, entry.record.as_ref()) else { continue };
            read(&mut book, cluster, step, (name, pool), (node, &key), until);
            kept.insert(key);
        }
        let charge = Charge::to(step.config, name);
        for key in gone.difference(&kept) {
            let Some(meter) = cluster.pools.edit(name).meters.remove(key) else { continue };
            charge.enter(&mut book, Part::of(meter), meter.booked_until, step.now);
            if let Some((price, from)) = pool.price.zip(meter.billed_from) {
                let paid_until = from + billed(price, step.now.since(from));
                charge.enter(&mut book, Part::Idle, step.now, paid_until);
            }
        }
        accounting.post(step, book);
    }
}

/// What a node's meter is filed under in a pool. A machine keeps its id when it gets its name.
fn key(pool: &PoolName, node: &str, record: Option<&NodeRecord>) -> Option<String> {
    let record = record.filter(|record| record.pool == *pool)?;
    record.machine().or((!record.is_owned()).then_some(node)).map(str::to_owned)
}

/// A node that Stoker did not ask for, or that was up before it was known to be paid for, counts
/// from now.
fn open(record: &NodeRecord, now: Timestamp) -> Option<Meter> {
    let is_booting = record.ready_at.is_none();
    let purchase = record.purchase.as_ref().filter(|it| is_booting && it.is_timed);
    let billed_from = purchase.map(|it| it.billed_from);
    let counts = record.exit.is_none() && (record.is_owned() || !is_booting);
    counts.then_some(Meter { billed_from, booked_until: billed_from.unwrap_or(now), is_booting })
}

/// Books a node's boot once that is over, and its idle time up to `until`.
fn read(
    book: &mut Book,
    cluster: &mut Cluster,
    step: &mut Step,
    (name, pool): (&PoolName, &Pool),
    (node, key): (&str, &str),
    until: Timestamp,
) {
    let (old, now) = (cluster.pools.record(name).meters.get(key).copied(), step.now);
    let Some(record) = cluster.nodes.record(node) else { return };
    let Some(mut meter) = old.or_else(|| open(record, now)) else { return };
    let mut charge = Charge::to(step.config, name);
    if meter.is_booting && record.ready_at.is_some() {
        // The first job pays for as much of the boot as it waited for, within reason.
        // A job of several nodes is still in the queue when all but the last come up.
        let is_its = |nodes: &Vec<String>| nodes.len() > 1 && nodes.iter().any(|it| it == node);
        let gang = || cluster.jobs.nominated.iter().find(|it| is_its(it.1)).map(|(&id, _)| id);
        let first = cluster.jobs_on(node).next().or_else(|| cluster.jobs.get(gang()?));
        let waited = first.map_or(Duration::ZERO, |entry| match entry.phase {
            Phase::Queued { since } => now.since(since),
            _ => entry.live_attempt().map_or(Duration::ZERO, |it| it.boot),
        });
        let from = meter.booked_until.max(now - waited.min(pool.boot_timeout));
        charge.enter(book, Part::Boot, meter.booked_until, from);
        charge.project = first.map(|entry| &entry.job.project);
        charge.enter(book, Part::Boot, from, now);
        if let Some((id, price)) = first.map(|entry| entry.job.id).zip(pool.price) {
            let amount = price.hourly * now.since(from).as_hours();
            cluster.update_job(step, id, |job| job.pay_for_boot(amount));
        }
        (meter.booked_until, meter.is_booting) = (now, false);
    } else if !meter.is_booting && meter.booked_until < until {
        charge.enter(book, Part::Idle, meter.booked_until, until);
        meter.booked_until = until;
    }
    if old != Some(meter) {
        cluster.pools.edit(name).meters.insert(key.to_owned(), meter);
    }
}
