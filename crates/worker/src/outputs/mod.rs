//! Decides which of a job's files come back, and streams them to the dispatcher as one tar.

mod find;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, canonicalize};
use std::io::{self, BufWriter, PipeWriter};
use std::path::{Path, PathBuf};

use stoker_common::protocol::{ATTEMPT_VARIABLE, Assignment, CHECKPOINT_VARIABLE};
use stoker_common::{Bytes, Outputs, printable};
use tar::HeaderMode;
use walkdir::WalkDir;

use crate::folder::Folder;
use crate::spool::Spool;
use crate::supervisor::Supervisor;
use crate::{archive, upload};
use find::find;

const MAX_FILES: usize = 100_000;
/// Among the outputs, the folder for a checkpoint that has nowhere else to be kept.
pub(crate) const RESCUED: &str = "stoker-checkpoint";
const MAX_LISTED: usize = 5;
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Each file's size, by its path from the job's folder.
type Files = BTreeMap<PathBuf, u64>;

/// What came of storing a job's outputs.
#[derive(Default)]
pub(crate) struct Saved {
    pub(crate) outputs: Option<Outputs>,
    /// Why some or all of them could not be stored.
    pub(crate) failure: Option<String>,
    /// What a command that succeeded has not made, and what it has made instead.
    pub(crate) missing: Option<String>,
    /// Every file in the checkpoint folder is among them.
    pub(crate) has_checkpoints: bool,
    /// That folder has files, and all of them are in [`RESCUED`].
    pub(crate) has_rescued: bool,
}

/// Which of a job's outputs a worker stores.
pub(crate) enum Part {
    /// `others` is a folder with the files of the job's other ranks, if it has any.
    All { others: Option<PathBuf>, has_completed: bool },
    /// What its own rank has made, for rank 0 to fetch.
    Own,
}

/// The files that are to come back, as they are being chosen.
struct Selection<'a> {
    assignment: &'a Assignment,
    folder: &'a Folder,
    spool: &'a Spool,
    checkpoints: Option<PathBuf>,
    part: Part,
    files: Files,
    /// Where those of `files` are that other ranks have made.
    borrowed: BTreeMap<PathBuf, PathBuf>,
}

pub(crate) fn save(
    supervisor: &mut Supervisor,
    assignment: &Assignment,
    folder: &Folder,
    part: Part,
) -> Saved {
    let checkpoints = assignment.env.get(CHECKPOINT_VARIABLE).and_then(|it| canonicalize(it).ok());
    let spool = &supervisor.spool;
    let (is_all, has_completed) = match part {
        Part::All { has_completed, .. } => (true, has_completed),
        Part::Own => (false, false),
    };
    let (files, borrowed) = Default::default();
    let mut selection = Selection { assignment, folder, spool, checkpoints, part, files, borrowed };
    let (unmatched, failure) = selection.match_globs();
    let missing = has_completed.then(|| selection.missing(unmatched, failure.is_some())).flatten();
    let mut saved = Saved { failure, missing, ..Saved::default() };
    let source = |it| selection.borrowed.get(it).cloned().unwrap_or_else(|| folder.path.join(it));
    let sources = selection.files.keys().map(|it| (source(it), it.clone()));
    let mut sources: Vec<_> = sources.collect();
    let has_checkpoints = selection.rescue_checkpoints(&mut sources) && is_all;
    selection.add_others_checkpoints(&mut sources);
    // A link is not rescued, and nothing here says whether another rank's files all were.
    let is_rescued = |root: &PathBuf| {
        WalkDir::new(root).into_iter().all(|entry| {
            entry.is_ok_and(|it| {
                let name = Path::new(RESCUED).join(it.path().strip_prefix(root).unwrap_or(root));
                it.file_type().is_dir() || selection.files.contains_key(&name)
            })
        })
    };
    let has_rescued = assignment.addresses.len() < 2
        && selection.checkpoints.as_ref().is_some_and(is_rescued)
        && selection.files.keys().any(|it| it.starts_with(RESCUED));
    if !sources.is_empty() {
        let outputs = total(&selection.files);
        spool.note(format_args!("storing outputs: {outputs}"));
        let pack = move |pipe| pack(&sources, pipe);
        let call = format!("outputs?size={}", outputs.bytes);
        match upload::send(supervisor, &call, pack, assignment.terms.saving) {
            Ok(()) => {
                saved = Saved { outputs: Some(outputs), has_checkpoints, has_rescued, ..saved }
            }
            Err(failure) => saved.failure = Some(failure),
        }
    }
    saved
}

