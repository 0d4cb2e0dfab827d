//! How the API is served, and how much may be asked of it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// TLS for clients and workers. Each is a PEM file.
///
/// The certificate must be made out to the hosts in `worker_url` and `STOKER_URL`, or with neither
/// to the `--listen` address. One that is renewed in place is taken up within ten seconds, and a
/// new `ca` by `stoker reload`. One that has expired, is not signed by `ca` or is its own authority
/// is refused, and the old one is kept.
///
/// Running jobs keep the address and the authority that they started with. So let them end before
/// you turn TLS on or off, and keep an old authority in `ca` until they have.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The dispatcher's certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// Its key.
    pub key: PathBuf,
    /// The authority that signed it, for workers to trust. By default they trust the public ones.
    pub ca: Option<PathBuf>,
}

/// How much may be asked of the dispatcher.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApiLimits {
    /// The HTTP requests that each token may make in a second, with bursts of five seconds' worth.
    pub requests_per_second: u32,
    /// The most jobs that a project may have queued, unless it has a `max_queued` of its own.
    pub max_queued: u32,
}

impl Default for ApiLimits {
    fn default() -> Self {
        Self { requests_per_second: 1000, max_queued: 100_000 }
    }
}
