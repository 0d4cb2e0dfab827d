//! Sweeps, groups, fair share, preemption, estimates and the bill.

use serde_json::{Value, json};

use super::{files_in, text};
use crate::support::{Desk, Server, assert_has, gate, private_address, reasons, until};

const SWEEP: &str = r#"
name: search
model: ppo
workdir: code
matrix: {LR: [1, 3, nan, 2], TAG: ["a b;$HOME"]}
parallel: 2
rank: max score
outputs: m
command: |
  echo "$LR $TAG" | tee m
  echo "::progress {\"metrics\": {\"score\": $LR}}"
  [ $LR != 3 ]
"#;

/// One slot at a price of one a second.
pub(super) fn priced(settings: &str, rest: &str) -> Server {
    let node = "node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}";
    let config = format!(
        "pools: {{ci-rl: {{executor: local, slots: 1, {node}, price: {{hourly: 3600}}, \
         {settings}}}}}\n{rest}"
    );
    Server::start(Desk::new(), private_address(), &config, &[])
}

fn submit_as(server: &Server, project: &str, spec: Value) -> Vec<Value> {
    let (status, reply) = server.post(&format!("/v1/jobs?project={project}"), &spec.to_string());
    assert_eq!(status, 201, "{reply}");
    reply["jobs"].as_array().unwrap().clone()
}

#[test]
fn a_sweep_is_followed_as_one_ends_in_a_ranked_table_and_its_id_works_as_a_job_s() {
    let server = Server::local("", &[]);
    server.write("code/x", "");
    server.write("sweep.yaml", SWEEP);
    let ran = server.stoker(&["run", "sweep.yaml", "--key", "k"]).exited(1);
    assert_has(&ran.stdout, "[search LR=2 TAG=a b;$HOME] 2 a b;$HOME\n");
    let jobs = server.jobs();
    let id = text(&jobs[0], "sweep");
    let order = |table: &str| {
        let rows = table.lines().skip_while(|line| !line.starts_with("RANK")).skip(1);
        rows.map(|row| row.split_whitespace().step_by(2).take(2).collect::<Vec<_>>().join(":"))
            .collect::<Vec<_>>()
    };
    assert_has(
        &ran.stdout,
        &format!("Sweep {id} (search): 3 succeeded, 1 failed; ranked by max score"),
    );
    assert_eq!(order(&ran.stdout), ["1:2", "2:1", "3:3", "-:nan"]);
    assert_eq!(order(&server.stoker(&["show", id, "--rank", "min score"]).stdout)[0], "1:1");
    assert_eq!(server.read(&format!("stoker-outputs/{}/m", text(&jobs[0], "id"))), "2 a b;$HOME\n");
    assert_eq!(files_in(&server, "stoker-outputs").len(), 2, "only the best, and a .gitignore");

    assert_eq!(server.stoker(&["submit", "sweep.yaml", "--key", "k"]).stdout, format!("{id}\n"));
    assert_eq!(order(&server.stoker(&["wait", id]).exited(1).stdout).len(), 4);
    assert_eq!(server.stoker(&["outputs", id]).succeeded().stdout.lines().count(), 4);
    assert_eq!(server.stoker(&["metrics", id, "-o", "json"]).objects().len(), 4);
    assert_eq!(server.log(id).matches("==> ").count(), 4);
    assert_has(&server.stoker(&["explain", id]).stdout, "(search LR=3 ");
    let log = server.get(&format!("/v1/jobs/{id}/logs"));
    let (log, offset) = (log.as_str().unwrap(), log.as_str().unwrap().find("nan a b").unwrap() + 1);
    assert_eq!(server.get(&format!("/v1/jobs/{id}/logs?offset={offset}")), log[offset..]);

    let again = server.stoker(&["retry", id, "-o", "json"]).succeeded().objects();
    assert_eq!((again.len(), &again[0]["matrix"]["LR"]), (1, &json!("3")));
    assert_eq!(server.stoker(&["ps", "--sweep", id, "-o", "json"]).objects().len(), 4);
}

#[test]
fn a_sweep_keeps_to_its_limit_across_a_restart_and_is_cancelled_as_one() {
    let mut server = Server::local("", &["--slots", "8"]);
    let words = [
        "run",
        "--model",
        "ppo",
        "--matrix",
        "A=1,2,3",
        "--matrix",
        "B=x,y",
        "--parallel",
        "2",
        "--",
        &gate("go"),
    ];
    let mut run = server.start("run", &mut server.command(&words));
    let running =
        |server: &Server| server.jobs().iter().filter(|job| job["state"] == "running").count();
    until("two run", || running(&server) == 2);
    server.restart();
    assert_eq!(server.jobs()[0]["reason"], "parallel_limit");
    run.signal(rustix::process::Signal::INT);
    assert_eq!(run.exit_code(), Some(130));
    assert_has(&server.read("run.out"), "6 cancelled");
    assert_eq!(server.jobs().iter().filter(|job| job["started_at"].is_string()).count(), 2);
}

