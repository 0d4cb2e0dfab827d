//! Chooses what is sent of a folder: what git tracks or would add, as `.stokerignore` amends that.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use gix_ignore::glob::pattern::{Case, Mode};
use gix_ignore::glob::{Pattern, wildmatch};
use stoker_common::document;
use stoker_common::protocol::DOWNLOADS;

use super::OWN_IGNORE_FILE;
use super::repository::Repository;

/// The absolute paths of what is to be sent, in order, each folder before what is in it.
pub(super) fn select(
    folder: &Path,
    data_dir: Option<&Path>,
) -> anyhow::Result<Vec<(PathBuf, Metadata)>> {
    let mut tops =
        folder.ancestors().map(|it| anyhow::Ok(Repository::at(it)?.map(|found| (it, found))));
    // Outside a repository, the ignore files of the folders above have nothing to do with it.
    let (top, repository) = match tops.find_map(anyhow::Result::transpose) {
        Some(found) => found?,
        None => (folder, Repository::none(folder)?),
    };
    let mut scope = Scope::of(top, repository, Rules::default())?;
    let above: Vec<_> = folder.ancestors().skip(1).take_while(|it| it.starts_with(top)).collect();
    above.into_iter().rev().try_for_each(|it| scope.read_rules(it))?;
    let mut selected = Vec::new();
    scope.walk(folder, data_dir, &mut selected)?;
    Ok(selected)
}

/// What git's rules come to for a path.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    Included,
    /// And so is all that is in it, whatever git's other rules say.
    Ignored,
    /// It would be ignored but for a `!` rule of `.stokerignore`, which brings all that is in it.
    Forced,
}

/// All that decides on the entries of one folder.
#[derive(Clone)]
struct Scope {
    repository: Rc<Repository>,
    git: Rules,
    own: Rules,
    status: Status,
}

impl Scope {
    fn of(top: &Path, repository: Repository, own: Rules) -> anyhow::Result<Self> {
        let mut git = Rules::default();
        repository.excludes.iter().try_for_each(|file| read(file).map(|it| git.add(top, &it)))?;
        Ok(Self { repository: Rc::new(repository), git, own, status: Status::Included })
    }

    fn read_rules(&mut self, folder: &Path) -> anyhow::Result<()> {
        let git = folder.join(".gitignore");
        if self.status == Status::Included && !git.is_symlink() {
            self.git.add(folder, &read(&git)?);
        }
        let own = read(&folder.join(OWN_IGNORE_FILE))?;
        self.own.add(folder, &document::decode(&own).map_or(own, String::into_bytes));
        Ok(())
    }

    fn walk(
        mut self,
        folder: &Path,
        data_dir: Option<&Path>,
        selected: &mut Vec<(PathBuf, Metadata)>,
    ) -> anyhow::Result<()> {
        let mut entries = match fs::read_dir(folder).and_then(Iterator::collect) {
            Ok(entries) => entries,
            Err(_) if self.status == Status::Ignored && !self.repository.tracks_within(folder) => {
                return Ok(());
            }
            failed => io::Result::<Vec<_>>::with_context(failed, || folder.display().to_string())?,
        };
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        self.read_rules(folder)?;
        for entry in entries {
            let (path, kind) = (entry.path(), entry.file_type()?);
            let is_private = entry.file_name() == ".git" || Some(&*path) == data_dir;
            let is_plain = kind.is_dir() || kind.is_file() || kind.is_symlink();
            let status = self.status_of(&path, kind.is_dir()).filter(|_| is_plain && !is_private);
            let Some(status) = status else { continue };
            let before = selected.len();
            if status != Status::Ignored || kind.is_dir() {
                let metadata = entry.metadata().with_context(|| path.display().to_string())?;
                selected.push((path.clone(), metadata));
            }
            if kind.is_dir() {
                self.enter(&path, status)?.walk(&path, data_dir, selected)?;
                if status == Status::Ignored && selected.len() == before + 1 {
                    selected.pop();
                }
            }
        }
        Ok(())
    }

    /// `None` if nothing at or under `path` can be sent.
    fn status_of(&self, path: &Path, is_dir: bool) -> Option<Status> {
        let Self { repository, git, own, status } = self;
        let is_ignored = match status {
            Status::Included => git.ignores(path, is_dir, repository.case) == Some(true),
            _ => *status == Status::Ignored,
        };
        match own.ignores(path, is_dir, repository.case) {
            Some(true) => None,
            _ if repository.tracks(path) => Some(Status::Included),
            _ if path.ends_with(DOWNLOADS) => {
                repository.tracks_within(path).then_some(Status::Ignored)
            }
            _ if !is_ignored => Some(*status),
            Some(false) => Some(Status::Forced),
            // A data set or a virtual environment is not looked through for nothing.
            None => (is_dir
                && (repository.tracks_within(path)
                    || own.may_include_within(path)
                    || path.join(OWN_IGNORE_FILE).exists()))
            .then_some(Status::Ignored),
        }
    }

    /// A submodule, or any other repository within, goes by its own rules and not by its parent's.
    fn enter(&self, folder: &Path, status: Status) -> anyhow::Result<Self> {
        match if status == Status::Ignored { None } else { Repository::at(folder)? } {
            Some(repository) => Self::of(folder, repository, self.own.clone()),
            None => Ok(Self { status, ..self.clone() }),
        }
    }
}

/// An ignore file that is not there has no rules.
fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match fs::read(file) {
        Err(error) if matches!(error.kind(), NotFound | IsADirectory | NotADirectory) => Ok(vec![]),
        outcome => outcome.with_context(|| file.display().to_string()),
    }
}

/// The patterns of each ignore file with the folder that they are relative to, lowest rank first.
#[derive(Clone, Default)]
struct Rules(Vec<Rc<(PathBuf, Vec<Pattern>)>>);

impl Rules {
    fn add(&mut self, base: &Path, text: &[u8]) {
        let patterns: Vec<_> = gix_ignore::parse(text, false).map(|(it, ..)| it).collect();
        self.0.extend((!patterns.is_empty()).then(|| Rc::new((base.to_owned(), patterns))));
    }

    /// Each pattern, highest rank first, with `path` as its file sees it.
    fn over<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Pattern, &'a [u8])> {
        self.0.iter().rev().flat_map(move |file| {
            let path = path.strip_prefix(&file.0).unwrap_or(path).as_os_str().as_bytes();
            file.1.iter().rev().map(move |pattern| (pattern, path))
        })
    }

    /// `None` if no pattern matches.
    fn ignores(&self, path: &Path, is_dir: bool, case: Case) -> Option<bool> {
        let found = self.over(path).find(|&(pattern, path)| {
            let name = memchr::memrchr(b'/', path).map(|slash| slash + 1);
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(path.into(), name, Some(is_dir), case, mode)
        });
        found.map(|(pattern, _)| !pattern.is_negative())
    }

    /// Whether a `!` pattern could match something under `folder`, going by its literal start.
    fn may_include_within(&self, folder: &Path) -> bool {
        self.over(folder).filter(|(pattern, _)| pattern.is_negative()).any(|(pattern, folder)| {
            if pattern.mode.contains(Mode::NO_SUB_DIR) {
                return !pattern.mode.contains(Mode::ABSOLUTE);
            }
            let literal = &pattern.text[..pattern.first_wildcard_pos.unwrap_or(pattern.text.len())];
            literal.iter().zip(folder.iter().chain(b"/")).all(|(a, b)| a.eq_ignore_ascii_case(b))
        })
    }
}
