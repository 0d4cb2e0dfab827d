//! Decides what runs where. It does no I/O, starts no task and reads no clock.
//!
//! [`admit`] picks a job's pool when it is submitted. [`Planner::step`] then takes what has
//! happened and the time, and returns a [`Plan`]: what to commit, and what to do once that is
//! durable. The planner knows no executor or provider by name, only what each can do.
//!
//! Each module is a layer, and imports only from the layers below it. `scripts/check-layers` has
//! their order. `planner.rs` runs the rest, and is the place to start reading.
//!
//! This crate's Rust API is internal to Stoker and may change in any release.

mod autoscaler;
mod billing;
mod cluster;
mod images;
mod jobs;
mod model;
mod node_lifecycle;
mod node_ops;
mod nodes;
mod packages;
mod planner;
mod query;
mod routing;
mod scheduler;
pub mod simulator;
mod state;
mod steps;
mod sweeps;

pub use model::{
    Account, Action, Announcement, Book, Effect, Fault, FaultKind, Identity, Input, JobEntry,
    JobHistory, LeaseStatus, Listing, Machine, MachineState, Node, NodeAction, NodeOp, NodeRecord,
    Notice, Order, Plan, PoolRecord, Stage, Status, Task,
};
pub use planner::Planner;
pub use query::Load;
pub use routing::{admit, check_schedules, move_within, record, route, route_announcement};
pub use state::{PlannerState, Stored};
