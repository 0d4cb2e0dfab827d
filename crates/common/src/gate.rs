//! What is made of final metrics: gates that a run must pass, and the order of a sweep's runs.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::written_as_text;
use crate::{Doubt, Metric, Progress, printable};

/// Each sign, with the ways that a value may compare with the bound. Longer signs come first.
const SIGNS: [(&str, &[Ordering]); 6] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("==", &[Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
];

fn is_a_name(text: &str) -> bool {
    (1..=Progress::MAX_NAME).contains(&text.len())
        && !text.contains(|c: char| c.is_control() || "<>=!".contains(c))
}

/// A condition on a metric's last value, such as `reward >= 195`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    /// The metric's name.
    pub metric: String,
    sign: (&'static str, &'static [Ordering]),
    bound: f64,
}

impl Gate {
    /// A value that is not a number passes no gate.
    pub fn admits(&self, value: Metric) -> bool {
        value.0.partial_cmp(&self.bound).is_some_and(|order| self.sign.1.contains(&order))
    }

    /// Why a run that ends with `progress` fails this gate, if it does.
    pub fn miss(&self, progress: &Progress) -> Option<String> {
        let name = &self.metric;
        let (value, doubt) = match progress.meant_by(name)[..] {
            [] => return Some(format!("{name} was never reported")),
            [full] => (progress.metrics[full], progress.doubts.get(full)),
            [one, other, ..] => return Some(format!("{name} may be {one} or {other}")),
        };
        // In full, because a near miss that was rounded would read as a pass.
        let number = value.0;
        // A number that is just the margin away would have been rounded the other way.
        let is_near = |margin: f64| (number - self.bound).abs() < margin * (1.0 - 1e-9);
        let is_a_share = self.bound.abs() <= 1.0 && self.bound != 0.0;
        Some(match doubt {
            Some(Doubt::Unreadable) => format!("the last value of {name} was null or unreadable"),
            Some(&(Doubt::Rounded(margin) | Doubt::Percent(margin))) if is_near(margin) => {
                format!(
                    "{name} was printed as {number} ± {}, too few digits to tell",
                    Metric(margin)
                )
            }
            Some(Doubt::Percent(_))
                if is_a_share && self.admits(value) != self.admits(Metric(number / 100.0)) =>
            {
                format!(
                    "{name} was printed as {number}%, and the gate may mean a percentage or a fraction"
                )
            }
            _ if self.admits(value) => return None,
            _ => format!("{name} is {number}"),
        })
    }

    /// The gates on one metric that no value passes all of, if there are any.
    pub(crate) fn contradiction(gates: &[Self]) -> Option<Vec<&Self>> {
        gates.iter().find_map(|gate| {
            let same: Vec<_> = gates.iter().filter(|it| it.metric == gate.metric).collect();
            let mut trials =
                same.iter().flat_map(|it| [it.bound.next_down(), it.bound, it.bound.next_up()]);
            (!trials.any(|value| same.iter().all(|it| it.admits(Metric(value))))).then_some(same)
        })
    }

    /// The order in which this prefers values, unless it is a test of equality.
    pub fn ranking(&self) -> Option<Ranking> {
        let (metric, highest_first) = (self.metric.clone(), self.sign.0.starts_with('>'));
        self.sign.0.starts_with(['<', '>']).then_some(Ranking { metric, highest_first })
    }
}

impl FromStr for Gate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |sign: (&'static str, _)| {
            let (metric, bound) = text.split_once(sign.0)?;
            let bound = bound.trim().parse().ok().filter(|bound: &f64| bound.is_finite())?;
            is_a_name(metric.trim()).then(|| Self { metric: metric.trim().to_owned(), sign, bound })
        };
        SIGNS.into_iter().find_map(read).ok_or_else(|| {
            format!(
                "`{}` is not a gate; write a metric, one of >=, >, <=, <, == and !=, and a \
                 number, like `reward >= 195`",
                printable(text, 100)
            )
        })
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bound = format!("{:?}", self.bound);
        write!(f, "{} {} {}", self.metric, self.sign.0, bound.trim_end_matches(".0"))
    }
}

written_as_text!(Gate, {"type": "string", "examples": ["reward >= 195", "val_loss < 0.3"]});

/// A gate, and what came of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GateResult {
    /// The condition.
    pub gate: Gate,
    /// The value that was judged. Null if the metric was never reported.
    pub value: Option<Metric>,
    /// Null unless the command has succeeded.
    pub passed: Option<bool>,
}

impl From<Gate> for GateResult {
    /// One that has not been judged.
    fn from(gate: Gate) -> Self {
        Self { gate, value: None, passed: None }
    }
}

impl fmt::Display for GateResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gate = &self.gate;
        match (self.passed, self.value) {
            (None, _) => gate.fmt(f),
            (Some(true), _) => write!(f, "{gate}: passed"),
            (Some(false), Some(value)) if gate.admits(value) => {
                write!(f, "{gate}: undecided, at {value}")
            }
            (Some(false), Some(value)) => write!(f, "{gate}: missed, at {value}"),
            (Some(false), None) => write!(f, "{gate}: never reported"),
        }
    }
}

/// The order of a sweep's results: `max reward` or `min val_loss`.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{} {metric}", if *highest_first { "max" } else { "min" })]
pub struct Ranking {
    /// The metric's name.
    pub metric: String,
    highest_first: bool,
}

impl Ranking {
    /// Lower is better. A job with no number for the metric has no score.
    pub fn score(&self, progress: &Progress) -> Option<f64> {
        let Metric(value) = progress.metric(&self.metric).filter(|value| !value.0.is_nan())?;
        Some(if self.highest_first { -value } else { value })
    }
}

impl FromStr for Ranking {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (goal, metric) = text.trim().split_once(' ').unwrap_or_default();
        let (goal, metric) = (goal.to_ascii_lowercase(), metric.trim().to_owned());
        if !matches!(&*goal, "max" | "min") || !is_a_name(&metric) {
            return Err("say which end is best, like `max reward` or `min val_loss`".to_owned());
        }
        Ok(Self { metric, highest_first: goal == "max" })
    }
}

written_as_text!(Ranking, {"type": "string", "examples": ["max reward", "min val_loss"]});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_is_read_however_it_is_spaced_and_is_never_guessed() {
        for (text, spelled) in [("a/b>=195.0", "a/b >= 195"), (" top 1 <  -1e-7 ", "top 1 < -1e-7")]
        {
            assert_eq!(text.parse::<Gate>().unwrap().to_string(), spelled);
        }
        for text in
            ["reward", "reward = 1", "reward => 1", "1 < a < 2", "a > 90%", "a > nan", "> 1"]
        {
            assert!(text.parse::<Gate>().is_err(), "{text}");
        }
    }

    #[test]
    fn each_sign_means_what_it_says_and_nan_passes_none() {
        let passes = |sign: &str| {
            let gate: Gate = format!("a {sign} 1").parse().unwrap();
            [0.0, 1.0, 2.0, f64::NAN].map(|value| u8::from(gate.admits(Metric(value))))
        };
        assert_eq!(
            [">=", ">", "<=", "<", "==", "!="].map(passes),
            [[0, 1, 1, 0], [0, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0]]
        );
    }
}
