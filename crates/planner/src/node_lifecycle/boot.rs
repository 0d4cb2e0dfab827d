//! Brings each node from joined to ready, and quarantines those that do not get there.

use stoker_common::api::PausedBy;
use stoker_common::config::Pool;
use stoker_common::{Duration, PoolName, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Node, NodePhase, NodeRecord, Step, Task, TaskRun};
use crate::node_lifecycle::quarantine::quarantine;
use crate::nodes::{NodeEntry, NodeTable, Obstacle, PoolTable};

/// The executor stops a hook at its timeout and reports its output. This is the time for that.
const REPORT_MARGIN: Duration = Duration::seconds(30);

pub(crate) fn observe(nodes: &mut NodeTable, step: &Step, node: Node) {
    nodes.update(&node.name.clone(), |entry| {
        let had_guests = entry.observed.as_ref().is_some_and(|old| old.guests > 0);
        let was_whole = entry.observed.is_some() && !entry.is_impaired(step.config);
        let has_emptied = had_guests && node.guests == 0;
        entry.silent_since = entry.silent_since.or(Some(step.now)).filter(|_| !node.responsive);
        entry.observed = Some(node);
        // A node that has just gone quiet gets the idle timeout to come back in.
        if has_emptied || (was_whole && entry.is_impaired(step.config)) {
            entry.record.iter_mut().for_each(|record| record.freed_at = step.now);
        }
    });
}

pub(crate) fn forget(nodes: &mut NodeTable, name: &str) {
    nodes.update(name, |entry| {
        (entry.observed, entry.silent_since) = (None, None);
        entry.record.take_if(|record| !record.is_owned());
    });
}

/// Takes each dirty node as far as it can go now.
pub(crate) fn advance(cluster: &mut Cluster, step: &mut Step) {
    for name in cluster.nodes.dirty() {
        let mut record = register(cluster.nodes.get(&name), step);
        let (observed, mut outcome) = (cluster.nodes.observed(&name), Ok(()));
        let is_gone = record.as_ref().is_some_and(|record| {
            record.phase >= NodePhase::Joined
                && cluster.pools.is_seen(&record.pool)
                && observed.is_none()
        });
        record.take_if(|record| is_gone && !record.is_owned());
        if let Some(record) = record.as_mut().filter(|it| !it.is_condemned() && it.exit.is_none()) {
            outcome = match observed.and_then(|node| node.failure.clone()) {
                _ if is_gone => Err("has left the cluster".to_owned()),
                Some(failure) => Err(failure),
                None => advance_node(cluster, step, &name, record),
            };
        }
        if record.as_ref() != cluster.nodes.record(&name) {
            cluster.nodes.replace(&name, record);
        }
        if let Err(why) = outcome {
            quarantine(cluster, step, &name, &why);
        }
    }
}

