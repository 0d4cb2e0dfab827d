//! A job as its author writes it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::document::{Document, Invalid, ensure};
use crate::text::{count, or_empty, written_as_text};
use crate::{Bytes, Cpus, Duration, GpuMemory, protocol};

/// Linux refuses to start a program with a longer argument or variable.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;
const MIN_MEMORY: Bytes = Bytes(16 << 20);
const MAX_TEXT: usize = 255;
const MAX_LABELS: usize = 64;
const MAX_RETRIES: u32 = 100;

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
    /// What to run. A string runs in `sh`; a list runs directly.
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
    /// Whole GPUs, on one node. By default 1, or 0 in a pool without GPUs.
    #[serde(default, deserialize_with = "count", skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    /// The nominal size of card needed: `24GB` and `24Gi` both fit an L4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<GpuMemory>,
    /// CPU cores. By default, the job's share of the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    /// Host memory. By default, the job's share of the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// Environment variables. Values are kept exactly as written, and are private.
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
}

impl fmt::Debug for JobSpec {
    /// Leaves out the command and `env`, which are private.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("JobSpec").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Document for JobSpec {
    const NOUN: &'static str = "job";
    const NOT_BUILT: &'static [&'static str] = &[
        "secrets",
        "workdir",
        "outputs",
        "setup",
        "mounts",
        "stall_timeout",
        "group",
        "matrix",
        "gates",
    ];
    const HINTS: &'static [(&'static str, &'static str)] = &[
        ("", "a job is fields such as `model: ppo` and `command: python train.py`"),
        ("command", "write it like `command: python train.py`"),
        ("env", "write it like `env: {SEED: 7}`"),
        ("labels", "write it like `labels: {team: vision}`"),
        ("resources", "give `gpus`, `gpu_memory`, `cpus` and `memory` at the top level"),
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
        self.check_command()?;
        self.check_amounts()?;
        for (name, value) in &self.env {
            let field = format!("env.{name}");
            check_argument(&field, name.0.len() + 1 + value.len(), value)?;
        }
        ensure(
            self.labels.len() <= MAX_LABELS,
            "labels",
            format!("has too many entries; the most is {MAX_LABELS}"),
        )?;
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
    fn check_command(&self) -> Result<(), Invalid> {
        let words = match &self.command {
            Command::Shell(script) => std::slice::from_ref(script),
            Command::Direct(words) => words,
        };
        let has_program = words.first().is_some_and(|word| !word.trim().is_empty());
        ensure(
            has_program,
            "command",
            "is empty; give something to run, such as `python train.py`",
        )?;
        words.iter().try_for_each(|word| check_argument("command", word.len(), word))
    }

    fn check_amounts(&self) -> Result<(), Invalid> {
        for (field, is_zero) in [
            ("cpus", self.cpus == Some(Cpus(0))),
            ("timeout", self.timeout == Some(Duration::ZERO)),
            ("queue_timeout", self.queue_timeout == Some(Duration::ZERO)),
        ] {
            ensure(!is_zero, field, "must be more than zero; remove it to get the default")?;
        }
        ensure(
            self.memory.is_none_or(|memory| memory >= MIN_MEMORY),
            "memory",
            format!("is too little to start a container; the least is {MIN_MEMORY}"),
        )?;
        ensure(
            self.gpus != Some(0) || self.gpu_memory.is_none(),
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
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    let plausible =
        (1..=512).contains(&image.len()) && image.chars().all(allowed) && !image.contains("://");
    ensure(
        plausible,
        field,
        "is not an image reference; write it like `registry.example.com/train:1`",
    )
}

/// What a job runs.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Command {
    /// A script for `sh -c`.
    Shell(String),
    /// A program and its arguments, with no shell between.
    Direct(Vec<String>),
}

impl Default for Command {
    fn default() -> Self {
        Self::Direct(Vec::new())
    }
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would buffer the list, and turn the argument `007` into `7`.
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Command;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text or a list; put quotes around a command that contains `: `")
            }

            fn visit_str<E: de::Error>(self, script: &str) -> Result<Command, E> {
                Ok(Command::Shell(script.to_owned()))
            }

            fn visit_bool<E: de::Error>(self, program: bool) -> Result<Command, E> {
                Ok(Command::Shell(program.to_string()))
            }

            fn visit_unit<E: de::Error>(self) -> Result<Command, E> {
                Ok(Command::default())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Command, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(words)).map(Command::Direct)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl JsonSchema for Command {
    fn schema_name() -> Cow<'static, str> {
        "Command".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [
            {"type": ["string", "boolean"]},
            {"type": "array", "items": generator.subschema_for::<Scalar>(), "minItems": 1},
        ]})
    }
}

/// Stands in the schema for text that may be written without quotes.
struct Scalar;

impl JsonSchema for Scalar {
    fn schema_name() -> Cow<'static, str> {
        "Scalar".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "number", "boolean"]})
    }
}

/// The name of an environment variable that a job may set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EnvName(String);

impl FromStr for EnvName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !name.starts_with(|c: char| !c.is_ascii_digit()) || !name.chars().all(allowed) {
            // The name is not repeated: `TOKEN=secret` is the usual way to get here.
            return Err("a variable's name takes letters, digits and `_`, and no digit first; \
                        write each as `NAME: value`"
                .into());
        }
        if name.len() > MAX_TEXT {
            return Err(format!("a variable's name is at most {MAX_TEXT} bytes"));
        }
        if name == "NVIDIA_VISIBLE_DEVICES" || name == "CUDA_VISIBLE_DEVICES" {
            return Err(format!(
                "{name} could reach another job's GPU, so Stoker sets it; use `gpus` instead"
            ));
        }
        if protocol::JOB_VARIABLES.contains(&name) {
            return Err(format!("{name} is set by Stoker; choose another name"));
        }
        Ok(Self(name.to_owned()))
    }
}

impl fmt::Display for EnvName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

written_as_text!(EnvName, {"type": "string", "pattern": "^[A-Za-z_][A-Za-z0-9_]*$"});

/// A place in the queue: -1000 to 1000, or `low` (-100), `normal` (0) or `high` (100).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Priority(pub i32);

impl FromStr for Priority {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "low" => Some(-100),
            "normal" => Some(0),
            "high" => Some(100),
            number => number.parse().ok().filter(|number| (-1000..=1000).contains(number)),
        }
        .map(Self)
        .ok_or_else(|| {
            format!("`{text}` is not a priority; write -1000 to 1000, `low`, `normal` or `high`")
        })
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

written_as_text!(Priority, {"anyOf": [
    {"type": "integer", "minimum": -1000, "maximum": 1000},
    {"type": "string", "examples": ["low", "normal", "high"]},
]});
