//! A job's public record: all that events, lists and pod specs may carry.
//!
//! These types are stored and sent, so a new field needs a default and none may be renamed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::gitlab::{GitlabJob, Via};
use crate::text::{joined, shown_as_serialized};
use crate::{
    AttemptId, Bytes, Cause, Combination, Cpus, Digest, Duration, Environment, GateResult,
    GpuMemory, Gpus, JobId, KindName, MountName, PoolName, Progress, Project, Pruning, Ranking,
    Reason, Resources, Revision, Shared, Timestamp, exit,
};

/// A job as it reads back. Its commands, `env` and secrets are private, and never part of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// Unique to this dispatcher's store.
    pub id: JobId,
    /// The name it was given, or else its model or kind.
    pub name: String,
    /// The project it belongs to.
    pub project: Project,
    /// The sweep it is part of.
    pub sweep: Option<JobId>,
    /// Its own values of the sweep's variables.
    #[serde(default)]
    pub matrix: Shared<Combination>,
    /// The most jobs of its sweep that run at once.
    pub parallel: Option<u32>,
    /// What its sweep is ranked by.
    pub rank: Option<Ranking>,
    /// How many runs each setting of its sweep has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seeds: Option<u32>,
    /// How many settings its sweep has drawn, if that is a search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trials: Option<u32>,
    /// Whether it is stopped if it falls behind the rest of its sweep.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stop_early: bool,
    /// What it was compared with, if it has been stopped so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pruning: Option<Box<Pruning>>,
    /// The branch that it is compared with, if it names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    /// The commit that it runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Shared<Revision>>,
    /// The group in which a newer job supersedes it.
    pub group: Option<String>,
    /// Its idempotency key.
    pub key: Option<String>,
    /// The job that `stoker retry` made this one from.
    pub retry_of: Option<JobId>,
    /// The job whose checkpoint it starts from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_from: Option<JobId>,
    /// The earlier sweep of which its own repeats only some settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<JobId>,
    /// The jobs and sweeps that must succeed before it starts.
    #[serde(rename = "needs", default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Shared<Vec<Parent>>,
    /// The jobs and sweeps of its file, its own among them, if that has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Shared<Vec<JobId>>,
    /// The GitLab job that it comes from.
    pub gitlab: Option<Box<GitlabJob>>,
    /// It is cancelled if whoever follows it does not renew this in time.
    pub lease: Option<Duration>,
    /// Its model, in lower case.
    pub model: Option<String>,
    /// The kind it was routed as.
    pub kind: KindName,
    /// The pool it runs in.
    pub pool: PoolName,
    /// The only pools that it may move to. Null if there is no such limit.
    pub allowed_pools: Option<Vec<PoolName>>,
    /// The image it runs in, where its pool uses images.
    pub image: Option<String>,
    /// What `image` pointed to when the job was accepted. Every attempt runs exactly this.
    pub image_digest: Option<String>,
    /// Why the image may not be what its tag points to now.
    pub image_warning: Option<String>,
    /// Why it went to that pool.
    pub route: Route,
    /// What it asked for.
    #[serde(flatten)]
    pub needs: Needs,
    /// Higher goes first.
    pub priority: i32,
    /// How long and how often it may try.
    #[serde(flatten)]
    pub limits: Limits,
    /// Free-form, for search.
    pub labels: Shared<BTreeMap<String, String>>,
    /// The archive of the folder that it runs in.
    pub workdir: Option<Digest>,
    /// The Python environment that it runs in, or that it builds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packages: Option<Box<Environment>>,
    /// Whether it has a `setup` command.
    #[serde(default)]
    pub has_setup: bool,
    /// The globs of the files that it brings back.
    #[serde(default)]
    pub outputs: Shared<Vec<String>>,
    /// The volumes that it is given.
    #[serde(default)]
    pub mounts: Vec<MountName>,
    /// The conditions on its final metrics.
    #[serde(default)]
    pub gates: Shared<Vec<GateResult>>,
    /// Where it is in its life.
    pub state: State,
    /// Why it waits or why it ended.
    pub reason: Option<Reason>,
    /// The reason in words.
    pub message: Option<String>,
    /// What to do about its failure, or about a GPU that it has hardly used.
    pub hint: Option<String>,
    /// The command's exit code, once the job has ended; 128 + N for signal N.
    pub exit_code: Option<i32>,
    /// Every try, oldest first.
    pub attempts: Vec<Attempt>,
    /// What the latest attempt has reported.
    pub progress: Progress,
    /// When it was accepted.
    pub submitted_at: Timestamp,
    /// When its command first started.
    pub started_at: Option<Timestamp>,
    /// When it reached its final state.
    pub finished_at: Option<Timestamp>,
    /// Where its time has gone.
    #[serde(default)]
    pub times: Times,
    /// What its ended attempts cost, with the boots that they waited for, where its pool has a
    /// price.
    pub cost: Option<Cost>,
}

