//! Puts the outputs of the jobs that a job needs in its folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use stoker_common::{Cause, JobId, Outputs, Reason};

use crate::archive::{self, Links};
use crate::client::Client;
use crate::outputs::{RESCUED, shown};
use crate::spool::Spool;
use crate::{context, download};

pub(crate) struct Inputs {
    pub(crate) jobs: Vec<JobId>,
    pub(crate) folder: PathBuf,
    /// It may have the user's own files in it, or those that another job is reading.
    pub(crate) is_shared: bool,
    /// In `folder`. They are gathered there, so that nobody ever finds half a file.
    pub(crate) draft: PathBuf,
}

impl Inputs {
    pub(crate) fn fetch(&self, client: &Client, spool: &Spool) -> Result<(), Cause> {
        let outcome = fs::create_dir_all(&self.draft)
            .map_err(unwritable)
            .and_then(|()| self.gather(client, spool))
            .and_then(|makers| self.place(makers).map_err(unwritable));
        let _ = fs::remove_dir_all(&self.draft);
        outcome
    }

    fn draft_of(&self, job: JobId) -> PathBuf {
        self.draft.join(job.to_string())
    }

    /// Gives each file's path, with the job that has made it.
    fn gather(&self, client: &Client, spool: &Spool) -> Result<BTreeMap<PathBuf, JobId>, Cause> {
        let mut makers = BTreeMap::new();
        for &job in &self.jobs {
            let (what, draft) = (format!("the outputs of job {job}"), self.draft_of(job));
            let failed = |why| Reason::ParentFailed.because(format!("cannot have {what}: {why}"));
            let archive = download::file(client, (&format!("input?job={job}"), &what))?;
            let archive =
                archive.ok_or_else(|| failed("they are no longer in storage".to_owned()))?;
            let mut files = BTreeMap::new();
            archive::unpack(BufReader::new(archive), &draft, Links::Refused, |path, size| {
                files.insert(path, size);
            })
            .map_err(unwritable)?;
            // A checkpoint that had nowhere else to go is its own job's affair.
            files.retain(|path, _| !path.starts_with(RESCUED));
            let total = Outputs { files: files.len() as u64, bytes: files.values().sum() };
            for path in files.into_keys() {
                // Two parents may both pass on a file that they were given.
                if let Some(other) = makers.insert(path.clone(), job)
                    && !is_same(&self.draft_of(other).join(&path), &draft.join(&path))
                        .map_err(unwritable)?
                {
                    let fix = "give each its own file or folder";
                    return Err(failed(format!(
                        "job {other} has also made `{}`; {fix}",
                        shown(&path)
                    )));
                }
            }
            spool.note(format_args!("starting with {what}: {total}"));
        }
        Ok(makers)
    }

    fn place(&self, makers: BTreeMap<PathBuf, JobId>) -> io::Result<()> {
        let mut moves = Vec::new();
        for (path, job) in makers {
            let (source, target) = (self.draft_of(job).join(&path), self.folder.join(&path));
            if !self.is_shared || !target.is_file() {
                moves.push((source, target));
            } else if !is_same(&source, &target)? {
                let why = format!("the folder is shared, and has another `{}`", shown(&path));
                return Err(io::Error::other(why));
            }
        }
        moves.into_iter().try_for_each(|(source, target)| {
            fs::create_dir_all(target.parent().unwrap_or(&self.folder))
                .and_then(|()| fs::rename(source, &target))
                .map_err(context(shown(&target)))
        })
    }
}

fn unwritable(error: io::Error) -> Cause {
    Reason::ParentFailed.because(format!(
        "cannot put the outputs that it needs in its folder: {error}; a `workdir` gives a job a \
         folder of its own"
    ))
}

fn is_same(one: &Path, other: &Path) -> io::Result<bool> {
    let [mut one, mut other] = [File::open(one)?, File::open(other)?].map(BufReader::new);
    loop {
        let (a, b) = (one.fill_buf()?, other.fill_buf()?);
        let count = a.len().min(b.len());
        if count == 0 || a[..count] != b[..count] {
            return Ok(a.is_empty() && b.is_empty());
        }
        one.consume(count);
        other.consume(count);
    }
}
