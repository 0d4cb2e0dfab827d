//! What is made of a run's metrics: statistics, the gates that they must pass, the order of a
//! sweep's settings, and the comparison with a baseline.

mod baseline;
mod gate;
mod job;
mod ranking;
mod statistic;
mod summary;
mod trail;

pub use baseline::{Baseline, Difference, Verdict};
pub use gate::{Gate, GateResult};
pub use job::Pruning;
pub use ranking::Ranking;
pub use statistic::{Function, Statistic};
pub use summary::{Summary, mean};
pub use trail::Trail;
