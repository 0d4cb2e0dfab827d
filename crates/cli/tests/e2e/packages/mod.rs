//! `packages`, built by the real uv from wheels that are made here. No index is asked but a fake one.

mod local;
mod manifests;
mod remote;
mod runner;

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Desk, Ran, Server, in_repository, run_with_input};

const WHEELS: &str = "crates/cli/tests/e2e/support/wheels.py";
/// Has uv look only in the workdir's `wheels`.
const OFFLINE: &str = "no-index = true\nfind-links = ['wheels']\n";

/// Its program, of the same name, prints its name and version.
pub(crate) fn wheel(desk: &Desk, folder: &str, name: &str, version: &str) {
    wheel_with(desk, folder, &[name, version]);
}

/// After its name and version come more files, each as `PATH=TEXT`.
fn wheel_with(desk: &Desk, folder: &str, words: &[&str]) {
    let mut make = Command::new("python3");
    make.arg(in_repository(WHEELS)).arg(desk.path(folder)).args(words);
    run_with_input(&mut make, "").succeeded();
}

/// Makes the folder `code`, whose jobs can install `alpha` 1 and 2, and `beta` 1.
fn code(desk: &Desk) {
    for (name, version) in [("alpha", "1"), ("alpha", "2"), ("beta", "1")] {
        wheel(desk, "code/wheels", name, version);
    }
    desk.write("code/uv.toml", OFFLINE);
}

fn spec(packages: Value, command: &str) -> Value {
    json!({"model": "ppo", "workdir": "code", "packages": packages, "command": command})
}

/// With the desk's own cache.
fn locally(desk: &Desk, arguments: &[&str], input: &str) -> Ran {
    run_with_input(desk.command(arguments).env("XDG_CACHE_HOME", desk.path("cache")), input)
}

fn run_locally(desk: &Desk, spec: &Value) -> Ran {
    locally(desk, &["run", "--local", "-"], &spec.to_string())
}

/// The jobs that have built packages, oldest first.
fn builders(server: &Server) -> Vec<Value> {
    let mut jobs = server.get("/v1/jobs?limit=100")["jobs"].as_array().unwrap().clone();
    jobs.retain(|job| job["packages"]["builder"] == job["id"]);
    jobs.reverse();
    jobs
}

/// Gives the record and the log of a job that must succeed.
#[track_caller]
fn succeed(server: &Server, spec: Value) -> (Value, String) {
    let id = server.submit(spec);
    let (job, log) = (server.finished(&id), server.log(&id));
    assert_eq!(job["state"], "succeeded", "{}\n{log}", job["message"]);
    (job, log)
}
