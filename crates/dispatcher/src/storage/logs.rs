//! Attempt logs: immutable segments in storage, and a live tail in memory.
//!
//! A segment is named by the offset it starts at. The tail is lost in a restart, which is harmless:
//! the worker keeps every byte that is not in a segment, and is told where to send from.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use stoker_common::protocol::{LogChunk, LogReceipt};
use stoker_common::{AttemptId, JobId};
use tokio::sync::broadcast;

use super::Objects;

pub(super) const LOGS: &str = "logs/v1";
/// A tail becomes a segment when it is this large, and whatever its size this often.
const SEGMENT_SIZE: usize = 1 << 20;
const SEGMENT_INTERVAL: Duration = Duration::from_secs(30);

type Result<T> = object_store::Result<T>;

struct Tail {
    /// Where the segments end and `bytes` begins.
    stored: u64,
    bytes: Vec<u8>,
}

impl Tail {
    /// The length of the whole log.
    fn end(&self) -> u64 {
        self.stored + self.bytes.len() as u64
    }
}

/// `None` until the segments have been listed.
type SharedTail = Arc<tokio::sync::Mutex<Option<Tail>>>;

pub(crate) struct Logs {
    storage: Objects,
    tails: Mutex<HashMap<AttemptId, SharedTail>>,
    /// Jobs whose log has grown.
    pub(crate) grown: broadcast::Sender<JobId>,
}

impl Logs {
    pub(crate) fn new(storage: Objects) -> Self {
        Self { storage, tails: Mutex::default(), grown: broadcast::Sender::new(256) }
    }

    /// Lets an attempt's worker append.
    pub(crate) fn begin(&self, attempt: AttemptId) {
        self.tails().entry(attempt).or_default();
    }

    /// Stores what is left of an attempt's tail. Only a worker that died leaves any.
    pub(crate) fn end(self: &Arc<Self>, attempt: AttemptId) {
        let logs = self.clone();
        tokio::spawn(async move {
            logs.store_tail(attempt).await;
            logs.tails().remove(&attempt);
        });
    }

    /// A worker whose node has died will never ask for its tail to be stored, nor send it again.
    pub(crate) async fn store_tails_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SEGMENT_INTERVAL).await;
            self.store_tails().await;
        }
    }

    pub(crate) async fn store_tails(&self) {
        let attempts: Vec<_> = self.tails().keys().copied().collect();
        for attempt in attempts {
            self.store_tail(attempt).await;
        }
    }

    async fn store_tail(&self, attempt: AttemptId) {
        let Some(shared) = self.tails().get(&attempt).cloned() else { return };
        if let Some(tail) = shared.lock().await.as_mut()
            && let Err(error) = self.seal(attempt, tail).await
        {
            let error = super::describe(&error);
            crate::metrics::STORAGE_FAILURES.inc();
            tracing::error!(job = %attempt.job, attempt = attempt.number, "cannot store the end of the log: {error}");
        }
    }

    /// Adds whatever of `body` is new. Gives `None` if the attempt has ended.
    pub(crate) async fn append(
        &self,
        attempt: AttemptId,
        chunk: LogChunk,
        body: &[u8],
    ) -> Result<Option<LogReceipt>> {
        let Some(shared) = self.tails().get(&attempt).cloned() else { return Ok(None) };
        let mut guard = shared.lock().await;
        let tail = match guard.as_mut() {
            Some(tail) => tail,
            None => guard.insert(Tail { stored: self.stored(attempt).await?, bytes: Vec::new() }),
        };
        let known = tail.end().checked_sub(chunk.offset);
        let fresh =
            known.and_then(|known| body.get(usize::try_from(known).ok()?..)).unwrap_or_default();
        // A full tail means that storage is failing. The worker has the disk to wait that out.
        if !fresh.is_empty() && tail.bytes.len() < SEGMENT_SIZE {
            tail.bytes.extend_from_slice(fresh);
            let _ = self.grown.send(attempt.job);
        }
        if chunk.last || tail.bytes.len() >= SEGMENT_SIZE {
            self.seal(attempt, tail).await?;
        }
        Ok(Some(LogReceipt { received: tail.end(), stored: tail.stored }))
    }

    /// The length of an attempt's log so far.
    pub(crate) async fn length(&self, attempt: AttemptId) -> Result<u64> {
        match self.in_tail(attempt, |tail| Some(tail.end())).await {
            Some(length) => Ok(length),
            None => self.stored(attempt).await,
        }
    }

    /// The next bytes after `cursor`, or `None` if there are none yet.
    pub(crate) async fn next(&self, cursor: &mut Cursor) -> Result<Option<Bytes>> {
        let offset = cursor.offset;
        let from_tail = |tail: &Tail| {
            Some(Bytes::copy_from_slice(
                tail.bytes.get(offset.checked_sub(tail.stored)? as usize..).unwrap_or_default(),
            ))
        };
        let bytes = match self.in_tail(cursor.attempt, from_tail).await {
            Some(bytes) => bytes,
            None => {
                if cursor.segments.back().is_none_or(|last| last.end <= offset) {
                    cursor.segments = self.segments(cursor.attempt).await?.into();
                }
                while cursor.segments.pop_front_if(|segment| segment.end <= offset).is_some() {}
                let Some(segment) = cursor.segments.front() else { return Ok(None) };
                // Only a segment removed by hand leaves a gap to step over.
                cursor.offset = offset.max(segment.start);
                let within = cursor.offset - segment.start..segment.end - segment.start;
                self.storage.get_range(&segment_path(cursor.attempt, segment.start), within).await?
            }
        };
        cursor.offset += bytes.len() as u64;
        Ok(Some(bytes).filter(|bytes| !bytes.is_empty()))
    }

    async fn in_tail<T>(
        &self,
        attempt: AttemptId,
        read: impl FnOnce(&Tail) -> Option<T>,
    ) -> Option<T> {
        let shared = self.tails().get(&attempt).cloned()?;
        read(shared.lock().await.as_ref()?)
    }

    async fn seal(&self, attempt: AttemptId, tail: &mut Tail) -> Result<()> {
        if !tail.bytes.is_empty() {
            self.storage
                .put(&segment_path(attempt, tail.stored), tail.bytes.clone().into())
                .await?;
            tail.stored += std::mem::take(&mut tail.bytes).len() as u64;
        }
        Ok(())
    }

    async fn stored(&self, attempt: AttemptId) -> Result<u64> {
        Ok(self.segments(attempt).await?.last().map_or(0, |last| last.end))
    }

    async fn segments(&self, attempt: AttemptId) -> Result<Vec<Range<u64>>> {
        let objects: Vec<_> =
            self.storage.list(Some(&Path::from(folder(attempt)))).try_collect().await?;
        let start =
            |object: &object_store::ObjectMeta| object.location.filename()?.parse::<u64>().ok();
        let mut segments: Vec<_> = objects
            .iter()
            .filter_map(|object| start(object).map(|start| start..start + object.size))
            .collect();
        segments.sort_by_key(|segment| segment.start);
        Ok(segments)
    }

    fn tails(&self) -> MutexGuard<'_, HashMap<AttemptId, SharedTail>> {
        self.tails.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A reader's place in one attempt's log.
