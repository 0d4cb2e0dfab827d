//! A claimed attempt, stage by stage: workdir, `setup`, the command, and outputs.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::gitlab::Parting;
use stoker_common::protocol::{Assignment, CACHE_VARIABLE, CHECKPOINT_VARIABLE, Report, Stage};
use stoker_common::{Cause, Command, Reason};

use crate::client::Client;
use crate::gpus::Gpus;
use crate::history::Courier;
use crate::latest::Latest;
use crate::mask::Mask;
use crate::processes::{self, Exit};
use crate::progress::Reader;
use crate::settings::Settings;
use crate::supervisor::{Event, Supervisor};
use crate::{build, diagnosis, download, lease, lock, output, outputs, stall};

/// How long output is waited for if something outside the job has got hold of its pipe.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(5);
/// Slurm, and a machine that shuts down, send every process SIGTERM. A job that has died of it is
/// not to blame if the worker's own comes within this long.
const SIGNAL_PATIENCE: Duration = Duration::from_millis(500);
const TERMINATED: i32 = 128 + signal_hook::consts::SIGTERM;

pub(crate) struct Ending {
    pub(crate) report: Report,
    pub(crate) history: Arc<Courier>,
    /// The job names outputs, and each of them has been found and stored.
    pub(crate) has_saved_all: bool,
}

pub(crate) struct Attempt<'a> {
    pub(crate) supervisor: &'a mut Supervisor,
    pub(crate) settings: &'a Settings,
    pub(crate) assignment: &'a Assignment,
    pub(crate) latest: Arc<Latest>,
    gpus: Option<Arc<Mutex<Gpus>>>,
    /// Where the workdir is, if the job has one.
    pub(crate) folder: Option<PathBuf>,
    /// What commands get on top of the worker's own.
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) mask: Mask,
    /// When the time is up, and how long it was.
    pub(crate) times_out: (Instant, stoker_common::Duration),
    /// The job's work is over, and what runs now may outlast an order to stop.
    pub(crate) is_tidying_up: bool,
}

impl<'a> Attempt<'a> {
    /// The lease counts from `claimed`.
    pub(crate) fn new(
        supervisor: &'a mut Supervisor,
        settings: &'a Settings,
        assignment: &'a Assignment,
        claimed: Instant,
    ) -> Self {
        supervisor.heard.lease_ends = Some(claimed + assignment.terms.lease.to_std());
        let has_setup =
            assignment.has_workdir || assignment.setup.is_some() || assignment.build.is_some();
        let stage = if has_setup { Stage::Setup } else { Stage::Command };
        Self {
            supervisor,
            settings,
            assignment,
            latest: Arc::new(Latest::new(stage)),
            gpus: settings.gpus.as_deref().map(|which| Arc::new(Mutex::new(Gpus::new(which)))),
            folder: assignment.has_workdir.then(|| settings.dir.join("work")),
            variables: assignment
                .env
                .clone()
                .into_iter()
                .chain(assignment.secrets.clone())
                .collect(),
            mask: Mask::new(assignment.secrets.values()),
            times_out: (Instant::now() + assignment.timeout.to_std(), assignment.timeout),
            is_tidying_up: false,
        }
    }

    /// Returns when none of the job's processes is left, and its outputs are stored.
    pub(crate) fn run(mut self) -> Ending {
        let (client, latest) = (self.supervisor.client.clone(), self.latest.clone());
        let lease = self.assignment.terms.lease.to_std();
        self.supervisor.spawn_later(move |events| lease::keep(&client, lease, &latest, events));
        let courier = Arc::new(Courier::new(self.latest.clone()));
        let (client, regular) = (self.supervisor.client.clone(), courier.clone());
        self.supervisor.spawn_later(move |_| regular.send_regularly(&client));

        let (mut report, has_saved_all) = match &self.assignment.build {
            Some(build) => build::run(&mut self, build),
            None => match self.fetch_workdir() {
                Ok(()) => {
                    let mut report = self.run_commands();
                    let has_saved_all = self.save_outputs(&mut report);
                    (report, has_saved_all)
                }
                Err(cause) => (cause.into(), false),
            },
        };
        let last = self.latest.renewal();
        (report.progress, report.timing) = (last.progress, last.timing);
        Ending { report, history: courier, has_saved_all }
    }

    fn fetch_workdir(&mut self) -> Result<(), Cause> {
        let Some(folder) = self.folder.clone() else { return Ok(()) };
        self.fetch(move |client| {
            download::tar(client, ("workdir", "the workdir"), &folder, |_, _| {})
        })
    }

