//! What the CLI writes is never lost in silence, and never acts on a terminal.

use std::fs::File;

use serde_json::json;

use crate::support::{Server, assert_has};

#[test]
fn a_command_whose_output_cannot_be_written_fails_and_says_so_once() {
    let server = Server::local("", &[]);
    let id = server.submit(json!({"command": "echo hello"}));
    server.finished(&id);
    for (words, code) in [
        ("run --model ppo -- seq 100000", 125),
        ("run --local --model ppo -- echo hello", 125),
        ("run --model ppo -o json -- true", 125),
        ("run --model ppo -o json -- false", 1),
        ("submit --model ppo -- true", 125),
        (&format!("wait {id}"), 125),
        (&format!("logs {id}"), 125),
        (&format!("cancel {id} {id}"), 125),
        ("cost -o csv", 125),
        ("ps", 125),
        ("completions bash", 125),
        ("--help", 125),
    ] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let ran = server.command(&Vec::from_iter(words.split(' '))).stdout(full).output().unwrap();
        let told = String::from_utf8_lossy(&ran.stderr);
        let times = told.matches("error: cannot write the output: No space left").count();
        assert_eq!((ran.status.code(), times), (Some(code), 1), "{words}: {told}");
    }
}

#[test]
fn a_reader_that_has_gone_changes_no_exit_code() {
    let server = Server::local("", &[]);
    for (command, code) in [("seq 9", 0), ("seq 9; exit 3", 3)] {
        let (_, pipe) = std::io::pipe().unwrap();
        let mut run = server.command(&["run", "--model", "ppo", "--", command]);
        assert_eq!(run.stdout(pipe).output().unwrap().status.code(), Some(code));
    }
}

#[test]
fn a_file_s_name_puts_no_escape_code_on_a_terminal() {
    const NAME: &str = "a\x1b]0;title\x07\u{9b}2J\r";
    let server = Server::local("storage: {max_workdir: 1KB}", &[]);
    let noise = (0..4000u32).flat_map(|n| n.wrapping_mul(2_654_435_761).to_le_bytes());
    server.write(&format!("large/{NAME}"), Vec::from_iter(noise));
    server.write(&format!("{NAME}/{NAME}.yaml"), "model: ppo\ncommand: 'true'\nworkdir: .");
    server.write(&format!("back/large/{NAME}/in-the-way"), "");
    std::os::unix::fs::symlink("/", server.path(&format!("{NAME}/{NAME}"))).unwrap();
    let id = server.submit(json!({"command": "true", "outputs": "large"}));
    server.finished(&id);
    let (job, flag) = (format!("{NAME}/{NAME}.yaml"), format!("--{NAME}"));
    for words in [
        &["validate", &job][..],
        &["run", &job],
        &["submit", "--model", "ppo", "-w", "large", "--", "true"],
        &["run", "--model", "ppo", "--", NAME.trim_end()],
        &["run", "--model", "ppo", "--outputs", "large", "--download", NAME, "--", "true"],
        &["outputs", &id],
        &["outputs", &id, "-o", "json"],
        &["outputs", &id, "--to", "back"],
        &["simulate", &job],
        &["run", &flag],
    ] {
        let ran = server.stoker(words);
        let shown = ran.stdout + &ran.stderr;
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{words:?}: {shown:?}");
        assert_has(&shown, "2J");
    }
    let listed = server.stoker(&["outputs", &id, "--to", "b", "-o", "json"]).succeeded().objects();
    assert_eq!(listed[0]["path"], format!("b/large/{NAME}"));
}
