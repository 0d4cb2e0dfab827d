//! `keep_on_failure`. The attempt has its verdict, and holds its resources until its time is up.

use stoker_common::protocol::Report;
use stoker_common::{Attempt, Job, Reason, State};

use crate::jobs::Change;
use crate::model::Plan;
use crate::model::entry::Phase;

impl Change<'_> {
    /// Keeps the attempt open if this ending would be the job's. Returns whether it has.
    pub(super) fn keep(&mut self, report: &Report, rank: Option<u32>) -> bool {
        let is_there = |rank| Some(self.entry.running()?.workers[rank as usize].lingers);
        let time = self.entry.job.limits.keep_on_failure;
        let Some(time) = time.filter(|_| rank.and_then(is_there) == Some(true)) else {
            return false;
        };
        let (mut entry, plan) = (self.entry.clone(), &mut Plan::default());
        Change { entry: &mut entry, plan, ..*self }.end_attempt(report.clone(), rank);
        let Job { state: State::Failed, id, message, mut attempts, progress, .. } = entry.job
        else {
            return false;
        };
        let Phase::Running(running) = &mut self.entry.phase else { return false };
        running.kept_until = Some(self.now + time);
        let phase = self.entry.phase.clone();

        // All that the attempt has brought back can be had from now on.
        for (own, ended) in self.entry.job.attempts.last_mut().into_iter().zip(attempts.pop()) {
            let (kept_at, (finished_at, reason, message)) = (Some(self.now), Default::default());
            *own = Attempt { kept_at, finished_at, reason, message, ..ended };
        }
        self.entry.job.progress = progress;
        let message = format!(
            "failed: {}; kept open for {time}, for `stoker exec {id}`; `stoker cancel {id}` ends that",
            message.unwrap_or_default()
        );
        self.enter(phase, State::Running, Some(Reason::Kept.because(message)));
        true
    }

    /// Ends a kept attempt as it would have ended at once. Returns whether it was one.
    pub(super) fn stop_keeping(&mut self) -> bool {
        let running = self.entry.running().filter(|_| self.entry.is_kept());
        let Some((report, rank)) = running.and_then(|it| it.verdict()) else { return false };
        self.end_attempt(report, rank);
        true
    }
}
