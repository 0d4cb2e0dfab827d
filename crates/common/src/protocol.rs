//! What a worker and the dispatcher say to each other.
//!
//! Workers live on in images, so version 1 only ever gains optional fields. Every call is a `POST`
//! to `/worker/v1/attempts/{attempt}/{call}` with the attempt's token, and is safe to repeat.
//! `410 Gone` means that the attempt is over or is another worker's; `507 Insufficient Storage`
//! that the dispatcher is up but its storage fails; `404` that there is no such archive.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::Arch;
use crate::gitlab::{Build, Parting};
use crate::{
    Bytes, Cause, Command, Duration, Manifest, Outputs, Progress, Reason, Statistic, Trail,
    printable,
};

/// The start of every call's path.
pub const PREFIX: &str = "/worker/v1/attempts";
/// The header in which a worker gives the id that it made up for itself.
pub const WORKER_HEADER: &str = "stoker-worker";
/// The most log that one call carries.
pub const MAX_LOG_CHUNK: usize = 1 << 20;
/// The exit code of a process that SIGKILL has ended.
pub const KILLED: i32 = 128 + 9;
/// Set for every job: its id, its name, its project and the attempt's number.
pub const JOB_VARIABLES: [&str; 4] =
    [JOB_ID_VARIABLE, "STOKER_JOB_NAME", "STOKER_PROJECT", ATTEMPT_VARIABLE];

/// The variable with a job's id.
pub const JOB_ID_VARIABLE: &str = "STOKER_JOB_ID";
/// The variable with an attempt's number.
pub const ATTEMPT_VARIABLE: &str = "STOKER_ATTEMPT";
/// The variable with the id of a job's sweep.
pub const SWEEP_VARIABLE: &str = "STOKER_SWEEP_ID";
/// The variable with the folder that a job's attempts share.
pub const CHECKPOINT_VARIABLE: &str = "STOKER_CHECKPOINT_DIR";
/// The variable with the folder that a project's jobs share.
pub const CACHE_VARIABLE: &str = "STOKER_CACHE_DIR";
/// The variable with the rank of the node that a command is on.
pub const RANK_VARIABLE: &str = "STOKER_NODE_RANK";
/// Set for a job with `nodes`: their number, this one's rank, and their addresses in order of rank.
pub const RANK_VARIABLES: [&str; 3] = ["STOKER_NODES", RANK_VARIABLE, "STOKER_NODE_ADDRESSES"];
/// The start of the name of each variable that says where a mount is.
pub const MOUNT_VARIABLE: &str = "STOKER_MOUNT_";

/// The folder that the CLI downloads outputs to. It is never sent or brought back itself.
pub const DOWNLOADS: &str = "stoker-outputs";

/// The folder that an environment's layers unpack to. In an image, it is at the root.
pub const PACKAGES_DIR: &str = ".stoker-packages";
/// A builder's variable whose name ends so has the text of a file. The rest of the name is then set
/// to that file's path, as for a GitLab variable of type File.
pub const FILE_SUFFIX: &str = "__STOKER_FILE";

/// Whether a job may not set this variable itself.
pub fn is_set_by_stoker(name: &str) -> bool {
    JOB_VARIABLES.contains(&name)
        || [SWEEP_VARIABLE, CHECKPOINT_VARIABLE, CACHE_VARIABLE].contains(&name)
        || name.starts_with(MOUNT_VARIABLE)
}

/// The environment variables that an executor starts a worker with. They are not flags, because an
/// old worker ignores a variable that it does not know.
pub mod setting {
    /// The start of all their names. The worker keeps these from the job.
    pub const PREFIX: &str = "STOKER_WORKER_";
    /// The dispatcher's base URL.
    pub const URL: &str = "STOKER_WORKER_URL";
    /// Optional: more of those, with commas between, for when that one does not answer.
    pub const OTHER_URLS: &str = "STOKER_WORKER_OTHER_URLS";
    /// Optional: the authorities to trust instead of the public ones, as PEM.
    pub const CA: &str = "STOKER_WORKER_CA";
    /// The attempt's id.
    pub const ATTEMPT: &str = "STOKER_WORKER_ATTEMPT";
    /// A file that holds the attempt's token.
    pub const TOKEN_FILE: &str = "STOKER_WORKER_TOKEN_FILE";
    /// The token itself, for an executor that cannot make a file.
    pub const TOKEN: &str = "STOKER_WORKER_TOKEN";
    /// A folder for the log and the result until they are delivered.
    pub const DIR: &str = "STOKER_WORKER_DIR";
    /// Optional: another file to write the result to, such as a pod's termination log.
    pub const RESULT_FILE: &str = "STOKER_WORKER_RESULT_FILE";
    /// Optional: if set, the end of standard input means that the dispatcher is gone for good.
    pub const TETHERED: &str = "STOKER_WORKER_TETHERED";
    /// Optional: the job's GPUs, as `all` or as indexes or UUIDs with commas between.
    pub const GPUS: &str = "STOKER_WORKER_GPUS";
    /// Optional: where `unpack` leaves the job's Python environment, for it and for later jobs.
    pub const PACKAGES: &str = "STOKER_WORKER_PACKAGES";
}

