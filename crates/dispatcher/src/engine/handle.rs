//! How adapters reach the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use stoker_common::api::{Found, ProgressUpdate, Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::{Job, JobId};
use stoker_planner::Input;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::{Admitted, NotAdmitted, Submission, Target, View};
use crate::failover::Fence;
use crate::metrics::Metrics;
use crate::registry::Registries;
use crate::storage::Files;
use crate::store::{self, Commit, ReceiptKey};

/// Runs on the engine's thread once the turn's commit is durable.
pub(crate) type Reply = Box<dyn FnOnce(&View) + Send>;

pub(crate) enum Message {
    Submit(Box<Submission>, oneshot::Sender<Result<Admitted, NotAdmitted>>),
    Cancel(Target, oneshot::Sender<Option<Found>>),
    Tell(Input),
    Ask(Option<Input>, Reply),
    /// Records that are an adapter's own.
    Write(Commit, oneshot::Sender<()>),
    /// Receipts to remove, if their jobs have been.
    Forget(Vec<ReceiptKey>),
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

impl From<store::Error> for Refusal {
    fn from(error: store::Error) -> Self {
        tracing::error!("{error}");
        RefusalCode::Unavailable.because(error.to_string())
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
    /// Tells this store's pods and events from another's.
    pub(crate) instance: String,
    pub(crate) fence: Fence,
    /// The number of the last committed event.
    pub(crate) last_event: watch::Receiver<u64>,
    /// A receiver that falls behind loses updates; it never holds the engine up.
    pub(crate) progress: broadcast::Sender<ProgressUpdate>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) registries: Arc<Registries>,
    pub(crate) files: Arc<Files>,
    pub(crate) config: Arc<Config>,
}

impl Handle {
    pub(crate) async fn submit(
        &self,
        submission: Submission,
    ) -> Pending<Result<Admitted, NotAdmitted>> {
        self.request(|sender| Message::Submit(Box::new(submission), sender)).await
    }

    /// Answers with the job or sweep as the cancel left it, if there is one.
    pub(crate) async fn cancel(&self, target: Target) -> Pending<Option<Found>> {
        self.request(|sender| Message::Cancel(target, sender)).await
    }

    pub(crate) async fn tell(&self, input: Input) {
        self.send(Message::Tell(input)).await;
    }

    /// Applies `input`, if any, and reads the state that results once it is durable.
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

    pub(crate) async fn job(&self, id: JobId) -> Result<Job, Refusal> {
        self.ask(None, move |view| view.job(id))
            .await??
            .ok_or_else(|| Target::Id(id, None).not_found())
    }

    /// Returns once `commit` is durable.
    pub(crate) async fn write(&self, commit: Commit) -> Result<(), Stopped> {
        self.request(|sender| Message::Write(commit, sender)).await.answer().await
    }

    pub(crate) async fn forget(&self, receipts: Vec<ReceiptKey>) {
        self.send(Message::Forget(receipts)).await;
    }

    /// Lets events up to `number` be trimmed.
    pub(crate) async fn published(&self, number: u64) {
        self.metrics.published.store(number, Ordering::Relaxed);
        self.send(Message::Published(number)).await;
    }

    pub(crate) async fn shut_down(&self) {
        self.send(Message::ShutDown).await;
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
    async fn send(&self, message: Message) {
        let _ = self.inbox.send(message).await;
    }
}
