//! A provider, a cluster and a registry around a [`World`], a second at a time.
//!
//! It knows nothing of the planner's reasoning, and objects to any order that would do harm.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};

use stoker_common::api::{Control, NodeState, NodeStatus, PoolStatus};
use stoker_common::document::read;
use stoker_common::{
    AttemptId, Duration, Gpus, JobId, PoolName, Reason, Resources, State, Timestamp,
};
use stoker_planner::{
    Action, Fault, FaultKind, Identity, Input, Listing, Machine, MachineState, Node, NodeAction,
    NodeOp, Order, Status, Task, route_announcement,
};

use crate::world::{World, resources};

// Counted from a machine's creation.
const JOINS: Duration = Duration::seconds(60);
const HAS_DRIVER_IMAGE: Duration = Duration::seconds(90);
const HAS_GPU: Duration = Duration::seconds(300);

const PULL: Duration = Duration::seconds(100);
const HOOK: Duration = Duration::seconds(5);

/// Two pools that scale. `settings` are added to `l4`.
pub(crate) fn config(settings: &str) -> String {
    let common = "max: 3, provider: {type: scaleway, region: r, cluster_id: \
                  11111111-1111-1111-1111-111111111111}";
    format!(
        "attempts: {{lease: 1h}}
kinds:
  rl: {{pools: [l4, l40s], image: slim}}
  supervised: {{pools: [l40s], image: cudnn}}
pools:
  l4: {{node: {{gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}},
    selector: {{a: l4}}, {common}, {settings}}}
  l40s: {{node: {{gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 48Gi}},
    selector: {{a: l40s}}, {common}}}"
    )
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stock {
    #[default]
    Plenty,
    /// An order for more than this is refused.
    Quota(u32),
    /// Orders are accepted, and are then reported as stuck.
    Unfilled,
    /// Orders are accepted, and nothing more is heard.
    Silent,
    /// Orders are accepted, and only this many machines are ever there.
    Scarce(u32),
    /// Machines are listed as having failed to be made.
    Broken,
    /// The provider cannot be reached.
    Down,
}

#[derive(Default)]
struct Group {
    size: u32,
    stock: Stock,
    listed: Option<Result<Listing, Fault>>,
}

pub(crate) struct Vm {
    pool: PoolName,
    created: Timestamp,
    is_broken: bool,
    gone_at: Option<Timestamp>,
    /// What a test sets here stays, unless it is the GPUs or the driver.
    pub(crate) node: Node,
    reported: Option<Node>,
}

pub(crate) struct Cloud {
    world: World,
    groups: BTreeMap<PoolName, Group>,
    pub(crate) vms: BTreeMap<String, Vm>,
    made: u32,
    /// Each task's node, and when it ends.
    tasks: BTreeMap<String, (String, Task, Timestamp)>,
    /// When each node will have each image that it is pulling.
    pulls: BTreeMap<(String, String), Timestamp>,
    attempts: BTreeMap<AttemptId, String>,
    effects_seen: usize,
    /// Each tag's digest. Any other cannot be looked up.
    pub(crate) tags: BTreeMap<String, String>,
    /// What new nodes offer.
    pub(crate) offer: Resources,
    /// A task's name, `driver` or `join`.
    pub(crate) failing: &'static str,
    pub(crate) failing_releases: u32,
    /// How long each job runs.
    pub(crate) run_time: Duration,
    /// How long a machine takes to go.
    pub(crate) termination: Duration,
    /// Whether workers call. A test whose jobs end within their lease is quicker without.
    pub(crate) renews: bool,
    /// The nodes whose workers cannot be heard.
    pub(crate) mute: BTreeSet<String>,
    /// The cordons that wait while `failing` is `cordon`.
    held_up: Vec<NodeOp>,
    /// A pod that the watch has missed, and that a fresh look finds.
    pub(crate) unseen_guests: u32,
    /// All that was asked for, with its time.
    pub(crate) log: Vec<(Timestamp, String)>,
    pub(crate) began: Timestamp,
}

impl Deref for Cloud {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Cloud {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Cloud {
    pub(crate) fn new(config: &str) -> Self {
        Self::at("2027-01-01T00:00:00Z", config)
    }

    pub(crate) fn at(time: &str, config: &str) -> Self {
        let world = World::at(time, config);
        let tags = ["slim", "cudnn"].map(|tag| (tag.to_owned(), format!("sha256:{tag}1")));
        let mut cloud = Self {
            groups: world
                .config
                .pools
                .keys()
                .map(|name| (name.clone(), Group::default()))
                .collect(),
            began: world.now,
            world,
            vms: BTreeMap::new(),
            made: 0,
            tasks: BTreeMap::new(),
            pulls: BTreeMap::new(),
            attempts: BTreeMap::new(),
            effects_seen: 0,
            tags: tags.into(),
            offer: resources(1, "8", "48Gi"),
            failing: "",
            failing_releases: 0,
            run_time: Duration::minutes(10),
            termination: Duration::seconds(10),
            renews: false,
            mute: BTreeSet::new(),
            held_up: Vec::new(),
            unseen_guests: 0,
            log: Vec::new(),
        };
        cloud.connect();
        cloud
    }

    fn connect(&mut self) {
        self.report_nodes();
        for pool in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.world.send(Input::PoolTrouble { pool, message: None });
        }
        self.react();
    }

    pub(crate) fn restart(&mut self, config: &str, downtime: &str) {
        self.world.restart(config, downtime);
        self.groups.values_mut().for_each(|group| group.listed = None);
        self.vms.values_mut().for_each(|vm| vm.reported = None);
        self.tasks.clear();
        self.connect();
    }

    pub(crate) fn submit(&mut self, fields: &str) -> JobId {
        let id = self.world.submit_pinned(fields, |tag| self.tags.get(tag).cloned());
        self.react();
        id
    }

    pub(crate) fn send(&mut self, input: Input) {
        self.world.send(input);
        self.react();
    }

    pub(crate) fn announce(&mut self, fields: &str) -> String {
        let (request, id) =
            (read(format!("{{{fields}}}").as_bytes()).unwrap(), self.now.to_string());
        let routed = route_announcement(&self.config, Default::default(), request, id, self.now);
        let (id, announcement) = routed.map(|it| (it.id.clone(), it)).unwrap();
        self.send(Input::Announce(announcement));
        id
    }

    /// `name` is a pool's or a node's.
    pub(crate) fn control(&mut self, name: &str, control: Control) {
        self.send(match name.parse().ok().filter(|pool| self.groups.contains_key(pool)) {
            Some(pool) => Input::ControlPool(pool, control),
            None => Input::ControlNode(name.to_owned(), control),
        });
    }

    pub(crate) fn stock(&mut self, pool: &str, stock: Stock) {
        self.groups.get_mut(&pool.parse().unwrap()).unwrap().stock = stock;
    }

    /// Someone else removes a machine.
    pub(crate) fn vanish(&mut self, name: &str) {
        self.terminate(name);
        self.react();
    }

    /// Neither the cluster nor the dispatcher hears from it.
    pub(crate) fn cut_off(&mut self, name: &str) {
        self.mute.insert(name.to_owned());
        self.node(name).responsive = false;
        self.node(name).pools.values_mut().for_each(|it| *it = Some("is not ready".into()));
    }

    pub(crate) fn reconnect(&mut self, name: &str) {
        self.mute.remove(name);
        self.node(name).responsive = true;
        self.node(name).pools.values_mut().for_each(|it| *it = None);
    }

    fn terminate(&mut self, name: &str) {
        if let Some(vm) = self.vms.get_mut(name).filter(|vm| vm.gone_at.is_none()) {
            vm.gone_at = Some(self.world.now);
            self.groups.get_mut(&vm.pool).unwrap().size -= 1;
        }
    }

    pub(crate) fn node(&mut self, name: &str) -> &mut Node {
        &mut self.vms.get_mut(name).unwrap().node
    }

    pub(crate) fn pool(&self, name: &str) -> PoolStatus {
        self.planner.pools().into_iter().find(|pool| pool.name.as_str() == name).unwrap()
    }

    pub(crate) fn status_of(&self, node: &str) -> NodeStatus {
        let mut nodes = self.planner.pools().into_iter().flat_map(|pool| pool.nodes);
        nodes.find(|it| it.name == node).unwrap()
    }

    pub(crate) fn states(&self, pool: &str) -> Vec<NodeState> {
        self.pool(pool).nodes.iter().map(|node| node.state).collect()
    }

    /// How many machines are billed for or are on order.
    pub(crate) fn size(&self, pool: &str) -> u32 {
        let billed = self.vms.values().filter(|vm| vm.pool.as_str() == pool).count() as u32;
        billed.max(self.groups[&pool.parse().unwrap()].size)
    }

    /// What was asked for that has `word` in it, each as `4m: l4 grow to 1`.
    pub(crate) fn asked(&self, word: &str) -> Vec<String> {
        let lines = self.log.iter().filter(|(_, line)| line.contains(word));
        lines.map(|(at, line)| format!("{}: {line}", at.since(self.began))).collect()
    }

    pub(crate) fn pass(&mut self, time: &str) {
        let end = self.now + time.parse::<Duration>().unwrap();
        while self.now < end {
            self.world.pass("1s");
            self.react();
        }
    }

    fn react(&mut self) {
        if self.failing != "cordon" {
            self.world.node_ops.append(&mut self.held_up);
        }
        loop {
            self.end_tasks();
            self.report_nodes();
            self.list();
            self.follow_attempts();
            if self.orders.is_empty() && self.node_ops.is_empty() && self.lookups.is_empty() {
                return;
            }
            for image in std::mem::take(&mut self.lookups) {
                let digest = self.tags.get(&image).cloned();
                self.world.send(Input::Resolved { image, digest });
            }
            std::mem::take(&mut self.node_ops).into_iter().for_each(|op| self.do_op(op));
            self.follow_attempts();
            let orders = std::mem::take(&mut self.orders);
            let pools: BTreeSet<_> = orders.iter().map(|(pool, _)| pool).collect();
            assert_eq!(pools.len(), orders.len(), "one change at a time: {orders:?}");
            for (pool, order) in orders {
                let answer = self.carry_out(&pool, order);
                self.world.send(Input::Answered { pool, answer });
            }
        }
    }

    /// Without answering, as if the dispatcher had died.
    pub(crate) fn carry_out(&mut self, pool: &PoolName, order: Order) -> Result<(), Fault> {
        self.log.push((self.world.now, format!("{pool} {order}")));
        let max = self.world.config.pools[pool].max.unwrap();
        let is_blind = self.world.config.pools[pool].provider.r#type.withdraws_blindly();
        let leaving =
            self.vms.values().filter(|vm| vm.pool == *pool && vm.gone_at.is_some()).count();
        let group = self.groups.get_mut(pool).unwrap();
        group.listed = None;
        match (order, group.stock) {
            (_, Stock::Down) => return Err(FaultKind::Transient.because("no route")),
            (Order::Grow { target }, Stock::Quota(most)) if target > most => {
                return Err(FaultKind::Shortage.because("no quota"));
            }
            (Order::Grow { target }, _) => {
                assert!(target + leaving as u32 <= max, "{pool} would pass its max");
                group.size = group.size.max(target);
            }
            (Order::Withdraw { target }, _) => {
                let mut in_use = self.attempts.values().filter_map(|node| self.vms.get(node));
                assert!(!is_blind || in_use.all(|vm| vm.pool != *pool), "shrunk while jobs run");
                let staying = self.vms.values().filter(|vm| vm.pool == *pool).count() - leaving;
                group.size = target.max(staying as u32);
            }
            (Order::Release { .. }, _) if self.failing_releases > 0 => {
                self.failing_releases -= 1;
                return Err(FaultKind::Transient.because("busy"));
            }
            (Order::Release { machine }, _) => {
                assert!(!self.attempts.values().any(|node| *node == machine), "released in use");
                assert!(self.vms.get(&machine).is_none_or(|vm| vm.node.guests == 0));
                self.terminate(&machine);
            }
        }
        Ok(())
    }

    fn list(&mut self) {
        let now = self.now;
        for pool in self.groups.keys().cloned().collect::<Vec<_>>() {
            let Group { size, stock, .. } = self.groups[&pool];
            let staying = self.vms.values().filter(|vm| vm.pool == pool && vm.gone_at.is_none());
            let makes = !matches!(stock, Stock::Unfilled | Stock::Silent);
            let most = if let Stock::Scarce(most) = stock { most } else { size };
            for _ in (staying.count() as u32..size.min(most)).filter(|_| makes) {
                self.made += 1;
                let (name, pools) = (format!("n{}", self.made), [(pool.clone(), None)].into());
                let allocatable = self.offer;
                let node = Node {
                    name,
                    pools,
                    allocatable,
                    responsive: true,
                    max_attempts: 110,
                    ..Node::default()
                };
                let is_broken = stock == Stock::Broken;
                let vm = Vm {
                    pool: pool.clone(),
                    created: now,
                    is_broken,
                    gone_at: None,
                    node,
                    reported: None,
                };
                self.vms.insert(vm.node.name.clone(), vm);
            }
            let machine = |(name, vm): (&String, &Vm)| Machine {
                id: name.clone(),
                identity: Some(Identity::Name(name.clone())),
                created_at: Some(vm.created),
                state: match (vm.gone_at, vm.is_broken) {
                    (Some(_), _) => MachineState::Leaving,
                    (None, true) => MachineState::Unobtainable("no capacity".into()),
                    (None, false) => MachineState::Present,
                },
            };
            let machines = self.vms.iter().filter(|(_, vm)| vm.pool == pool).map(machine).collect();
            let mut listing = Listing { size, machines, shortage: None };
            let is_stuck =
                matches!(stock, Stock::Unfilled | Stock::Scarce(_)) && listing.unfilled() > 0;
            listing.shortage = is_stuck.then(|| "none left".into());
            let listing = Some(listing).filter(|_| stock != Stock::Down);
            let listing = listing.ok_or(FaultKind::Transient.because("no route"));
            let last = self.groups.get_mut(&pool).unwrap().listed.replace(listing.clone());
            let is_news =
                last.as_ref() != Some(&listing) || (is_stuck && now.millis().is_multiple_of(5000));
            if is_news && self.config.pools[&pool].provider.r#type.scales() {
                self.world.send(Input::Listed { pool, listing });
            }
        }
    }

    fn report_nodes(&mut self) {
        let now = self.now;
        for ((node, image), _) in self.pulls.extract_if(.., |_, done| *done <= now) {
            self.vms.get_mut(&node).into_iter().for_each(|vm| vm.node.images.push(image.clone()));
        }
        let is_gone =
            |_: &String, vm: &mut Vm| vm.gone_at.is_some_and(|at| at + self.termination <= now);
        for (name, _) in self.vms.extract_if(.., is_gone) {
            self.world.send(Input::NodeGone(name));
        }
        for vm in self.vms.values_mut().filter(|vm| !vm.is_broken) {
            let (age, mut node) = (now.since(vm.created), vm.node.clone());
            let had_gpu = vm.reported.as_ref().is_some_and(|node| node.allocatable.gpus > 0);
            if age < HAS_GPU || (self.failing == "driver" && !had_gpu) {
                node.allocatable.gpus = Gpus(0);
            }
            node.awaits_driver = age < HAS_DRIVER_IMAGE;
            if age >= JOINS && self.failing != "join" && vm.reported.as_ref() != Some(&node) {
                vm.reported = Some(node.clone());
                self.world.see(node);
            }
        }
    }

    /// When the node will have the image. It pulls one at a time.
    fn pull(&mut self, node: &str, image: &str) -> Timestamp {
        if self.vms.get(node).is_some_and(|vm| vm.node.images.iter().any(|it| it == image)) {
            return self.now;
        }
        let queue = self.pulls.iter().filter(|((on, _), _)| on == node).map(|(_, &done)| done);
        let done = queue.max().unwrap_or(self.now) + PULL;
        *self.pulls.entry((node.to_owned(), image.to_owned())).or_insert(done)
    }

    fn do_op(&mut self, NodeOp { pool, node, action }: NodeOp) {
        let now = self.now;
        match action {
            NodeAction::Cordon(_) if self.failing == "cordon" => {
                self.held_up.push(NodeOp { pool, node, action })
            }
            NodeAction::Run(id, task) => {
                let (what, ends) = match &task {
                    Task::Pull { image, again: true } => {
                        (format!("pull {image} again"), now + HOOK)
                    }
                    Task::Pull { image, .. } if image == "check" => {
                        ("pull check".into(), now + HOOK)
                    }
                    Task::Pull { image, .. } if self.failing == "pull" => {
                        (format!("pull {image}"), now + HOOK)
                    }
                    Task::Pull { image, .. } => (format!("pull {image}"), self.pull(&node, image)),
                    hook => (format!("run {}", hook.name()), now + HOOK),
                };
                self.log.push((now, format!("{node} {what}")));
                self.tasks.insert(id, (node, task, ends));
            }
            NodeAction::Wake(..) => unreachable!("no pool here wakes its own nodes"),
            NodeAction::Forget(id) => drop(self.tasks.remove(&id)),
            NodeAction::Cordon(since) => {
                self.log.push((now, format!("{node} cordon")));
                let mut guests = std::mem::take(&mut self.unseen_guests);
                if let Some(vm) = self.vms.get_mut(&node) {
                    guests += vm.node.guests;
                    (vm.node.is_cordoned, vm.node.guests) = (true, guests);
                }
                self.world.send(Input::Cordoned { node, since, guests: Ok(guests) });
            }
            NodeAction::Uncordon => {
                self.log.push((now, format!("{node} uncordon")));
                self.vms.get_mut(&node).into_iter().for_each(|vm| vm.node.is_cordoned = false);
            }
        }
    }

    fn end_tasks(&mut self) {
        let now = self.now;
        let ended: Vec<_> = self.tasks.extract_if(.., |_, (.., ends)| *ends <= now).collect();
        for (id, (node, task, _)) in ended.into_iter().filter(|_| self.failing != "reports") {
            let outcome =
                if task.name() == self.failing { Err("it said no".into()) } else { Ok(()) };
            if matches!(&task, Task::Pull { image, .. } if image == "check") {
                self.pulls.insert((node.clone(), "check".into()), now);
            }
            self.world.send(Input::TaskEnded { node, id, outcome });
        }
    }

    /// A job starts once its node has its image, and ends well after ten minutes.
    fn follow_attempts(&mut self) {
        for effect in &self.world.effects[self.effects_seen..] {
            match &effect.action {
                Action::Start(job, _) => {
                    let node =
                        job.attempts.last().unwrap().node_of(effect.attempt.rank).cloned().unwrap();
                    self.attempts.insert(effect.attempt, node);
                }
                Action::Release => drop(self.attempts.remove(&effect.attempt)),
                _ => {}
            }
        }
        self.effects_seen = self.effects.len();
        for (attempt, node) in self.attempts.clone() {
            let (job, now) = (self.job(attempt.job), self.now);
            let started = job.attempts.last().unwrap().started_at;
            if !self.vms.contains_key(&node) {
                let status = Status::ended(Reason::NodeLost.because("gone"));
                self.world.send(Input::Observed { attempt, status });
            } else if self.mute.contains(&node) {
                continue;
            } else if job.state == State::Starting
                && self.pull(&node, &job.exact_image().unwrap()) <= now
            {
                self.claim_rank(attempt);
            } else if job.state == State::Running && job.image.as_deref() == Some(self.failing) {
                let report = Reason::GpuUnavailable.because("found no GPU").into();
                self.world.send(Input::Finish { attempt, worker: "w".into(), report });
            } else if job.reason == Some(Reason::Stopping)
                || started.is_some_and(|at| at + self.run_time <= now)
            {
                self.report_rank(attempt, Reason::Completed, 0);
            } else if self.renews && started.is_some() && now.millis().is_multiple_of(10_000) {
                // What a pool has learned is saved whenever the planner next reconciles.
                self.world.send(Input::NodeGone(String::new()));
                let renewal = Default::default();
                self.world.send(Input::Renew { attempt, worker: "w".into(), renewal });
            }
        }
        if self.effects_seen < self.effects.len() {
            self.follow_attempts();
        }
    }
}
