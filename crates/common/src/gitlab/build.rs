//! What a worker does for a GitLab job. This is part of the worker protocol.

use serde::{Deserialize, Serialize};

use super::Variables;
use crate::{Duration, Gate};

/// A GitLab job, as far as its worker is concerned. Paths may have variables in them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    /// The project's path, which is its folder under `CI_BUILDS_DIR`.
    pub path: String,
    /// Whether there is a checkout to fetch.
    pub has_sources: bool,
    /// The job's variables, not yet expanded.
    pub variables: Variables,
    /// What to mask besides those that are marked so.
    pub masked: Vec<String>,
    /// What tokens start with.
    pub token_prefixes: Vec<String>,
    /// What to restore first, and to store last.
    pub caches: Vec<Cache>,
    /// The jobs whose artifacts are to be unpacked.
    pub dependencies: Vec<Dependency>,
    /// `before_script` and `script`.
    pub script: Step,
    /// What runs next, however that has ended.
    pub after_script: Option<Step>,
    /// What to hand in.
    pub artifacts: Vec<Artifact>,
    /// A script that succeeds and misses one of these has failed.
    pub gates: Vec<Gate>,
    /// Those that are held to a baseline. They are apart, because an old worker cannot read them.
    #[serde(default)]
    pub baseline_gates: Vec<crate::GateResult>,
}

/// Commands for one shell.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    /// Each is shown, and then run.
    pub lines: Vec<String>,
    /// How long they may take together.
    pub timeout: Duration,
}

/// Files of the project's folder that are put in one archive.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Archive {
    /// Globs of files and folders.
    pub paths: Vec<String>,
    /// Globs of the files to leave out.
    pub exclude: Vec<String>,
    /// Whether every file that is not in git is taken too.
    pub untracked: bool,
    /// After which results.
    pub when: When,
}

/// After which results something is done.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    /// After a success.
    #[default]
    OnSuccess,
    /// After a failure.
    OnFailure,
    /// After either.
    Always,
}

impl When {
    /// Whether it is done after this result.
    pub fn applies(self, has_succeeded: bool) -> bool {
        match self {
            Self::OnSuccess => has_succeeded,
            Self::OnFailure => !has_succeeded,
            Self::Always => true,
        }
    }
}

/// One of a job's caches.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cache {
    /// Its key, and then the others to try.
    pub keys: Vec<String>,
    /// Whether it is restored.
    pub pull: bool,
    /// What is stored under its key, if anything.
    pub push: Option<Archive>,
}

/// An earlier job that has artifacts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dependency {
    /// Its id in GitLab.
    pub id: u64,
    /// Its name.
    pub name: String,
}

/// A job's artifacts, or one of its reports.
#[derive(Clone, Serialize, Deserialize)]
pub struct Artifact {
    /// `archive`, or the kind of report.
    pub r#type: String,
    /// How GitLab wants it packed.
    pub format: Format,
    /// Its files.
    pub files: Archive,
}

/// How files are packed.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// As a zip.
    #[default]
    Zip,
    /// As one gzip member each.
    Gzip,
    /// Not at all. There is only one.
    Raw,
}

/// What is still wanted of a GitLab job that is told to stop. With none of these, it is to run
/// again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Parting {
    /// It is cancelled: `after_script`, and then its files.
    Cancelled,
    /// Its time is up: only its files.
    TimedOut,
    /// GitLab takes nothing more, so it is to be killed at once.
    Abandoned,
}
