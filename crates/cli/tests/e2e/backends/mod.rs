//! Every executor against one conformance suite, and what is particular to those outside Kubernetes.

mod azure_batch;
mod conformance;
mod deploy;
mod slurm;
mod tpu;

use serde_json::{Value, json};

use crate::support::lab::{HUB, REGISTRY, next_port};
use crate::support::{Desk, Server, eventually};

/// Gives jobs the desk as the mount `marks`. A lease is short, because a lost node waits it out.
fn add_marks(config: &mut Value, desk: &Desk) {
    let (home, volume) = (desk.path(""), json!({"hostPath": {"path": desk.path("")}}));
    let marks = json!({"path": "/marks", "local": home, "volume": volume, "writable": true});
    config["mounts"] = json!({"marks": marks});
    config["projects"] = json!({"default": {"mounts": ["marks"]}});
    config["attempts"] = json!({"grace": "2s", "lease": "15s"});
}

/// A dispatcher in the lab whose one pool is called `far`.
fn serve(desk: Desk, pool: Value) -> Server {
    serve_with(desk, pool, |_| {})
}

fn serve_with(desk: Desk, pool: Value, amend: impl FnOnce(&mut Value)) -> Server {
    let mut config = json!({
        "registries": {REGISTRY: {"plain_http": true}},
        "kinds": {"rl": {"models": ["ppo"], "pools": ["far"], "image": format!("{REGISTRY}/pause:1")}},
        "pools": {"far": pool},
    });
    add_marks(&mut config, &desk);
    amend(&mut config);
    Server::secure(desk, format!("{HUB}:{}", next_port()), config)
}

/// Submits a script that starts in the desk.
fn submit(server: &Server, script: &str) -> String {
    server
        .submit(json!({"command": format!("cd $STOKER_MOUNT_MARKS; {script}"), "mounts": "marks"}))
}

/// What `stoker doctor` finds in one check.
fn examined(server: &Server, check: &str) -> Value {
    let findings = server.stoker(&["doctor", "--config", "stoker.yaml", "-o", "json"]).objects();
    findings.into_iter().find(|it| it["check"] == check).unwrap()
}

#[track_caller]
fn pool_says(server: &Server, words: &str) -> String {
    eventually(words, || Some(server.stoker(&["pools"]).stdout).filter(|it| it.contains(words)))
}

#[track_caller]
fn until_none(leftovers: impl Fn() -> Vec<String>) {
    crate::support::until("nothing is left", || leftovers().is_empty());
}
