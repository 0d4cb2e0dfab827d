//! All that the planner knows, and how it is taken up from the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_common::api::PausedBy;
use stoker_common::config::Config;
use stoker_common::{PoolName, Reason};

use crate::autoscaler::Autoscaler;
use crate::billing::Accounting;
use crate::cluster::Cluster;
use crate::images::{ImageCache, look_up_tags};
use crate::jobs::SchedulingClass;
use crate::model::{Book, Hold, JobEntry, NodePhase, NodeRecord, Notice, PoolRecord, Step};
use crate::node_lifecycle::boot;
use crate::node_lifecycle::silence::FailureDetector;
use crate::node_ops::IssuedOps;
use crate::scheduler::Reservations;
use crate::steps::Parents;

/// What the last commit left.
#[derive(Debug, Default)]
pub struct Stored {
    /// The jobs that are unfinished.
    pub jobs: Vec<JobEntry>,
    /// The jobs that have ended, of the sweeps that those are [judged in](stoker_common::Job::judged_in).
    pub ended: Vec<JobEntry>,
    /// Every node, by name.
    pub nodes: BTreeMap<String, NodeRecord>,
    /// Every pool that has had a record.
    pub pools: BTreeMap<PoolName, PoolRecord>,
    /// This month's accounts.
    pub spent: Book,
}

impl Stored {
    /// Each node that is being paid for, with the pool that bought it.
    pub fn purchases(&self) -> impl Iterator<Item = (&String, &PoolName)> {
        self.nodes.iter().filter(|(_, record)| record.is_owned()).map(|(name, it)| (name, &it.pool))
    }
}

/// Every unfinished job and every known node, as of one step. A clone shares each job and node with
/// the original, so it is the snapshot that slow questions are put to.
#[derive(Clone)]
pub struct PlannerState {
    pub(crate) cluster: Cluster,
    pub(crate) detector: FailureDetector,
    pub(crate) accounting: Accounting,
    pub(crate) images: ImageCache,
    pub(crate) reservations: Reservations,
    pub(crate) autoscaler: Autoscaler,
    pub(crate) issued_ops: IssuedOps,
    pub(crate) parents: Parents,
}

impl PlannerState {
    pub(crate) fn restore(config: Arc<Config>, stored: Stored, step: &mut Step) -> Self {
        let Stored { mut jobs, nodes, pools, spent, .. } = stored;
        let pools = pools.into_iter().filter(|(name, _)| config.pools.contains_key(name)).collect();
        let mut cluster = Cluster::new(config, pools, step.now);
        jobs.sort_by_key(|entry| entry.live_attempt().map(|attempt| attempt.placed_at));
        for mut entry in jobs {
            if entry.live_attempt().is_some() {
                cluster.jobs.usage.note_turn(&SchedulingClass::of(&entry.job));
            }
            entry.restart_clocks(step.now);
            step.plan.effects.extend(entry.effects_to_resume());
            cluster.add_job(step, entry);
        }
        for (name, saved) in nodes {
            let record = fit_to_config(&mut cluster, step, &name, saved.clone());
            cluster
                .nodes
                .update(&name, |entry| (entry.saved, entry.record) = (Some(saved), record));
        }
        boot::restart_clocks(&mut cluster);
        step.config.pools.keys().for_each(|pool| look_up_tags(&cluster, step, pool));

        let (detector, accounting, images, reservations, issued_ops, parents) = Default::default();
        let autoscaler = Autoscaler::new(&cluster);
        let mut state = Self {
            cluster,
            detector,
            accounting,
            images,
            reservations,
            autoscaler,
            issued_ops,
            parents,
        };
        state.accounting.count(&spent);
        state
    }
}

/// The config may have changed since a node's record was stored.
fn fit_to_config(
    cluster: &mut Cluster,
    step: &mut Step,
    name: &str,
    mut record: NodeRecord,
) -> Option<NodeRecord> {
    let pool = step.config.pools.get(&record.pool);
    if record.is_owned() && !pool.is_some_and(|pool| pool.provider.r#type.scales()) {
        let warning = Reason::Configuration.because(format!(
            "the pool no longer has a provider, so node {name} will not be released; remove it by \
             hand"
        ));
        step.notify(&record.pool, Notice::Trouble(warning));
        (record.purchase, record.exit) = (None, None);
        record.hold.take_if(|hold| *hold == Hold::Draining);
    }
    let executor = pool?.executor;
    // A store of format 1 may have one node that stands for all of such a pool's machines.
    if name == format!("{executor}_{}", record.pool) && record.hold == Some(Hold::Paused) {
        cluster.pools.edit(&record.pool).paused = Some(PausedBy::Operator);
    }
    (!executor.places() && (record.is_owned() || record.phase >= NodePhase::Joined))
        .then_some(record)
}
