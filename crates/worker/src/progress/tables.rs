//! Metrics that libraries print apart from any bar.

use super::{Metrics, Reading, is_a_name, number};

/// More rows than any job keeps metrics.
const MAX_ROWS: usize = 256;

/// The table that the output is in the middle of.
#[derive(Default)]
pub(super) enum Tables {
    #[default]
    None,
    /// Stable-Baselines3's: rows of `| name | value |` under headings such as `rollout/`, between
    /// two lines of dashes.
    Dashed { section: String, rows: Metrics },
    /// A drawn rule has come, and the heading of Lightning's results may follow.
    Ruled,
    /// What Lightning prints after `test` and `validate`.
    Results { has_rows: bool },
}

impl Tables {
    pub(super) fn is_open(&self) -> bool {
        !matches!(self, Self::None)
    }

    pub(super) fn read(&mut self, line: &str) -> Option<Reading> {
        let is_drawn = |c: char| ('─'..='╿').contains(&c);
        let is_dashes = line.len() > 8 && line.bytes().all(|byte| byte == b'-');
        let is_rule = !line.is_empty() && line.trim_end().chars().all(is_drawn);
        let words: Vec<_> = match self {
            Self::Ruled | Self::Results { .. } => {
                line.split(|c| c == ' ' || is_drawn(c)).filter(|it| !it.is_empty()).collect()
            }
            _ => Vec::new(),
        };
        match (std::mem::take(self), words.as_slice()) {
            (Self::Dashed { rows, .. }, _) if is_dashes && !rows.is_empty() => {
                return stable_baselines(rows);
            }
            _ if is_dashes => *self = Self::Dashed { section: String::new(), rows: Vec::new() },
            (Self::Dashed { mut section, mut rows }, _) if line.starts_with("| ") => {
                let (name, value) = line[2..].trim_end_matches('|').split_once('|')?;
                if !name.starts_with(' ') {
                    section =
                        name.trim().strip_suffix('/').map_or(String::new(), |it| format!("{it}/"));
                }
                let row = number(value).filter(|_| rows.len() < MAX_ROWS);
                rows.extend(row.map(|value| (format!("{section}{}", name.trim()), value)));
                *self = Self::Dashed { section, rows };
            }
            (open @ Self::Results { has_rows: false }, _) if is_rule => *self = open,
            _ if is_rule => *self = Self::Ruled,
            (Self::Ruled, ["Test" | "Validate", "metric", ..]) => {
                *self = Self::Results { has_rows: false }
            }
            (Self::Results { .. }, [name, value, ..])
                if is_a_name(name)
                    && let Some(value) = number(value) =>
            {
                *self = Self::Results { has_rows: true };
                return Some(Reading {
                    position: None,
                    metrics: vec![((*name).to_owned(), value)],
                });
            }
            _ => return trainer(line),
        }
        None
    }
}

fn stable_baselines(mut rows: Metrics) -> Option<Reading> {
    let find = |wanted: &str| rows.iter().find(|(name, _)| name == wanted).map(|&(_, it)| it);
    let (step, reward) = (find("time/total_timesteps"), find("rollout/ep_rew_mean"));
    let is_its = rows.iter().any(|(name, _)| name.contains('/'));
    rows.retain(|(name, _)| !name.starts_with("time/") || name == "time/fps");
    rows.splice(..0, reward.map(|reward| ("reward".to_owned(), reward)));
    is_its.then(|| Reading { position: step.map(|step| (step.0 as u64, None)), metrics: rows })
}

/// Hugging Face's `{'loss': '0.70', 'epoch': '0.5'}`, whose values older versions do not quote.
fn trainer(line: &str) -> Option<Reading> {
    let (before, rest) = line.trim_end().strip_suffix('}')?.split_once("{'")?;
    let entry = |entry: &str| {
        let (name, value) = entry.split_once("': ").filter(|(name, _)| is_a_name(name))?;
        Some((name.to_owned(), number(value)?))
    };
    let mut metrics: Metrics = rest.split(", '").filter_map(entry).collect();
    let has = |end: &str| metrics.iter().any(|(name, _)| name.ends_with(end));
    // Any other dict that a script prints, such as a baseline, is not this run's.
    let is_a_log = (before.trim().is_empty() || before.trim_end().ends_with(']'))
        && (has("_runtime") || (has("loss") && has("epoch")));
    metrics.retain(|(name, _)| !name.ends_with("_runtime") && !name.ends_with("_per_second"));
    is_a_log.then_some(Reading { position: None, metrics })
}
