//! Where one rank of a job with `nodes` waits for the others. A job without has none of this.

use std::io::BufReader;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use stoker_common::protocol::{Milestone, Report, Stage};
use stoker_common::{Cause, Reason};

use super::{Attempt, note_loss};
use crate::archive::{self, Links};
use crate::supervisor::DELIVERY_TIMEOUT;
use crate::{download, launcher};

/// How long the rank that has really failed is given to say so first.
const DEFERENCE: Duration = Duration::from_secs(10);

impl Attempt<'_> {
    pub(super) fn is_a_rank(&self) -> bool {
        !self.assignment.addresses.is_empty()
    }

    /// Returns once every rank could start its command.
    pub(super) fn await_ranks(&mut self) -> Result<(), Cause> {
        while self.is_a_rank() && !self.supervisor.observed.gang.is_ready {
            self.latest.reach(Milestone::Ready);
            self.next()?;
        }
        Ok(())
    }

    /// Says how the command has ended, which for a failure has the others stopped.
    pub(super) fn tell_ranks(&mut self, report: &mut Report) {
        if !self.is_a_rank() {
            return;
        }
        let reason = report.cause.reason;
        // Ranks have no peers until their commands start.
        report.blames_a_peer = self.assignment.addresses.len() > 1
            && self.latest.renewal().timing.stage == Stage::Command
            && (reason == Reason::NcclFailed || launcher::blames_a_peer(&report.last_lines));
        if report.blames_a_peer {
            let deadline = Instant::now() + DEFERENCE;
            while self.interruption().is_none() && self.supervisor.next(deadline).is_some() {
                self.latest.reach(Milestone::Ready);
            }
        }
        self.latest.reach(if reason == Reason::Completed {
            Milestone::Completed
        } else {
            Milestone::Failed
        });
    }

    /// Rank 0 brings back every rank's files, and so waits for the others to end.
    pub(super) fn outlast_ranks(&mut self, report: &mut Report) {
        let has_failed = report.cause.reason != Reason::Completed;
        let (terms, mut deadline) = (self.assignment.terms, Instant::now() + DELIVERY_TIMEOUT);
        let is_its_part = self.assignment.addresses.len() > 1 && self.settings.attempt.rank == 0;
        while is_its_part && !self.supervisor.observed.gang.is_last {
            let observed = &self.supervisor.observed;
            // The dispatcher then waits only so long, and rank 0's own files come first.
            if has_failed || observed.told_to_stop {
                deadline =
                    deadline.min(Instant::now() + (terms.grace + terms.saving.half()).to_std());
            }
            if observed.unwanted || deadline <= Instant::now() {
                return note_loss(report, "some ranks' outputs", "they did not end in time");
            }
            self.latest.reach(if has_failed { Milestone::Failed } else { Milestone::Completed });
            self.supervisor.next(Instant::now() + DEFERENCE);
        }
    }

    /// For rank 0, a folder with what the others have stored. Of two with one name, it has the lower
    /// rank's.
    pub(super) fn fetch_ranks_outputs(&mut self, report: &mut Report) -> Option<PathBuf> {
        let ranks = self.assignment.addresses.len();
        let folder = (ranks > 1 && self.settings.attempt.rank == 0)
            .then(|| self.settings.dir.join("ranks"))?;
        for rank in (1..ranks).rev() {
            let (call, what) =
                (format!("rank-outputs?rank={rank}"), format!("rank {rank}'s outputs"));
            let unpack =
                |file| archive::unpack(BufReader::new(file), &folder, Links::Refused, |_, _| {});
            let outcome = match download::file(&self.supervisor.client, (&call, &what)) {
                Ok(file) => file.map_or(Ok(()), unpack).map_err(|error| error.to_string()),
                Err(cause) => Err(cause.message),
            };
            outcome.unwrap_or_else(|why| note_loss(report, &what, &self.mask.hide(why)));
        }
        Some(folder)
    }
}
