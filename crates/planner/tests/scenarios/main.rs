//! The planner's policy, as scenarios. No test here waits: the clock is a number.

#![cfg(test)]

mod checks;
mod cloud;
mod lifecycle;
mod placement;
mod properties;
mod routing;
mod scaling;
mod shortages;
mod warming;
mod windows;
mod world;
