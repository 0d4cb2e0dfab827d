//! Unpacks environments from storage, and keeps the last few in a folder that jobs can only read.
//!
//! There `ID` is an environment, and appears only whole. `ID.lock` is touched whenever a job comes
//! for it, and is locked by each job that waits for it or runs in it.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::time::{Duration, SystemTime};

use stoker_common::{Cause, Digest, Reason};

use super::files::{remove, seal};
use crate::archive::{self, Links};
use crate::client::Client;
use crate::settings::Settings;
use crate::{context, download};

/// How many stay, besides those that jobs are running in.
const KEPT: usize = 4;
/// What has been partly unpacked for this long was left by a worker that was killed. A newer one may
/// be in use, on a file system whose locks do not reach other nodes.
const ABANDONED: Duration = Duration::from_hours(2);

/// Unpacks the job's environment in `folder`.
pub(super) fn unpack(client: &Client, folder: &Path) -> Result<(), Cause> {
    let failed = |why: String| Reason::PackagesFailed.because(why);
    let unreadable = |error: io::Error| failed(format!("cannot unpack its packages: {error}"));
    let fetch = |call: &str| {
        let file = download::file(client, (call, "its packages"))?;
        file.ok_or_else(|| failed("its packages are not in storage; retry the job".into()))
    };
    let layers = serde_json::from_reader(BufReader::new(fetch("layers")?));
    let layers: Vec<Digest> = layers.map_err(|it| unreadable(it.into()))?;
    layers.iter().try_for_each(|digest| {
        let tar = zstd::Decoder::new(fetch(&format!("layer?digest={digest}"))?);
        tar.and_then(|it| archive::unpack(BufReader::new(it), folder, Links::Allowed, |_, _| {}))
            .map_err(unreadable)
    })
}

/// Sees that the job's environment is in the folder that the settings name.
pub(crate) fn keep(settings: &Settings) -> io::Result<()> {
    let Some(folder) = &settings.packages else { return Ok(()) };
    let mark = open(&folder.with_extension("lock"))?;
    mark.lock_shared()?;
    mark.set_modified(SystemTime::now())?;
    if folder.exists() {
        return Ok(());
    }
    // A sweep's jobs all come at once.
    let turn = open(&folder.with_file_name("turn"))?;
    turn.lock()?;
    if folder.exists() {
        return Ok(());
    }
    let partial = folder.with_file_name(format!("{}.partial", settings.attempt));
    make_room(&partial)?;
    fs::create_dir_all(&settings.dir)?;
    let outcome = unpack(&Client::new(settings, "unpack".to_owned()), &partial)
        .map_err(|cause| io::Error::other(cause.message))
        .and_then(|()| seal(&partial))
        .and_then(|()| fs::rename(&partial, folder));
    outcome.inspect_err(|_| drop(remove(&partial)))
}

/// If the environment is there, gives a lock that keeps it there.
pub(super) fn hold(folder: &Path) -> Option<File> {
    let mark = File::open(folder.with_extension("lock")).ok()?;
    (mark.lock_shared().is_ok() && folder.exists()).then_some(mark)
}

/// Each that goes is first given the name `partial`, so that no job finds half of it.
fn make_room(partial: &Path) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(partial.with_file_name(""))? {
        let entry = entry?;
        entries.push((Reverse(entry.metadata()?.modified()?), entry.path()));
    }
    entries.sort();
    let named = |end| entries.iter().filter(move |it| it.1.extension().is_some_and(|it| it == end));
    for (Reverse(written), path) in named("partial") {
        if path == partial || *written + ABANDONED < SystemTime::now() {
            remove(path)?;
        }
    }
    for (_, path) in named("lock").skip(KEPT) {
        let mark = open(path)?;
        if mark.try_lock().is_ok() {
            if fs::rename(path.with_extension(""), partial).is_ok() {
                remove(partial)?;
            }
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).read(true).append(true).open(path).map_err(context(path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_made_by_removing_the_least_recently_used_that_no_job_runs_in() {
        let root = tempfile::tempdir().unwrap();
        let ago = |hours| SystemTime::now() - Duration::from_hours(hours);
        for (age, name) in (0..).zip(["a", "b", "c", "d", "e", "f", "g"]) {
            fs::create_dir_all(root.path().join(name).join("lib")).unwrap();
            seal(&root.path().join(name)).unwrap();
            open(&root.path().join(format!("{name}.lock")))
                .unwrap()
                .set_modified(ago(age))
                .unwrap();
        }
        for (age, name) in [(1, "new.partial"), (7, "old.partial")] {
            fs::create_dir(root.path().join(name)).unwrap();
            File::open(root.path().join(name)).unwrap().set_modified(ago(age)).unwrap();
        }
        let _running = hold(&root.path().join("f")).unwrap();
        make_room(&root.path().join("own.partial")).unwrap();

        let left = fs::read_dir(&root).unwrap().flatten().filter(|it| it.path().is_dir());
        let mut left: Vec<_> = left.map(|it| it.file_name()).collect();
        left.sort();
        assert_eq!(left, ["a", "b", "c", "d", "f", "new.partial"]);
        remove(root.path()).unwrap();
    }
}
