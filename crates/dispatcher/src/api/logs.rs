//! A job's log as text: its attempts' logs one after another, or one attempt's.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Deserialize;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::{AttemptId, JobId};
use tokio::sync::{broadcast, watch};

use super::extract::{Id, Parameters, flag};
use super::{Answer, App, Shared};
use crate::logs::Cursor;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reading {
    /// How many bytes to skip.
    #[serde(default)]
    offset: u64,
    /// Keep the response open until the job, or the one attempt, has ended.
    #[serde(default, deserialize_with = "flag")]
    follow: bool,
    /// Only this attempt's log, counting from 1.
    attempt: Option<u32>,
}

pub(super) async fn get(
    State(app): App,
    Id(id): Id<JobId>,
    Parameters(query): Parameters<Reading>,
) -> Answer<impl IntoResponse> {
    // Subscribed before the first look, so that nothing can happen unseen in between.
    let (grown, events) = (app.logs.grown.subscribe(), app.engine.last_event.clone());
    let job = app.engine.job(id).await?;
    // A follower may ask for the attempt that is to come.
    let last = job.attempts.len() + usize::from(query.follow);
    if let Some(number) = query.attempt.filter(|&number| number == 0 || number as usize > last) {
        return Err(RefusalCode::NotFound
            .because(format!("job {id} has no attempt {number}; it has had {}", job.attempts.len()))
            .into());
    }
    let cursor =
        Cursor::new(AttemptId { job: id, number: query.attempt.unwrap_or(1) }, query.offset);
    let reader = Reader { app, cursor, query, grown, events };
    // An error cuts the response off, so a client can tell a whole log from part of one.
    let chunks = futures::stream::try_unfold(reader, async |mut reader| {
        Ok::<_, Refusal>(reader.next().await?.map(|bytes| (bytes, reader)))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)))
}

struct Reader {
    app: Arc<Shared>,
    cursor: Cursor,
    query: Reading,
    grown: broadcast::Receiver<JobId>,
    events: watch::Receiver<u64>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            if let Some(bytes) = self.read().await? {
                return Ok(Some(bytes));
            }
            let attempt = self.cursor.attempt;
            self.events.mark_unchanged();
            let job = self.app.engine.job(attempt.job).await?;
            let has_ended = job
                .attempts
                .get(attempt.number as usize - 1)
                .map(|attempt| attempt.finished_at.is_some());
            match has_ended {
                Some(true) => {
                    // Its last bytes may have come between the read above and its end.
                    if let Some(bytes) = self.read().await? {
                        return Ok(Some(bytes));
                    }
                    if self.query.attempt.is_some() {
                        return Ok(None);
                    }
                    let length = self.app.logs.length(attempt).await.map_err(storage)?;
                    self.cursor = Cursor::new(
                        AttemptId { number: attempt.number + 1, ..attempt },
                        self.cursor.offset.saturating_sub(length),
                    );
                }
                _ if job.state.is_final() || !self.query.follow => return Ok(None),
                _ => self.wait().await,
            }
        }
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Refusal> {
        self.app.logs.next(&mut self.cursor).await.map_err(storage)
    }

    /// Returns when this job's log may have grown, or any job's state has changed.
    async fn wait(&mut self) {
        let id = self.cursor.attempt.job;
        let grown = async { while self.grown.recv().await.is_ok_and(|job| job != id) {} };
        tokio::select! {
            () = grown => {}
            _ = self.events.changed() => {}
        }
    }
}

pub(super) fn storage(error: object_store::Error) -> Refusal {
    tracing::error!("log storage failed: {error}");
    RefusalCode::Storage.because("log storage failed; the dispatcher's own log has the cause")
}
