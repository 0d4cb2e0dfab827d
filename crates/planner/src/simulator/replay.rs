//! The planner itself, with made-up machines for its executor and providers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::protocol::Report;
use stoker_common::{AttemptId, Gpus, Job, JobId, PoolName, Reason, Resources, Timestamp};

use super::{AFTERMATH, Delays, Routed, Totals};
use crate::model::{
    Action, Identity, Input, Listing, Machine, MachineState, Node, NodeAction, NodeOp, Order, Plan,
    Task,
};
use crate::planner::Planner;
use crate::routing::record;
use crate::state::Stored;

enum Event {
    Submit(usize),
    Join(String),
    ShowGpus(String),
    Pulled(String, String),
    Start(AttemptId),
    Tell(Box<Input>),
}

struct Vm {
    pool: PoolName,
    made_at: Timestamp,
    node: Node,
    /// When it has, or will have, each image.
    images: BTreeMap<String, Timestamp>,
}

struct World<'a> {
    config: Arc<Config>,
    runs: &'a [Routed],
    delays: Delays,
    now: Timestamp,
    /// By time, and then in the order that they were foreseen.
    events: BTreeMap<(Timestamp, u64), Event>,
    count: u64,
    vms: BTreeMap<String, Vm>,
    /// Each job's run, and whether it has started.
    jobs: BTreeMap<JobId, (usize, bool)>,
    /// The attempts that have a node.
    attempts: BTreeSet<AttemptId>,
    totals: Totals,
}

pub(super) fn replay(config: Arc<Config>, runs: &[Routed], delays: Delays) -> Totals {
    let (now, (events, vms, jobs, attempts, totals)) = (runs[0].0.at, Default::default());
    let mut planner = Planner::new(config.clone(), Stored::default(), now);
    let mut world =
        World { config, runs, delays, now, events, count: 0, vms, jobs, attempts, totals };
    for pool in world.config.clone().pools.keys() {
        world.tell(Input::PoolTrouble { pool: pool.clone(), message: None });
        world.list(pool);
    }
    runs.iter()
        .enumerate()
        .for_each(|(index, (run, _))| world.foresee(run.at, Event::Submit(index)));

    // Windows go on for ever, so it ends a while after the last news of any job.
    let mut ends_at = runs[runs.len() - 1].0.at + AFTERMATH;
    loop {
        let event = world.events.first_key_value().map(|(&(at, _), _)| at);
        let next = event.into_iter().chain(planner.next_deadline()).min();
        let Some(next) = next.filter(|&at| at <= ends_at || !world.attempts.is_empty()) else {
            break;
        };
        world.now = world.now.max(next);
        let mut inputs = Vec::new();
        while let Some(event) = world.events.first_entry().filter(|it| it.key().0 <= world.now) {
            let event = event.remove();
            inputs.extend(world.happen(event));
        }
        let plan = planner.step(inputs, world.now);
        if !plan.events.is_empty() {
            ends_at =
                ends_at.max(world.now + AFTERMATH + delays.boot + delays.driver + delays.pull);
        }
        world.carry_out(plan);
    }
    for vm in world.vms.values() {
        world.totals.bill(&world.config.pools[&vm.pool], ends_at.since(vm.made_at));
    }
    world.totals
}

