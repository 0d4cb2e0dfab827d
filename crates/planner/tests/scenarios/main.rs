//! The planner's policy, as scenarios. No test here waits: the clock is a number.

#![cfg(test)]

mod backends;
mod checks;
mod cloud;
mod costs;
mod endings;
mod estimates;
mod fit;
mod fractions;
mod gangs;
mod gpus;
mod keeping;
mod learning;
mod lifecycle;
mod packages;
mod placement;
mod preemption;
mod properties;
mod routing;
mod scaling;
mod sharing;
mod shortages;
mod silence;
mod simulator;
mod steps;
mod sweeps;
mod warming;
mod windows;
mod world;
