//! What follows from an attempt's end: gates, a retry, or the job's own end.

use stoker_common::protocol::Report;
use stoker_common::{
    Budget, Cause, Cost, Duration, Gpus, Job, Needs, PoolName, Reason, Route, RouteReason, State,
    Timestamp,
};

use crate::jobs::{Change, hints, judge_gates};
use crate::model::entry::{Fence, Phase, Suspect};
use crate::model::running::{ByRank, Worker};
use crate::model::{Action, requests};
use crate::routing;

/// A job that loses this many spot nodes is not getting anywhere, or is what kills them.
const MOST_RECLAIMS: usize = 50;

impl Change<'_> {
    /// Ends the live attempt, and retries if a budget allows. `rank` is the one that has failed.
    pub(crate) fn end_attempt(&mut self, mut report: Report, rank: Option<u32>) {
        self.waive_wait();
        // A worker judges these for the whole job.
        let is_a_rank_s = !matches!(
            report.cause.reason,
            Reason::Timeout | Reason::Stalled | Reason::OutputMissing
        );
        if let Some((attempt, rank)) = self.entry.job.attempts.last_mut().zip(rank)
            && attempt.width() > 1
            && is_a_rank_s
        {
            let node = attempt.ranks[rank as usize].node.as_ref();
            let place = node.map(|node| format!(" on {node}")).unwrap_or_default();
            report.cause.message = format!("rank {rank}{place}: {}", report.cause.message);
            attempt.failed_rank = Some(rank);
        }
        if report.progress != Default::default() {
            self.absorb(report.progress);
        }
        self.entry.trail.continue_with(&report.trail);
        self.entry.job.progress.estimated_finish = None;
        self.note_timing(report.timing);
        self.act(Action::Release);
        let job = &mut self.entry.job;
        let mut cause = match report.cause.reason {
            Reason::Completed if !job.shares_gates() => {
                judge_gates(&mut job.gates, &[&job.progress]).unwrap_or(report.cause)
            }
            _ => report.cause,
        };
        // A command that exits with 0 because it was told to stop has not succeeded.
        let has_run_its_course = matches!(
            cause.reason,
            Reason::Completed | Reason::GateMissed | Reason::OutputMissing | Reason::OutputsFailed
        );
        report.exit_code = report.exit_code.filter(|&code| code != 0 || has_run_its_course);
        if let Some(attempt) = self.entry.job.attempts.last_mut() {
            attempt.finished_at = Some(self.now);
            (attempt.exit_code, attempt.gpus_found) = (report.exit_code, report.gpus_found);
            attempt.driver = report.driver;
            // A job that has succeeded may give its folder up.
            let earlier = attempt.checkpoint.filter(|_| cause.reason != Reason::Completed);
            attempt.checkpoint = report.checkpoint.or(earlier);
            attempt.log_bytes = attempt.log_bytes.max(report.log_bytes);
            (attempt.reason, attempt.message) = (Some(cause.reason), Some(cause.message.clone()));
            (attempt.last_lines, attempt.outputs) = (report.last_lines, report.outputs);
            let pool = self.config.pools.get(&attempt.pool);
            if let Some(amount) = pool.and_then(|pool| requests::cost(pool, attempt)) {
                self.pay(amount);
            }
        }
        let backoff = match cause.reason {
            Reason::Preempted => Some(Duration::ZERO),
            Reason::Reclaimed => {
                let attempts = self.entry.job.attempts.iter();
                let count = attempts.filter(|it| it.reason == Some(Reason::Reclaimed)).count();
                (count <= MOST_RECLAIMS).then_some(Duration::ZERO)
            }
            Reason::CudaOutOfMemory if self.enlarge() => {
                let gpus = self.entry.job.needs.gpus;
                cause.message += &format!(", so it gets {gpus} GPU");
                Some(Duration::seconds(1))
            }
            Reason::CudaOutOfMemory if self.move_to_larger_cards() => Some(Duration::ZERO),
            reason => reason.budget().and_then(|budget| self.backoff(budget)),
        };
        match backoff {
            Some(backoff) => self.pause(&cause, self.now + backoff),
            None if cause.reason == Reason::Completed && self.entry.job.shares_gates() => {
                self.await_seeds()
            }
            None => self.end_job(cause, report.exit_code),
        }
    }

    pub(crate) fn pay_for_boot(&mut self, amount: f64) {
        self.pay(amount);
        self.store();
    }

    fn pay(&mut self, amount: f64) {
        let nothing = || Cost { amount: 0.0, currency: self.config.currency.clone() };
        self.entry.job.cost.get_or_insert_with(nothing).amount += amount;
    }

    /// Doubles a job's part of a GPU, in another pool if its own cannot. Returns whether it could.
    fn enlarge(&mut self) -> bool {
        let (job, had) = (&self.entry.job, self.entry.job.needs.gpus);
        let kind =
            self.config.kinds.get(&job.kind).filter(|_| job.route.reason != RouteReason::Pool);
        let pools = [&job.pool].into_iter().chain(kind.into_iter().flat_map(|it| &it.pools));
        let amounts = [(had + had).min(Gpus::whole(1)), Gpus::whole(1)];
        let choices = pools.flat_map(|pool| amounts.map(|gpus| (pool.clone(), gpus)));
        let suits = |(pool, gpus): &(PoolName, Gpus)| {
            let larger = Job { needs: Needs { gpus: *gpus, ..job.needs }, ..job.clone() };
            routing::suits(self.config, &larger, pool)
        };
        let Some((pool, gpus)) = choices.filter(|_| had.is_fraction()).find(suits) else {
            return false;
        };
        let (job, gpus) = (&mut self.entry.job, self.config.pools[&pool].granted(gpus));
        job.route.message =
            format!("given {gpus} GPU in {pool}, because it ran out of GPU memory with {had}");
        (job.pool, job.needs.gpus) = (pool, gpus);
        *self.entry.enlargements.get_or_insert(0) += 1;
        true
    }

    /// Returns whether the job's kind allows that, and has such a pool.
    fn move_to_larger_cards(&mut self) -> bool {
        let job = &mut self.entry.job;
        let may_move = self.config.kinds.get(&job.kind).is_some_and(|kind| kind.retry_cuda_oom)
            && job.route.reason != RouteReason::Pool
            && !self.entry.has_moved_up;
        let Some((name, pool)) = hints::larger_pool(self.config, job).filter(|_| may_move) else {
            return false;
        };
        let message = format!("moved to {name}, because it ran out of GPU memory on {}", job.pool);
        job.route = Route { reason: RouteReason::CudaOutOfMemory, message };
        // So that it cannot fall back to where it has failed.
        (job.pool, job.needs.gpu_memory) = (name.clone(), pool.node.gpu_memory);
        self.entry.has_moved_up = true;
        true
    }

    /// How long to wait before the next attempt, or `None` if `budget` is spent.
    fn backoff(&self, budget: Budget) -> Option<Duration> {
        let allowed = match budget {
            Budget::Job => {
                let free =
                    self.entry.enlargements.unwrap_or(0) + u32::from(self.entry.has_moved_up);
                self.entry.job.limits.retries + free
            }
            Budget::Infrastructure => self.config.attempts.infrastructure_retries,
        };
        let attempts = self.entry.job.attempts.iter();
        let failures = attempts
            .filter(|attempt| attempt.reason.and_then(Reason::budget) == Some(budget))
            .count();
        (failures <= allowed as usize)
            .then(|| Duration::seconds(1 << failures.saturating_sub(1).min(6)))
    }

    /// Until when ranks that were given up may still be running, and the fence that keeps them out.
    fn fence(&self) -> Option<(Timestamp, Fence)> {
        let running = self.entry.running()?;
        let may_run = |it: &&Worker| {
            it.end.as_ref().is_some_and(|end| end.may_still_run) && running.fenced_at(it) > self.now
        };
        let safe_at =
            running.workers.iter().filter(may_run).map(|it| running.fenced_at(it)).max()?;
        let suspect = |it| Suspect { worker: Some(it).filter(may_run).map(|it| it.id.clone()) };
        let suspects = ByRank(running.workers.iter().map(suspect).collect());
        Some((safe_at, Fence { suspects, length: safe_at.since(self.now) }))
    }

    fn pause(&mut self, cause: &Cause, backoff_ends: Timestamp) {
        let (safe_at, fence) = self.fence().unzip();
        let safe_at = safe_at.unwrap_or(self.now);
        let until = backoff_ends.max(safe_at);
        if until <= self.now {
            return self.enter(Phase::Queued { since: self.now }, State::Queued, None);
        }
        let (number, failure) = (self.entry.job.attempts.len(), &cause.message);
        let cause = if safe_at > backoff_ends {
            Reason::Fencing.because(format!(
                "attempt {number} was lost ({failure}); retrying by {until}, once it cannot still \
                 be running"
            ))
        } else {
            Reason::Backoff.because(format!(
                "attempt {number} failed ({failure}); retrying after {}",
                until.since(self.now)
            ))
        };
        self.enter(Phase::Paused { until, fence }, State::Queued, Some(cause));
    }

    pub(crate) fn end_job(&mut self, cause: Cause, exit_code: Option<i32>) {
        let state = cause.reason.final_state();
        self.entry.job.hint = hints::for_ending(self.config, &self.entry.job, &cause);
        (self.entry.job.exit_code, self.entry.earlier) = (exit_code, None);
        self.entry.job.pruning.take_if(|_| cause.reason != Reason::Pruned);
        self.entry.job.finished_at = Some(self.now);
        self.enter(Phase::Done, state, Some(cause));
    }
}
