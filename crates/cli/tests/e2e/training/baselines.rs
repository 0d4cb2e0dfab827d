//! Gates on a baseline, and `stoker compare`, with real repositories.

use serde_json::{Value, json};

use super::searches::report;
use crate::support::gitlab::git;
use crate::support::{Ran, Server, assert_has, eventually, text};

/// It has a repository, whose job's `r` ends at `LEVEL` plus its seed.
fn start(config: &str) -> Server {
    let server = Server::local(config, &["--slots", "3"]);
    let command = format!("{}\n{}", report("1", "0"), report("2", "$((LEVEL + SEED))"));
    let job = json!({"name": "train", "model": "ppo", "workdir": ".", "command": command, "seeds": 3, "gates": ["r >= baseline"]});
    server.write("app/job.yaml", job.to_string());
    server.write("app/.stokerignore", "*.txt");
    git(&server, "app", &["add", "."]);
    git(&server, "app", &["commit", "--message=train"]);
    server
}

fn run(server: &Server, level: u32, flags: &[&str]) -> Ran {
    server.stoker(
        &[&["run", "app/job.yaml", "-o", "json", "-e", &format!("LEVEL={level}")], flags].concat(),
    )
}

fn gate(ran: Ran) -> Value {
    ran.objects()[0]["gates"][0].clone()
}

fn sweep(ran: Ran) -> String {
    text(&ran.objects()[0]["sweep"]).to_owned()
}

#[test]
fn a_change_is_held_to_the_clean_successful_runs_of_main_and_to_no_others() {
    let mut server = start("");
    run(&server, 100, &[])
        .succeeded()
        .saying("a baseline needs 3 runs, and main has 0, so it needs 3 more");
    server.write("app/notes.txt", "This is not sent.");
    run(&server, 101, &[])
        .succeeded()
        .saying("cannot tell: 103 in 3 runs against 102 in 3 runs on main");
    run(&server, 101, &[]).succeeded();

    // None of these joins it.
    run(&server, 50, &[]).exited(122);
    run(&server, 500, &["--name=other"]).succeeded();
    run(&server, 500, &["--project=other"]).succeeded();
    run(&server, 500, &["--matrix=LR=1"]).succeeded();
    server.write("app/new.py", "");
    run(&server, 500, &[])
        .succeeded()
        .saying("will not join the baseline, because new.py is not as committed");
    git(&server, "app", &["add", "new.py"]);
    run(&server, 500, &[]).succeeded().saying("will not join the baseline");
    git(&server, "app", &["checkout", "-b", "topic"]);
    git(&server, "app", &["commit", "--message=change"]);
    run(&server, 500, &[]).succeeded().saying("passed; better");

    server.kill();
    server.restart();
    let worse = run(&server, 90, &[]).exited(122).saying(
        "worse: 92 in 3 runs against 102.5 in 9 runs on main (6 distinct), a difference of -10.5 \
         (95% interval -12.23 to -8.769)",
    );
    let commit = git(&server, "app", &["rev-parse", "HEAD"]);
    let revision =
        json!({"commit": commit, "branch": "topic", "clean": true, "merge_request": false});
    assert_eq!(worse.objects()[0]["revision"], revision);
    assert_eq!(gate(worse)["difference"]["verdict"], "worse");
    assert_eq!(gate(run(&server, 102, &[]).succeeded())["difference"]["verdict"], "cannot_tell");
    assert_eq!(
        gate(run(&server, 102, &["--baseline=topic"]))["baseline"]["values"]
            .as_array()
            .unwrap()
            .len(),
        6
    );
}

#[test]
fn a_baseline_that_is_thin_says_why_and_a_crash_is_never_called_better() {
    let server = start("");
    run(&server, 100, &["--gate=max(r) >= baseline"]).succeeded().saying("it joins the baseline");
    (0..3).for_each(|_| drop(run(&server, 100, &["--gate=r > 0"]).succeeded()));
    (0..2).for_each(|_| drop(run(&server, 100, &["--name=pair", "--seeds=2"]).succeeded()));
    git(&server, "app", &["checkout", "-b", "topic"]);
    run(&server, 1, &["--gate=max(R) >= baseline"]).exited(122).saying("in 3 runs on main");
    run(&server, 1, &["--gate=min(r) >= baseline"])
        .succeeded()
        .saying("against main: cannot tell")
        .saying("12 others lack this statistic");
    run(&server, 1, &["--name=pair", "--seeds=2"]).succeeded().saying("2 others only repeat those");
    run(&server, 1, &["--baseline=master"])
        .succeeded()
        .saying("this repository has no branch master");

    let command = r#"echo '::progress {"metrics": {"r": 999, "IoU=0.5": 1}}'; [ $SEED != 2 ]"#;
    let id = server.stoker(&["submit", "app/job.yaml", "--", command]).succeeded().stdout;
    let said = server
        .stoker(&["wait", id.trim()])
        .exited(1)
        .saying("against main: failed: exit_code in seed 2")
        .stderr;
    assert!(said.contains("IoU=0.5") && !said.contains("better"), "{said}");
}

#[test]
fn runs_leave_a_baseline_with_their_records() {
    let server = start("storage: {retention: {jobs: 1s, logs: 1s, outputs: 1s}}");
    run(&server, 100, &[]).succeeded();
    eventually("the runs have gone", || server.jobs().is_empty().then_some(()));
    run(&server, 1, &[]).saying("main has 0");
}

#[test]
fn two_sweeps_or_one_and_its_baseline_are_set_side_by_side_and_text_stays_text_in_markdown() {
    let server = start("");
    let (name, value) = ("--name=``@all | <b>x</b>", "--matrix=NET=[a](b) | `c`,\\|");
    let old = sweep(run(&server, 100, &[name, value]).succeeded());
    let new = sweep(run(&server, 90, &[name, value]).exited(122));

    let plain = server.stoker(&["compare", &old, &new]).succeeded().stdout;
    let words = plain.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&words, &format!("{new} against {old}: worse"));
    assert_has(&words, "r 102 ± 1 92 ± 1 -10 -12.27 to -7.733 worse");
    assert_has(&words, "Curve of r ▁█ ▁█");
    assert_has(
        &words,
        &format!("Commit {:.8} on main", git(&server, "app", &["rev-parse", "HEAD"])),
    );
    assert_eq!(
        server.get(&format!("/v1/jobs/{old}/compare?against={new}"))["metrics"][0]["difference"]["verdict"],
        "better"
    );

    let markdown = server.stoker(&["compare", &new, "-o", "markdown"]).succeeded().stdout;
    let (mut outside, mut inside) = (String::new(), Vec::new());
    for event in pulldown_cmark::Parser::new_ext(&markdown, pulldown_cmark::Options::all()) {
        use pulldown_cmark::{Event, Tag};
        match event {
            Event::Text(text) => outside += &text,
            Event::Code(code) => inside.push(code.to_string()),
            Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Link { .. }) => {
                panic!("{markdown}")
            }
            _ => {}
        }
    }
    assert_has(&outside, "against : worse");
    assert!(!outside.contains(['@', '|', '`', '<']), "{outside}");
    for text in ["``@all | <b>x</b>", "NET=[a](b) | `c`", "NET=\\|", "main"] {
        assert!(inside.contains(&text.to_owned()), "{text} is not in {inside:?}");
    }
    server.stoker(&["ps", "-o", "markdown"]).exited(123).saying("only for `compare`");
}
