//! Times one step of the planner on a full pool with a long queue, at several sizes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use stoker_common::api::Resolved;
use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::protocol::Report;
use stoker_common::{
    AttemptId, Bytes, Duration, JobId, JobSpec, PoolName, Project, Reason, Timestamp,
};
use stoker_planner::{
    Action, Identity, Input, Listing, Machine, MachineState, Node, Planner, Stored, admit, record,
};

const STEPS: usize = 301;
/// Queued jobs and nodes.
const SIZES: [(usize, usize); 3] = [(10_000, 100), (10_000, 1000), (100_000, 1000)];

struct Bench {
    planner: Planner,
    job: (JobSpec, Resolved),
    now: Timestamp,
    submitted: u64,
    /// Whether no two jobs ask for the same memory.
    sizes_differ: bool,
    running: VecDeque<AttemptId>,
}

impl Bench {
    fn new((queued, nodes): (usize, usize), sizes_differ: bool) -> Self {
        let config = format!(
            "kinds: {{k: {{pools: [p], image: i}}}}
pools:
  p: {{node: {{gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}, selector: {{a: b}}, max: {nodes},
      price: {{hourly: 1}}, provider: {{type: command, grow: [g], release: [r], list: [l]}}}}"
        );
        let config: Arc<Config> = Arc::new(read(config.as_bytes()).expect("a valid config"));
        let spec: JobSpec = read(b"{kind: k, command: x}").expect("a valid job");
        let resolved = admit(&config, &Project::default(), &spec).expect("a job that fits");
        let (now, pool): (_, PoolName) = (Timestamp::default(), resolved.pool.clone());
        let planner = Planner::new(config.clone(), Stored::default(), now);
        let mut bench = Self {
            planner,
            job: (spec, resolved),
            now,
            submitted: 0,
            sizes_differ,
            running: [].into(),
        };

        let names = (0..nodes).map(|number| format!("node-{number}"));
        let node = |name| Node {
            name,
            pools: [(pool.clone(), None)].into(),
            responsive: true,
            allocatable: config.pools[&pool].usable(),
            max_attempts: 110,
            images: vec!["i".to_owned()],
            ..Node::default()
        };
        let machine = |id: String| Machine {
            identity: Some(Identity::Name(id.clone())),
            id,
            created_at: None,
            state: MachineState::Present,
        };
        let machines = names.clone().map(machine).collect();
        let listing = Ok(Listing { size: nodes as u32, machines, shortage: None });
        let mut inputs: Vec<_> = names.map(|name| Input::NodeSeen(Box::new(node(name)))).collect();
        inputs.push(Input::PoolTrouble { pool: pool.clone(), message: None });
        inputs.push(Input::Listed { pool, listing });
        inputs.extend((0..queued + nodes).map(|_| bench.submission()));
        bench.step(inputs);
        assert_eq!(
            (bench.running.len(), bench.planner.queued(&Project::default())),
            (nodes, queued)
        );
        bench
    }

    fn submission(&mut self) -> Input {
        self.submitted += 1;
        let (id, (spec, resolved)) = (JobId::from_bits(self.submitted), &self.job);
        let mut job = record(id, Project::default(), spec, resolved.clone(), self.now);
        job.needs.memory = self.sizes_differ.then_some(Bytes((1 << 30) + self.submitted));
        Input::Submit { number: self.submitted, job: Box::new(job) }
    }

    fn renewal(&mut self) -> Input {
        self.running.rotate_left(1);
        Input::Renew {
            attempt: self.running[0],
            worker: String::new(),
            renewal: Default::default(),
        }
    }

    fn ending(&mut self) -> Input {
        let attempt = self.running.pop_front().expect("a job has taken the place of the last");
        let report = Report { exit_code: Some(0), ..Reason::Completed.because("").into() };
        Input::Finish { attempt, worker: String::new(), report }
    }

    /// Gives the microseconds that it took. Workers then claim what it has started.
    fn step(&mut self, inputs: Vec<Input>) -> f64 {
        self.now = self.now + Duration::from_millis(10);
        let began = Instant::now();
        let plan = self.planner.step(inputs, self.now);
        let took = began.elapsed().as_secs_f64() * 1e6;
        let starts = plan.effects.into_iter().filter(|it| matches!(it.action, Action::Start(..)));
        let started: Vec<_> = starts.map(|effect| effect.attempt).collect();
        let claims = started.iter().map(|&attempt| Input::Claim {
            attempt,
            worker: String::new(),
            address: None,
        });
        self.planner.step(claims, self.now);
        self.running.extend(started);
        took
    }

    fn time_steps(&mut self, input: fn(&mut Self) -> Input, steps: usize) -> f64 {
        median(steps, || {
            let input = input(self);
            self.step(vec![input])
        })
    }

    fn time_snapshots(&self) -> f64 {
        median(STEPS, || {
            let (began, _snapshot) =
                (Instant::now(), std::hint::black_box(self.planner.snapshot()));
            began.elapsed().as_secs_f64() * 1e6
        })
    }
}

fn median(count: usize, time: impl FnMut() -> f64) -> f64 {
    let mut times: Vec<_> = std::iter::repeat_with(time).take(count).collect();
    times.sort_by(f64::total_cmp);
    times[count / 2]
}

fn main() {
    let sizes = SIZES.map(|(queued, nodes)| format!("{queued} queued, {nodes} nodes"));
    println!(
        "| One step, µs | {} | Ten times the nodes | Ten times the queue |",
        sizes.join(" | ")
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let steps = [
        ("A worker reports", Bench::renewal as fn(&mut Bench) -> Input, false, STEPS),
        ("A job is submitted", Bench::submission, false, STEPS),
        ("A job ends, and the next starts", Bench::ending, false, STEPS),
        ("A job is submitted, and all differ in size", Bench::submission, true, STEPS),
        ("A job ends, and all differ in size", Bench::ending, true, 5),
    ];
    let print = |name, [few, many, long]: [f64; 3]| {
        let (nodes, queue) = (many / few, long / many);
        println!("| {name} | {few:.0} | {many:.0} | {long:.0} | {nodes:.1} | {queue:.1} |");
    };
    for (name, input, sizes_differ, steps) in steps {
        print(name, SIZES.map(|it| Bench::new(it, sizes_differ).time_steps(input, steps)));
    }
    print("A snapshot is taken", SIZES.map(|it| Bench::new(it, false).time_snapshots()));
}
