//! What a local job can reach once its dispatcher serves people other than its admin.

use std::os::unix::net::UnixListener;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::token;
use crate::support::gitlab::Gitlab;
use crate::support::{Desk, Server, TOKEN, assert_has, gate, is_alive, possible, private_address};
use crate::support::{TRUSTING, in_repository, reasons, run_with_input, send, until};

/// The config calls its secrets readable, which must not make them so.
fn serve(trust_projects: bool) -> Server {
    let desk = Desk::new();
    for name in ["wandb", "notes", "sets/coco", "sets-of-speech/timit", "board/.keep"] {
        desk.write(name, "text");
    }
    desk.write("key", "ab".repeat(32));
    let secrets = json!({"WANDB": {"file": "wandb"}, "CLOUD": {"env": "CLOUD_SECRET"}});
    let readable = ["data", "key", "notes", "stoker.yaml", "wandb"];
    let config = json!({
        "encryption_key": {"file": "key"},
        "local": {"trust_projects": trust_projects, "pass_env": ["CLOUD_*"], "readable": readable},
        "mounts": {
            "sets": {"path": desk.path("sets")},
            "own": {"path": desk.path("sets-of-speech")},
            "board": {"path": desk.path("board"), "writable": true},
        },
        "projects": {
            "default": {"mounts": ["sets", "board"]},
            "speech": {"secrets": secrets, "mounts": ["own", "board"]},
        },
    });
    let flags = ["--local", "--slots", "2"];
    let server = Server::start(desk, private_address(), &config.to_string(), &flags);
    token(&server, "ci --project default");
    server
}

fn submit(server: &Server, command: &str) -> String {
    server.submit(json!({"command": command, "mounts": ["sets", "board"]}))
}

#[test]
#[ignore = "needs Linux 7.1 with Landlock; run scripts/test faults"]
fn a_job_reaches_nothing_of_the_dispatcher_s_or_of_another_project_s() {
    for is_trusted in [true, false] {
        let mut server = serve(is_trusted);
        let _socket = UnixListener::bind(server.path("socket")).unwrap();
        let script = format!(
            "for it in . $TMPDIR $STOKER_CHECKPOINT_DIR $STOKER_CACHE_DIR; do echo >$it/model; done
             echo \"$PWD $TMPDIR $STOKER_CHECKPOINT_DIR $STOKER_CACHE_DIR\" >$STOKER_MOUNT_BOARD/folders
             cd $STOKER_MOUNT_BOARD; echo $$ >pid; {}",
            gate("go")
        );
        let spec =
            json!({"model": "ppo", "command": script, "mounts": "board", "secrets": ["WANDB"]});
        let (_, made) = server.post("/v1/jobs?project=speech", &spec.to_string());
        let (other, dispatcher) = (server.pid_in("board/pid"), server.process().id());
        let (desk, folders) = (server.path("").display().to_string(), server.read("board/folders"));

        let files = "data/token data/store/db key stoker.yaml wandb sets-of-speech/timit serve.err";
        let mut tries = Vec::from_iter(files.split(' ').map(|it| format!("cat {desk}/{it}")));
        tries.extend(folders.split_whitespace().map(|it| format!("cat {it}/model")));
        for pid in [other, dispatcher] {
            tries.extend([format!("cat /proc/{pid}/environ"), format!("kill -0 {pid}")]);
        }
        tries.extend([
            format!("cat /proc/{dispatcher}/cwd/key"),
            format!("ls {desk}/data/attempts"),
            format!("touch {desk}/sets/new"),
            format!("python3 -c 'import socket; socket.socket(1).connect(\"{desk}/socket\")'"),
            "printenv CLOUD_SECRET".to_owned(),
            "kill -0 $PPID".to_owned(),
        ]);
        server.write("data/token", TOKEN);
        let reached = possible(&server, &tries, |script| submit(&server, script));
        assert_eq!(reached, if is_trusted { tries } else { Vec::new() });
        server.write("board/go", "");
        assert_eq!(
            reasons(&server.finished(made["jobs"][0]["id"].as_str().unwrap())),
            ["completed"]
        );
    }
}

