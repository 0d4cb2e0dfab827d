//! Attempt logs: immutable segments in storage, and a live tail in memory.
//!
//! A segment is named by the offsets of its start and its end. So one that a replaced leader stores
//! late may overlap another, with the same bytes, and never cuts it short. The tail is lost in a
//! restart, which is harmless: the worker keeps every byte that is not in a segment, and is told
//! where to send from. A log that is too long loses segments from its middle, and no byte moves.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use stoker_common::protocol::{LogChunk, LogReceipt};
use stoker_common::{AttemptId, JobId};
use tokio::sync::{Mutex as AsyncMutex, broadcast};

use super::Objects;
use super::files::attempt_path;

pub(super) const LOGS: &str = "logs/v1";
/// A tail becomes a segment when it is this large, and whatever its size this often.
const SEGMENT_SIZE: u64 = 1 << 20;
const SEGMENT_INTERVAL: Duration = Duration::from_secs(30);
/// The most that a tail grows to while a segment is being stored.
const MAX_TAIL: u64 = 16 << 20;
/// The attempts that are running share this much, though each may always fill a segment.
const ALL_TAILS: u64 = 64 << 20;

type Result<T> = object_store::Result<T>;

/// The log of an attempt that has not ended.
#[derive(Default)]
struct Live {
    /// `None` until the segments have been listed.
    tail: AsyncMutex<Option<Tail>>,
    /// Whoever is storing a segment holds this.
    expendable: Arc<AsyncMutex<Expendable>>,
}

/// The segments that may have to go, oldest first.
type Expendable = VecDeque<Segment>;

struct Tail {
    /// Where the segments end and `parts` begin.
    stored: u64,
    /// The length of the whole log.
    end: u64,
    parts: Vec<Bytes>,
}

struct Segment {
    start: u64,
    end: u64,
    path: Path,
}

impl Tail {
    fn size(&self) -> u64 {
        self.end - self.stored
    }

    /// What follows `offset`, up to about a segment of it, unless that is in the segments.
    fn read(&self, offset: u64) -> Option<Bytes> {
        let (mut skipped, mut read) = (offset.checked_sub(self.stored)? as usize, Vec::new());
        for part in &self.parts {
            if (read.len() as u64) < SEGMENT_SIZE {
                read.extend_from_slice(part.get(skipped..).unwrap_or_default());
            }
            skipped = skipped.saturating_sub(part.len());
        }
        Some(read.into())
    }
}

pub(crate) struct Logs {
    storage: Objects,
    /// How much is kept of the start of a log, and of its end.
    kept: (u64, u64),
    tails: Mutex<HashMap<AttemptId, Arc<Live>>>,
    /// Jobs whose log has grown.
    pub(crate) grown: broadcast::Sender<JobId>,
}

impl Logs {
    pub(crate) fn new(storage: Objects, most: stoker_common::Bytes) -> Self {
        let kept = (most.0 / 8, most.0 - most.0 / 8);
        Self { storage, kept, tails: Mutex::default(), grown: broadcast::Sender::new(256) }
    }

    /// A log is cut at the ends of segments, so they also stay small beside what is kept.
    fn tail_limit(&self) -> u64 {
        let share = ALL_TAILS / self.tails().len().max(1) as u64;
        share.min(self.kept.0 / 8).clamp(SEGMENT_SIZE, MAX_TAIL)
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
        let Some(live) = self.tails().get(&attempt).cloned() else { return };
        let outcome = self.seal(attempt, &live, &mut *live.expendable.lock().await).await;
        log_failure(attempt, outcome);
    }

