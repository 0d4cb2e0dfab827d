//! Unfinished jobs: the state machine of each, and the table of all. It knows nothing of nodes.

mod ending;
mod hints;
mod judging;
mod keeping;
mod lifecycle;
mod packages;
mod queue;
mod restored;
mod table;
pub(crate) mod times;
mod usage;
mod workers;

pub(crate) use judging::judge_gates;
pub(crate) use lifecycle::{Binding, Change};
pub(crate) use queue::{Queue, Rank, SchedulingClass};
pub(crate) use table::JobTable;
pub(crate) use usage::Usage;
