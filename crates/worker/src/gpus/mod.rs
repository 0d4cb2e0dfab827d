//! The job's GPUs: whether they are there, how they are, and whether the job has gone without them.
//!
//! They are read through `nvidia-smi`, because a static program cannot load NVML.

mod driver;
mod fallback;
mod health;
mod preflight;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use stoker_common::GpuUse;

use crate::processes;
pub(crate) use driver::add_to_paths;
pub(crate) use fallback::{Fallback, FallbackDetector};
use health::Health;

/// `nvidia-smi` hangs on a wedged driver.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A process that has a context on an NVIDIA or AMD GPU has one of these mapped.
const CONTEXT_DEVICES: [&str; 2] = ["/dev/nvidia-uvm", "/dev/kfd"];

pub(crate) struct Gpus {
    /// A list for `--id`, unless every GPU in sight is the job's.
    ids: Option<String>,
    /// Other jobs may be using them too.
    pub(crate) are_shared: bool,
    /// A call that has not ended. No other is made beside it.
    hung: Option<Receiver<String>>,
    /// Once `nvidia-smi` has been found to work.
    health: Option<Health>,
    /// The major version of the driver, from then on.
    pub(crate) driver: Option<u32>,
}

impl Gpus {
    pub(crate) fn new(which: &str, are_shared: bool) -> Self {
        // `--id` takes whole cards, and not their MIG instances.
        let ids = (which != "all" && !which.contains("MIG-")).then(|| which.to_owned());
        Self { ids, are_shared, hung: None, health: None, driver: None }
    }

    pub(crate) fn read(&mut self) -> GpuUse {
        let Some(mut health) = self.health.take() else { return GpuUse::default() };
        let answer = self.ask(health::FIELDS, TIMEOUT).unwrap_or_else(|error| error.to_string());
        let reading = health.take(&answer);
        self.health = Some(health);
        reading
    }

    /// Looks again after the job has failed, which it may do before the next regular reading.
    pub(crate) fn confirm_fault(&mut self) -> Option<String> {
        while self.health.as_ref()?.fault.is_none() {
            self.read();
            if self.health.as_ref()?.failures == 0 {
                break;
            }
        }
        self.health.as_ref()?.fault.clone()
    }

    /// Whether the job is using them now, or has been seen to.
    fn are_in_use(&mut self) -> bool {
        let is_unreadable = self.are_shared || self.read().memory_used_bytes.is_none();
        self.health.as_ref().is_some_and(|health| health.has_been_used && !self.are_shared)
            || (is_unreadable && CONTEXT_DEVICES.into_iter().any(processes::has_loaded))
    }

    /// Goes by the output alone, because the thread that reaps the job may take the exit status.
    fn ask(&mut self, fields: &str, timeout: Duration) -> io::Result<String> {
        let hangs = || io::Error::new(ErrorKind::TimedOut, "it does not answer");
        if self.hung.as_ref().is_some_and(|call| call.try_recv() == Err(TryRecvError::Empty)) {
            return Err(hangs());
        }
        let mut paths = BTreeMap::new();
        add_to_paths(&mut paths);
        let (reader, writer) = io::pipe()?;
        let mut child = Command::new("nvidia-smi")
            .args([&format!("--query-gpu={fields}"), "--format=csv,noheader,nounits"])
            .args(self.ids.iter().map(|ids| format!("--id={ids}")))
            .envs(paths)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let call = in_background(move || {
            let mut output = Vec::new();
            let _ = reader.take(1 << 16).read_to_end(&mut output);
            String::from_utf8_lossy(&output).into_owned()
        });
        let answer = call.recv_timeout(timeout).map_err(|_| hangs());
        self.hung = answer.is_err().then_some(call);
        if answer.is_err() {
            let _ = child.kill();
        }
        std::thread::spawn(move || child.wait());
        answer
    }
}

/// For a call into the driver, which may never return.
fn in_background<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (sender, outcome) = mpsc::channel();
    std::thread::spawn(move || drop(sender.send(call())));
    outcome
}
