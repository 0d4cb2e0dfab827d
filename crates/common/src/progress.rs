//! How far a job has come, as the job itself reports it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Timestamp, printable};

/// The latest value of everything a job has reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Progress {
    /// Steps done.
    pub step: Option<u64>,
    /// Steps in all.
    pub total: Option<u64>,
    /// The last value of each metric.
    pub metrics: BTreeMap<String, Metric>,
    /// When the last step will be done at the recent pace. Only while that can be told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_finish: Option<Timestamp>,
    /// The last reading of the job's GPUs, if there has been one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuUse>,
}

/// A job's GPUs, as `nvidia-smi` sees them. Null means unknown, never idle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GpuUse {
    /// How busy they are on average, in percent.
    pub utilization: Option<u32>,
    /// The memory in use on all of them.
    pub memory_used_bytes: Option<u64>,
    /// The memory that they have.
    pub memory_total_bytes: Option<u64>,
    /// What has gone wrong with one.
    pub fault: Option<String>,
}

impl Progress {
    /// The most metrics that a job keeps.
    pub const MAX_METRICS: usize = 64;
    /// The longest metric name, in bytes.
    pub const MAX_NAME: usize = 128;

    pub(crate) fn is_a_metric_name(name: &str) -> bool {
        name.len() <= Self::MAX_NAME && !name.contains(char::is_control)
    }

    /// The metric with this name, or else the only one whose name ends in `/` and this.
    pub fn metric(&self, name: &str) -> Option<Metric> {
        let is_short_for = |long: &str| long.strip_suffix(name).is_some_and(|it| it.ends_with('/'));
        let mut found = self.metrics.iter().filter(|(long, _)| is_short_for(long));
        let only = found.next().filter(|_| found.next().is_none()).map(|(_, value)| value);
        self.metrics.get(name).or(only).copied()
    }

    /// All that a worker has gathered, within bounds. Job code can forge it.
    pub fn tamed(self) -> Self {
        let fault = |gpu: &GpuUse| gpu.fault.as_ref().map(|fault| printable(fault, 300));
        let gpu = self.gpu.as_ref().map(|gpu| GpuUse { fault: fault(gpu), ..gpu.clone() });
        let mut tamed = Self { gpu, ..Self::default() };
        tamed.absorb(self);
        tamed
    }

    /// Takes what `report` has and keeps the rest. Returns whether all its metrics were in bounds.
    pub fn absorb(&mut self, report: Self) -> bool {
        self.step = report.step.or(self.step);
        self.total = report.total.or(self.total);
        let mut complete = true;
        for (name, value) in report.metrics {
            let has_room =
                self.metrics.len() < Self::MAX_METRICS || self.metrics.contains_key(&name);
            if has_room && Self::is_a_metric_name(&name) {
                self.metrics.insert(name, value);
            } else {
                complete = false;
            }
        }
        complete
    }
}

/// A metric's value. A diverged loss is news, so the values that JSON has no number for are
/// written as the strings `NaN`, `Infinity` and `-Infinity`.
#[derive(Clone, Copy, Debug)]
pub struct Metric(pub f64);

impl PartialEq for Metric {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || (self.0.is_nan() && other.0.is_nan())
    }
}

impl fmt::Display for Metric {
    /// About four significant digits.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let size = self.0.abs();
        if size.is_infinite() {
            f.write_str(if self.0 > 0.0 { "Infinity" } else { "-Infinity" })
        } else if size.is_nan() || size == 0.0 {
            write!(f, "{}", self.0)
        } else if !(1e-3..1e9).contains(&size) {
            write!(f, "{:.3e}", self.0)
        } else {
            let grain = 10f64.powf((3.0 - size.log10().floor()).max(0.0));
            write!(f, "{}", (self.0 * grain).round() / grain)
        }
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() {
            serializer.serialize_f64(self.0)
        } else {
            serializer.collect_str(self)
        }
    }
}

impl<'de> Deserialize<'de> for Metric {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse().ok(),
            other => other.as_f64(),
        }
        .map(Self)
        .ok_or_else(|| de::Error::custom("a metric must be a number"))
    }
}

impl JsonSchema for Metric {
    fn schema_name() -> Cow<'static, str> {
        "Metric".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"oneOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_that_are_not_finite_survive_json() {
        let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.1].map(Metric);
        let json = serde_json::to_string(&values).unwrap();
        assert_eq!(json, r#"["NaN","Infinity","-Infinity",0.1]"#);
        assert_eq!(serde_json::from_str::<[Metric; 4]>(&json).unwrap(), values);
    }

    #[test]
    fn metrics_are_shown_briefly() {
        let shown =
            [187.5, 0.987_654, 123_456.7, 0.000_012_3, 200.0].map(|v| Metric(v).to_string());
        assert_eq!(shown, ["187.5", "0.9877", "123457", "1.230e-5", "200"]);
    }

    #[test]
    fn known_metrics_still_update_once_the_limit_is_reached() {
        let report = |count: usize, value| Progress {
            metrics: (0..count).map(|n| (format!("m{n:03}"), Metric(value))).collect(),
            ..Progress::default()
        };
        let mut progress = Progress::default();
        assert!(!progress.absorb(report(100, 1.0)));
        assert!(progress.absorb(report(1, 2.0)));
        assert_eq!(progress.metrics.len(), Progress::MAX_METRICS);
        assert_eq!(progress.metrics["m000"], Metric(2.0));
    }
}
