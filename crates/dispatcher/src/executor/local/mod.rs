//! Runs attempts as child processes of the dispatcher. Every local pool shares one node: this
//! machine.

mod environment;
mod gpus;
mod process;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use stoker_common::config::{Config, ExecutorKind};
use stoker_common::sandbox::Sandbox;
use stoker_common::{AttemptId, Gpus, Job, Resources};
use stoker_planner::{Action, Effect, Input, Node};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Batches, Endpoints, ExecutorContext};
use process::{DesiredState, GpuShare, WorkerProcess};

/// How to start a worker on this machine.
#[derive(Clone)]
pub struct WorkerProgram {
    /// The program.
    pub path: PathBuf,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Workers end with this process, because no dispatcher will come after it to adopt them.
    pub tethered: bool,
}

pub(crate) struct Machine {
    pub(crate) endpoints: Endpoints,
    /// Holds a folder for each attempt.
    pub(crate) dir: PathBuf,
    pub(crate) worker: WorkerProgram,
    /// As `CUDA_VISIBLE_DEVICES` names them.
    pub(crate) gpus: Vec<String>,
}

impl Machine {
    fn dir_of(&self, attempt: AttemptId) -> PathBuf {
        self.dir.join(attempt.to_string())
    }
}

/// Finds the machine's GPUs, and fills in what local pools leave to the machine.
pub(crate) async fn fit_to_machine(config: &mut Config) -> Vec<String> {
    let gpus = gpus::find().await;
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    for pool in config.pools.values_mut().filter(|pool| pool.executor == ExecutorKind::Local) {
        pool.slots.get_or_insert(cores);
        // A job that wants more GPUs than there are is then refused, rather than queued for ever.
        if !gpus.is_empty() {
            pool.node.gpus = pool.node.gpus.min(gpus.len() as u32);
            pool.machine_gpus = Some(gpus.len() as u32);
        }
    }
    gpus
}

struct Running {
    desired: watch::Sender<DesiredState>,
    share: GpuShare,
}

struct Executor {
    context: ExecutorContext,
    machine: Arc<Machine>,
    attempts: BTreeMap<AttemptId, Running>,
    workers: JoinSet<()>,
}

pub(crate) async fn run(context: ExecutorContext, machine: Machine, mut batches: Batches) {
    let (attempts, workers) = Default::default();
    let mut executor = Executor { context, machine: Arc::new(machine), attempts, workers };
    // Before any start, so that no GPU that is still in use is given out.
    let found = executor.adopt_folders();
    let first = batches.recv().await.unwrap_or_default().effects;
    for attempt in
        found.into_iter().filter(|&attempt| !first.iter().any(|effect| effect.attempt == attempt))
    {
        executor.set_desired(attempt, DesiredState::Release);
    }
    first.into_iter().for_each(|effect| executor.apply(effect));
    executor.context.engine.tell(Input::NodeSeen(Box::new(executor.node()))).await;

    while let Some(batch) = batches.recv().await {
        batch.effects.into_iter().for_each(|effect| executor.apply(effect));
        while executor.workers.try_join_next().is_some() {}
    }
}

impl Executor {
    fn node(&self) -> Node {
        let pools = self.context.config.pools_on(ExecutorKind::Local);
        // Without real GPUs, jobs run on the CPU and only `slots` limits them.
        let gpus =
            if self.machine.gpus.is_empty() { u32::MAX } else { self.machine.gpus.len() as u32 };
        let node = Node::boundless("local".to_owned(), pools.map(|(name, _)| name.clone()));
        Node { allocatable: Resources { gpus: Gpus::whole(gpus), ..node.allocatable }, ..node }
    }

    fn adopt_folders(&mut self) -> Vec<AttemptId> {
        let folders = std::fs::read_dir(&self.machine.dir).into_iter().flatten().flatten();
        let found: Vec<AttemptId> =
            folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect();
        let mut adopted = Vec::new();
        for attempt in found {
            // A folder that does not list its GPUs was never given a worker.
            match WorkerProcess::gpus_of(&self.machine, attempt) {
                Some(share) => {
                    self.supervise(attempt, share, None);
                    adopted.push(attempt);
                }
                None => drop(std::fs::remove_dir_all(self.machine.dir_of(attempt))),
            }
        }
        adopted
    }

    fn apply(&mut self, Effect { attempt, action, .. }: Effect) {
        match action {
            Action::Start(..) | Action::Adopt { .. } if self.attempts.contains_key(&attempt) => {}
            Action::Start(job, _) => {
                self.supervise(
                    attempt,
                    self.share_for(&job),
                    self.context.isolation.sandbox_for(&job),
                );
            }
            // It is on another dispatcher's machine, and is known by its worker's calls alone.
            Action::Adopt { .. } if self.context.config.failover.is_some() => {}
            // Its folder is gone. The worker started here is refused its claim, which ends the
            // attempt.
            Action::Adopt { .. } => self.supervise(attempt, GpuShare::default(), None),
            Action::Stop => self.set_desired(attempt, DesiredState::Stop),
            Action::Release => self.set_desired(attempt, DesiredState::Release),
        }
    }

    /// The card that the planner has put the job on with others, or else GPUs that are free.
    fn share_for(&self, job: &Job) -> GpuShare {
        let card = job.attempts.last().and_then(|it| it.card);
        let card = card.map(|card| format!("{}/{card}", job.project));
        let taken = || self.attempts.values().map(|running| &running.share);
        let free = self.machine.gpus.iter().filter(|gpu| !taken().any(|it| it.gpus.contains(gpu)));
        let gpus = free.take(job.needs.gpus.cards() as usize).cloned().collect();
        let shared = taken().find(|it| card.is_some() && it.card == card).cloned();
        shared.unwrap_or(GpuShare { gpus, card })
    }

    /// An attempt that is adopted has its sandbox in its folder.
    fn supervise(&mut self, attempt: AttemptId, share: GpuShare, sandbox: Option<Sandbox>) {
        let (sender, desired) = watch::channel(DesiredState::Run);
        self.attempts.insert(attempt, Running { desired: sender, share: share.clone() });
        let (context, machine) = (self.context.clone(), self.machine.clone());
        let dir = machine.dir_of(attempt);
        let process = WorkerProcess { context, machine, attempt, dir, share, desired };
        self.workers.spawn(process.run(sandbox));
    }

    fn set_desired(&mut self, attempt: AttemptId, desired: DesiredState) {
        if let Some(running) = self.attempts.get(&attempt) {
            running.desired.send_replace(desired);
        }
        if desired == DesiredState::Release {
            self.attempts.remove(&attempt);
        }
    }
}
