//! A planner with a clock, a store and a record of what it asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use stoker_common::api::{Explanation, Preview};
use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::protocol::{Renewal, Report};
use stoker_common::{
    AttemptId, Duration, Gpus, Job, JobId, JobSpec, PoolName, Project, Reason, Resources, State,
    Timestamp,
};
use stoker_planner::{
    Action, Book, Effect, Input, JobEntry, JobHistory, Node, NodeOp, Order, Planner, Status,
    Stored, admit, record,
};

pub(crate) const CONFIG: &str = "
attempts: {lease: 10m, grace: 30s, infrastructure_retries: 2}
kinds:
  big: {pools: [big], image: i}
  small: {pools: [small], image: i}
pools:
  big:
    node: {gpus: 8, gpu_memory: 48GB, cpus: 64, memory: 512Gi}
    reserved: {cpus: 0, memory: 0}
    price: {hourly: 16}
  small:
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
";

pub(crate) fn resources(gpus: u32, cpus: &str, memory: &str) -> Resources {
    Resources {
        gpus: Gpus::whole(gpus),
        cpus: cpus.parse().unwrap(),
        memory: memory.parse().unwrap(),
    }
}

pub(crate) fn node(name: &str, pool: &str) -> Node {
    Node {
        name: name.into(),
        pools: [(pool.parse().unwrap(), None)].into(),
        responsive: true,
        allocatable: if pool == "big" {
            resources(8, "64", "512Gi")
        } else {
            resources(1, "8", "48Gi")
        },
        max_attempts: 110,
        ..Node::default()
    }
}

pub(crate) fn spec(fields: &str) -> JobSpec {
    read(format!("{{command: x, {fields}}}").as_bytes()).unwrap()
}

fn reread<K: Clone + Ord, V: DeserializeOwned>(stored: &BTreeMap<K, String>) -> BTreeMap<K, V> {
    stored.iter().map(|(key, json)| (key.clone(), serde_json::from_str(json).unwrap())).collect()
}

pub(crate) struct World {
    pub(crate) planner: Planner,
    pub(crate) config: Arc<Config>,
    pub(crate) now: Timestamp,
    /// What was committed, as JSON, so that a restart sees only that.
    store: BTreeMap<JobId, String>,
    pub(crate) events: Vec<Job>,
    pub(crate) effects: Vec<Effect>,
    nodes: BTreeMap<String, String>,
    pools: BTreeMap<PoolName, String>,
    pub(crate) spent: Book,
    // What is yet to be carried out.
    pub(crate) node_ops: Vec<NodeOp>,
    pub(crate) orders: Vec<(PoolName, Order)>,
    pub(crate) lookups: BTreeSet<String>,
}

impl World {
    pub(crate) fn new(config: &str, nodes: &[(&str, &str)]) -> Self {
        let mut world = Self::at("2027-01-01T00:00:00Z", config);
        for (name, pool) in nodes {
            world.see(node(name, pool));
        }
        world
    }

    pub(crate) fn at(time: &str, config: &str) -> Self {
        let config = Arc::new(read::<Config>(config.as_bytes()).unwrap());
        let now = time.parse().unwrap();
        let planner = Planner::new(config.clone(), Stored::default(), now);
        let mut world = Self {
            planner,
            config,
            now,
            store: BTreeMap::new(),
            events: Vec::new(),
            effects: Vec::new(),
            nodes: BTreeMap::new(),
            pools: BTreeMap::new(),
            spent: Book::new(),
            node_ops: Vec::new(),
            orders: Vec::new(),
            lookups: BTreeSet::new(),
        };
        world.step(None);
        world
    }

    pub(crate) fn see(&mut self, node: Node) {
        self.send(Input::NodeSeen(Box::new(node)));
    }

    pub(crate) fn send(&mut self, input: Input) {
        self.step(Some(input));
    }

