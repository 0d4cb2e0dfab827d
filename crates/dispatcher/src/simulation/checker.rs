//! Holds the promises. It shares no logic with the planner, and knows only what clients were told,
//! what is in the event log, and what really ran.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::config::Config;
use stoker_common::{AttemptId, Job, JobId, PoolName, Reason, State};

use super::fate::Fate;
use crate::store::Store;

#[derive(Default)]
pub(super) struct Checker {
    /// How many GPUs a node of each pool has.
    cards: BTreeMap<PoolName, u32>,
    /// The jobs that each client has been told are its own.
    acknowledged: BTreeMap<String, Vec<JobId>>,
    events: Vec<(JobId, State)>,
    latest: BTreeMap<JobId, Job>,
    /// The node of each rank that could have started its command.
    ready: BTreeMap<AttemptId, String>,
    /// The ranks that the store has as ended, of attempts that have not.
    given_up: BTreeSet<AttemptId>,
    started: BTreeSet<AttemptId>,
    /// The attempts that have lost a rank.
    maimed: BTreeSet<AttemptId>,
    running: BTreeSet<AttemptId>,
    completed: BTreeSet<AttemptId>,
    /// The nodes that have had a fault of their own.
    failed: BTreeSet<String>,
    broken: Option<String>,
}

impl Checker {
    pub(super) fn new(config: &Config) -> Self {
        let cards = config.pools.iter().map(|(name, pool)| (name.clone(), pool.node.gpus));
        Self { cards: cards.collect(), ..Self::default() }
    }

    pub(super) fn verdict(&self) -> Result<(), String> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    fn require(&mut self, holds: bool, promise: u8, otherwise: impl std::fmt::Display) {
        if !holds {
            self.broken.get_or_insert(format!("promise {promise}: {otherwise}"));
        }
    }

    pub(super) fn acknowledged(&mut self, jobs: &[Job]) {
        let (name, ids) = (&jobs[0].name, jobs.iter().map(|job| job.id).collect::<Vec<_>>());
        let is_same = *self.acknowledged.entry(name.clone()).or_insert(ids.clone()) == ids;
        self.require(is_same, 1, format_args!("{name} was told of two different jobs"));
    }

    /// Reads what a leader would now publish, from the last event that was read before.
    pub(super) fn read_events(&mut self, fate: &Fate, store: &Store, last: u64) {
        let known = self.events.len() as u64;
        self.require(last >= known, 1, format_args!("events {last} to {known} are lost"));
        let gangs = self
            .latest
            .values()
            .filter(|it| it.state == State::Running && it.needs.nodes.is_some());
        for job in gangs.filter_map(|it| store.job(it.id).unwrap()) {
            let ranks = (0..).zip(&job.attempts.last().unwrap().ranks);
            let ended = ranks.filter(|(_, it)| it.reason.is_some());
            self.given_up.extend(ended.map(|(rank, _)| job.last_attempt().unwrap().at(rank)));
        }
        if last <= known {
            return;
        }
        for (number, job) in store.events(known.saturating_sub(1), usize::MAX).unwrap() {
            let Job { id, state, reason, .. } = job;
            if let Some(&earlier) = self.events.get(number as usize - 1) {
                self.require(earlier == (id, state), 1, format_args!("event {number} has changed"));
                continue;
            }
            let message = job.message.as_deref().unwrap_or_default();
            fate.tell(format_args!("{id} is {state}: {message}"));
            self.events.push((id, state));
            let had_ended = self.latest.get(&id).is_some_and(|before| before.state.is_final());
            self.require(!had_ended, 1, format_args!("{id} is {state} after its end"));
            let open = job.attempts.iter().filter(|attempt| attempt.finished_at.is_none()).count();
            let otherwise = format_args!("{id} has {open} open attempts");
            self.require(open <= usize::from(!state.is_final()), 2, otherwise);
            let has_worked = job.last_attempt().is_some_and(|it| {
                (0..job.needs.nodes.unwrap_or(1)).all(|rank| self.completed.contains(&it.at(rank)))
            });
            let is_earned = state != State::Succeeded || has_worked;
            let otherwise = format_args!("{id} is {reason:?} on the strength of another attempt");
            self.require(is_earned, 2, otherwise);
            for attempt in job.attempts.iter().filter(|it| it.reason == Some(Reason::NodeLost)) {
                let node = attempt.failed_node().cloned().unwrap_or_default();
                let is_fair = attempt.started_at.is_none() || self.failed.contains(&node);
                let otherwise = format_args!("{node} is sound, and is given up under {id}");
                self.require(is_fair, 3, otherwise);
            }
            self.check_parents(fate, &job);
            if state.is_final() {
                fate.count("jobs");
            }
            if reason == Some(Reason::Kept) {
                fate.count("kept");
            }
            if reason == Some(Reason::Pruned) {
                fate.count("pruned");
            }
            self.latest.insert(id, job);
            if state == State::Starting {
                self.check_cards(fate, id);
            }
        }
    }

    fn check_parents(&mut self, fate: &Fate, job: &Job) {
        let is_parent = |it: &&Job| job.parents.iter().any(|parent| parent.id == it.whole());
        let is_sound = |it: &Job| it.state == State::Succeeded || it.reason == Some(Reason::Pruned);
        let are_sound = self.latest.values().filter(is_parent).all(is_sound);
        let is_blamed = matches!(job.reason, Some(Reason::ParentFailed | Reason::ParentCancelled));
        if job.state == State::Starting && !job.parents.is_empty() {
            fate.count("children");
            self.require(
                are_sound,
                7,
                format_args!("{} starts before its parents succeed", job.id),
            );
        }
        self.require(!is_blamed || !are_sound, 7, format_args!("{} blames sound parents", job.id));
    }

