//! A job's state machine. Each transition ignores input that is late, repeated or from a stranger.
//!
//! ```text
//! Queued ──> Launching ──> Running ──> Done
//!    ^           │            │
//!    └─ Paused <─┴────────────┘   (while a retry budget lasts)
//! ```

use stoker_common::api::ProgressUpdate;
use stoker_common::config::Config;
use stoker_common::protocol::{Report, Terms};
use stoker_common::{
    Attempt, AttemptId, Budget, Cause, Cost, Duration, PoolName, Progress, Reason, Resources,
    Route, RouteReason, State, Timestamp,
};

use crate::entry::{Entry, Launching, Phase, Running, Stop};
use crate::fleet::Fleet;
use crate::{Action, Plan, Stage, Status, share, times};

/// One job, and all that a transition may read and write.
pub(crate) struct Change<'a> {
    pub(crate) entry: &'a mut Entry,
    pub(crate) config: &'a Config,
    pub(crate) fleet: &'a Fleet,
    pub(crate) plan: &'a mut Plan,
    pub(crate) now: Timestamp,
    /// When the node that it is waiting for was asked for.
    pub(crate) booting_since: Option<Timestamp>,
}

/// The node that a job has been given.
pub(crate) struct Seat {
    pub(crate) node: String,
    pub(crate) resources: Resources,
    /// When the node was asked for, and when it was ready.
    pub(crate) boot: (Timestamp, Timestamp),
    pub(crate) has_image: bool,
}

