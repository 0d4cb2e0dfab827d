//! `exec`, `cp`, `stack` and `keep_on_failure`.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{files_in, text};
use crate::support::lab::{Corner, ddp_job};
use crate::support::{
    Ran, Server, TOKEN, TRUSTING, assert_has, block_on, eventually, gate, in_repository, is_alive,
    reasons, run_with_input, until,
};

/// A worker then renews more often, and so hears of its first visitor sooner.
const QUICK: &str = "attempts: {lease: 15s}\n";
const HUNG: &str = "
import os, threading
def wait_for_batch():
    print('stuck', os.getpid())
    threading.Event().wait()
def train():
    wait_for_batch()
train()";

fn idle(server: &Server, mut spec: Value) -> String {
    server.write("code/hung.py", HUNG);
    let go = gate(&server.path("go").display().to_string());
    spec.as_object_mut().unwrap().entry("command").or_insert(go.into());
    spec["workdir"] = "code".into();
    let id = server.submit(spec);
    server.running(&id, 1);
    id
}

fn exec(server: &Server, id: &str, script: &str) -> Ran {
    server.stoker(&["exec", id, "--", script])
}

/// Types, resizes the window and interrupts a command, as someone at a terminal would.
pub(crate) fn use_a_shell(server: &Server, id: &str) {
    let (stoker, mut python) = (server.command(&["exec", id]), Command::new("python3"));
    python.arg(in_repository("crates/cli/tests/e2e/support/terminal.py"));
    python.arg(stoker.get_program()).args(stoker.get_args());
    python.envs(stoker.get_envs().filter_map(|(name, it)| Some((name, it?)))).env("TERM", "vt220");
    let script = json!([
        ["", "echo \"in $STOKER_JOB_ID on $TERM\" $(stty size)\n"],
        [format!("in {id} on vt220 30 100"), [40, 120]],
        [
            "",
            "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; sh -c 'echo $((6 * 7))s; exec sleep 170'\n"
        ],
        ["42s", "\u{3}"],
        ["^C", "exit $((6 + 1))\n"],
    ]);
    let script = stoker_common::joined(script.as_array().unwrap(), "\n");
    run_with_input(&mut python, &script).exited(7);
}

#[test]
fn a_command_runs_as_the_job_does_with_its_own_streams_and_exit_code() {
    let server = Server::local(QUICK, &[]);
    let id = idle(&server, json!({"env": {"WORDS": "it's $(id)"}}));
    let ran = exec(&server, &id, "echo $WORDS; ls; env | grep STOKER_WORKER; echo no >&2; exit 3");
    assert_eq!((&*ran.stdout, &*ran.stderr, ran.code), ("it's $(id)\nhung.py\n", "no\n", Some(3)));
    assert_eq!(server.stoker(&["exec", &id, "--", "echo", "$WORDS;"]).stdout, "$WORDS;\n");
    server.stoker(&["exec", &id, "--", "nvtop"]).exited(127).saying("cannot run `nvtop`");
    exec(&server, &id, "kill 0").exited(143);

    // More than any buffer on the way holds, in both directions at once.
    let lines: String = (0..600_000).map(|n| format!("{n}\n")).collect();
    server.write("lines", &lines);
    let mut cat = server.command(&["exec", &id, "--", "cat"]);
    let echoed = cat.stdin(std::fs::File::open(server.path("lines")).unwrap()).output().unwrap();
    assert!(echoed.stdout == lines.as_bytes());
    assert_eq!(
        run_with_input(&mut server.command(&["exec", &id]), "echo $((1 + 1))").stdout,
        "2\n"
    );
    use_a_shell(&server, &id);

    server.write("go", "");
    assert_eq!((reasons(&server.finished(&id)), &*server.log(&id)), (vec!["completed"], ""));
    exec(&server, &id, "echo x").exited(123).saying("has ended");
}

