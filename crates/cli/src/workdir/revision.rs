//! The commit that a workdir is from, and whether what is sent is just that commit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use stoker_common::{Gate, JobSpec, Revision};

use super::Listing;
use super::repository::Repository;
use crate::args::variable;
use crate::render::say;

/// Fills a job's `revision` in. If the job is held to a baseline, this says how it stands to that.
pub(crate) fn add_revision(spec: &mut JobSpec, workdir: Option<&Listing>) {
    let found = workdir.and_then(Listing::revision).filter(|_| spec.revision.is_none());
    let (revision, changed) = found.unzip();
    spec.revision = spec.revision.take().or(revision);
    // There, GitLab vouches for the revision, and only one branch is checked out.
    let (branch, is_in_gitlab) = (spec.baseline_branch(), variable("GITLAB_CI").is_some());
    let has_branch = |workdir: &Listing| {
        let refs = [format!("refs/heads/{branch}"), format!("refs/remotes/*/{branch}")];
        workdir.git(&["for-each-ref", &refs[0], &refs[1]]).is_some_and(|it| !it.is_empty())
    };
    let note = match (spec.revision.as_ref().map(|it| it.branch.as_deref()), changed.flatten()) {
        _ if !spec.gates.iter().any(Gate::uses_baseline) => return,
        (Some(Some(own)), Some(path)) if own == branch => {
            format!(
                "this run will not join the baseline, because {} is not as committed",
                path.display()
            )
        }
        _ if is_in_gitlab => return,
        (Some(Some(own)), _) if own == branch => {
            "if this run succeeds, it joins the baseline; another --name keeps it out".to_owned()
        }
        (None, _) => {
            "this run can join no baseline, because it has no `workdir` that git tracks".to_owned()
        }
        (Some(None), _) => "this run can join no baseline, because git is on no branch".to_owned(),
        _ if workdir.is_none_or(has_branch) => return,
        _ => format!(
            "this repository has no branch {branch}; name the one to compare with in `baseline`"
        ),
    };
    say(format_args!("note: {note}"));
}

impl Listing {
    fn git(&self, arguments: &[&str]) -> Option<Vec<u8>> {
        let mut git = Command::new("git");
        git.arg("--no-optional-locks").args(arguments).current_dir(&self.folder);
        Some(git.output().ok().filter(|it| it.status.success())?.stdout)
    }

    /// With it comes the first file that has changed. `None` if the folder is no part of a commit, or
    /// there is no `git` to ask.
    fn revision(&self) -> Option<(Revision, Option<PathBuf>)> {
        let found = |top| Some((top, Repository::at(top).ok()??));
        let (top, repository) = self.folder.ancestors().find_map(found)?;
        let within = self
            .folder
            .strip_prefix(top)
            .ok()
            .filter(|_| repository.tracks_within(&self.folder))?;
        let status = self.git(&[
            "status",
            "--porcelain=v2",
            "--branch",
            "-z",
            "-uall",
            "--no-renames",
            ".",
        ])?;

        let records = || status.split(|&byte| byte == 0);
        let header = |name: &str| {
            let value =
                records().find_map(|it| it.strip_prefix(format!("# branch.{name} ").as_bytes()));
            Some(String::from_utf8_lossy(value?).into_owned()).filter(|it| !it.starts_with('('))
        };
        let changed = records().find_map(|record| {
            let fields = match record.first()? {
                b'?' => 2,
                b'1' => 9,
                b'u' => 11,
                _ => return None,
            };
            let path = OsStr::from_bytes(record.splitn(fields, |&byte| byte == b' ').last()?);
            let path = Path::new(path).strip_prefix(within).ok()?;
            // A new file that is not sent changes nothing.
            let is_sent = || self.entries.binary_search_by(|it| it.0.as_path().cmp(path)).is_ok();
            (fields > 2 || is_sent()).then(|| path.to_owned())
        });
        let commit = header("oid")?;
        // GitLab checks a commit out on no branch, and says the rest in variables.
        let in_ci =
            |name| variable(name).filter(|_| variable("CI_COMMIT_SHA").as_ref() == Some(&commit));
        let revision = Revision {
            branch: (in_ci("CI_COMMIT_BRANCH")
                .or_else(|| in_ci("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME")))
            .or_else(|| header("head")),
            clean: changed.is_none(),
            merge_request: variable("CI_MERGE_REQUEST_IID").is_some(),
            default_branch: variable("CI_DEFAULT_BRANCH"),
            commit,
        };
        Some((revision, changed))
    }
}
