//! Drives a back end that has to be asked what it has.
//!
//! Each inventory is compared with the attempts that the planner has asked for. What is missing is
//! launched, what has ended is reported, and whatever else is this pool's is removed. Nothing here
//! stops a job: its worker hears of that at its next renewal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{AbortHandle, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use stoker_common::{AttemptId, Reason};
use stoker_planner::{Action, Effect, Fault, FaultKind, Input, Node, NodeOp, Stage, Status};
use tokio::time::Instant;

use super::pool::{Launch, PoolContext};
use super::{Batch, Batches, ExecutorContext};
use crate::util::messages::FailureLog;

/// The pause between inventories grows from the first of these while nothing changes. A worker that
/// has been sent away is explained within the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
const IDLE_PAUSE: Duration = Duration::from_secs(30);
/// How long a worker whose attempt is over has to exit by itself.
const LINGER: Duration = Duration::from_secs(2);
const FIRST_RETRY: stoker_common::Duration = stoker_common::Duration::seconds(2);
const FIRST_RETRY_FOR_STOCK: stoker_common::Duration = stoker_common::Duration::seconds(30);
const LONGEST_RETRY: stoker_common::Duration = stoker_common::Duration::minutes(5);
/// A machine that boots, is billed and then fails looks the same, so that must not go on for ever.
const MOST_STOCK_OUTS: u32 = 12;

/// Any of these may be dropped half-way, or repeated.
pub(super) trait Backend: Send + Sync + 'static {
    fn pool(&self) -> &PoolContext;

    fn inventory(&self) -> impl Future<Output = Result<Inventory, Fault>> + Send;

    /// Whether some of the `leftovers` of ended attempts must go first, with that many `others` live.
    fn is_in_the_way(&self, _: &Launch, _leftovers: &[&ObservedAttempt], _others: usize) -> bool {
        false
    }

    /// It may tell `context` how it is getting on.
    fn launch(
        &self,
        it: &Launch,
        context: &ExecutorContext,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Follows a launch that has been dropped.
    fn abandon(&self, _attempt: AttemptId) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Looks further into one rank of an attempt that is over or gone, and was last on `node`.
    fn explain(
        &self,
        attempt: AttemptId,
        node: Option<&str>,
        seen: Status,
    ) -> impl Future<Output = Result<Status, Fault>> + Send;

    /// Takes it at least one step towards being gone.
    fn remove(&self, observed: &ObservedAttempt) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Gives what the planner is to be told.
    fn apply_node_op(&self, _op: NodeOp) -> impl Future<Output = Option<Input>> + Send {
        async { None }
    }
}

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) nodes: Vec<Node>,
    pub(super) observed: Vec<ObservedAttempt>,
    /// The attempts whose machine failed before anything of theirs ran. They are launched again.
    pub(super) stocked_out: BTreeSet<AttemptId>,
    /// Some part could not be looked at, so what is missing may be there.
    pub(super) has_gaps: bool,
    /// Why no more jobs are to be sent.
    pub(super) trouble: Option<String>,
}

/// Something that exists for an attempt.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ObservedAttempt {
    pub(super) attempt: AttemptId,
    /// What the back end removes it by.
    pub(super) handle: String,
    pub(super) node: Option<String>,
    /// Only the planner knows whether a command has started, so one that runs is `Starting` too.
    pub(super) status: Status,
}

impl ObservedAttempt {
    pub(super) fn is_over(&self) -> bool {
        !matches!(self.status, Status::Starting(..) | Status::Disrupted(_))
    }

    fn is_unplaced(&self) -> bool {
        matches!(self.status, Status::Starting(Stage::Unplaced(_), _))
    }
}

/// An attempt that the planner holds to be live.
struct Tracked {
    /// A back end that takes several runs them as one, under rank 0's id.
    ranks: u32,
    /// Kept until it is seen to have a machine.
    launch: Option<Arc<Launch>>,
    launching: Option<AbortHandle>,
    failures: u32,
    /// How many machines have failed to come up for it.
    stock_outs: u32,
    retry_at: Instant,
    /// An inventory that began before this may have missed it.
    known_since: Instant,
    node: Option<String>,
    is_over: bool,
}

enum Done {
    Listed(Instant, Result<Inventory, Fault>),
    Launched(AttemptId, Result<(), Fault>),
    Removed((AttemptId, String), Result<(), Fault>),
    Unexplained(AttemptId, Fault),
    Found(Option<Box<Input>>),
}

