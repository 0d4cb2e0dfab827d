//! The job's output, on disk until the dispatcher says it is in storage.
//!
//! It is kept in files of a fixed size, named by their place in the log, so that the start can be
//! removed while the end is written. What the disk refuses waits in memory instead.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use stoker_common::protocol::MAX_LOG_CHUNK;

use crate::lock;

const FILE_SIZE: u64 = 4 * MAX_LOG_CHUNK as u64;
/// With this much undelivered, the job's writes wait, as they would on a full pipe.
const MAX_BACKLOG: u64 = 1 << 30;
/// The most that waits in memory. The dispatcher stores a log once it has half of this.
const MAX_HELD: usize = 2 * MAX_LOG_CHUNK;
/// How long a write waits for room there before output is dropped.
const ROOM_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    written: u64,
    /// The first file that has not been removed.
    first_file: u64,
    file: Option<(u64, File)>,
    /// The end of the log, from where the disk refused it.
    held: Vec<u8>,
    /// Bytes for which there was no room anywhere, and that the log has not yet owned up to.
    dropped: u64,
    is_mid_line: bool,
    unbounded: bool,
    closed: bool,
}

impl State {
    /// Where `held` begins.
    fn on_disk(&self) -> u64 {
        self.written - self.held.len() as u64
    }
}

/// How much there is to send.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) written: u64,
    /// Its end waits in memory, which only storing it frees.
    pub(crate) is_held: bool,
    pub(crate) closed: bool,
}

pub(crate) struct Spool {
    dir: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
}

