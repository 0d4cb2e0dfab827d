//! The HTTP API, for clients under `/v1` and for workers under `/worker/v1`.
//!
//! [`router`] lists every route. Handlers use what is in [`Shared`], and keep no state.

mod access;
mod admin;
pub(crate) mod assignment;
mod audit;
mod compare;
mod cost;
mod events;
mod explain;
mod extract;
mod files;
mod gateway;
mod gitlab;
mod inspect;
mod jobs;
mod layers;
mod list;
mod listener;
mod logs;
mod many;
mod openapi;
mod packages;
mod page;
mod pools;
mod retry;
mod scrape;
mod search;
mod sessions;
mod throttle;
mod tokens;
mod warm;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use stoker_common::api::{Control, Problem, Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::{Job, JobId, protocol};

pub use admin::Reloader;
pub(crate) use gateway::Gateway;
pub(crate) use listener::serve;
pub(crate) use sessions::Sessions;
pub(crate) use throttle::Throttle;

use crate::admission::Admission;
use crate::credentials::{Keyring, Links};
use crate::engine::{Handle, Stopped};
use crate::executor::Isolation;
use crate::gitlab::Gitlab;
use crate::metrics::Metrics;
use crate::search::Search;
use crate::storage::Files;
use crate::storage::logs::Logs;
use crate::store::{Store, Vault};

/// What every handler may use.
pub(crate) struct Shared {
    pub(crate) config: Arc<Config>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) engine: Handle,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) files: Arc<Files>,
    pub(crate) store: Arc<Store>,
    pub(crate) search: Arc<Search>,
    pub(crate) logs: Arc<Logs>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) gitlab: Option<Arc<Gitlab>>,
    pub(crate) isolation: Arc<Isolation>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) links: Arc<Links>,
    pub(crate) throttle: Throttle,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) reloader: Reloader,
    /// Where a backup is kept on its way.
    pub(crate) scratch: PathBuf,
}

impl Shared {
    async fn job(&self, id: JobId) -> Result<Job, Refusal> {
        self.engine.job(id, &self.store).await
    }
}

type App = State<Arc<Shared>>;
type Answer<T> = Result<T, Refused>;

pub(crate) fn router(shared: Shared) -> Router {
    let shared = Arc::new(shared);
    let no_route = async || {
        Refused(RefusalCode::NotFound.because("there is no such route; /openapi.json lists them"))
    };
    let wrong_method = async || {
        let why = "this route takes another method; see /openapi.json";
        Refused(RefusalCode::MethodNotAllowed.because(why))
    };
    let mut controls = Router::new();
    for (resource, table) in [(pools::Resource::Pool, "pools"), (pools::Resource::Node, "nodes")] {
        for control in Control::ALL {
            let handler = move |app, name| pools::control(resource, control, app, name);
            controls = controls.route(&format!("/{table}/{{name}}/{control}"), post(handler));
        }
    }
    let for_the_admin = controls
        .route("/link", post(page::link_to_all).delete(page::revoke_links_to_all))
        .route("/tokens", post(tokens::create).get(tokens::list))
        .route("/tokens/{name}", delete(tokens::revoke))
        .route("/tokens/{name}/resume", post(tokens::resume))
        .route("/backup", get(admin::backup))
        .route("/reload", post(admin::reload))
        .route_layer(middleware::from_fn(access::require_admin));
    let own_job = middleware::from_fn_with_state(shared.clone(), access::require_own_job);
    let not_for_pipelines = Router::new()
        .route("/jobs/{id}/retry", post(retry::retry))
        .route("/jobs/{id}/exec", post(inspect::exec))
        .route("/jobs/{id}/cp", post(inspect::cp))
        .route("/jobs/{id}/stack", post(inspect::stack))
        .route_layer(own_job.clone())
        .route("/sessions/{id}", post(inspect::input))
        .route("/search", get(search::search))
        .route("/whoami", get(tokens::whoami))
        .route("/cost", get(cost::get))
        .route("/packages", get(packages::list))
        .route("/packages/{id}", delete(packages::remove))
        .route("/pools", get(pools::list))
        .route_layer(middleware::from_fn(access::refuse_pipelines));
    let of_a_job = Router::new()
        .route("/jobs/{id}", get(jobs::get))
        .route("/jobs/{id}/cancel", post(jobs::cancel))
        .route("/jobs/{id}/lease", post(jobs::renew))
        .route("/jobs/{id}/link", post(page::link_to_job).delete(page::revoke_links_to_job))
        .route("/jobs/{id}/explain", get(explain::explain))
        .route("/jobs/{id}/compare", get(compare::get))
        .route("/jobs/{id}/baseline", get(compare::baseline))
        .route("/jobs/{id}/logs", get(logs::get))
        .route("/jobs/{id}/metrics", get(files::metrics))
        .route("/jobs/{id}/outputs", get(files::outputs))
        .route_layer(own_job);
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
        .merge(not_for_pipelines)
        .merge(of_a_job)
        .route_layer(middleware::from_fn(access::hold_readers_to_reading))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(audit::record))
        .layer(middleware::from_fn_with_state(shared.clone(), access::sign_in));
    Router::new()
        .nest("/v1", clients)
        .nest(protocol::PREFIX, worker::routes().merge(gitlab::worker_routes()))
        .route("/gitlab/webhook", post(gitlab::webhook))
        .merge(page::routes())
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape::get))
        .route("/openapi.json", get(async || Json(openapi::document())))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(shared)
}

/// NATS and Kubernetes are left out: workers must reach a dispatcher that has lost either.
async fn ready(State(app): App) -> Answer<&'static str> {
    Ok(app.engine.ask(None, |_| "ok\n").await?)
}

/// Runs a change in a task of its own, so that a dropped connection cannot leave it half done.
async fn to_its_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Answer<T> {
    Ok(tokio::spawn(change).await.map_err(|_| Stopped)??)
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
            RefusalCode::QueueFull | RefusalCode::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            RefusalCode::Gone => StatusCode::GONE,
            RefusalCode::Storage => StatusCode::INSUFFICIENT_STORAGE,
            RefusalCode::Unavailable | RefusalCode::Unknown => StatusCode::SERVICE_UNAVAILABLE,
        };
        let will_pass = matches!(self.0.code, RefusalCode::RateLimited | RefusalCode::Unavailable);
        let retry = will_pass.then_some([(header::RETRY_AFTER, "1")]);
        let is_unknown = status == StatusCode::UNAUTHORIZED;
        let challenge = is_unknown.then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let problem = Problem {
            r#type: "about:blank".to_owned(),
            title: status.canonical_reason().unwrap_or_default().to_owned(),
            status: status.as_u16(),
            refusal: self.0,
        };
        let kind = [(header::CONTENT_TYPE, "application/problem+json")];
        (status, kind, retry, challenge, Json(problem)).into_response()
    }
}