struct Driver<B> {
    context: ExecutorContext,
    backend: Arc<B>,
    attempts: BTreeMap<AttemptId, Tracked>,
    released: BTreeMap<AttemptId, Instant>,
    removing: BTreeSet<(AttemptId, String)>,
    /// None of it is spawned, so all of it stands still while the fence is shut.
    work: FuturesUnordered<BoxFuture<'static, Done>>,
    /// `None` while one is under way.
    next_listing: Option<Instant>,
    changed: Instant,
    // What was last seen, and what the planner was last told.
    observed: Vec<ObservedAttempt>,
    stocked_out: BTreeSet<AttemptId>,
    nodes: BTreeMap<String, Option<Node>>,
    trouble: Option<Option<String>>,
    failure_log: FailureLog,
}

pub(super) async fn run(context: ExecutorContext, backend: impl Backend, mut batches: Batches) {
    let mut driver = Driver {
        context,
        backend: Arc::new(backend),
        attempts: BTreeMap::new(),
        released: BTreeMap::new(),
        removing: BTreeSet::new(),
        work: FuturesUnordered::new(),
        next_listing: Some(Instant::now()),
        changed: Instant::now(),
        observed: Vec::new(),
        stocked_out: BTreeSet::new(),
        nodes: BTreeMap::new(),
        trouble: None,
        failure_log: FailureLog::default(),
    };
    driver.take(batches.recv().await.unwrap_or_default());
    loop {
        let due = driver.next_listing;
        tokio::select! {
            biased;
            batch = batches.recv() => match batch {
                Some(batch) => driver.take(batch),
                None => return,
            },
            Some(done) = driver.work.next() => driver.note(done).await,
            () = tokio::time::sleep_until(due.unwrap_or(driver.changed)), if due.is_some() => {
                let (backend, began) = (driver.backend.clone(), Instant::now());
                driver.next_listing = None;
                let listing = async move { Done::Listed(began, backend.inventory().await) };
                driver.work.push(listing.boxed());
            }
        }
    }
}

impl<B: Backend> Driver<B> {
    fn poll_within(&mut self, soon: Duration) {
        self.changed = Instant::now();
        self.next_listing = self.next_listing.map(|due| due.min(self.changed + soon));
    }

    fn take(&mut self, Batch { effects, node_ops }: Batch) {
        for Effect { attempt, action, .. } in effects {
            match action {
                _ if attempt.rank > 0 => {
                    let whole = self.attempts.entry(attempt.at(0));
                    whole.and_modify(|it| it.ranks = it.ranks.max(attempt.rank + 1));
                }
                Action::Start(job, terms) => {
                    let token = |rank| self.context.vault.token(attempt.at(rank));
                    let tokens = (0..job.needs.ranks()).map(token).collect();
                    let launch = Launch { attempt, job, terms, tokens };
                    self.track(attempt, Some(Arc::new(launch)), None);
                }
                Action::Adopt { node } => self.track(attempt, None, node),
                Action::Stop => {}
                Action::Release => self.release(attempt),
            }
        }
        for op in node_ops {
            let backend = self.backend.clone();
            let applying = async move { backend.apply_node_op(op).await.map(Box::new) };
            self.work.push(applying.map(Done::Found).boxed());
            self.poll_within(PAUSES.0);
        }
    }

    fn track(&mut self, attempt: AttemptId, launch: Option<Arc<Launch>>, node: Option<String>) {
        let now = Instant::now();
        self.attempts.entry(attempt).or_insert(Tracked {
            node: node.or_else(|| launch.as_ref()?.node().cloned()),
            launch,
            ranks: 1,
            launching: None,
            failures: 0,
            stock_outs: 0,
            retry_at: now,
            known_since: now,
            is_over: false,
        });
        self.poll_within(Duration::ZERO);
    }

    fn release(&mut self, attempt: AttemptId) {
        if let Some(launching) = self.attempts.remove(&attempt).and_then(|it| it.launching) {
            launching.abort();
            let backend = self.backend.clone();
            let abandoning = async move { backend.abandon(attempt).await };
            self.work.push(abandoning.map(|()| Done::Found(None)).boxed());
        }
        self.released.insert(attempt, Instant::now());
        self.poll_within(PAUSES.0);
    }

