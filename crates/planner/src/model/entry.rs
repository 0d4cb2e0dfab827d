//! A job as the planner holds and stores it: its record, and what it is waiting for.

use serde::{Deserialize, Serialize};
use stoker_common::config::Config;
use stoker_common::protocol::{self, Report, Terms};
use stoker_common::{Attempt, AttemptId, Cause, Duration, Job, Progress, Reason, Timestamp, Trail};

use crate::model::pace::Pace;
use crate::model::{Action, Allocation, Effect, Stage};

/// Time for a killed job to be gone, and for two clocks to have run at different rates.
const FENCE_MARGIN: Duration = Duration::seconds(2);
/// Time beyond the grace period for a stopped job to be reported and its pod removed.
const STOP_MARGIN: Duration = Duration::seconds(30);
/// A worker that is running calls at once, so a GPU is not kept for a whole `start_timeout`.
const CONNECT_LIMIT: Duration = Duration::minutes(2);
/// A kubelet says why it has evicted a pod only once the worker has gone.
const INQUEST_LIMIT: Duration = Duration::seconds(15);

/// A job and its place in the planner. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEntry {
    /// Its place among all jobs ever submitted, which is its age.
    pub number: u64,
    /// Its public record.
    pub job: Job,
    pub(crate) phase: Phase,
    /// It has had its one try on larger cards.
    #[serde(default)]
    pub(crate) has_moved_up: bool,
    /// How often it has been given more of a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) enlargements: Option<u32>,
    /// When its follower's lease lapses, until it has.
    pub(crate) abandoned_at: Option<Timestamp>,
    /// What early stopping compares it by, over all its attempts.
    #[serde(default, skip_serializing_if = "Trail::is_empty")]
    pub(crate) trail: Trail,
    /// The last tenth of its steps at which that has compared it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) compared: Option<u32>,
    /// What its earlier attempts have reported, if it is judged by statistics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) earlier: Option<Box<Progress>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Queued {
        since: Timestamp,
    },
    /// Between attempts, and not yet allowed back into the queue.
    Paused {
        until: Timestamp,
        fence: Option<Fence>,
    },
    Launching(Launching),
    Running(Running),
    /// Its command has succeeded and it holds nothing, but its gates are judged on all its seeds.
    AwaitingSeeds,
    Done,
}

/// Keeps a job from its next attempt while its last, which has been given up, may still be running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fence {
    /// Its word that it has ended lifts the fence.
    pub(crate) worker: String,
    /// How long after the attempt was given up its worker is sure to have killed it.
    pub(crate) length: Duration,
}

/// An attempt that has a node, and that no worker has claimed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launching {
    pub(crate) terms: Terms,
    pub(crate) queued_since: Timestamp,
    /// What `start_timeout` counts from.
    pub(crate) since: Timestamp,
    pub(crate) stage: Stage,
    pub(crate) stage_since: Timestamp,
}

/// An attempt that a worker has claimed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Running {
    pub(crate) terms: Terms,
    pub(crate) worker: String,
    pub(crate) heard: Timestamp,
    pub(crate) times_out: Timestamp,
    pub(crate) stop: Option<Stop>,
    pub(crate) disruption: Option<Cause>,
    #[serde(default)]
    pub(crate) stage: protocol::Stage,
    /// Its worker has said that something stopped it, and when. Only the executor can say what.
    pub(crate) farewell: Option<(Timestamp, Box<Report>)>,
    #[serde(skip)]
    pub(crate) pace: Pace,
}

/// Stoker's own decision to end an attempt. Only after a preemption does another follow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub(crate) cause: Cause,
    pub(crate) since: Timestamp,
}

impl Running {
    /// What really ended the attempt, where that is not what `report` says.
    pub(crate) fn overriding_cause(&self, report: &Report) -> Option<&Cause> {
        let ended_by_itself = report.exit_code.is_some() && report.cause.reason != Reason::Evicted;
        match &self.stop {
            // A job that finished its work before it could be stopped has still finished it.
            _ if report.cause.reason == Reason::Completed => None,
            // The worker keeps the timeout too, so this ending came first and is only heard of
            // late.
            Some(stop) if stop.cause.reason == Reason::Timeout && ended_by_itself => None,
            Some(stop) => Some(&stop.cause),
            None => self.disruption.as_ref(),
        }
    }

