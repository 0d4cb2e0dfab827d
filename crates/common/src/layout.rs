//! Tables, curves and users' text, for a terminal or as Markdown.

use std::fmt::Display;

use comfy_table::{Table, presets};

use crate::{joined, printable};

const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// How a report is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Markup {
    /// For a terminal or a log.
    Plain,
    /// For a merge request.
    Markdown,
}

impl Markup {
    /// Keeps a user's text from being read as anything else. Only in a code span does GitLab make no
    /// link, mention, emoji or quick action of it.
    pub fn quote(self, text: impl ToString) -> String {
        let text = printable(&text.to_string(), usize::MAX);
        if self == Self::Plain || text.is_empty() {
            return text;
        }
        let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
        let (fence, gap) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
        format!("{fence}{gap}{text}{gap}{fence}")
    }

    /// The first row is the header.
    pub fn table<R: IntoIterator<Item = String>>(
        self,
        rows: impl IntoIterator<Item = R>,
    ) -> String {
        let mut rows: Vec<_> = rows.into_iter().map(Vec::from_iter).collect();
        if self == Self::Markdown {
            rows.insert(1, vec!["---".to_owned(); rows[0].len()]);
            let cells = |row: &[String]| joined(row.iter().map(|it| it.replace('|', "\\|")), " | ");
            return joined(rows.iter().map(|row| format!("| {} |", cells(row))), "\n");
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).add_rows(rows);
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        table.trim_fmt()
    }
}

/// A cell of a table, which is a dash if there is nothing to put in it.
pub fn or_dash(value: Option<impl Display>) -> String {
    value
        .map(|value| value.to_string())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".to_owned())
}

/// The least and the greatest of those values that are finite.
pub fn extremes(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values
        .filter(|it| it.is_finite())
        .map(|it| (it, it))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// A block for each value, by its height within `range`. One that has diverged has none, and is marked.
pub fn sparkline(values: impl Iterator<Item = f64>, range: Option<(f64, f64)>) -> String {
    let block = |value: f64| {
        let (least, most) = range.filter(|_| value.is_finite())?;
        Some(BLOCKS[(((value - least) / (most - least) * 8.0) as usize).min(7)])
    };
    values.map(|value| block(value).unwrap_or('!')).collect()
}
