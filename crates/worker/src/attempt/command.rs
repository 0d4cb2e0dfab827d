//! Runs one of an attempt's commands to its end, and says how it ended.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::protocol::{Assignment, CHECKPOINT_VARIABLE, RankStatus, Report, Stage};
use stoker_common::{Command, Reason, printable};

use super::{Attempt, OUTPUT_TIMEOUT};
use crate::gpus::{self, Fallback, FallbackDetector};
use crate::inspect::{Place, stack};
use crate::processes::{self, Exit};
use crate::progress::{Files, Reader};
use crate::supervisor::Event;
use crate::{diagnosis, environment, lock, output, shell};

/// Slurm, and a machine that shuts down, send every process SIGTERM. A job that has died of it is
/// not to blame if the worker's own comes within this long.
const SIGNAL_TIMEOUT: Duration = Duration::from_millis(500);
const TERMINATED: i32 = 128 + signal_hook::consts::SIGTERM;

impl Attempt<'_> {
    pub(crate) fn execute(&mut self, command: &Command, stage: Stage) -> Report {
        match command {
            Command::Shell(script) => self.execute_in_shell(&["-c", script], stage),
            Command::Direct(words) => self.execute_program(words, stage),
        }
    }

    pub(crate) fn execute_in_shell(&mut self, arguments: &[&str], stage: Stage) -> Report {
        let Some(mut words) = shell::strict() else {
            let message = "the image has neither bash nor sh; only a `command` that is a list runs";
            return Report {
                exit_code: Some(127),
                ..Reason::CommandNotFound.because(message).into()
            };
        };
        words.extend(arguments.iter().map(ToString::to_string));
        self.execute_program(&words, stage)
    }

    /// Runs one program, and returns when none of its processes is left.
    fn execute_program(&mut self, words: &[String], stage: Stage) -> Report {
        if let Some(cause) = self.interruption() {
            return cause.into();
        }
        let files = (stage == Stage::Command).then(|| self.follow_files());
        let kills_before = processes::memory_kills();
        if self.gpus.is_some() {
            gpus::add_to_paths(&mut self.variables);
        }
        let (program, arguments) =
            words.split_first().map_or(("", words), |(a, b)| (a.as_str(), b));
        let folder = self.folder.as_deref();
        self.inspector.show(Place {
            folder: self.folder.clone(),
            variables: self.variables.clone(),
            sandbox: self.settings.sandbox.clone(),
            mask: self.mask.clone(),
        });
        let spawn = |variables: &_| processes::spawn(program, arguments, variables, folder);
        let started = match &self.settings.sandbox {
            Some(sandbox) => sandbox.inside(&self.variables, spawn),
            None => spawn(&self.variables),
        };
        let (first, pipe) = match started {
            Ok(started) => started,
            Err(error) => return self.could_not_start(program, &error),
        };
        if let Some(identity) = processes::identity(first) {
            self.settings.save_first_process(&identity);
        }
        let (spool, latest) = (self.supervisor.spool.clone(), self.latest.clone());
        let mask = self.mask.clone();
        let reader = (stage == Stage::Command).then(|| Reader::new(&self.assignment.judged));
        self.supervisor.observed.output_closed = false;
        spool.set_bounded(true);
        let log = output::Log::new(spool.clone(), self.assignment.build.is_some());
        let gpus = self.gpus.clone().filter(|_| stage == Stage::Command);
        self.supervisor.spawn(move |events| {
            let mut detector = gpus.map(|gpus| FallbackDetector::new(gpus, spool, events.clone()));
            let show = |bytes: &[u8]| detector.iter_mut().for_each(|it| it.feed(bytes));
            output::pump(pipe, mask, reader, log, &latest, show);
            detector.into_iter().for_each(FallbackDetector::finish);
            let _ = events.send(Event::OutputClosed);
        });
        self.supervisor.spawn(move |events| processes::reap(first, events));

        // The first of these is the cause: a job that exits with 0 because it was told to stop has
        // not finished its work.
        let grace = self.assignment.terms.grace.to_std();
        let (mut cause, exit) = loop {
            match self.next() {
                Ok(Event::AllGone(Some(exit))) => break (diagnosis::of_exit(exit), Some(exit)),
                Ok(Event::Exited(exit)) => {
                    break (
                        diagnosis::of_exit(exit),
                        self.supervisor.stop(first, grace, Some(exit)),
                    );
                }
                Ok(_) => {}
                Err(cause) => {
                    self.log_stacks(cause.reason);
                    if self.assignment.build.is_some() {
                        self.ask_why(Duration::ZERO);
                    }
                    let grace =
                        if self.supervisor.observed.is_cut_off() { Duration::ZERO } else { grace };
                    break (cause, self.supervisor.stop(first, grace, None));
                }
            }
        };
        if cause.reason == Reason::ExitCode && exit.map(Exit::code) == Some(TERMINATED) {
            let deadline = Instant::now() + SIGNAL_TIMEOUT;
            while self.interruption().is_none() && self.supervisor.next(deadline).is_some() {}
            cause = self.interruption().unwrap_or(cause);
        }
        self.supervisor.spool.set_bounded(false);
        let deadline = Instant::now() + OUTPUT_TIMEOUT;
        while !self.supervisor.observed.output_closed && self.supervisor.next(deadline).is_some() {}

        if let Some(files) = files.and_then(|files| lock(&files).take()) {
            files.finish();
        }

        let mut report = Report { exit_code: exit.map(Exit::code), ..cause.into() };
        self.diagnose(&mut report, kills_before);
        report
    }

    /// One rank reports a stall, and the others only hear that they are to stop. Any may be the cause.
    fn log_stacks(&self, reason: Reason) {
        let RankStatus { is_silent, is_idle, .. } = self.latest.renewal().rank;
        if reason == Reason::Stalled || (reason == Reason::Evicted && (is_silent || is_idle)) {
            let stacks = self.mask.hide(stack::describe());
            self.supervisor.spool.note(format_args!("this is where it is:\n{}", stacks.trim_end()));
        }
    }

    /// Gives a failure its proper name. A run on the CPU is one, however it has ended.
    fn diagnose(&mut self, report: &mut Report, kills_before: Option<u64>) {
        let tail = self.latest.take_tail();
        let is_the_cause = |fallback: &Fallback| match report.cause.reason {
            Reason::Completed => true,
            Reason::ExitCode => fallback.is_the_trainer_s,
            _ => report.cause == fallback.cause,
        };
        if let Some(fallback) = self.supervisor.observed.fallback.take().filter(is_the_cause) {
            report.cause = fallback.cause;
            report.last_lines = vec![printable(&self.mask.hide(fallback.line), Report::MAX_LINE)];
        } else if matches!(report.cause.reason, Reason::ExitCode | Reason::Stalled) {
            let evidence = diagnosis::Evidence {
                tail: &tail,
                mask: self.mask.clone(),
                gpu_fault: self.gpus.as_ref().and_then(|gpus| lock(gpus).confirm_fault()),
                launcher_s_word: if self.is_a_rank() { "process" } else { "rank" },
                has_gpus: self.gpus.is_some(),
                has_memory_kill: kills_before.is_some() && processes::memory_kills() > kills_before,
            };
            diagnosis::refine(report, evidence);
        }
    }

    /// Follows the files of metrics that the command is about to write.
    fn follow_files(&mut self) -> Arc<Mutex<Option<Files>>> {
        let Assignment { env, metrics, judged, shares_folder, .. } = self.assignment;
        let folder = self.work_folder();
        let named = metrics.iter().map(|path| (environment::expanded_path(env, path).into(), true));
        let checkpoints = env.get(CHECKPOINT_VARIABLE).map(|path| (path.into(), false));
        let roots =
            [(folder.path.clone(), *shares_folder)].into_iter().chain(checkpoints).chain(named);
        let (latest, spool) = (self.latest.clone(), self.supervisor.spool.clone());
        let sink = Box::new(move |found| match found {
            Ok(reading) => latest.absorb_from_file(reading),
            Err(note) => spool.note(note),
        });
        let files =
            Files::new(folder, roots.collect(), (!judged.is_empty(), self.mask.clone()), sink);
        let files = Arc::new(Mutex::new(Some(files)));
        let followed = files.clone();
        self.supervisor.spawn(move |_| Files::follow(&followed));
        files
    }

    fn could_not_start(&self, program: &str, error: &io::Error) -> Report {
        // The program's name is part of the private command, so it goes to the log only.
        self.supervisor.spool.note(format_args!("cannot run `{program}`: {error}"));
        let (reason, exit_code, hint) = match error.kind() {
            io::ErrorKind::NotFound => (
                Reason::CommandNotFound,
                Some(127),
                "; its first word must be one program on PATH, which the log names",
            ),
            io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory => {
                (Reason::WorkerFailed, None, "")
            }
            _ => (Reason::CommandNotFound, Some(126), ""),
        };
        let cause = reason.because(format!("could not be started: {error}{hint}"));
        Report { exit_code, ..cause.into() }
    }
}
