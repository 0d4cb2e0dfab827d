//! `exec`, `cp` and `stack`: who may look inside which job, and the calls that carry a session.

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use stoker_common::api::{Found, RefusalCode};
use stoker_common::inspect::{SESSION_HEADER, Task, Tool};
use stoker_common::{Job, JobId, State as JobState};

use super::access::{Caller, Who};
use super::extract::{Body, Id, Parameters};
use super::{Answer, App, Shared, jobs, worker};
use crate::engine::View;

/// Without the second, nginx would hold the output back.
const STREAM: [(&str, &str); 2] =
    [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OfRank {
    /// The node, counting from 0. By default, the first that is still running or is kept.
    rank: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Copying {
    /// A file or a folder, from the folder that the job runs in.
    #[serde(default)]
    path: String,
    /// The node, as for `exec`.
    rank: Option<u32>,
}

/// The command is in the body, because the audit log has the query.
pub(super) async fn exec(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    Parameters(OfRank { rank }): Parameters<OfRank>,
    Body(body): Body,
) -> Answer<Response> {
    let fix = r#"the body is JSON, like `{"command": ["ls"]}`"#;
    let exec = serde_json::from_slice(&body).map_err(|_| RefusalCode::Invalid.because(fix))?;
    visit(&app, &caller, (id, rank), Task::Exec(exec)).await
}

pub(super) async fn cp(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    Parameters(Copying { path, rank }): Parameters<Copying>,
) -> Answer<Response> {
    visit(&app, &caller, (id, rank), Task::Cp(path)).await
}

pub(super) async fn stack(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    Parameters(OfRank { rank }): Parameters<OfRank>,
) -> Answer<Response> {
    visit(&app, &caller, (id, rank), Task::Stack).await
}

async fn visit(
    app: &Shared,
    caller: &Caller,
    (id, rank): (JobId, Option<u32>),
    task: Task,
) -> Answer<Response> {
    let (tool, refuse) = (task.tool(), |code: RefusalCode, why| Err(code.because(why).into()));
    if !app.config.inspect.contains(&tool) {
        return refuse(RefusalCode::Forbidden, format!("the config's `inspect` lacks `{tool}`"));
    }
    let Found::Job(job) = jobs::find(app, id).await? else {
        let fix =
            format!("{id} is a sweep; give the id of one of its jobs, as `stoker ps` has them");
        return refuse(RefusalCode::Invalid, fix);
    };
    if let Some(what) = privilege(&job).filter(|_| tool != Tool::Stack && !caller.is_admin()) {
        return refuse(
            RefusalCode::Forbidden,
            format!("job {id} {what}, so only an admin may `{tool}`"),
        );
    }
    let (ranks, last) = (job.needs.ranks(), job.last_attempt());
    if let Some(rank) = rank.filter(|&it| it >= ranks) {
        return refuse(
            RefusalCode::Invalid,
            format!("job {id} has no rank {rank}; it has {ranks}"),
        );
    }
    let is_open = move |view: &View| {
        let (entry, last) = view.planner.entry(id).zip(last)?;
        rank.map_or(0..ranks, |it| it..it + 1)
            .map(|it| last.at(it))
            .find(|&it| entry.has_worker(it))
    };
    let Some(attempt) = app.engine.ask(None, is_open).await? else {
        let why = match job.state {
            _ if job.reason == Some(stoker_common::Reason::Stalled) => {
                "was stopped as stalled; its log ends with where any Python process was"
            }
            JobState::Failed => "has failed; `keep_on_failure` keeps such a job open",
            state if state.is_final() => "has ended",
            JobState::Running => "has ended on that node",
            _ => "is not running yet; `stoker explain` says why",
        };
        return refuse(RefusalCode::Conflict, format!("job {id} {why}"));
    };
    let Some((session, output)) = app.sessions.open(attempt, caller.name(), task).await? else {
        let why = "it may have yet to start its command, be cut off, or be too old for this";
        return refuse(
            RefusalCode::Unavailable,
            format!("job {id}'s worker does not answer; {why}"),
        );
    };
    Ok((STREAM, [(SESSION_HEADER, session)], output).into_response())
}

/// What a job has that its project's members have not.
fn privilege(job: &Job) -> Option<&'static str> {
    let is_protected = job.gitlab.as_ref().is_some_and(|it| it.protected);
    if job.is_builder() {
        Some("builds what other jobs will run")
    } else {
        (is_protected || job.build().is_some()).then_some("has the secrets of a GitLab pipeline")
    }
}

pub(super) async fn input(
    State(app): App,
    Extension(caller): Who,
    Path(id): Path<String>,
    Body(lines): Body,
) -> Answer<StatusCode> {
    app.sessions.send_input(&id, &caller.name(), lines).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// For the worker.
pub(super) async fn listen(State(app): App, caller: worker::Caller) -> Answer<Response> {
    caller.lease_status(&app, None).await?;
    Ok((STREAM, app.sessions.clone().listen(caller.attempt)).into_response())
}

#[derive(Deserialize)]
pub(super) struct OfSession {
    id: String,
}

/// For the worker.
pub(super) async fn output(
    State(app): App,
    caller: worker::Caller,
    Parameters(OfSession { id }): Parameters<OfSession>,
    Body(bytes): Body,
) -> Answer<()> {
    Ok(app.sessions.send_output(&id, caller.attempt, bytes).await?)
}
