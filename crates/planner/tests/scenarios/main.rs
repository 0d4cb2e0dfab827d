//! The planner's policy, as scenarios. No test here waits: the clock is a number.

#![cfg(test)]

mod lifecycle;
mod placement;
mod properties;
mod routing;
mod world;
