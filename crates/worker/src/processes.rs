//! Starts, signals and reaps the job's processes.
//!
//! The worker is a subreaper, so whatever the job starts stays below it in the process tree, even
//! after `setsid` or a double fork. When the worker has no children, nothing of the job is left.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::mpsc::Sender;
use std::{env, fs};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use stoker_common::protocol::{Assignment, JOB_VARIABLES, setting};
use stoker_common::{AttemptId, Command};

use crate::supervisor::Event;

/// How the job's first process ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// As a shell reports it.
    pub(crate) fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

/// Starts the command with both its outputs on one pipe, which keeps them in order.
pub(crate) fn spawn(assignment: &Assignment) -> io::Result<(Pid, PipeReader)> {
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    let (reader, writer) = io::pipe()?;
    let mut command = std::process::Command::new(program(&assignment.command));
    match &assignment.command {
        Command::Shell(script) => command.arg("-c").arg(script),
        Command::Direct(words) => command.args(words.iter().skip(1)),
    };
    for (name, _) in env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(setting::PREFIX.as_bytes()))
    {
        command.env_remove(name);
    }
    // On a pipe, Python would otherwise hold its output back until a buffer fills.
    command.env("PYTHONUNBUFFERED", "1").envs(&assignment.env);
    let child = command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()?;
    Ok((Pid::from_child(&child), reader))
}

pub(crate) fn program(command: &Command) -> &str {
    match command {
        Command::Shell(_) => "/bin/sh",
        Command::Direct(words) => words.first().map_or("", String::as_str),
    }
}

/// Reaps children until there are none.
pub(crate) fn reap(first: Pid, events: &Sender<Event>) {
    let mut exit = None;
    loop {
        // Looking before waiting lets the usual job, which leaves nothing behind, end in one event.
        match process::wait(if exit.is_some() { WaitOptions::NOHANG } else { WaitOptions::empty() })
        {
            Ok(Some((pid, status))) if pid == first => {
                exit = status
                    .exit_status()
                    .map(Exit::Code)
                    .or(status.terminating_signal().map(Exit::Signal));
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => drop(exit.take().map(|exit| events.send(Event::Exited(exit)))),
            Err(_) => return drop(events.send(Event::AllGone(exit))),
        }
    }
}

/// Signals every process of the job, once.
pub(crate) fn signal_all(group: Pid, signal: Signal) {
    let _ = process::kill_process_group(group, signal);
    let family: BTreeMap<_, _> =
        all().filter_map(|pid| Some((pid.as_raw_pid(), parent_and_group(pid)?))).collect();
    let me = process::getpid().as_raw_pid();
    for (&pid, &(parent, its_group)) in &family {
        let mut ancestors =
            std::iter::successors(Some(parent), |pid| Some(family.get(pid)?.0)).take(family.len());
        if its_group != group.as_raw_pid() && ancestors.any(|ancestor| ancestor == me) {
            let _ = Pid::from_raw(pid).map(|pid| process::kill_process(pid, signal));
        }
    }
}

/// Kills what a dead worker's job left running, and says whether there was any. They are known by
/// their environment, because a remembered process id may since have been given to another program.
pub(crate) fn kill_leftovers(attempt: AttemptId) -> bool {
    let [job, _, _, number] = JOB_VARIABLES;
    let marks = [format!("{job}={}", attempt.job), format!("{number}={}", attempt.number)];
    let is_marked = |pid: &Pid| {
        let environment =
            fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        marks.iter().all(|mark| {
            environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
        })
    };
    all().filter(is_marked).filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok()).count()
        > 0
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn parent_and_group(pid: Pid) -> Option<(i32, i32)> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The program's name comes first, in parentheses, and may hold anything.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(1).map(str::parse);
    Some((fields.next()?.ok()?, fields.next()?.ok()?))
}
