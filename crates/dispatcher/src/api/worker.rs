//! The dispatcher's side of the worker protocol.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use object_store::path::Path;
use serde::de::DeserializeOwned;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::document::{Invalid, ensure};
use stoker_common::gitlab::{Build, Parting};
use stoker_common::protocol::{
    self, Assignment, Claim, Finished, LogChunk, LogReceipt, Renewed, Report, Resume,
};
use stoker_common::{AttemptId, Cause, Checkpoint, History, Job, JobId, Reason};
use stoker_planner::{Input, LeaseStatus, Status};

use super::extract::{Body, Id, Parameters, bearer};
use super::throttle::Place;
use super::{
    Answer, App, Refused, Shared, assignment, files, inspect, jobs, layers, retry, to_its_end,
};
use crate::engine::View;
use crate::storage;
use crate::util::messages::output_tail;

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/{attempt}/claim", post(claim))
        .route("/{attempt}/renew", post(renew))
        .route("/{attempt}/log", post(log))
        .route("/{attempt}/history", post(history))
        .route("/{attempt}/workdir", post(workdir))
        .route("/{attempt}/checkpoint", post(checkpoint))
        .route("/{attempt}/input", post(input))
        .route("/{attempt}/outputs", post(outputs))
        .route("/{attempt}/rank-outputs", post(rank_outputs))
        .route("/{attempt}/finish", post(finish))
        .route("/{attempt}/false-start", post(false_start))
        .route("/{attempt}/session", post(inspect::listen))
        .route("/{attempt}/session-output", post(inspect::output))
        .merge(layers::routes())
}

/// A worker that has shown the token of the attempt in the path.
pub(super) struct Caller {
    pub(super) attempt: AttemptId,
    worker: String,
    /// Its turn to have a body read.
    _turn: Place,
}

impl FromRequestParts<Arc<Shared>> for Caller {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<Shared>) -> Answer<Self> {
        let Id(attempt) = Id::from_request_parts(parts, app).await?;
        if !bearer(&parts.headers).is_some_and(|token| app.vault.is_token_of(attempt, token)) {
            let why = "the token is not this attempt's";
            return Err(RefusalCode::Unauthorized.because(why).into());
        }
        let name = protocol::WORKER_HEADER;
        let worker = parts.headers.get(name).and_then(|id| id.to_str().ok());
        let missing = || RefusalCode::Invalid.because(format!("the {name} header is missing"));
        let worker = worker.filter(|id| id.len() <= 64).ok_or_else(missing)?;
        // A visitor's flood must not crowd out the job's own renewals.
        let account = if parts.uri.path().contains("/session") { "visits" } else { "attempt" };
        let places = app.throttle.admit(format!("{account}:{attempt}"), Instant::now())?;
        Ok(Self { attempt, worker: worker.to_owned(), _turn: places.for_a_body().await })
    }
}

impl Caller {
    /// Applies `input`, and refuses the caller unless the attempt is then running and its own.
    pub(super) async fn lease_status(
        &self,
        app: &Shared,
        input: Option<Input>,
    ) -> Result<LeaseStatus, Refusal> {
        let (attempt, worker) = (self.attempt, self.worker.clone());
        let read = move |view: &View| lease_status(view, attempt, &worker);
        app.engine.ask(input, read).await?.ok_or_else(gone)
    }

    /// Like [`Self::lease_status`], and gives the job from the same trip to the engine.
    pub(super) async fn job(
        &self,
        app: &Shared,
        input: Option<Input>,
    ) -> Result<(LeaseStatus, Job), Refusal> {
        let (attempt, worker) = (self.attempt, self.worker.clone());
        let read = move |view: &View| {
            lease_status(view, attempt, &worker).zip(view.planner.job(attempt.job))
        };
        app.engine.ask(input, read).await?.ok_or_else(gone)
    }

    /// The attempt's job, whether or not it has been claimed, until it has ended or has another.
    pub(super) async fn live_job(&self, app: &Shared) -> Result<Job, Refusal> {
        let attempt = self.attempt;
        let job = app.engine.ask(None, move |view| view.planner.job(attempt.job)).await?;
        job.filter(|it| it.is_at(attempt) && !it.state.is_final()).ok_or_else(gone)
    }
}

fn lease_status(view: &View, attempt: AttemptId, worker: &str) -> Option<LeaseStatus> {
    view.planner.entry(attempt.job)?.lease_status(attempt, worker)
}

pub(super) fn gone() -> Refusal {
    RefusalCode::Gone.because("this attempt is over, or is another worker's")
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body).map_err(|error| RefusalCode::Invalid.because(error.to_string()))
}

