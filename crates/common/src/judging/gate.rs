//! The conditions that a run, or a setting's seeds together, must meet.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Baseline, Difference, Ranking, Statistic, Verdict, mean};
use crate::layout::Markup;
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

/// A condition on a statistic, such as `reward >= 195` or `min(val_loss) <= baseline`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    /// What is judged.
    pub statistic: Statistic,
    sign: (&'static str, &'static [Ordering]),
    /// `None` stands for the baseline.
    bound: Option<f64>,
}

impl Gate {
    /// Reads gates with commas or new lines between them. A comma before the sign is in the statistic.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        let mut has_sign = false;
        let items = text.split(|c: char| {
            let is_the_end = c == '\n' || (c == ',' && has_sign);
            has_sign = !is_the_end && (has_sign || "<>=".contains(c));
            is_the_end
        });
        let items = items.map(|item| item.trim_start_matches([',', ' ']).trim());
        items.filter(|item| !item.is_empty()).map(str::parse).collect()
    }

    /// Whether it is held to the baseline, and not to a number.
    pub fn uses_baseline(&self) -> bool {
        self.bound.is_none()
    }

    /// A value that is not a number passes no gate.
    fn admits(&self, value: f64) -> bool {
        let order = self.bound.and_then(|bound| value.partial_cmp(&bound));
        order.is_some_and(|order| self.sign.1.contains(&order))
    }

    /// Why a run that ends with `progress` fails this gate, if it does.
    pub fn miss(&self, progress: &Progress) -> Option<String> {
        GateResult::from(self.clone()).judge(&[progress])
    }

    /// Why `value` does not meet the bound, or cannot be said to.
    fn shortfall(&self, name: &str, value: f64, doubt: Option<Doubt>) -> Option<String> {
        let bound = self.bound?;
        // A number that is just the margin away would have been rounded the other way.
        let is_near = |margin: f64| (value - bound).abs() < margin * (1.0 - 1e-9);
        let is_a_share = bound.abs() <= 1.0 && bound != 0.0;
        // The value is given in full, because a near miss that was rounded would read as a pass.
        Some(match doubt {
            Some(Doubt::Rounded(margin) | Doubt::Percent(margin)) if is_near(margin) => {
                format!(
                    "{name} was printed as {value} ± {}, too few digits to tell",
                    Metric(margin)
                )
            }
            Some(Doubt::Percent(_))
                if is_a_share && self.admits(value) != self.admits(value / 100.0) =>
            {
                format!(
                    "{name} was printed as {value}%, and the gate may mean a percentage or a fraction"
                )
            }
            _ if self.admits(value) => return None,
            _ => format!("{name} is {value}"),
        })
    }

    /// The gates on one statistic that no value passes all of, if there are any.
    pub(crate) fn contradiction(gates: &[Self]) -> Option<Vec<&Self>> {
        let bounded = gates.iter().filter(|it| !it.uses_baseline());
        bounded.clone().find_map(|gate| {
            let same: Vec<_> =
                bounded.clone().filter(|it| it.statistic == gate.statistic).collect();
            let bounds = same.iter().filter_map(|it| it.bound);
            let mut trials = bounds.flat_map(|it| [it.next_down(), it, it.next_up()]);
            (!trials.any(|value| same.iter().all(|it| it.admits(value)))).then_some(same)
        })
    }

    /// The order in which this prefers values, unless it is a test of equality.
    pub fn ranking(&self) -> Option<Ranking> {
        let (statistic, highest_first) = (self.statistic.clone(), self.sign.0.starts_with('>'));
        self.sign.0.starts_with(['<', '>']).then_some(Ranking { statistic, highest_first })
    }
}

