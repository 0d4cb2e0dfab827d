//! The runner on real kubelets, in the lab. Its images have no git and no bash.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::pipeline::three_stages;
use super::warming::{deliver, event, webhook};
use super::{artifacts, record};
use crate::scaling::{node_when, on_command, until_no_nodes};
use crate::support::gitlab::{Gitlab, PROJECT};
use crate::support::lab::{Corner, HUB, lab};
use crate::support::{Server, assert_has, gate};

#[test]
#[ignore = "needs the lab; run scripts/test gitlab"]
fn a_three_stage_pipeline_runs_on_pods() {
    let (mut corner, gitlab) = (Corner::new(), Gitlab::start());
    corner.node("ci-rl", 1);
    corner.node("ci-training", 1);
    let server = corner.serve(|config| config["gitlab"] = gitlab.settings(&["rl", "supervised"]));
    assert_has(&three_stages(&gitlab, &server).output(), "cost     EUR ");
    corner.assert_cleaned_up();
}

/// Runs a job in a pod, and gives it that status in GitLab. The pod has gone when this returns.
fn interrupted(status: &str) -> (Gitlab, Server, u64) {
    let (mut corner, gitlab) = (Corner::new(), Gitlab::start());
    corner.node("ci-rl", 1);
    let server = corner.serve(|config| config["gitlab"] = gitlab.settings(&["rl"]));
    let id = gitlab.push(json!({
        "script": ["if which git; then exit 1; fi", "touch model.pt; echo training", gate("never")],
        "after_script": ["echo $CI_JOB_STATUS >/desk/after"],
        "artifacts": artifacts(&["model.pt"], "always"),
    }));
    gitlab.when_it_says(id, "\ntraining\n");
    gitlab.set_status(id, status);
    assert_eq!(server.finished(record(&server, id)["id"].as_str().unwrap())["state"], "cancelled");
    corner.assert_cleaned_up();
    (gitlab, server, id)
}

#[test]
#[ignore = "needs the lab; run scripts/test gitlab"]
fn a_cancelled_pod_runs_after_script_and_hands_in_its_artifacts() {
    let (gitlab, server, id) = interrupted("canceling");
    assert_eq!(gitlab.ended(id).files().len(), 1);
    assert_eq!(server.read("after"), "canceled\n");
}

#[test]
#[ignore = "needs the lab; run scripts/test gitlab"]
fn a_force_cancelled_pod_runs_nothing_more() {
    let (_gitlab, server, _) = interrupted("canceled");
    assert!(!server.path("after").exists());
}

#[test]
#[ignore = "needs the lab; run scripts/test gitlab"]
fn a_private_image_is_pulled_with_the_job_s_own_login_and_is_not_for_a_job_without_one() {
    let (mut corner, gitlab, private) = (Corner::new(), Gitlab::start(), format!("{HUB}:5443"));
    lab(&["image", "team/private:1"]);
    corner.node("ci-rl", 1);
    let server = corner.serve(|config| {
        config["gitlab"] = gitlab.settings(&["rl"]);
        config["registries"][&private] = json!({"plain_http": true});
        config["pools"]["ci-rl"]["start_timeout"] = "20s".into();
    });
    let run = |mut job: serde_json::Value| {
        (job["image"], job["script"]) = (
            json!({"name": "$REGISTRY/team/private:1", "entrypoint": [""]}),
            json!(["cat /etc/image"]),
        );
        job["env"]["REGISTRY"] = private.as_str().into();
        gitlab.run(job)
    };
    let login = |password| json!({"credentials": [{"type": "registry", "url": private, "username": "lab", "password": password}]});
    let build = run(login("lab-password")).succeeded();
    assert_has(&build.output(), "\nteam/private:1\n");
    assert_has(
        &build.log(),
        &format!("[collapsed=true]\r\x1b[0K\x1b[36;1mPulling {private}/team/private:1 on node-"),
    );
    let auths = json!({"auths": {&private: {"auth": BASE64_STANDARD.encode("lab:lab-password")}}});
    run(json!({"env": {"DOCKER_AUTH_CONFIG": auths.to_string()}})).succeeded();

    for job in [login("wrong-password"), json!({})] {
        let build = run(job);
        assert!(build.ending().starts_with("failed image_pull_failure"), "{}", build.log());
    }
    assert!(!server.jobs().iter().any(|job| job.to_string().contains("lab-password")));
    corner.assert_cleaned_up();
}

#[test]
#[ignore = "needs the lab; run scripts/test gitlab"]
fn a_cold_job_s_log_shows_its_boot_and_the_webhook_spares_the_next_one_that() {
    let (corner, gitlab) = (Corner::new(), Gitlab::start());
    let server = corner.serve(|config| {
        on_command(&corner, config);
        config["gitlab"] = gitlab.settings(&["rl"]);
        config["gitlab"]["webhook"] =
            webhook(&gitlab, json!([{"path": PROJECT, "jobs": "train*", "kind": "rl"}]));
    });
    let run = || gitlab.run(json!({"script": ["cat README.md"]})).succeeded().output();
    assert_has(&run(), "Booting a node\n");
    until_no_nodes(&server);

    deliver(&server, "hook-secret", &event(PROJECT, "running"));
    node_when(&server, "a node is warm", |node| node["state"] == "ready");
    let output = run();
    assert!(output.contains(", boot 0s,") && !output.contains("Booting"), "{output}");
    until_no_nodes(&server);
}
