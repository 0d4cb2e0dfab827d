//! Writes a job's GitLab log: why it waits, boot and pull, each attempt's output, and the result.

use std::fmt::Display;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use stoker_common::api::{Comparison, Refusal};
use stoker_common::gitlab::{section_end, section_start};
use stoker_common::layout::Markup;
use stoker_common::{
    Attempt, AttemptId, Bytes, Duration, Job, Reason, State, Timestamp, printable,
};

use super::AcceptedJob;
use super::trace::Trace;
use super::translate::with_variables;
use crate::storage::logs::Logs;
use crate::storage::refusal;

/// A reason for waiting that only changes its words is repeated no sooner than this.
const REPEAT: Duration = Duration::minutes(1);
const SIGN_OF_LIFE: Duration = Duration::minutes(15);
const MOST_REASONS: u32 = 100;
/// How much of the end of a log that is too long is kept. As much again is for Stoker's own text.
const TAIL: u64 = 256 * 1024;

/// How far the writing has got. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct TraceState {
    /// How many attempts have been told to their end.
    told: usize,
    /// How much of the next one's log has been shown, once it has started.
    shown: Option<u64>,
    /// The section that is open, and how many there have been.
    section: Option<String>,
    sections: u32,
    /// The last reason for waiting, when it was given, and how many have been.
    reason: Option<(Reason, String, Timestamp)>,
    reasons: u32,
    /// The log has reached its limit.
    is_cut: bool,
}

pub(super) struct TraceWriter<'a> {
    pub(super) state: &'a mut TraceState,
    pub(super) trace: &'a mut Trace,
    pub(super) accepted: &'a AcceptedJob,
}

