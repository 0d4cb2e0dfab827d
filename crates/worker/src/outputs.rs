//! Finds the files that a job's `outputs` name, and streams them to the dispatcher as one tar.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, PipeWriter};
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use stoker_common::protocol::{Assignment, DOWNLOADS};
use stoker_common::{Bytes, Outputs};
use tar::HeaderMode;
use walkdir::WalkDir;

use crate::supervisor::Supervisor;
use crate::{archive, upload};

const MAX_FILES: usize = 100_000;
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
    /// A glob has matched nothing, or a linked folder has been left out.
    pub(crate) has_gaps: bool,
}

/// A glob that cannot be stored does not cost the others.
pub(crate) fn save(supervisor: &mut Supervisor, assignment: &Assignment, folder: &Path) -> Saved {
    let (mut files, mut saved) = (Files::new(), Saved::default());
    let total = |files: &Files| Outputs { files: files.len() as u64, bytes: files.values().sum() };
    for glob in &assignment.outputs {
        let mut found = find(folder, glob);
        let unmatched =
            found.files.is_empty().then(|| format!("no file matches the output `{glob}`"));
        let linked = found.linked.map(|it| {
            format!("{} is a link to a folder; list it in `outputs` to have it", it.display())
        });
        for note in unmatched.into_iter().chain(linked) {
            supervisor.spool.note(note);
            saved.has_gaps = true;
        }
        let (own, most) = (total(&found.files), assignment.max_outputs);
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
    if !files.is_empty() {
        let outputs = total(&files);
        supervisor.spool.note(format_args!("storing outputs: {outputs}"));
        let folder = folder.to_owned();
        let pack = move |pipe| pack(&folder, &files, pipe);
        match upload::send(supervisor, "outputs", pack, assignment.terms.saving) {
            Ok(()) => saved.outputs = Some(outputs),
            Err(failure) => saved.failure = Some(failure),
        }
    }
    saved
}

#[derive(Default)]
struct Found {
    files: Files,
    /// A link to a folder that was not followed.
    linked: Option<PathBuf>,
    unreadable: Option<String>,
}

/// The files that match, and those in folders that do. A link to a file counts as that file. A link
/// to a folder is followed where the glob has a part for it, as in a shell.
fn find(folder: &Path, glob: &str) -> Found {
    let parts: Vec<_> = glob.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let pattern = Pattern::new(&parts.join("/")).unwrap_or_default();
    // Only the part of the tree that could match is walked.
    let fixed = parts.iter().take_while(|part| !part.contains(['*', '?', '[']));
    let start = folder.join(fixed.collect::<PathBuf>());
    let depth = parts.iter().position(|part| *part == "**").unwrap_or(parts.len());
    let leading: Vec<_> = parts[..depth].iter().filter_map(|it| Pattern::new(it).ok()).collect();
    let walk = WalkDir::new(start).follow_links(true).same_file_system(depth < parts.len());
    let (mut entries, mut found) = (walk.into_iter(), Found::default());
    while let Some(entry) = entries.next().filter(|_| found.files.len() <= MAX_FILES) {
        let Ok(entry) = entry else { continue };
        let path = entry.path().strip_prefix(folder).unwrap_or(entry.path()).to_owned();
        let matches =
            |pattern: &Pattern, it: &OsStr| pattern.matches_with(&it.to_string_lossy(), AS_A_SHELL);
        let is_wanted = path.ancestors().any(|it| matches(&pattern, it.as_os_str()));
        if entry.file_type().is_dir() {
            let is_stray_link = entry.path_is_symlink() && path.iter().count() > depth;
            let is_beside = !leading.iter().zip(&path).all(|(part, name)| matches(part, name));
            if is_stray_link || is_beside || (entry.depth() > 0 && entry.file_name() == DOWNLOADS) {
                entries.skip_current_dir();
            }
            found.linked = found.linked.or((is_stray_link && is_wanted).then_some(path));
        } else if is_wanted && entry.file_type().is_file() {
            match File::open(entry.path()).and_then(|file| file.metadata()) {
                Ok(metadata) => drop(found.files.insert(path, metadata.len())),
                Err(error) => {
                    found.unreadable = Some(format!("cannot read {}: {error}", path.display()))
                }
            }
        }
    }
    found
}

fn pack(folder: &Path, files: &Files, pipe: PipeWriter) -> io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(256 * 1024, pipe));
    for path in files.keys() {
        archive::append(&mut tar, &folder.join(path), path, HeaderMode::Complete)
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
        assert_eq!(find(folder.path(), ".").linked, Some("last".into()));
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
            let files = find(folder.path(), glob).files;
            let names: Vec<_> = files.keys().map(|path| path.to_str().unwrap()).collect();
            assert_eq!(names.join(" "), expected, "{glob}");
        }
    }
}
