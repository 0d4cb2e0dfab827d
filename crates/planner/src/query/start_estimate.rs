//! Plays a pool's queue forward, in placement's own order and under its limits, to see when a job
//! would start. No other job is taken to arrive meanwhile.

use std::collections::BTreeMap;

use stoker_common::config::Pool;
use stoker_common::{Duration, Job, Resources, Timestamp};

use crate::cluster::Cluster;
use crate::jobs::{Queue, SchedulingClass, Usage};
use crate::model::entry::Phase;
use crate::model::{Holding, JobEntry, JobHistory, NodePhase, requests};
use crate::nodes::Set;
use crate::scheduler::fit::{self, NodeInfo, Request, When};
use crate::scheduler::{FairShareOrder, placement, preemption};
use crate::state::PlannerState;

/// It gives up after this many starts, which bounds what one question costs.
const MAX_STARTS: usize = 2000;
pub(super) const ASSUMED_BOOT: Duration = Duration::minutes(5);
pub(super) const ASSUMED_PULL: Duration = Duration::minutes(2);

/// How one job would start.
pub(super) struct PredictedStart {
    pub(super) placed_at: Timestamp,
    /// How much of its wait is for its nodes to come up, and how long their boots add up to.
    pub(super) boot: Option<(Duration, Duration)>,
    pub(super) pull: Duration,
    pub(super) start: Duration,
    pub(super) takes: Resources,
    /// It follows a job whose length is not known.
    pub(super) is_latest: bool,
}

impl PredictedStart {
    pub(super) fn starts_at(&self) -> Timestamp {
        self.placed_at + self.pull + self.start
    }
}

/// A node that there is or would be, or else wherever the pool's executor would choose.
#[derive(Default)]
struct Target<'a> {
    name: &'a str,
    /// `None` for the executor's choice, which only `slots` limits.
    info: Option<NodeInfo>,
    /// When it was asked for, until a job has started on it.
    asked_at: Option<Timestamp>,
    ready_at: Timestamp,
    /// The images that it would have by now, beyond those that it has.
    pulled: Vec<&'a str>,
}

struct Ending {
    /// What it frees on each target.
    frees: Vec<(usize, Holding)>,
    class: SchedulingClass,
    is_guess: bool,
}

struct Simulation<'a> {
    state: &'a PlannerState,
    history: &'a JobHistory,
    subject: &'a Job,
    pool: &'a Pool,
    queue: Queue,
    usage: Usage,
    targets: Vec<Target<'a>>,
    /// How many more nodes can be bought.
    spare: u32,
    endings: BTreeMap<(Timestamp, usize), Ending>,
    /// Tells endings at the same time apart.
    count: usize,
    running: u32,
    time: Timestamp,
    has_guessed: bool,
    starts: Vec<PredictedStart>,
}

/// How each of the `count` jobs in `queue` that have `subject`'s id would start, as far as they
/// would.
pub(super) fn predict(
    state: &PlannerState,
    history: &JobHistory,
    subject: &JobEntry,
    (queue, count): (Queue, usize),
) -> Vec<PredictedStart> {
    let (cluster, name) = (&state.cluster, &subject.job.pool);
    let is_open = placement::open_pool(cluster, subject, name)
        .map_or_else(|cause| placement::lacks_room(&cause), |_| true);
    let Some(pool) = cluster.config.pools.get(name).filter(|_| is_open) else { return Vec::new() };
    let can_buy =
        pool.provider.r#type.scales() && cluster.pools.blockage(name, cluster.now).is_none();
    let owned = cluster.nodes.records(name, Set::Owned);
    let kept = owned.filter(|(_, it)| it.exit.is_none() || it.is_recallable()).count() as u32;
    let mut simulation = Simulation {
        state,
        history,
        subject: &subject.job,
        pool,
        queue,
        usage: cluster.jobs.usage.clone(),
        targets: Vec::new(),
        spare: if can_buy { pool.max.unwrap_or(u32::MAX).saturating_sub(kept) } else { 0 },
        endings: BTreeMap::new(),
        count: 0,
        running: 0,
        time: cluster.now,
        has_guessed: false,
        starts: Vec::new(),
    };
    simulation.take_up_nodes();
    simulation.take_up_live_attempts();
    let limit = simulation.count + MAX_STARTS;
    loop {
        simulation.place(limit);
        if simulation.starts.len() == count || simulation.count >= limit || !simulation.advance() {
            return simulation.starts;
        }
    }
}

