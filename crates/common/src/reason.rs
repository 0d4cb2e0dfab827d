//! Why a job is in the state it is in.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray as _;
use strum_macros::VariantArray;

use crate::State;
use crate::text::shown_as_serialized;

/// Exit codes of `stoker run` and `stoker wait`, other than the job's own.
pub mod exit {
    /// The job's command succeeded, and a metric missed its gate.
    pub(crate) const GATE: u8 = 122;
    /// The job, config or command line was refused.
    pub const INVALID: u8 = 123;
    /// The job stalled, or ran or waited for longer than it was allowed to.
    pub const TIMEOUT: u8 = 124;
    /// Stoker or the infrastructure failed.
    pub const INFRASTRUCTURE: u8 = 125;
    /// The job was cancelled.
    pub const CANCELLED: u8 = 130;
}

/// Why a job waits, or why it or one of its attempts ended. Later releases may add reasons.
///
/// An attempt that ends as `exit_code`, `out_of_memory`, `cuda_out_of_memory`,
/// `out_of_shared_memory`, `nccl_failed`, `stalled` or `setup_failed` is retried on the job's own
/// `retries`.
///
/// One that ends as `node_lost`, `node_broken`, `gpu_lost`, `gpu_unavailable`, `evicted`, `lost`,
/// `lease_expired`, `worker_failed`, `unschedulable` or `start_timeout` is retried on the config's
/// `attempts.infrastructure_retries`.
///
/// One that is `preempted` or `reclaimed` is retried on neither. No other ending is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The pool has no node that is ready.
    NoNodes,
    /// The pool's nodes are busy.
    PoolFull,
    /// The pool's nodes are smaller than the config says, and too small for this job.
    NodesTooSmall,
    /// The node with room is being kept for a larger job that has waited longer.
    NodeHeld,
    /// A node is on its way for this job.
    NodeBooting,
    /// The provider has no node to give, or the account's quota allows none.
    OutOfStock,
    /// The provider cannot be reached, or refuses for another reason.
    ProviderError,
    /// The pool is paused, by an operator or after its nodes failed to boot.
    PoolPaused,
    /// Its project holds as many GPUs as its `max_gpus` allows.
    GpuQuota,
    /// Its project has spent its `monthly_budget`.
    OverBudget,
    /// Its sweep runs as many jobs as its `parallel` allows.
    ParallelLimit,
    /// A job that it `needs` has not ended.
    AwaitingParents,
    /// Another job is building its `packages`.
    BuildingPackages,
    /// It gets the room of a job that has been told to stop.
    MakingRoom,
    /// The job will be tried again after a pause.
    Backoff,
    /// The last attempt may still be running, so the next waits until it cannot be.
    Fencing,
    /// The attempt is being set up on its node.
    Launching,
    /// The namespace's quota has no room for the attempt yet.
    Quota,
    /// The worker is fetching the workdir, or running `setup`.
    SettingUp,
    /// The command has ended, and the worker is storing its outputs.
    SavingOutputs,
    /// The command has succeeded, and its gates wait for the other seeds of its setting.
    AwaitingSeeds,
    /// The job has failed, and `keep_on_failure` keeps its place open.
    Kept,
    /// The worker has not been heard from for 20 seconds or more.
    WorkerSilent,
    /// The attempt has been told to stop.
    Stopping,
    /// The command exited with 0, and not because it was told to stop. This reason and those after
    /// it are endings.
    Completed,
    /// The command exited with another code, or was killed by a signal.
    ExitCode,
    /// The job used more memory than it was given, by the word of the kernel, the kubelet or a
    /// `MemoryError`. A bare exit code 137 stays `exit_code`.
    OutOfMemory,
    /// The job used more memory than its GPU has.
    CudaOutOfMemory,
    /// The job filled `/dev/shm`.
    OutOfSharedMemory,
    /// The job needs cuDNN, and its image has none.
    CudnnMissing,
    /// The job's CUDA does not work with the node's driver or card.
    DriverMismatch,
    /// The job failed or stalled after a GPU had stopped working.
    ///
    /// A fault is a new uncorrected memory error, or three readings in a row in which a GPU is not
    /// listed, is lost, needs a reset, gives only errors, or has `[N/A]` for a figure that was a
    /// number. Xid errors are not read.
    GpuLost,
    /// The GPUs that the job was given were missing or unusable, so its command was not started.
    ///
    /// `nvidia-smi` must list as many GPUs as the job asked for, not counting MIG instances, with
    /// none lost or needing a reset. In an image that cannot run it, as many of `/dev/nvidiaN` must
    /// open. With no NVIDIA GPU, one of `/dev/kfd`, `/dev/dxg`, `/dev/dri/renderD128` and
    /// `/dev/accel` must exist. In those two cases the GPUs' use is unknown for the whole run.
    GpuUnavailable,
    /// The job was given a GPU, and its framework said that it would use the CPU.
    ///
    /// It is stopped at once for PyTorch's `CUDA initialization: ...`, Lightning's `GPU available:
    /// False`, or a line that ends in `Using cpu device`. A warning in which CUDA blames the GPU
    /// makes it `gpu_lost` instead.
    ///
    /// It is stopped after 30 seconds for PyTorch's `CUDA is not available` or `no accelerator is
    /// found`, for JAX's word that it has no working CUDA backend, and for TensorFlow's `Cannot
    /// dlopen some GPU libraries`. Those often come from a framework that only loads the data, so
    /// they are let pass if the job loads the CUDA build of PyTorch or JAX within that time. A
    /// command that exits with 0 sooner still fails.
    ///
    /// Any warning is let pass, with a note in the log, if the job has taken memory on its GPU, or
    /// where that cannot be read, has its device mapped.
    CpuFallback,
    /// NCCL, which passes data between the job's GPUs, failed or timed out, and the last lines show
    /// no other cause.
    NcclFailed,
    /// The job was silent and idle for longer than its `stall_timeout`.
    Stalled,
    /// The job's `setup` failed.
    SetupFailed,
    /// The job's `packages` could not be built or fetched.
    PackagesFailed,
    /// The workdir, or a GitLab job's checkout or dependencies, cannot be had or unpacked.
    WorkdirFailed,
    /// A job that it `needs` has failed, or the outputs of those cannot be put in its folder.
    ParentFailed,
    /// The checkpoint that the job was to start from is gone, or cannot be copied.
    ResumeFailed,
    /// The command succeeded, and its outputs could not be stored.
    OutputsFailed,
    /// The command succeeded, and did not make an output that the job names.
    OutputMissing,
    /// The command succeeded, and a metric missed its gate or was never reported.
    GateMissed,
    /// `stop_early` found the trial hopeless. That is no failure of its sweep.
    Pruned,
    /// The attempt gave way to a job of higher priority.
    Preempted,
    /// A newer job was submitted in the same group.
    Superseded,
    /// A job that it `needs` was cancelled.
    ParentCancelled,
    /// Whoever was following the job let its lease lapse.
    Abandoned,
    /// The command could not be started.
    CommandNotFound,
    /// The job ran for longer than its `timeout`.
    Timeout,
    /// The job waited for longer than its `queue_timeout`.
    QueueTimeout,
    /// Someone cancelled the job.
    Cancelled,
    /// The image could not be pulled.
    ImagePull,
    /// Stoker's config or permissions do not let the job run. A queued job whose pool has left the
    /// config or has shrunk waits with this reason.
    Configuration,
    /// The node was removed or shut down.
    NodeLost,
    /// The cloud took back the spot node. After 50 of these the job fails, because it is not
    /// getting anywhere.
    Reclaimed,
    /// The node could not hand over its GPUs, and is quarantined.
    NodeBroken,
    /// Something other than Stoker evicted, preempted or deleted the attempt.
    Evicted,
    /// The pod or worker process is gone without a result.
    Lost,
    /// The worker could not reach the dispatcher for a whole lease.
    LeaseExpired,
    /// The worker failed.
    WorkerFailed,
    /// The cluster would not put the pod on its node.
    Unschedulable,
    /// The command did not start in time.
    StartTimeout,
    /// A reason from a later release.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// Which allowance pays for the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// The job's own `retries`.
    Job,
    /// The operator's `attempts.infrastructure_retries`.
    Infrastructure,
}

