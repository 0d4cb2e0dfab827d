//! One step: apply what has happened, fire the timers that are due, and reconcile.

use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::{Cause, JobId, Reason, Timestamp};

use crate::autoscaler::{machines, provider_sync, scale_down, scale_up, steps, warm};
use crate::images::pulls;
use crate::jobs::{Rank, SchedulingClass};
use crate::model::{Input, JobEntry, Plan, Stage, Status, Step, Timer, Timers};
use crate::node_lifecycle::{boot, control, quarantine, silence};
use crate::nodes::Visibility;
use crate::scheduler::{Reservations, placement, preemption};
use crate::state::{PlannerState, Stored};
use crate::sweeps::Sweeps;
use crate::{billing, packages};

/// A job that falls back or gives way, or a node that is recalled, calls for another round of
/// placement.
const ROUNDS: usize = 8;

/// Takes what has happened, and says what to store and do. Questions go to its [`PlannerState`].
#[derive(Clone, derive_more::Deref)]
pub struct Planner {
    #[deref]
    state: PlannerState,
    sweeps: Sweeps,
    timers: Timers,
    /// What the first step's plan starts with.
    resumption: Option<Plan>,
}

impl Planner {
    /// Takes up where the last commit left off. The first step's plan adopts what was running.
    pub fn new(config: Arc<Config>, mut stored: Stored, now: Timestamp) -> Self {
        let sweeps = Sweeps::restore(&stored.jobs, std::mem::take(&mut stored.ended));
        let mut timers = Timers::default();
        let mut step = Step::new(&config, now, &mut timers);
        let state = PlannerState::restore(config.clone(), stored, &mut step);
        Self { state, sweeps, resumption: Some(step.plan), timers }
    }

    /// Applies `inputs` in order, acts on the timers that are due, and works out what follows.
    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Timestamp) -> Plan {
        let (config, state) = (self.state.cluster.config.clone(), &mut self.state);
        state.cluster.now = now;
        let mut step = Step::new(&config, now, &mut self.timers);
        if let Some(plan) = self.resumption.take() {
            (step.plan, step.must_reconcile) = (plan, true);
        }
        for input in inputs {
            if let Input::Submit { job, .. } = &input {
                self.sweeps.add(job);
            }
            apply(state, &mut step, input);
            close_attempts(state, &mut step);
        }
        while let Some(timer) = step.timers.pop(now) {
            fire(state, &mut step, timer);
            close_attempts(state, &mut step);
        }
        loop {
            let finished = std::mem::take(&mut step.finished);
            step.must_reconcile |= packages::settle(&mut state.cluster, &mut step, &finished);
            for pool in state.parents.settle(&mut state.cluster, &mut step, &finished) {
                state.autoscaler.learners.note_arrival(&state.cluster, &mut step, &pool);
            }
            self.sweeps.settle(&mut state.cluster, &mut step);
            close_attempts(state, &mut step);
            if !step.finished.is_empty() {
                continue;
            } else if !step.must_reconcile {
                break;
            }
            reconcile(state, &mut step);
            step.must_reconcile = false;
        }
        step.plan.events.iter_mut().for_each(|job| state.say_why_it_waits(job));
        step.plan
    }

    /// When `step` must be called again even if nothing happens.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.timers.next()
    }

    /// A copy to put questions to on another thread.
    pub fn snapshot(&self) -> PlannerState {
        self.state.clone()
    }
}

