//! Says where each of the job's Python processes is.
//!
//! py-spy reads their memory, and neither stops nor signals them. That is done in the worker's own
//! process, because many kernels allow it only to an ancestor.

use std::fmt::Write;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use stoker_common::{escaped, joined};

use crate::processes;

/// A process that is stuck in a driver can keep its reader stuck too.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A stack that is changing may be read torn.
const TRIES: usize = 3;
const MAX_FRAMES: usize = 100;

/// Processes that are at the same place, as a loader's workers often are, are given together.
pub(crate) fn describe() -> String {
    let (sender, answers) = mpsc::channel();
    let (mut pythons, mut others) = (0, Vec::new());
    for (pid, stat) in processes::descendants().filter(|(_, stat)| stat.state != 'Z') {
        let (pid, sender) = (pid.as_raw_pid(), sender.clone());
        if is_python(pid) {
            pythons += 1;
            let _ = thread::Builder::new().spawn(move || sender.send((pid, read(pid))));
        } else {
            others.push(format!("{pid} ({})", stat.comm));
        }
    }
    drop(sender);
    let mut found = Vec::from_iter(std::iter::from_fn(|| answers.recv_timeout(TIMEOUT).ok()));
    found.sort();
    let (unread, mut places) = (pythons - found.len(), Vec::<(Vec<String>, String)>::new());
    for (pid, place) in found {
        match places.iter_mut().find(|it| it.1 == place) {
            Some((names, _)) => names.push(name(pid)),
            None => places.push((vec![name(pid)], place)),
        }
    }
    let mut text = String::new();
    for (names, place) in places {
        let noun = if names.len() > 1 { "Processes" } else { "Process" };
        let _ = writeln!(text, "{noun} {}:\n{place}", joined(names, ", "));
    }
    let _ = match (pythons, others.is_empty()) {
        (0, true) => writeln!(text, "The job has no process."),
        (0, false) => writeln!(text, "None of its processes is Python: {}.", joined(others, ", ")),
        _ if unread > 0 => writeln!(text, "{unread} of its Python processes could not be read."),
        _ => Ok(()),
    };
    escaped(text)
}

fn is_python(pid: i32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    program.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"python"))
}

/// Its command line is left out, because that is private and this goes to the log.
fn name(pid: i32) -> String {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let rank = environment.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"RANK="));
    let rank = rank.and_then(|it| str::from_utf8(it).ok()?.parse::<u32>().ok());
    rank.map_or(pid.to_string(), |rank| format!("{pid} (RANK={rank})"))
}

fn read(pid: i32) -> String {
    let config = Config { blocking: LockingStrategy::NonBlocking, ..Config::default() };
    match PythonSpy::retry_new(pid, &config, TRIES as u64).and_then(|mut spy| {
        (1..TRIES).fold(spy.get_stack_traces(), |last, _| last.or_else(|_| spy.get_stack_traces()))
    }) {
        Ok(threads) => joined(threads.iter().rev().map(describe_thread), "\n"),
        Err(error) => format!("  It cannot be read: {error:#}"),
    }
}

/// As in Python's own tracebacks, the innermost call is last.
fn describe_thread(thread: &StackTrace) -> String {
    let name = thread.thread_name.as_deref().unwrap_or("with no name");
    let mut text =
        format!("  Thread {name}, {}", if thread.active { "running" } else { "waiting" });
    if thread.frames.len() > MAX_FRAMES {
        let _ = write!(text, "\n    ({} outer calls)", thread.frames.len() - MAX_FRAMES);
    }
    for frame in thread.frames.iter().take(MAX_FRAMES).rev() {
        let file = frame.short_filename.as_ref().unwrap_or(&frame.filename);
        let _ = write!(text, "\n    {file}:{} in {}", frame.line, frame.name);
    }
    text
}
