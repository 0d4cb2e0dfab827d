//! Runs each attempt, pull, hook and check as a pod.
//!
//! Two watches, of nodes and of all pods, keep an inventory of the cluster. After any change it is
//! compared with the attempts that the planner has asked for, and the differences are reported or
//! mended.

mod calls;
mod cluster;
pub(crate) mod doctor;
mod inventory;
mod mirror;
mod node_ops;
mod nodes;
pub(crate) mod placeholder;
mod pod;
mod pod_roles;
mod quantity;
mod removal;
mod status;
mod task_pod;
mod template;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event};
use stoker_common::config::ExecutorKind;
use stoker_common::{AttemptId, Reason};
use stoker_planner::{Action, Effect, Input, Stage, Status};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

pub(crate) use calls::Failure;
pub(crate) use cluster::Cluster;
pub use cluster::check_worker_source;
pub(super) use removal::remove_folders;
pub(crate) use status::has_ended;
pub(super) use template::check as check_template;
pub(super) use volumes::check as check_volumes;

use super::{Batch, Batches, ExecutorContext};
use cluster::{Companions, Removal};
use inventory::{Inventory, PodView};
use node_ops::NodeOps;

/// An attempt that the planner holds to be live.
struct Tracked {
    node: Option<String>,
    /// Makes its pod and Secret.
    launch: Option<AbortHandle>,
    /// Its pod is known to have existed, so an inventory without it means that it is gone.
    expected: bool,
    /// Kept here, because the node may be gone by the time that it matters.
    is_on_spot: bool,
    stop: bool,
    reported: Option<Status>,
}

impl Tracked {
    fn is_launching(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| !launch.is_finished())
    }
}

struct Executor {
    context: ExecutorContext,
    cluster: Arc<Cluster>,
    inventory: Inventory,
    node_ops: NodeOps,
    attempts: BTreeMap<AttemptId, Tracked>,
    /// The strongest removal asked for so far, for each pod that is still there.
    removals: BTreeMap<AttemptId, Removal>,
    /// What is wrong with each watch.
    troubles: BTreeMap<&'static str, String>,
    reported_trouble: Option<String>,
    /// Calls to the API server, each ending with the attempt that it was for.
    calls: JoinSet<AttemptId>,
    launched: mpsc::UnboundedSender<(AttemptId, Status)>,
}

pub(crate) async fn run(context: ExecutorContext, cluster: Arc<Cluster>, mut batches: Batches) {
    tracing::info!(namespace = cluster.scope.namespace, "running pods on {}", cluster.url);
    let (launched, mut launch_news) = mpsc::unbounded_channel();
    let (mut node_events, mut pod_events) = (cluster.watch::<Node>(), cluster.watch::<Pod>());
    let mut executor = Executor {
        inventory: Inventory::new(&context.config),
        node_ops: NodeOps::new(context.clone(), cluster.clone()),
        context,
        cluster,
        attempts: BTreeMap::new(),
        removals: BTreeMap::new(),
        troubles: BTreeMap::new(),
        reported_trouble: None,
        calls: JoinSet::new(),
        launched,
    };
    executor.take(batches.recv().await.unwrap_or_default());
    loop {
        executor.report_trouble().await;
        tokio::select! {
            // A launch's last words come before its end, so that they cannot overwrite newer news.
            biased;
            Some((attempt, status)) = launch_news.recv() => executor.report(attempt, status).await,
            Some(ended) = executor.calls.join_next() => executor.inventory.stale_attempts.extend(ended.ok()),
            batch = batches.recv() => match batch {
                Some(batch) => executor.take(batch),
                None => return,
            },
            Some(event) = node_events.next() => {
                if let Some(event) = executor.unless_failed("nodes", event) {
                    executor.inventory.see_node(event, &executor.cluster.scope);
                }
            }
            Some(event) = pod_events.next() => {
                if let Some(event) = executor.unless_failed("pods", event) {
                    executor.see_pod(event);
                }
            }
        }
        executor.reconcile().await;
    }
}

impl Executor {
    fn take(&mut self, Batch { effects, node_ops }: Batch) {
        effects.into_iter().for_each(|effect| self.apply(effect));
        node_ops.into_iter().for_each(|op| self.node_ops.apply(op, &mut self.inventory));
    }