impl Job {
    /// The latest attempt's id.
    pub fn last_attempt(&self) -> Option<AttemptId> {
        self.attempts.last().map(|attempt| AttemptId::new(self.id, attempt.number))
    }

    /// Whether `id` is one of the ranks of the latest attempt.
    pub fn is_at(&self, id: AttemptId) -> bool {
        self.last_attempt() == Some(id.at(0)) && id.rank < self.needs.ranks()
    }

    /// Its id in GitLab, if Stoker runs it as a runner.
    pub fn build(&self) -> Option<u64> {
        self.gitlab
            .as_ref()
            .filter(|it| it.via == Via::Runner && !self.is_builder())
            .map(|it| it.job)
    }

    /// Whether it builds other jobs' packages.
    pub fn is_builder(&self) -> bool {
        self.packages.as_ref().is_some_and(|it| it.builder == self.id)
    }

    /// The job that has yet to build its packages.
    pub fn awaited_builder(&self) -> Option<JobId> {
        let unbuilt = self.packages.as_ref().filter(|it| it.versions.is_none());
        unbuilt.map(|it| it.builder).filter(|&builder| builder != self.id)
    }

    /// The id that its submission has, which in a sweep is the sweep's.
    pub fn whole(&self) -> JobId {
        self.sweep.unwrap_or(self.id)
    }

    /// The parents that have yet to succeed.
    pub fn awaited_parents(&self) -> impl Iterator<Item = JobId> {
        self.parents.iter().filter(|it| it.succeeded_at.is_none()).map(|it| it.id)
    }

    /// When it no longer had a parent to wait for. `None` while it has.
    pub fn unblocked_at(&self) -> Option<Timestamp> {
        self.parents.iter().try_fold(self.submitted_at, |at, it| Some(at.max(it.succeeded_at?)))
    }

    /// Whether a CI job is waiting for this job alone, against a timeout of its own.
    pub fn is_awaited(&self) -> bool {
        self.gitlab.is_some() && self.sweep.is_none()
    }

    /// The CI pipeline that it is from. Later pipelines have greater numbers.
    pub fn pipeline(&self) -> Option<u64> {
        self.gitlab.as_ref()?.pipeline
    }

    /// How the ids of its pipeline's announcements start.
    pub fn announcement_prefix(&self) -> Option<String> {
        self.pipeline().map(GitlabJob::announcement_prefix)
    }

    /// Whether whoever submitted it may cancel another job of its project.
    pub fn may_cancel(&self, other: &Self) -> bool {
        self.gitlab.as_ref().is_none_or(|it| it.commands(other.gitlab.as_deref()))
    }

    /// The jobs that it shares caches and environments with.
    pub fn scope(&self) -> String {
        scope(&self.project, self.gitlab.as_deref())
    }

    /// The folder of its package cache. Builders have their own, which no other job can change.
    pub fn cache_name(&self) -> String {
        self.scope() + if self.is_builder() { ".builders" } else { "" }
    }

    /// The image as nodes are to pull it, with its environment if that is in a registry.
    pub fn exact_image(&self) -> Option<String> {
        self.environment_image().cloned().or_else(|| self.base_image())
    }

    /// The image that has its environment, if there is one.
    pub fn environment_image(&self) -> Option<&String> {
        self.packages.as_ref().filter(|_| !self.is_builder())?.image.as_ref()
    }

    /// That image, if it is how the environment reaches `pool`.
    pub fn environment_image_in(&self, pool: &crate::config::Pool) -> Option<&String> {
        self.environment_image().filter(|_| pool.pulls_environments())
    }

    /// The image that it was accepted with.
    pub fn base_image(&self) -> Option<String> {
        Some(exact_image(self.image.as_deref()?, self.image_digest.as_deref()))
    }