/// The record that a node is to have. One that only exclusive pools claim gets its record from
/// their providers, or none.
fn register(entry: &NodeEntry, step: &Step) -> Option<NodeRecord> {
    let record = entry.record.clone();
    let is_owned = record.as_ref().is_some_and(NodeRecord::is_owned);
    let Some(node) = entry.observed.as_ref().filter(|_| !is_owned) else { return record };
    let is_open = |name: &&PoolName| {
        step.config.pools.get(name).is_some_and(|pool| !pool.provider.r#type.is_exclusive())
    };
    let pool = node.pools.keys().find(is_open)?.clone();
    let record = record.unwrap_or(NodeRecord::new(pool.clone(), NodePhase::Joined, step.now));
    Some(NodeRecord { pool, ..record })
}

/// An error is what the node has failed to do.
fn advance_node(
    cluster: &mut Cluster,
    step: &mut Step,
    name: &str,
    record: &mut NodeRecord,
) -> Result<(), String> {
    let Some(pool) = step.config.pools.get(&record.pool) else { return Ok(()) };
    // The config may have lost the hook since it was started.
    record.task.take_if(|run| run.task.hook(pool).is_none());
    let lacks = loop {
        if let Some(TaskRun { task, since, .. }) = &record.task
            && let Some(hook) = task.hook(pool)
        {
            let is_late = step.poll_node(name, *since + hook.timeout + REPORT_MARGIN);
            let late = || format!("did not finish its {} in {}", task.name(), hook.timeout);
            return if is_late { Err(late()) } else { Ok(()) };
        }
        match next_move(cluster.nodes.get(name), record, pool) {
            Move::Run(task) => record.task = Some(cluster.nodes.start_task(task, step.now)),
            Move::To(NodePhase::Ready) => make_ready(&mut cluster.pools, record, step.now),
            Move::To(phase) => record.phase = phase,
            Move::Await(lacks) => break lacks,
            Move::Stay => return Ok(()),
        }
    };
    // Nothing is paid for a node that Stoker did not buy, so it may take as long as it likes.
    let is_late = record.is_owned()
        && record.ready_at.is_none()
        && record.hold.is_none()
        && cluster.pools.is_known(&record.pool)
        && step.poll_node(name, deadline(cluster, record, pool));
    if is_late { Err(format!("did not come up in {}: {lacks}", pool.boot_timeout)) } else { Ok(()) }
}

/// A node is not to blame for the time before its machine was made, or while nobody looked.
pub(crate) fn deadline(cluster: &Cluster, record: &NodeRecord, pool: &Pool) -> Timestamp {
    let made = record.purchase.as_ref().map(|purchase| purchase.billed_from);
    record.since.max(made.unwrap_or_default()).max(cluster.awake_since) + pool.boot_timeout
}

/// What a node that is running no hook does next.
enum Move {
    Run(Task),
    To(NodePhase),
    /// It cannot go on, for this reason.
    Await(String),
    Stay,
}

fn next_move(entry: &NodeEntry, record: &NodeRecord, pool: &Pool) -> Move {
    use NodePhase::{Allocatable, Booting, Checked, Joined, Ready};
    if record.phase == Booting {
        let machine = record.machine().unwrap_or_default();
        return Move::Await(format!("machine {machine} has not joined the cluster"));
    }
    let Some(node) = &entry.observed else { return Move::Stay };
    let run = |task| match node.responsive {
        true => Move::Run(task),
        false => Move::Await("it is not ready".to_owned()),
    };
    // A node that was bought must be whole. Any other is used for what it has.
    let least = if record.is_owned() { pool.node.gpus } else { pool.node.gpus.min(1) };
    let has = node.allocatable.gpus;
    match (record.phase, Obstacle::observed(node, &record.pool)) {
        (Joined, _) if pool.on_node_start.is_some() && !record.has_started => {
            run(Task::OnNodeStart)
        }
        (Joined, Some(Obstacle::Unlabelled)) => {
            Move::Await(format!("it is not labelled {}", pool.labels()))
        }
        (Joined, Some(obstacle)) if record.is_owned() => Move::Await(format!("it {obstacle}")),
        (Joined, _) if has < least => {
            Move::Await(format!("it shows {has} of {least} GPU; check the driver's pods"))
        }
        (Joined, _) => Move::To(Allocatable),
        (Allocatable, _) if pool.check.is_none() => Move::To(Checked),
        (Allocatable, Some(obstacle)) => Move::Await(format!("it {obstacle}")),
        (Allocatable, None) => {
            let gpus = if least == 0 { 0 } else { (has - node.other.gpus).floor().cards() };
            match (gpus, least) {
                // That is no fault of the node's, so it has no deadline.
                _ if entry.is_busy() || node.leaving.gpus > 0 => Move::Stay,
                (0, 1..) if has > 0 => Move::Stay,
                (0, 1..) => Move::Await("its GPUs have gone".to_owned()),
                _ => run(Task::Check { gpus }),
            }
        }
        (Checked, _) if pool.on_node_ready.is_some() && record.ready_at.is_none() => {
            run(Task::OnNodeReady)
        }
        (Checked, _) => Move::To(Ready),
        _ => Move::Stay,
    }
}

/// A node that comes up shows that the pool works.
fn make_ready(pools: &mut PoolTable, record: &mut NodeRecord, now: Timestamp) {
    record.phase = NodePhase::Ready;
    if record.ready_at.is_some() {
        return;
    }
    (record.ready_at, record.freed_at) = (Some(now), now);
    if record.is_owned() {
        let pool = pools.edit(&record.pool);
        pool.strikes = 0;
        pool.paused.take_if(|by| *by == PausedBy::BootFailures);
        // It may be all that could be had of several.
        pool.backoff.take_if(|backoff| backoff.at < record.since && !record.awaits_gang());
    }
}

/// A task with this id has ended on a node, and may have been its hook or check.
pub(crate) fn task_ended(
    cluster: &mut Cluster,
    step: &mut Step,
    (name, id): (&str, &str),
    outcome: Result<(), String>,
) {
    let failure = cluster.nodes.edit(name, |record| {
        match (outcome, record.task.take_if(|run| run.id == id)?.task) {
            (Err(output), task) => return Some(format!("failed its {}: {output}", task.name())),
            (Ok(()), Task::Check { .. }) => {
                (record.phase, record.checked_at) = (NodePhase::Checked, Some(step.now));
            }
            (Ok(()), Task::OnNodeReady) => make_ready(&mut cluster.pools, record, step.now),
            (Ok(()), _) => record.has_started = true,
        }
        None
    });
    if let Some(why) = failure.flatten() {
        quarantine(cluster, step, name, &why);
    }
}

/// No node is to blame for the time that nobody was looking.
pub(crate) fn restart_clocks(cluster: &mut Cluster) {
    cluster.awake_since = cluster.now;
    cluster.nodes.touch_all();
    for name in cluster.nodes.dirty() {
        cluster.nodes.edit(&name, |record| {
            record.task.iter_mut().for_each(|run| run.since = cluster.now);
            record.stop_timing();
            record.leaving_since = None;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::with;
    use crate::model::Timer;

    #[test]
    fn a_check_sets_its_node_s_timer_and_a_late_one_quarantines_it() {
        with("check: {image: c, timeout: 1m}", &["a"], |cluster, step| {
            cluster.nodes.edit("a", |record| record.phase = NodePhase::Joined);
            advance(cluster, step);
            assert_eq!(
                Obstacle::recorded(cluster.nodes.record("a").unwrap()),
                Some(Obstacle::RunningTask("check"))
            );
            step.now = step.timers.next().unwrap();
            assert_eq!(
                (step.now.millis(), step.timers.pop(step.now)),
                (90_000, Some(Timer::Node("a".into())))
            );
            advance(cluster, step);
            assert!(cluster.nodes.record("a").unwrap().is_quarantined());
        });
    }
}
