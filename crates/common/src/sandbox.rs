//! What a local or Slurm job may reach, when its project is not trusted with the whole machine.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Follows `run`, with a file that has a [`Sandbox`] as JSON. It is a flag and no variable, so that
/// a worker which does not know it runs nothing.
pub const FLAG: &str = "--sandbox";
/// Follows `run`, for a worker that only finds out whether this machine can make a sandbox.
pub const CHECK_FLAG: &str = "--check-sandbox";
/// The job's temporary folder, in the worker's own. It may be a link to one with a shorter path.
pub const TMP: &str = "tmp";

/// What a job is given besides its own folders and the system's programs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sandbox {
    /// What it may read.
    pub read: Vec<PathBuf>,
    /// What it may read and change.
    pub write: Vec<PathBuf>,
    /// Its checkpoint folder.
    pub checkpoints: PathBuf,
    /// The checkpoint folder of the job that it resumes from, which only its worker may read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<PathBuf>,
    /// Its project's cache.
    pub cache: PathBuf,
    /// The folder of its Python environment, and whether it is the job that builds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packages: Option<(PathBuf, bool)>,
    /// What it may not reach, even inside a folder that it is given.
    pub secret: Vec<PathBuf>,
    /// What does not count as the system's, wherever it lies.
    pub private: Vec<PathBuf>,
    /// It runs in an image, whose files are all its own.
    pub in_image: bool,
}
