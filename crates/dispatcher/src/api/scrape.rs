//! `/metrics`, which names every project and what it spends.

use std::time::Instant;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use secrecy::{ExposeSecret, SecretString};
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::document::{Invalid, ensure};

use super::extract::bearer;
use super::{Answer, App, Shared};
use crate::metrics::Snapshot;
use crate::vault::{Password, reveal};

/// It is read anew for each scrape, so a rotated file needs no restart.
pub(crate) fn metrics_token(config: &Config) -> Result<Option<SecretString>, Invalid> {
    let Some(source) = &config.metrics_token else { return Ok(None) };
    let token = reveal("metrics_token", source)?;
    let fix = "is empty; make one with `openssl rand -hex 32`";
    ensure(!token.expose_secret().is_empty(), "metrics_token", fix).map(|()| Some(token))
}

pub(super) async fn get(State(app): App, headers: HeaderMap) -> Answer<Response> {
    admit(&app, bearer(&headers).unwrap_or_default())?;
    app.throttle.admit("/metrics".to_owned(), Instant::now())?;
    let snapshot = Snapshot::take(&app.engine).await?;
    Ok(open_metrics(app.engine.metrics.render(&app.engine.config, &snapshot)))
}

fn admit(app: &Shared, token: &str) -> Result<(), Refusal> {
    let own = || metrics_token(&app.engine.config).inspect_err(|it| tracing::error!("{it}"));
    let why = "this takes the config's `metrics_token`, or a token that is for every project";
    match app.keyring.find(token)? {
        Some(key) if key.token.project.is_none() => Ok(()),
        Some(_) => Err(RefusalCode::Forbidden.because(why)),
        None if own().unwrap_or_default().is_some_and(|it| Password::new(&it).is(token)) => Ok(()),
        None => Err(RefusalCode::Unauthorized.because(why)),
    }
}

pub(super) fn open_metrics(text: String) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}
