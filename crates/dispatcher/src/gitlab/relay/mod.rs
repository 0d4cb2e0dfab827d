//! Sees one job through, from its pick-up to GitLab's taking its result.

mod ending;
mod report;
mod submit;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::json;
use stoker_common::api::Refusal;
use stoker_common::{Job, JobId, Reason, State, Timestamp};
use stoker_planner::Input;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::client::{CallError, JobStatus};
use super::result::JobResult;
use super::trace::Trace;
use super::trace_writer::{TraceState, TraceWriter};
use super::{AcceptedJob, Gitlab, checkout};
use crate::engine::Stopped;
use crate::store::Commit;

/// The time between two looks at the job.
const TICK: Duration = Duration::from_millis(500);

/// All that a relay needs to carry on after a restart. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Journal {
    /// None until it is submitted, and for good if it is refused.
    job: Option<JobId>,
    #[serde(rename = "story")]
    trace_state: TraceState,
    trace: Trace,
    /// How many of its artifacts have been dealt with, and why the first that failed did.
    uploaded: usize,
    upload_failure: Option<String>,
    /// GitLab has the archive. Until then it may be the only copy of a model.
    is_delivered: bool,
    /// Once there is one, the trace is whole.
    #[serde(rename = "verdict")]
    result: Option<JobResult>,
}

struct Relay {
    gitlab: Arc<Gitlab>,
    accepted: Arc<AcceptedJob>,
    journal: Journal,
    /// The length of the trace in the stored journal.
    saved: u64,
    /// How many calls in a row have failed.
    failures: u32,
}

/// Why a relay stops before GitLab has the result.
enum Break {
    /// GitLab will not take it.
    Unwanted(CallError),
    /// The next dispatcher carries on.
    Stopped,
}

impl<E: Into<Refusal>> From<E> for Break {
    fn from(_: E) -> Self {
        Self::Stopped
    }
}

/// `admitted` is dropped once the job has been submitted or refused.
pub(super) async fn run(
    gitlab: Arc<Gitlab>,
    accepted: Arc<AcceptedJob>,
    admitted: Option<oneshot::Sender<()>>,
) {
    let id = accepted.auth.id;
    let journal: Journal = match gitlab.store.read(move |store| store.journal(id)).await {
        Ok(journal) => journal.unwrap_or_default(),
        Err(error) => return tracing::error!(gitlab_job = id, "{error}"),
    };
    let mut relay = Relay { gitlab, accepted, saved: journal.trace.length(), journal, failures: 0 };
    let _ = match relay.run_to_end(admitted).await {
        Ok(()) => relay.forget().await,
        Err(Break::Unwanted(error)) => relay.abandon(error).await,
        Err(Break::Stopped) => return,
    };
}

impl Relay {
    async fn run_to_end(&mut self, admitted: Option<oneshot::Sender<()>>) -> Result<(), Break> {
        if self.journal.job.is_none() && self.journal.result.is_none() {
            self.admit().await?;
        }
        let Some(id) = self.journal.job else {
            drop(admitted);
            return self.conclude(None).await;
        };
        let _ = self.accepted.job.set(id);
        drop(admitted);
        let (gitlab, accepted) = (self.gitlab.clone(), self.accepted.clone());
        let relaying = async {
            let job = tokio::select! {
                job = self.follow(id) => job?,
                never = check_out(&gitlab, &accepted, id) => match never {},
            };
            match self.conclude(Some(&job)).await {
                // It may have had the result before a restart.
                Err(Break::Unwanted(_)) if self.journal.result.is_some() => {}
                outcome => outcome?,
            }
            // The worker of an overdue job can store its artifacts only while the job is known.
            self.until_ended(id).await
        };
        tokio::select! {
            outcome = relaying => outcome,
            never = time_out(&gitlab, &accepted, id) => match never {},
        }
    }

    async fn until_ended(&self, id: JobId) -> Result<(), Break> {
        while !self.gitlab.job(id).await?.state.is_final() {
            sleep(TICK).await;
        }
        Ok(())
    }