#[test]
fn nothing_that_a_visitor_starts_outlasts_its_connection_or_holds_the_job_up() {
    let mut server = Server::local("attempts: {lease: 20s, grace: 170s}", &[]);
    let id = idle(&server, json!({}));
    let visit = |server: &Server, name: &str| {
        let file = server.path(name).display().to_string();
        let script = format!(
            "trap '' TERM HUP; (setsid sh -c 'echo $$ >{file}; exec sleep 170' &); sleep 170"
        );
        let mut command = server.command(&["exec", &id, "--", &script]);
        (server.start("exec", &mut command), server.pid_in(name))
    };
    let (client, daemon) = visit(&server, "killed");
    client.signal(Signal::KILL);
    until("the daemon has gone with its client", || !is_alive(daemon));

    // Its own writes are blocked by then, because nothing reads them.
    let mut flood = server.command(&["exec", &id, "--", "yes"]);
    let mut flood = flood.stdout(std::process::Stdio::piped()).spawn().unwrap();
    until("the pipe is full", || {
        rustix::io::ioctl_fionread(flood.stdout.as_ref().unwrap()).unwrap() > 60_000
    });
    crate::support::send(flood.id(), Signal::TERM);
    until("it has left", || !is_alive(flood.id()));
    assert_eq!(flood.wait().unwrap().code(), Some(130));

    let (mut client, daemon) = visit(&server, "restarted");
    server.restart();
    assert_eq!(client.exit_code(), Some(125));
    until("the daemon has gone with the dispatcher", || !is_alive(daemon));

    let (mut client, daemon) = visit(&server, "ended");
    server.write("go", "");
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
    assert_eq!(client.exit_code(), Some(125));
    assert_has(&server.read("exec.err"), &format!("lost touch with job {id}"));
    until("the daemon has gone with the job", || !is_alive(daemon));
}

#[test]
fn a_file_or_a_folder_is_copied_as_cp_would_name_it() {
    let server = Server::local(QUICK, &[]);
    let id = idle(&server, json!({}));
    let make = "mkdir -p runs/a; head -c 3000000 /dev/urandom >runs/a/big; ln -s a/big runs/last; mkfifo runs/pipe
                echo 9 >$STOKER_CHECKPOINT_DIR/last.pt; cksum <runs/a/big";
    let sum = exec(&server, &id, make).succeeded().stdout;
    let cp = |path: &str, to| server.stoker(&["cp", &format!("{id}:{path}"), to]);
    cp("runs", "to/").succeeded().saying("pipe is not a plain file, and is left out");
    cp("hung.py", "to").succeeded();
    cp("$STOKER_CHECKPOINT_DIR/last.pt", "to/named.pt").succeeded();
    cp("model.pt", "to/named.pt").exited(123).saying("model.pt: No such file");
    cp("runs/pipe", "to").exited(123).saying("is not a plain file or folder");
    server.stoker(&["cp", "hung.py", &format!("{id}:x")]).exited(123).saying("like `ID:model.pt`");
    assert_eq!(files_in(&server, "to"), ["hung.py", "named.pt", "runs/a/big", "runs/last"]);
    let mut cksum = Command::new("cksum");
    let own =
        cksum.stdin(std::fs::File::open(server.path("to/runs/last")).unwrap()).output().unwrap();
    assert_eq!((own.stdout, &*server.read("to/named.pt")), (sum.into_bytes(), "9\n"));
}

