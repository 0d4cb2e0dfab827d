//! What survives the death of the dispatcher, and of a worker.

use std::collections::BTreeSet;
use std::sync::mpsc;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    Server, TOKEN, assert_has, block_on, gate, is_alive, reasons, run_with_input, send, until,
};

#[test]
fn every_acknowledged_job_survives_kill_9_and_runs_once() {
    let mut server = Server::local("", &["--slots", "4"]);
    let mut acknowledged = BTreeSet::new();
    for round in 0..3 {
        let request = server
            .request(Method::POST, "/v1/jobs")
            .bearer_auth(TOKEN)
            .body("{model: ppo, command: echo $STOKER_JOB_ID >>runs}");
        let (sender, ids) = mpsc::channel();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let (request, sender) = (request.try_clone().unwrap(), sender.clone());
                scope.spawn(move || {
                    let submit = || {
                        block_on(async {
                            request
                                .try_clone()?
                                .send()
                                .await
                                .ok()?
                                .json::<serde_json::Value>()
                                .await
                                .ok()
                        })
                    };
                    for body in std::iter::from_fn(submit).take(200) {
                        sender.send(body["jobs"][0]["id"].as_str().unwrap().to_owned()).unwrap();
                    }
                });
            }
            acknowledged.extend(ids.iter().take(20 + round * 7));
            server.kill();
        });
        acknowledged.extend(ids.try_iter());
        server.restart();
    }

    until("every job has finished", || {
        server.get("/v1/jobs?state=queued,starting,running")["jobs"] == json!([])
    });
    let jobs = server.jobs();
    assert!(jobs.iter().all(|job| reasons(job) == ["completed"]));
    let known: BTreeSet<_> =
        jobs.iter().map(|job| job["id"].as_str().unwrap().to_owned()).collect();
    assert!(known.is_superset(&acknowledged));
    let mut runs: Vec<_> = server.read("runs").lines().map(str::to_owned).collect();
    runs.sort();
    assert_eq!(runs, Vec::from_iter(known));
    until("no attempt's folder is left", || {
        std::fs::read_dir(server.path("data/attempts")).unwrap().count() == 0
    });
}

#[test]
fn a_running_job_is_adopted_with_its_whole_log_and_a_follower_misses_nothing() {
    let mut server = Server::local("", &[]);
    // The first part is several segments and a tail; the second is written while nobody listens.
    let command = format!(
        "echo run >>runs; seq 1 900000; {}; seq 900001 1000000; touch wrote; {}; echo end",
        gate("down"),
        gate("up")
    );
    let mut run =
        server.start("run", &mut server.command(&["run", "--model", "ppo", "--", &command]));
    until("the first part has arrived", || server.read("run.out").ends_with("\n900000\n"));
    server.kill();
    server.write("down", "");
    until("the job has gone on", || server.path("wrote").exists());
    server.restart();
    server.write("up", "");

    assert_eq!(run.exit_code(), Some(0));
    let expected: String =
        (1..=1_000_000).map(|n| format!("{n}\n")).chain(["end\n".to_owned()]).collect();
    let job = server.jobs().remove(0);
    assert!(
        server.read("run.out") == expected && server.log(job["id"].as_str().unwrap()) == expected
    );
    assert_eq!((reasons(&job), server.read("runs").as_str()), (vec!["completed"], "run\n"));
}

#[test]
fn a_result_outlives_both_the_dispatcher_and_the_worker() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": format!("echo $PPID >>worker; {}; echo last words; exit 7", gate("down"))}));
    let worker = server.pid_in("worker");
    server.kill();
    server.write("down", "");
    until("the worker has the result on disk", || {
        server.read_so_far(&format!("data/attempts/{id}-1/result")).ends_with('}')
    });
    send(worker, Signal::KILL);
    server.restart();
    assert_eq!(
        (&server.finished(&id)["exit_code"], server.log(&id).as_str()),
        (&json!(7), "last words\n")
    );
    assert_eq!(server.read("worker").lines().count(), 1);
}

#[test]
fn an_adopted_job_can_be_cancelled_after_a_graceful_stop() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": "echo $$ >pid; exec sleep 170"}));
    let job = server.pid_in("pid");
    server.process().signal(Signal::TERM);
    assert_eq!((server.process().exit_code(), is_alive(job)), (Some(0), true));
    server.restart();
    server.stoker(&["cancel", &id]).succeeded();
    assert_eq!((&server.finished(&id)["state"], is_alive(job)), (&json!("cancelled"), false));
}

/// The second attempt fails if the first one's process, which hides its environment, is still
/// there.
const NEVER_TWO: &str = "if [ $STOKER_ATTEMPT = 1 ]; then echo first; echo $PPID >worker; echo $$ \
                         >pid; exec env -i sleep 170; fi; ! grep -qv ') Z ' /proc/$(cat pid)/stat \
                         2>/dev/null";

#[test]
fn a_killed_worker_s_job_is_ended_and_retried_at_no_cost_to_the_job() {
    let server = Server::local("", &[]);
    let id = server.submit(json!({"command": NEVER_TWO}));
    server.pid_in("pid");
    until("the log has begun", || !server.log(&id).is_empty());
    send(server.pid_in("worker"), Signal::KILL);
    assert_eq!(
        (reasons(&server.finished(&id)), server.log(&id).as_str()),
        (vec!["worker_failed", "completed"], "first\n")
    );
}

#[test]
fn f13_a_frozen_worker_loses_its_attempt_when_the_lease_has_passed() {
    let server = Server::local("attempts: {lease: 3s, grace: 0s}", &[]);
    let id = server.submit(json!({"command": NEVER_TWO}));
    server.pid_in("pid");
    until("the worker has noted its job's process", || !server.log(&id).is_empty());
    send(server.pid_in("worker"), Signal::STOP);
    assert_eq!(reasons(&server.finished(&id)), ["lease_expired", "completed"]);
}

#[test]
fn a_worker_that_cannot_renew_stops_its_job_by_itself() {
    let mut server = Server::local("attempts: {lease: 3s}", &[]);
    let id = server.submit(json!({"command": NEVER_TWO}));
    let job = server.pid_in("pid");
    server.kill();
    until("the job has been stopped", || !is_alive(job));
    server.restart();
    assert_eq!(reasons(&server.finished(&id)), ["lease_expired", "completed"]);
}

#[test]
fn keys_outlive_a_restart_and_a_change_of_config() {
    let mut server = Server::local("", &[]);
    let spec = json!({"command": "true", "key": "nightly"});
    let id = server.submit(spec.clone());
    server.finished(&id);
    server.write("stoker.yaml", "kinds: {other: {pools: [ci-rl]}}");
    server.restart();
    assert_eq!(server.submit(spec), id);
}

#[test]
fn a_config_that_would_strand_jobs_or_data_is_refused() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": gate("go")}));
    server.running(&id, 1);
    server.kill();
    server.write("other-key", "ab".repeat(32));
    for (config, expected) in [
        (
            "encryption_key: {file: other-key}",
            "stoker.yaml:1: encryption_key: is not the key that this data folder was written with",
        ),
        (
            "pools: {ci-training: {node: {cpus: 1, memory: 1Gi}}}",
            "stoker.yaml:1: pools: has no pool `ci-rl`, but job",
        ),
    ] {
        server.write("stoker.yaml", config);
        assert_has(&run_with_input(&mut server.serve_command(), "").exited(123).stderr, expected);
    }
    server.write("stoker.yaml", "");
    server.restart();
    server.write("go", "");
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
}
