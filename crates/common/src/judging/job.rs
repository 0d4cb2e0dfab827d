//! What a job's record says of how it is judged.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Statistic;
use crate::spec::baseline_branch;
use crate::{Cost, Job, JobId, Metric, Reason, SEED};

/// What `stop_early` went by when it stopped a trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pruning {
    /// The step at which it was compared.
    pub step: u64,
    /// Its value there, of the statistic in `rank`.
    pub value: Metric,
    /// How many other settings had got that far.
    pub others: usize,
    /// How many of those were ahead.
    pub ahead: usize,
    /// How long a whole run of it would have taken, at its pace.
    pub whole_s: f64,
    /// What an hour of that costs, where its pool has a price.
    pub hourly: Option<Cost>,
}

impl Job {
    /// How many metrics fit in a line.
    pub const HEADLINE: usize = 5;

    /// What it is ranked and gated by, in that order.
    pub fn judged(&self) -> impl Iterator<Item = &Statistic> {
        let gates = self.gates.iter().map(|it| &it.gate.statistic);
        self.rank.iter().map(|it| &it.statistic).chain(gates)
    }

    /// Up to `most` of its numbers: those that it is judged by, and then the likeliest metrics.
    pub fn headline(&self, most: usize) -> Vec<Statistic> {
        let mut others: Vec<_> = self.progress.metrics.keys().collect();
        let is_telling = |name: &str| ["reward", "acc", "loss"].iter().any(|it| name.contains(it));
        if others.len() > most.min(Self::HEADLINE) {
            others.sort_by_key(|name| (!is_telling(name), name.len()));
        }
        let (mut found, mut shown) = (Vec::new(), Vec::new());
        for it in self.judged().cloned().chain(others.into_iter().map(|it| Statistic::last(it))) {
            if let [full] = self.progress.meant_by(&it.metric)[..]
                && let same = (full, it.function, it.window)
                && !shown.contains(&same)
            {
                shown.push(same);
                found.push(it);
            }
        }
        found.truncate(most);
        found
    }

    /// Its values of its sweep's variables, but for the seed.
    pub fn setting(&self) -> impl Iterator<Item = (&String, &String)> {
        self.matrix.iter().filter(|(name, _)| *name != SEED)
    }

    /// Whether its gates are judged on the mean of several seeds.
    pub fn shares_gates(&self) -> bool {
        self.seeds > Some(1) && !self.gates.is_empty()
    }

    /// Its sweep, if how it ends depends on the other jobs of that.
    pub fn judged_in(&self) -> Option<JobId> {
        self.sweep.filter(|_| self.stop_early || self.shares_gates())
    }

    /// Whether its command has run to its end and succeeded, whatever its gates have made of that.
    pub fn has_completed(&self) -> bool {
        let last = self.attempts.last().and_then(|it| it.reason);
        matches!(last, Some(Reason::Completed | Reason::GateMissed))
    }

    /// The branch whose runs it is compared with.
    pub fn baseline_branch(&self) -> &str {
        baseline_branch(self.baseline.as_deref(), self.revision.as_deref())
    }
}
