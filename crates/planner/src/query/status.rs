//! Pools and nodes as they read back.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::api::{NodeState, NodeStatus, PoolStatus};
use stoker_common::config::Pool;
use stoker_common::{KindName, PoolName, State};

use crate::cluster::Cluster;
use crate::model::{Node, NodeRecord};
use crate::nodes::{Set, Visibility};
use crate::scheduler::placement;
use crate::state::PlannerState;

impl PlannerState {
    /// Every pool's nodes and load.
    pub fn pools(&self) -> Vec<PoolStatus> {
        let cluster @ Cluster { config, jobs, nodes, pools, .. } = &self.cluster;
        let mut queued = BTreeMap::<_, usize>::new();
        for entry in jobs.all().filter(|entry| entry.job.state == State::Queued) {
            *queued.entry(&entry.job.pool).or_default() += 1;
        }
        let status = |(name, pool): (&PoolName, &Pool)| PoolStatus {
            name: name.clone(),
            executor: pool.executor,
            provider: pool.provider.r#type,
            kinds: kinds_in(cluster, name),
            uses_images: pool.uses_images(),
            node: pool.node,
            min: pool.min,
            max: pool.max,
            slots: pool.slots,
            price: pool.price,
            currency: config.currency.clone(),
            queued: queued.get(name).copied().unwrap_or(0),
            running: nodes.attempts(name) as usize,
            paused: pools.record(name).paused,
            has_check: pool.check.is_some(),
            nodes: (nodes.names(name, Set::Labelled).union(nodes.names(name, Set::Owned)))
                .map(|node| self.node_status(name, pool, node))
                .collect(),
            failures: pools.record(name).failures.clone(),
            policy: self.autoscaler.learners.policy(cluster, name, pool),
            message: pool_message(cluster, name, pool),
        };
        config.pools.iter().map(status).collect()
    }

    fn node_status(&self, pool_name: &PoolName, pool: &Pool, name: &String) -> NodeStatus {
        let (cluster, cache) = (&self.cluster, self.images.on(name));
        let (node, record) = (cluster.nodes.observed(name), cluster.member(pool_name, name));
        let (obstacle, stock) = (cluster.obstacle(pool_name, name), self.images.stock(pool_name));
        let remark = node.and_then(|node| {
            let declared = pool.usable();
            let small = (!declared.fits_in(node.allocatable)).then(|| {
                format!("is smaller than the config declares, which leaves jobs {declared}")
            });
            let failure = stock.iter().flatten().find_map(|image| cache.failure(image));
            let failure = failure.map(|failure| format!("is not warm: {failure}"));
            small.or(failure).or(record.and_then(|record| self.why_kept(node, record)))
        });
        let is_there = |image: &Option<String>| image.as_ref().is_some_and(|it| cache.has(it));
        NodeStatus {
            name: name.clone(),
            state: record.map_or(NodeState::Foreign, NodeRecord::state),
            ready: obstacle.is_none(),
            owned: record.is_some_and(NodeRecord::is_owned),
            message: obstacle.map(|it| it.to_string()).or(remark),
            allocatable: node.map(|node| node.allocatable).filter(|_| pool.executor.shows_nodes()),
            allocated: node
                .map(|_| cluster.nodes.get(name).used().total.resources())
                .unwrap_or_default(),
            other: node.map(|node| node.other).unwrap_or_default(),
            leaving: node.map(|node| node.leaving).unwrap_or_default(),
            warm: node.is_some() && stock.iter().all(is_there),
            pulling: cache.pulling().map(str::to_owned),
            checked_at: record.and_then(|record| record.checked_at),
            release_failure: record.and(cluster.release_failure(name)).map(str::to_owned),
            release_at: self.autoscaler.release_times.get(name).copied(),
        }
    }

    /// Why a node that is paid for and runs no job has no time set for its release.
    fn why_kept(&self, node: &Node, record: &NodeRecord) -> Option<String> {
        let Self { cluster, autoscaler, .. } = self;
        let is_kept = record.is_owned()
            && !cluster.nodes.get(&node.name).is_busy()
            && !autoscaler.release_times.contains_key(&node.name);
        match node.guests {
            _ if !is_kept => None,
            0 if cluster.jobs.nominated.values().any(|names| names.contains(&node.name)) => None,
            0 if let Some(why) = autoscaler.learners.why_spare(cluster, &record.pool) => {
                Some(format!("is kept, because {why}"))
            }
            0 => Some("is kept for `min`, a window or an announcement".to_owned()),
            _ => Some("is kept for pods that are not Stoker's".to_owned()),
        }
    }
}

fn kinds_in(cluster: &Cluster, pool: &PoolName) -> Vec<KindName> {
    let ranked = (cluster.config.kinds.iter())
        .filter_map(|(name, kind)| Some((kind.pools.iter().position(|it| it == pool)?, name)));
    ranked.collect::<BTreeSet<_>>().into_iter().map(|(_, name)| name.clone()).collect()
}

fn pool_message(cluster: &Cluster, name: &PoolName, pool: &Pool) -> Option<String> {
    match &cluster.pools.get(name).visibility {
        Visibility::Lost(trouble) => return Some(trouble.clone()),
        Visibility::Unheard if pool.executor.places() => {
            return Some(placement::unheard(name).message);
        }
        _ => {}
    }
    let is_bare = !pool.provider.r#type.scales() && cluster.nodes.count(name, Set::Labelled) == 0;
    (cluster.pools.provider(name).trouble().map(|fault| fault.message.clone()))
        .or(cluster.pools.blockage(name, cluster.now).map(|it| it.cause().message))
        .or(placement::unmatched(pool).filter(|_| is_bare))
}
