//! Statistics, seeds, searches and early stopping, through real workers.

use serde_json::{Value, json};

use crate::support::{Desk, Server, assert_has, eventually, gate, text};

/// Shell that reports `r` at a step of ten.
pub(crate) fn report(step: &str, value: &str) -> String {
    format!(
        r#"echo "::progress {{\"step\": {step}, \"total\": 10, \"metrics\": {{\"r\": {value}}}}}""#
    )
}

/// A search in which trials 1 and 2 finish, 3 is hopeless and never ends by itself, and 4 is the best.
/// The third waits for `go` before it reports.
pub(crate) fn search(go: &str) -> Value {
    let command = format!(
        "if [ $N = 3 ]; then {}; {}; {}; fi\nfor step in $(seq 10); do {}; done",
        gate(go),
        report("2", "0"),
        gate("never"),
        report("$step", "$((step * N))"),
    );
    json!({"name": "search", "model": "ppo", "command": command, "matrix": {"N": "1..4"}, "parallel": 1, "rank": "max mean(r, 2)", "stop_early": true})
}

pub(crate) fn when_the_third_runs(server: &Server, id: &str) {
    eventually("the third trial runs", || {
        (server.get(&format!("/v1/jobs/{id}"))["jobs"][2]["state"] == "running").then_some(())
    });
}

/// The words of each line that has `word` in it.
fn row(table: &str, word: &str) -> String {
    let lines = table.lines().filter(|line| line.contains(word));
    lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_hopeless_trial_is_pruned_after_a_restart_and_fails_nothing() {
    let mut server = Server::local("", &[]);
    let id = server.submit(search("go"));
    when_the_third_runs(&server, &id);
    server.kill();
    server.restart();
    server.write("go", "");
    let table = server.stoker(&["wait", &id]).succeeded().stdout;
    assert_has(
        &table,
        "3 succeeded, 1 pruned; ranked by max mean(r, 2); stopping early saved about",
    );
    assert_has(&row(&table, " 38 "), "4 38 40");
    assert_has(&row(&table, "pruned at"), "3 0 0");

    let sweep = server.get(&format!("/v1/jobs/{id}"));
    let [first, second, third, best] = [0, 1, 2, 3].map(|at| &sweep["jobs"][at]);
    assert_eq!(json!([sweep["state"], third["reason"]]), json!(["succeeded", "pruned"]));
    assert_eq!(sweep["settings"][0]["runs"], json!([best["id"]]));
    assert_has(
        text(&third["message"]),
        &format!("{} at 3, {} at 1.5", text(&second["id"]), text(&first["id"])),
    );
    assert!(sweep["saved"]["gpu_s"].is_number());
}

#[test]
fn seeds_have_one_row_and_one_verdict_and_a_crashed_one_is_shown_and_retried_with_the_rest() {
    let server = Server::local("", &["--slots", "2"]);
    let command =
        format!("[ $A$SEED != b2 ] || [ -e fixed ] || exit 7; {}", report("1", "$((SEED * 10))"));
    let flags =
        ["run", "--model=ppo", "--seeds=3", "--matrix=A=a,b", "--gate=r >= 20", "--reports=out"];
    let table = server.stoker(&[&flags[..], &["--", &command]].concat()).exited(7).stdout;
    assert_has(&row(&table, " a "), " a 3/3 20 ± 10 ");
    assert_has(&row(&table, " b "), " b 2/3 20 ± 14.14 ");
    assert_has(&row(&table, " b "), "failed: exit_code in seed 2");
    assert_has(&server.read("out/result.env"), "STOKER_METRIC_R=20\n");

    server.write("fixed", "");
    let crashed = server.jobs().into_iter().find(|job| job["reason"] == "exit_code").unwrap();
    for id in [&crashed["id"], &crashed["sweep"]] {
        let again = server.stoker(&["retry", text(id)]).succeeded().stdout;
        let table = server.stoker(&["wait", again.trim()]).succeeded().stdout;
        assert_has(&table, "3 succeeded;");
        assert_has(&row(&table, " b "), " b 3/3 20 ± 10 ");
    }
}

#[test]
fn retrying_a_search_or_a_single_seed_runs_the_same_again() {
    let (server, command) = (Server::local("", &["--slots", "2"]), report("1", "${A:-2}"));
    for (flags, outcome) in [
        (&["--seeds=1"][..], "1 succeeded;"),
        (&["--matrix=A=1,2", "--trials=2"], "1 succeeded, 1 failed;"),
    ] {
        let first = server
            .stoker(
                &[&["submit", "--model=ppo", "--gate=r > 1"], flags, &["--", &command]].concat(),
            )
            .stdout;
        server.stoker(&["wait", first.trim()]).succeeded();
        let again = server.stoker(&["retry", first.trim()]).succeeded().stdout;
        assert_has(&server.stoker(&["wait", again.trim()]).succeeded().stdout, outcome);
    }
}

#[test]
fn a_search_from_flags_passes_on_its_best_setting_and_its_report_has_no_failure() {
    let (desk, command) = (Desk::new(), format!("{}; {}", report("1", "$X"), report("2", "0")));
    let run = |gate: &str| {
        let flags = [
            "run",
            "--local",
            "--model=ppo",
            "--matrix=X=uniform(0,1)",
            "--trials=4",
            "--reports=out",
        ];
        desk.stoker(&[&flags[..], &["--gate", gate, "--", &command]].concat())
    };
    assert_has(
        &run("max(r) > 0.75, r < 1").succeeded().stdout,
        "1 succeeded, 3 failed; ranked by max max(r)",
    );
    assert_has(&desk.read("out/junit.xml"), r#"tests="12" skipped="3" failures="0""#);
    assert_has(&desk.read("out/result.env"), "STOKER_METRIC_MAX_R=0.");
    run("max(r) > 1").exited(122);
    desk.stoker(&["validate", "--local", "--model=ppo", "--matrix=S=3..1", "--", "x"])
        .exited(123)
        .saying("--matrix: S: `3..1` is backwards");
}
