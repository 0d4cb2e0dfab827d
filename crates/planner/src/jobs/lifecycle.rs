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
use stoker_common::protocol::{self, Renewal, Report, Terms, Timing};
use stoker_common::{
    Attempt, AttemptId, Cause, Duration, PoolName, Progress, Reason, Resources, Route, RouteReason,
    State, Timestamp,
};

use crate::jobs::{judging, times};
use crate::model::entry::{Launching, Phase, Running, Stop};
use crate::model::pace::Pace;
use crate::model::{Action, JobEntry, Plan, Stage, Status};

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
    /// `None` if the pool's executor is to choose.
    pub(crate) node: Option<String>,
    pub(crate) resources: Resources,
    pub(crate) card: Option<u32>,
    /// When the node was asked for, and when it was ready.
    pub(crate) boot: (Timestamp, Timestamp),
    pub(crate) has_image: bool,
}

impl Change<'_> {
    pub(crate) fn start(&mut self, Binding { node, resources, card, boot, has_image }: Binding) {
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
        let (stage, message) = match &node {
            Some(node) => (Stage::Launching, format!("placed on {node}")),
            None => (Stage::Unplaced(Reason::Launching), format!("handed to {}", job.pool)),
        };
        let reported = std::mem::take(&mut job.progress);
        if !reported.statistics.is_empty() {
            self.entry.earlier = Some(reported.into());
        }
        let number = job.attempts.last().map_or(1, |last| last.number + 1);
        let ready_at = job.packages.as_ref().and_then(|it| it.ready_at).unwrap_or_default();
        job.attempts.push(Attempt {
            node,
            resources,
            card,
            boot: boot.1.since(boot.0.max(queued_since).max(ready_at)),
            pulled_at: has_image.then_some(self.now),
            ..Attempt::new(number, job.pool.clone(), self.now)
        });
        let since = self.now;
        let launching = Launching { terms, queued_since, since, stage, stage_since: since };
        let cause = Reason::Launching.because(message);
        self.enter(Phase::Launching(launching), State::Starting, Some(cause));
        self.act(Action::Start(Box::new(self.entry.job.clone()), terms));
    }

    pub(crate) fn reroute(&mut self, pool: PoolName, why: impl Display) {
        let message = format!("fell back to {pool}, because {why}");
        self.entry.job.route = Route { reason: RouteReason::Fallback, message };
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

    pub(crate) fn claim(&mut self, attempt: AttemptId, worker: String) {
        if self.entry.job.last_attempt() != Some(attempt) {
            return;
        }
        self.waive_wait();
        let terms = match &mut self.entry.phase {
            Phase::Launching(launching) => launching.terms,
            // The first reply was lost, and the worker will count its lease from this request.
            Phase::Running(running) if running.worker == worker => return running.heard = self.now,
            _ => return,
        };
        let job = &mut self.entry.job;
        job.started_at.get_or_insert(self.now);
        if let Some(attempt) = job.attempts.last_mut() {
            attempt.started_at = Some(self.now);
        }
        let times_out = self.now + job.limits.timeout;
        let has_setup = job.has_setup || job.workdir.is_some() || job.packages.is_some();
        let stage = if has_setup { protocol::Stage::Setup } else { protocol::Stage::Command };
        let (stop, disruption, farewell, pace) = (None, None, None, Pace::default());
        let running = Running {
            terms,
            worker,
            heard: self.now,
            times_out,
            stop,
            disruption,
            stage,
            farewell,
            pace,
        };
        self.enter(Phase::Running(running), State::Running, cause_of(stage));
    }

    pub(crate) fn renew(&mut self, attempt: AttemptId, worker: &str, renewal: Renewal) {
        if self.entry.lease_status(attempt, worker).is_none() {
            return;
        }
        self.note_timing(renewal.timing);
        self.entry.trail.continue_with(&renewal.trail);
        // A worker that only salvages another's work knows nothing of its progress.
        if renewal.progress != Progress::default() {
            self.absorb(renewal.progress);
        }
        if let Some(attempt) = self.entry.job.attempts.last_mut() {
            attempt.log_bytes = attempt.log_bytes.max(renewal.log_bytes);
        }
        let Phase::Running(running) = &mut self.entry.phase else { return };
        running.heard = self.now;
        if renewal.timing.stage > running.stage {
            running.stage = renewal.timing.stage;
            if running.stop.is_none() {
                self.entry.job.set_cause(cause_of(running.stage));
            }
            self.store();
        }
    }

    pub(crate) fn finish(&mut self, attempt: AttemptId, worker: &str, report: Report) {
        if let Phase::Paused { fence: Some(fence), .. } = &self.entry.phase
            && (self.entry.job.last_attempt(), fence.worker.as_str()) == (Some(attempt), worker)
        {
            return self.requeue();
        }
        if self.entry.lease_status(attempt, worker).is_none() {
            return;
        }
        let pool = self.config.pools.get(&self.entry.job.pool);
        match &mut self.entry.phase {
            Phase::Running(Running { stop: None, disruption: None, farewell, .. })
                if matches!(report.cause.reason, Reason::Evicted | Reason::WorkerFailed)
                    && pool.is_some_and(|pool| pool.executor.knows_evictions()) =>
            {
                farewell.get_or_insert((self.now, Box::new(report)));
                self.store();
            }
            _ => self.end_attempt(report, self.now),
        }
    }

    /// Ends an attempt whose worker has taken its leave, with `cause` if that says who sent it
    /// away. Returns whether it was such an attempt.
    fn close_inquest(&mut self, cause: Option<&Cause>) -> bool {
        let Phase::Running(running) = &mut self.entry.phase else { return false };
        let Some((_, mut report)) = running.farewell.take() else { return false };
        if let Some(cause) = cause.filter(|it| {
            matches!(it.reason, Reason::Evicted | Reason::NodeLost | Reason::Reclaimed)
        }) {
            report.cause = cause.clone();
        }
        if let Some(cause) = cause.filter(|it| it.reason == Reason::OutOfMemory)
            && report.cause.reason == Reason::WorkerFailed
        {
            (report.cause, report.exit_code) = (cause.clone(), Some(protocol::KILLED));
        }
        self.end_attempt(*report, self.now);
        true
    }

    pub(crate) fn observe(&mut self, attempt: AttemptId, status: Status) {
        if self.entry.job.last_attempt() != Some(attempt) || self.entry.live_attempt().is_none() {
            return;
        }
        let cause = match &status {
            Status::Starting(..) | Status::On(_) | Status::FalseStart(_) => None,
            Status::Disrupted(cause) | Status::Vanished(cause) => Some(cause),
            Status::Ended(report) => Some(&report.cause),
        };
        if cause.is_some() && self.close_inquest(cause) {
            return;
        }
        self.waive_wait();
        match (status, &mut self.entry.phase) {
            (Status::On(node), _) => {
                let attempt = self.entry.job.attempts.last_mut();
                if let Some(attempt) = attempt.filter(|it| it.node.as_ref() != Some(&node)) {
                    attempt.node = Some(node);
                    self.store();
                }
            }
            (Status::Starting(stage, message), Phase::Launching(launching)) => {
                if matches!(launching.stage, Stage::Quota | Stage::Unplaced(_)) {
                    launching.since = self.now;
                }
                let was = launching.stage;
                if was != stage {
                    (launching.stage, launching.stage_since) = (stage, self.now);
                }
                let reason = match stage {
                    Stage::Quota => Reason::Quota,
                    Stage::Unplaced(reason) => reason,
                    _ => Reason::Launching,
                };
                if let (Stage::PullFailing, Some(it)) = (stage, self.entry.job.attempts.last_mut())
                {
                    it.pull_failure = Some(message.clone());
                }
                self.entry.job.set_cause(Some(reason.because(message)));
                if was != stage && [was, stage].iter().any(|it| matches!(it, Stage::Unplaced(_))) {
                    self.store();
                }
            }
            (Status::Starting(..), _) | (Status::FalseStart(_), Phase::Running(_)) => {}
            (Status::Disrupted(cause), Phase::Running(running)) => {
                running.disruption = Some(cause);
                self.store();
            }
            (Status::Vanished(cause), Phase::Running(running)) => {
                // Even a node that seems healthy may have been cut off a moment ago.
                let fenced_at = running.fenced_at();
                self.end_attempt(cause.into(), fenced_at);
            }
            // With no claim there is no command, and a claim from now on is refused.
            (Status::Disrupted(cause) | Status::Vanished(cause) | Status::FalseStart(cause), _) => {
                self.end_attempt(cause.into(), self.now)
            }
            (Status::Ended(report), _) => self.end_attempt(*report, self.now),
        }
    }

    /// Ends the job, or with [`Reason::Preempted`] its attempt.
    pub(crate) fn halt(&mut self, cause: Cause) {
        match self.entry.phase {
            Phase::Running(_) => self.stop(cause),
            Phase::Launching(_) => self.end_attempt(cause.into(), self.now),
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
        if self.close_inquest(None) {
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
                return self.stop(reason.because(message));
            }
            Reason::QueueTimeout => {
                let most = limits.queue_timeout.unwrap_or_default();
                format!("waited for longer than its queue_timeout of {most}{last_news}")
            }
            Reason::LeaseExpired | Reason::Stopping => {
                "the worker has been silent for longer than its lease".to_owned()
            }
            Reason::Unschedulable => format!("its node had no room for it after all{last_news}"),
            _ => format!("did not start in time{last_news}"),
        });
        match &self.entry.phase {
            // A worker that has not answered a stop may not have heard it.
            Phase::Running(running) => self.end_attempt(cause.into(), running.fenced_at()),
            _ => self.halt(cause),
        }
    }

    pub(crate) fn requeue(&mut self) {
        self.entry.phase = Phase::Queued { since: self.now };
        self.entry.job.set_cause(None);
        self.store();
    }

    fn stop(&mut self, cause: Cause) {
        let Phase::Running(running) = &mut self.entry.phase else { return };
        let stopping = Reason::Stopping.because(format!("stopping: {}", cause.message));
        match &mut running.stop {
            // It has been told already, and now it is not to come back.
            Some(stop) if stop.cause.reason == Reason::Preempted => stop.cause = cause,
            Some(_) => return,
            None => {
                running.stop = Some(Stop { cause, since: self.now });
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
        self.plan.effects.extend(self.entry.effect(action));
    }
}

fn cause_of(stage: protocol::Stage) -> Option<Cause> {
    match stage {
        protocol::Stage::Setup => Some(Reason::SettingUp.because("setting up")),
        protocol::Stage::Command => None,
        protocol::Stage::Saving => Some(Reason::SavingOutputs.because("storing its outputs")),
    }
}