    /// Adds whatever of `body` is new. Gives `None` if the attempt has ended.
    pub(crate) async fn append(
        self: &Arc<Self>,
        attempt: AttemptId,
        chunk: LogChunk,
        body: &[u8],
    ) -> Result<Option<LogReceipt>> {
        let Some(live) = self.tails().get(&attempt).cloned() else { return Ok(None) };
        if live.tail.lock().await.as_ref().is_none_or(|tail| tail.size() >= self.tail_limit()) {
            self.make_room(attempt, &live).await?;
        }
        let size = live.tail.lock().await.as_mut().map_or(0, |tail| {
            let known = tail.end.checked_sub(chunk.offset).and_then(|it| usize::try_from(it).ok());
            if let Some(fresh @ [_, ..]) = known.and_then(|known| body.get(known..)) {
                // A copy, because a slice would keep the whole buffer that it was read into.
                tail.parts.push(Bytes::copy_from_slice(fresh));
                tail.end += fresh.len() as u64;
                let _ = self.grown.send(attempt.job);
            }
            tail.size()
        });
        if chunk.last || (size >= SEGMENT_SIZE && !chunk.more) {
            self.seal(attempt, &live, &mut *live.expendable.lock().await).await?;
        } else if size >= SEGMENT_SIZE
            && let Ok(mut expendable) = live.expendable.clone().try_lock_owned()
        {
            let (logs, live) = (self.clone(), live.clone());
            tokio::spawn(async move {
                log_failure(attempt, logs.seal(attempt, &live, &mut expendable).await);
            });
        }
        let tail = live.tail.lock().await;
        Ok(tail.as_ref().map(|tail| LogReceipt { received: tail.end, stored: tail.stored }))
    }

    /// Begins the tail, or sees to it that it is not full. If storage is failing, the worker has the
    /// disk to wait that out.
    async fn make_room(&self, attempt: AttemptId, live: &Live) -> Result<()> {
        let mut expendable = live.expendable.lock().await;
        let size = live.tail.lock().await.as_ref().map(Tail::size);
        match size {
            Some(size) if size < self.tail_limit() => {}
            Some(_) => self.seal(attempt, live, &mut expendable).await?,
            None => {
                *expendable = self.segments(attempt).await?;
                let end = end_of(&expendable);
                expendable.retain(|segment| segment.start >= self.kept.0);
                *live.tail.lock().await = Some(Tail { stored: end, end, parts: Vec::new() });
            }
        }
        Ok(())
    }

    /// The length of an attempt's log so far.
    pub(crate) async fn length(&self, attempt: AttemptId) -> Result<u64> {
        match self.in_tail(attempt, |tail| Some(tail.end)).await {
            Some(length) => Ok(length),
            None => Ok(end_of(&self.segments(attempt).await?)),
        }
    }

    /// How many bytes from `offset` on have been left out.
    pub(crate) async fn gap_at(&self, attempt: AttemptId, offset: u64) -> Result<u64> {
        let next = self.segments(attempt).await?.into_iter().find(|segment| segment.end > offset);
        Ok(next.map_or(0, |segment| segment.start.saturating_sub(offset)))
    }

    /// What follows `cursor`, or `None` if nothing does yet.
    pub(crate) async fn next(&self, cursor: &mut Cursor) -> Result<Option<LogPart>> {
        let offset = cursor.offset;
        let stretch = match self.in_tail(cursor.attempt, |tail| tail.read(offset)).await {
            Some(bytes) => Some(LogPart::Bytes(bytes)),
            None => match self.in_segments(cursor).await {
                // It has been left out since it was listed.
                Err(object_store::Error::NotFound { .. }) => {
                    cursor.segments.clear();
                    self.in_segments(cursor).await?
                }
                stretch => stretch?,
            },
        };
        cursor.offset += stretch.as_ref().map_or(0, LogPart::length);
        Ok(stretch.filter(|it| it.length() > 0))
    }

    async fn in_segments(&self, cursor: &mut Cursor) -> Result<Option<LogPart>> {
        let offset = cursor.offset;
        while cursor.segments.pop_front_if(|segment| segment.end <= offset).is_some() {}
        if cursor.segments.is_empty() {
            cursor.segments = self.segments(cursor.attempt).await?;
            cursor.segments.retain(|segment| segment.end > offset);
        }
        let Some(Segment { start, end, path }) = cursor.segments.front() else { return Ok(None) };
        Ok(Some(match offset.checked_sub(*start) {
            Some(within) => {
                let range = within..(end - start).min(within + SEGMENT_SIZE);
                LogPart::Bytes(self.storage.get_range(path, range).await?)
            }
            None => LogPart::Gap(start - offset),
        }))
    }