    /// The latest attempt that brought outputs back.
    pub fn attempt_with_outputs(&self) -> Option<&Attempt> {
        self.attempts.iter().rev().find(|attempt| attempt.outputs.is_some())
    }

    /// The latest attempt that has left a checkpoint.
    pub fn attempt_with_checkpoint(&self) -> Option<&Attempt> {
        self.attempts.iter().rfind(|attempt| attempt.checkpoint.is_some())
    }

    /// Sets `reason` and `message` together.
    pub fn set_cause(&mut self, cause: Option<Cause>) {
        (self.reason, self.message) = cause.map(|cause| (cause.reason, cause.message)).unzip();
    }

    /// What `stoker run` exits with for this job once it has ended.
    pub fn exit_status(&self) -> u8 {
        match self.reason {
            Some(Reason::Completed) => 0,
            Some(reason) if reason.is_a_cancel() => exit::CANCELLED,
            Some(Reason::Timeout | Reason::QueueTimeout | Reason::Stalled) => exit::TIMEOUT,
            Some(Reason::GateMissed) => exit::GATE,
            Some(Reason::ParentFailed) => 1,
            Some(reason) if reason.is_a_bad_exit() => self
                .exit_code
                .and_then(|code| code.try_into().ok())
                .filter(|&code| code != 0)
                .unwrap_or(1),
            _ => exit::INFRASTRUCTURE,
        }
    }
}

/// A job or a sweep that another job needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Parent {
    /// Its id.
    pub id: JobId,
    /// When it was found to have succeeded.
    pub succeeded_at: Option<Timestamp>,
    /// The attempt whose outputs the job starts with. Of a sweep, that is its best job's.
    pub outputs: Option<AttemptId>,
}

impl From<JobId> for Parent {
    fn from(id: JobId) -> Self {
        Self { id, succeeded_at: None, outputs: None }
    }
}

/// Names the jobs that trust one another. What a GitLab job leaves behind reaches no other GitLab
/// project, and from an unprotected ref no protected one.
pub fn scope(project: &Project, origin: Option<&GitlabJob>) -> String {
    let Some(origin) = origin else { return project.to_string() };
    let refs = if origin.protected { "protected" } else { "unprotected" };
    format!("{project}.gitlab-{}.{refs}", origin.project_id)
}

/// A reference with its digest, where that is known.
pub fn exact_image(image: &str, digest: Option<&str>) -> String {
    match digest {
        Some(digest) if !image.contains('@') => format!("{image}@{digest}"),
        _ => image.to_owned(),
    }
}

/// Where a job's time has gone, over all its attempts, in seconds. The parts add up to its age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Times {
    /// Waiting for the jobs that it needs.
    #[serde(default)]
    pub needs_s: f64,
    /// Waiting for its packages to be built.
    #[serde(default)]
    pub build_s: f64,
    /// Waiting for its turn, for stock, between attempts, or for its other seeds.
    pub queue_s: f64,
    /// Waiting for its node to boot, show its GPUs and pass its check.
    pub boot_s: f64,
    /// Waiting for its image, on a node that was ready and did not have it.
    pub pull_s: f64,
    /// Starting its pod and worker.
    pub start_s: f64,
    /// Fetching its workdir and running its `setup`.
    #[serde(default)]
    pub setup_s: f64,
    /// Running its command.
    pub run_s: f64,
    /// Storing its outputs.
    #[serde(default)]
    pub save_s: f64,
    /// Being kept open after it had failed.
    #[serde(default)]
    pub kept_s: f64,
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            ("needs", self.needs_s),
            ("build", self.build_s),
            ("queue", self.queue_s),
            ("boot", self.boot_s),
            ("pull", self.pull_s),
            ("start", self.start_s),
            ("setup", self.setup_s),
            ("run", self.run_s),
            ("save", self.save_s),
            ("kept", self.kept_s),
        ];
        let is_shown = |&(name, time): &(_, f64)| {
            time > 0.0 || ["queue", "boot", "pull", "start", "run"].contains(&name)
        };
        let word = |(name, time)| format!("{name} {}", Duration::from_seconds(time).approximate());
        f.write_str(&joined(parts.into_iter().filter(is_shown).map(word), ", "))
    }
}

