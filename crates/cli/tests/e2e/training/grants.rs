//! Secrets and mounts.

use serde_json::json;

use super::{files_in, text};
use crate::support::{Desk, Server, assert_has, gate, private_address, run_with_input, until};

const SECRET: &str = "correct-horse-battery";
const CONFIG: &str = "
mounts: {coco-2017: {path: /data/coco, local: sets/coco}, absent: {path: /no/such/folder}}
projects:
  default: {secrets: {API_KEY: {file: api-key}}, mounts: [coco-2017, absent]}
  other: {}
";

fn server() -> Server {
    let desk = Desk::new();
    desk.write("api-key", format!("{SECRET}\n"));
    desk.write("sets/coco/labels", "cat dog\n");
    Server::start(desk, private_address(), CONFIG, &["--local"])
}

#[test]
fn a_secret_reaches_the_job_and_nothing_else_even_when_it_is_written_in_parts() {
    let server = server();
    let command = format!(
        r#"printf %s "$API_KEY" >seen
        printf 'first %.9s' "$API_KEY"; {}; printf '%s last\n' "${{API_KEY#?????????}}"
        echo "::progress {{\"metrics\": {{\"$API_KEY\": 1}}}}"; echo "KeyError: $API_KEY"; exit 1"#,
        gate("go")
    );
    let id = server
        .submit(json!({"setup": "echo $API_KEY", "command": command, "secrets": ["API_KEY"]}));
    until("the first part has been read", || server.log(&id) == "[MASKED]\nfirst ");
    server.write("go", "");
    let job = server.finished(&id);

    assert_eq!(server.read("seen"), SECRET);
    assert_has(&server.log(&id), "first [MASKED] last\n");
    assert_eq!(job["attempts"][0]["last_lines"][1], "KeyError: [MASKED]");
    let kept = files_in(&server, "data").into_iter().map(|name| format!("data/{name}"));
    for name in kept.chain(["serve.err".to_owned()]) {
        let bytes = std::fs::read(server.path(&name)).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(SECRET), "{name}");
    }
}

#[test]
fn a_secret_is_only_for_jobs_of_its_project_that_ask_and_is_read_anew_each_time() {
    let server = server();
    let run = |flags: &[&str]| {
        server.stoker(&[&["run", "--model", "ppo"], flags, &["--", "echo ${#API_KEY}"]].concat())
    };
    assert_eq!(run(&[]).stdout, "0\n");
    run(&["--secret", "API_KEY", "--project", "other"])
        .exited(123)
        .saying("project other has not been given `API_KEY`");
    server.write("api-key", "rotated");
    assert_eq!(run(&["--secret", "API_KEY"]).stdout, "7\n");

    std::fs::remove_file(server.path("api-key")).unwrap();
    let lack = "projects.default.secrets.API_KEY: cannot read api-key";
    run(&["--secret", "API_KEY"]).exited(125).saying(lack);
    let words = [
        "serve",
        "--local",
        "--config",
        "stoker.yaml",
        "--listen",
        "127.0.0.1:0",
        "--data-dir",
        "new",
    ];
    server.stoker(&words).exited(123).saying(&format!("stoker.yaml:4: {lack}"));
}

#[test]
fn with_no_config_a_secret_is_this_shell_s_variable() {
    let desk = Desk::new();
    let words = [
        "run",
        "--local",
        "--model",
        "ppo",
        "--secret",
        "API_KEY",
        "--",
        "echo $API_KEY ${#API_KEY}",
    ];
    assert_eq!(
        run_with_input(desk.command(&words).env("API_KEY", SECRET), "").stdout,
        "[MASKED] 21\n"
    );
    desk.stoker(&words).exited(123).saying("is not set; export it");
}

#[test]
fn a_mount_is_named_by_a_variable_and_one_that_is_missing_fails_before_the_command() {
    let server = server();
    let id = server.submit(
        json!({"command": r#"cd /; cat "$STOKER_MOUNT_COCO_2017/labels""#, "mounts": "coco-2017"}),
    );
    server.finished(&id);
    assert_eq!(server.log(&id), "cat dog\n");

    let job = server.finished(&server.submit(json!({"command": "touch ran", "mounts": "absent"})));
    assert_has(text(&job, "message"), "mounts.absent: /no/such/folder is not on this machine");
    assert!(!server.path("ran").exists());
}
