//! How an attempt's metrics have moved, in a bounded number of points. This is a stored format.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Metric, Progress};

/// An attempt's curves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct History {
    /// Each of the job's metrics.
    pub metrics: BTreeMap<String, Series>,
    /// Its GPUs' `utilization` and `memory_used_bytes`, where they could be read.
    pub gpu: BTreeMap<String, Series>,
}

/// One curve, as three lists of the same length. A long one is thinned evenly.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Series {
    /// Seconds since the attempt started.
    pub time_s: Vec<f64>,
    /// The step at each of those times, where that was known.
    pub step: Vec<Option<u64>>,
    /// The value at each of those times.
    pub value: Vec<Metric>,
}

impl Series {
    /// The most points that a curve has.
    pub const MAX_POINTS: usize = 200;
}

impl History {
    /// Whether it keeps to what a worker would send. Job code can forge it.
    pub fn is_sound(&self) -> bool {
        let is_sound = |(name, series): (&String, &Series)| {
            let length = series.value.len();
            Progress::is_a_metric_name(name)
                && length <= Series::MAX_POINTS
                && (series.time_s.len(), series.step.len()) == (length, length)
        };
        let are_sound = |curves: &BTreeMap<String, Series>| {
            curves.len() <= Progress::MAX_METRICS && curves.iter().all(is_sound)
        };
        are_sound(&self.metrics) && are_sound(&self.gpu)
    }
}
