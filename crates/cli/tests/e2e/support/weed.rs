//! A real S3-compatible server.

use std::process::Command;

use serde_json::json;

use super::{Desk, Process, private_address, run_with_input, until};

pub(crate) const SECRET_KEY: &str = "the-secret-key";

/// SeaweedFS on a loopback address of its own, with the bucket `models`.
pub(crate) struct Weed {
    _process: Process,
    desk: Desk,
    pub(crate) host: String,
}

impl Weed {
    pub(crate) fn start() -> Self {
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

    pub(crate) fn shell(&self, commands: &str) -> String {
        let mut shell = Command::new("weed");
        shell
            .args(["shell", &format!("-master={}:9333", self.host)])
            .current_dir(self.desk.path(""));
        run_with_input(&mut shell, commands).stdout
    }

    pub(crate) fn config(&self, bucket: &str, retention: &str) -> String {
        format!(
            "storage:\n  retention: {{{retention}}}\n  s3: {{bucket: {bucket}, \
             endpoint: 'http://{}:8333', \
             region: local, prefix: team/a, access_key: {{file: id}}, secret_key: {{file: key}}}}",
            self.host
        )
    }
}
