//! The fake GitLab's replies.

use std::collections::BTreeMap;
use std::time::SystemTime;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use stoker_common::{Duration, Timestamp};

use super::{API_TOKEN, Artifact, Build, Shared, Site, lfs, repositories};

pub(super) struct Request {
    pub(super) method: Method,
    pub(super) uri: Uri,
    headers: HeaderMap,
    pub(super) query: BTreeMap<String, String>,
    pub(super) body: Bytes,
}

impl Request {
    pub(super) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(super) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub(super) fn reply(status: u16, headers: &[(&'static str, &str)]) -> Response {
    let status = StatusCode::from_u16(status).unwrap();
    let mut response = match status {
        StatusCode::NO_CONTENT => status.into_response(),
        _ => (status, Json(json!({"message": status.to_string()}))).into_response(),
    };
    for &(name, value) in headers {
        response.headers_mut().insert(name, value.parse().unwrap());
    }
    response
}

pub(super) async fn answer(
    State(shared): State<Shared>,
    Query(query): Query<BTreeMap<String, String>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let request = Request { method, uri, headers, query, body };
    let path: Vec<_> =
        request.uri.path().trim_start_matches("/api/v4").split('/').skip(1).collect();
    let (call, id) = match (request.method.as_str(), path.as_slice()) {
        ("POST", ["runners", "verify"]) => ("verify", "0"),
        ("POST", ["runners", "reset_authentication_token"]) => ("reset", "0"),
        ("POST", ["jobs", "request"]) => ("request", "0"),
        ("PATCH", ["jobs", id, "trace"]) => ("trace", *id),
        ("PUT", ["jobs", id]) => ("update", *id),
        ("POST", ["jobs", id, "artifacts"]) => ("upload", *id),
        ("GET", ["jobs", id, "artifacts"]) => ("download", *id),
        ("GET", ["bucket", id]) => ("bucket", *id),
        ("GET", ["oauth", "discovery", "keys"]) => ("keys", "0"),
        ("GET", ["projects", "7", "pipelines", _, "jobs"]) => ("jobs", "0"),
        (_, ["user"] | ["projects", "7", "merge_requests", ..]) => ("notes", "0"),
        ("GET", ["lfs-bucket", oid]) => return lfs::from_bucket(&shared, &request, oid),
        _ => return repositories::serve(&shared, request).await,
    };
    let (id, file) =
        (id.parse().unwrap(), if call == "upload" { file_in(&request).await } else { None });
    if shared.site.lock().unwrap().stuck.contains(call) {
        std::future::pending::<()>().await;
    }
    let (mut site, now) = (shared.site.lock().unwrap(), Timestamp::from(SystemTime::now()));
    let runner = request.header("runner-token");
    let response = match call {
        _ if site.broken.contains_key(call) => reply(site.broken[call], &[]),
        "verify" | "reset" | "request"
            if !runner.starts_with("glrt-") || site.reset_tokens.contains(runner) =>
        {
            reply(403, &[])
        }
        "verify" => {
            site.is_verified = request.json()["info"]["features"]["cancel_gracefully"] == true;
            let end = site.token_ends.get(runner);
            Json(json!({"id": 3, "token": runner, "token_expires_at": end})).into_response()
        }
        "reset" => {
            let old = request.json()["token"].as_str().unwrap().to_owned();
            let (new, end) = (format!("{old}.next"), now + Duration::minutes(7 * 24 * 60));
            site.token_ends.insert(new.clone(), end);
            site.reset_tokens.insert(old);
            (StatusCode::CREATED, Json(json!({"token": new, "token_expires_at": end})))
                .into_response()
        }
        "request" => site.hand_out(&request),
        "notes" => site.merge_requests(&request, &path),
        "keys" => Json(json!({"keys": site.keys})).into_response(),
        "jobs" if request.header("private-token") != API_TOKEN => reply(404, &[]),
        "jobs" => Json(site.pipeline_jobs.clone()).into_response(),
        "bucket" if !request.header("job-token").is_empty() => reply(400, &[]),
        "bucket" => site.builds[&id].artifacts["archive"].bytes.clone().into_response(),
        _ if site
            .builds
            .get(&id)
            .is_none_or(|it| it.payload["token"] != request.header("job-token")) =>
        {
            reply(403, &[])
        }
        _ if site.builds[&id].token_end.is_some_and(|end| end < now) => reply(403, &[]),
        "download" if !site.builds[&id].artifacts.contains_key("archive") => reply(404, &[]),
        "download" => reply(302, &[("location", &format!("{}/bucket/{id}", shared.bucket))]),
        _ => {
            let mut response = match call {
                _ if !["running", "canceling"].contains(&&*site.builds[&id].status) => {
                    reply(403, &[])
                }
                "trace" => site.append(id, &request),
                "update" => site.update(id, request.json()),
                _ => site.keep(id, &request, file.unwrap()),
            };
            response.headers_mut().insert("job-status", site.builds[&id].status.parse().unwrap());
            response
        }
    };
    site.replies.insert((call, response.status().as_u16()));
    response
}

async fn file_in(request: &Request) -> Option<Artifact> {
    let boundary = multer::parse_boundary(request.header("content-type")).unwrap();
    let body = futures::stream::iter([Ok::<_, std::io::Error>(request.body.clone())]);
    let mut form = multer::Multipart::new(body, boundary);
    while let Some(field) = form.next_field().await.unwrap() {
        if field.name() == Some("file") {
            let (file_name, query) = (field.file_name()?.to_owned(), request.query.clone());
            return Some(Artifact {
                file_name,
                query,
                bytes: field.bytes().await.unwrap().to_vec(),
            });
        }
    }
    None
}

impl Site {
    /// Counts from 1. It is always 0 unless the site is awkward.
    fn count(&mut self, call: &'static str, id: u64) -> u32 {
        let count = self.counts.entry((call, id)).or_default();
        *count += u32::from(self.is_awkward);
        *count
    }

    fn build(&mut self, id: u64) -> &mut Build {
        self.builds.get_mut(&id).unwrap()
    }

    fn hand_out(&mut self, request: &Request) -> Response {
        let body = request.json();
        let is_sound = body["system_id"].as_str().is_some_and(|it| it.len() == 14)
            && body["info"]["features"]["refspecs"] == true
            && body["token"] == request.header("runner-token");
        let is_next = |(_, it): &(_, &Build)| {
            let first_token = request.header("runner-token").split('.').next();
            it.status == "pending" && first_token == Some(&format!("glrt-{}", it.tag))
        };
        let Some((&id, _)) = self.builds.iter().find(is_next) else {
            return reply(204, &[("x-gitlab-last-update", "9f2c")]);
        };
        match self.count("request", id) {
            _ if !is_sound || !self.is_verified => reply(400, &[]),
            1 => reply(409, &[]),
            2 => reply(429, &[("retry-after", "1")]),
            _ => {
                self.build(id).status = "running".into();
                (StatusCode::CREATED, Json(self.build(id).payload.clone())).into_response()
            }
        }
    }

    fn append(&mut self, id: u64, request: &Request) -> Response {
        let Some((start, _)) = request.header("content-range").split_once('-') else {
            return reply(400, &[]);
        };
        let (start, body) = (start.parse::<usize>().unwrap(), &request.body[..]);
        let (count, trace) = (self.count("trace", id), &mut self.build(id).trace);
        match count {
            // It falls over with half of the bytes stored.
            1 => {
                trace.extend(&body[..body.len() / 2]);
                return reply(502, &[]);
            }
            3 => return reply(429, &[("retry-after", "1")]),
            _ if start == trace.len() => trace.extend(body),
            _ => {}
        }
        let status = if trace.len() == start + body.len() { 202 } else { 416 };
        reply(
            status,
            &[("range", &format!("0-{}", trace.len())), ("x-gitlab-trace-update-interval", "60")],
        )
    }

    fn update(&mut self, id: u64, body: Value) -> Response {
        let state = body["state"].as_str().unwrap_or_default().to_owned();
        match state.as_str() {
            "running" => return reply(200, &[]),
            "success" | "failed" if body["token"] == self.build(id).payload["token"] => {}
            _ => return reply(400, &[]),
        }
        match self.count("result", id) {
            1 => return reply(202, &[("x-gitlab-trace-update-interval", "0")]),
            2 => return reply(412, &[]),
            _ => {}
        }
        let build = self.build(id);
        build.status = if build.status == "canceling" { "canceled".into() } else { state };
        build.result = body;
        reply(200, &[])
    }

    fn keep(&mut self, id: u64, request: &Request, artifact: Artifact) -> Response {
        match self.count("upload", id) {
            1 => reply(503, &[]),
            2 => reply(307, &[("location", &format!("{}&moved=true", request.uri))]),
            _ => {
                self.build(id).artifacts.insert(artifact.query["artifact_type"].clone(), artifact);
                reply(201, &[])
            }
        }
    }
}
