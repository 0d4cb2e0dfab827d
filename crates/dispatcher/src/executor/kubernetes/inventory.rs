//! The cluster as the two watches show it, and what in it has changed since it was last looked at.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::Event;
use stoker_common::config::Config;
use stoker_common::{AttemptId, Resources};
use stoker_planner::Status;

use super::cluster::Scope;
use super::mirror::Mirror;
use super::nodes::{NodeView, Pools};
use super::pod_roles::{self, Driver, Role};
use super::{pod, quantity, task_pod};

/// What matters of any pod in the cluster.
#[derive(Clone, PartialEq)]
pub(super) struct PodView {
    pub(super) node: Option<String>,
    /// `None` once it has ended, and kube-scheduler counts it no more.
    pub(super) holds: Option<Resources>,
    pub(super) role: Role,
    pub(super) driver: Option<Driver>,
    pub(super) ours: Option<Box<OurPod>>,
    pub(super) task: Option<Box<TaskPod>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct TaskPod {
    pub(super) id: String,
    pub(super) uid: String,
    pub(super) outcome: Option<Result<(), String>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct OurPod {
    pub(super) attempt: AttemptId,
    pub(super) uid: String,
    pub(super) status: Status,
    pub(super) is_terminating: bool,
}

#[derive(Default)]
pub(super) struct Inventory {
    pools: Pools,
    driver_pods: Option<BTreeMap<String, String>>,
    nodes: Mirror<NodeView>,
    pods: Mirror<PodView>,
    /// The keys of the pods on each node.
    by_node: BTreeMap<String, BTreeSet<String>>,
    /// The keys of the GPU operator's pods.
    operators: BTreeSet<String>,
    pub(super) stale_nodes: BTreeSet<String>,
    pub(super) stale_attempts: BTreeSet<AttemptId>,
    pub(super) stale_tasks: BTreeSet<String>,
}

impl Inventory {
    pub(super) fn new(config: &Config) -> Self {
        let driver_pods = config.kubernetes.driver_pods.clone();
        Self { pools: Pools::of(config), driver_pods, ..Self::default() }
    }

    /// Whether both watches have listed everything once, so that an absence means something.
    pub(super) fn is_synced(&self) -> bool {
        self.nodes.is_synced() && self.pods.is_synced()
    }

    pub(super) fn see_node(&mut self, event: Event<Node>, scope: &Scope) {
        let changed = self.nodes.apply(event, |node| Some(self.pools.view(node, &scope.instance)));
        self.stale_nodes.extend(changed.into_iter().map(|(name, _)| name));
    }

    pub(super) fn see_pod(&mut self, event: Event<Pod>, scope: &Scope) {
        let view = |pod: &Pod| pod_roles::view(pod, scope, self.driver_pods.as_ref());
        for (key, old) in self.pods.apply(event, view) {
            let new = self.pods.get(&key);
            match new.is_some_and(|pod| pod.driver == Some(Driver::Operator)) {
                true => self.operators.insert(key.clone()),
                false => self.operators.remove(&key),
            };
            for pod in [old.as_ref(), new].into_iter().flatten() {
                self.stale_attempts.extend(pod.ours.as_ref().map(|ours| ours.attempt));
                self.stale_tasks.extend(pod.task.as_ref().map(|task| task.id.clone()));
                self.stale_nodes.extend(pod.node.clone());
            }
            if let Some(node) = old.and_then(|pod| pod.node)
                && let Some(keys) = self.by_node.get_mut(&node)
                && keys.remove(&key)
                && keys.is_empty()
            {
                self.by_node.remove(&node);
            }
            if let Some(node) = new.and_then(|pod| pod.node.clone()) {
                self.by_node.entry(node).or_default().insert(key);
            }
        }
    }

    pub(super) fn node(&self, name: &str) -> Option<&NodeView> {
        self.nodes.get(name)
    }

    pub(super) fn pods_on(&self, node: &str) -> impl Iterator<Item = &PodView> + Clone {
        self.by_node.get(node).into_iter().flatten().filter_map(|key| self.pods.get(key))
    }

    /// A node with its pods counted. `is_planned` picks those that the
    /// planner counts itself.
    pub(super) fn for_planner(
        &self,
        name: &str,
        is_planned: impl Fn(&PodView) -> bool,
    ) -> Option<NodeView> {
        let mut node = self.node(name)?.clone();
        let slices = self.pools.slices(&node.pools);
        for pod in self.pods_on(name).filter(|pod| !is_planned(pod)) {
            let Some(holds) = pod.holds.map(|it| quantity::in_cards(it, slices)) else { continue };
            node.other = node.other + holds;
            node.max_attempts = node.max_attempts.saturating_sub(1);
            node.guests += u32::from(pod.role.is_guest(node.responsive));
            match pod.role {
                Role::Ours => node.leaving = node.leaving + holds,
                Role::Daemon => node.daemons = node.daemons + holds,
                _ => {}
            }
        }
        let is = |part| move |pod: &PodView| pod.driver == Some(part);
        let is_expected = || match &self.driver_pods {
            Some(labels) => !labels.is_empty(),
            None => self.pods_on(name).any(is(Driver::Pulling)) || !self.operators.is_empty(),
        };
        node.awaits_driver = node.allocatable.gpus == 0
            && !self.pods_on(name).any(is(Driver::Pulled))
            && is_expected();
        Some(node)
    }

    pub(super) fn task(&self, id: &str, scope: &Scope) -> Option<&TaskPod> {
        self.pods.get(&format!("{}/{}", scope.namespace, task_pod::name(id)))?.task.as_deref()
    }

    /// An attempt's pod, and the node that it is bound to.
    pub(super) fn pod_of(
        &self,
        attempt: AttemptId,
        scope: &Scope,
    ) -> Option<(&OurPod, Option<&str>)> {
        let pod = self.pods.get(&format!("{}/{}", scope.namespace, pod::name(attempt)))?;
        Some((pod.ours.as_ref()?, pod.node.as_deref()))
    }
}
