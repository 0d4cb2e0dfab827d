//! Runs each attempt as a container task, in one Batch job that is this pool's.
//!
//! The planner picks the node, but Batch takes that only as a hint, so where a task lands is
//! reported. The pool's provider adds and removes the nodes.

pub(crate) mod api;
pub(crate) mod model;
mod nodes;

use serde_json::{Value, json};
use stoker_common::config::AzureBatch;
use stoker_common::document::Invalid;
use stoker_common::protocol::setting;
use stoker_common::{AttemptId, Reason};
use stoker_planner::{Fault, FaultKind, Input, NodeAction, NodeOp, Stage, Status};

use super::ExecutorContext;
use super::polling::{Backend, Inventory, ObservedAttempt};
use super::pool::{Launch, PoolContext};
use crate::clients::rest::Failure;
use crate::util::messages::output_tail;
use api::Api;
use model::{Node, Pool, Task};

/// The pool's start task puts the worker there.
const COMMAND: &str = r#"-c "exec $AZ_BATCH_NODE_SHARED_DIR/stoker-worker run""#;

pub(crate) struct Tasks {
    pool: PoolContext,
    api: Api,
    /// The Batch job's id.
    job: String,
}

impl Api {
    pub(crate) fn no_pool(&self) -> Fault {
        let advice = "make it, or name another in `azure_batch.pool`";
        FaultKind::Refused.because(format!("the Batch account has no pool {}; {advice}", self.pool))
    }

    pub(crate) async fn pool(&self) -> Result<Pool, Fault> {
        self.get(&["pools", &self.pool]).await?.ok_or_else(|| self.no_pool())
    }

    pub(crate) async fn nodes(&self) -> Result<Vec<Node>, Fault> {
        self.all(&["pools", &self.pool, "nodes"]).await?.ok_or_else(|| self.no_pool())
    }

    async fn node(&self, id: &str) -> Result<Option<Node>, Fault> {
        self.get(&["pools", &self.pool, "nodes", id]).await
    }
}

impl Tasks {
    pub(super) fn new(pool: PoolContext, settings: &AzureBatch) -> Result<Self, Invalid> {
        let api = Api::new(&pool, settings)?;
        // A job is tied to its Batch pool, whose id can be as long as a job's may be.
        let job = format!("stoker-{}-{:08x}", pool.instance, crc32fast::hash(api.pool.as_bytes()));
        Ok(Self { pool, api, job })
    }

    /// The words of the pool's list of images and of its start task, among which are the images that
    /// a new node pulls. `None` if it runs no containers.
    pub(super) async fn prefetched(&self) -> Result<Option<Vec<String>>, Fault> {
        let pool = self.api.pool().await?;
        let arguments = pool.start_task["commandLine"].as_str().unwrap_or_default().split(' ');
        Ok(pool.virtual_machine_configuration.get("containerConfiguration").map(|it| {
            let listed = it["containerImageNames"].as_array().into_iter().flatten();
            listed.filter_map(Value::as_str).chain(arguments).map(str::to_owned).collect()
        }))
    }

    fn task(&self, launch: &Launch, affinity: Option<String>) -> Result<Value, Fault> {
        let mut variables = self.pool.variables(launch, 0);
        variables.push((setting::DIR, "/.stoker/attempt".to_owned()));
        variables.extend((launch.resources().gpus > 0).then(|| (setting::GPUS, "all".to_owned())));
        let variables = variables.iter().map(|(name, value)| json!({"name": name, "value": value}));
        // Batch hands over the GPUs itself.
        let options = self.pool.docker_options(launch)?.join(" ") + " --entrypoint=/bin/sh";
        let mut task = json!({
            "id": launch.attempt,
            "displayName": launch.job.name,
            "commandLine": COMMAND,
            "containerSettings": {
                "imageName": launch.image(&self.pool.settings)?,
                "containerRunOptions": options,
                "workingDirectory": "containerImageDefault",
                // By default it would have every other task's files, and could replace the worker.
                "containerHostBatchBindMounts": [{"source": "Shared", "isReadOnly": true}],
            },
            "environmentSettings": variables.collect::<Value>(),
            "constraints": {"maxTaskRetryCount": 0, "retentionTime": "PT1H"},
            // Root in its container, as images expect.
            "userIdentity": {"autoUser": {"scope": "task", "elevationLevel": "admin"}},
        });
        if let Some(id) = affinity {
            task["affinityInfo"] = json!({"affinityId": id});
        }
        Ok(task)
    }

    async fn add(&self, path: &[&str], body: Value) -> Result<(), Failure> {
        match self.api.post(path, Some(body)).await {
            Err(failure) if failure.code.ends_with("Exists") => Ok(()),
            outcome => outcome,
        }
    }
}

