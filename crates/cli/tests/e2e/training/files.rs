//! Workdirs, outputs, setup and retention.

use reqwest::Method;
use serde_json::json;
use stoker_common::Digest;

use super::{files_in, run_locally, text};
use crate::support::{Desk, Server, TOKEN, assert_has, gate, reasons, until};

#[test]
fn a_workdir_goes_in_without_what_is_ignored_and_outputs_come_back() {
    let desk = Desk::new();
    for (name, content) in [
        ("code/.gitignore", "*.log\ndata/\n.env\n"),
        ("code/.stokerignore", "!wanted.log\nnotes.md\n"),
        ("code/lib/ü ber.py", ""),
        ("code/lib/.gitignore", "local.py"),
        (
            "code/job.yaml",
            "model: ppo\nworkdir: .\ncommand: [./train]\noutputs: ['out/*.pt', seen]",
        ),
    ] {
        desk.write(name, content);
    }
    for name in ["a.log", "wanted.log", "notes.md", "data/x", ".env", ".git/HEAD", "lib/local.py"] {
        desk.write(&format!("code/{name}"), "");
    }
    desk.program(
        "code/train",
        "find . ! -type d | LC_ALL=C sort >../seen; mv ../seen .; echo weights >out/a.pt",
    );
    std::fs::create_dir(desk.path("code/out")).unwrap();
    std::os::unix::fs::symlink("train", desk.path("code/link")).unwrap();

    let ran = desk.stoker(&["run", "--local", "code/job.yaml", "-o", "json"]).succeeded();
    let folder = format!("stoker-outputs/{}", text(&ran.objects()[0], "id"));
    assert_eq!(files_in(&desk, &folder), ["out/a.pt", "seen"]);
    assert_eq!(
        desk.read(&format!("{folder}/seen")),
        "./.gitignore\n./.stokerignore\n./job.yaml\n./lib/.gitignore\n./lib/ü ber.py\n\
         ./link\n./train\n./wanted.log\n"
    );
    assert!(!desk.path("code/out/a.pt").exists(), "the job ran in a copy");
}

#[test]
fn a_workdir_is_stored_once_for_each_content_and_a_retry_runs_the_same_code() {
    let server = Server::local("", &[]);
    let run = |script: &str| {
        server.write("code/main.sh", script);
        let words = ["run", "--model", "ppo", "-w", "code", "-o", "json", "--", "sh", "main.sh"];
        let ran = server.stoker(&words).succeeded();
        (ran.stderr.contains("Sending"), ran.objects().remove(0))
    };
    let runs = ["echo one", "echo one", "echo two"].map(run);
    assert_eq!(runs.each_ref().map(|(was_sent, _)| *was_sent), [true, false, true]);
    assert_eq!(files_in(&server, "data/objects/workdirs").len(), 2);

    let again = server.stoker(&["retry", text(&runs[0].1, "id")]).succeeded().stdout;
    server.finished(again.trim());
    assert_eq!(server.log(again.trim()), "one\n");
}

#[test]
fn outputs_come_back_after_a_failure_a_timeout_and_a_cancel() {
    let server = Server::local("", &[]);
    let on_stop = format!("trap 'echo saved >m; exit 0' TERM; echo ready; {}", gate("never"));
    let ids = [
        json!({"command": "echo saved >m; exit 3"}),
        json!({"command": on_stop, "timeout": "3s"}),
        json!({"command": on_stop}),
    ]
    .map(|mut spec| {
        server.write("code/x", "");
        (spec["workdir"], spec["outputs"]) = ("code".into(), json!(["m", "missing"]));
        server.submit(spec)
    });
    until("the job can be stopped", || server.log(&ids[2]).contains("ready"));
    server.stoker(&["cancel", &ids[2]]).succeeded();
    for (id, reason) in ids.iter().zip(["exit_code", "timeout", "cancelled"]) {
        assert_eq!(reasons(&server.finished(id)), [reason]);
        assert_eq!(
            server.stoker(&["outputs", id, "--to", reason]).succeeded().stdout,
            format!("{reason}/m\n")
        );
        assert_eq!(server.read(&format!("{reason}/m")), "saved\n");
        assert_has(&server.log(id), "stoker: no file matches the output `missing`");
    }
}

