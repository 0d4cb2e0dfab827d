//! The cluster as the two watches show it, and what in it has changed since it was last looked at.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::Event;
use stoker_common::{AttemptId, Resources};
use stoker_planner::Status;

use super::cluster::Site;
use super::mirror::Mirror;
use super::nodes::{NodeView, Pools};
use super::{pod, status};

/// What matters of any pod in the cluster.
#[derive(Clone, PartialEq)]
pub(super) struct PodView {
    pub(super) node: Option<String>,
    /// `None` once it has ended, and kube-scheduler counts it no more.
    pub(super) holds: Option<Resources>,
    pub(super) ours: Option<Box<OurPod>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct OurPod {
    pub(super) attempt: AttemptId,
    pub(super) uid: String,
    pub(super) status: Status,
    pub(super) is_terminating: bool,
}

pub(super) struct Inventory {
    pools: Pools,
    nodes: Mirror<NodeView>,
    pods: Mirror<PodView>,
    /// The keys of the pods on each node.
    residents: BTreeMap<String, BTreeSet<String>>,
    pub(super) stale_nodes: BTreeSet<String>,
    pub(super) stale_attempts: BTreeSet<AttemptId>,
}

impl Inventory {
    pub(super) fn new(pools: Pools) -> Self {
        Self {
            pools,
            nodes: Mirror::default(),
            pods: Mirror::default(),
            residents: BTreeMap::new(),
            stale_nodes: BTreeSet::new(),
            stale_attempts: BTreeSet::new(),
        }
    }

    /// Whether both watches have listed everything once, so that an absence means something.
    pub(super) fn is_synced(&self) -> bool {
        self.nodes.is_synced() && self.pods.is_synced()
    }

    pub(super) fn see_node(&mut self, event: Event<Node>) {
        let changed = self.nodes.apply(event, |node| Some(self.pools.view(node)));
        self.stale_nodes.extend(changed.into_iter().map(|(name, _)| name));
    }

    pub(super) fn see_pod(&mut self, event: Event<Pod>, site: &Site) {
        for (key, old) in self.pods.apply(event, |pod| status::view(pod, site)) {
            let new = self.pods.get(&key);
            let views = [old.as_ref(), new].into_iter().flatten();
            self.stale_attempts
                .extend(views.clone().filter_map(|pod| Some(pod.ours.as_ref()?.attempt)));
            self.stale_nodes.extend(views.filter_map(|pod| pod.node.clone()));
            if let Some(node) = old.and_then(|pod| pod.node)
                && self
                    .residents
                    .get_mut(&node)
                    .is_some_and(|keys| keys.remove(&key) && keys.is_empty())
            {
                self.residents.remove(&node);
            }
            if let Some(node) = new.and_then(|pod| pod.node.clone()) {
                self.residents.entry(node).or_default().insert(key);
            }
        }
    }

    pub(super) fn node(&self, name: &str) -> Option<&NodeView> {
        self.nodes.get(name)
    }

    pub(super) fn pods_on(&self, node: &str) -> impl Iterator<Item = &PodView> + Clone {
        self.residents.get(node).into_iter().flatten().filter_map(|key| self.pods.get(key))
    }

    /// An attempt's pod, and the node that it is bound to.
    pub(super) fn pod_of(
        &self,
        attempt: AttemptId,
        site: &Site,
    ) -> Option<(&OurPod, Option<&str>)> {
        let pod = self.pods.get(&format!("{}/{}", site.namespace, pod::name(attempt)))?;
        Some((pod.ours.as_ref()?, pod.node.as_deref()))
    }
}
