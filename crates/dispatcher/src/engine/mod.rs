//! The one owner of state.
//!
//! Each turn takes all that is in the inbox, runs one planner step, commits with one sync, and then
//! acts and replies. What arrives during a sync shares the next one, so load makes batches larger
//! rather than syncs more frequent. A failed commit stops the engine, because memory is then ahead
//! of the disk.

mod admission;
mod handle;
mod submission;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use stoker_common::api::{Found, ProgressUpdate, Sweep};
use stoker_common::config::{Config, ExecutorKind};
use stoker_common::document::Invalid;
use stoker_common::{Day, Job, JobId, PoolName, State, Timestamp};
use stoker_planner::{Action, Entry, Input, Notice, Order, Plan, Planner};
use tokio::sync::{broadcast, mpsc, watch};

pub(crate) use handle::{Handle, Stopped};
pub(crate) use submission::{Admitted, NotAdmitted, Provenance, Submission, Target, check_workdir};

use crate::executor::{Batch, Orders};
use crate::metrics::Metrics;
use crate::registry::Registries;
use crate::storage::Files;
use crate::storage::logs::Logs;
use crate::store::{self, Commit, Meta, Store};
use crate::vault::Vault;
use admission::Admission;
use handle::{Message, Reply};

const INBOX: usize = 1024;
/// How many events can be replayed over HTTP.
const EVENTS_KEPT: u64 = 10_000;
/// A clock that is out by more than this was set, or the process was paused.
const CLOCK_JUMP: Duration = Duration::from_secs(2);

/// Committed state, for replies to read.
pub(crate) struct View<'a> {
    pub(crate) planner: &'a Planner,
    pub(crate) store: &'a Store,
}

impl View<'_> {
    pub(crate) fn job(&self, id: JobId) -> Result<Option<Job>, store::Error> {
        self.planner.job(id).map_or_else(|| self.store.job(id), |job| Ok(Some(job)))
    }

    /// Adds to stored jobs what only the planner has: the latest progress, and why a job waits.
    pub(crate) fn freshen(&self, stored: Vec<Job>) -> Vec<Job> {
        let fresh =
            |job: Job| self.planner.job(job.id).filter(|it| it.state == job.state).unwrap_or(job);
        stored.into_iter().map(fresh).collect()
    }

    fn find(&self, id: JobId) -> Result<Option<Found>, store::Error> {
        Ok(match self.job(id)? {
            Some(job) => Some(Found::Job(Box::new(job))),
            None => Sweep::of(self.freshen(self.store.sweep(id)?)).map(Found::Sweep),
        })
    }
}

pub(crate) struct Engine {
    config: Arc<Config>,
    store: Arc<Store>,
    vault: Arc<Vault>,
    logs: Arc<Logs>,
    meta: Meta,
    planner: Planner,
    inbox: mpsc::Receiver<Message>,
    executors: BTreeMap<ExecutorKind, mpsc::UnboundedSender<Batch>>,
    providers: BTreeMap<PoolName, mpsc::UnboundedSender<Order>>,
    lookups: Option<mpsc::UnboundedSender<String>>,
    progress: broadcast::Sender<ProgressUpdate>,
    metrics: Arc<Metrics>,
    last_event: watch::Sender<u64>,
    clocks: (SystemTime, Instant),
}