/// The query of `claim`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The worker's processor. A worker that does not say knows nothing of `packages`.
    pub arch: Option<Arch>,
    /// Whether the worker knows of `nodes`. Such a job's claims get `409 Conflict` until every rank
    /// has made one with an `address`.
    #[serde(default)]
    pub ranks: bool,
    /// Whether the worker knows of `resume`.
    #[serde(default)]
    pub resumes: bool,
    /// Whether the worker knows of `inputs`.
    #[serde(default)]
    pub inputs: bool,
    /// Whether the worker can stay for visitors.
    #[serde(default)]
    pub lingers: bool,
    /// Where other nodes reach the worker's, with a port that it keeps free.
    pub address: Option<SocketAddr>,
}

/// The reply to `claim`. Only the first worker to ask gets it, so a command runs at most once per
/// attempt however often its worker is started.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// What to run.
    pub command: Command,
    /// Variables to add to the worker's own.
    pub env: BTreeMap<String, String>,
    /// How long the workdir, `setup` and the command may take together.
    pub timeout: Duration,
    /// The lease and grace period.
    pub terms: Terms,
    /// How many GPUs the job has asked for.
    #[serde(default)]
    pub gpus: u32,
    /// Whether other jobs may use its GPU too, so that readings of it say nothing about this one.
    #[serde(default)]
    pub shares_gpu: bool,
    /// More variables, whose values are to be masked in the output.
    pub secrets: BTreeMap<String, String>,
    /// Whether there is a workdir to fetch and to run in.
    pub has_workdir: bool,
    /// Whether it runs in a folder that outlasts it and that others may use, such as the dispatcher's.
    #[serde(default)]
    pub shares_folder: bool,
    /// Whether its checkpoint folder ends with the attempt, for want of a volume.
    #[serde(default)]
    pub loses_checkpoints: bool,
    /// Another job's checkpoint, of which it starts with a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<Resume>,
    /// The jobs whose outputs it starts with, which the `input` call gives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<crate::JobId>,
    /// What to run first.
    pub setup: Option<Command>,
    /// Globs of the files to send back.
    pub outputs: Vec<String>,
    /// The most that they may come to.
    pub max_outputs: Bytes,
    /// The metrics that gates and ranking go by, for which room is kept.
    pub judged: Vec<String>,
    /// The statistics of those that are to be worked out.
    #[serde(default)]
    pub statistics: Vec<Statistic>,
    /// The one whose trail early stopping goes by.
    pub pruned_by: Option<Statistic>,
    /// Another place where the job writes files of metrics.
    pub metrics: Option<String>,
    /// How long the job may be silent and idle.
    pub stall: Stall,
    /// The `address` of each rank, if the job has `nodes`.
    #[serde(default)]
    pub addresses: Vec<SocketAddr>,
    /// The GitLab job to run instead of `command`.
    pub build: Option<Box<Build>>,
    /// What to do about a Python environment.
    pub packages: Option<PackageStep>,
}

/// What a worker does about a Python environment.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PackageStep {
    /// Build it instead of running `command`, send each layer to `put-layer`, and `publish` it.
    Build {
        /// What to install.
        manifest: Manifest,
        /// Where to build it and leave it, instead of sending layers.
        folder: Option<PathBuf>,
        /// Whether jobs have the very same files as the builder, outside the environment.
        is_image_pinned: bool,
        /// More text to mask in the output.
        hidden: Vec<String>,
    },
    /// Run in the one that is in this folder.
    Use(PathBuf),
    /// Run in what the layers make, which `layers` lists and `layer` gives.
    Unpack,
}

/// How long a job may be silent and idle.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stall {
    /// Until it has reported progress or used a GPU.
    pub at_first: Duration,
    /// From then on.
    pub later: Duration,
}

/// Fixed when an attempt is placed, so that both sides agree across a change of config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The worker stops the job this long after sending its last renewal that was answered.
    pub lease: Duration,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// The time after that for storing outputs. None for a job that has none.
    #[serde(default)]
    pub saving: Duration,
}

/// What a worker is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Fetching the workdir, or running `setup`. For a builder, resolving requirements.
    Setup,
    /// Running the command.
    #[default]
    Command,
    /// Storing outputs.
    Saving,
}

/// What a worker is doing, and the time that it has spent on other things than the command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    /// What it is doing.
    pub stage: Stage,
    /// The time in [`Stage::Setup`].
    pub setup: Duration,
    /// The time in [`Stage::Saving`].
    pub saving: Duration,
}

/// The checkpoint that a job resumes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume {
    /// The job that saved it.
    pub job: crate::JobId,
    /// Where the worker finds it. Otherwise it is among the outputs that the `checkpoint` call gives.
    pub folder: Option<std::path::PathBuf>,
}

/// How far one rank's command has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Milestone {
    /// It could not start yet.
    #[default]
    Preparing,
    /// It starts, or has started, once every rank's is ready.
    Ready,
    /// It has succeeded.
    Completed,
    /// It has failed, so the other ranks are to be stopped.
    Failed,
}

