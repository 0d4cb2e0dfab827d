//! Answers questions about the planner's state, and changes nothing.
//!
//! The answers come from the scheduler's own routines, so they cannot disagree with it.

mod estimate;
mod explain;
mod firings;
mod load;
mod start_estimate;
mod status;
mod turns;

pub use load::Load;
