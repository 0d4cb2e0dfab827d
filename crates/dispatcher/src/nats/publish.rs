//! Copies committed events to their stream, in order and once each, and passes progress on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::Client;
use async_nats::connection::State;
use async_nats::header::NATS_MESSAGE_ID;
use async_nats::jetstream::Context;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{LastRawMessageErrorKind, Stream};
use stoker_common::api::ProgressUpdate;

use super::{Endless, Failure, streams};
use crate::engine::Handle;
use crate::store::Store;

const BATCH: usize = 256;
/// The shortest time between two progress messages for one job.
const PROGRESS_PACE: Duration = Duration::from_millis(500);

pub(super) async fn events(jetstream: &Context, engine: &Handle, store: &Arc<Store>) -> Endless {
    let instance = &engine.instance;
    // NATS forgets a message id after two minutes, so the stream's own end is what prevents
    // repeats.
    let remembered = store.read(Store::meta).await?.map_or(0, |meta| meta.published);
    let mut published =
        remembered.max(last_in(&streams(jetstream, engine).await?.events, instance).await?);
    let mut last_event = engine.last_event.clone();
    // Ahead of the store only if the data folder was restored from a backup.
    published = published.min(*last_event.borrow());
    loop {
        engine.published(published).await;
        last_event.wait_for(|&last| last > published).await?;
        let mut acknowledgements = Vec::new();
        let mut previous = None;
        for (number, job) in store.read(move |store| store.events(published, BATCH)).await? {
            let id = format!("{instance}-{number}");
            let mut message =
                PublishMessage::build().payload(serde_json::to_vec(&job)?.into()).message_id(&id);
            // If one of a batch is lost, this makes NATS refuse the rest rather than store them
            // early.
            if let Some(previous) = previous.replace(id) {
                message = message.expected_last_message_id(previous);
            }
            acknowledgements.push((
                number,
                jetstream
                    .send_publish(format!("stoker.events.{}.{}", job.project, job.id), message)
                    .await?,
            ));
        }
        for (number, acknowledgement) in acknowledgements {
            acknowledgement.await?;
            published = number;
        }
    }
}

/// The number of the stream's last event, or 0 if it has none of this instance's.
async fn last_in(stream: &Stream, instance: &str) -> Result<u64, Failure> {
    let message = match stream.get_last_raw_message_by_subject("stoker.events.>").await {
        Ok(message) => message,
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => return Ok(0),
        Err(error) => return Err(error.into()),
    };
    let id = message.headers.get(NATS_MESSAGE_ID).map_or("", |id| id.as_str());
    Ok(id.strip_prefix(instance).and_then(|rest| rest.strip_prefix('-')?.parse().ok()).unwrap_or(0))
}

/// Sends each job's latest progress, then rests. Progress that NATS is not there for is dropped.
pub(super) async fn progress(client: &Client, engine: &Handle) {
    let mut updates = engine.progress.subscribe();
    let mut latest = BTreeMap::new();
    let mut rest = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
    loop {
        tokio::select! {
            update = updates.recv() => latest.extend(update.ok().map(|update| (update.id, update))),
            () = &mut rest, if !latest.is_empty() => {
                for update in std::mem::take(&mut latest).into_values() {
                    send_progress(client, &update).await;
                }
                rest.set(tokio::time::sleep(PROGRESS_PACE));
            }
        }
    }
}

async fn send_progress(client: &Client, update: &ProgressUpdate) {
    if client.connection_state() == State::Connected {
        let subject = format!("stoker.progress.{}.{}", update.project, update.id);
        let _ =
            client.publish(subject, serde_json::to_vec(update).unwrap_or_default().into()).await;
    }
}
