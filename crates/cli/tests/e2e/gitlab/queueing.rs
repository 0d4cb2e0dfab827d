//! How many jobs are taken, and when they start.

use serde_json::json;

use super::{gate, record, serve, until_metric};
use crate::support::gitlab::Gitlab;
use crate::support::{Desk, assert_has, until};

const PAUSED: &str = "stoker_gitlab_polling_paused{kind=\"rl\"}";

#[test]
fn only_a_few_more_jobs_are_taken_than_can_start() {
    let gitlab = Gitlab::start();
    let server = serve(&gitlab, json!({}), &["--slots", "1"]);
    let ids = [(); 5].map(|()| gitlab.push(json!({"script": [gate(&server, "go")]})));
    until_metric(&server, &format!("{PAUSED} 1"));
    until_metric(&server, "stoker_gitlab_jobs_waiting{kind=\"rl\"} 2");
    assert_eq!(
        ids.map(|id| gitlab.build(id).status),
        ["running", "running", "running", "pending", "pending"]
    );
    let why = record(&server, ids[2])["message"].as_str().unwrap().to_owned();
    gitlab.when_it_says(ids[2], &why);

    server.write("go", "");
    ids.into_iter().for_each(|id| drop(gitlab.ended(id).succeeded()));
    until_metric(&server, &format!("{PAUSED} 0"));
}

#[test]
fn a_sweep_that_fills_the_pool_holds_a_job_up_only_until_the_next_free_gpu() {
    let gitlab = Gitlab::start();
    let server = serve(&gitlab, json!({}), &["--slots", "1"]);
    let command = format!("echo sweep >>order; {}", gate(&server, "go"));
    let sweep = server.submit(json!({"command": command, "matrix": {"SEED": [1, 2, 3, 4]}}));
    until("the sweep has begun", || !server.read_so_far("order").is_empty());
    let id =
        gitlab.push(json!({"script": [format!("echo ci >>{}", server.path("order").display())]}));
    gitlab.when_it_says(id, "Waiting for room");
    server.write("go", "");
    server.stoker(&["wait", &sweep]).succeeded();
    assert_eq!(server.read("order"), "sweep\nci\nsweep\nsweep\nsweep\n");
}

#[test]
fn a_project_at_its_quota_does_not_keep_another_s_jobs_from_being_taken() {
    let gitlab = Gitlab::start();
    let rules = json!([{"path": "ml/**", "project": "small"}, {"path": "**", "project": "other"}]);
    let config =
        json!({"projects": {"small": {"max_gpus": 1}, "other": {}}, "gitlab": {"rules": rules}});
    let server = serve(&gitlab, config, &["--slots", "2"]);
    let held = [(); 4].map(|()| gitlab.push(json!({"script": [gate(&server, "go")]})));
    gitlab
        .run(json!({"job_info": {"project_full_path": "web/shop"}, "script": ["true"]}))
        .succeeded();
    assert_eq!(record(&server, held[3])["reason"], "gpu_quota");
}

#[test]
fn a_runner_token_that_is_wrong_is_named_and_can_be_mended_without_a_restart() {
    let (gitlab, desk) = (Gitlab::start(), Desk::new());
    desk.write("token", "not-a-runner-s");
    let server = serve(
        &gitlab,
        json!({"gitlab": {"runners": {"rl": {"token": {"file": desk.path("token")}}}}}),
        &[],
    );
    until("it has complained", || server.read("serve.err").contains("cannot ask for jobs"));
    assert_has(&server.read("serve.err"), "check `gitlab.runners.rl.token`");
    assert!(!server.read("serve.err").contains("not-a-runner-s"));
    until_metric(&server, "stoker_gitlab_polling_failing{kind=\"rl\"} 1");
    desk.write("token", "glrt-rl\n");
    gitlab.run(json!({"script": ["true"]})).succeeded();
    until_metric(&server, "stoker_gitlab_polling_failing{kind=\"rl\"} 0");
}
