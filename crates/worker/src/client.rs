//! Calls to the dispatcher.

use std::cell::OnceCell;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use serde::de::{DeserializeOwned, IgnoredAny};
use stoker_common::History;
use stoker_common::api::Refusal;
use stoker_common::config::Arch;
use stoker_common::protocol::{
    self, Assignment, Finished, LogChunk, LogReceipt, Renewal, Renewed, Report,
};
use ureq::http::Response;
use ureq::tls::{self, PemItem, RootCerts, TlsConfig};
use ureq::{AsSendBody, Body, SendBody};

use crate::gang::Rendezvous;
use crate::settings::Settings;
use crate::{json, warn};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const SESSION_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The jitter keeps workers from all calling at once when a dispatcher comes back.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(35))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times()
    .with_jitter();
/// Each connection fills two of these, and most calls are a few hundred bytes.
const BUFFER: usize = 32 * 1024;
/// ureq sends `()` as a chunked body, and a server that has not read that closes the connection.
const NO_BODY: &[u8] = &[];

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the attempt is over")]
    Gone,
    /// The dispatcher is up, and says why it cannot store anything.
    #[error("{0}")]
    Storage(String),
    #[error("it is not in the dispatcher's storage")]
    Missing,
    #[error("not every rank is there yet")]
    Early,
    /// A file that was being sent.
    #[error("cannot read {0}")]
    Unreadable(String),
    /// Even a 401 may pass: a dispatcher started on the wrong data folder must not end every job.
    #[error("{0}")]
    Transient(String),
}

#[derive(Clone)]
pub(crate) struct Client {
    agent: ureq::Agent,
    /// The start of a call's URL at each of the dispatcher's addresses.
    bases: Arc<[String]>,
    /// How often an address has been given up for the next.
    moves: Arc<AtomicUsize>,
    authorization: String,
    worker: String,
    /// The worker's own folder.
    pub(crate) dir: PathBuf,
}

