//! Submitting, reading, cancelling and retrying jobs.

use std::time::Instant;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use stoker_common::api::{
    Found, IDEMPOTENCY_HEADER, Refusal, RefusalCode, Setting, Submitted, Sweep,
};
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{Duration, Job, JobId, JobSpec, Project, Reason};
use stoker_planner::Input;

use super::access::{Caller, Who};
use super::extract::{Body, Id, Parameters};
use super::{Answer, App, Shared, many};
use crate::engine::{Dependency, NewJob, Provenance, Submission, Target};
use crate::store;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InProject {
    /// The job's project. By default, `default`.
    pub(super) project: Option<Project>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Submitting {
    /// The job's project. By default, `default`.
    project: Option<Project>,
    /// Cancel the job if `POST /v1/jobs/{id}/lease` is not called this often, such as `2m`.
    lease: Option<Duration>,
}

pub(super) async fn submit(
    State(app): App,
    Extension(caller): Who,
    Parameters(Submitting { project, lease }): Parameters<Submitting>,
    headers: HeaderMap,
    Body(source): Body,
) -> Answer<(StatusCode, Response)> {
    ensure(lease.is_none_or(|it| it >= Duration::seconds(1)), "lease", "must be at least `1s`")?;
    let (project, spec) = (caller.project(project)?, document::read(&source)?);
    let spec = caller.confine(&app.config, spec).map_err(|it| it.located_in(&source))?;
    let provenance = Provenance { lease, ..caller.provenance() };
    let submission = app.admission.prepare(project, spec, provenance, Instant::now()).await;
    let mut delivery = delivery(&headers)?;
    if let Some(pipeline) = caller.pipeline() {
        delivery = delivery.map(|id| format!("gitlab/{}/{id}", pipeline.job.job));
    }
    admit(&app, &caller, Submission { delivery, ..submission }, &source).await
}

/// Of a sweep, it renews every job's.
pub(super) async fn renew(State(app): App, Id(id): Id<JobId>) -> Answer<StatusCode> {
    for job in find(&app, id).await?.into_jobs().iter().filter(|job| !job.state.is_final()) {
        app.engine.tell(Input::Attend(job.id)).await;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// A job reaches one final state and stays there, so trying again makes a new job. Of a sweep, it
/// tries the settings that neither succeeded nor were pruned, or all if there are none. A setting
/// is judged on all its seeds, so they all run again.
pub(super) async fn retry(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    headers: HeaderMap,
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
    let spec = JobSpec { key: None, ..spec_of(&app, &job).await? };
    // It runs the very image that the first job did, unless its kind has been given another.
    let image = stoker_planner::route(&app.config, &spec).ok().and_then(|resolved| resolved.image);
    let pin = match job.base_image().filter(|_| job.image_digest.is_some() && job.image == image) {
        Some(exact) => app.admission.registries.pin(&exact, Instant::now()).await,
        None => app.admission.registries.pin_job(&spec, Instant::now()).await,
    };
    let pin = app.admission.check_workdir(&job.project, &spec).await.and(pin);
    let again = |job: Job| NewJob { matrix: job.matrix, retry_of: Some(job.id), gates: None };
    let jobs = jobs.into_iter().map(again).collect();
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
        Submission { project: job.project, spec, delivery, jobs, pin, packages, provenance };
    if !is_a_builder {
        submission = app.admission.add_packages(submission, None).await;
    }
    admit(&app, &caller, app.admission.add_baselines(submission).await, &[]).await
}

async fn admit(
    app: &Shared,
    caller: &Caller,
    submission: Submission,
    source: &[u8],
) -> Answer<(StatusCode, Response)> {
    let answer = app.engine.submit(submission).await.answer().await?;
    let admitted = answer.map_err(|refused| refused.refusal(source))?;
    let id = admitted.jobs.first().map(|job| job.sweep.unwrap_or(job.id));
    let link = id.and_then(|id| app.links.make(caller.key(), Some(id)));
    let status = if admitted.is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, many::respond(Submitted { jobs: admitted.jobs, link }, |it| &mut it.jobs)))
}

pub(super) fn delivery(headers: &HeaderMap) -> Result<Option<String>, Invalid> {
    let Some(value) = headers.get(IDEMPOTENCY_HEADER) else { return Ok(None) };
    let id = value.to_str().unwrap_or_default();
    ensure((1..=255).contains(&id.len()), "Idempotency-Key", "must be 1 to 255 ASCII characters")?;
    Ok(Some(format!("http/{id}")))
}

pub(super) async fn spec_of(app: &Shared, job: &Job) -> Result<JobSpec, store::Error> {
    let id = job.sweep.unwrap_or(job.id);
    let sealed = app.store.read(move |store| store.payload(id)).await?;
    app.vault.open(id, sealed).ok_or_else(|| store::Error::Damaged(format!("payload/{id}")))
}

/// A sweep is read off the engine's thread, because it may have a thousand jobs.
pub(super) async fn find(app: &Shared, id: JobId) -> Result<Found, Refusal> {
    match app.job(id).await {
        Err(Refusal { code: RefusalCode::NotFound, .. }) => {}
        job => return Ok(Found::Job(Box::new(job?))),
    }
    let jobs = app.store.read(move |store| store.sweep(id)).await?;
    let sweep = Sweep::of(app.engine.ask(None, |view| view.freshen(jobs)).await?);
    sweep.map(Found::Sweep).ok_or_else(|| Target::Id(id, None).not_found())
}

pub(super) fn no_attempt(job: &Job, number: u32) -> Refusal {
    let (id, count) = (job.id, job.attempts.len());
    RefusalCode::NotFound.because(format!("job {id} has no attempt {number}; it has had {count}"))
}

pub(super) async fn get(State(app): App, Id(id): Id<JobId>) -> Answer<Response> {
    Ok(many::found(find(&app, id).await?))
}

pub(super) async fn cancel(State(app): App, Id(id): Id<JobId>) -> Answer<Response> {
    let target = Target::Id(id, None);
    let found = app.engine.cancel(target.clone()).await.answer().await?;
    Ok(many::found(found.ok_or_else(|| target.not_found())?))
}
