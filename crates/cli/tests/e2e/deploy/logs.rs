//! The dispatcher's own log.

use serde_json::{Value, json};

use crate::support::{Server, TOKEN, eventually};

#[test]
fn as_json_each_line_is_an_object_and_a_job_s_lines_name_its_attempt() {
    let server = Server::local("", &["--log-format", "json"]);
    let name = "a \"name\"}";
    let id = server.submit(
        json!({"name": name, "command": "exit 1", "retries": 1, "env": {"KEY": "hunter2"}}),
    );
    server.finished(&id);
    let log = eventually("the end is logged", || {
        Some(server.read("serve.err")).filter(|it| it.contains(r#""state":"failed""#))
    });
    let lines: Vec<Value> = log.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let running = lines.iter().filter(|it| it["job"] == id && it["state"] == "running");
    let running: Vec<_> =
        running.map(|it| json!([it["attempt"], it["project"], it["pool"]])).collect();
    assert_eq!(running, [json!([1, "default", "ci-rl"]), json!([2, "default", "ci-rl"])]);
    assert!(!log.contains("hunter2") && !log.contains(TOKEN), "{log}");
}