    /// Runs `fetch` on a thread of its own, so that the job can be stopped meanwhile.
    pub(crate) fn fetch(
        &mut self,
        fetch: impl FnOnce(&Client) -> Result<(), Cause> + Send + 'static,
    ) -> Result<(), Cause> {
        let client = self.supervisor.client.clone();
        self.supervisor.spawn(move |events| drop(events.send(Event::Fetched(fetch(&client)))));
        loop {
            if let Event::Fetched(outcome) = self.next()? {
                return outcome;
            }
        }
    }

    /// Makes the folders that commands are promised, and begins to watch for a stall.
    pub(crate) fn get_ready(&mut self) {
        let Self { assignment, supervisor, .. } = self;
        for name in [CHECKPOINT_VARIABLE, CACHE_VARIABLE] {
            if let Some(Err(error)) = assignment.env.get(name).map(std::fs::create_dir_all) {
                supervisor.spool.note(format_args!("cannot make {name}: {error}"));
            }
        }
        let watch = stall::Watch {
            limits: assignment.stall,
            latest: self.latest.clone(),
            gpus: self.gpus.clone(),
            spool: supervisor.spool.clone(),
        };
        supervisor.spawn_later(|events| watch.keep(events));
    }

    fn run_commands(&mut self) -> Report {
        self.get_ready();
        let assignment = self.assignment;
        if let Some(setup) = &assignment.setup {
            let mut report = self.execute(setup, Stage::Setup);
            match report.cause.reason {
                Reason::Completed => {}
                Reason::ExitCode | Reason::CommandNotFound => {
                    report.cause =
                        Reason::SetupFailed.because(format!("setup {}", report.cause.message));
                    return report;
                }
                _ => return report,
            }
        }
        self.latest.enter(Stage::Command);
        self.execute(&assignment.command, Stage::Command)
    }

    /// Runs one command, and returns when none of its processes is left.
    pub(crate) fn execute(&mut self, command: &Command, stage: Stage) -> Report {
        if let Some(cause) = self.interruption() {
            return cause.into();
        }
        let kills_before = processes::memory_kills();
        let folder = self.folder.as_deref();
        let spawn = |variables: &_| processes::spawn(command, stage, variables, folder);
        let started = match &self.settings.sandbox {
            Some(sandbox) => sandbox.inside(&self.variables, spawn),
            None => spawn(&self.variables),
        };
        let (first, pipe) = match started {
            Ok(started) => started,
            Err(error) => return self.could_not_start(command, &error),
        };
        if let Some(certificate) = processes::birth_certificate(first) {
            self.settings.save_first_process(&certificate);
        }
        let (spool, latest) = (self.supervisor.spool.clone(), self.latest.clone());
        let mask = self.mask.clone();
        let reader = (stage == Stage::Command).then(|| Reader::new(&self.assignment.judged));
        self.supervisor.heard.output_closed = false;
        spool.set_bounded(true);
        self.supervisor.spawn(move |events| {
            output::pump(pipe, mask, reader, &spool, &latest);
            let _ = events.send(Event::OutputClosed);
        });
        self.supervisor.spawn(move |events| processes::reap(first, events));

        // The first of these is the cause: a job that exits with 0 because it was told to stop has
        // not finished its work.
        let grace = self.assignment.terms.grace.to_std();
        let (mut cause, exit) = loop {
            match self.next() {
                Ok(Event::AllGone(Some(exit))) => break (diagnosis::plainly(exit), Some(exit)),
                Ok(Event::Exited(exit)) => {
                    break (
                        diagnosis::plainly(exit),
                        self.supervisor.stop(first, grace, Some(exit)),
                    );
                }
                Ok(_) => {}
                Err(cause) => {
                    if self.assignment.build.is_some() {
                        self.ask_why();
                    }
                    let grace =
                        if self.supervisor.heard.is_cut_off() { Duration::ZERO } else { grace };
                    break (cause, self.supervisor.stop(first, grace, None));
                }
            }
        };
        if cause.reason == Reason::ExitCode && exit.map(Exit::code) == Some(TERMINATED) {
            let deadline = Instant::now() + SIGNAL_PATIENCE;
            while self.interruption().is_none() && self.supervisor.next(deadline).is_some() {}
            cause = self.interruption().unwrap_or(cause);
        }
        self.supervisor.spool.set_bounded(false);
        let deadline = Instant::now() + OUTPUT_PATIENCE;
        while !self.supervisor.heard.output_closed && self.supervisor.next(deadline).is_some() {}

        let mut report = Report { exit_code: exit.map(Exit::code), ..cause.into() };
        let tail = self.latest.take_tail();
        if matches!(report.cause.reason, Reason::ExitCode | Reason::Stalled) {
            let evidence = diagnosis::Evidence {
                tail: &tail,
                mask: self.mask.clone(),
                gpu_fault: self.gpus.as_ref().and_then(|gpus| lock(gpus).confirm_fault()),
                has_memory_kill: kills_before.is_some() && processes::memory_kills() > kills_before,
            };
            diagnosis::refine(&mut report, evidence);
        }
        report
    }

