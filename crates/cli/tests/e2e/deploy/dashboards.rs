//! The dashboards' queries and the alerts, in a real Prometheus.

use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};
use stoker_common::Timestamp;

use crate::scaling::{on_command, until_no_nodes};
use crate::support::gitlab::Gitlab;
use crate::support::lab::Corner;
use crate::support::nats::Nats;
use crate::support::prometheus::Prometheus;
use crate::support::{PATIENCE, Server, assert_has, gate, in_repository, run_with_input, until};

fn read(path: &str) -> String {
    std::fs::read_to_string(in_repository(path)).unwrap()
}

fn boards() -> [Value; 3] {
    ["capacity", "jobs", "cost"].map(|name| {
        serde_json::from_str(&read(&format!("deploy/grafana/dashboards/{name}.json"))).unwrap()
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each query's panel and numbers, with the variables filled in as Grafana would.
fn show(prometheus: &Prometheus, pool: &str, project: &str) -> Vec<(String, Vec<f64>)> {
    let variables = [
        ("$pool", pool),
        ("$project", project),
        ("$__range", "1h"),
        ("$__interval", "10m"),
        ("$__rate_interval", "10m"),
    ];
    let mut shown = Vec::new();
    for panel in boards().iter().flat_map(|board| items(&board["panels"])) {
        for target in items(&panel["targets"]) {
            let query = target["expr"].as_str().unwrap().to_owned();
            let query = variables.iter().fold(query, |it, (name, value)| it.replace(name, value));
            let numbers = prometheus.numbers(&query, target["instant"] == true);
            shown.push((panel["title"].as_str().unwrap().to_owned(), numbers));
        }
    }
    shown
}

/// Waits until `faults` finds none, and fails with those that stay.
#[track_caller]
fn until_faultless(faults: impl Fn() -> Vec<String>) {
    let started = Instant::now();
    until("the dashboards are right", || {
        let found = faults();
        assert!(found.is_empty() || started.elapsed() < PATIENCE / 3, "{found:#?}");
        found.is_empty()
    });
}

/// The headlines that are more than `slack`, as a share, from what they should be.
fn wrong(shown: &[(String, Vec<f64>)], slack: f64, expected: &[(&str, f64)]) -> Vec<String> {
    let fault = |(title, value): &(&str, f64)| {
        let (_, numbers) = shown.iter().find(|(it, _)| it == title).unwrap();
        let is_right = matches!(numbers[..], [it] if (it - value).abs() <= slack * value);
        (!is_right).then(|| format!("{title} is {numbers:?}, and should be {value}"))
    };
    expected.iter().filter_map(fault).collect()
}

/// One node boots. Two jobs succeed, one fails twice, one runs on, and one waits behind it.
fn work(server: &Server, nats: &Nats, gitlab: &Gitlab) {
    server.program("nvidia-smi", "echo 90, 1, 2, 0");
    server.finished(&server.submit(json!({"command": "sleep 1"})));
    server.finished(&server.submit(json!({"command": "exit 3", "retries": 1})));
    gitlab.run(json!({"script": ["true"], "env": {"GIT_STRATEGY": "none"}})).succeeded();
    let id = server.submit(json!({"command": gate("go")}));
    server.job_when(&id, "its GPU is read", |job| job["progress"]["gpu"]["utilization"] == 90);
    nats.publish("stoker.submit.vision", json!({"model": "ppo", "command": "true"}));
}

#[test]
#[ignore = "needs the lab; run scripts/test deploy"]
fn every_panel_has_data_and_the_headlines_are_right() {
    let (corner, nats, gitlab) = (Corner::new(), Nats::start(), Gitlab::start());
    let server = corner.serve(|config| {
        on_command(&corner, config);
        (config["nats"], config["gitlab"]) = (json!({"url": nats.url}), gitlab.settings(&["rl"]));
        config["projects"] = json!({"default": {"monthly_budget": 1000}, "vision": {}});
        let pool = &mut config["pools"]["ci-rl"];
        (pool["max"], pool["idle_timeout"]) = (1.into(), "1h".into());
        pool["price"] = json!({"hourly": 3600, "increment": "1s", "minimum": "1s"});
        pool["template"]["spec"]["containers"][0]["env"] =
            json!([{"name": "PATH", "value": "/desk:/usr/bin:/bin"}]);
    });
    let reader = server.stoker(&["token", "create", "prometheus", "--role", "read_only"]);
    let prometheus = Prometheus::scraping(&server.address, reader.succeeded().stdout.trim());
    work(&server, &nats, &gitlab);

    let time_to_start = |job: &Value| {
        let [submitted, started] = [&job["submitted_at"], &job["attempts"][0]["started_at"]]
            .map(|time| time.as_str().unwrap().parse::<Timestamp>().unwrap());
        started.since(submitted).as_seconds()
    };
    let started = server.get("/v1/jobs?project=default");
    let mean = items(&started["jobs"]).map(time_to_start).sum::<f64>() / 4.0;
    until_faultless(|| {
        let shown = show(&prometheus, ".*", ".*");
        let empty = shown.iter().filter(|(_, numbers)| numbers.is_empty());
        let mut faults: Vec<_> = empty.map(|(title, _)| format!("{title} has no data")).collect();
        let headlines = [
            ("Queued", 1.0),
            ("Running", 1.0),
            ("Finished", 3.0),
            ("Success rate", 2.0 / 3.0),
            ("Why jobs failed", 1.0),
            ("Why attempts were retried", 1.0),
            ("Mean time to start", mean),
            ("Warm starts", 0.75),
            ("GPUs ready", 1.0),
            ("GPUs allocated", 1.0),
            ("GPU use", 0.9),
            ("NATS connected", 1.0),
            ("Events waiting for NATS", 0.0),
        ];
        faults.extend(wrong(&shown, 0.01, &headlines));
        faults
    });
    let others = show(&prometheus, ".*", "vision");
    assert_eq!(
        wrong(&others, 0.0, &[("Queued", 1.0), ("Running", 0.0), ("Finished", 0.0)]),
        [""; 0]
    );
    let others = show(&prometheus, "ci-training", ".*");
    assert_eq!(wrong(&others, 0.0, &[("Queued", 0.0), ("GPUs ready", 0.0)]), [""; 0]);

    server.write("go", "");
    until("every job has ended", || server.jobs().iter().all(|it| !it["finished_at"].is_null()));
    server.stoker(&["pools", "drain", "ci-rl"]).succeeded();
    until_no_nodes(&server);
    let bill = server.get("/v1/cost?by=pool");
    let [total, training] = ["total_cost", "training_cost"]
        .map(|part| items(&bill["lines"]).map(|it| it[part].as_f64().unwrap()).sum::<f64>());
    assert!(training > 1.0 && total > training, "{bill}");
    until_faultless(|| {
        let shown = show(&prometheus, ".*", ".*");
        let sums = [
            ("Spent", total),
            ("Spent on training", training / total),
            ("Paid time that trained", training / total),
            ("Per successful job", total / 4.0),
        ];
        // `increase` stretches what it has seen by up to a scrape at each end.
        [wrong(&shown, 0.001, &[("This month", total)]), wrong(&shown, 0.1, &sums)].concat()
    });

    for variable in boards().iter().flat_map(|board| items(&board["templating"]["list"])).skip(1) {
        let Some(query) = variable["query"].as_str().unwrap().strip_prefix("label_values(") else {
            continue;
        };
        let (metric, label) = query.trim_end_matches(')').split_once(", ").unwrap();
        let values = prometheus.get(&format!("label/{label}/values"), &[("match[]", metric)]);
        assert!(items(&values["data"]).count() >= 2, "{query}: {values}");
    }

    // An alert on a metric that is not there would never fire.
    let rules = prometheus.get("rules", &[]);
    for rule in rules["data"]["groups"][0]["rules"].as_array().unwrap() {
        assert_eq!(rule["health"], "ok", "{rule}");
        let words =
            rule["query"].as_str().unwrap().split(|it: char| !it.is_alphanumeric() && it != '_');
        // These are served only with failover or a credential that expires, whose tests look for them.
        let optional = ["stoker_leader", "stoker_credential_expiry_timestamp_seconds"];
        for metric in words.filter(|it| it.starts_with("stoker_") && !optional.contains(it)) {
            assert!(!prometheus.numbers(metric, false).is_empty(), "{metric} is not served");
        }
    }
    let manual = read("docs/reference/metrics.md");
    let served = server.get("/metrics");
    let lines = Vec::from_iter(served.as_str().unwrap().lines());
    for pair in lines.windows(2) {
        let Some(line) = pair[0].strip_prefix("# TYPE ") else { continue };
        let (name, kind) = line.split_once(' ').unwrap();
        let labels = pair[1].split(['{', ',']).skip(1).filter_map(|it| it.split_once('='));
        let labels = labels.filter(|it| it.0 != "le").map(|it| format!("`{}`", it.0));
        let (end, labels) =
            (if kind == "counter" { "_total" } else { "" }, Vec::from_iter(labels).join(", "));
        assert_has(&manual, &format!("| `{name}{end}` | {kind} | {labels} |"));
    }
}

#[test]
#[ignore = "needs promtool; run scripts/test deploy"]
fn the_alerts_fire_when_they_should() {
    let tests = in_repository("deploy/prometheus/alerts.test.yaml");
    run_with_input(Command::new("promtool").args(["test", "rules"]).arg(tests), "").succeeded();
}

#[test]
fn each_alert_has_a_test_and_links_to_its_entry_in_the_runbook() {
    let alerts: Value = serde_saphyr::from_str(&read("deploy/prometheus/alerts.yaml")).unwrap();
    let (tests, runbook) = (read("deploy/prometheus/alerts.test.yaml"), read("docs/runbook.md"));
    let rules = alerts["groups"][0]["rules"].as_array().unwrap();
    assert_eq!(rules.len(), runbook.matches("\n## ").count());
    for rule in rules {
        let name = rule["alert"].as_str().unwrap();
        assert_has(&tests, &format!("alertname: {name}"));
        assert_has(&runbook, &format!("\n## {name}\n"));
        let link = format!("docs/runbook.md#{}", name.to_lowercase());
        assert_eq!(rule["annotations"]["runbook_url"], link);
    }
}

#[test]
fn a_project_s_counters_start_at_zero_again_after_a_restart() {
    let mut server = Server::local("", &[]);
    server
        .stoker(&["run", "--project", "vision", "--model", "ppo", "--", "sleep", "0.1"])
        .succeeded();
    server.kill();
    server.restart();
    let zero = r#"stoker_starts_total{pool="ci-rl",project="vision",warmth="warm"} 0"#;
    assert_has(server.get("/metrics").as_str().unwrap(), zero);
}
