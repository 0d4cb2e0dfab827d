//! Every known node, with the indexes that spare a step from looking at them all.
//!
//! A node changes only through [`NodeTable::update`], which files it in its pools' sets again and
//! marks it dirty. The passes over nodes visit only the dirty ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use stoker_common::config::Config;
use stoker_common::{Duration, JobId, PoolName, Timestamp};

use crate::model::{
    Allocation, Holding, Node, NodePhase, NodeRecord, Notice, Plan, Quantity, Task, TaskRun,
};

/// How long the pod of an attempt that has ended is expected to take to go.
const CLEARING: Duration = Duration::minutes(2);

/// One node. Any part can come first: after a restart, attempts are known before their nodes.
#[derive(Clone, Default)]
pub(crate) struct NodeEntry {
    pub(crate) observed: Option<Node>,
    pub(crate) record: Option<NodeRecord>,
    /// The record as it was last committed.
    pub(crate) saved: Option<NodeRecord>,
    /// When the cluster was first seen to have lost touch with it.
    pub(crate) silent_since: Option<Timestamp>,
    /// Why the cluster refuses to cordon it.
    pub(crate) cordon_failure: Option<String>,
    jobs: BTreeSet<JobId>,
    used: Holding,
    /// How many of its attempts are each pool's. No count is zero.
    attempts: BTreeMap<PoolName, u32>,
}

impl NodeEntry {
    /// The jobs that have a live attempt on it.
    pub(crate) fn jobs(&self) -> &BTreeSet<JobId> {
        &self.jobs
    }

    /// What those hold.
    pub(crate) fn used(&self) -> &Holding {
        &self.used
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub(crate) fn is_busy_for(&self, pool: &PoolName) -> bool {
        self.attempts.contains_key(pool)
    }

    /// Whether anything runs there that must not be lost.
    pub(crate) fn is_occupied(&self) -> bool {
        self.is_busy() || self.observed.as_ref().is_some_and(|node| node.guests > 0)
    }

    /// Whether it has gone quiet, or lacks the labels or a GPU of its pool.
    pub(crate) fn is_impaired(&self, config: &Config) -> bool {
        let (Some(node), Some(record)) = (&self.observed, &self.record) else { return false };
        let is_whole = |gpus: u32| node.allocatable.gpus >= gpus;
        !node.is_open_to(&record.pool)
            || !config.pools.get(&record.pool).is_some_and(|pool| is_whole(pool.node.gpus))
    }

    /// Whether it has come up, and has since been impaired.
    pub(crate) fn is_unfit(&self, config: &Config) -> bool {
        self.record.as_ref().is_some_and(|it| it.ready_at.is_some()) && self.is_impaired(config)
    }

    /// When the pods of its attempts that have ended are no longer expected to go.
    pub(crate) fn clearing_until(&self) -> Option<Timestamp> {
        let is_clearing = self.observed.as_ref()?.leaving != Default::default();
        Some(self.record.as_ref()?.freed_at + CLEARING).filter(|_| is_clearing)
    }

    /// What is free, or will be once those pods have gone.
    pub(crate) fn headroom(&self) -> Quantity {
        let offer =
            |it: &Node| Quantity::new(it.allocatable - (it.other - it.leaving), it.max_attempts);
        self.observed.as_ref().map(offer).unwrap_or_default() - self.used.total
    }

    /// Each set that it belongs in.
    fn sets(&self, config: &Config) -> Vec<(&PoolName, Set)> {
        let (mut sets, record) = (Vec::new(), self.record.as_ref());
        let is_upcoming = record.is_some_and(|it| it.ready_at.is_none() || self.observed.is_none());
        let mut file = |pool, conditions: &[(Set, bool)]| {
            sets.extend(conditions.iter().filter(|it| it.1).map(|it| (pool, it.0)));
        };
        if let Some(node) = &self.observed {
            let conditions = [
                (Set::Labelled, true),
                (Set::Contested, node.is_contested()),
                (Set::Upcoming, is_upcoming),
            ];
            node.pools.keys().for_each(|pool| file(pool, &conditions));
        }
        let conditions =
            [(Set::Busy, true), (Set::Borrowed, record.is_some_and(|it| !it.is_owned()))];
        self.attempts.keys().for_each(|pool| file(pool, &conditions));
        if let Some(record) = record.filter(|it| it.is_owned()) {
            let (is_serving, is_leaving) = (record.is_in_service(), record.exit.is_some());
            let conditions = [
                (Set::Owned, true),
                (Set::Upcoming, is_upcoming),
                (Set::Requested, record.phase == NodePhase::Requested),
                (Set::Booting, record.phase == NodePhase::Booting),
                (Set::Serving, is_serving),
                (Set::OutOfService, !is_serving),
                (Set::InUse, is_serving && self.is_busy()),
                (Set::Unfit, is_serving && self.is_unfit(config)),
                (Set::Idle, !is_leaving && !self.is_occupied()),
                (Set::Leaving, is_leaving),
            ];
            file(&record.pool, &conditions);
        }
        sets
    }
}

/// Some of a pool's nodes, in order of name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Set {
    /// Its executor reports them as the pool's.
    Labelled,
    /// Labelled, and other pools draw on their GPUs too.
    Contested,
    /// Labelled or owned, and not yet both ready and seen.
    Upcoming,
    /// They have attempts of the pool's.
    Busy,
    /// Busy, and bought by no pool.
    Borrowed,
    /// The pool pays for them, or soon will. The sets that follow are parts of this one.
    Owned,
    /// The provider has no machine for them yet.
    Requested,
    /// They have a machine, which has not joined.
    Booting,
    /// They take jobs, or will once they have come up.
    Serving,
    OutOfService,
    /// Serving, with a live attempt.
    InUse,
    /// Serving, and impaired since they came up.
    Unfit,
    /// Nothing runs on them, and they are not leaving.
    Idle,
    Leaving,
}

