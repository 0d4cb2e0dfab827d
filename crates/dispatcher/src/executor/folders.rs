//! Where a job that is not local finds its checkpoints, its package cache and its environment.

use stoker_common::config::Pool;
use stoker_common::{Job, JobId};

/// With nothing mounted there, these two are in the container's scratch space.
pub(super) const CHECKPOINT_DIR: &str = "/.stoker/checkpoints";
pub(super) const RESUMED_DIR: &str = "/.stoker/resumed";
pub(super) const CACHE_DIR: &str = "/.stoker/cache";
pub(super) const ENVIRONMENTS_DIR: &str = "/.stoker/environments";

/// Its two parts of a volume or folder that it shares with other jobs.
pub(super) fn in_shared(job: &Job) -> [String; 2] {
    [checkpoints(job, job.id), format!("cache/{}", job.cache_name())]
}

/// As the job sees them. Those in a `shared_dir` have the same paths in a container as outside it.
pub(super) fn of(pool: &Pool, job: &Job) -> [String; 2] {
    match &pool.shared_dir {
        Some(dir) => in_shared(job).map(|part| within(dir, &part)),
        None => [CHECKPOINT_DIR, CACHE_DIR].map(str::to_owned),
    }
}

/// The part of such a volume or folder that has the checkpoint which it resumes from.
pub(super) fn resumed(job: &Job) -> Option<String> {
    Some(checkpoints(job, job.resumed_from?))
}

/// The same, in the pool's `shared_dir`.
pub(super) fn shared_resumed(pool: &Pool, job: &Job) -> Option<String> {
    Some(within(pool.shared_dir.as_ref()?, &resumed(job)?))
}

/// The part of such a volume or folder where its scope's environments are unpacked, and the name of
/// its own there. `None` if it has none to unpack.
pub(super) fn environment(pool: &Pool, job: &Job) -> Option<(String, JobId)> {
    let is_pulled = job.environment_image_in(pool).is_some();
    let environment = job.packages.as_ref().filter(|_| !job.is_builder() && !is_pulled)?;
    Some((format!("environments/{}", job.scope()), environment.builder))
}

/// The same, in the pool's `shared_dir`.
pub(super) fn shared_environment(pool: &Pool, job: &Job) -> Option<(String, JobId)> {
    let (dir, (part, id)) = pool.shared_dir.as_ref().zip(environment(pool, job))?;
    Some((within(dir, &part), id))
}

/// Of job `id`, in the project of `job`.
fn checkpoints(job: &Job, id: JobId) -> String {
    format!("checkpoints/{}/{id}", job.project)
}

fn within(shared_dir: &str, part: &str) -> String {
    format!("{}/{part}", shared_dir.trim_end_matches('/'))
}
