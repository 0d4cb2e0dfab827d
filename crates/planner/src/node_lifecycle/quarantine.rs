//! Keeps jobs off a node that has failed, or whose GPUs an attempt could not use.
//!
//! A worker that finds no GPU cannot tell a broken node from a broken image or pod template, and a
//! job can forge its word. So there are limits to how many nodes that word can cost.

use stoker_common::api::{NodeFailure, PausedBy};
use stoker_common::{Attempt, Job, PoolName, Reason};

use crate::cluster::Cluster;
use crate::model::{Hold, NodePhase, NodeRecord, Notice, Step};
use crate::nodes::Set;

/// `why` is the rest of a sentence that starts with the node's name.
pub(crate) fn quarantine(cluster: &mut Cluster, step: &mut Step, name: &str, why: &str) {
    let Some(record) = cluster.nodes.record(name).filter(|it| !it.is_quarantined()) else { return };
    let (home, is_strike) = (record.pool.clone(), record.is_owned() && record.ready_at.is_none());
    cluster.nodes.edit(name, |record| {
        record.is_kept = record.hold == Some(Hold::Paused);
        (record.hold, record.task) = (Some(Hold::Quarantined(why.to_owned())), None);
    });
    let failure = NodeFailure { node: name.to_owned(), at: step.now, message: why.to_owned() };
    step.notify(&home, Notice::NodeFailed(failure.clone()));
    let allowed = step.config.pools.get(&home).map_or(0, |pool| pool.max_boot_failures);
    let pool = cluster.pools.edit(&home);
    pool.note_failure(failure);
    pool.strikes += u32::from(is_strike);
    if is_strike && pool.strikes >= allowed && pool.paused.is_none() {
        pool.paused = Some(PausedBy::BootFailures);
        cluster.pools.pause(&home).inspect(|it| step.notify(&home, Notice::Trouble(it.cause())));
    }
}

/// The node takes no job until it has passed its pool's check once more.
pub(crate) fn check_again(record: &mut NodeRecord) {
    if record.phase >= NodePhase::Checked && record.exit.is_none() {
        (record.phase, record.task) = (NodePhase::Allocatable, None);
    }
}

/// Acts on what the end of a job's last attempt says of its node.
pub(crate) fn suspect(cluster: &mut Cluster, step: &mut Step, job: &Job) {
    let Some((ended, earlier)) = job.attempts.split_last() else { return };
    let (Some(node), Some(pool)) = (ended.failed_node(), step.config.pools.get(&ended.pool)) else {
        return;
    };
    let found_none =
        |it: &Attempt| matches!(it.reason, Some(Reason::GpuLost | Reason::GpuUnavailable));
    let why = || format!("failed job {}: {}", job.id, ended.message.as_deref().unwrap_or_default());
    let strikes = cluster.pools.record(&ended.pool).gpu_strikes;
    if ended.reason == Some(Reason::NodeBroken) {
        quarantine(cluster, step, node, &why());
    } else if found_none(ended) && pool.check.is_some() {
        cluster.nodes.edit(node, check_again);
    } else if found_none(ended) {
        let (follows_the_job, is_everywhere) =
            (earlier.iter().any(found_none), strikes >= pool.max_boot_failures);
        if !follows_the_job && !is_everywhere && can_do_without(cluster, &ended.pool, node) {
            cluster.pools.edit(&ended.pool).gpu_strikes += 1;
            quarantine(cluster, step, node, &why());
        }
    } else if strikes > 0 && ended.resources.gpus > 0 && ended.exit_code.is_some() {
        // It had its GPUs, or its command would not have run.
        cluster.pools.edit(&ended.pool).gpu_strikes = 0;
    }
}

/// Without a pool's last node, its jobs would wait for an operator instead of failing.
fn can_do_without(cluster: &Cluster, pool: &PoolName, node: &str) -> bool {
    let mut others = cluster.nodes.names(pool, Set::Labelled).iter().filter(|it| *it != node);
    cluster.nodes.record(node).is_some_and(|record| {
        !record.is_condemned()
            && (record.is_owned() || others.any(|it| cluster.obstacle(pool, it).is_none()))
    })
}
