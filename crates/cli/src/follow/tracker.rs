//! Keeps jobs' records current from the event stream, across dropped connections and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use eventsource_stream::{Event, Eventsource};
use futures::StreamExt;
use reqwest::Method;
use stoker_common::api::ProgressUpdate;
use stoker_common::{Job, JobId, Reason, State};
use tokio::sync::watch;

use crate::client::{Client, Error, RETRY};

/// The reason for waiting changes without a change of state, and so without an event.
const REFRESH: Duration = Duration::from_secs(2);

/// Runs until the dispatcher cannot be had.
pub(super) async fn track(client: &Client, records: &[watch::Sender<Job>]) -> Error {
    loop {
        if let Err(error) = track_until_dropped(client, records).await {
            return error;
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn track_until_dropped(client: &Client, records: &[watch::Sender<Job>]) -> Result<(), Error> {
    let subjects = subjects(records, |_| true);
    let only = subjects.first().filter(|_| subjects.len() == 1);
    let response = client
        .with_retries(|| client.send(client.request(Method::GET, "events").query(&[("job", only)])))
        .await?;
    let mut events = response.bytes_stream().eventsource();
    // Subscribed first and read second, so that no change falls between the two.
    refresh(client, records, |job| !job.state.is_final()).await?;
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + REFRESH, REFRESH);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let is_waiting = |job: &Job| {
        matches!(job.state, State::Queued | State::Starting)
            || job.reason == Some(Reason::SettingUp)
    };
    loop {
        tokio::select! {
            event = events.next() => match event {
                Some(Ok(event)) if event.event != "gap" => apply(records, &event),
                _ => return Ok(()),
            },
            _ = ticks.tick() => refresh(client, records, is_waiting).await?,
        }
    }
}

async fn refresh(
    client: &Client,
    records: &[watch::Sender<Job>],
    is_due: fn(&Job) -> bool,
) -> Result<(), Error> {
    for id in subjects(records, is_due) {
        let jobs = client.with_retries(|| client.look_up(id)).await?.into_jobs();
        let jobs: BTreeMap<_, _> = jobs.iter().map(|job| (job.id, job)).collect();
        for record in records {
            // A sweep's jobs are read before they are brought up to date, and so can lag an event.
            record.send_if_modified(|old| {
                let new = jobs.get(&old.id).filter(|&&new| age(new) >= age(old) && new != old);
                new.map(|&new| *old = new.clone()).is_some()
            });
        }
    }
    Ok(())
}

/// What to ask for to hear of those jobs. One request serves a whole sweep.
fn subjects(records: &[watch::Sender<Job>], is_wanted: fn(&Job) -> bool) -> BTreeSet<JobId> {
    let jobs = records.iter().map(watch::Sender::borrow).filter(|job| is_wanted(job));
    jobs.map(|job| job.whole()).collect()
}

fn apply(records: &[watch::Sender<Job>], event: &Event) {
    if event.event == "job"
        && let Ok(job) = serde_json::from_str::<Job>(&event.data)
    {
        // An event can be older than the last refresh.
        for record in records
            .iter()
            .filter(|record| record.borrow().id == job.id && age(&record.borrow()) < age(&job))
        {
            record.send_replace(job.clone());
        }
    } else if event.event == "progress"
        && let Ok(update) = serde_json::from_str::<ProgressUpdate>(&event.data)
    {
        let is_current = |job: &Job| {
            job.id == update.id
                && job.state == State::Running
                && job.attempts.len() == update.attempt as usize
        };
        for record in records.iter().filter(|record| is_current(&record.borrow())) {
            record.send_modify(|job| {
                job.progress = update.progress.clone();
                let has_begun = job.progress.step.is_some() || !job.progress.metrics.is_empty();
                if has_begun && job.reason == Some(Reason::SettingUp) {
                    job.set_cause(None);
                }
            });
        }
    }
}

/// Grows with every change of state.
fn age(job: &Job) -> (usize, State, bool) {
    let ended = job.attempts.iter().filter(|attempt| attempt.finished_at.is_some()).count();
    (ended, job.state, job.reason == Some(Reason::Kept))
}
