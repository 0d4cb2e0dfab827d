//! Runs the real `stoker` binary. The tests in `nats`, `cluster` and `scaling`, and some in
//! `training`, `packages`, `gitlab`, `deploy`, `faults` and `backends`, need services, so they are
//! marked as ignored. `scripts/test` runs them.

#![cfg(test)]

mod backends;
mod cluster;
mod commands;
mod deploy;
mod docs;
mod faults;
mod gitlab;
mod http;
mod local;
mod nats;
mod packages;
mod restart;
mod scaling;
mod simulate;
mod streams;
mod support;
mod training;
