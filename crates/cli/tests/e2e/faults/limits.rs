//! What happens past each limit, and to those who read slowly.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use reqwest::Method;
use serde_json::json;

use super::{JOB, call, contents, token};
use crate::support::{
    Server, TOKEN, TRUSTING, assert_has, block_on, gate, in_repository, run_with_input, until,
};

#[test]
fn a_full_queue_refuses_its_own_project_and_still_knows_a_key() {
    let server =
        Server::local("limits: {max_queued: 3}\nprojects: {default: , big: {max_queued: 4}}", &[]);
    server.stoker(&["pools", "pause", "ci-rl"]).succeeded();
    let (keyed, sweep) =
        ("{model: ppo, command: x, key: k}", "{model: ppo, command: x, matrix: {A: [1, 2, 3]}}");
    let statuses =
        |path, jobs: &[&str]| jobs.iter().map(|job| server.post(path, job).0).collect::<Vec<_>>();
    assert_eq!(
        statuses("/v1/jobs", &[keyed, sweep, JOB, JOB, JOB, keyed]),
        [201, 429, 201, 201, 429, 200]
    );
    assert_eq!(statuses("/v1/jobs?project=big", &[keyed, sweep, JOB]), [201, 201, 429]);
    server.stoker_as(TOKEN, "submit --model ppo -- x").exited(123).saying("its `max_queued` of 3");
    server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    until("there is room again", || server.post("/v1/jobs", JOB).0 == 201);
}

#[test]
fn a_token_that_asks_too_often_slows_only_itself_and_the_cli_waits() {
    let server = Server::local(&format!("{TRUSTING}limits: {{requests_per_second: 10}}"), &[]);
    let greedy = token(&server, "greedy --project p");
    let mut answers =
        std::iter::repeat_with(|| call(&server, &greedy, "GET /v1/pools", "")).take(5000);
    let (_, problem) = answers.find(|(status, _)| *status == 429).unwrap();
    assert_eq!(problem["code"], "rate_limited");
    assert_has(problem["detail"].as_str().unwrap(), "`limits.requests_per_second`");
    assert_eq!(server.post("/v1/jobs", JOB).0, 201);
    server.stoker_as(&greedy, "run --model ppo -- true").succeeded();
}

#[test]
fn a_log_that_is_too_long_keeps_its_start_and_its_end() {
    let server = Server::local("storage: {max_log: 8Mi}", &[]);
    let id = server.submit(json!({"command": "seq 1 4000000"}));
    assert_eq!(server.finished(&id)["state"], "succeeded");
    let (whole, log): (String, _) =
        ((1..=4_000_000).map(|n| format!("{n}\n")).collect(), server.log(&id));
    let (start, rest) = log.split_once("\nstoker: ").unwrap();
    let (left_out, end) = rest
        .split_once(" bytes are left out here, because the log is over `storage.max_log`\n")
        .unwrap();
    assert!(
        whole.starts_with(start)
            && whole.ends_with(end)
            && start.len() >= 1 << 20
            && end.len() >= 7 << 20
    );
    assert_eq!(start.len() + left_out.parse::<usize>().unwrap() + end.len(), whole.len());
    assert!(server.get(&format!("/v1/jobs/{id}/logs")) == log);
    assert!(
        contents(&server.path("data/objects/logs")).values().map(Vec::len).sum::<usize>()
            <= 12 << 20
    );

    // A response that is cut off at the gap still gives what is before it, however little.
    let offset = start.len() - 20;
    let path = format!("/v1/jobs/{id}/logs?contiguous&offset={offset}");
    let request = server.request(Method::GET, &path).bearer_auth(TOKEN);
    let last = block_on(async { request.send().await?.chunk().await });
    assert_eq!(last.unwrap().unwrap(), start[offset..]);
}

#[test]
fn readers_that_never_read_hold_up_neither_a_job_nor_the_engine() {
    let server = Server::local("", &[]);
    let id = server.submit(
        json!({"command": format!("{}; head -c 100000000 /dev/zero; echo end", gate("go"))}),
    );
    let _readers =
        [format!("/v1/jobs/{id}/logs?follow"), "/v1/events?after=0".to_owned()].map(|path| {
            let mut reader = TcpStream::connect(&server.address).unwrap();
            write!(
                reader,
                "GET {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n\r\n"
            )
            .unwrap();
            reader.peek(&mut [0]).unwrap();
            reader
        });
    // Far more events than a socket has room for.
    server.stoker(&["pools", "pause", "ci-training"]).succeeded();
    let labels: serde_json::Map<_, _> =
        (0..60).map(|n| (format!("l{n}"), "x".repeat(250).into())).collect();
    let matrix = json!({"A": (0..400).collect::<Vec<_>>()});
    let sweep =
        server.submit(json!({"model": "mlp", "command": "x", "labels": labels, "matrix": matrix}));
    server.stoker(&["cancel", &sweep]).succeeded();
    server.write("go", "");
    assert_eq!(server.finished(&id)["state"], "succeeded");
    assert_eq!(server.get(&format!("/v1/jobs/{id}/logs?last=4")), "end\n");
}

