//! `stoker simulate`.

use serde_json::Value;

use crate::support::{Desk, Ran, Server, assert_has};

const TRACE: &str =
    "submit_s,duration_s,gpus,user\n0,600,1,a\n100,60,8,b\n4000,300,1,a\n4000,300,1,\n";

fn policy(ran: &Ran, name: &str) -> Value {
    let mut lines = ran.stdout.lines().map(|line| line.parse::<Value>().unwrap());
    lines.find(|it| it["policy"] == name).unwrap()
}

#[test]
fn a_trace_gives_a_line_for_each_policy_and_a_chart() {
    let desk = Desk::new();
    desk.write("trace.csv", TRACE);
    let ran = desk.stoker(&["simulate", "trace.csv", "--chart", "chart.svg"]).succeeded();
    assert_has(&ran.stderr, "skipped: 1. The first: gpus:");
    insta::assert_snapshot!(ran.stdout);
    assert_eq!(desk.read("chart.svg").matches("<circle").count(), ran.stdout.lines().count() - 1);

    let simulate = |flags: &str| {
        let words = format!("simulate trace.csv -o json {flags}");
        policy(&desk.stoker(&words.split(' ').collect::<Vec<_>>()).succeeded(), "stoker")
    };
    let quick = simulate("--boot 10s --driver 0s --pull 5s");
    assert_eq!((&quick["jobs"], &quick["p95_wait_s"]), (&3.into(), &15.0.into()));
    assert_eq!(simulate("--max 1")["p95_wait_s"], 485.0);
    assert_eq!(simulate("--minimum 2h")["cost"], 4.0);
}

#[test]
fn a_warm_window_can_be_tried_on_real_pools() {
    let desk = Desk::new();
    desk.write("trace.csv", "submit_s,duration_s,gpus\n0,60,1\n32400,600,4\n");
    let pool = "node: {gpus: 4, gpu_memory: 24GB, cpus: 8, memory: 48Gi}, selector: {a: b}, max: 2, \
                provider: {type: autoscaler}, warm: [{cron: '0 9 * * 1', for: 1h}]";
    desk.write(
        "c.yaml",
        format!("{{kinds: {{rl: {{pools: [p], image: i}}}}, pools: {{p: {{{pool}}}}}}}"),
    );
    let ran =
        desk.stoker(&["simulate", "trace.csv", "--config", "c.yaml", "-o", "json"]).succeeded();
    assert_eq!(policy(&ran, "stoker")["mean_wait_s"], 92.5);
    assert_eq!(policy(&ran, "tuned-5m")["mean_wait_s"], 185.0);
}

#[test]
fn a_dispatcher_s_own_jobs_can_be_replayed() {
    let server = Server::local("", &[]);
    server.stoker(&["simulate", "--history"]).exited(123).saying("there are no jobs");
    server.stoker(&["run", "--model", "ppo", "--matrix", "N=1,2,3", "--", "true"]).succeeded();
    for flags in [&[][..], &["--config", "stoker.yaml"]] {
        let ran = server.stoker(&[&["simulate", "--history", "-o", "json"], flags].concat());
        let own = policy(&ran.succeeded(), "stoker");
        assert_eq!((&own["jobs"], &own["mean_wait_s"]), (&3.into(), &185.0.into()));
    }
}

#[test]
fn a_bad_trace_is_refused_with_its_line_and_column() {
    let desk = Desk::new();
    desk.write("trace.csv", TRACE.replace("4000,300,1,a", "4000,5m,1,a"));
    desk.stoker(&["simulate", "trace.csv"]).exited(123).saying("trace.csv:4: duration_s: `5m`");
}