/// What one rank of a job with `nodes` tells the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    /// How far it has got.
    pub milestone: Milestone,
    /// It has written nothing for the job's `stall_timeout`.
    pub is_silent: bool,
    /// It has stalled, as a job of one node would have.
    pub is_idle: bool,
}

/// What a rank is told of them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GangStatus {
    /// Every command may start.
    pub is_ready: bool,
    /// The job has stalled, and this rank is to report that.
    pub is_stalled: bool,
    /// Every other rank has ended.
    pub is_last: bool,
}

/// How near a job is to being stopped as stalled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quiet {
    /// How long it has written nothing.
    pub silent_for: Duration,
    /// How much longer it may stay as it is. Null while it is busy.
    pub stalls_in: Option<Duration>,
}

/// The body of `renew`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Renewal {
    /// All that the job has reported so far.
    pub progress: Progress,
    /// What the worker is doing.
    pub timing: Timing,
    /// How long the log is so far.
    #[serde(default)]
    pub log_bytes: u64,
    /// It counts only in a job with `nodes`.
    #[serde(default)]
    pub rank: RankStatus,
    /// Null until the worker has looked.
    pub quiet: Option<Quiet>,
    /// Its checkpoint folder has something in it, and will be kept.
    #[serde(default)]
    pub has_checkpoint: bool,
    /// That of the assignment's `pruned_by`.
    #[serde(default, skip_serializing_if = "Trail::is_empty")]
    pub trail: Trail,
}

/// The reply to `renew`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Renewed {
    /// The job is to be stopped, with its grace period.
    pub stop: bool,
    /// It is being stopped only to run again later, so its outputs are not wanted.
    pub resumes: bool,
    /// What is still wanted of it, if it is a GitLab job.
    pub parting: Option<Parting>,
    /// It counts only in a job with `nodes`.
    #[serde(default)]
    pub gang: GangStatus,
    /// Someone wants to look inside the job, so the worker is to call `session`.
    #[serde(default)]
    pub has_visitor: bool,
}

/// The reply to `finish`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Finished {
    /// The job has succeeded, so its checkpoints are no longer needed.
    pub succeeded: bool,
    /// The worker is to stay for visitors, until a renewal is refused or says to stop.
    #[serde(default)]
    pub is_kept: bool,
}

/// The query of `log`, whose body is the bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LogChunk {
    /// Where the body starts in the attempt's log.
    pub offset: u64,
    /// The body ends the log, which is to be stored now.
    pub last: bool,
    /// The worker has more to send at once, so the reply need not wait for storage.
    #[serde(default)]
    pub more: bool,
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
    /// Where the time went.
    #[serde(default)]
    pub timing: Timing,
    /// The output that shows why it failed.
    #[serde(default)]
    pub last_lines: Vec<String>,
    /// That output says only that another rank has gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub blames_a_peer: bool,
    /// How long the log is.
    #[serde(default)]
    pub log_bytes: u64,
    /// What has been stored.
    pub outputs: Option<Outputs>,
    /// Where it has left a checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<crate::Checkpoint>,
    /// The GPUs that the worker found, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus_found: Option<String>,
    /// The major version of their driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<u32>,
    /// That of the assignment's `pruned_by`.
    #[serde(default, skip_serializing_if = "Trail::is_empty")]
    pub trail: Trail,
}

impl Report {
    /// The most lines in `last_lines`.
    pub const MAX_LINES: usize = 10;
    /// The most characters in each.
    pub const MAX_LINE: usize = 400;

    /// Job code can forge its own report, and its words end up in terminals and events.
    pub fn tamed(mut self) -> Self {
        self.cause.message = printable(&self.cause.message, 500);
        self.gpus_found = self.gpus_found.map(|it| printable(&it, Self::MAX_LINE));
        self.last_lines.truncate(Self::MAX_LINES);
        self.last_lines.iter_mut().for_each(|line| *line = printable(line, Self::MAX_LINE));
        let is_the_worker_s = matches!(
            self.cause.reason,
            Reason::Completed
                | Reason::Timeout
                | Reason::Stalled
                | Reason::GpuLost
                | Reason::GpuUnavailable
                | Reason::WorkdirFailed
                | Reason::ResumeFailed
                | Reason::ParentFailed
                | Reason::OutputsFailed
                | Reason::Evicted
                | Reason::LeaseExpired
        );
        if !is_the_worker_s && !self.cause.reason.is_a_bad_exit() {
            self.cause.reason = Reason::WorkerFailed;
        }
        self
    }
}

impl From<Cause> for Report {
    fn from(cause: Cause) -> Self {
        let (exit_code, progress, timing, last_lines, log_bytes, outputs, gpus_found, driver) =
            Default::default();
        Self {
            cause,
            exit_code,
            progress,
            timing,
            last_lines,
            blames_a_peer: false,
            checkpoint: None,
            log_bytes,
            outputs,
            gpus_found,
            driver,
            trail: Trail::default(),
        }
    }
}
