//! Fills a job's checkpoint folder with a copy of another job's, and notices when it has something.
//!
//! The worker can reach more than the job can, so nothing here follows a link that a job has made.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::time::Duration;

use stoker_common::protocol::Resume;
use stoker_common::{Cause, Reason};
use walkdir::WalkDir;

use crate::archive::{self, Links};
use crate::client::Client;
use crate::download;
use crate::outputs::RESCUED;

/// It is in the folder while the copy is partial, so that the next attempt begins that again.
const UNFINISHED: &str = ".stoker-copying";
/// How often an empty folder is looked at.
const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) fn exists(folder: &Path) -> bool {
    let has_entries = folder.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    has_entries && folder.join(UNFINISHED).symlink_metadata().is_err()
}

pub(crate) fn wait_for(folder: &Path) {
    while !exists(folder) {
        std::thread::sleep(INTERVAL);
    }
}

pub(crate) fn restore(client: &Client, resume: &Resume, folder: &Path) -> Result<(), Cause> {
    let what = format!("job {}'s checkpoint", resume.job);
    let failed = |error| Reason::ResumeFailed.because(format!("cannot copy {what}: {error}"));
    let scratch = client.dir.join("resumed");
    if resume.folder.is_none()
        && let Some(outputs) = download::file(client, ("checkpoint", &what))?
    {
        extract(outputs, &scratch).map_err(failed)?;
    }
    let source = resume.folder.clone().unwrap_or_else(|| scratch.join(RESCUED));
    if let Some(error) = source.read_dir().err().filter(|it| it.kind() != io::ErrorKind::NotFound) {
        return Err(failed(error));
    } else if !exists(&source) {
        let why = "it has come back as an output, or is past its retention";
        return Err(Reason::ResumeFailed.because(format!("{what} is gone; {why}")));
    }
    copy(&source, folder).map_err(failed)?;
    let _ = fs::remove_dir_all(scratch);
    Ok(())
}

fn extract(outputs: File, scratch: &Path) -> io::Result<()> {
    fs::create_dir_all(scratch)?;
    archive::read_tar(BufReader::new(outputs), Links::Refused, |path, entry| {
        entry.set_preserve_mtime(true);
        if path.starts_with(RESCUED) { entry.unpack_in(scratch).map(drop) } else { Ok(()) }
    })
}

/// Times are kept, because scripts take the newest file for the latest checkpoint.
fn copy(source: &Path, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let (unfinished, top) = (folder.join(UNFINISHED), WalkDir::new(folder).min_depth(1));
    for entry in top.contents_first(true) {
        match entry? {
            it if it.path() == unfinished => {}
            it if it.file_type().is_dir() => fs::remove_dir(it.path())?,
            it => fs::remove_file(it.path())?,
        }
    }
    if unfinished.symlink_metadata().is_err() {
        File::create_new(&unfinished)?;
    }
    // A folder's time is set after its files have been made.
    for entry in WalkDir::new(source).min_depth(1).contents_first(true) {
        let entry = entry?;
        let (kind, path) = (entry.file_type(), entry.path());
        let target = folder.join(path.strip_prefix(source).unwrap_or(path));
        fs::create_dir_all(if kind.is_dir() {
            &target
        } else {
            target.parent().unwrap_or(folder)
        })?;
        if kind.is_symlink() {
            std::os::unix::fs::symlink(relinked(&fs::read_link(path)?, source, folder), target)?;
        } else if kind.is_dir() || (kind.is_file() && fs::copy(path, &target).map(|_| true)?) {
            File::open(target)?.set_modified(entry.metadata()?.modified()?)?;
        }
    }
    fs::remove_file(unfinished)
}

/// A link such as `last.ckpt` is to lead to the copy.
fn relinked(link: &Path, source: &Path, folder: &Path) -> std::path::PathBuf {
    link.strip_prefix(source).map_or_else(|_| link.to_owned(), |rest| folder.join(rest))
}
