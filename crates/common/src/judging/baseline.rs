//! Whether some runs are better or worse than others, by Student's t-test with a pooled variance.

use std::fmt;

use derive_more::Display;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::summary::{mean, variance};
use super::{Ranking, Statistic};
use crate::{Job, Metric, SEED};

/// Of a 95% interval. So one harmless change in forty is called worse.
const UPPER_QUANTILE: f64 = 0.975;
/// A difference that is this small a part of the values is only rounding.
const ROUNDING: f64 = 1e-12;

/// A statistic in the recent successful runs on a branch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Baseline {
    /// The branch.
    pub branch: String,
    /// Its value in each run, newest first.
    pub values: Vec<f64>,
    /// How many more runs only repeated another's seed and value. They say nothing new.
    pub repeats: usize,
    /// How many runs were passed over, because they have no finite value of it.
    pub lacking: usize,
}

impl Baseline {
    /// The fewest runs that give a verdict.
    pub const LEAST: usize = 3;
    /// How many of a branch's latest runs are looked through.
    pub const LOOK_BACK: usize = 60;

    /// How many runs it is taken from: nine, rounded up to whole settings, and at most thirty.
    pub fn size(seeds: Option<u32>) -> usize {
        9usize.next_multiple_of(seeds.unwrap_or(1) as usize).min(30)
    }

    /// Of the first `size` of `runs` that have a finite value.
    pub fn of(branch: &str, statistic: &Statistic, runs: &[Job], size: usize) -> Self {
        let (mut baseline, mut seen) =
            (Self { branch: branch.into(), ..Self::default() }, Vec::new());
        for run in runs {
            let seed = run.matrix.get(SEED);
            match statistic.value(&run.progress).filter(|it| it.is_finite()) {
                _ if baseline.values.len() + baseline.repeats == size => break,
                None => baseline.lacking += 1,
                Some(value) if seed.is_some() && seen.contains(&(seed, value)) => {
                    baseline.repeats += 1
                }
                Some(value) => {
                    seen.push((seed, value));
                    baseline.values.push(value);
                }
            }
        }
        baseline
    }

    /// How `values` differ from it.
    pub fn compare(&self, values: &[f64], ranking: Option<&Ranking>) -> Option<Difference> {
        let difference = Difference::between(&self.values, values, ranking)?;
        Some(match self.values.len() < Self::LEAST {
            true => Difference {
                interval: None,
                verdict: ranking.map(|_| Verdict::CannotTell),
                ..difference
            },
            false => difference,
        })
    }

    /// That a branch with so many runs has too few, if so, and how many it needs.
    pub fn shortage(branch: &str, runs: usize) -> Option<String> {
        let (least, more) = (Self::LEAST, Self::LEAST.checked_sub(runs).filter(|&it| it > 0)?);
        Some(format!(
            "too little history: a baseline needs {least} runs, and {branch} has {runs}, so it needs \
             {more} more"
        ))
    }

    /// Why the branch has more runs than count, if it has.
    pub(super) fn excuse(&self) -> String {
        match (self.repeats, self.lacking) {
            (0, 0) => String::new(),
            (0, runs) => {
                format!(" ({runs} others lack this statistic; name it in a gate there too)")
            }
            (runs, _) => format!(" ({runs} others only repeat those; use at least three seeds)"),
        }
    }
}

/// What can be said of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The whole interval is on the good side of zero, or each run's own is.
    #[display("better")]
    Better,
    /// The whole interval is on the bad side, or each run's own is.
    #[display("worse")]
    Worse,
    /// The interval has zero in it, or there are too few runs for one.
    #[display("cannot tell")]
    CannotTell,
}

/// How the mean of some runs differs from that of earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    /// The new mean, less the old.
    pub amount: Metric,
    /// The ends of its 95% confidence interval. Null if there are too few runs.
    pub interval: Option<[Metric; 2]>,
    /// How many old runs there are, and how many new.
    pub runs: [usize; 2],
    /// Null if no gate or `rank` says which way is better.
    pub verdict: Option<Verdict>,
}

impl Difference {
    /// `None` unless both sides have values.
    pub fn between(old: &[f64], new: &[f64], ranking: Option<&Ranking>) -> Option<Self> {
        let amount = (!old.is_empty() && !new.is_empty()).then(|| mean(new) - mean(old))?;
        let amount = if amount.abs() < mean(old).abs() * ROUNDING { 0.0 } else { amount };
        let half = margin(old, new).filter(|it| it.is_finite() && amount.is_finite());
        let verdict = ranking.map(|ranking| {
            let side =
                |runs: &[f64]| match (ranking.score(mean(runs) - mean(old)), margin(old, runs)) {
                    (loss, Some(margin)) if loss > margin => Verdict::Worse,
                    (loss, Some(margin)) if loss < -margin => Verdict::Better,
                    _ => Verdict::CannotTell,
                };
            // Runs that have diverged are so far apart that their mean says nothing, yet each does.
            let (first, together) = (side(&new[..1]), side(new));
            let agree =
                together == Verdict::CannotTell && new.chunks(1).all(|it| side(it) == first);
            if agree { first } else { together }
        });
        let is_exact = variance(old) + variance(new) == 0.0;
        let shown = half.map(|half| if is_exact { 0.0 } else { half });
        let interval = shown.map(|half| [amount - half, amount + half].map(Metric));
        Some(Self { amount: Metric(amount), interval, runs: [old.len(), new.len()], verdict })
    }

    /// The amount and the interval, with their signs.
    pub(crate) fn in_words(self) -> (String, Option<String>) {
        let signed = |it: Metric| format!("{}{it}", if it.0 > 0.0 { "+" } else { "" });
        (signed(self.amount), self.interval.map(|ends| ends.map(signed).join(" to ")))
    }
}

/// Half the width of the interval. With fewer than four runs in all, it would say nothing.
fn margin(old: &[f64], new: &[f64]) -> Option<f64> {
    let (m, n) = (old.len() as f64, new.len() as f64);
    let freedom = Some(m + n - 2.0).filter(|&it| it >= 2.0)?;
    let pooled = ((m - 1.0) * variance(old) + (n - 1.0) * variance(new)) / freedom;
    let t = StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(UPPER_QUANTILE);
    Some(t * (pooled * (1.0 / m + 1.0 / n)).sqrt() + mean(old).abs() * ROUNDING)
}

impl fmt::Display for Difference {
    /// Such as `-12.5 (95% interval -20 to -5)`.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (amount, ends) = self.in_words();
        f.write_str(&amount)?;
        ends.iter().try_for_each(|ends| write!(f, " (95% interval {ends})"))?;
        let has_zero = self.interval.is_some_and(|[low, high]| low.0 < 0.0 && high.0 > 0.0);
        match self.verdict.filter(|&it| has_zero && it != Verdict::CannotTell) {
            Some(verdict) => write!(f, "; the runs are far apart, but each alone is {verdict}"),
            None => Ok(()),
        }
    }
}
