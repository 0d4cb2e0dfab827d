//! `show`, `explain` and `submit --dry-run`.

use stoker_common::api::{Estimate, Explanation, Preview, Silence};
use stoker_common::{Attempt, Environment, Job, Limits, Parent, Reason, State, joined};

use crate::render::{self, or_dash, span, text};

/// A pool of hundreds of nodes would bury the answer. `-o json` has them all.
const MAX_NODES: usize = 20;

pub(super) fn job(job: &Job) -> String {
    let fields = render::fields([
        ("id", text(job.id)),
        ("name", text(&job.name)),
        ("project", text(&job.project)),
        ("state", text(render::state(job))),
        ("hint", job.hint.clone()),
        ("exit code", job.exit_code.and_then(text)),
        ("progress", render::steps(&job.progress)),
        ("done", job.progress.estimated_finish.map(render::when)),
        ("metrics", text(render::pairs(&job.progress.metrics, "\n"))),
        ("statistics", text(render::pairs(&job.progress.statistics, "\n"))),
        ("gates", text(joined(job.gates.iter(), "\n"))),
        ("gpu", job.progress.gpu.as_ref().map(render::gpu)),
        ("outputs", job.attempt_with_outputs().and_then(|it| text(it.outputs?))),
        ("sweep", job.sweep.map(|id| format!("{id} ({})", render::pairs(&*job.matrix, " ")))),
        ("needs", text(joined(job.parents.iter().map(parent), "\n"))),
        ("steps", text(joined(job.steps.iter(), ", "))),
        ("group", job.group.clone()),
        ("kind", text(&job.kind)),
        ("pool", text(&job.pool)),
        ("image", job.image.clone()),
        ("digest", job.image_digest.clone()),
        ("warning", job.image_warning.clone()),
        ("workdir", job.workdir.as_ref().and_then(text)),
        ("commit", job.revision.as_deref().and_then(text)),
        ("packages", job.packages.as_deref().map(packages)),
        ("mounts", text(joined(&job.mounts, ", "))),
        ("route", text(&job.route.message)),
        ("nodes", job.needs.nodes.and_then(text)),
        ("resources", job.attempts.last().and_then(|last| text(last.resources))),
        ("limits", text(limits(job.priority, job.limits))),
        ("lease", job.lease.and_then(text)),
        ("gitlab", job.gitlab.as_ref().map(|origin| origin.url.clone())),
        ("key", job.key.clone()),
        ("retry of", job.retry_of.and_then(text)),
        ("resumes", job.resumed_from.and_then(text)),
        ("labels", text(render::pairs(&*job.labels, " "))),
        ("submitted", text(job.submitted_at)),
        ("time", text(job.times)),
        ("finished", job.finished_at.and_then(text)),
        ("cost", job.cost.as_ref().and_then(text)),
    ]);
    fields + &attempts(&job.attempts) + &last_lines(job)
}

fn parent(Parent { id, succeeded_at, outputs }: &Parent) -> String {
    match outputs.map(|it| it.job).filter(|job| job != id) {
        Some(best) => format!("{id}, whose best job is {best}"),
        None if succeeded_at.is_some() => format!("{id}, which has succeeded"),
        None => id.to_string(),
    }
}

fn packages(Environment { builder, versions, .. }: &Environment) -> String {
    let versions = versions.iter().flat_map(|it| it.iter());
    let versions = versions.map(|(name, version)| format!("\n{name} {version}"));
    format!("environment {builder}{}", String::from_iter(versions))
}

pub(super) fn explanation(
    Explanation { job, position, estimate, nodes, silence }: &Explanation,
) -> String {
    let verdicts = nodes.iter().take(MAX_NODES).map(|it| format!("{} {}", it.node, it.message));
    let more = (nodes.len() > MAX_NODES).then(|| format!("and {} more", nodes.len() - MAX_NODES));
    let place =
        |position| format!("number {position} for {}, at priority {}", job.pool, job.priority);
    let now = [
        ("job", text(format_args!("{} ({})", job.id, render::title(job)))),
        ("route", text(&job.route.message)),
        ("state", text(render::state(job))),
        ("hint", job.hint.clone()),
        ("queue", position.map(place)),
        (
            "silent",
            silence.map(|it| {
                format!("for {}; `stoker stack {}` shows where it is", span(it.since, None), job.id)
            }),
        ),
        ("stopped", silence.map(stop)),
    ];
    let ahead = estimate.iter().flat_map(|estimate| outlook(estimate, job.state == State::Queued));
    let nodes = ("nodes", text(joined(verdicts.chain(more), "\n")));
    let fields = render::fields(now.into_iter().chain(ahead).chain([nodes]));
    fields + &attempts(&job.attempts) + &last_lines(job)
}

