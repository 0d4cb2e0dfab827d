//! `/metrics`, which names every project and what it spends.

use std::time::Instant;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use stoker_common::api::{Refusal, RefusalCode};

use super::extract::bearer;
use super::{Answer, App, Shared};
use crate::engine::View;
use crate::metrics::{self, Scrape};
use crate::store::Store;
use crate::util::secrets::is_the_secret;

pub(super) async fn get(State(app): App, headers: HeaderMap) -> Answer<Response> {
    admit(&app, bearer(&headers).unwrap_or_default())?;
    app.throttle.admit("/metrics".to_owned(), Instant::now())?;
    let (inbox, last_event) = (app.engine.backlog(), *app.engine.last_event.borrow());
    let (metrics, store) = (app.metrics.clone(), app.store.clone());
    let copy = move |view: &View| (view.planner.snapshot(), metrics.posted());
    let (planner, posted) = app.engine.ask(None, copy).await?;
    let render = move |store: &Store| {
        let scrape = Scrape { planner, posted, inbox, last_event, store_size: store.size()? };
        Ok(app.metrics.render(&app.config, scrape))
    };
    Ok(open_metrics(store.read(render).await?))
}

fn admit(app: &Shared, token: &str) -> Result<(), Refusal> {
    let own = || metrics::token(&app.config).inspect_err(|it| tracing::error!("{it}"));
    let why = "this takes the config's `metrics_token`, or a token that is for every project";
    match app.keyring.find(token)? {
        Some(key) if key.token.project.is_none() => Ok(()),
        Some(_) => Err(RefusalCode::Forbidden.because(why)),
        None if own().unwrap_or_default().is_some_and(|it| is_the_secret(token, &it)) => Ok(()),
        None => Err(RefusalCode::Unauthorized.because(why)),
    }
}

pub(super) fn open_metrics(text: String) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}