/// Where a job is in its life.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Waiting for a node.
    Queued,
    /// Has a node; its command has not begun.
    Starting,
    /// Its worker has it. Before and after its command, its `reason` says what is going on.
    Running,
    /// Its command exited with 0, its gates passed, and its outputs were stored.
    Succeeded,
    /// It ended badly and has no retry left.
    Failed,
    /// Someone cancelled it, or it was pruned, superseded or abandoned.
    Cancelled,
}

impl State {
    /// The states that a job can still leave.
    pub const UNFINISHED: [Self; 3] = [Self::Queued, Self::Starting, Self::Running];
    /// The states that a job never leaves.
    pub const FINAL: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Cancelled];

    /// Whether the job has ended for good.
    pub fn is_final(self) -> bool {
        Self::FINAL.contains(&self)
    }
}

shown_as_serialized!(State);

impl FromStr for State {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.into_deserializer())
    }
}

/// What a job asks of each of its nodes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Needs {
    /// Whole GPUs, or a part of one.
    pub gpus: Gpus,
    /// The least memory that each GPU must have.
    pub gpu_memory: Option<GpuMemory>,
    /// CPU cores; null means the job's share of the node.
    pub cpus: Option<Cpus>,
    /// Host memory; null means the job's share of the node.
    pub memory: Option<Bytes>,
    /// How many nodes it runs on together, if it has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
}

impl Needs {
    /// How many workers each attempt has.
    pub fn ranks(self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    /// The GPUs of all its nodes.
    pub fn all_gpus(self) -> Gpus {
        Gpus(self.gpus.0.saturating_mul(self.ranks().into()))
    }

    /// The same, where a node on which it has none counts as one.
    pub fn weight(self) -> Gpus {
        if self.gpus > 0 { self.all_gpus() } else { Gpus::whole(self.ranks()) }
    }
}

/// How long and how often a job may try.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    /// How long each attempt's command may run.
    pub timeout: Duration,
    /// How long the job may wait for each attempt.
    pub queue_timeout: Option<Duration>,
    /// How long it may be silent and idle.
    #[serde(default = "Limits::usual_stall_timeout")]
    pub stall_timeout: Duration,
    /// How often its own failures are retried.
    pub retries: u32,
    /// How long its place is kept open if it fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_on_failure: Option<Duration>,
}

impl Limits {
    pub(crate) fn usual_stall_timeout() -> Duration {
        Duration::minutes(30)
    }
}

/// Why a job went to its pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    /// The rule that decided.
    pub reason: RouteReason,
    /// The decision in words.
    pub message: String,
}

/// The rule that chose a job's pool. Later releases may add rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RouteReason {
    /// The first pool of the kind that its model belongs to.
    Model,
    /// The first pool of the kind that it named.
    Kind,
    /// A later pool of its kind, because the earlier ones are too small.
    Size,
    /// The pool that it named.
    Pool,
    /// Another pool of its kind, because its own could not get nodes.
    Fallback,
    /// The next pool of its kind with larger cards, because it ran out of GPU memory.
    CudaOutOfMemory,
    /// A rule from a later release.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// One try at running a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    /// Counts from 1.
    pub number: u32,
    /// The pool it ran in.
    pub pool: PoolName,
    /// The node it ran on. Until Slurm or Cloud TPU has found one, what stands for them all.
    pub node: Option<String>,
    /// Each node's part in it, if the job gives `nodes`. The attempt's own `node` and log are rank 0's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<Member>,
    /// The first of those to fail, whose cause, exit code and last lines are the attempt's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_rank: Option<u32>,
    /// What it held on each node.
    pub resources: Resources,
    /// If that is part of a GPU: which of the node's cards that its project shares.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<u32>,
    /// When it was given its node.
    pub placed_at: Timestamp,
    /// How much of the wait before that was for the node to come up.
    #[serde(default)]
    pub boot: Duration,
    /// When the node was known to have the image. On a warm node, that is `placed_at`.
    pub pulled_at: Option<Timestamp>,
    /// Why the node could not pull the image, the last time that it could not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_failure: Option<String>,
    /// When its worker took it up.
    pub started_at: Option<Timestamp>,
    /// The GPUs that its worker found, in words, once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus_found: Option<String>,
    /// The major version of their driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<u32>,
    /// How much of the time since went on its workdir and `setup`.
    #[serde(default)]
    pub setup: Duration,
    /// How much went on storing its outputs.
    #[serde(default)]
    pub saving: Duration,
    /// When it had failed, if its place was kept open from then on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
    /// Why it ended.
    pub reason: Option<Reason>,
    /// The reason in words.
    pub message: Option<String>,
    /// The command's exit code; 128 + N for signal N.
    pub exit_code: Option<i32>,
    /// If it failed, the lines of its output that show why.
    #[serde(default)]
    pub last_lines: Vec<String>,
    /// How long its log is, by its worker's last word. What storage lacks of that has been lost.
    #[serde(default)]
    pub log_bytes: u64,
    /// What it brought back.
    pub outputs: Option<Outputs>,
    /// Where it has left a checkpoint, if it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoint>,
}