#[test]
fn a_500_job_sweep_does_not_hold_up_another_project_s_job() {
    let server = Server::local("", &["--slots", "1"]);
    let (values, command) =
        ((0..500).collect::<Vec<_>>(), format!("echo $STOKER_PROJECT >>order; {}", gate("go$N")));
    let sweep = submit_as(
        &server,
        "vision",
        json!({"model": "ppo", "matrix": {"N": values}, "command": command}),
    );
    let single =
        submit_as(&server, "speech", json!({"model": "ppo", "command": "echo speech >>order"}));
    server.write("go0", "");
    server.finished(text(&single[0], "id"));
    until("the sweep goes on", || server.read_so_far("order") == "vision\nspeech\nvision\n");
    server.stoker(&["cancel", text(&sweep[0], "sweep")]).succeeded();
    server.stoker(&["wait", text(&sweep[0], "sweep")]).exited(130);
}

#[test]
fn a_newer_job_supersedes_its_group() {
    let server = Server::local("", &[]);
    let old = server.submit(json!({"command": gate("go"), "group": "main"}));
    server.running(&old, 1);
    let new = server.submit(json!({"command": "true", "group": "main"}));
    assert_has(&server.stoker(&["wait", &old]).exited(130).stdout, &format!("superseded by {new}"));
    assert_eq!(reasons(&server.finished(&new)), ["completed"]);

    let newest = server.submit(json!({"command": gate("go"), "group": "main"}));
    server.stoker(&["retry", &old]).succeeded();
    server.write("go", "");
    assert_eq!(reasons(&server.finished(&newest)), ["completed"]);
}

#[test]
fn a_preempted_job_has_time_to_checkpoint_and_resumes_from_it() {
    let server = priced("preempt: true", "");
    let command = format!(
        r#"cat "$STOKER_CHECKPOINT_DIR/at" 2>/dev/null && exit
        trap '{}; echo resumed >"$STOKER_CHECKPOINT_DIR/at"; exit 0' TERM; echo ready; {}"#,
        gate("saved"),
        gate("never")
    );
    let low = server.submit(json!({"command": command, "priority": "low", "outputs": "saved"}));
    until("it is ready", || server.log(&low).contains("ready"));
    let urgent = server.submit(json!({"command": "true"}));
    assert_eq!(server.job(&urgent)["reason"], "making_room");
    server.write("saved", "");
    let job = server.finished(&low);
    assert_eq!(reasons(&job), ["preempted", "completed"]);
    assert_has(&server.log(&low), "resumed\n");
    assert!(job["attempts"][0]["outputs"].is_null() && job["attempts"][1]["outputs"]["files"] == 1);
    assert!(text(&server.job(&urgent), "finished_at") <= text(&job["attempts"][1], "placed_at"));
}

#[test]
fn a_dry_run_submits_nothing_and_goes_by_the_queue_and_by_past_runs() {
    let server = priced("", "");
    let dry_run = |format: &str| {
        server
            .stoker(&["submit", "--dry-run", "-o", format, "--model", "ppo", "--", "true"])
            .succeeded()
    };
    assert_has(&dry_run("text").stdout, "starts  now\ncost    EUR 3600.00 an hour");
    let past = server.finished(&server.submit(json!({"command": "true"})));
    let blocker = server.submit(json!({"name": "blocker", "command": gate("go"), "timeout": "2h"}));
    server.running(&blocker, 1);
    let waiting = server.submit(json!({"command": "true"}));

    let preview = dry_run("json").objects().remove(0);
    assert_eq!((text(&preview, "reason"), &preview["position"]), ("pool_full", &json!(2)));
    assert_eq!(preview["estimate"]["run_s"], past["times"]["run_s"]);
    let number = |path: &str| preview["estimate"].pointer(path).unwrap().as_f64().unwrap();
    assert!(
        (number("/cost/amount") - number("/start_s") - number("/run_s")).abs() < 1e-6,
        "{preview}"
    );
    assert_has(&server.stoker(&["explain", &waiting]).stdout, "at the latest");
    assert_eq!(server.jobs().len(), 3);
    server.write("go", "");
}

#[test]
fn the_bill_matches_the_jobs_survives_a_restart_and_holds_a_project_to_its_budget() {
    let mut server = priced("", "projects: {-a1: {monthly_budget: 0.001}, speech: }");
    let spec = json!({"model": "ppo", "setup": "true", "command": "true"});
    let jobs = ["-a1", "speech"]
        .map(|project| server.finished(text(&submit_as(&server, project, spec.clone())[0], "id")));
    server.restart();

    let lines = server
        .stoker(&["cost", "--by", "project,pool", "--since", "2020-01-01", "-o", "json"])
        .objects();
    assert_eq!(lines.len(), 2);
    for (line, job) in lines.iter().zip(&jobs) {
        let is_near =
            |a: &Value, b: &Value| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-6;
        assert!(is_near(&line["total_cost"], &job["cost"]["amount"]), "{line} {job}");
        assert!(is_near(&line["training_cost"], &job["times"]["run_s"]), "{line} {job}");
    }
    let csv = server.stoker(&["cost", "-o", "csv"]).stdout;
    assert!(csv.starts_with("day,project,pool,training_hours,training_cost,overhead_hours,"));
    assert_has(&csv, &format!("\n{},'-a1,ci-rl,", &text(&jobs[0], "finished_at")[..10]));
    assert_has(&server.stoker(&["cost", "--by", "pool"]).stdout, "POOL   TRAINING");
    server
        .stoker(&["cost", "--since", "last week"])
        .exited(123)
        .saying("write it like `2027-01-31`");

    server
        .stoker(&["submit", "--project=-a1", "--model", "ppo", "--", "true"])
        .exited(123)
        .saying("project -a1 has spent its `monthly_budget` of EUR 0.001");
}
