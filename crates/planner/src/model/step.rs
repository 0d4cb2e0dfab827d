//! What every pass is given beside the state that it works on.

use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::{PoolName, Timestamp};

use crate::model::{JobEntry, Notice, Plan, Timer, Timers};

/// One call of the planner: its time, and what comes of it.
pub(crate) struct Step<'a> {
    pub(crate) config: &'a Config,
    pub(crate) now: Timestamp,
    pub(crate) timers: &'a mut Timers,
    pub(crate) plan: Plan,
    /// The jobs whose attempts have just ended, and have yet to be paid for and learned from.
    pub(crate) ended: Vec<Arc<JobEntry>>,
    /// The jobs that have just ended for good, and that others may be waiting for.
    pub(crate) finished: Vec<Arc<JobEntry>>,
    /// The jobs that have just changed, of those that are judged with others of their sweep.
    pub(crate) trials: Vec<Arc<JobEntry>>,
    /// Whether anything has happened that could change what runs where, or which nodes there are.
    pub(crate) must_reconcile: bool,
}

impl<'a> Step<'a> {
    pub(crate) fn new(config: &'a Config, now: Timestamp, timers: &'a mut Timers) -> Self {
        let (plan, ended, finished, trials) = Default::default();
        Self { config, now, timers, plan, ended, finished, trials, must_reconcile: false }
    }

    pub(crate) fn notify(&mut self, pool: &PoolName, notice: Notice) {
        self.plan.notices.push((pool.clone(), notice));
    }

    /// Sets a timer to reconcile at `time`, if that is still to come.
    pub(crate) fn wake_at(&mut self, time: Timestamp) {
        if time > self.now {
            self.timers.advance(Timer::Reconcile, time);
        }
    }

    /// Sets a timer to visit a node at `time`, if that is still to come.
    pub(crate) fn visit_at(&mut self, node: &str, time: Timestamp) {
        if time > self.now {
            self.timers.advance(Timer::Node(node.to_owned()), time);
        }
    }

    /// Whether `time` has come. As with a future, a pass that is told no will be woken then.
    pub(crate) fn poll(&mut self, time: Timestamp) -> bool {
        self.wake_at(time);
        time <= self.now
    }

    /// The same, for a pass that visits nodes.
    pub(crate) fn poll_node(&mut self, node: &str, time: Timestamp) -> bool {
        self.visit_at(node, time);
        time <= self.now
    }
}
