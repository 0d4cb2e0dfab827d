//! An attempt that its workers have claimed, and what their endings come to. These are stored formats.

use std::net::SocketAddr;

use derive_more::{Deref, DerefMut};
use serde::{Deserialize, Serialize};
use stoker_common::api::Silence;
use stoker_common::protocol::{GangStatus, Milestone, Quiet, RankStatus, Report, Stage, Terms};
use stoker_common::{Cause, Duration, Job, Reason, Timestamp};

use crate::model::pace::Pace;

/// Time for a killed job to be gone, and for two clocks to have run at different rates.
const FENCE_MARGIN: Duration = Duration::seconds(2);
/// Time beyond the grace period for a stopped job to be reported and its pod removed.
pub(crate) const STOP_MARGIN: Duration = Duration::seconds(30);
/// A kubelet says why it has evicted a pod only once the worker has gone.
const INQUEST_LIMIT: Duration = Duration::seconds(15);
/// A place is not paid for any longer than this once its worker cannot be heard.
const KEPT_SILENCE: Duration = Duration::minutes(2);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Running {
    pub(crate) terms: Terms,
    pub(crate) times_out: Timestamp,
    pub(crate) stop: Option<Stop>,
    /// When a rank's command last succeeded while others ran on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) completed_at: Option<Timestamp>,
    /// Every rank has ended, and the place of the one that failed is kept open until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kept_until: Option<Timestamp>,
    #[serde(flatten)]
    pub(crate) workers: ByRank<Worker>,
    #[serde(skip)]
    pub(crate) pace: Pace,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Worker {
    #[serde(rename = "worker")]
    pub(crate) id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) address: Option<SocketAddr>,
    pub(crate) heard: Timestamp,
    pub(crate) disruption: Option<Cause>,
    #[serde(default)]
    pub(crate) stage: Stage,
    /// It has said that something stopped it, and when. Only the executor can say what.
    pub(crate) farewell: Option<(Timestamp, Box<Report>)>,
    /// How it has ended, while other ranks have not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) end: Option<End>,
    /// Its command has failed, and it has been asked to stay for visitors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) lingers: bool,
    /// Each renewal repeats these.
    #[serde(skip)]
    pub(crate) status: RankStatus,
    #[serde(skip)]
    pub(crate) quiet: Option<Quiet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) report: Box<Report>,
    /// It has only been given up.
    pub(crate) may_still_run: bool,
}

/// Stoker's own decision to end an attempt. Another follows only a preemption or a rank's failure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub(crate) cause: Cause,
    pub(crate) since: Timestamp,
    /// The rank whose failure the others are stopped for. It ends by itself, with its own cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) culprit: Option<u32>,
}

/// One for each rank, and never none. The first is stored in line.
#[derive(Clone, Debug, PartialEq, Deref, DerefMut, Serialize, Deserialize)]
#[serde(from = "Inline<T>", into = "Inline<T>")]
pub(crate) struct ByRank<T: Clone>(pub(crate) Vec<T>);

#[derive(Serialize, Deserialize)]
struct Inline<T> {
    #[serde(flatten)]
    first: T,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    others: Vec<T>,
}

impl<T: Clone> From<Inline<T>> for ByRank<T> {
    fn from(Inline { first, others }: Inline<T>) -> Self {
        Self([first].into_iter().chain(others).collect())
    }
}

impl<T: Clone> From<ByRank<T>> for Inline<T> {
    fn from(ByRank(mut others): ByRank<T>) -> Self {
        Self { first: others.remove(0), others }
    }
}

impl Running {
    /// The workers that have not ended, with their ranks.
    pub(crate) fn live(&self) -> impl Iterator<Item = (u32, &Worker)> + Clone {
        (0..).zip(self.workers.iter()).filter(|(_, it)| it.end.is_none())
    }

    /// The stop that applies to one rank.
    pub(crate) fn stop_of(&self, rank: u32) -> Option<&Stop> {
        self.stop.as_ref().filter(|it| it.culprit != Some(rank))
    }

    /// When a worker, if it hears nothing more, is sure to have killed the job.
    pub(crate) fn fenced_at(&self, worker: &Worker) -> Timestamp {
        worker.heard + self.terms.lease + self.terms.grace + FENCE_MARGIN
    }

    /// The next deadline, what it will mean to miss it, and whose it is.
    pub(crate) fn next_expiry(&self) -> Option<(Timestamp, Reason, u32)> {
        if let Some(until) = self.kept_until {
            let heard = self.workers.iter().filter(|it| it.lingers).map(|it| it.heard).max();
            return Some((until.min(heard.unwrap_or_default() + KEPT_SILENCE), Reason::Kept, 0));
        }
        let Terms { grace, saving, .. } = self.terms;
        let of_rank = |(rank, worker): (u32, &Worker)| {
            // The rank that has failed may take its time over its files, as a job of one node would. Until
            // then it has a deadline too, because one that was only said to be disrupted may never end.
            let stop =
                if worker.stage == Stage::Saving { self.stop_of(rank) } else { self.stop.as_ref() };
            let (time, reason) = match stop {
                Some(stop) => (stop.since + grace + saving + STOP_MARGIN, Reason::LeaseExpired),
                None => (self.times_out, Reason::Timeout),
            };
            match (&worker.farewell, self.fenced_at(worker)) {
                (Some((since, _)), _) => (*since + INQUEST_LIMIT, Reason::Evicted, rank),
                (None, fenced) if fenced < time => (fenced, Reason::LeaseExpired, rank),
                _ => (time, reason, rank),
            }
        };
        self.live().map(of_rank).min_by_key(|&(time, ..)| time)
    }

