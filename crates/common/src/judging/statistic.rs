//! The one number that a gate or `rank` takes of a metric.

use std::fmt;
use std::str::FromStr;

use derive_more::Display;

use crate::text::written_as_text;
use crate::{Doubt, Metric, Progress, printable};

/// A metric's last value, or a function of its values such as `mean(reward, 20)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Statistic {
    /// The metric's name.
    pub metric: String,
    /// `None` for a bare name.
    pub function: Option<Function>,
    /// How many of the last values it is over. `None` for all.
    pub window: Option<usize>,
}

/// What a statistic makes of a metric's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display(rename_all = "lowercase")]
pub enum Function {
    /// The same as a bare name, for a name that itself looks like a function.
    Last,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The arithmetic mean.
    Mean,
}

impl Statistic {
    /// The longest window.
    pub const MAX_WINDOW: usize = 10_000;

    /// A metric's last value.
    pub fn last(metric: &str) -> Self {
        Self { metric: metric.to_owned(), function: None, window: None }
    }

    /// Whether it is a metric's last value, which takes no working out.
    pub fn is_last(&self) -> bool {
        matches!(self.function, None | Some(Function::Last))
    }

    /// Its value in a run, with what is uncertain about that, or why it has none.
    pub fn read(&self, progress: &Progress) -> Result<(Metric, Option<Doubt>), String> {
        let name = &self.metric;
        let full = match progress.meant_by(name)[..] {
            [] => return Err(format!("{name} was never reported")),
            [full] => full,
            [one, other, ..] => return Err(format!("{name} may be {one} or {other}")),
        };
        // Another run's gate may have spelled the metric's name in another way.
        let is_it = |other: Self| {
            (other.function, other.window) == (self.function, self.window)
                && progress.meant_by(&other.metric) == [full]
        };
        let found = match self.is_last() {
            true => progress.metrics.get_key_value(full),
            false => (progress.statistics.get_key_value(&self.to_string()))
                .or_else(|| progress.statistics.iter().find(|it| it.0.parse().is_ok_and(is_it))),
        };
        let (key, value) =
            found.ok_or_else(|| format!("the job's worker is too old to work out {self}"))?;
        Ok((*value, progress.doubts.get(key).copied()))
    }

    /// Its value in a run, if it has one.
    pub fn value(&self, progress: &Progress) -> Option<f64> {
        self.read(progress).ok().map(|(value, _)| value.0)
    }

    /// Refuses a bare name that was meant as a function. Reading lets those through, because a
    /// stored job may be gated on a metric that is called so.
    pub fn check(&self) -> Result<(), String> {
        match self.function {
            Some(_) => Ok(()),
            None => call(&self.metric).map(drop),
        }
    }
}

fn is_a_name(text: &str) -> bool {
    (1..=Progress::MAX_NAME).contains(&text.len())
        && !text.contains(|c: char| c.is_control() || "<>=!".contains(c))
}

/// `None` if `text` does not look like a function, as `acc(%)` and `Accuracy (top 1)` do not.
fn call(text: &str) -> Result<Option<Statistic>, String> {
    use Function::{Last, Max, Mean, Min};
    let Some((word, rest)) = text.split_once('(') else { return Ok(None) };
    let is_called = |it: &Function| word.trim_end().eq_ignore_ascii_case(&it.to_string());
    let shown = printable(text, 100);
    let Some(function) = [Last, Min, Max, Mean].into_iter().find(is_called) else {
        let is_meant_so = crate::is_made_of(word, "_")
            && rest.contains(char::is_alphabetic)
            && rest.ends_with(')');
        let fix = format!(
            "`{word}` is not a function; use `min`, `max` or `mean`, or write `last({shown})` if \
             that is the metric's own name"
        );
        return if is_meant_so { Err(fix) } else { Ok(None) };
    };
    let malformed = || {
        format!(
            "`{shown}` is not a statistic; write it like `{function}(reward)`, or like \
             `mean(reward, 20)` for the last 1 to {} values",
            Statistic::MAX_WINDOW
        )
    };
    let inside = rest.strip_suffix(')').ok_or_else(malformed)?;
    let (metric, window) = match inside.rsplit_once(',').filter(|_| function != Last) {
        Some((metric, count)) => {
            let count = count.trim().parse().ok();
            let count = count.filter(|it| (1..=Statistic::MAX_WINDOW).contains(it));
            (metric.trim(), Some(count.ok_or_else(malformed)?))
        }
        None => (inside.trim(), None),
    };
    let statistic = Statistic { metric: metric.to_owned(), function: Some(function), window };
    let is_nested = function != Last && matches!(call(metric), Ok(Some(_)));
    (is_a_name(metric) && !is_nested).then_some(Some(statistic)).ok_or_else(malformed)
}

impl FromStr for Statistic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let bare = || is_a_name(text).then(|| Self::last(text));
        call(text).ok().flatten().or_else(bare).ok_or_else(|| "not a metric's name".to_owned())
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.function, self.window) {
            (None, _) => f.write_str(&self.metric),
            (Some(function), None) => write!(f, "{function}({})", self.metric),
            (Some(function), Some(count)) => write!(f, "{function}({}, {count})", self.metric),
        }
    }
}

written_as_text!(Statistic, {"type": "string", "examples": ["reward", "mean(reward, 20)"]});
