//! Finds the files of metrics that this attempt writes, and follows them as they grow.

mod names;
mod neighbors;
mod table;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use super::{Reading, Source, Value};
use crate::folder::Folder;
use crate::lock;
use crate::mask::Mask;
use names::Names;
use neighbors::Neighbors;
use table::Table;
use tensorboard::Events;

/// The least time between two searches. A large folder is searched less often.
const PACE: Duration = Duration::from_secs(2);
/// The time between two looks at who else is in a shared folder.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// With nothing to judge, a job's start and end wait for a search of only this many files.
const QUICK_SEARCH: usize = 5000;

/// More files than this are not held open.
const MAX_HANDLES: usize = 256;

/// What is found, or a note for the job's log.
type Sink = Box<dyn FnMut(Result<Reading, String>) + Send>;

pub(crate) struct Files {
    folder: Folder,
    roots: Vec<Root>,
    is_judged: bool,
    followed: BTreeMap<PathBuf, Followed>,
    names: Names,
    has_noted_neighbors: bool,
    sink: Sink,
}

/// A folder to search, or one file.
struct Root {
    path: PathBuf,
    neighbors: Option<Neighbors>,
}

struct Followed {
    format: Format,
    /// The file as it was when last read.
    stamp: Option<Stamp>,
    /// Keeps the end of it readable if the job moves or removes it.
    handle: Option<File>,
    /// This attempt has written to it.
    is_own: bool,
    names: BTreeSet<String>,
}

enum Format {
    Events(Events),
    Table(Table),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stamp {
    modified: Option<SystemTime>,
    created: Option<SystemTime>,
    size: u64,
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self { modified: file.modified().ok(), created: file.created().ok(), size: file.len() }
    }
}

impl Files {
    /// Before the command starts. Each root is given with whether other jobs may write there.
    pub(crate) fn new(
        folder: Folder,
        roots: Vec<(PathBuf, bool)>,
        (is_judged, mask): (bool, Mask),
        sink: Sink,
    ) -> Self {
        let root = |(path, is_shared): (PathBuf, bool)| {
            let path = folder.path.join(path);
            Root { neighbors: is_shared.then(|| Neighbors::new(path.clone())), path }
        };
        let (roots, followed) = (roots.into_iter().map(root).collect(), BTreeMap::new());
        let names = Names::new(mask);
        let mut files =
            Self { folder, roots, is_judged, followed, names, has_noted_neighbors: false, sink };
        for (path, _, metadata) in files.search(true) {
            if let mut old @ Followed { format: Format::Table(_), .. } = files.follower(&path)
                && let Format::Table(table) = &mut old.format
                && File::open(&path).and_then(|file| table.skip(&file)).is_ok()
            {
                old.stamp = Some(Stamp::of(&metadata));
                files.followed.insert(path, old);
            }
        }
        files
    }

    /// Returns once the files have been taken to be finished.
    pub(crate) fn follow(files: &Mutex<Option<Self>>) {
        let (mut due, mut pause) = (Instant::now() + PACE, Some(POLL_INTERVAL));
        while let Some(time) = pause {
            std::thread::sleep(time);
            pause = lock(files).as_mut().map(|files| files.poll(&mut due));
        }
    }

    fn poll(&mut self, due: &mut Instant) -> Duration {
        let mut pause = PACE;
        for neighbors in self.roots.iter_mut().filter_map(|root| root.neighbors.as_mut()) {
            neighbors.look();
            neighbors.note_processes();
            pause = POLL_INTERVAL;
        }
        let began = Instant::now();
        if began >= *due {
            self.read(false);
            *due = began + PACE.max(began.elapsed() * 20);
        }
        pause
    }

    /// After the command has ended.
    pub(crate) fn finish(mut self) {
        self.read(true);
    }

