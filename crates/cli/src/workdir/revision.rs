//! The commit that a workdir is from, and whether what is sent is just that commit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use stoker_common::Revision;

use super::Listing;
use super::repository::Repository;
use crate::args::variable;

impl Listing {
    /// With it comes the first file that has changed. `None` if the folder is no part of a commit, or
    /// there is no `git` to ask.
    pub(crate) fn revision(&self) -> Option<(Revision, Option<PathBuf>)> {
        let found = |top| Some((top, Repository::at(top).ok()??));
        let (top, repository) = self.folder.ancestors().find_map(found)?;
        let within = self
            .folder
            .strip_prefix(top)
            .ok()
            .filter(|_| repository.tracks_within(&self.folder))?;
        let mut git = Command::new("git");
        git.args(["--no-optional-locks", "status", "--porcelain=v2", "--branch", "-z"]);
        git.args(["--untracked-files=all", "--no-renames", "--", "."]).current_dir(&self.folder);
        let status = git.output().ok().filter(|it| it.status.success())?.stdout;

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
