//! Runs each attempt as a pod.
//!
//! Two watches, of nodes and of all pods, are mirrored here. After any change the mirrors are
//! compared with the attempts that the planner has asked for, and the differences are reported or
//! mended. Nothing is concluded from an absence until both watches have listed everything once.

mod cluster;
mod mirror;
mod nodes;
mod pod;
mod quantity;
mod status;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event};
use stoker_common::config::ExecutorKind;
use stoker_common::{AttemptId, Reason, Resources};
use stoker_planner::{Action, Effect, Input, Status};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

pub(crate) use cluster::Cluster;
pub(super) use template::check as check_template;

use super::{Link, Orders};
use cluster::Removal;
use mirror::Mirror;
use nodes::{NodeView, Pools};

/// What matters of any pod in the cluster.
#[derive(Clone, PartialEq)]
enum PodView {
    Ours {
        attempt: AttemptId,
        uid: String,
        node: Option<String>,
        status: Box<Status>,
        is_terminating: bool,
    },
    Other {
        node: String,
        holds: Resources,
    },
}

/// An attempt that the planner holds to be live.
struct Tracked {
    node: Option<String>,
    /// Makes its pod.
    launch: Option<AbortHandle>,
    /// Its pod is known to have existed, so a mirror without it means that it is gone.
    expected: bool,
    stop: bool,
    reported: Option<Status>,
}

struct Executor {
    link: Link,
    cluster: Arc<Cluster>,
    pools: Pools,
    nodes: Mirror<NodeView>,
    pods: Mirror<PodView>,
    /// For each node, what each pod that is not ours holds on it.
    others: BTreeMap<String, BTreeMap<String, Resources>>,
    attempts: BTreeMap<AttemptId, Tracked>,
    /// The strongest removal asked for so far, by pod.
    removals: BTreeMap<String, Removal>,
    /// What is wrong with each watch.
    troubles: BTreeMap<&'static str, String>,
    reported_trouble: Option<String>,
    // What must be looked at again.
    stale_nodes: BTreeSet<String>,
    stale_attempts: BTreeSet<AttemptId>,
    /// Calls to the API server, each ending with the attempt that it was for.
    calls: JoinSet<AttemptId>,
    launched: mpsc::UnboundedSender<(AttemptId, Status)>,
}

