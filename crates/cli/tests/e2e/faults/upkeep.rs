//! Backups, damaged stores, reloads, shutdowns and retention.

use std::io::{Read, Write};

use rustix::process::Signal;
use serde_json::json;

use super::tls::securely;
use super::{JOB, contents, half_a_submission, token};
use crate::support::certificates::{Authority, host_of};
use crate::support::lab::lab;
use crate::support::{
    Desk, Server, TOKEN, TRUSTING, assert_has, gate, private_address, reasons, run_with_input,
    until,
};

#[test]
fn a_backup_brings_back_jobs_keys_and_tokens_and_runs_nothing_unasked() {
    let mut server = Server::local(TRUSTING, &["--slots", "1"]);
    let (spec, member) =
        (json!({"command": "echo done", "key": "k"}), token(&server, "ci --project default"));
    let done = server.finished(&server.submit(spec.clone()));
    let running = server.submit(json!({"command": gate("go")}));
    let queued = server.submit(json!({"command": "echo run >>runs"}));
    server.running(&running, 1);
    server.write("notes", "mine");
    server.stoker(&["backup", "notes"]).exited(123).saying("is no backup");
    server.stoker(&["backup", "saved"]).succeeded();
    server.stoker(&["backup", "saved"]).succeeded();
    server.stoker(&["restore", "saved"]).exited(125).saying("another dispatcher is using");
    server.kill();

    server.stoker(&["restore", "saved"]).exited(123).saying("has a store already; move it away");
    std::fs::remove_dir_all(server.path("data/store")).unwrap();
    let saved = std::fs::read(server.path("saved")).unwrap();
    server.write("cut", &saved[..saved.len() - 1]);
    server.stoker(&["restore", "cut"]).exited(123).saying("cut: is damaged or cut short");
    server.stoker(&["restore", "stoker.yaml"]).exited(123).saying("is not a backup");
    server
        .stoker(&["restore", "saved", "--data-dir", "new"])
        .exited(123)
        .saying("a backup needs the key");
    server.stoker(&["restore", "saved"]).succeeded().saying("every pool will be paused");
    server.restart();

    let id = done["id"].as_str().unwrap();
    assert_eq!(
        (server.job(id), server.submit(spec), server.log(id)),
        (done.clone(), id.into(), "done\n".into())
    );
    server.write("go", "");
    server.stoker_as(&member, &format!("wait {running}")).succeeded();
    assert_eq!(server.job(&queued)["state"], "queued");
    server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    assert_eq!(
        (reasons(&server.finished(&queued)), server.read("runs")),
        (vec!["completed"], "run\n".into())
    );
}

#[test]
fn a_job_that_was_starting_in_a_backup_is_not_started_again_unasked() {
    // Its worker is told of an address that does not answer, and so never claims it.
    let (desk, authority) = (Desk::new(), Authority::new());
    let (address, tls) =
        (private_address(), |address: &str| authority.issue("s", &host_of(address)));
    let config =
        json!({"tls": tls(&address), "worker_url": format!("https://{}", private_address())});
    let mut server = Server::start(desk, address, &config.to_string(), &["--local"]);
    let id = securely(&server, &authority, "submit --model ppo -- true").succeeded().stdout;
    securely(&server, &authority, "backup saved").succeeded();
    server.kill();
    std::fs::remove_dir_all(server.path("data/store")).unwrap();
    server.stoker(&["restore", "saved"]).succeeded();
    server.write("stoker.yaml", "");
    server.restart();
    let job = server.job(id.trim());
    assert_eq!((&job["state"], reasons(&job)), (&json!("queued"), vec!["lost"]));
}

#[test]
fn a_damaged_store_is_reported_and_left_untouched() {
    let mut server = Server::local("", &[]);
    for n in 0..10 {
        server.finished(&server.submit(json!({"command": "true", "name": format!("marker-{n}")})));
    }
    server.process().signal(Signal::TERM);
    server.process().exit_code();
    let whole = std::fs::read(server.path("data/store/db")).unwrap();
    let overwritten = |at: usize, length: usize| {
        let mut bytes = whole.clone();
        bytes[at..][..length].iter_mut().for_each(|byte| *byte = !*byte);
        bytes
    };
    let latest =
        |name: &str| whole.windows(name.len()).rposition(|it| it == name.as_bytes()).unwrap();
    for damaged in [
        overwritten(0, 64),
        overwritten(latest("marker-4"), 1),
        overwritten(latest("marker-9"), 1),
        whole[..latest("marker-7")].to_vec(),
        Vec::new(),
    ] {
        server.write("data/store/db", damaged);
        let before = contents(&server.path("data/store"));
        run_with_input(&mut server.serve_command(), "")
            .exited(125)
            .saying("It has been left as it is");
        assert!(contents(&server.path("data/store")) == before);
    }
    server.write("data/store/db", whole);
    server.restart();
    assert_eq!(server.jobs().len(), 10);
}

