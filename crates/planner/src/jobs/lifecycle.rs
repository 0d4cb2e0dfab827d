//! A job's state machine. Each transition ignores input that is late, repeated or from a stranger.
//!
//! ```text
//! Queued ──> Launching ──> Running ──> Done
//!    ^           │            │
//!    └─ Paused <─┴────────────┘   (while a retry budget lasts)
//! ```
//!
//! A job whose gates are judged on several seeds is in `AwaitingSeeds` on its way to `Done`.

use std::fmt::Display;

use stoker_common::api::ProgressUpdate;
use stoker_common::config::Config;
use stoker_common::protocol::{Terms, Timing};
use stoker_common::{
    Attempt, AttemptId, Cause, Duration, JobId, Member, PoolName, Progress, Reason, Resources,
    Route, RouteReason, State, Timestamp,
};

use crate::jobs::{judging, times};
use crate::model::entry::{Launching, Phase};
use crate::model::running::{Running, Stop};
use crate::model::{Action, JobEntry, Plan, Stage};

/// One job, and all that a transition may read and write.
pub(crate) struct Change<'a> {
    pub(crate) entry: &'a mut JobEntry,
    pub(crate) config: &'a Config,
    pub(crate) plan: &'a mut Plan,
    pub(crate) now: Timestamp,
    /// When the node that it is waiting for was asked for.
    pub(crate) booting_since: Option<Timestamp>,
}

/// Where a job is to run.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Binding {
    /// One for each rank, or none if the pool's executor is to choose.
    pub(crate) nodes: Vec<String>,
    pub(crate) resources: Resources,
    pub(crate) card: Option<u32>,
    /// When its newest node was asked for, and when it was ready.
    pub(crate) boot: (Timestamp, Timestamp),
    pub(crate) has_image: bool,
}

