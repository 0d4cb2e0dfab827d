//! Carries out what the planner wants done to nodes: tasks, each as a pod, and cordons.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use serde_json::Value;
use stoker_common::Timestamp;
use stoker_planner::{Input, NodeAction, NodeOp};
use tokio::task::{AbortHandle, JoinSet};

use super::calls::persist;
use super::cluster::{Cluster, Removal};
use super::inventory::Inventory;
use super::{ExecutorContext, nodes, pod_roles, task_pod};

/// kube-scheduler may have chosen the node just before the cordon, and binds a moment after.
const SETTLE: Duration = Duration::from_secs(1);

struct Tracked {
    node: String,
    pod: Value,
    creation: AbortHandle,
    /// Its pod has been seen, so an inventory without it means that someone has removed it.
    was_seen: bool,
    has_ended: bool,
}

pub(super) struct NodeOps {
    context: ExecutorContext,
    cluster: Arc<Cluster>,
    tasks: BTreeMap<String, Tracked>,
    /// The tasks whose pods are being removed.
    removals: BTreeSet<String>,
    /// The one cordon or uncordon that may be under way on each node.
    cordons: BTreeMap<String, AbortHandle>,
    calls: JoinSet<()>,
}

impl NodeOps {
    pub(super) fn new(context: ExecutorContext, cluster: Arc<Cluster>) -> Self {
        let (tasks, removals, cordons, calls) = Default::default();
        Self { context, cluster, tasks, removals, cordons, calls }
    }

    pub(super) fn apply(
        &mut self,
        NodeOp { pool, node, action }: NodeOp,
        inventory: &mut Inventory,
    ) {
        match action {
            NodeAction::Run(id, task) => {
                let (config, scope) = (&self.context.config, &self.cluster.scope);
                let Some(pod) = task_pod::render(config, scope, &pool, &node, (&id, &task)) else {
                    return;
                };
                let creation = self.create(&id, &node, pod.clone());
                let tracked = Tracked { node, pod, creation, was_seen: false, has_ended: false };
                self.tasks.insert(id.clone(), tracked);
                inventory.stale_tasks.insert(id);
            }
            NodeAction::Forget(id) => {
                self.tasks.remove(&id).into_iter().for_each(|tracked| tracked.creation.abort());
                inventory.stale_tasks.insert(id);
            }
            NodeAction::Cordon(since) => self.cordon(node, Some(since)),
            NodeAction::Uncordon => self.cordon(node, None),
            NodeAction::Wake(..) => {}
        }
    }

    fn create(&mut self, id: &str, node: &str, pod: Value) -> AbortHandle {
        let (cluster, engine) = (self.cluster.clone(), self.context.engine.clone());
        let (id, node) = (id.to_owned(), node.to_owned());
        self.calls.spawn(self.context.fence.clone().guard(async move {
            let refusal = persist("make a pod", || async {
                match cluster.add_pod(&pod).await {
                    Err(failure) if cluster.means_it(&failure) => Ok(Some(failure.message)),
                    other => other.map(|()| None),
                }
            });
            if let Some(refusal) = refusal.await {
                let outcome = Err(format!("Kubernetes refused its pod: {refusal}"));
                engine.tell(Input::TaskEnded { node, id, outcome }).await;
            }
        }))
    }

    /// Cordons and then reports with `since`, or without it uncordons.
    fn cordon(&mut self, node: String, since: Option<Timestamp>) {
        self.cordons.retain(|_, call| !call.is_finished());
        let (cluster, engine, name) =
            (self.cluster.clone(), self.context.engine.clone(), node.clone());
        let call = self.calls.spawn(self.context.fence.clone().guard(async move {
            let tell = async |guests| {
                if let Some(since) = since {
                    engine.tell(Input::Cordoned { node: node.clone(), since, guests }).await;
                }
            };
            let found = set_cordon(&cluster, &node, since.is_some(), |why| tell(Err(why)));
            // Kubernetes removes the pods of a Node that has been deleted.
            let Some(found) = found.await.filter(|_| since.is_some()) else {
                return tell(Ok(0)).await;
            };
            tokio::time::sleep(SETTLE).await;
            let pods = persist("list a node's pods", || cluster.pods_on(&node)).await;
            let is_responsive = nodes::has_condition(&found, "Ready");
            let is_guest = |pod: &&_| pod_roles::role(pod, &cluster.scope).is_guest(is_responsive);
            tell(Ok(pods.iter().filter(is_guest).count() as u32)).await;
        }));
        self.cordons.insert(name, call).into_iter().for_each(|earlier| earlier.abort());
    }