/// Runs every pass. Those over nodes visit only the dirty ones, and those over the queue look at
/// one job of each class that cannot start.
fn reconcile(state: &mut PlannerState, step: &mut Step) {
    let PlannerState { cluster, detector, accounting, images, reservations, autoscaler, .. } =
        state;
    cluster.nodes.begin();
    cluster.jobs.queue.rewind();
    let timers = cluster.nodes.dirty().into_iter().map(Timer::Node).chain([Timer::Reconcile]);
    timers.for_each(|timer| step.timers.set(timer, None));

    // 1. Bring nodes up, and give up on those that have failed.
    images.restock(cluster);
    machines::recognise(cluster);
    boot::advance(cluster, step);
    machines::learn_sizes(cluster);
    provider_sync::expire_requests(cluster, step);
    detector.watch(cluster, step);
    silence::lift_fences(cluster, step);
    machines::time_boots(cluster, images);

    // 2. Follow the clock: windows, announcements, parents that are about to end, and budgets.
    autoscaler.windows.follow(cluster, step);
    warm::follow_announcements(cluster, step);
    steps::warm_ahead(cluster, autoscaler, step);
    images.restock(cluster);
    accounting.check_budgets(cluster, step);

    // 3. Place what fits, and find or buy nodes for what is left.
    for _ in 0..ROUNDS {
        *reservations = placement::place(cluster, images, step);
        if !scale_up::nominate(cluster, autoscaler, reservations, step) {
            break;
        }
    }
    close_attempts(state, step);
    let PlannerState { cluster, accounting, images, autoscaler, issued_ops, .. } = state;
    preemption::set_timers(cluster, step);
    scale_up::set_timers(cluster, step);

    // 4. Give back the nodes that are not worth keeping. One that goes as unfit leaves a gap.
    autoscaler.learners.learn(cluster, step);
    scale_down::release_idle(cluster, autoscaler, step);
    scale_up::keep_floors(cluster, autoscaler, step);

    // 5. Say what providers and executors are to do.
    pulls::pull_ahead(images, cluster, step);
    provider_sync::give_orders(cluster, step);
    issued_ops.issue(cluster, images, autoscaler, step);

    // 6. Say what is to be stored first.
    billing::read_meters(accounting, cluster, step);
    cluster.nodes.persist(&mut step.plan);
    cluster.pools.persist(&mut step.plan);
}

fn apply(state: &mut PlannerState, step: &mut Step, input: Input) {
    let (PlannerState { cluster, detector, images, autoscaler, .. }, now) = (&mut *state, step.now);
    // These come often, and call for reconciling only if they turn out to change something.
    step.must_reconcile |= !matches!(
        input,
        Input::Submit { .. }
            | Input::Parent { .. }
            | Input::Claim { .. }
            | Input::Renew { .. }
            | Input::Observed { .. }
            | Input::Attend(_)
    );
    match input {
        Input::Submit { number, job } => submit(state, step, JobEntry::new(number, *job, now)),
        Input::Parent { id, ended } => state.parents.note(id, ended.into_iter().map(Arc::new)),
        Input::Cancel(id) => {
            let cause = Reason::Cancelled.because("cancelled on request");
            cluster.update_job(step, id, |job| job.halt(cause));
        }
        Input::Halt(id, cause) => cluster.update_job(step, id, |job| job.halt(cause)),
        Input::Attend(id) => cluster.update_job(step, id, |job| job.entry.attend(now)),
        Input::Claim { attempt, worker, address } => {
            pulls::container_started(images, cluster, step, attempt);
            cluster.update_job(step, attempt.job, |job| job.claim(attempt, worker, address));
        }
        Input::Renew { attempt, worker, renewal } => {
            cluster.update_job(step, attempt.job, |job| job.renew(attempt, &worker, renewal));
        }
        Input::Finish { attempt, worker, report } => {
            cluster.update_job(step, attempt.job, |job| job.finish(attempt, &worker, report));
        }
        Input::Built(built) => cluster.update_job(step, built.builder, |job| job.built(*built)),
        Input::Observed { attempt, status } => {
            if matches!(status, Status::Starting(Stage::Connecting, _)) {
                pulls::container_started(images, cluster, step, attempt);
            }
            cluster.update_job(step, attempt.job, |job| job.observe(attempt, status));
        }
        Input::Recalled(last) => cluster.update_job(step, last.job, |job| job.recall(last.number)),
        Input::NodeSeen(node) => {
            images.observe(cluster, &node);
            boot::observe(&mut cluster.nodes, step, *node);
        }
        Input::NodeGone(name) => {
            images.forget(&name);
            boot::forget(&mut cluster.nodes, &name);
        }
        Input::PoolTrouble { pool, message } => {
            cluster.pools.get_mut(&pool).visibility =
                message.map_or(Visibility::Seen, Visibility::Lost);
            cluster.nodes.touch_all();
        }
        Input::TaskEnded { node, id, outcome } => {
            pulls::task_ended(images, cluster, step, (&node, &id), outcome.clone());
            boot::task_ended(cluster, step, (&node, &id), outcome);
        }
        Input::Cordoned { node, since, guests } => {
            scale_down::cordoned(cluster, detector, step, (&node, since), guests);
        }
        Input::Listed { pool, listing } => provider_sync::listed(cluster, step, &pool, listing),
        Input::Answered { pool, answer } => provider_sync::answered(cluster, step, &pool, answer),
        Input::Resolved { image, digest } => images.resolved(cluster, image, digest),
        Input::Announce(announcement) => warm::announce(&mut cluster.pools, announcement),
        Input::Retract { project, id } => warm::retract(&mut cluster.pools, &project, &id),
        Input::ControlPool(pool, control) => control::pool(cluster, &pool, control),
        Input::ControlNode(node, control) => control::node(&mut cluster.nodes, &node, control, now),
        Input::ClockJumped => {
            for id in cluster.jobs.all().map(|entry| entry.job.id).collect::<Vec<_>>() {
                cluster.update_job(step, id, |job| job.entry.restart_clocks(now));
            }
            boot::restart_clocks(cluster);
            autoscaler.learners.forget_recent(now);
            autoscaler.windows.rewind(now);
        }
    }
}

