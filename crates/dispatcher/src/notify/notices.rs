//! What a webhook is told.

use serde_json::json;
use stoker_common::api::{Allowance, Sweep};
use stoker_common::{Cost, Job, JobId, Project, State, Timestamp};

use crate::store::Notice;

/// The part of a budget from which it is nearly spent.
const NEARLY: f64 = 0.8;

/// `jobs` are one job, or all of a sweep's. Of a sweep, the cause is that of the job which decides it.
pub(super) fn of_ending(id: JobId, jobs: &[Job]) -> Option<Notice> {
    let job = Sweep::decider(jobs)?;
    let Job { name, project, state, reason, message, hint, gates, .. } = job;
    let noun = if job.sweep.is_some() { "sweep" } else { "job" };
    let cost = Cost::total(jobs.iter().filter_map(|it| it.cost.clone()));
    let verb = if *state == State::Cancelled { "was cancelled".into() } else { state.to_string() };
    let cause = message.as_ref().filter(|_| *state != State::Succeeded);
    let lines = [
        Some(format!("The {noun} {name} ({id}) of project {project} {verb}.")),
        cause.map(|it| format!("Cause: {it}")),
        hint.as_ref().map(|it| format!("Hint: {it}")),
        cost.as_ref().map(|it| format!("Cost: {it}")),
    ];
    // After a restore, a job can end a second time.
    let at = jobs.iter().filter_map(|it| it.finished_at).max()?;
    Some(Notice {
        id: format!("ended-{id}-{}", at.millis()),
        project: project.clone(),
        at,
        r#type: format!("{noun}.ended"),
        subject: Some(id),
        text: lines.into_iter().flatten().collect::<Vec<_>>().join("\n"),
        data: json!({
            "id": id, "name": name, "project": project, "state": state, "reason": reason,
            "message": message, "hint": hint, "gates": gates, "cost": cost,
        }),
    })
}

/// Its id is the same all month, unless the budget is changed.
pub(super) fn of_budget(
    project: &Project,
    Allowance { monthly_budget, spent }: Allowance,
    currency: &str,
    now: Timestamp,
) -> Option<Notice> {
    let month: String = now.to_string().chars().take("2027-01".len()).collect();
    let [amount, budget] =
        [spent, monthly_budget].map(|amount| Cost { amount, currency: currency.into() });
    (spent > 0.0 && spent >= NEARLY * monthly_budget).then(|| Notice {
        id: format!("budget-{project}-{month}-{monthly_budget}").replace('.', "_"),
        project: project.clone(),
        at: now,
        r#type: "budget.nearly_spent".into(),
        subject: None,
        text: format!("Project {project} has spent {amount} of its monthly budget of {budget}."),
        data: json!({"project": project, "spent": spent, "monthly_budget": monthly_budget, "currency": currency}),
    })
}