impl Client {
    pub(crate) fn new(settings: &Settings, worker: String) -> Self {
        use_built_in_resolvers();
        crate::install_tls_provider();
        // A proxy named in the image's environment is for the job, and is not to see the token.
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .input_buffer_size(BUFFER)
            .output_buffer_size(BUFFER)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("stoker-worker/", env!("CARGO_PKG_VERSION")));
        let config = match &settings.ca {
            Some(pem) => config.tls_config(TlsConfig::builder().root_certs(roots(pem)).build()),
            None => config,
        };
        let base = |url: &String| {
            format!("{}{}/{}", url.trim_end_matches('/'), protocol::PREFIX, settings.attempt)
        };
        Self {
            agent: config.build().into(),
            bases: settings.urls.iter().map(base).collect(),
            moves: Arc::default(),
            authorization: format!("Bearer {}", settings.token),
            worker,
            dir: settings.dir.clone(),
        }
    }

    /// A job with `nodes` asks for this node's address, which is then kept in `rendezvous`.
    pub(crate) fn claim(&self, rendezvous: &OnceCell<Rendezvous>) -> Result<Assignment, Failure> {
        let address = rendezvous.get().map(|it| format!("&address={}", it.address));
        let call = format!(
            "claim?arch={}&ranks=true&resumes=true&inputs=true&lingers=true{}",
            Arch::OWN,
            address.unwrap_or_default()
        );
        match self.post(&call, NO_BODY, CALL_TIMEOUT) {
            Err(Failure::Early) if rendezvous.get().is_none() => {
                let base = &self.bases[self.moves.load(Relaxed) % self.bases.len()];
                let unknown = |error| format!("cannot tell this node's address: {error}");
                let _ = rendezvous
                    .set(Rendezvous::reserve(base).map_err(unknown).map_err(Failure::Transient)?);
                self.claim(rendezvous)
            }
            outcome => outcome,
        }
    }

    pub(crate) fn renew(&self, renewal: &Renewal, timeout: Duration) -> Result<Renewed, Failure> {
        self.post("renew", &json(renewal), timeout.min(CALL_TIMEOUT))
    }

    pub(crate) fn log(&self, chunk: LogChunk, bytes: &[u8]) -> Result<LogReceipt, Failure> {
        let LogChunk { offset, last, more } = chunk;
        self.post(&format!("log?offset={offset}&last={last}&more={more}"), bytes, CALL_TIMEOUT)
    }

    /// Whether the dispatcher answers at all.
    pub(crate) fn is_there(&self) -> bool {
        !matches!(self.log(LogChunk::default(), &[]), Err(Failure::Transient(_)))
    }

    pub(crate) fn history(&self, history: &History) -> Result<(), Failure> {
        self.post::<IgnoredAny>("history", &json(history), CALL_TIMEOUT).map(drop)
    }

    pub(crate) fn download(&self, call: &str) -> Result<impl Read + use<>, Failure> {
        let response = self.request(call, NO_BODY, DOWNLOAD_TIMEOUT)?;
        // A proxy that has lost its way says 404 too.
        let is_the_dispatcher_s = response.body().mime_type() == Some("application/problem+json");
        match response.status().as_u16() {
            404 if is_the_dispatcher_s => Err(Failure::Missing),
            _ => Ok(self.accept(call, response)?.into_body().into_reader()),
        }
    }

    pub(crate) fn upload(
        &self,
        call: &str,
        archive: &mut dyn Read,
        timeout: Duration,
    ) -> Result<(), Failure> {
        self.post::<IgnoredAny>(call, SendBody::from_reader(archive), timeout).map(drop)
    }

    /// The input of the next visitor's session.
    pub(crate) fn session(&self) -> Result<impl Read + use<>, Failure> {
        let response = self.request("session", NO_BODY, SESSION_TIMEOUT)?;
        Ok(self.accept("session", response)?.into_body().into_reader())
    }

    /// Returns whether it has been taken. If not, it is to be sent again.
    pub(crate) fn session_output(&self, id: &str, bytes: &[u8]) -> Result<bool, Failure> {
        let response = self.request(&format!("session-output?id={id}"), bytes, CALL_TIMEOUT)?;
        Ok(response.status() != 429 && self.accept("session-output", response).map(|_| true)?)
    }

    pub(crate) fn finish(&self, report: &Report) -> Result<Finished, Failure> {
        self.post("finish", &json(report), CALL_TIMEOUT)
    }

    fn post<T: DeserializeOwned>(
        &self,
        call: &str,
        body: impl AsSendBody,
        timeout: Duration,
    ) -> Result<T, Failure> {
        let reply = self.accept(call, self.request(call, body, timeout)?)?.body_mut().read_to_vec();
        // The parser's own message could quote the assignment, which is private.
        serde_json::from_slice(&reply.map_err(|error| self.transient(call, error))?)
            .map_err(|_| self.transient(call, "the reply is not one that this worker knows"))
    }

    fn request(
        &self,
        call: &str,
        body: impl AsSendBody,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let moves = self.moves.load(Relaxed);
        let request = self
            .agent
            .post(format!("{}/{call}", self.bases[moves % self.bases.len()]))
            .config()
            .timeout_global(Some(timeout))
            .build();
        let request = request
            .header("authorization", &self.authorization)
            .header(protocol::WORKER_HEADER, &self.worker);
        let outcome = request.send(body).map_err(|error| self.transient(call, error));
        // Threads that fail at one address together move on only once.
        if outcome.as_ref().map_or(true, |it| matches!(it.status().as_u16(), 502..=504)) {
            let _ = self.moves.compare_exchange(moves, moves + 1, Relaxed, Relaxed);
        }
        outcome
    }

    fn accept(&self, call: &str, mut response: Response<Body>) -> Result<Response<Body>, Failure> {
        match response.status().as_u16() {
            200 => Ok(response),
            409 => Err(Failure::Early),
            410 => Err(Failure::Gone),
            507 => {
                let body = response.body_mut().read_to_vec().unwrap_or_default();
                let said = serde_json::from_slice(&body).map(|it: Refusal| it.detail);
                Err(Failure::Storage(said.unwrap_or_else(|_| "storage failed".to_owned())))
            }
            _ => Err(self.transient(call, response.status())),
        }
    }

    pub(crate) fn transient(&self, call: &str, error: impl std::fmt::Display) -> Failure {
        // Whoever removed this worker's folder is not waiting for it.
        if self.dir.exists() {
            Failure::Transient(format!("{}/{call}: {error}", self.bases.join(" or ")))
        } else {
            Failure::Gone
        }
    }
}

fn roots(pem: &str) -> RootCerts {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    RootCerts::from(tls::parse_pem(pem.as_bytes()).filter_map(certificate))
}

/// The pause between tries of a call that keeps failing.
#[derive(Default)]
pub(crate) struct Backoff(Option<ExponentialBackoff>);

impl Backoff {
    /// Only the first failure of a run is logged.
    pub(crate) fn after(&mut self, failure: &Failure) -> Duration {
        let pauses = self.0.get_or_insert_with(|| {
            warn(format_args!("{failure}; trying again"));
            BACKOFF.build()
        });
        pauses.next().unwrap_or_default()
    }
}

/// A static glibc still loads the name-service plug-ins that the image's `nsswitch.conf` lists,
/// and crashes on ones built for another glibc. Files and DNS are built in, and are all it needs.
/// Call this before any look-up.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[expect(unsafe_code, reason = "glibc offers this only as a C function")]
pub fn use_built_in_resolvers() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: the arguments are static C strings, and no look-up is running on another thread.
    unsafe {
        __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
        __nss_configure_lookup(c"passwd".as_ptr(), c"files".as_ptr());
    }
}

/// Only a static glibc needs this.
#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_resolvers() {}
