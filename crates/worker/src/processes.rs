//! Starts, signals and reaps the job's processes.
//!
//! The worker is a subreaper, so whatever the job starts stays below it in the process tree, even
//! after `setsid` or a double fork. When it has no children but visitors', nothing of the job is left.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, PipeReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use std::{env, fs};

use procfs_core::process::{Io, Stat};
use procfs_core::{FromRead, LoadAverage};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use stoker_common::AttemptId;
use stoker_common::protocol::{ATTEMPT_VARIABLE, JOB_ID_VARIABLE, RANK_VARIABLE, setting};

use crate::lock;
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

/// The helpers of visitors. They and all below them are no part of the job.
static APART: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// When the last of them ended.
static LAST_VISIT: Mutex<Option<Instant>> = Mutex::new(None);

/// Whether a visitor may have been at work within that time.
pub(crate) fn was_visited_within(time: Duration) -> bool {
    !lock(&APART).is_empty() || lock(&LAST_VISIT).is_some_and(|it| it.elapsed() < time)
}

pub(crate) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    Ok(())
}

/// A program with the job's variables and folder.
pub(crate) fn command(
    program: &str,
    variables: &BTreeMap<String, String>,
    folder: Option<&Path>,
) -> Command {
    let mut command = Command::new(program);
    if let Some(folder) = folder {
        command.current_dir(folder).env("PWD", folder);
    }
    for (name, _) in env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(setting::PREFIX.as_bytes()))
    {
        command.env_remove(name);
    }
    // With this, Lightning and JAX take each of Slurm's tasks for one process on one GPU.
    if variables.contains_key(RANK_VARIABLE) {
        command.env_remove("SLURM_NTASKS");
    }
    // Or Python would hold its output back until a buffer fills.
    command.env("PYTHONUNBUFFERED", "1").envs(variables);
    command
}

/// Starts a program with both its outputs on one pipe, which keeps them in order.
pub(crate) fn spawn(
    program: &str,
    arguments: &[String],
    variables: &BTreeMap<String, String>,
    folder: Option<&Path>,
) -> io::Result<(Pid, PipeReader)> {
    adopt_orphans()?;
    let (reader, writer) = io::pipe()?;
    let child = command(program, variables, folder)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()?;
    Ok((Pid::from_child(&child), reader))
}

pub(crate) fn spawn_apart(command: &mut Command) -> io::Result<Child> {
    let mut apart = lock(&APART);
    command.spawn().inspect(|child| _ = apart.insert(child.id() as i32))
}

/// The thread that reaps the job may take its exit status.
pub(crate) fn wait_apart(mut child: Child) {
    let _ = child.wait();
    *lock(&LAST_VISIT) = Some(Instant::now());
    lock(&APART).remove(&(child.id() as i32));
}

/// Reaps children until none of the job's is left.
pub(crate) fn reap(first: Pid, events: &Sender<Event>) {
    let (mut exit, has_no_visitor) = (wait_for(first), || lock(&APART).is_empty());
    // Looking before waiting lets the usual job, which leaves nothing behind, end in one event.
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) if has_no_visitor() || descendants().next().is_some() => {
                exit.take().map(|exit| events.send(Event::Exited(exit)));
                let _ = process::wait(WaitOptions::empty());
            }
            _ => return drop(events.send(Event::AllGone(exit))),
        }
    }
}

/// Reaps children until that one has ended.
pub(crate) fn wait_for(child: Pid) -> Option<Exit> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                let signal = status.terminating_signal().map(Exit::Signal);
                return status.exit_status().map(Exit::Code).or(signal);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return None,
        }
    }
}

/// Kills and reaps everything below this process.
pub(crate) fn end_all() {
    loop {
        descendants().for_each(|(pid, _)| _ = process::kill_process(pid, Signal::KILL));
        match process::wait(WaitOptions::NOHANG) {
            Ok(None) => std::thread::sleep(Duration::from_millis(10)),
            Err(Errno::CHILD) => return,
            _ => {}
        }
    }
}

