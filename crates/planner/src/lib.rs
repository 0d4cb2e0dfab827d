//! Decides what runs where. It does no I/O, starts no task and reads no clock.
//!
//! [`route`] picks a job's pool when it is submitted. [`Planner::step`] then takes what has
//! happened and the time, and returns a [`Plan`]: what to commit, and what to do once that is
//! durable. The planner knows no executor by name.
//!
//! This crate's Rust API is internal to Stoker and may change in any release.

mod entry;
mod explain;
mod fleet;
mod lifecycle;
mod messages;
mod placement;
mod queue;
mod routing;
mod share;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::{JobId, Resources, Timestamp};

pub use entry::{Entry, Standing};
pub use fleet::Node;
pub use messages::{Action, Effect, Input, Plan, Stage, Status};
pub use routing::{record, route};

use fleet::Fleet;
use queue::Queue;

/// Every unfinished job and every known node.
pub struct Planner {
    config: Arc<Config>,
    jobs: BTreeMap<JobId, Entry>,
    // The next three are indexes over `jobs`, kept in step by `insert` and `remove`.
    queue: Queue,
    fleet: Fleet,
    deadlines: BTreeSet<(Timestamp, JobId)>,
    /// Room kept on nodes for jobs that have waited long. Each placement works it out anew, so it
    /// is never stored.
    holds: BTreeMap<String, Resources>,
    /// Whether anything has happened that could let a queued job start.
    unsettled: bool,
    plan: Plan,
}

impl Planner {
    /// Takes up the jobs that were unfinished at the last commit. The first step's plan adopts
    /// their attempts.
    pub fn new(config: Arc<Config>, unfinished: Vec<Entry>, now: Timestamp) -> Self {
        let mut planner = Self {
            config,
            jobs: BTreeMap::new(),
            queue: Queue::default(),
            fleet: Fleet::default(),
            deadlines: BTreeSet::new(),
            holds: BTreeMap::new(),
            unsettled: true,
            plan: Plan::default(),
        };
        for mut entry in unfinished {
            entry.restart_clocks(now);
            planner.plan.effects.extend(entry.effects_to_resume());
            planner.insert(entry);
        }
        planner
    }

    /// Applies `inputs` in order, acts on deadlines that have passed, and places what fits.
    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Timestamp) -> Plan {
        for input in inputs {
            self.apply(input, now);
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now)
        {
            let wait = self.jobs.get(&id).and_then(|entry| self.wait_of(entry));
            self.change(id, now, |job| job.deadline_passed(wait));
        }
        if self.unsettled {
            self.place(now);
        }
        let mut plan = std::mem::take(&mut self.plan);
        plan.events.iter_mut().for_each(|job| self.say_why_it_waits(job));
        plan
    }

    /// When `step` must be called again even if nothing happens.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// An unfinished job.
    pub fn entry(&self, id: JobId) -> Option<&Entry> {
        self.jobs.get(&id)
    }

    fn apply(&mut self, input: Input, now: Timestamp) {
        match input {
            Input::Submit { number, job } => {
                let entry = Entry::new(number, *job, now);
                self.plan.events.push(entry.job.clone());
                self.plan.changed.insert(entry.job.id, entry.clone());
                self.insert(entry);
                self.unsettled = true;
            }
            Input::Cancel(id) => self.change(id, now, |job| job.cancel()),
            Input::Claim { attempt, worker } => {
                self.change(attempt.job, now, |job| job.claim(attempt, worker))
            }
            Input::Renew { attempt, worker, progress } => {
                self.change(attempt.job, now, |job| job.renew(attempt, &worker, progress));
            }
            Input::Finish { attempt, worker, report } => {
                self.change(attempt.job, now, |job| job.finish(attempt, &worker, report));
            }
            Input::Observed { attempt, status } => {
                self.change(attempt.job, now, |job| job.observe(attempt, status))
            }
            Input::NodeSeen(node) => {
                self.fleet.see(node);
                self.unsettled = true;
            }
            Input::NodeGone(name) => {
                self.fleet.forget(&name);
                self.unsettled = true;
            }
            Input::PoolTrouble { pool, message } => {
                self.fleet.set_trouble(pool, message);
                self.unsettled = true;
            }
            Input::ClockJumped => {
                for id in self.jobs.keys().copied().collect::<Vec<_>>() {
                    self.change(id, now, |job| job.entry.restart_clocks(now));
                }
            }
        }
    }

    /// Runs one transition on a job, if it is unfinished, and brings the indexes up to date.
    fn change(
        &mut self,
        id: JobId,
        now: Timestamp,
        transition: impl FnOnce(&mut lifecycle::Change),
    ) {
        let Some(mut entry) = self.remove(id) else { return };
        let was = std::mem::discriminant(&entry.phase);
        transition(&mut lifecycle::Change {
            entry: &mut entry,
            config: &self.config,
            fleet: &self.fleet,
            plan: &mut self.plan,
            now,
        });
        self.unsettled |= was != std::mem::discriminant(&entry.phase);
        if !entry.job.state.is_final() {
            self.insert(entry);
        }
    }

    fn insert(&mut self, entry: Entry) {
        if entry.is_in_queue() {
            self.queue.add(&entry);
        }
        if let Some(attempt) = entry.live_attempt() {
            self.fleet.hold(attempt);
        }
        self.deadlines
            .extend(entry.deadline(&self.config).map(|deadline| (deadline, entry.job.id)));
        self.jobs.insert(entry.job.id, entry);
    }

    fn remove(&mut self, id: JobId) -> Option<Entry> {
        let entry = self.jobs.remove(&id)?;
        if entry.is_in_queue() {
            self.queue.remove(&entry);
        }
        if let Some(attempt) = entry.live_attempt() {
            self.fleet.release(attempt);
        }
        if let Some(deadline) = entry.deadline(&self.config) {
            self.deadlines.remove(&(deadline, id));
        }
        Some(entry)
    }
}
