//! The one owner of state.
//!
//! Each turn takes all that is in the inbox, runs one planner step, commits with one sync, and then
//! acts and replies. What arrives during a sync shares the next one, so load makes batches larger
//! rather than syncs more frequent. A failed commit stops the engine, because memory is then ahead
//! of the disk.
//!
//! It uses the store, the logs, the metrics and failover. It knows no adapter: they reach it by a
//! [`Handle`], and it reaches them by the channels that they have from [`EffectRouter`].

mod core;
mod effects;
mod handle;
mod submission;
mod transaction;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use stoker_common::config::Config;
use stoker_common::{Day, Duration};
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::task::JoinHandle;

#[cfg(test)]
pub(crate) use self::core::EngineIo;
pub(crate) use self::core::{Clocks, Core, EngineError, View};
pub(crate) use effects::{Batch, Batches};
pub(crate) use handle::{Handle, Message, Stopped};
pub(crate) use submission::{
    Admitted, Dependency, NewJob, NotAdmitted, Provenance, Steps, Submission, Target, Verdict,
};

use crate::failover::Leadership;
use crate::metrics::Metrics;
use crate::storage::logs::Logs;
use crate::store::{Store, Vault};
use crate::util::Error;
use crate::util::secrets::random;
use effects::EffectRouter;

const INBOX: usize = 1024;

pub(crate) struct Engine {
    pub(crate) core: Core,
    pub(crate) effects: EffectRouter,
    inbox: mpsc::Receiver<Message>,
    began: Instant,
}

impl Engine {
    pub(crate) fn new(
        config: Arc<Config>,
        (store, vault): (Arc<Store>, Arc<Vault>),
        (logs, metrics): (Arc<Logs>, Arc<Metrics>),
        leadership: Option<Arc<Leadership>>,
    ) -> Result<(Self, Handle), Error> {
        let (began, term) = (Instant::now(), leadership.as_ref().map(|it| it.term.clone()));
        let bits = Box::new(|| u64::from_ne_bytes(random()));
        let core = Core::new(config.clone(), (store.clone(), vault), term, bits, clocks(began))?;
        let (sender, inbox) = mpsc::channel(INBOX);
        let last_event = watch::Sender::new(core.meta().event);
        let today = Day::of(SystemTime::now().into());
        metrics.spent_earlier(&store.spent(today.month().start..=today)?);
        metrics.published.store(core.meta().published, Ordering::Relaxed);
        let progress = broadcast::Sender::new(INBOX);
        let handle = Handle { inbox: sender, last_event: last_event.subscribe(), progress };
        let effects = EffectRouter {
            config,
            leadership,
            logs,
            executors: Vec::new(),
            providers: BTreeMap::new(),
            lookups: None,
            progress: handle.progress.clone(),
            metrics,
            last_event,
            committing: None,
        };
        Ok((Self { core, effects, inbox, began }, handle))
    }

    /// Serves the inbox on a thread of its own. Returns once what was running has been adopted, or
    /// the thread has ended.
    pub(crate) async fn start(mut self) -> JoinHandle<Result<(), EngineError>> {
        let (runtime, (adopted, is_adopted)) =
            (tokio::runtime::Handle::current(), oneshot::channel());
        let thread = tokio::task::spawn_blocking(move || {
            let mut last_turn = self.turn(Vec::new())?;
            let _ = adopted.send(());
            loop {
                let messages = runtime.block_on(self.receive(last_turn));
                let stop = self.inbox.is_closed()
                    || messages.iter().any(|message| matches!(message, Message::ShutDown));
                last_turn = self.turn(messages)?;
                if stop {
                    return Ok(());
                }
            }
        });
        let _ = is_adopted.await;
        thread
    }

    /// Waits for messages, or for the planner's next deadline.
    async fn receive(&mut self, last_turn: Instant) -> Vec<Message> {
        let mut messages = Vec::new();
        let receiving = self.inbox.recv_many(&mut messages, INBOX);
        match self.core.next_turn_in().map(|time| last_turn + time.to_std()) {
            Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), receiving).await),
            None => drop(receiving.await),
        }
        messages
    }

    /// Gives the time at which it began.
    fn turn(&mut self, messages: Vec<Message>) -> Result<Instant, EngineError> {
        let (now, started) = (clocks(self.began), Instant::now());
        self.core.turn(messages, now, &mut self.effects)?;
        self.effects.metrics.turned(started.elapsed());
        Ok(started)
    }
}

fn clocks(began: Instant) -> Clocks {
    let steady = Duration::from_millis(began.elapsed().as_millis() as u64);
    Clocks { wall: SystemTime::now().into(), steady }
}
