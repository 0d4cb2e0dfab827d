//! The HTTP API, for clients under `/v1` and for workers under `/worker/v1`.

mod access;
mod cost;
mod events;
mod explain;
mod extract;
mod files;
mod gitlab;
mod jobs;
mod list;
mod logs;
mod openapi;
mod page;
mod pools;
mod warm;
mod worker;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use stoker_common::api::{Control, Problem, Refusal, RefusalCode};
use stoker_common::protocol;
use tokio::net::TcpListener;

use crate::assignment::LocalFolders;
use crate::engine::Handle;
use crate::gitlab::Gitlab;
use crate::metrics::Snapshot;
use crate::storage::logs::Logs;
use crate::store::Store;
use crate::vault::{Password, Vault};

/// What every handler may use.
pub(crate) struct Shared {
    pub(crate) engine: Handle,
    pub(crate) store: Arc<Store>,
    pub(crate) logs: Arc<Logs>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) gitlab: Option<Arc<Gitlab>>,
    pub(crate) admin: Password,
    pub(crate) local: LocalFolders,
}

type App = State<Arc<Shared>>;
type Answer<T> = Result<T, Refused>;

pub(crate) async fn serve(listener: TcpListener, shared: Shared) {
    let shared = Arc::new(shared);
    let no_route = async || {
        Refused(RefusalCode::NotFound.because("there is no such route; /openapi.json lists them"))
    };
    let wrong_method = async || {
        Refused(
            RefusalCode::MethodNotAllowed
                .because("this route takes another method; see /openapi.json"),
        )
    };
    let mut controls = Router::new();
    for (aim, table) in [(pools::Aim::Pool, "pools"), (pools::Aim::Node, "nodes")] {
        for control in Control::ALL {
            let handler = move |app, name| pools::control(aim, control, app, name);
            controls = controls.route(&format!("/{table}/{{name}}/{control}"), post(handler));
        }
    }
    let for_the_admin = controls
        .route("/jobs/{id}/retry", post(jobs::retry))
        .route("/link", post(page::link_to_all))
        .route("/cost", get(cost::get))
        .route("/pools", get(pools::list))
        .route_layer(middleware::from_fn(access::refuse_pipelines));
    let of_a_job = Router::new()
        .route("/jobs/{id}", get(jobs::get))
        .route("/jobs/{id}/cancel", post(jobs::cancel))
        .route("/jobs/{id}/lease", post(jobs::renew))
        .route("/jobs/{id}/link", post(page::link_to_job))
        .route("/jobs/{id}/explain", get(explain::explain))
        .route("/jobs/{id}/logs", get(logs::get))
        .route("/jobs/{id}/metrics", get(files::metrics))
        .route("/jobs/{id}/outputs", get(files::outputs))
        .route_layer(middleware::from_fn_with_state(shared.clone(), access::require_own_job));
    // Each of these handlers asks who is calling.
    let clients = Router::new()
        .route("/jobs", post(jobs::submit).get(list::list))
        .route("/workdirs/{digest}", put(files::put_workdir).head(files::has_workdir))
        .route("/validate", post(explain::validate))
        .route("/preview", post(explain::preview))
        .route("/warm", post(warm::announce).get(warm::list))
        .route("/warm/{id}", delete(warm::retract))
        .route("/events", get(events::get))
        .merge(for_the_admin)
        .merge(of_a_job)
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(shared.clone(), access::sign_in));
    let router = Router::new()
        .nest("/v1", clients)
        .nest(protocol::PREFIX, worker::routes().merge(gitlab::worker_routes()))
        .route("/gitlab/webhook", post(gitlab::webhook))
        .merge(page::routes())
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(async || Json(openapi::document())))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(shared);
    // Without this, a small reply can wait 40 ms for the peer's acknowledgement.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    if let Err(error) = axum::serve(listener, router).await {
        tracing::error!("the HTTP server failed: {error}");
    }
}

/// NATS and Kubernetes are left out: workers must reach a dispatcher that has lost either.
async fn ready(State(app): App) -> Answer<&'static str> {
    Ok(app.engine.ask(None, |_| "ok\n").await?)
}

async fn metrics(State(app): App) -> Answer<impl IntoResponse> {
    let text = app.engine.metrics.render(&app.engine.config, &Snapshot::take(&app.engine).await?);
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    ))
}

/// A refusal on its way to becoming a problem document.
struct Refused(Refusal);

impl<E: Into<Refusal>> From<E> for Refused {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            RefusalCode::Invalid => StatusCode::BAD_REQUEST,
            RefusalCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            RefusalCode::Unauthorized => StatusCode::UNAUTHORIZED,
            RefusalCode::Forbidden => StatusCode::FORBIDDEN,
            RefusalCode::NotFound => StatusCode::NOT_FOUND,
            RefusalCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            RefusalCode::Conflict => StatusCode::CONFLICT,
            RefusalCode::OverBudget => StatusCode::PAYMENT_REQUIRED,
            RefusalCode::Gone => StatusCode::GONE,
            RefusalCode::Storage => StatusCode::INSUFFICIENT_STORAGE,
            RefusalCode::Unavailable | RefusalCode::Unknown => StatusCode::SERVICE_UNAVAILABLE,
        };
        let title = status.canonical_reason().unwrap_or_default().to_owned();
        let problem = Problem {
            r#type: "about:blank".to_owned(),
            title,
            status: status.as_u16(),
            refusal: self.0,
        };
        let mut response =
            (status, [(header::CONTENT_TYPE, "application/problem+json")], Json(problem))
                .into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