impl<'a> Selection<'a> {
    /// Gives the globs that should have matched, and why one cannot be stored. That does not cost
    /// the others.
    fn match_globs(&mut self) -> (Vec<&'a String>, Option<String>) {
        let Assignment { outputs: globs, max_outputs: most, .. } = self.assignment;
        let Folder { path: root, .. } = self.folder;
        let (mut unmatched, mut first_failure) = (Vec::new(), None);
        for glob in globs {
            let mut found = find(root, glob, self.checkpoints.as_deref());
            self.merge_ranks(glob, &mut found.files);
            let is_all = matches!(self.part, Part::All { .. });
            if is_all && found.files.is_empty() && found.unreadable.is_none() {
                self.spool.note(format_args!("no file matches the output `{glob}`"));
                unmatched.push(glob);
            }
            if let Some(link) = found.linked.as_deref().map(shown) {
                let note = format!("{link} is a link to a folder; list it in `outputs` to have it");
                self.spool.note(note);
            }
            let own = total(&found.files);
            found.files.extend(self.files.clone());
            let failure = if found.files.len() > MAX_FILES {
                Some(format!("`{glob}` makes more than {MAX_FILES} files; put them in an archive"))
            } else if Bytes(total(&found.files).bytes) > *most {
                Some(format!("`{glob}` is {own}, and `storage.max_outputs` is {most}"))
            } else {
                self.files = found.files;
                found.unreadable
            };
            first_failure = first_failure.or(failure);
        }
        if unmatched.len() < globs.len() {
            unmatched.retain(|glob| !glob.contains(WILDCARDS) && !root.join(glob).exists());
        }
        (unmatched, first_failure)
    }

    /// Of the files that match `glob`, a rank gives only those that it has made, and rank 0's come first.
    fn merge_ranks(&mut self, glob: &str, found: &mut Files) {
        match &self.part {
            Part::Own => found.retain(|path, _| self.folder.has_made(path)),
            Part::All { others: None, .. } => {}
            Part::All { others: Some(others), .. } => {
                for (path, size) in find(others, glob, None).files {
                    if !found.contains_key(&path) || !self.folder.has_made(&path) {
                        self.borrowed.insert(path.clone(), others.join(&path));
                        found.insert(path, size);
                    }
                }
            }
        }
    }

    /// Adds what other ranks have rescued.
    fn add_others_checkpoints(&mut self, sources: &mut Vec<(PathBuf, PathBuf)>) {
        let Part::All { others: Some(others), .. } = &self.part else { return };
        let mut room = self.assignment.max_outputs.0.saturating_sub(total(&self.files).bytes);
        for (path, size) in find(others, RESCUED, None).files {
            if self.files.contains_key(&path) {
                continue;
            } else if size > room {
                self.spool.note(format_args!("{} does not fit among the outputs", shown(&path)));
                continue;
            }
            room -= size;
            sources.push((others.join(&path), path.clone()));
            self.files.insert(path, size);
        }
    }

    /// What a command that succeeded has not made. What it has made instead is then added.
    fn missing(&mut self, mut unmatched: Vec<&'a String>, is_partial: bool) -> Option<String> {
        let Self { assignment, folder, .. } = *self;
        // What was there before is not the run's result, unless an earlier attempt may have made it.
        let is_resumed = assignment.env.get(ATTEMPT_VARIABLE).is_some_and(|it| it != "1");
        let may_be_its_own = |path: &PathBuf| {
            is_resumed || self.borrowed.contains_key(path) || !folder.is_untouched(path)
        };
        if unmatched.is_empty() && (is_partial || self.files.keys().any(may_be_its_own)) {
            return None;
        }
        let new = folder.new_files(self.checkpoints.as_deref());
        if unmatched.is_empty() && new.is_empty() {
            return None;
        } else if unmatched.is_empty() {
            unmatched.extend(&assignment.outputs);
        }
        let unmatched: Vec<_> = unmatched.iter().map(|glob| format!("`{glob}`")).collect();
        let made = keep_new_files(&mut self.files, new, assignment, folder);
        Some(format!("the command succeeded, but made no {}; {made}", unmatched.join(" or ")))
    }

