//! NATS: requests come in from a work queue; events, progress and rejections go out.
//!
//! The dispatcher does not depend on NATS being up. Both directions resume from durable positions,
//! so each part simply starts again after any failure.

pub(crate) mod doctor;
mod intake;
mod publish;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::stream::{self, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context};
use async_nats::{Client, ConnectOptions, ServerAddr};
use secrecy::{ExposeSecret, SecretString};
use stoker_common::config::Nats;
use stoker_common::document::{Invalid, ensure};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::engine::Handle;
use crate::store::Store;
use crate::vault::reveal;

/// How long new event and rejection streams keep a message.
const HISTORY: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const WARM: &str = "stoker.warm.>";
const RETRY: Duration = Duration::from_secs(1);
/// How long start-up waits for the streams, so that a publish right after it finds them.
const FIRST_TRY: Duration = Duration::from_secs(5);

type Failure = async_nats::Error;

pub(crate) struct Settings {
    servers: Vec<ServerAddr>,
    login: Option<(String, SecretString)>,
}

impl Settings {
    pub(crate) fn resolve(config: &Nats) -> Result<Self, Invalid> {
        let servers: Result<Vec<ServerAddr>, _> =
            config.url.split(',').map(|url| url.trim().parse()).collect();
        let servers = servers.map_err(|_| {
            Invalid::new("nats.url", "write it like `nats://nats.example.com:4222`")
        })?;
        ensure(
            !config.url.contains('@'),
            "nats.url",
            "must not hold a password; use `nats.user` and `nats.password`",
        )?;
        let password =
            config.password.as_ref().map(|source| reveal("nats.password", source)).transpose()?;
        Ok(Self { servers, login: config.user.clone().zip(password) })
    }

    async fn open(&self) -> Result<Client, Failure> {
        let mut options = ConnectOptions::new().name("stoker").max_reconnects(None);
        if let Some((user, password)) = &self.login {
            options = options.user_and_password(user.clone(), password.expose_secret().to_owned());
        }
        Ok(options.connect(&self.servers[..]).await?)
    }

    async fn connect(&self) -> Result<Client, Failure> {
        let client = self.open().await?;
        if !client.is_server_compatible(2, 10, 23) {
            tracing::warn!(
                "NATS {} can lose acknowledged messages in a crash; upgrade to 2.10.23 or later",
                client.server_info().version
            );
        }
        streams(&jetstream::new(client.clone())).await?;
        Ok(client)
    }
}

pub(crate) async fn start(
    settings: Settings,
    engine: Handle,
    store: Arc<Store>,
    instance: String,
    tasks: &mut JoinSet<()>,
) {
    let (ready, is_ready) = oneshot::channel();
    tasks.spawn(async move {
        let client = until_it_works("connect to NATS", || settings.connect()).await;
        tracing::info!("taking jobs from NATS");
        let _ = ready.send(());
        let jetstream = jetstream::new(client.clone());
        tokio::join!(
            until_it_works("take jobs from NATS", || intake::run(&jetstream, &engine)),
            until_it_works("publish events to NATS", || publish::events(
                &jetstream, &engine, &store, &instance
            )),
            publish::progress(&client, &engine),
            async {
                loop {
                    engine.metrics.nats_is_connected(client.connection_state() == State::Connected);
                    tokio::time::sleep(RETRY).await;
                }
            },
        );
    });
    let _ = tokio::time::timeout(FIRST_TRY, is_ready).await;
}

/// Each different failure is logged once, however long it lasts.
async fn until_it_works<T, F: Future<Output = Result<T, Failure>>>(
    what: &str,
    attempt: impl Fn() -> F,
) -> T {
    let mut last = String::new();
    loop {
        let failure = match attempt().await {
            Ok(done) => return done,
            Err(failure) => failure.to_string(),
        };
        if failure != last {
            tracing::warn!("cannot {what}: {failure}; trying again");
            last = failure;
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// A task that only ever ends by failing.
type Endless = Result<Infallible, Failure>;

struct Streams {
    requests: Stream,
    events: Stream,
}

/// Makes the streams that are missing. One that exists keeps its settings, such as its replicas.
async fn streams(jetstream: &Context) -> Result<Streams, Failure> {
    let ensure = async |name: &str, subjects: &[&str], retention, max_age| {
        let subjects: Vec<_> = subjects.iter().map(ToString::to_string).collect();
        let config = stream::Config {
            name: name.into(),
            subjects: subjects.clone(),
            retention,
            max_age,
            storage: StorageType::File,
            ..Default::default()
        };
        let stream = jetstream
            .get_or_create_stream(config)
            .await
            .map_err(|error| format!("stream {name}: {error} (is JetStream on?)"))?;
        let found = &stream.cached_info().config;
        if found.retention != retention
            || !subjects.iter().all(|subject| found.subjects.contains(subject))
        {
            return Err(format!(
                "stream {name} must have {retention:?} retention and the subjects {}",
                subjects.join(", ")
            ));
        }
        Ok(stream)
    };
    // Cancels share the queue, so that one never overtakes the job it is for. `>` rather than `*`
    // lets a subject with a dot too many be rejected rather than lost.
    let requests = ensure(
        "STOKER_REQUESTS",
        &["stoker.submit.>", "stoker.cancel.>"],
        RetentionPolicy::WorkQueue,
        Duration::ZERO,
    )
    .await?;
    // An operator may have made the stream with the other two alone.
    let mut config = requests.cached_info().config.clone();
    if !config.subjects.iter().any(|subject| subject == WARM) {
        config.subjects.push(WARM.to_owned());
        if let Err(error) = jetstream.update_stream(config).await {
            tracing::warn!("cannot take announcements: add {WARM} to STOKER_REQUESTS ({error})");
        }
    }
    let events =
        ensure("STOKER_EVENTS", &["stoker.events.>"], RetentionPolicy::Limits, HISTORY).await?;
    ensure("STOKER_REJECTED", &["stoker.rejected.>"], RetentionPolicy::Limits, HISTORY).await?;
    Ok(Streams { requests, events })
}