impl Reason {
    /// Every reason that an attempt or a job ends with.
    pub fn endings() -> impl Iterator<Item = Self> {
        // The reasons for waiting are all declared before `Completed`.
        let rest = Self::VARIANTS.iter().copied().skip_while(|&it| it != Self::Completed);
        rest.filter(|&it| it != Self::Unknown)
    }

    /// The state of a job that ends this way.
    pub fn final_state(self) -> State {
        match self {
            Self::Completed => State::Succeeded,
            _ if self.is_a_cancel() => State::Cancelled,
            _ => State::Failed,
        }
    }

    /// The budget that an attempt ending this way draws on, or `None` if it draws on neither.
    pub fn budget(self) -> Option<Budget> {
        match self {
            Self::ExitCode
            | Self::OutOfMemory
            | Self::CudaOutOfMemory
            | Self::OutOfSharedMemory
            | Self::NcclFailed
            | Self::Stalled
            | Self::SetupFailed => Some(Budget::Job),
            Self::NodeLost
            | Self::GpuLost
            | Self::GpuUnavailable
            | Self::NodeBroken
            | Self::Evicted
            | Self::Lost
            | Self::LeaseExpired
            | Self::WorkerFailed
            | Self::Unschedulable
            | Self::StartTimeout => Some(Budget::Infrastructure),
            _ => None,
        }
    }

    /// Whether this is a name for the job's own program ending badly.
    pub fn is_a_bad_exit(self) -> bool {
        matches!(
            self,
            Self::ExitCode
                | Self::OutOfMemory
                | Self::CudaOutOfMemory
                | Self::OutOfSharedMemory
                | Self::CudnnMissing
                | Self::DriverMismatch
                | Self::CpuFallback
                | Self::NcclFailed
                | Self::SetupFailed
                | Self::PackagesFailed
                | Self::OutputMissing
                | Self::CommandNotFound
        )
    }

    /// Whether a job that ends this way has left something to look into, with a worker to show it.
    pub fn is_worth_keeping(self) -> bool {
        self.is_a_bad_exit() || matches!(self, Self::Stalled | Self::OutputsFailed)
    }

    /// Whether a job that ends this way is `cancelled`.
    pub fn is_a_cancel(self) -> bool {
        matches!(
            self,
            Self::Cancelled
                | Self::Superseded
                | Self::ParentCancelled
                | Self::Abandoned
                | Self::Pruned
        )
    }

    /// Attaches the sentence that a person reads.
    pub fn because(self, message: impl Into<String>) -> Cause {
        Cause { reason: self, message: message.into() }
    }
}

shown_as_serialized!(Reason);

/// A reason for programs, with its message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// What happened.
    pub reason: Reason,
    /// The particulars, and what to do about them.
    pub message: String,
}
