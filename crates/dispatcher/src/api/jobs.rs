//! Submitting, reading, cancelling and retrying jobs.

use std::collections::BTreeMap;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use stoker_common::api::{
    Explanation, IDEMPOTENCY_HEADER, JobPage, RefusalCode, Resolved, Submitted,
};
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{Job, JobId, JobSpec, KindName, PoolName, Project};

use super::extract::{Body, Id, Parameters};
use super::{Answer, App, Shared};
use crate::engine::{Submission, Target};
use crate::store;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// Jobs are read this many at a time, because a commit waits for a read to end.
const SCAN_BATCH: usize = 256;
/// After this many jobs a page comes back short, with a cursor, so that a rare filter is bounded.
const MAX_SCAN: usize = 10_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InProject {
    /// The job's project. By default, `default`.
    pub(super) project: Option<Project>,
}

pub(super) async fn submit(
    State(app): App,
    Parameters(query): Parameters<InProject>,
    headers: HeaderMap,
    Body(source): Body,
) -> Answer<(StatusCode, Json<Submitted>)> {
    let (project, spec) = (query.project.unwrap_or_default(), document::read(&source)?);
    let pin = app.engine.registries.pin_job(&spec, Instant::now()).await;
    admit(
        &app,
        Submission { project, spec, delivery: delivery(&headers)?, retry_of: None, pin },
        &source,
    )
    .await
}

pub(super) async fn validate(
    State(app): App,
    Parameters(query): Parameters<InProject>,
    Body(source): Body,
) -> Answer<Json<Resolved>> {
    app.engine.config.admit_project(&query.project.unwrap_or_default())?;
    let spec = document::read(&source)?;
    let pin = app.engine.registries.pin_job(&spec, Instant::now()).await;
    let resolved = pin.and_then(|_| stoker_planner::route(&app.engine.config, &spec));
    Ok(Json(resolved.map_err(|invalid| invalid.located_in(&source))?))
}

/// A job reaches one final state and stays there, so trying again makes a new job.
pub(super) async fn retry(
    State(app): App,
    Id(id): Id<JobId>,
    headers: HeaderMap,
) -> Answer<(StatusCode, Json<Submitted>)> {
    let job = app.engine.job(id).await?;
    if !job.state.is_final() {
        return Err(RefusalCode::Conflict
            .because(format!("job {id} is still {}; wait for it or cancel it first", job.state))
            .into());
    }
    let spec = JobSpec { key: None, ..spec_of(&app, id).await? };
    // It runs the very image that the first job did, unless its kind has been given another.
    let image =
        stoker_planner::route(&app.engine.config, &spec).ok().and_then(|resolved| resolved.image);
    let pin = match job.exact_image().filter(|_| job.image_digest.is_some() && job.image == image) {
        Some(exact) => app.engine.registries.pin(&exact, Instant::now()).await,
        None => app.engine.registries.pin_job(&spec, Instant::now()).await,
    };
    admit(
        &app,
        Submission {
            project: job.project,
            spec,
            delivery: delivery(&headers)?,
            retry_of: Some(id),
            pin,
        },
        &[],
    )
    .await
}

async fn admit(
    app: &Shared,
    submission: Submission,
    source: &[u8],
) -> Answer<(StatusCode, Json<Submitted>)> {
    let admitted = app
        .engine
        .submit(submission)
        .await
        .answer()
        .await?
        .map_err(|refused| refused.refusal(source))?;
    Ok((
        if admitted.is_new { StatusCode::CREATED } else { StatusCode::OK },
        Json(Submitted { jobs: vec![admitted.job] }),
    ))
}

pub(super) fn delivery(headers: &HeaderMap) -> Result<Option<String>, Invalid> {
    let Some(value) = headers.get(IDEMPOTENCY_HEADER) else { return Ok(None) };
    let id = value.to_str().unwrap_or_default();
    ensure((1..=255).contains(&id.len()), "Idempotency-Key", "must be 1 to 255 ASCII characters")?;
    Ok(Some(format!("http/{id}")))
}

pub(super) async fn spec_of(app: &Shared, id: JobId) -> Result<JobSpec, store::Error> {
    let sealed = app.store.read(move |store| store.payload(id)).await?;
    app.vault.open(id, sealed).ok_or_else(|| store::Error::Damaged(format!("payload/{id}")))
}

pub(super) async fn get(State(app): App, Id(id): Id<JobId>) -> Answer<Json<Job>> {
    Ok(Json(app.engine.job(id).await?))
}

