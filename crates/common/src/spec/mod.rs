//! A job as its author writes it.

mod command;
mod judging;
mod matrix;
mod packages;
mod revision;
mod space;
pub mod steps;
mod values;

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use command::Command;
pub use matrix::{Combination, SEED};
pub use packages::{Manifest, Packages};
pub use revision::Revision;
pub(crate) use revision::baseline_branch;
pub use space::{Axis, Matrix};
pub use values::{Digest, EnvName, Priority};

use crate::document::{Document, Invalid, ensure};
use crate::text::{count, is_made_of, one_or_many, or_empty};
use crate::{Bytes, Cpus, Duration, Gate, GpuMemory, Gpus, MountName, Ranking, protocol};
pub(crate) use values::Scalar;

/// Linux refuses to start a program with a longer argument or variable.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;
const MIN_MEMORY: Bytes = Bytes(16 << 20);
const MAX_TEXT: usize = 255;
/// The most labels, outputs, gates, secrets, mounts or needs that a job has.
const MAX_ENTRIES: usize = 64;
const MAX_RETRIES: u32 = 100;
const MAX_NODES: u32 = 64;
const MAX_KEEP: Duration = Duration::minutes(24 * 60);

// A key's fingerprint is taken over this type's JSON, and keys are permanent. So fields keep their
// order, and each is left out when it is not given.
/// A Stoker job. `command` and one of `kind` or `model` are enough.
///
/// One format serves files, HTTP and NATS. It is YAML or JSON, in UTF-8 or UTF-16, with any line
/// ends. A time is written like `90s`, `2h` or `1h30m`. Where a field takes a list, a single item
/// needs no brackets.
///
/// The fields `command`, `setup`, `packages`, `env` and `secrets` are private: only the job's
/// worker is given them, or that of a retry. A member of the project can still reach them, by
/// changing a retry's code or by looking inside the running job. Every other field is public, and
/// so is whatever the job prints.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Stoker job", extend("anyOf" = [{"required": ["kind"]}, {"required": ["model"]}]))]
pub struct JobSpec {
    /// A name for people. By default, the model or kind.
    ///
    /// It need not be unique. Estimates and baselines go by earlier jobs of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What to run. A string runs in bash, or else sh, and stops at its first failure; a list runs
    /// directly.
    ///
    /// A string runs as a GitLab script does, with `errexit`, and with `pipefail` where the shell
    /// has it. So it fails even if the command before a `| tee` does. Write `|| true` after a
    /// command that may fail. As in any script, a failure before `&&` ends it only on its last
    /// line, so give the trainer a line of its own. Standard input is empty.
    pub command: Command,
    /// The model being trained, such as `ppo`. It decides the kind.
    ///
    /// Case does not matter. An unknown model is refused, unless the job also has a `kind`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The kind of job, such as `rl`, `supervised` or `cpu`. It decides the pool and image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// A pool to use instead of the kind's.
    ///
    /// A job that names its pool never falls back to another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// An image to use instead of the kind's.
    ///
    /// Its tag is looked up when the job is accepted, and every attempt and retry runs that digest.
    /// An image that the registry does not have is refused before any node is bought.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Whole GPUs, or a part of one such as 0.25. By default 1, or 0 in a pool without GPUs.
    ///
    /// A part may also be written as `1/4`. A job with a part gets that fraction of the node's CPUs
    /// and memory, of its project's quota and of the bill. JAX and TensorFlow would take the whole
    /// card's memory, so the job has `XLA_PYTHON_CLIENT_MEM_FRACTION` set to three quarters of its
    /// fraction, and `TF_FORCE_GPU_ALLOW_GROWTH=true`. Its `env` overrides those.
    ///
    /// If such a job runs out of GPU memory, it is tried again with twice the fraction, up to a
    /// whole card, at no cost to its `retries`. A job that succeeds on a whole GPU gets a hint if,
    /// over at least six readings, its mean use and its peak memory both fit in four fifths of a
    /// quarter or a half.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Gpus>,
    /// The nominal size of card needed: `24GB` and `24Gi` both fit an L4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<GpuMemory>,
    /// CPU cores. By default, the job's share of the node.
    ///
    /// Write it like `4`, `0.5` or `500m`. A job's share is the fraction that it takes of the
    /// node's GPUs. With no GPU it is the fraction that it takes of the CPUs, or else a quarter.
    /// That is a fraction of what other pods have left, down to half the usual share, below which
    /// the job waits. On Azure Batch and Cloud TPU a job has the whole node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    /// Host memory. By default, the job's share of the node.
    ///
    /// Write it with a unit, like `16Gi`, `24GB` or `24 gb`. It is at least `16Mi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// Environment variables. They are private. A value may name its own variable, or one of Stoker's.
    ///
    /// Values are kept as they are written, so `1e-4`, `3.10` and `007` stay so. A null is refused,
    /// and `""` is empty. `PATH: /opt/conda/bin:$PATH` and `OUT: ${STOKER_CHECKPOINT_DIR}/best` are
    /// filled in, and every other `$` stays.
    ///
    /// Stoker sets `STOKER_JOB_ID`, `STOKER_JOB_NAME`, `STOKER_PROJECT`, `STOKER_ATTEMPT` (from 1),
    /// `STOKER_CHECKPOINT_DIR` and `STOKER_CACHE_DIR`, and where they apply `STOKER_SWEEP_ID`,
    /// `STOKER_MOUNT_<NAME>` and the variables of `nodes`. A job may not set those,
    /// `NVIDIA_VISIBLE_DEVICES` or `CUDA_VISIBLE_DEVICES`. By default it has `PYTHONUNBUFFERED=1`.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<EnvName, Scalar>")]
    pub env: BTreeMap<EnvName, String>,
    /// Higher goes first. By default 0.
    ///
    /// It is from -1000 to 1000, or else `low` (-100), `normal` or `high` (100).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
    /// How long each attempt's command may run. By default 24 hours.
    ///
    /// That includes its `setup`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// How long the job may wait for each attempt. By default, without limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_timeout: Option<Duration>,
    /// How often the job's own failures are retried. By default 0.
    ///
    /// It is at most 100. The pause before a retry doubles from a second to about a minute.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_RETRIES))]
    pub retries: Option<u32>,
    /// Submitting the same key again in a project returns the first job.
    ///
    /// That holds for as long as the first job is kept. With a different spec, it is a conflict.
    /// `revision` is no part of that comparison.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Free-form and public, for search.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub labels: BTreeMap<String, String>,
    /// The folder to run in, relative to the job's file. Over HTTP and NATS, an upload's digest.
    ///
    /// The job runs in a fresh copy on each attempt, locally too. Stoker sends every file that git
    /// tracks or would add. It needs no `git` program, and follows `.gitignore` even without a
    /// repository. It never sends `.git`, `stoker-outputs` or the data folder.
    ///
    /// A `.stokerignore` has git's syntax and outranks git. `*.mp4` leaves out even tracked files,
    /// and `!data/vocab.bin` sends that file even if git ignores `data/`. Executable bits, empty
    /// folders and symbolic links are kept, with a warning for a link that leads out of the folder.
    ///
    /// The same files make the same archive, which is uploaded once for each project. It is stored
    /// as it is, so keep keys in `secrets`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Globs of the files to bring back, relative to the folder that the job runs in.
    ///
    /// `*`, `?` and `[...]` are as in a shell, and `**` crosses folders. Quote a glob that starts
    /// with `*`. A link to a file comes back as that file. A link to a folder is followed where the
    /// glob has a part for it, and `**` also follows one to the checkpoint folder.
    ///
    /// A command that succeeds fails as `output_missing` if an output with no wildcard does not
    /// exist, or if nothing in the list matches. It also does if all that matches was there before
    /// it started, while it has made other files. The files that it did make then come back
    /// instead. A job with no `outputs` is told in its log the largest new files that it leaves
    /// behind. A job that runs in a folder which others may write to gets back only what it names.
    ///
    /// Outputs are stored when an attempt ends, even after a failure, a stall, a timeout or a
    /// cancel, and the job keeps its node meanwhile. A glob that is too large does not cost the
    /// others, but fails a job that had succeeded as `outputs_failed`. They are not stored when the
    /// job is preempted and will run again, when its lease has lapsed, or when its node is lost. A
    /// kubelet that evicts a pod may not wait for them.
    ///
    /// When the kernel kills a pod's whole container for its memory, the worker is started once
    /// more, only to store the outputs. It finds those that are in the workdir or on a volume.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<String>")]
    pub outputs: Vec<String>,
    /// A command to run first, after `packages` are in place.
    ///
    /// It is written like `command`, and runs on the job's node, in the same folder and with the
    /// same variables. If it fails, the attempt ends as `setup_failed`. It is a process of its own,
    /// so what it exports or activates is gone afterwards, and what it leaves running is stopped.
    /// Locally it can change your own Python, unless the job has `packages`.
    ///
    /// `PIP_CACHE_DIR`, `UV_CACHE_DIR` and `CONDA_PKGS_DIRS` point into the project's
    /// `STOKER_CACHE_DIR`, unless the job sets them or runs with `run --local`. Jobs from GitLab
    /// have a cache for each GitLab project, and another for its protected refs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Command>,
    /// Secrets that the operator has given the project. Each becomes a variable of that name.
    ///
    /// With `run --local` and no config, each is your shell's variable of that name.
    ///
    /// The worker replaces a value with `[MASKED]` before output reaches its disk. It does the same
    /// for its JSON, Python and URL spellings, and for each line of 8 bytes or more in a value of
    /// several. That guards only against accidents. A secret that is printed in base64, coloured in
    /// part or wrapped over lines is not found, and nor is one in an output.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<EnvName>")]
    pub secrets: Vec<EnvName>,
    /// Volumes, such as data sets, that the operator has allowed the project.
    ///
    /// `STOKER_MOUNT_<NAME>` says where each is.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<MountName>")]
    pub mounts: Vec<MountName>,
    /// How long the job may be silent and idle. By default 30 minutes.
    ///
    /// Until the job has reported progress or used a GPU, it has three times as long. To turn this
    /// off, make it as long as `timeout`. A job that adds to a file of metrics is not silent, but a
    /// bar that `rich` redraws with nothing new is.
    ///
    /// A job that has used its GPU is idle when that is at 0% or has a fault. Until then, or with
    /// no GPU, its processes must also use less than a tenth of a core and write less than 10 kB a
    /// second. A job that shares its GPU is judged by its processes alone, and one whose GPU gives
    /// no reading is never idle.
    ///
    /// A job with `nodes` that has reported progress always counts as idle, because a stuck
    /// collective keeps its GPUs busy. It is silent when all its ranks are. So give `nodes: 1` to a
    /// job that trains on several GPUs of one node, and a longer time to one that evaluates or
    /// saves in silence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_timeout: Option<Duration>,
    /// Conditions on the metrics, such as `reward >= 195` or `mean(reward, 20) >= baseline`.
    ///
    /// They are judged once the command has succeeded. The signs are `>=`, `>`, `<=`, `<`, `==` and
    /// `!=`, and gates that no value can meet are refused. With `baseline`, `>` means the same as
    /// `>=`.
    ///
    /// A name alone is the metric's last value. `min(loss)`, `max(acc)` and `mean(reward)` are over
    /// all its values, and `mean(reward, 20)` is over the last 20, up to 10,000. Write
    /// `last(loss(avg))` for a metric whose own name looks like a function.
    ///
    /// A name is matched in upper or lower case, and `_` may stand for a space. Otherwise it means
    /// the only metric whose name ends so after a `/` or a space, so `ep_rew_mean` finds
    /// `rollout/ep_rew_mean`.
    ///
    /// A gate is missed if the value is `NaN`, if it was never reported, or if the name could mean
    /// several metrics. It is missed if the last value was null or unreadable, or was in a garbled
    /// report or a damaged file, because an earlier value never stands in for it. It is also missed
    /// if printed text cannot decide it: `0.000` does not pass `< 0.0001`, `195` does not pass `>=
    /// 195`, and `91%` is unclear beside `0.9`. A report or a file gives the exact number.
    #[serde(default, deserialize_with = "judging::gates", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<Gate>")]
    pub gates: Vec<Gate>,
    /// A newer submission in the project's group cancels the older ones.
    ///
    /// They end as `superseded`. A branch's name makes a good group. A repeated `key` and a retry
    /// supersede nothing. A job that will fit where another is stopping waits for that room, and
    /// buys no node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Makes a sweep: each combination of these variables' values, or each setting of a list. The
    /// values are public.
    ///
    /// Write it like `{LR: [1e-3, 3e-4], LAYERS: 1..3}`, or like `[{LR: 1e-3, NET: small}, {LR:
    /// 1e-4, NET: big}]`. Each job gets its values as variables. With `trials`, a variable may also
    /// be `{uniform: [0.1, 0.3]}`, or `{log_uniform: [1e-5, 1e-2]}`, which makes each power of ten
    /// as likely as the next. Use a range for whole numbers.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Matrix::is_empty")]
    pub matrix: Matrix,
    /// The most jobs of the sweep that run at once. By default, as many as there is room for.
    ///
    /// No node is bought for the rest.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub parallel: Option<u32>,
    /// Orders the sweep's results, like `max reward` or `min val_loss`. By default, the first gate.
    ///
    /// It takes the same statistics as `gates`, as in `min min(val_loss)`. Settings that succeeded
    /// come first, and those with no number last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<Ranking>,
    /// A folder of TensorBoard files, or a CSV file, that the job writes outside its own folder.
    ///
    /// Give each job a path of its own, as in `$STOKER_MOUNT_RUNS/$STOKER_JOB_ID`.
    ///
    /// Without this field, the worker reads the TensorBoard event files, and each `metrics.csv`
    /// with a `step` or an `epoch` column, in the job's folder and its checkpoint folder. It does
    /// not look behind links, in hidden folders or in installed packages. What was there before the
    /// command started does not count, and nor does a copy of an older event file.
    ///
    /// A metric is called by its tag or column, and Keras's `epoch_loss` becomes `loss` and
    /// `val_loss`. A tag that is in two unlike folders, as `add_scalars` writes it, gets each
    /// folder's path before it. Folders that differ only in their numbers are taken for successive
    /// runs. While several jobs with no `workdir` run in one folder, each reads only the event
    /// files that its own processes have named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    /// Python packages, which are built once: a `requirements.txt`, `pyproject.toml` or
    /// `pylock.toml` in the workdir, or a list. By default, the kind's.
    ///
    /// A requirements file may also end in `.in` or `.lock`, and any other is written as `-r NAME`.
    /// A `pyproject.toml` gives what `uv sync` installs, and a `uv.lock` beside it must be up to
    /// date. In a list such as `[torch, 'numpy<2', '-e .[train]']`, each item is a line of a
    /// requirements file, or such a file. `[]` installs nothing, even if the kind has packages. The
    /// image, or with `--local` this machine, needs `python3` 3.8 or later.
    ///
    /// uv does the installing. If it is not on the `PATH`, Stoker fetches version 0.14.0 and checks
    /// its hash. It reads `uv.toml`, `UV_*` variables, `PIP_INDEX_URL` and `PIP_EXTRA_INDEX_URL`,
    /// but not `pip.conf`. With a requirements file, an extra index is asked first, and the next
    /// only if it has no version that fits.
    ///
    /// For a private index, put the password in one of the job's `secrets`, and write
    /// `--extra-index-url https://ci:${INDEX_PASSWORD}@packages.example.com/simple`. In a file,
    /// `${NAME}` is filled in only inside a URL. In the job's own list it can be anywhere.
    ///
    /// A build has no mounts and no GPU. It is given only those of the job's variables and secrets
    /// that its requirements name, or whose names begin with `UV_`, `PIP_`, `CMAKE_`, `CUDA_HOME`,
    /// `TORCH_CUDA_ARCH_LIST`, `FORCE_CUDA`, `MAX_JOBS`, `CFLAGS`, `CXXFLAGS`, `LDFLAGS`, `PATH`,
    /// `NETRC`, `SSL_CERT_`, `GIT_CONFIG_`, `GIT_SSH`, `HTTP_PROXY`, `HTTPS_PROXY` or `NO_PROXY`.
    /// Secrets, and other values of eight characters or more, are masked in its log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packages: Option<Packages>,
    /// Runs each setting this many times, with `SEED` from 1, and judges it by the mean.
    ///
    /// It needs no `matrix`. A seed that is done gives its GPU back, and stays `running` as
    /// `awaiting_seeds` until the others are. Its worker has gone by the time of the verdict, so
    /// its checkpoint is kept as a failed job's is. If a seed crashes or is cancelled, the setting
    /// fails without being judged, and a retry runs all its seeds again. `--matrix SEED=1..3` also
    /// makes three jobs, but each of those is judged alone.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub seeds: Option<u32>,
    /// Makes the sweep a search, which draws this many settings from `matrix`.
    ///
    /// The draws come from a Sobol sequence, so they are evenly spread. The same `matrix` always
    /// gives the same settings, and more trials add to them. `stoker validate` lists them.
    ///
    /// A search passes if its best setting passes the gates, even if others miss them or crash. The
    /// best is the first by `rank` of those that ran to their end. With no `rank` and no gate there
    /// is no best, so every trial has to succeed. Cancelling a trial ends the search as
    /// `cancelled`.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub trials: Option<u32>,
    /// Whether to stop the trials that fall behind the others in `rank`.
    ///
    /// At least two other trials must have got as far, not counting those that crashed. The trial
    /// whose latest value is the best of all is never stopped, and nor is one in its last tenth.
    /// With `seeds`, a setting is compared by their mean once most have reached the step, and they
    /// are stopped together. If jobs report no total, nothing is stopped until one has finished. A
    /// restart of the dispatcher changes nothing.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "std::ops::Not::not")]
    pub stop_early: bool,
    /// The branch whose runs are the baseline. By default, GitLab's default branch, or else `main`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    /// The commit that the workdir is from. The CLI and GitLab fill it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    /// Runs the command on this many nodes together, each with the job's `gpus`, `cpus` and `memory`.
    ///
    /// It is at most 64. A job that needs more nodes than its pool's `max`, or more GPUs than its
    /// project's quota, is refused. Azure Batch and Cloud TPU refuse the field.
    ///
    /// Each node has `STOKER_NODES`, `STOKER_NODE_RANK`, and `STOKER_NODE_ADDRESSES`, which lists
    /// the nodes' IP addresses in order, with commas between. A job with `nodes: 1` has them too,
    /// so one script can serve any count. A node's address is the one from which it reaches the
    /// dispatcher, and the nodes must be able to reach one another on that network.
    ///
    /// The launchers' variables are set as well, and `env` overrides them. `MASTER_ADDR` is rank
    /// 0's address, `MASTER_PORT` is a port that is kept free there, `JAX_COORDINATOR_ADDRESS` has
    /// both, and `NODE_RANK` is this node's rank. For `torchrun` there are `PET_NNODES`,
    /// `PET_NODE_RANK`, `PET_MASTER_ADDR`, `PET_MASTER_PORT`, `PET_LOCAL_ADDR` and
    /// `PET_NPROC_PER_NODE`, which is `gpus` or else 1. `NCCL_SOCKET_IFNAME` and
    /// `GLOO_SOCKET_IFNAME` name the interface that has the node's address, unless the image or the
    /// pool sets them. A job with no GPU has `ACCELERATE_USE_CPU=true`, because accelerate forms no
    /// group otherwise.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NODES))]
    pub nodes: Option<u32>,
    /// Jobs that must succeed first, and whose outputs it starts with: names in the same file, or the
    /// ids of earlier jobs.
    ///
    /// An earlier job must be in the same project, and may still be running. An unknown name and a
    /// cycle are refused, and so is a `key` that was used after another run of the parent. A GitLab
    /// pipeline can need only the jobs of its own GitLab project, from refs that are just as
    /// protected. No job can need one that Stoker ran as GitLab's runner, because GitLab has its
    /// files.
    ///
    /// The parents' outputs are fetched after the workdir and before `setup`. They keep their
    /// paths, and replace files of the same names. A job gets the outputs of its own parents, and
    /// not of theirs. From a sweep it gets those of the best job, so that sweep needs a `rank` or a
    /// gate. Retention spares them until the job has ended, and its node needs room for them twice.
    ///
    /// Two parents may not have the same output file. If both name it, the jobs are refused. If
    /// only their globs match it and their copies differ, the child fails before its command
    /// starts. A job with no `workdir` has the outputs put where it runs, and in a local folder or
    /// on a volume it fails rather than replace a different file.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<String>")]
    pub needs: Vec<String>,
    /// How long to keep its place open for `stoker exec` and `cp` if it fails. It pays for that time.
    ///
    /// It is at most 24 hours. The job's log and outputs are stored as usual, and it stays
    /// `running` with the reason `kept` until the time is up or it is cancelled. It then fails just
    /// as it would have. `stoker run`, its webhook, the steps that need it and any retry all wait
    /// for that.
    ///
    /// Only the last attempt is kept, and only if its command or `setup` failed, it stalled, or its
    /// outputs were missing or could not be stored. Of several nodes only the one that failed stays
    /// open, though the job pays for all. The keeping ends early if the job is preempted, or if its
    /// worker is silent for two minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_on_failure: Option<Duration>,
}