/// Where an attempt has left what it saved in `STOKER_CHECKPOINT_DIR`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Checkpoint {
    /// In that folder, which its pool keeps.
    Folder,
    /// Among its outputs, as `stoker-checkpoint/`.
    Outputs,
}

impl Attempt {
    /// One that holds nothing, and has done nothing yet.
    pub fn new(number: u32, pool: PoolName, placed_at: Timestamp) -> Self {
        Self {
            number,
            pool,
            node: None,
            ranks: Vec::new(),
            failed_rank: None,
            resources: Resources::default(),
            card: None,
            placed_at,
            boot: Duration::ZERO,
            pulled_at: None,
            pull_failure: None,
            started_at: None,
            gpus_found: None,
            driver: None,
            setup: Duration::ZERO,
            saving: Duration::ZERO,
            kept_at: None,
            finished_at: None,
            reason: None,
            message: None,
            exit_code: None,
            last_lines: Vec::new(),
            log_bytes: 0,
            outputs: None,
            checkpoint: None,
        }
    }

    /// How many workers it has.
    pub fn width(&self) -> u32 {
        self.ranks.len().max(1) as u32
    }

    /// The node of one rank. Slurm names only all of them together.
    pub fn node_of(&self, rank: u32) -> Option<&String> {
        self.ranks.get(rank as usize).and_then(|it| it.node.as_ref()).or(self.node.as_ref())
    }

    /// The node of each rank.
    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        (0..self.width()).filter_map(|rank| self.node_of(rank))
    }

    /// Its nodes in words, once it has any.
    pub fn place(&self) -> Option<String> {
        let mut nodes: Vec<_> = self.nodes().collect();
        nodes.dedup();
        (!nodes.is_empty()).then(|| joined(nodes, ", "))
    }

    /// The node that its ending says something about.
    pub fn failed_node(&self) -> Option<&String> {
        self.node_of(self.failed_rank.unwrap_or(0))
    }

    /// How long one rank's log is, by its worker's last word.
    pub fn log_bytes_of(&self, rank: u32) -> u64 {
        self.ranks.get(rank as usize).map_or(self.log_bytes, |it| it.log_bytes)
    }

    /// How long its command has run.
    pub fn ran(&self, now: Timestamp) -> Duration {
        let ended = self.kept_at.or(self.finished_at).unwrap_or(now);
        ended.since(self.started_at.unwrap_or(ended)) - self.setup - self.saving
    }
}

/// One node's part in an attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Member {
    /// Null on Slurm, where the attempt's `node` lists them all.
    pub node: Option<String>,
    /// Why it ended. One that was stopped with the rest has `stopping`.
    pub reason: Option<Reason>,
    /// Its command's exit code.
    pub exit_code: Option<i32>,
    /// How long its log is.
    pub log_bytes: u64,
}

/// The files that an attempt brought back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outputs {
    /// How many.
    pub files: u64,
    /// Their size in all.
    pub bytes: u64,
}

impl fmt::Display for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plural = if self.files == 1 { "" } else { "s" };
        write!(f, "{} file{plural}, {}", self.files, Bytes(self.bytes).rounded())
    }
}

/// An amount of money.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// In whole units of the currency.
    pub amount: f64,
    /// As the config names it.
    pub currency: String,
}

impl Cost {
    /// `None` if there are none to add up.
    pub fn total(costs: impl IntoIterator<Item = Self>) -> Option<Self> {
        costs.into_iter().reduce(|sum, it| Self { amount: sum.amount + it.amount, ..sum })
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.amount < 1.0 { 4 } else { 2 };
        write!(f, "{} {:.decimals$}", self.currency, self.amount)
    }
}
