//! `stoker retry`, with changes and from a checkpoint.

use serde_json::json;

use super::text;
use crate::support::lab::{Corner, ddp_job};
use crate::support::{Desk, Server, assert_has, reasons, send};

fn retry(server: &Server, id: &str, flags: &[&str]) -> String {
    server.stoker(&[&["retry", id], flags].concat()).succeeded().stdout.trim().to_owned()
}

#[test]
fn a_retry_takes_changes_and_keeps_the_rest() {
    let server = Server::local("", &[]);
    server.write("code/run.sh", "exit 3");
    let spec = json!({"workdir": "code", "command": "sh run.sh", "env": {"A": "1e-4", "B": "old"}, "labels": {"x": "y"}, "retries": 0});
    let first = server.submit(spec);
    server.finished(&first);
    server.write("code/run.sh", "echo $A $B");
    let flags = ["--workdir", "code", "-e", "B=007", "--timeout", "3h", "-l", "fixed=yes"];
    let second = retry(&server, &first, &flags);
    let job = server.finished(&second);
    assert_eq!(
        (&*server.log(&second), &job["timeout"], &job["labels"]),
        ("1e-4 007\n", &json!("3h"), &json!({"x": "y", "fixed": "yes"}))
    );
    let third = retry(&server, &second, &["--", "echo $B again"]);
    server.finished(&third);
    assert_eq!(server.log(&third), "007 again\n");

    let refused = |flags: &[&str], why| {
        server.stoker(&[&["retry", &first], flags].concat()).exited(123).saying(why);
    };
    refused(&["--seeds", "2"], "seeds: cannot change in a retry");
    refused(&["--memory", "9000Gi"], "could never start");
    refused(&["--resume"], "has no checkpoint");
}

#[test]
fn a_resumed_job_has_a_copy_of_the_checkpoint_and_cannot_harm_the_old_one() {
    let server = Server::local("", &[]);
    let save = "cd $STOKER_CHECKPOINT_DIR; mkdir runs; echo 9 >runs/b; echo 10 >runs/a
                touch -d yesterday runs/b; ln -s $PWD/runs/a last; exit 3";
    let first = server.submit(json!({"command": save}));
    let hint = format!("`stoker retry {first} --resume` carries on from its checkpoint");
    assert_has(&server.stoker(&["wait", &first]).exited(3).stdout, &hint);

    // Its second attempt goes on from its own first.
    let spoil =
        "cd $STOKER_CHECKPOINT_DIR; echo $(ls -t runs) $(cat last); echo spoilt >last; exit 3";
    let second = retry(&server, &first, &["--resume", "--retries", "1", "--", spoil]);
    assert_eq!(server.finished(&second)["resumed_from"], first);
    let note = format!("stoker: resuming from a copy of job {first}'s checkpoint\n");
    let log = |attempt| server.stoker(&["logs", &second, "--attempt", attempt]).stdout;
    assert_eq!([log("1"), log("2")], [note + "a b 10\n", "a b spoilt\n".into()]);
    assert_eq!(server.read(&format!("data/checkpoints/{first}/last")), "10\n");

    // A job is never trained from the beginning in silence, and one that saved nothing is passed over.
    std::fs::remove_dir_all(server.path(&format!("data/checkpoints/{first}"))).unwrap();
    let third = retry(&server, &first, &["--resume"]);
    assert_eq!(reasons(&server.finished(&third)), ["resume_failed"]);
    assert_eq!(server.job(&retry(&server, &third, &["--resume"]))["resumed_from"], first);
}

#[test]
fn isolated_ranks_have_the_copy_before_their_setup_and_cannot_reach_the_old_folder() {
    let server = Server::local("", &[]);
    server.stoker(&["token", "create", "ci", "--project", "default"]).succeeded();
    let save = "echo $STOKER_CHECKPOINT_DIR >$STOKER_CHECKPOINT_DIR/old; exit 3";
    let first = server.submit(json!({"command": save, "nodes": 2}));
    server.finished(&first);
    let setup = "test -s $STOKER_CHECKPOINT_DIR/old";
    let command = "! ls $(cat $STOKER_CHECKPOINT_DIR/old)";
    let second = retry(&server, &first, &["--resume", "--setup", setup, "--", command]);
    assert_eq!(reasons(&server.finished(&second)), ["completed"], "{}", server.log(&second));
}

