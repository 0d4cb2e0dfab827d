//! Jobs that wait for a builder, which is the job that makes their Python environment.

use stoker_common::{JobId, PoolName};

use crate::cluster::Cluster;
use crate::model::Step;
use crate::nodes::Set;

/// Lets each job whose builder has just ended go on, or fails it. Returns whether there was any.
pub(crate) fn settle(cluster: &mut Cluster, step: &mut Step) -> bool {
    let mut has_any = false;
    for builder in std::mem::take(&mut step.ended_builders) {
        let jobs = cluster.jobs.all().map(|entry| &entry.job);
        let waiting = jobs.filter(|job| job.awaited_builder() == Some(builder.job.id));
        for id in waiting.map(|job| job.id).collect::<Vec<_>>() {
            cluster.update_job(step, id, |job| job.builder_ended(&builder.job));
            has_any = true;
        }
    }
    has_any
}

/// Whether a node of `pool` is to boot while `builder` works.
///
/// Requirements resolve in seconds, so no GPU is paid for until they have, unless the builder has a
/// boot of its own to wait for. In the builder's own pool, the job takes its node over.
pub(crate) fn may_boot_beside(cluster: &Cluster, builder: JobId, pool: &PoolName) -> bool {
    cluster.jobs.get(builder).filter(|it| it.job.pool != *pool).is_some_and(|entry| {
        let has_booted = entry.job.attempts.iter().any(|it| it.boot > Default::default());
        let is_booting =
            entry.is_in_queue() && cluster.nodes.count(&entry.job.pool, Set::Upcoming) > 0;
        entry.has_resolved() || has_booted || is_booting
    })
}
