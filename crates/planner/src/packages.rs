//! What follows from a job's Python environment: the wait for its builder, which is the job that
//! makes it, and then whether the pool's driver can run it.

use std::sync::Arc;

use stoker_common::{Cause, Duration, Job, JobId, PoolName, Reason};

use crate::cluster::Cluster;
use crate::model::{Announcement, JobEntry, Step};
use crate::nodes::Set;

/// Each major version of CUDA, with the oldest driver that runs programs built for it.
const OLDEST_DRIVERS: [(u32, u32); 3] = [(11, 450), (12, 525), (13, 580)];
/// After this, the operator may have upgraded the driver that a job found.
const DRIVER_MEMORY: Duration = Duration::minutes(7 * 24 * 60);
const ENVIRONMENTS_KEPT: usize = 2;

/// Lets each job whose builder has just ended go on, or fails it, and gives announcements their
/// images. Returns whether there was any of either.
pub(crate) fn settle(cluster: &mut Cluster, step: &mut Step, finished: &[Arc<JobEntry>]) -> bool {
    let mut has_any = false;
    for builder in finished.iter().filter(|it| it.job.is_builder()) {
        let jobs = cluster.jobs.all().map(|entry| &entry.job);
        let waiting = jobs.filter(|job| job.awaited_builder() == Some(builder.job.id));
        for id in waiting.map(|job| job.id).collect::<Vec<_>>() {
            cluster.update_job(step, id, |job| job.builder_ended(&builder.job));
            accept(cluster, step, id);
            has_any = true;
        }
        let image = builder.job.packages.as_ref().and_then(|it| it.image.clone());
        for name in step.config.pools.keys() {
            let awaits_it = |it: &Announcement| it.builder == Some(builder.job.id);
            if cluster.pools.record(name).announcements.iter().any(awaits_it) {
                let all = cluster.pools.edit(name).announcements.iter_mut();
                for it in all.filter(|it| awaits_it(it)) {
                    (it.builder, it.environment) = (None, image.clone());
                }
                has_any = true;
            }
        }
    }
    has_any
}

/// Once a job's environment is built, fails the job if the driver is too old for that. Otherwise its
/// pool is to keep the environment warm.
pub(crate) fn accept(cluster: &mut Cluster, step: &mut Step, id: JobId) {
    let Some(job) = cluster.jobs.get(id).map(|it| &it.job) else { return };
    if let Some(cause) = driver_mismatch(cluster, job) {
        return cluster.update_job(step, id, |job| job.halt(cause));
    }
    let is_kept = step.config.pools.get(&job.pool).is_some_and(|it| it.keeps_environments());
    if let Some(image) = job.environment_image().filter(|_| is_kept).cloned()
        && cluster.pools.record(&job.pool).environments.first() != Some(&image)
    {
        let images = &mut cluster.pools.edit(&job.pool).environments;
        images.retain(|it| *it != image);
        images.insert(0, image);
        images.truncate(ENVIRONMENTS_KEPT);
        step.must_reconcile = true;
    }
}

fn driver_mismatch(cluster: &Cluster, job: &Job) -> Option<Cause> {
    let (cuda, name) = (job.packages.as_ref()?.cuda.filter(|_| job.needs.gpus > 0)?, &job.pool);
    let found = cluster.pools.record(name).drivers.get(&job.scope());
    let found = found.filter(|&&(_, at)| cluster.now < at + DRIVER_MEMORY).map(|it| it.0);
    let (driver, then) = match cluster.config.pools.get(name)?.node.driver {
        Some(declared) => (declared, format!("change `pools.{name}.node.driver`")),
        None => (found?, format!("run `stoker pools resume {name}`")),
    };
    let (_, needed) = OLDEST_DRIVERS.into_iter().rfind(|it| it.0 <= cuda)?;
    if driver >= needed {
        return None;
    }
    let cure = match OLDEST_DRIVERS.into_iter().rfind(|it| it.1 <= driver) {
        Some((12, _)) => "ask for a build for CUDA 12, such as `torch<2.11` or `jax[cuda12]`",
        _ => "ask for a build for an older CUDA",
    };
    Some(Reason::DriverMismatch.because(format!(
        "its packages are built for CUDA {cuda}, which needs driver {needed} or later, and {name} \
         has {driver}; {cure}, or upgrade the driver and then {then}"
    )))
}

/// Remembers the driver that a job's last attempt found.
pub(crate) fn note_driver(cluster: &mut Cluster, job: &Job) {
    if let Some(attempt) = job.attempts.last()
        && let Some(driver) = attempt.driver
        && cluster.config.pools.contains_key(&attempt.pool)
    {
        let now = cluster.now;
        let drivers = &mut cluster.pools.edit(&attempt.pool).drivers;
        drivers.retain(|_, &mut (_, at)| now < at + DRIVER_MEMORY);
        drivers.insert(job.scope(), (driver, now));
    }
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
