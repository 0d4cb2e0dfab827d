//! Two jobs or sweeps side by side, or one beside its baseline.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Savings, Setting, Sweep};
use crate::{
    Baseline, Combination, Cost, Difference, GateResult, History, Job, JobId, Metric, Ranking,
    Revision, State, Statistic, Summary, mean,
};

/// How many points a curve is brought down to.
const POINTS: usize = 20;
/// How many of a sweep's settings are listed.
const LEADERS: usize = 10;

/// What has changed from `old` to `new`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// What is compared against: another job or sweep, or the baseline.
    pub old: Side,
    /// What is compared with it.
    pub new: Side,
    /// The baseline's branch, if `old` is that.
    pub baseline: Option<String>,
    /// What gates and `rank` name, and then every other metric.
    pub metrics: Vec<Change>,
}

/// The runs of one setting.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Side {
    /// The job or the sweep. Null for a baseline.
    pub id: Option<JobId>,
    /// Its name.
    pub name: String,
    /// How it has ended, in words.
    pub outcome: String,
    /// Whether it has succeeded.
    pub has_succeeded: bool,
    /// The runs that the metrics are from.
    pub runs: Vec<JobId>,
    /// Their values of the sweep's variables.
    pub setting: Combination,
    /// The commits that they ran.
    pub revisions: Vec<Revision>,
    /// Their gates.
    pub gates: Vec<GateResult>,
    /// How many steps the first of them took.
    pub steps: Option<u64>,
    /// How long each ran, on average.
    pub run_s: f64,
    /// What each cost, on average.
    pub cost: Option<Cost>,
    /// The rest of its sweep, if that has other settings.
    pub sweep: Option<Leaderboard>,
}

/// A sweep in brief.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Leaderboard {
    /// What it is ranked by.
    pub rank: Option<Ranking>,
    /// How many settings it has.
    pub settings: usize,
    /// The best ten.
    pub leaders: Vec<Leader>,
    /// How long its jobs ran in all.
    pub run_s: f64,
    /// What they cost in all.
    pub cost: Option<Cost>,
    /// What `stop_early` has saved.
    pub saved: Option<Savings>,
}

/// One of a sweep's best settings.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Leader {
    /// Its values of the sweep's variables.
    pub setting: Combination,
    /// The statistic that the sweep is ranked by.
    pub score: Option<Summary>,
    /// How it has ended, in words.
    pub outcome: String,
}

/// One statistic on both sides.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// A metric's last value, or a function of its values.
    pub statistic: String,
    /// That metric.
    pub metric: String,
    /// Null where no run has it.
    pub old: Option<Summary>,
    /// The same.
    pub new: Option<Summary>,
    /// Null unless both sides have it.
    pub difference: Option<Difference>,
    /// The metric's curve on the old side and on the new, as the mean of the runs at up to 20 points.
    pub curves: [Vec<Metric>; 2],
}

/// What stands on one side: a submission's jobs, and the setting that speaks for them.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// The id that they were asked for by.
    pub id: JobId,
    /// All of them.
    pub jobs: &'a [Job],
    /// That setting.
    pub setting: Setting<'a>,
}

/// What a subject is compared against.
#[derive(Clone, Copy)]
pub enum Reference<'a> {
    /// Another job or sweep.
    Other(Subject<'a>),
    /// The runs of its baseline.
    Baseline(&'a [Job]),
}

impl<'a> Reference<'a> {
    /// The runs that count.
    pub fn runs(self) -> Vec<&'a Job> {
        match self {
            Self::Other(subject) => subject.setting.counted().collect(),
            Self::Baseline(runs) => runs.iter().collect(),
        }
    }
}

