//! Chooses the steps that a retry runs again, and finds what each of them then needs.

use std::collections::BTreeSet;

use stoker_common::api::{Found, Refusal, RefusalCode, Sweep};
use stoker_common::steps::Need;
use stoker_common::{Job, JobId, Project, State};

use crate::api::Shared;
use crate::api::jobs::find;
use crate::storage::retention::has_expired;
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

/// What a retry changes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    None,
    /// The workdir, which steps share.
    Code,
    /// Something that is the named step's alone. Another step that has failed would only fail again.
    Own,
}

/// One step of the file, as far as it has got.
struct Step {
    /// The job or sweep that would be repeated.
    id: JobId,
    jobs: Vec<Job>,
    /// Its latest try, which other steps are to go by if it is not repeated.
    latest: JobId,
    /// The latest try of each of its parents.
    parents: Vec<JobId>,
    has_failed: bool,
    is_chosen: bool,
}

/// It chooses the steps that have ended without success, those whose outputs they need and that are gone,
/// and all that follow from any of them. The `named` one is also chosen if it is changed, or if no other is.
pub(super) async fn select(
    app: &Shared,
    (named, job): (JobId, &Job),
    change: Change,
    request: Option<&str>,
) -> Result<Selection, Refusal> {
    let latest = async |id| latest(app, &job.project, id, request).await;
    let mut steps = Vec::new();
    for first in if job.steps.contains(&named) { job.steps.to_vec() } else { vec![named] } {
        let (last, mut parents) = (latest(first).await?, Vec::new());
        let id = if first == named { named } else { last };
        let Some(found) = look_up(app, id).await? else { continue };
        let (has_failed, jobs) = (has_failed(&found), found.into_jobs());
        for parent in jobs[0].parents.iter() {
            parents.push(latest(parent.id).await?);
        }
        let is_chosen = match change {
            Change::None => has_failed,
            Change::Code => has_failed || id == named,
            Change::Own => id == named,
        };
        steps.push(Step { id, jobs, latest: last, parents, has_failed, is_chosen });
    }
    if !steps.iter().any(|it| it.is_chosen) {
        steps.iter_mut().for_each(|it| it.is_chosen = it.id == named);
    }
    let is_gone = |job: &Job| {
        !job.outputs.is_empty() && has_expired(job, app.config.storage.retention.outputs)
    };
    let is_lacking = |step: &Step| step.has_failed || Sweep::best(&step.jobs).is_some_and(is_gone);
    spread(&mut steps, |chosen, it| chosen.parents.contains(&it.latest) && is_lacking(it));
    spread(&mut steps, |chosen, it| {
        let is_needed = chosen.parents.contains(&it.latest) && !it.has_failed && is_lacking(it);
        it.parents.contains(&chosen.latest) || is_needed
    });

    let (steps, kept): (Vec<_>, Vec<_>) = steps.into_iter().partition(|it| it.is_chosen);
    let order = Vec::from_iter(steps.iter().map(|it| it.latest));
    let need = |id| order.iter().position(|&it| it == id).map_or(Need::Job(id), Need::Step);
    let redo = |Step { id, jobs, parents, .. }| Redo {
        id,
        jobs,
        needs: parents.into_iter().map(need).collect(),
    };
    let (again, kept) = (steps.into_iter().map(redo).collect(), kept.iter().map(|it| it.latest));
    Ok(Selection { again, kept: kept.collect() })
}

/// Chooses each step that one which is chosen `brings` with it.
fn spread(steps: &mut [Step], brings: impl Fn(&Step, &Step) -> bool) {
    let is_next = |steps: &[Step], it: &Step| {
        !it.is_chosen && steps.iter().any(|other| other.is_chosen && brings(other, it))
    };
    while let Some(index) = steps.iter().position(|it| is_next(steps, it)) {
        steps[index].is_chosen = true;
    }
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