#[derive(Clone, Default)]
struct PoolIndex {
    sets: BTreeMap<Set, BTreeSet<String>>,
    by_headroom: BTreeSet<(Reverse<Quantity>, String)>,
    by_ready_at: BTreeSet<(Timestamp, String)>,
    attempts: u32,
    /// How many of those have no node.
    unplaced: u32,
}

#[derive(Clone)]
pub(crate) struct NodeTable {
    config: Arc<Config>,
    /// Snapshots share the entries.
    entries: foldhash::HashMap<String, Arc<NodeEntry>>,
    pools: BTreeMap<PoolName, PoolIndex>,
    silent: BTreeSet<String>,
    /// What this reconciliation visits.
    dirty: BTreeSet<String>,
    /// What has changed since it began, which the passes that have already run have yet to see.
    next_dirty: BTreeSet<String>,
    /// The number of the last node that has been enrolled since it began.
    enrolled: u32,
    tasks: u32,
}

impl NodeTable {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        let (entries, pools, silent, dirty, next_dirty) = Default::default();
        Self { config, entries, pools, silent, dirty, next_dirty, tasks: 0, enrolled: 0 }
    }

    /// A node of which nothing is known has a blank entry.
    pub(crate) fn get(&self, name: &str) -> &NodeEntry {
        static BLANK: LazyLock<NodeEntry> = LazyLock::new(NodeEntry::default);
        self.entries.get(name).map_or(&BLANK, Arc::as_ref)
    }

    pub(crate) fn record(&self, name: &str) -> Option<&NodeRecord> {
        self.get(name).record.as_ref()
    }

    pub(crate) fn observed(&self, name: &str) -> Option<&Node> {
        self.get(name).observed.as_ref()
    }

    /// In no order, so a plan must not depend on which comes first.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&String, &NodeEntry)> + Clone {
        self.entries.iter().map(|(name, entry)| (name, entry.as_ref()))
    }

    pub(crate) fn names(&self, pool: &PoolName, set: Set) -> &BTreeSet<String> {
        static EMPTY: BTreeSet<String> = BTreeSet::new();
        self.pools.get(pool).and_then(|index| index.sets.get(&set)).unwrap_or(&EMPTY)
    }

    pub(crate) fn count(&self, pool: &PoolName, set: Set) -> u32 {
        self.names(pool, set).len() as u32
    }

    pub(crate) fn records<'a>(
        &'a self,
        pool: &PoolName,
        set: Set,
    ) -> impl Iterator<Item = (&'a String, &'a NodeRecord)> + use<'a> {
        self.names(pool, set).iter().filter_map(|name| Some((name, self.record(name)?)))
    }

    /// The pool's labelled nodes, the one with the most [headroom](NodeEntry::headroom) first.
    pub(crate) fn roomiest<'a>(
        &'a self,
        pool: &PoolName,
    ) -> impl Iterator<Item = (&'a String, Quantity)> + use<'a> {
        let nodes = self.pools.get(pool).into_iter().flat_map(|index| &index.by_headroom);
        nodes.map(|(Reverse(headroom), name)| (name, *headroom))
    }

    /// The pool's own node that came up last, and when.
    pub(crate) fn newest(&self, pool: &PoolName) -> Option<&(Timestamp, String)> {
        self.pools.get(pool)?.by_ready_at.last()
    }

    /// Those that the cluster has lost touch with.
    pub(crate) fn silent(&self) -> &BTreeSet<String> {
        &self.silent
    }

    /// How many live attempts the pool has.
    pub(crate) fn attempts(&self, pool: &PoolName) -> u32 {
        self.pools.get(pool).map_or(0, |index| index.attempts)
    }

    /// Whether its executor has yet to find a node for one of them.
    pub(crate) fn has_unplaced(&self, pool: &PoolName) -> bool {
        self.pools.get(pool).is_some_and(|index| index.unplaced > 0)
    }

    pub(crate) fn update<T>(&mut self, name: &str, change: impl FnOnce(&mut NodeEntry) -> T) -> T {
        let mut shared = self.entries.remove(name).unwrap_or_default();
        self.index(name, &shared, false);
        let entry = Arc::make_mut(&mut shared);
        let outcome = change(entry);
        if entry.record.as_ref().is_none_or(|record| record.exit.is_none()) {
            entry.cordon_failure = None;
            entry.record.iter_mut().for_each(|record| record.leaving_since = None);
        }
        self.index(name, &shared, true);
        self.entries.insert(name.to_owned(), shared);
        self.touch(name);
        outcome
    }

    /// Changes a node's record, if it has one.
    pub(crate) fn edit<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut NodeRecord) -> T,
    ) -> Option<T> {
        self.update(name, |entry| entry.record.as_mut().map(change))
    }

    /// Returns the record that it had.
    pub(crate) fn replace(&mut self, name: &str, record: Option<NodeRecord>) -> Option<NodeRecord> {
        self.update(name, |entry| std::mem::replace(&mut entry.record, record))
    }

    fn index(&mut self, name: &str, entry: &NodeEntry, is_in: bool) {
        fn file<T: Ord>(set: &mut BTreeSet<T>, item: T, is_in: bool) {
            _ = if is_in { set.insert(item) } else { set.remove(&item) };
        }
        file(&mut self.silent, name.to_owned(), is_in && entry.silent_since.is_some());
        for (pool, set) in entry.sets(&self.config) {
            let (index, name) = (self.pools.entry(pool.clone()).or_default(), || name.to_owned());
            file(index.sets.entry(set).or_default(), name(), is_in);
            match (set, entry.record.as_ref().and_then(|record| record.ready_at)) {
                (Set::Labelled, _) => {
                    file(&mut index.by_headroom, (Reverse(entry.headroom()), name()), is_in);
                }
                (Set::Owned, Some(at)) => file(&mut index.by_ready_at, (at, name()), is_in),
                _ => {}
            }
        }
    }

    /// Files a node that has no name yet. No name in a cluster has an underscore.
    pub(crate) fn enrol(&mut self, record: NodeRecord) -> String {
        let name = |number| format!("new_{number}");
        let unused = (self.enrolled + 1..).find(|&number| self.record(&name(number)).is_none());
        self.enrolled = unused.unwrap_or_default();
        self.replace(&name(self.enrolled), Some(record));
        name(self.enrolled)
    }

    pub(crate) fn allocate(&mut self, job: JobId, Allocation { pool, parts }: &Allocation) {
        let index = self.pools.entry(pool.clone()).or_default();
        index.attempts += 1;
        index.unplaced += u32::from(parts.is_empty());
        for (node, part) in parts {
            self.update(node, |entry| {
                entry.used += part;
                entry.jobs.insert(job);
                *entry.attempts.entry(pool.clone()).or_default() += 1;
            });
        }
    }

    pub(crate) fn release(&mut self, job: JobId, held: &Allocation, now: Timestamp) {
        let index = self.pools.entry(held.pool.clone()).or_default();
        index.attempts -= 1;
        index.unplaced -= u32::from(held.parts.is_empty());
        for (node, part) in &held.parts {
            self.update(node, |entry| {
                entry.used -= part;
                entry.jobs.remove(&job);
                entry.attempts.entry(held.pool.clone()).and_modify(|count| *count -= 1);
                entry.attempts.retain(|_, count| *count > 0);
                entry.record.iter_mut().for_each(|record| record.freed_at = now);
            });
        }
    }

    /// Gives a task an id that is fit for a pod's name, and that none before a restart has had.
    pub(crate) fn start_task(&mut self, task: Task, now: Timestamp) -> TaskRun {
        self.tasks = self.tasks.wrapping_add(1);
        let word = task.name().trim_start_matches("on_node_");
        TaskRun { id: format!("{word}-{:x}-{:x}", now.millis(), self.tasks), task, since: now }
    }

    /// Has a node visited, because something that bears on it has changed.
    pub(crate) fn touch(&mut self, name: &str) {
        self.dirty.insert(name.to_owned());
        self.next_dirty.insert(name.to_owned());
    }

    pub(crate) fn touch_all(&mut self) {
        self.dirty.extend(self.entries.keys().cloned());
        self.next_dirty.extend(self.entries.keys().cloned());
    }

    /// Begins a reconciliation.
    pub(crate) fn begin(&mut self) {
        (self.dirty, self.enrolled) = (std::mem::take(&mut self.next_dirty), 0);
    }

    /// The nodes to visit, in order of name.
    pub(crate) fn dirty(&self) -> Vec<String> {
        self.dirty.iter().cloned().collect()
    }

    /// Puts the records that have changed in the plan.
    pub(crate) fn persist(&mut self, plan: &mut Plan) {
        for name in &self.dirty {
            let Some(entry) = self.entries.get_mut(name) else { continue };
            if entry.record != entry.saved {
                let was = entry.saved.as_ref().map(NodeRecord::state);
                if let Some(record) = entry.record.as_ref().filter(|it| Some(it.state()) != was) {
                    let (node, state) = (name.clone(), record.state());
                    plan.notices.push((record.pool.clone(), Notice::NodeIs { node, state }));
                }
                plan.nodes.insert(name.clone(), entry.record.clone());
                Arc::make_mut(entry).saved = entry.record.clone();
            }
            if entry.record.is_none() && entry.observed.is_none() && !entry.is_busy() {
                self.entries.remove(name);
            }
        }
    }
}
