//! What an operator can do to a pool or a node.

use stoker_common::api::{Control, PausedBy};
use stoker_common::{PoolName, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Exit, Hold, NodePhase, NodeRecord};
use crate::node_lifecycle::quarantine::check_again;
use crate::nodes::NodeTable;

pub(crate) fn pool(cluster: &mut Cluster, name: &PoolName, control: Control) {
    if !cluster.config.pools.contains_key(name) {
        return;
    }
    let pool = cluster.pools.edit(name);
    match control {
        Control::Pause => pool.paused = Some(PausedBy::Operator),
        Control::Drain => (pool.paused, pool.is_draining) = (Some(PausedBy::Operator), true),
        // The operator has mended something, so what went wrong before is no guide.
        Control::Resume => {
            (pool.paused, pool.strikes, pool.gpu_strikes) = (None, 0, 0);
            (pool.backoff, pool.shortfall) = (None, None);
            pool.drivers.clear();
            (pool.is_draining, pool.resumed_at) = (false, Some(cluster.now));
        }
        Control::Check => {}
    }
    let is_affected = |record: &NodeRecord| {
        record.pool == *name
            && match control {
                Control::Pause => false,
                Control::Drain => record.is_owned(),
                Control::Resume => record.hold == Some(Hold::Draining),
                Control::Check => !record.is_condemned(),
            }
    };
    let affected =
        cluster.nodes.all().filter(|(_, it)| it.record.as_ref().is_some_and(is_affected));
    for name in affected.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        node(&mut cluster.nodes, &name, control, cluster.now);
    }
}

pub(crate) fn node(nodes: &mut NodeTable, name: &str, control: Control, now: Timestamp) {
    nodes.update(name, |entry| {
        let Some(record) = &mut entry.record else { return };
        let (is_quarantined, is_requested) =
            (record.is_quarantined(), record.phase == NodePhase::Requested);
        match control {
            _ if record.exit == Some(Exit::Terminating) => {}
            // There is no machine yet, so there is nothing to keep jobs off.
            Control::Drain if is_requested => entry.record = None,
            _ if is_requested => {}
            Control::Pause if is_quarantined => (record.is_kept, record.exit) = (true, None),
            Control::Drain if is_quarantined => record.is_kept = false,
            Control::Drain if record.is_owned() => {
                (record.hold, record.task) = (Some(Hold::Draining), None);
            }
            Control::Pause | Control::Drain => {
                (record.hold, record.exit) = (Some(Hold::Paused), None);
            }
            Control::Resume | Control::Check if is_quarantined => {
                // It repeats what it failed. Even one that broke after coming up has to pass the
                // check.
                if record.ready_at.is_some() || control == Control::Check {
                    record.phase = record.phase.min(NodePhase::Allocatable);
                }
                resume(record, now);
            }
            Control::Resume if record.hold.is_some() => resume(record, now),
            Control::Check => check_again(record),
            Control::Resume => {}
        }
    });
}

/// It gets its whole time again, to come up in or to be idle for.
fn resume(record: &mut NodeRecord, now: Timestamp) {
    (record.hold, record.exit, record.freed_at, record.is_kept) = (None, None, now, false);
    if record.ready_at.is_none() {
        record.since = now;
        record.stop_timing();
    }
}
