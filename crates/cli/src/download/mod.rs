//! Brings outputs from the dispatcher into a folder, where they appear whole or not at all.

mod leftovers;
mod staged;

use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Context;
use reqwest::Method;
use serde::Serialize;
use stoker_common::api::{Found, Sweep};
use stoker_common::document::{Invalid, ensure};
use stoker_common::protocol::DOWNLOADS;
use stoker_common::{AttemptId, Job, JobId, Outputs};
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;

pub(crate) use leftovers::Leftovers;
pub(crate) use staged::Staged;

use crate::args::{Format, Run};
use crate::client::{Client, Error};
use crate::render::{self, say};

/// How often a download that is cut off is started again.
const TRIES: u32 = 5;
/// How far the network may run ahead of the disk.
const BUFFER: usize = 256 * 1024;

#[derive(Serialize)]
pub(crate) struct Fetched {
    job: JobId,
    path: String,
    bytes: u64,
}

/// Makes sure, before a GPU is paid for, that there is somewhere to put what it makes.
pub(crate) fn prepare(to: Option<&Path>) -> Result<(), Invalid> {
    let folder = to.unwrap_or(Path::new(DOWNLOADS));
    let make = || {
        std::fs::create_dir_all(folder)?;
        tempfile::tempfile_in(folder)?;
        // Models do not belong in git.
        to.map_or_else(|| std::fs::write(folder.join(".gitignore"), "*\n"), |_| Ok(()))
    };
    make().map_err(|error| {
        Invalid::whole(format!(
            "cannot write outputs to {}: {error}; name another folder",
            folder.display()
        ))
    })
}

/// One job's outputs go straight into a folder that the user has named.
fn folder_for(job: &Job, to: Option<&Path>, is_alone: bool) -> PathBuf {
    match to {
        Some(folder) if is_alone => folder.to_owned(),
        _ => to.unwrap_or(Path::new(DOWNLOADS)).join(job.id.to_string()),
    }
}

/// `stoker outputs`.
pub(crate) async fn run(
    client: &Client,
    id: JobId,
    to: Option<&Path>,
    attempt: Option<u32>,
    format: Format,
) -> anyhow::Result<()> {
    let found = client.look_up(id).await?;
    let is_alone = matches!(found, Found::Job(_));
    ensure(is_alone || attempt.is_none(), "--attempt", "a sweep has none; give one job's id")?;
    let mut jobs = found.into_jobs();
    // With none at all, the dispatcher is asked, and says why.
    match jobs.iter().any(|job| job.attempt_with_outputs().is_some()) {
        true => jobs.retain(|job| job.attempt_with_outputs().is_some()),
        false => jobs.truncate(1),
    }
    for job in &jobs {
        if job.attempt_with_outputs().is_some() {
            prepare(to)?;
        }
        for file in fetch(client, job.id, attempt, &folder_for(job, to, is_alone)).await? {
            render::result(format, &file, |file| file.path.replace('\n', "\\n"))?;
        }
    }
    Ok(())
}

/// The downloads at the end of `stoker run`.
pub(crate) struct Delivery<'a> {
    pub(crate) options: &'a Run,
    /// The jobs that have been accepted.
    pub(crate) jobs: Vec<JobId>,
    fetched: BTreeSet<AttemptId>,
}

impl<'a> Delivery<'a> {
    pub(crate) fn new(options: &'a Run) -> Self {
        Self { options, jobs: Vec::new(), fetched: BTreeSet::new() }
    }

    /// Of a ranked sweep it takes only the best job's, if the rest can be had later. With `--local`
    /// they cannot, because the dispatcher ends with this process.
    pub(crate) async fn fetch_all(&mut self, client: &Client, jobs: &[Job]) -> anyhow::Result<()> {
        let mut wanted = Vec::new();
        for submitted in Sweep::each(jobs) {
            let is_ranked = submitted.len() > 1 && !self.options.local;
            let has_a_score = |job: &Job| {
                let value = job.rank.as_ref().and_then(|it| it.statistic.value(&job.progress));
                value.is_some_and(|it| !it.is_nan())
            };
            match Sweep::best(submitted).filter(|_| is_ranked && submitted.iter().any(has_a_score))
            {
                Some(best) => {
                    wanted.push(best.clone());
                    let sweep = best.whole();
                    say(format_args!("`stoker outputs {sweep}` downloads every job's outputs."));
                }
                None => wanted.extend_from_slice(submitted),
            }
        }
        let mut outcome = Ok(());
        for job in &wanted {
            let Some(attempt) = job.attempt_with_outputs() else { continue };
            let folder = folder_for(job, self.options.download.as_deref(), jobs.len() == 1);
            match fetch(client, job.id, None, &folder).await {
                Ok(files) => {
                    self.fetched.insert(AttemptId::new(job.id, attempt.number));
                    let total = Outputs {
                        files: files.len() as u64,
                        bytes: files.iter().map(|it| it.bytes).sum(),
                    };
                    say(format_args!(
                        "[{}] outputs: {total}, in {}",
                        render::title(job),
                        folder.display()
                    ));
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }
}

pub(crate) async fn fetch(
    client: &Client,
    job: JobId,
    attempt: Option<u32>,
    folder: &Path,
) -> anyhow::Result<Vec<Fetched>> {
    let request = || {
        client.request(Method::GET, &format!("jobs/{job}/outputs")).query(&[("attempt", attempt)])
    };
    let failure = || format!("cannot download the outputs of job {job}");
    let mut tries = 0;
    loop {
        let mut response = client.with_retries(|| client.send(request())).await?;
        // The thread waits on this pipe alone, so it ends and tidies up if this future is dropped.
        let (mut writer, reader) = tokio::io::duplex(BUFFER);
        let source = BufReader::with_capacity(BUFFER, SyncIoBridge::new(reader));
        let folder = folder.to_owned();
        let unpacking = tokio::task::spawn_blocking(move || Staged::unpack(source, &folder));
        let received = async move {
            while let Some(bytes) = response.chunk().await?
                && writer.write_all(&bytes).await.is_ok()
            {}
            Ok(())
        };
        let (received, staged) = (received.await, unpacking.await?);
        tries += 1;
        match received {
            Err(_) if tries < TRIES => {}
            Err(error) => return Err::<_, Error>(client.failure(&error)).with_context(failure),
            Ok(()) => {
                let files = staged.and_then(Staged::commit).with_context(failure)?.into_iter();
                let fetched = |(path, bytes): (PathBuf, u64)| Fetched {
                    job,
                    path: path.display().to_string(),
                    bytes,
                };
                return Ok(files.map(fetched).collect());
            }
        }
    }
}