#[test]
fn outputs_outlast_a_dispatcher_that_is_down_for_longer_than_they_may_take() {
    let mut server = Server::local("attempts: {output_timeout: 3s}", &[]);
    let command = format!("{}; head -c 20000000 /dev/urandom >big", gate("go"));
    let id = server.submit(json!({"command": command, "outputs": "big"}));
    server.running(&id, 1);
    until("the command has started", || {
        server.path(&format!("data/attempts/{id}-1/first-process")).exists()
    });
    server.kill();
    server.write("go", "");
    until("the worker has tried for that long", || {
        server.read(&format!("data/attempts/{id}-1/worker.log")).contains("waiting for it")
    });
    server.restart();
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
    server.stoker(&["outputs", &id, "--to", "back"]).succeeded();
    assert!(
        std::fs::read(server.path("back/big")).unwrap()
            == std::fs::read(server.path("big")).unwrap()
    );
}

#[test]
fn what_is_too_large_is_refused_with_its_setting_and_a_lost_model_is_not_a_success() {
    let server = Server::local("storage: {max_workdir: 1KB, max_outputs: 1KB}", &[]);
    server.write(
        "code/sets/noise",
        (0..4000u32).flat_map(|n| n.wrapping_mul(2_654_435_761).to_le_bytes()).collect::<Vec<_>>(),
    );
    server
        .stoker(&["submit", "--model", "ppo", "-w", "code", "--", "true"])
        .exited(123)
        .saying("`storage.max_workdir` is 1KB: sets is 15.6Ki");
    let words = ["run", "--model", "ppo", "--outputs", "code", "--outputs", "m", "--", "touch m"];
    server
        .stoker(&words)
        .exited(125)
        .saying(
            "the command succeeded, but some of its outputs could not be stored: `code` is 1 file",
        )
        .saying("outputs: 1 file, 0B");
    server
        .stoker(&["submit", "--model", "ppo", "-w", "cod", "--", "true"])
        .exited(123)
        .saying("workdir: cannot read cod");
}

#[test]
fn over_http_a_workdir_is_an_upload_of_that_project_and_cannot_write_outside_its_folder() {
    let server = Server::local("", &[]);
    let mut header = tar::Header::new_old();
    header.as_old_mut().name[..19].copy_from_slice(b"../../../../escaped");
    header.set_mode(0o644);
    header.set_size(0);
    header.set_cksum();
    let archive = header.as_bytes().to_vec();
    let digest = Digest::of(ring::digest::digest(&ring::digest::SHA256, &archive).as_ref());
    let put = |body: Vec<u8>| {
        let request = server.request(Method::PUT, &format!("/v1/workdirs/{digest}"));
        server.send(request.bearer_auth(TOKEN).body(body)).0
    };
    let submit = |project: &str, workdir: &str| {
        let spec = json!({"model": "ppo", "command": "touch ran", "workdir": workdir});
        server.post(&format!("/v1/jobs?project={project}"), &spec.to_string()).1
    };
    assert_eq!(put(b"something else".to_vec()), 400);
    assert_eq!(files_in(&server, "data/objects/workdirs"), [""; 0]);
    assert_eq!(put(archive), 201);
    assert_has(text(&submit("default", "."), "detail"), "the dispatcher cannot read your folder");
    assert_has(
        text(&submit("other", &digest.to_string()), "detail"),
        "project other has no such upload",
    );

    let job = server.finished(text(&submit("default", &digest.to_string())["jobs"][0], "id"));
    assert_eq!(reasons(&job), ["workdir_failed"]);
    assert_has(text(&job, "message"), "is outside the archive's folder");
    assert!(!server.path("escaped").exists());
}

