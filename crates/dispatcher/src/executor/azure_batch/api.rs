//! Calls to Azure Batch: signing in, paging, and what an error means.

use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode, Url};
use ring::hmac;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use stoker_common::config::{AzureBatch, Entra};
use stoker_common::document::Invalid;
use stoker_planner::{Fault, FaultKind};

use super::model::Trouble;
use crate::clients::rest::{self, Failure, MOST_PAGES, Reply, Rest};
use crate::executor::PoolContext;
use crate::util::messages::excerpt;
use crate::util::secrets::reveal;

const VERSION: &str = "2026-10-01";
/// The doubled slash is Azure's own.
const SCOPE: &str = "https://batch.core.windows.net//.default";
const SIGNED_HEADERS: [&str; 11] = [
    "content-encoding",
    "content-language",
    "content-length",
    "content-md5",
    "content-type",
    "date",
    "if-modified-since",
    "if-match",
    "if-none-match",
    "if-unmodified-since",
    "range",
];
const TAIL: u64 = 2048;

pub(crate) struct Api {
    rest: Rest,
    base: Url,
    login: Login,
    /// The setting that has the login.
    field: String,
    /// The Batch pool's id.
    pub(crate) pool: String,
}

enum Login {
    Key(String, hmac::Key),
    Entra(Entra),
}

#[derive(Deserialize)]
struct Page<T> {
    #[serde(default = "Vec::new")]
    value: Vec<T>,
    #[serde(rename = "odata.nextLink")]
    next: Option<String>,
}

impl Api {
    pub(crate) fn new(pool: &PoolContext, settings: &AzureBatch) -> Result<Self, Invalid> {
        let unusable = |why: String| Invalid::new(pool.field("url"), why);
        let base = Url::parse(&format!("{}/", settings.url.trim_end_matches('/')));
        let base = base.map_err(|error| unusable(format!("is not a URL: {error}")))?;
        let field = pool.field(if settings.key.is_some() { "key" } else { "entra" });
        let login = match (&settings.key, &settings.entra) {
            (Some(source), _) => {
                let key = BASE64_STANDARD.decode(reveal(&field, source)?.expose_secret());
                let wrong = "is not a Batch account's key; give the key alone, which is base64";
                let key =
                    key.ok().filter(|it| !it.is_empty()).ok_or(Invalid::new(&field, wrong))?;
                let first_label = base.host_str().and_then(|host| host.split('.').next());
                let account = settings.account.as_deref().or(first_label).unwrap_or_default();
                Login::Key(account.to_owned(), hmac::Key::new(hmac::HMAC_SHA256, &key))
            }
            (_, Some(entra)) => entra_form(&field, entra).map(|_| Login::Entra(entra.clone()))?,
            _ => return Err(Invalid::new(field, "is missing")),
        };
        let pool = settings.pool.clone().unwrap_or_else(|| pool.name.to_string());
        Ok(Self { rest: Rest::new("Azure Batch").map_err(unusable)?, base, login, field, pool })
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().iter_mut().for_each(|it| _ = it.pop_if_empty().extend(path));
        url.query_pairs_mut().append_pair("api-version", VERSION);
        url
    }

    /// `None` if there is no such thing.
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>, Fault> {
        let reply = unless_missing(self.call(Method::GET, self.url(path), None, None).await)?;
        reply.map(|reply| self.rest.read(&reply.text)).transpose()
    }

    /// Every page of a list. `None` if what would have it does not exist.
    pub(crate) async fn all<T: DeserializeOwned>(
        &self,
        path: &[&str],
    ) -> Result<Option<Vec<T>>, Fault> {
        let (mut items, mut url) = (Vec::new(), self.url(path));
        for _ in 0..MOST_PAGES {
            let reply = unless_missing(self.call(Method::GET, url, None, None).await)?;
            let Some(reply) = reply else { return Ok(None) };
            let Page { value, next } = self.rest.read(&reply.text)?;
            items.extend(value);
            let Some(next) = next else { return Ok(Some(items)) };
            // The login goes nowhere else.
            let next = Url::parse(&next).ok().filter(|it| it.origin() == self.base.origin());
            url = next.ok_or_else(|| self.rest.unreadable("its next page is on another host"))?;
        }
        Err(self.rest.unreadable("its list has no end"))
    }

    pub(crate) async fn post(&self, path: &[&str], body: Option<Value>) -> Result<(), Failure> {
        self.call(Method::POST, self.url(path), body, None).await.map(drop)
    }

    pub(super) async fn delete(&self, path: &[&str]) -> Result<(), Fault> {
        unless_missing(self.call(Method::DELETE, self.url(path), None, None).await).map(drop)
    }

