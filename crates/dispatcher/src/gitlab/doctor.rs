//! Whether GitLab knows each runner and the token for comments, and whether ID tokens can be checked.

use std::path::Path;
use std::sync::Arc;

use reqwest::StatusCode;
use secrecy::{ExposeSecret, SecretString};
use stoker_common::config::{Config, Runner};
use stoker_common::{KindName, Timestamp};

use super::client::{CallError, Client};
use super::{check_secrets, git, poller, token};
use crate::metrics::{self, Metrics};
use crate::store::URL_FILE;
use crate::util::doctor::{self, Check, Finding};
use crate::util::secrets::reveal;
use crate::util::tls;

const CHECK: Check = Check("gitlab");
const COMMENT_TOKEN: &str = "gitlab.comment_token";

pub(crate) async fn examine(
    config: &Config,
    data_dir: &Path,
    admin: Option<SecretString>,
) -> Vec<Finding> {
    let Some(settings) = &config.gitlab else { return Vec::new() };
    let client = check_secrets(settings)
        .and_then(|()| Client::new(settings, "stokerdoctor", Arc::new(Metrics::new(config))));
    let (client, mut findings) = match client {
        Ok(client) => (client, Vec::new()),
        Err(invalid) => return vec![CHECK.invalid(invalid)],
    };
    if !settings.runners.is_empty() {
        findings.extend(git::check().await.err().map(|invalid| CHECK.invalid(invalid)));
        if !git::is_installed("git-lfs").await {
            findings
                .push(CHECK.warning("jobs' Git LFS files cannot be fetched", "install git-lfs"));
        }
        let metrics = scrape(config, data_dir, admin).await;
        for (kind, runner) in &settings.runners {
            findings.extend(examine_runner(&client, kind, runner, &metrics).await);
        }
    }
    if !settings.rules.is_empty() {
        findings.push(match client.get("keys", "/oauth/discovery/keys", None).await {
            _ if settings.audience.is_none() && config.public_url.is_none() => CHECK.warning(
                "ID tokens cannot be checked, so the components will not work",
                "set `public_url`",
            ),
            Ok(_) => CHECK.ok("its keys for ID tokens can be read"),
            Err(error) => {
                CHECK.failed(format_args!("cannot read its keys: {error}"), "check `gitlab.url`")
            }
        });
    }
    if let Some(Ok(token)) = settings.comment_token.as_ref().map(|it| reveal(COMMENT_TOKEN, it)) {
        let fix = format!("put an access token with the scope `api` in `{COMMENT_TOKEN}`");
        findings.push(
            match client.get("comment", "/api/v4/user", Some(token.expose_secret())).await {
                Ok(_) => CHECK.ok("it knows the token for comments"),
                Err(error) => CHECK.failed(format_args!("cannot sign in to comment: {error}"), fix),
            },
        );
    }
    findings
}

/// The metrics of the dispatchers that answer. Only they hold a token that has been renewed.
async fn scrape(config: &Config, data_dir: &Path, admin: Option<SecretString>) -> String {
    let own = std::fs::read_to_string(data_dir.join(URL_FILE)).ok();
    let ca = tls::authority(config).unwrap_or_default();
    let token = metrics::token(config).unwrap_or_default().or(admin);
    let read = async |url: &str| {
        doctor::get(&format!("{}/metrics", url.trim()), ca.as_deref(), token.clone()).await
    };
    let pages = futures::future::join_all(config.worker_urls().chain(own.as_deref()).map(read));
    pages.await.into_iter().flatten().collect()
}

async fn examine_runner(
    client: &Client,
    kind: &KindName,
    runner: &Runner,
    metrics: &str,
) -> Vec<Finding> {
    let (field, fix) = (token::field(kind), "put a new token from GitLab there");
    let Ok(given) = reveal(&field, &runner.token) else { return Vec::new() };
    let gauge = |series: &str| doctor::gauge(metrics, series);
    let is = |name, value| gauge(&format!("gitlab_{name}{{kind=\"{kind}\"}}")) == Some(value);
    let mut end = gauge(&format!("credential_expiry_timestamp_seconds{{credential=\"{field}\"}}"))
        .map(|seconds: u64| Timestamp::from_millis(seconds * 1000));
    let answer = client.verify(given.expose_secret()).await;
    let is_refused = matches!(answer, Err(CallError::Refused(StatusCode::FORBIDDEN, _)));
    let finding = match answer {
        Ok(expiry) => {
            end = expiry.filter(|_| !runner.renew || end.is_some());
            CHECK.ok(format_args!("it knows the runner of {kind}"))
        }
        _ if is_refused && is("token_renewed", 1) && is("polling_failing", 0) => {
            CHECK.ok(format_args!(
                "it knows the runner of {kind}, by a token that the dispatcher has renewed"
            ))
        }
        _ if is_refused && gauge("leader") == Some(0) => CHECK.skipped(
            format_args!("it refuses `{field}`, which the leader may have renewed"),
            "run this beside the leader",
        ),
        Err(error) => CHECK.advised(poller::explain(kind, &error), "check `gitlab.url`"),
    };
    [finding].into_iter().chain(end.map(|end| CHECK.expiry(&field, end, fix))).collect()
}