#[test]
#[ignore = "needs Linux 6.12 with Landlock; run scripts/test faults"]
fn an_isolated_job_has_what_training_takes() {
    let server = serve(false);
    // As PyTorch's loaders do: semaphores and shared memory, and a socket in the temporary folder.
    let loader = "import multiprocessing as m, multiprocessing.shared_memory as s; \
                  it = s.SharedMemory(create=True, size=8); it.unlink(); \
                  assert m.Pool(2).map(abs, [-1]) == [1]; m.Manager().dict()";
    let mut tries = vec![format!("python3 -c '{loader}'")];
    tries.push(format!("cat {}", server.path("notes").display()));
    let more = [
        "cat $STOKER_MOUNT_SETS/coco",
        "touch model $STOKER_MOUNT_BOARD/new $HOME/.netrc $HOME/.cache/weights $(mktemp)",
        "touch $STOKER_CACHE_DIR/wheel $STOKER_CHECKPOINT_DIR/new && mv $STOKER_CHECKPOINT_DIR/new .",
        "head -c 1 /dev/urandom /proc/cpuinfo /proc/self/status /etc/hosts",
        "id -un",
    ];
    tries.extend(more.map(str::to_owned));
    assert_eq!(possible(&server, &tries, |script| submit(&server, script)), tries);

    let id = submit(&server, "ls $HOME/.cache; ls -A . $HOME >/dev/stderr; echo $TMPDIR");
    server.finished(&id);
    let log = server.log(&id);
    assert!(
        log.starts_with("weights\n") && !log.contains("netrc") && !log.contains("model"),
        "{log}"
    );
    until("its temporary folder has gone", || !server.path(log.lines().last().unwrap()).exists());
}

#[test]
#[ignore = "needs Linux 6.12 with Landlock; run scripts/test faults"]
fn a_link_does_not_lead_the_worker_to_what_its_job_cannot_read() {
    let server = serve(false);
    let command = format!("echo weights >model; ln -s {} key", server.path("key").display());
    let id = server.submit(json!({"command": command, "outputs": ["model", "key"]}));
    server.finished(&id);
    let tar = server.get(&format!("/v1/jobs/{id}/outputs"));
    assert_has(tar.as_str().unwrap(), "weights");
    assert!(!tar.as_str().unwrap().contains(&server.read("key")));
}

#[test]
#[ignore = "needs Linux 6.12 with Landlock; run scripts/test faults"]
fn a_job_whose_worker_dies_is_ended_and_stays_isolated_after_the_last_token_has_gone() {
    let mut server = serve(false);
    let script = format!(
        "[ $STOKER_ATTEMPT = 1 ] || exec cat {}; cd $STOKER_MOUNT_BOARD
         echo $PPID >worker; echo $$ >job; {}",
        server.path("key").display(),
        gate("never")
    );
    let id = submit(&server, &script);
    let job = server.pid_in("board/job");
    server.stoker(&["token", "revoke", "ci"]).succeeded();
    server.restart();
    send(server.pid_in("board/worker"), Signal::KILL);
    assert_eq!(reasons(&server.finished(&id)), ["worker_failed", "exit_code"]);
    assert_has(&server.log(&id), "Permission denied");
    assert!(!is_alive(job));
}

#[test]
#[ignore = "needs Linux 6.12 with Landlock; run scripts/test faults"]
fn a_gitlab_job_is_isolated_with_no_token_having_been_made() {
    let gitlab = Gitlab::start();
    let server = Server::local(&json!({"gitlab": gitlab.settings(&["rl"])}).to_string(), &[]);
    let key = server.path("data/encryption-key");
    let build = gitlab.run(json!({
        "variables": [{"key": "KEY", "value": "from a file", "file": true}],
        "script": ["git status --short", "cat $KEY", format!("cat {} || echo kept out", key.display())],
    }));
    let output = build.succeeded().output();
    ["from a file", "Permission denied\nkept out"]
        .into_iter()
        .for_each(|it| assert_has(&output, it));
}

fn without_landlock(command: &Command) -> Command {
    let mut wrapped = Command::new("python3");
    wrapped.arg(in_repository("crates/cli/tests/e2e/support/without_landlock.py"));
    wrapped.arg(command.get_program()).args(command.get_args()).env_clear();
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped.current_dir(command.get_current_dir().unwrap());
    wrapped
}

#[test]
fn where_jobs_cannot_be_isolated_projects_are_served_only_if_they_are_trusted() {
    let mut server = Server::local("", &[]);
    server.kill();
    let start = |config: &str| {
        server.write("stoker.yaml", config);
        let process = server.start("bare", &mut without_landlock(&server.serve_command()));
        until("it serves", || server.leads());
        process
    };
    let refuses_to_start = |config: Value| {
        server.write("stoker.yaml", config.to_string());
        let ran = run_with_input(&mut without_landlock(&server.serve_command()), "").exited(123);
        ran.saying("local.trust_projects: is not set").saying("takes Linux 6.12 or later");
    };
    let gitlab = Gitlab::start();
    refuses_to_start(json!({"gitlab": gitlab.settings(&["rl"])}));

    let for_the_admin = start("");
    server.stoker_as(TOKEN, "run --model ppo -- true").succeeded();
    server.stoker_as(TOKEN, "token create ci --project p").exited(123).saying("trust_projects");
    drop(for_the_admin);

    let trusting = start(TRUSTING);
    server.stoker_as(&token(&server, "ci --project p"), "run --model ppo -- true").succeeded();
    server.write("stoker.yaml", "");
    server.stoker(&["reload"]).exited(123).saying("trust_projects");
    drop(trusting);
    refuses_to_start(json!({}));
}