    async fn note(&mut self, done: Done) {
        match done {
            Done::Listed(began, inventory) => {
                let trouble = match inventory {
                    Ok(Inventory { nodes, observed, stocked_out, has_gaps, trouble }) => {
                        // Nodes first, so that a retry does not go to the one that has just failed.
                        self.report_nodes(nodes).await;
                        self.stocked_out = stocked_out;
                        self.reconcile(began, observed, has_gaps).await;
                        trouble
                    }
                    Err(fault) => Some(fault.message),
                };
                self.report_trouble(trouble).await;
                let is_idle = self.attempts.is_empty() && self.observed.is_empty();
                let longest = if is_idle { IDLE_PAUSE } else { PAUSES.1 };
                let pause = (self.changed.elapsed() / 8).clamp(PAUSES.0, longest);
                self.next_listing = Some(Instant::now() + pause);
            }
            Done::Launched(attempt, outcome) => self.launched(attempt, outcome).await,
            Done::Removed(what, outcome) => {
                self.removing.remove(&what);
                if let Err(fault) = outcome {
                    self.failure_log.warn(&format!("remove attempt {}", what.0), fault.message);
                }
            }
            Done::Unexplained(attempt, fault) => {
                self.failure_log.warn("find out how an attempt has ended", fault.message);
                self.attempts.entry(attempt).and_modify(|it| it.is_over = false);
            }
            Done::Found(None) => {}
            Done::Found(Some(input)) => {
                // The planner goes by that until it is told of the node again.
                if let Input::Cordoned { node, .. } = &*input {
                    self.nodes.entry(node.clone()).and_modify(|told| *told = None);
                }
                self.context.engine.tell(*input).await;
            }
        }
    }

    async fn report_trouble(&mut self, message: Option<String>) {
        if let Some(message) = &message {
            let stage = stage_for(self.backend.pool(), Reason::ProviderError);
            for (&attempt, _) in self.attempts.iter().filter(|(_, it)| it.launch.is_some()) {
                self.context.observe(attempt, Status::Starting(stage, message.clone())).await;
            }
        }
        if self.trouble.replace(message.clone()).as_ref() != Some(&message) {
            let pool = self.backend.pool().name.clone();
            message.iter().for_each(|message| tracing::warn!(%pool, "{message}"));
            self.context.engine.tell(Input::PoolTrouble { pool, message }).await;
        }
    }

    async fn report_nodes(&mut self, nodes: Vec<Node>) {
        let mut told = std::mem::take(&mut self.nodes);
        for node in nodes {
            if told.remove(&node.name).flatten().as_ref() != Some(&node) {
                self.context.engine.tell(Input::NodeSeen(Box::new(node.clone()))).await;
                self.changed = Instant::now();
            }
            self.nodes.insert(node.name.clone(), Some(node));
        }
        for name in told.into_keys() {
            self.context.engine.tell(Input::NodeGone(name)).await;
        }
    }

    async fn reconcile(&mut self, began: Instant, observed: Vec<ObservedAttempt>, has_gaps: bool) {
        if self.observed != observed {
            (self.observed, self.changed) = (observed, Instant::now());
        }
        let can_tell = |it: &Tracked| it.launching.is_none() && it.known_since <= began;
        let open = self.attempts.iter().filter(|(_, it)| can_tell(it) && !it.is_over);
        for attempt in open.map(|(&attempt, _)| attempt).collect::<Vec<_>>() {
            self.follow(attempt, has_gaps).await;
        }
        self.released.retain(|_, at| at.elapsed() < LINGER);
        for it in self.observed.iter().filter(|it| !self.attempts.contains_key(&it.attempt)) {
            let what = (it.attempt, it.handle.clone());
            let may_stay = self.released.contains_key(&it.attempt) && !it.is_over();
            if (it.is_unplaced() || !may_stay) && self.removing.insert(what.clone()) {
                let (backend, it) = (self.backend.clone(), it.clone());
                self.work
                    .push(async move { Done::Removed(what, backend.remove(&it).await) }.boxed());
            }
        }
    }

    fn must_wait(&self, launch: &Launch) -> bool {
        let is_left = |it: &&ObservedAttempt| !self.attempts.contains_key(&it.attempt);
        let leftovers: Vec<_> = self.observed.iter().filter(is_left).collect();
        let others = self.attempts.iter().filter(|&(&attempt, it)| {
            it.launching.is_some() || self.observed.iter().any(|it| it.attempt == attempt)
        });
        self.backend.is_in_the_way(launch, &leftovers, others.count())
    }

