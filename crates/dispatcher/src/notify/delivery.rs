//! Sends a project's notices, signed as Standard Webhooks are.

use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reqwest::{StatusCode, Url, header};
use ring::hmac;
use secrecy::ExposeSecret;
use serde_json::json;
use stoker_common::api::Refusal;
use stoker_common::config::{Notify, NotifyFormat, SecretSource};
use stoker_common::document::Invalid;
use stoker_common::{Duration, Project, Timestamp};
use tokio::sync::{OnceCell, watch};

use super::Notifier;
use crate::clients::rest::Rest;
use crate::store::{Commit, Notice};
use crate::util::messages::root_cause;
use crate::util::secrets::reveal;

/// A notice that is older than this is no longer sent.
const PATIENCE: Duration = Duration::minutes(24 * 60);
const LONGEST_PAUSE: Duration = Duration::minutes(5);
/// These are about one notice, which would hold up the rest for nothing.
const FINAL: [StatusCode; 3] =
    [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];

pub(super) struct Receiver {
    url: Url,
    key: Option<hmac::Key>,
}

impl Receiver {
    /// It is read anew for each try, so a rotated file needs no restart.
    pub(super) fn read(project: &Project, settings: &Notify) -> Result<Self, Invalid> {
        let [url_field, key_field] =
            ["url", "secret"].map(|it| format!("projects.{project}.notify.{it}"));
        let url = Url::parse(reveal(&url_field, &settings.url)?.expose_secret()).ok();
        let url = url.filter(|it| matches!(it.scheme(), "https" | "http"));
        let key = |source: &SecretSource| {
            let text = reveal(&key_field, source)?;
            let bytes =
                text.expose_secret().strip_prefix("whsec_").and_then(|it| BASE64.decode(it).ok());
            let fix = "must be `whsec_` and 24 or more bytes in base64, as from `echo whsec_$(openssl rand -base64 32)`";
            let bytes =
                bytes.filter(|it| it.len() >= 24).ok_or_else(|| Invalid::new(&key_field, fix))?;
            Ok::<_, Invalid>(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        };
        Ok(Self {
            url: url.ok_or_else(|| {
                Invalid::new(
                    &url_field,
                    "must hold an address that starts with `https://` or `http://`",
                )
            })?,
            key: settings.secret.as_ref().map(key).transpose()?,
        })
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

impl Notifier {
    pub(super) async fn deliver(
        &self,
        project: &Project,
        settings: &Notify,
        mut news: watch::Receiver<()>,
    ) -> Result<(), Refusal> {
        let (rest, mut failures) = (OnceCell::new(), 0);
        loop {
            let own = project.clone();
            let Some(notice) = self.store.read(move |store| store.oldest_notice(&own)).await?
            else {
                let _ = news.changed().await;
                continue;
            };
            let outcome = match now().since(notice.at) < PATIENCE {
                true => self.send(&rest, settings, &notice).await,
                false => Err((format!("it could not be delivered in {PATIENCE}"), true)),
            };
            match outcome {
                Ok(()) => {}
                Err((why, true)) => {
                    tracing::warn!(%project, "its webhook is not told {}: {why}", notice.id)
                }
                Err((why, false)) => {
                    let pause = Duration::seconds(1).doubled(failures, LONGEST_PAUSE);
                    tracing::warn!(%project, "cannot notify: {why}; trying again in {pause}");
                    failures += 1;
                    tokio::time::sleep(pause.to_std()).await;
                    continue;
                }
            }
            let mut commit = Commit::default();
            commit.remove_notice(&notice);
            self.engine.write(commit).await?;
            failures = 0;
        }
    }

    /// An error says why, and whether it is of no use to try again.
    async fn send(
        &self,
        rest: &OnceCell<Rest>,
        settings: &Notify,
        notice: &Notice,
    ) -> Result<(), (String, bool)> {
        let Receiver { url, key } =
            Receiver::read(&notice.project, settings).map_err(|it| (it.to_string(), false))?;
        let rest = rest.get_or_try_init(async || Rest::new("its webhook")).await;
        let rest = rest.map_err(|why| (why, false))?;
        let (body, seconds) = (self.body(settings.format, notice), now().millis() / 1000);
        let mut request = rest.client.post(url).header(header::CONTENT_TYPE, "application/json");
        request = request.header("webhook-id", &notice.id).header("webhook-timestamp", seconds);
        if let Some(key) = key {
            let signature = hmac::sign(&key, format!("{}.{seconds}.{body}", notice.id).as_bytes());
            request =
                request.header("webhook-signature", format!("v1,{}", BASE64.encode(signature)));
        }
        // The answer's body is not read, and the error's own words would have the address in them.
        let unreachable =
            |error| (format!("cannot reach its webhook: {}", root_cause(&error)), false);
        match request.body(body).send().await.map_err(unreachable)?.status() {
            status if status.is_success() => Ok(()),
            status => Err((format!("its webhook answers {status}"), FINAL.contains(&status))),
        }
    }

    fn body(&self, format: NotifyFormat, notice: &Notice) -> String {
        let subject = notice.subject.filter(|_| self.config.public_url.is_some());
        let link = subject.and_then(|id| self.links.make(None, Some(id))).map(|it| it.url);
        let Notice { r#type, at, text, data, .. } = notice;
        match format {
            NotifyFormat::Plain => {
                json!({"type": r#type, "timestamp": at, "text": text, "link": link, "data": data})
            }
            NotifyFormat::Slack => {
                // Otherwise a job's name or message could mention everyone, or pass for a link.
                let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                let link = link.map(|it| format!("\n{it}")).unwrap_or_default();
                json!({"text": text + &link, "mrkdwn": false, "unfurl_links": false})
            }
        }
        .to_string()
    }
}