#[test]
fn setup_runs_first_with_its_project_s_cache_and_its_time_is_shown_apart() {
    let server = Server::local("", &[]);
    let setup = r#"mkdir -p "$PIP_CACHE_DIR"; echo x >>"$PIP_CACHE_DIR/uses""#;
    let command = r#"wc -l <"$STOKER_CACHE_DIR/pip/uses""#;
    let uses = ["a", "a", "b"].map(|project| {
        let words =
            ["run", "--model", "ppo", "--project", project, "--setup", setup, "--", command];
        server.stoker(&words).succeeded().stdout
    });
    assert_eq!(uses, ["1\n", "2\n", "1\n"]);

    let report = r#"echo '::progress {"step": 1}'"#;
    let id =
        server.submit(json!({"setup": format!("{report}; {}", gate("go")), "command": "true"}));
    let job = server.job_when(&id, "setup has taken a while", |job| {
        job["times"]["setup_s"].as_f64() > Some(0.3)
    });
    assert_eq!((text(&job, "reason"), &job["times"]["run_s"]), ("setting_up", &json!(0.0)));
    server.write("go", "");
    let job = server.finished(&id);
    assert!(job["times"]["setup_s"].as_f64() > Some(0.0) && job["progress"]["step"].is_null());
}

#[test]
fn a_failed_setup_is_named_and_the_command_does_not_run() {
    let desk = Desk::new();
    let spec =
        json!({"setup": "echo no such package\n(exit 7)\ntouch ran", "command": "touch ran"});
    let job = run_locally(&desk, spec).exited(7).objects().remove(0);
    assert_eq!(
        (text(&job, "reason"), &job["attempts"][0]["last_lines"]),
        ("setup_failed", &json!(["no such package"]))
    );
    assert!(!desk.path("ran").exists());
}

#[test]
fn the_checkpoint_folder_is_the_job_s_own_and_the_same_on_each_attempt() {
    let server = Server::local("", &[]);
    let command = r#"cd "$STOKER_CHECKPOINT_DIR"; echo x >>tries; [ "$(wc -l <tries)" = 2 ]"#;
    for retries in [0, 1] {
        let id = server.submit(json!({"command": command, "retries": retries}));
        assert_eq!(reasons(&server.finished(&id)), ["exit_code", "completed"][..=retries]);
        assert_eq!(
            server.read(&format!("data/checkpoints/{id}/tries")).lines().count(),
            1 + retries
        );
    }
}

#[test]
fn what_is_past_its_retention_goes_and_what_an_unfinished_job_needs_stays() {
    let config = "storage: {path: kept, retention: {logs: 2s, outputs: 2s, workdirs: 5s}}";
    let server = Server::local(config, &[]);
    let report = r#"echo '::progress {"metrics": {"a": 1}}'; touch m "$STOKER_CHECKPOINT_DIR/c""#;
    let [live, old] = [gate(server.path("go").to_str().unwrap()), "false".to_owned()].map(|then| {
        server.write("code/main.sh", format!("{report}; {then}"));
        server.submit(json!({"command": "sh main.sh", "workdir": "code", "outputs": "m"}))
    });
    server.finished(&old);
    let digest = text(&server.job(&live), "workdir").replace("sha256:", "");
    until("only the running job's are left", || {
        let kept = [files_in(&server, "kept"), files_in(&server, "data/checkpoints")].concat();
        kept.iter().all(|path| path.contains(&live) || path.ends_with(&digest))
    });
    assert_eq!(files_in(&server, "kept/workdirs").len(), 1);
    server.stoker(&["logs", &old]).exited(123).saying("`storage.retention.logs` is 2s");
    server.stoker(&["outputs", &old]).exited(123).saying("`storage.retention.outputs` is 2s");
    server.stoker(&["retry", &old]).exited(123).saying("past its retention");
    server.write("go", "");
}
