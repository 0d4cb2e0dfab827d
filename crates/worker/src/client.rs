//! Calls to the dispatcher.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use stoker_common::Progress;
use stoker_common::protocol::{self, Assignment, LogReceipt, Renewal, Renewed, Report};

use crate::settings::Settings;
use crate::{json, warn};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the attempt is over")]
    Gone,
    #[error("the dispatcher cannot store the log")]
    Storage,
    /// Even a 401 may pass: a dispatcher started on the wrong data folder must not end every job.
    #[error("{0}")]
    Passing(String),
}

#[derive(Clone)]
pub(crate) struct Client {
    agent: ureq::Agent,
    base: String,
    authorization: String,
    worker: String,
    dir: PathBuf,
}

impl Client {
    pub(crate) fn new(settings: &Settings, worker: String) -> Self {
        use_built_in_resolvers();
        crate::install_tls_provider();
        // A proxy named in the image's environment is for the job, and is not to see the token.
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("stoker-worker/", env!("CARGO_PKG_VERSION")));
        Self {
            agent: config.build().into(),
            base: format!(
                "{}{}/{}",
                settings.url.trim_end_matches('/'),
                protocol::PREFIX,
                settings.attempt
            ),
            authorization: format!("Bearer {}", settings.token),
            worker,
            dir: settings.dir.clone(),
        }
    }

    pub(crate) fn claim(&self) -> Result<Assignment, Failure> {
        self.post("claim", &[], CALL_TIMEOUT)
    }

    pub(crate) fn renew(&self, progress: Progress, patience: Duration) -> Result<Renewed, Failure> {
        self.post("renew", &json(&Renewal { progress }), patience.min(CALL_TIMEOUT))
    }

    pub(crate) fn log(&self, offset: u64, bytes: &[u8], last: bool) -> Result<LogReceipt, Failure> {
        self.post(&format!("log?offset={offset}&last={last}"), bytes, CALL_TIMEOUT)
    }

    pub(crate) fn finish(&self, report: &Report) -> Result<(), Failure> {
        self.post::<IgnoredAny>("finish", &json(report), CALL_TIMEOUT).map(drop)
    }

    fn post<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &[u8],
        patience: Duration,
    ) -> Result<T, Failure> {
        let passing = |error: &dyn std::fmt::Display| {
            // Whoever removed this worker's folder is not waiting for it.
            if self.dir.exists() {
                Failure::Passing(format!("{}/{call}: {error}", self.base))
            } else {
                Failure::Gone
            }
        };
        let request = self
            .agent
            .post(format!("{}/{call}", self.base))
            .config()
            .timeout_global(Some(patience))
            .build();
        let request = request
            .header("authorization", &self.authorization)
            .header(protocol::WORKER_HEADER, &self.worker);
        let mut response = request.send(body).map_err(|error| passing(&error))?;
        let reply = response.body_mut().read_to_vec().map_err(|error| passing(&error))?;
        match response.status().as_u16() {
            // The parser's own message could quote the assignment, which is private.
            200 => serde_json::from_slice(&reply)
                .map_err(|_| passing(&"the reply is not one that this worker knows")),
            410 => Err(Failure::Gone),
            507 => Err(Failure::Storage),
            _ => Err(passing(&response.status())),
        }
    }
}

/// The pause between tries of a call that keeps failing.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Only the first failure of a run is logged.
    pub(crate) fn after(&mut self, failure: &Failure) -> Duration {
        if self.failures == 0 {
            warn(format_args!("{failure}; trying again"));
        }
        self.failures = self.failures.saturating_add(1);
        Duration::from_millis(25 << self.failures.min(6))
    }
}

/// A static glibc still loads the name-service plug-ins that the image's `nsswitch.conf` lists,
/// and crashes on ones built for another glibc. Files and DNS are built in, and are all it needs.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[expect(unsafe_code, reason = "glibc offers this only as a C function")]
fn use_built_in_resolvers() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are static C strings, and no look-up is running on another thread.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
fn use_built_in_resolvers() {}
