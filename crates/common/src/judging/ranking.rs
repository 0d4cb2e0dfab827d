//! Which end of a statistic is best.

use std::str::FromStr;

use derive_more::Display;

use super::Statistic;
use crate::text::written_as_text;

/// The order of a sweep's results: `max reward` or `min val_loss`.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{} {statistic}", if *highest_first { "max" } else { "min" })]
pub struct Ranking {
    /// What is compared.
    pub statistic: Statistic,
    pub(super) highest_first: bool,
}

impl Ranking {
    /// Lower is better. What is not a number is the worst.
    pub fn score(&self, value: f64) -> f64 {
        match (value.is_nan(), self.highest_first) {
            (true, _) => f64::INFINITY,
            (false, true) => -value,
            (false, false) => value,
        }
    }
}

impl FromStr for Ranking {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (goal, statistic) = text.trim().split_once(' ').unwrap_or_default();
        match (&*goal.to_ascii_lowercase(), statistic.parse()) {
            (goal @ ("max" | "min"), Ok(statistic)) => {
                Ok(Self { statistic, highest_first: goal == "max" })
            }
            _ => Err("say which end is best, like `max reward`, `min min(val_loss)` or \
                      `max mean(reward, 20)`"
                .to_owned()),
        }
    }
}

written_as_text!(Ranking, {"type": "string", "examples": ["max mean(reward, 20)", "min val_loss"]});
