//! Puts the outputs of the jobs that a job needs in its folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use stoker_common::{Cause, JobId, Outputs, Reason};

use crate::archive::{self, Links};
use crate::client::Client;
use crate::outputs::{RESCUED, shown};
use crate::spool::Spool;
use crate::{context, download};

/// They are gathered in `draft`, which is in `folder`, and are moved only once all are there. So a
/// job that shares the folder never finds half a file.
pub(crate) fn fetch(
    client: &Client,
    spool: &Spool,
    jobs: &[JobId],
    (folder, draft): (&Path, &Path),
) -> Result<(), Cause> {
    let place = |path: &PathBuf| {
        let target = folder.join(path);
        fs::create_dir_all(target.parent().unwrap_or(folder))
            .and_then(|()| fs::rename(draft.join(path), target))
            .map_err(context(shown(path)))
    };
    let outcome = fs::create_dir_all(draft)
        .map_err(unwritable)
        .and_then(|()| gather(client, spool, jobs, draft))
        .and_then(|files| files.keys().try_for_each(place).map_err(unwritable));
    let _ = fs::remove_dir_all(draft);
    outcome
}

fn unwritable(error: io::Error) -> Cause {
    Reason::ParentFailed.because(format!(
        "cannot put the outputs that it needs in its folder: {error}; if the image's own folder \
         cannot take them, give the job a `workdir`"
    ))
}

/// Gives each file's path, with the job that has made it.
fn gather(
    client: &Client,
    spool: &Spool,
    jobs: &[JobId],
    draft: &Path,
) -> Result<BTreeMap<PathBuf, JobId>, Cause> {
    let mut makers = BTreeMap::new();
    for &job in jobs {
        let what = format!("the outputs of job {job}");
        let failed = |why| Reason::ParentFailed.because(format!("cannot have {what}: {why}"));
        let archive = download::file(client, (&format!("input?job={job}"), &what))?;
        let archive = archive.ok_or_else(|| failed("they are no longer in storage".to_owned()))?;
        let (mut total, mut clash) = (Outputs::default(), None);
        let unpacked = archive::read_tar(BufReader::new(archive), Links::Refused, |path, entry| {
            // A checkpoint that had nowhere else to go is its own job's affair.
            if path.starts_with(RESCUED) || clash.is_some() {
                return Ok(());
            }
            let other = makers.insert(path.to_owned(), job).filter(|&other| other != job);
            clash = other.map(|other| format!("job {other} has also made `{}`", shown(path)));
            (total.files, total.bytes) = (total.files + 1, total.bytes + entry.size());
            entry.unpack_in(draft).map(drop)
        });
        unpacked.map_err(|error| failed(error.to_string()))?;
        if let Some(clash) = clash {
            return Err(failed(clash + "; give each its own file or folder"));
        }
        spool.note(format_args!("starting with {what}: {total}"));
    }
    Ok(makers)
}
