//! Calls to GitLab. Each is one try with a deadline, and no error quotes a token or a URL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE, RETRY_AFTER};
use reqwest::multipart::{Form, Part};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde_json::{Value, json};
use stoker_common::document::Invalid;
use stoker_common::{Timestamp, config};

use crate::metrics::Metrics;
use crate::storage::Download;
use crate::util::messages::{excerpt, root_cause};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Far longer than GitLab holds a poll open, because a job that it has sent cannot be given back.
const POLL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60 * 60);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(160))
    .with_max_delay(Duration::from_secs(10))
    .without_max_times()
    .with_jitter();
const MOST_REDIRECTS: usize = 5;
/// GitLab fails a job that needs a feature that is not named here, and does not say which. So
/// those that Stoker refuses in its own words are named too.
const FEATURES: [&str; 20] = [
    "artifacts",
    "artifacts_exclude",
    "cache",
    "cancel_gracefully",
    "cancelable",
    "fallback_cache_keys",
    "image",
    "job_inputs",
    "masking",
    "multi_build_steps",
    "raw_variables",
    "refspecs",
    "return_exit_code",
    "trace_checksum",
    "trace_reset",
    "trace_size",
    "upload_multiple_artifacts",
    "upload_raw_artifacts",
    "variables",
    "vault_secrets",
];

/// All that calls about a job need.
pub(super) struct JobAuth {
    pub(super) id: u64,
    pub(super) token: String,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
    /// It may work later.
    #[error("{why}")]
    Passing { why: String, pause: Option<Duration> },
    /// GitLab takes nothing more about the job.
    #[error("GitLab has ended the job")]
    Gone { is_cancelled: bool },
    #[error("GitLab answered {0}{1}")]
    Refused(StatusCode, String),
}

impl CallError {
    pub(super) fn passing(why: impl ToString) -> Self {
        Self::Passing { why: why.to_string(), pause: None }
    }

    /// What GitLab has asked for, or else a time that grows with the number of `failures`.
    pub(super) fn pause(&self, failures: u32) -> Duration {
        match self {
            Self::Passing { pause: Some(pause), .. } => *pause,
            _ => BACKOFF.build().nth(failures.min(6) as usize).unwrap_or_default(),
        }
    }
}

/// Repeats `call` through passing trouble, until `patience` has run out.
pub(super) async fn patiently<T, F: Future<Output = Result<T, CallError>>>(
    patience: stoker_common::Duration,
    call: impl Fn() -> F,
) -> Result<T, CallError> {
    let deadline = Instant::now() + patience.to_std();
    let pause = |error: &CallError, own| match error {
        CallError::Passing { pause: asked, .. } if Instant::now() < deadline => asked.or(own),
        _ => None,
    };
    call.retry(BACKOFF).adjust(pause).await
}

/// What every answer about a running job says.
#[derive(Default)]
pub(super) struct JobStatus {
    pub(super) is_canceling: bool,
    /// How soon GitLab would like to hear again.
    pub(super) interval: Option<Duration>,
}

/// An archive or a report, and what GitLab is to make of it.
pub(super) struct Upload<'a> {
    pub(super) name: String,
    pub(super) r#type: &'a str,
    pub(super) format: &'a str,
    pub(super) expire_in: Option<String>,
}

pub(super) struct Client {
    http: reqwest::Client,
    base: String,
    /// Its API by each of its names. A job's token goes nowhere else.
    apis: Vec<Url>,
    system_id: String,
    metrics: Arc<Metrics>,
}

impl Client {
    pub(super) fn new(
        settings: &config::Gitlab,
        instance: &str,
        metrics: Arc<Metrics>,
    ) -> Result<Self, Invalid> {
        let builder = || {
            reqwest::Client::builder()
                .user_agent(concat!("stoker/", env!("CARGO_PKG_VERSION")))
                // A redirect would take the token with it.
                .redirect(redirect::Policy::none())
                .connect_timeout(CALL_TIMEOUT / 3)
                .timeout(CALL_TIMEOUT)
        };
        let http = builder().build().or_else(|error| match settings.url.starts_with("http:") {
            true => builder().tls_certs_only([]).build(),
            false => Err(error),
        });
        let http = http.map_err(|error| Invalid::new("gitlab.url", root_cause(&error)))?;
        let (base, system_id) = (settings.base().to_owned(), format!("r_{instance}"));
        let api = |base| Url::parse(&format!("{base}/api/v4/")).ok();
        let apis = [settings.base(), settings.external()].into_iter().filter_map(api).collect();
        Ok(Self { http, base, apis, system_id, metrics })
    }

