//! Decides which of a job's processes get SIGTERM, and when.
//!
//! A trainer that saves on SIGTERM needs its helpers until it has. So the signal passes through
//! shells to the programs that they run, and no further. What such a program has started, and what
//! reads its output through a pipe, has its turn once that program has gone.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};

use crate::processes::descendants;

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "busybox"];
/// It would pass the signal on to its whole group. It ends with its program, so it needs none.
const TIMEOUT: &str = "timeout";
/// How long the reader of a pipe has to empty it, once nothing writes to it.
const DRAIN: Duration = Duration::from_millis(500);

pub(crate) struct Termination {
    /// The processes that were there at first, each with when its input last had a writer. Any
    /// other is a shell's own way of cleaning up, and is left alone while that shell lives.
    original: HashMap<Pid, Instant>,
    signalled: HashSet<Pid>,
    began: Instant,
}

impl Termination {
    pub(crate) fn begin(group: Pid) -> Self {
        // Held still, a shell cannot start a program between being listed and being signalled.
        let _ = process::kill_process_group(group, Signal::STOP);
        let began = Instant::now();
        let original = descendants().map(|(pid, _)| (pid, began)).collect();
        let mut termination = Self { original, signalled: HashSet::new(), began };
        termination.advance();
        let _ = process::kill_process_group(group, Signal::CONT);
        termination
    }

    /// Signals the processes whose turn has come, each only once.
    pub(crate) fn advance(&mut self) {
        let living = descendants().filter(|(_, stat)| stat.state != 'Z');
        let parents: HashMap<_, _> = living.map(|(pid, stat)| (pid, stat.ppid)).collect();
        let parent = |pid: &Pid| Pid::from_raw(parents[pid]).filter(|it| parents.contains_key(it));
        let outputs = |&pid| [1, 2].map(|it| Some((pid, pipe(pid, it)?)));
        let writers: Vec<_> = parents.keys().flat_map(outputs).flatten().collect();
        let mut due = Vec::new();
        for &pid in parents.keys().filter(|pid| !self.signalled.contains(pid)) {
            let input = pipe(pid, 0);
            let is_fed = writers.iter().any(|&(writer, pipe)| writer != pid && Some(pipe) == input);
            if runs(pid, &[TIMEOUT]) || is_fed {
                self.original.entry(pid).and_modify(|fed| *fed = Instant::now());
                continue;
            }
            let fed = self.original.get(&pid).or(parent(&pid).is_none().then_some(&self.began));
            if fed.is_some_and(|fed| input.is_none() || fed.elapsed() >= DRAIN)
                && std::iter::successors(parent(&pid), parent).take(parents.len()).all(is_a_shell)
            {
                due.push(pid);
            }
        }
        // Shells first, or one could see its program end and go on to the next.
        due.sort_by_cached_key(|&pid| !is_a_shell(pid));
        for pid in due {
            let _ = process::kill_process(pid, Signal::TERM);
            self.signalled.insert(pid);
        }
    }
}

/// What identifies a pipe, whether or not it has a name.
fn pipe(pid: Pid, number: u8) -> Option<(u64, u64)> {
    let file = fs::metadata(format!("/proc/{}/fd/{number}", pid.as_raw_pid())).ok()?;
    file.file_type().is_fifo().then(|| (file.dev(), file.ino()))
}

fn runs(pid: Pid, names: &[&str]) -> bool {
    let program = fs::read_link(format!("/proc/{}/exe", pid.as_raw_pid()));
    program.is_ok_and(|program| names.iter().any(|name| program.ends_with(name)))
}

fn is_a_shell(pid: Pid) -> bool {
    runs(pid, &SHELLS) || runs(pid, &[TIMEOUT])
}
