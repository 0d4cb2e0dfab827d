//! Takes jobs, cancels and announcements off the work queue. A message is acknowledged only once
//! it is committed, or its rejection is stored.

use std::time::{Duration, Instant, SystemTime};

use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{Context, Message};
use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt, stream};
use serde::Deserialize;
use stoker_common::api::{CancelRequest, Refusal, Rejection};
use stoker_common::document::{self, Invalid, Part};
use stoker_common::{JobSpec, Project, Timestamp};
use tokio::sync::mpsc;

use super::{Endless, Failure, streams};
use crate::admission::Admission;
use crate::engine::{Provenance, Steps, Stopped, Target};
use crate::metrics::Metrics;

const CONSUMER: &str = "dispatcher";
const BATCH: usize = 1024;
/// How many batches may be waiting for their commit.
const BATCHES_AHEAD: usize = 8;
/// NATS syncs for each acknowledgement, and a burst should not wait for that.
const MAX_UNACKNOWLEDGED: i64 = 10_000;
/// How many of a batch's images are looked up at once.
const LOOKUPS: usize = 32;
/// How often an idle consumer shows that it is still there.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Bounds what is fetched ahead, unless the server allows one message that would not fit in it.
const BATCH_BYTES: usize = 16 << 20;

/// Resolves, once the message has had its effect, to why it had none.
type Outcome = BoxFuture<'static, Result<Option<Refusal>, Stopped>>;
/// A message, with the name of its delivery.
type Sent = (Message, String, Outcome);

pub(super) async fn run(jetstream: &Context, admission: &Admission, metrics: &Metrics) -> Endless {
    // A new consumer starts at the oldest message, at once. The old one would hold back whatever it
    // had handed out until that timed out, and deliver newer messages first.
    let queue = streams(jetstream, &admission.config).await?.requests;
    let _ = queue.delete_consumer(CONSUMER).await;
    let config = pull::Config {
        durable_name: Some(CONSUMER.into()),
        ack_policy: AckPolicy::Explicit,
        max_ack_pending: MAX_UNACKNOWLEDGED,
        ..Default::default()
    };
    let consumer = queue.create_consumer(config).await?;
    let messages = consumer
        .stream()
        .max_messages_per_batch(BATCH)
        .max_bytes_per_batch(BATCH_BYTES.max(2 * jetstream.client().server_info().max_payload))
        .heartbeat(HEARTBEAT);
    let (sender, receiver) = mpsc::channel(BATCHES_AHEAD);
    tokio::select! {
        failure = hand_over(messages.messages().await?, admission, sender) => failure,
        failure = acknowledge(jetstream, metrics, receiver) => failure,
    }
}

/// Gives the engine each request in order, without waiting for its commit, so that many share one.
async fn hand_over(
    messages: pull::Stream,
    admission: &Admission,
    sender: mpsc::Sender<Vec<Sent>>,
) -> Endless {
    let (mut batches, mut delivered) = (messages.ready_chunks(BATCH), 0);
    while let Some(batch) = batches.next().await {
        let batch = batch.into_iter().collect::<Result<Vec<_>, _>>()?;
        let arrived = Instant::now();
        let reading: Vec<_> =
            batch.iter().map(|message| read(admission, message, arrived)).collect();
        let requests: Vec<_> = stream::iter(reading).buffered(LOOKUPS).collect().await;
        let mut sent = Vec::new();
        for (message, request) in batch.into_iter().zip(requests) {
            let info = message.info()?;
            delivered += 1;
            if info.consumer_sequence != delivered {
                return Err("a message was lost on the way".into());
            }
            // The time tells this message from one with its number in a stream that was made anew.
            let delivery = format!("nats/{}/{}", info.stream_sequence, info.published);
            let sent_at = SystemTime::from(info.published).min(SystemTime::now()).into();
            let outcome = match request {
                // Its first delivery is ahead of it. One that was rejected must not now be let in.
                _ if info.delivered > 1 => future::ok(None).boxed(),
                Ok(request) => send(admission, request, &message, &delivery, sent_at).await,
                Err(invalid) => future::ok(Some(invalid.into())).boxed(),
            };
            sent.push((message, delivery, outcome));
        }
        sender.send(sent).await.map_err(|_| Stopped)?;
    }
    Err("the queue's consumer was removed".into())
}

