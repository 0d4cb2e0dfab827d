//! One job's line at the foot of a terminal: a bar once it reports a total, and a spinner before.

use std::cell::RefCell;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use stoker_common::{Job, State, escaped};

use crate::render::{self, BARS};

const SPINNER: &str = "{prefix:.bold} {spinner:.cyan} {msg}";
const BAR: &str = "{prefix:.bold} {bar:16.cyan/dim} {percent:>3}% {pos}/{len} eta {eta} {msg}";
/// The columns that each template takes besides its prefix, its counts and its message.
const SPINNER_WIDTH: usize = 6;
const BAR_WIDTH: usize = 36;

pub(super) struct Bar {
    bar: ProgressBar,
    /// What Stoker has to say, and the unfinished line that the job has written.
    texts: RefCell<(String, String)>,
}

impl Bar {
    pub(super) fn new(label: &str) -> Self {
        Self::placed(label, |bar| BARS.add(bar))
    }

    /// Above all the others.
    pub(super) fn heading(label: &str) -> Self {
        Self::placed(label, |bar| BARS.insert(0, bar))
    }

    fn placed(label: &str, place: impl FnOnce(ProgressBar) -> ProgressBar) -> Self {
        // A long label keeps its end, which is where a sweep's jobs differ most.
        let (length, most) =
            (label.chars().count(), usize::from(console::Term::stderr().size().1) / 3);
        let label = match length.checked_sub(most.max(24)) {
            Some(excess @ 1..) => "[…".chars().chain(label.chars().skip(excess + 2)).collect(),
            _ => label.to_owned(),
        };
        let bar = ProgressBar::no_length().with_style(style(SPINNER)).with_prefix(label);
        let bar = place(bar.with_finish(ProgressFinish::AndClear));
        bar.enable_steady_tick(Duration::from_millis(120));
        Self { bar, texts: RefCell::default() }
    }

    pub(super) fn update(&self, job: &Job, state: String) {
        let is_working = job.state == State::Running && job.reason.is_none();
        self.texts.borrow_mut().0 = match job.progress.step.zip(job.progress.total) {
            Some((step, total)) if is_working => {
                self.bar.set_position(step);
                if self.bar.length().is_none() {
                    self.bar.set_style(style(BAR));
                    self.bar.reset_eta();
                }
                self.bar.set_length(total);
                let busy = job.progress.gpu.as_ref().and_then(|gpu| gpu.utilization);
                let busy = busy.map(|percent| format!("GPU {percent}% ")).unwrap_or_default();
                busy + &render::headline(job, Job::HEADLINE)
            }
            _ => {
                self.bar.unset_length();
                self.bar.set_style(style(SPINNER));
                if is_working {
                    format!("{state} {}{}", render::progress(job), render::outlook(&job.progress))
                } else {
                    state
                }
            }
        };
        self.draw();
    }

    pub(super) fn say(&self, text: String) {
        self.texts.borrow_mut().0 = text;
        self.draw();
    }

    /// Shows a bar that the job draws itself, as tqdm does, unless Stoker has one of its own.
    pub(super) fn preview(&self, frame: &[u8]) {
        let frame = String::from_utf8_lossy(frame);
        self.texts.borrow_mut().1 = console::strip_ansi_codes(&frame).replace(char::is_control, "");
        self.draw();
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }

    fn draw(&self) {
        let (own, frame) = &*self.texts.borrow();
        let (text, taken) = match self.bar.length() {
            Some(total) => (own, BAR_WIDTH + 2 * total.to_string().len()),
            None if frame.trim().is_empty() => (own, SPINNER_WIDTH),
            None => (frame, SPINNER_WIDTH),
        };
        let columns = usize::from(console::Term::stderr().size().1);
        let room = columns.saturating_sub(taken + console::measure_text_width(&self.bar.prefix()));
        self.bar.set_message(render::fit(&escaped(text), room));
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("━╸─")
}
