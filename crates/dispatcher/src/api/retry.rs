//! Makes a new job of a finished one, with changes or from its checkpoint.

use std::time::Instant;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use stoker_common::api::{Refusal, RefusalCode, Setting};
use stoker_common::config::{ExecutorKind, Pool};
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{AttemptId, Checkpoint, Job, JobId, JobSpec, Reason};

use super::access::Who;
use super::extract::{Body, Id, Parameters};
use super::jobs::{admit, delivery, find, spec_of};
use super::{Answer, App, Shared};
use crate::engine::{Dependency, NewJob, Provenance, Submission, Target};
use crate::storage::retention;

/// These say which jobs a sweep has, and a retry has those that it is given.
const SWEEP_FIELDS: [&str; 3] = ["matrix", "seeds", "trials"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Retrying {
    /// Start from a copy of the job's checkpoint.
    #[serde(default)]
    resume: bool,
}

/// A job reaches one final state and stays there, so trying again makes a new job. Of a sweep, it
/// tries the settings that neither succeeded nor were pruned, or all if there are none. A setting
/// is judged on all its seeds, so they all run again.
pub(super) async fn retry(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    Parameters(retrying): Parameters<Retrying>,
    headers: HeaderMap,
    Body(changes): Body,
) -> Answer<(StatusCode, Response)> {
    let mut jobs = find(&app, id).await?.into_jobs();
    if let [Job { sweep: Some(sweep), seeds: Some(2..), .. }] = jobs[..] {
        let all = find(&app, sweep).await?.into_jobs();
        let own = Setting::all(&all).filter(|it| it.jobs().iter().any(|job| job.id == id));
        jobs = own.flat_map(Setting::jobs).cloned().collect();
    }
    if let Some(Job { id, state, .. }) = jobs.iter().find(|job| !job.state.is_final()) {
        let fix = format!("job {id} is still {state}; wait for it or cancel it first");
        return Err(RefusalCode::Conflict.because(fix).into());
    }
    let has_failed = |it: &Setting| match it.decider() {
        Job { reason: Some(Reason::Completed | Reason::Pruned), .. } => false,
        // Most trials of a search are expected to miss their gates.
        job => job.trials.is_none() || !it.is_whole(),
    };
    if Setting::all(&jobs).any(|it| has_failed(&it)) {
        jobs = Setting::all(&jobs).filter(has_failed).flat_map(Setting::jobs).cloned().collect();
    }
    let job = jobs.first().cloned().ok_or_else(|| Target::Id(id, None).not_found())?;
    if let Some(origin) = job.gitlab.as_ref().filter(|_| job.build().is_some()) {
        let fix = format!("only GitLab can run job {id} again; retry it at {}", origin.url);
        return Err(RefusalCode::Conflict.because(fix).into());
    }
    let mut spec = JobSpec { key: None, ..spec_of(&app, &job).await? };
    if !changes.is_empty() {
        // A job from GitLab has the secrets and the standing of its branch, which vouch for its code.
        if job.gitlab.is_some() || job.is_builder() {
            let fix = "can be retried only as it is; submit a new job with the changes";
            return Err(RefusalCode::Conflict.because(format!("job {id} {fix}")).into());
        }
        spec = changed(spec, &changes)?;
        // The registry of an image that the project may not run is not called.
        stoker_planner::admit(&app.config, &job.project, &spec)?;
    }
    // A seed that had run to its end would have nothing left to train, and so no metrics.
    let is_whole =
        |job: &Job| job.attempts.last().is_some_and(|it| it.reason == Some(Reason::Completed));
    let (mut again, are_all_whole) = (Vec::new(), jobs.iter().all(is_whole));
    for old in jobs {
        let resumed_from = if retrying.resume && (are_all_whole || !is_whole(&old)) {
            resume(&app, &old, &mut spec).await?
        } else {
            None
        };
        again.push(NewJob {
            matrix: old.matrix,
            retry_of: Some(old.id),
            resumed_from,
            gates: None,
        });
    }
    if retrying.resume && again.iter().all(|it| it.resumed_from.is_none()) {
        let why =
            "it saved nothing in `STOKER_CHECKPOINT_DIR`, or its pool has nowhere to keep that";
        let message = format!("job {id} has no checkpoint: {why}. Retry it without `--resume`");
        return Err(RefusalCode::Conflict.because(message).into());
    }
    // It runs the very image that the first job did, unless its kind has been given another.
    let image = stoker_planner::route(&app.config, &spec).ok().and_then(|resolved| resolved.image);
    let pin = match job.base_image().filter(|_| job.image_digest.is_some() && job.image == image) {
        Some(exact) => app.admission.registries.pin(&exact, Instant::now()).await,
        None => app.admission.registries.pin_job(&spec, Instant::now()).await,
    };
    let pin = app.admission.check_workdir(&job.project, &spec).await.and(pin);
    let delivery = delivery(&headers)?;
    let key = job.packages.as_ref().filter(|_| job.is_builder()).map(|it| it.key.clone());
    let (is_a_builder, unbuilt_at) = (key.is_some(), std::time::SystemTime::now().into());
    let packages = Ok(key.map(|key| Dependency::Builds { key, unbuilt_at }));
    if is_a_builder && job.image != image {
        let fix = "its kind now has another image; submit a job that has these `packages`";
        return Err(RefusalCode::Conflict
            .because(format!("job {id} cannot be run again: {fix}"))
            .into());
    }
    let provenance =
        Provenance { gitlab: job.gitlab, allowed_pools: job.allowed_pools, lease: None };
    let mut submission =
        Submission { project: job.project, spec, delivery, jobs: again, pin, packages, provenance };
    if !is_a_builder {
        submission = app.admission.add_packages(submission, None).await;
    }
    admit(&app, &caller, app.admission.add_baselines(submission).await, &[]).await
}

/// `changes` is a job with only some fields. Its `env` and `labels` are added to those of `spec`.
fn changed(spec: JobSpec, changes: &[u8]) -> Result<JobSpec, Invalid> {
    let changes: JobSpec = document::parse(changes)?;
    // It is no longer what that commit runs, and so is to join no baseline for it.
    let (mut merged, unset) =
        (json!(JobSpec { revision: None, ..spec }), json!(JobSpec::default()));
    let Value::Object(changes) = json!(changes) else { return Err(Invalid::whole("is no job")) };
    for (field, value) in changes.into_iter().filter(|(field, value)| unset[field] != *value) {
        let fix = "cannot change in a retry; submit the job anew";
        ensure(!SWEEP_FIELDS.contains(&&*field), &field, fix)?;
        match (&mut merged[&field], value) {
            (Value::Object(old), Value::Object(new)) if field == "env" || field == "labels" => {
                old.extend(new)
            }
            (old, new) => *old = new,
        }
    }
    document::read(merged.to_string().as_bytes()).map_err(|it| Invalid { line: None, ..it })
}

/// The attempt whose checkpoint a job resumes from, and where that is. `None` if it is gone.
pub(super) async fn source(
    app: &Shared,
    job: &Job,
) -> Result<Option<(AttemptId, Checkpoint)>, Refusal> {
    // Retention may be removing its files at this moment.
    let is_kept = |it: &Job| !retention::has_expired(it, app.config.storage.retention.outputs);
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
async fn resume(app: &Shared, job: &Job, spec: &mut JobSpec) -> Result<Option<JobId>, Refusal> {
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
