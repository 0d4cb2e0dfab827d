//! Python environments: building one, or putting one on a job's `PATH`.
//!
//! An environment is a virtual environment that many jobs share. Each job runs in a small one of
//! its own, which sees the shared one's packages and takes whatever the job installs.

mod builder;
mod cache;
mod files;
mod layers;
mod overlay;

use std::path::PathBuf;

use stoker_common::protocol::{PACKAGES_DIR, PackageStep};
use stoker_common::{Cause, Reason};

pub(crate) use builder::build;
pub(crate) use cache::keep;
pub use files::remove;

use crate::attempt::Attempt;

/// Where all this goes, in the worker's own folder.
pub(crate) const FOLDER: &str = "python";

/// Makes `python`, and the rest on the job's `PATH`, those of its environment, if it has one.
pub(crate) fn activate(attempt: &mut Attempt) -> Result<(), Cause> {
    let root = attempt.settings.dir.join(FOLDER);
    let shared = match attempt.assignment.packages.clone() {
        Some(PackageStep::Use(folder)) => folder,
        Some(PackageStep::Unpack) => {
            let kept = attempt.settings.packages.as_ref();
            if let Some((folder, lock)) = kept.and_then(|it| Some((it, cache::hold(it)?))) {
                attempt.environment_lock = Some(lock);
                folder.join(PACKAGES_DIR)
            } else {
                let to = root.clone();
                attempt.fetch(move |client| cache::unpack(client, &to))?;
                root.join(PACKAGES_DIR)
            }
        }
        _ => return Ok(()),
    };
    let (own, workdir) = (root.join("venv"), attempt.folder.clone().unwrap_or_default());
    overlay::make(&shared, &own, &workdir).map_err(|error| {
        Reason::PackagesFailed.because(format!("cannot use its packages: {error}"))
    })?;
    let text = |path: &PathBuf| path.to_string_lossy().into_owned();
    let rest = attempt.variables.remove("PATH").or_else(|| std::env::var("PATH").ok());
    let variables = [
        ("PATH", format!("{}/bin:{}", text(&own), rest.as_deref().unwrap_or("/usr/bin:/bin"))),
        ("VIRTUAL_ENV", text(&own)),
        // Or `uv run` would install everything again.
        ("UV_PROJECT_ENVIRONMENT", text(&own)),
        ("UV_NO_SYNC", "1".to_owned()),
    ];
    attempt.variables.extend(variables.map(|(name, value)| (name.to_owned(), value)));
    Ok(())
}