impl Engine {
    pub(crate) fn new(
        config: Arc<Config>,
        store: Arc<Store>,
        vault: Arc<Vault>,
        logs: Arc<Logs>,
        files: Arc<Files>,
        meta: Meta,
    ) -> Result<(Self, Handle), crate::Error> {
        let stored = store.for_planner(Day::of(SystemTime::now().into()))?;
        // No executor would adopt such an attempt, and each removes what it has not adopted.
        if let Some(Entry { job, .. }) = stored.jobs.iter().find(|entry| {
            entry.job.state != State::Queued && !config.pools.contains_key(&entry.job.pool)
        }) {
            let message = format!(
                "has no pool `{}`, but job {} is running in it; keep the pool until its jobs have \
                 ended",
                job.pool, job.id
            );
            return Err(Invalid::new("pools", message).into());
        }
        if let Some((node, pool)) =
            stored.purchases().find(|(_, it)| !config.pools.contains_key(it))
        {
            let message = format!(
                "has no pool `{pool}`, but that pool is paying for node {node}; put it back and \
                 drain it, or put it back as `static` and remove the node by hand"
            );
            return Err(Invalid::new("pools", message).into());
        }
        let clocks = (SystemTime::now(), Instant::now());
        let planner = Planner::new(config.clone(), stored, clocks.0.into());
        let (sender, inbox) = mpsc::channel(INBOX);
        let last_event = watch::Sender::new(meta.event);
        let metrics = Arc::new(Metrics::new(&config));
        metrics.published.store(meta.published, Ordering::Relaxed);
        let handle = Handle {
            inbox: sender,
            last_event: last_event.subscribe(),
            progress: broadcast::Sender::new(INBOX),
            metrics,
            registries: Arc::new(Registries::new(config.clone(), Some(store.clone()))?),
            config: config.clone(),
            files,
        };
        let engine = Self {
            config,
            store,
            vault,
            logs,
            meta,
            planner,
            inbox,
            executors: BTreeMap::new(),
            providers: BTreeMap::new(),
            lookups: None,
            progress: handle.progress.clone(),
            metrics: handle.metrics.clone(),
            last_event,
            clocks,
        };
        Ok((engine, handle))
    }

    /// The effects for one kind of executor. The engine must never wait for an executor, which may
    /// be waiting for it, so the channel is bounded only by the number of attempts.
    pub(crate) fn attach(&mut self, kind: ExecutorKind) -> Orders {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.executors.insert(kind, sender);
        receiver
    }