    pub(super) async fn reconcile(&mut self, inventory: &mut Inventory) {
        while self.calls.try_join_next().is_some() {}
        for id in std::mem::take(&mut inventory.stale_tasks) {
            match (inventory.task(&id, &self.cluster.scope), self.tasks.get_mut(&id)) {
                (Some(pod), Some(tracked)) => {
                    tracked.was_seen = true;
                    if let Some(outcome) = pod.outcome.clone().filter(|_| !tracked.has_ended) {
                        tracked.has_ended = true;
                        let node = tracked.node.clone();
                        self.context.engine.tell(Input::TaskEnded { node, id, outcome }).await;
                    }
                }
                // That says nothing about the node, so it runs again.
                (None, Some(tracked)) if tracked.was_seen && !tracked.has_ended => {
                    let (node, pod) = (tracked.node.clone(), tracked.pod.clone());
                    let creation = self.create(&id, &node, pod);
                    self.tasks
                        .entry(id)
                        .and_modify(|it| (it.creation, it.was_seen) = (creation, false));
                }
                (Some(pod), None) if self.removals.insert(id.clone()) => {
                    let (cluster, uid) = (self.cluster.clone(), pod.uid.clone());
                    self.calls.spawn(self.context.fence.clone().guard(async move {
                        cluster.remove(&task_pod::name(&id), uid, Removal::Forced).await;
                    }));
                }
                (None, None) => drop(self.removals.remove(&id)),
                _ => {}
            }
        }
    }
}

/// Tries until it works, and passes each refusal that Kubernetes means to `refused`.
async fn set_cordon<F: Future<Output = ()>>(
    cluster: &Cluster,
    node: &str,
    is_wanted: bool,
    refused: impl Fn(String) -> F,
) -> Option<Node> {
    let try_once = || async {
        let outcome = cluster.cordon(node, is_wanted).await;
        if let Some(refusal) = outcome.as_ref().err().filter(|failure| cluster.means_it(failure)) {
            refused(refusal.message.clone()).await;
        }
        outcome
    };
    persist(&format!("cordon or uncordon {node}"), try_once).await
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Instant;

    use axum::http::StatusCode;
    use serde_json::json;

    use super::super::calls::Failure;
    use super::super::cluster::Scope;
    use super::*;

    /// What is passed on from an API server that refuses once, and then has no such node.
    async fn refusals(was_away: bool) -> Vec<String> {
        let has_refused = Arc::new(AtomicBool::new(false));
        let answer = async move || {
            let (status, reason) = match has_refused.swap(true, Ordering::Relaxed) {
                false => (StatusCode::FORBIDDEN, "Forbidden"),
                true => (StatusCode::NOT_FOUND, "NotFound"),
            };
            let code = status.as_u16();
            let body =
                json!({"status": "Failure", "code": code, "reason": reason, "message": reason});
            (status, body.to_string())
        };
        let client = kube::Client::new(axum::Router::new().fallback(answer), "default");
        let (namespace, instance, endpoints, url, outage) = Default::default();
        let cluster =
            Cluster { client, url, scope: Scope { namespace, instance, endpoints }, outage };
        if was_away {
            cluster.outage.note(&Failure { code: 0, message: String::new() }, Instant::now());
        }
        let told = RefCell::new(Vec::new());
        set_cordon(&cluster, "n1", true, async |why| told.borrow_mut().push(why)).await;
        told.into_inner()
    }

    #[tokio::test]
    async fn a_cordon_is_not_taken_to_be_refused_just_after_the_api_server_was_away() {
        let (usually, after_an_outage) = tokio::join!(refusals(false), refusals(true));
        assert_eq!((usually, after_an_outage), (vec!["Forbidden".to_owned()], Vec::new()));
    }
}
