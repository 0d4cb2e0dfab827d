//! What calls to any cloud's API have in common: a deadline, patience with rate limits, and OAuth.

use std::fmt::Display;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, StatusCode, redirect};
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use serde_json::Value;
use stoker_planner::{Fault, FaultKind};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::util::messages::{excerpt, root_cause};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const RATE_LIMIT_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_times(3).with_jitter();
const LONGEST_RATE_LIMIT_PAUSE: Duration = Duration::from_secs(120);
/// No list is read for longer than this.
pub(crate) const MOST_PAGES: u32 = 100;

pub(crate) struct Rest {
    pub(crate) client: Client,
    /// Whom messages name.
    vendor: &'static str,
    token: Mutex<Option<(SecretString, Instant)>>,
}

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

/// A fault, with a word for it if the cloud has said what became of the call, such as `NOT_FOUND`.
pub(crate) struct Failure {
    pub(crate) code: String,
    pub(crate) fault: Fault,
}

impl Failure {
    /// Otherwise it is not known what has been done.
    pub(crate) fn is_certain(&self) -> bool {
        !self.code.is_empty()
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { code: String::new(), fault }
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        failure.fault
    }
}

impl Rest {
    pub(crate) fn new(vendor: &'static str) -> Result<Self, String> {
        let client = Client::builder()
            .user_agent(concat!("stoker/", env!("CARGO_PKG_VERSION")))
            // A redirect would take the credentials with it.
            .redirect(redirect::Policy::none())
            .timeout(CALL_TIMEOUT)
            .build()
            .map_err(|error| format!("cannot be used: {}", root_cause(&error)))?;
        Ok(Self { client, vendor, token: Mutex::default() })
    }

    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Reply, Fault> {
        let unreachable = |error: reqwest::Error| {
            let message = format!("cannot reach {}: {}", self.vendor, root_cause(&error));
            FaultKind::Transient.because(message)
        };
        let (mut request, mut pauses) = (request, RATE_LIMIT_BACKOFF.build());
        loop {
            let again = request.try_clone().zip(pauses.next());
            let response = request.send().await.map_err(unreachable)?;
            let (status, headers) = (response.status(), response.headers().clone());
            let Some((again, pause)) = again.filter(|_| status == StatusCode::TOO_MANY_REQUESTS)
            else {
                let text = response.text().await.map_err(unreachable)?;
                return Ok(Reply { status, headers, text });
            };
            let asked = headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
            let pause = asked.map_or(pause, Duration::from_secs);
            tokio::time::sleep(pause.min(LONGEST_RATE_LIMIT_PAUSE)).await;
            request = again;
        }
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, text: &str) -> Result<T, Fault> {
        serde_json::from_str(text).map_err(|error| self.unreadable(error))
    }

    pub(crate) fn unreadable(&self, why: impl Display) -> Fault {
        FaultKind::Transient.because(format!("cannot read {}'s answer: {why}", self.vendor))
    }

    /// An access token from `url`, which is kept for half its life. The last of the `form` is the
    /// secret, and `field` is the setting to blame.
    pub(crate) async fn bearer(
        &self,
        (url, field): (&str, &str),
        form: impl FnOnce() -> Result<Vec<(&'static str, String)>, Fault>,
    ) -> Result<SecretString, Fault> {
        let mut kept = self.token.lock().await;
        if let Some((token, _)) = kept.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(token.clone());
        }
        let form = form()?;
        let Reply { status, text, .. } = self.send(self.client.post(url).form(&form)).await?;
        let body: Value = serde_json::from_str(&text).unwrap_or_default();
        let Some(token) = body["access_token"].as_str().filter(|_| status.is_success()) else {
            let why = body["error_description"].as_str().or(body["error"].as_str());
            let why =
                form.last().zip(why).map(|((_, secret), why)| why.replace(secret, "[secret]"));
            return Err(kind_of(status).because(format!(
                "cannot sign in to {} ({status}): {}; check `{field}`",
                self.vendor,
                excerpt(why.as_deref())
            )));
        };
        let life = Duration::from_secs(body["expires_in"].as_u64().unwrap_or(600).min(86_400));
        Ok(kept.insert((token.into(), Instant::now() + life / 2)).0.clone())
    }

    /// For when the token has been refused.
    pub(crate) async fn forget_bearer(&self) {
        *self.token.lock().await = None;
    }
}

/// What a failure calls for, if its status is all that there is to go by.
pub(crate) fn kind_of(status: StatusCode) -> FaultKind {
    match status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429) {
        true => FaultKind::Transient,
        false => FaultKind::Refused,
    }
}
