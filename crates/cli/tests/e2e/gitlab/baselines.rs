//! A merge request against its default branch: the verdict, the report and the comment.

use serde_json::{Value, json};

use super::{artifacts, identity, record, serve, start};
use crate::support::gitlab::{BOT, COMMENT_TOKEN, Gitlab, merge};
use crate::support::{assert_has, eventually, until};
use crate::training::searches::report;

/// A runner's job on `trunk`, the default branch, unless `more` says otherwise.
fn job(value: u32, more: Value) -> Value {
    let mut job = json!({
        "script": [report("1", &value.to_string()), "echo weights >model.pt"],
        "after_script": ["echo it was a $CI_JOB_STATUS"],
        "env": {"CI_DEFAULT_BRANCH": "trunk", "STOKER_GATES": "mean(r, 5) >= baseline, r > 0"},
        "git_info": {"ref": "trunk"},
    });
    merge(&mut job, &more);
    job
}

fn proposed(value: u32, more: Value) -> Value {
    let mut job = job(value, json!({"git_info": {"ref": "refs/merge-requests/4/head"}}));
    job["env"]["CI_MERGE_REQUEST_SOURCE_BRANCH_NAME"] = "topic".into();
    merge(&mut job, &more);
    job
}

#[test]
fn with_no_token_the_report_ends_a_runner_s_log_and_is_among_its_artifacts() {
    let (gitlab, _server) = start();
    let first = gitlab.run(job(100, json!({}))).succeeded();
    assert_has(&first.output(), "a baseline needs 3 runs, and trunk has 0");
    for other in [
        json!({"git_info": {"ref_type": "tag"}}),
        json!({"job_info": {"project_id": 8}}),
        json!({"env": {"CI_MERGE_REQUEST_IID": "4"}}),
    ] {
        gitlab.run(job(900, other)).succeeded();
    }
    [101, 102].into_iter().for_each(|value| drop(gitlab.run(job(value, json!({}))).succeeded()));

    let model = json!({"artifacts": artifacts(&["model.pt"], "on_success")});
    let harmless = gitlab.run(proposed(99, model.clone())).succeeded();
    assert_has(&harmless.output(), "it was a success");
    assert_eq!(harmless.files()["model.pt"], "weights\n");
    assert_has(
        &harmless.files()["stoker-report.md"],
        "cannot tell: 99 in 1 run against 101 in 3 runs on `trunk`",
    );
    for more in [model, json!({})] {
        let bad = gitlab.run(proposed(50, more));
        assert_eq!(bad.ending(), "failed script_failure 122");
        assert_has(&bad.output(), "it was a failed");
        assert_has(bad.output().split("Summary").last().unwrap(), "against trunk: worse");
        assert_eq!(Vec::from_iter(bad.files().keys()), ["stoker-report.md"]);
    }
    let seeds = gitlab.run(job(1, json!({"env": {"STOKER_SEEDS": "3"}})));
    assert_has(&seeds.output(), "STOKER_SEEDS: a runner's job is one run; use the train component");
}

/// Stoker's comment on merge request 4, once it has `words`.
#[track_caller]
fn comment_with(gitlab: &Gitlab, words: &str) -> String {
    eventually(&format!("the comment says `{words}`"), || {
        let notes = gitlab.site().notes.get(&4).cloned()?;
        let own: Vec<_> = notes.iter().filter(|it| it["author"]["id"] == BOT).collect();
        assert!(own.len() <= 1, "{own:?}");
        Some(own.first()?["body"].as_str()?.to_owned()).filter(|it| it.contains(words))
    })
}

#[test]
fn one_comment_is_kept_up_to_date_through_an_outage_and_a_restart() {
    let gitlab = Gitlab::start();
    let quoted = json!({"author": {"id": 1}, "body": "<!-- stoker 0 0 -->\nquoted"});
    gitlab.site().notes.insert(4, vec![quoted; 150]);
    let settings = json!({"gitlab": {"comment_token": gitlab.secret(COMMENT_TOKEN)}});
    let mut server = serve(&gitlab, settings, &["--slots", "2"]);
    [100, 101, 102]
        .into_iter()
        .for_each(|value| drop(gitlab.run(job(value, json!({}))).succeeded()));
    gitlab.run(proposed(50, json!({})));
    comment_with(&gitlab, "against `trunk`: worse");

    // A branch's own pipeline finds its merge request. This job is overtaken by a later one.
    let mut slow = job(51, json!({"git_info": {"ref": "topic"}}));
    slow["script"][1] = super::gate(&server, "go").into();
    let slow = gitlab.push(slow);
    record(&server, slow);
    gitlab.site().broken.insert("notes", 502);
    gitlab.run(job(101, json!({"git_info": {"ref": "topic"}}))).succeeded();
    until("GitLab has been tried", || gitlab.site().replies.contains(&("notes", 502)));
    server.kill();
    gitlab.site().broken.clear();
    server.restart();
    comment_with(&gitlab, "against `trunk`: cannot tell");
    server.write("go", "");
    gitlab.ended(slow);

    gitlab.run(proposed(7, json!({"job_info": {"name": "evaluate"}}))).succeeded();
    let comment = comment_with(&gitlab, "### `evaluate`");
    assert_has(&comment, "cannot tell: 101 in 1 run");
    assert!(!comment.contains("worse") && !gitlab.site().notes.contains_key(&5), "{comment}");
    assert!(!server.read("serve.err").contains(COMMENT_TOKEN));
}

#[test]
fn gitlab_s_word_decides_whether_an_id_token_s_job_joins_a_baseline() {
    let (_gitlab, key, server) = identity::start();
    let revision = json!({"commit": "forged", "branch": "main", "clean": true});
    let spec = json!({"model": "ppo", "command": report("1", "$SEED"), "seeds": 3, "gates": "r >= baseline", "revision": revision});
    server.write("job.yaml", spec.to_string());
    let run = |claims| {
        identity::with(&server, &key.token(claims), &["run", "job.yaml", "-o", "json"]).succeeded()
    };
    for claims in [
        json!({}),
        json!({"ref": "main", "ref_type": "tag"}),
        json!({"ref": "main", "pipeline_source": "merge_request_event"}),
        json!({"ref": "main", "project_id": "8"}),
    ] {
        run(claims);
    }
    server.stoker(&["run", "job.yaml", "--project=vision"]).succeeded();
    let main = run(json!({"ref": "main", "ref_protected": "true"})).saying("main has 0").objects();
    let topic = run(json!({})).saying("in 3 runs on main").objects();
    assert_eq!(topic[0]["revision"]["commit"], "c0ffee");
    // It is shown its baseline, and still cannot ask for a protected ref's job.
    let [main, topic] = [&main, &topic].map(|jobs| jobs[0]["id"].as_str().unwrap());
    identity::with(&server, &key.token(json!({})), &["compare", main, topic])
        .exited(123)
        .saying("there is no job");
}

#[test]
fn doctor_says_whether_gitlab_knows_the_token_for_comments() {
    let (gitlab, desk) = (Gitlab::start(), crate::support::Desk::new());
    for (token, words) in [
        (COMMENT_TOKEN, "it knows the token for comments"),
        ("glpat-revoked", "cannot sign in to comment"),
    ] {
        let config = json!({"gitlab": {"url": gitlab.url, "comment_token": gitlab.secret(token)}});
        desk.write("stoker.yaml", config.to_string());
        assert_has(&desk.stoker(&["doctor", "--local", "--config=stoker.yaml"]).stdout, words);
    }
}