pub(crate) struct Cursor {
    pub(crate) attempt: AttemptId,
    pub(crate) offset: u64,
    /// The segments last listed, so that a long log is listed once.
    segments: VecDeque<Range<u64>>,
}

impl Cursor {
    pub(crate) fn new(attempt: AttemptId, offset: u64) -> Self {
        Self { attempt, offset, segments: VecDeque::new() }
    }
}

fn folder(attempt: AttemptId) -> String {
    format!("{LOGS}/{}/{}", attempt.job, attempt.number)
}

fn segment_path(attempt: AttemptId, start: u64) -> Path {
    Path::from(format!("{}/{start:020}", folder(attempt)))
}

#[cfg(test)]
mod tests {
    use object_store::local::LocalFileSystem;

    use super::*;

    fn attempt() -> AttemptId {
        AttemptId { job: JobId::from_bits(1), number: 1 }
    }

    fn open(dir: &tempfile::TempDir) -> Logs {
        let logs = Logs::new(Arc::new(LocalFileSystem::new_with_prefix(dir).unwrap()));
        logs.begin(attempt());
        logs
    }

    async fn append(logs: &Logs, offset: u64, body: &str, last: bool) -> (u64, u64) {
        let receipt = logs
            .append(attempt(), LogChunk { offset, last }, body.as_bytes())
            .await
            .unwrap()
            .unwrap();
        (receipt.received, receipt.stored)
    }

    async fn read(logs: &Logs, offset: u64) -> String {
        let (mut cursor, mut all) = (Cursor::new(attempt(), offset), Vec::new());
        while let Some(bytes) = logs.next(&mut cursor).await.unwrap() {
            all.extend(bytes);
        }
        String::from_utf8(all).unwrap()
    }

    #[tokio::test]
    async fn repeated_and_overlapping_chunks_add_each_byte_once() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open(&dir);
        for (offset, body) in [(0, "abc"), (0, "abc"), (1, "bcde"), (0, "a"), (9, "beyond a gap")] {
            append(&logs, offset, body, false).await;
        }
        assert_eq!(read(&logs, 0).await, "abcde");
    }

    #[tokio::test]
    async fn a_tail_is_stored_without_its_worker_asking() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open(&dir);
        append(&logs, 0, "last words", false).await;
        logs.store_tails().await;
        assert_eq!(read(&open(&dir), 0).await, "last words");
    }

    #[tokio::test]
    async fn after_a_restart_the_worker_is_sent_back_to_the_end_of_what_is_stored() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open(&dir);
        append(&logs, 0, "abc", true).await;
        assert_eq!(append(&logs, 3, "def", false).await, (6, 3));

        let logs = open(&dir);
        assert_eq!(append(&logs, 6, "ghi", true).await, (3, 3));
        append(&logs, 3, "defg", true).await;
        append(&logs, 7, "hi", false).await;
        for offset in 0..12 {
            assert_eq!(
                read(&logs, offset as u64).await,
                "abcdefghi".get(offset..).unwrap_or_default()
            );
        }
    }
}
