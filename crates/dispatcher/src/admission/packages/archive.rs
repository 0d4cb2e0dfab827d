//! A workdir's files, read from its tar. Nothing is unpacked, so no link leads out of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use stoker_worker::{Links, read_tar};
use tar::EntryType;

/// Linux follows no more.
const MAX_LINKS: usize = 40;
/// The most that the names of all the files may come to.
const MAX_NAMES: usize = 64 << 20;

enum Entry {
    /// Where its bytes are in the spool, and how many.
    File(u64, u64),
    Link(PathBuf),
}

pub(super) struct Archive {
    spool: File,
    entries: BTreeMap<PathBuf, Entry>,
}

impl Archive {
    /// Keeps up to `most` bytes of files in `spool`.
    pub(super) fn read(tar: impl BufRead, mut spool: File, most: u64) -> io::Result<Self> {
        let (mut entries, mut end, mut names) = (BTreeMap::new(), 0, 0);
        read_tar(tar, Links::Allowed, |path, entry| {
            let (path, kind) = (inside(path).unwrap_or_default(), entry.header().entry_type());
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            names += path.as_os_str().len() + target.as_os_str().len() + size_of::<Entry>();
            if end + entry.size().min(most + 1) > most || names > MAX_NAMES {
                return Err(io::Error::other("it is too large once unpacked"));
            }
            let found = match kind {
                // It differs in every checkout of one commit.
                _ if path.iter().any(|part| part == ".git") => None,
                EntryType::Directory => None,
                EntryType::Symlink => inside(&path.with_file_name(target)).map(Entry::Link),
                EntryType::Link => inside(&target).map(Entry::Link),
                _ => Some(Entry::File(end, io::copy(entry, &mut spool)?)),
            };
            end = spool.stream_position()?;
            entries.extend(found.map(|it| (path, it)));
            Ok(())
        })?;
        Ok(Self { spool, entries })
    }

    /// Where a path leads, through any links.
    fn follow(&self, path: &Path) -> Option<PathBuf> {
        let mut path = inside(path)?;
        for _ in 0..MAX_LINKS {
            let next = path.ancestors().find_map(|start| match self.entries.get(start)? {
                Entry::Link(target) => inside(&target.join(path.strip_prefix(start).ok()?)),
                Entry::File(..) => None,
            });
            let Some(next) = next else { return Some(path) };
            path = next;
        }
        None
    }

    pub(super) fn open(&self, path: &Path) -> io::Result<Option<impl Read + use<'_>>> {
        match self.follow(path).and_then(|path| self.entries.get(&path)) {
            Some(&Entry::File(start, size)) => {
                (&self.spool).seek(SeekFrom::Start(start))?;
                Ok(Some((&self.spool).take(size)))
            }
            _ => Ok(None),
        }
    }

    /// The files and links that are at or under a path, with whether each is a link.
    pub(super) fn under(&self, path: &Path) -> impl Iterator<Item = (&PathBuf, bool)> + use<'_> {
        self.follow(path).into_iter().flat_map(|root| {
            let entries = self.entries.range(root.clone()..);
            let entries = entries.take_while(move |(path, _)| path.starts_with(&root));
            entries.map(|(path, entry)| (path, matches!(entry, Entry::Link(_))))
        })
    }
}

/// The path with no `.` or `..`, unless it is outside the archive's folder.
pub(super) fn inside(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut path, part| match part {
        Component::Normal(name) => Some(path.join(name)),
        Component::CurDir => Some(path),
        Component::ParentDir => path.pop().then_some(path),
        _ => None,
    })
}
