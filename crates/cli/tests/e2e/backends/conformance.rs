//! What a job can count on, whichever executor runs it.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{add_marks, serve, submit, until_none};
use crate::support::azure_batch::Batch;
use crate::support::lab::{Corner, lab, next_port};
use crate::support::slurm::Slurm;
use crate::support::tpu::Tpus;
use crate::support::{Desk, Server, assert_has, gate, is_alive, reasons, send, text, until};
use crate::training::inspect::use_a_shell;

trait Rig {
    /// Takes away the machine that a job runs on, and gives the reason that this is to be known by.
    fn lose_node(&mut self, server: &Server, node: &str) -> &'static str;

    /// All that exists for any attempt.
    fn leftovers(&self, server: &Server) -> Vec<String>;
}

/// They share one dispatcher, because starting a back end takes longer than any of them.
fn conform(mut server: Server, mut rig: impl Rig) {
    let parent = a_job_succeeds_with_its_log_progress_outputs_and_cost(&server);
    an_exit_code_is_the_job_s_own_and_its_place_can_be_kept_and_visited(&server, &parent);
    a_cancel_gives_the_job_its_grace(&server);
    a_timeout_ends_it(&server);
    a_lost_node_costs_none_of_its_retries(&server, &mut rig);
    it_is_adopted_after_a_restart_and_runs_once(&mut server);
    nothing_is_left_even_of_a_job_that_never_started(&server, &rig);
    a_failed_job_s_checkpoint_can_be_resumed_until_its_retention_has_passed(&mut server);
}

fn a_job_succeeds_with_its_log_progress_outputs_and_cost(server: &Server) -> String {
    server.write(
        "code/train.sh",
        r#"echo "$WORDS"; echo weights >model; test -d "$STOKER_CHECKPOINT_DIR""#,
    );
    let words = r#"it's "$(id)" `id` \ done"#;
    let progress = r#"echo '::progress {"step": 3, "total": 3, "metrics": {"reward": 200}}'"#;
    let id = server.submit(json!({
        "workdir": "code", "command": format!("sh train.sh && {progress}"), "env": {"WORDS": words},
        "gates": ["reward >= 195"], "outputs": ["model"],
    }));
    let job = server.finished(&id);
    assert_eq!(
        (reasons(&job), &job["progress"]["step"]),
        (vec!["completed"], &json!(3)),
        "{job:#}"
    );
    assert!(server.log(&id).starts_with(&format!("{words}\n")));
    assert_eq!(job["attempts"][0]["outputs"]["files"], 1);
    let is_priced = !server.get("/v1/pools")["pools"][0]["price"].is_null();
    assert_eq!(job["cost"]["amount"].as_f64() > Some(0.0), is_priced);
    id
}

fn an_exit_code_is_the_job_s_own_and_its_place_can_be_kept_and_visited(
    server: &Server,
    parent: &str,
) {
    let command = "echo no luck >&2; exit 3";
    let id = server.submit(
        json!({"workdir": "code", "needs": parent, "command": command, "keep_on_failure": "1h"}),
    );
    server.job_when(&id, "it is kept", |job| job["reason"] == "kept");
    assert_eq!(
        server.stoker(&["exec", &id, "--", "cat model; exit 5"]).exited(5).stdout,
        "weights\n"
    );
    use_a_shell(server, &id);
    server.stoker(&["cp", &format!("{id}:model"), "copy"]).succeeded();
    assert_eq!(server.read("copy"), "weights\n");
    server.stoker(&["cancel", &id]).succeeded();
    server.stoker(&["wait", &id]).exited(3);
    assert_eq!(reasons(&server.job(&id)), ["exit_code"]);
    assert!(server.log(&id).ends_with("\nno luck\n"));
}

fn a_cancel_gives_the_job_its_grace(server: &Server) {
    let id = submit(server, &format!("trap 'echo saved; exit' TERM; : >armed; {}", gate("never")));
    until("the job has set its trap", || server.path("armed").exists());
    server.stoker(&["cancel", &id]).succeeded();
    assert_eq!(reasons(&server.finished(&id)), ["cancelled"]);
    assert_has(&server.log(&id), "saved\n");
}

fn a_timeout_ends_it(server: &Server) {
    let id = server.submit(json!({"command": "sleep 170", "timeout": "1s"}));
    server.stoker(&["wait", &id]).exited(124);
    assert_eq!(reasons(&server.job(&id)), ["timeout"]);
}

fn a_lost_node_costs_none_of_its_retries(server: &Server, rig: &mut impl Rig) {
    let id = submit(server, "[ $STOKER_ATTEMPT = 2 ] || { echo $PPID >worker; exec sleep 170; }");
    server.pid_in("worker");
    let reason = rig.lose_node(server, text(&server.running(&id, 1)["attempts"][0]["node"]));
    assert_eq!(reasons(&server.finished(&id)), [reason, "completed"]);
}

fn it_is_adopted_after_a_restart_and_runs_once(server: &mut Server) {
    let (down, up) = (gate("down"), gate("up"));
    let id = submit(
        server,
        &format!("echo one | tee -a runs; {down}; echo two; : >seen; {up}; echo three"),
    );
    until("the job runs", || server.read_so_far("runs") == "one\n");
    server.kill();
    server.write("down", "");
    until("it has run on", || server.path("seen").exists());
    server.restart();
    until("the executor has looked round", || {
        let pool = &server.get("/v1/pools")["pools"][0];
        match text(&pool["executor"]) {
            "slurm" | "tpu" => pool["message"].is_null(),
            _ => pool["nodes"][0]["ready"] == true,
        }
    });
    server.write("up", "");
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
    assert_eq!((&*server.read("runs"), &*server.log(&id)), ("one\n", "one\ntwo\nthree\n"));
}