    /// The next event, unless there is a reason to end the job.
    fn next(&mut self) -> Result<Event, Cause> {
        loop {
            if let Some(cause) = self.interruption() {
                return Err(cause);
            }
            let lease_ends = self.supervisor.heard.lease_ends.unwrap_or(self.times_out.0);
            if let Some(event) = self.supervisor.next(self.times_out.0.min(lease_ends)) {
                return Ok(event);
            }
        }
    }

    fn interruption(&self) -> Option<Cause> {
        let (heard, now) = (&self.supervisor.heard, Instant::now());
        let ((times_out, timeout), terms) = (self.times_out, self.assignment.terms);
        let must_stop = match self.is_tidying_up {
            true => matches!(heard.parting, Some(Parting::TimedOut | Parting::Abandoned)),
            false => heard.told_to_stop,
        };
        Some(if must_stop || heard.unwanted {
            Reason::Evicted.because("the worker was told to stop")
        } else if let Some(silence) = heard.stalled.filter(|_| !self.is_tidying_up) {
            Reason::Stalled.because(format!("was silent and idle for {silence}"))
        } else if now >= times_out {
            Reason::Timeout.because(format!("ran for longer than its timeout of {timeout}"))
        } else if heard.lease_ends.is_some_and(|end| now >= end) {
            let lease = terms.lease;
            Reason::LeaseExpired
                .because(format!("the worker could not reach the dispatcher for {lease}"))
        } else {
            return None;
        })
    }

    /// A signal does not say why the job is being stopped.
    pub(crate) fn ask_why(&mut self) {
        let Supervisor { client, heard, .. } = self.supervisor;
        if heard.told_to_stop
            && let Ok(reply) = client.renew(&self.latest.renewal(), OUTPUT_PATIENCE)
        {
            heard.note(reply);
        }
    }

    fn could_not_start(&self, command: &Command, error: &io::Error) -> Report {
        // The program's name is part of the private command, so it goes to the log only.
        let program = processes::program(command);
        self.supervisor.spool.note(format_args!("cannot run `{program}`: {error}"));
        let (reason, exit_code, hint) = match (error.kind(), command) {
            (io::ErrorKind::NotFound, Command::Shell(_)) => (
                Reason::CommandNotFound,
                Some(127),
                "; the image has no /bin/sh, so give it as a list",
            ),
            (io::ErrorKind::NotFound, _) => (
                Reason::CommandNotFound,
                Some(127),
                "; its first word must be one program on PATH, which the log names",
            ),
            (io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory, _) => {
                (Reason::WorkerFailed, None, "")
            }
            _ => (Reason::CommandNotFound, Some(126), ""),
        };
        let cause = reason.because(format!("could not be started: {error}{hint}"));
        Report { exit_code, ..cause.into() }
    }

    /// Returns whether there are some, and none is missing.
    fn save_outputs(&mut self, report: &mut Report) -> bool {
        let has_completed = report.cause.reason == Reason::Completed;
        if self.assignment.outputs.is_empty() || report.cause.reason == Reason::LeaseExpired {
            return false;
        }
        self.latest.enter(Stage::Saving);
        self.ask_why();
        // The job that it gives way to is waiting, and it will have another chance.
        if !has_completed && self.supervisor.heard.resumes {
            return false;
        }
        let folder = self.folder.as_deref().unwrap_or(Path::new("."));
        let saved = outputs::save(self.supervisor, self.assignment, folder);
        report.outputs = saved.outputs;
        let Some(why) = saved.failure else { return !saved.has_gaps };
        let which = if saved.outputs.is_some() { "some of its outputs" } else { "its outputs" };
        note_loss(report, which, &why);
        false
    }
}

/// Files that cannot be stored fail a job that has not failed already.
pub(crate) fn note_loss(report: &mut Report, which: &str, why: &str) {
    let Cause { reason, message } = &report.cause;
    report.cause = match reason {
        Reason::Completed => Reason::OutputsFailed
            .because(format!("the command succeeded, but {which} could not be stored: {why}")),
        _ => reason.because(format!("{message}; {which} could not be stored: {why}")),
    };
}
