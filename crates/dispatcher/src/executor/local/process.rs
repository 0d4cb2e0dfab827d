//! Looks after one attempt's worker process, from its start or adoption until its folder is gone.
//!
//! A worker's standard error is a file that the dispatcher locked before starting it. The lock
//! lasts exactly as long as the worker, so a later dispatcher can tell whether it lives and wait
//! for its end, without trusting a process id.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process};
use secrecy::ExposeSecret;
use stoker_common::protocol::setting;
use stoker_common::sandbox::{self, Sandbox};
use stoker_common::{AttemptId, Reason};
use stoker_planner::Status;
use tokio::sync::{oneshot, watch};

use super::{Machine, environment};
use crate::executor::ExecutorContext;

/// How long a worker whose attempt is over has to exit by itself.
const LINGER: Duration = Duration::from_millis(500);
const GPUS_FILE: &str = "gpus";
const CARD_FILE: &str = "card";
const LOG_FILE: &str = "worker.log";
const SANDBOX_FILE: &str = "sandbox";

/// What the planner wants of an attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DesiredState {
    Run,
    Stop,
    Release,
}

/// An attempt's GPUs.
#[derive(Clone, Default)]
pub(super) struct GpuShare {
    pub(super) gpus: Vec<String>,
    /// The same for all the attempts that share a card.
    pub(super) card: Option<String>,
}

struct Child {
    pid: Option<Pid>,
    /// Resolves at its end, to whether it is known to have failed.
    end: BoxFuture<'static, bool>,
    is_adopted: bool,
}

pub(super) struct WorkerProcess {
    pub(super) context: ExecutorContext,
    pub(super) machine: Arc<Machine>,
    pub(super) attempt: AttemptId,
    pub(super) dir: PathBuf,
    pub(super) share: GpuShare,
    pub(super) desired: watch::Receiver<DesiredState>,
}

impl WorkerProcess {
    /// The GPUs that an earlier dispatcher gave an attempt.
    pub(super) fn gpus_of(machine: &Machine, attempt: AttemptId) -> Option<GpuShare> {
        let read = |name| fs::read_to_string(machine.dir_of(attempt).join(name)).ok();
        let gpus = read(GPUS_FILE)?.lines().map(str::to_owned).collect();
        Some(GpuShare { gpus, card: read(CARD_FILE) })
    }

    pub(super) async fn run(mut self, sandbox: Option<Sandbox>) {
        let outcome = self.run_to_end(sandbox).await;
        if !self.is_released() {
            let cause = Reason::WorkerFailed.because(match outcome {
                Err(error) => format!("the worker could not be started: {error}"),
                Ok(()) => {
                    let log = fs::read_to_string(self.dir.join(LOG_FILE)).unwrap_or_default();
                    let last_line = log.lines().last().map(|line| format!(": {line}"));
                    format!("the worker ended without a result{}", last_line.unwrap_or_default())
                }
            });
            // With failover, a worker on another machine may have claimed it, and be running it.
            let status = match self.context.config.failover {
                Some(_) => Status::FalseStart(cause),
                None => Status::ended(cause),
            };
            self.context.observe(self.attempt, status).await;
        }
        // If the dispatcher stops first, the folder stays for the next one.
        if self.desired.wait_for(|&desired| desired == DesiredState::Release).await.is_ok() {
            let folders = [fs::read_link(self.dir.join(sandbox::TMP)), Ok(self.dir)];
            let remove = || folders.into_iter().flatten().for_each(|it| _ = fs::remove_dir_all(it));
            let _ = tokio::task::spawn_blocking(remove).await;
        }
    }