/// Stands in the schema for a list whose brackets may be left off a single item.
#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
#[expect(dead_code, reason = "only its schema is used")]
pub(crate) enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl fmt::Debug for JobSpec {
    /// Leaves out the command and `env`, which are private.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("JobSpec").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Document for JobSpec {
    const NOUN: &'static str = "job";
    const HINTS: &'static [(&'static str, &'static str)] = &[
        ("", "a job is fields such as `model: ppo` and `command: python train.py`"),
        ("command", "write it like `command: python train.py`"),
        ("env", "write it like `env: {SEED: 7}`"),
        ("labels", "write it like `labels: {team: vision}`"),
        ("resources", "give `gpus`, `gpu_memory`, `cpus` and `memory` at the top level"),
        ("matrix", "write it like `matrix: {LR: [0.01, 0.001], SEED: [1, 2]}`"),
        (
            "metrics",
            "give one path, like `metrics: /mnt/runs/$STOKER_JOB_ID`; conditions go in `gates`",
        ),
        ("packages", "write it like `packages: requirements.txt` or `packages: [numpy, torch]`"),
        ("requirements", "use `packages`"),
        ("num_nodes", "use `nodes`"),
        ("nnodes", "use `nodes`"),
        ("replicas", "use `nodes`"),
        ("sweep", "use `matrix`"),
        ("depends_on", "use `needs`"),
        ("dependencies", "use `needs`"),
        ("after", "use `needs`"),
        ("steps", "write each step as a job, with a line of `---` between, and give it `needs`"),
        ("seed", "use `seeds: 3` for three runs, or `env: {SEED: 7}` for one"),
        ("early_stopping", "use `stop_early: true`"),
        ("checkpoints", "save them in the folder that STOKER_CHECKPOINT_DIR names"),
        ("artifacts", "use `outputs`"),
        ("before_script", "use `setup`"),
        ("args", "put the arguments in `command`"),
        ("script", "use `command`"),
        ("variables", "use `env`"),
        ("project", "it comes from --project, or from the NATS subject"),
    ];

    fn finish(mut self) -> Result<Self, Invalid> {
        for word in [&mut self.model, &mut self.kind, &mut self.pool].into_iter().flatten() {
            *word = word.trim().to_lowercase();
        }
        for (field, text) in [
            ("name", &self.name),
            ("model", &self.model),
            ("kind", &self.kind),
            ("pool", &self.pool),
            ("key", &self.key),
            ("group", &self.group),
            ("metrics", &self.metrics),
            ("baseline", &self.baseline),
        ] {
            if let Some(text) = text {
                ensure(!text.trim().is_empty(), field, "is empty; give it a value or remove it")?;
                check_text(field, text)?;
            }
        }
        if let Some(image) = &self.image {
            check_image("image", image)?;
        }
        ensure(
            self.model.is_some() || self.kind.is_some(),
            "model",
            "is missing; give a `model`, such as `ppo`, or a `kind`, such as `rl`",
        )?;
        self.command.check("command", "python train.py")?;
        self.check_amounts()?;
        self.check_files()?;
        self.check_matrix()?;
        self.revision.iter().try_for_each(Revision::check)?;
        self.secrets.sort();
        self.secrets.dedup();
        self.mounts.sort();
        self.mounts.dedup();
        self.needs.sort();
        self.needs.dedup();
        self.needs.iter().try_for_each(|name| check_text("needs", name))?;
        if let Some(name) = self.secrets.iter().find(|name| self.env.contains_key(name)) {
            return Err(Invalid::new(format!("env.{name}"), "is also in `secrets`; keep one"));
        }
        for (name, value) in &self.env {
            let field = format!("env.{name}");
            check_argument(&field, name.as_str().len() + 1 + value.len(), value)?;
        }
        for (field, count) in [
            ("labels", self.labels.len()),
            ("outputs", self.outputs.len()),
            ("gates", self.gates.len()),
            ("secrets", self.secrets.len()),
            ("mounts", self.mounts.len()),
            ("needs", self.needs.len()),
        ] {
            let too_many = format!("has too many entries; the most is {MAX_ENTRIES}");
            ensure(count <= MAX_ENTRIES, field, too_many)?;
        }
        self.check_judging()?;
        for (name, value) in &self.labels {
            check_text("labels", name)?;
            ensure(
                !name.is_empty() && !name.contains('='),
                "labels",
                "a label's name cannot be empty or contain `=`",
            )?;
            check_text(&format!("labels.{name}"), value)?;
        }
        Ok(self)
    }
}