impl TraceWriter<'_> {
    pub(super) fn line(&mut self, text: impl Display) {
        self.coloured("", text);
    }

    pub(super) fn warning(&mut self, text: impl Display) {
        self.coloured("\x1b[0;33m", format_args!("WARNING: {text}"));
    }

    pub(super) fn error(&mut self, text: impl Display) {
        self.coloured("\x1b[31;1m", format_args!("ERROR: {text}"));
    }

    fn coloured(&mut self, colour: &str, text: impl Display) {
        let (text, reset) = (self.tame(text), if colour.is_empty() { "" } else { "\x1b[0m" });
        self.trace.say(&format!("{colour}{text}{reset}\n"));
    }

    fn tame(&self, text: impl Display) -> String {
        printable(&self.accepted.hide(&text.to_string()), 2000)
    }

    /// Opens a section, unless one of that kind is open.
    pub(super) fn section(
        &mut self,
        kind: &str,
        title: impl Display,
        is_folded: bool,
        at: Timestamp,
    ) {
        let name = |count| format!("stoker_{kind}_{count}");
        if self.state.section != Some(name(self.state.sections)) {
            self.close(at);
            self.state.sections += 1;
            let name = name(self.state.sections);
            self.trace.say(&section_start(&name, self.tame(title), is_folded, at));
            self.state.section = Some(name);
        }
    }

    pub(super) fn close(&mut self, at: Timestamp) {
        if let Some(name) = self.state.section.take() {
            self.trace.say(&section_end(&name, at));
        }
    }

    pub(super) fn begin(&mut self, job: &Job, uses_images: bool) {
        let Job { id, project, pool, route, .. } = job;
        let why = &route.message;
        self.line(format_args!("Job {id} of project {project}, in pool {pool} ({why})"));
        if let Some(origin) = &job.gitlab {
            self.line(format_args!("Commit {} of {}", origin.commit, origin.r#ref));
        }
        match &job.image {
            Some(image) if uses_images => self.line(format_args!("Image {image}")),
            _ => self.line("It runs on the dispatcher's own machine, and images are not used"),
        }
        job.image_warning.iter().for_each(|warning| self.warning(warning));
    }

    /// Adds all that has happened since the last call.
    pub(super) async fn catch_up(
        &mut self,
        job: &Job,
        logs: &Logs,
        limit: Bytes,
    ) -> Result<(), Refusal> {
        while let Some(attempt) = job.attempts.get(self.state.told) {
            if self.state.shown.is_none() {
                self.placed(job, attempt);
                let Some(at) = attempt.started_at.or(attempt.finished_at) else {
                    self.why_it_waits(job);
                    return Ok(());
                };
                self.close(at);
                self.state.shown = Some(0);
            }
            let id = AttemptId::new(job.id, attempt.number);
            let is_last = job.state.is_final() && attempt.number as usize == job.attempts.len();
            let length = logs.length(id).await.map_err(refusal)?;
            self.output(id, length, is_last, limit);
            if attempt.finished_at.is_none() {
                self.sign_of_life(job);
                return Ok(());
            }
            if let lost @ 1.. = attempt.log_bytes.saturating_sub(length) {
                self.warning(format_args!("the last {lost} bytes of output could not be stored"));
            }
            if !is_last {
                let why = attempt.message.as_deref().unwrap_or_default();
                self.warning(format_args!(
                    "attempt {} has ended, and another is to follow: {why}",
                    attempt.number
                ));
            }
            (self.state.told, self.state.shown) = (self.state.told + 1, None);
        }
        if let Some(at) = job.finished_at {
            self.close(at);
            return Ok(());
        }
        let (now, pool) = (SystemTime::now().into(), &job.pool);
        match job.reason {
            Some(Reason::NodeBooting) => self.section("boot", "Booting a node", true, now),
            Some(Reason::BuildingPackages) => {
                self.section("packages", "Building its packages", false, now);
            }
            _ => self.section("queue", format_args!("Waiting for room in {pool}"), false, now),
        }
        self.why_it_waits(job);
        Ok(())
    }

    fn placed(&mut self, job: &Job, attempt: &Attempt) {
        let node = attempt.node.as_deref().unwrap_or("a node");
        let (kind, title) = match &job.image {
            Some(image) if attempt.pulled_at != Some(attempt.placed_at) => {
                ("pull", format!("Pulling {image} on {node}"))
            }
            _ => ("start", format!("Starting on {node}")),
        };
        let before = self.state.sections;
        self.section(kind, title, true, attempt.placed_at);
        if self.state.sections != before {
            self.line(format_args!("It has {} in {}", attempt.resources, attempt.pool));
        }
    }

    fn why_it_waits(&mut self, job: &Job) {
        let Some((reason, message)) = job.reason.zip(job.message.clone()) else { return };
        let now = Timestamp::from(SystemTime::now());
        let is_news = self.state.reason.as_ref().is_none_or(|(last, words, at)| {
            *words != message
                && (*last != reason || reason == Reason::Launching || now.since(*at) >= REPEAT)
        });
        if is_news && self.state.reasons < MOST_REASONS {
            self.line(format_args!("[{}] {message}", now.since(self.accepted.at).approximate()));
            (self.state.reason, self.state.reasons) =
                (Some((reason, message, now)), self.state.reasons + 1);
        }
    }

    /// Stands in for the output that a full log has no room for.
    fn sign_of_life(&mut self, job: &Job) {
        let now = Timestamp::from(SystemTime::now());
        let is_due =
            self.state.reason.as_ref().is_none_or(|(.., at)| now.since(*at) >= SIGN_OF_LIFE);
        if self.state.is_cut && is_due && self.state.reasons < MOST_REASONS {
            let step =
                job.progress.step.map(|step| format!(", at step {step}")).unwrap_or_default();
            let waited = now.since(self.accepted.at).approximate();
            self.line(format_args!("[{waited}] still running{step}"));
            self.state.reason = Some((Reason::Unknown, String::new(), now));
            self.state.reasons += 1;
        }
    }

    /// GitLab fails a job whose log is over its limit, so the middle of a long one is left out.
    fn output(&mut self, attempt: AttemptId, length: u64, is_last: bool, limit: Bytes) {
        let (shown, tail) = (self.state.shown.unwrap_or(0), TAIL.min(limit.0 / 4));
        let room = match self.state.is_cut {
            true => 0,
            false => (limit.0 - 2 * tail).saturating_sub(self.trace.length()),
        };
        let end = length.min(shown + room).max(shown);
        self.trace.show(attempt.number, shown, end);
        self.state.shown = Some(end);
        if end < length && !std::mem::replace(&mut self.state.is_cut, true) {
            self.warning(format_args!(
                "the log is near `gitlab.max_log` ({limit}). The job goes on, and the end of its \
                 output will follow. `stoker logs {}` has all of it",
                attempt.job
            ));
        }
        if is_last {
            self.trace.show(attempt.number, end.max(length.saturating_sub(tail)), length);
        }
    }

    pub(super) fn summary(&mut self, job: &Job, comparison: Option<&Comparison>) {
        let now = SystemTime::now().into();
        self.section("summary", "Summary", false, now);
        self.line(format_args!("time     {}", job.times));
        job.cost.iter().for_each(|cost| self.line(format_args!("cost     {cost}")));
        for (name, value) in job.progress.metrics.iter().chain(&job.progress.statistics) {
            self.line(format_args!("metric   {name} = {value}"));
        }
        match comparison {
            Some(it) => {
                format!("\n{}", it.render(Markup::Plain)).lines().for_each(|it| self.line(it))
            }
            None => {
                job.gates.iter().for_each(|result| self.line(format_args!("gate     {result}")))
            }
        }
        self.close(now);
        if let Some(hint) = job.hint.as_ref().filter(|_| job.state != State::Succeeded) {
            self.line(format_args!("Hint: {}", with_variables(hint)));
        }
    }

    /// The last line.
    pub(super) fn end(&mut self, failure: Option<&str>) {
        match failure {
            Some(why) => self.error(format_args!("Job failed: {why}")),
            None => self.coloured("\x1b[32;1m", "Job succeeded"),
        }
    }
}
