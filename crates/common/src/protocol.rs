//! What a worker and the dispatcher say to each other.
//!
//! Workers live on in images, so version 1 only ever gains optional fields. Every call is a `POST`
//! to `/worker/v1/attempts/{attempt}/{call}` with the attempt's token, and is safe to repeat.
//! `410 Gone` means that the attempt is over or is another worker's; `507 Insufficient Storage`
//! that the dispatcher is up but cannot store the log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Cause, Command, Duration, Progress, Reason};

/// The start of every call's path.
pub const PREFIX: &str = "/worker/v1/attempts";
/// The header in which a worker gives the id that it made up for itself.
pub const WORKER_HEADER: &str = "stoker-worker";
/// The most log that one call carries.
pub const MAX_LOG_CHUNK: usize = 1 << 20;
/// Set for every job: its id, its name, its project and the attempt's number.
pub const JOB_VARIABLES: [&str; 4] =
    ["STOKER_JOB_ID", "STOKER_JOB_NAME", "STOKER_PROJECT", "STOKER_ATTEMPT"];

/// The environment variables that an executor starts a worker with. They are not flags, because an
/// old worker ignores a variable that it does not know.
pub mod setting {
    /// The start of all their names. The worker keeps these from the job.
    pub const PREFIX: &str = "STOKER_WORKER_";
    /// The dispatcher's base URL.
    pub const URL: &str = "STOKER_WORKER_URL";
    /// The attempt's id.
    pub const ATTEMPT: &str = "STOKER_WORKER_ATTEMPT";
    /// A file that holds the attempt's token.
    pub const TOKEN_FILE: &str = "STOKER_WORKER_TOKEN_FILE";
    /// A folder for the log and the result until they are delivered.
    pub const DIR: &str = "STOKER_WORKER_DIR";
    /// Optional: another file to write the result to, such as a pod's termination log.
    pub const RESULT_FILE: &str = "STOKER_WORKER_RESULT_FILE";
    /// Optional: if set, the end of standard input means that the dispatcher is gone for good.
    pub const TETHERED: &str = "STOKER_WORKER_TETHERED";
}

/// The reply to `claim`. Only the first worker to ask gets it, so a command runs at most once per
/// attempt however often its worker is started.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// What to run.
    pub command: Command,
    /// Variables to add to the worker's own.
    pub env: BTreeMap<String, String>,
    /// How long the command may run.
    pub timeout: Duration,
    /// The lease and grace period.
    pub terms: Terms,
}

/// Fixed when an attempt is placed, so that both sides agree across a change of config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The worker stops the job this long after sending its last renewal that was answered.
    pub lease: Duration,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
}

/// The body of `renew`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renewal {
    /// All that the job has reported so far.
    pub progress: Progress,
}

/// The reply to `renew`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Renewed {
    /// The job is to be stopped, with its grace period.
    pub stop: bool,
}

/// The query of `log`, whose body is the bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogChunk {
    /// Where the body starts in the attempt's log.
    pub offset: u64,
    /// The body ends the log, which is to be stored now.
    #[serde(default)]
    pub last: bool,
}

/// The reply to `log`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReceipt {
    /// Where to send from next. It goes back after a dispatcher restart.
    pub received: u64,
    /// Bytes before this are in storage, and the worker may forget them.
    pub stored: u64,
}

/// The body of `finish`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// How the attempt ended.
    #[serde(flatten)]
    pub cause: Cause,
    /// The command's exit code; 128 + N for signal N.
    pub exit_code: Option<i32>,
    /// All that the job reported.
    #[serde(default)]
    pub progress: Progress,
}

impl Report {
    /// Job code can forge its own report, and the message ends up in terminals and events.
    pub fn tamed(mut self) -> Self {
        self.cause.message =
            self.cause.message.chars().filter(|c| !c.is_control()).take(500).collect();
        let is_the_worker_s = matches!(
            self.cause.reason,
            Reason::Completed
                | Reason::ExitCode
                | Reason::CommandNotFound
                | Reason::Timeout
                | Reason::Evicted
                | Reason::LeaseExpired
        );
        if !is_the_worker_s {
            self.cause.reason = Reason::WorkerFailed;
        }
        self
    }
}

impl From<Cause> for Report {
    fn from(cause: Cause) -> Self {
        Self { cause, exit_code: None, progress: Progress::default() }
    }
}
