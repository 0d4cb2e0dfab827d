//! How adapters reach the engine.

use std::sync::Arc;

use stoker_common::api::{Found, ProgressUpdate, Refusal, RefusalCode};
use stoker_common::{Job, JobId};
use stoker_planner::{Input, PlannerState};
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::{Steps, Target, Verdict, View};
use crate::storage::retention::Holds;
use crate::store::{Commit, ReceiptKey, Store};

/// Runs on the engine's thread once the turn's commit is durable.
pub(crate) type Reply = Box<dyn FnOnce(&View) + Send>;

pub(crate) enum Message {
    Submit(Steps, oneshot::Sender<Verdict>),
    Cancel(Target, oneshot::Sender<Option<Found>>),
    Tell(Input),
    Ask(Option<Input>, Reply),
    /// The reply is made from the state before the turn's step.
    AskAround(Input, Box<dyn FnOnce(&View) -> Reply + Send>),
    /// Records that are an adapter's own.
    Write(Commit, oneshot::Sender<()>),
    /// Receipts to remove, if their jobs have been.
    Forget(Vec<ReceiptKey>),
    /// Lets events up to this one be trimmed.
    Published(u64),
    ShutDown,
}

/// The engine did not answer. Whether it acted is not known, so the caller must try again.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the dispatcher is stopping, reloading or handing over; try again")]
pub(crate) struct Stopped;

impl From<Stopped> for Refusal {
    fn from(stopped: Stopped) -> Self {
        RefusalCode::Unavailable.because(stopped.to_string())
    }
}

/// A message that has its place in the inbox. Sending many before awaiting any keeps their order
/// and lets them share a commit.
pub(crate) struct Pending<T>(oneshot::Receiver<T>);

impl<T> Pending<T> {
    pub(crate) async fn answer(self) -> Result<T, Stopped> {
        self.0.await.map_err(|_| Stopped)
    }
}

#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) inbox: mpsc::Sender<Message>,
    /// The number of the last committed event.
    pub(crate) last_event: watch::Receiver<u64>,
    /// A receiver that falls behind loses updates; it never holds the engine up.
    pub(crate) progress: broadcast::Sender<ProgressUpdate>,
}

impl Handle {
    pub(crate) async fn submit(&self, steps: Steps) -> Pending<Verdict> {
        self.request(|sender| Message::Submit(steps, sender)).await
    }

    /// Answers with the job or sweep as the cancel left it, if there is one.
    pub(crate) async fn cancel(&self, target: Target) -> Pending<Option<Found>> {
        self.request(|sender| Message::Cancel(target, sender)).await
    }

    pub(crate) async fn tell(&self, input: Input) {
        self.send(Message::Tell(input)).await;
    }

    /// Applies `input`, if any, and reads the state that results once it is durable. `read` runs
    /// on the engine's thread, so anything slow belongs in [`Self::query`].
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        input: Option<Input>,
        read: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        self.request(|sender| Message::Ask(input, Box::new(|view| drop(sender.send(read(view))))))
            .await
            .answer()
            .await
    }

    /// Like [`Self::ask`], and also reads the state as it was before `input`.
    pub(crate) async fn ask_around<B: Send + 'static, A: Send + 'static>(
        &self,
        before: impl FnOnce(&View) -> B + Send + 'static,
        input: Input,
        after: impl FnOnce(&View) -> A + Send + 'static,
    ) -> Result<(B, A), Stopped> {
        let message = |sender: oneshot::Sender<_>| {
            let prepare = |view: &View| -> Reply {
                let before = before(view);
                Box::new(|view| drop(sender.send((before, after(view)))))
            };
            Message::AskAround(input, Box::new(prepare))
        };
        self.request(message).await.answer().await
    }

    /// Runs `read` on a snapshot of the planner, on another thread, while the engine carries on.
    pub(crate) async fn query<T: Send + 'static>(
        &self,
        read: impl FnOnce(&PlannerState) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        let snapshot = self.ask(None, |view| view.planner.snapshot()).await?;
        tokio::task::spawn_blocking(move || read(&snapshot)).await.map_err(|_| Stopped)
    }

    /// The planner has the unfinished jobs. One that has left it is in `store` by then.
    pub(crate) async fn job(&self, id: JobId, store: &Arc<Store>) -> Result<Job, Refusal> {
        if let Some(job) = self.ask(None, move |view| view.planner.job(id)).await? {
            return Ok(job);
        }
        let stored = store.read(move |store| store.job(id)).await?;
        stored.ok_or_else(|| Target::Id(id, None).not_found())
    }

    /// What retention is to spare.
    pub(crate) async fn holds(&self) -> Result<Holds, Stopped> {
        let at = std::time::SystemTime::now().into();
        Ok(Holds { at, jobs: self.query(PlannerState::sources_in_use).await?.into() })
    }

    /// Returns once `commit` is durable.
    pub(crate) async fn write(&self, commit: Commit) -> Result<(), Stopped> {
        self.request(|sender| Message::Write(commit, sender)).await.answer().await
    }

    /// How many messages are waiting.
    pub(crate) fn backlog(&self) -> usize {
        self.inbox.max_capacity() - self.inbox.capacity()
    }

    pub(crate) async fn stopped(&self) {
        self.inbox.closed().await;
    }

    async fn request<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Pending<T> {
        let (sender, receiver) = oneshot::channel();
        self.send(message(sender)).await;
        Pending(receiver)
    }

    /// If the engine has stopped, the message is dropped, and with it any sender of a reply.
    pub(crate) async fn send(&self, message: Message) {
        let _ = self.inbox.send(message).await;
    }
}