fn stop(Silence { stalls_at, times_out_at, .. }: Silence) -> String {
    match stalls_at.filter(|&it| it < times_out_at) {
        Some(at) => format!("{}, as stalled, unless it prints or gets busy", render::when(at)),
        None => format!("{}, by its timeout", render::when(times_out_at)),
    }
}

pub(super) fn preview(
    Preview { resolved, jobs, reason, message, position, estimate }: &Preview,
) -> String {
    let has_a_turn = reason.is_some_and(|it| it != Reason::AwaitingParents);
    let now = [
        ("name", text(&resolved.name)),
        ("jobs", (*jobs > 1).then(|| jobs.to_string())),
        ("route", text(&resolved.route.message)),
        ("image", resolved.image.clone()),
        ("waits", message.clone()),
        ("queue", has_a_turn.then(|| format!("number {position} for {}", resolved.pool))),
    ];
    render::fields(now.into_iter().chain(outlook(estimate, true)))
}

fn outlook(estimate: &Estimate, is_waiting: bool) -> [(&'static str, Option<String>); 4] {
    let parts = [("queue", estimate.queue_s), ("boot", estimate.boot_s), ("pull", estimate.pull_s)];
    let parts = parts.into_iter().filter(|&(_, time)| time >= 1.0);
    let parts = joined(parts.map(|(name, time)| format!("{name} {}", render::seconds(time))), ", ");
    let is_only_queueing = estimate.boot_s + estimate.pull_s == 0.0;
    let starts = match estimate.starts_at.map(render::when) {
        None => "cannot be told yet".to_owned(),
        Some(when) if parts.is_empty() => when,
        Some(when) if estimate.is_latest => {
            format!(
                "{when} at the latest, if jobs ahead that were never timed use their whole timeout"
            )
        }
        Some(when) if is_only_queueing => when,
        Some(when) => format!("{when} ({parts})"),
    };
    let cost = estimate.cost.as_ref().zip(estimate.hourly.as_ref()).map(|(cost, hourly)| {
        match (estimate.run_s, is_waiting) {
            (Some(_), _) if is_only_queueing => format!("about {cost} in all"),
            (Some(_), _) => format!("about {cost}, with boot and pull"),
            (None, true) if is_only_queueing => format!("{hourly} an hour"),
            (None, true) => format!("{cost} for boot and pull, and then {hourly} an hour"),
            (None, false) => format!("{cost} so far, and {hourly} an hour"),
        }
    });
    let ends = estimate.finishes_at.map(render::when);
    let run =
        estimate.run_s.map(|time| format!("after running for about {}", render::seconds(time)));
    [
        ("starts", is_waiting.then_some(starts)),
        ("ends", text(joined(ends.into_iter().chain(run), ", "))),
        ("cost", cost),
        ("assumed", text(estimate.assumptions.join("\n"))),
    ]
}

/// The output that shows why the latest attempt failed.
pub(super) fn last_lines(job: &Job) -> String {
    let lines = job.attempts.last().map(|last| last.last_lines.join("\n  ")).unwrap_or_default();
    if lines.is_empty() { lines } else { format!("\n\nIts last lines:\n  {lines}") }
}

pub(super) fn limits(priority: i32, limits: Limits) -> String {
    let queue =
        limits.queue_timeout.map(|limit| format!(", queue_timeout {limit}")).unwrap_or_default();
    let keep =
        limits.keep_on_failure.map(|it| format!(", keep_on_failure {it}")).unwrap_or_default();
    let Limits { timeout, stall_timeout, retries, .. } = limits;
    format!(
        "priority {priority}, timeout {timeout}{queue}, stall_timeout {stall_timeout}, \
         retries {retries}{keep}"
    )
}

fn attempts(attempts: &[Attempt]) -> String {
    if attempts.is_empty() {
        return String::new();
    }
    let row = |attempt: &Attempt| {
        [
            attempt.number.to_string(),
            or_dash(attempt.place()),
            span(attempt.placed_at, attempt.started_at.or(attempt.finished_at)).to_string(),
            or_dash(attempt.started_at.map(|start| span(start, attempt.finished_at))),
            or_dash(attempt.reason),
            or_dash(attempt.message.as_ref()),
        ]
    };
    let header = ["ATTEMPT", "NODE", "START-UP", "RAN", "REASON", "MESSAGE"];
    format!("\n\n{}", render::listing(header, attempts.iter().map(row)))
}