async fn claim(
    State(app): App,
    caller: Caller,
    Parameters(worker): Parameters<Claim>,
) -> Answer<Json<Assignment>> {
    let attempt = caller.attempt;
    let (id, address) = (caller.worker.clone(), worker.address);
    let claim = Input::Claim { attempt, worker: id.clone(), address };
    let read = move |view: &View| {
        let entry = view.planner.entry(attempt.job)?;
        let lease = entry.lease_status(attempt, &id).zip(view.planner.job(attempt.job));
        (lease.is_some() || entry.is_launching(attempt)).then(|| (lease, entry.addresses()))
    };
    let (lease, addresses) = app.engine.ask(Some(claim), read).await?.ok_or_else(gone)?;
    let Some((lease, job)) = lease else {
        if !worker.ranks {
            let why =
                "its worker is too old for `nodes`; rebuild the image, or take it out of `images`";
            let status = Status::FalseStart(Reason::Configuration.because(why));
            app.engine.tell(Input::Observed { attempt, status }).await;
        }
        return Err(RefusalCode::Conflict.because("not every rank has asked yet").into());
    };
    let spec = jobs::spec_of(&app, &job).await?;
    let misconfigured = |invalid: Invalid| Reason::Configuration.because(invalid.to_string());
    let source = retry::source(&app, &job).await?;
    let require = |is_known, field| {
        let why = "its worker is too old for that; rebuild the image, or take it out of `images`";
        ensure(is_known, field, why).map_err(misconfigured)
    };
    let assignment = layers::step(&app, (&job, &spec), worker).await?.and_then(|packages| {
        let build = build_of(&app, &job).map_err(misconfigured)?;
        let resume = job.resumed_from.map(|from| {
            require(worker.resumes, "--resume")?;
            let gone = || Reason::ResumeFailed.because(format!("job {from} is past its retention"));
            let is_a_folder = source.ok_or_else(gone)?.1 == Checkpoint::Folder;
            let folder = is_a_folder.then(|| app.isolation.resumed_folder(&job, from));
            Ok::<_, Cause>(Resume { job: from, folder })
        });
        let resume = resume.transpose()?;
        require(worker.lingers || job.limits.keep_on_failure.is_none(), "keep_on_failure")?;
        let rest = assignment::make(&app.config, &app.isolation, attempt, (job, spec), lease.terms);
        let rest = rest.map_err(misconfigured)?;
        require(worker.inputs || rest.inputs.is_empty(), "needs")?;
        Ok(Assignment { build, packages, addresses, resume, ..rest })
    });
    match assignment {
        Ok(assignment) => Ok(Json(assignment)),
        Err(cause) => {
            let report = cause.into();
            app.engine.tell(Input::Finish { attempt, worker: caller.worker, report }).await;
            Err(gone().into())
        }
    }
}

fn build_of(app: &Shared, job: &Job) -> Result<Option<Box<Build>>, Invalid> {
    let Some(origin) = job.gitlab.as_ref().filter(|_| job.build().is_some()) else {
        return Ok(None);
    };
    let accepted = app.gitlab.as_ref().and_then(|gitlab| gitlab.accepted(job));
    let build = accepted.and_then(|accepted| accepted.build(origin).ok());
    // The worker needs the verdict for `after_script` and `when`, before the planner has given it.
    let mut build = build.ok_or_else(|| Invalid::whole("GitLab has ended the job"))?;
    build.gates.retain(|gate| !gate.uses_baseline());
    build.baseline_gates.extend(job.gates.iter().filter(|it| it.gate.uses_baseline()).cloned());
    Ok(Some(Box::new(build)))
}

async fn renew(State(app): App, caller: Caller, Body(body): Body) -> Answer<Json<Renewed>> {
    let (attempt, worker, renewal) = (caller.attempt, caller.worker.clone(), parse(&body)?);
    let LeaseStatus { stop, gang, .. } =
        caller.lease_status(&app, Some(Input::Renew { attempt, worker, renewal })).await?;
    let mut reply = Renewed {
        stop: stop.is_some(),
        resumes: stop == Some(Reason::Preempted),
        parting: None,
        gang,
        has_visitor: app.sessions.has_visitor(attempt),
    };
    if let Some(gitlab) = app.gitlab.as_ref().filter(|_| reply.stop && !reply.resumes) {
        let job = app.job(attempt.job).await?;
        reply.parting = job.build().map(|_| match (gitlab.accepted(&job), stop) {
            (None, _) => Parting::Abandoned,
            (_, Some(Reason::Timeout)) => Parting::TimedOut,
            _ => Parting::Cancelled,
        });
    }
    Ok(Json(reply))
}

async fn history(State(app): App, caller: Caller, Body(body): Body) -> Answer<Json<()>> {
    caller.lease_status(&app, None).await?;
    let history = Some(parse(&body)?).filter(History::is_sound);
    let json = history.and_then(|history| serde_json::to_vec(&history).ok());
    let json = json.ok_or_else(|| RefusalCode::Invalid.because("the history is out of bounds"))?;
    Ok(Json(app.files.put_history(caller.attempt, json.into()).await?))
}

async fn workdir(State(app): App, caller: Caller) -> Answer<Response> {
    let (_, job) = caller.job(&app, None).await?;
    let missing = || RefusalCode::NotFound.because("the workdir is not in storage");
    let path = storage::workdir_path(&job.project, &job.workdir.ok_or_else(missing)?);
    Ok(files::respond(app.files.download(&path).await?.ok_or_else(missing)?))
}

