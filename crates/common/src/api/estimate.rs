//! When a job is likely to start, and what it is likely to cost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Resolved;
use crate::{Cost, Reason, Timestamp};

/// What the queue, the pool and past runs suggest. It promises nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    /// When its worker starts. Null if that waits on something with no date, such as stock.
    pub starts_at: Option<Timestamp>,
    /// Whether a job that it waits for has never been timed, and is taken to use its `timeout`.
    pub is_latest: bool,
    /// The part of the wait that is for other jobs, in seconds.
    pub queue_s: f64,
    /// The part that is for a node to come up, with the pool's images.
    pub boot_s: f64,
    /// The part that is for an image that the node lacks.
    pub pull_s: f64,
    /// The part that is for its pod to start.
    pub start_s: f64,
    /// How long it holds the node from then. Null if neither its progress nor a past run tells.
    pub run_s: Option<f64>,
    /// When it ends, or the last job of its sweep does.
    pub finishes_at: Option<Timestamp>,
    /// Boot, pull, start and run together, for every job of a sweep. Without `run_s`, the first
    /// three only. Null in a pool with no price.
    pub cost: Option<Cost>,
    /// What each hour that it runs costs.
    pub hourly: Option<Cost>,
    /// What was assumed, in words.
    pub assumptions: Vec<String>,
}

/// What would become of a job if it were submitted now.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    /// Its route and defaults.
    #[serde(flatten)]
    pub resolved: Resolved,
    /// How many jobs it makes. The rest is about the first of them.
    pub jobs: usize,
    /// Why it would wait. Null if it would start at once.
    pub reason: Option<Reason>,
    /// The reason in words.
    pub message: Option<String>,
    /// Its place in its pool's queue, from 1.
    pub position: usize,
    /// When it would start and end, and what it would cost.
    pub estimate: Estimate,
}