#[test]
fn a_hung_job_shows_its_stack_and_its_silence_and_logs_the_stack_when_it_is_stopped() {
    let server = Server::local(QUICK, &[]);
    let command = "python3 hung.py --token=private & python3 hung.py; wait";
    let id = idle(&server, json!({"command": command, "stall_timeout": "10m"}));
    until("both are stuck", || server.log(&id).matches("stuck").count() == 2);
    let place =
        "    hung.py:8 in <module>\n    hung.py:7 in train\n    hung.py:5 in wait_for_batch\n";
    let stack = eventually("both wait", || {
        Some(server.stoker(&["stack", &id]).succeeded().stdout)
            .filter(|it| it.starts_with("Processes "))
    });
    assert_has(&stack, &format!("  Thread MainThread, waiting\n{place}"));
    assert!(!stack.contains("private"));
    until("its silence is known", || {
        let said = server.stoker(&["explain", &id]).stdout;
        said.contains("silent   for ")
            && said.contains("stopped  in 29m")
            && said.contains("as stalled")
    });
    server.stoker(&["cancel", &id]).succeeded();

    for nodes in [Value::Null, json!(2)] {
        let command = "echo '::progress {\"step\": 1}'; python3 hung.py";
        let id = idle(&server, json!({"command": command, "stall_timeout": "2s", "nodes": nodes}));
        assert_eq!(reasons(&server.finished(&id)), ["stalled"]);
        let log = server.log(&id);
        let stacks = log.matches("hung.py:5 in wait_for_batch").count();
        assert_eq!(stacks as u64, nodes.as_u64().unwrap_or(1), "{log}");
    }
}

#[test]
fn a_failed_job_is_kept_with_its_files_and_then_ends_as_it_would_have() {
    let server = Server::local(QUICK, &[]);
    let command = "echo $PPID >worker; echo half >model; echo core >dump; exit 3";
    let id =
        idle(&server, json!({"command": command, "outputs": "model", "keep_on_failure": "1h"}));
    let job = server.job_when(&id, "it is kept", |job| job["reason"] == "kept");
    assert_has(text(&job, "message"), "failed: exited with code 3; kept open for 1h");
    assert_has(&server.stoker(&["outputs", &id]).succeeded().stdout, "model");
    let seen = exec(&server, &id, "cat dump worker").succeeded().stdout;
    let worker = seen.strip_prefix("core\n").unwrap().trim().parse().unwrap();
    server.stoker(&["cancel", &id]).succeeded();
    server.stoker(&["wait", &id]).exited(3);
    until("its worker has gone", || !is_alive(worker));

    let command = "[ $STOKER_NODE_RANK = 0 ] || exec sleep 170";
    let id = idle(
        &server,
        json!({"command": command, "nodes": 2, "stall_timeout": "1s", "keep_on_failure": "1h"}),
    );
    server.job_when(&id, "it is kept", |job| job["reason"] == "kept");
    assert_eq!(exec(&server, &id, "echo $STOKER_NODE_RANK").stdout, "1\n");
    server.stoker(&["cancel", &id]).succeeded();

    let run = ["run", "--model", "ppo", "--keep-on-failure", "2s", "--", "exit 4"];
    server.stoker(&run).exited(4).saying("kept open for 2s, for `stoker exec ");
}