pub(super) async fn cancel(State(app): App, Id(id): Id<JobId>) -> Answer<Json<Job>> {
    let target = Target::Id(id, None);
    Ok(Json(
        app.engine
            .cancel(target.clone())
            .await
            .answer()
            .await?
            .ok_or_else(|| target.not_found())?,
    ))
}

pub(super) async fn explain(State(app): App, Id(id): Id<JobId>) -> Answer<Json<Explanation>> {
    Ok(Json(match app.engine.ask(None, move |view| view.planner.explain(id)).await? {
        Some(explanation) => explanation,
        None => Explanation { job: app.engine.job(id).await?, position: None, nodes: Vec::new() },
    }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Only this project's jobs.
    project: Option<Project>,
    /// Only jobs in these states, separated by commas.
    state: Option<String>,
    /// Only this pool's jobs.
    pool: Option<PoolName>,
    /// Only jobs of this kind.
    kind: Option<KindName>,
    /// Only jobs with this key.
    key: Option<String>,
    /// Only jobs with all these labels, as a JSON object or as one `name=value`.
    label: Option<String>,
    /// The most jobs on a page. By default 100.
    #[schemars(range(min = 1, max = MAX_PAGE))]
    limit: Option<usize>,
    /// The last page's `next`.
    cursor: Option<String>,
}

impl Listing {
    fn states(&self) -> Result<Option<Vec<stoker_common::State>>, Invalid> {
        let states = self.state.as_ref().map(|states| states.split(',').map(str::parse).collect());
        states
            .transpose()
            .map_err(|error: serde::de::value::Error| Invalid::new("state", error.to_string()))
    }

    fn labels(&self) -> Result<BTreeMap<String, String>, Invalid> {
        let Some(text) = &self.label else { return Ok(BTreeMap::new()) };
        let pair = || {
            text.split_once('=').map(|(name, value)| [(name.to_owned(), value.to_owned())].into())
        };
        serde_json::from_str(text)
            .ok()
            .or_else(pair)
            .ok_or_else(|| Invalid::new("label", "write it as `name=value`, or as a JSON object"))
    }
}

pub(super) async fn list(
    State(app): App,
    Parameters(query): Parameters<Listing>,
) -> Answer<Json<JobPage>> {
    let (states, labels, limit) =
        (query.states()?, query.labels()?, query.limit.unwrap_or(DEFAULT_PAGE));
    ensure((1..=MAX_PAGE).contains(&limit), "limit", format!("must be 1 to {MAX_PAGE}"))?;
    let cursor = query.cursor.as_deref().map_or(Ok(u64::MAX), str::parse);
    let before =
        cursor.map_err(|_| Invalid::new("cursor", "is not the `next` of an earlier page"))?;
    let unfinished_only =
        states.as_ref().is_some_and(|states| !states.iter().any(|state| state.is_final()));
    let matches = |job: &Job| {
        query.project.as_ref().is_none_or(|project| *project == job.project)
            && query.pool.as_ref().is_none_or(|pool| *pool == job.pool)
            && query.kind.as_ref().is_none_or(|kind| *kind == job.kind)
            && (query.key.is_none() || query.key == job.key)
            && states.as_ref().is_none_or(|states| states.contains(&job.state))
            && labels.iter().all(|(name, value)| job.labels.get(name) == Some(value))
    };

    let (mut found, mut before, mut scanned, mut more) = (Vec::new(), before, 0, true);
    while more && found.len() < limit && scanned < MAX_SCAN {
        let batch =
            app.store.read(move |store| store.jobs(before, SCAN_BATCH, unfinished_only)).await?;
        (more, scanned) = (batch.len() == SCAN_BATCH, scanned + SCAN_BATCH);
        for entry in batch {
            if found.len() == limit {
                more = true;
                break;
            }
            before = entry.number;
            found.extend(Some(entry.job).filter(matches));
        }
    }
    // The planner has what is not stored: the latest progress, and why a job waits.
    let freshen = move |view: &crate::engine::View| {
        found
            .into_iter()
            .map(|stored: Job| {
                view.planner
                    .job(stored.id)
                    .filter(|live| live.state == stored.state)
                    .unwrap_or(stored)
            })
            .collect()
    };
    Ok(Json(JobPage {
        jobs: app.engine.ask(None, freshen).await?,
        next: more.then(|| before.to_string()),
    }))
}
