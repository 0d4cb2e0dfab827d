//! Two dispatchers on a real NATS cluster, with local jobs.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::tls::securely;
use super::{JOB, contents, half_a_submission, token};
use crate::support::certificates::Authority;
use crate::support::nats::{Nats, states};
use crate::support::{
    Desk, Server, TOKEN, assert_has, eventually, gate, private_address, reasons, run_with_input,
    serve_fake, until,
};

use crate::training::searches::{search, when_the_third_runs};

const STREAM: &str = "STOKER_COMMITS";

/// What the dispatchers share.
struct Site {
    desk: Desk,
    nats: Nats,
    addresses: [String; 2],
    config: Value,
}

impl Site {
    fn new(nats: Nats) -> Self {
        let (desk, addresses) = (Desk::new(), [(); 2].map(|()| private_address()));
        desk.write("key", "ab".repeat(32));
        let config = json!({
            "failover": {"stream_replicas": nats.url.split(',').count(), "snapshot_every": 20},
            "nats": {"url": nats.url},
            "storage": {"path": desk.path("objects")},
            "encryption_key": {"file": desk.path("key")},
            "worker_url": addresses.clone().map(|it| format!("http://{it}")).join(","),
            "attempts": {"lease": "90s"},
            "local": {"trust_projects": true},
        });
        Self { desk, nats, addresses, config }
    }

    fn serve(&self, index: usize) -> Server {
        Server::start(
            Desk::new(),
            self.addresses[index].clone(),
            &self.config.to_string(),
            &["--local"],
        )
    }

    /// The leader, and a standby.
    fn pair(&self) -> (Server, Server) {
        let leader = self.serve(0);
        leader.log_has("taking jobs from NATS");
        let standby = self.serve(1);
        standby.log_has("standing by for the leader");
        (leader, standby)
    }

    fn file(&self, name: &str) -> String {
        self.desk.path(name).display().to_string()
    }

    fn snapshots(&self) -> Vec<PathBuf> {
        contents(&self.desk.path("objects/snapshots")).into_keys().collect()
    }
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_standby_takes_over_from_a_killed_leader_and_training_carries_on() {
    let site = Site::new(Nats::cluster());
    let (mut leader, standby) = site.pair();
    let member = token(&standby, "ci --project default");
    let command = format!(
        "echo run >>{}; echo before; {}; echo after",
        site.file("runs"),
        gate(&site.file("go"))
    );
    let mut run = leader.command(&["run", "--name", "long", "--model", "ppo", "--", &command]);
    run.env("STOKER_URL", site.config["worker_url"].as_str().unwrap());
    let mut run = site.desk.start("run", &mut run);
    until("the job runs", || site.desk.read("run.out") == "before\n");
    assert_has(standby.get("/metrics").as_str().unwrap(), "stoker_leader 0");

    leader.kill();
    site.nats.publish(
        "stoker.submit.default",
        json!({"model": "ppo", "name": "meanwhile", "command": "true"}),
    );
    until("the standby leads", || standby.leads());
    site.desk.write("go", "");
    assert_eq!((run.exit_code(), site.desk.read("run.out")), (Some(0), "before\nafter\n".into()));
    assert_has(standby.get("/metrics").as_str().unwrap(), "stoker_leader 1");
    for name in ["long", "meanwhile"] {
        assert_eq!(
            states(&site.nats.history(name)),
            ["queued", "starting", "running", "succeeded"]
        );
    }
    assert_eq!(site.desk.read("runs"), "run\n");

    leader.restart();
    assert_eq!(leader.stoker_as(&member, "ps -o json").succeeded().objects().len(), 2);
    assert!(!leader.leads() && site.nats.info("STOKER_REQUESTS").unwrap().config.num_replicas == 3);
}

/// The stream's leader proposes a message that it cannot store yet, and refuses the repeat.
#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_leader_that_has_no_rival_outlasts_a_stall_of_the_stream_s_followers() {
    let mut site = Site::new(Nats::cluster());
    let mut first = site.serve(0);
    first.log_has("taking jobs from NATS");
    first.process().signal(Signal::TERM);
    first.process().exit_code();
    let awake = site.nats.leader_of(STREAM);
    site.config["nats"]["url"] = site.nats.url.split(',').nth(awake).into();
    let leader = site.serve(0);
    leader.log_has("taking jobs from NATS");

