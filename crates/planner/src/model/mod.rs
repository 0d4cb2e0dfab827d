//! What the planner is told, what it stores and what it answers with. Nothing here decides.

mod account;
mod allocation;
pub(crate) mod entry;
pub(crate) mod history;
pub(crate) mod lessons;
mod messages;
mod node;
mod node_op;
mod node_record;
pub(crate) mod pace;
mod pool_record;
mod provision;
pub(crate) mod requests;
pub(crate) mod running;
mod step;
mod timers;

pub use account::{Account, Book};
pub(crate) use allocation::{Allocation, Holding, Quantity};
pub use entry::{JobEntry, LeaseStatus};
pub use history::JobHistory;
pub use messages::{Action, Effect, Input, Notice, Plan, Stage, Status};
pub use node::Node;
pub use node_op::{NodeAction, NodeOp, Task};
pub use node_record::NodeRecord;
pub(crate) use node_record::{Exit, Hold, NodePhase, Purchase, TaskRun};
pub(crate) use pool_record::Meter;
pub use pool_record::{Announcement, PoolRecord};
pub use provision::{Fault, FaultKind, Identity, Listing, Machine, MachineState, Order};
pub(crate) use step::Step;
pub(crate) use timers::{Timer, Timers};