impl JobSpec {
    /// Its name, or else its model or kind.
    pub fn title(&self) -> &str {
        [&self.name, &self.model, &self.kind].into_iter().flatten().next().map_or("", |it| it)
    }

    /// What orders its sweep, if it is one.
    pub fn ranking(&self) -> Option<Ranking> {
        self.rank.clone().or_else(|| self.gates.first().filter(|_| self.is_sweep())?.ranking())
    }

    fn check_files(&self) -> Result<(), Invalid> {
        ensure(
            self.workdir.as_ref().is_none_or(|path| !path.trim().is_empty()),
            "workdir",
            "is empty; write `workdir: .` for the folder that the job's file is in",
        )?;
        self.packages.iter().try_for_each(|it| it.check("packages"))?;
        if let Some(setup) = &self.setup {
            setup.check("setup", "pip install -r requirements.txt")?;
            ensure(
                !matches!(setup, Command::Direct(words) if words[0].trim().contains(' ')),
                "setup",
                "a list is one program and its arguments; write several commands as lines under \
                 `setup: |`",
            )?;
        }
        self.outputs.iter().enumerate().try_for_each(|(index, glob)| {
            let field = format!("outputs[{index}]");
            check_text(&field, glob)?;
            ensure(!glob.trim().is_empty(), &field, "is empty; name a file, a folder or a glob")?;
            ensure(!glob.contains(", "), &field, "looks like several; write them like `[a, b]`")?;
            ensure(
                !glob.contains(protocol::CHECKPOINT_VARIABLE),
                &field,
                "takes no variables; run `ln -s \"$STOKER_CHECKPOINT_DIR\" ckpt`, and list `ckpt`",
            )?;
            ensure(
                !glob.starts_with(['/', '~']) && glob.split('/').all(|part| part != ".."),
                &field,
                "must be inside the folder that the job runs in; give a relative path with no `..`",
            )?;
            ensure(
                !glob.starts_with('!') && !glob.contains(['{', '$', '\\']),
                &field,
                "takes only `*`, `?`, `[...]` and `**`, with `/` between folders; list each name",
            )?;
            let problem = |error: glob::PatternError| format!("is not a glob: {}", error.msg);
            glob::Pattern::new(glob).map(drop).map_err(|error| Invalid::new(field, problem(error)))
        })
    }