    /// When the worker, if it hears nothing more, is sure to have killed the job.
    pub(crate) fn fenced_at(&self) -> Timestamp {
        self.heard + self.terms.lease + self.terms.grace + FENCE_MARGIN
    }
}

/// What a worker is told about the attempt it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseStatus {
    /// Its lease and grace period.
    pub terms: Terms,
    /// Why it is to stop the job, if it is.
    pub stop: Option<Reason>,
}

impl JobEntry {
    pub(crate) fn new(number: u64, job: Job, now: Timestamp) -> Self {
        let abandoned_at = job.lease.map(|lease| now + lease);
        let (phase, trail) = (Phase::Queued { since: now }, Trail::default());
        Self {
            number,
            job,
            phase,
            has_moved_up: false,
            enlargements: None,
            abandoned_at,
            trail,
            compared: None,
            earlier: None,
        }
    }

    pub(crate) fn attend(&mut self, now: Timestamp) {
        self.abandoned_at = self.abandoned_at.and(self.job.lease).map(|lease| now + lease);
    }

    /// The lease of `worker`, if `attempt` is running and is that worker's.
    pub fn lease_status(&self, attempt: AttemptId, worker: &str) -> Option<LeaseStatus> {
        match &self.phase {
            Phase::Running(running)
                if self.job.last_attempt() == Some(attempt) && running.worker == worker =>
            {
                let stop = running.stop.as_ref().map(|stop| stop.cause.reason);
                Some(LeaseStatus { terms: running.terms, stop })
            }
            _ => None,
        }
    }

    pub(crate) fn is_in_queue(&self) -> bool {
        matches!(self.phase, Phase::Queued { .. })
    }

    /// Whether it is a builder that has found versions to install.
    pub(crate) fn has_resolved(&self) -> bool {
        let is_past_setup = |it: &Running| it.stage > protocol::Stage::Setup;
        self.job.is_builder() && matches!(&self.phase, Phase::Running(it) if is_past_setup(it))
    }

    pub(crate) fn awaits_seeds(&self) -> bool {
        self.phase == Phase::AwaitingSeeds
    }

    pub(crate) fn is_fenced(&self) -> bool {
        matches!(self.phase, Phase::Paused { fence: Some(_), .. })
    }

    /// When its worker last called, if it has one.
    pub(crate) fn heard(&self) -> Option<Timestamp> {
        let Phase::Running(running) = &self.phase else { return None };
        Some(running.heard)
    }

    pub(crate) fn is_unplaced(&self) -> bool {
        matches!(self.phase, Phase::Launching(Launching { stage: Stage::Unplaced(_), .. }))
    }

    pub(crate) fn has_waited(&self, time: Duration, now: Timestamp) -> bool {
        matches!(self.phase, Phase::Queued { since } if now.since(since) >= time)
    }

    /// When an attempt that has been told to stop should be gone, unless it has outputs to store.
    pub(crate) fn stopped_by(&self) -> Option<Timestamp> {
        let Phase::Running(running) = &self.phase else { return None };
        Some(running.stop.as_ref()?.since + running.terms.grace + STOP_MARGIN)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        matches!(&self.phase, Phase::Running(running) if running.stop.is_some())
    }

    /// Whether stopping its attempt would free the room any sooner.
    pub(crate) fn can_be_stopped(&self) -> bool {
        match &self.phase {
            Phase::Running(it) => it.stop.is_none() && it.stage != protocol::Stage::Saving,
            phase => matches!(phase, Phase::Launching(_)),
        }
    }

    /// The attempt that holds resources now.
    pub(crate) fn live_attempt(&self) -> Option<&Attempt> {
        self.job
            .attempts
            .last()
            .filter(|_| matches!(self.phase, Phase::Launching(_) | Phase::Running(_)))
    }

