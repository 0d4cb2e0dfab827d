//! Code in, models out, metrics, named failures, and sharing. Those in `pods` and `bucket` need
//! services.

mod aws;
mod baselines;
mod bucket;
mod command;
mod downloads;
mod failures;
mod files;
mod fractions;
mod gangs;
mod gpus;
mod grants;
pub(crate) mod inspect;
mod metrics;
mod notify;
mod outputs;
mod pods;
mod retries;
mod search;
pub(crate) mod searches;
mod sharing;
mod steps;
mod storage;
mod workdirs;

use serde_json::Value;

use crate::support::{Desk, Ran, run_with_input};

/// Runs a PPO job to its end with no server.
fn run_locally(desk: &Desk, mut spec: Value) -> Ran {
    spec.as_object_mut().unwrap().entry("model").or_insert("ppo".into());
    run_with_input(&mut desk.command(&["run", "--local", "-o", "json", "-"]), &spec.to_string())
}

fn text<'a>(job: &'a Value, field: &str) -> &'a str {
    job[field].as_str().unwrap_or_else(|| panic!("no {field} in {job:#}"))
}

/// The paths of the files under a folder of the desk, in order.
fn files_in(desk: &Desk, folder: &str) -> Vec<String> {
    let root = desk.path(folder);
    let entries = walkdir::WalkDir::new(&root).into_iter().flatten();
    let files = entries.filter(|entry| entry.path().is_file());
    let mut paths: Vec<_> =
        files.map(|it| it.path().strip_prefix(&root).unwrap().display().to_string()).collect();
    paths.sort();
    paths
}
