//! The files that one glob in `outputs` stands for.

use std::ffi::OsStr;
use std::fs::{File, canonicalize};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use stoker_common::protocol::DOWNLOADS;
use walkdir::WalkDir;

use super::{Files, MAX_FILES, WILDCARDS, shown};

/// As in a shell: `*` stops at a `/`, and does not match a name that starts with a dot.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

#[derive(Default)]
pub(super) struct Found {
    pub(super) files: Files,
    /// A link to a folder that was not followed.
    pub(super) linked: Option<PathBuf>,
    pub(super) unreadable: Option<String>,
}

/// The files that match, and those in folders that do. A link to a file counts as that file. A link
/// to a folder is followed where the glob has a part for it, as in a shell, and where it is the way
/// into `checkpoints`.
pub(super) fn find(folder: &Path, glob: &str, checkpoints: Option<&Path>) -> Found {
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
