//! What a link opens, and for how long.

use reqwest::Method;
use serde_json::json;

use crate::support::gitlab::Gitlab;
use crate::support::{Ran, Server, TOKEN, assert_has, block_on, eventually, gate, text, until};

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
    let of_the_job = [of_the_job.as_slice(), &[format!("GET jobs/{id}/baseline")]].concat();
    let others = [
        "GET search",
        "GET whoami",
        "GET jobs",
        "GET pools",
        "GET cost",
        "GET events",
        "POST jobs",
        "POST link",
    ];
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

/// Follows a running job's log, which ends only if it is cut off.
fn follow(server: &Server, token: &str, id: &str) -> reqwest::Response {
    let request = server.request(Method::GET, &format!("/v1/jobs/{id}/logs?follow=true"));
    block_on(async { request.bearer_auth(token).send().await }).unwrap().error_for_status().unwrap()
}

#[test]
fn a_link_dies_with_the_token_that_made_it() {
    let mut server = Server::local("", &[]);
    let id = server.submit(json!({"command": gate("go")}));
    let call = format!("GET jobs/{id}");
    let make = |server: &Server, words: &str| {
        server.stoker_as(TOKEN, &format!("token create {words}")).succeeded().stdout
    };
    let (ci, brief) =
        (make(&server, "ci --role admin"), make(&server, "brief --role admin --lifetime 1h"));
    let made = |token: &str, words: &str| server.stoker_as(token.trim(), words).succeeded();
    let (own, to_all) = (link(&server, &[&id]), token_in(&made(&ci, "link").stdout));
    let printed = token_in(&made(&ci, "submit --model ppo -- true").stderr);
    let ends = |ran: Ran| ran.objects()[0]["expires_at"].as_str().unwrap()[..19].to_owned();
    assert_eq!(ends(made(&brief, "link -o json")), ends(made(TOKEN, "token list -o json")));

    let following = follow(&server, &to_all, &id);
    server.stoker(&["token", "revoke", "ci"]).succeeded();
    assert!(block_on(following.text()).is_err());
    make(&server, "ci --role admin");
    server.restart();
    assert_eq!([&own, &to_all, &printed].map(|it| status(&server, it, &call)), [200, 401, 401]);

    server.kill();
    let _other = server.start("other", server.serve_command().env("STOKER_TOKEN", "another"));
    until("it serves", || server.leads());
    assert_eq!(status(&server, &own, &call), 401);
}

#[test]
fn revoking_ends_the_links_to_a_page_and_no_others() {
    let mut server = Server::local("", &[]);
    let sweep = server.submit(json!({"command": gate("go"), "matrix": {"SEED": [1, 2]}}));
    let [first, second] = [0, 1].map(|it| text(&server.job(&sweep)["jobs"][it]["id"]).to_owned());
    let pages: [&[&str]; 4] = [&[&first], &[&sweep], &[&second], &[]];
    let links = pages.map(|page| link(&server, page));
    let open = |server: &Server| {
        let ids = [&first, &first, &second, &second];
        [0, 1, 2, 3].map(|it| status(server, &links[it], &format!("GET jobs/{}", ids[it])))
    };
    let following = follow(&server, &links[0], &first);
    server.stoker(&["link", "--revoke", &first]).succeeded();
    assert!(block_on(following.text()).is_err());
    assert_eq!(open(&server), [401, 401, 200, 200]);
    server.stoker(&["link", "--revoke", &sweep]).succeeded();
    assert_eq!(open(&server), [401, 401, 401, 200]);
    server.stoker(&["link", "--revoke"]).succeeded();
    server.restart();
    assert_eq!(open(&server), [401; 4]);
    for page in [pages[0], pages[3]] {
        assert_eq!(status(&server, &link(&server, page), &format!("GET jobs/{first}")), 200);
    }
}

#[test]
fn a_gitlab_log_has_its_job_s_link() {
    let gitlab = Gitlab::start();
    let config = json!({"public_url": "https://stoker.example.com", "gitlab": gitlab.settings(&["rl"]), "local": {"trust_projects": true}});
    let server = Server::local(&config.to_string(), &[]);
    let log = gitlab.run(json!({"script": ["true"]})).succeeded().output();
    assert_has(&log, "https://stoker.example.com/ui/#view.");
    let call = format!("GET jobs/{}/logs", server.jobs()[0]["id"].as_str().unwrap());
    assert_eq!(status(&server, &token_in(&log), &call), 200);
}