    /// Each file of metrics with the index of its root, the last written last.
    fn search(&self, is_awaited: bool) -> Vec<(PathBuf, usize, Metadata)> {
        let most = if is_awaited && !self.is_judged { QUICK_SEARCH } else { usize::MAX };
        let mut found = BTreeMap::new();
        for (index, root) in self.roots.iter().enumerate() {
            let Ok(root) = root.path.canonicalize() else { continue };
            let files = self.folder.search(&root).take(most).filter(|entry| {
                entry.depth() == 0 || entry.file_name() == "metrics.csv" || is_events(entry.path())
            });
            found.extend(files.map(|entry| (entry.into_path(), index)));
        }
        let held = |file: &Followed| file.handle.as_ref()?.metadata().ok();
        let inodes: BTreeSet<_> =
            self.followed.values().filter_map(held).map(|it| (it.dev(), it.ino())).collect();
        for path in self.followed.keys() {
            found.entry(path.clone()).or_default();
        }
        let described = found.into_iter().filter_map(|(path, root)| {
            let metadata = match self.followed.get(&path) {
                Some(file) => path.metadata().ok().or_else(|| held(file)),
                // One that has been moved goes on being read as what it was.
                None => path.metadata().ok().filter(|it| !inodes.contains(&(it.dev(), it.ino()))),
            };
            Some((path, root, metadata?))
        });
        let mut found: Vec<_> = described.collect();
        found.sort_by_key(|(.., metadata)| Stamp::of(metadata));
        found
    }

    fn follower(&self, path: &Path) -> Followed {
        let is_named =
            || self.roots.iter().any(|it| it.path.canonicalize().is_ok_and(|it| it == path));
        let format = match is_events(path) {
            true => Format::Events(Events::new(self.folder.since)),
            false => Format::Table(Table::new(is_named())),
        };
        Followed { format, stamp: None, handle: None, is_own: false, names: BTreeSet::new() }
    }

    fn read(&mut self, is_over: bool) {
        let found = self.search(is_over);
        self.roots.iter_mut().filter_map(|root| root.neighbors.as_mut()).for_each(Neighbors::look);
        for (path, root, metadata) in found {
            let (stamp, known) = (Stamp::of(&metadata), self.followed.get(&path));
            if !known.is_some_and(|it| it.is_own) {
                if !self.folder.is_new(&metadata) || known.is_some_and(|it| it.stamp == Some(stamp))
                {
                    continue;
                }
                if self.roots[root]
                    .neighbors
                    .as_ref()
                    .is_some_and(|neighbors| neighbors.disputes(&path))
                {
                    self.note_neighbors();
                    continue;
                }
            }
            let mut followed = self.followed.remove(&path).unwrap_or_else(|| self.follower(&path));
            if is_over || followed.stamp != Some(stamp) {
                self.read_file(&path, &mut followed, stamp, is_over);
            }
            self.followed.insert(path, followed);
        }
    }

    fn note_neighbors(&mut self) {
        if !std::mem::replace(&mut self.has_noted_neighbors, true) {
            let note = "another job shares this one's folder, so files of metrics that may be \
                        that job's are not read; give the job a `workdir`";
            (self.sink)(Err(note.to_owned()));
        }
    }

    fn read_file(&mut self, path: &Path, followed: &mut Followed, stamp: Stamp, is_over: bool) {
        let Followed { format, names, handle, .. } = followed;
        let file = File::open(path).or_else(|error| handle.take().ok_or(error));
        let copy = file.as_ref().ok().and_then(|it| it.try_clone().ok());
        *handle = copy.filter(|_| self.followed.len() < MAX_HANDLES);
        let within = path.strip_prefix(self.folder.path.canonicalize().unwrap_or_default());
        let folder = within.unwrap_or(path).parent().unwrap_or(path);
        let mut found = |reading: Reading| {
            names.extend(reading.metrics.iter().map(|(name, _)| name.clone()));
            (self.sink)(Ok(self.names.apply(reading, folder)));
        };
        let (source, outcome) = match format {
            Format::Events(events) => {
                (Source::TensorBoard, file.and_then(|it| events.read(it, &mut found)))
            }
            Format::Table(table) => {
                let is_rewritten =
                    |old: Stamp| old.created != stamp.created || old.size >= stamp.size;
                if followed.stamp.is_some_and(|old| old != stamp && is_rewritten(old)) {
                    table.rewind();
                }
                (Source::Csv, file.and_then(|it| table.read(it, is_over, &mut found)))
            }
        };
        // What could not be read may have been the last value of any of them.
        if let Some(error) = outcome.err().filter(|_| is_over) {
            let spoiled = names.iter().map(|name| (name.clone(), Value::UNREADABLE)).collect();
            (self.sink)(Ok(self.names.apply(Reading::of(source, spoiled), folder)));
            (self.sink)(Err(format!("cannot read all of {}: {error}", self.names.shown(path))));
        }
        (followed.stamp, followed.is_own) = (Some(stamp), true);
    }
}

fn is_events(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(".tfevents."))
}
