//! Removes what is past its retention. Nothing of an unfinished job is ever removed, nor what one
//! is to start with, nor anything of a job that this store does not know.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Retention;
use stoker_common::{Duration, Job, JobId, Timestamp};

use super::builds::{ARTIFACTS, CACHES};
use super::files::{METRICS, OUTPUTS, WORKDIRS, workdir_path};
use super::logs::LOGS;
use super::{Files, drafts, refusal};
use crate::store::{SCAN_BATCH, Store};

pub(crate) const INTERVAL: Duration = Duration::minutes(60);

pub(crate) fn has_expired(job: &Job, retention: Option<Duration>) -> bool {
    has_expired_by(job, retention, SystemTime::now().into())
}

pub(crate) fn has_expired_by(job: &Job, retention: Option<Duration>, time: Timestamp) -> bool {
    job.finished_at.zip(retention).is_some_and(|(finished, kept)| finished + kept <= time)
}

/// The jobs whose files unfinished jobs may start with. A job that has come since `at` can have been
/// promised only what had not expired by then.
#[derive(Clone)]
pub(crate) struct Holds {
    pub(crate) at: Timestamp,
    pub(crate) jobs: Arc<BTreeSet<JobId>>,
}

impl Holds {
    pub(crate) fn let_go(&self, job: &Job, retention: Option<Duration>) -> bool {
        has_expired_by(job, retention, self.at) && !self.jobs.contains(&job.id)
    }
}

/// Refuses what is past its retention, whether or not it has been removed yet.
pub(crate) fn require_kept(
    job: &Job,
    field: &str,
    retention: Option<Duration>,
) -> Result<(), Refusal> {
    match retention.filter(|_| has_expired(job, retention)) {
        Some(kept) => Err(RefusalCode::Gone.because(format!(
            "the {field} of job {} are gone: `storage.retention.{field}` is {kept}",
            job.id
        ))),
        None => Ok(()),
    }
}

pub(crate) struct Janitor {
    pub(crate) files: Arc<Files>,
    pub(crate) store: Arc<Store>,
    /// Has a folder for each local job.
    pub(crate) checkpoints: PathBuf,
    /// Where storage is, unless it is a bucket.
    pub(crate) folder: Option<PathBuf>,
}

impl Janitor {
    /// A failure has been logged, and the next round tries again.
    pub(crate) async fn prune_files(&self, holds: &Holds) {
        let Retention { logs, outputs, workdirs, caches, .. } = self.files.settings.retention;
        for (table, retention) in
            [(LOGS, logs), (METRICS, logs), (OUTPUTS, outputs), (ARTIFACTS, outputs)]
        {
            if retention.is_some() {
                let _ = self.prune_jobs(table, retention, holds).await;
            }
        }
        if let Some(retention) = workdirs {
            let _ = self.prune_workdirs(retention).await;
        }
        if let Some(retention) = caches {
            let _ = self.prune_caches(retention).await;
        }
        let _ = self.prune_checkpoints(outputs, holds).await;
    }

    pub(crate) async fn remove_files(&self, job: JobId) -> Result<(), Refusal> {
        for table in [LOGS, METRICS, OUTPUTS, ARTIFACTS] {
            self.files.remove_all(&format!("{table}/{job}").into(), None).await?;
        }
        let _ = tokio::fs::remove_dir_all(self.checkpoints.join(job.to_string())).await;
        Ok(())
    }

    pub(crate) async fn prune_drafts(&self, cutoff: SystemTime) {
        if let Some(folder) = self.folder.clone() {
            let _ = tokio::task::spawn_blocking(move || drafts::remove(&folder, cutoff)).await;
        }
    }

    async fn job(&self, name: Option<&str>) -> Result<Option<Job>, Refusal> {
        let Some(id) = name.and_then(|name| name.parse::<JobId>().ok()) else { return Ok(None) };
        Ok(self.store.read(move |store| store.job(id)).await?)
    }

    async fn prune_jobs(
        &self,
        table: &str,
        retention: Option<Duration>,
        holds: &Holds,
    ) -> Result<(), Refusal> {
        let objects = &self.files.objects;
        let listing = objects.list_with_delimiter(Some(&table.into())).await.map_err(refusal)?;
        for folder in listing.common_prefixes {
            if self.job(folder.filename()).await?.is_some_and(|job| holds.let_go(&job, retention)) {
                self.files.remove_all(&folder, None).await?;
            }
        }
        Ok(())
    }

    /// The objects in `table` that were stored longer than `retention` ago.
    async fn older(&self, table: &str, retention: Duration) -> Result<BTreeSet<Path>, Refusal> {
        let cutoff = SystemTime::now() - retention.to_std();
        let (mut objects, mut old) =
            (self.files.objects.list(Some(&table.into())), BTreeSet::new());
        while let Some(object) = objects.try_next().await.map_err(refusal)? {
            let is_old = SystemTime::from(object.last_modified) < cutoff;
            old.extend(is_old.then_some(object.location));
        }
        Ok(old)
    }

    async fn prune_caches(&self, retention: Duration) -> Result<(), Refusal> {
        for path in self.older(CACHES, retention).await? {
            self.files.objects.delete(&path).await.map_err(refusal)?;
        }
        Ok(())
    }

    /// A workdir is shared, and is kept for as long as any job that used it says.
    async fn prune_workdirs(&self, retention: Duration) -> Result<(), Refusal> {
        let (checked, mut unused) = (Instant::now(), self.older(WORKDIRS, retention).await?);
        let mut before = u64::MAX;
        while !unused.is_empty() {
            let batch = self.store.read(move |store| store.jobs(before, SCAN_BATCH, false)).await?;
            let Some(oldest) = batch.last() else { break };
            before = oldest.number;
            for job in batch.iter().map(|it| &it.job).filter(|it| !has_expired(it, Some(retention)))
            {
                if let Some(digest) = &job.workdir {
                    unused.remove(&workdir_path(&job.project, digest));
                }
            }
        }
        for path in unused {
            self.files.remove_workdir(&path, checked).await.map_err(refusal)?;
        }
        Ok(())
    }

    async fn prune_checkpoints(
        &self,
        retention: Option<Duration>,
        holds: &Holds,
    ) -> Result<(), Refusal> {
        for folder in std::fs::read_dir(&self.checkpoints).into_iter().flatten().flatten() {
            let job = self.job(folder.file_name().to_str()).await?;
            let Some(job) = job.filter(|job| job.state.is_final()) else { continue };
            let is_unwanted = holds.let_go(&job, retention);
            let remove = move || match is_unwanted {
                true => std::fs::remove_dir_all(folder.path()),
                false => std::fs::remove_dir(folder.path()),
            };
            let _ = tokio::task::spawn_blocking(remove).await;
        }
        Ok(())
    }
}
