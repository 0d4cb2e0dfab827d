//! Reads a job's progress: from its `::progress` lines, from the TensorBoard and CSV files that it
//! writes, and from what it and its libraries print.
//!
//! Each reader turns what it finds into a [`Reading`]. [`Merge`] alone decides which of them counts.

mod bars;
mod explicit;
mod files;
mod lines;
mod merge;
#[cfg(test)]
mod properties;
mod prose;
mod steps;
mod syntax;
mod tables;
mod tally;
#[cfg(test)]
mod tests;
mod text;

use stoker_common::{Doubt, Metric, Progress};

pub(crate) use files::Files;
pub(crate) use lines::{Splitter, plain};
pub(crate) use merge::Merge;
pub(crate) use tally::Wanted;
pub(crate) use text::Reader;

/// Stable-Baselines3's mean reward, and the name that it also goes by.
const ALIAS: (&str, &str) = ("rollout/ep_rew_mean", "reward");

/// Whether a name in a gate or `rank` may mean this metric, or its alias.
fn may_mean(name: &str, metric: &str) -> bool {
    Progress::stands_for(name, metric) || (metric == ALIAS.0 && Progress::is_spelled(name, ALIAS.1))
}

/// Whether one of the names in a job's gates and `rank` may mean this metric.
fn is_judged(metric: &str, judged: &[String]) -> bool {
    judged.iter().any(|name| Progress::stands_for(name, metric))
}

/// Where a reading comes from, from the least trusted to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Prose,
    #[default]
    Library,
    /// It holds 32 bits of a number.
    TensorBoard,
    Csv,
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Value {
    number: Metric,
    doubt: Option<Doubt>,
}

impl Value {
    const UNREADABLE: Self = Self { number: Metric(f64::NAN), doubt: Some(Doubt::Unreadable) };

    fn exact(number: f64) -> Self {
        Self { number: Metric(number), doubt: None }
    }

    fn is_readable(self) -> bool {
        self.doubt != Some(Doubt::Unreadable)
    }
}

type Metrics = Vec<(String, Value)>;

/// What one line, table or record says.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Reading {
    source: Source,
    step: Option<u64>,
    total: Option<u64>,
    metrics: Metrics,
    /// Earlier metrics of this source whose names have turned out to be ambiguous, with new ones.
    renamed: Vec<(String, String)>,
    /// It is a frame of a bar, which shows each value again until there is another.
    is_a_frame: bool,
}

impl Reading {
    fn of(source: Source, metrics: Metrics) -> Self {
        Self { source, metrics, ..Self::default() }
    }
}