    pub(crate) fn gang_status(&self, rank: u32, job: &Job) -> GangStatus {
        let (has_progress, stall) = (has_progress(job), job.limits.stall_timeout);
        // The rank that has completed may be the only one that ever printed.
        let is_recent = |at| self.workers[rank as usize].heard < at + stall;
        let may_stall = self.stop.is_none() && !self.completed_at.is_some_and(is_recent);
        let mut working = self.live().filter(|(_, it)| it.status.milestone < Milestone::Completed);
        let is_first = working.clone().next().is_some_and(|(first, _)| first == rank);
        // A collective that is stuck keeps GPUs and cores busy, so then only silence tells.
        let has_stalled = |it: &Worker| it.status.is_idle || (has_progress && it.status.is_silent);
        let are_ready = self.live().all(|(_, it)| it.status.milestone >= Milestone::Ready);
        GangStatus {
            is_ready: are_ready && self.stop.is_none(),
            is_stalled: is_first && may_stall && working.all(|(_, it)| has_stalled(it)),
            is_last: self.live().all(|(other, _)| other == rank),
        }
    }

    /// As the workers last said. A job of several ranks stalls only when the last of them has.
    pub(crate) fn silence(&self, job: &Job) -> Option<Silence> {
        let is_working =
            |it: &&Worker| it.stage != Stage::Saving && it.status.milestone < Milestone::Completed;
        let of = |worker: &Worker| {
            let Quiet { silent_for, stalls_in } = worker.quiet?;
            let (since, is_a_rank) = (worker.heard - silent_for, job.needs.nodes.is_some());
            let stuck = (is_a_rank && has_progress(job)).then(|| since + job.limits.stall_timeout);
            let stalls_at = stalls_in.map(|it| worker.heard + it).into_iter().chain(stuck).min();
            Some(Silence { since, stalls_at, times_out_at: self.times_out })
        };
        let all =
            self.live().map(|it| it.1).filter(is_working).map(of).collect::<Option<Vec<_>>>()?;
        all.into_iter().reduce(|a, b| Silence {
            since: a.since.max(b.since),
            stalls_at: a.stalls_at.zip(b.stalls_at).map(|(a, b)| a.max(b)),
            ..a
        })
    }

    /// Once every rank has ended: the attempt's report, and the rank whose failure that is.
    pub(crate) fn verdict(&self) -> Option<(Report, Option<u32>)> {
        let reports = self.workers.iter().map(|it| Some(&*it.end.as_ref()?.report));
        let reports = reports.collect::<Option<Vec<_>>>()?;
        let culprit = self.stop.as_ref().and_then(|it| it.culprit);
        // The others often fail of a node's loss before Stoker knows of it.
        let is_lost = |rank: u32, it: &Report| match it.cause.reason {
            // One that was heard well after it was told to stop was only slow to store its files.
            Reason::LeaseExpired => self.stop_of(rank).is_none_or(|stop| {
                self.workers[rank as usize].heard <= stop.since + self.terms.grace + STOP_MARGIN
            }),
            reason => matches!(reason, Reason::NodeLost | Reason::Reclaimed),
        };
        let was_stopped =
            |it: &Report| matches!(it.cause.reason, Reason::Evicted | Reason::LeaseExpired);
        // A job that finished its work before it could be stopped has still finished it.
        let failed = (0..).zip(&reports).filter(|(_, it)| it.cause.reason != Reason::Completed);
        let first = failed.min_by_key(|&(rank, it)| {
            let is_later = Some(rank) != culprit;
            (!is_lost(rank, it), is_later && was_stopped(it), it.blames_a_peer, is_later)
        });
        let Some((rank, &own)) = first else { return Some((reports[0].clone(), None)) };

        let ended_by_itself =
            own.exit_code.is_some() && own.cause.reason != Reason::Evicted && !own.blames_a_peer;
        let stop = self.stop.as_ref().filter(|it| it.culprit.is_none());
        // The worker keeps the timeout too, so this ending came first and is only heard of late.
        let is_late = stop.is_some_and(|it| it.cause.reason == Reason::Timeout) && ended_by_itself;
        let imposed = stop.map(|it| &it.cause).or(self.workers[rank as usize].disruption.as_ref());
        let (cause, last_lines) = match imposed.filter(|_| !is_late) {
            Some(cause) => (cause.clone(), Vec::new()),
            None => (own.cause.clone(), own.last_lines.clone()),
        };
        let report = Report { cause, last_lines, exit_code: own.exit_code, ..reports[0].clone() };
        Some((report, Some(rank).filter(|_| stop.is_none() || is_late)))
    }
}

fn has_progress(job: &Job) -> bool {
    job.progress.step.is_some() || !job.progress.metrics.is_empty()
}
