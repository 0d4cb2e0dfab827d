//! Applies `storage.retention`, round after round. The [`Janitor`] removes files. Jobs' records are
//! removed here, through the engine, and what they cost stays in the accounts.

use std::sync::Arc;
use std::time::SystemTime;

use stoker_common::Duration;
use stoker_common::api::Refusal;
use stoker_common::config::{Config, Retention};
use stoker_planner::JobEntry;

use crate::admission::Admission;
use crate::engine::{Handle, Message};
use crate::storage::retention::{Holds, INTERVAL, Janitor};
use crate::store::{self, Commit, Store};

const FIRST_PAUSE: Duration = Duration::minutes(1);

pub(super) async fn run(admission: Arc<Admission>, janitor: Janitor) {
    let Admission { config, engine, catalogs, .. } = &*admission;
    let Retention { jobs, logs, outputs, workdirs, caches, packages } = config.storage.retention;
    let interval =
        [jobs, logs, outputs, workdirs, caches].into_iter().flatten().fold(INTERVAL, Duration::min);
    janitor.prune_drafts(SystemTime::now()).await;
    tokio::time::sleep(interval.min(FIRST_PAUSE).to_std()).await;
    loop {
        if let Ok(holds) = engine.holds().await {
            if let Some(retention) = jobs {
                // A failure has been logged, and the next round tries again.
                let _ = prune_history(config, engine, &janitor, (retention, &holds)).await;
            }
            janitor.prune_files(&holds).await;
        }
        if let Ok(in_use) = engine.query(|planner| planner.environments_in_use()).await {
            for catalog in catalogs.both() {
                let _ = catalog.prune(packages, &in_use, SystemTime::now().into()).await;
            }
        }
        tokio::time::sleep(interval.to_std()).await;
        janitor.prune_drafts(SystemTime::now() - INTERVAL.to_std()).await;
    }
}

async fn prune_history(
    config: &Arc<Config>,
    engine: &Handle,
    janitor: &Janitor,
    (retention, holds): (Duration, &Holds),
) -> Result<(), Refusal> {
    let mut after = 0;
    loop {
        let (config, holds) = (config.clone(), holds.clone());
        let next = janitor
            .store
            .read(move |store| next_expired(store, &config, after, (retention, &holds)));
        let Some((last, expired)) = next.await? else { break };
        // Files first, because those of a job that is not known are never removed.
        let mut commit = Commit::default();
        for entry in &expired {
            if !entry.job.attempts.is_empty() {
                janitor.remove_files(entry.job.id).await?;
            }
            commit.remove_job(entry);
        }
        engine.write(commit).await?;
        after = last;
    }
    prune_receipts(engine, &janitor.store).await
}

async fn prune_receipts(engine: &Handle, store: &Arc<Store>) -> Result<(), Refusal> {
    let mut after = None;
    loop {
        let read = move |store: &Store| {
            let (receipts, mut void) = (store.receipts(after.as_ref())?, Vec::new());
            for (key, receipt) in &receipts {
                void.extend((!store.knows(receipt.job)?).then(|| key.clone()));
            }
            Ok((receipts.last().map(|(key, _)| key.clone()), void))
        };
        let (Some(last), void) = store.read(read).await? else { return Ok(()) };
        engine.send(Message::Forget(void)).await;
        after = Some(last);
    }
}

/// The number of the last job looked at, and those that are to go. A sweep goes whole or not at all.
fn next_expired(
    store: &Store,
    config: &Config,
    after: u64,
    (retention, holds): (Duration, &Holds),
) -> Result<Option<(u64, Vec<JobEntry>)>, store::Error> {
    let (mut last, mut expired) = (after, Vec::new());
    for entry in store.jobs_after(after)? {
        if entry.number <= last {
            continue;
        }
        last = entry.number;
        let mut is_awaited = entry.job.build().map_or(Ok(false), |id| store.has_gitlab_job(id))?;
        let jobs = entry.job.sweep.map_or(Ok(vec![entry]), |sweep| store.sweep_entries(sweep))?;
        last = jobs.last().map_or(last, |it| it.number);
        for JobEntry { job, .. } in &jobs {
            let pools = job.attempts.iter().map(|attempt| &attempt.pool);
            for pool in pools.filter(|pool| config.checkpoint_retention(pool).is_some()) {
                is_awaited |= job.finished_at > Some(store.pruned_until(pool)?);
            }
        }
        if !is_awaited && jobs.iter().all(|it| holds.let_go(&it.job, Some(retention))) {
            expired.extend(jobs);
        }
    }
    Ok((last > after).then_some((last, expired)))
}