    async fn in_tail<T>(
        &self,
        attempt: AttemptId,
        read: impl FnOnce(&Tail) -> Option<T>,
    ) -> Option<T> {
        let live = self.tails().get(&attempt).cloned()?;
        read(live.tail.lock().await.as_ref()?)
    }

    /// Stores the tail as a segment. More can be appended meanwhile.
    async fn seal(
        &self,
        attempt: AttemptId,
        live: &Live,
        expendable: &mut Expendable,
    ) -> Result<()> {
        let (start, end, parts) = match &*live.tail.lock().await {
            Some(tail) if tail.size() > 0 => (tail.stored, tail.end, tail.parts.clone()),
            _ => return Ok(()),
        };
        let path = Path::from(format!("{}/{start:020}-{end}", attempt_path(LOGS, attempt)));
        let count = parts.len();
        self.storage.put(&path, parts.into_iter().collect()).await?;
        if let Some(tail) = &mut *live.tail.lock().await {
            (tail.stored, tail.parts) = (end, tail.parts.split_off(count));
        }
        expendable.extend((start >= self.kept.0).then_some(Segment { start, end, path }));
        while let Some(oldest) = expendable.front().filter(|it| end - it.end >= self.kept.1) {
            // One that stays is tried again with the next segment.
            match self.storage.delete(&oldest.path).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => expendable.pop_front(),
                Err(_) => break,
            };
        }
        Ok(())
    }

    async fn segments(&self, attempt: AttemptId) -> Result<VecDeque<Segment>> {
        let objects: Vec<_> =
            self.storage.list(Some(&attempt_path(LOGS, attempt))).try_collect().await?;
        let segment = |object: object_store::ObjectMeta| {
            let start = object.location.filename()?.split('-').next()?.parse().ok()?;
            Some(Segment { start, end: start + object.size, path: object.location })
        };
        let mut segments: Vec<_> = objects.into_iter().filter_map(segment).collect();
        segments.sort_by_key(|segment| segment.start);
        Ok(segments.into())
    }

    fn tails(&self) -> MutexGuard<'_, HashMap<AttemptId, Arc<Live>>> {
        crate::util::lock(&self.tails)
    }
}

/// A part of a log.
pub(crate) enum LogPart {
    Bytes(Bytes),
    /// This many have been left out.
    Gap(u64),
}

impl LogPart {
    fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Gap(length) => *length,
        }
    }
}

/// A reader's place in one attempt's log.
pub(crate) struct Cursor {
    pub(crate) attempt: AttemptId,
    pub(crate) offset: u64,
    /// The segments last listed, so that a long log is listed once.
    segments: VecDeque<Segment>,
}

impl Cursor {
    pub(crate) fn new(attempt: AttemptId, offset: u64) -> Self {
        Self { attempt, offset, segments: VecDeque::new() }
    }
}

fn log_failure(attempt: AttemptId, outcome: Result<()>) {
    if let Err(error) = outcome.map_err(|error| super::describe(&error)) {
        crate::metrics::STORAGE_FAILURES.inc();
        tracing::error!(job = %attempt.job, attempt = attempt.number, "cannot store the end of the log: {error}");
    }
}

