//! Why a job waits, and what is to be expected of one, before or after it is submitted.

use std::time::{Instant, SystemTime};

use axum::extract::State;
use axum::{Extension, Json};
use stoker_common::api::{Explanation, Preview, Refusal, RefusalCode, Resolved};
use stoker_common::{Job, JobId, JobSpec, Project, document};
use stoker_planner::{JobHistory, PlannerState};

use super::access::{Caller, Who};
use super::extract::{Body, Id, Parameters};
use super::jobs::{self, InProject};
use super::{Answer, App, Shared};
use crate::engine::Target;
use crate::store::SCAN_BATCH;

/// How many of the latest jobs are looked through for timings. It is more than a sweep has.
const LOOK_BACK: usize = 8 * SCAN_BATCH;

/// The job, its route and its image's digest.
async fn check(
    app: &Shared,
    caller: &Caller,
    project: &Project,
    source: &[u8],
) -> Result<(JobSpec, Resolved, Option<String>), Refusal> {
    let locate = |invalid: document::Invalid| invalid.located_in(source);
    let spec = caller.confine(&app.config, document::read(source)?).map_err(locate)?;
    let resolved = stoker_planner::admit(&app.config, project, &spec).map_err(locate)?;
    let pinned = app.admission.registries.pin_job(&spec, Instant::now()).await.map_err(locate)?;
    Ok((spec, resolved, pinned.digest))
}

pub(super) async fn validate(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<InProject>,
    Body(source): Body,
) -> Answer<Json<Resolved>> {
    Ok(Json(check(&app, &caller, &caller.project(query.project)?, &source).await?.1))
}

pub(super) async fn preview(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<InProject>,
    Body(source): Body,
) -> Answer<Json<Preview>> {
    let project = caller.project(query.project)?;
    let ((spec, resolved, digest), history) =
        (check(&app, &caller, &project, &source).await?, history(&app).await?);
    let now = || SystemTime::now().into();
    let preview = move |planner: &PlannerState| match planner.over_budget(&project, now()) {
        Some(why) => Err(RefusalCode::OverBudget.because(why)),
        None => Ok(planner.preview(project, &spec, resolved, digest, &history)),
    };
    Ok(Json(app.engine.query(preview).await??))
}

/// Of a sweep, it explains the first job that waits, or else that has not succeeded.
pub(super) async fn explain(State(app): App, Id(id): Id<JobId>) -> Answer<Json<Explanation>> {
    use stoker_common::State::{Queued, Succeeded};
    let interest = |job: &Job| (job.state != Queued, job.state.is_final(), job.state == Succeeded);
    let job = jobs::find(&app, id).await?.into_jobs().into_iter().min_by_key(interest);
    let job = job.ok_or_else(|| Target::Id(id, None).not_found())?;
    let (id, history) =
        (job.id, if job.state.is_final() { JobHistory::default() } else { history(&app).await? });
    Ok(Json(match app.engine.query(move |planner| planner.explain(id, &history)).await? {
        Some(explanation) => explanation,
        None => {
            let job = app.job(id).await?;
            Explanation { job, position: None, estimate: None, nodes: Vec::new(), silence: None }
        }
    }))
}

pub(super) async fn history(app: &Shared) -> Result<JobHistory, Refusal> {
    let (mut history, mut before) = (JobHistory::default(), u64::MAX);
    for _ in 0..LOOK_BACK / SCAN_BATCH {
        let batch = app.store.read(move |store| store.jobs(before, SCAN_BATCH, false)).await?;
        batch.iter().for_each(|entry| history.note(&entry.job));
        let Some(oldest) = batch.last() else { break };
        before = oldest.number;
    }
    Ok(history)
}
