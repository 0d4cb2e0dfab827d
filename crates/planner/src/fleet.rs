//! The nodes that executors have reported, and what attempts hold on them.

use std::collections::BTreeMap;

use stoker_common::{Attempt, PoolName, Resources};

/// A machine that can run attempts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Unique among all executors' nodes.
    pub name: String,
    /// The pools it is in, each with what keeps that pool's jobs off it, if anything does.
    pub pools: BTreeMap<PoolName, Option<String>>,
    /// Whether it is in touch, and so would stop an attempt when told to.
    pub responsive: bool,
    /// What it offers in all.
    pub allocatable: Resources,
    /// What work that is not Stoker's holds.
    pub other: Resources,
    /// The most attempts that it can run at once.
    pub max_attempts: u32,
}

/// What Stoker's attempts hold on one node.
#[derive(Default)]
struct Load {
    resources: Resources,
    attempts: u32,
}

/// Attempts are counted apart from nodes, because after a restart they are known first.
#[derive(Default)]
pub(crate) struct Fleet {
    nodes: BTreeMap<String, Node>,
    loads: BTreeMap<String, Load>,
    /// For each pool, how many of its attempts each node has. No count is zero.
    busy: BTreeMap<PoolName, BTreeMap<String, u32>>,
    trouble: BTreeMap<PoolName, Option<String>>,
}

impl Fleet {
    pub(crate) fn see(&mut self, node: Node) {
        self.nodes.insert(node.name.clone(), node);
    }

    pub(crate) fn forget(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub(crate) fn set_trouble(&mut self, pool: PoolName, message: Option<String>) {
        self.trouble.insert(pool, message);
    }

    pub(crate) fn trouble(&self, pool: &PoolName) -> Option<&str> {
        self.trouble.get(pool)?.as_deref()
    }

    pub(crate) fn hold(&mut self, attempt: &Attempt) {
        let Some(node) = &attempt.node else { return };
        let load = self.loads.entry(node.clone()).or_default();
        load.resources = load.resources + attempt.resources;
        load.attempts += 1;
        *self.busy.entry(attempt.pool.clone()).or_default().entry(node.clone()).or_default() += 1;
    }

    pub(crate) fn release(&mut self, attempt: &Attempt) {
        let Some(node) = &attempt.node else { return };
        match self.loads.get_mut(node) {
            Some(load) if load.attempts > 1 => {
                (load.resources, load.attempts) =
                    (load.resources - attempt.resources, load.attempts - 1)
            }
            _ => drop(self.loads.remove(node)),
        }
        let busy = self.busy.entry(attempt.pool.clone()).or_default();
        match busy.get_mut(node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(busy.remove(node)),
        }
    }

    /// The pool's nodes in order of name, each with what keeps the pool's jobs off it.
    pub(crate) fn nodes_of(&self, pool: &PoolName) -> impl Iterator<Item = (&Node, Option<&str>)> {
        self.nodes.values().filter_map(move |node| Some((node, node.pools.get(pool)?.as_deref())))
    }

    pub(crate) fn is_responsive(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.responsive)
    }

    pub(crate) fn allocated(&self, node: &Node) -> Resources {
        self.loads.get(&node.name).map(|load| load.resources).unwrap_or_default()
    }

    pub(crate) fn has_room_for_an_attempt(&self, node: &Node) -> bool {
        self.loads.get(&node.name).map_or(0, |load| load.attempts) < node.max_attempts
    }

    pub(crate) fn attempts_in(&self, pool: &PoolName) -> u32 {
        self.busy.get(pool).map_or(0, |busy| busy.values().sum())
    }

    /// Whether the pool could use `node` and still have no more than `max` nodes in use.
    pub(crate) fn is_within(&self, pool: &PoolName, max: u32, node: &Node) -> bool {
        self.busy
            .get(pool)
            .is_none_or(|busy| busy.contains_key(&node.name) || busy.len() < max as usize)
    }
}
