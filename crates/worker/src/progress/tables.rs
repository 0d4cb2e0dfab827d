//! Metrics that libraries print apart from any bar.

use stoker_common::Doubt;

use super::syntax::{self, Format};
use super::{Metrics, Reading, Source};

/// More rows than any library prints.
const MAX_ROWS: usize = 4096;

/// The table that the output is in the middle of.
#[derive(Default)]
pub(super) enum Tables {
    #[default]
    None,
    /// Stable-Baselines3's: rows of `| name | value |` under headings such as `rollout/`, between
    /// two lines of dashes.
    Dashed { section: String, rows: Metrics },
    /// What Lightning prints after `test` and `validate`: each loader's number and its column.
    Results { loaders: Vec<(u32, usize)>, has_rows: bool },
    /// The rows under Hugging Face's `***** eval metrics *****`.
    Starred,
}

impl Tables {
    pub(super) fn is_open(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// `None` for a line that is no part of a table.
    pub(super) fn read(&mut self, line: &str) -> Option<Reading> {
        let text = line.trim();
        let is_dashes = text.len() > 8 && text.bytes().all(|byte| byte == b'-');
        let is_rule = || text.chars().all(|c| is_drawn(c) || "-+".contains(c));
        let mut metrics = Metrics::new();
        *self = match std::mem::take(self) {
            Self::Results { has_rows: true, .. } if is_rule() => Self::None,
            open @ Self::Results { .. } if is_rule() => open,
            Self::Results { loaders, .. } if let Some(row) = results_row(line, &loaders) => {
                metrics = row;
                Self::Results { loaders, has_rows: true }
            }
            _ if let Some(loaders) = results_heading(line) => {
                Self::Results { loaders, has_rows: false }
            }
            Self::Dashed { rows, .. } if is_dashes && !rows.is_empty() => {
                return stable_baselines(rows);
            }
            _ if is_dashes => Self::Dashed { section: String::new(), rows: Vec::new() },
            Self::Dashed { mut section, mut rows }
                if text.ends_with('|') && rows.len() < MAX_ROWS =>
            {
                // A logger's prefix may have ended with the row's first bar.
                let row = line.strip_prefix("| ").unwrap_or(line).trim_end();
                let (name, value) = row.trim_end_matches('|').split_once('|')?;
                if !name.starts_with(' ') {
                    section =
                        name.trim().strip_suffix('/').map_or(String::new(), |it| format!("{it}/"));
                }
                if !value.trim().is_empty() {
                    let value = syntax::number(value, Format::Significant(3));
                    rows.push((format!("{section}{}", name.trim()), value));
                }
                Self::Dashed { section, rows }
            }
            _ if text.starts_with("***** ") && text.ends_with(" metrics *****") => Self::Starred,
            Self::Starred if line.starts_with("  ") && line.contains(" = ") => {
                metrics = syntax::metrics(line, Format::Decimals(4));
                Self::Starred
            }
            _ => trainer(text).map(|log| metrics = log).map(|()| Self::None)?,
        };
        Some(Reading::of(Source::Library, metrics))
    }
}

fn is_drawn(c: char) -> bool {
    ('─'..='╿').contains(&c) || c == '|'
}

/// The texts that rules or several spaces keep apart, each with the column of its middle.
fn cells(line: &str) -> Vec<(String, usize)> {
    let (spaced, mut column) = (line.replace(is_drawn, "\0").replace("  ", "\0\0"), 0);
    let cell = |text: &str| {
        let width = text.chars().count();
        column += width + 1;
        (!text.trim().is_empty()).then(|| (text.trim().to_owned(), column - width / 2))
    };
    spaced.split('\0').filter_map(cell).collect()
}

fn results_heading(line: &str) -> Option<Vec<(u32, usize)>> {
    let cells = line.contains("DataLoader ").then(|| cells(line))?;
    let (_, loaders) = cells.split_first().filter(|((first, _), _)| first.ends_with(" metric"))?;
    let loader =
        |(text, at): &(String, usize)| Some((text.strip_prefix("DataLoader ")?.parse().ok()?, *at));
    loaders.iter().map(loader).collect()
}

/// The names are those that Lightning logs.
fn results_row(line: &str, loaders: &[(u32, usize)]) -> Option<Metrics> {
    let cells = cells(line);
    let ((name, _), values) = cells.split_first().filter(|(_, values)| !values.is_empty())?;
    let is_alone = values.len() == 1 && !matches!(loaders, [(1.., _)]);
    let metric = |(text, at): &(String, usize)| {
        let (loader, _) = loaders.iter().min_by_key(|(_, column)| column.abs_diff(*at))?;
        let name = if is_alone { name.clone() } else { format!("{name}/dataloader_idx_{loader}") };
        Some((name, syntax::number(text, Format::Exact)))
    };
    values.iter().map(metric).collect()
}

fn stable_baselines(rows: Metrics) -> Option<Reading> {
    let step = rows.iter().find(|(name, _)| name == "time/total_timesteps");
    let step = step.map(|(_, value)| value.number.0 as u64);
    let is_its = rows.iter().any(|(name, _)| name.contains('/'));
    is_its.then(|| Reading { step, ..Reading::of(Source::Library, rows) })
}

/// Hugging Face's `{'loss': '0.70', 'epoch': '0.5'}`, whose values older versions do not quote.
fn trainer(line: &str) -> Option<Metrics> {
    let is_a_dict = line.starts_with("{'") && line.ends_with('}');
    let mut metrics = is_a_dict.then(|| syntax::metrics(line, Format::Trainer))?;
    // Those versions round the loss alone.
    for (_, loss) in
        metrics.iter_mut().filter(|(name, it)| name == "loss" && it.number.0.is_finite())
    {
        loss.doubt.get_or_insert(Doubt::Rounded(0.000_05));
    }
    let has = |end: &str| metrics.iter().any(|(name, _)| name.ends_with(end));
    // Any other dict that a script prints, such as a baseline, is not this run's log.
    (has("_runtime") || (has("loss") && has("epoch"))).then_some(metrics)
}
