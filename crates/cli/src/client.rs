//! The HTTP API, from the client's side.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error as StdError;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::{CertificateError, OtherError};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use stoker_common::api::{
    Comparison, Firing, Found, IDEMPOTENCY_HEADER, JobPage, LOG_LOST_HEADER, LOG_OFFSET_HEADER,
    Link, Problem, Refusal, RefusalCode, Resolved, Submitted, WarmRequest, log_gap_note,
};
use stoker_common::{Job, JobId, JobSpec, Project, joined};
use stoker_dispatcher::{CA_FILE, TOKEN_FILE, URL_FILE};

use crate::addresses::Addresses;
use crate::args::{DEFAULT_ADDRESS, Global, variable};
use crate::render::say;

/// How long a dispatcher that was there is waited for. Jobs outlive it by a lease, which is this
/// long by default.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// How long a single request waits for a standby to take over, or for its turn.
const TAKEOVER: Duration = Duration::from_secs(20);
pub(crate) const RETRY: Duration = Duration::from_millis(250);
/// How often in a row a log may be cut off before its first byte.
const MAX_FRUITLESS: u32 = 20;
const RENEWALS_PER_LEASE: u32 = 6;
const PAGE: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Refused(Refusal),
    /// The request was never sent.
    #[error(
        "cannot reach a dispatcher at {0}: {1}. Check STOKER_URL, start one with `stoker serve`, \
         or use `stoker run --local`"
    )]
    Unreachable(String, String),
    #[error("cannot trust the certificate of {0}: {1}. {fix}", fix = how_to_trust(.1))]
    Untrusted(String, CertificateError),
    /// The request may or may not have been acted on.
    #[error("no answer from {0}: {1}")]
    Interrupted(String, String),
    #[error("{0} does not answer as Stoker does ({1}); check STOKER_URL")]
    NotStoker(String, String),
}

fn how_to_trust(fault: &CertificateError) -> &'static str {
    use CertificateError::*;
    match fault {
        Expired | ExpiredContext { .. } => "The operator must renew it",
        NotValidForName | NotValidForNameContext { .. } => "Use a name that is in its certificate",
        Other(OtherError(it)) if it.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) => {
            "It must be signed by a separate authority"
        }
        _ => "Give its authority as STOKER_CA_FILE",
    }
}

impl Error {
    /// Whether the dispatcher has said to try again.
    fn is_transient(&self) -> bool {
        use RefusalCode::{RateLimited, Unavailable};
        matches!(self, Self::Refused(Refusal { code: Unavailable | RateLimited, .. }))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(Refusal { code: RefusalCode::NotFound, .. }))
    }

    pub(crate) fn is_rate_limited(&self) -> bool {
        matches!(self, Self::Refused(Refusal { code: RefusalCode::RateLimited, .. }))
    }
}

pub(crate) struct Client {
    addresses: Addresses,
    token: Option<SecretString>,
    project: Option<Project>,
    /// It has been reached, so losing it is more likely a restart than a wrong address.
    was_there: AtomicBool,
    is_away: AtomicBool,
}

impl Client {
    /// The dispatcher that the flags, the environment or the data folder name.
    pub(crate) fn find(global: &Global) -> anyhow::Result<Self> {
        let own_url = global.stored(URL_FILE);
        let given = global.url().cloned();
        let url = given.or(own_url.clone()).unwrap_or(format!("http://{DEFAULT_ADDRESS}"));
        // The data folder's token is this machine's dispatcher's, and is shown to no other.
        let is_own = own_url.is_some_and(|own| {
            own == url.trim_end_matches('/').replace("//localhost:", "//127.0.0.1:")
        });
        let token =
            variable("STOKER_TOKEN").or_else(|| global.stored(TOKEN_FILE).filter(|_| is_own));
        let own_ca =
            global.data_dir().map(|it| it.join(CA_FILE)).filter(|it| is_own && it.exists());
        let ca = global.ca_file.as_ref().filter(|it| !it.is_empty()).map(Into::into).or(own_ca);
        let addresses = Addresses::new(&url, ca.as_deref())?;
        Ok(Self::new(addresses, token.map(Into::into), global.project.clone()))
    }

    pub(crate) fn new(
        addresses: Addresses,
        token: Option<SecretString>,
        project: Option<Project>,
    ) -> Self {
        Self { addresses, token, project, was_there: false.into(), is_away: false.into() }
    }

    pub(crate) fn url(&self) -> String {
        self.addresses.current().to_owned()
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.addresses.http.request(method, format!("{}/v1/{path}", self.url()));
        self.token.iter().fold(request, |request, token| request.bearer_auth(token.expose_secret()))
    }

