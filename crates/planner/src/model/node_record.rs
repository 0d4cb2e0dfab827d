//! What the planner stores about each node.
//!
//! ```text
//! Requested ─> Booting ─> Joined ─> Allocatable ─> Checked ─> Ready
//! ```
//!
//! A node that Stoker did not buy starts at `Joined`. At any point a [`Hold`] can keep jobs off it,
//! and one that was bought leaves by an [`Exit`]: `Cordoning`, then `Terminating`.

use serde::{Deserialize, Serialize};
use stoker_common::api::NodeState;
use stoker_common::{PoolName, Timestamp};

use crate::model::Task;

/// A node that exists or is on its way, filed under its name. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    /// The pool that bought it, or else the first that it is in. That pool's hooks apply.
    pub(crate) pool: PoolName,
    pub(crate) purchase: Option<Purchase>,
    #[serde(rename = "life")]
    pub(crate) phase: NodePhase,
    pub(crate) hold: Option<Hold>,
    /// It was paused when it failed, so an operator wants to look at it.
    pub(crate) is_kept: bool,
    pub(crate) exit: Option<Exit>,
    /// When it was asked for or first seen.
    pub(crate) since: Timestamp,
    /// Whether `on_node_start` is behind it.
    pub(crate) has_started: bool,
    #[serde(rename = "step")]
    pub(crate) task: Option<TaskRun>,
    pub(crate) checked_at: Option<Timestamp>,
    /// When it was first ready.
    pub(crate) ready_at: Option<Timestamp>,
    /// When work last left it.
    pub(crate) freed_at: Timestamp,
    /// When its release began, if the time from then will say how long one takes.
    #[serde(skip)]
    pub(crate) leaving_since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Purchase {
    /// The provider's id for it, once it has one.
    pub(crate) machine: Option<String>,
    pub(crate) billed_from: Timestamp,
    /// Whether the time from `since` until it is warm will say how long a boot takes.
    pub(crate) is_timed: bool,
    /// It was bought for a job that can use it only together with others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_for_gang: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NodePhase {
    Requested,
    Booting,
    Joined,
    Allocatable,
    Checked,
    Ready,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hold {
    Paused,
    Draining,
    Quarantined(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Exit {
    /// It can still be taken back. `since` tells this cordon's answer from an earlier one's.
    Cordoning {
        since: Timestamp,
    },
    Terminating,
}

/// A hook, check or pull that is running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskRun {
    pub(crate) id: String,
    pub(crate) task: Task,
    pub(crate) since: Timestamp,
}

impl NodeRecord {
    pub(crate) fn new(pool: PoolName, phase: NodePhase, now: Timestamp) -> Self {
        Self {
            pool,
            purchase: None,
            phase,
            hold: None,
            is_kept: false,
            exit: None,
            since: now,
            has_started: false,
            task: None,
            checked_at: None,
            ready_at: None,
            freed_at: now,
            leaving_since: None,
        }
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.purchase.is_some()
    }

    /// Whether it was bought for a job of several nodes, and no job has left it since.
    pub(crate) fn awaits_gang(&self) -> bool {
        self.purchase.as_ref().is_some_and(|it| it.is_for_gang)
            && self.ready_at.is_none_or(|at| self.freed_at <= at)
    }

    /// Its boot has been held up by something else, and so says nothing about the next.
    pub(crate) fn stop_timing(&mut self) {
        self.purchase.iter_mut().for_each(|purchase| purchase.is_timed = false);
    }

    pub(crate) fn is_quarantined(&self) -> bool {
        matches!(self.hold, Some(Hold::Quarantined(_)))
    }

    pub(crate) fn machine(&self) -> Option<&str> {
        self.purchase.as_ref()?.machine.as_deref()
    }

    /// Whether it takes jobs, or will once it has come up.
    pub(crate) fn is_in_service(&self) -> bool {
        self.hold.is_none() && self.exit.is_none()
    }

    /// Whether it is to go as soon as nothing runs on it.
    pub(crate) fn is_condemned(&self) -> bool {
        matches!(self.hold, Some(Hold::Draining | Hold::Quarantined(_)))
    }

    /// Whether it is leaving only for want of work, and can still be kept.
    pub(crate) fn is_recallable(&self) -> bool {
        self.hold.is_none() && matches!(self.exit, Some(Exit::Cordoning { .. }))
    }

    pub(crate) fn state(&self) -> NodeState {
        match (self.exit, &self.hold, self.phase) {
            (Some(Exit::Terminating), ..) => NodeState::Terminating,
            (_, Some(Hold::Quarantined(_)), _) => NodeState::Quarantined,
            (Some(Exit::Cordoning { .. }), ..) | (_, Some(Hold::Draining), _) => {
                NodeState::Draining
            }
            (_, Some(Hold::Paused), _) => NodeState::Paused,
            (.., NodePhase::Requested) => NodeState::Requested,
            (.., NodePhase::Booting) => NodeState::Booting,
            (.., NodePhase::Joined) => NodeState::Joined,
            (.., NodePhase::Allocatable) => NodeState::Allocatable,
            (.., NodePhase::Checked) => NodeState::Checked,
            (.., NodePhase::Ready) => NodeState::Ready,
        }
    }
}