fn end_of(segments: &VecDeque<Segment>) -> u64 {
    segments.iter().map(|segment| segment.end).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use object_store::local::LocalFileSystem;

    use super::*;

    fn attempt() -> AttemptId {
        AttemptId::new(JobId::from_bits(1), 1)
    }

    fn open(dir: &tempfile::TempDir) -> Arc<Logs> {
        open_keeping(dir, 24)
    }

    fn open_keeping(dir: &tempfile::TempDir, most: u64) -> Arc<Logs> {
        let folder = LocalFileSystem::new_with_prefix(dir).unwrap();
        let logs = Logs::new(Arc::new(folder), stoker_common::Bytes(most));
        logs.begin(attempt());
        Arc::new(logs)
    }

    async fn append(logs: &Arc<Logs>, offset: u64, body: &str, last: bool) -> (u64, u64) {
        let chunk = LogChunk { offset, last, more: false };
        let receipt = logs.append(attempt(), chunk, body.as_bytes()).await.unwrap().unwrap();
        (receipt.received, receipt.stored)
    }

    /// Sends the `n`th MiB of a flood.
    async fn flood(logs: &Arc<Logs>, n: u64) -> Result<Option<LogReceipt>> {
        let chunk = LogChunk { offset: n * SEGMENT_SIZE, last: false, more: true };
        logs.append(attempt(), chunk, mebibyte(n).as_bytes()).await
    }

    fn mebibyte(n: u64) -> String {
        format!("{n:07} ").repeat(SEGMENT_SIZE as usize / 8)
    }

    async fn read(logs: &Logs, offset: u64) -> String {
        let (mut cursor, mut all) = (Cursor::new(attempt(), offset), Vec::new());
        while let Some(stretch) = logs.next(&mut cursor).await.unwrap() {
            match stretch {
                LogPart::Bytes(bytes) => all.extend(bytes),
                LogPart::Gap(length) => all.extend(format!("[{length}]").bytes()),
            }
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
    async fn a_flood_is_taken_without_waiting_for_storage_and_reads_back_whole() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open_keeping(&dir, 256 << 20);
        let first = flood(&logs, 0).await.unwrap();
        assert_eq!(first, Some(LogReceipt { received: SEGMENT_SIZE, stored: 0 }));
        for n in 1..12 {
            flood(&logs, n).await.unwrap();
        }
        let whole: String = (0..12).map(mebibyte).collect();
        assert!(read(&logs, 5).await == whole[5..]);
        append(&logs, 12 * SEGMENT_SIZE, "", true).await;
        assert!(read(&open(&dir), 0).await == whole);
    }

    #[tokio::test]
    async fn a_flood_that_storage_refuses_is_refused_once_the_tail_is_full_and_loses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open_keeping(&dir, 256 << 20);
        append(&logs, 0, "", false).await;
        std::fs::write(dir.path().join("logs"), "in the way").unwrap();
        for n in 0..4 {
            assert_eq!(flood(&logs, n).await.unwrap().unwrap().stored, 0);
        }
        assert!(flood(&logs, 4).await.is_err());

        std::fs::remove_file(dir.path().join("logs")).unwrap();
        flood(&logs, 4).await.unwrap();
        logs.store_tails().await;
        assert!(read(&open(&dir), 0).await == (0..5).map(mebibyte).collect::<String>());
    }

    #[tokio::test]
    async fn with_many_attempts_running_a_tail_holds_one_segment() {
        let dir = tempfile::tempdir().unwrap();
        let logs = open_keeping(&dir, 256 << 20);
        (2..=64).for_each(|number| logs.begin(AttemptId { number, ..attempt() }));
        append(&logs, 0, "", false).await;
        std::fs::write(dir.path().join("logs"), "in the way").unwrap();
        flood(&logs, 0).await.unwrap();
        assert!(flood(&logs, 1).await.is_err());
    }

    #[tokio::test]
    async fn a_tail_that_a_replaced_leader_stores_late_cuts_nothing_short() {
        let dir = tempfile::tempdir().unwrap();
        let (old, new) = (open(&dir), open(&dir));
        append(&old, 0, "ab", false).await;
        append(&new, 0, "abcd", true).await;
        append(&new, 4, "ef", true).await;
        old.store_tails().await;
        assert_eq!(read(&open(&dir), 0).await, "abcdef");
    }

    #[tokio::test]
    async fn a_long_log_keeps_its_start_and_its_end_across_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        for lines in [0..12, 12..20] {
            let logs = open(&dir);
            for n in lines {
                append(&logs, n * 3, &format!("{n:02} "), true).await;
            }
        }
        assert_eq!(read(&open(&dir), 0).await, "00 [36]13 14 15 16 17 18 19 ");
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