    pub(crate) fn in_project(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, path).query(&[("project", &self.project)])
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.json(self.request(Method::GET, path)).await
    }

    pub(crate) async fn job(&self, id: JobId) -> Result<Job, Error> {
        self.get(&format!("jobs/{id}")).await
    }

    /// With nothing to set it `against`, it is set beside its baseline.
    pub(crate) async fn compare(
        &self,
        id: JobId,
        against: Option<JobId>,
    ) -> Result<Comparison, Error> {
        let request = self.request(Method::GET, &format!("jobs/{id}/compare"));
        self.json(request.query(&[("against", against)])).await
    }

    /// A job or a sweep.
    pub(crate) async fn look_up(&self, id: JobId) -> Result<Found, Error> {
        self.get(&format!("jobs/{id}")).await
    }

    /// Follows a list of jobs from page to page, until `keep` has taken `limit` of them.
    pub(crate) async fn list<T>(
        &self,
        request: impl Fn() -> RequestBuilder,
        limit: usize,
        keep: fn(Job) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let (mut kept, mut cursor) = (Vec::new(), None);
        while kept.len() < limit {
            let request = request().query(&[("limit", PAGE.min(limit - kept.len()))]);
            let page: JobPage = self.json(request.query(&[("cursor", cursor)])).await?;
            kept.extend(page.jobs.into_iter().filter_map(keep));
            let Some(next) = page.next else { break };
            cursor = Some(next);
        }
        Ok(kept)
    }

    pub(crate) async fn cancel(&self, id: JobId) -> Result<Found, Error> {
        self.json(self.request(Method::POST, &format!("jobs/{id}/cancel"))).await
    }

    pub(crate) async fn validate(&self, spec: &JobSpec) -> Result<Resolved, Error> {
        self.json(self.in_project(Method::POST, "validate").json(spec)).await
    }

    /// Gives the jobs, and whether any is new. A refusal's `line` is `2n + 1` for spec `n`, if there
    /// are several.
    pub(crate) async fn submit(
        &self,
        specs: impl Iterator<Item = &JobSpec>,
        lease: Option<stoker_common::Duration>,
    ) -> Result<(Submitted, bool), Error> {
        let body = joined(specs.flat_map(serde_json::to_string), "\n---\n");
        let request =
            || self.in_project(Method::POST, "jobs").query(&[("lease", lease)]).body(body.clone());
        self.create(request).await
    }

    /// A dispatcher with no `public_url` leaves its own address out of a link.
    pub(crate) fn whole(&self, Link { url, .. }: &Link) -> String {
        if url.starts_with('/') { format!("{}{url}", self.url()) } else { url.clone() }
    }

    /// Renews the leases of those jobs that have one, for ever. A renewal that fails is not
    /// mentioned, because whatever follows the jobs will have noticed.
    pub(crate) async fn keep_leases(&self, jobs: &[Job]) -> Infallible {
        let leases: BTreeMap<_, _> =
            jobs.iter().filter_map(|job| Some((job.whole(), job.lease?))).collect();
        let keep = async |(id, lease): (JobId, stoker_common::Duration)| {
            let interval = lease.to_std() / RENEWALS_PER_LEASE;
            loop {
                let request = self.request(Method::POST, &format!("jobs/{id}/lease"));
                let _ = tokio::join!(
                    self.send(request.timeout(interval)),
                    tokio::time::sleep(interval)
                );
            }
        };
        futures::future::join_all(leases.into_iter().map(keep)).await;
        std::future::pending().await
    }

    pub(crate) async fn retry(
        &self,
        id: JobId,
        changes: Option<&JobSpec>,
        resume: bool,
    ) -> Result<Vec<Job>, Error> {
        let request = || {
            let request = self.request(Method::POST, &format!("jobs/{id}/retry"));
            changes.iter().fold(request.query(&[("resume", resume.then_some(true))]), |it, body| {
                it.json(body)
            })
        };
        Ok(self.create::<Submitted>(request).await?.0.jobs)
    }

    pub(crate) async fn announce(&self, request: &WarmRequest) -> Result<Firing, Error> {
        Ok(self.create(|| self.in_project(Method::POST, "warm").json(request)).await?.0)
    }

    /// Repeats the request under one idempotency key, so that a lost reply makes nothing twice.
    async fn create<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<(T, bool), Error> {
        let mut key = [0; 16];
        SystemRandom::new().fill(&mut key).expect("the system has a source of randomness");
        self.with_retries(async || {
            let response =
                self.send(request().header(IDEMPOTENCY_HEADER, hex::encode(key))).await?;
            let is_new = response.status() == StatusCode::CREATED;
            Ok((self.read(response).await?, is_new))
        })
        .await
    }

    /// Streams a log from its start, and picks up at the same byte if the connection drops.
    pub(crate) async fn log(
        &self,
        id: JobId,
        (attempt, rank): (Option<u32>, u32),
        follow: bool,
        mut write: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let (mut offset, mut fruitless) = (0, 0);
        loop {
            let request = || {
                self.request(
                    Method::GET,
                    &format!("jobs/{id}/logs?offset={offset}&follow={follow}&contiguous"),
                )
                .query(&[("attempt", attempt), ("rank", Some(rank).filter(|&it| it > 0))])
            };
            let mut response = self.with_retries(|| self.send(request())).await?;
            let start = response.headers().get(LOG_OFFSET_HEADER);
            let start = start.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(offset);
            if start > offset {
                let are_lost = response.headers().contains_key(LOG_LOST_HEADER);
                write(log_gap_note(start - offset, are_lost).as_bytes())?;
                fruitless = 0;
            }
            offset = start;
            let opened = Instant::now();
            loop {
                match response.chunk().await {
                    Ok(Some(bytes)) => {
                        write(&bytes)?;
                        (offset, fruitless) = (offset + bytes.len() as u64, 0);
                    }
                    Ok(None) => return Ok(()),
                    Err(error) if fruitless == MAX_FRUITLESS => {
                        return Err(self.failure(&error).into());
                    }
                    Err(_) => {
                        // A quiet log's connection times out in due course. One cut off at once is
                        // a fault.
                        fruitless = if opened.elapsed() < RETRY { fruitless + 1 } else { 0 };
                        break tokio::time::sleep(RETRY).await;
                    }
                }
            }
        }
    }

    /// Tries `call` until the dispatcher is back, if it has been there at all.
    pub(crate) async fn with_retries<T, F: Future<Output = Result<T, Error>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T, Error> {
        let backoff = ExponentialBuilder::new().with_min_delay(RETRY).with_max_delay(10 * RETRY);
        let backoff = backoff.with_factor(1.25).with_jitter().without_max_times();
        let started = Instant::now();
        let is_transient = |error: &Error| match error {
            _ if started.elapsed() > TIMEOUT => false,
            Error::Unreachable(..) | Error::Interrupted(..) => {
                self.was_there.load(Ordering::Relaxed)
            }
            _ => error.is_transient(),
        };
        let warn = |error: &Error, _| {
            if !error.is_rate_limited() && !self.is_away.swap(true, Ordering::Relaxed) {
                say(format_args!(
                    "lost touch with the dispatcher at {}; jobs carry on, and this will reconnect",
                    self.url()
                ));
            }
        };
        let outcome = call.retry(backoff).when(is_transient).notify(warn).await;
        self.is_away.store(false, Ordering::Relaxed);
        outcome
    }

    pub(crate) async fn json<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<T, Error> {
        let copy = request.try_clone().and_then(|it| it.build().ok());
        let only_looks = copy.is_some_and(|it| {
            let is_a_trial =
                matches!(it.url().path().rsplit('/').next(), Some("validate" | "preview"));
            it.method().is_safe() || (is_a_trial && it.method() == Method::POST)
        });
        let started = Instant::now();
        while let Some(copy) = request.try_clone().filter(|_| started.elapsed() < TAKEOVER) {
            match self.send(copy).await {
                Err(error) if error.is_rate_limited() || only_looks && error.is_transient() => {}
                outcome => return self.read(outcome?).await,
            }
            tokio::time::sleep(RETRY).await;
        }
        self.read(self.send(request).await?).await
    }

    /// Gives whatever the dispatcher that leads answers, even a refusal.
    pub(crate) async fn exchange(&self, request: RequestBuilder) -> Result<Response, Error> {
        self.addresses.send(request).await.map_err(|error| self.failure(&error))
    }

    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = self.exchange(request).await?;
        let status = response.status();
        if status.is_server_error() {
            self.addresses.doubt();
        }
        if status.is_success() {
            self.was_there.store(true, Ordering::Relaxed);
            return Ok(response);
        }
        Err(match self.read::<Problem>(response).await {
            Ok(problem) => Error::Refused(problem.refusal),
            // A proxy in front of a dispatcher that is restarting.
            Err(_) if status.is_server_error() => {
                Error::Interrupted(self.url(), status.to_string())
            }
            Err(_) => Error::NotStoker(self.url(), status.to_string()),
        })
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        let body = response.bytes().await.map_err(|error| self.failure(&error))?;
        serde_json::from_slice(&body)
            .map_err(|error| Error::NotStoker(self.url(), error.to_string()))
    }

    pub(crate) fn failure(&self, error: &reqwest::Error) -> Error {
        self.addresses.doubt();
        let cause = root_cause(error);
        if let Some(rustls::Error::InvalidCertificate(fault)) = cause.downcast_ref() {
            Error::Untrusted(self.url(), fault.clone())
        } else if cause.downcast_ref().is_some_and(hyper::Error::is_parse) {
            let why = "it is not plain HTTP; if it serves TLS, write its address with https://";
            Error::NotStoker(self.url(), why.to_owned())
        } else if error.is_connect() || error.is_builder() {
            Error::Unreachable(self.url(), cause.to_string())
        } else {
            Error::Interrupted(self.url(), cause.to_string())
        }
    }
}

/// An `io::Error` leaves the error that it wraps out of its chain of sources.
fn root_cause<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    match error.downcast_ref().and_then(std::io::Error::get_ref) {
        Some(wrapped) => root_cause(wrapped),
        None => error.source().map_or(error, root_cause),
    }
}
