//! Decides when a job that waits for its parents is to have a node made ready.
//!
//! It is put in the queue one boot before they are expected to end. Scale-up then finds it a node, and
//! pulls its image there, as for any other job. Placement passes it over.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::{JobId, Timestamp};

use crate::autoscaler::Autoscaler;
use crate::cluster::Cluster;
use crate::model::entry::Warming;
use crate::model::{JobEntry, Step};

pub(crate) fn warm_ahead(cluster: &mut Cluster, autoscaler: &Autoscaler, step: &mut Step) {
    let (jobs, now) = (&cluster.jobs, step.now);
    let live = jobs.live().take_while(|_| jobs.parents().len() > 0);
    let parents: BTreeSet<_> = live.flat_map(|it| jobs.awaited_as(&it.job)).collect();
    let end = |&id: &JobId| Some((id, expected_end(cluster, autoscaler, id)?));
    let ends: BTreeMap<_, _> = parents.iter().filter_map(end).collect();
    let is_saving = |id| jobs.under(id).all(JobEntry::is_saving);

    let children = ends.keys().flat_map(|&id| jobs.children_of(id)).chain(jobs.warming());
    let mut changes = Vec::new();
    for JobEntry { job, warming, .. } in jobs.among(&children.copied().collect()) {
        let lead = cluster.pools.record(&job.pool).lead();
        let end = job.awaited_parents().try_fold(now, |last, id| Some(last.max(*ends.get(&id)?)));
        let is_due = end.is_some_and(|end| step.poll(end - lead));
        // A bar that starts anew for each file is always about to end, so the wait has a limit.
        let next = match *warming {
            _ if end > Some(now + lead + lead) => Warming::Later,
            Warming::Later if is_due => Warming::Until(now + lead + lead + lead),
            Warming::Until(at) if at <= now && !job.awaited_parents().all(is_saving) => {
                Warming::Lapsed
            }
            same => same,
        };
        if let Warming::Until(at) = next {
            step.wake_at(at);
        }
        changes.extend((next != *warming).then_some((job.id, next)));
    }
    for (id, next) in changes {
        cluster.update_job(step, id, |job| job.entry.warming = next);
    }
}

/// When a job, or the last job of a sweep, will end, if that can be told.
pub(crate) fn expected_end(
    cluster: &Cluster,
    autoscaler: &Autoscaler,
    id: JobId,
) -> Option<Timestamp> {
    let ends = cluster.jobs.under(id).filter(|it| !it.awaits_seeds()).map(|entry| {
        let JobEntry { job, .. } = entry;
        entry.running().filter(|it| it.stop.is_none() && !entry.is_kept())?;
        job.progress.estimated_finish.or_else(|| autoscaler.learners.foreseen_end(cluster, job))
    });
    ends.collect::<Option<Vec<_>>>()?.into_iter().max()
}
