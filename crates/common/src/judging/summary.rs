//! A statistic over several runs.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;

use crate::Metric;

/// The mean and the spread of a statistic over several runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// Their mean.
    pub mean: Metric,
    /// Their standard deviation. Null for a single run.
    pub spread: Option<Metric>,
    /// How many there are.
    pub runs: usize,
}

impl Summary {
    /// `None` if there are no values.
    pub fn of(values: &[f64]) -> Option<Self> {
        let spread = (values.len() > 1).then(|| Metric(variance(values).sqrt()));
        (!values.is_empty()).then(|| Self {
            mean: Metric(mean(values)),
            spread,
            runs: values.len(),
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.mean.fmt(f)?;
        self.spread.iter().try_for_each(|spread| write!(f, " ± {spread}"))
    }
}

/// It is taken from the first value, so the mean of equal values is exactly that value.
pub fn mean(values: &[f64]) -> f64 {
    let first = values.first().copied().filter(|it| it.is_finite()).unwrap_or(0.0);
    first + values.iter().map(|value| value - first).sum::<f64>() / values.len() as f64
}

/// That of equal values is exactly 0, and so is that of one.
pub(super) fn variance(values: &[f64]) -> f64 {
    match values {
        [] | [_] => 0.0,
        [first, ..] => values.iter().map(|value| value - first).variance(),
    }
}
