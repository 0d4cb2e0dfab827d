//! Removes jobs that are past `storage.retention.jobs`. What they cost stays in the accounts.

use stoker_common::api::Refusal;
use stoker_common::config::Config;
use stoker_common::{Duration, JobId};
use stoker_planner::Entry;

use super::builds::ARTIFACTS;
use super::files::{METRICS, OUTPUTS};
use super::logs::LOGS;
use super::retention::{Janitor, has_expired};
use crate::store::{self, Commit, Store};

impl Janitor {
    pub(super) async fn sweep_history(&self, retention: Duration) -> Result<(), Refusal> {
        let mut after = 0;
        loop {
            let config = self.engine.config.clone();
            let next = self.store.read(move |store| next_expired(store, &config, after, retention));
            let Some((last, expired)) = next.await? else { break };
            // Files first, because those of a job that is not known are never removed.
            let mut commit = Commit::default();
            for entry in &expired {
                if !entry.job.attempts.is_empty() {
                    self.remove_files(entry.job.id).await?;
                }
                commit.remove_job(entry);
            }
            self.engine.write(commit).await?;
            after = last;
        }
        self.sweep_receipts().await
    }

    async fn remove_files(&self, job: JobId) -> Result<(), Refusal> {
        for table in [LOGS, METRICS, OUTPUTS, ARTIFACTS] {
            self.files.remove_all(&format!("{table}/{job}").into(), None).await?;
        }
        let _ = tokio::fs::remove_dir_all(self.checkpoints.join(job.to_string())).await;
        Ok(())
    }

    async fn sweep_receipts(&self) -> Result<(), Refusal> {
        let mut after = None;
        loop {
            let read = move |store: &Store| {
                let (receipts, mut void) = (store.receipts(after.as_ref())?, Vec::new());
                for (key, receipt) in &receipts {
                    void.extend((!store.knows(receipt.job)?).then(|| key.clone()));
                }
                Ok((receipts.last().map(|(key, _)| key.clone()), void))
            };
            let (Some(last), void) = self.store.read(read).await? else { return Ok(()) };
            self.engine.forget(void).await;
            after = Some(last);
        }
    }
}

/// The number of the last job looked at, and those that are to go. A sweep goes whole or not at all.
fn next_expired(
    store: &Store,
    config: &Config,
    after: u64,
    retention: Duration,
) -> Result<Option<(u64, Vec<Entry>)>, store::Error> {
    let (mut last, mut expired) = (after, Vec::new());
    for entry in store.jobs_after(after)? {
        if entry.number <= last {
            continue;
        }
        last = entry.number;
        let mut is_awaited = entry.job.build().map_or(Ok(false), |id| store.has_pickup(id))?;
        let jobs = entry.job.sweep.map_or(Ok(vec![entry]), |sweep| store.sweep_entries(sweep))?;
        last = jobs.last().map_or(last, |it| it.number);
        for Entry { job, .. } in &jobs {
            let pools = job.attempts.iter().map(|attempt| &attempt.pool);
            for pool in pools.filter(|pool| config.checkpoint_retention(pool).is_some()) {
                is_awaited |= job.finished_at > Some(store.swept_until(pool)?);
            }
        }
        if !is_awaited && jobs.iter().all(|it| has_expired(&it.job, Some(retention))) {
            expired.extend(jobs);
        }
    }
    Ok((last > after).then_some((last, expired)))
}
