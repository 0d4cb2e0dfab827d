//! The nodes that a pool keeps with no job asking: its `min`, its windows, and announcements.

use std::collections::BTreeSet;

use stoker_common::config::Pool;
use stoker_common::{Duration, Job, PoolName, Project, Timestamp};

use crate::cluster::Cluster;
use crate::images::look_up_tags;
use crate::model::{Announcement, JobEntry, Step};
use crate::nodes::{PoolTable, Set};
use crate::routing::Schedule;

const MOST_ANNOUNCEMENTS: usize = 256;

/// One of a pool's `warm`, or with no length and no nodes one of its `refresh`.
#[derive(Clone)]
pub(crate) struct Window {
    pub(crate) pool: PoolName,
    pub(crate) schedule: Schedule,
    pub(crate) length: Duration,
    pub(crate) nodes: u32,
    /// The first firing that is not over.
    pub(crate) firing: Option<Timestamp>,
    /// When the nodes for that firing were asked for.
    pub(crate) booted_at: Option<Timestamp>,
}

#[derive(Clone)]
pub(crate) struct Windows(pub(crate) Vec<Window>);

impl Windows {
    pub(super) fn new(cluster: &Cluster) -> Self {
        let mut all = Vec::new();
        for (name, pool) in &cluster.config.pools {
            let windows = pool.warm.iter().map(|it| (&it.cron, &it.timezone, it.r#for, it.nodes));
            let refreshes =
                pool.refresh.iter().map(|it| (&it.cron, &it.timezone, Duration::ZERO, 0));
            all.extend(windows.chain(refreshes).filter_map(|(cron, zone, length, nodes)| {
                let schedule = Schedule::new(cron, zone).ok()?;
                let firing = schedule.after(cluster.now - length);
                Some(Window {
                    pool: name.clone(),
                    schedule,
                    length,
                    nodes,
                    firing,
                    booted_at: None,
                })
            }));
        }
        Self(all)
    }

    /// Finds each firing again, in case the clock has been set back.
    pub(crate) fn rewind(&mut self, now: Timestamp) {
        for window in &mut self.0 {
            let firing = window.schedule.after(now - window.length);
            if firing < window.firing {
                (window.firing, window.booted_at) = (firing, None);
            }
        }
    }

    /// Opens each window a boot ahead of its time, and closes it at its end.
    pub(crate) fn follow(&mut self, cluster: &Cluster, step: &mut Step) {
        for window in &mut self.0 {
            let mut must_look = false;
            while window.firing.is_some_and(|at| step.poll(at + window.length)) {
                must_look |= window.nodes == 0;
                window.firing = window.schedule.after(step.now - window.length);
                window.booted_at = None;
            }
            let lead = cluster.pools.record(&window.pool).lead();
            let is_due = |at: Timestamp| step.poll(at - lead);
            if window.nodes > 0 && window.booted_at.is_none() && window.firing.is_some_and(is_due) {
                (window.booted_at, must_look) = (Some(step.now), true);
            }
            if must_look {
                look_up_tags(cluster, step, &window.pool);
            }
        }
    }

    /// The least nodes that the pool is to have now, busy ones included.
    pub(crate) fn floor(&self, cluster: &Cluster, name: &PoolName, pool: &Pool) -> u32 {
        let windows = self.0.iter().filter(|it| it.pool == *name && it.booted_at.is_some());
        let standing = windows.map(|window| window.nodes).fold(pool.min, u32::max);
        let open = cluster.pools.record(name).open_announcements();
        let announced: u32 = open.clone().map(|it| it.nodes).fold(0, u32::saturating_add);
        if announced == 0 {
            return standing;
        }
        // A node that runs some other job is no use to the one that is coming.
        let is_unannounced = |JobEntry { job, .. }: &JobEntry| {
            !open.clone().any(|it| it.project == job.project && it.made_at <= job.submitted_at)
        };
        let Cluster { jobs, nodes, .. } = cluster;
        let promised =
            jobs.nominated.iter().filter(|it| jobs.get(*it.0).is_some_and(is_unannounced));
        let promised: BTreeSet<_> = promised.flat_map(|(_, nodes)| nodes).collect();
        let awake = nodes.names(name, if pool.executor.wakes() { Set::Busy } else { Set::Serving });
        let taken = awake
            .iter()
            .filter(|it| promised.contains(it) || cluster.jobs_on(it).any(is_unannounced));
        // Attempts that have no node yet count as one node that is awake.
        let is_pending = |it: &&JobEntry| {
            it.allocation().is_some_and(|it| it.pool == *name && it.parts.is_empty())
        };
        let pending =
            nodes.has_unplaced(name) && jobs.live().filter(is_pending).any(is_unannounced);
        standing.max(announced.saturating_add(taken.count() as u32 + u32::from(pending)))
    }
}

/// Opens and closes announcements as windows are, and moves them as their jobs would move.
pub(crate) fn follow_announcements(cluster: &mut Cluster, step: &mut Step) {
    let (Cluster { pools, nodes, .. }, now) = (cluster, step.now);
    for name in step.config.pools.keys() {
        let (mut list, lead) =
            (pools.record(name).announcements.clone(), pools.record(name).lead());
        list.retain(|it| !step.poll(it.closes_at));
        for waiting in list.iter_mut().filter(|it| it.booted_at.is_none()) {
            if step.poll(waiting.opens_at - lead) {
                waiting.booted_at = Some(now);
                step.plan.lookups.extend(waiting.image.clone());
            }
        }
        if list != pools.record(name).announcements {
            pools.edit(name).announcements = list;
        }
    }
    for name in step.config.pools.keys() {
        if pools.blockage(name, now).is_none() || nodes.count(name, Set::Serving) > 0 {
            continue;
        }
        for stranded in pools.record(name).open_announcements().cloned().collect::<Vec<_>>() {
            let is_open = |other: &&PoolName| {
                step.config.pools.contains_key(*other)
                    && pools.record(other).announcements.len() < MOST_ANNOUNCEMENTS
                    && pools.blockage(other, now).is_none()
            };
            if let Some(pool) = stranded.fallbacks.iter().find(is_open).cloned() {
                announce(pools, Announcement { pool, ..stranded });
            }
        }
    }
}

pub(crate) fn announce(pools: &mut PoolTable, announcement: Announcement) {
    retract(pools, &announcement.project, &announcement.id);
    let list = &mut pools.edit(&announcement.pool).announcements;
    if list.len() < MOST_ANNOUNCEMENTS {
        list.push(announcement);
    }
}

pub(crate) fn retract(pools: &mut PoolTable, project: &Project, id: &str) {
    if let Some((pool, index)) = find(pools, |it| it.project == *project && it.id == id) {
        pools.edit(&pool).announcements.remove(index);
    }
}

/// A pipeline's job takes over a node that was announced for it, which then goes when the job has
/// no more use for it. Returns whether there was one.
pub(crate) fn fulfil(pools: &mut PoolTable, job: &Job) -> bool {
    let Some(prefix) = job.announcement_prefix().filter(|_| !job.is_builder()) else {
        return false;
    };
    let is_for_it = |it: &Announcement| {
        let is_there = it.pool == job.pool || it.fallbacks.contains(&job.pool);
        it.project == job.project && it.id.starts_with(&prefix) && is_there
    };
    let Some((pool, index)) = find(pools, is_for_it) else { return false };
    let list = &mut pools.edit(&pool).announcements;
    list[index].nodes = list[index].nodes.saturating_sub(1);
    list.retain(|it| it.nodes > 0);
    true
}

fn find(pools: &PoolTable, is_it: impl Fn(&Announcement) -> bool) -> Option<(PoolName, usize)> {
    let mut records = pools.records();
    records.find_map(|(name, it)| Some((name.clone(), it.announcements.iter().position(&is_it)?)))
}
