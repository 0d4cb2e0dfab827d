//! Jobs, times and tables as text.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::SystemTime;

use comfy_table::{Table, presets};
use indicatif::MultiProgress;
use serde::Serialize;
use stoker_common::{Duration, Job, Progress, Reason, State, Times, Timestamp};

use crate::args::Format;

/// The progress bars at the foot of the terminal, which everything else is printed above.
pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Talks. Unlike `eprintln!`, it does not panic when nobody is listening.
pub(crate) fn say(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

/// Cuts `text` to `width` columns at a space, so that no number is shown in part.
pub(crate) fn fit(text: &str, width: usize) -> String {
    if console::measure_text_width(text) <= width {
        return text.to_owned();
    }
    let cut = console::truncate_str(text, width.saturating_sub(1), "");
    format!("{} …", cut.rsplit_once(' ').map_or("", |(words, _)| words.trim_end()))
}

pub(crate) fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub(crate) fn json(value: &impl Serialize) -> io::Result<()> {
    print(serde_json::to_string(value)?)
}

/// Prints a result: as one line of JSON, or as `text` makes it.
pub(crate) fn result<T: Serialize>(
    format: Format,
    value: &T,
    text: impl FnOnce(&T) -> String,
) -> io::Result<()> {
    match format {
        Format::Json => json(value),
        Format::Text => print(text(value)),
    }
}

pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// A table with a header.
pub(crate) fn listing<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table([header.map(str::to_owned)].into_iter().chain(rows))
}

/// Names and values, leaving out the values that are absent or empty.
pub(crate) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    table(fields.into_iter().filter_map(|(name, value)| {
        Some([name.to_owned(), value.filter(|value| !value.is_empty())?])
    }))
}

pub(crate) fn text(value: impl Display) -> Option<String> {
    Some(value.to_string())
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value
        .map(|value| value.to_string())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".to_owned())
}

pub(crate) fn pairs(
    pairs: impl IntoIterator<Item = (impl Display, impl Display)>,
    separator: &str,
) -> String {
    pairs
        .into_iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect::<Vec<_>>()
        .join(separator)
}

/// The time from `start` to `end`, or to now.
pub(crate) fn span(start: Timestamp, end: Option<Timestamp>) -> Duration {
    end.unwrap_or_else(|| SystemTime::now().into()).since(start).approximate()
}

/// `in 5m`, `now` or `5m ago`.
pub(crate) fn when(time: Timestamp) -> String {
    let now = Timestamp::from(SystemTime::now());
    // Rounded, so that what was asked for as `8m` does not read back as `7m59s`.
    let half = Duration::from_millis(500);
    match (time.since(now) + half, now.since(time) + half) {
        (ahead, _) if ahead.millis() >= 1000 => format!("in {}", ahead.approximate()),
        (_, behind) if behind.millis() >= 2000 => format!("{} ago", behind.approximate()),
        _ => "now".to_owned(),
    }
}

/// Where a job's time has gone.
pub(crate) fn times(Times { queue_s, boot_s, pull_s, start_s, run_s }: Times) -> String {
    let parts = [
        ("queue", queue_s),
        ("boot", boot_s),
        ("pull", pull_s),
        ("start", start_s),
        ("run", run_s),
    ];
    let length =
        |seconds: f64| Duration::from_millis((seconds * 1000.0).round() as u64).approximate();
    parts.map(|(name, seconds)| format!("{name} {}", length(seconds))).join(", ")
}

/// `1200/5000 (24%)`, or as much of that as is known.
pub(crate) fn steps(progress: &Progress) -> Option<String> {
    Some(match (progress.step?, progress.total) {
        (step, Some(total)) if total > 0 => {
            format!("{step}/{total} ({}%)", u128::from(step) * 100 / u128::from(total))
        }
        (step, _) => format!("step {step}"),
    })
}

/// The steps and the metrics.
pub(crate) fn progress(progress: &Progress) -> String {
    format!("{} {}", steps(progress).unwrap_or_default(), pairs(&progress.metrics, " "))
        .trim()
        .to_owned()
}

/// The state, and the reason for it unless that goes without saying.
pub(crate) fn state(job: &Job) -> String {
    match job.message.as_ref().filter(|_| !matches!(job.state, State::Succeeded | State::Cancelled))
    {
        Some(message) if job.reason == Some(Reason::Stopping) => message.clone(),
        Some(message) => format!("{}: {message}", job.state),
        None => job.state.to_string(),
    }
}

/// One line on how a job ended.
pub(crate) fn outcome(job: &Job) -> String {
    let mut ending = job.state.to_string();
    if job.attempts.len() > 1 {
        ending += &format!(" on attempt {}", job.attempts.len());
    }
    if let Some(ran) =
        job.attempts.last().and_then(|last| Some(span(last.started_at?, last.finished_at)))
    {
        ending += &format!(" after {ran}");
    }
    if let Some(message) = job.message.as_ref().filter(|_| job.state == State::Failed) {
        ending += &format!(": {message}");
    }
    let details =
        [Some(ending), Some(pairs(&job.progress.metrics, " ")), job.cost.as_ref().and_then(text)];
    details.into_iter().flatten().filter(|detail| !detail.is_empty()).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_shown_whole_or_not_at_all() {
        assert_eq!(
            [15, 14, 3].map(|width| fit("a=1.25 loss=0.5", width)),
            ["a=1.25 loss=0.5", "a=1.25 …", " …"]
        );
    }
}
