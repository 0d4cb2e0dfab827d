//! The folder that a job runs in, and which of its files the job has made.

use std::cmp::Reverse;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use stoker_common::protocol::DOWNLOADS;
use walkdir::{DirEntry, WalkDir};

/// The clock that stamps files is up to this far behind the real one.
pub(crate) const TICK: Duration = Duration::from_millis(10);
/// A search ends after this many files and folders.
const MAX_SEARCHED: usize = 1_000_000;
/// Folders of installed code, and of other jobs' results.
const FOREIGN: [&str; 5] =
    ["site-packages", "dist-packages", "node_modules", "__pycache__", DOWNLOADS];
/// Those of an image, for a job that runs at its root.
const SYSTEM: [&str; 7] = ["/bin", "/etc", "/lib", "/opt", "/sbin", "/usr", "/var"];

#[derive(Clone)]
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    /// What is older is not the command's work.
    pub(crate) since: SystemTime,
    /// The worker's own, beside which are the dispatcher's files and other jobs'.
    private: PathBuf,
}

impl Folder {
    /// As the command is about to start. `filled` is a folder that the worker has put files in.
    pub(crate) fn new(filled: Option<&Path>, private: &Path) -> Self {
        if filled.is_some() {
            std::thread::sleep(TICK);
        }
        let path = filled.map_or_else(|| std::env::current_dir().unwrap_or_default(), Into::into);
        let private = private.canonicalize().unwrap_or_default();
        Self { path, since: SystemTime::now() - TICK, private }
    }

    /// Whether it is on a volume, which outlasts the attempt and which others may write to.
    pub(crate) fn is_on_a_volume(&self) -> bool {
        let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
        let is_scratch = self.private.parent().is_some_and(|it| self.path.starts_with(it));
        !is_scratch && device(&self.path) != device(Path::new("/"))
    }

    pub(crate) fn is_new(&self, file: &Metadata) -> bool {
        file.modified().is_ok_and(|time| time >= self.since)
    }

    /// Whether the command has written this very file, or moved it here.
    pub(crate) fn has_made(&self, path: &Path) -> bool {
        let path = self.path.join(path);
        [path.metadata(), path.symlink_metadata()]
            .iter()
            .flatten()
            .any(|it| changed(it) >= self.since)
    }

    /// Whether the command has not so much as moved a file here, or changed a folder or a link on the way.
    pub(crate) fn is_untouched(&self, path: &Path) -> bool {
        let parts = path
            .ancestors()
            .take(path.iter().count())
            .map(|it| self.path.join(it).symlink_metadata());
        parts.flatten().all(|it| changed(&it) < self.since)
    }

    /// The files under `root`, less those in folders that a job would not put its results in.
    pub(crate) fn search(&self, root: &Path) -> impl Iterator<Item = DirEntry> + use<'_> {
        let is_searched = |entry: &DirEntry| {
            let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
            let is_foreign = || {
                FOREIGN.contains(&&*name)
                    || SYSTEM.iter().any(|it| path == Path::new(it))
                    || self.private.starts_with(path)
                    || ["pyvenv.cfg", "CACHEDIR.TAG"].iter().any(|it| path.join(it).exists())
            };
            entry.depth() == 0
                || !(name.starts_with('.') || (entry.file_type().is_dir() && is_foreign()))
        };
        let entries = WalkDir::new(root).same_file_system(true).into_iter();
        let entries = entries.filter_entry(is_searched).take(MAX_SEARCHED).flatten();
        entries.filter(|entry| entry.file_type().is_file())
    }

    /// The files that the command has written, with their sizes, the largest first. Of links, only
    /// one to the `checkpoints` folder is followed.
    pub(crate) fn new_files(&self, checkpoints: Option<&Path>) -> Vec<(PathBuf, u64)> {
        let entries = self.path.read_dir().into_iter().flatten().flatten().map(|it| it.path());
        let link = entries
            .filter(|it| it.is_symlink())
            .find(|it| it.canonicalize().is_ok_and(|it| Some(&*it) == checkpoints));
        let roots = [self.path.clone()].into_iter().chain(link);
        let new = roots.flat_map(|root| self.search(&root)).filter_map(|entry| {
            let size = entry.metadata().ok().filter(|it| self.is_new(it))?.len();
            Some((entry.path().strip_prefix(&self.path).ok()?.to_owned(), size))
        });
        let mut new: Vec<_> = new.collect();
        new.sort_by_cached_key(|(path, size)| (Reverse(*size), path.clone()));
        new
    }
}

fn changed(file: &Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32)
}
