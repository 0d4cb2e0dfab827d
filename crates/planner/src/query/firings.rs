//! When nodes will be warmed.

use stoker_common::api::{Firing, Source};
use stoker_common::{PoolName, Timestamp};

use crate::cluster::Cluster;
use crate::state::PlannerState;

/// How many firings of each schedule are listed.
const LISTED: usize = 3;

impl PlannerState {
    /// Every announcement, and the next few firings of each schedule, earliest first.
    pub fn firings(&self) -> Vec<Firing> {
        let Cluster { config, pools, now, .. } = &self.cluster;
        let boots_at = |pool: &PoolName, opens_at: Timestamp, booted_at: Option<Timestamp>| {
            let settings = config.pools.get(pool)?;
            let scales = settings.provider.r#type.scales() || settings.executor.wakes();
            scales.then(|| booted_at.unwrap_or((opens_at - pools.record(pool).lead()).max(*now)))
        };
        let message = |pool| pools.blockage(pool, *now).map(|it| it.cause().message);
        let mut firings = Vec::new();
        for window in &self.autoscaler.windows.0 {
            let times = std::iter::successors(window.firing, |&at| window.schedule.after(at));
            let has_nodes = window.nodes > 0;
            let source = if has_nodes { Source::Window } else { Source::Refresh };
            let booted_at = |at| window.booted_at.filter(|_| window.firing == Some(at));
            firings.extend(times.take(LISTED).map(|at| Firing {
                pool: window.pool.clone(),
                source: source(window.schedule.at(at)),
                nodes: window.nodes,
                boots_at: boots_at(&window.pool, at, booted_at(at)).filter(|_| has_nodes),
                opens_at: at,
                closes_at: has_nodes.then_some(at + window.length),
                builder: None,
                message: message(&window.pool).filter(|_| has_nodes),
            }));
        }
        firings.extend(pools.records().flat_map(|(_, it)| &it.announcements).map(|it| Firing {
            pool: it.pool.clone(),
            source: Source::Announcement { id: it.id.clone(), project: it.project.clone() },
            nodes: it.nodes,
            boots_at: boots_at(&it.pool, it.opens_at, it.booted_at),
            opens_at: it.opens_at,
            closes_at: Some(it.closes_at),
            builder: it.builder,
            message: message(&it.pool),
        }));
        firings.sort_by_key(|firing| firing.opens_at);
        firings
    }
}