    fn is_gitlab_s(&self, url: &Url) -> bool {
        self.apis.iter().any(|api| url.as_str().starts_with(api.as_str()))
    }

    fn api(&self, path: impl std::fmt::Display) -> String {
        format!("{}/api/v4/{path}", self.base)
    }

    fn as_a_runner(&self, path: &str, token: &str, last_update: Option<&str>) -> RequestBuilder {
        let features: serde_json::Map<_, _> =
            FEATURES.iter().map(|&it| (it.into(), true.into())).collect();
        let architecture = stoker_common::config::Arch::OWN;
        let info = json!({
            "name": "stoker",
            "version": env!("CARGO_PKG_VERSION"),
            "platform": "linux",
            "architecture": architecture,
            "executor": "kubernetes",
            "features": features,
        });
        let mut body = json!({"token": token, "system_id": self.system_id, "info": info});
        last_update.iter().for_each(|&it| body["last_update"] = it.into());
        self.http.post(self.api(path)).header("runner-token", token).json(&body)
    }

    /// Gives the token's expiry, if it has one. GitLab keeps the features that it first hears of for
    /// most of an hour.
    pub(super) async fn verify(&self, token: &str) -> Result<Option<Timestamp>, CallError> {
        let response = self.send("verify", self.as_a_runner("runners/verify", token, None)).await?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        let body = response.bytes().await.map_err(unreachable)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        Ok(body["token_expires_at"].as_str().and_then(|it| it.parse().ok()))
    }

    /// Gives a new token. The old one stops working, even if the answer is lost.
    pub(super) async fn reset(&self, token: &str) -> Result<String, CallError> {
        let request = self.as_a_runner("runners/reset_authentication_token", token, None);
        let response = self.send("reset", request.timeout(POLL_TIMEOUT)).await?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        let token = read(response).await?["token"].as_str().map(str::to_owned);
        token.ok_or_else(|| CallError::passing("GitLab's answer has no token"))
    }

    /// Gives a job, if there is one, and keeps `last_update` for the next poll.
    pub(super) async fn poll(
        &self,
        token: &str,
        last_update: &mut Option<String>,
    ) -> Result<Option<Value>, CallError> {
        let request = self.as_a_runner("jobs/request", token, last_update.as_deref());
        let response = self.send("request", request.timeout(POLL_TIMEOUT)).await?;
        let update = header(&response, "x-gitlab-last-update").map(str::to_owned);
        let job = match response.status() {
            StatusCode::CREATED => Some(read(response).await?),
            StatusCode::NO_CONTENT | StatusCode::CONFLICT => None,
            _ => return Err(refusal(response).await),
        };
        *last_update = update.or(last_update.take());
        Ok(job)
    }

    /// Offers the log from `offset` on, and gives how much of it GitLab then has.
    pub(super) async fn trace(
        &self,
        job: &JobAuth,
        offset: u64,
        bytes: Vec<u8>,
    ) -> Result<(u64, JobStatus), CallError> {
        let end = offset + bytes.len() as u64;
        let request = (self.http.patch(self.api(format_args!("jobs/{}/trace", job.id))))
            .header("job-token", &job.token)
            .header(CONTENT_TYPE, "text/plain")
            .header(CONTENT_RANGE, format!("{offset}-{}", end - 1));
        let response = self.send("trace", request.body(bytes)).await?;
        let word = word(&response)?;
        let stored =
            header(&response, RANGE.as_str()).and_then(|it| it.split_once('-')?.1.parse().ok());
        match (response.status(), stored) {
            (StatusCode::ACCEPTED, _) => Ok((end, word)),
            (StatusCode::RANGE_NOT_SATISFIABLE, Some(stored)) if stored != offset => {
                Ok((stored, word))
            }
            _ => Err(refusal(response).await),
        }
    }

