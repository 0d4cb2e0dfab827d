//! What goes into a step and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use stoker_common::api::{Control, NodeFailure, NodeState, ProgressUpdate};
use stoker_common::protocol::{Renewal, Report, Terms};
use stoker_common::{
    AttemptId, Cause, Duration, Environment, Job, JobId, PoolName, Project, Reason, Timestamp,
};

use crate::model::{
    Announcement, Book, Fault, JobEntry, Listing, Node, NodeOp, NodeRecord, Order, PoolRecord,
};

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
    /// What the store has of a job or a sweep that others need. This must come in the step that
    /// submits those, and in the first after a restart.
    Parent {
        /// Its id.
        id: JobId,
        /// Those of its jobs that have ended, and those that it does not repeat of a sweep that it
        /// retries.
        ended: Vec<JobEntry>,
    },
    /// Someone cancelled a job.
    Cancel(JobId),
    /// A job is to end for a reason that only an adapter can know of.
    Halt(JobId, Cause),
    /// Someone is still following a job that has a lease.
    Attend(JobId),
    /// A worker asks to run an attempt.
    Claim {
        /// Which attempt.
        attempt: AttemptId,
        /// The id that the worker made up for itself.
        worker: String,
        /// Where other ranks reach it. A job with `nodes` is given to no worker without one.
        address: Option<SocketAddr>,
    },
    /// A worker is alive.
    Renew {
        /// Which attempt.
        attempt: AttemptId,
        /// The id that it claimed with.
        worker: String,
        /// What it is doing, and all that the job has reported.
        renewal: Renewal,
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
    /// A builder has published its environment.
    Built(Box<Environment>),
    /// An executor has news of an attempt.
    Observed {
        /// Which attempt.
        attempt: AttemptId,
        /// What it saw.
        status: Status,
    },
    /// A job that comes from a backup has had attempts since, up to this one.
    Recalled(AttemptId),
    /// A node is new or has changed.
    NodeSeen(Box<Node>),
    /// A node no longer exists.
    NodeGone(String),
    /// An executor cannot see a pool, or can again.
    PoolTrouble {
        /// Which pool.
        pool: PoolName,
        /// What is wrong, if anything.
        message: Option<String>,
    },
    /// A pull, hook or check has ended.
    TaskEnded {
        /// Its node.
        node: String,
        /// The id that it was given.
        id: String,
        /// A failure says why, with the last of any output.
        outcome: Result<(), String>,
    },
    /// A node takes no new pods, and those on it have been looked at since.
    Cordoned {
        /// Which node.
        node: String,
        /// The time that came with the operation.
        since: Timestamp,
        /// How many pods would die with it, or why the cluster refuses. That is tried again.
        guests: Result<u32, String>,
    },
    /// A provider has been asked what it has.
    Listed {
        /// For which pool.
        pool: PoolName,
        /// What it said.
        listing: Result<Listing, Fault>,
    },
    /// A provider has dealt with its order. Any listing that follows was made after that.
    Answered {
        /// For which pool.
        pool: PoolName,
        /// How it went.
        answer: Result<(), Fault>,
    },
    /// A tag has been looked up.
    Resolved {
        /// The image, as the config or an announcement names it.
        image: String,
        /// What it points to, if that could be found out.
        digest: Option<String>,
    },
    /// A job is coming. This replaces any announcement of that project with the same id.
    Announce(Announcement),
    /// An announced job is not coming after all.
    Retract {
        /// The announcement's project.
        project: Project,
        /// Its id.
        id: String,
    },
    /// An operator acts on a pool.
    ControlPool(PoolName, Control),
    /// An operator acts on a node.
    ControlNode(String, Control),
    /// The clock was set or the dispatcher was paused, so a worker's silence means nothing.
    ClockJumped,
}

/// An attempt, as its executor sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    /// Its command has not started, and this is why.
    Starting(Stage, String),
    /// It is on this node, which its executor has chosen.
    On(String),
    /// Something other than Stoker is stopping it. However it ends, that is the cause.
    Disrupted(Cause),
    /// What was to start it has failed. If a worker has claimed it all the same, that one runs on.
    FalseStart(Cause),
    /// It has ended, and none of its processes is left.
    Ended(Box<Report>),
    /// The executor has lost sight of it, and its processes may still be running.
    Vanished(Cause),
}

impl Status {
    /// For an ending that the worker has not reported.
    pub fn ended(cause: Cause) -> Self {
        Self::Ended(Box::new(cause.into()))
    }
}

/// What an attempt that has not started is waiting for. Each has its own deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Nothing is known to be wrong.
    Launching,
    /// A quota has no room for it. That is queueing, and nobody's failure.
    Quota,
    /// Its executor has yet to find it a machine, for this reason. That is queueing too, and free.
    Unplaced(Reason),
    /// Its node turned out to have no room for it.
    Unschedulable,
    /// Its image cannot be pulled at the moment.
    PullFailing,
    /// Its worker is running, and has yet to call.
    Connecting,
}

/// The outcome of a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The jobs to store, as they now are.
    pub changed: BTreeMap<JobId, JobEntry>,
    /// A job's record at each change of state, in order. Stored with `changed`.
    pub events: Vec<Job>,
    /// The nodes to store, or to remove.
    pub nodes: BTreeMap<String, Option<NodeRecord>>,
    /// The pools to store.
    pub pools: BTreeMap<PoolName, PoolRecord>,
    /// What to add to the stored accounts.
    pub spent: Book,
    /// Progress to pass on. Not stored.
    pub progress: Vec<ProgressUpdate>,
    /// What to do, in order, once the rest is durable.
    pub effects: Vec<Effect>,
    /// What executors are then to do to nodes.
    pub node_ops: Vec<NodeOp>,
    /// What providers are then to do.
    pub orders: Vec<(PoolName, Order)>,
    /// The tags to look up.
    pub lookups: BTreeSet<String>,
    /// What an operator may want to know. Not stored.
    pub notices: Vec<(PoolName, Notice)>,
}

/// News of a pool.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// A node is in a new state.
    NodeIs {
        /// Its name.
        node: String,
        /// That state.
        state: NodeState,
    },
    /// A node has been quarantined.
    NodeFailed(NodeFailure),
    /// The provider no longer lists the node with this name.
    Released(String),
    /// A pull ahead of need has ended.
    Pulled {
        /// How long it took.
        took: Duration,
        /// Whether the node has the image.
        is_there: bool,
    },
    /// The pool cannot get nodes, or cannot give one back.
    Trouble(Cause),
}

/// Something for a pool's executor to do. Doing it twice is harmless.
#[derive(Clone, Debug, PartialEq)]
pub struct Effect {
    /// The pool whose executor does it.
    pub pool: PoolName,
    /// The attempt it is done to. An attempt on several nodes has an effect for each rank.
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