/// The outputs among which is the checkpoint that the job resumes from.
async fn checkpoint(State(app): App, caller: Caller) -> Answer<Response> {
    let (_, job) = caller.job(&app, None).await?;
    let missing = || RefusalCode::NotFound.because("the checkpoint is not in storage");
    let path = storage::outputs_path(retry::source(&app, &job).await?.ok_or_else(missing)?.0);
    Ok(files::respond(app.files.download(&path).await?.ok_or_else(missing)?))
}

#[derive(serde::Deserialize)]
struct OfJob {
    job: JobId,
}

/// The outputs of a job that this one needs.
async fn input(
    State(app): App,
    caller: Caller,
    Parameters(OfJob { job: source }): Parameters<OfJob>,
) -> Answer<Response> {
    let (_, job) = caller.job(&app, None).await?;
    let missing = || RefusalCode::NotFound.because("those outputs are not in storage");
    let attempt = job.parents.iter().filter_map(|it| it.outputs).find(|it| it.job == source);
    let path = storage::outputs_path(attempt.ok_or_else(missing)?);
    Ok(files::respond(app.files.download(&path).await?.ok_or_else(missing)?))
}

/// The size of the files in an archive that is sent as it is packed.
#[derive(serde::Deserialize)]
pub(super) struct Contents {
    size: Option<u64>,
}

pub(super) async fn receive(
    app: Arc<Shared>,
    path: Path,
    Contents { size }: Contents,
    body: axum::body::Body,
) -> Answer<Json<()>> {
    let storing =
        async move { app.files.put_from_worker(&path, body.into_data_stream(), size).await };
    Ok(Json(to_its_end(storing).await?))
}

async fn outputs(
    State(app): App,
    caller: Caller,
    Parameters(contents): Parameters<Contents>,
    body: axum::body::Body,
) -> Answer<Json<()>> {
    let (attempt, lease) = (caller.attempt, caller.lease_status(&app, None).await?);
    if lease.terms.saving == stoker_common::Duration::ZERO {
        return Err(RefusalCode::Invalid.because("the job names no outputs").into());
    }
    receive(app, storage::outputs_path(attempt), contents, body).await
}

#[derive(serde::Deserialize)]
struct OfRank {
    rank: u32,
}

/// What another rank has stored, for rank 0 to add to its own outputs.
async fn rank_outputs(
    State(app): App,
    caller: Caller,
    Parameters(OfRank { rank }): Parameters<OfRank>,
) -> Answer<Response> {
    caller.lease_status(&app, None).await?;
    let archive = app.files.download(&storage::outputs_path(caller.attempt.at(rank))).await?;
    Ok(files::respond(archive.ok_or_else(|| RefusalCode::NotFound.because("it has stored none"))?))
}

async fn log(
    State(app): App,
    caller: Caller,
    Parameters(chunk): Parameters<LogChunk>,
    Body(body): Body,
) -> Answer<Json<LogReceipt>> {
    caller.lease_status(&app, None).await?;
    let appending = async move {
        app.logs.append(caller.attempt, chunk, &body).await.map_err(storage::refusal)
    };
    Ok(Json(to_its_end(appending).await?.ok_or_else(gone)?))
}

async fn finish(State(app): App, caller: Caller, Body(body): Body) -> Answer<Json<Finished>> {
    let (attempt, worker) = (caller.attempt, caller.worker.clone());
    let report = parse::<Report>(&body)?.tamed();
    let has_merged =
        attempt.rank == 0 && report.cause.reason == Reason::Completed && report.outputs.is_some();
    // Of an attempt that has been given up, this still says that the next can begin.
    let input = Input::Finish { attempt, worker, report };
    let id = caller.worker.clone();
    let before = move |view: &View| lease_status(view, attempt, &id);
    let after = move |view: &View| {
        let job = view.job(attempt.job).ok().flatten().map(|job| (job.state, job.needs.ranks()));
        (job, lease_status(view, attempt, &caller.worker).is_some_and(|it| it.lingers))
    };
    let (lease, (job, is_kept)) = app.engine.ask_around(before, input, after).await?;
    lease.ok_or_else(gone)?;
    let (state, ranks) = job.unzip();
    // Rank 0's archive has all of the others' files. One that stays goes with the job's outputs.
    for rank in (1..ranks.unwrap_or(0)).filter(|_| has_merged) {
        let _ = app.files.remove(&storage::outputs_path(attempt.at(rank))).await;
    }
    Ok(Json(Finished { succeeded: state == Some(stoker_common::State::Succeeded), is_kept }))
}

/// From what was to start the worker, with its last output. An attempt that runs is left to run.
async fn false_start(State(app): App, caller: Caller, Body(body): Body) -> Json<()> {
    let why = output_tail(&String::from_utf8_lossy(&body));
    let status = Status::FalseStart(Reason::WorkerFailed.because(format!("did not start: {why}")));
    app.engine.tell(Input::Observed { attempt: caller.attempt, status }).await;
    Json(())
}
