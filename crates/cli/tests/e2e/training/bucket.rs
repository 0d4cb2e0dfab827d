//! Storage in an S3-compatible bucket, against a real SeaweedFS.

use serde_json::json;

use super::{files_in, text};
use crate::support::weed::{SECRET_KEY, Weed};
use crate::support::{Desk, Server, assert_has, private_address, until};

#[test]
#[ignore = "needs SeaweedFS; run scripts/test training"]
fn everything_goes_through_a_bucket_outlasts_a_restart_and_expires_there() {
    let (weed, desk) = (Weed::start(), Desk::new());
    desk.write("id", "stoker");
    for (bucket, key, complaint) in [
        ("models", "a-wrong-key", "bucket models denies access"),
        ("modls", SECRET_KEY, "bucket modls"),
    ] {
        desk.write("key", key);
        desk.write("stoker.yaml", weed.config(bucket, ""));
        let ran = desk.stoker(&[
            "serve",
            "--local",
            "--config",
            "stoker.yaml",
            "--listen",
            "127.0.0.1:0",
        ]);
        assert!(!ran.exited(123).saying(complaint).stderr.contains(key));
    }

    let mut server =
        Server::start(desk, private_address(), &weed.config("models", ""), &["--local"]);
    // Three parts of an upload, and three segments of a log.
    let script = r#"head -c 20000000 /dev/urandom | tee "$1" >big; seq 400000
        echo '::progress {"metrics": {"a": 1}}'"#;
    server.write("code/main.sh", script);
    let command = json!(["sh", "main.sh", server.path("made")]);
    let id = server.submit(json!({"command": command, "workdir": "code", "outputs": "big"}));
    assert_eq!(text(&server.finished(&id), "reason"), "completed");
    server.restart();
    server.stoker(&["outputs", &id, "--to", "back"]).succeeded();
    assert!(
        std::fs::read(server.path("back/big")).unwrap()
            == std::fs::read(server.path("made")).unwrap()
    );
    assert!(
        server
            .log(&id)
            .lines()
            .take(400_000)
            .map(|line| line.parse::<u32>().unwrap())
            .eq(1..=400_000)
    );
    assert_eq!(server.stoker(&["metrics", &id, "-o", "json"]).objects()[0]["value"], json!([1.0]));
    assert_eq!(files_in(&server, "data/objects"), [""; 0]);

    let tree = || weed.shell("fs.tree /buckets/models/team/a");
    ["logs", "metrics", "outputs", "workdirs"].iter().for_each(|table| assert_has(&tree(), table));
    server.write("stoker.yaml", weed.config("models", "logs: 1s, outputs: 1s, workdirs: 1s"));
    server.restart();
    until("the bucket has no files", || tree().contains(" 0 files"));
}
