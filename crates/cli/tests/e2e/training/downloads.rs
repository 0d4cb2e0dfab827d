//! Outputs arrive whole or not at all, and `run --local` keeps what it has not delivered.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::json;

use super::{files_in, run_locally, text};
use crate::support::{Desk, Server, assert_has, gate, until};

/// Passes on the first megabyte of each connection's replies, and then holds it open.
fn stalling_proxy(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(&target).unwrap();
            let (mut asked, mut told) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut asked, &mut told));
            std::thread::spawn(move || {
                std::io::copy(&mut (&mut server).take(1 << 20), &mut client).and(client.flush())
            });
        }
    });
    url
}

#[test]
fn an_interrupted_download_replaces_nothing_and_leaves_no_part_of_a_model() {
    let server = Server::local("", &[]);
    let proxy = stalling_proxy(server.address.clone());
    let make = "mkdir -p m; echo new >m/config; head -c 8000000 /dev/zero >m/weights";
    let id = server.submit(json!({"command": make, "outputs": "m"}));
    server.finished(&id);
    server.write("back/m/config", "old");
    let run = ["run", "--model", "ppo", "--outputs", "m", "--download", "back", "--", make];
    let outputs = ["outputs", &id, "--to", "back"];
    for (words, signal) in [(&run[..], Signal::INT), (&outputs, Signal::INT), (&run, Signal::KILL)]
    {
        let mut cli = server.start("cli", server.command(words).env("STOKER_URL", &proxy));
        until("part of the model has arrived", || {
            let size = |name| server.path(&format!("back/{name}")).metadata().map(|it| it.len());
            files_in(&server, "back").iter().any(|name| size(name).is_ok_and(|it| it > 500_000))
        });
        cli.signal(signal);
        let (code, left) = (cli.exit_code(), files_in(&server, "back"));
        if signal == Signal::INT {
            assert_eq!((code, left.join(" ")), (Some(130), "m/config".into()));
        }
        assert!(!left.iter().any(|name| name.ends_with("weights")), "{left:?}");
        assert_eq!(server.read("back/m/config"), "old");
    }
    assert!(!server.read("cli.err").contains("panicked"));
    server.stoker(&outputs).succeeded();
    assert_eq!(server.read("back/m/weights").len(), 8_000_000);
}

#[test]
fn a_download_writes_through_no_link_that_leads_out_of_its_folder() {
    let server = Server::local("", &[]);
    let id = server.submit(json!({"command": "mkdir -p m/n; echo new >m/n/a", "outputs": "m"}));
    server.finished(&id);
    server.write("back/other", "");
    server.write("elsewhere/other", "");
    std::os::unix::fs::symlink("../elsewhere", server.path("back/m")).unwrap();
    server.stoker(&["outputs", &id, "--to", "back"]).exited(125).saying("leads out");
    assert!(!server.path("elsewhere/n").exists());
}

/// The text of a file in the folder that `run` has named after those words.
#[track_caller]
fn kept(desk: &Desk, told: &str, words: &str, name: &str) -> String {
    assert_has(told, words);
    let folder = told.split_once(words).unwrap().1.lines().next().unwrap();
    assert!(folder.starts_with(desk.path("data").to_str().unwrap()), "{told}");
    desk.read(&format!("{folder}/{name}"))
}

#[test]
fn with_no_server_a_checkpoint_that_has_not_come_back_is_kept() {
    let desk = Desk::new();
    let save = r#"echo w >"$STOKER_CHECKPOINT_DIR/last.pt""#;
    for code in [1, 0] {
        let ran = run_locally(&desk, json!({"command": format!("{save}; exit {code}")}));
        assert_eq!(kept(&desk, &ran.exited(code).stderr, "is kept in ", "last.pt"), "w\n");
    }

    let linked = format!(r#"{save}; ln -s "$STOKER_CHECKPOINT_DIR" ckpt"#);
    let ran = run_locally(&desk, json!({"command": linked, "outputs": "ckpt"})).succeeded();
    let id = text(&ran.objects()[0], "id").to_owned();
    assert_eq!(desk.read(&format!("stoker-outputs/{id}/ckpt/last.pt")), "w\n");
    assert!(!ran.stderr.contains("kept"), "{}", ran.stderr);
    assert_eq!(files_in(&desk, "data").len(), 2);

    let on_stop = format!("trap '{save}; exit' TERM; echo $$ >pid; {}", gate("never"));
    let mut run = desk.command(&["run", "--local", "--model", "ppo", "--", &on_stop]);
    let mut run = desk.start("run", &mut run);
    desk.pid_in("pid");
    run.signal(Signal::INT);
    assert_eq!(run.exit_code(), Some(130));
    assert_eq!(kept(&desk, &desk.read("run.err"), "is kept in ", "last.pt"), "w\n");
}

#[test]
fn with_no_server_outputs_that_are_not_downloaded_are_kept() {
    let desk = Desk::new();
    desk.write("back/m/in-the-way", "");
    let run = |flags: &[&str], command| {
        let words = [&["run", "--local", "--model", "ppo", "--outputs", "m"], flags];
        desk.stoker(&[&words.concat()[..], &["--", command]].concat())
    };
    for (flags, command, code) in [
        (&["--download", "back"][..], "echo 1 >m", 125),
        (&["--retries", "1"], "echo $STOKER_ATTEMPT >m; [ $STOKER_ATTEMPT = 2 ]", 0),
    ] {
        let told = run(flags, command).exited(code).stderr;
        assert_eq!(kept(&desk, &told, "attempt 1 are kept in ", "m"), "1\n");
        assert_eq!(told.matches("are kept").count(), 1, "{told}");
    }

    std::fs::remove_dir_all(desk.path("data/outputs")).unwrap();
    desk.write("data/outputs", "in the way");
    let told = run(&["--download", "back"], "echo weights >m").exited(125).stderr;
    assert_has(
        &desk.read(told.rsplit_once("as the tar file ").unwrap().1.lines().next().unwrap()),
        "weights",
    );
}