    async fn follow(&mut self, attempt: AttemptId, has_gaps: bool) {
        let launch = self.attempts.get(&attempt).and_then(|it| it.launch.as_ref());
        let must_wait = launch.is_some_and(|launch| self.must_wait(launch));
        let Some(tracked) = self.attempts.get_mut(&attempt) else { return };
        let (backend, context) = (self.backend.clone(), self.context.clone());
        // A launch that has failed may have left a trace, and one that was repeated may have left two.
        let has_failed = tracked.launch.is_some() && tracked.failures > 0;
        let is_stocked_out = tracked.launch.is_some()
            && self.stocked_out.contains(&attempt)
            && tracked.stock_outs < MOST_STOCK_OUTS;
        let is_a_trace = |it: &ObservedAttempt| {
            (has_failed && matches!(it.status, Status::Vanished(_)))
                || (is_stocked_out && it.is_over())
        };
        let own = self.observed.iter().filter(|it| it.attempt == attempt && !is_a_trace(it));
        let seen =
            own.min_by_key(|it| (!matches!(it.status, Status::Starting(..)), it.is_unplaced()));
        if let Some(node) = seen.and_then(|it| it.node.clone())
            && tracked.node.replace(node.clone()).as_ref() != Some(&node)
        {
            context.observe(attempt, Status::On(node)).await;
        }
        match (seen, tracked.launch.clone()) {
            (Some(it), _) if !it.is_over() => {
                tracked.launch.take_if(|_| !it.is_unplaced());
                let mut status = it.status.clone();
                if let Status::Starting(Stage::Unplaced(reason @ Reason::PoolFull), _) = &mut status
                    && tracked.stock_outs > 0
                {
                    *reason = Reason::OutOfStock;
                }
                context.observe(attempt, status).await;
            }
            (None, Some(_)) if Instant::now() < tracked.retry_at => {}
            (None, None) if has_gaps => {}
            (None, Some(_)) if must_wait => {
                let stage = stage_for(backend.pool(), Reason::MakingRoom);
                let message = "waiting for what is left of an earlier job to go".to_owned();
                context.observe(attempt, Status::Starting(stage, message)).await;
            }
            (None, Some(launch)) => {
                let (work, handle) =
                    abortable(async move { backend.launch(&launch, &context).await });
                tracked.launching = Some(handle);
                tracked.stock_outs += u32::from(is_stocked_out && !has_failed);
                let done = move |it: Result<_, _>| {
                    it.map_or(Done::Found(None), |outcome| Done::Launched(attempt, outcome))
                };
                self.work.push(work.map(done).boxed());
            }
            (seen, _) => {
                tracked.is_over = true;
                let gone = || Status::Vanished(Reason::Lost.because("nothing is left of it"));
                let (seen, node) =
                    (seen.map_or_else(gone, |it| it.status.clone()), tracked.node.clone());
                for attempt in (0..tracked.ranks).map(|rank| attempt.at(rank)) {
                    let (backend, node, seen) = (backend.clone(), node.clone(), seen.clone());
                    let explaining = async move {
                        match backend.explain(attempt, node.as_deref(), seen).await {
                            Ok(status) => {
                                Done::Found(Some(Input::Observed { attempt, status }.into()))
                            }
                            Err(fault) => Done::Unexplained(attempt.at(0), fault),
                        }
                    };
                    self.work.push(explaining.boxed());
                }
            }
        }
    }

    /// After a failure it is launched again only if an inventory shows that nothing came of this.
    async fn launched(&mut self, attempt: AttemptId, outcome: Result<(), Fault>) {
        self.poll_within(Duration::ZERO);
        let Some(tracked) = self.attempts.get_mut(&attempt) else { return };
        let is_shortage = outcome.as_ref().is_err_and(|fault| fault.kind == FaultKind::Shortage);
        let (first, reason) = match is_shortage {
            true => (FIRST_RETRY_FOR_STOCK, Reason::OutOfStock),
            false => (FIRST_RETRY, Reason::ProviderError),
        };
        (tracked.launching, tracked.known_since) = (None, self.changed);
        tracked.retry_at = self.changed + first.doubled(tracked.failures, LONGEST_RETRY).to_std();
        let Err(Fault { kind, message }) = outcome else { return tracked.failures = 0 };
        tracked.failures += 1;
        let status = match kind {
            FaultKind::Refused => {
                let message = format!("{message}; check `pools.{}`", self.backend.pool().name);
                Status::FalseStart(Reason::Configuration.because(message))
            }
            _ => {
                let stage = stage_for(self.backend.pool(), reason);
                Status::Starting(stage, format!("{message}; trying again"))
            }
        };
        self.context.observe(attempt, status).await;
    }
}

/// Waiting is free until there is a machine. On one that is paid for, it has a deadline.
fn stage_for(pool: &PoolContext, reason: Reason) -> Stage {
    if pool.settings.executor.places() { Stage::Unplaced(reason) } else { Stage::Launching }
}