#[test]
fn of_a_setting_s_seeds_only_those_that_broke_off_are_resumed() {
    let server = Server::local("", &[]);
    let command = "echo >$STOKER_CHECKPOINT_DIR/last; echo reward=1; [ $SEED = 1 ]";
    let submit = ["submit", "--model", "ppo", "--seeds", "2", "--", command];
    let sweep = server.stoker(&submit).succeeded().stdout.trim().to_owned();
    server.stoker(&["wait", &sweep]).exited(1);
    let again = server.stoker(&["retry", &sweep, "--resume", "-o", "json"]).succeeded().objects();
    assert_eq!(
        Vec::from_iter(again.iter().map(|it| it["resumed_from"].is_string())),
        [false, true]
    );
}

#[test]
fn a_copy_that_was_cut_short_is_made_again_and_follows_no_link() {
    let server = Server::local("", &[]);
    let first = server.submit(json!({"command": "echo 1 >$STOKER_CHECKPOINT_DIR/last; exit 3"}));
    server.finished(&first);
    server.write("private", "kept");
    let command = "cat $STOKER_CHECKPOINT_DIR/last; [ $STOKER_ATTEMPT = 2 ] && exit
                   ln -sf $PWD/private $STOKER_CHECKPOINT_DIR/last
                   touch $STOKER_CHECKPOINT_DIR/.stoker-copying; exit 3";
    let second = retry(&server, &first, &["--resume", "--retries", "1", "--", command]);
    assert_eq!(reasons(&server.finished(&second)), ["exit_code", "completed"]);
    assert_eq!(server.log(&second).lines().filter(|it| *it == "1").count(), 2);
    assert_eq!(server.read("private"), "kept");
}

#[test]
#[ignore = "needs the lab; run scripts/test training"]
fn pytorch_is_killed_and_resumes_with_other_settings() {
    let server = Server::local("", &[]);
    let mut spec = ddp_job(&format!("echo $$ >{}", server.path("pid").display()));
    (spec["nodes"], spec["env"]["epochs"]) = (1.into(), "1000000".into());
    let first = server.submit(spec);
    server.job_when(&first, "it has saved", |job| {
        job["attempts"][0]["checkpoint"] == "folder" && job["progress"]["step"].is_number()
    });
    send(server.pid_in("pid"), rustix::process::Signal::KILL);
    let job = server.finished(&first);
    assert_has(text(&job, "hint"), "--resume");
    let epochs = format!("epochs={}", job["progress"]["step"].as_u64().unwrap() + 60);
    let second = retry(&server, &first, &["--resume", "-e", &epochs]);
    assert_eq!(server.finished(&second)["gates"][0]["passed"], true);
    assert_has(&server.log(&second), "Resuming at epoch ");
}

#[test]
#[ignore = "needs the lab; run scripts/test training"]
fn a_pod_resumes_from_a_volume_that_it_can_only_read_or_else_from_the_outputs() {
    let (mut corner, volume) = (Corner::new(), Desk::new());
    corner.node("ci-rl", 1);
    corner.node("ci-training", 1);
    let server = corner.serve(|config| {
        config["pools"]["ci-rl"]["checkpoints"] = json!({"hostPath": {"path": volume.path("")}});
    });
    let save = "echo $STOKER_JOB_ID >$STOKER_CHECKPOINT_DIR/last.pt; exit 3";
    let load = "cat $STOKER_CHECKPOINT_DIR/last.pt; ! touch /.stoker/resumed/last.pt 2>/dev/null";
    let ids = ["ci-rl", "ci-training"]
        .map(|pool| server.submit(json!({"command": save, "pool": pool, "outputs": "model"})));
    for (first, place) in ids.iter().zip(["folder", "outputs"]) {
        assert_eq!(server.finished(first)["attempts"][0]["checkpoint"], place);
        let second = retry(&server, first, &["--resume", "--", &format!("echo >model; {load}")]);
        assert_eq!(reasons(&server.finished(&second)), ["completed"]);
        assert_has(&server.log(&second), &format!("checkpoint\n{first}\n"));
    }
    let elsewhere = ["retry", &ids[0], "--resume", "--pool", "ci-training"];
    server.stoker(&elsewhere).exited(123).saying("set `pool: ci-rl`");
}
