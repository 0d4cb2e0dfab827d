//! A job as the planner holds and stores it: its record, and what it is waiting for.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use stoker_common::config::Config;
use stoker_common::protocol::{self, GangStatus, Terms};
use stoker_common::{Attempt, AttemptId, Duration, Job, Progress, Reason, Timestamp, Trail};

use crate::model::running::{ByRank, Running, STOP_MARGIN, Worker};
use crate::model::{Action, Allocation, Effect, Stage};

/// A worker that is running calls at once, so a GPU is not kept for a whole `start_timeout`.
const CONNECT_LIMIT: Duration = Duration::minutes(2);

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
    #[serde(skip)]
    pub(crate) warming: Warming,
}

/// Whether a node is being made ready for a job that still waits for its parents.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Warming {
    /// One will be, when they are about to end.
    #[default]
    Later,
    Until(Timestamp),
    /// They did not end when they were to, and have not given a distant end since.
    Lapsed,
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
    #[serde(flatten)]
    pub(crate) suspects: ByRank<Suspect>,
    /// How long after the attempt was given up its worker is sure to have killed it.
    pub(crate) length: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Suspect {
    /// Its word that it has ended clears it. `None` once the rank is known not to run.
    pub(crate) worker: Option<String>,
}

/// An attempt that has its nodes, and that has been given to no worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launching {
    pub(crate) terms: Terms,
    pub(crate) queued_since: Timestamp,
    /// What `start_timeout` counts from.
    pub(crate) since: Timestamp,
    /// That of the [laggard](Self::laggard).
    pub(crate) stage: Stage,
    pub(crate) stage_since: Timestamp,
    /// By rank, the workers that wait for the others. They keep asking, so this is not stored.
    #[serde(skip)]
    pub(crate) arrived: BTreeMap<u32, Worker>,
    /// What the executor last said of each rank that is not among those.
    #[serde(skip)]
    pub(crate) news: BTreeMap<u32, (Stage, String)>,
}

impl Launching {
    /// The first rank whose worker has not asked for the attempt.
    pub(crate) fn laggard(&self) -> u32 {
        (0..).find(|rank| !self.arrived.contains_key(rank)).unwrap_or_default()
    }
}

