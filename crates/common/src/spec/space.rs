//! A `matrix` as it is written: the values that each variable may take, or a list of whole settings.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::matrix::MAX_JOBS;
use super::{EnvName, Scalar};
use crate::{joined, printable};

const DISTRIBUTIONS: &str = "`{uniform: [0.1, 0.3]}` or `{log_uniform: [1e-5, 1e-2]}`";

/// The settings that a sweep has, or that a search draws from.
#[derive(Clone, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Matrix {
    /// Each combination of these variables' values.
    Axes(BTreeMap<EnvName, Axis>),
    /// Whole settings.
    List(#[schemars(with = "Vec<BTreeMap<EnvName, Scalar>>")] Vec<BTreeMap<EnvName, String>>),
}

/// The values that one variable may take.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    /// Any number between these two.
    Uniform([f64; 2]),
    /// The same, with each power of ten as likely as the next.
    LogUniform([f64; 2]),
    /// A list, or a range of whole numbers such as `1..3`.
    #[serde(untagged)]
    Values(#[schemars(with = "Listed")] Vec<String>),
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
#[expect(dead_code, reason = "only its schema is used")]
enum Listed {
    List(Vec<Scalar>),
    Range(#[schemars(regex(pattern = r"^-?\d+\.\.-?\d+$"))] String),
}

impl Default for Matrix {
    fn default() -> Self {
        Self::Axes(BTreeMap::new())
    }
}

impl Matrix {
    /// Whether none was given.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Axes(axes) if axes.is_empty())
    }
}

impl Axis {
    /// The value that is `share` of the way along it, from 0 up to 1.
    pub(super) fn at(&self, share: f64) -> String {
        let between = |low: f64, high: f64| low * (1.0 - share) + high * share;
        let (value, [low, high], width) = match *self {
            Self::Values(ref all) => return all[(share * all.len() as f64) as usize].clone(),
            Self::Uniform(ends @ [low, high]) => (between(low, high), ends, high - low),
            Self::LogUniform(ends @ [low, high]) => {
                let value = between(low.ln(), high.ln()).exp();
                (value, ends, value.min(high - low))
            }
        };
        // Four digits of the range are enough, and are the same on any machine.
        let digits = (3.0 + value.abs().log10().floor() - width.log10().floor()).clamp(0.0, 16.0);
        let rounded: f64 = format!("{value:.*e}", digits as usize).parse().unwrap_or(value);
        format!("{:?}", rounded.clamp(low, high))
    }

    /// `None` if it does not look like a range.
    fn range(text: &str) -> Option<Result<Self, String>> {
        let (first, last) = text.split_once("..")?;
        let ends = [first.trim(), last.trim().trim_start_matches('=')];
        ends.iter().all(|end| end.parse::<f64>().is_ok()).then_some(())?;
        Some(match ends.map(str::parse::<i64>) {
            [Ok(first), Ok(last)] if first > last => {
                Err(format!("`{text}` is backwards, so it is empty; write `{last}..{first}`"))
            }
            [Ok(first), Ok(last)] if last.abs_diff(first) >= MAX_JOBS as u64 => {
                Err(format!("`{text}` has over {MAX_JOBS} values, which is the most; shorten it"))
            }
            [Ok(first), Ok(last)] => {
                Ok(Self::Values((first..=last).map(|it| it.to_string()).collect()))
            }
            _ => Err(format!(
                "`{text}` is not a range of whole numbers; list the values, or search {DISTRIBUTIONS}"
            )),
        })
    }

    /// `None` if it looks like neither a range nor a distribution.
    fn shorthand(text: &str) -> Option<Result<Self, String>> {
        let words = text.split(|c| "{}[](),: ".contains(c)).filter(|it| !it.is_empty());
        if let [name, ends @ ..] = &words.map(str::to_owned).collect::<Vec<_>>()[..]
            && ["uniform", "loguniform"].contains(&&*name.to_lowercase().replace(['_', '-'], ""))
            && !ends.is_empty()
            && ends.iter().all(|end| end.parse::<f64>().is_ok())
            && text.trim_end().ends_with([')', ']', '}'])
        {
            return Some(Self::distribution(name, ends));
        }
        Self::range(text.trim())
    }

    fn distribution(name: &str, ends: &[String]) -> Result<Self, String> {
        let make = match name.trim() {
            "uniform" => Self::Uniform,
            "log_uniform" => Self::LogUniform,
            other => {
                let name = printable(other, 40);
                return Err(format!("`{name}` is not a distribution; write {DISTRIBUTIONS}"));
            }
        };
        let number = |end: &String| end.trim().parse().ok().filter(|it: &f64| it.is_finite());
        let [Some(low), Some(high)] = ends.iter().map(number).collect::<Vec<_>>()[..] else {
            return Err(format!("takes two numbers, the least and the most, like {DISTRIBUTIONS}"));
        };
        match make([low, high]) {
            _ if low > high => Err(format!("is backwards; write `[{high:?}, {low:?}]`")),
            _ if low == high => Err(format!("is an empty range; widen it, or list `[{low:?}]`")),
            Self::LogUniform(_) if low <= 0.0 => {
                Err("`log_uniform` must start above zero; raise that, or use `uniform`".to_owned())
            }
            axis => Ok(axis),
        }
    }
}

impl FromStr for Axis {
    type Err = String;

    /// As a flag gives it: `a,b`, `1..3`, or `uniform(0.1,0.3)`, which may also be written as in a file.
    fn from_str(text: &str) -> Result<Self, String> {
        Self::shorthand(text).unwrap_or_else(|| split(text).map(Self::Values))
    }
}

/// Splits at each comma that is outside brackets of any kind.
fn split(list: &str) -> Result<Vec<String>, String> {
    let mut depth = 0usize;
    let values = list.split(|c| {
        match c {
            '[' | '(' | '{' => depth += 1,
            ']' | ')' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    });
    let values: Vec<_> = values.map(|it| it.trim().to_owned()).collect();
    match values.last().filter(|last| depth > 0 && last.contains(',')) {
        Some(last) => {
            Err(format!("`{last}` has an open bracket; close it, or list the values in a job file"))
        }
        None => Ok(values),
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Values(values) => f.write_str(&joined(values, ",")),
            Self::Uniform([low, high]) => write!(f, "uniform({low:?},{high:?})"),
            Self::LogUniform([low, high]) => write!(f, "log_uniform({low:?},{high:?})"),
        }
    }
}

// These are read by hand, because an untagged enum would turn `1e-3` into `0.001` on the way.
impl<'de> Deserialize<'de> for Matrix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Matrix;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("values like `{LR: [0.01, 0.001]}`, or settings like `[{LR: 0.01}]`")
            }

            fn visit_map<A: MapAccess<'de>>(self, axes: A) -> Result<Matrix, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(axes)).map(Matrix::Axes)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, settings: A) -> Result<Matrix, A::Error> {
                Deserialize::deserialize(SeqAccessDeserializer::new(settings)).map(Matrix::List)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl<'de> Deserialize<'de> for Axis {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Any;

        impl<'de> Visitor<'de> for Any {
            type Value = Axis;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "a list, like `[a, b]`, a range, like `1..3`, {DISTRIBUTIONS}")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Axis, E> {
                let other = || E::invalid_type(serde::de::Unexpected::Other("text"), &self);
                Axis::shorthand(text).ok_or_else(other)?.map_err(E::custom)
            }

            fn visit_unit<E: Error>(self) -> Result<Axis, E> {
                Ok(Axis::Values(Vec::new()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<Axis, A::Error> {
                Deserialize::deserialize(SeqAccessDeserializer::new(values)).map(Axis::Values)
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Axis, A::Error> {
                // Stored as JSON, the ends are numbers, and in a file they may be quoted.
                let fields: BTreeMap<String, serde_json::Value> =
                    Deserialize::deserialize(MapAccessDeserializer::new(fields))?;
                let [(name, ends)] = Vec::from_iter(&fields)[..] else {
                    return Err(A::Error::custom(format!(
                        "give one distribution: {DISTRIBUTIONS}"
                    )));
                };
                let ends = ends.as_array().into_iter().flatten();
                let ends = ends.map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned));
                Axis::distribution(name, &ends.collect::<Vec<_>>()).map_err(A::Error::custom)
            }
        }

        deserializer.deserialize_any(Any)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_inside_brackets_do_not_split_a_matrix_value() {
        for (list, expected) in [
            ("1e-3, 3e-4", "1e-3|3e-4"),
            ("[64,64], [128, 128],32", "[64,64]|[128, 128]|32"),
            ("(0.9,0.99),{a:[1,2],b:3},f(x,[y])", "(0.9,0.99)|{a:[1,2],b:3}|f(x,[y])"),
            ("[0,1),a),b(", "[0,1)|a)|b("),
        ] {
            assert_eq!(split(list).unwrap().join("|"), expected);
        }
        assert!(split("[64,64,[128,128]").unwrap_err().contains("open bracket"));
    }
}