fn nothing_is_left_even_of_a_job_that_never_started(server: &Server, rig: &impl Rig) {
    let id = submit(server, "sleep 170");
    server.job_when(&id, "it is handed over", |job| job["state"] != "queued");
    server.stoker(&["cancel", &id]).succeeded();
    assert_eq!(server.finished(&id)["state"], "cancelled");
    until_none(|| rig.leftovers(server));
}

fn a_failed_job_s_checkpoint_can_be_resumed_until_its_retention_has_passed(server: &mut Server) {
    let mut config: Value = serde_json::from_str(&server.read("stoker.yaml")).unwrap();
    let shared = server.path("shared");
    match config["pools"].get_mut("far") {
        Some(pool) => pool["shared_dir"] = json!(shared),
        // Volumes and the data folder have tests of their own.
        None => return,
    }
    let mut restart = |server: &mut Server, retention: Value| {
        config["storage"]["retention"]["outputs"] = retention;
        server.write("stoker.yaml", config.to_string());
        server.restart();
    };
    restart(server, Value::Null);
    let id = submit(server, r#"echo w >"$STOKER_CHECKPOINT_DIR/last.pt"; exit 3"#);
    server.stoker(&["wait", &id]).exited(3);
    let folder = format!("shared/checkpoints/default/{id}");
    assert_eq!(server.read(&format!("{folder}/last.pt")), "w\n");
    let load = "cat $STOKER_CHECKPOINT_DIR/last.pt; echo x >$STOKER_CHECKPOINT_DIR/last.pt";
    let resumed = server.stoker(&["retry", &id, "--resume", "--", load]).succeeded().stdout;
    assert_eq!(reasons(&server.finished(resumed.trim())), ["completed"]);
    assert!(server.log(resumed.trim()).ends_with("checkpoint\nw\n"));
    assert_eq!(server.read(&format!("{folder}/last.pt")), "w\n");
    restart(server, json!("1s"));
    until("the checkpoint has gone", || !server.path(&folder).exists());
}

struct ThisMachine;

impl Rig for ThisMachine {
    fn lose_node(&mut self, server: &Server, _: &str) -> &'static str {
        send(server.pid_in("worker"), Signal::KILL);
        "worker_failed"
    }

    fn leftovers(&self, server: &Server) -> Vec<String> {
        assert!(!is_alive(server.pid_in("worker")));
        let folders = std::fs::read_dir(server.path("data/attempts")).unwrap();
        folders.map(|it| format!("{it:?}")).collect()
    }
}

#[test]
fn local() {
    let (desk, mut config) = (Desk::new(), json!({}));
    add_marks(&mut config, &desk);
    let address = crate::support::private_address();
    conform(Server::start(desk, address, &config.to_string(), &["--local"]), ThisMachine);
}

impl Rig for Corner {
    fn lose_node(&mut self, _: &Server, node: &str) -> &'static str {
        lab(&["node-down", node.trim_start_matches("node-")]);
        self.kubectl(&format!("delete node {node}"));
        self.node("ci-rl", 2);
        "node_lost"
    }

    fn leftovers(&self, _: &Server) -> Vec<String> {
        let said = self.kubectl("get pods,secrets --selector stoker/job --output name");
        said.lines().map(str::to_owned).collect()
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn kubernetes() {
    let (mut corner, desk, mut marks) = (Corner::new(), Desk::new(), json!({}));
    corner.node("ci-rl", 2);
    add_marks(&mut marks, &desk);
    let server = corner.serve_at(desk, next_port(), |config: &mut Value| {
        config.as_object_mut().unwrap().append(marks.as_object_mut().unwrap());
    });
    conform(server, corner);
}

impl Rig for Slurm {
    fn lose_node(&mut self, _: &Server, _: &str) -> &'static str {
        self.cut_power();
        self.boot();
        "node_lost"
    }

    fn leftovers(&self, _: &Server) -> Vec<String> {
        self.leftovers()
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn slurm() {
    let (slurm, desk) = (Slurm::start(), Desk::new());
    slurm.equip(&desk);
    conform(serve(desk, slurm.pool("apptainer")), slurm);
}

impl Rig for Batch {
    fn lose_node(&mut self, _: &Server, node: &str) -> &'static str {
        self.preempt(node);
        "reclaimed"
    }

    fn leftovers(&self, _: &Server) -> Vec<String> {
        assert_eq!(self.account().clashes, 0);
        self.leftovers()
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn azure_batch() {
    let batch = Batch::start();
    conform(serve(Desk::new(), batch.pool()), batch);
}

impl Rig for Tpus {
    fn lose_node(&mut self, _: &Server, _: &str) -> &'static str {
        self.preempt_all();
        "reclaimed"
    }

    fn leftovers(&self, _: &Server) -> Vec<String> {
        assert_eq!(self.project().most_nodes, 1);
        self.leftovers()
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn tpu() {
    let tpus = Tpus::start();
    conform(serve(Desk::new(), tpus.pool()), tpus);
}
