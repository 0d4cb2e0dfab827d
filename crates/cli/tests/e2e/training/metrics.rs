//! Progress from a library's own output, its history, and gates.

use serde_json::json;

use super::{run_locally, text};
use crate::support::{Desk, Server, assert_has, gate, in_repository, until};

fn replay(recording: &str) -> String {
    format!(
        "cat {}",
        in_repository(&format!("crates/worker/tests/fixtures/{recording}.log")).display()
    )
}

#[test]
fn a_library_s_metrics_are_live_have_a_history_and_outlast_a_restart() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": format!("{}; {}", replay("sb3"), gate("go"))}));
    server.job_when(&id, "it has reported", |job| job["progress"]["metrics"]["reward"] == 29.5);
    assert_has(&server.stoker(&["ps"]).stdout, "step 768  reward=29.5");
    let reward = |server: &Server| {
        server.get(&format!("/v1/jobs/{id}/metrics"))["metrics"]["reward"].clone()
    };
    until("the history has come", || reward(&server)["value"] == json!([22.3, 27.0, 29.5]));

    server.write("go", "");
    server.finished(&id);
    server.restart();
    assert_eq!(reward(&server)["step"], json!([256, 512, 768]));
    let table = server.stoker(&["metrics", &id]).succeeded().stdout;
    assert_has(
        &table.split_whitespace().collect::<Vec<_>>().join(" "),
        "reward 22.3 22.3 29.5 29.5 ▁▆█",
    );
}

#[test]
fn nan_is_a_value_and_a_metric_s_name_is_only_text_in_a_csv() {
    let server = Server::local("", &[]);
    let own = r#"echo '::progress {"metrics": {"=1+1,\"a\"": -2}}'"#;
    let id = server.submit(json!({"command": format!("{}; {own}", replay("trainer_diverged"))}));
    assert_eq!(server.finished(&id)["progress"]["metrics"]["eval_loss"], "NaN");
    let csv = server.stoker(&["metrics", &id, "-o", "csv"]).succeeded().stdout;
    let rows: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).into_records().flatten().collect();
    assert_eq!([&rows[0][1], &rows[0][4]], ["'=1+1,\"a\"", "-2"]);
    assert!(rows.iter().any(|row| (&row[1], &row[4]) == ("grad_norm", "NaN")));
    server.stoker(&["ps", "-o", "csv"]).exited(123).saying("csv is only for");
}

#[test]
fn a_job_that_counts_its_steps_has_a_finish_estimate() {
    let server = Server::local("", &[]);
    let frame = r"printf '\r  0%%|  | %d/9999 [00:01<09:00, 9it/s]' $n";
    let command = format!("for n in $(seq 9999); do [ -e go ] && break; {frame}; sleep 0.05; done");
    let id = server.submit(json!({"command": command}));
    let job = server.job_when(&id, "its end is in sight", |job| {
        job["progress"]["estimated_finish"].is_string()
    });
    assert!(text(&job["progress"], "estimated_finish") > text(&job, "started_at"));
    server.write("go", "");
}

#[test]
fn a_gate_decides_the_exit_code_and_the_outputs_come_back_either_way() {
    let desk = Desk::new();
    let run = |gate: &str| {
        run_locally(
            &desk,
            json!({"command": replay("keras_fit") + " | tee m", "gates": gate, "outputs": "m"}),
        )
    };
    run("val_accuracy > 0.4").succeeded();
    run("val_accuracy > 0.9")
        .exited(122)
        .saying("missed `val_accuracy > 0.9` (val_accuracy is 0.4219)")
        .saying("outputs: 1 file");
    run("acc > 0.4")
        .exited(122)
        .saying("(acc was never reported)")
        .saying("hint: it reported accuracy, epoch");
}

#[test]
fn a_gate_that_printed_digits_cannot_decide_is_decided_by_a_file() {
    let desk = Desk::new();
    desk.write("code/runs/metrics.csv", "step,val_loss\n1,0.00001\n");
    let run = |then: &str, metrics: Option<String>| {
        let command = format!("echo 'val_loss: 0.000'; {then}");
        let gates = "val_loss < 0.0001";
        run_locally(
            &desk,
            json!({"command": command, "gates": gates, "workdir": "code", "metrics": metrics}),
        )
    };
    run("", None)
        .exited(122)
        .saying("val_loss was printed as 0 ± 5.000e-4, too few digits to tell")
        .saying(r#"print `::progress {"metrics": {"val_loss": NUMBER}}`"#);
    run("echo 2,0.0004 >>runs/metrics.csv", None).exited(122).saying("(val_loss is 0.0004)");
    let outside = format!("{}/$STOKER_JOB_ID.csv", desk.path("").display());
    run(&format!("cp runs/metrics.csv {outside}"), Some(outside)).succeeded();
}

#[test]
fn a_file_of_metrics_is_read_while_the_job_runs() {
    let server = Server::local("", &[]);
    let write = r#"printf 'step,loss\n7,0.125\n' >"$STOKER_CHECKPOINT_DIR/metrics.csv""#;
    let id = server.submit(json!({"command": format!("{write}; {}", gate("go"))}));
    let expected = json!({"step": 7, "total": null, "metrics": {"loss": 0.125}});
    until("it has been read", || server.job(&id)["progress"] == expected);
    server.write("go", "");
}

#[test]
fn what_could_never_be_judged_is_refused_at_submit() {
    let refused = |mut spec: serde_json::Value, why: &str| {
        (spec["command"], spec["matrix"]) = (json!("true"), json!({"A": [1]}));
        run_locally(&Desk::new(), spec).exited(123).saying(why);
    };
    refused(
        json!({"gates": ["a > 2", "b > 0", "a <= 2"]}),
        "no value can meet `a > 2` and `a <= 2`",
    );
    refused(json!({"gates": ["a >= 2", "a <= 2", "a != 2"]}), "no value can meet");
    refused(json!({"rank": "max reward, min loss"}), "rank: takes one metric");
    refused(json!({"metrics": "$HOME/runs"}), "metrics: is one folder or file");
}

#[test]
fn names_that_differ_only_in_punctuation_stay_apart_in_reports() {
    let desk = Desk::new();
    let report = r#"echo '::progress {"metrics": {"val/loss": 1, "val_loss": 2}}'"#;
    desk.stoker(&["run", "--local", "--model", "ppo", "--reports", "out", "--", report])
        .succeeded();
    assert_has(
        &desk.read("out/result.env"),
        "STOKER_METRIC_VAL__LOSS=1\nSTOKER_METRIC_VAL_LOSS=2\n",
    );
    assert_has(&desk.read("out/metrics.txt"), "val__loss 1\nval_loss 2\n");
}
