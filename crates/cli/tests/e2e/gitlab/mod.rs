//! Stoker as a runner, as a step on another runner, and as a webhook. Those in `pods` and
//! `components` need services, and those in `lfs` need git-lfs.

mod baselines;
mod components;
mod endings;
mod identity;
mod jobs;
mod lfs;
mod mock;
mod pipeline;
mod pods;
mod queueing;
mod renewal;
mod sources;
mod warming;

use serde_json::{Value, json};

use crate::support::gitlab::{Gitlab, Key, merge};
use crate::support::{Server, until};

/// A local dispatcher that is the `rl` runner. `more` is merged into its config.
fn serve(gitlab: &Gitlab, more: Value, flags: &[&str]) -> Server {
    let mut config = json!({
        "public_url": Key::AUDIENCE,
        "attempts": {"grace": "5s"},
        "local": {"trust_projects": true},
        "gitlab": gitlab.settings(&["rl"]),
    });
    merge(&mut config, &more);
    Server::local(&config.to_string(), flags)
}

fn start() -> (Gitlab, Server) {
    let gitlab = Gitlab::start();
    let server = serve(&gitlab, json!({}), &[]);
    (gitlab, server)
}

/// Stoker's record of a GitLab job.
fn record(server: &Server, id: u64) -> Value {
    crate::support::eventually("the job is submitted", || {
        server.get(&format!("/v1/jobs?label=gitlab.job={id}"))["jobs"].get(0).cloned()
    })
}

/// Shell that waits until the desk has a file of that name.
fn gate(server: &Server, name: &str) -> String {
    crate::support::gate(server.path(name).to_str().unwrap())
}

fn until_metric(server: &Server, line: &str) {
    until(line, || server.get("/metrics").as_str().unwrap().lines().any(|it| it == line));
}

fn artifacts(paths: &[&str], when: &str) -> Value {
    json!([{"paths": paths, "when": when, "artifact_type": "archive", "artifact_format": "zip"}])
}
