//! Supervises one attempt: claims it, runs its command, ships its output and progress, renews its
//! lease, sends its files back, and reports how it ended. It talks only to the dispatcher.
//!
//! It is a few blocking threads around one event loop, with no async runtime, so that it is small
//! and starts at once.
//!
//! This crate's Rust API is internal to Stoker and may change in any release.

mod archive;
mod attempt;
mod build;
mod checkpoint;
mod client;
mod diagnosis;
mod download;
mod environment;
mod folder;
mod gang;
mod gpus;
mod history;
mod inputs;
mod inspect;
mod latest;
mod launcher;
mod lease;
mod mask;
mod output;
mod outputs;
mod packages;
mod processes;
mod progress;
mod redraws;
mod sandbox;
mod settings;
mod shell;
mod shipper;
mod spool;
mod stall;
mod supervisor;
mod termination;
mod tokens;
mod upload;

pub use client::use_built_in_resolvers;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stoker_common::sandbox::{CHECK_FLAG, FLAG};

pub use archive::{Links, append, read_tar};
pub use packages::remove as remove_environment;

const USAGE: &str = "\
stoker-worker supervises one attempt of a Stoker job. The dispatcher starts it.

  stoker-worker run            run the attempt that the STOKER_WORKER_* variables name
    --sandbox FILE             confine it and its job to what FILE allows
    --check-sandbox            only find out whether this machine can do that
  stoker-worker unpack         put that attempt's Python environment where later jobs find it too
  stoker-worker install PATH   copy this program to PATH
  stoker-worker remove PATH... remove folders of checkpoints that are past their retention
  stoker-worker --version";

/// Runs the worker's command line. It exits with 0 once the dispatcher needs nothing more from it,
/// whatever the job's own result, unless it is in a pod that is being stopped.
pub fn main(arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let arguments: Vec<_> = arguments.collect();
    let outcome = match arguments.as_slice() {
        [verb] if verb == "run" => run(None),
        [verb, flag, file] if verb == "run" && flag == FLAG => run(Some(Path::new(file))),
        [verb, flag] if verb == "run" && flag == CHECK_FLAG => {
            sandbox::check().map(|()| ExitCode::SUCCESS)
        }
        // If this fails, the attempt unpacks a copy of its own.
        [verb] if verb == "unpack" => {
            settings::Settings::from_env().and_then(|it| packages::keep(&it)).unwrap_or_else(warn);
            Ok(ExitCode::SUCCESS)
        }
        [verb] if verb == inspect::VERB => inspect::serve().map(|()| ExitCode::SUCCESS),
        [verb, path] if verb == "install" => install(Path::new(path)).map(|()| ExitCode::SUCCESS),
        [verb, paths @ ..] if verb == "remove" => paths
            .iter()
            .map(|path| remove(Path::new(path)))
            .fold(Ok(ExitCode::SUCCESS), Result::and),
        [flag] if flag == "--version" => {
            println!("stoker-worker {}", env!("CARGO_PKG_VERSION"));
            Ok(ExitCode::SUCCESS)
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.unwrap_or_else(|error| {
        warn(error);
        ExitCode::FAILURE
    })
}

fn run(sandbox: Option<&Path>) -> io::Result<ExitCode> {
    let mut settings = settings::Settings::from_env()?;
    let sandbox = sandbox.map(|file| sandbox::Sandbox::enter(file, &settings)).transpose()?;
    settings.sandbox = sandbox.map(Into::into);
    supervisor::run(settings)
}

/// Makes `ring` the process's TLS provider. rustls panics on first use if it has none.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the provider that kube and \
              async-nats use"
)]
pub fn install_tls_provider() {
    // An error means that it is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The worker's image needs no `cp`, and so nothing but the worker.
fn install(path: &Path) -> io::Result<()> {
    std::fs::copy(std::env::current_exe()?, path).map(drop).map_err(context(path.display()))
}

fn remove(folder: &Path) -> io::Result<ExitCode> {
    match std::fs::remove_dir_all(folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(context(folder.display())(error))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Writes to standard error, and carries on if that is on a full disk.
fn warn(message: impl std::fmt::Display) {
    use io::Write;
    let _ = writeln!(io::stderr(), "stoker-worker: {message}");
}

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn context(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// One thread's panic must not keep another from stopping the job.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
