//! Finds the files that a job's `outputs` name, and streams them to the dispatcher as one tar.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, canonicalize};
use std::io::{self, BufWriter, PipeWriter};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use stoker_common::protocol::{Assignment, CHECKPOINT_VARIABLE, DOWNLOADS};
use stoker_common::{Bytes, Outputs, printable};
use tar::HeaderMode;
use walkdir::WalkDir;

use crate::folder::Folder;
use crate::supervisor::Supervisor;
use crate::{archive, upload};

const MAX_FILES: usize = 100_000;
/// Among the outputs, the folder for a checkpoint that has nowhere else to be kept.
const RESCUED: &str = "stoker-checkpoint";
const MAX_LISTED: usize = 5;
const WILDCARDS: [char; 3] = ['*', '?', '['];
/// As in a shell: `*` stops at a `/`, and does not match a name that starts with a dot.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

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
}

/// A glob that cannot be stored does not cost the others.
pub(crate) fn save(
    supervisor: &mut Supervisor,
    assignment: &Assignment,
    folder: &Folder,
    has_completed: bool,
) -> Saved {
    let (mut files, mut saved, mut unmatched) = (Files::new(), Saved::default(), Vec::new());
    let total = |files: &Files| Outputs { files: files.len() as u64, bytes: files.values().sum() };
    let checkpoints = assignment.env.get(CHECKPOINT_VARIABLE).and_then(|it| canonicalize(it).ok());
    let most = assignment.max_outputs;
    for glob in &assignment.outputs {
        let mut found = find(&folder.path, glob, checkpoints.as_deref());
        if found.files.is_empty() && found.unreadable.is_none() {
            supervisor.spool.note(format_args!("no file matches the output `{glob}`"));
            unmatched.push(glob);
        }
        if let Some(link) = found.linked.as_deref().map(shown) {
            let note = format!("{link} is a link to a folder; list it in `outputs` to have it");
            supervisor.spool.note(note);
        }
        let own = total(&found.files);
        found.files.extend(files.clone());
        let failure = if found.files.len() > MAX_FILES {
            Some(format!("`{glob}` makes more than {MAX_FILES} files; put them in an archive"))
        } else if Bytes(total(&found.files).bytes) > most {
            Some(format!("`{glob}` is {own}, and `storage.max_outputs` is {most}"))
        } else {
            files = found.files;
            found.unreadable
        };
        saved.failure = saved.failure.or(failure);
    }
    if unmatched.len() < assignment.outputs.len() {
        unmatched.retain(|glob| !glob.contains(WILDCARDS) && !folder.path.join(glob).exists());
    }
    // What was there before is not the run's result, unless an earlier attempt may have made it.
    let may_be_its_own = |path: &PathBuf| {
        let is_resumed = assignment.env.get("STOKER_ATTEMPT").is_some_and(|it| it != "1");
        !folder.is_untouched(path) || is_resumed
    };
    if has_completed
        && unmatched.is_empty()
        && saved.failure.is_none()
        && !files.keys().any(may_be_its_own)
        && !folder.new_files(checkpoints.as_deref()).is_empty()
    {
        unmatched.extend(&assignment.outputs);
    }
    if has_completed && !unmatched.is_empty() {
        let unmatched: Vec<_> = unmatched.iter().map(|glob| format!("`{glob}`")).collect();
        let made = keep_new_files(
            &mut files,
            folder.new_files(checkpoints.as_deref()),
            assignment,
            folder,
        );
        let missing = format!("the command succeeded, but made no {}", unmatched.join(" or "));
        saved.missing = Some(format!("{missing}; {made}"));
    }
    let mut unsent = checkpoints.as_deref().map(|it| unsent(it, &folder.path, &files));
    let mut sources: Vec<_> = files.keys().map(|it| (folder.path.join(it), it.clone())).collect();
    if assignment.loses_checkpoints
        && let Some((root, left)) = checkpoints.as_ref().zip(unsent.as_mut())
        && !left.is_empty()
    {
        let size = left.iter().map(|(_, size)| size).sum::<u64>() + total(&files).bytes;
        if Bytes(size) > most || files.len() + left.len() > MAX_FILES {
            supervisor.spool.note("the checkpoint does not fit among the outputs, and the pool has nowhere to keep it");
        } else {
            let is_readable = |(path, _): &mut (PathBuf, _)| File::open(root.join(path)).is_ok();
            for (path, size) in left.extract_if(.., is_readable) {
                let name = Path::new(RESCUED).join(&path);
                sources.push((root.join(path), name.clone()));
                files.insert(name, size);
            }
        }
    }
    if !files.is_empty() {
        let outputs = total(&files);
        supervisor.spool.note(format_args!("storing outputs: {outputs}"));
        let has_checkpoints = unsent.is_some_and(|left| left.is_empty());
        let pack = move |pipe| pack(&sources, pipe);
        match upload::send(supervisor, "outputs", pack, assignment.terms.saving) {
            Ok(()) => (saved.outputs, saved.has_checkpoints) = (Some(outputs), has_checkpoints),
            Err(failure) => saved.failure = Some(failure),
        }
    }
    saved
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

fn shown(path: &Path) -> String {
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

#[derive(Default)]
struct Found {
    files: Files,
    /// A link to a folder that was not followed.
    linked: Option<PathBuf>,
    unreadable: Option<String>,
}

/// The files that match, and those in folders that do. A link to a file counts as that file. A link
/// to a folder is followed where the glob has a part for it, as in a shell, and where it is the way
/// into `checkpoints`.
fn find(folder: &Path, glob: &str, checkpoints: Option<&Path>) -> Found {
    let parts: Vec<_> = glob.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let pattern = Pattern::new(&parts.join("/")).unwrap_or_default();
    // Only the part of the tree that could match is walked.
    let fixed = parts.iter().take_while(|part| !part.contains(WILDCARDS));
    let start = folder.join(fixed.collect::<PathBuf>());
    let depth = parts.iter().position(|part| *part == "**").unwrap_or(parts.len());
    let leading: Vec<_> = parts[..depth].iter().filter_map(|it| Pattern::new(it).ok()).collect();
    let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
    let own_device = device(&start).filter(|_| depth < parts.len());
    let is_a_checkpoint = |path: &Path| {
        checkpoints.is_some_and(|root| canonicalize(path).is_ok_and(|it| it.starts_with(root)))
    };
    let walk = WalkDir::new(start).follow_links(true);
    let (mut entries, mut found) = (walk.into_iter(), Found::default());
    while let Some(entry) = entries.next().filter(|_| found.files.len() <= MAX_FILES) {
        let Ok(entry) = entry else { continue };
        let path = entry.path().strip_prefix(folder).unwrap_or(entry.path()).to_owned();
        let matches =
            |pattern: &Pattern, it: &OsStr| pattern.matches_with(&it.to_string_lossy(), AS_A_SHELL);
        let is_wanted = path.ancestors().any(|it| matches(&pattern, it.as_os_str()));
        if entry.file_type().is_dir() {
            let is_the_way_in = || {
                is_a_checkpoint(entry.path()) && !entry.path().parent().is_some_and(is_a_checkpoint)
            };
            let is_stray_link =
                entry.path_is_symlink() && path.iter().count() > depth && !is_the_way_in();
            // `**` does not wander into a mounted data set.
            let is_mounted = own_device.is_some()
                && device(entry.path()) != own_device
                && !is_a_checkpoint(entry.path());
            let is_beside =
                is_mounted || !leading.iter().zip(&path).all(|(part, name)| matches(part, name));
            if is_stray_link || is_beside || (entry.depth() > 0 && entry.file_name() == DOWNLOADS) {
                entries.skip_current_dir();
            }
            found.linked = found.linked.or((is_stray_link && is_wanted).then_some(path));
        } else if is_wanted && entry.file_type().is_file() {
            match File::open(entry.path()).and_then(|file| file.metadata()) {
                Ok(metadata) => drop(found.files.insert(path, metadata.len())),
                Err(error) => {
                    found.unreadable = Some(format!("cannot read {}: {error}", shown(&path)))
                }
            }
        }
    }
    found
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_means_what_it_does_in_a_shell_and_a_folder_brings_all_that_is_in_it() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a.pt", "b.txt", "runs/1/c.pt", "runs/1/.d", ".venv/e.pt"] {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, name).unwrap();
        }
        std::os::unix::fs::symlink("runs/1/c.pt", folder.path().join("best")).unwrap();
        std::os::unix::fs::symlink("..", folder.path().join("runs/loop")).unwrap();
        std::os::unix::fs::symlink("runs/1", folder.path().join("last")).unwrap();
        assert_eq!(find(folder.path(), ".", None).linked, Some("last".into()));
        for (glob, expected) in [
            ("*/c.pt", "last/c.pt"),
            ("last", "last/.d last/c.pt"),
            ("*.pt", "a.pt"),
            ("./**/*.pt", "a.pt runs/1/c.pt"),
            ("runs/", "runs/1/.d runs/1/c.pt"),
            ("r?ns/[0-9]/*", "runs/1/c.pt"),
            ("best", "best"),
            (".", ".venv/e.pt a.pt b.txt best runs/1/.d runs/1/c.pt"),
            ("missing/*", ""),
        ] {
            let files = find(folder.path(), glob, None).files;
            let names: Vec<_> = files.keys().map(|path| path.to_str().unwrap()).collect();
            assert_eq!(names.join(" "), expected, "{glob}");
        }
    }
}
