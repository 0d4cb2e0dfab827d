//! One turn of the engine: admit, plan, commit, act and reply, in that order.
//!
//! It reads no clock and starts no task, so the simulation runs it just as it is.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use stoker_common::api::{Control, Found, Sweep};
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use stoker_common::{AttemptId, Day, Duration, Environment, Job, JobId, Reason, State, Timestamp};
use stoker_planner::{Input, JobEntry, Plan, Planner, Status, Stored};

use super::handle::Message;
use super::transaction::Transaction;
use crate::store::{self, Change, Commit, Meta, Point, Store, Vault};

/// How many events can be replayed over HTTP.
const EVENTS_KEPT: u64 = 10_000;
/// A clock that is out by more than this was set, or the process was paused.
const CLOCK_JUMP: Duration = Duration::seconds(2);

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

    /// What the planner is to know of a job or a sweep that others need. `new` has its jobs if the
    /// store has yet to.
    pub(super) fn parent(&self, id: JobId, new: Vec<Job>) -> Result<Input, store::Error> {
        let mut ended = self.store.sweep_entries(id)?;
        ended.extend(self.store.entry(id)?);
        let mut jobs = Vec::from_iter(ended.iter().map(|it| it.job.clone()).chain(new));
        ended.retain(|it| it.job.state.is_final());
        // A retry has only the settings that failed, and the best may be among the others.
        let mut continued = jobs.first().filter(|it| it.id != id).and_then(|it| it.continues);
        while let Some(sweep) = continued {
            let mut earlier = self.store.sweep_entries(sweep)?;
            continued = earlier.first().and_then(|it| it.job.continues);
            let repeated: BTreeSet<_> = jobs.iter().map(|it| &*it.matrix).collect();
            earlier.retain(|it| !repeated.contains(&*it.job.matrix));
            jobs.extend(earlier.iter().map(|it| it.job.clone()));
            ended.extend(earlier);
        }
        Ok(Input::Parent { id, ended })
    }

    pub(super) fn find(&self, id: JobId) -> Result<Option<Found>, store::Error> {
        Ok(match self.job(id)? {
            Some(job) => Some(Found::Job(Box::new(job))),
            None => Sweep::of(self.freshen(self.store.sweep(id)?)).map(Found::Sweep),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    pub(crate) wall: Timestamp,
    /// Since any fixed moment, on a clock that cannot be set.
    pub(crate) steady: Duration,
}

/// Why there can be no more turns. Memory may be ahead of what is durable.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EngineError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("another dispatcher leads")]
    Deposed,
}

/// What a turn needs of the world.
pub(crate) trait EngineIo {
    /// Returns once the changes, which lead to `point`, are in the stream, if there is one.
    fn replicate(&mut self, changes: &[Change], point: Point) -> Result<(), EngineError>;

    /// Returns once it is sure that no other dispatcher led when the turn's messages came.
    fn confirm(&mut self) -> Result<(), EngineError>;

    /// Carries out a plan that is durable.
    fn act(&mut self, plan: Plan, last_event: u64, is_first: bool);
}

pub(crate) struct Core {
    pub(super) config: Arc<Config>,
    pub(super) store: Arc<Store>,
    pub(super) vault: Arc<Vault>,
    pub(super) meta: Meta,
    pub(super) planner: Planner,
    /// The bits that ids are made of.
    pub(super) random: Box<dyn FnMut() -> u64 + Send>,
    pub(super) clocks: Clocks,
    /// The last few environments to be published, and when. A submission that is on its way may
    /// have just missed one.
    pub(super) published: VecDeque<(Timestamp, Environment)>,
    /// Until the first turn, what it has to begin with.
    opening: Option<Vec<Input>>,
}

impl Core {
    pub(crate) fn new(
        config: Arc<Config>,
        (store, vault): (Arc<Store>, Arc<Vault>),
        term: Option<String>,
        random: Box<dyn FnMut() -> u64 + Send>,
        clocks: Clocks,
    ) -> Result<Self, crate::util::Error> {
        let mut meta = Meta { term, ..vault.verify_key(store.meta()?)? };
        let stored = store.for_planner(Day::of(clocks.wall))?;
        check_fit(&config, &stored)?;
        let mut opening = Vec::new();
        // They may have run since the backup was made, and only the operator can tell.
        if std::mem::take(&mut meta.is_restored) && !stored.jobs.is_empty() {
            let pools = config.pools.keys().cloned();
            opening.extend(pools.map(|pool| Input::ControlPool(pool, Control::Pause)));
            let lost = Reason::Lost.because("it was starting when the backup was made");
            for attempt in stored.jobs.iter().filter_map(|entry| entry.job.last_attempt()) {
                opening.push(Input::Observed { attempt, status: Status::FalseStart(lost.clone()) });
            }
        }
        let planner = Planner::new(config.clone(), stored, clocks.wall);
        for id in planner.awaited_parents() {
            opening.push(View { planner: &planner, store: &store }.parent(id, Vec::new())?);
        }
        let (published, opening) = (VecDeque::new(), Some(opening));
        Ok(Self { config, store, vault, meta, planner, random, clocks, published, opening })
    }

    /// Has the first turn begin with the attempts that jobs have had since their backup.
    pub(crate) fn recall(&mut self, attempts: Vec<AttemptId>) {
        self.opening.get_or_insert_default().splice(..0, attempts.into_iter().map(Input::Recalled));
    }

    pub(crate) fn meta(&self) -> &Meta {
        &self.meta
    }

    pub(super) fn view(&self) -> View<'_> {
        View { planner: &self.planner, store: &self.store }
    }

    /// How long after the last turn there must be another, even if no message comes.
    pub(crate) fn next_turn_in(&self) -> Option<Duration> {
        self.planner.next_deadline().map(|deadline| deadline.since(self.clocks.wall))
    }

    pub(crate) fn turn(
        &mut self,
        messages: Vec<Message>,
        clocks: Clocks,
        io: &mut impl EngineIo,
    ) -> Result<(), EngineError> {
        let (is_first, has_jumped) = (self.opening.is_some(), self.set_clocks(clocks));
        let mut inputs = self.opening.take().unwrap_or_default();
        inputs.extend(has_jumped.then_some(Input::ClockJumped));
        let mut transaction = Transaction::new(self, inputs);
        let mut replies = Vec::new();
        for message in messages {
            replies.extend(transaction.take(message)?);
        }
        let Transaction { inputs, mut commit, .. } = transaction;

        let plan = self.planner.step(inputs, clocks.wall);
        self.record(&plan, &mut commit)?;
        for (account, &more) in &plan.spent {
            let mut spend = self.store.spend(account)?;
            spend += more;
            commit.put_spend(account, spend);
        }
        // The first turn stores the instance's name before any pod can carry it.
        if !commit.is_empty() || is_first {
            self.meta.commit += 1;
            let changes = commit.close(&self.meta);
            io.replicate(&changes, self.meta.point())?;
            self.store.apply(changes)?;
        } else {
            // A renewal is not stored, yet its answer lets a job run on.
            io.confirm()?;
        }

        io.act(plan, self.meta.event, is_first);
        replies.into_iter().for_each(|reply| reply(&self.view()));
        Ok(())
    }

    /// Returns whether time has passed, or seems to have, in which no worker could be heard.
    fn set_clocks(&mut self, now: Clocks) -> bool {
        let before = std::mem::replace(&mut self.clocks, now);
        let expected = before.wall + (now.steady - before.steady);
        let error = now.wall.since(expected).max(expected.since(now.wall));
        let overslept = self.planner.next_deadline().map(|deadline| now.wall.since(deadline));
        error.max(overslept.unwrap_or_default()) > CLOCK_JUMP
    }

    fn record(&mut self, plan: &Plan, commit: &mut Commit) -> Result<(), store::Error> {
        plan.changed.values().try_for_each(|entry| commit.put_job(entry, &self.store))?;
        plan.nodes.iter().for_each(|(name, record)| commit.set_node(name, record.as_ref()));
        plan.pools.iter().for_each(|(name, record)| commit.put_pool(name, record));
        if plan.events.is_empty() {
            return Ok(());
        }
        // Events that NATS has yet to take are kept however many there are.
        let expendable = if self.config.nats.is_some() { self.meta.published } else { u64::MAX };
        while self.meta.trimmed < self.meta.event.saturating_sub(EVENTS_KEPT).min(expendable) {
            self.meta.trimmed += 1;
            commit.remove_event(self.meta.trimmed);
        }
        commit.put_events(self.meta.event + 1, &plan.events);
        self.meta.event += plan.events.len() as u64;
        Ok(())
    }
}