#[test]
fn a_reload_takes_a_good_config_and_keeps_the_old_one_over_a_bad_one() {
    let mut server = Server::local("", &[]);
    let command = format!("echo before; {}; echo after", gate("go"));
    let mut run =
        server.start("run", &mut server.command(&["run", "--model", "ppo", "--", &command]));
    until("the job runs", || server.read("run.out") == "before\n");
    let knows = |server: &Server, model: &str| {
        server.post("/v1/validate", &format!("{{model: {model}, command: x}}")).0 == 200
    };

    for (config, expected) in [
        ("kinds: [", "stoker.yaml:1"),
        ("kinds: {new: {models: [new], pools: [nowhere]}}", "there is no pool `nowhere`"),
        ("projects: {default: {secrets: {A: {file: missing}}}}", "cannot read missing"),
        ("storage: {path: elsewhere}", "storage.path: has changed, which takes a restart"),
        ("pools: {ci-training: {node: {cpus: 1, memory: 1Gi}}}", "has no pool `ci-rl`, but job"),
    ] {
        server.write("stoker.yaml", config);
        server
            .stoker(&["reload"])
            .exited(123)
            .saying("the config is kept as it was")
            .saying(expected);
        assert!(knows(&server, "ppo"));
    }
    server.write("stoker.yaml", "kinds: {new: {models: [new], pools: [ci-rl]}}");
    server.process().signal(Signal::HUP);
    server.log_has("the config is reloaded");
    assert!(knows(&server, "new") && !knows(&server, "ppo"));

    server.write("go", "");
    assert_eq!((run.exit_code(), server.read("run.out")), (Some(0), "before\nafter\n".into()));
    assert_eq!(reasons(&server.jobs()[0]), ["completed"]);
}

#[test]
fn a_request_that_is_under_way_at_a_shutdown_is_answered() {
    let mut server = Server::local("", &[]);
    let mut client = half_a_submission(&server);
    server.process().signal(Signal::TERM);
    until("new requests are held", || !server.leads());
    let mut answer = String::new();
    client.write_all(JOB.as_bytes()).and_then(|()| client.read_to_string(&mut answer)).unwrap();
    assert_has(&answer, "201 Created");
    assert_eq!(server.process().exit_code(), Some(0));
    server.restart();
    assert_eq!(server.jobs().len(), 1);
}

#[test]
fn finished_jobs_go_with_their_files_and_keys_and_a_sweep_goes_whole() {
    let mut server = Server::local("storage: {retention: {jobs: 2s}}", &[]);
    let spec = json!({"command": "echo words; touch m", "outputs": "m", "key": "k"});
    let command = format!("echo $A; [ $A = 1 ] || {{ {}; }}", gate("go"));
    let sweep = server.submit(json!({"command": command, "matrix": {"A": [1, 2]}}));
    until("one job of the sweep has ended", || {
        server.job(&sweep).to_string().contains("succeeded")
    });
    let id = server.submit(spec.clone());
    until("the later job has gone", || server.job(&id)["code"] == "not_found");
    assert_eq!((server.jobs().len(), server.log(&sweep).matches("\n1\n").count()), (2, 1));
    assert_ne!(server.submit(spec), id);
    server.write("go", "");
    until("every job has gone", || server.jobs().is_empty());
    assert_eq!(contents(&server.path("data/objects")).len(), 0);

    until("no key is left", || {
        server.stoker(&["backup", "saved"]).succeeded();
        let (file, mut records) = (std::fs::File::open(server.path("saved")).unwrap(), Vec::new());
        flate2::read::GzDecoder::new(file).read_to_end(&mut records).unwrap();
        let records = String::from_utf8_lossy(&records);
        !["key/", "delivery/", "payload/", "sweep/", "job/", "id/"]
            .iter()
            .any(|it| records.contains(it))
    });
    server.restart();
    server.stoker_as(TOKEN, "run --model ppo -- true").succeeded();
}

#[test]
#[ignore = "needs the lab; run scripts/test faults"]
fn a_store_that_there_is_no_room_to_check_is_left_untouched() {
    let (desk, disk) = (Desk::new(), lab(&["disk", "no-room", "16"]));
    std::os::unix::fs::symlink(disk.trim(), desk.path("data")).unwrap();
    let mut server = Server::start(desk, private_address(), "", &["--local"]);
    server.finished(&server.submit(json!({"command": "true"})));
    server.kill();
    assert!(std::fs::write(server.path("data/filler"), vec![0; 16 << 20]).is_err());
    let before = contents(&server.path("data/store"));
    run_with_input(&mut server.serve_command(), "").exited(125).saying("has no room for one");
    assert!(contents(&server.path("data/store")) == before);
    std::fs::remove_file(server.path("data/filler")).unwrap();
    server.restart();
    assert_eq!(server.jobs().len(), 1);
}