    fn step(&mut self, input: impl IntoIterator<Item = Input>) {
        let plan = self.planner.step(input, self.now);
        self.store.extend(
            plan.changed.iter().map(|(&id, entry)| (id, serde_json::to_string(entry).unwrap())),
        );
        self.events.extend(plan.events);
        self.effects.extend(plan.effects);
        for (name, record) in plan.nodes {
            match record {
                Some(record) => self.nodes.insert(name, serde_json::to_string(&record).unwrap()),
                None => self.nodes.remove(&name),
            };
        }
        let pools = plan.pools.into_iter();
        self.pools.extend(pools.map(|(name, it)| (name, serde_json::to_string(&it).unwrap())));
        for (account, spend) in plan.spent {
            *self.spent.entry(account).or_default() += spend;
        }
        self.node_ops.extend(plan.node_ops);
        self.orders.extend(plan.orders);
        self.lookups.extend(plan.lookups);
        // News of any pool makes the planner look at every node, and not only at the dirty ones.
        let news = Input::PoolTrouble { pool: "none".parse().unwrap(), message: None };
        let mut thorough = self.planner.clone();
        assert_eq!(thorough.step([news], self.now), Default::default(), "a change was overlooked");
        let (needed, set) = (thorough.next_deadline(), self.planner.next_deadline());
        assert!(needed.is_none() || (set.is_some() && set <= needed), "no timer for {needed:?}");
    }

    /// Moves the clock on, waking the planner only when it asked to be woken.
    pub(crate) fn pass(&mut self, time: &str) {
        let end = self.now + time.parse::<Duration>().unwrap();
        while let Some(deadline) = self.planner.next_deadline().filter(|&deadline| deadline <= end)
        {
            self.now = deadline;
            self.step(None);
        }
        self.now = end;
    }

    /// Forgets all that was not committed, nodes included.
    pub(crate) fn restart(&mut self, config: &str, downtime: &str) {
        self.config = Arc::new(read(config.as_bytes()).unwrap());
        self.now = self.now + downtime.parse::<Duration>().unwrap();
        let entries =
            self.store.values().map(|json| serde_json::from_str::<JobEntry>(json).unwrap());
        let (mut ended, jobs): (Vec<_>, Vec<_>) = entries.partition(|it| it.job.state.is_final());
        ended.retain(|it| {
            it.job.sweep.is_some() && jobs.iter().any(|live| live.job.judged_in() == it.job.sweep)
        });
        let stored = Stored {
            jobs,
            ended,
            nodes: reread(&self.nodes),
            pools: reread(&self.pools),
            spent: self.spent.clone(),
        };
        self.planner = Planner::new(self.config.clone(), stored, self.now);
        (self.node_ops, self.orders) = Default::default();
        self.step(self.news_of(self.planner.awaited_parents()));
    }

    /// What the engine would read from the store.
    fn news_of(&self, parents: Vec<JobId>) -> Vec<Input> {
        let news = |id| {
            let all =
                self.store.values().map(|json| serde_json::from_str::<JobEntry>(json).unwrap());
            let ended = all.filter(|it| it.job.whole() == id && it.job.state.is_final()).collect();
            Input::Parent { id, ended }
        };
        parents.into_iter().map(news).collect()
    }

    pub(crate) fn submit(&mut self, fields: &str) -> JobId {
        self.submit_pinned(fields, |_| None)
    }

    /// Submits a job, or each job of a sweep in one step.
    pub(crate) fn submit_as(&mut self, project: &str, fields: &str) -> Vec<JobId> {
        self.admit(project.parse().unwrap(), fields, |_| {})
    }

    /// `digest` stands for the registry.
    pub(crate) fn submit_pinned(
        &mut self,
        fields: &str,
        digest: impl Fn(&str) -> Option<String>,
    ) -> JobId {
        self.submit_with(fields, |job| job.image_digest = job.image.as_deref().and_then(&digest))
    }

    /// `amend` adds what the dispatcher would to the job's record.
    pub(crate) fn submit_with(&mut self, fields: &str, amend: impl Fn(&mut Job)) -> JobId {
        self.admit(Project::default(), fields, amend)[0]
    }

