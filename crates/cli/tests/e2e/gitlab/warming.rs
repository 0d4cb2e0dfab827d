//! Announcements from a pipeline's first stage, and from its webhook.

use reqwest::Method;
use serde_json::{Value, json};

use super::identity::{self, with};
use super::serve;
use crate::support::gitlab::{API_TOKEN, Gitlab, PROJECT};
use crate::support::{Server, assert_has};

/// Each announcement's id and nodes.
pub(super) fn announced(server: &Server) -> Value {
    let firings = server.get("/v1/warm")["firings"].as_array().unwrap().clone();
    firings.iter().map(|it| json!([it["id"], it["nodes"]])).collect()
}

pub(super) fn webhook(gitlab: &Gitlab, warm: Value) -> Value {
    json!({"secret": gitlab.secret("hook-secret"), "api_token": gitlab.secret(API_TOKEN), "warm": warm})
}

/// A pipeline event, whose jobs have no tags.
pub(super) fn event(path: &str, status: &str) -> Value {
    let job = |id, name, status, when| json!({"id": id, "name": name, "status": status, "when": when, "runner": null});
    json!({
        "object_kind": "pipeline",
        "object_attributes": {"id": 50, "ref": "main", "status": status},
        "project": {"id": 7, "path_with_namespace": path},
        "builds": [
            job(1, "compile", "running", "on_success"),
            job(2, "train: [a]", "created", "on_success"),
            job(3, "train: [b]", "created", "on_success"),
            job(4, "train: long", "created", "manual"),
        ],
    })
}

pub(super) fn deliver(server: &Server, secret: &str, event: &Value) -> (u16, Value) {
    server.send(
        server
            .request(Method::POST, "/gitlab/webhook")
            .header("x-gitlab-token", secret)
            .json(event),
    )
}

#[test]
fn the_webhook_warms_for_listed_projects_and_tags_and_withdraws_when_the_pipeline_ends() {
    let gitlab = Gitlab::start();
    gitlab.site().pipeline_jobs = (1..=4)
        .map(|id| json!({"id": id, "name": "", "status": "created", "tag_list": [if id == 1 { "cpu" } else { "gpu-rl" }]}))
        .collect();
    let warm = json!([
        {"path": "ml/*", "tags": ["gpu-rl"], "kind": "rl", "nodes": 5},
        {"path": "ml/*", "tags": ["gpu-big"], "kind": "supervised"},
    ]);
    let server = serve(&gitlab, json!({"gitlab": {"webhook": webhook(&gitlab, warm)}}), &[]);
    let send = |path, status| deliver(&server, "hook-secret", &event(path, status));

    for secret in ["", "hook-secre"] {
        assert_eq!(deliver(&server, secret, &event(PROJECT, "running")).0, 401);
    }
    assert_eq!(send("web/shop", "running").0, 200);
    assert_eq!(deliver(&server, "hook-secret", &json!({"object_kind": "push"})).0, 200);
    assert_eq!(announced(&server), json!([]));

    for end in ["failed", "canceled"] {
        assert_eq!(send(PROJECT, "pending").1["announced"], json!(["pipeline-50-rl"]));
        assert_eq!(send(PROJECT, "running").1["announced"], json!([]));
        assert_eq!(announced(&server), json!([["pipeline-50-rl", 2]]));
        assert_eq!(send(PROJECT, end).1["withdrawn"], json!(["pipeline-50-rl"]));
        assert_eq!(announced(&server), json!([]));
    }

    // Each of the pipeline's jobs takes over one node.
    send(PROJECT, "running");
    gitlab.run(json!({"script": ["true"]})).succeeded();
    assert_eq!(announced(&server), json!([["pipeline-50-rl", 1]]));
    send(PROJECT, "success");

    // An event that comes after the pipeline's end.
    gitlab.site().pipeline_jobs.iter_mut().for_each(|job| job["status"] = "canceled".into());
    assert_eq!(send(PROJECT, "running").1["announced"], json!([]));

    gitlab.site().broken.insert("jobs", 401);
    let (status, reply) = send(PROJECT, "running");
    assert_has(reply["warnings"][0].as_str().unwrap(), "check `gitlab.webhook.api_token`");
    assert_eq!(status, 200);
}

#[test]
fn the_webhook_can_go_by_job_names_with_no_api_token() {
    let gitlab = Gitlab::start();
    let warm = json!([{"path": PROJECT, "jobs": ["train*"], "kind": "rl"}]);
    let server = serve(
        &gitlab,
        json!({"gitlab": {"webhook": {"secret": gitlab.secret("s3cret"), "warm": warm}}}),
        &[],
    );
    deliver(&server, "s3cret", &event(PROJECT, "running"));
    assert_eq!(announced(&server), json!([["pipeline-50-rl", 1]]));
    assert!(gitlab.site().replies.iter().all(|&(call, _)| call != "jobs"));
}

#[test]
fn a_pipeline_announces_within_its_rule_and_touches_no_other_s_announcement() {
    let (_gitlab, key, server) = identity::start();
    let (own, other) = (key.token(json!({})), key.token(json!({"pipeline_id": "51"})));
    assert_eq!(with(&server, &own, &["warm", "rl"]).succeeded().stdout, "pipeline-50-rl\n");
    with(&server, &own, &["warm", "supervised"]).exited(123).saying("may not use ci-training");
    with(&server, &own, &["warm", "rl", "--for", "2h"]).exited(123).saying("the most is 1h");
    with(&server, &own, &["warm", "rl", "--in", "3h"]).exited(123).saying("the most is 2h");
    with(&server, &own, &["warm", "rl", "--key", "k"]).exited(123).saying("one for each kind");
    with(&server, &other, &["warm", "--cancel", "pipeline-50-rl"]).exited(123);
    assert_eq!(with(&server, &other, &["warm", "--list", "-o", "json"]).succeeded().stdout, "");
    assert_eq!(announced(&server), json!([["pipeline-50-rl", 1]]));
    with(&server, &own, &["warm", "--cancel", "rl"]).succeeded();
    assert_eq!(announced(&server), json!([]));
}