/// Kills every process of the job.
pub(crate) fn kill_all(group: Pid) {
    let _ = process::kill_process_group(group, Signal::KILL);
    for (pid, _) in descendants() {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}

/// The processor time that the job's processes have used, in hundredths of a second, and the bytes
/// that they have written.
pub(crate) fn work_done() -> [u64; 2] {
    descendants().fold([0; 2], |[ticks, bytes], (pid, stat)| {
        let of_children = (stat.cutime + stat.cstime).unsigned_abs();
        let written =
            Io::from_file(format!("/proc/{}/io", pid.as_raw_pid())).map_or(0, |it| it.wchar);
        [ticks + stat.utime + stat.stime + of_children, bytes + written]
    })
}

/// The id that the kernel has given out last, to any program.
pub(crate) fn newest() -> Option<Pid> {
    Pid::from_raw(LoadAverage::from_file("/proc/loadavg").ok()?.latest_pid.try_into().ok()?)
}

/// Whether one of the job's processes has a library of this name in its memory.
pub(crate) fn has_loaded(library: &str) -> bool {
    descendants().any(|(pid, _)| {
        let maps = fs::read(format!("/proc/{}/maps", pid.as_raw_pid())).unwrap_or_default();
        memchr::memmem::find(&maps, library.as_bytes()).is_some()
    })
}

pub(crate) fn descendants() -> impl Iterator<Item = (Pid, Stat)> {
    let family: Vec<_> = all().filter_map(|pid| Some((pid, stat(pid)?))).collect();
    let parents: BTreeMap<_, _> =
        family.iter().map(|(pid, stat)| (pid.as_raw_pid(), stat.ppid)).collect();
    let (me, apart) = (process::getpid().as_raw_pid(), lock(&APART).clone());
    family.into_iter().filter(move |(_, stat)| {
        let line = std::iter::successors(Some(stat.pid), |pid| parents.get(pid).copied());
        let line = line.take(parents.len() + 1).take_while(|pid| !apart.contains(pid));
        line.skip(1).any(|ancestor| ancestor == me)
    })
}

/// How many processes the kernel has killed for want of memory in this worker's control group.
pub(crate) fn memory_kills() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let count = |(root, file, marker): (&str, &str, &str)| {
        let path = groups.lines().find_map(|line| Some(line.split_once(marker)?.1))?;
        // In a container, its own group is often what is mounted at the root.
        let read = |path| fs::read_to_string(format!("/sys/fs/cgroup{root}{path}/{file}"));
        let counters = read(path).or_else(|_| read("")).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    [("/memory", "memory.oom_control", ":memory:"), ("", "memory.events", "0::")]
        .into_iter()
        .find_map(count)
}

/// Names a process across restarts: its id alone may since have been given to another program.
pub(crate) fn identity(pid: Pid) -> Option<String> {
    Some(format!("{} {} {}", pid.as_raw_pid(), stat(pid)?.starttime, boot()))
}

/// Kills what a dead worker's job left running, and says whether there was any. A process is known
/// by its group or by its environment, because a job can change either.
pub(crate) fn kill_leftovers(attempt: AttemptId, first_process: Option<&str>) -> bool {
    let group = first_process.and_then(|saved| {
        let pid = Pid::from_raw(saved.split(' ').next()?.parse().ok()?)?;
        // An id is not given out again while a group has it, even one whose leader has gone.
        let is_ours = identity(pid).map_or(saved.ends_with(&boot()), |found| found == saved);
        is_ours.then_some(pid.as_raw_pid())
    });
    let AttemptId { job, number, rank } = attempt;
    let marks = [format!("{JOB_ID_VARIABLE}={job}"), format!("{ATTEMPT_VARIABLE}={number}")];
    let rank_mark = format!("{RANK_VARIABLE}=");
    let is_marked = |pid: Pid| {
        let environment =
            fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        let variables = || environment.split(|&byte| byte == 0);
        let mut ranks = variables().filter_map(|it| it.strip_prefix(rank_mark.as_bytes()));
        marks.iter().all(|mark| variables().any(|variable| variable == mark.as_bytes()))
            && ranks.all(|it| it == rank.to_string().as_bytes())
    };
    let is_leftover = |&pid: &Pid| {
        stat(pid)
            .is_some_and(|stat| stat.state != 'Z' && (Some(stat.pgrp) == group || is_marked(pid)))
    };
    all()
        .filter(is_leftover)
        .filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok())
        .count()
        > 0
}

fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{}/stat", pid.as_raw_pid())).ok()
}