    /// Sends a heartbeat or the result. The status is 200, 202 or 412.
    pub(super) async fn update(
        &self,
        job: &JobAuth,
        mut body: Value,
    ) -> Result<(StatusCode, JobStatus), CallError> {
        body["token"] = job.token.as_str().into();
        let request = self.http.put(self.api(format_args!("jobs/{}", job.id)));
        let response =
            self.send("update", request.header("job-token", &job.token).json(&body)).await?;
        let word = word(&response)?;
        match response.status() {
            it @ (StatusCode::OK | StatusCode::ACCEPTED | StatusCode::PRECONDITION_FAILED) => {
                Ok((it, word))
            }
            _ => Err(refusal(response).await),
        }
    }

    /// `open` is called again for each address that GitLab sends the upload on to.
    pub(super) async fn upload<F: Future<Output = Result<Download, CallError>>>(
        &self,
        job: &JobAuth,
        upload: &Upload<'_>,
        open: impl Fn() -> F,
    ) -> Result<(), CallError> {
        let kind = [("artifact_type", upload.r#type), ("artifact_format", upload.format)];
        let first = self.http.post(self.api(format_args!("jobs/{}/artifacts", job.id)));
        let mut request = first.query(&kind).query(&[("expire_in", &upload.expire_in)]);
        for _ in 0..MOST_REDIRECTS {
            let Download { size, parts } = open().await?;
            let file = Part::stream_with_length(Body::wrap_stream(parts), size)
                .file_name(upload.name.clone());
            let form =
                kind.iter().fold(Form::new(), |form, &(name, it)| form.text(name, it.to_owned()));
            let sending =
                request.header("job-token", &job.token).multipart(form.part("file", file));
            let response = self.send("upload", sending.timeout(TRANSFER_TIMEOUT)).await?;
            request = match (response.status(), location(&response)) {
                (StatusCode::CREATED, _) => return Ok(()),
                (StatusCode::TEMPORARY_REDIRECT, Some(url)) if self.is_gitlab_s(&url) => {
                    self.http.post(url)
                }
                (status @ StatusCode::TEMPORARY_REDIRECT, Some(_)) => {
                    let why =
                        ", to an address that is not under `gitlab.url` or `gitlab.external_url`";
                    return Err(CallError::Refused(status, why.to_owned()));
                }
                _ => return Err(refusal(response).await),
            };
        }
        Err(CallError::passing("GitLab keeps redirecting the upload"))
    }

    /// A job's artifacts. The token goes only to GitLab, and not to a bucket that it points to.
    pub(super) async fn download(&self, job: &JobAuth) -> Result<Response, CallError> {
        let first = self.http.get(self.api(format_args!("jobs/{}/artifacts", job.id)));
        let mut request = first.header("job-token", &job.token);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send("download", request.timeout(TRANSFER_TIMEOUT)).await?;
            request = match location(&response).filter(|_| response.status().is_redirection()) {
                Some(url) if self.is_gitlab_s(&url) => {
                    self.http.get(url).header("job-token", &job.token)
                }
                Some(url) => self.http.get(url),
                None if response.status() == StatusCode::OK => return Ok(response),
                None => return Err(refusal(response).await),
            };
        }
        Err(CallError::passing("GitLab keeps redirecting the download"))
    }

    /// Reads JSON from a path that starts with `/`. Whoever wants it is waiting.
    pub(super) async fn get(
        &self,
        call: &'static str,
        path: &str,
        token: Option<&str>,
    ) -> Result<Value, CallError> {
        let request = self.http.get(format!("{}{path}", self.base)).timeout(CALL_TIMEOUT / 6);
        let request =
            token.iter().fold(request, |request, &it| request.header("private-token", it));
        let response = self.send(call, request).await?;
        match response.status() {
            StatusCode::OK => read(response).await,
            _ => Err(refusal(response).await),
        }
    }

    /// A call to the API for people, with an access token.
    pub(super) async fn as_a_user(
        &self,
        token: &str,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Value, CallError> {
        let request = self.http.request(method, self.api(path)).header("private-token", token);
        let request = body.iter().fold(request.query(query), RequestBuilder::json);
        let response = self.send("comment", request).await?;
        if response.status().is_success() {
            read(response).await
        } else {
            Err(refusal(response).await)
        }
    }

    async fn send(
        &self,
        call: &'static str,
        request: RequestBuilder,
    ) -> Result<Response, CallError> {
        let sent = request.send().await;
        self.metrics.asked_gitlab(call, sent.as_ref().ok().map(|it| it.status().as_u16()));
        let response = sent.map_err(unreachable)?;
        let status = response.status();
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            let pause =
                seconds(&response, RETRY_AFTER.as_str()).map(|it| it.max(Duration::from_secs(1)));
            return Err(CallError::Passing { why: format!("GitLab answered {status}"), pause });
        }
        Ok(response)
    }
}

fn unreachable(error: reqwest::Error) -> CallError {
    CallError::passing(format_args!("cannot reach GitLab: {}", root_cause(&error.without_url())))
}

async fn read(response: Response) -> Result<Value, CallError> {
    let body = response.bytes().await.map_err(unreachable)?;
    serde_json::from_slice(&body).map_err(|_| CallError::passing("GitLab's answer is not JSON"))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn seconds(response: &Response, name: &str) -> Option<Duration> {
    Some(Duration::from_secs(header(response, name)?.parse().ok()?).min(LONGEST_PAUSE))
}

fn location(response: &Response) -> Option<Url> {
    response.url().join(header(response, LOCATION.as_str())?).ok()
}

fn word(response: &Response) -> Result<JobStatus, CallError> {
    let state = header(response, "job-status").unwrap_or_default();
    let gone = CallError::Gone { is_cancelled: state == "canceled" };
    // A proxy that has lost its way says 404 too, and that must not end hours of training.
    let is_gitlab_s = header(response, CONTENT_TYPE.as_str()).is_some_and(|it| it.contains("json"));
    match response.status() {
        StatusCode::NOT_FOUND if !is_gitlab_s => {
            Err(CallError::passing("something in front of GitLab answered 404"))
        }
        StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Err(gone),
        _ if ["canceled", "failed"].contains(&state) => Err(gone),
        _ => Ok(JobStatus {
            is_canceling: state == "canceling",
            interval: seconds(response, "x-gitlab-trace-update-interval"),
        }),
    }
}

async fn refusal(response: Response) -> CallError {
    let status = response.status();
    let body = read(response).await.unwrap_or_default();
    let said =
        body["message"].as_str().or(body["error"].as_str()).filter(|&it| it != status.to_string());
    let said = said.map(|it| format!(" ({})", excerpt(Some(it))));
    CallError::Refused(status, said.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    /// The URL of a server that gives every request the same answer.
    async fn answering(status: StatusCode, location: String) -> String {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = async move |_: bytes::Bytes| (status, [(LOCATION, location)]);
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        url
    }

    #[tokio::test]
    async fn an_upload_is_sent_on_only_to_one_of_gitlab_s_own_addresses() {
        stoker_worker::install_tls_provider();
        let other = answering(StatusCode::CREATED, String::new()).await;
        let url = answering(StatusCode::TEMPORARY_REDIRECT, format!("{other}/api/v4/moved")).await;
        let upload = async |settings| {
            let settings = serde_json::from_value(settings).unwrap();
            let client = Client::new(&settings, "", Metrics::new(&Default::default()).into());
            let job = JobAuth { id: 1, token: "token".into() };
            let zip =
                Upload { name: "a".into(), r#type: "archive", format: "zip", expire_in: None };
            let open = async || Ok(Download { size: 0, parts: futures::stream::empty().boxed() });
            client.unwrap().upload(&job, &zip, open).await
        };
        let refusal = upload(json!({"url": url})).await.unwrap_err().to_string();
        assert!(refusal.contains("not under `gitlab.url`"), "{refusal}");
        upload(json!({"url": url, "external_url": other})).await.unwrap();
    }
}