impl FromStr for Gate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |sign: (&'static str, _)| {
            let (statistic, bound) = text.split_once(sign.0)?;
            let bound = match bound.trim().eq_ignore_ascii_case("baseline") {
                true => sign.0.starts_with(['<', '>']).then_some(None)?,
                false => Some(bound.trim().parse().ok().filter(|bound: &f64| bound.is_finite())?),
            };
            Some(Self { statistic: statistic.parse().ok()?, sign, bound })
        };
        SIGNS.into_iter().find_map(read).ok_or_else(|| {
            let fix = match ["baseline", "main", "master"].iter().any(|it| text.contains(it)) {
                true => {
                    "write it like `reward >= baseline` or `loss <= baseline`, and name the branch \
                     in `baseline`"
                }
                false => {
                    "write a metric, one of >=, >, <=, <, == and !=, and a number, like \
                     `reward >= 195`"
                }
            };
            format!("`{}` is not a gate; {fix}", printable(text, 100))
        })
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bound = self.bound.map_or("baseline".to_owned(), |bound| format!("{bound:?}"));
        write!(f, "{} {} {}", self.statistic, self.sign.0, bound.trim_end_matches(".0"))
    }
}

written_as_text!(Gate, {
    "type": "string",
    "examples": ["reward >= 195", "min(val_loss) < 0.3", "mean(reward, 20) >= baseline"],
});

/// A gate, and what came of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GateResult {
    /// The condition.
    pub gate: Gate,
    /// The value that was judged, which with `seeds` is their mean. Null if there is none.
    pub value: Option<Metric>,
    /// Null unless the command has succeeded, for each of the `seeds`.
    pub passed: Option<bool>,
    /// The baseline that it is held to, as that was when the job was accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Box<Baseline>>,
    /// How the value differs from that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference: Option<Box<Difference>>,
}

impl GateResult {
    /// Judges the mean of `runs`, and says why it fails if it does.
    pub fn judge(&mut self, runs: &[&Progress]) -> Option<String> {
        let miss = self.weigh(runs).unwrap_or_else(Some);
        self.passed = Some(miss.is_none());
        miss
    }

    /// An error means that there is no value to judge.
    fn weigh(&mut self, runs: &[&Progress]) -> Result<Option<String>, String> {
        let statistic = &self.gate.statistic;
        let readings: Result<Vec<_>, _> = runs.iter().map(|it| statistic.read(it)).collect();
        let (values, doubts): (Vec<_>, Vec<_>) =
            readings?.into_iter().map(|(value, doubt)| (value.0, doubt)).unzip();
        let (value, doubt) = (mean(&values), doubts.into_iter().fold(None, Doubt::greater));
        self.value = Some(Metric(value));
        let name = match runs.len() {
            1 => statistic.to_string(),
            count => format!("the mean of {statistic} over {count} seeds"),
        };
        if doubt == Some(Doubt::Unreadable) {
            return Err(format!("the last value of {} was null or unreadable", statistic.metric));
        }
        if !self.gate.uses_baseline() {
            return Ok(self.gate.shortfall(&name, value, doubt));
        }
        if !value.is_finite() {
            return Err(format!("{name} is {}", Metric(value)));
        }
        let ranking = self.gate.ranking();
        let difference =
            self.baseline.as_ref().and_then(|it| it.compare(&values, ranking.as_ref()));
        self.difference = difference.map(Box::new);
        Ok(self
            .verdict(Markup::Plain)
            .filter(|_| difference.and_then(|it| it.verdict) == Some(Verdict::Worse)))
    }

    /// The gate, and what came of it.
    pub fn describe(&self, markup: Markup) -> String {
        let (gate, verdict) = (markup.quote(&self.gate), self.verdict(markup));
        match (self.passed, self.value, verdict) {
            (None, ..) => gate,
            (Some(true), _, Some(verdict)) => format!("{gate}: passed; {verdict}"),
            (Some(true), ..) => format!("{gate}: passed"),
            (_, _, Some(verdict)) if self.difference.is_some() => {
                format!("{gate}: missed; {verdict}")
            }
            (_, Some(value), _) if self.gate.admits(value.0) => {
                format!("{gate}: undecided, at {value}")
            }
            (_, Some(value), _) => format!("{gate}: missed, at {value}"),
            (_, None, _) => format!("{gate}: never reported"),
        }
    }

