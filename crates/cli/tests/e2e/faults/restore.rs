//! What has happened since a backup, and must not be undone or muddled by restoring it.

use std::process::Command;

use serde_json::json;

use super::{call, token};
use crate::support::nats::{Nats, states};
use crate::support::{Ran, Server, gate, reasons, run_with_input, text, until};

/// Loses the store, runs `script` in the desk, restores the backup `saved` and starts again.
fn restore(server: &mut Server, script: &str) -> Ran {
    server.kill();
    shell(server, &format!("rm -r data/store; {script}"));
    let ran = server.stoker(&["restore", "saved"]).succeeded();
    server.restart();
    ran
}

fn shell(server: &Server, script: &str) {
    run_with_input(Command::new("sh").args(["-ec", script]).current_dir(server.path("")), "")
        .succeeded();
}

#[test]
fn a_restore_revives_no_token_and_no_link() {
    let mut server = Server::local("", &[]);
    let [kept, revoked] =
        ["kept", "revoked"].map(|it| token(&server, &format!("{it} --role admin")));
    let link = text(&server.post("/v1/link", "").1["url"]).replace("/ui/#", "");
    let statuses = |server: &Server| {
        [&kept, &revoked, &link].map(|token| call(server, token, "GET /v1/pools", "").0)
    };
    server.stoker(&["backup", "saved"]).succeeded();
    shell(&server, "cp -a data copy; rm -r copy/store");
    assert_eq!(statuses(&server), [200; 3]);
    server.stoker(&["token", "revoke", "revoked"]).succeeded();
    server.stoker(&["link", "--revoke"]).succeeded();

    assert!(!restore(&mut server, "").stderr.contains("suspended"));
    assert_eq!(statuses(&server), [200, 401, 401]);
    server.stoker(&["token", "resume", "revoked"]).exited(123).saying("there is no token");

    // The whole folder is lost, and its copy is as old as the backup.
    restore(&mut server, "rm -r data; cp -a copy data").saying("resume`: kept revoked");
    assert_eq!(statuses(&server), [401; 3]);
    server.stoker_as(&kept, "token resume kept").exited(125).saying("is suspended");
    server.stoker(&["token", "resume", "kept"]).succeeded();
    server.restart();
    assert_eq!(statuses(&server), [200, 401, 401]);
}

#[test]
fn a_job_that_runs_again_after_a_restore_shares_no_log_or_outputs_with_its_earlier_runs() {
    let mut server = Server::local("", &["--slots", "1"]);
    // Each job's first attempt fails, and each run says which it is.
    let job = |name: &str, first: &str| {
        let run = format!("echo >>{name}.runs; wc -l <{name}.runs | tee {name}.model");
        let command = format!("{run}; [ $STOKER_ATTEMPT != 1 ] || {{ {first}; exit 1; }}");
        server.submit(json!({"command": command, "outputs": format!("{name}.model"), "retries": 1}))
    };
    let ids = [job("running", &gate("go")), job("queued", ":")];
    until("the first has begun", || server.log(&ids[0]).starts_with("1\n"));
    server.stoker(&["backup", "saved"]).succeeded();
    server.write("go", "");
    ids.iter().for_each(|id| assert_eq!(reasons(&server.finished(id)), ["exit_code", "completed"]));

    restore(&mut server, "");
    server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    for (id, name) in ids.iter().zip(["running", "queued"]) {
        assert_eq!(reasons(&server.finished(id)), ["lost", "lost", "completed"]);
        for run in ["1", "2", "3"] {
            let log = server.stoker(&["logs", id, "--attempt", run]).succeeded().stdout;
            assert_eq!(log.lines().next(), Some(run));
            server.stoker(&["outputs", id, "--attempt", run, "--to", run]).succeeded();
            assert_eq!(server.read(&format!("{run}/{name}.model")), format!("{run}\n"));
        }
    }
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn events_after_a_restore_are_not_taken_for_those_that_followed_the_backup() {
    let nats = Nats::start();
    let mut server = Server::local("", &["--nats", &nats.url]);
    let run = |server: &Server, name: &str| {
        server.submit(json!({"name": name, "command": "true"}));
        assert_eq!(states(&nats.history(name)), ["queued", "starting", "running", "succeeded"]);
    };
    run(&server, "before");
    server.stoker(&["backup", "saved"]).succeeded();
    run(&server, "since");
    restore(&mut server, "");
    run(&server, "after");
    server.restart();
    run(&server, "later");
    assert_eq!(nats.stored("STOKER_EVENTS").len(), 16);
}
