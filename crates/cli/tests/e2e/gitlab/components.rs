//! The CI/CD components, under `gitlab-ci-local`. It makes no ID tokens, so it is handed one.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::identity::start;
use super::warming::announced;
use crate::packages::wheel;
use crate::support::gitlab::{Key, git};
use crate::support::{Desk, Ran, Server, assert_has, in_repository, run_with_input};

const TRAIN: &str = r#"
import json, os, pathlib, sys
print("::progress", json.dumps({"metrics": {"reward": 200, "val/loss": 0.25}}))
pathlib.Path("model.pt").write_text(f"{sys.argv[1:]} {os.environ['SEED']}")
"#;

/// Runs `pipeline` in a new repository, which has the templates.
fn run(server: &Server, key: &Key, pipeline: Value) -> (Desk, Ran) {
    let desk = Desk::new();
    for template in ["templates/train.yml", "templates/warm.yml"] {
        desk.write(&format!("app/{template}"), std::fs::read(in_repository(template)).unwrap());
    }
    desk.write("app/train.py", TRAIN);
    desk.write("app/requirements.txt", "--no-index\nalpha");
    desk.write(
        "app/job.yaml",
        "{model: ppo, workdir: ., command: python3 train.py, env: {SEED: 1}}",
    );
    desk.write("app/.gitlab-ci.yml", format!("{pipeline:#}"));
    git(&desk, "app", &["add", "."]);
    git(&desk, "app", &["remote", "add", "origin", "https://gitlab.test/ml/app.git"]);

    let stoker = Path::new(env!("CARGO_BIN_EXE_stoker")).parent().unwrap();
    let mut command = Command::new("gitlab-ci-local");
    command.current_dir(desk.path("app")).args(["--force-shell-executor", "--shell-isolation"]);
    command.env("PATH", format!("{}:{}", stoker.display(), std::env::var("PATH").unwrap()));
    command.env("HOME", desk.path("")).env("NO_COLOR", "1");
    for (name, value) in [
        ("STOKER_URL", format!("http://{}", server.address)),
        ("STOKER_TOKEN", key.token(json!({}))),
        ("STOKER_IMAGE", "unused".to_owned()),
    ] {
        command.args(["--variable", &format!("{name}={value}")]);
    }
    let ran = run_with_input(&mut command, "");
    (desk, ran)
}

fn include(name: &str, inputs: Value) -> Value {
    json!({"local": format!("templates/{name}.yml"), "inputs": inputs})
}

#[test]
#[ignore = "needs gitlab-ci-local; run scripts/test gitlab"]
fn warm_then_train_and_a_later_job_has_the_model_and_the_metrics() {
    let (_gitlab, key, server) = start();
    wheel(&server, "index", "alpha", "1");
    let train = json!({
        "model": "ppo",
        "command": "alpha; python3 train.py \"it's $SEED\" '$(id)'",
        "packages": "requirements.txt",
        "env": "SEED, UV_FIND_LINKS",
        "gates": "reward >= 195\nval/loss < 1\n",
        "outputs": "*.pt , ",
        "supersede": true,
    });
    let warm = json!({"kind": "rl", "packages": "requirements.txt", "env": "UV_FIND_LINKS"});
    let (desk, ran) = run(
        &server,
        &key,
        json!({
            "include": [include("warm", warm), include("train", train)],
            "variables": {"SEED": "7", "UV_FIND_LINKS": server.path("index")},
            "build": {"stage": "build", "script": ["stoker warm --list"]},
            "deploy": {"stage": "deploy", "script": ["echo got $STOKER_METRIC_REWARD $STOKER_RESULT_STATE $(cat outputs/model.pt)"]},
        }),
    );
    let said = ran.succeeded().stdout;
    assert_has(&said, "announcement pipeline-50-rl of vision");
    assert_has(&said, "got 200 succeeded [\"it's 7\", '$(id)'] 7");
    assert_has(
        &desk.read("app/.gitlab-ci-local/builds/train/stoker-reports/junit.xml"),
        "tests=\"3\" skipped=\"0\" failures=\"0\"",
    );
    assert_has(&said, "alpha 1");
    let [job, builder] = &server.jobs()[..] else { panic!("{:?}", server.jobs()) };
    assert!(builder["submitted_at"].as_str() < job["submitted_at"].as_str());
    assert_eq!(
        json!([job["name"], job["lease"], job["gitlab"]["pipeline"]]),
        json!(["train", "2m", 50])
    );
    assert_has(job["group"].as_str().unwrap(), ":main:train");
    assert_eq!(announced(&server), json!([]));
}

#[test]
#[ignore = "needs gitlab-ci-local; run scripts/test gitlab"]
fn a_missed_gate_fails_the_job_and_a_failed_build_withdraws_its_announcement() {
    let (_gitlab, key, server) = start();
    let train =
        json!({"file": "job.yaml", "gates": "reward > 500", "gpus": 1, "job-name": "long run"});
    assert_eq!(run(&server, &key, json!({"include": [include("train", train)]})).1.code, Some(1));
    assert_eq!(server.jobs()[0]["reason"], "gate_missed");

    let build = json!({"stage": "build", "script": ["false"]});
    let ran = run(
        &server,
        &key,
        json!({"include": [include("warm", json!({"kind": "rl"}))], "build": build}),
    )
    .1;
    assert_has(&ran.stdout, "rl is cancelled");
    assert_eq!(announced(&server), json!([]));

    let ran = run(&server, &key, json!({"include": [include("train", json!({"gpus": "two"}))]})).1;
    assert_has(&ran.exited(1).stderr, "`gpus` input: provided value is not a number");
}

#[test]
#[ignore = "needs gitlab-ci-local; run scripts/test gitlab"]
fn a_search_is_made_of_inputs_and_its_report_ends_the_log_and_is_an_artifact() {
    let (_gitlab, key, server) = start();
    let train = json!({
        "model": "ppo",
        "command": "python3 train.py",
        "matrix": "LR=log_uniform(1e-5,1e-2)\nBATCH=64,256\n",
        "trials": 2,
        "seeds": 2,
        "parallel": 3,
        "rank": "max mean(reward, 20)",
        "stop-early": true,
        "gates": "mean(reward, 20) >= baseline, val/loss < 1",
        "baseline": "trunk",
    });
    let (desk, ran) = run(&server, &key, json!({"include": [include("train", train)]}));
    let ran = ran.succeeded();
    assert_has(&(ran.stdout + &ran.stderr), "a baseline needs 3 runs, and trunk has 0");
    let report = desk.read("app/.gitlab-ci-local/artifacts/train/stoker-reports/report.md");
    assert_has(&report, "`BATCH=256` `LR=");
    let jobs = server.jobs();
    let fields = ["trials", "seeds", "parallel", "stop_early"].map(|it| &jobs[0][it]);
    assert_eq!(json!([jobs.len(), fields]), json!([4, [2, 2, 3, true]]));
}
