//! Storage in an S3-compatible bucket, against a real SeaweedFS.

use std::process::Command;

use serde_json::json;

use super::{files_in, text};
use crate::support::{Desk, Process, Server, assert_has, private_address, run_with_input, until};

const SECRET_KEY: &str = "the-secret-key";

/// SeaweedFS on a loopback address of its own, with the bucket `models`.
struct Weed {
    _process: Process,
    desk: Desk,
    host: String,
}

impl Weed {
    fn start() -> Self {
        let (desk, address) = (Desk::new(), private_address());
        let host = address.split(':').next().unwrap().to_owned();
        let keys = json!([{"accessKey": "stoker", "secretKey": SECRET_KEY}]);
        let user =
            json!({"name": "stoker", "credentials": keys, "actions": ["Read", "Write", "List"]});
        desk.write("s3.json", json!({"identities": [user]}).to_string());
        let mut weed = Command::new("weed");
        weed.args([
            "server",
            "-dir=.",
            "-s3",
            "-s3.config=s3.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=16",
        ]);
        weed.args(["-master.telemetry=false", "-master.electionTimeout=1s"])
            .args(["ip", "ip.bind"].map(|flag| format!("-{flag}={host}")));
        let weed =
            Self { _process: desk.start("weed", weed.current_dir(desk.path(""))), desk, host };
        until("SeaweedFS listens", || {
            std::net::TcpStream::connect(format!("{}:8333", weed.host)).is_ok()
        });
        until("SeaweedFS has the bucket", || {
            weed.shell("s3.bucket.create -name models\ns3.bucket.list").contains("  models")
        });
        weed
    }

    fn shell(&self, commands: &str) -> String {
        let mut shell = Command::new("weed");
        shell
            .args(["shell", &format!("-master={}:9333", self.host)])
            .current_dir(self.desk.path(""));
        run_with_input(&mut shell, commands).stdout
    }

    fn config(&self, bucket: &str, retention: &str) -> String {
        format!(
            "storage:\n  retention: {{{retention}}}\n  s3: {{bucket: {bucket}, \
             endpoint: 'http://{}:8333', \
             region: local, prefix: team/a, access_key: {{file: id}}, secret_key: {{file: key}}}}",
            self.host
        )
    }
}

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