    fn writer(&mut self) -> TraceWriter<'_> {
        let Journal { trace_state: state, trace, .. } = &mut self.journal;
        TraceWriter { state, trace, accepted: &self.accepted }
    }

    async fn save(&mut self) -> Result<(), Stopped> {
        let mut commit = Commit::default();
        commit.put_journal(self.accepted.auth.id, &self.journal);
        self.gitlab.engine.write(commit).await?;
        self.saved = self.journal.trace.length();
        Ok(())
    }

    /// Returns once the job has ended and all its output is in the trace, or there is no time left.
    async fn follow(&mut self, id: JobId) -> Result<Job, Break> {
        let (gitlab, mut due, mut reported) = (self.gitlab.clone(), Instant::now(), None);
        let heartbeat = gitlab.settings.heartbeat.to_std();
        loop {
            let job = gitlab.job(id).await?;
            if self.journal.result.is_some() {
                return Ok(job);
            }
            // Storage that fails has been logged, and is tried again.
            let told = self.writer().catch_up(&job, &gitlab.logs, gitlab.settings.max_log).await;
            let is_told = job.state.is_final() && (told.is_ok() || has_waited_out(&job));
            if is_told || self.accepted.time_left().to_std().is_zero() {
                return Ok(job);
            }
            let is_news =
                reported.replace((job.state, job.reason)) != Some((job.state, job.reason));
            if Instant::now() >= due || (is_news && self.failures == 0) {
                let pause = match self.report(Some(&job)).await? {
                    Ok(JobStatus { is_canceling, interval }) => {
                        if is_canceling {
                            let cause = Reason::Cancelled.because("cancelled in GitLab");
                            gitlab.engine.tell(Input::Halt(id, cause)).await;
                        }
                        interval.unwrap_or(heartbeat).min(heartbeat)
                    }
                    Err(pause) => pause,
                };
                due = Instant::now() + pause;
            }
            sleep(TICK.min(heartbeat)).await;
        }
    }

    /// Sends what GitLab lacks of the trace, or else a heartbeat. If that fails and is worth trying
    /// again, it gives the time to wait.
    async fn report(&mut self, job: Option<&Job>) -> Result<Result<JobStatus, Duration>, Break> {
        if self.saved != self.journal.trace.length() {
            self.save().await?;
        }
        let (Gitlab { client, logs, .. }, auth) = (&*self.gitlab, &self.accepted.auth);
        let trace = &mut self.journal.trace;
        let sending = async {
            let mut heard = None;
            while let Ok(bytes) = trace.read(logs, job, trace.sent).await
                && !bytes.is_empty()
            {
                let (length, word) = match client.trace(auth, trace.sent, bytes).await {
                    // A log that is not taken must not hide a cancel.
                    Err(error @ CallError::Refused(..)) => {
                        tracing::debug!(gitlab_job = auth.id, "cannot send the log: {error}");
                        break;
                    }
                    answer => answer?,
                };
                let has_gone_back = length < trace.sent;
                trace.acknowledge(length);
                heard = Some(word);
                if has_gone_back {
                    break;
                }
            }
            match heard {
                Some(word) => Ok(word),
                None => Ok(client.update(auth, json!({"state": "running"})).await?.1),
            }
        };
        let outcome = sending.await;
        self.weigh(outcome)
    }

    fn weigh<T>(&mut self, outcome: Result<T, CallError>) -> Result<Result<T, Duration>, Break> {
        match outcome {
            Ok(answer) => {
                self.failures = 0;
                Ok(Ok(answer))
            }
            Err(gone @ CallError::Gone { .. }) => Err(Break::Unwanted(gone)),
            Err(error) => {
                if self.failures == 0 {
                    let why = self.accepted.hide(&error.to_string());
                    let job = self.journal.job.map(tracing::field::display);
                    tracing::warn!(job, gitlab_job = self.accepted.auth.id, "{why}; trying again");
                }
                self.failures += 1;
                Ok(Err(error.pause(self.failures)))
            }
        }
    }

    /// Kills the job, with no grace period.
    async fn abandon(&self, error: CallError) -> Result<(), Break> {
        self.gitlab.all_accepted().remove(&self.accepted.auth.id);
        if let Some(id) = self.journal.job {
            let cause = match error {
                CallError::Gone { is_cancelled: true } => {
                    Reason::Cancelled.because("cancelled in GitLab")
                }
                error => Reason::Abandoned.because(error.to_string()),
            };
            self.gitlab.engine.tell(Input::Halt(id, cause)).await;
            self.until_ended(id).await?;
        }
        self.forget().await
    }

    /// Removes the job's token and variables, and the artifacts that are no longer needed.
    async fn forget(&self) -> Result<(), Break> {
        if let Some(id) = self.journal.job {
            let archive =
                self.accepted.payload.artifacts.iter().position(|it| it.r#type() == "archive");
            let spared = self.gitlab.job(id).await?.last_attempt().zip(archive);
            let spared = spared.filter(|_| !self.journal.is_delivered);
            self.gitlab.files.remove_artifacts(id, spared).await;
        }
        let mut commit = Commit::default();
        commit.remove_gitlab_job(self.accepted.auth.id);
        self.gitlab.engine.write(commit).await?;
        self.gitlab.all_accepted().remove(&self.accepted.auth.id);
        Ok(())
    }
}

/// The result is worth more than the end of a log that storage keeps back.
fn has_waited_out(job: &Job) -> bool {
    let now = Timestamp::from(SystemTime::now());
    job.finished_at.is_some_and(|at| now.since(at) > ending::STORAGE_PATIENCE)
}

/// Makes the checkout while the node boots, without waiting for GitLab to answer a report.
async fn check_out(gitlab: &Gitlab, accepted: &AcceptedJob, id: JobId) -> Infallible {
    let is_to_start = |job: Job| matches!(job.state, State::Queued | State::Starting);
    let has_sources =
        checkout::CheckoutOptions::of(accepted).is_ok_and(|options| options.is_some());
    if has_sources && gitlab.job(id).await.is_ok_and(is_to_start) {
        gitlab.sources(accepted, id).await;
    }
    std::future::pending().await
}

async fn time_out(gitlab: &Gitlab, accepted: &AcceptedJob, id: JobId) -> Infallible {
    let timeout = accepted.timeout();
    sleep((accepted.at + timeout).since(SystemTime::now().into()).to_std()).await;
    let message = format!("its timeout of {timeout} has passed, which counts any wait for a GPU");
    gitlab.engine.tell(Input::Halt(id, Reason::Timeout.because(message))).await;
    std::future::pending().await
}
