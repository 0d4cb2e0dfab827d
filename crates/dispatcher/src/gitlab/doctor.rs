//! Whether GitLab knows each runner, and whether ID tokens can be checked.

use std::sync::Arc;

use secrecy::ExposeSecret;
use stoker_common::config::Config;

use super::client::Client;
use super::{check_secrets, git, poller};
use crate::doctor::{Check, Finding};
use crate::metrics::Metrics;
use crate::vault::reveal;

const CHECK: Check = Check("gitlab");

pub(crate) async fn examine(config: &Config) -> Vec<Finding> {
    let Some(settings) = &config.gitlab else { return Vec::new() };
    let client = check_secrets(settings)
        .and_then(|()| Client::new(settings, "stokerdoctor", Arc::new(Metrics::new(config))));
    let (client, mut findings) = match client {
        Ok(client) => (client, Vec::new()),
        Err(invalid) => return vec![CHECK.invalid(invalid)],
    };
    if !settings.runners.is_empty() {
        findings.extend(git::check().await.err().map(|invalid| CHECK.invalid(invalid)));
    }
    for (kind, token) in
        settings.runners.iter().filter_map(|(kind, it)| Some((kind, reveal("", &it.token).ok()?)))
    {
        findings.push(match client.verify(token.expose_secret()).await {
            Ok(()) => CHECK.ok(format_args!("it knows the runner of {kind}")),
            Err(trouble) => CHECK.advised(poller::explain(kind, &trouble), "check `gitlab.url`"),
        });
    }
    if !settings.rules.is_empty() {
        findings.push(match client.get("keys", "/oauth/discovery/keys", None).await {
            _ if settings.audience.is_none() && config.public_url.is_none() => CHECK.warning(
                "ID tokens cannot be checked, so the components will not work",
                "set `public_url`",
            ),
            Ok(_) => CHECK.ok("its keys for ID tokens can be read"),
            Err(trouble) => {
                CHECK.failed(format_args!("cannot read its keys: {trouble}"), "check `gitlab.url`")
            }
        });
    }
    findings
}