    pub(crate) fn allocation(&self) -> Option<Allocation> {
        self.live_attempt().map(|attempt| Allocation::of(&self.job.project, attempt))
    }

    pub(crate) fn effect(&self, action: Action) -> Option<Effect> {
        let attempt = self.live_attempt()?;
        Some(Effect { pool: attempt.pool.clone(), attempt: self.job.last_attempt()?, action })
    }

    /// The effects that put an executor which knows nothing back in step with this job.
    pub(crate) fn effects_to_resume(&self) -> impl Iterator<Item = Effect> {
        let actions = match &self.phase {
            Phase::Launching(launching) => {
                vec![Action::Start(Box::new(self.job.clone()), launching.terms)]
            }
            Phase::Running(running) => {
                let adopt = Action::Adopt {
                    node: self.live_attempt().and_then(|attempt| attempt.node.clone()),
                };
                [adopt].into_iter().chain(running.stop.as_ref().map(|_| Action::Stop)).collect()
            }
            _ => Vec::new(),
        };
        actions.into_iter().filter_map(|action| self.effect(action))
    }

    /// Gives a worker and a follower their full time again. Renewals are not stored, and neither is
    /// to blame for the time that nobody was listening.
    pub(crate) fn restart_clocks(&mut self, now: Timestamp) {
        self.attend(now);
        match &mut self.phase {
            Phase::Launching(launching) => (launching.since, launching.stage_since) = (now, now),
            // The clock that it was set by may not be this one.
            Phase::Paused { until, fence: Some(fence) } => *until = now + fence.length,
            Phase::Running(running) => {
                running.heard = now;
                if let Some(stop) = &mut running.stop {
                    stop.since = now;
                }
            }
            _ => {}
        }
    }

    pub(crate) fn deadline(&self, config: &Config) -> Option<Timestamp> {
        let expiry = self.next_expiry(config).map(|(deadline, _)| deadline);
        expiry.into_iter().chain(self.abandoned_at).min().filter(|_| self.phase != Phase::Done)
    }

    /// The next deadline of the job's phase, and what it will mean to miss it.
    pub(crate) fn next_expiry(&self, config: &Config) -> Option<(Timestamp, Reason)> {
        let queue_limit =
            |since: Timestamp| Some((since + self.job.limits.queue_timeout?, Reason::QueueTimeout));
        let earlier =
            |a: (Timestamp, Reason), b: (Timestamp, Reason)| Some(if b.0 < a.0 { b } else { a });
        match &self.phase {
            Phase::Queued { since } => queue_limit(*since),
            Phase::Paused { until, .. } => Some((*until, Reason::Backoff)),
            Phase::Launching(launching) => {
                let allowed =
                    config.pools.get(&self.job.pool).map_or(STOP_MARGIN, |pool| pool.start_timeout);
                let start_limit = launching.since + allowed;
                match launching.stage {
                    Stage::Launching => Some((start_limit, Reason::StartTimeout)),
                    Stage::PullFailing => Some((start_limit, Reason::ImagePull)),
                    Stage::Connecting => Some((
                        start_limit.min(launching.stage_since + CONNECT_LIMIT),
                        Reason::StartTimeout,
                    )),
                    Stage::Quota | Stage::Unplaced(_) => queue_limit(launching.queued_since),
                    // The pod that had the GPU before may take this long to go.
                    Stage::Unschedulable => Some((
                        start_limit
                            .min(launching.stage_since + launching.terms.grace + STOP_MARGIN),
                        Reason::Unschedulable,
                    )),
                }
            }
            Phase::Running(Running { farewell: Some((since, _)), .. }) => {
                Some((*since + INQUEST_LIMIT, Reason::Evicted))
            }
            Phase::Running(running) => {
                let next = match &running.stop {
                    Some(stop) => {
                        let Terms { grace, saving, .. } = running.terms;
                        (stop.since + grace + saving + STOP_MARGIN, Reason::Stopping)
                    }
                    None => (running.times_out, Reason::Timeout),
                };
                earlier(next, (running.fenced_at(), Reason::LeaseExpired))
            }
            Phase::AwaitingSeeds | Phase::Done => None,
        }
    }
}
