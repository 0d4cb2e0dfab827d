//! How far a job has come, as the job itself reports it.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Statistic, Timestamp, printable};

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
    /// The statistics that gates or `rank` name, such as `mean(reward, 20)`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub statistics: BTreeMap<String, Metric>,
    /// The step of the first value that those are over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_step: Option<u64>,
    /// What is uncertain about those, and about the metrics that they or gates may name. The others of
    /// these are exact.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub doubts: BTreeMap<String, Doubt>,
    /// When the last step will be done at the recent pace. Only while that can be told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_finish: Option<Timestamp>,
    /// The last reading of the job's GPUs, if there has been one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuUse>,
}

/// Why a metric's value may not be the job's own number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// It was printed with few digits, and may be off by this much.
    Rounded(f64),
    /// It was printed with `%`, and may be off by this much.
    Percent(f64),
    /// The last value was null or could not be read. It stands as `NaN`.
    Unreadable,
}

impl Doubt {
    /// The doubt about a mean of two values, each with its own.
    pub fn greater(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        use Doubt::{Percent, Rounded, Unreadable};
        match (one, other) {
            (None, doubt) | (doubt, None) => doubt,
            (Some(Unreadable), _) | (_, Some(Unreadable)) => Some(Unreadable),
            (Some(Rounded(a)), Some(Rounded(b))) => Some(Rounded(a.max(b))),
            (Some(Rounded(a) | Percent(a)), Some(Rounded(b) | Percent(b))) => {
                Some(Percent(a.max(b)))
            }
        }
    }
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
    /// The most memory that has been in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_memory_bytes: Option<u64>,
    /// How busy they have been since the job began to use them, once there are enough readings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_utilization: Option<u32>,
    /// What has gone wrong with one.
    pub fault: Option<String>,
}

impl Progress {
    /// The most metrics that a job keeps.
    pub const MAX_METRICS: usize = 64;
    /// The longest metric name, in bytes.
    pub const MAX_NAME: usize = 128;

    /// Whether a metric may be called this.
    pub fn is_a_metric_name(name: &str) -> bool {
        name.len() <= Self::MAX_NAME && !name.contains(char::is_control)
    }

    /// Whether two names are the same, but for their case and for `_` in place of a space.
    pub fn is_spelled(one: &str, other: &str) -> bool {
        let joined = |byte: u8| if byte == b' ' { b'_' } else { byte.to_ascii_lowercase() };
        one.len() == other.len() && one.bytes().map(joined).eq(other.bytes().map(joined))
    }

    /// Whether `name` is `full`, or the end of it after a `/` or a space.
    pub fn stands_for(name: &str, full: &str) -> bool {
        let parts = full.len().checked_sub(name.len()).and_then(|at| full.split_at_checked(at));
        parts.is_some_and(|(before, end)| {
            (before.is_empty() || before.ends_with(['/', ' '])) && Self::is_spelled(name, end)
        })
    }

    /// The metrics that `name` may mean: its own, or else all that it stands for.
    pub fn meant_by(&self, name: &str) -> Vec<&String> {
        let mut found: Vec<_> =
            self.metrics.keys().filter(|it| Self::stands_for(name, it)).collect();
        let closeness = |full: &String| (full.len() == name.len(), full.ends_with(name));
        let closest = found.iter().map(|full| closeness(full)).max();
        found.retain(|full| Some(closeness(full)) == closest);
        found
    }

    /// The value of the only metric that `name` may mean.
    pub fn metric(&self, name: &str) -> Option<Metric> {
        let [full] = self.meant_by(name)[..] else { return None };
        self.metrics.get(full).copied()
    }

    /// All that a worker has gathered, within bounds. Job code can forge it.
    pub fn tamed(mut self) -> Self {
        let metrics = self.metrics.into_iter().filter(|(name, _)| Self::is_a_metric_name(name));
        self.metrics = metrics.take(Self::MAX_METRICS).collect();
        let is_a_statistic =
            |name: &str| name.parse().is_ok_and(|it: Statistic| it.to_string() == name);
        let statistics = self.statistics.into_iter().filter(|(name, _)| is_a_statistic(name));
        // There is one for each gate, and one for `rank`.
        self.statistics = statistics.take(Self::MAX_METRICS + 1).collect();
        self.doubts.retain(|name, _| {
            self.metrics.contains_key(name) || self.statistics.contains_key(name)
        });
        if let Some(fault) = self.gpu.as_mut().and_then(|gpu| gpu.fault.as_mut()) {
            *fault = printable(fault, 300);
        }
        Self { estimated_finish: None, ..self }
    }
}

/// A metric's value. A diverged loss is news, so the values that JSON has no number for are
/// written as the strings `NaN`, `Infinity` and `-Infinity`.
#[derive(Clone, Copy, Debug, JsonSchema)]
#[schemars(with = "serde_json::Value")]
#[schemars(extend("oneOf" = [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]))]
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
    fn a_name_means_its_own_metric_before_those_that_it_is_short_for() {
        let names = ["val_loss", "val/loss", "Train Loss", "a b", "a_b", "x/a_b"];
        let metrics = names.map(|name| (name.to_owned(), Metric(0.0))).into();
        let progress = Progress { metrics, ..Progress::default() };
        let meant = ["val_loss", "loss", "train_loss", "Loss", "a_b", "oss"];
        assert_eq!(
            meant.map(|name| format!("{:?}", progress.meant_by(name))).join(" "),
            r#"["val_loss"] ["val/loss"] ["Train Loss"] ["Train Loss"] ["a_b"] []"#
        );
    }
}
