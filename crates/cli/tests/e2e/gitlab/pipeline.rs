//! A whole pipeline, against a GitLab that gives every awkward reply that it may.

use serde_json::json;

use super::{artifacts, record, serve};
use crate::support::gitlab::{Build, Gitlab, PROJECT};
use crate::support::{Server, assert_has, until};

const TRAIN: &str = r#"
import json, pathlib
size = len(pathlib.Path("data/set.txt").read_text().split())
for step in range(1, 6):
    print("::progress", json.dumps({"step": step, "total": 5, "metrics": {"reward": step * size}}))
pathlib.Path("model.pt").write_text(f"weights of {size}")
pathlib.Path("train.env").write_text("MODEL=model.pt\n")
"#;

/// Builds, trains and evaluates, and gives the training job. The last is a `supervised` one.
pub(super) fn three_stages(gitlab: &Gitlab, server: &Server) -> Build {
    gitlab.site().is_awkward = true;
    let sha = gitlab.commit(PROJECT, &[("train.py", TRAIN)]);
    let build = gitlab.push(json!({
        "job_info": {"name": "build"},
        "env": {"STOKER_GPUS": "0"},
        "script": ["mkdir data", "seq 40 >data/set.txt", "touch data/scratch.tmp"],
        "artifacts": [{
            "name": "data-$CI_COMMIT_SHA", "paths": ["data/"], "exclude": ["**/*.tmp"],
            "artifact_type": "archive", "artifact_format": "zip", "expire_in": "1 week",
        }],
    }));
    let built = gitlab.ended(build).succeeded();
    assert_eq!(Vec::from_iter(built.files().keys()), ["data/set.txt"]);
    assert_eq!(built.artifacts["archive"].file_name, format!("data-{sha}.zip"));
    assert_eq!(built.artifacts["archive"].query["expire_in"], "1 week");

    let mut uploads = artifacts(&["model.pt"], "on_success");
    let dotenv = json!({"paths": ["train.env"], "when": "always", "artifact_type": "dotenv", "artifact_format": "gzip"});
    uploads.as_array_mut().unwrap().push(dotenv);
    let train = gitlab.push(json!({
        "env": {"STOKER_GATES": "reward >= 195"},
        "script": ["python3 train.py"],
        "dependencies": [gitlab.dependency(build)],
        "artifacts": uploads,
    }));
    let trained = gitlab.ended(train).succeeded();
    assert_eq!(trained.files()["model.pt"], "weights of 40");
    assert_eq!(trained.report("dotenv"), "MODEL=model.pt\n");
    for line in ["time     queue ", "metric   reward = 200\n", "gate     reward >= 195: passed\n"] {
        assert_has(&trained.output(), line);
    }

    let evaluate = gitlab.push(json!({
        "tag": "supervised",
        "job_info": {"name": "evaluate"},
        "script": ["cat model.pt; echo", "wc -l <data/set.txt"],
        "dependencies": [gitlab.dependency(build), gitlab.dependency(train)],
    }));
    assert_has(&gitlab.ended(evaluate).succeeded().output(), "weights of 40\n40\n");

    let job = record(server, train);
    assert_eq!(
        (&job["pool"], &record(server, evaluate)["pool"]),
        (&json!("ci-rl"), &json!("ci-training"))
    );
    assert_eq!(job["gitlab"]["url"], format!("{}/{PROJECT}/-/jobs/{train}", gitlab.url));
    assert_eq!(
        (&job["progress"]["step"], &job["labels"]["gitlab.commit"]),
        (&json!(5), &json!(sha))
    );
    let replies = gitlab.site().replies.clone();
    for reply in [
        ("request", 409),
        ("request", 429),
        ("trace", 416),
        ("trace", 429),
        ("update", 202),
        ("update", 412),
        ("upload", 307),
        ("upload", 503),
        ("bucket", 200),
    ] {
        assert!(replies.contains(&reply), "{reply:?} is not among {replies:?}");
    }
    until("nothing of the jobs is left on the dispatcher's disk", || {
        let is_empty =
            |folder| std::fs::read_dir(server.path(folder)).into_iter().flatten().next().is_none();
        is_empty("data/checkouts") && is_empty("data/objects/artifacts/v1")
    });
    trained
}

#[test]
fn build_train_and_evaluate_pass_their_files_along() {
    let gitlab = Gitlab::start();
    let server = serve(&gitlab, json!({"gitlab": gitlab.settings(&["supervised"])}), &[]);
    let log = three_stages(&gitlab, &server).log();
    assert_eq!(log.matches("Running with Stoker").count(), 1, "{log}");
    assert!(!server.read("serve.err").contains("glcbt-"));
}

#[test]
fn a_restart_loses_no_byte_repeats_none_and_does_not_rerun_the_job() {
    let gitlab = Gitlab::start();
    let mut server = serve(&gitlab, json!({}), &["--slots", "1"]);
    let runs = server.path("runs");
    let stretch = |first: u32| format!("seq -f 'line %g' {first} {}", first + 49_999);
    let mut script = vec![format!("echo ran >>{}", runs.display())];
    for (index, name) in ["a", "b", "c"].into_iter().enumerate() {
        script.extend([
            stretch(index as u32 * 50_000),
            format!("touch {}.done", server.path(name).display()),
            super::gate(&server, name),
        ]);
    }
    script.push("echo model >model.pt".into());
    let id =
        gitlab.push(json!({"script": script, "artifacts": artifacts(&["model.pt"], "on_success")}));
    let waiting = gitlab.push(json!({"script": ["cat README.md"]}));

    // Once with GitLab up to date, and once with output that it has not had.
    gitlab.when_it_says(id, "line 49999\n");
    gitlab.when_it_says(waiting, "Waiting for room");
    server.kill();
    server.write("a", "");
    until("the job has gone on", || server.path("b.done").exists());
    gitlab.site().broken.insert("trace", 502);
    server.restart();
    server.write("b", "");
    until("the job has gone on", || server.path("c.done").exists());
    server.restart();
    // And once between the job's end and GitLab's hearing of it.
    gitlab.site().broken = [("upload", 503)].into();
    server.write("c", "");
    until("an upload has been tried", || gitlab.site().replies.contains(&("upload", 503)));
    server.restart();
    gitlab.site().broken.clear();

    let build = gitlab.ended(id).succeeded();
    let output = build.output();
    let lines = output.lines().filter(|line| line.starts_with("line "));
    assert!(lines.eq((0..150_000).map(|number| format!("line {number}"))));
    assert_eq!(
        (server.read("runs").as_str(), build.files()["model.pt"].as_str()),
        ("ran\n", "model\n")
    );
    assert_has(&gitlab.ended(waiting).succeeded().output(), "first\n");
    assert_eq!(server.jobs().len(), 2);
}