impl Spool {
    /// Carries on after whatever an earlier worker left in `dir`.
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let mut files = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if let Some(index) = entry
                .file_name()
                .to_str()
                .and_then(|name| name.strip_prefix("log.")?.parse::<u64>().ok())
            {
                files.push((index, entry.metadata()?.len()));
            }
        }
        let state = State {
            written: files.iter().max().map_or(0, |(index, size)| index * FILE_SIZE + size),
            first_file: files.iter().min().map_or(0, |&(index, _)| index),
            ..State::default()
        };
        Ok(Self { dir: dir.to_owned(), state: Mutex::new(state), changed: Condvar::new() })
    }

    /// Adds to the log. A full disk costs output, never the training run.
    pub(crate) fn append(&self, bytes: &[u8]) {
        let is_full = |state: &mut State| {
            !state.unbounded && state.written - state.first_file * FILE_SIZE > MAX_BACKLOG
        };
        let state = self.changed.wait_while(lock(&self.state), is_full);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        let must_wait = |state: &mut State| state.held.len() >= MAX_HELD && state.dropped == 0;
        let waited = self.changed.wait_timeout_while(state, ROOM_TIMEOUT, must_wait);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.closed {
            return;
        }
        if state.held.len() >= MAX_HELD {
            state.dropped += bytes.len() as u64;
        } else {
            self.note_dropped(&mut state);
            self.write(&mut state, bytes);
        }
        self.changed.notify_all();
    }

    fn note_dropped(&self, state: &mut State) {
        if let dropped @ 1.. = std::mem::take(&mut state.dropped) {
            let note = format!(
                "\nstoker: {dropped} bytes of output were lost, because the worker could not write \
                 to its disk\n"
            );
            self.write(state, note.as_bytes());
        }
    }

    /// Adds a line of the worker's own.
    pub(crate) fn note(&self, note: impl std::fmt::Display) {
        self.on_a_new_line(&format!("stoker: {}\n", stoker_common::escaped(note)));
    }

    pub(crate) fn on_a_new_line(&self, text: &str) {
        let gap = if lock(&self.state).is_mid_line { "\n" } else { "" };
        self.append(format!("{gap}{text}").as_bytes());
    }

    fn write(&self, state: &mut State, mut bytes: &[u8]) {
        state.is_mid_line = bytes.last().map_or(state.is_mid_line, |&last| last != b'\n');
        while !bytes.is_empty() {
            let room = FILE_SIZE - state.written % FILE_SIZE;
            let (part, rest) = bytes.split_at(bytes.len().min(room as usize));
            if !state.held.is_empty() || self.write_to_disk(state, part).is_err() {
                state.held.extend_from_slice(part);
            }
            (state.written, bytes) = (state.written + part.len() as u64, rest);
        }
    }

    fn write_to_disk(&self, state: &mut State, part: &[u8]) -> io::Result<()> {
        let index = state.written / FILE_SIZE;
        let file = match state.file.take() {
            Some((open, file)) if open == index => file,
            _ => File::options().write(true).create(true).truncate(false).open(self.path(index))?,
        };
        file.write_all_at(part, state.written % FILE_SIZE)?;
        state.file = Some((index, file));
        Ok(())
    }

    /// Writers are let through whatever the backlog once a command is over and only its pipe is
    /// left.
    pub(crate) fn set_bounded(&self, is_bounded: bool) {
        lock(&self.state).unbounded = !is_bounded;
        self.changed.notify_all();
    }

    pub(crate) fn length(&self) -> u64 {
        lock(&self.state).written
    }

    /// Gives the log's length.
    pub(crate) fn close(&self) -> u64 {
        let mut state = lock(&self.state);
        self.note_dropped(&mut state);
        (state.closed, state.unbounded) = (true, true);
        self.changed.notify_all();
        state.written
    }

    /// Waits until the log is longer than `offset` or is closed, or for `timeout`.
    pub(crate) fn wait_past(&self, offset: u64, timeout: Duration) -> Extent {
        let waiting = self.changed.wait_timeout_while(lock(&self.state), timeout, |state| {
            state.written <= offset && !state.closed
        });
        let (state, _): (MutexGuard<State>, _) = waiting.unwrap_or_else(PoisonError::into_inner);
        Extent { written: state.written, is_held: !state.held.is_empty(), closed: state.closed }
    }

    /// Fills `buffer` with as much of `offset..end` as one call carries.
    pub(crate) fn read(&self, offset: u64, end: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        let (state, within) = (lock(&self.state), offset % FILE_SIZE);
        let most = end.saturating_sub(offset).min(MAX_LOG_CHUNK as u64);
        if let Some(skipped) = offset.checked_sub(state.on_disk()) {
            buffer.clear();
            buffer.extend(state.held.iter().skip(skipped as usize).take(most as usize));
            return Ok(());
        }
        buffer.resize(most.min(state.on_disk() - offset).min(FILE_SIZE - within) as usize, 0);
        drop(state);
        if buffer.is_empty() {
            Ok(())
        } else {
            File::open(self.path(offset / FILE_SIZE))?.read_exact_at(buffer, within)
        }
    }

    /// Forgets bytes before `stored`. The last file stays, because its name says how long the log
    /// is.
    pub(crate) fn trim(&self, stored: u64) {
        let mut state = lock(&self.state);
        let forgotten = stored.min(state.written).saturating_sub(state.on_disk());
        state.held.drain(..forgotten as usize);
        while state.first_file < stored.min(state.written.saturating_sub(1)) / FILE_SIZE {
            let _ = fs::remove_file(self.path(state.first_file));
            state.first_file += 1;
        }
        self.changed.notify_all();
    }

    fn path(&self, index: u64) -> PathBuf {
        self.dir.join(format!("log.{index}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(spool: &Spool, offset: u64) -> Vec<u8> {
        let end = spool.wait_past(0, Duration::ZERO).written;
        let (mut all, mut chunk) = (Vec::new(), Vec::new());
        while offset + (all.len() as u64) < end {
            spool.read(offset + all.len() as u64, end, &mut chunk).unwrap();
            all.extend(&chunk);
        }
        all
    }

    #[test]
    fn what_is_not_yet_stored_survives_trimming_and_a_new_worker() {
        let dir = tempfile::tempdir().unwrap();
        let log: Vec<u8> = (0..2 * FILE_SIZE).map(|n| (n % 251) as u8).collect();
        let spool = Spool::open(dir.path()).unwrap();
        log.chunks(65_000).for_each(|part| spool.append(part));
        assert!(read_from(&spool, 0) == log);

        spool.trim(2 * FILE_SIZE);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        let reopened = Spool::open(dir.path()).unwrap();
        reopened.append(b"end");
        assert_eq!(
            read_from(&reopened, 2 * FILE_SIZE - 2),
            [&log[log.len() - 2..], b"end"].concat()
        );
    }

    #[test]
    fn output_that_the_disk_refuses_waits_in_memory_until_it_is_stored() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::open(dir.path()).unwrap();
        fs::create_dir(spool.path(0)).unwrap();
        spool.append(b"12345");
        fs::remove_dir(spool.path(0)).unwrap();
        spool.append(b"67");
        spool.trim(3);
        assert_eq!(read_from(&spool, 3), b"4567");
        spool.trim(7);
        spool.append(b"89");
        assert_eq!(read_from(&spool, 7), b"89");
        assert!(fs::read(spool.path(0)).unwrap().ends_with(b"89"));
    }

    #[test]
    fn output_that_has_no_room_anywhere_is_owned_up_to_though_the_disk_stays_full() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::open(dir.path()).unwrap();
        fs::create_dir(spool.path(0)).unwrap();
        spool.append(&vec![b'x'; MAX_HELD]);
        (0..2).for_each(|_| spool.append(b"12345"));
        spool.close();
        let end = String::from_utf8(read_from(&spool, MAX_HELD as u64 - 1)).unwrap();
        assert!(end.starts_with("x\nstoker: 10 bytes of output were lost"), "{end}");
    }
}
