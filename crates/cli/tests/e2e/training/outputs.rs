//! Outputs that are missing or unnamed, and checkpoints that are brought back.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{files_in, run_locally, text};
use crate::support::{Desk, Server, assert_has, reasons, send, until};

const TRAIN: &str = "mkdir -p out .cache; echo weights >out/model.pt; echo >log; echo >.cache/a";

/// Gives the record, and the files that have come back.
fn train(outputs: Value, code: i32) -> (Value, Vec<String>, String) {
    let desk = Desk::new();
    desk.write("code/train.py", "");
    let spec = json!({"workdir": "code", "setup": "touch installed", "command": TRAIN, "outputs": outputs});
    let ran = run_locally(&desk, spec).exited(code);
    let job = ran.objects().remove(0);
    let files = files_in(&desk, &format!("stoker-outputs/{}", text(&job, "id")));
    (job, files, ran.stderr)
}

#[test]
fn an_output_that_was_never_made_fails_the_job_and_what_was_made_comes_back() {
    for outputs in [json!("modle.pt"), json!(["log", "out/modle.pt"]), json!(["*.pt", "*.zip"])] {
        let (job, files, _) = train(outputs, 1);
        assert_eq!(text(&job, "reason"), "output_missing");
        assert_has(text(&job, "message"), "what it did make: out/model.pt (8B)");
        assert_eq!(files, ["log", "out/model.pt"]);
    }
    assert_eq!(train(json!(["log", "*.zip"]), 0).1, ["log"]);
}

#[test]
fn a_job_with_no_outputs_is_told_what_it_leaves_behind() {
    assert_has(&train(json!([]), 0).2, "it leaves behind out/model.pt (8B), log (1B)\n");
}

#[test]
fn a_checkpoint_comes_back_through_its_link_and_is_deleted_only_if_all_of_it_has() {
    let server = Server::local("", &[]);
    server.write("code/train.py", "");
    let command = r#"ln -s "$STOKER_CHECKPOINT_DIR" ckpt; touch a.pt ckpt/{best.pt,state.bin}"#;
    let [none, some, all] = ["a.pt", "**/*.pt", "."].map(|outputs| {
        let id = server.submit(json!({"workdir": "code", "command": command, "outputs": outputs}));
        assert_eq!(reasons(&server.finished(&id)), ["completed"]);
        until("its worker has gone", || !server.path(&format!("data/attempts/{id}-1")).exists());
        id
    });
    server.stoker(&["outputs", &some, "--to", "back"]).succeeded();
    assert_eq!(files_in(&server, "back"), ["a.pt", "ckpt/best.pt"]);
    let kept = |id| files_in(&server, &format!("data/checkpoints/{id}")).len();
    assert_eq!([none, some, all].map(kept), [2, 2, 0]);
}

#[test]
fn outputs_come_back_when_the_worker_is_killed_with_the_job() {
    let server = Server::local("attempts: {infrastructure_retries: 0}", &[]);
    server.write("code/train.py", "");
    let report = r#"echo '::progress {"step": 7}'"#;
    let command = format!("{TRAIN}; {report}; exec sleep 170");
    let id = server.submit(json!({"workdir": "code", "command": command, "outputs": "out"}));
    server.job_when(&id, "it has saved", |job| job["progress"]["step"] == 7);
    send(server.read(&format!("data/attempts/{id}-1/pid")).parse().unwrap(), Signal::KILL);
    let job = server.finished(&id);
    assert_eq!((reasons(&job), &job["progress"]["step"]), (vec!["worker_failed"], &json!(7)));
    server.stoker(&["outputs", &id, "--to", "back"]).succeeded();
    assert_eq!(server.read("back/out/model.pt"), "weights\n");
}

#[test]
fn an_old_model_from_the_workdir_does_not_stand_in_for_one_under_another_name() {
    let desk = Desk::new();
    desk.write("code/model.pt", "old");
    let run = |command: &str, output: &str| {
        run_locally(&desk, json!({"command": command, "workdir": "code", "outputs": output}))
    };
    run("echo new >final.pt", "model.pt")
        .exited(1)
        .saying("made no `model.pt`")
        .saying("final.pt (4B)");
    run("echo log >log; mv model.pt moved.pt", "moved.pt").succeeded();
    run("ln -s $STOKER_CHECKPOINT_DIR ckpt; echo new >ckpt/m.pt", "ckpt/model.pt")
        .saying("did make: ckpt/m.pt");
}
