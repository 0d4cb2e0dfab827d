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
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Stoker job", extend("anyOf" = [{"required": ["kind"]}, {"required": ["model"]}]))]
pub struct JobSpec {
    /// A name for people. By default, the model or kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What to run. A string runs in bash, or else sh, and stops at its first failure; a list runs
    /// directly.
    pub command: Command,
    /// The model being trained, such as `ppo`. It decides the kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The kind of job, such as `rl`, `supervised` or `cpu`. It decides the pool and image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// A pool to use instead of the kind's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// An image to use instead of the kind's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Whole GPUs, or a part of one such as 0.25. By default 1, or 0 in a pool without GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Gpus>,
    /// The nominal size of card needed: `24GB` and `24Gi` both fit an L4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<GpuMemory>,
    /// CPU cores. By default, the job's share of the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    /// Host memory. By default, the job's share of the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// Environment variables. They are private. A value may name its own variable, or one of Stoker's.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<EnvName, Scalar>")]
    pub env: BTreeMap<EnvName, String>,
    /// Higher goes first. By default 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
    /// How long each attempt's command may run. By default 24 hours.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// How long the job may wait for each attempt. By default, without limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_timeout: Option<Duration>,
    /// How often the job's own failures are retried. By default 0.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_RETRIES))]
    pub retries: Option<u32>,
    /// Submitting the same key again in a project returns the first job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Free-form and public, for search.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub labels: BTreeMap<String, String>,
    /// The folder to run in, relative to the job's file. Over HTTP and NATS, an upload's digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Globs of the files to bring back, relative to the folder that the job runs in.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<String>")]
    pub outputs: Vec<String>,
    /// A command to run first, after `packages` are in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Command>,
    /// Secrets that the operator has given the project. Each becomes a variable of that name.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<EnvName>")]
    pub secrets: Vec<EnvName>,
    /// Volumes, such as data sets, that the operator has allowed the project.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<MountName>")]
    pub mounts: Vec<MountName>,
    /// How long the job may be silent and idle. By default 30 minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_timeout: Option<Duration>,
    /// Conditions on the metrics, such as `reward >= 195` or `mean(reward, 20) >= baseline`.
    #[serde(default, deserialize_with = "judging::gates", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<Gate>")]
    pub gates: Vec<Gate>,
    /// A newer submission in the project's group cancels the older ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Makes a sweep: each combination of these variables' values, or each setting of a list. The
    /// values are public.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Matrix::is_empty")]
    pub matrix: Matrix,
    /// The most jobs of the sweep that run at once. By default, as many as there is room for.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub parallel: Option<u32>,
    /// Orders the sweep's results, like `max reward` or `min val_loss`. By default, the first gate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<Ranking>,
    /// A folder of TensorBoard files, or a CSV file, that the job writes outside its own folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    /// Python packages, which are built once: a `requirements.txt`, `pyproject.toml` or
    /// `pylock.toml` in the workdir, or a list. By default, the kind's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packages: Option<Packages>,
    /// Runs each setting this many times, with `SEED` from 1, and judges it by the mean.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub seeds: Option<u32>,
    /// Makes the sweep a search, which draws this many settings from `matrix`.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub trials: Option<u32>,
    /// Whether to stop the trials that fall behind the others in `rank`.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "std::ops::Not::not")]
    pub stop_early: bool,
    /// The branch whose runs are the baseline. By default, GitLab's default branch, or else `main`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    /// The commit that the workdir is from. The CLI and GitLab fill it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    /// Runs the command on this many nodes together, each with the job's `gpus`, `cpus` and `memory`.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NODES))]
    pub nodes: Option<u32>,
    /// Jobs that must succeed first, and whose outputs it starts with: names in the same file, or the
    /// ids of earlier jobs.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<String>")]
    pub needs: Vec<String>,
    /// How long to keep its place open for `stoker exec` and `cp` if it fails. It pays for that time.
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
