//! Removes the checkpoints that are past their retention from a pool's volume or `shared_dir`.
//!
//! The store has, for each such pool, the time up to which its jobs' checkpoints have been removed.
//! A job's record is kept until that has passed its end, since only the record leads to its folder.

use std::path::Path;
use std::sync::Arc;

use stoker_common::{Duration, Job};

use super::kubernetes::{self, Cluster};
use super::pool::{PoolContext, quoted};
use super::{folders, slurm};
use crate::engine::Handle;
use crate::storage::retention::INTERVAL;
use crate::store::{Commit, Store};
use crate::util::messages::FailureLog;

/// How many folders one command is given.
const BATCH: usize = 200;

pub(crate) struct CheckpointPruner {
    pub(crate) pool: PoolContext,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) engine: Handle,
    pub(crate) store: Arc<Store>,
}

impl CheckpointPruner {
    pub(crate) async fn run(self, retention: Duration) {
        let what = format!("remove old checkpoints of {}", self.pool.name);
        let mut failure_log = FailureLog::default();
        loop {
            if let Err(why) = self.prune(retention).await {
                failure_log.warn(&what, why);
            }
            tokio::time::sleep(retention.min(INTERVAL).to_std()).await;
        }
    }

    async fn prune(&self, retention: Duration) -> Result<(), String> {
        let holds = self.engine.holds().await.map_err(|it| it.to_string())?;
        let pool = self.pool.name.clone();
        let read = move |store: &Store| {
            let (since, mut after, mut due) = (store.pruned_until(&pool)?, 0, Vec::new());
            let mut until = holds.at - retention;
            let is_due = |job: &Job, until| {
                job.finished_at.is_some_and(|end| since < end && end <= until)
                    && job.attempts.iter().any(|attempt| attempt.pool == pool)
            };
            // One that a job is to resume from keeps the later ones too, until that job has ended.
            for &id in holds.jobs.iter() {
                let held = store.job(id)?.filter(|it| it.attempt_with_checkpoint().is_some());
                let end = held.filter(|it| is_due(it, until)).and_then(|it| it.finished_at);
                until = end.map_or(until, |end| end - Duration::from_millis(1));
            }
            while let batch @ [.., last] = &*store.jobs_after(after)? {
                after = last.number;
                let jobs = batch.iter().map(|entry| &entry.job).filter(|it| is_due(it, until));
                due.extend(jobs.map(|job| folders::in_shared(job)[0].clone()));
            }
            Ok((due, until))
        };
        let (due, until) = self.store.read(read).await.map_err(|it| it.to_string())?;
        let mut outcome = Ok(());
        for batch in due.chunks(BATCH) {
            outcome = outcome.and(self.remove(batch).await);
        }
        outcome?;
        let mut commit = Commit::default();
        commit.put_pruned_until(&self.pool.name, until);
        self.engine.write(commit).await.map_err(|it| it.to_string())
    }

    async fn remove(&self, folders: &[String]) -> Result<(), String> {
        let PoolContext { config, name, settings, .. } = &self.pool;
        let root = Path::new(settings.shared_dir.as_deref().unwrap_or_default());
        let paths = folders.iter().map(|folder| root.join(folder));
        if let (Some(cluster), Some(volume)) = (&self.cluster, &settings.checkpoints) {
            return kubernetes::remove_folders(config, cluster, (name, settings), volume, folders)
                .await;
        }
        if let Some(slurm) = &settings.slurm {
            let script = format!("rm -rf -- {}", quoted(paths.map(|it| it.display().to_string())));
            let ran = slurm::head::run(slurm.ssh.as_ref(), &script).await;
            return ran.map(drop).map_err(|fault| fault.message);
        }
        // Azure Batch and Cloud TPU have no machine that runs anything but jobs.
        if !root.join("checkpoints").is_dir() {
            return Err(format!("this machine has no {}; mount it there", root.display()));
        }
        let paths: Vec<_> = paths.collect();
        let removing = tokio::task::spawn_blocking(|| {
            let removals = paths.into_iter().filter(|it| it.exists()).map(std::fs::remove_dir_all);
            removals.fold(Ok(()), Result::and)
        });
        removing.await.map_err(|it| it.to_string())?.map_err(|it| it.to_string())
    }
}