#[test]
fn bombs_are_refused_by_a_dispatcher_whose_memory_is_capped() {
    let mut server = Server::local("storage: {max_workdir: 1Mi}", &[]);
    server.process().cap_memory(512 << 20);
    let laughs: String =
        (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let wide: Vec<_> = (0..16).map(|n| format!("V{n}: [1, 2, 3, 4, 5, 6, 7, 8]")).collect();
    let big = "x".repeat(900_000);
    let bombs = [
        ("x".repeat(2 << 20), 413),
        ("[".repeat(500_000), 400),
        (
            format!("env:\n  a0: &a0 x\n{}", laughs.replace("\n", "\n  ").trim_end())
                .replace("x\na1", "x\n  a1"),
            400,
        ),
        (format!("{{model: ppo, command: [&a {big}, {}]}}", "*a,".repeat(999)), 400),
        (format!("{{model: ppo, command: x, matrix: {{{}}}}}", wide.join(",")), 400),
        (format!("{{model: ppo, command: x, name: {big}}}"), 400),
    ];
    std::thread::scope(|scope| {
        for (bomb, expected) in bombs.iter().cycle().take(8 * bombs.len()) {
            let server = &server;
            scope.spawn(move || {
                let request = server.request(reqwest::Method::POST, "/v1/jobs").bearer_auth(TOKEN);
                match crate::support::block_on(async { request.body(bomb.clone()).send().await }) {
                    Ok(answer) => assert!(
                        answer.status() == *expected && answer.content_length() < Some(1000)
                    ),
                    // A refusal may come before the whole body has been sent.
                    Err(_) => assert_eq!(*expected, 413),
                }
            });
        }
    });
    let id = server.submit(json!({"command": "true"}));
    assert_eq!(server.finished(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs schemathesis; run scripts/test faults"]
fn every_answer_is_as_the_openapi_document_says() {
    let server = Server::local("", &[]);
    // The jobs that it makes up must never run.
    for pool in ["ci-rl", "ci-training", "ci-compile-cpu"] {
        server.stoker(&["pools", "pause", pool]).succeeded();
    }
    server.submit(json!({"command": "true"}));
    let mut schemathesis = Command::new("schemathesis");
    schemathesis
        .arg("--config-file")
        .arg(in_repository("crates/cli/tests/e2e/faults/schemathesis.toml"));
    schemathesis.args(["run", &format!("http://{}/openapi.json", server.address)]);
    schemathesis
        .args(["--header", &format!("Authorization: Bearer {TOKEN}")])
        .current_dir(server.path(""));
    assert_has(&run_with_input(&mut schemathesis, "").succeeded().stdout, " passed");
    assert!(server.jobs().iter().all(|job| job["attempts"] == json!([])));
}

#[test]
fn a_sweep_s_jobs_read_back_whole_though_what_they_share_is_stored_once() {
    let mut server = Server::local("", &[]);
    server.stoker(&["pools", "pause", "ci-rl"]).succeeded();
    let long = |n| format!("{n:0>250}");
    let labels = serde_json::Value::from_iter((0..64).map(|n| (long(n), long(n))));
    let id = server.submit(json!({
        "command": r#"echo '::progress {"metrics": {"reward": 3}}'; touch m"#,
        "labels": labels,
        "outputs": "m",
        "gates": "reward > 2",
        "matrix": {"N": Vec::from_iter(0..10)},
    }));
    let sweep = server.job(&id);
    server.restart();
    let fields = |jobs: &serde_json::Value| {
        let of = |job| {
            ["labels", "outputs", "gates"].map(|field| serde_json::Value::get(job, field).cloned())
        };
        jobs.as_array().unwrap().iter().map(of).collect::<Vec<_>>()
    };
    let with = |value, passed| {
        let gates = json!([{"gate": "reward > 2", "value": value, "passed": passed}]);
        vec![[labels.clone(), json!(["m"]), gates].map(Some); 10]
    };
    assert_eq!(fields(&sweep["jobs"]), with(None, None));
    assert_eq!(fields(&server.get("/v1/jobs")["jobs"]), with(None, None));
    server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    server.stoker(&["wait", &id]).succeeded();
    assert_eq!(fields(&server.job(&id)["jobs"]), with(Some(3.0), Some(true)));
}
