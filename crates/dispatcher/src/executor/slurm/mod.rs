//! Runs each attempt as a Slurm job. Slurm picks the node, and does its own scaling.
//!
//! Jobs are found again by their names. Each worker leaves its result in a shared folder too, so
//! nothing depends on Slurm's accounting, or on how long it remembers a job.

pub(super) mod head;
mod queue;
mod scripts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use stoker_common::config::{Launcher, Slurm};
use stoker_common::protocol::Report;
use stoker_common::{AttemptId, Gpus, Reason};
use stoker_planner::{Fault, Input, NodeAction, NodeOp, Status};
use tokio::sync::Semaphore;

use super::ExecutorContext;
use super::polling::{Backend, Inventory, ObservedAttempt};
use super::pool::{Launch, PoolContext};
use crate::util::lock;
use crate::util::messages::{FailureLog, output_tail};
use queue::Row;
use scripts::Scripts;

/// Well within any sensible `SuspendTime`.
const WAKE_INTERVAL: Duration = Duration::from_secs(60);
/// An SSH server starts to drop logins when it has ten at once.
const LOGINS: usize = 4;

pub(crate) struct Partition {
    scripts: Scripts,
    waking: Mutex<Waking>,
    logins: Semaphore,
    /// When each job that has a provisional reason was first seen with it.
    unjudged: Mutex<BTreeMap<String, Instant>>,
}

#[derive(Default)]
struct Waking {
    /// How many nodes, and with which images, once the planner has said.
    wanted: Option<(u32, Vec<String>)>,
    granted_at: Option<Instant>,
    failure_log: FailureLog,
}

impl Partition {
    pub(super) fn new(pool: PoolContext, slurm: Slurm) -> Self {
        let (waking, unjudged) = Default::default();
        Self { scripts: Scripts { pool, slurm }, waking, logins: Semaphore::new(LOGINS), unjudged }
    }

    async fn run(&self, script: &str) -> Result<String, Fault> {
        let _turn = self.logins.acquire().await;
        head::run(self.scripts.slurm.ssh.as_ref(), script).await
    }

    fn one_gpu(&self) -> Gpus {
        Gpus::whole(self.scripts.pool.settings.node.gpus.min(1))
    }

    /// Has Slurm try a job without submitting it, and gives its version.
    pub(super) async fn examine(&self) -> Result<String, Fault> {
        let Scripts { pool, slurm } = &self.scripts;
        let shared = pool.settings.shared_dir.as_deref().unwrap_or_default();
        let plugin = match slurm.launcher {
            Launcher::Pyxis => "srun --help | grep -q container-image || fail 'srun has no Pyxis'",
            _ => "",
        };
        // In a pool that shares its cards, that takes the most shards that a job can ask for.
        let part =
            pool.settings.gpu_sharing.map(|it| Gpus::of_slices((it.slices - 1).into(), it.slices));
        let trial = self.scripts.wake((1, part.unwrap_or(self.one_gpu())), &[]);
        let trial = trial.replacen("sbatch", "sbatch --test-only", 1);
        let advice = part.map_or("", |_| "; it was asked for shards, as gpu_sharing is set");
        let shards = part.map(|_| self.scripts.check_shards()).unwrap_or_default();
        let script = format!(
            "fail() {{ echo \"$1\" >&2; exit 1; }}
said=$({trial} 2>&1) || fail \"$said{advice}\"
{shards}test -w {shared} || fail 'cannot write to {shared}; make it, or correct shared_dir'
{plugin}
sbatch --version"
        );
        Ok(self.run(&script).await?.lines().last().unwrap_or_default().to_owned())
    }

    /// `job` is the one for that which is still in the queue.
    async fn keep_awake(&self, job: Option<&str>) {
        let script = {
            let Waking { wanted, granted_at, .. } = &mut *lock(&self.waking);
            let is_due = granted_at.is_none_or(|at| at.elapsed() >= WAKE_INTERVAL);
            match (wanted, job) {
                (Some((0, _)), Some(id)) => format!("scancel {id}"),
                (Some((nodes @ 1.., images)), None) if is_due => {
                    *granted_at = Some(Instant::now());
                    self.scripts.wake((*nodes, self.one_gpu()), images)
                }
                _ => return,
            }
        };
        if let Err(fault) = self.run(&script).await {
            let what = format!("wake the nodes of {}", self.scripts.pool.name);
            lock(&self.waking).failure_log.warn(&what, fault.message);
        }
    }
}

impl Backend for Partition {
    fn pool(&self) -> &PoolContext {
        &self.scripts.pool
    }