impl World<'_> {
    fn foresee(&mut self, at: Timestamp, event: Event) {
        self.count += 1;
        self.events.insert((at, self.count), event);
    }

    fn tell(&mut self, input: Input) {
        self.tell_at(self.now, input);
    }

    fn tell_at(&mut self, at: Timestamp, input: Input) {
        self.foresee(at, Event::Tell(input.into()));
    }

    fn happen(&mut self, event: Event) -> Option<Input> {
        let vm = match event {
            Event::Tell(input) => return Some(*input),
            Event::Submit(index) => {
                let ((run, resolved), id) = (&self.runs[index], JobId::from_bits(index as u64));
                self.jobs.insert(id, (index, false));
                let job = record(id, run.project.clone(), &run.spec, resolved.clone(), self.now);
                return Some(Input::Submit { number: index as u64, job: Box::new(job) });
            }
            Event::Start(attempt) => return self.start(attempt),
            Event::Join(name) => self.vms.get_mut(&name)?,
            Event::ShowGpus(name) => {
                let vm = self.vms.get_mut(&name)?;
                vm.node.allocatable.gpus = self.config.pools[&vm.pool].usable().gpus;
                vm
            }
            Event::Pulled(name, image) => {
                let vm = self.vms.get_mut(&name)?;
                vm.node.images.push(image);
                vm
            }
        };
        Some(Input::NodeSeen(Box::new(vm.node.clone())))
    }

    fn start(&mut self, attempt: AttemptId) -> Option<Input> {
        self.attempts.get(&attempt)?;
        let (index, has_started) = self.jobs.get_mut(&attempt.job)?;
        let (run, resolved) = &self.runs[*index];
        // A job that is preempted begins again, and what it had done is waste.
        if !std::mem::replace(has_started, true) {
            self.totals.ran(self.now.since(run.at), run.duration, resolved.resources);
        }
        self.end(attempt, self.now + run.duration, Reason::Completed);
        Some(Input::Claim { attempt, worker: String::new(), address: None })
    }

    fn end(&mut self, attempt: AttemptId, at: Timestamp, reason: Reason) {
        let exit_code = (reason == Reason::Completed).then_some(0);
        let report = Report { exit_code, ..reason.because("").into() };
        self.tell_at(at, Input::Finish { attempt, worker: String::new(), report });
    }

    fn carry_out(&mut self, plan: Plan) {
        for effect in plan.effects {
            match effect.action {
                Action::Start(job, _) => self.place(effect.attempt, &job),
                Action::Stop => self.end(effect.attempt, self.now, Reason::Evicted),
                Action::Release => drop(self.attempts.remove(&effect.attempt)),
                Action::Adopt { .. } => {}
            }
        }
        for NodeOp { node, action, .. } in plan.node_ops {
            match action {
                NodeAction::Run(id, Task::Pull { image, .. }) => {
                    let done = self.pull(&node, image);
                    self.tell_at(done, Input::TaskEnded { node, id, outcome: Ok(()) });
                }
                NodeAction::Cordon(since) => {
                    self.tell(Input::Cordoned { node, since, guests: Ok(0) })
                }
                _ => {}
            }
        }
        for (pool, order) in plan.orders {
            self.obey(&pool, order);
            self.tell(Input::Answered { pool: pool.clone(), answer: Ok(()) });
            self.list(&pool);
        }
        for image in plan.lookups {
            self.tell(Input::Resolved { image, digest: None });
        }
    }

    fn place(&mut self, attempt: AttemptId, job: &Job) {
        let node = job.attempts.last().and_then(|it| it.node.clone()).unwrap_or_default();
        let starts_at = job.exact_image().map_or(self.now, |image| self.pull(&node, image));
        self.attempts.insert(attempt);
        self.foresee(starts_at, Event::Start(attempt));
    }

    /// When the node will have the image.
    fn pull(&mut self, node: &str, image: String) -> Timestamp {
        let (done, Some(vm)) = (self.now + self.delays.pull, self.vms.get_mut(node)) else {
            return self.now;
        };
        if let Some(&earlier) = vm.images.get(&image) {
            return earlier.max(self.now);
        }
        vm.images.insert(image.clone(), done);
        self.foresee(done, Event::Pulled(node.to_owned(), image));
        done
    }

    fn obey(&mut self, name: &PoolName, order: Order) {
        let config = self.config.clone();
        let (pool, size) =
            (&config.pools[name], self.vms.values().filter(|vm| vm.pool == *name).count());
        match order {
            Order::Grow { target } => {
                for _ in size..target as usize {
                    let mut node = Node::boundless(format!("n{}", self.count), [name.clone()]);
                    node.allocatable = Resources { gpus: Gpus(0), ..pool.usable() };
                    self.foresee(self.now + self.delays.boot, Event::Join(node.name.clone()));
                    self.foresee(
                        self.now + self.delays.until_usable(pool),
                        Event::ShowGpus(node.name.clone()),
                    );
                    let vm =
                        Vm { pool: name.clone(), made_at: self.now, node, images: BTreeMap::new() };
                    self.vms.insert(vm.node.name.clone(), vm);
                }
            }
            Order::Release { machine } => {
                let Some(vm) = self.vms.remove(&machine) else { return };
                self.totals.bill(pool, self.now.since(vm.made_at));
                self.tell(Input::NodeGone(machine));
            }
            Order::Withdraw { .. } => {}
        }
    }

    fn list(&mut self, pool: &PoolName) {
        let machine = |(name, vm): (&String, &Vm)| Machine {
            id: name.clone(),
            identity: Some(Identity::Name(name.clone())),
            created_at: Some(vm.made_at),
            state: MachineState::Present,
        };
        let machines: Vec<_> =
            self.vms.iter().filter(|(_, vm)| vm.pool == *pool).map(machine).collect();
        let listing = Ok(Listing { size: machines.len() as u32, machines, shortage: None });
        self.tell(Input::Listed { pool: pool.clone(), listing });
    }
}
