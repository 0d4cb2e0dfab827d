//! Projects' webhooks.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::hmac;
use serde_json::{Value, json};

use super::sharing::priced;
use crate::support::{Desk, Server, assert_has, eventually, serve_fake, text, until};

const KEY: &[u8; 32] = b"thirty-two bytes to sign things.";

type Delivery = (HeaderMap, String);

struct Receiver {
    /// What it answers, and each delivery that it has had.
    state: Arc<Mutex<(StatusCode, Vec<Delivery>)>>,
    desk: Desk,
    _server: tokio::task::JoinSet<()>,
}

impl Receiver {
    fn new(status: StatusCode) -> Self {
        let (state, desk) = (Arc::new(Mutex::new((status, Vec::new()))), Desk::new());
        let shared = state.clone();
        let take = async move |headers: HeaderMap, body: String| {
            let mut state = shared.lock().unwrap();
            state.1.push((headers, body));
            state.0
        };
        let (url, _server) =
            serve_fake(axum::Router::new().route("/T0KEN", axum::routing::post(take)));
        desk.write("url", format!("{url}/T0KEN\n"));
        desk.write("key", format!("whsec_{}\n", BASE64.encode(KEY)));
        Self { state, desk, _server }
    }

    fn settings(&self, format: &str) -> Value {
        json!({"url": {"file": self.desk.path("url")}, "secret": {"file": self.desk.path("key")}, "format": format})
    }

    /// The bodies so far, once there are `count`. Each must have a good signature.
    fn bodies(&self, count: usize) -> Vec<Value> {
        let all = || Some(self.state.lock().unwrap().1.clone()).filter(|it| it.len() >= count);
        let checked = |(headers, body): (HeaderMap, String)| {
            let [id, time, signature] = ["id", "timestamp", "signature"]
                .map(|it| headers[format!("webhook-{it}")].to_str().unwrap().to_owned());
            let right = hmac::sign(
                &hmac::Key::new(hmac::HMAC_SHA256, KEY),
                format!("{id}.{time}.{body}").as_bytes(),
            );
            assert_eq!(signature, format!("v1,{}", BASE64.encode(right)));
            serde_json::from_str(&body).unwrap()
        };
        eventually("the webhook has been told", all).into_iter().map(checked).collect()
    }
}

fn submit(server: &Server, flags: &[&str]) -> String {
    let id = server.stoker(&[&["submit", "--model", "ppo"], flags].concat()).succeeded().stdout;
    server.stoker(&["wait", id.trim()]);
    id.trim().to_owned()
}

#[test]
fn a_receiver_that_is_down_holds_up_nobody_and_hears_everything_after_a_restart() {
    let (down, slack) = (Receiver::new(StatusCode::BAD_GATEWAY), Receiver::new(StatusCode::OK));
    let projects = json!({"default": {"notify": down.settings("plain")}, "b": {"notify": slack.settings("slack")}});
    let config = json!({"public_url": "https://stoker.example.com", "projects": projects});
    let mut server = Server::local(&config.to_string(), &[]);
    let job = submit(&server, &["-e", "PRIVATE=hunter2", "--", "exit 3"]);
    let sweep = submit(&server, &["--matrix", "N=1..3", "--", "true"]);
    let other = submit(&server, &["--project", "b", "--name", "<!channel>", "--", "exit 4"]);
    let told = format!(
        "The job &lt;!channel&gt; ({other}) of project b failed.\nCause: exited with code 4\nhttps://stoker.example.com/ui/#"
    );
    assert_has(text(&slack.bodies(1)[0]["text"]), &told);
    assert!(down.bodies(2).iter().all(|it| it["data"]["id"] == job));
    server.log_has("its webhook answers 502");

    server.kill();
    *down.state.lock().unwrap() = (StatusCode::NO_CONTENT, Vec::new());
    server.restart();
    let last = submit(&server, &["--", "true"]);
    // A try may have been on its way when the dispatcher was killed.
    let mut bodies = eventually("it has heard all", || {
        Some(down.bodies(3)).filter(|it| it.last().unwrap()["data"]["id"] == last)
    });
    bodies.drain(..bodies.len() - 3).for_each(|it| assert_eq!(it["data"]["id"], job));
    let outline =
        bodies.iter().map(|it| [&it["type"], &it["data"]["id"], &it["data"]["reason"]].map(text));
    assert_eq!(
        Vec::from_iter(outline),
        [
            ["job.ended", &job, "exit_code"],
            ["sweep.ended", &sweep, "completed"],
            ["job.ended", &last, "completed"]
        ]
    );
    assert!(!json!(bodies).to_string().contains("hunter2"));
}

#[test]
fn a_budget_is_warned_of_once_and_a_notice_that_is_refused_holds_up_no_other() {
    let receiver = Receiver::new(StatusCode::BAD_REQUEST);
    let project = json!({"monthly_budget": 1e-9, "notify": receiver.settings("plain")});
    let mut server = priced("", &format!("projects: {{default: {project}, b: }}"));
    submit(&server, &["--", "true"]);
    let mut bodies = receiver.bodies(2);
    bodies.sort_by_key(|it| it["type"].to_string());
    assert_has(text(&bodies[0]["text"]), "Project default has spent EUR ");
    assert!(bodies[1]["data"]["cost"]["amount"].as_f64() > Some(0.0));

    // With a larger budget there is no warning, so the next job's notice follows any that is repeated.
    server.restart();
    submit(&server, &["--project", "b", "--", "true"]);
    server.write("stoker.yaml", server.read("stoker.yaml").replace("1e-9", "1000"));
    server.restart();
    let last = submit(&server, &["--", "true"]);
    until("it has heard of that", || receiver.bodies(3).iter().any(|it| it["data"]["id"] == last));
    let state = receiver.state.lock().unwrap();
    let warnings = state.1.iter().filter(|it| it.1.contains("budget.nearly_spent"));
    let bodies: std::collections::BTreeSet<_> = warnings.map(|it| &it.1).collect();
    assert_eq!(bodies.len(), 1);
}

#[test]
fn a_bad_address_or_key_is_refused_at_start_without_being_repeated() {
    let receiver = Receiver::new(StatusCode::OK);
    let config = json!({"projects": {"a": {"notify": receiver.settings("plain")}}});
    receiver.desk.write("stoker.yaml", config.to_string());
    for (file, field) in [("key", "secret"), ("url", "url")] {
        receiver.desk.write(file, "hunter2");
        let serve = ["serve", "--local", "--config", "stoker.yaml", "--listen", "127.0.0.1:0"];
        let ran = receiver.desk.stoker(&serve).exited(123);
        assert_has(&ran.stderr, &format!("projects.a.notify.{field}: must"));
        assert!(!ran.stderr.contains("hunter2"));
    }
}