    /// Looks at the nodes that a job has just been given. Only those of one GPU are shared.
    fn check_cards(&mut self, fate: &Fate, id: JobId) {
        let placed = self.latest[&id].attempts.last().unwrap().clone();
        for node in placed.nodes() {
            let (mut held, mut parts, mut projects) = (0, 0, BTreeSet::new());
            for job in self.latest.values() {
                let live = job.attempts.iter().filter(|it| it.finished_at.is_none());
                for attempt in live.filter(|it| it.nodes().any(|it| it == node)) {
                    held += attempt.resources.gpus.0.max(job.needs.gpus.0);
                    parts += u32::from(attempt.resources.gpus.0 % 1000 > 0);
                    projects.insert(job.project.clone());
                }
            }
            let cards = u64::from(self.cards[&placed.pool]);
            self.require(held <= cards * 1000, 6, format_args!("{node} is over-committed by {id}"));
            let is_private = parts == 0 || (cards == 1 && projects.len() == 1);
            self.require(is_private, 6, format_args!("{node} is shared among {projects:?}"));
            if parts > 1 {
                fate.count("neighbours");
            }
        }
    }

    pub(super) fn rank_is_ready(&mut self, attempt: AttemptId, node: &str) {
        self.ready.insert(attempt, node.to_owned());
    }

    pub(super) fn rank_failed(&mut self, attempt: AttemptId) {
        self.maimed.insert(attempt.at(0));
    }

    /// Whether a collective of the attempt's could never end.
    pub(super) fn has_lost_a_rank(&self, attempt: AttemptId) -> bool {
        self.maimed.contains(&attempt.at(0))
    }

    pub(super) fn command_started(&mut self, fate: &Fate, attempt: AttemptId) {
        fate.count("commands");
        fate.tell(format_args!("{attempt} starts its command"));
        let is_new = self.started.insert(attempt);
        self.require(is_new, 2, format_args!("{attempt} is run twice"));
        if let Some(ranks) = self.latest.get(&attempt.job).and_then(|job| job.needs.nodes) {
            fate.count("ranks");
            let nodes: BTreeSet<_> =
                (0..ranks).filter_map(|it| self.ready.get(&attempt.at(it))).collect();
            let otherwise = format!("{attempt} starts with only {nodes:?} ready");
            self.require(nodes.len() == ranks as usize, 5, otherwise);
        }
        let is_older =
            |other: &&AttemptId| other.job == attempt.job && other.number != attempt.number;
        if let Some(other) = self.running.iter().find(is_older).copied() {
            self.require(false, 2, format_args!("{attempt} starts while {other} still runs"));
        }
        self.running.insert(attempt);
    }

    pub(super) fn command_ended(&mut self, attempt: AttemptId, has_completed: bool) {
        self.running.remove(&attempt);
        self.completed.extend(has_completed.then_some(attempt));
    }

    /// A command whose attempt has been given up is no running job.
    fn is_given_up(&self, attempt: AttemptId) -> bool {
        let job = self.latest.get(&attempt.job);
        let known = job.and_then(|job| job.attempts.get(attempt.number as usize - 1));
        known.is_some_and(|it| it.finished_at.is_some()) || self.given_up.contains(&attempt)
    }

    pub(super) fn node_failed(&mut self, node: String) {
        self.failed.insert(node);
    }

    pub(super) fn released_under(&mut self, node: &str, attempt: AttemptId) {
        let otherwise = format_args!("{node} is released under {attempt}");
        self.require(self.is_given_up(attempt), 3, otherwise);
    }

    /// An executor has taken the pod for one that is left over.
    pub(super) fn swept(&mut self, attempt: AttemptId) {
        let otherwise = format_args!("the pod of {attempt} is removed under it");
        self.require(self.is_given_up(attempt), 3, otherwise);
    }

    pub(super) fn pool_has(&mut self, pool: &PoolName, machines: usize, max: u32) {
        let otherwise = format_args!("{pool} has {machines} machines of {max}");
        self.require(machines <= max as usize, 3, otherwise);
    }

    pub(super) fn has_only_finished_jobs(&self) -> bool {
        self.latest.values().all(|job| job.state.is_final())
    }

    pub(super) fn at_the_end(&mut self, stores: &[Store], leftovers: Vec<String>) {
        self.require(leftovers.is_empty(), 3, format_args!("{leftovers:?} are never released"));
        let told: BTreeSet<_> = self.acknowledged.values().flatten().copied().collect();
        for (name, ids) in self.acknowledged.clone() {
            let jobs = Vec::from_iter(ids.iter().filter_map(|id| self.latest.get(id)));
            let successes = jobs.iter().filter(|job| job.state == State::Succeeded).count();
            let are_seeds = jobs.iter().any(|job| job.seeds.is_some());
            let is_split = are_seeds && (1..jobs.len()).contains(&successes);
            let is_empty = jobs.iter().all(|job| job.reason == Some(Reason::Pruned));
            self.require(!is_split, 2, format_args!("only some seeds of {name} have succeeded"));
            self.require(!is_empty, 2, format_args!("every trial of {name} is pruned"));
        }
        for store in stores {
            let stored = store.jobs(u64::MAX, usize::MAX, false).unwrap();
            let ids: BTreeSet<_> = stored.iter().map(|entry| entry.job.id).collect();
            let otherwise = format_args!("clients were told of {told:?}, and there are {ids:?}");
            self.require(ids == told, 1, otherwise);
            for Job { id, state, .. } in stored.into_iter().map(|entry| entry.job) {
                let is_as_told = self.latest.get(&id).is_some_and(|last| last.state == state);
                let otherwise = format_args!("{id} is left {state}");
                self.require(state.is_final() && is_as_told, 1, otherwise);
            }
        }
    }
}