fn observed_attempt(task: &Task, nodes: &[Node]) -> Option<ObservedAttempt> {
    let run = &task.execution_info;
    // Batch moves a task from a node that it has lost, whatever its limit on retries.
    let has_moved = run.requeue_count + run.retry_count > 0;
    let node = task.node_info["nodeId"].as_str().filter(|_| !has_moved);
    let is_preempted = nodes.iter().any(|it| Some(&*it.id) == node && it.state == "preempted");
    let status = match (task.state.as_str(), &run.failure_info) {
        _ if has_moved || is_preempted => {
            Status::Vanished(Reason::NodeLost.because("Batch has lost touch with its node"))
        }
        ("completed", Some(trouble)) => {
            let reason = match trouble.code.as_str() {
                "TaskEnded" => Reason::Evicted,
                "ContainerInvalidImage" => Reason::ImagePull,
                "ContainerInvalidSettings" => Reason::Configuration,
                _ => Reason::WorkerFailed,
            };
            Status::ended(reason.because(format!("its task failed ({})", trouble.words())))
        }
        ("completed", None) => {
            Status::ended(Reason::Lost.because("its task ended without a result"))
        }
        ("active", _) => Status::Starting(Stage::Launching, "its task waits for the node".into()),
        _ => Status::Starting(Stage::Launching, "its task is pulling its image".into()),
    };
    let (attempt, node) = (task.id.parse().ok()?, node.map(str::to_owned));
    Some(ObservedAttempt { attempt, handle: task.state.clone(), node, status })
}

impl Backend for Tasks {
    fn pool(&self) -> &PoolContext {
        &self.pool
    }

    async fn inventory(&self) -> Result<Inventory, Fault> {
        let listed = self.api.nodes().await?;
        let tasks = self.api.all(&["jobs", &self.job, "tasks"]).await?.unwrap_or_default();
        let observed: Vec<_> =
            tasks.iter().filter_map(|task| observed_attempt(task, &listed)).collect();
        let mut nodes = Vec::new();
        for node in &listed {
            let own = observed.iter().filter(|it| it.node.as_ref() == Some(&node.id)).count();
            nodes.extend(self.for_planner(node, own as u32).await);
        }
        Ok(Inventory { nodes, observed, ..Inventory::default() })
    }

    /// Batch would send the task to any other node that is free.
    fn is_in_the_way(&self, launch: &Launch, leftovers: &[&ObservedAttempt], _: usize) -> bool {
        leftovers.iter().any(|it| it.node.as_ref() == launch.node() && !it.is_over())
    }

    async fn launch(&self, launch: &Launch, _: &ExecutorContext) -> Result<(), Fault> {
        let node = self.api.node(launch.node().map_or("", String::as_str)).await?;
        let task = self.task(launch, node.and_then(|node| node.affinity_id))?;
        let path = ["jobs", &self.job, "tasks"];
        match self.add(&path, task.clone()).await {
            Err(failure) if failure.code == "JobNotFound" => {
                let (name, pool) = (format!("Stoker, {}", self.pool.name), &self.api.pool);
                let job =
                    json!({"id": self.job, "displayName": name, "poolInfo": {"poolId": pool}});
                self.add(&["jobs"], job).await?;
                Ok(self.add(&path, task).await?)
            }
            outcome => Ok(outcome?),
        }
    }

    async fn explain(
        &self,
        attempt: AttemptId,
        node: Option<&str>,
        mut seen: Status,
    ) -> Result<Status, Fault> {
        if let (Status::Vanished(_), Some(id)) = (&seen, node) {
            let cause = |reason: Reason, what| reason.because(format!("node {id} {what}"));
            return Ok(match self.api.node(id).await? {
                None => Status::ended(cause(Reason::NodeLost, "was removed from the pool")),
                Some(node) if node.state == "preempted" => {
                    Status::ended(cause(Reason::Reclaimed, "was preempted"))
                }
                // Batch puts a preempted node back as soon as it can.
                Some(node) if !node.is_dedicated => {
                    Status::Vanished(cause(Reason::Reclaimed, "is Spot, and has lost the task"))
                }
                Some(_) => seen,
            });
        }
        let path = ["jobs", &self.job, "tasks", &attempt.to_string(), "files", "stderr.txt"];
        let log = self.api.tail(&path).await;
        if let (Status::Ended(report), false) = (&mut seen, log.trim().is_empty()) {
            report.cause.message += &format!(": {}", output_tail(&log));
        }
        Ok(seen)
    }

    /// One that is deleted while it runs could not be seen to hold its node.
    async fn remove(&self, observed: &ObservedAttempt) -> Result<(), Fault> {
        let ObservedAttempt { attempt, handle, .. } = observed;
        let path = ["jobs", &self.job, "tasks", &attempt.to_string(), "terminate"];
        if handle == "completed" {
            return self.api.delete(&path[..4]).await;
        }
        match self.api.post(&path, None).await {
            Err(failure) if matches!(&*failure.code, "TaskCompleted" | "TaskNotFound") => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Batch is told to let tasks finish before it removes a node, so a fresh look is enough.
    async fn apply_node_op(&self, NodeOp { node, action, .. }: NodeOp) -> Option<Input> {
        let NodeAction::Cordon(since) = action else { return None };
        // Removing a node whose look has failed could at worst be slow.
        let guests = self.api.node(&node).await.ok().flatten().map_or(0, |it| it.tasks());
        Some(Input::Cordoned { node, since, guests: Ok(guests) })
    }
}