impl Change<'_> {
    pub(crate) fn start(&mut self, Binding { nodes, resources, card, boot, has_image }: Binding) {
        let Phase::Queued { since: queued_since } = self.entry.phase else { return };
        self.booting_since = None;
        let (job, attempts) = (&mut self.entry.job, self.config.attempts);
        let grace = self.config.pools.get(&job.pool).and_then(|pool| pool.grace);
        let has_files = !job.outputs.is_empty() || job.build().is_some() || job.is_builder();
        let terms = Terms {
            lease: attempts.lease,
            grace: grace.unwrap_or(attempts.grace),
            saving: if has_files { attempts.output_timeout } else { Duration::ZERO },
        };
        let reported = std::mem::take(&mut job.progress);
        if !reported.statistics.is_empty() {
            self.entry.earlier = Some(reported.into());
        }
        let number = job.attempts.last().map_or(1, |last| last.number + 1);
        let ready_at = job.packages.as_ref().and_then(|it| it.ready_at).unwrap_or_default();
        let member = |rank| Member { node: nodes.get(rank).cloned(), ..Member::default() };
        let attempt = Attempt {
            node: nodes.first().cloned(),
            ranks: (0..job.needs.nodes.unwrap_or(0) as usize).map(member).collect(),
            resources,
            card,
            boot: boot.1.since(boot.0.max(queued_since).max(ready_at)),
            pulled_at: has_image.then_some(self.now),
            ..Attempt::new(number, job.pool.clone(), self.now)
        };
        let (stage, message) = match attempt.place() {
            Some(nodes) => (Stage::Launching, format!("placed on {nodes}")),
            None => (Stage::Unplaced(Reason::Launching), format!("handed to {}", job.pool)),
        };
        job.attempts.push(attempt);
        let (since, (arrived, news)) = (self.now, Default::default());
        let launching =
            Launching { terms, queued_since, since, stage, stage_since: since, arrived, news };
        let cause = Reason::Launching.because(message);
        self.enter(Phase::Launching(launching), State::Starting, Some(cause));
        self.act(Action::Start(Box::new(self.entry.job.clone()), terms));
    }

    pub(crate) fn reroute(&mut self, pool: PoolName, why: impl Display) {
        let message = format!("fell back to {pool}, because {why}");
        self.entry.job.route = Route { reason: RouteReason::Fallback, message };
        self.entry.job.needs.gpus = self.config.pools[&pool].granted(self.entry.job.needs.gpus);
        self.entry.job.pool = pool;
        self.store();
    }

    /// The time that an attempt has had no machine counts as time in the queue.
    pub(crate) fn waive_wait(&mut self) {
        let is_unplaced = self.entry.is_unplaced();
        if let Some(attempt) = self.entry.job.attempts.last_mut().filter(|_| is_unplaced) {
            attempt.placed_at = self.now;
            attempt.pulled_at = attempt.pulled_at.and(Some(self.now));
        }
    }

    pub(crate) fn pulled(&mut self) {
        if let Some(attempt) = self.entry.job.attempts.last_mut() {
            attempt.pulled_at = Some(self.now);
            self.store();
        }
    }

    /// Ends the job, or with [`Reason::Preempted`] its attempt.
    pub(crate) fn halt(&mut self, cause: Cause) {
        if self.stop_keeping() {
            return;
        }
        match self.entry.phase {
            Phase::Running(_) => self.stop(cause, None),
            Phase::Launching(_) => self.end_attempt(cause.into(), None),
            _ => self.end_job(cause, None),
        }
    }

    /// `wait` is why the job is still in the queue, if it is.
    pub(crate) fn deadline_passed(&mut self, wait: Option<Cause>) {
        if self.entry.abandoned_at.take_if(|&mut lapses| lapses <= self.now).is_some() {
            let lease = self.entry.job.lease.unwrap_or_default();
            let message = format!("whoever was following it has not been heard from for {lease}");
            return self.halt(Reason::Abandoned.because(message));
        }
        let Some((_, reason)) = self.entry.next_expiry(self.config) else { return };
        let rank = match &self.entry.phase {
            Phase::Launching(launching) => launching.laggard(),
            _ => self.entry.running().and_then(Running::next_expiry).map_or(0, |(.., rank)| rank),
        };
        if self.stop_keeping() || self.close_inquest(rank, None) {
            return;
        }
        let limits = self.entry.job.limits;
        let last_news = wait
            .map(|wait| wait.message)
            .or(self.entry.job.message.clone())
            .map(|news| format!(": {news}"))
            .unwrap_or_default();
        let cause = reason.because(match reason {
            Reason::Backoff => return self.requeue(),
            Reason::Timeout => {
                let message = format!("ran for longer than its timeout of {}", limits.timeout);
                return self.stop(reason.because(message), None);
            }
            Reason::QueueTimeout => {
                let most = limits.queue_timeout.unwrap_or_default();
                format!("waited for longer than its queue_timeout of {most}{last_news}")
            }
            Reason::LeaseExpired => {
                "the worker has been silent for longer than its lease".to_owned()
            }
            Reason::Unschedulable => format!("its node had no room for it after all{last_news}"),
            _ => format!("did not start in time{last_news}"),
        });
        match &self.entry.phase {
            // A worker that has not answered a stop may not have heard it.
            Phase::Running(_) => self.end_rank(rank, cause.into(), true),
            Phase::Launching(_) if reason != Reason::QueueTimeout => {
                self.end_attempt(cause.into(), Some(rank))
            }
            _ => self.halt(cause),
        }
    }

    /// `outcome` is the attempt whose outputs it is to start with, or why it is not to start.
    pub(crate) fn parent_ended(&mut self, id: JobId, outcome: Result<Option<AttemptId>, Cause>) {
        let outputs = match outcome {
            Ok(outputs) => outputs,
            Err(cause) => return self.halt(cause),
        };
        for parent in self.entry.job.parents.iter_mut().filter(|it| it.id == id) {
            (parent.succeeded_at, parent.outputs) = (Some(self.now), outputs);
        }
        self.requeue();
    }

    pub(crate) fn requeue(&mut self) {
        self.entry.phase = Phase::Queued { since: self.now };
        self.entry.job.set_cause(None);
        self.store();
    }

    /// Stops every rank but the `culprit`.
    pub(super) fn stop(&mut self, cause: Cause, culprit: Option<u32>) {
        let Phase::Running(running) = &mut self.entry.phase else { return };
        let stopping = Reason::Stopping.because(format!("stopping: {}", cause.message));
        match &mut running.stop {
            // It has been told already, and now it is not to come back.
            Some(stop) if stop.cause.reason == Reason::Preempted => stop.cause = cause,
            // The culprit's time to stop begins only now.
            Some(stop) if stop.culprit.is_some() => {
                *stop = Stop { cause, since: self.now, culprit }
            }
            Some(_) => return,
            None => {
                running.stop = Some(Stop { cause, since: self.now, culprit });
                self.act(Action::Stop);
            }
        }
        self.entry.job.set_cause(Some(stopping));
        self.store();
    }

    pub(crate) fn note_timing(&mut self, timing: Timing) {
        let Some(attempt) = self.entry.job.attempts.last_mut() else { return };
        let so_far = self.now.since(attempt.started_at.unwrap_or(self.now));
        attempt.setup = attempt.setup.max(timing.setup.min(so_far));
        attempt.saving = attempt.saving.max(timing.saving).min(so_far - attempt.setup);
    }

    /// A worker sends all that it has each time.
    pub(crate) fn absorb(&mut self, report: Progress) {
        let (job, mut progress) = (&mut self.entry.job, report.tamed());
        if let Some(earlier) = &self.entry.earlier {
            judging::carry_over(job, earlier, &mut progress);
        }
        if let Phase::Running(running) = &mut self.entry.phase {
            progress.estimated_finish = running.pace.finish(&job.progress, &progress, self.now);
        }
        if let Some(attempt) = job.attempts.last().filter(|_| job.progress != progress) {
            job.progress = progress.clone();
            let (id, project, sweep) = (job.id, job.project.clone(), job.sweep);
            let update = ProgressUpdate { id, project, sweep, attempt: attempt.number, progress };
            self.plan.progress.push(update);
        }
    }

    pub(crate) fn enter(&mut self, phase: Phase, state: State, cause: Option<Cause>) {
        self.entry.phase = phase;
        self.entry.job.state = state;
        self.entry.job.set_cause(cause);
        self.store();
        self.plan.events.push(self.entry.job.clone());
    }

    pub(crate) fn store(&mut self) {
        self.entry.job.times = times::of(&self.entry.job, self.booting_since, self.now);
        self.plan.changed.insert(self.entry.job.id, self.entry.clone());
    }

    pub(crate) fn act(&mut self, action: Action) {
        self.plan.effects.extend(self.entry.effects(action));
    }
}
