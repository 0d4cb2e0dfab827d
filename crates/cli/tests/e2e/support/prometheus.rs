//! A Prometheus of the test's own, with Stoker's alerts, that scrapes one dispatcher.

use std::process::Command;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::{Desk, Process, block_on, in_repository, private_address, until};

pub(crate) struct Prometheus {
    _process: Process,
    _desk: Desk,
    address: String,
    started: SystemTime,
}

impl Prometheus {
    /// It returns after the first scrape, from which increases count.
    pub(crate) fn scraping(target: &str, token: &str) -> Self {
        Self::with(Desk::new(), target, json!({"authorization": {"credentials": token}}))
    }

    /// `scrape` has more of its scrape config, whose paths are in `desk`.
    pub(crate) fn with(desk: Desk, target: &str, mut scrape: Value) -> Self {
        let address = private_address();
        scrape["job_name"] = "stoker".into();
        scrape["static_configs"] = json!([{"targets": [target]}]);
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [in_repository("deploy/prometheus/alerts.yaml")],
            "scrape_configs": [scrape],
        });
        desk.write("prometheus.yml", config.to_string());
        let mut command = Command::new("prometheus");
        command.current_dir(desk.path("")).arg(format!("--web.listen-address={address}"));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        let process = desk.start("prometheus", &mut command);
        let it = Self { _process: process, _desk: desk, address, started: SystemTime::now() };
        until("Prometheus has scraped", || {
            it.get("query", &[("query", "up")])["data"]["result"][0]["value"][1] == "1"
        });
        it
    }

    /// The answer of `/api/v1/<path>`, or null if there is none.
    pub(crate) fn get(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let url = format!("http://{}/api/v1/{path}", self.address);
        let url = reqwest::Url::parse_with_params(&url, query).unwrap();
        block_on(async {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
            client.get(url).send().await.ok()?.json().await.ok()
        })
        .unwrap_or_default()
    }

    /// The latest number of each series: now, or else at any time since Prometheus started.
    #[track_caller]
    pub(crate) fn numbers(&self, expression: &str, is_instant: bool) -> Vec<f64> {
        let [start, end] = [self.started, SystemTime::now()]
            .map(|it| it.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs().to_string());
        let answer = self.get(
            if is_instant { "query" } else { "query_range" },
            &[("query", expression), ("start", &start), ("end", &end), ("step", "1")],
        );
        assert_eq!(answer["status"], "success", "{expression}: {answer}");
        let latest = |series: &Value| {
            let point = series["values"].as_array().and_then(|it| it.last());
            point.unwrap_or(&series["value"])[1].as_str().unwrap().parse::<f64>().unwrap()
        };
        let all = answer["data"]["result"].as_array().unwrap();
        all.iter().map(latest).filter(|it| it.is_finite()).collect()
    }
}
