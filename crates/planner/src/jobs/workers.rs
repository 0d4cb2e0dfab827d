//! What workers and executors say of each rank of an attempt.
//!
//! No rank is given the attempt until all have asked, and it ends only when all have ended. The first
//! to fail has the others stopped. A job of one node is the same with one rank.

use std::net::SocketAddr;

use stoker_common::protocol::{self, Milestone, Renewal, Report};
use stoker_common::{AttemptId, Cause, Checkpoint, Progress, Reason, State};

use crate::jobs::Change;
use crate::model::entry::Phase;
use crate::model::running::{ByRank, End, Running, Worker};
use crate::model::{Stage, Status};

impl Change<'_> {
    fn worker(&mut self, rank: u32) -> Option<&mut Worker> {
        let Phase::Running(running) = &mut self.entry.phase else { return None };
        running.workers.get_mut(rank as usize)
    }

    fn is_told_to_stop(&self, rank: u32) -> bool {
        self.entry.running().is_some_and(|it| it.stop_of(rank).is_some())
    }

    pub(crate) fn claim(&mut self, attempt: AttemptId, id: String, address: Option<SocketAddr>) {
        let (job, heard) = (&self.entry.job, self.now);
        let (ranks, is_gang) = (job.needs.ranks(), job.needs.nodes.is_some());
        if !job.is_at(attempt) {
            return;
        }
        // The first reply was lost, and the worker will count its lease from this request.
        if let Some(worker) = self.worker(attempt.rank).filter(|it| it.id == id) {
            worker.heard = heard;
        }
        let job = &self.entry.job;
        let has_files = job.workdir.is_some() || job.parents.iter().any(|it| it.outputs.is_some());
        let has_setup = is_gang || job.has_setup || has_files || job.packages.is_some();
        let stage = if has_setup { protocol::Stage::Setup } else { protocol::Stage::Command };
        let Phase::Launching(launching) = &mut self.entry.phase else { return };
        if is_gang && address.is_none() {
            return;
        }
        let worker = Worker { id, address, stage, ..Worker::default() };
        launching.arrived.insert(attempt.rank, worker);
        if launching.laggard() < ranks {
            return self.follow_laggard();
        }
        let workers = std::mem::take(&mut launching.arrived).into_values();
        let (terms, workers) =
            (launching.terms, workers.map(|it| Worker { heard, ..it }).collect());

        self.waive_wait();
        let job = &mut self.entry.job;
        job.started_at.get_or_insert(self.now);
        if let Some(attempt) = job.attempts.last_mut() {
            attempt.started_at = Some(self.now);
        }
        let (times_out, workers) = (self.now + job.limits.timeout, ByRank(workers));
        let (stop, completed_at, kept_until, pace) = Default::default();
        let running = Running { terms, times_out, stop, completed_at, kept_until, workers, pace };
        self.enter(Phase::Running(running), State::Running, cause_of(stage));
    }

    pub(crate) fn renew(&mut self, attempt: AttemptId, worker: &str, renewal: Renewal) {
        if self.entry.lease_status(attempt, worker).is_none() {
            return;
        }
        let (rank, stage, now) = (attempt.rank, renewal.timing.stage, self.now);
        if let Some(worker) = self.worker(rank).filter(|it| it.lingers) {
            return worker.heard = now;
        }
        if rank == 0 {
            self.note_timing(renewal.timing);
            self.entry.trail.continue_with(&renewal.trail);
            // A worker that only salvages another's work knows nothing of its progress.
            if renewal.progress != Progress::default() {
                self.absorb(renewal.progress);
            }
        }
        self.note_log(rank, renewal.log_bytes);
        let attempt = self.entry.job.attempts.last_mut();
        if let Some(it) = attempt.filter(|it| renewal.has_checkpoint && it.checkpoint.is_none()) {
            it.checkpoint = Some(Checkpoint::Folder);
            self.store();
        }
        let is_stopping = self.entry.is_stopping();
        let Some(worker) = self.worker(rank) else { return };
        let was = std::mem::replace(&mut worker.status, renewal.rank).milestone;
        (worker.heard, worker.quiet) = (now, renewal.quiet);
        if stage > worker.stage {
            worker.stage = stage;
            if rank == 0 && !is_stopping {
                self.entry.job.set_cause(cause_of(stage));
            }
            self.store();
        }
        match renewal.rank.milestone {
            Milestone::Failed => self.stop_others(rank),
            Milestone::Completed if was < Milestone::Completed => self.note_completion(),
            _ => {}
        }
    }

    fn note_completion(&mut self) {
        if let Phase::Running(running) = &mut self.entry.phase {
            running.completed_at = Some(self.now);
        }
    }

    fn note_log(&mut self, rank: u32, bytes: u64) {
        let Some(attempt) = self.entry.job.attempts.last_mut() else { return };
        let own = attempt.ranks.get_mut(rank as usize).map(|it| &mut it.log_bytes);
        let lengths = own.into_iter().chain((rank == 0).then_some(&mut attempt.log_bytes));
        lengths.for_each(|length| *length = bytes.max(*length));
    }

    pub(crate) fn finish(&mut self, attempt: AttemptId, id: &str, report: Report) {
        let Some(lease) = self.entry.lease_status(attempt, id).filter(|it| !it.lingers) else {
            if self.entry.job.is_at(attempt) {
                self.clear(attempt.rank, Some(id));
            }
            return;
        };
        let is_wanted = self.entry.job.limits.keep_on_failure.is_some() && lease.stop.is_none();
        if let Some(worker) = self.worker(attempt.rank).filter(|it| it.disruption.is_none()) {
            worker.lingers = is_wanted && report.cause.reason.is_worth_keeping();
        }
        let (rank, now, pool) =
            (attempt.rank, self.now, self.config.pools.get(&self.entry.job.pool));
        let needs_inquest = matches!(report.cause.reason, Reason::Evicted | Reason::WorkerFailed)
            && pool.is_some_and(|pool| pool.executor.knows_evictions())
            && !self.is_told_to_stop(rank);
        match self.worker(rank).filter(|it| needs_inquest && it.disruption.is_none()) {
            Some(worker) => {
                worker.farewell.get_or_insert((now, Box::new(report)));
                self.stop_others(rank);
                self.store();
            }
            None => self.end_rank(rank, report, false),
        }
    }

    /// A rank that was given up no longer runs, by the word of worker `id` or because its machine has
    /// gone. The next attempt is free to start once that is so of all.
    pub(crate) fn clear(&mut self, rank: u32, id: Option<&str>) {
        let is_it = |own: &String| id.is_none_or(|id| id == own);
        if let Some(end) =
            self.worker(rank).filter(|it| is_it(&it.id)).and_then(|it| it.end.as_mut())
        {
            end.may_still_run = false;
        }
        let Phase::Paused { fence: Some(fence), .. } = &mut self.entry.phase else { return };
        let suspect = fence.suspects.get_mut(rank as usize);
        if suspect.and_then(|it| it.worker.take_if(|own| is_it(own))).is_some() {
            match fence.suspects.iter().all(|it| it.worker.is_none()) {
                true => self.requeue(),
                false => self.store(),
            }
        }
    }

    /// Ends a rank whose worker has taken its leave, with `cause` if that says who sent it away.
    /// Returns whether it was such a rank.
    pub(super) fn close_inquest(&mut self, rank: u32, cause: Option<&Cause>) -> bool {
        let Some((_, mut report)) = self.worker(rank).and_then(|it| it.farewell.take()) else {
            return false;
        };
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
        self.end_rank(rank, *report, false);
        true
    }

    pub(crate) fn observe(&mut self, attempt: AttemptId, status: Status) {
        let (rank, is_live) = (attempt.rank, self.entry.live_attempt().is_some());
        if !is_live || !self.entry.job.is_at(attempt) {
            return;
        }
        if let Some(worker) = self.worker(rank).filter(|it| it.end.is_some()) {
            let has_gone = matches!(status, Status::Ended(_) | Status::Vanished(_));
            if has_gone && std::mem::take(&mut worker.lingers) && self.stop_keeping() {
                return;
            }
            return if let Status::Ended(_) = status {
                self.clear(rank, None)
            };
        }
        let cause = match &status {
            Status::Starting(..) | Status::On(_) | Status::FalseStart(_) => None,
            Status::Disrupted(cause) | Status::Vanished(cause) => Some(cause),
            Status::Ended(report) => Some(&report.cause),
        };
        if cause.is_some() && self.close_inquest(rank, cause) {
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
                launching.news.insert(rank, (stage, message));
                self.follow_laggard();
            }
            (Status::Starting(..), _) | (Status::FalseStart(_), Phase::Running(_)) => {}
            // Stoker's own stop looks the same.
            (Status::Disrupted(_), Phase::Running(running)) if running.stop_of(rank).is_some() => {}
            (Status::Disrupted(cause), Phase::Running(running)) => {
                running.workers[rank as usize].disruption = Some(cause);
                self.stop_others(rank);
                self.store();
            }
            // Even a node that seems healthy may have been cut off a moment ago.
            (Status::Vanished(cause), Phase::Running(_)) => self.end_rank(rank, cause.into(), true),
            (Status::Ended(report), Phase::Running(_)) => self.end_rank(rank, *report, false),
            // With no claim there is no command, and a claim from now on is refused.
            (Status::Disrupted(cause) | Status::Vanished(cause) | Status::FalseStart(cause), _) => {
                self.end_attempt(cause.into(), Some(rank))
            }
            (Status::Ended(report), _) => self.end_attempt(*report, Some(rank)),
        }
    }

    /// An attempt that is starting waits for what its first missing rank waits for.
    fn follow_laggard(&mut self) {
        self.waive_wait();
        let Phase::Launching(launching) = &mut self.entry.phase else { return };
        let (rank, was) = (launching.laggard(), launching.stage);
        let (stage, message) = match launching.news.get(&rank).cloned() {
            Some((stage, news)) if launching.arrived.is_empty() => (stage, news),
            Some((stage, news)) => (stage, format!("waiting for rank {rank}: {news}")),
            None => (Stage::Launching, format!("waiting for rank {rank}")),
        };
        let is_free = matches!(was, Stage::Quota | Stage::Unplaced(_));
        if is_free && (was != stage || launching.arrived.is_empty()) {
            launching.since = self.now;
        }
        if was != stage {
            (launching.stage, launching.stage_since) = (stage, self.now);
        }
        let reason = match stage {
            Stage::Quota => Reason::Quota,
            Stage::Unplaced(reason) => reason,
            _ => Reason::Launching,
        };
        if let (Stage::PullFailing, Some(it)) = (stage, self.entry.job.attempts.last_mut()) {
            it.pull_failure = Some(message.clone());
        }
        self.entry.job.set_cause(Some(reason.because(message)));
        if was != stage && [was, stage].iter().any(|it| matches!(it, Stage::Unplaced(_))) {
            self.store();
        }
    }

    fn stop_others(&mut self, culprit: u32) {
        let Some(running) = self.entry.running().filter(|it| it.stop.is_none()) else { return };
        if running.live().any(|(rank, _)| rank != culprit) {
            self.stop(
                Reason::Stopping.because(format!("rank {culprit} has failed")),
                Some(culprit),
            );
        }
    }

    /// Ends one rank, and the attempt if that was the last.
    pub(super) fn end_rank(&mut self, rank: u32, mut report: Report, may_still_run: bool) {
        let (reason, timeout) = (report.cause.reason, self.entry.job.limits.timeout);
        let was_stopped = reason == Reason::Evicted && self.is_told_to_stop(rank);
        let attempt = self.entry.job.attempts.last_mut();
        if let Some(member) = attempt.and_then(|it| it.ranks.get_mut(rank as usize)) {
            member.reason = Some(if was_stopped { Reason::Stopping } else { reason });
            member.exit_code = report.exit_code;
        }
        self.note_log(rank, report.log_bytes);
        let Some(worker) = self.worker(rank) else { return };
        // Without the worker's word, it is taken never to have got any further.
        if report.timing == Default::default() && worker.stage == protocol::Stage::Setup {
            report.timing.setup = timeout;
        }
        if rank > 0 {
            (report.progress, report.trail) = Default::default();
        }
        worker.end = Some(End { report: report.into(), may_still_run });
        match reason {
            Reason::Completed => self.note_completion(),
            _ => self.stop_others(rank),
        }
        match self.entry.running().and_then(Running::verdict) {
            Some((report, failed_rank)) if self.keep(&report, failed_rank) => {}
            Some((report, failed_rank)) => self.end_attempt(report, failed_rank),
            None => self.store(),
        }
    }
}

fn cause_of(stage: protocol::Stage) -> Option<Cause> {
    match stage {
        protocol::Stage::Setup => Some(Reason::SettingUp.because("setting up")),
        protocol::Stage::Command => None,
        protocol::Stage::Saving => Some(Reason::SavingOutputs.because("storing its outputs")),
    }
}
