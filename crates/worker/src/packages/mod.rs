//! Python environments: building one, or putting one on a job's `PATH`.
//!
//! An environment is a virtual environment that many jobs share. Each job runs in a small one of
//! its own, which sees the shared one's packages and takes whatever the job installs.

mod builder;
mod layers;
mod overlay;

use std::path::PathBuf;

use stoker_common::protocol::{PACKAGES_DIR, PackageStep};
use stoker_common::{Cause, Reason};

pub(crate) use builder::build;
pub use builder::empty;

use crate::attempt::Attempt;
use crate::download;

/// Where all this goes, in the worker's own folder.
pub(crate) const FOLDER: &str = "python";

/// Makes `python`, and the rest on the job's `PATH`, those of its environment, if it has one.
pub(crate) fn activate(attempt: &mut Attempt) -> Result<(), Cause> {
    let root = attempt.settings.dir.join(FOLDER);
    let shared = match attempt.assignment.packages.clone() {
        Some(PackageStep::Use(folder)) => folder,
        Some(PackageStep::Unpack(layers)) => {
            let to = root.clone();
            attempt.fetch(move |client| {
                layers.iter().try_for_each(|digest| {
                    let call = format!("layer?digest={digest}");
                    download::tar(client, (&call, "its packages"), &to, |_, _| {}).map_err(renamed)
                })
            })?;
            root.join(PACKAGES_DIR)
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

/// It is not the workdir that has failed.
fn renamed(cause: Cause) -> Cause {
    match cause.reason {
        Reason::WorkdirFailed => Reason::PackagesFailed.because(cause.message),
        _ => cause,
    }
}
