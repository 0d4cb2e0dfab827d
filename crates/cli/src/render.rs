//! Jobs, times and tables as text.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use indicatif::MultiProgress;
use serde::Serialize;
use stoker_common::layout::Markup;
pub(crate) use stoker_common::layout::or_dash;
use stoker_common::{
    Bytes, Duration, GpuUse, Job, Metric, Progress, Reason, Timestamp, escaped, joined,
};

use crate::args::Format;

/// The progress bars at the foot of the terminal, which everything else is printed above.
pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

static HAS_LOST_OUTPUT: AtomicBool = AtomicBool::new(false);

/// Talks. Unlike `eprintln!`, it does not panic when nobody is listening.
pub(crate) fn say(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{}", escaped(line)));
}

/// Writes a result just as it is. A failure is said here, once, and fails the command at its end. To
/// the caller it is then as if the reader had gone.
pub(crate) fn write(mut stream: impl Write, bytes: &[u8]) -> io::Result<()> {
    BARS.suspend(|| stream.write_all(bytes).and_then(|()| stream.flush())).map_err(|error| {
        if error.kind() != io::ErrorKind::BrokenPipe && !HAS_LOST_OUTPUT.swap(true, Relaxed) {
            say(format_args!("error: cannot write the output: {error}"));
        }
        io::ErrorKind::BrokenPipe.into()
    })
}

pub(crate) fn has_lost_output() -> bool {
    HAS_LOST_OUTPUT.load(Relaxed)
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
    write(io::stdout(), (escaped(text) + "\n").as_bytes())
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
        _ => print(text(value)),
    }
}

pub(crate) fn csv<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    for row in rows {
        // A spreadsheet would run such text as a formula.
        let is_formula =
            |cell: &str| cell.starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
        writer.write_record(
            row.map(|cell| if is_formula(&cell) { format!("'{cell}") } else { cell }),
        )?;
    }
    print(
        String::from_utf8_lossy(&writer.into_inner().map_err(io::Error::other)?)
            .trim_end_matches('\n'),
    )
}

pub(crate) fn table<R: IntoIterator<Item = String>>(rows: impl IntoIterator<Item = R>) -> String {
    Markup::Plain.table(rows)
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

pub(crate) fn pairs(
    pairs: impl IntoIterator<Item = (impl Display, impl Display)>,
    separator: &str,
) -> String {
    joined(pairs.into_iter().map(|(name, value)| format!("{name}={value}")), separator)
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
    let words = |span: Duration| match (span.millis() as f64 / 86_400_000.0).round() {
        days if days > 3.0 => format!("{days}d"),
        _ => span.approximate().to_string(),
    };
    match (time.since(now) + half, now.since(time) + half) {
        (ahead, _) if ahead.millis() >= 1000 => format!("in {}", words(ahead)),
        (_, behind) if behind.millis() >= 2000 => format!("{} ago", words(behind)),
        _ => "now".to_owned(),
    }
}

/// A length of time that is given in seconds.
pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::from_seconds(seconds).approximate()
}

/// The name, with the job's own values if it is part of a sweep.
pub(crate) fn title(job: &Job) -> String {
    format!("{} {}", job.name, pairs(&*job.matrix, " ")).trim_end().to_owned()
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

pub(crate) fn headline(job: &Job, most: usize) -> String {
    let shown = job.headline(most);
    pairs(shown.iter().filter_map(|it| Some((it, Metric(it.value(&job.progress)?)))), " ")
}

/// `85% busy, 3.2Gi of 22.4Gi`, or as much of that as is known.
pub(crate) fn gpu(gpu: &GpuUse) -> String {
    let size = |bytes| Bytes(bytes).rounded();
    let memory = gpu.memory_used_bytes.zip(gpu.memory_total_bytes);
    let parts = [
        Some(
            gpu.utilization.map_or("use unknown".to_owned(), |percent| format!("{percent}% busy")),
        ),
        memory.map(|(used, total)| format!("{} of {}", size(used), size(total))),
        gpu.fault.as_ref().map(|fault| format!("fault: {fault}")),
    ];
    joined(parts.into_iter().flatten(), ", ")
}

/// The steps and the main metrics.
pub(crate) fn progress(job: &Job) -> String {
    format!("{} {}", steps(&job.progress).unwrap_or_default(), headline(job, Job::HEADLINE))
        .trim()
        .to_owned()
}

/// The time left and the GPUs' use, where they are known, each after a comma.
pub(crate) fn outlook(progress: &Progress) -> String {
    let left = progress.estimated_finish.map(|finish| format!(", done {}", when(finish)));
    let busy =
        progress.gpu.as_ref().and_then(|gpu| gpu.utilization).map(|it| format!(", GPU {it}%"));
    left.into_iter().chain(busy).collect()
}

/// The message, unless it goes without saying.
pub(crate) fn explanation(job: &Job) -> Option<&String> {
    job.message
        .as_ref()
        .filter(|_| !matches!(job.reason, Some(Reason::Completed | Reason::Cancelled)))
}

/// The state, and the reason for it unless that goes without saying.
pub(crate) fn state(job: &Job) -> String {
    match explanation(job) {
        Some(message)
            if matches!(job.reason, Some(Reason::Stopping | Reason::Pruned | Reason::Kept)) =>
        {
            message.clone()
        }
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
    if let Some(last) = job.attempts.last().filter(|last| last.started_at.is_some()) {
        ending += &format!(" after {}", last.ran(SystemTime::now().into()).approximate());
        if job.has_setup {
            ending += &format!(" (setup {})", last.setup.approximate());
        }
    }
    match explanation(job) {
        Some(message) if job.reason == Some(Reason::Pruned) => ending.clone_from(message),
        Some(message) => ending += &format!(": {message}"),
        None => {}
    }
    let details =
        [Some(ending), Some(headline(job, Job::HEADLINE)), job.cost.as_ref().and_then(text)];
    joined(details.into_iter().flatten().filter(|detail| !detail.is_empty()), "; ")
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
