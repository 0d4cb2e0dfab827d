//! The dispatcher: an engine that owns all state, and the adapters around it.
//!
//! Adapters send what has happened to the engine. It asks the planner what follows, commits that
//! with one sync, and only then replies, publishes and tells executors and providers what to do.
//!
//! Each folder is a layer, and imports only from the layers below it. `scripts/check-layers` has
//! their order. `app` is at the top, and is the place to start reading.
//!
//! This crate's Rust API is internal to Stoker and may change in any release.

mod admission;
mod api;
mod app;
mod clients;
mod credentials;
mod engine;
mod executor;
mod failover;
mod gitlab;
mod metrics;
mod nats;
mod notify;
mod provider;
mod search;
#[cfg(test)]
mod simulation;
mod storage;
mod store;
mod util;

pub use api::Reloader;
pub use app::dispatcher::{ConfigSource, Dispatcher, Options};
pub use app::doctor::examine;
pub use app::restore::{Contents, Restored, check_backup, restore};
pub use executor::kubernetes::check_worker_source;
pub use executor::local::WorkerProgram;
pub use executor::{check, run_locally};
pub use storage::outputs_folder;
pub use storage::packages::Catalog;
pub use store::{CA_FILE, TOKEN_FILE, URL_FILE};
pub use util::doctor::{Check, Finding, Verdict};
pub use util::{Error, private_folder};