    fn describe(&self, sandbox: &Sandbox) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        fs::write(self.dir.join(SANDBOX_FILE), serde_json::to_vec(sandbox)?)?;
        // A socket's path is at most 107 bytes, and PyTorch's loaders make theirs in this folder.
        let tmp = crate::util::private_folder(&std::env::temp_dir())?;
        symlink(tmp.path(), self.dir.join(sandbox::TMP)).map(|()| drop(tmp.keep()))
    }

    /// A worker that dies leaves its job running and its log unsent. A second one, started in the
    /// same folder, never runs the command: it kills what is left and delivers what there is.
    async fn run_to_end(&mut self, sandbox: Option<Sandbox>) -> io::Result<()> {
        sandbox.iter().try_for_each(|it| self.describe(it))?;
        let mut worker = self.adopt_or_start()?;
        let failed = tokio::select! {
            failed = &mut worker.end => failed,
            () = forward_signals(&mut self.desired, worker.pid) => {
                worker.end.await;
                true
            }
        };
        if failed || (worker.is_adopted && !self.is_released()) {
            self.adopt_or_start()?.end.await;
        }
        Ok(())
    }

    fn is_released(&self) -> bool {
        *self.desired.borrow() == DesiredState::Release
    }

    fn adopt_or_start(&self) -> io::Result<Child> {
        fs::create_dir_all(&self.dir)?;
        let log = File::options().create(true).append(true).open(self.dir.join(LOG_FILE))?;
        match log.try_lock() {
            Ok(()) => self.start(log),
            Err(TryLockError::Error(error)) => Err(error),
            Err(TryLockError::WouldBlock) => {
                let (ended, end) = oneshot::channel();
                // Not a runtime thread: the dispatcher's exit would wait for that.
                std::thread::spawn(move || {
                    let _ = log.lock();
                    drop(log);
                    ended.send(())
                });
                let pid = fs::read_to_string(self.dir.join("pid")).ok();
                let pid = pid.and_then(|pid| Pid::from_raw(pid.parse().ok()?));
                Ok(Child { pid, end: end.map(|_| false).boxed(), is_adopted: true })
            }
        }
    }

    fn start(&self, locked_log: File) -> io::Result<Child> {
        let (machine, token_file) = (&self.machine, self.dir.join("token"));
        fs::write(&token_file, self.context.vault.token(self.attempt).expose_secret())?;
        self.share.card.iter().try_for_each(|card| fs::write(self.dir.join(CARD_FILE), card))?;
        fs::write(self.dir.join(GPUS_FILE), self.share.gpus.join("\n"))?;
        let _ = fs::remove_file(self.dir.join("pid"));
        let gpus = (!machine.gpus.is_empty()).then_some(&self.share.gpus[..]);
        let sandbox = self.dir.join(SANDBOX_FILE);
        let is_isolated = sandbox.try_exists()?;
        let mut command = tokio::process::Command::new(&machine.worker.path);
        command.args(&machine.worker.arguments).env_clear();
        command.envs(environment::for_job(&self.context.config, gpus, is_isolated));
        command.envs(machine.endpoints.variables()).env(setting::ATTEMPT, self.attempt.to_string());
        command
            .env(setting::TOKEN_FILE, token_file)
            .env(setting::DIR, &self.dir)
            .env(setting::GPUS, self.share.gpus.join(","))
            .stdin(Stdio::null());
        if is_isolated {
            command.arg(sandbox::FLAG).arg(sandbox);
        }
        if machine.worker.tethered {
            command.env(setting::TETHERED, "1").stdin(Stdio::piped());
        }
        // Its own process group keeps a Ctrl-C that is meant for the dispatcher away from it.
        let mut child =
            command.stdout(Stdio::null()).stderr(locked_log).process_group(0).spawn()?;
        let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        // Without this file a later dispatcher cannot signal the worker, and tells it at its next
        // renewal.
        let _ = fs::write(self.dir.join("pid"), child.id().unwrap_or_default().to_string());
        let tether = child.stdin.take();
        let end = async move {
            let status = child.wait().await;
            drop(tether);
            !status.is_ok_and(|status| status.success())
        };
        Ok(Child { pid, end: end.boxed(), is_adopted: false })
    }
}

/// Signals a live worker as the planner asks. Returns only after killing it.
async fn forward_signals(desired: &mut watch::Receiver<DesiredState>, pid: Option<Pid>) {
    let signal = |signal| pid.map(|pid| kill_process(pid, signal));
    if desired
        .wait_for(|&desired| desired >= DesiredState::Stop)
        .await
        .is_ok_and(|desired| *desired == DesiredState::Stop)
    {
        signal(Signal::TERM);
    }
    if desired.wait_for(|&desired| desired == DesiredState::Release).await.is_err() {
        // The dispatcher is stopping, and the worker is to carry on.
        return std::future::pending().await;
    }
    tokio::time::sleep(LINGER).await;
    signal(Signal::KILL);
}