    /// How it compares with its baseline, in words.
    fn verdict(&self, markup: Markup) -> Option<String> {
        let baseline @ Baseline { branch, values, repeats, .. } = self.baseline.as_deref()?;
        let branch = markup.quote(branch);
        if let Some(shortage) = Baseline::shortage(&branch, values.len()) {
            return Some(format!("{}, with {shortage}{}", Verdict::CannotTell, baseline.excuse()));
        }
        let difference = self.difference.as_ref()?;
        let (verdict, [old, new]) = (difference.verdict?, difference.runs);
        let (value, usual) = (self.value?, Metric(mean(values)));
        let runs = if new == 1 { "run" } else { "runs" };
        let old = match repeats {
            0 => format!("{old} runs on {branch}"),
            _ => format!("{} runs on {branch} ({old} distinct)", old + repeats),
        };
        Some(format!(
            "{verdict}: {value} in {new} {runs} against {usual} in {old}, a difference of {difference}"
        ))
    }
}

impl From<Gate> for GateResult {
    /// One that has not been judged.
    fn from(gate: Gate) -> Self {
        Self { gate, value: None, passed: None, baseline: None, difference: None }
    }
}

impl fmt::Display for GateResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.describe(Markup::Plain))
    }
}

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
            [0.0, 1.0, 2.0, f64::NAN].map(|value| u8::from(gate.admits(value)))
        };
        assert_eq!(
            [">=", ">", "<=", "<", "==", "!="].map(passes),
            [[0, 1, 1, 0], [0, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0]]
        );
    }

    fn judged(gate: &str, old: &[f64], new: &[f64]) -> GateResult {
        let run =
            |&it: &f64| Progress { metrics: [("a".into(), Metric(it))].into(), ..<_>::default() };
        let baseline = Baseline { branch: "main".into(), values: old.to_vec(), ..<_>::default() };
        let mut result = GateResult::from(gate.parse::<Gate>().unwrap());
        result.baseline = Some(baseline.into());
        let runs: Vec<_> = new.iter().map(run).collect();
        result.judge(&Vec::from_iter(&runs));
        result
    }

    #[test]
    fn only_worse_than_the_baseline_misses_and_each_verdict_has_its_evidence() {
        let old = [10.0, 12.0, 14.0, 12.0];
        // Worked by hand: the pooled variance is 2, and t is 2.571 for 5 degrees of freedom.
        assert_eq!(
            judged("a >= baseline", &old, &[7.0, 8.0, 9.0]).to_string(),
            "a >= baseline: missed; worse: 8 in 3 runs against 12 in 4 runs on main, a difference of \
             -4 (95% interval -6.777 to -1.223)"
        );
        for (gate, old, new, expected) in [
            ("a <= baseline", &old[..], &[7.0, 8.0, 9.0][..], "passed; better"),
            ("a >= baseline", &old, &[6.3], "passed; cannot tell"),
            ("a >= baseline", &old, &[6.1], "missed; worse"),
            ("a < baseline", &old, &[17.7], "passed; cannot tell"),
            ("a < baseline", &old, &[17.9], "missed; worse"),
            ("a <= baseline", &old, &[50.0, 500.0, 5000.0], "missed; worse"),
            ("a <= baseline", &old, &[12.0, 500.0, 5000.0], "passed; cannot tell"),
            ("a >= baseline", &[0.1; 7], &[0.1; 3], "passed; cannot tell"),
            ("a >= baseline", &[0.1; 7], &[0.09], "missed; worse"),
            ("a >= baseline", &old, &[f64::NAN], "missed, at NaN"),
            ("a >= baseline", &[], &[f64::NAN], "missed, at NaN"),
            ("a >= baseline", &old[..2], &[0.0; 3], "passed; cannot tell, with too little history"),
            (
                "a <= baseline",
                &old[..1],
                &[1e9],
                "passed; cannot tell, with too little history: a baseline needs 3 runs, and main has 1, so it needs 2 more",
            ),
        ] {
            let said = judged(gate, old, new).to_string();
            assert!(said.starts_with(&format!("{gate}: {expected}")), "{said}");
        }
    }
}