impl Comparison {
    /// `histories` has the curves of whichever runs still have any.
    pub fn new(old: Reference, new: Subject, histories: &BTreeMap<JobId, History>) -> Self {
        let (job, runs) = (new.setting.decider(), [old.runs(), new.setting.counted().collect()]);
        let firsts: Vec<_> = runs.iter().rev().filter_map(|it| it.first()).collect();
        let named = firsts.iter().flat_map(|job| job.judged().cloned());
        let others = firsts.iter().flat_map(|job| job.headline(usize::MAX));
        let mut statistics = Vec::new();
        for statistic in named.chain(others) {
            statistics.extend((!statistics.contains(&statistic)).then_some(statistic));
        }
        let rankings = firsts.iter().flat_map(|job| {
            job.gates.iter().filter_map(|it| it.gate.ranking()).chain(job.rank.clone())
        });
        let rankings: Vec<_> = rankings.collect();

        // The seeds that did not crash are no fair sample, so they get no verdict.
        let are_whole = new.setting.is_whole()
            && !matches!(old, Reference::Other(other) if !other.setting.is_whole());
        let change = |statistic: Statistic| {
            let ranking = rankings.iter().find(|it| it.statistic == statistic && are_whole);
            let values = new.setting.values(&statistic);
            let (before, difference) = match old {
                Reference::Other(other) => {
                    let before = other.setting.values(&statistic);
                    (Summary::of(&before), Difference::between(&before, &values, ranking))
                }
                Reference::Baseline(runs) => {
                    // A gate has its own copy, which outlasts the runs' retention.
                    let gates = job.gates.iter().filter(|it| it.gate.statistic == statistic);
                    let baseline = gates.filter_map(|it| it.baseline.as_deref().cloned()).next();
                    let baseline =
                        baseline.unwrap_or_else(|| Baseline::of("", &statistic, runs, runs.len()));
                    (Summary::of(&baseline.values), baseline.compare(&values, ranking))
                }
            };
            let curves = runs.each_ref().map(|runs| curve(&statistic.metric, runs, histories));
            Change {
                statistic: statistic.to_string(),
                metric: statistic.metric,
                old: before,
                new: Summary::of(&values),
                difference,
                curves,
            }
        };
        let (before, baseline) = match old {
            Reference::Other(other) => (other.side(), None),
            Reference::Baseline(_) => (Side::of(&runs[0]), Some(job.baseline_branch().to_owned())),
        };
        let metrics = statistics.into_iter().map(change).collect();
        Self { old: before, new: new.side(), baseline, metrics }
    }
}

fn curve(metric: &str, runs: &[&Job], histories: &BTreeMap<JobId, History>) -> Vec<Metric> {
    let series = runs.iter().filter_map(|job| {
        let [full] = job.progress.meant_by(metric)[..] else { return None };
        Some(&histories.get(&job.id)?.metrics.get(full)?.value).filter(|it| !it.is_empty())
    });
    let series: Vec<_> = series.collect();
    let points = series.iter().map(|it| it.len()).min().unwrap_or(0).min(POINTS);
    let point = |at: usize| {
        let parts =
            series.iter().map(|it| &it[at * it.len() / points..(at + 1) * it.len() / points]);
        let means = parts.map(|part| mean(&Vec::from_iter(part.iter().map(|it| it.0))));
        Metric(mean(&means.collect::<Vec<_>>()))
    };
    (0..points).map(point).collect()
}

fn setting_of(job: &Job) -> Combination {
    job.setting().map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl Side {
    fn of(runs: &[&Job]) -> Self {
        let Some(first) = runs.first() else { return Self::default() };
        let revisions = runs.iter().filter_map(|it| it.revision.as_deref().cloned());
        let mut revisions: Vec<_> = revisions.collect();
        revisions.dedup();
        let cost = Cost::total(runs.iter().filter_map(|it| it.cost.clone()));
        Self {
            name: first.name.clone(),
            runs: runs.iter().map(|it| it.id).collect(),
            setting: if runs.len() == 1 { (*first.matrix).clone() } else { setting_of(first) },
            revisions,
            steps: first.progress.step,
            run_s: mean(&Vec::from_iter(runs.iter().map(|it| it.times.run_s))),
            cost: cost.map(|it| Cost { amount: it.amount / runs.len() as f64, ..it }),
            ..Self::default()
        }
    }
}

impl Subject<'_> {
    fn side(self) -> Side {
        let (Self { id, jobs, setting }, job) = (self, self.setting.decider());
        let ranked = Sweep::ranked(jobs, None);
        let leader = |it: &Setting| Leader {
            setting: setting_of(it.decider()).into_iter().chain(it.own_seed()).collect(),
            score: job.rank.as_ref().and_then(|rank| it.summary(&rank.statistic)),
            outcome: it.outcome(),
        };
        let sweep = (ranked.len() > 1).then(|| Leaderboard {
            rank: job.rank.clone(),
            settings: ranked.len(),
            leaders: ranked.iter().take(LEADERS).map(leader).collect(),
            run_s: jobs.iter().map(|it| it.times.run_s).sum(),
            cost: Cost::total(jobs.iter().filter_map(|it| it.cost.clone())),
            saved: Savings::of(jobs),
        });
        let (outcome, gates) = (setting.outcome(), job.gates.to_vec());
        let has_succeeded = job.state == State::Succeeded;
        Side {
            id: Some(id),
            outcome,
            has_succeeded,
            gates,
            sweep,
            ..Side::of(&Vec::from_iter(setting.counted()))
        }
    }
}
