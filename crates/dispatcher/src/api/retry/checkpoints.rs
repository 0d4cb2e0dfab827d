//! Finds the checkpoint that a job resumes from.

use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::{ExecutorKind, Pool};
use stoker_common::document::ensure;
use stoker_common::{AttemptId, Checkpoint, Job, JobId, JobSpec};

use crate::api::Shared;
use crate::storage::retention;

/// The attempt whose checkpoint a job resumes from, and where that is. `None` if it is gone.
pub(in crate::api) async fn source(
    app: &Shared,
    job: &Job,
) -> Result<Option<(AttemptId, Checkpoint)>, Refusal> {
    // Retention spares it for as long as this job needs it, but may have begun before.
    let kept = app.config.storage.retention.outputs;
    let is_kept = |it: &Job| !retention::has_expired_by(it, kept, job.submitted_at);
    let from = resumed_job(app, job).await?.filter(is_kept);
    let attempt = from.as_ref().and_then(|from| Some((from.id, from.attempt_with_checkpoint()?)));
    Ok(attempt.and_then(|(id, it)| Some((AttemptId::new(id, it.number), it.checkpoint?))))
}

async fn resumed_job(app: &Shared, job: &Job) -> Result<Option<Job>, Refusal> {
    let Some(id) = job.resumed_from else { return Ok(None) };
    match app.job(id).await {
        Err(Refusal { code: RefusalCode::NotFound, .. }) => Ok(None),
        found => found.map(Some),
    }
}

/// The job whose checkpoint is the furthest that `job` has got: itself, or the one that it was resuming.
/// `spec` is then held to a pool that has that checkpoint.
pub(super) async fn resume(
    app: &Shared,
    job: &Job,
    spec: &mut JobSpec,
) -> Result<Option<JobId>, Refusal> {
    let earlier = resumed_job(app, job).await?;
    let mut savers = [job].into_iter().chain(&earlier);
    let Some((saver, attempt)) = savers.find_map(|it| Some((it, it.attempt_with_checkpoint()?)))
    else {
        return Ok(None);
    };
    retention::require_kept(saver, "outputs", app.config.storage.retention.outputs)?;
    if attempt.checkpoint == Some(Checkpoint::Folder) {
        let store = |pool: &Pool| {
            (
                pool.executor == ExecutorKind::Local,
                pool.checkpoints.clone(),
                pool.shared_dir.clone(),
            )
        };
        let pool = spec.pool.get_or_insert_with(|| attempt.pool.to_string());
        let (pools, own) = (&app.config.pools, &attempt.pool);
        // A pool that does not exist is refused when the job is routed.
        let wanted = pools.iter().find(|(name, _)| name.as_str() == pool).map(|it| store(it.1));
        let fix =
            format!("does not have job {}'s checkpoint; set `pool: {own}` for that job", saver.id);
        ensure(wanted.is_none() || wanted == pools.get(own).map(store), "pool", fix)?;
    }
    Ok(Some(saver.id))
}