/// What a worker is told about the attempt it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseStatus {
    /// Its lease and grace period.
    pub terms: Terms,
    /// Why it is to stop the job, if it is.
    pub stop: Option<Reason>,
    /// How the attempt's ranks stand.
    pub gang: GangStatus,
    /// Its rank has ended, and it stays only for visitors.
    pub lingers: bool,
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
            warming: Warming::Later,
        }
    }

    pub(crate) fn attend(&mut self, now: Timestamp) {
        self.abandoned_at = self.abandoned_at.and(self.job.lease).map(|lease| now + lease);
    }

    /// The lease of `worker`, if `attempt` is running and is that worker's.
    pub fn lease_status(&self, attempt: AttemptId, worker: &str) -> Option<LeaseStatus> {
        let (running, worker) =
            self.running().zip(self.worker(attempt).filter(|it| it.id == worker))?;
        Some(LeaseStatus {
            lingers: worker.lingers,
            terms: running.terms,
            stop: running.stop_of(attempt.rank).map(|stop| stop.cause.reason),
            gang: running.gang_status(attempt.rank, &self.job),
        })
    }

    fn worker(&self, attempt: AttemptId) -> Option<&Worker> {
        let running = self.running().filter(|_| self.job.is_at(attempt))?;
        running.workers.get(attempt.rank as usize).filter(|it| it.end.is_none() || it.lingers)
    }

    /// Whether `attempt` has a worker that could be visited.
    pub fn has_worker(&self, attempt: AttemptId) -> bool {
        self.worker(attempt).is_some()
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.running().is_some_and(|it| it.kept_until.is_some())
    }

    /// Whether `attempt` is yet to be given to its workers.
    pub fn is_launching(&self, attempt: AttemptId) -> bool {
        self.job.is_at(attempt) && matches!(self.phase, Phase::Launching(_))
    }

    /// Where each rank is, if it is a running job with `nodes`.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.running().iter().flat_map(|it| it.workers.iter()).filter_map(|it| it.address).collect()
    }

    pub(crate) fn running(&self) -> Option<&Running> {
        let Phase::Running(running) = &self.phase else { return None };
        Some(running)
    }

    /// Those ranks of its live attempt that are on `node`.
    pub(crate) fn ranks_on(&self, node: &str) -> Vec<AttemptId> {
        let Some((attempt, id)) = self.live_attempt().zip(self.job.last_attempt()) else {
            return Vec::new();
        };
        let is_there = |&rank: &u32| attempt.node_of(rank).is_some_and(|it| it == node);
        (0..attempt.width()).filter(is_there).map(|rank| id.at(rank)).collect()
    }

    pub(crate) fn is_in_queue(&self) -> bool {
        matches!(self.phase, Phase::Queued { .. }) && (!self.is_blocked() || self.is_warming())
    }

    /// Whether it waits for a parent. It is then in the queue only so that a node is found for it.
    pub(crate) fn is_blocked(&self) -> bool {
        self.job.unblocked_at().is_none()
    }

    pub(crate) fn is_warming(&self) -> bool {
        self.is_blocked() && matches!(self.warming, Warming::Until(_))
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.running().is_some_and(|it| it.workers[0].stage == protocol::Stage::Saving)
    }

    /// Whether it is a builder that has found versions to install.
    pub(crate) fn has_resolved(&self) -> bool {
        let is_past_setup = |it: &Running| it.workers[0].stage > protocol::Stage::Setup;
        self.job.is_builder() && matches!(&self.phase, Phase::Running(it) if is_past_setup(it))
    }

    pub(crate) fn awaits_seeds(&self) -> bool {
        self.phase == Phase::AwaitingSeeds
    }

    pub(crate) fn is_fenced(&self) -> bool {
        matches!(self.phase, Phase::Paused { fence: Some(_), .. })
    }

    /// When each of its live workers last called, with that one's node.
    pub(crate) fn heard(&self) -> impl Iterator<Item = (Timestamp, Option<&String>)> {
        let workers = self.running().into_iter().flat_map(Running::live);
        workers.map(|(rank, it)| (it.heard, self.live_attempt().and_then(|it| it.node_of(rank))))
    }

    pub(crate) fn is_unplaced(&self) -> bool {
        matches!(self.phase, Phase::Launching(Launching { stage: Stage::Unplaced(_), .. }))
    }

    pub(crate) fn has_waited(&self, time: Duration, now: Timestamp) -> bool {
        matches!(self.phase, Phase::Queued { since } if now.since(since) >= time)
            && !self.is_blocked()
    }

    /// When an attempt that has been told to stop should be gone, unless it has outputs to store.
    pub(crate) fn stopped_by(&self) -> Option<Timestamp> {
        let running = self.running().filter(|_| self.is_stopping())?;
        Some(running.stop.as_ref()?.since + running.terms.grace + STOP_MARGIN)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        matches!(&self.phase, Phase::Running(running) if running.stop.is_some()) && !self.is_kept()
    }

    /// Whether stopping its attempt would free the room any sooner.
    pub(crate) fn can_be_stopped(&self) -> bool {
        match &self.phase {
            _ if self.is_kept() => true,
            Phase::Running(it) => {
                it.stop.is_none() && it.live().any(|(_, it)| it.stage != protocol::Stage::Saving)
            }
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

    /// `action` for each rank of the live attempt. A stop is only for those that it applies to.
    pub(crate) fn effects(&self, action: Action) -> Vec<Effect> {
        let Some((attempt, id)) = self.live_attempt().zip(self.job.last_attempt()) else {
            return Vec::new();
        };
        let effect = |rank| {
            let action = match &action {
                Action::Adopt { .. } => Action::Adopt { node: attempt.node_of(rank).cloned() },
                Action::Stop => self.running()?.stop_of(rank).map(|_| Action::Stop)?,
                other => other.clone(),
            };
            Some(Effect { pool: attempt.pool.clone(), attempt: id.at(rank), action })
        };
        (0..attempt.width()).filter_map(effect).collect()
    }

    /// The effects that put an executor which knows nothing back in step with this job.
    pub(crate) fn effects_to_resume(&self) -> Vec<Effect> {
        match &self.phase {
            Phase::Launching(it) => self.effects(Action::Start(self.job.clone().into(), it.terms)),
            _ => [Action::Adopt { node: None }, Action::Stop].map(|it| self.effects(it)).concat(),
        }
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
                running.workers.iter_mut().for_each(|worker| worker.heard = now);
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
        match &self.phase {
            Phase::Queued { since } => queue_limit(*since).filter(|_| !self.is_blocked()),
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
                    // Two jobs that each had half of a quota would wait for ever.
                    Stage::Quota if !launching.arrived.is_empty() => {
                        Some((start_limit, Reason::StartTimeout))
                    }
                    Stage::Quota | Stage::Unplaced(_) => queue_limit(launching.queued_since),
                    // The pod that had the GPU before may take this long to go.
                    Stage::Unschedulable => Some((
                        start_limit
                            .min(launching.stage_since + launching.terms.grace + STOP_MARGIN),
                        Reason::Unschedulable,
                    )),
                }
            }
            Phase::Running(running) => running.next_expiry().map(|(at, reason, _)| (at, reason)),
            Phase::AwaitingSeeds | Phase::Done => None,
        }
    }
}
