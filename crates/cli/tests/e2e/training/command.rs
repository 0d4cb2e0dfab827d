//! The shell that a command runs in, its variables, and how it is stopped.

use serde_json::json;

use super::run_locally;
use crate::support::{Desk, Server, reasons, until};

/// Saves on SIGTERM, once the test says so, unless its helper has died or it is signalled again.
const TRAINER: &str = r#"
import os, signal, time
signals = []
helper = os.fork()
if helper == 0:
    time.sleep(170)
    os._exit(0)
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
print("ready")
while not signals:
    time.sleep(0.01)
print("asked")
while not os.path.exists("go"):
    time.sleep(0.01)
if os.waitpid(helper, os.WNOHANG)[0] == 0 and len(signals) == 1:
    print("saved")
"#;

#[test]
fn a_script_runs_in_bash_and_a_crash_anywhere_in_it_fails_the_job() {
    let desk = Desk::new();
    desk.write("activate", "READY=yes");
    let habits = "source ./activate\n[[ $READY == yes ]]";
    run_locally(&desk, json!({"setup": habits, "command": habits})).succeeded();
    for script in ["(exit 3)\necho finished", "(exit 3) | tee log"] {
        run_locally(&desk, json!({"command": script})).exited(3);
        run_locally(&desk, json!({"setup": script, "command": "true"})).exited(3);
    }
}

#[test]
fn a_variable_may_name_itself_or_one_of_stoker_s_and_nothing_else_is_set_or_replaced() {
    let env = json!({
        "PATH": "/first:$PATH",
        "UNSET_PATH": "/lib:$UNSET_PATH",
        "UNSET": "a${UNSET}b",
        "OUT": "${STOKER_JOB_NAME}/$STOKER_ATTEMPT.pt",
        "KEPT": "$PATH $HOME ${OUT} $STOKER_ATTEMPTS $STOKER_WORKER_URL $$ ${ $",
    });
    let spec = json!({"name": "$STOKER_PROJECT", "env": env, "command": ["env"]});
    let shown = run_locally(&Desk::new(), spec).succeeded().stderr;
    let value = |name: &str| shown.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    assert!(value("PATH").unwrap().ends_with(&std::env::var("PATH").unwrap()), "{shown}");
    assert!(value("PATH").unwrap().starts_with("/first:"));
    assert_eq!(value("UNSET_PATH"), Some("/lib"));
    assert_eq!(
        ["UNSET", "OUT", "KEPT", "TTY_COMPATIBLE", "COLUMNS"].map(value),
        [Some("ab"), Some("$STOKER_PROJECT/1.pt"), env["KEPT"].as_str(), None, None]
    );
}

#[test]
fn sigterm_reaches_the_trainer_through_any_shells_and_its_helpers_outlast_it() {
    for command in [
        json!(["python3", "train.py"]),
        json!("python3 train.py 2>&1 | tee /dev/null | cat; echo went on"),
        json!("exec > >(cat); bash -c 'wrapper; echo went on'; echo went on"),
        json!("yes | python3 train.py | while read -r line; do echo $line; done"),
        json!("mkfifo out; cat <out & timeout 170 python3 train.py >out; echo went on"),
        json!(["python3", "-c", "import os; os.system('python3 train.py')"]),
    ] {
        let server = Server::local("", &[]);
        server.write("train.py", TRAINER);
        server.program("wrapper", "python3 train.py\necho went on");
        let id = &server.submit(json!({"command": command}));
        until("it trains", || server.log(id).contains("ready"));
        server.stoker(&["cancel", id]).succeeded();
        until("it has been asked to stop", || server.log(id).contains("asked"));
        server.write("go", "");
        let job = server.finished(id);
        assert_eq!((reasons(&job), &*server.log(id)), (vec!["cancelled"], "ready\nasked\nsaved\n"));
        assert!(job["exit_code"] != 0 && job["attempts"][0]["exit_code"] != 0, "{job:#}");
    }
}

#[test]
fn a_bar_s_redraws_collapse_in_the_log_and_its_latest_frame_is_there_while_it_waits() {
    let server = Server::local("", &[]);
    let frames =
        r"seq -f $'\rtrain: 50%%|#####     | %.0f/200000 [00:01<00:01, 9it/s]' 200000 | tr -d '\n'";
    let command = format!("{frames}; {}; echo", crate::support::gate("go"));
    let id = server.submit(json!({"command": command}));
    until("its last frame is in the log", || server.log(&id).contains("200000/200000"));
    server.write("go", "");
    assert_eq!(server.finished(&id)["progress"]["step"], 200_000);
    assert!(server.log(&id).len() < 100_000);
}
