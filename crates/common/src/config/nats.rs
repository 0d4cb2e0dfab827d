//! NATS, and the failover that rests on it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, SecretSource};
use crate::document::{Invalid, ensure};

/// A NATS server or cluster with JetStream.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nats {
    /// Such as `nats://nats.example.com:4222`, or several with commas between.
    pub url: String,
    /// The user to sign in as.
    pub user: Option<String>,
    /// That user's password.
    pub password: Option<SecretSource>,
    /// A `.creds` file or an NKey seed to sign in with instead.
    pub credentials: Option<SecretSource>,
    /// With this block, a server that offers no TLS is refused.
    #[serde(default, deserialize_with = "super::given")]
    pub tls: Option<NatsTls>,
    /// The server's monitoring port, such as `http://nats.example.com:8222`. Only there can `stoker
    /// doctor` see whether it syncs on write.
    pub monitor_url: Option<String>,
}

/// TLS to NATS. Each is a PEM file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NatsTls {
    /// The authority that signed the servers' certificates. By default, the system's.
    pub ca: Option<PathBuf>,
    /// The dispatcher's own certificate, for servers that ask for one.
    pub certificate: Option<PathBuf>,
    /// That certificate's key.
    pub key: Option<PathBuf>,
}

/// Dispatchers that commit to a JetStream stream first, with one leading and the rest standing by.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Failover {
    /// How many NATS servers keep each stream.
    ///
    /// A stream that has fewer is raised to it.
    pub stream_replicas: u8,
    /// How many messages go into the stream of commits between snapshots.
    pub snapshot_every: u32,
}

impl Default for Failover {
    fn default() -> Self {
        Self { stream_replicas: 3, snapshot_every: 10_000 }
    }
}

pub(super) fn check(config: &Config) -> Result<(), Invalid> {
    if let Some(Nats { user, password, credentials, tls, .. }) = &config.nats {
        let is_whole = user.is_some() == password.is_some();
        ensure(is_whole, "nats", "give both `user` and `password`, or neither")?;
        let is_one = user.is_none() || credentials.is_none();
        ensure(is_one, "nats.credentials", "give this or `user`, not both")?;
        let is_whole = tls.as_ref().is_none_or(|it| it.certificate.is_some() == it.key.is_some());
        ensure(is_whole, "nats.tls", "give both `certificate` and `key`, or neither")?;
    }
    let Some(Failover { stream_replicas, snapshot_every }) = config.failover else { return Ok(()) };
    let is_odd = matches!(stream_replicas, 1 | 3 | 5);
    ensure(is_odd, "failover.stream_replicas", "must be 3 or 5, or 1 for a single server")?;
    ensure(snapshot_every >= 10, "failover.snapshot_every", "must be at least 10")?;
    ensure(config.nats.is_some(), "failover", "keeps its commits in NATS; set `nats.url`")?;
    ensure(
        config.storage.s3.is_some() || config.storage.path.is_some(),
        "failover",
        "needs storage that every dispatcher reaches; set `storage.s3`, or a shared `storage.path`",
    )?;
    ensure(
        config.encryption_key.is_some(),
        "failover",
        "needs one key for every dispatcher; set `encryption_key`, to the file `encryption-key` \
         of a data folder that is in use",
    )?;
    ensure(
        config.worker_urls().next().is_some(),
        "failover",
        "needs workers to find the next leader; list every dispatcher in `worker_url`",
    )
}
