//! Replies with many jobs. A sweep's can come to 60 MB, so they are written as they are read.

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use stoker_common::Job;
use stoker_common::api::Found;

/// With no more than this, a reply is one piece, and has a length.
const FEW: usize = 8;
const JOBS: &str = r#""jobs":["#;

/// `jobs` picks the field of that name.
pub(super) fn respond<T: Serialize>(mut reply: T, jobs: fn(&mut T) -> &mut Vec<Job>) -> Response {
    if jobs(&mut reply).len() <= FEW {
        return Json(reply).into_response();
    }
    let jobs = std::mem::take(jobs(&mut reply));
    // A quote within a text is escaped, so this can only be the field.
    let rest = serde_json::to_string(&reply).unwrap_or_default();
    let (head, tail) = rest.split_once(JOBS).unwrap_or_default();
    let jobs = jobs.into_iter().enumerate().map(|(index, job)| {
        let mut bytes = Vec::from_iter((index > 0).then_some(b','));
        serde_json::to_writer(&mut bytes, &job).map(|()| Bytes::from(bytes))
    });
    let [head, tail] = [format!("{head}{JOBS}"), tail.to_owned()].map(|it| Ok(Bytes::from(it)));
    let body =
        Body::from_stream(futures::stream::iter([head].into_iter().chain(jobs).chain([tail])));
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub(super) fn found(found: Found) -> Response {
    match found {
        Found::Sweep(sweep) => respond(sweep, |it| &mut it.jobs),
        Found::Job(job) => Json(job).into_response(),
    }
}