    /// Adds a checkpoint that has nowhere else to be kept. Returns whether all of the checkpoint
    /// folder is now among the files.
    fn rescue_checkpoints(&mut self, sources: &mut Vec<(PathBuf, PathBuf)>) -> bool {
        let Some(root) = &self.checkpoints else { return false };
        let mut left = unsent(root, &self.folder.path, &self.files);
        if left.is_empty() || !self.assignment.loses_checkpoints {
            return left.is_empty();
        }
        let size = left.iter().map(|(_, size)| size).sum::<u64>() + total(&self.files).bytes;
        if Bytes(size) > self.assignment.max_outputs || self.files.len() + left.len() > MAX_FILES {
            self.spool.note(
                "the checkpoint does not fit among the outputs, and the pool has nowhere to keep it",
            );
            return false;
        }
        let is_readable = |(path, _): &mut (PathBuf, _)| File::open(root.join(path)).is_ok();
        for (path, size) in left.extract_if(.., is_readable) {
            let name = Path::new(RESCUED).join(&path);
            sources.push((root.join(path), name.clone()));
            self.files.insert(name, size);
        }
        left.is_empty()
    }
}

fn total(files: &Files) -> Outputs {
    Outputs { files: files.len() as u64, bytes: files.values().sum() }
}

/// Adds what the job has made, so that a mistyped name does not cost the run, and describes it.
fn keep_new_files(
    files: &mut Files,
    mut new: Vec<(PathBuf, u64)>,
    assignment: &Assignment,
    folder: &Folder,
) -> String {
    new.retain(|(path, _)| !files.contains_key(path));
    if new.is_empty() {
        return "it made no other file".to_owned();
    }
    // They stay where they are, and some may be another job's.
    if assignment.shares_folder {
        return format!("its folder has the new {}", listed(&new));
    }
    let (mut room, mut left_out) = (assignment.max_outputs.0 - files.values().sum::<u64>(), 0);
    for (path, size) in &new {
        if *size <= room && files.len() < MAX_FILES && File::open(folder.path.join(path)).is_ok() {
            room -= size;
            files.insert(path.clone(), *size);
        } else {
            left_out += 1;
        }
    }
    let but = (left_out > 0).then(|| format!(", but for {left_out} that cannot be"));
    format!("its outputs now include what it did make{}: {}", but.unwrap_or_default(), listed(&new))
}

/// The first few files, with their sizes.
pub(crate) fn listed(files: &[(PathBuf, u64)]) -> String {
    let (first, rest) = files.split_at(files.len().min(MAX_LISTED));
    let first =
        first.iter().map(|(it, size)| format!("{} ({})", shown(it), Bytes(*size).rounded()));
    let rest = (!rest.is_empty()).then(|| format!("and {} more", rest.len()));
    first.chain(rest).collect::<Vec<_>>().join(", ")
}

pub(crate) fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy(), 200)
}

/// The files under `checkpoints` that are not among `files` by any link, with their sizes. What
/// cannot be listed counts as one.
fn unsent(checkpoints: &Path, folder: &Path, files: &Files) -> Vec<(PathBuf, u64)> {
    let sent: BTreeSet<_> = files.keys().flat_map(|it| canonicalize(folder.join(it))).collect();
    let relative = |path: &Path| path.strip_prefix(checkpoints).unwrap_or(path).to_owned();
    let unsent = WalkDir::new(checkpoints).into_iter().filter_map(|entry| match entry {
        Ok(it) if !it.file_type().is_file() || sent.contains(it.path()) => None,
        Ok(it) => Some((relative(it.path()), it.metadata().map_or(0, |it| it.len()))),
        Err(error) => Some((relative(error.path().unwrap_or(checkpoints)), 0)),
    });
    unsent.collect()
}

/// What a job with no `outputs` has made that ends with its attempt, the largest first.
pub(crate) fn left_behind(
    assignment: &Assignment,
    folder: &Folder,
    has_completed: bool,
) -> Vec<(PathBuf, u64)> {
    let is_temporary = has_completed && !assignment.shares_folder;
    let mut left = if is_temporary { folder.new_files(None) } else { Vec::new() };
    if let Some(root) =
        assignment.env.get(CHECKPOINT_VARIABLE).filter(|_| assignment.loses_checkpoints)
    {
        let lost = unsent(Path::new(root), &folder.path, &Files::new());
        left.extend(lost.into_iter().map(|(path, size)| (Path::new(root).join(path), size)));
    }
    left.sort_by_key(|&(_, size)| Reverse(size));
    left
}

/// Each file is given with its name among the outputs.
fn pack(files: &[(PathBuf, PathBuf)], pipe: PipeWriter) -> io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(256 * 1024, pipe));
    for (source, path) in files {
        archive::append(&mut tar, source, path, HeaderMode::Complete)
            .map_err(crate::context(path.display()))?;
    }
    tar.into_inner()?.into_inner().map(drop).map_err(Into::into)
}
