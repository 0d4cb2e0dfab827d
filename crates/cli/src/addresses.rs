//! The addresses of a dispatcher, and which of them to call.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::select_ok;
use reqwest::{Certificate, RequestBuilder, Response, Url};
use stoker_common::document::Invalid;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the event stream's keep-alive. A quiet log is simply asked for again.
const READ_TIMEOUT: Duration = Duration::from_secs(45);
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);

pub(crate) struct Addresses {
    pub(crate) http: reqwest::Client,
    /// Never empty.
    urls: Vec<String>,
    current: AtomicUsize,
    /// The current one has not failed since it was chosen.
    is_good: AtomicBool,
}

impl Addresses {
    /// `urls` has commas between them.
    pub(crate) fn new(urls: &str, ca: Option<&Path>) -> anyhow::Result<Self> {
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.username().is_empty()
                && url.password().is_none()
        };
        let parsed = urls.split(',').map(|url| Url::parse(url.trim()).ok().filter(is_plain));
        let parsed = parsed.collect::<Option<Vec<_>>>().ok_or_else(|| {
            Invalid::new(
                "--url or STOKER_URL",
                "write it like `http://HOST:7117` or `https://HOST`, with no password",
            )
        })?;
        let mut http =
            reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
        if parsed.iter().all(|url| url.scheme() == "http") {
            // Loading the system's roots takes time, and fails in an image that has none.
            http = http.tls_certs_only([]);
        } else if let Some(path) = ca {
            http = http.tls_certs_only(authorities(path)?);
        }
        let is_here =
            |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if parsed.iter().all(is_here) {
            http = http.no_proxy();
        }
        Ok(Self {
            http: http.build().context("cannot set up HTTP")?,
            urls: parsed.iter().map(|url| url.as_str().trim_end_matches('/').to_owned()).collect(),
            current: 0.into(),
            is_good: false.into(),
        })
    }

    pub(crate) fn current(&self) -> &str {
        &self.urls[self.current.load(Relaxed)]
    }

    /// The next request goes to whichever is ready.
    pub(crate) fn doubt(&self) {
        self.is_good.store(false, Relaxed);
    }

    /// Sends a request that was made for any of the addresses.
    pub(crate) async fn send(&self, request: RequestBuilder) -> reqwest::Result<Response> {
        if self.urls.len() == 1 {
            return request.send().await;
        }
        // They are asked at once, because one that is paused takes connections and says nothing.
        let probe = |(index, url)| {
            let answer = self.http.get(format!("{url}/readyz")).timeout(PROBE_TIMEOUT).send();
            answer.map(move |it| it?.error_for_status().map(|_| index)).boxed()
        };
        if !self.is_good.load(Relaxed)
            && let Ok((index, _)) = select_ok(self.urls.iter().enumerate().map(probe)).await
        {
            self.current.store(index, Relaxed);
            self.is_good.store(true, Relaxed);
        }
        let mut request = request.build()?;
        let rest = |url: &String| request.url().as_str().strip_prefix(&format!("{url}/v1/"));
        let moved = self.urls.iter().find_map(rest).map(|it| format!("{}/v1/{it}", self.current()));
        if let Some(url) = moved.and_then(|url| url.parse().ok()) {
            *request.url_mut() = url;
        }
        self.http.execute(request).await
    }
}

fn authorities(path: &Path) -> Result<Vec<Certificate>, Invalid> {
    let mistake = |why: &str| {
        Invalid::new("--ca-file or STOKER_CA_FILE", format!("{} {why}", path.display()))
    };
    let pem = std::fs::read(path).map_err(|error| mistake(&format!("cannot be read: {error}")))?;
    let found = Certificate::from_pem_bundle(&pem).ok().filter(|it| !it.is_empty());
    found.ok_or_else(|| mistake("has no certificate; give a PEM file"))
}
