//! sled as a durable map, with its traps worked around.
//!
//! - Its `flush` does not survive a power cut on Linux, so each batch ends with a real sync.
//! - It writes a page over about 128 KiB to a file that it never syncs. A page holds some sixteen
//!   values, so values are cut into pieces small enough that no page gets there.
//! - It reads a half-written snapshot as a whole one, so those are removed before it opens.

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;

use super::Error;

const PIECE: usize = 4096;
const CACHE: u64 = 8 << 20;
/// Sorts after every record's key, so that ranges never meet a piece.
const PIECE_PREFIX: char = '~';

/// One key's new value, or its removal.
pub(super) type Change = (String, Option<Vec<u8>>);

pub(super) struct Disk {
    db: sled::Db,
    /// sled's own log file.
    log: File,
}

impl Disk {
    /// The caller holds the data folder's lock, so no other sled is writing here.
    pub(super) fn open(dir: &Path) -> Result<Self, Error> {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(path)?;
            }
        }
        let db = sled::Config::new().path(dir).cache_capacity(CACHE).open()?;
        for made in [dir.join("conf"), dir.to_owned()] {
            File::open(made)?.sync_all()?;
        }
        Ok(Self { db, log: File::open(dir.join("db"))? })
    }

    /// Makes all of `changes` durable, or after a crash none of them.
    pub(super) fn apply(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            let old_count = self.db.get(&key)?.map_or(0, |head| split_head(&head).0);
            (1..=old_count).for_each(|index| batch.remove(piece_key(&key, index)));
            let Some(value) = value else {
                batch.remove(key.as_bytes());
                continue;
            };
            let mut pieces = value.chunks(PIECE);
            let first = pieces.next().unwrap_or_default();
            let count = u16::try_from(pieces.len()).map_err(|_| Error::Damaged(key.clone()))?;
            batch.insert(key.as_bytes(), [&count.to_be_bytes(), first].concat());
            pieces.zip(1..).for_each(|(piece, index)| batch.insert(piece_key(&key, index), piece));
        }
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        Ok(self.log.sync_data()?)
    }

    pub(super) fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.db.get(key)?.map(|head| self.assemble(key, &head)).transpose()
    }

    pub(super) fn range(
        &self,
        keys: Range<String>,
    ) -> impl DoubleEndedIterator<Item = Result<(String, Vec<u8>), Error>> {
        self.db.range(keys).map(|pair| {
            let (key, head) = pair?;
            let key = String::from_utf8_lossy(&key).into_owned();
            self.assemble(&key, &head).map(|value| (key, value))
        })
    }

    pub(super) fn size(&self) -> Result<u64, Error> {
        Ok(self.db.size_on_disk()?)
    }

    fn assemble(&self, key: &str, head: &[u8]) -> Result<Vec<u8>, Error> {
        let (count, first) = split_head(head);
        let mut value = first.to_vec();
        for index in 1..=count {
            value.extend_from_slice(
                &self
                    .db
                    .get(piece_key(key, index))?
                    .ok_or_else(|| Error::Damaged(key.to_owned()))?,
            );
        }
        Ok(value)
    }
}

/// What is stored under a key: how many more pieces there are, and the first.
fn split_head(head: &[u8]) -> (u16, &[u8]) {
    head.split_first_chunk().map_or((0, head), |(count, first)| (u16::from_be_bytes(*count), first))
}

fn piece_key(key: &str, index: u16) -> Vec<u8> {
    format!("{PIECE_PREFIX}{key}/{index:04x}").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_values_come_back_whole_and_never_reach_a_file_that_sled_does_not_sync() {
        let dir = tempfile::tempdir().unwrap();
        let mut disk = Disk::open(dir.path()).unwrap();
        let value = |n: usize| (0..n * 30_011).map(|byte| byte as u8).collect::<Vec<_>>();
        for round in 0..3 {
            disk.apply(
                (0..36).map(|n| (format!("k{n:02}"), Some(value((n + round) % 36)))).collect(),
            )
            .unwrap();
        }
        assert!(
            disk.range("k".into().."l".into())
                .enumerate()
                .all(|(n, pair)| pair.unwrap().1 == value((n + 2) % 36))
        );
        assert_eq!(fs::read_dir(dir.path().join("blobs")).unwrap().count(), 0);

        disk.apply((0..36).map(|n| (format!("k{n:02}"), None)).collect()).unwrap();
        assert!(disk.db.is_empty());
    }

    #[test]
    fn a_half_written_snapshot_does_not_keep_the_store_shut() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("snap.00000000000FFFFF.generating"), "half a snapshot, cut off")
            .unwrap();
        assert_eq!(Disk::open(dir.path()).unwrap().get("k").unwrap(), None);
    }
}