    site.nats.signal_all_but(awake, Signal::STOP);
    until("a repeat has had its answer", || leader.read("serve.err").matches("WARN").count() >= 2);
    site.nats.signal_all_but(awake, Signal::CONT);
    leader.finished(&leader.submit(json!({"command": "true"})));
    let log = leader.read("serve.err");
    assert_eq!(log.matches("this dispatcher leads").count(), 1, "{log}");
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_paused_leader_commits_nothing_when_it_wakes() {
    let site = Site::new(Nats::cluster());
    let (mut leader, standby) = site.pair();
    let spec =
        json!({"model": "ppo", "key": "k", "command": format!("echo run >>{}", site.file("runs"))});
    // This request is past every check of the lead but the stream's own.
    let mut inside = half_a_submission(&leader);
    leader.process().signal(Signal::STOP);
    site.desk.write("job.json", spec.to_string());
    let mut waiting =
        site.desk.start("late", &mut leader.command(&["submit", &site.file("job.json")]));
    until("the standby leads", || standby.leads());
    // Not sooner, because a signal takes a moment to stop every thread.
    inside.write_all(JOB.as_bytes()).unwrap();
    let id = standby.submit(spec);
    standby.finished(&id);

    leader.process().signal(Signal::CONT);
    assert_eq!((waiting.exit_code(), site.desk.read("late.out").trim()), (Some(0), &*id));
    leader.log_has("another dispatcher has taken the lead");
    assert_has(&std::io::read_to_string(inside).unwrap(), "503 Service Unavailable");
    assert_eq!((leader.jobs().len(), site.desk.read("runs")), (1, "run\n".into()));
    assert!(standby.leads() && !leader.read("serve.err").contains(&format!("job={id}")));
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_folder_that_is_lost_or_damaged_is_rebuilt_from_a_snapshot_and_the_stream() {
    let site = Site::new(Nats::start());
    let (mut first, mut second) = site.pair();
    // One commit of several messages, and a stray message among the rest.
    let env = json!({"A": "a".repeat(120_000), "B": "b".repeat(120_000), "C": "c".repeat(120_000)});
    let large = json!({"command": "true", "key": "large", "env": env, "matrix": {"N": (0..200).collect::<Vec<_>>()}, "model": "mlp"});
    first.stoker(&["pools", "pause", "ci-training"]).succeeded();
    let sweep = second.submit(large.clone());
    site.nats.publish("_STOKER.commits", "{}");
    until("the stream has been trimmed", || {
        first.finished(&first.submit(json!({"command": "true"})));
        site.nats.info(STREAM).unwrap().state.first_sequence > 1 && site.snapshots().len() == 1
    });
    let records = |server: &Server| {
        let mut jobs = server.jobs();
        // A queued job's grow with the clock.
        jobs.iter_mut().for_each(|job| job["times"] = Value::Null);
        jobs
    };
    let jobs = records(&first);

    second.kill();
    std::fs::remove_dir_all(second.path("data")).unwrap();
    second.restart();
    second.log_has("rebuilt the store from a snapshot");
    first.process().signal(Signal::TERM);
    assert_eq!(first.process().exit_code(), Some(0));
    assert!(records(&second) == jobs && second.leads());

    second.kill();
    first.write("data/store/db", "noise");
    first.restart();
    assert!(records(&first) == jobs);
    assert_eq!(first.submit(large), sweep);
    assert_has(&first.read("serve.err"), "rebuilding it from the stream, and keeping it as");
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_lone_dispatcher_s_folder_starts_the_stream_and_no_history_is_ever_overwritten() {
    let mut site = Site::new(Nats::start());
    let failover = site.config.as_object_mut().unwrap().remove("failover").unwrap();
    let (mut old, mut stranger) = (site.serve(0), {
        let config = json!({"encryption_key": site.config["encryption_key"]}).to_string();
        Server::start(Desk::new(), site.addresses[1].clone(), &config, &["--local"])
    });
    let id = old.submit(json!({"command": gate(&site.file("go"))}));
    old.running(&id, 1);
    site.config["failover"] = failover;
    for server in [&mut old, &mut stranger] {
        server.kill();
        server.write("stoker.yaml", site.config.to_string());
    }
    old.restart();
    site.desk.write("go", "");
    assert_eq!(reasons(&old.finished(&id)), ["completed"]);
    run_with_input(&mut stranger.serve_command(), "")
        .exited(125)
        .saying("have different histories");
    std::fs::remove_dir_all(stranger.path("data")).unwrap();
    site.desk.write("key", "cd".repeat(32));
    run_with_input(&mut stranger.serve_command(), "")
        .exited(123)
        .saying("written with another key");
    site.desk.write("key", "ab".repeat(32));

    // With the stream lost, an empty folder waits for one that has the jobs.
    old.kill();
    site.nats.delete(STREAM);
    stranger.restart();
    stranger.log_has("storage has more than this data folder");
    old.restart();
    until("the stream is back", || stranger.job(&id)["state"] == "succeeded");
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_backup_goes_into_an_empty_stream_and_what_came_after_it_is_kept_aside() {
    let site = Site::new(Nats::start());
    let (mut leader, mut standby) = site.pair();
    let before = leader.finished(&leader.submit(json!({"command": "true"})));
    standby.stoker(&["backup", &site.file("saved")]).succeeded();
    leader.finished(&leader.submit(json!({"command": "true"})));
    [&mut leader, &mut standby].into_iter().for_each(Server::kill);
    let restore = format!("restore {} --config stoker.yaml", site.file("saved"));
    leader.stoker_as(TOKEN, &restore).exited(125).saying("the stream of commits is in use");
    site.nats.delete(STREAM);
    leader.stoker_as(TOKEN, &restore).succeeded();
    leader.restart();
    assert_eq!(leader.jobs(), [before]);
    assert!(
        contents(&leader.path("data"))
            .keys()
            .any(|it| it.display().to_string().ends_with("astray.backup"))
    );
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_standby_passes_requests_on_over_tls_whatever_name_the_leader_s_certificate_has() {
    let (mut site, authority) = (Site::new(Nats::start()), Authority::new());
    site.config["worker_url"] = format!("https://{}", site.addresses[1]).into();
    site.config["tls"] = authority.issue("leader", "DNS:stoker.test");
    let leader = site.serve(0);
    leader.log_has("taking jobs from NATS");
    site.config["tls"] =
        authority.issue("standby", &crate::support::certificates::host_of(&site.addresses[1]));
    let standby = site.serve(1);
    standby.write("code/in", "hello\n");
    let ran = securely(
        &standby,
        &authority,
        "run --model ppo --workdir code --outputs in --download out -- cat in",
    );
    assert_has(&ran.succeeded().stdout, "hello\n");
    assert_eq!(standby.read("out/in"), "hello\n");
    let id = securely(&standby, &authority, "submit --model ppo --keep-on-failure 1m -- false");
    let exec = format!("exec {} -- echo inside", id.succeeded().stdout.trim());
    until("a visit is passed on", || securely(&standby, &authority, &exec).stdout == "inside\n");
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_lost_stream_is_started_anew_from_the_folder_that_has_the_most() {
    let mut site = Site::new(Nats::start());
    site.config["failover"]["snapshot_every"] = 10_000.into();
    let (mut leader, mut stale) = site.pair();
    until("there is a first snapshot", || site.snapshots().len() == 1);
    stale.process().signal(Signal::STOP);
    let job = leader.finished(&leader.submit(json!({"command": "true"})));
    leader.process().signal(Signal::STOP);
    site.nats.delete(STREAM);
    stale.process().signal(Signal::CONT);
    until("the stale one has found it gone", || site.nats.info(STREAM).is_some());
    leader.process().signal(Signal::CONT);
    until("the leader leads again", || {
        leader.read("serve.err").matches("this dispatcher leads").count() == 2
    });
    assert_eq!(stale.jobs(), [job]);
}

#[test]
fn a_submission_waits_out_a_handover_from_its_first_request_on() {
    let refusal = |status: u16, code: &str| {
        let problem =
            json!({"type": "", "title": "", "status": status, "code": code, "detail": code});
        (axum::http::StatusCode::from_u16(status).unwrap(), axum::Json(problem))
    };
    for words in ["submit", "run --dry-run"] {
        let is_over = Arc::new(AtomicBool::new(false));
        let answer = async move || match is_over.swap(true, Ordering::Relaxed) {
            false => refusal(503, "unavailable"),
            true => refusal(402, "over_budget"),
        };
        let ((url, _fake), desk) = (serve_fake(axum::Router::new().fallback(answer)), Desk::new());
        let mut command = desk.command(&Vec::from_iter(words.split(' ')));
        command
            .args(["--model", "ppo", "--", "true"])
            .env("STOKER_URL", url)
            .env("STOKER_TOKEN", TOKEN);
        run_with_input(&mut command, "").saying("over_budget");
    }
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_standby_takes_gitlab_s_jobs_with_the_token_that_the_leader_renewed() {
    let (mut site, gitlab) = (Site::new(Nats::start()), crate::support::gitlab::Gitlab::start());
    site.config["gitlab"] = gitlab.settings(&["rl"]);
    gitlab.make_due("glrt-rl");
    let (mut leader, _standby) = site.pair();
    leader.log_has("the runner's token is renewed");
    leader.process().signal(Signal::TERM);
    leader.process().exit_code();
    gitlab.run(json!({"script": ["true"]})).succeeded();
    assert_eq!(gitlab.site().reset_tokens.len(), 1);
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn a_search_from_nats_is_pruned_by_a_standby_on_what_the_last_leader_saw() {
    let site = Site::new(Nats::start());
    let (mut leader, standby) = site.pair();
    site.nats.publish("stoker.submit.default", search(&site.file("go")));
    let id =
        eventually("it is accepted", || Some(leader.jobs().pop()?["sweep"].as_str()?.to_owned()));
    when_the_third_runs(&leader, &id);
    leader.kill();
    until("the standby leads", || standby.leads());
    site.desk.write("go", "");
    assert_has(&standby.stoker(&["wait", &id]).succeeded().stdout, "3 succeeded, 1 pruned");
    until("NATS has heard", || {
        site.nats.stored("STOKER_EVENTS").iter().any(|it| it.1["reason"] == "pruned")
    });
}
