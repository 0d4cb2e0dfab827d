//! Chooses the steps that a retry runs again, and finds what each of them then needs.

use std::collections::BTreeSet;

use stoker_common::api::{Found, Refusal, RefusalCode, Sweep};
use stoker_common::steps::Need;
use stoker_common::{Job, JobId, Project, State};

use crate::api::Shared;
use crate::api::jobs::find;
use crate::store::{Commit, Receipt, ReceiptKey};

pub(super) struct Selection {
    pub(super) again: Vec<Redo>,
    /// What stands for each of the file's other steps.
    pub(super) kept: Vec<JobId>,
}

/// A job or a sweep that is to run again.
pub(super) struct Redo {
    pub(super) id: JobId,
    pub(super) jobs: Vec<Job>,
    pub(super) needs: Vec<Need>,
}

impl Redo {
    /// Whether a parent runs again too, so that nothing of its own earlier work counts.
    pub(super) fn is_stale(&self) -> bool {
        self.needs.iter().any(|it| matches!(it, Need::Step(_)))
    }
}

/// These are the steps that have ended without success and have not been retried yet, and all that need
/// those. The `named` one is among them if it has not succeeded, `is_changed`, or would be the only one.
pub(super) async fn select(
    app: &Shared,
    (named, job): (JobId, &Job),
    is_changed: bool,
    request: Option<&str>,
) -> Result<Selection, Refusal> {
    let latest = async |id| latest(app, &job.project, id, request).await;
    let ids = if job.steps.contains(&named) { job.steps.to_vec() } else { vec![named] };
    let (mut steps, mut chosen) = (Vec::new(), Vec::new());
    for id in ids {
        let Some(found) = look_up(app, id).await? else { continue };
        let is_wanted = has_failed(&found) && (id == named || latest(id).await? == id);
        chosen.extend((is_wanted || (id == named && is_changed)).then_some(id));
        steps.push((id, found.into_jobs()));
    }
    if chosen.is_empty() {
        chosen.push(named);
    }
    let follows = |chosen: &[JobId], (id, jobs): &(JobId, Vec<Job>)| {
        !chosen.contains(id) && jobs[0].parents.iter().any(|it| chosen.contains(&it.id))
    };
    while let Some((id, _)) = steps.iter().find(|it| follows(&chosen, it)) {
        chosen.push(*id);
    }

    let (steps, others): (Vec<_>, Vec<_>) =
        steps.into_iter().partition(|it| chosen.contains(&it.0));
    let (order, mut again) = (Vec::from_iter(steps.iter().map(|it| it.0)), Vec::new());
    for (id, jobs) in steps {
        let mut needs = Vec::new();
        for parent in jobs[0].parents.iter() {
            needs.push(match order.iter().position(|&it| it == parent.id) {
                Some(step) => Need::Step(step),
                None => Need::Job(latest(parent.id).await?),
            });
        }
        again.push(Redo { id, jobs, needs });
    }
    let mut kept = Vec::new();
    for (id, _) in others {
        kept.push(latest(id).await?);
    }
    Ok(Selection { again, kept })
}

fn has_failed(found: &Found) -> bool {
    matches!(found.state(), State::Failed | State::Cancelled)
}

async fn look_up(app: &Shared, id: JobId) -> Result<Option<Found>, Refusal> {
    match find(app, id).await {
        Err(Refusal { code: RefusalCode::NotFound, .. }) => Ok(None),
        found => found.map(Some),
    }
}

/// A job that has failed stands for its retry. What this very `request` has made before does not count,
/// so that it comes to the same if it is repeated.
async fn latest(
    app: &Shared,
    project: &Project,
    mut id: JobId,
    request: Option<&str>,
) -> Result<JobId, Refusal> {
    // A client that uses one `Idempotency-Key` again can make a job its own successor.
    let mut seen = BTreeSet::new();
    while seen.insert(id) && look_up(app, id).await?.is_some_and(|it| has_failed(&it)) {
        let key = ReceiptKey::retry(project, id);
        match app.store.read(move |store| store.receipt(&key)).await? {
            Some(Receipt { job, fingerprint }) if Some(&*fingerprint) != request => id = job,
            _ => break,
        }
    }
    Ok(id)
}

pub(super) async fn note_successors(
    app: &Shared,
    replaced: &[JobId],
    jobs: &[Job],
    request: Option<String>,
) -> Result<(), Refusal> {
    let mut commit = Commit::default();
    for (&old, new) in replaced.iter().zip(Sweep::each(jobs)) {
        let fingerprint = request.clone().unwrap_or_default();
        let receipt = Receipt { job: new[0].whole(), fingerprint };
        commit.put_receipt(&ReceiptKey::retry(&new[0].project, old), &receipt);
    }
    Ok(app.engine.write(commit).await?)
}