impl Change<'_> {
    pub(crate) fn start(&mut self, Seat { node, resources, boot, has_image }: Seat) {
        let Phase::Queued { since: queued_since } = self.entry.phase else { return };
        self.booting_since = None;
        let terms = Terms { lease: self.config.attempts.lease, grace: self.config.attempts.grace };
        let cause = Reason::Launching.because(format!("placed on {node}"));
        let job = &mut self.entry.job;
        job.progress = Progress::default();
        job.attempts.push(Attempt {
            number: job.attempts.last().map_or(1, |last| last.number + 1),
            pool: job.pool.clone(),
            node: Some(node),
            resources,
            placed_at: self.now,
            boot: boot.1.since(boot.0.max(queued_since)),
            pulled_at: has_image.then_some(self.now),
            started_at: None,
            finished_at: None,
            reason: None,
            message: None,
            exit_code: None,
        });
        let launching = Launching {
            terms,
            queued_since,
            since: self.now,
            stage: Stage::Launching,
            stage_since: self.now,
        };
        self.enter(Phase::Launching(launching), State::Starting, Some(cause));
        self.act(Action::Start(Box::new(self.entry.job.clone()), terms));
    }

    pub(crate) fn reroute(&mut self, pool: PoolName, why: &Cause) {
        // What was to be done about it, or when, would soon be out of date in a record.
        let why = why.message.rsplit_once("; ").map_or(why.message.as_str(), |(what, _)| what);
        let message = format!("fell back to {pool}, because {why}");
        self.entry.job.route = Route { reason: RouteReason::Fallback, message };
        self.entry.job.pool = pool;
        self.store();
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
        let running =
            Running { terms, worker, heard: self.now, times_out, stop: None, disruption: None };
        self.enter(Phase::Running(running), State::Running, None);
    }

    pub(crate) fn renew(&mut self, attempt: AttemptId, worker: &str, progress: Progress) {
        if self.entry.standing(attempt, worker).is_some()
            && let Phase::Running(running) = &mut self.entry.phase
        {
            running.heard = self.now;
            self.absorb(progress);
        }
    }

    pub(crate) fn finish(&mut self, attempt: AttemptId, worker: &str, report: Report) {
        if self.entry.standing(attempt, worker).is_some() {
            self.end_attempt(report, self.now);
        }
    }

    pub(crate) fn observe(&mut self, attempt: AttemptId, status: Status) {
        if self.entry.job.last_attempt() != Some(attempt) || self.entry.live_attempt().is_none() {
            return;
        }
        match (status, &mut self.entry.phase) {
            (Status::Starting(stage, message), Phase::Launching(launching)) => {
                if launching.stage == Stage::Quota {
                    launching.since = self.now;
                }
                if launching.stage != stage {
                    (launching.stage, launching.stage_since) = (stage, self.now);
                }
                let reason = if stage == Stage::Quota { Reason::Quota } else { Reason::Launching };
                self.entry.job.set_cause(Some(reason.because(message)));
            }
            (Status::Starting(..), _) => {}
            (Status::Disrupted(cause), Phase::Running(running)) => {
                running.disruption = Some(cause);
                self.store();
            }
            (Status::Vanished(cause), Phase::Running(running)) => {
                // A healthy node kills what it has been told is gone. A silent one has not been
                // told.
                let fenced_at = running.fenced_at();
                let killed_at = self.now + running.terms.grace;
                let node = self.entry.live_attempt().and_then(|attempt| attempt.node.as_deref());
                let listening = node.is_some_and(|node| self.fleet.is_responsive(node));
                self.end_attempt(
                    cause.into(),
                    if listening { killed_at.min(fenced_at) } else { fenced_at },
                );
            }
            // With no claim there is no command, and a claim from now on is refused.
            (Status::Disrupted(cause) | Status::Vanished(cause), _) => {
                self.end_attempt(cause.into(), self.now)
            }
            (Status::Ended(report), _) => self.end_attempt(report, self.now),
        }
    }

    pub(crate) fn cancel(&mut self) {
        let cause = Reason::Cancelled.because("cancelled on request");
        match self.entry.phase {
            Phase::Running(_) => self.stop(cause),
            Phase::Launching(_) => self.end_attempt(cause.into(), self.now),
            _ => self.end_job(cause, None),
        }
    }

    /// `wait` is why the job is still in the queue, if it is.
    pub(crate) fn deadline_passed(&mut self, wait: Option<Cause>) {
        let Some((_, reason)) = self.entry.next_expiry(self.config) else { return };
        let limits = self.entry.job.limits;
        let last_news = wait
            .map(|wait| wait.message)
            .or(self.entry.job.message.clone())
            .map(|news| format!(": {news}"))
            .unwrap_or_default();
        let cause = reason.because(match reason {
            Reason::Backoff => {
                self.entry.phase = Phase::Queued { since: self.now };
                self.entry.job.set_cause(None);
                return self.store();
            }
            Reason::Timeout => {
                return self.stop(
                    reason
                        .because(format!("ran for longer than its timeout of {}", limits.timeout)),
                );
            }
            Reason::QueueTimeout => {
                format!(
                    "waited for longer than its queue_timeout of {}{last_news}",
                    limits.queue_timeout.unwrap_or_default()
                )
            }
            Reason::LeaseExpired | Reason::Stopping => {
                "the worker has been silent for longer than its lease".to_owned()
            }
            Reason::Unschedulable => format!("its node had no room for it after all{last_news}"),
            _ => format!("did not start in time{last_news}"),
        });
        match self.entry.live_attempt() {
            Some(_) => self.end_attempt(cause.into(), self.now),
            None => self.end_job(cause, None),
        }
    }

    fn stop(&mut self, cause: Cause) {
        if let Phase::Running(Running { stop: stop @ None, .. }) = &mut self.entry.phase {
            self.entry
                .job
                .set_cause(Some(Reason::Stopping.because(format!("stopping: {}", cause.message))));
            *stop = Some(Stop { cause, since: self.now });
            self.store();
            self.act(Action::Stop);
        }
    }

    fn absorb(&mut self, report: Progress) {
        let job = &mut self.entry.job;
        let before = job.progress.clone();
        job.progress.absorb(report);
        if let Some(attempt) = job.attempts.last().filter(|_| job.progress != before) {
            let (project, progress) = (job.project.clone(), job.progress.clone());
            self.plan.progress.push(ProgressUpdate {
                id: job.id,
                project,
                attempt: attempt.number,
                progress,
            });
        }
    }

    /// Ends the live attempt, and retries no sooner than `safe_at` if a budget allows.
    fn end_attempt(&mut self, report: Report, safe_at: Timestamp) {
        let cause = match &self.entry.phase {
            Phase::Running(running) => running.overriding_cause(&report).cloned(),
            _ => None,
        }
        .unwrap_or(report.cause);
        self.absorb(report.progress);
        self.act(Action::Release);
        if let Some(attempt) = self.entry.job.attempts.last_mut() {
            attempt.finished_at = Some(self.now);
            attempt.exit_code = report.exit_code;
            (attempt.reason, attempt.message) = (Some(cause.reason), Some(cause.message.clone()));
            if let Some(amount) =
                self.config.pools.get(&attempt.pool).and_then(|pool| share::cost(pool, attempt))
            {
                let nothing = || Cost { amount: 0.0, currency: self.config.currency.clone() };
                self.entry.job.cost.get_or_insert_with(nothing).amount += amount;
            }
        }
        match cause.reason.budget().and_then(|budget| self.backoff(budget)) {
            Some(backoff) => self.pause(&cause, self.now + backoff, safe_at),
            None => self.end_job(cause, report.exit_code),
        }
    }

    /// How long to wait before the next attempt, or `None` if `budget` is spent.
    fn backoff(&self, budget: Budget) -> Option<Duration> {
        let allowed = match budget {
            Budget::Job => self.entry.job.limits.retries,
            Budget::Infrastructure => self.config.attempts.infrastructure_retries,
        };
        let attempts = self.entry.job.attempts.iter();
        let failures = attempts
            .filter(|attempt| attempt.reason.and_then(Reason::budget) == Some(budget))
            .count();
        (failures <= allowed as usize)
            .then(|| Duration::seconds(1 << failures.saturating_sub(1).min(6)))
    }

    fn pause(&mut self, cause: &Cause, backoff_ends: Timestamp, safe_at: Timestamp) {
        let until = backoff_ends.max(safe_at);
        let (number, failure) = (self.entry.job.attempts.len(), &cause.message);
        let cause = if safe_at > backoff_ends {
            Reason::Fencing.because(format!(
                "attempt {number} was lost ({failure}); retrying at {until}, when it cannot still \
                 be running"
            ))
        } else {
            Reason::Backoff.because(format!(
                "attempt {number} failed ({failure}); retrying after {}",
                until.since(self.now)
            ))
        };
        self.enter(Phase::Paused { until }, State::Queued, Some(cause));
    }

    fn end_job(&mut self, cause: Cause, exit_code: Option<i32>) {
        let state = match cause.reason {
            Reason::Completed => State::Succeeded,
            Reason::Cancelled => State::Cancelled,
            _ => State::Failed,
        };
        self.entry.job.exit_code = exit_code;
        self.entry.job.finished_at = Some(self.now);
        self.enter(Phase::Done, state, Some(cause));
    }

    fn enter(&mut self, phase: Phase, state: State, cause: Option<Cause>) {
        self.entry.phase = phase;
        self.entry.job.state = state;
        self.entry.job.set_cause(cause);
        self.store();
        self.plan.events.push(self.entry.job.clone());
    }

    fn store(&mut self) {
        self.entry.job.times = times::of(&self.entry.job, self.booting_since, self.now);
        self.plan.changed.insert(self.entry.job.id, self.entry.clone());
    }

    fn act(&mut self, action: Action) {
        self.plan.effects.extend(self.entry.effect(action));
    }
}