    async fn inventory(&self) -> Result<Inventory, Fault> {
        let (format, suffix) = (queue::FORMAT, self.scripts.suffix());
        // The log is matched as a pattern, because NFS would remember that it was not there.
        let script = format!(
            r#"squeue --all --noheader --states=all --sort=-i --user="$(id -un)" --format='{format}'
for dir in {0}/*; do echo "dir|${{dir##*/}}"; done
for log in {0}/*/lo[g]; do dir=${{log%/*}}; echo "started|${{dir##*/}}"; done"#,
            self.scripts.attempts_dir()
        );
        let said = self.run(&script).await?;
        let [dirs, started]: [BTreeSet<AttemptId>; 2] = ["dir|", "started|"].map(|tag| {
            said.lines().filter_map(|line| line.strip_prefix(tag)?.parse().ok()).collect()
        });
        let (mut observed, mut waker) = (Vec::new(), None);
        let (mut in_queue, mut stocked_out) = (BTreeSet::new(), BTreeSet::new());
        let unjudged = std::mem::take(&mut *lock(&self.unjudged));
        for row in said.lines().filter_map(Row::parse) {
            let since = unjudged.get(row.id).copied().unwrap_or_else(Instant::now);
            if row.has_a_provisional_reason() {
                lock(&self.unjudged).insert(row.id.to_owned(), since);
            }
            let name = row.name.strip_prefix("stoker-").and_then(|it| it.strip_suffix(&suffix));
            waker = waker.or((name == Some("warm") && !row.has_ended()).then_some(row.id));
            let Some(attempt) = name.and_then(|name| name.parse().ok()) else { continue };
            let has_a_later_job = in_queue.contains(&attempt);
            if row.has_ended() && (has_a_later_job || !dirs.contains(&attempt)) {
                continue;
            }
            in_queue.insert(attempt);
            // That is how ParallelCluster and its like say that the cloud has no machine to give.
            if row.has_lost_its_node() && !started.contains(&attempt) {
                stocked_out.insert(attempt);
            }
            // Once the job has ended, there is only its folder to remove.
            let handle = if row.has_ended() { "" } else { row.id }.to_owned();
            let (node, status) = (row.node(), row.status(since.elapsed()));
            observed.push(ObservedAttempt { attempt, handle, node, status });
        }
        for &attempt in dirs.difference(&in_queue) {
            let status = Status::Vanished(Reason::Lost.because("Slurm has no such job"));
            observed.push(ObservedAttempt { attempt, handle: String::new(), node: None, status });
        }
        self.keep_awake(waker).await;
        Ok(Inventory { observed, stocked_out, ..Inventory::default() })
    }

    async fn launch(&self, launch: &Launch, context: &ExecutorContext) -> Result<(), Fault> {
        let sandbox = context.isolation.sandbox_for(&launch.job);
        self.run(&self.scripts.submit(launch, sandbox)?).await.map(drop)
    }

    async fn explain(
        &self,
        attempt: AttemptId,
        _: Option<&str>,
        mut seen: Status,
    ) -> Result<Status, Fault> {
        let (dir, result) = (self.scripts.dir_of(attempt), self.scripts.result_of(attempt));
        let script = format!(
            "printf 'result|'; head -c 4096 {result} | tr -d '\\n'; echo
tail -c 2048 {dir}/log || true"
        );
        let said = self.run(&script).await?;
        let found = said.split_once("result|").and_then(|(_, rest)| rest.split_once('\n'));
        let (result, log) = found.unwrap_or_default();
        let result = serde_json::from_str::<Report>(result).ok().map(Report::tamed);
        match (result, &mut seen) {
            // Slurm knows better who sent the worker away.
            (Some(own), Status::Ended(report)) if own.cause.reason == Reason::Evicted => {
                let is_slurm_s = matches!(report.cause.reason, Reason::Evicted | Reason::NodeLost);
                let cause = if is_slurm_s { report.cause.clone() } else { own.cause.clone() };
                **report = Report { cause, ..own };
            }
            (Some(own), _) => seen = Status::Ended(Box::new(own)),
            (None, Status::Ended(report)) if !log.trim().is_empty() => {
                report.cause.message += &format!(": {}", output_tail(log));
            }
            (None, _) => {}
        }
        Ok(seen)
    }

    async fn remove(&self, observed: &ObservedAttempt) -> Result<(), Fault> {
        let ObservedAttempt { attempt, handle, .. } = observed;
        let script = match handle.is_empty() {
            true => format!("rm -rf {}", self.scripts.dir_of(*attempt)),
            false => format!("scancel --quiet {handle}"),
        };
        self.run(&script).await.map(drop)
    }

    async fn apply_node_op(&self, op: NodeOp) -> Option<Input> {
        if let NodeAction::Wake(nodes, images) = op.action {
            let waking = &mut *lock(&self.waking);
            (waking.wanted, waking.granted_at) = (Some((nodes, images)), None);
        }
        None
    }
}
