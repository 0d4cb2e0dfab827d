//! Knows which images each node has, and pulls the ones that it will need.
//!
//! A node has one pull at a time. None of this is stored: the nodes say what they have.

mod cache;
pub(crate) mod pulls;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use stoker_common::config::Pool;
use stoker_common::{PoolName, exact_image};

use crate::cluster::Cluster;
use crate::model::{Node, Step};
use cache::{NodeImages, key};

#[derive(Clone, Default)]
pub(crate) struct ImageCache {
    /// For each node that has been seen. Snapshots share them.
    nodes: foldhash::HashMap<String, Arc<NodeImages>>,
    /// What each tag that is kept warm points to. `None` if it could not be looked up.
    digests: BTreeMap<String, Option<String>>,
    stocks: BTreeMap<PoolName, Vec<Option<String>>>,
    /// The images of the jobs that are counting on each node, in their order.
    awaited: BTreeMap<String, Vec<String>>,
}

impl ImageCache {
    pub(crate) fn on(&self, node: &str) -> &NodeImages {
        static BLANK: LazyLock<NodeImages> = LazyLock::new(NodeImages::default);
        self.nodes.get(node).map_or(&BLANK, Arc::as_ref)
    }

    fn edit(&mut self, node: &str) -> Option<&mut NodeImages> {
        self.nodes.get_mut(node).map(Arc::make_mut)
    }

    /// The images that a pool's nodes are to have, those of announced jobs first. One whose tag has
    /// yet to be looked up is `None`.
    pub(crate) fn stock(&self, pool: &PoolName) -> &[Option<String>] {
        self.stocks.get(pool).map_or(&[], Vec::as_slice)
    }

    /// It comes before the cluster hears of the node's new state.
    pub(crate) fn observe(&mut self, cluster: &Cluster, node: &Node) {
        let images = Arc::make_mut(self.nodes.entry(node.name.clone()).or_default());
        images.compare(cluster.nodes.observed(&node.name), node, cluster.now);
    }

    pub(crate) fn forget(&mut self, node: &str) {
        self.nodes.remove(node);
    }

    /// A tag has been looked up.
    pub(crate) fn resolved(&mut self, cluster: &mut Cluster, tag: String, digest: Option<String>) {
        match (self.digests.get(&tag), digest) {
            (Some(None), None) if !tag.contains('@') => {
                for (node, images) in self.nodes.iter_mut().filter(|(_, it)| it.has(&tag)) {
                    Arc::make_mut(images).stale.insert(key(&tag));
                    cluster.nodes.touch(node);
                }
            }
            (Some(Some(_)), None) => {}
            (_, digest) => drop(self.digests.insert(tag, digest)),
        }
    }

    /// Works out each pool's stock. Returns whether any has changed, and then all nodes are dirty.
    pub(crate) fn restock(&mut self, cluster: &mut Cluster) -> bool {
        let pools = &cluster.config.pools;
        let is_kept = |tag: &str| pools.keys().any(|pool| tags(cluster, pool).any(|it| it == tag));
        self.digests.retain(|tag, _| is_kept(tag));
        let stock = |(name, pool): (&PoolName, &Pool)| {
            let record = cluster.pools.record(name);
            let exact = |tag| Some(exact_image(tag, self.digests.get(tag)?.as_deref()));
            let announced = record.open_announcements().filter(|_| pool.pulls_ahead());
            let announced = announced.filter_map(|it| match &it.environment {
                Some(image) if pool.pulls_environments() => Some(Some(image.clone())),
                _ => it.image.as_deref().map(exact),
            });
            let kept = cluster.config.images_of(name).into_iter().map(exact);
            let recent = record.environments.iter().filter(|_| pool.keeps_environments());
            (name.clone(), announced.chain(kept).chain(recent.cloned().map(Some)).collect())
        };
        let stocks = pools.iter().map(stock).collect();
        let has_changed = self.stocks != stocks;
        if has_changed {
            self.stocks = stocks;
            cluster.nodes.touch_all();
        }
        has_changed
    }
}

/// Asks what the pool's tags point to now.
pub(crate) fn look_up_tags(cluster: &Cluster, step: &mut Step, pool: &PoolName) {
    step.plan.lookups.extend(tags(cluster, pool).map(str::to_owned));
}

fn tags<'a>(cluster: &'a Cluster, pool: &'a PoolName) -> impl Iterator<Item = &'a str> {
    let announced = cluster.pools.record(pool).announcements.iter();
    announced.filter_map(|it| it.image.as_deref()).chain(cluster.config.images_of(pool))
}
