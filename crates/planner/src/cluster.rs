//! The three tables that passes work on, and the few things that span them.

use std::mem::discriminant;
use std::sync::Arc;

use stoker_common::config::{Config, Pool};
use stoker_common::{Duration, JobId, PoolName, Timestamp};

use crate::jobs::{Change, JobTable};
use crate::model::{Exit, JobEntry, NodePhase, NodeRecord, Step, Timer};
use crate::nodes::{NodeTable, Obstacle, PoolTable, Set};

/// How long a small change in when a parent will end may go unheeded.
const DRIFT: Duration = Duration::seconds(2);

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) config: Arc<Config>,
    /// The time of the last step.
    pub(crate) now: Timestamp,
    /// When the planner started, or the clock last jumped.
    pub(crate) awake_since: Timestamp,
    pub(crate) jobs: JobTable,
    pub(crate) nodes: NodeTable,
    pub(crate) pools: PoolTable,
}

impl Cluster {
    pub(crate) fn new(config: Arc<Config>, pools: PoolTable, now: Timestamp) -> Self {
        let (jobs, nodes) = (JobTable::default(), NodeTable::new(config.clone()));
        Self { config, now, awake_since: now, jobs, nodes, pools }
    }

    pub(crate) fn add_job(&mut self, step: &mut Step, entry: JobEntry) {
        entry.allocation().inspect(|held| self.nodes.allocate(entry.job.id, held));
        step.timers.set(Timer::Job(entry.job.id), entry.deadline(step.config));
        self.jobs.insert(entry.into());
    }

    /// Runs one transition on a job, if it is unfinished, and moves what it holds on nodes to match.
    pub(crate) fn update_job(
        &mut self,
        step: &mut Step,
        id: JobId,
        transition: impl FnOnce(&mut Change),
    ) {
        let Some(mut shared) = self.jobs.remove(id) else { return };
        let entry = Arc::make_mut(&mut shared);
        let is_awaited = self.jobs.awaited_as(&entry.job).next().is_some();
        let outline = |entry: &JobEntry| {
            let end = is_awaited
                .then(|| (entry.job.progress.estimated_finish.is_some(), entry.is_saving()));
            let waits = (entry.is_blocked(), entry.is_stopping(), entry.has_resolved());
            (discriminant(&entry.phase), waits, end, entry.is_kept())
        };
        let (was, held) = (outline(entry), entry.allocation());
        let old_end = entry.job.progress.estimated_finish.filter(|_| is_awaited);
        let booting_since = self.booting_since(id).filter(|_| entry.is_in_queue());
        let (config, plan, now) = (step.config, &mut step.plan, step.now);
        transition(&mut Change { entry, config, plan, now, booting_since });

        let holds = shared.allocation();
        step.must_reconcile |= was != outline(&shared) || held != holds;
        // A parent's estimate moves a little with every renewal, and its children need not hear each.
        if let Some((old, new)) =
            old_end.zip(shared.job.progress.estimated_finish).filter(|it| it.0 != it.1)
        {
            step.must_reconcile |=
                new.since(old).max(old.since(new)) > old.since(now).half().max(DRIFT);
            step.wake_at(now + DRIFT);
        }
        step.timers.set(Timer::Job(id), shared.deadline(config));
        if held != holds {
            held.iter().for_each(|held| self.nodes.release(id, held, now));
            holds.iter().for_each(|holds| self.nodes.allocate(id, holds));
            step.ended.extend(holds.is_none().then(|| shared.clone()));
        }
        step.trials.extend(shared.job.judged_in().map(|_| shared.clone()));
        if !shared.job.state.is_final() {
            self.jobs.insert(shared);
        } else {
            step.finished.push(shared);
        }
    }

