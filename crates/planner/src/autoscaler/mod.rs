//! Decides which nodes to buy and which to give back, and keeps each provider in step with that.

mod learner;
pub(crate) mod machines;
pub(crate) mod provider_sync;
pub(crate) mod scale_down;
pub(crate) mod scale_up;
pub(crate) mod steps;
pub(crate) mod warm;

use std::collections::BTreeMap;

use stoker_common::config::Pool;
use stoker_common::{Duration, Timestamp};

use crate::cluster::Cluster;
use learner::Learners;
use warm::Windows;

/// For a pool that has yet to learn, and for a node that has gone quiet.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::minutes(5);

#[derive(Clone)]
pub(crate) struct Autoscaler {
    pub(crate) windows: Windows,
    pub(crate) learners: Learners,
    /// When each idle node is to go, if nothing changes.
    pub(crate) release_times: BTreeMap<String, Timestamp>,
}

impl Autoscaler {
    pub(crate) fn new(cluster: &Cluster) -> Self {
        let (windows, learners) = (Windows::new(cluster), Learners::new(cluster));
        Self { windows, learners, release_times: BTreeMap::new() }
    }
}

fn idle_timeout(pool: &Pool) -> Duration {
    pool.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT)
}