async fn acknowledge(
    jetstream: &Context,
    metrics: &Metrics,
    mut receiver: mpsc::Receiver<Vec<Sent>>,
) -> Endless {
    loop {
        for (message, delivery, outcome) in receiver.recv().await.ok_or(Stopped)? {
            let refusal = outcome.await?;
            if message.info()?.delivered == 1 {
                metrics.took_from_nats(refusal.is_none());
            }
            if let Some(refusal) = refusal {
                reject(jetstream, &message, &delivery, refusal).await?;
            }
            message.ack().await?;
        }
    }
}

/// Splits `stoker.<verb>.<project>`.
fn verb_and_project(message: &Message) -> (&str, &str) {
    let rest = message.subject.strip_prefix("stoker.");
    rest.and_then(|rest| rest.split_once('.')).unwrap_or_default()
}

enum Request {
    Submit(Steps, Vec<Part>),
    Cancel(Target),
    Warm(Project),
}

/// It has no effect, so messages can be read, and their images looked up, in any order.
async fn read(
    admission: &Admission,
    message: &Message,
    arrived: Instant,
) -> Result<Request, Invalid> {
    let (verb, project) = verb_and_project(message);
    let project: Project = project.parse().map_err(|problem| Invalid::new("project", problem))?;
    Ok(match verb {
        "cancel" => Request::Cancel(match document::read(&message.payload)? {
            CancelRequest { id: Some(id), .. } => Target::Id(id, Some(project)),
            CancelRequest { key, .. } => Target::Key(project, key.unwrap_or_default()),
        }),
        "warm" => Request::Warm(project),
        _ => {
            let parts = document::split::<JobSpec>(&message.payload)?;
            let steps =
                admission.prepare_file(project, &parts, (Ok, Provenance::default()), arrived);
            Request::Submit(steps.await?, parts)
        }
    })
}

async fn send(
    admission: &Admission,
    request: Request,
    message: &Message,
    delivery: &str,
    sent_at: Timestamp,
) -> Outcome {
    let (source, delivery) = (message.payload.clone(), Some(delivery.to_owned()));
    match request {
        Request::Cancel(target) => {
            let pending = admission.engine.cancel(target.clone()).await;
            async move { Ok(pending.answer().await?.is_none().then(|| target.not_found())) }.boxed()
        }
        Request::Warm(project) => {
            let outcome = admission.announce(project, &source, delivery, sent_at).await;
            future::ready(outcome.map(Result::err)).boxed()
        }
        Request::Submit(steps, parts) => {
            let pending = admission.engine.submit(steps.delivered_as(delivery)).await;
            async move { Ok(pending.answer().await?.err().map(|(step, it)| it.refusal(&parts[step]))) }
                .boxed()
        }
    }
}

async fn reject(
    jetstream: &Context,
    message: &Message,
    delivery: &str,
    mut refusal: Refusal,
) -> Result<(), Failure> {
    #[derive(Default, Deserialize)]
    struct Names {
        key: Option<String>,
        name: Option<String>,
    }

    // Everything is cut short, because a rejection too large to publish would block the queue.
    let brief = |text: &str, limit| text.chars().take(limit).collect::<String>();
    let names: Names = document::glean(&message.payload).unwrap_or_default();
    refusal.detail = brief(&refusal.detail, 2000);
    refusal.field = refusal.field.map(|field| brief(&field, 255));
    let rejection = Rejection {
        subject: brief(&message.subject, 255),
        sequence: message.info()?.stream_sequence,
        key: names.key.map(|key| brief(&key, 255)),
        name: names.name.map(|name| brief(&name, 255)),
        refusal,
    };
    // A misspelt project hears of it under its own spelling, as far as that is one plain token.
    let first_token = verb_and_project(message).1.split('.').next().unwrap_or_default();
    let audience = brief(first_token, 63)
        .replace(|c: char| !c.is_ascii_graphic() || c == '*' || c == '>', "_");
    let subject = format!("stoker.rejected.{}", if audience.is_empty() { "_" } else { &audience });
    let Rejection { sequence, refusal, .. } = &rejection;
    tracing::warn!(sequence, "rejected a message; see {subject}: {refusal}");
    let publish = PublishMessage::build()
        .payload(serde_json::to_vec(&rejection)?.into())
        .message_id(delivery);
    jetstream.send_publish(subject, publish).await?.await?;
    Ok(())
}