    /// The jobs that have a live attempt on a node.
    pub(crate) fn jobs_on(&self, node: &str) -> impl Iterator<Item = &JobEntry> + use<'_> {
        self.jobs.among(self.nodes.get(node).jobs())
    }

    /// Whether a queued job has waited long enough to have room kept for it.
    pub(crate) fn has_aged(&self, entry: &JobEntry) -> bool {
        let pool = self.config.pools.get(&entry.job.pool);
        pool.is_some_and(|pool| entry.has_waited(pool.hold_after, self.now))
    }

    /// The node that is not ready yet and that a queued job is counting on.
    pub(crate) fn awaited_node(&self, id: JobId) -> Option<(&String, &NodeRecord)> {
        let names = self.jobs.nominated.get(&id)?.iter();
        let records = names.filter_map(|name| Some((name, self.nodes.record(name)?)));
        records.filter(|(_, it)| it.phase != NodePhase::Ready).min_by_key(|(_, it)| it.phase)
    }

    /// When that node was asked for, if it has never been ready.
    pub(crate) fn booting_since(&self, id: JobId) -> Option<Timestamp> {
        self.awaited_node(id).filter(|(_, it)| it.ready_at.is_none()).map(|(_, it)| it.since)
    }

    /// How many more nodes a pool could come to have, with those that are on their way.
    pub(crate) fn growth(&self, name: &PoolName, pool: &Pool) -> usize {
        let is_stuck = self.pools.blockage(name, self.now).or(self.pools.backoff(name, self.now));
        if !pool.provider.r#type.scales() || is_stuck.is_some() {
            return 0;
        }
        let stays =
            |it: &NodeRecord| it.exit.is_none() && (it.ready_at.is_some() || it.hold.is_some());
        let owned = self.nodes.records(name, Set::Owned).filter(|(_, it)| stays(it)).count();
        let size = owned + self.nodes.names(name, Set::Borrowed).len();
        (pool.max.unwrap_or(u32::MAX) as usize).saturating_sub(size)
    }

    /// The record of a node that has the pool's labels or was bought by it, if the pool may use it.
    pub(crate) fn member(&self, pool: &PoolName, node: &str) -> Option<&NodeRecord> {
        let is_exclusive =
            self.config.pools.get(pool).is_some_and(|it| it.provider.r#type.is_exclusive());
        self.nodes.record(node).filter(|it| !is_exclusive || (it.is_owned() && it.pool == *pool))
    }

    /// What keeps a pool's jobs off a node.
    pub(crate) fn obstacle(&self, pool: &PoolName, name: &str) -> Option<Obstacle<'_>> {
        let Some(record) = self.member(pool, name) else { return Some(Obstacle::Foreign) };
        let observed = self.nodes.observed(name).map(|node| Obstacle::observed(node, pool));
        let boot_timeout = self.config.pools.get(&record.pool)?.boot_timeout;
        let is_overdue =
            record.phase == NodePhase::Joined && self.now >= record.since + boot_timeout;
        match (Obstacle::recorded(record), observed, self.release_failure(name)) {
            (Some(own), _, Some(failure)) => Some(Obstacle::Stuck(own.into(), failure)),
            (own, ..) if !record.is_in_service() => own,
            (_, Some(Some(observed)), _) => Some(observed),
            (Some(own), ..) if is_overdue => Some(Obstacle::Overdue(own.into(), boot_timeout)),
            (None, None, _) => Some(Obstacle::Unseen),
            (own, ..) => own,
        }
    }

    /// Why a node that is on its way out has got no further.
    pub(crate) fn release_failure(&self, name: &str) -> Option<&str> {
        let record = self.nodes.record(name)?;
        if let Exit::Cordoning { .. } = record.exit? {
            return self.nodes.get(name).cordon_failure.as_deref();
        }
        let retry = self.pools.provider(&record.pool).releases.get(record.machine()?)?;
        Some(&retry.fault.as_ref()?.message)
    }
}

/// For the unit tests of passes.
#[cfg(test)]
pub(crate) mod fixture {
    use stoker_common::document::read;
    use stoker_common::{JobSpec, Resources};

    use super::*;
    use crate::model::{Node, Timers};
    use crate::routing;

    pub(crate) fn pool() -> PoolName {
        "p".parse().unwrap()
    }

    /// Runs `test` on one pool with these `settings`, whose ready nodes have 8 GPUs each.
    pub(crate) fn with(settings: &str, nodes: &[&str], test: impl FnOnce(&mut Cluster, &mut Step)) {
        let config = format!(
            "kinds: {{k: {{pools: [p], image: i}}}}
pools: {{p: {{node: {{gpus: 8, gpu_memory: 24GB, cpus: 64, memory: 64Gi}}, {settings}}}}}"
        );
        let (config, now) =
            (Arc::<Config>::new(read(config.as_bytes()).unwrap()), Timestamp::default());
        let mut cluster = Cluster::new(config.clone(), PoolTable::default(), now);
        let allocatable: Resources = config.pools[&pool()].usable();
        for &name in nodes {
            let node = Node { allocatable, ..Node::boundless(name.into(), [pool()]) };
            let record = NodeRecord::new(pool(), NodePhase::Ready, now);
            let record = NodeRecord { ready_at: Some(now), ..record };
            cluster.nodes.update(name, |it| (it.observed, it.record) = (Some(node), Some(record)));
        }
        test(&mut cluster, &mut Step::new(&config, now, &mut Timers::default()));
    }

    pub(crate) fn submit(
        cluster: &mut Cluster,
        step: &mut Step,
        project: &str,
        fields: &str,
    ) -> JobId {
        let spec: JobSpec = read(format!("{{kind: k, command: x, {fields}}}").as_bytes()).unwrap();
        let (number, routed) =
            (cluster.jobs.all().count() as u64, routing::route(step.config, &spec));
        let (id, project) = (JobId::from_bits(number), project.parse().unwrap());
        let job = routing::record(id, project, &spec, routed.unwrap(), step.now);
        cluster.add_job(step, JobEntry::new(number, job, step.now));
        id
    }
}

#[cfg(test)]
mod tests {
    use super::fixture::with;
    use super::*;
    use crate::model::Plan;

    #[test]
    fn a_node_is_visited_until_a_whole_reconciliation_has_seen_its_change() {
        with("", &["a", "b"], |Cluster { nodes, .. }, _| {
            let mut reconcile = |pausing: Option<&str>| {
                let mut plan = Plan::default();
                nodes.begin();
                pausing
                    .map(|name| nodes.edit(name, |it| it.hold = Some(crate::model::Hold::Paused)));
                nodes.persist(&mut plan);
                (nodes.dirty().concat(), plan.nodes.into_keys().collect::<String>())
            };
            let seen = [None, None, Some("b"), None, None].map(&mut reconcile);
            let expected = [("ab", "ab"), ("", ""), ("b", "b"), ("b", ""), ("", "")];
            assert_eq!(seen, expected.map(|(dirty, stored)| (dirty.into(), stored.into())));
        });
    }
}
