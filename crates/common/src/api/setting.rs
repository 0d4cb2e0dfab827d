//! The runs of one setting, which are judged together.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Cost, Duration, Job, JobId, Ranking, Reason, SEED, State, Statistic, Summary};

/// A job, or with `seeds` the jobs that differ only in those. There is at least one.
#[derive(Clone, Copy)]
pub struct Setting<'a>(&'a [Job]);

/// How one setting of a sweep has done.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    /// Its jobs, one for each seed.
    pub runs: Vec<JobId>,
    /// `succeeded` once all of them have.
    pub state: State,
    /// The reason of the job that decides that.
    pub reason: Option<Reason>,
    /// The statistic that the sweep is ranked by, over the runs that have come to their end.
    pub score: Option<Summary>,
}

/// What early stopping has saved, as estimated from each trial's pace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Savings {
    /// The time that the pruned jobs did not run for, times their GPUs. A job with none counts as one.
    pub gpu_s: f64,
    /// What that would have cost, where their pool has a price.
    pub cost: Option<Cost>,
}

impl<'a> Setting<'a> {
    /// The settings of a submission's jobs, which are in the order that they were made.
    pub fn all(jobs: &'a [Job]) -> impl Iterator<Item = Self> {
        jobs.chunk_by(Self::is_shared).map(Self)
    }

    /// Whether two jobs that were made one after the other are seeds of one setting.
    pub fn is_shared(one: &Job, next: &Job) -> bool {
        next.seeds.is_some()
            && one.sweep == next.sweep
            && next.matrix.get(SEED).is_some_and(|seed| seed != "1")
            && one.setting().eq(next.setting())
    }

    /// Its jobs.
    pub fn jobs(self) -> &'a [Job] {
        self.0
    }

    /// Its `SEED`, if `matrix` gives that like any other variable.
    pub fn own_seed(self) -> Option<(String, String)> {
        let seed = self.0[0].matrix.get(SEED).filter(|_| self.0[0].seeds.is_none())?;
        Some((SEED.to_owned(), seed.clone()))
    }

    /// The job that speaks for it: one that is unfinished, or else the one most to blame.
    pub fn decider(self) -> &'a Job {
        let weight = |job: &&Job| match (job.state, job.reason) {
            (State::Starting | State::Running, _) => 0,
            (State::Queued, _) => 1,
            (State::Succeeded, _) => 5,
            (_, Some(Reason::Pruned)) => 4,
            (_, Some(Reason::GateMissed)) => 3,
            _ => 2,
        };
        self.0.iter().min_by_key(weight).unwrap_or(&self.0[0])
    }

    /// How many of its commands have succeeded.
    pub fn completed(self) -> usize {
        self.0.iter().filter(|job| job.has_completed()).count()
    }

    /// Whether all of them have.
    pub fn is_whole(self) -> bool {
        self.completed() == self.0.len()
    }

    /// A statistic in each run that has it. Once any run is whole, only those that are count.
    pub fn values(self, statistic: &Statistic) -> Vec<f64> {
        self.counted().filter_map(|job| statistic.value(&job.progress)).collect()
    }

    /// The runs that its statistics are over.
    pub fn counted(self) -> impl Iterator<Item = &'a Job> {
        let is_any_whole = self.completed() > 0;
        self.0.iter().filter(move |job| job.has_completed() || !is_any_whole)
    }

    /// The mean and the spread of those values.
    pub fn summary(self, statistic: &Statistic) -> Option<Summary> {
        Summary::of(&self.values(statistic))
    }

    /// Lower is better. It has none unless each run that counts has a number.
    pub fn score(self, ranking: &Ranking) -> Option<f64> {
        let summary = self.summary(&ranking.statistic).filter(|it| !it.mean.0.is_nan())?;
        (summary.runs >= self.completed()).then(|| ranking.score(summary.mean.0))
    }

    /// Its best run, which is the one whose model is wanted.
    pub fn best(self, ranking: Option<&Ranking>) -> &'a Job {
        let score = |job: &Job| {
            let value = ranking.and_then(|it| it.statistic.value(&job.progress));
            ranking.map_or(0.0, |it| it.score(value.unwrap_or(f64::NAN)))
        };
        self.counted().min_by(|a, b| score(a).total_cmp(&score(b))).unwrap_or(&self.0[0])
    }

    /// How it has ended, or where it is, such as `pruned` or `failed: exit_code in seed 2`.
    pub fn outcome(self) -> String {
        let job = self.decider();
        match (job.state, job.reason, job.matrix.get(SEED).filter(|_| self.0.len() > 1)) {
            (_, Some(Reason::Pruned), _) => match &job.pruning {
                Some(pruning) => format!("pruned at step {}", pruning.step),
                None => "pruned".to_owned(),
            },
            (State::Failed, Some(reason), Some(seed)) if reason != Reason::GateMissed => {
                format!("failed: {reason} in seed {seed}")
            }
            (State::Cancelled, _, Some(seed)) if self.0.iter().any(|it| it.state != job.state) => {
                format!("cancelled in seed {seed}")
            }
            (State::Failed, Some(reason), _) => format!("failed: {reason}"),
            (state, ..) => state.to_string(),
        }
    }

    pub(super) fn standing(self, ranking: Option<&Ranking>) -> Standing {
        let (runs, Job { state, reason, .. }) = (self.0.iter().map(|it| it.id), self.decider());
        let score = ranking.and_then(|it| self.summary(&it.statistic));
        Standing { runs: runs.collect(), state: *state, reason: *reason, score }
    }
}

impl Savings {
    /// `None` if none of `jobs` was pruned.
    pub(super) fn of(jobs: &[Job]) -> Option<Self> {
        let pruned = jobs.iter().filter(|job| job.reason == Some(Reason::Pruned));
        let each = pruned.filter_map(|job| {
            let pruning = job.pruning.as_ref()?;
            let seconds = (pruning.whole_s - job.times.run_s).max(0.0);
            let cost = pruning.hourly.clone();
            let cost = cost.map(|it| Cost { amount: it.amount * seconds / 3600.0, ..it });
            Some(Self { gpu_s: seconds * job.needs.weight().as_f64(), cost })
        });
        each.reduce(|sum, it| Self {
            gpu_s: sum.gpu_s + it.gpu_s,
            cost: Cost::total(sum.cost.into_iter().chain(it.cost)),
        })
    }
}

impl fmt::Display for Savings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = Duration::from_seconds(self.gpu_s).approximate();
        write!(f, "stopping early saved about {time} of GPU time")?;
        self.cost.iter().try_for_each(|cost| write!(f, " and {cost}"))
    }
}