    /// The end of a file on a node, or nothing if that cannot be had.
    pub(super) async fn tail(&self, path: &[&str]) -> String {
        let reading = async {
            let head = self.call(Method::HEAD, self.url(path), None, None).await.ok()?;
            let size: u64 = head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()?;
            let range = format!("bytes={}-{}", size.saturating_sub(TAIL), size.checked_sub(1)?);
            self.call(Method::GET, self.url(path), None, Some(range)).await.ok()
        };
        reading.await.map(|reply| reply.text).unwrap_or_default()
    }

    async fn call(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
        range: Option<String>,
    ) -> Result<Reply, Failure> {
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let mut headers = headers(&method, &body, SystemTime::now());
        if let Some(range) = range.and_then(|it| it.parse().ok()) {
            headers.insert("ocp-range", range);
        }
        let proof = match &self.login {
            Login::Key(account, key) => sign((account, key), &method, &url, &headers),
            Login::Entra(entra) => {
                let host = entra.url.as_deref().unwrap_or("https://login.microsoftonline.com");
                let host = host.trim_end_matches('/');
                let url = format!("{host}/{}/oauth2/v2.0/token", entra.tenant_id);
                let form = || {
                    let form = entra_form(&self.field, entra);
                    form.map_err(|invalid| FaultKind::Refused.because(invalid.to_string()))
                };
                let token = self.rest.bearer((&url, &self.field), form).await?;
                format!("Bearer {}", token.expose_secret())
            }
        };
        let request = self.rest.client.request(method, url).headers(headers).body(body);
        let reply = self.rest.send(request.header(AUTHORIZATION, proof)).await?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let trouble: Trouble = serde_json::from_str(&reply.text).unwrap_or_default();
        let said =
            if trouble.code.is_empty() { excerpt(Some(&reply.text)) } else { trouble.words() };
        let mut message = format!("Azure Batch answered {}: {said}", reply.status);
        let is_shortage = trouble.code.contains("Quota");
        if matches!(reply.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) && !is_shortage
        {
            self.rest.forget_bearer().await;
            message += &format!("; check `{}`", self.field);
        }
        let kind = match reply.status {
            _ if is_shortage => FaultKind::Shortage,
            // A new token may do.
            StatusCode::UNAUTHORIZED => FaultKind::Transient,
            status => rest::kind_of(status),
        };
        Err(Failure { code: trouble.code, fault: kind.because(message) })
    }
}

/// Only Batch's own word counts, and a proxy's 404 does not.
fn unless_missing(outcome: Result<Reply, Failure>) -> Result<Option<Reply>, Fault> {
    match outcome {
        Err(failure) if failure.code.ends_with("NotFound") => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn entra_form(field: &str, entra: &Entra) -> Result<Vec<(&'static str, String)>, Invalid> {
    let mut form = vec![
        ("grant_type", "client_credentials".to_owned()),
        ("scope", SCOPE.to_owned()),
        ("client_id", entra.client_id.clone()),
    ];
    if let Some(source) = &entra.client_secret {
        let secret = reveal(&format!("{field}.client_secret"), source)?;
        form.push(("client_secret", secret.expose_secret().to_owned()));
    }
    if let Some(source) = &entra.federated_token {
        let token = reveal(&format!("{field}.federated_token"), source)?;
        let kind = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
        form.push(("client_assertion_type", kind.to_owned()));
        form.push(("client_assertion", token.expose_secret().to_owned()));
    }
    Ok(form)
}

fn headers(method: &Method, body: &str, now: SystemTime) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Ok(date) = httpdate::fmt_http_date(now).parse() {
        headers.insert("ocp-date", date);
    }
    if !matches!(*method, Method::GET | Method::HEAD) {
        headers.insert(CONTENT_LENGTH, body.len().into());
    }
    if *method == Method::POST {
        let json = HeaderValue::from_static("application/json; odata=minimalmetadata");
        headers.insert(CONTENT_TYPE, json);
    }
    headers
}

fn sign(
    (account, key): (&str, &hmac::Key),
    method: &Method,
    url: &Url,
    headers: &HeaderMap,
) -> String {
    let value = |name: &str| headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let own = headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("ocp-"));
    let own: BTreeMap<_, _> = own.map(|name| (name, value(name))).collect();
    let query: BTreeMap<_, _> = url.query_pairs().filter(|(_, value)| !value.is_empty()).collect();
    let mut lines = vec![method.to_string()];
    lines.extend(SIGNED_HEADERS.map(|name| value(name).to_owned()));
    lines.extend(own.iter().map(|(name, value)| format!("{name}:{value}")));
    lines.push(format!("/{account}{}", url.path()));
    lines.extend(query.iter().map(|(name, value)| format!("{name}:{value}")));
    let signature = hmac::sign(key, lines.join("\n").as_bytes());
    format!("SharedKey {account}:{}", BASE64_STANDARD.encode(signature))
}
