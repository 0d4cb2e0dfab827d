//! Runs the real `stoker` binary. The tests in `nats`, `cluster` and `scaling`, and some in
//! `training`, `gitlab` and `deploy`, need services, so they are marked as ignored. `scripts/test`
//! runs them.

#![cfg(test)]

mod cluster;
mod commands;
mod deploy;
mod gitlab;
mod http;
mod local;
mod nats;
mod restart;
mod scaling;
mod support;
mod training;