    /// The orders for one pool's provider. There is never more than one outstanding.
    pub(crate) fn attach_provider(&mut self, pool: &PoolName) -> mpsc::UnboundedReceiver<Order> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.providers.insert(pool.clone(), sender);
        receiver
    }

    /// The tags that the planner wants looked up.
    pub(crate) fn attach_registries(&mut self) -> mpsc::UnboundedReceiver<String> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.lookups = Some(sender);
        receiver
    }

    /// Adopts what was running, then serves the inbox on a thread of its own.
    pub(crate) fn start(
        mut self,
    ) -> Result<tokio::task::JoinHandle<Result<(), store::Error>>, store::Error> {
        self.turn(Vec::new(), true)?;
        let runtime = tokio::runtime::Handle::current();
        Ok(tokio::task::spawn_blocking(move || {
            loop {
                let messages = runtime.block_on(self.receive());
                let stop = self.inbox.is_closed()
                    || messages.iter().any(|message| matches!(message, Message::ShutDown));
                self.turn(messages, false)?;
                if stop {
                    return Ok(());
                }
            }
        }))
    }

    /// Waits for messages, or for the planner's next deadline.
    async fn receive(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        let receiving = self.inbox.recv_many(&mut messages, INBOX);
        match self.planner.next_deadline() {
            Some(deadline) => drop(
                tokio::time::timeout(deadline.since(SystemTime::now().into()).to_std(), receiving)
                    .await,
            ),
            None => drop(receiving.await),
        }
        messages
    }

    fn turn(&mut self, messages: Vec<Message>, is_first: bool) -> Result<(), store::Error> {
        let (now, jumped) = self.read_clock();
        let view = View { planner: &self.planner, store: &self.store };
        let mut admission = Admission::new(&self.config, view, &self.vault, &mut self.meta, now);
        admission.inputs.extend(jumped.then_some(Input::ClockJumped));
        let mut replies = Vec::<Reply>::new();
        for message in messages {
            replies.extend(admission.take(message)?);
        }
        let (inputs, mut commit) = admission.finish();

        let plan = self.planner.step(inputs, now);
        self.record(&plan, &mut commit);
        for (account, &more) in &plan.spent {
            let mut spend = self.store.spend(account)?;
            spend += more;
            commit.put_spend(account, spend);
        }
        // The first turn stores the instance's name before any pod can carry it.
        if !commit.is_empty() || is_first {
            self.meta.commit += 1;
            let started = Instant::now();
            self.store.commit(commit, &self.meta)?;
            self.metrics.committed(started.elapsed());
        }

        self.metrics.spent(&plan.spent);
        self.act(plan, is_first);
        let view = View { planner: &self.planner, store: &self.store };
        replies.into_iter().for_each(|reply| reply(&view));
        self.metrics.turned(self.clocks.1.elapsed());
        Ok(())
    }

    /// The time, and whether some has passed in which no worker could have been heard.
    fn read_clock(&mut self) -> (Timestamp, bool) {
        let (wall, steady) =
            std::mem::replace(&mut self.clocks, (SystemTime::now(), Instant::now()));
        let expected = wall + self.clocks.1.duration_since(steady);
        let error =
            self.clocks.0.duration_since(expected).unwrap_or_else(|behind| behind.duration());
        let now = Timestamp::from(self.clocks.0);
        let overslept = self.planner.next_deadline().map(|deadline| now.since(deadline).to_std());
        (now, error.max(overslept.unwrap_or_default()) > CLOCK_JUMP)
    }

    fn record(&mut self, plan: &Plan, commit: &mut Commit) {
        plan.changed.values().for_each(|entry| commit.put_job(entry));
        plan.nodes.iter().for_each(|(name, record)| commit.set_node(name, record.as_ref()));
        plan.pools.iter().for_each(|(name, record)| commit.put_pool(name, record));
        if plan.events.is_empty() {
            return;
        }
        // Events that NATS has yet to take are kept however many there are.
        let expendable = if self.config.nats.is_some() { self.meta.published } else { u64::MAX };
        while self.meta.trimmed < self.meta.event.saturating_sub(EVENTS_KEPT).min(expendable) {
            self.meta.trimmed += 1;
            commit.remove_event(self.meta.trimmed);
        }
        for job in &plan.events {
            self.meta.event += 1;
            commit.put_event(self.meta.event, job);
        }
    }

    fn act(&mut self, plan: Plan, is_first: bool) {
        for effect in &plan.effects {
            match effect.action {
                Action::Start(..) | Action::Adopt { .. } => self.logs.begin(effect.attempt),
                Action::Release => self.logs.end(effect.attempt),
                Action::Stop => {}
            }
        }
        for (&kind, executor) in &self.executors {
            let is_its = |pool| self.config.pools.get(pool).is_some_and(|it| it.executor == kind);
            let batch = Batch {
                effects: plan.effects.iter().filter(|it| is_its(&it.pool)).cloned().collect(),
                chores: plan.chores.iter().filter(|it| is_its(&it.pool)).cloned().collect(),
            };
            if !batch.effects.is_empty() || !batch.chores.is_empty() || is_first {
                let _ = executor.send(batch);
            }
        }
        for (pool, order) in plan.orders {
            let _ = self.providers.get(&pool).map(|provider| provider.send(order));
        }
        for image in plan.lookups {
            let _ = self.lookups.as_ref().map(|lookups| lookups.send(image));
        }
        for (pool, notice) in &plan.notices {
            self.tell_operator(pool, notice);
        }
        for update in plan.progress {
            let _ = self.progress.send(update);
        }
        for job in &plan.events {
            let message = job.message.as_deref().unwrap_or(if job.state == State::Queued {
                "accepted"
            } else {
                "the command has started"
            });
            let attempt = job
                .attempts
                .last()
                .map(|attempt| attempt.number)
                .filter(|_| job.state != State::Queued);
            let Job { id, project, pool, state, .. } = job;
            tracing::info!(job = %id, attempt, %project, %pool, %state, "{message}");
            self.metrics.changed(job);
        }
        self.last_event
            .send_if_modified(|last| std::mem::replace(last, self.meta.event) != self.meta.event);
    }

    fn tell_operator(&self, pool: &PoolName, notice: &Notice) {
        if self.config.pools.get(pool).is_some_and(|pool| pool.executor == ExecutorKind::Local) {
            return;
        }
        match notice {
            Notice::NodeIs { node, state } => {
                tracing::info!(%pool, node, %state, "the node is {state}")
            }
            Notice::Released(node) => tracing::info!(%pool, node, "the node is released"),
            Notice::NodeFailed(it) => {
                tracing::warn!(%pool, node = it.node, "the node {}", it.message)
            }
            Notice::Pulled { .. } => {}
            Notice::Trouble(cause) => tracing::warn!(%pool, "{}", cause.message),
        }
        self.metrics.noticed(pool, notice);
    }
}