    fn apply(&mut self, Effect { attempt, action, pool }: Effect) {
        match action {
            Action::Start(job, terms) => {
                let (cluster, news) = (self.cluster.clone(), self.launched.clone());
                let pod = pod::render(
                    &self.context.config,
                    &cluster.scope,
                    &pool,
                    (&job, attempt),
                    terms,
                );
                let image =
                    job.image.as_ref().filter(|_| pod::has_own_image(&self.context.config, &job));
                let is_isolated = self.context.config.kubernetes.network_policies;
                let companions = Companions {
                    policy: (is_isolated && job.needs.nodes.is_some())
                        .then(|| pod::network_policy(attempt)),
                    token: self.context.vault.token(attempt),
                    login: image.and_then(|image| (self.context.pull_credentials)(&job, image)),
                };
                let launch = self.calls.spawn(self.context.fence.clone().guard(async move {
                    let tell = |status| drop(news.send((attempt, status)));
                    cluster.launch(pod, &companions, tell).await;
                    attempt
                }));
                let node = job.attempts.last().and_then(|last| last.node_of(attempt.rank).cloned());
                self.track(attempt, node, Some(launch));
            }
            Action::Adopt { node } => self.track(attempt, node, None),
            Action::Stop => {
                if let Some(tracked) = self.attempts.get_mut(&attempt) {
                    tracked.stop = true;
                }
            }
            Action::Release => {
                if let Some(tracked) = self.attempts.remove(&attempt) {
                    // A pod whose creation is cut short may still appear, and is then removed.
                    tracked.launch.iter().for_each(AbortHandle::abort);
                    self.inventory.stale_nodes.extend(tracked.node);
                }
            }
        }
        self.inventory.stale_attempts.insert(attempt);
    }

    fn track(&mut self, attempt: AttemptId, node: Option<String>, launch: Option<AbortHandle>) {
        let expected = launch.is_none();
        let (is_on_spot, stop, reported) = Default::default();
        self.attempts
            .insert(attempt, Tracked { node, launch, expected, is_on_spot, stop, reported });
    }

    fn unless_failed<K>(
        &mut self,
        what: &'static str,
        event: watcher::Result<Event<K>>,
    ) -> Option<Event<K>> {
        match &event {
            Err(error) => {
                let failure = calls::describe_watch(error);
                self.cluster.outage.note(&failure, std::time::Instant::now());
                let trouble = format!("cannot watch {what}: {}", failure.message);
                if self.troubles.insert(what, trouble.clone()).as_ref() != Some(&trouble) {
                    tracing::warn!("{trouble}");
                }
            }
            Ok(Event::Init) => {}
            Ok(_) => drop(self.troubles.remove(what)),
        }
        event.ok()
    }

    /// Pools are closed only until the first lists are in. If a watch fails after that, the mirror
    /// is still a fair guess, and kube-scheduler has the last word on every pod.
    async fn report_trouble(&mut self) {
        let why = self.troubles.values().next().map_or("the cluster has not answered yet", |it| it);
        let message = (!self.inventory.is_synced()).then(|| why.to_owned());
        if std::mem::replace(&mut self.reported_trouble, message.clone()) != message {
            for (pool, _) in self.context.config.pools_on(ExecutorKind::Kubernetes) {
                let trouble = Input::PoolTrouble { pool: pool.clone(), message: message.clone() };
                self.context.engine.tell(trouble).await;
            }
        }
    }

    fn see_pod(&mut self, event: Event<Pod>) {
        match event {
            // The list that is about to be made must have every pod that has been created by now.
            Event::Init => {
                for tracked in self.attempts.values_mut() {
                    tracked.expected |= !tracked.is_launching();
                }
            }
            Event::InitDone => self.inventory.stale_attempts.extend(self.attempts.keys()),
            _ => {}
        }
        self.inventory.see_pod(event, &self.cluster.scope);
    }

    async fn reconcile(&mut self) {
        if !self.inventory.is_synced() {
            return;
        }
        let nodes = std::mem::take(&mut self.inventory.stale_nodes);
        let mut attempts = std::mem::take(&mut self.inventory.stale_attempts);
        for name in &nodes {
            let pods = self.inventory.pods_on(name);
            attempts.extend(pods.filter_map(|pod| Some(pod.ours.as_ref()?.attempt)));
            let node = self.inventory.for_planner(name, |pod| self.is_planned(pod)).map(Box::new);
            let input = node.map_or_else(|| Input::NodeGone(name.clone()), Input::NodeSeen);
            self.context.engine.tell(input).await;
        }
        self.node_ops.reconcile(&mut self.inventory).await;
        // An attempt with no pod on its node is found only by a scan, which most events can skip.
        if !nodes.is_empty() {
            let affected = self.attempts.iter().filter(|(_, tracked)| {
                tracked.node.as_ref().is_some_and(|node| nodes.contains(node))
            });
            attempts.extend(affected.map(|(&attempt, _)| attempt));
        }
        for attempt in attempts {
            self.remove_if_unwanted(attempt);
            if let Some(status) = self.status_of(attempt) {
                self.report(attempt, status).await;
            }
        }
    }