/// Refuses a config that would strand a job or a node.
fn check_fit(config: &Config, stored: &Stored) -> Result<(), Invalid> {
    // No executor would adopt such an attempt, and each removes what it has not adopted.
    if let Some(JobEntry { job, .. }) = stored.jobs.iter().find(|entry| {
        entry.job.state != State::Queued && !config.pools.contains_key(&entry.job.pool)
    }) {
        let message = format!(
            "has no pool `{}`, but job {} is running in it; keep the pool until its jobs have \
                 ended",
            job.pool, job.id
        );
        return Err(Invalid::new("pools", message));
    }
    if let Some((node, pool)) = stored.purchases().find(|(_, it)| !config.pools.contains_key(it)) {
        let message = format!(
            "has no pool `{pool}`, but that pool is paying for node {node}; put it back and \
                 drain it, or put it back as `static` and remove the node by hand"
        );
        return Err(Invalid::new("pools", message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use stoker_common::document::read;
    use stoker_planner::{Node, record, route};
    use tokio::sync::{broadcast, mpsc, watch};

    use super::*;
    use crate::engine::Handle;

    struct Alone;

    impl EngineIo for Alone {
        fn replicate(&mut self, _: &[Change], _: Point) -> Result<(), EngineError> {
            Ok(())
        }

        fn confirm(&mut self) -> Result<(), EngineError> {
            Ok(())
        }

        fn act(&mut self, _: Plan, _: u64, _: bool) {}
    }

    fn at(steady: Duration) -> Clocks {
        Clocks { wall: Timestamp::default() + steady, steady }
    }

    /// The worker `w` has claimed the job's first attempt.
    fn with_a_running_job() -> (Core, JobId, tempfile::TempDir) {
        let (dir, config) =
            (tempfile::tempdir().unwrap(), Arc::new(read::<Config>(b"{}").unwrap()));
        let (store, vault) = (Store::open(dir.path()), Vault::new(&"a".repeat(64).into()));
        let (state, now) = ((store.unwrap().into(), vault.unwrap().into()), Duration::ZERO);
        let mut core = Core::new(config.clone(), state, None, Box::new(|| 0), at(now)).unwrap();

        let (id, spec) = (JobId::from_bits(1), read(b"{kind: rl, command: x}").unwrap());
        let job = record(id, <_>::default(), &spec, route(&config, &spec).unwrap(), at(now).wall);
        let node = Input::NodeSeen(Node::boundless("n".into(), [job.pool.clone()]).into());
        let claim =
            Input::Claim { attempt: AttemptId::new(id, 1), worker: "w".into(), address: None };
        for input in [node, Input::Submit { number: 1, job: job.into() }, claim] {
            core.turn(vec![Message::Tell(input)], at(now), &mut Alone).unwrap();
        }
        (core, id, dir)
    }

    #[tokio::test]
    async fn one_turn_answers_with_the_state_before_an_input_and_after_it() {
        let ((mut core, id, _dir), (inbox, mut messages)) =
            (with_a_running_job(), mpsc::channel(1));
        let (last_event, progress) = (watch::channel(0).1, broadcast::Sender::new(1));
        let engine = Handle { inbox, last_event, progress };
        let (attempt, report) = (AttemptId::new(id, 1), Reason::Configuration.because("x").into());
        let finish = Input::Finish { attempt, worker: "w".into(), report };
        let state = move |view: &View| view.planner.job(id).map(|job| job.state);
        let turn = async {
            core.turn(Vec::from_iter(messages.recv().await), at(Duration::ZERO), &mut Alone)
        };
        let (states, _) = tokio::join!(engine.ask_around(state, finish, state), turn);
        assert_eq!(states.unwrap(), (Some(State::Running), None));
    }

    #[test]
    fn a_dispatcher_that_was_paused_for_longer_than_a_lease_gives_the_worker_a_new_one() {
        let (mut core, id, _dir) = with_a_running_job();
        let config = core.config.clone();
        let state = |core: &Core| core.planner.job(id).unwrap().state;

        let woken = config.attempts.lease + Duration::minutes(60);
        let mut now = woken;
        core.turn(Vec::new(), at(now), &mut Alone).unwrap();
        while state(&core) == State::Running {
            now = now + core.next_turn_in().unwrap();
            core.turn(Vec::new(), at(now), &mut Alone).unwrap();
        }
        assert!(now - woken >= config.attempts.lease, "it was given up after {}", now - woken);
    }
}
