//! A NATS server of the test's own, and a client's view of it.

use std::process::Command;

use async_nats::jetstream::{self, Context};
use async_nats::{Client, ConnectOptions, Subscriber};
use futures::StreamExt;
use serde_json::Value;

use super::{Desk, Process, block_on, eventually, private_address, until};

pub(crate) struct Nats {
    process: Option<Process>,
    desk: Desk,
    pub(crate) url: String,
    client: Client,
    jetstream: Context,
}

impl Nats {
    pub(crate) fn start() -> Self {
        Self::with("")
    }

    /// `settings` may name a user `u` with the password `hunter2`.
    pub(crate) fn with(settings: &str) -> Self {
        let (desk, address) = (Desk::new(), private_address());
        desk.write(
            "nats.conf",
            format!(
                "listen: '{address}'\njetstream {{store_dir: '{}', sync_interval: \
                 always}}\n{settings}",
                desk.path("store").display()
            ),
        );
        let (process, url) = (Self::launch(&desk), format!("nats://{address}"));
        let client = eventually("NATS answers", || {
            block_on(
                ConnectOptions::with_user_and_password("u".into(), "hunter2".into()).connect(&url),
            )
            .ok()
        });
        let jetstream = block_on(async { jetstream::new(client.clone()) });
        Self { process: Some(process), desk, url, client, jetstream }
    }

    fn launch(desk: &Desk) -> Process {
        desk.start("nats", Command::new("nats-server").arg("--config").arg(desk.path("nats.conf")))
    }

    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    pub(crate) fn restart(&mut self) {
        self.process = Some(Self::launch(&self.desk));
        until("JetStream is back", || block_on(self.jetstream.query_account()).is_ok());
    }

    /// Publishes, and returns the sequence number in JetStream's acknowledgement.
    pub(crate) fn publish(&self, subject: &str, body: impl ToString) -> u64 {
        block_on(async {
            self.jetstream
                .publish(subject.to_owned(), body.to_string().into())
                .await
                .unwrap()
                .await
                .unwrap()
                .sequence
        })
    }

    /// Publishes as a client that knows nothing of JetStream.
    pub(crate) fn publish_plainly(&self, subject: &str, body: impl ToString) {
        block_on(async {
            self.client.publish(subject.to_owned(), body.to_string().into()).await.unwrap();
            self.client.flush().await.unwrap();
        });
    }

    pub(crate) fn subscribe(&self, subject: &str) -> Subscription {
        Subscription(block_on(async {
            let subscriber = self.client.subscribe(subject.to_owned()).await.unwrap();
            self.client.flush().await.unwrap();
            Some(subscriber)
        }))
    }

    /// The subject and body of everything in a stream, in order.
    pub(crate) fn stored(&self, stream: &str) -> Vec<(String, Value)> {
        block_on(async {
            let stream = self.jetstream.get_stream(stream).await.unwrap();
            let mut messages = Vec::new();
            for sequence in 1..=stream.cached_info().state.last_sequence {
                let message = stream.get_raw_message(sequence).await.unwrap();
                messages.push((
                    message.subject.to_string(),
                    serde_json::from_slice(&message.payload).unwrap(),
                ));
            }
            messages
        })
    }

    /// The stored events of the job with this name, once its last is there.
    pub(crate) fn history(&self, name: &str) -> Vec<Value> {
        eventually("the job's last event is in NATS", || {
            let events: Vec<_> = self
                .stored("STOKER_EVENTS")
                .into_iter()
                .map(|(_, job)| job)
                .filter(|job| job["name"] == name)
                .collect();
            (!events.last()?["finished_at"].is_null()).then_some(events)
        })
    }

    /// How many requests are not yet acknowledged.
    pub(crate) fn backlog(&self) -> u64 {
        block_on(self.jetstream.get_stream("STOKER_REQUESTS")).unwrap().cached_info().state.messages
    }

    pub(crate) fn forget_message_ids_quickly(&self) {
        block_on(async {
            let mut config = self
                .jetstream
                .get_stream("STOKER_EVENTS")
                .await
                .unwrap()
                .cached_info()
                .config
                .clone();
            config.duplicate_window = std::time::Duration::from_millis(100);
            self.jetstream.update_stream(config).await.unwrap();
        });
    }
}

pub(crate) struct Subscription(Option<Subscriber>);

impl Subscription {
    pub(crate) fn next(&mut self) -> (String, Value) {
        let message = block_on(self.0.as_mut().unwrap().next()).unwrap();
        (message.subject.to_string(), serde_json::from_slice(&message.payload).unwrap())
    }
}

impl Drop for Subscription {
    /// A subscriber unsubscribes in a task, so it must be dropped inside the runtime.
    fn drop(&mut self) {
        block_on(async { drop(self.0.take()) });
    }
}

pub(crate) fn states(events: &[Value]) -> Vec<&str> {
    events.iter().map(|job| job["state"].as_str().unwrap()).collect()
}
