//! Makes a new job of a finished one, with changes or from its checkpoint.

mod checkpoints;
mod steps;

use std::time::Instant;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use stoker_common::api::{Refusal, RefusalCode, Setting, Sweep};
use stoker_common::document::{self, Invalid, Part, ensure};
use stoker_common::{Job, JobId, JobSpec, Reason};

pub(super) use checkpoints::source;

use super::access::Who;
use super::extract::{Body, Id, Parameters};
use super::jobs::{delivery, find, spec_of, submitted};
use super::{Answer, App, Shared};
use crate::engine::{Dependency, NewJob, Provenance, Steps, Submission};
use steps::{Change, Redo, Selection};

/// These say which jobs there are, and a retry has those that it is given.
const FIXED_FIELDS: [&str; 4] = ["matrix", "seeds", "trials", "needs"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Retrying {
    /// Start from a copy of the job's checkpoint.
    #[serde(default)]
    resume: bool,
}

/// A job reaches one final state and stays there, so trying again makes a new job.
pub(super) async fn retry(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    Parameters(Retrying { resume }): Parameters<Retrying>,
    headers: HeaderMap,
    Body(changes): Body,
) -> Answer<(StatusCode, Response)> {
    let (job, delivery) = (find(&app, id).await?.into_jobs().swap_remove(0), delivery(&headers)?);
    if let Some(origin) = job.gitlab.as_ref().filter(|_| job.build().is_some()) {
        let fix = format!("only GitLab can run job {id} again; retry it at {}", origin.url);
        return Err(RefusalCode::Conflict.because(fix).into());
    }
    let old = JobSpec { key: None, ..spec_of(&app, &job).await? };
    let mut new = old.clone();
    if !changes.is_empty() {
        // A job from GitLab has the secrets and the standing of its branch, which vouch for its code.
        if job.gitlab.is_some() || job.is_builder() {
            let fix = "can be retried only as it is; submit a new job with the changes";
            return Err(RefusalCode::Conflict.because(format!("job {id} {fix}")).into());
        }
        new = changed(new, &changes)?;
        // The registry of an image that the project may not run is not called.
        stoker_planner::admit(&app.config, &job.project, &new)?;
    }

    let code_aside = |spec: &JobSpec| JobSpec { workdir: None, revision: None, ..spec.clone() };
    let change = match changes.is_empty() {
        true => Change::None,
        false if code_aside(&old) == code_aside(&new) => Change::Code,
        false => Change::Own,
    };
    let Selection { again, kept } =
        steps::select(&app, (id, &job), change, delivery.as_deref()).await?;
    let (mut steps, mut replaced) = (Steps { new: Vec::new(), kept }, Vec::new());
    for redo in again {
        let mut spec = JobSpec { key: None, ..spec_of(&app, &redo.jobs[0]).await? };
        if redo.id == id {
            spec = new.clone();
        } else if spec.workdir == old.workdir && new.workdir != old.workdir {
            // Steps that have shared their code go on sharing it.
            (spec.workdir, spec.revision) = (new.workdir.clone(), new.revision.clone());
        }
        replaced.push(redo.id);
        steps.new.push((prepare(&app, &redo, spec, resume).await?, redo.needs));
    }
    if resume && steps.new.iter().flat_map(|it| &it.0.jobs).all(|it| it.resumed_from.is_none()) {
        let why =
            "it saved nothing in `STOKER_CHECKPOINT_DIR`, or its pool has nowhere to keep that";
        let message = format!("job {id} has no checkpoint: {why}. Retry it without `--resume`");
        return Err(RefusalCode::Conflict.because(message).into());
    }
    let verdict = app.engine.submit(steps.delivered_as(delivery.clone())).await.answer().await?;
    let admitted = verdict.map_err(|(_, refused)| refused.refusal(&Part::default()))?;
    steps::note_successors(&app, &replaced, &admitted.jobs, delivery).await?;
    Ok(submitted(&app, &caller, admitted))
}

/// The jobs to run again. Of a sweep, those are the settings that neither succeeded nor were pruned, or
/// all if there are none. A setting is judged on all its seeds, so they all run again.
async fn repeated(app: &Shared, mut jobs: Vec<Job>) -> Result<Vec<Job>, Refusal> {
    if let [Job { id, sweep: Some(sweep), seeds: Some(2..), .. }] = jobs[..] {
        let all = find(app, sweep).await?.into_jobs();
        let own = Setting::all(&all).filter(|it| it.jobs().iter().any(|job| job.id == id));
        jobs = own.flat_map(Setting::jobs).cloned().collect();
    }
    if let Some(Job { id, state, .. }) = jobs.iter().find(|job| !job.state.is_final()) {
        let fix = format!("job {id} is still {state}; wait for it or cancel it first");
        return Err(RefusalCode::Conflict.because(fix));
    }
    let has_failed = |it: &Setting| match it.decider() {
        Job { reason: Some(Reason::Completed | Reason::Pruned), .. } => false,
        // Most trials of a search are expected to miss their gates.
        job => job.trials.is_none() || !it.is_whole(),
    };
    if Setting::all(&jobs).any(|it| has_failed(&it)) {
        jobs = Setting::all(&jobs).filter(has_failed).flat_map(Setting::jobs).cloned().collect();
    }
    Ok(jobs)
}

async fn prepare(
    app: &Shared,
    redo: &Redo,
    mut spec: JobSpec,
    resume: bool,
) -> Result<Submission, Refusal> {
    let (id, job, jobs) = (redo.id, redo.jobs[0].clone(), repeated(app, redo.jobs.clone()).await?);
    // A seed that had run to its end would have nothing left to train, and so no metrics.
    let is_whole =
        |job: &Job| job.attempts.last().is_some_and(|it| it.reason == Some(Reason::Completed));
    let (mut again, are_all_whole) = (Vec::new(), jobs.iter().all(is_whole));
    let is_partial = jobs.len() < redo.jobs.len() || job.continues.is_some();
    let continues = (is_partial && job.sweep == Some(id)).then_some(id);
    let has_succeeded =
        Sweep::decider(&jobs).is_some_and(|it| it.reason == Some(Reason::Completed));
    // Otherwise the result would be chosen from old work and new together.
    let starts_over = redo.is_stale()
        || (continues.is_some() && has_succeeded && jobs.len() == redo.jobs.len() && !resume);
    if starts_over {
        let anew = |matrix| NewJob { retry_of: Some(job.id), ..NewJob::from(matrix) };
        again.extend(spec.combinations().into_iter().map(anew));
    }
    for old in jobs.into_iter().filter(|_| !starts_over) {
        let resumed_from = if resume && (are_all_whole || !is_whole(&old)) {
            checkpoints::resume(app, &old, &mut spec).await?
        } else {
            None
        };
        let (matrix, retry_of) = (old.matrix, Some(old.id));
        again.push(NewJob { matrix, retry_of, resumed_from, continues, gates: None });
    }
    // It runs the very image that the first job did, unless its kind has been given another.
    let image = stoker_planner::route(&app.config, &spec).ok().and_then(|resolved| resolved.image);
    let pin = match job.base_image().filter(|_| job.image_digest.is_some() && job.image == image) {
        Some(exact) => app.admission.registries.pin(&exact, Instant::now()).await,
        None => app.admission.registries.pin_job(&spec, Instant::now()).await,
    };
    let pin = app.admission.check_workdir(&job.project, &spec).await.and(pin);
    let key = job.packages.as_ref().filter(|_| job.is_builder()).map(|it| it.key.clone());
    let (is_a_builder, unbuilt_at) = (key.is_some(), std::time::SystemTime::now().into());
    let packages = Ok(key.map(|key| Dependency::Builds { key, unbuilt_at }));
    if is_a_builder && job.image != image {
        let fix = "its kind now has another image; submit a job that has these `packages`";
        return Err(RefusalCode::Conflict.because(format!("job {id} cannot be run again: {fix}")));
    }
    let provenance =
        Provenance { gitlab: job.gitlab, allowed_pools: job.allowed_pools, lease: None };
    let mut submission = Submission {
        project: job.project,
        spec,
        delivery: None,
        jobs: again,
        pin,
        packages,
        provenance,
    };
    if !is_a_builder {
        submission = app.admission.add_packages(submission, None).await;
    }
    Ok(app.admission.add_baselines(submission).await)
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
        ensure(!FIXED_FIELDS.contains(&&*field), &field, fix)?;
        match (&mut merged[&field], value) {
            (Value::Object(old), Value::Object(new)) if field == "env" || field == "labels" => {
                old.extend(new)
            }
            (old, new) => *old = new,
        }
    }
    document::read(merged.to_string().as_bytes()).map_err(|it| Invalid { line: None, ..it })
}
