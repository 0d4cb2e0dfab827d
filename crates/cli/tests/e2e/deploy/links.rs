//! What a link opens, and for how long.

use reqwest::Method;
use serde_json::json;

use crate::support::gitlab::Gitlab;
use crate::support::{Server, assert_has, eventually};

fn token_in(text: &str) -> String {
    let (_, rest) = text.split_once("/ui/#").unwrap_or_else(|| panic!("no link in:\n{text}"));
    rest.split(|it: char| it.is_whitespace() || it.is_control()).next().unwrap().to_owned()
}

fn link(server: &Server, arguments: &[&str]) -> String {
    token_in(&server.stoker(&[&["link"], arguments].concat()).succeeded().stdout)
}

fn status(server: &Server, token: &str, call: &str) -> u16 {
    let (method, path) = call.split_once(' ').unwrap();
    let request = server.request(method.parse().unwrap(), &format!("/v1/{path}"));
    server.send(request.bearer_auth(token)).0
}

#[test]
fn the_link_that_run_prints_shows_that_job_and_allows_nothing_else() {
    let mut server = Server::local("", &[]);
    let ran = server.stoker(&["run", "--model", "ppo", "--", "true"]).succeeded();
    assert_has(&ran.stderr, &format!("watch it at http://{}/ui/#", server.address));
    let (token, id) = (token_in(&ran.stderr), server.jobs()[0]["id"].as_str().unwrap().to_owned());
    let other = server.submit(json!({"command": "true"}));
    server.restart();

    for part in ["", "/logs", "/metrics"] {
        assert_eq!(status(&server, &token, &format!("GET jobs/{id}{part}")), 200, "{part}");
        assert_eq!(status(&server, &token, &format!("GET jobs/{other}{part}")), 404, "{part}");
    }
    let of_the_job = ["GET /outputs", "GET /explain", "POST /cancel", "POST /retry", "POST /link"];
    let of_the_job = of_the_job.map(|call| call.replace(' ', &format!(" jobs/{id}")));
    let others = ["GET jobs", "GET pools", "GET cost", "GET events", "POST jobs", "POST link"];
    for call in of_the_job.iter().map(String::as_str).chain(others) {
        assert_eq!(status(&server, &token, call), 403, "{call}");
    }
    for forged in [token.replace(&id, &other), token.replace(&id, "all"), format!("{token}A")] {
        assert_eq!(status(&server, &forged, &format!("GET jobs/{other}")), 401, "{forged}");
    }
    assert_eq!(status(&Server::local("", &[]), &token, &format!("GET jobs/{id}")), 401);
}

#[test]
fn a_link_to_everything_lists_and_still_changes_nothing() {
    let server = Server::local("", &[]);
    let (id, token) = (server.submit(json!({"command": "true"})), link(&server, &[]));
    let calls =
        ["GET jobs", "GET pools", &format!("GET jobs/{id}"), "POST pools/ci-rl/pause", "POST link"];
    assert_eq!(calls.map(|call| status(&server, &token, call)), [200, 200, 200, 403, 403]);
}

#[test]
fn a_sweep_s_link_opens_its_jobs() {
    let server = Server::local("", &[]);
    let sweep = server.submit(json!({"command": "true", "matrix": {"SEED": [1, 2]}}));
    let token = link(&server, &[&sweep]);
    let open = |job: &serde_json::Value| {
        status(&server, &token, &format!("GET jobs/{}", job["id"].as_str().unwrap()))
    };
    assert_eq!(server.jobs().iter().map(open).collect::<Vec<_>>(), [200, 200]);
}

#[test]
fn a_link_expires_and_the_config_can_end_it_sooner() {
    let mut server = Server::local("", &[]);
    let old = link(&server, &[]);
    server.write("stoker.yaml", "link_lifetime: 1s");
    server.restart();
    assert_eq!(status(&server, &old, "GET pools"), 401);
    let new = link(&server, &[]);
    let refusal = eventually("the link has expired", || {
        let (status, body) =
            server.send(server.request(Method::GET, "/v1/pools").bearer_auth(&new));
        (status == 401).then_some(body)
    });
    assert_has(refusal["detail"].as_str().unwrap(), "this link has expired");

    server.write("stoker.yaml", "link_lifetime: null");
    server.restart();
    server.stoker(&["link"]).exited(123).saying("link_lifetime");
    let ran = server.stoker(&["run", "--model", "ppo", "--", "true"]).succeeded();
    assert!(!ran.stderr.contains("/ui/"), "{}", ran.stderr);
}

#[test]
fn a_gitlab_log_has_its_job_s_link() {
    let gitlab = Gitlab::start();
    let config =
        json!({"public_url": "https://stoker.example.com", "gitlab": gitlab.settings(&["rl"])});
    let server = Server::local(&config.to_string(), &[]);
    let log = gitlab.run(json!({"script": ["true"]})).succeeded().output();
    assert_has(&log, "https://stoker.example.com/ui/#view.");
    let call = format!("GET jobs/{}/logs", server.jobs()[0]["id"].as_str().unwrap());
    assert_eq!(status(&server, &token_in(&log), &call), 200);
}
