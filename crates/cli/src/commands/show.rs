//! `show` and `explain`.

use stoker_common::api::Explanation;
use stoker_common::{Attempt, Job, Limits};

use crate::render::{self, or_dash, span, text};

/// A pool of hundreds of nodes would bury the answer. `-o json` has them all.
const MAX_NODES: usize = 20;

pub(super) fn job(job: &Job) -> String {
    let fields = render::fields([
        ("id", text(job.id)),
        ("name", text(&job.name)),
        ("project", text(&job.project)),
        ("state", text(render::state(job))),
        ("exit code", job.exit_code.and_then(text)),
        ("progress", render::steps(&job.progress)),
        ("metrics", text(render::pairs(&job.progress.metrics, "\n"))),
        ("kind", text(&job.kind)),
        ("pool", text(&job.pool)),
        ("image", job.image.clone()),
        ("digest", job.image_digest.clone()),
        ("warning", job.image_warning.clone()),
        ("route", text(&job.route.message)),
        ("resources", job.attempts.last().and_then(|last| text(last.resources))),
        ("limits", text(limits(job.priority, job.limits))),
        ("key", job.key.clone()),
        ("retry of", job.retry_of.and_then(text)),
        ("labels", text(render::pairs(&job.labels, " "))),
        ("submitted", text(job.submitted_at)),
        ("time", text(render::times(job.times))),
        ("finished", job.finished_at.and_then(text)),
        ("cost", job.cost.as_ref().and_then(text)),
    ]);
    fields + &attempts(&job.attempts)
}

pub(super) fn explanation(Explanation { job, position, nodes }: &Explanation) -> String {
    let mut verdicts: Vec<_> = nodes
        .iter()
        .take(MAX_NODES)
        .map(|verdict| format!("{} {}", verdict.node, verdict.message))
        .collect();
    verdicts.extend(
        nodes.len().checked_sub(MAX_NODES + 1).map(|more| format!("and {} more", more + 1)),
    );
    let fields = render::fields([
        ("job", text(format_args!("{} ({})", job.id, job.name))),
        ("route", text(&job.route.message)),
        ("state", text(render::state(job))),
        (
            "queue",
            position.map(|position| {
                format!("number {position} for {}, at priority {}", job.pool, job.priority)
            }),
        ),
        ("nodes", text(verdicts.join("\n"))),
    ]);
    fields + &attempts(&job.attempts)
}

pub(super) fn limits(priority: i32, limits: Limits) -> String {
    let queue =
        limits.queue_timeout.map(|limit| format!(", queue_timeout {limit}")).unwrap_or_default();
    format!("priority {priority}, timeout {}{queue}, retries {}", limits.timeout, limits.retries)
}

fn attempts(attempts: &[Attempt]) -> String {
    if attempts.is_empty() {
        return String::new();
    }
    let row = |attempt: &Attempt| {
        [
            attempt.number.to_string(),
            or_dash(attempt.node.as_ref()),
            span(attempt.placed_at, attempt.started_at.or(attempt.finished_at)).to_string(),
            or_dash(attempt.started_at.map(|start| span(start, attempt.finished_at))),
            or_dash(attempt.reason),
            or_dash(attempt.message.as_ref()),
        ]
    };
    format!(
        "\n\n{}",
        render::listing(
            ["ATTEMPT", "NODE", "START-UP", "RAN", "REASON", "MESSAGE"],
            attempts.iter().map(row)
        )
    )
}
