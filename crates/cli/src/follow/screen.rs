//! Shows followed jobs: with a bar each on a terminal, and as plain lines anywhere else.

use std::cell::{Cell, OnceCell, RefCell};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use stoker_common::{Job, State};

use super::bar::Bar;
use crate::render::{self, BARS, say};

/// Without a terminal, progress lines come this often at first, and thin out to the second.
const LINE_PACE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

/// Where the jobs' own output goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Nowhere,
    Stdout,
    Stderr,
}

pub(super) struct Screen {
    output: Output,
    /// Whether the dispatcher ends with these jobs.
    is_fleeting: bool,
    /// The names of all the jobs being followed.
    names: Vec<String>,
    /// How many of them have a bar now.
    bars: Cell<usize>,
}

impl Screen {
    pub(super) fn new(jobs: &[Job], output: Output, is_fleeting: bool) -> Self {
        let names = jobs.iter().map(render::title).collect();
        Self { output, is_fleeting, names, bars: Cell::new(0) }
    }

    pub(super) fn panel(&self, job: &Job) -> Panel<'_> {
        let title = render::title(job);
        let is_ambiguous = self.names.iter().filter(|&name| *name == title).count() > 1;
        let label =
            if is_ambiguous { format!("[{title} {}]", job.id) } else { format!("[{title}]") };
        Panel {
            screen: self,
            label,
            bar: OnceCell::new(),
            said: RefCell::default(),
            opened: Instant::now(),
            next_line: Cell::new(Instant::now()),
            failures_told: Cell::new(0),
        }
    }
}

/// One job's part of the screen.
pub(super) struct Panel<'a> {
    screen: &'a Screen,
    label: String,
    /// Made when there is something to show, and room for it on a terminal.
    bar: OnceCell<Bar>,
    /// The state and progress last put in a line.
    said: RefCell<(String, String)>,
    opened: Instant,
    next_line: Cell<Instant>,
    failures_told: Cell<usize>,
}

impl Panel<'_> {
    pub(super) fn wants_output(&self) -> bool {
        self.screen.output != Output::Nowhere
    }

    pub(super) fn update(&self, job: &Job) {
        // The sweep's own line speaks for these.
        if job.sweep.is_some() && job.attempts.is_empty() {
            return;
        }
        let state = match (job.state, job.attempts.last().and_then(|attempt| attempt.place())) {
            (State::Running, Some(node)) if job.message.is_none() => format!("running on {node}"),
            _ => render::state(job),
        };
        if BARS.is_hidden() {
            return self.update_lines(job, state);
        }
        // A bar is overwritten, and a failed attempt is worth keeping on the screen.
        for attempt in job
            .attempts
            .iter()
            .skip(self.failures_told.get())
            .filter(|attempt| attempt.finished_at.is_some())
        {
            self.say(format!(
                "attempt {} ended: {}",
                attempt.number,
                render::or_dash(attempt.message.as_ref())
            ));
            self.failures_told.set(attempt.number as usize);
        }
        // Each job that is not part of a sweep has one, because nothing else speaks for it.
        let has_room = self.screen.bars.get() < usize::from(console::Term::stderr().size().0) / 3;
        if self.bar.get().is_some() || has_room || job.sweep.is_none() {
            let new = || {
                self.screen.bars.update(|count| count + 1);
                Bar::new(&self.label)
            };
            self.bar.get_or_init(new).update(job, state);
        }
    }

    pub(super) fn preview(&self, unfinished_line: &[u8]) {
        self.bar.get().into_iter().for_each(|bar| bar.preview(unfinished_line));
    }

    fn update_lines(&self, job: &Job, state: String) {
        let (said_state, said_progress) = &mut *self.said.borrow_mut();
        if *said_state != state {
            self.say(&state);
            *said_state = state;
        }
        let progress = render::progress(job);
        let is_news =
            job.state == State::Running && progress != *said_progress && !progress.is_empty();
        if is_news && Instant::now() >= self.next_line.get() {
            self.say(format_args!("{progress}{}", render::outlook(&job.progress)));
            *said_progress = progress;
            self.next_line
                .set(Instant::now() + (self.opened.elapsed() / 10).clamp(LINE_PACE.0, LINE_PACE.1));
        }
    }

    /// Prints the job's output, naming the job on each line if there are several.
    pub(super) fn print(&self, lines: &[u8]) {
        let shares_the_bars_terminal = !BARS.is_hidden()
            && (self.screen.output == Output::Stderr || io::stdout().is_terminal());
        let mut text = Vec::with_capacity(lines.len());
        for mut line in lines.split_inclusive(|&byte| byte == b'\n') {
            if shares_the_bars_terminal {
                // The job's own bar would fight Stoker's, so only its last frame is printed.
                let frames = line.strip_suffix(b"\r\n").unwrap_or(line);
                line = &line
                    [frames.iter().rposition(|&byte| byte == b'\r').map_or(0, |last| last + 1)..];
            }
            if self.screen.names.len() > 1 && !line.is_empty() {
                text.extend([self.label.as_bytes(), b" "].concat());
            }
            match line.strip_suffix(b"\n").filter(|_| shares_the_bars_terminal) {
                // A line that is padded to the job's idea of the width would wrap.
                Some(padded) => text.extend([padded.trim_ascii_end(), b"\n"].concat()),
                None => text.extend(line),
            }
        }
        if !text.is_empty() {
            // A reader that has gone must not end the jobs.
            let _ = match self.screen.output {
                Output::Stdout => render::write(io::stdout(), &text),
                _ => render::write(io::stderr(), &text),
            };
        }
    }

    pub(super) fn finish(&self, job: &Job) {
        if let Some(bar) = self.bar.get() {
            bar.clear();
            self.screen.bars.update(|count| count - 1);
        }
        if self.wants_output() && (job.sweep.is_none() || !job.attempts.is_empty()) {
            self.say(render::outcome(job));
            let hint = job.hint.as_deref().unwrap_or_default();
            let before_retry = hint.split_once("`stoker retry").filter(|_| self.screen.is_fleeting);
            let hint = before_retry.map_or(hint, |it| it.0.trim_end_matches(". Then "));
            if !hint.is_empty() {
                self.say(format_args!("hint: {hint}"));
            }
        }
    }

    fn say(&self, line: impl std::fmt::Display) {
        say(format_args!("{} {line}", self.label));
    }
}