#[test]
fn only_members_and_admins_may_look_each_look_is_logged_and_the_operator_can_forbid_it() {
    let server = Server::local(&format!("{TRUSTING}{QUICK}"), &[]);
    let id = idle(&server, json!({}));
    let token = |words: &str| server.stoker_as(TOKEN, words).succeeded().stdout.trim().to_owned();
    let link = token(&format!("link {id}"));
    let outsiders = [
        token("token create reader --role read-only"),
        token("token create other --project other"),
        link.rsplit(['=', '#']).next().unwrap().to_owned(),
    ];
    let member = token("token create member --project default");
    let looks =
        [format!("exec {id} -- echo private"), format!("cp {id}:hung.py"), format!("stack {id}")];
    for look in &looks {
        outsiders.iter().for_each(|token| drop(server.stoker_as(token, look).exited(123)));
        server.stoker_as(&member, look).succeeded();
    }
    let log = server.read("serve.err");
    for route in ["exec", "cp?path=hung.py", "stack"] {
        assert_has(
            &log,
            &format!(r#"actor="member" request="POST /v1/jobs/{id}/{route}" status=200"#),
        );
    }
    assert!(!log.contains("private") && !log.contains("/sessions/"));

    // Not even an admin may type into another's session.
    let open = server.request(reqwest::Method::POST, &format!("/v1/jobs/{id}/exec")).body("{}");
    let shell = block_on(open.bearer_auth(&member).send()).unwrap();
    let session = shell.headers()["stoker-session"].to_str().unwrap();
    assert_eq!(server.post(&format!("/v1/sessions/{session}"), "\"end\"\n").0, 404);

    server.write("stoker.yaml", format!("{TRUSTING}inspect: [stack]"));
    server.stoker(&["reload"]).succeeded();
    let codes = looks.map(|look| server.stoker_as(TOKEN, &look).code);
    assert_eq!(codes, [123, 123, 0].map(Some));
    let keep = ["submit", "--model", "ppo", "--keep-on-failure", "1m", "--", "true"];
    server.stoker(&keep).exited(123).saying("has neither `exec` nor `cp`");
}

#[test]
fn a_visitor_to_an_isolated_job_reaches_no_more_than_the_job_does() {
    let server = Server::local(QUICK, &[]);
    server.stoker(&["token", "create", "ci", "--project", "default"]).succeeded();
    let id = idle(&server, json!({"command": "python3 hung.py"}));
    let secret = server.path("data/token").display().to_string();
    server.write("data/token", "the-admin-token");
    exec(&server, &id, &format!("cat {secret}")).exited(1).saying("Permission denied");
    exec(&server, &id, "echo x >../worker-id").exited(1).saying("Permission denied");
    exec(&server, &id, ": </dev/ptmx").exited(1).saying("Permission denied");
    server.stoker(&["cp", &format!("{id}:{secret}")]).exited(123).saying("Permission denied");
    use_a_shell(&server, &id);
    until("its stack is read", || {
        server.stoker(&["stack", &id]).stdout.contains("in wait_for_batch")
    });
}

#[test]
#[ignore = "needs the lab; run scripts/test training"]
fn a_rank_of_pytorch_that_hangs_in_a_collective_is_found_with_stack_and_exec() {
    let server = Server::local(QUICK, &[]);
    let mut spec = ddp_job("epochs=1000000");
    spec["env"]["OMP_NUM_THREADS"] = "1".into();
    let id = server.submit(spec);
    server.job_when(&id, "it trains", |job| job["progress"]["step"].is_number());
    let stack = || server.stoker(&["stack", &id]).succeeded().stdout;
    let said =
        eventually("rank 1 is read", || Some(stack()).filter(|it| it.contains(" (RANK=1):")));
    let pid = said.split(" (RANK=1):").next().unwrap().rsplit(' ').next().unwrap();
    let on_rank_1 = |script: &str| server.stoker(&["exec", &id, "--rank", "1", "--", script]);
    on_rank_1(&format!("kill -STOP {pid}")).succeeded();
    until("rank 0 waits for it", || {
        let said = stack();
        let own = said.split(" (RANK=0):\n").nth(1).unwrap_or_default();
        own.starts_with("[rank 0]   Thread MainThread, waiting") && own.contains("train.py:")
    });
    let state = on_rank_1(&format!("echo $STOKER_NODE_RANK; grep State /proc/{pid}/status"));
    assert_eq!(state.stdout, "1\nState:\tT (stopped)\n");
    on_rank_1(&format!("kill -KILL {pid}")).succeeded();
    assert_eq!(server.finished(&id)["attempts"][0]["failed_rank"], 1);
}

#[test]
#[ignore = "needs the lab; run scripts/test training"]
fn a_pod_s_stacks_are_read_with_no_privileges() {
    let mut corner = Corner::new();
    corner.node("ci-rl", 1);
    let server = corner.serve(|config| {
        config["pools"]["ci-rl"]["template"]["spec"]["containers"][0]["securityContext"] = json!({
            "runAsUser": 1234, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        });
    });
    let id = idle(&server, json!({"command": "python3 hung.py"}));
    until("it is stuck", || server.log(&id).contains("stuck"));
    assert_has(&server.stoker(&["stack", &id]).succeeded().stdout, "hung.py:7 in train");
}
