//! Announcing a job, and reading what is planned.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::{Document, Invalid, ensure};
use crate::spec::{OneOrMany, Scalar, check_image};
use crate::text::{count, is_made_of, one_or_many, or_empty};
use crate::{
    Command, Duration, EnvName, GpuMemory, JobId, JobSpec, Packages, PoolName, Project, Timestamp,
};

/// An announcement costs money without a job, so a slip in its times is kept small.
const LONGEST: Duration = Duration::minutes(24 * 60);
const FURTHEST: Duration = Duration::minutes(7 * 24 * 60);

/// Word that a job is coming. One of `kind`, `model` and `pool` is enough.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WarmRequest {
    /// The job's kind.
    pub kind: Option<String>,
    /// The job's model.
    pub model: Option<String>,
    /// The job's pool.
    pub pool: Option<String>,
    /// The job's image, if it is not the kind's.
    pub image: Option<String>,
    /// The size of card that the job needs.
    pub gpu_memory: Option<GpuMemory>,
    /// The job's Python packages, if they are not the kind's. They are built and pulled ahead too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packages: Option<Packages>,
    /// The digest of an uploaded workdir, if `packages` names files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Those of the job's variables that steer the build of its packages.
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<EnvName, Scalar>")]
    pub env: BTreeMap<EnvName, String>,
    /// Those of the job's secrets that the build needs.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<EnvName>")]
    pub secrets: Vec<EnvName>,
    /// How long until the job comes. By default, no time.
    pub r#in: Option<Duration>,
    /// How long from then the nodes are kept. By default 15 minutes.
    pub r#for: Option<Duration>,
    /// How many nodes. By default 1.
    #[serde(default, deserialize_with = "count")]
    pub nodes: Option<u32>,
    /// Its id. An announcement replaces the project's earlier one with the same key.
    pub key: Option<String>,
}

impl WarmRequest {
    /// The job that is coming, as far as its Python environment goes.
    pub fn job(&self) -> JobSpec {
        let Self { kind, model, pool, image, gpu_memory, packages, workdir, env, secrets, .. } =
            self.clone();
        JobSpec {
            command: Command::Shell("true".to_owned()),
            kind,
            model,
            pool,
            image,
            gpu_memory,
            packages,
            workdir,
            env,
            secrets,
            ..JobSpec::default()
        }
    }

    /// Whether an announcement could have this id, which is then safe in a URL.
    pub fn is_id(text: &str) -> bool {
        text.len() <= 128 && is_made_of(text, "-_")
    }
}

impl Document for WarmRequest {
    const NOUN: &'static str = "announcement";
    const HINTS: &'static [(&'static str, &'static str)] =
        &[("", "write it like `{kind: rl, in: 8m, for: 20m}`")];

    fn finish(mut self) -> Result<Self, Invalid> {
        for name in [&mut self.kind, &mut self.model, &mut self.pool].into_iter().flatten() {
            *name = name.trim().to_lowercase();
        }
        let is_aimed = self.kind.is_some() || self.model.is_some() || self.pool.is_some();
        ensure(is_aimed, "kind", "is missing; give the job's `kind`, `model` or `pool`")?;
        ensure(self.r#in <= Some(FURTHEST), "in", "is too far ahead; the most is 7d")?;
        ensure(self.r#for != Some(Duration::ZERO), "for", "must be more than zero")?;
        ensure(self.r#for <= Some(LONGEST), "for", "is too long; the most is 24h")?;
        ensure(self.nodes != Some(0), "nodes", "must be at least 1")?;
        let is_id = self.key.as_deref().is_none_or(Self::is_id);
        ensure(is_id, "key", "must be 1 to 128 letters, digits, `-` and `_`")?;
        self.image.iter().try_for_each(|image| check_image("image", image))?;
        if self.packages.is_some() || !self.env.is_empty() {
            self.job().finish()?;
        }
        Ok(self)
    }
}

/// What is planned.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Firings {
    /// Every announcement, and the next few firings of each schedule, earliest first.
    pub firings: Vec<Firing>,
}

/// One opening of a window, one announcement or one refresh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Firing {
    /// The pool that it is for.
    pub pool: PoolName,
    /// Where it comes from.
    #[serde(flatten)]
    pub source: Source,
    /// How many nodes are kept. None for a refresh.
    pub nodes: u32,
    /// When nodes are asked for, so as to be ready in time. Null where none would be.
    pub boots_at: Option<Timestamp>,
    /// When it opens or fires.
    pub opens_at: Timestamp,
    /// When it closes. Null for a refresh.
    pub closes_at: Option<Timestamp>,
    /// The job that is building an announced job's packages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builder: Option<JobId>,
    /// What keeps its pool from getting nodes at the moment, or has kept its packages from being built.
    pub message: Option<String>,
}

/// Where a firing comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum Source {
    /// The pool's `warm`.
    Window(Scheduled),
    /// The pool's `refresh`.
    Refresh(Scheduled),
    /// `stoker warm`.
    Announcement {
        /// Cancels it.
        id: String,
        /// The project that made it.
        project: Project,
    },
}

/// A schedule, at one of its firings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Scheduled {
    /// As the config has it.
    pub cron: String,
    /// Its time zone.
    pub timezone: String,
    /// The firing on that zone's clocks, such as `Mon 2027-01-04 08:30 CET`.
    pub local_time: String,
}
