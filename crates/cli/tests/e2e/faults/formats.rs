//! Data as each released format has it, which every later release must open whole.
//!
//! The files in `formats/` are never changed. A new format gets a folder of its own.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    Desk, Server, TRUSTING, in_repository, private_address, reasons, run_with_input,
};

fn fixture(name: &str) -> std::path::PathBuf {
    in_repository("crates/cli/tests/e2e/faults/formats/1").join(name)
}

fn unpacked() -> Desk {
    let (desk, mut tar) = (Desk::new(), Command::new("tar"));
    run_with_input(tar.arg("-xzf").arg(fixture("data.tar.gz")).current_dir(desk.path("")), "")
        .succeeded();
    desk
}

/// A later release may add fields.
#[track_caller]
fn assert_within(old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(old), Value::Object(_)) => {
            old.iter().for_each(|(key, it)| assert_within(it, &new[key]))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_within(old, new));
        }
        _ => assert_eq!(old, new),
    }
}

fn assert_whole(desk: Desk, is_restored: bool) {
    let expected: Value =
        std::fs::read_to_string(fixture("expected.json")).unwrap().parse().unwrap();
    let server = Server::start(
        desk,
        private_address(),
        &format!("{TRUSTING}storage: {{retention: {{workdirs: null}}}}"),
        &["--local"],
    );
    for job in expected["finished"].as_array().unwrap() {
        assert_within(job, &server.job(job["id"].as_str().unwrap()));
    }
    let [keyed, queued, token] =
        ["keyed", "queued", "token"].map(|name| expected[name].as_str().unwrap());
    let spec = json!({"key": "first", "command": "echo \"$WORD\" | tee model", "env": {"WORD": "kept"}, "outputs": "model"});
    assert_eq!(server.submit(spec), keyed);
    assert_eq!(server.log(keyed), "kept\nstoker: storing outputs: 1 file, 5B\n");
    if is_restored {
        server.stoker_as(token, "ps").exited(125).saying("is suspended");
        let name = &server.get("/v1/tokens")["tokens"][0]["name"];
        server.stoker(&["token", "resume", name.as_str().unwrap()]).succeeded();
    }
    server.stoker_as(token, &format!("outputs {keyed} --to out")).succeeded();
    assert_eq!(server.read("out/model"), "kept\n");

    assert_eq!(server.job(queued)["state"], "queued");
    server.stoker(&["pools", "resume", "ci-training"]).succeeded();
    assert_eq!(
        (reasons(&server.finished(queued)), server.log(queued)),
        (vec!["completed"], "from the workdir\n".into())
    );
}

#[test]
fn a_data_folder_of_format_1_opens_whole() {
    assert_whole(unpacked(), false);
}

#[test]
fn a_backup_of_format_1_is_restored_whole() {
    let desk = unpacked();
    std::fs::remove_dir_all(desk.path("data/store")).unwrap();
    desk.stoker(&["restore", fixture("store.backup").to_str().unwrap()]).succeeded();
    assert_whole(desk, true);
}