/// When a live attempt will end, and whether that is only its timeout.
pub(super) fn expected_end(
    entry: &JobEntry,
    history: &JobHistory,
    now: Timestamp,
) -> (Timestamp, bool) {
    let job = &entry.job;
    let Phase::Running(running) = &entry.phase else {
        let (run, start) = (history.run(job), now + history.start(&job.pool));
        return (start + run.unwrap_or(job.limits.timeout), run.is_none());
    };
    if let Some(until) = running.kept_until {
        return (until, false);
    }
    let started = entry.live_attempt().and_then(|attempt| attempt.started_at);
    let usual = started.zip(history.run(job)).map(|(started, run)| started + run);
    let stopped = running.stop.as_ref().map(|stop| now.max(stop.since + running.terms.grace));
    let end = stopped.or(job.progress.estimated_finish.or(usual).filter(|&end| end >= now));
    (end.map_or(running.times_out, |end| end.min(running.times_out)).max(now), end.is_none())
}

impl<'a> Simulation<'a> {
    fn new_node(&self, asked_at: Timestamp) -> Target<'a> {
        let (Cluster { config, pools, now, .. }, name) = (&self.state.cluster, &self.subject.pool);
        let boot = pools.record(name).usual_boot().unwrap_or(ASSUMED_BOOT);
        Target {
            name: "",
            info: Some(NodeInfo::hypothetical(&self.state.cluster, name, self.pool)),
            asked_at: Some(asked_at),
            ready_at: (asked_at + boot).max(*now + Duration::seconds(1)),
            pulled: config.images_of(name).into_iter().collect(),
        }
    }

    fn take_up_nodes(&mut self) {
        let (cluster @ Cluster { nodes, .. }, pool) = (&self.state.cluster, &self.subject.pool);
        self.targets.extend(self.pool.executor.places().then(Target::default));
        for name in nodes.names(pool, Set::Labelled).union(nodes.names(pool, Set::Owned)) {
            let record = cluster.member(pool, name);
            let Some(record) = record.filter(|it| it.is_in_service() || it.is_recallable()) else {
                continue;
            };
            let is_open = nodes.observed(name).is_some_and(|node| node.is_open_to(pool));
            if is_open && record.phase == NodePhase::Ready {
                let mut info = NodeInfo::of(cluster, pool, name, When::Soon);
                info.is_beyond_max = false;
                self.targets.push(Target { name, info: Some(info), ..Target::default() });
            } else if record.is_owned() && record.pool == *pool && record.ready_at.is_none() {
                self.targets.push(self.new_node(record.since));
            }
        }
        // Which nodes are within the pool's `max` is decided here, and those in use are among them.
        self.targets.sort_by_key(|target| !nodes.get(target.name).is_busy_for(pool));
        self.targets.truncate(self.pool.max.map_or(usize::MAX, |max| max as usize));
    }

    fn take_up_live_attempts(&mut self) {
        let Self { state: PlannerState { cluster, reservations, .. }, subject, .. } = *self;
        let victims =
            preemption::victims(cluster, reservations, subject).filter(|_| self.spare == 0);
        let victims = victims.map(|(_, victims)| victims).unwrap_or_default();
        let grace = self.pool.grace.unwrap_or(cluster.config.attempts.grace);
        let indexes: BTreeMap<_, _> = self.targets.iter().map(|it| it.name).zip(0..).collect();
        for entry in cluster.jobs.live() {
            let parts = entry.allocation().into_iter().flat_map(|held| held.parts);
            let frees: Vec<_> =
                parts.filter_map(|(node, part)| Some((*indexes.get(&*node)?, part))).collect();
            let class = SchedulingClass::of(&entry.job);
            if !frees.is_empty() || class.project == subject.project || class.pool == subject.pool {
                let (end, is_guess) = match victims.contains(&entry.job.id) {
                    true => (cluster.now + grace, false),
                    false => expected_end(entry, self.history, cluster.now),
                };
                self.expect(end, Ending { frees, class, is_guess });
            }
        }
    }

    fn expect(&mut self, end: Timestamp, ending: Ending) {
        self.running += u32::from(ending.class.pool == self.subject.pool);
        self.count += 1;
        self.endings.insert((end, self.count), ending);
    }

    /// Starts what fits now, and buys nodes for what is left.
    fn place(&mut self, limit: usize) {
        let cluster = &self.state.cluster;
        // What waiting jobs are counting on is worked out anew each time.
        let (mut usage, mut order) =
            (self.usage.clone(), FairShareOrder::new(cluster, &self.queue));
        let infos = self.targets.iter_mut().filter_map(|target| target.info.as_mut());
        infos.for_each(|info| info.reserved = Holding::default());
        while let Some((rank, class)) = order.pop(&cluster.config, &usage) {
            let job = cluster.jobs.get(rank.id).map_or(self.subject, |entry| &entry.job);
            let is_full = self.pool.slots.is_some_and(|slots| self.running >= slots);
            if is_full || self.count >= limit || usage.limit(&cluster.config, &class).is_some() {
                continue;
            }
            let Some(choices) = self.choose(job, limit) else { continue };
            usage.serve(&class);
            if choices.iter().all(|&(index, _)| self.targets[index].ready_at <= self.time) {
                self.queue.remove(&class, rank);
                self.start(job, &class, choices);
            } else {
                for (index, request) in choices {
                    self.targets[index]
                        .info
                        .iter_mut()
                        .for_each(|it| it.reserved += &request.holding);
                }
            }
            order.push(self.queue.after(&class, rank), class);
        }
    }

    /// The targets that are ready soonest, and of equals those that placement would choose. It buys
    /// those that are missing, if it can buy them all.
    fn choose(&mut self, job: &Job, limit: usize) -> Option<Vec<(usize, Request)>> {
        if self.pool.executor.places() {
            let resources = requests::declared(job.needs, self.pool);
            return Some(vec![(0, Request { resources, ..Request::default() })]);
        }
        let fits = self.targets.iter().enumerate().filter_map(|(index, target)| {
            let (info, has_image) = (target.info.as_ref()?, || self.is_warm(target, job));
            let request = info.filter(job, self.pool).ok()?;
            let score = info.score(target.name, job, &request, has_image());
            Some(((target.ready_at.max(self.time), score, index), (index, request)))
        });
        let span = fit::span(job, self.pool);
        let mut choices = fit::best(fits.collect(), span);
        let missing = span - choices.len();
        if missing > (self.spare as usize).min(limit.saturating_sub(self.targets.len())) {
            return None;
        }
        for _ in 0..missing {
            let node = self.new_node(self.time);
            choices.push((self.targets.len(), node.info.as_ref()?.filter(job, self.pool).ok()?));
            self.spare -= 1;
            self.targets.push(node);
        }
        Some(choices)
    }

    fn is_warm(&self, target: &Target, job: &Job) -> bool {
        !self.pool.uses_images()
            || job.image.as_deref().is_none_or(|image| target.pulled.contains(&image))
            || job.exact_image().is_some_and(|image| self.state.images.on(target.name).has(&image))
    }

    fn start(&mut self, job: &'a Job, class: &SchedulingClass, choices: Vec<(usize, Request)>) {
        let mut start = PredictedStart {
            placed_at: self.time,
            boot: None,
            pull: Duration::ZERO,
            start: self.history.start(&job.pool),
            takes: Resources::default(),
            is_latest: self.has_guessed,
        };
        let (mut frees, now) = (Vec::new(), self.state.cluster.now);
        for (index, request) in choices {
            let missing = job.image.as_deref().filter(|_| !self.is_warm(&self.targets[index], job));
            let pull = missing.map(|image| self.history.pull(image).unwrap_or(ASSUMED_PULL));
            let target = &mut self.targets[index];
            if let Some(asked_at) = target.asked_at.take() {
                let (waited, whole) = start.boot.unwrap_or_default();
                let waited = waited.max(target.ready_at.since(asked_at.max(now)));
                start.boot = Some((waited, whole + target.ready_at.since(asked_at)));
            }
            target.info.iter_mut().for_each(|info| info.assume(&request));
            target.pulled.extend(missing);
            (start.pull, start.takes) = (pull.unwrap_or(start.pull), request.resources);
            frees.push((index, request.holding));
        }
        let run = self.history.run(job);
        let ending = Ending { frees, class: class.clone(), is_guess: run.is_none() };
        self.expect(start.starts_at() + run.unwrap_or(job.limits.timeout), ending);
        self.usage.serve(class);
        self.starts.extend((job.id == self.subject.id).then_some(start));
    }

    /// Moves on to the next node that is ready or attempt that ends, if there is one.
    fn advance(&mut self) -> bool {
        let ready = self.targets.iter().map(|it| it.ready_at).filter(|&at| at > self.time).min();
        let next = self.endings.first_entry().filter(|it| ready.is_none_or(|at| it.key().0 < at));
        let Some(((time, _), ending)) = next.map(|entry| entry.remove_entry()) else {
            self.time = ready.unwrap_or(self.time);
            return ready.is_some();
        };
        self.time = time;
        self.has_guessed |= ending.is_guess;
        self.running -= u32::from(ending.class.pool == self.subject.pool);
        self.usage.release(&ending.class);
        for (index, part) in ending.frees {
            self.targets[index].info.iter_mut().for_each(|info| info.used -= &part);
        }
        true
    }
}
