//! The types that Stoker's parts agree on: job specs, config, job records and wire messages.
//!
//! Nothing here does I/O or reads a clock.
//!
//! This crate's Rust API is internal to Stoker and may change in any release. What is stable is
//! the YAML and JSON that these types read and write.

pub mod api;
pub mod config;
pub mod document;
pub mod environment;
pub mod gitlab;
mod gpus;
mod history;
pub mod inspect;
mod judging;
pub mod layout;
mod names;
mod progress;
pub mod protocol;
mod reason;
mod record;
pub mod reports;
mod resources;
pub mod sandbox;
mod shared;
mod spec;
mod text;
mod time;
mod units;

pub use environment::Environment;
pub use gpus::Gpus;
pub use history::{History, Series};
pub use judging::{
    Baseline, Difference, Function, Gate, GateResult, Pruning, Ranking, Statistic, Summary, Trail,
    Verdict, mean,
};
pub use names::{AttemptId, JobId, KindName, MountName, PoolName, Project, TokenName};
pub use progress::{Doubt, GpuUse, Metric, Progress};
pub use reason::{Budget, Cause, Reason, exit};
pub use record::{
    Attempt, Checkpoint, Cost, Job, Limits, Member, Needs, Outputs, Parent, Route, RouteReason,
    State, Times, exact_image, scope,
};
pub use resources::Resources;
pub use shared::Shared;
pub use spec::{
    Axis, Combination, Command, Digest, EnvName, JobSpec, Manifest, Matrix, Packages, Priority,
    Revision, SEED, steps,
};
pub use text::{escaped, is_made_of, joined, listed, or_empty, printable, substitute};
pub use time::{Day, Duration, Timestamp};
pub use units::{Bytes, Cpus, GpuMemory};
