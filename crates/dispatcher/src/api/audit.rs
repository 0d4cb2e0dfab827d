//! Logs who asked for each change, for a backup, and for each look inside a job.

use axum::Extension;
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use stoker_common::printable;

use super::access::Who;

pub(super) const TARGET: &str = "stoker::audit";

/// It is logged when it is dropped, because a caller who hangs up may have had an effect too.
struct AuditRecord {
    actor: String,
    request: String,
    status: Option<u16>,
}

impl Drop for AuditRecord {
    fn drop(&mut self) {
        let Self { actor, request, status } = self;
        tracing::info!(target: TARGET, actor, request, status, "audit");
    }
}

pub(super) async fn record(Extension(caller): Who, request: Request, next: Next) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    let is_routine = match *method {
        Method::GET | Method::HEAD => path != "/backup",
        _ => {
            matches!(path, "/validate" | "/preview")
                || path.starts_with("/sessions/")
                || path.starts_with("/jobs/") && path.ends_with("/lease")
        }
    };
    if is_routine {
        return next.run(request).await;
    }
    let asked = printable(&format!("{method} /v1{}", request.uri()), 300);
    let mut entry = AuditRecord { actor: caller.name(), request: asked, status: None };
    let response = next.run(request).await;
    entry.status = Some(response.status().as_u16());
    response
}