fn fire(state: &mut PlannerState, step: &mut Step, timer: Timer) {
    step.must_reconcile |= !matches!(timer, Timer::Job(_));
    match timer {
        Timer::Job(id) => {
            let wait = state.entry(id).and_then(|entry| state.wait_of(entry));
            state.cluster.update_job(step, id, |job| job.deadline_passed(wait));
        }
        Timer::Node(name) => state.cluster.nodes.touch(&name),
        Timer::Reconcile => {}
    }
}

/// Pays for the attempts that have just ended, and learns from them.
fn close_attempts(state: &mut PlannerState, step: &mut Step) {
    for entry in std::mem::take(&mut step.ended) {
        state.accounting.charge(&state.cluster, step, &entry.job);
        state.autoscaler.learners.note_run(&entry.job);
        quarantine::suspect(&mut state.cluster, step, &entry.job);
        packages::note_driver(&mut state.cluster, &entry.job);
    }
}

fn submit(state: &mut PlannerState, step: &mut Step, entry: JobEntry) {
    let (PlannerState { cluster, images, autoscaler, .. }, job) = (&mut *state, &entry.job);
    if let (Some(image), Some(_), None) = (&job.image, &job.image_digest, job.retry_of) {
        images.resolved(cluster, image.clone(), job.image_digest.clone());
        step.must_reconcile |= images.restock(cluster);
    }
    let (older, own_end) = cluster.jobs.supersession(job);
    for (id, cause) in older {
        cluster.update_job(step, id, |job| job.halt(cause));
    }
    step.must_reconcile |= warm::fulfil(&mut cluster.pools, job);
    match entry.is_blocked() {
        true => step.must_reconcile = true,
        false => autoscaler.learners.note_arrival(cluster, step, &job.pool),
    }
    let (class, rank) = (SchedulingClass::of(job), Rank::of(&entry));
    step.plan.events.push(job.clone());
    step.plan.changed.insert(job.id, entry.clone());
    cluster.add_job(step, entry);
    if let Some(cause) = own_end {
        cluster.update_job(step, rank.id, |job| job.halt(cause));
    }
    packages::accept(cluster, step, rank.id);

    if !step.must_reconcile && !cluster.jobs.queue.hides(&class, rank) {
        match certain_wait(state, rank.id, &class) {
            Some(cause) => state.cluster.jobs.queue.park(&class, cause),
            None => step.must_reconcile = true,
        }
    }
}

/// Why the only job of its class must wait, if it would get nothing even at the head of the queue.
/// Such a job changes nothing for any other, so they need not be looked at.
fn certain_wait(state: &PlannerState, id: JobId, class: &SchedulingClass) -> Option<Cause> {
    let (PlannerState { cluster, images, autoscaler, .. }, none) = (state, Reservations::default());
    let entry = cluster.jobs.get(id).filter(|entry| !cluster.has_aged(entry))?;
    if !cluster.jobs.queue.is_alone(class) {
        return None;
    }
    cluster.jobs.usage.limit(&cluster.config, class).or_else(|| {
        let wait = placement::choose(cluster, images, &none, entry).err()?;
        let cause = scale_up::without_hope(cluster, autoscaler, entry, wait.cause)?;
        preemption::room_for(cluster, &none, &entry.job).is_none().then_some(cause)
    })
}
