//! What goes into a step and what comes out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stoker_common::api::ProgressUpdate;
use stoker_common::protocol::{Report, Terms};
use stoker_common::{AttemptId, Cause, Job, JobId, PoolName, Progress};

use crate::{Entry, Node};

/// Something that has happened. Any of these but `Submit` may arrive twice or late.
#[derive(Clone, Debug)]
pub enum Input {
    /// A routed job was accepted.
    Submit {
        /// Its place among all jobs ever submitted.
        number: u64,
        /// Its first record.
        job: Box<Job>,
    },
    /// Someone cancelled a job.
    Cancel(JobId),
    /// A worker asks to run an attempt.
    Claim {
        /// Which attempt.
        attempt: AttemptId,
        /// The id that the worker made up for itself.
        worker: String,
    },
    /// A worker is alive.
    Renew {
        /// Which attempt.
        attempt: AttemptId,
        /// The id that it claimed with.
        worker: String,
        /// All that the job has reported.
        progress: Progress,
    },
    /// A worker's job has ended, with every process that it started.
    Finish {
        /// Which attempt.
        attempt: AttemptId,
        /// The id that it claimed with.
        worker: String,
        /// How it ended.
        report: Report,
    },
    /// An executor has news of an attempt.
    Observed {
        /// Which attempt.
        attempt: AttemptId,
        /// What it saw.
        status: Status,
    },
    /// A node is new or has changed.
    NodeSeen(Node),
    /// A node no longer exists, or is no longer in any pool.
    NodeGone(String),
    /// An executor cannot see a pool, or can again.
    PoolTrouble {
        /// Which pool.
        pool: PoolName,
        /// What is wrong, if anything.
        message: Option<String>,
    },
    /// The clock was set or the dispatcher was paused, so a worker's silence means nothing.
    ClockJumped,
}

/// An attempt, as its executor sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    /// Its command has not started, and this is why.
    Starting(Stage, String),
    /// Something other than Stoker is stopping it. However it ends, that is the cause.
    Disrupted(Cause),
    /// It has ended, and none of its processes is left.
    Ended(Report),
    /// The executor has lost sight of it, and its processes may still be running.
    Vanished(Cause),
}

/// What an attempt that has not started is waiting for. Each has its own deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Nothing is known to be wrong.
    Launching,
    /// A quota has no room for it. That is queueing, and nobody's failure.
    Quota,
    /// Its node turned out to have no room for it.
    Unschedulable,
    /// Its image cannot be pulled at the moment.
    PullFailing,
    /// Its worker is running, and has yet to call.
    Connecting,
}

/// The outcome of a step.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The jobs to store, as they now are.
    pub changed: BTreeMap<JobId, Entry>,
    /// A job's record at each change of state, in order. Stored with `changed`.
    pub events: Vec<Job>,
    /// Progress to pass on. Not stored.
    pub progress: Vec<ProgressUpdate>,
    /// What to do, in order, once the rest is durable.
    pub effects: Vec<Effect>,
}

/// Something for a pool's executor to do. Doing it twice is harmless.
#[derive(Clone, Debug, PartialEq)]
pub struct Effect {
    /// The pool whose executor does it.
    pub pool: PoolName,
    /// The attempt it is done to.
    pub attempt: AttemptId,
    /// What to do.
    pub action: Action,
}

/// What an executor can do to an attempt.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Start its worker unless that has been done. The job's last attempt has the node and
    /// resources.
    Start(Box<Job>, Terms),
    /// Watch it again after a restart. Its command has started, so it must not be started anew.
    Adopt {
        /// Its node.
        node: Option<String>,
    },
    /// Ask its worker to stop the job.
    Stop,
    /// It is over: remove whatever is left of it.
    Release,
}
