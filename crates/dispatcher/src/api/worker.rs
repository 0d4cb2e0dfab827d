//! The dispatcher's side of the worker protocol.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::routing::post;
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use stoker_common::AttemptId;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::protocol::{self, Assignment, LogChunk, LogReceipt, Renewal, Renewed, Report};
use stoker_planner::{Input, Standing};

use super::extract::{Body, Id, Parameters, bearer};
use super::{Answer, App, Refused, Shared, jobs, logs};
use crate::engine::Stopped;

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/{attempt}/claim", post(claim))
        .route("/{attempt}/renew", post(renew))
        .route("/{attempt}/log", post(log))
        .route("/{attempt}/finish", post(finish))
}

/// A worker that has shown the token of the attempt in the path.
struct Caller {
    attempt: AttemptId,
    worker: String,
}

impl FromRequestParts<Arc<Shared>> for Caller {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<Shared>) -> Answer<Self> {
        let Id(attempt) = Id::from_request_parts(parts, app).await?;
        if !bearer(&parts.headers).is_some_and(|token| app.vault.is_token_of(attempt, token)) {
            return Err(RefusalCode::Unauthorized
                .because("the token is not this attempt's")
                .into());
        }
        let worker = parts
            .headers
            .get(protocol::WORKER_HEADER)
            .and_then(|id| id.to_str().ok())
            .filter(|id| id.len() <= 64);
        let worker = worker.ok_or_else(|| {
            RefusalCode::Invalid
                .because(format!("the {} header is missing", protocol::WORKER_HEADER))
        })?;
        Ok(Self { attempt, worker: worker.to_owned() })
    }
}

impl Caller {
    /// Applies `input`, and refuses the caller unless the attempt is then running and its own.
    async fn standing(&self, app: &Shared, input: Option<Input>) -> Result<Standing, Refusal> {
        let (attempt, worker) = (self.attempt, self.worker.clone());
        app.engine
            .ask(input, move |view| view.planner.entry(attempt.job)?.standing(attempt, &worker))
            .await?
            .ok_or_else(gone)
    }
}

fn gone() -> Refusal {
    RefusalCode::Gone.because("this attempt is over, or is another worker's")
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body).map_err(|error| RefusalCode::Invalid.because(error.to_string()))
}

async fn claim(State(app): App, caller: Caller) -> Answer<Json<Assignment>> {
    let attempt = caller.attempt;
    let standing = caller
        .standing(&app, Some(Input::Claim { attempt, worker: caller.worker.clone() }))
        .await?;
    let (job, spec) = (app.engine.job(attempt.job).await?, jobs::spec_of(&app, attempt.job).await?);
    let about = [job.id.to_string(), job.name, job.project.to_string(), attempt.number.to_string()];
    let own = spec.env.into_iter().map(|(name, value)| (name.to_string(), value));
    let env =
        own.chain(protocol::JOB_VARIABLES.map(str::to_owned).into_iter().zip(about)).collect();
    Ok(Json(Assignment {
        command: spec.command,
        env,
        timeout: job.limits.timeout,
        terms: standing.terms,
    }))
}

async fn renew(State(app): App, caller: Caller, Body(body): Body) -> Answer<Json<Renewed>> {
    let Renewal { progress } = parse(&body)?;
    let renewal = Input::Renew { attempt: caller.attempt, worker: caller.worker.clone(), progress };
    Ok(Json(Renewed { stop: caller.standing(&app, Some(renewal)).await?.stop }))
}

async fn log(
    State(app): App,
    caller: Caller,
    Parameters(chunk): Parameters<LogChunk>,
    Body(body): Body,
) -> Answer<Json<LogReceipt>> {
    caller.standing(&app, None).await?;
    // In a task of its own, so that a dropped connection cannot leave a segment half recorded.
    let appended = tokio::spawn(async move { app.logs.append(caller.attempt, chunk, &body).await })
        .await
        .map_err(|_| Stopped)?;
    Ok(Json(appended.map_err(logs::storage)?.ok_or_else(gone)?))
}

async fn finish(
    State(app): App,
    caller: Caller,
    Body(body): Body,
) -> Answer<Json<serde_json::Value>> {
    caller.standing(&app, None).await?;
    let input = Input::Finish {
        attempt: caller.attempt,
        worker: caller.worker,
        report: parse::<Report>(&body)?.tamed(),
    };
    app.engine.ask(Some(input), |_| ()).await?;
    Ok(Json(serde_json::json!({})))
}