    fn admit(&mut self, project: Project, fields: &str, amend: impl Fn(&mut Job)) -> Vec<JobId> {
        let (spec, first) = (spec(fields), self.store.len() as u64);
        let resolved = admit(&self.config, &project, &spec).unwrap();
        let id = |number: u64| JobId::from_bits(number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let sweep = spec.is_sweep().then(|| id(first + 1_000_000));
        let numbers = first..first + spec.combinations().len() as u64;
        let parents: Vec<JobId> = spec.needs.iter().map(|it| it.parse().unwrap()).collect();
        let submit = |(number, matrix)| {
            let mut job = record(id(number), project.clone(), &spec, resolved.clone(), self.now);
            job.parents = Vec::from_iter(parents.iter().map(|&id| id.into())).into();
            amend(&mut job);
            Input::Submit { number, job: Box::new(Job { sweep, matrix, ..job }) }
        };
        let inputs: Vec<_> = numbers
            .clone()
            .zip(spec.combinations().into_iter().map(Into::into))
            .map(submit)
            .chain(self.news_of(parents.clone()))
            .collect();
        self.step(inputs);
        numbers.map(id).collect()
    }

    fn history(&self) -> JobHistory {
        let mut history = JobHistory::default();
        self.store.keys().for_each(|&id| history.note(&self.job(id)));
        history
    }

    pub(crate) fn explain(&self, id: JobId) -> Explanation {
        self.planner.explain(id, &self.history()).unwrap()
    }

    pub(crate) fn preview(&self, project: &str, fields: &str) -> Preview {
        let (project, spec) = (project.parse().unwrap(), spec(fields));
        let resolved = admit(&self.config, &project, &spec).unwrap();
        self.planner.preview(project, &spec, resolved, None, &self.history())
    }

    /// Submits a job that is placed at once, and has a worker claim it.
    pub(crate) fn run(&mut self, fields: &str) -> JobId {
        let id = self.submit(fields);
        self.claim(id);
        id
    }

    pub(crate) fn job(&self, id: JobId) -> Job {
        self.planner
            .job(id)
            .unwrap_or_else(|| serde_json::from_str::<JobEntry>(&self.store[&id]).unwrap().job)
    }

    pub(crate) fn status(&self, id: JobId) -> (State, Option<Reason>) {
        let job = self.job(id);
        (job.state, job.reason)
    }

    pub(crate) fn message(&self, id: JobId) -> String {
        self.job(id).message.unwrap()
    }

    pub(crate) fn attempt(&self, id: JobId) -> AttemptId {
        self.job(id).last_attempt().expect("the job has been placed")
    }

    pub(crate) fn node_of(&self, id: JobId) -> String {
        self.job(id)
            .attempts
            .pop()
            .and_then(|attempt| attempt.node)
            .expect("the job has been placed")
    }

    /// Has every rank's worker ask for the job's attempt.
    pub(crate) fn claim(&mut self, id: JobId) {
        (0..self.job(id).needs.ranks()).for_each(|rank| self.claim_rank(self.attempt(id).at(rank)));
    }

    pub(crate) fn claim_rank(&mut self, attempt: AttemptId) {
        let address =
            self.job(attempt.job).needs.nodes.map(|_| ([10, 0, 0, attempt.rank as u8], 1).into());
        self.send(Input::Claim { attempt, worker: "w".into(), address });
    }

    pub(crate) fn renew(&mut self, id: JobId) {
        self.renew_with(id, "{\"progress\": {}}");
    }

    pub(crate) fn renew_with(&mut self, id: JobId, json: &str) {
        let mut fields = serde_json::to_value(Renewal::default()).unwrap();
        let given: serde_json::Map<_, _> = serde_json::from_str(json).unwrap();
        fields.as_object_mut().unwrap().extend(given);
        let renewal = serde_json::from_value(fields).unwrap();
        self.send(Input::Renew { attempt: self.attempt(id), worker: "w".into(), renewal });
    }

    /// For every rank.
    pub(crate) fn report(&mut self, id: JobId, reason: Reason, exit_code: i32) {
        let (attempt, ranks) = (self.attempt(id), self.job(id).needs.ranks());
        (0..ranks).for_each(|rank| self.report_rank(attempt.at(rank), reason, exit_code));
    }

    pub(crate) fn report_rank(&mut self, attempt: AttemptId, reason: Reason, exit_code: i32) {
        let report =
            Report { exit_code: Some(exit_code), ..reason.because("the worker says so").into() };
        self.send(Input::Finish { attempt, worker: "w".into(), report });
    }

    /// Claims the job's attempt if that has not been done, and ends it with `code`.
    pub(crate) fn exit(&mut self, id: JobId, code: i32) {
        self.claim(id);
        self.report(id, if code == 0 { Reason::Completed } else { Reason::ExitCode }, code);
    }

    pub(crate) fn observe(&mut self, id: JobId, status: Status) {
        self.send(Input::Observed { attempt: self.attempt(id), status });
    }

    /// What executors were asked to do with a job, in order.
    pub(crate) fn actions(&self, id: JobId) -> Vec<&'static str> {
        let name = |effect: &Effect| match effect.action {
            Action::Start(..) => "start",
            Action::Adopt { .. } => "adopt",
            Action::Stop => "stop",
            Action::Release => "release",
        };
        self.effects.iter().filter(|effect| effect.attempt.job == id).map(name).collect()
    }
}