    /// Whether the planner counts this pod itself. It stops at the attempt's end, but a pod that is
    /// stuck in a pull or an unmount holds its node for longer.
    fn is_planned(&self, pod: &PodView) -> bool {
        pod.ours.as_ref().is_some_and(|ours| self.attempts.contains_key(&ours.attempt))
    }

    /// An ended attempt whose pod still takes up room on `node`.
    fn lingering_on(&self, node: &str) -> Option<AttemptId> {
        let mut pods =
            self.inventory.pods_on(node).filter(|pod| pod.holds.is_some() && !self.is_planned(pod));
        pods.find_map(|pod| Some(pod.ours.as_ref()?.attempt))
    }

    fn status_of(&mut self, attempt: AttemptId) -> Option<Status> {
        let seen =
            self.inventory.pod_of(attempt, &self.cluster.scope).map(|(pod, _)| pod.status.clone());
        let tracked = self.attempts.get_mut(&attempt)?;
        let view = tracked.node.as_ref().and_then(|node| self.inventory.node(node));
        tracked.expected |= seen.is_some();
        tracked.is_on_spot |= view.is_some_and(|it| it.is_spot);
        let tracked = self.attempts.get(&attempt)?;
        let node = tracked.node.as_deref();
        let status = match (seen, node.filter(|_| view.is_none())) {
            (Some(Status::Ended(report)), _) => Some(Status::Ended(report)),
            (_, Some(lost)) => {
                let message = format!("node {lost} was removed from the cluster");
                Some(Status::ended(Reason::NodeLost.because(message)))
            }
            (None, _) if tracked.expected => {
                Some(Status::Vanished(Reason::Lost.because("the pod is gone")))
            }
            // Until its Secret exists, the launch knows better than the pod why it does not start.
            (Some(Status::Starting(..)), _) if tracked.is_launching() => None,
            (Some(Status::Starting(Stage::Unschedulable, _)), _)
                if let Some(earlier) = node.and_then(|node| self.lingering_on(node)) =>
            {
                let message = format!("waiting for pod {} to leave the node", pod::name(earlier));
                Some(Status::Starting(Stage::Launching, message))
            }
            (seen, _) => seen,
        }?;
        let is_draining = view.is_none_or(|it| it.is_draining);
        Some(if tracked.is_on_spot { status::on_spot(status, is_draining) } else { status })
    }

    async fn report(&mut self, attempt: AttemptId, status: Status) {
        if let Some(tracked) = self.attempts.get_mut(&attempt)
            && tracked.reported.as_ref() != Some(&status)
        {
            tracked.reported = Some(status.clone());
            self.context.observe(attempt, status).await;
        }
    }

    fn remove_if_unwanted(&mut self, attempt: AttemptId) {
        let Some((pod, node)) = self.inventory.pod_of(attempt, &self.cluster.scope) else {
            self.removals.remove(&attempt);
            return;
        };
        // A dead kubelet never confirms a deletion, and the pod would hold its quota for ever.
        let is_stranded =
            node.is_some_and(|node| !self.inventory.node(node).is_some_and(|node| node.responsive));
        let removal = match self.attempts.get(&attempt) {
            None if is_stranded => Removal::Forced,
            Some(tracked) if !tracked.stop => return,
            _ if pod.is_terminating => return,
            _ => Removal::Graceful,
        };
        if self.removals.get(&attempt) < Some(&removal) {
            self.removals.insert(attempt, removal);
            let (cluster, uid) = (self.cluster.clone(), pod.uid.clone());
            // The fence is passed after the pod was seen, so it cannot be a later leader's.
            self.calls.spawn(self.context.fence.clone().guard(async move {
                cluster.remove(&pod::name(attempt), uid, removal).await;
                attempt
            }));
        }
    }
}
