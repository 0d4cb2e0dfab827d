//! Where a job that is not local finds its checkpoints and its package cache.

use stoker_common::Job;
use stoker_common::config::Pool;

/// With nothing mounted there, these two are in the container's scratch space.
pub(super) const CHECKPOINT_DIR: &str = "/.stoker/checkpoints";
pub(super) const CACHE_DIR: &str = "/.stoker/cache";

/// Its two parts of a volume or folder that it shares with other jobs.
pub(super) fn in_shared(job: &Job) -> [String; 2] {
    [format!("checkpoints/{}/{}", job.project, job.id), format!("cache/{}", job.cache_name())]
}

/// As the job sees them. Those in a `shared_dir` have the same paths in a container as outside it.
pub(super) fn of(pool: &Pool, job: &Job) -> [String; 2] {
    match &pool.shared_dir {
        Some(dir) => in_shared(job).map(|part| format!("{}/{part}", dir.trim_end_matches('/'))),
        None => [CHECKPOINT_DIR, CACHE_DIR].map(str::to_owned),
    }
}
