//! Joins a user who looks inside a job to that job's worker.
//!
//! Neither can be called, so each reads a response that stays open, and sends by one request after
//! another. That is plain HTTP/1.1, which passes through proxies and standbys. Nothing is stored: a
//! restart or a reload ends every session, and the worker then ends what it ran for it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use futures::{Stream, StreamExt, stream};
use stoker_common::AttemptId;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::inspect::{HEARTBEAT, Opening, PATIENCE, Task, line};
use tokio::sync::mpsc::error::SendTimeoutError;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::util::secrets::random;

const MOST_PER_WORKER: usize = 16;
/// A worker hears of a visitor in the reply to its next renewal.
const ARRIVAL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Sessions(watch::Sender<BTreeMap<String, Session>>);

struct Session {
    attempt: AttemptId,
    /// The name of the caller who opened it, and when that was last heard.
    user: (String, Instant),
    input: mpsc::Sender<Bytes>,
    output: mpsc::Sender<Bytes>,
    /// The other end of `input`, until the worker has taken it.
    unclaimed: Option<mpsc::Receiver<Bytes>>,
}

/// The user's end. The session is over when this is dropped.
struct Visit {
    sessions: Arc<Sessions>,
    id: String,
    input: mpsc::Sender<Bytes>,
    output: mpsc::Receiver<Bytes>,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.sessions.0.send_modify(|all| drop(all.remove(&self.id)));
    }
}

impl Visit {
    async fn next(&mut self) -> Option<Bytes> {
        tokio::select! {
            biased;
            output = self.output.recv() => output,
            () = self.input.closed() => None,
            () = sleep(PATIENCE) => None,
        }
    }
}

impl Sessions {
    /// Gives the session's id and its output, once the worker has answered.
    pub(super) async fn open(
        self: &Arc<Self>,
        attempt: AttemptId,
        user: String,
        task: Task,
    ) -> Result<Option<(String, Body)>, Refusal> {
        let id = hex::encode(random::<16>());
        let ((input, unclaimed), (output, received)) = (mpsc::channel(1), mpsc::channel(1));
        let _ = input.try_send(line(&Opening { id: id.clone(), task }).into());
        let mut visit = Visit {
            sessions: self.clone(),
            id: id.clone(),
            input: input.clone(),
            output: received,
        };
        let (user, unclaimed) = ((user, Instant::now()), Some(unclaimed));
        let session = Session { attempt, user, input, output, unclaimed };
        let has_room = self.0.send_if_modified(|all| {
            let others = all.values().filter(|it| it.attempt == attempt).count();
            others < MOST_PER_WORKER && all.insert(id.clone(), session).is_none()
        });
        if !has_room {
            let why = format!("the job has {MOST_PER_WORKER} sessions open; close one");
            return Err(RefusalCode::Conflict.because(why));
        }
        let Ok(Some(first)) = timeout(ARRIVAL, visit.next()).await else { return Ok(None) };
        let rest = stream::unfold(visit, async |mut visit| Some((visit.next().await?, visit)));
        Ok(Some((id, body(stream::iter([first]).chain(rest)))))
    }

    pub(super) fn has_visitor(&self, attempt: AttemptId) -> bool {
        self.0.borrow().values().any(|it| it.attempt == attempt && it.unclaimed.is_some())
    }

    /// The input of the attempt's next session. It ends with no message if none comes for a while.
    pub(super) fn listen(self: Arc<Self>, attempt: AttemptId) -> Body {
        let claiming =
            stream::once(async move { timeout(PATIENCE, self.claim(attempt)).await.ok() });
        let input = claiming.flat_map(|input| {
            stream::unfold(input, async |mut input| Some((input.as_mut()?.recv().await?, input)))
        });
        body(stream::unfold(input.boxed(), async |mut input| {
            let next = timeout(HEARTBEAT, input.next()).await;
            Some((next.unwrap_or(Some("\n".into()))?, input))
        }))
    }

    async fn claim(&self, attempt: AttemptId) -> mpsc::Receiver<Bytes> {
        let mut changes = self.0.subscribe();
        loop {
            let mut found = None;
            self.0.send_if_modified(|all| {
                let mut own = all.values_mut().filter(|it| it.attempt == attempt);
                found = own.find_map(|it| it.unclaimed.take());
                false
            });
            match found {
                Some(input) => return input,
                None => drop(changes.changed().await),
            }
        }
    }

    /// Even nothing shows that the user is still there.
    pub(super) async fn send_input(
        &self,
        id: &str,
        user: &str,
        lines: Bytes,
    ) -> Result<(), Refusal> {
        let mut input = None;
        self.0.send_if_modified(|all| {
            if let Some(session) = all.get_mut(id).filter(|it| it.user.0 == user) {
                (session.user.1, input) = (Instant::now(), Some(session.input.clone()));
            }
            false
        });
        pass_on(input, lines).await
    }

    /// A connection may die with no word, so it is refused if the user has been silent.
    pub(super) async fn send_output(
        &self,
        id: &str,
        attempt: AttemptId,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let is_open = |it: &&Session| it.attempt == attempt && it.user.1.elapsed() < PATIENCE;
        let output = self.0.borrow().get(id).filter(is_open).map(|it| it.output.clone());
        pass_on(output, bytes).await
    }
}

async fn pass_on(other_end: Option<mpsc::Sender<Bytes>>, bytes: Bytes) -> Result<(), Refusal> {
    let over = || RefusalCode::NotFound.because("there is no such session, or it is over");
    let other_end = other_end.ok_or_else(over)?;
    if bytes.is_empty() {
        return Ok(());
    }
    other_end.send_timeout(bytes, HEARTBEAT).await.map_err(|error| match error {
        SendTimeoutError::Closed(_) => over(),
        SendTimeoutError::Timeout(_) => {
            RefusalCode::RateLimited.because("the other end is not reading; send it again")
        }
    })
}

fn body(stream: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    Body::from_stream(stream.map(Ok::<_, Infallible>))
}