    fn check_amounts(&self) -> Result<(), Invalid> {
        for (field, is_zero) in [
            ("cpus", self.cpus == Some(Cpus(0))),
            ("timeout", self.timeout == Some(Duration::ZERO)),
            ("queue_timeout", self.queue_timeout == Some(Duration::ZERO)),
            ("parallel", self.parallel == Some(0)),
            ("nodes", self.nodes == Some(0)),
            ("seeds", self.seeds == Some(0)),
            ("trials", self.trials == Some(0)),
        ] {
            ensure(!is_zero, field, "must be more than zero; remove it to get the default")?;
        }
        ensure(
            self.stall_timeout != Some(Duration::ZERO),
            "stall_timeout",
            "must be more than zero; to turn it off, make it as long as `timeout`",
        )?;
        ensure(
            self.keep_on_failure <= Some(MAX_KEEP),
            "keep_on_failure",
            format!("is too long; the most is {MAX_KEEP}"),
        )?;
        ensure(
            self.memory.is_none_or(|memory| memory >= MIN_MEMORY),
            "memory",
            format!("is too little to start a container; the least is {MIN_MEMORY}"),
        )?;
        ensure(
            self.gpus.is_none_or(|gpus| gpus.is_fraction() || gpus == gpus.floor()),
            "gpus",
            "must be a whole number, or less than 1 to share a card",
        )?;
        ensure(
            self.nodes <= Some(MAX_NODES),
            "nodes",
            format!("is too many; the most is {MAX_NODES}"),
        )?;
        ensure(
            self.nodes <= Some(1) || !self.gpus.is_some_and(Gpus::is_fraction),
            "gpus",
            "must be whole in a job of several `nodes`; it is what each of them has",
        )?;
        let mut own = self.env.keys().filter(|_| self.nodes.is_some());
        if let Some(name) = own.find(|it| protocol::RANK_VARIABLES.contains(&it.as_str())) {
            return Err(Invalid::new(
                format!("env.{name}"),
                "is set by Stoker for `nodes`; remove it",
            ));
        }
        ensure(
            self.gpus != Some(Gpus(0)) || self.gpu_memory.is_none(),
            "gpu_memory",
            "means nothing with `gpus: 0`; remove one of them",
        )?;
        ensure(
            self.retries.unwrap_or(0) <= MAX_RETRIES,
            "retries",
            format!("is too many; the most is {MAX_RETRIES}"),
        )
    }
}

/// Public text is printed in terminals, so it may hold no control characters.
fn check_text(field: &str, text: &str) -> Result<(), Invalid> {
    ensure(
        text.len() <= MAX_TEXT,
        field,
        format!("is {} bytes long; the most is {MAX_TEXT}", text.len()),
    )?;
    ensure(!text.contains(char::is_control), field, "must be one line, with no control characters")
}

fn check_argument(field: &str, length: usize, text: &str) -> Result<(), Invalid> {
    ensure(
        length <= MAX_ARGUMENT,
        field,
        "is over 128 KiB, which Linux cannot pass to a program; use a file",
    )?;
    ensure(
        !text.contains('\0'),
        field,
        "contains a NUL character, which cannot be passed to a program",
    )
}

pub(crate) fn check_image(field: &str, image: &str) -> Result<(), Invalid> {
    // It must not pass for a flag, or for a file on a node.
    let plausible = image.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && image.len() <= 512
        && is_made_of(image, "._-/:@[]")
        && !image.contains("://");
    ensure(
        plausible,
        field,
        "is not an image reference; write it like `registry.example.com/train:1`",
    )
}
