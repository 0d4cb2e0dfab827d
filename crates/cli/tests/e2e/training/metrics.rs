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