pub(crate) async fn run(link: Link, cluster: Cluster, mut orders: Orders) {
    let (launched, mut launch_news) = mpsc::unbounded_channel();
    let (mut node_events, mut pod_events) = (cluster.watch::<Node>(), cluster.watch::<Pod>());
    let mut executor = Executor {
        pools: Pools::of(&link.config),
        link,
        cluster: Arc::new(cluster),
        nodes: Mirror::default(),
        pods: Mirror::default(),
        others: BTreeMap::new(),
        attempts: BTreeMap::new(),
        removals: BTreeMap::new(),
        troubles: BTreeMap::new(),
        reported_trouble: None,
        stale_nodes: BTreeSet::new(),
        stale_attempts: BTreeSet::new(),
        calls: JoinSet::new(),
        launched,
    };
    orders.recv().await.into_iter().flatten().for_each(|effect| executor.apply(effect));
    loop {
        executor.report_trouble().await;
        tokio::select! {
            // A launch's last words come before its end, so that they cannot overwrite newer news.
            biased;
            Some((attempt, status)) = launch_news.recv() => executor.report(attempt, status).await,
            Some(ended) = executor.calls.join_next() => executor.stale_attempts.extend(ended.ok()),
            effects = orders.recv() => match effects {
                Some(effects) => effects.into_iter().for_each(|effect| executor.apply(effect)),
                None => return,
            },
            Some(event) = node_events.next() => {
                if let Some(event) = executor.unless_failed("nodes", event) {
                    executor.see_node(event);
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
    fn apply(&mut self, Effect { attempt, action, pool }: Effect) {
        let tracked = |node, launch, expected| Tracked {
            node,
            launch,
            expected,
            stop: false,
            reported: None,
        };
        match action {
            Action::Start(job, terms) => {
                let (cluster, news, token) =
                    (self.cluster.clone(), self.launched.clone(), self.link.vault.token(attempt));
                let pod = pod::render(&self.link.config, &cluster.site, &pool, &job, terms);
                let launch = self.calls.spawn(async move {
                    cluster.launch(pod, &token, |status| drop(news.send((attempt, status)))).await;
                    attempt
                });
                self.attempts.insert(
                    attempt,
                    tracked(
                        job.attempts.last().and_then(|last| last.node.clone()),
                        Some(launch),
                        false,
                    ),
                );
            }
            Action::Adopt { node } => {
                drop(self.attempts.insert(attempt, tracked(node, None, true)))
            }
            Action::Stop => {
                self.attempts.get_mut(&attempt).into_iter().for_each(|tracked| tracked.stop = true)
            }
            // A pod whose creation is cut short here may still appear, and is then removed as an orphan.
            Action::Release => self
                .attempts
                .remove(&attempt)
                .and_then(|tracked| tracked.launch)
                .iter()
                .for_each(AbortHandle::abort),
        }
        self.stale_attempts.insert(attempt);
    }

    fn unless_failed<K>(
        &mut self,
        what: &'static str,
        event: watcher::Result<Event<K>>,
    ) -> Option<Event<K>> {
        match &event {
            Err(error) => {
                let trouble = format!("cannot watch {what}: {}", cluster::describe_watch(error));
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
        let waiting = || {
            self.troubles
                .values()
                .next()
                .map_or("the cluster has not answered yet", String::as_str)
                .to_owned()
        };
        let message = (!self.is_synced()).then(waiting);
        if std::mem::replace(&mut self.reported_trouble, message.clone()) != message {
            for (pool, _) in self
                .link
                .config
                .pools
                .iter()
                .filter(|(_, pool)| pool.executor == ExecutorKind::Kubernetes)
            {
                self.link
                    .engine
                    .tell(Input::PoolTrouble { pool: pool.clone(), message: message.clone() })
                    .await;
            }
        }
    }

    fn is_synced(&self) -> bool {
        self.nodes.is_synced() && self.pods.is_synced()
    }

    fn see_node(&mut self, event: Event<Node>) {
        for (name, _) in self.nodes.apply(event, |node| Some(self.pools.view(node))) {
            let on_it = |node: &Option<String>| node.as_ref() == Some(&name);
            self.stale_attempts.extend(
                self.attempts
                    .iter()
                    .filter(|(_, tracked)| on_it(&tracked.node))
                    .map(|(&attempt, _)| attempt),
            );
            self.stale_attempts.extend(self.pods.values().filter_map(|pod| match pod {
                PodView::Ours { attempt, node, .. } if on_it(node) => Some(*attempt),
                _ => None,
            }));
            self.stale_nodes.insert(name);
        }
    }

    fn see_pod(&mut self, event: Event<Pod>) {
        match event {
            // The list that is about to be made must have every pod that has been created by now.
            Event::Init => {
                let launched = self
                    .attempts
                    .values_mut()
                    .filter(|tracked| tracked.launch.as_ref().is_none_or(AbortHandle::is_finished));
                launched.for_each(|tracked| tracked.expected = true);
            }
            Event::InitDone => self.stale_attempts.extend(self.attempts.keys()),
            _ => {}
        }
        let site = &self.cluster.site;
        for (key, old) in self.pods.apply(event, |pod| status::view(pod, site)) {
            match old {
                Some(PodView::Ours { attempt, uid, .. }) => {
                    self.stale_attempts.insert(attempt);
                    if self.pods.get(&key).is_none() {
                        self.removals.remove(&uid);
                    }
                }
                Some(PodView::Other { node, .. }) => {
                    if self
                        .others
                        .get_mut(&node)
                        .is_some_and(|pods| pods.remove(&key).is_some() && pods.is_empty())
                    {
                        self.others.remove(&node);
                    }
                    self.stale_nodes.insert(node);
                }
                None => {}
            }
            match self.pods.get(&key) {
                Some(PodView::Ours { attempt, .. }) => drop(self.stale_attempts.insert(*attempt)),
                Some(PodView::Other { node, holds }) => {
                    self.others.entry(node.clone()).or_default().insert(key, *holds);
                    self.stale_nodes.insert(node.clone());
                }
                None => {}
            }
        }
    }

    async fn reconcile(&mut self) {
        if !self.is_synced() {
            return;
        }
        // Nodes first: whether a node is in touch decides how long a vanished pod is fenced for.
        for name in std::mem::take(&mut self.stale_nodes) {
            let others = self.others.get(&name).into_iter().flat_map(|pods| pods.values().copied());
            let node = self.nodes.get(&name).and_then(|view| view.for_planner(&name, others));
            self.link.engine.tell(node.map_or(Input::NodeGone(name), Input::NodeSeen)).await;
        }
        for attempt in std::mem::take(&mut self.stale_attempts) {
            self.remove_if_unwanted(attempt);
            if let Some(status) = self.status_of(attempt) {
                self.report(attempt, status).await;
            }
        }
    }

    fn pod_of(&self, attempt: AttemptId) -> Option<&PodView> {
        self.pods.get(&format!("{}/{}", self.cluster.site.namespace, pod::name(attempt)))
    }

    fn status_of(&mut self, attempt: AttemptId) -> Option<Status> {
        let seen = match self.pod_of(attempt) {
            Some(PodView::Ours { status, .. }) => Some(Status::clone(status)),
            _ => None,
        };
        let tracked = self.attempts.get_mut(&attempt)?;
        tracked.expected |= seen.is_some();
        let lost_node = tracked.node.as_ref().filter(|node| self.nodes.get(node).is_none());
        match (seen, lost_node) {
            (Some(Status::Ended(report)), _) => Some(Status::Ended(report)),
            (_, Some(node)) => Some(Status::Ended(
                Reason::NodeLost
                    .because(format!("node {node} was removed from the cluster"))
                    .into(),
            )),
            (None, _) if tracked.expected => {
                Some(Status::Vanished(Reason::Lost.because("the pod is gone")))
            }
            // Until its Secret exists, the launch knows better than the pod why it does not start.
            (Some(Status::Starting(..)), _)
                if tracked.launch.as_ref().is_some_and(|launch| !launch.is_finished()) =>
            {
                None
            }
            (seen, _) => seen,
        }
    }

    async fn report(&mut self, attempt: AttemptId, status: Status) {
        if let Some(tracked) = self
            .attempts
            .get_mut(&attempt)
            .filter(|tracked| tracked.reported.as_ref() != Some(&status))
        {
            tracked.reported = Some(status.clone());
            self.link.observe(attempt, status).await;
        }
    }

    fn remove_if_unwanted(&mut self, attempt: AttemptId) {
        let Some(PodView::Ours { uid, node, is_terminating, .. }) = self.pod_of(attempt) else {
            return;
        };
        // A dead kubelet never confirms a deletion, and the pod would hold its quota for ever.
        let is_stranded = node
            .as_ref()
            .is_some_and(|node| !self.nodes.get(node).is_some_and(|node| node.responsive));
        let removal = match self.attempts.get(&attempt) {
            None if is_stranded => Removal::Forced,
            Some(tracked) if !tracked.stop => return,
            _ if *is_terminating => return,
            _ => Removal::Graceful,
        };
        let uid = uid.clone();
        if self.removals.get(&uid) < Some(&removal) {
            self.removals.insert(uid.clone(), removal);
            let cluster = self.cluster.clone();
            self.calls.spawn(async move {
                cluster.remove(&pod::name(attempt), uid, removal).await;
                attempt
            });
        }
    }
}
