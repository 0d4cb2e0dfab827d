//! Tokens, roles, allow-lists and the audit log.

use reqwest::Method;
use serde_json::{Value, json};

use super::{JOB, call, contents, token};
use crate::support::{Server, TOKEN, TRUSTING, assert_has, block_on, gate, until};

/// Each documented operation, aimed at the job `id`.
fn operations(server: &Server, id: &str) -> Vec<String> {
    let document = server.send(server.request(Method::GET, "/openapi.json")).1;
    let paths = document["paths"].as_object().unwrap().iter();
    let methods = |(path, methods): (&String, &Value)| {
        let path = path.replace("{id}", id).replace("{name}", "ci-rl");
        let path = path.replace("{digest}", &format!("sha256:{}", "0".repeat(64)));
        Vec::from_iter(
            methods.as_object().unwrap().keys().map(|it| format!("{} {path}", it.to_uppercase())),
        )
    };
    paths.flat_map(methods).filter(|it| it != "GET /v1/events").collect()
}

#[test]
fn a_project_cannot_read_cancel_or_impersonate_another_by_any_route() {
    let config =
        "projects: {vision: {secrets: {KEY: {env: CLOUD_SECRET}}, monthly_budget: 5}, speech: {}}";
    let server = Server::local(&format!("{TRUSTING}{config}"), &[]);
    let [vision, speech] =
        ["vision", "speech"].map(|it| token(&server, &format!("{it}-ci --project {it}")));
    server.write("code/train.py", "");
    let command = format!(
        "echo private; echo $STOKER_CACHE_DIR; {}",
        gate(&server.path("go").display().to_string())
    );
    let spec = json!({"model": "ppo", "name": "private", "key": "k", "group": "g", "workdir": "code", "command": command});
    server.write("job.json", spec.to_string());
    let id = server.stoker_as(&vision, "submit job.json").succeeded().stdout.trim().to_owned();
    server.stoker_as(&vision, "warm rl --key private").succeeded();
    let workdir = server.running(&id, 1)["workdir"].clone();

    for operation in operations(&server, &id) {
        let (status, body) = call(&server, &speech, &operation, JOB);
        assert!(!operation.contains(&id) || status == 404, "{operation}: {status}");
        let (_, as_another) = call(&server, &speech, &format!("{operation}?project=vision"), JOB);
        let seen = format!("{body}{as_another}");
        assert!(
            !seen.contains("private") && !seen.contains("monthly_budget"),
            "{operation}: {seen}"
        );
        assert!(operation.contains(&id) || !seen.contains(&id), "{operation}: {seen}");
        assert!(!seen.contains(r#""project":"vision""#), "{operation}: {seen}");
    }
    for (fields, expected) in [
        ("secrets: [KEY]".to_owned(), "project speech has not been given"),
        (format!("workdir: {workdir}"), "project speech has no such upload"),
        ("project: vision".to_owned(), "project"),
    ] {
        let (status, problem) = call(
            &server,
            &speech,
            "POST /v1/jobs",
            &format!("{{model: ppo, command: x, {fields}}}"),
        );
        assert_eq!(status, 400);
        assert_has(problem["detail"].as_str().unwrap(), expected);
    }
    assert_eq!(call(&server, &speech, "DELETE /v1/warm/private", "").0, 404);

    // The same key and group are its own, and so is its cache.
    let own = "{model: ppo, key: k, group: g, command: echo $STOKER_CACHE_DIR}";
    let own = call(&server, &speech, "POST /v1/jobs", own).1["jobs"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    server.finished(&own);
    assert!(server.log(&own).ends_with("/speech\n") && server.log(&id).ends_with("/vision\n"));
    let events = server.request(Method::GET, "/v1/events?after=0").bearer_auth(&speech);
    let (mut events, mut seen) = (block_on(async { events.send().await }).unwrap(), String::new());
    while !seen.contains(&own) {
        seen += &String::from_utf8_lossy(&block_on(events.chunk()).unwrap().unwrap());
    }
    assert!(!seen.contains(&id));
    server.write("go", "");
    server.stoker_as(&vision, &format!("wait {id}")).succeeded();
}

#[test]
fn each_role_can_do_just_what_it_is_for() {
    let server = Server::local(TRUSTING, &[]);
    let id = server.submit(json!({"command": "true"}));
    server.finished(&id);
    let refused = |words: &str| {
        let (token, mut operations) = (token(&server, words), operations(&server, &id));
        operations.retain(|operation| call(&server, &token, operation, JOB).0 == 403);
        operations
    };
    let is_the_admin_s = |it: &&String| {
        ["/v1/pools/", "/v1/nodes/", "/v1/tokens", "/v1/backup", "/v1/reload", "/v1/link"]
            .iter()
            .any(|path| it.contains(path))
    };
    let only_looks = |it: &&String| {
        ["GET", "HEAD", "/v1/validate", "/v1/preview"].iter().any(|word| it.contains(word))
    };
    let all = operations(&server, &id);
    let not_a_reader_s = all.iter().filter(|it| is_the_admin_s(it) || !only_looks(it));
    assert_eq!(
        refused("m --project default"),
        Vec::from_iter(all.iter().filter(is_the_admin_s).cloned())
    );
    assert_eq!(refused("r --role read_only"), Vec::from_iter(not_a_reader_s.cloned()));
    assert_eq!(refused("a --role admin"), [""; 0]);

    let elsewhere = token(&server, "e --role read_only --project other");
    server.stoker_as(&elsewhere, &format!("show {id}")).exited(123).saying("there is no job");
    server
        .stoker_as(TOKEN, "token create x")
        .exited(123)
        .saying("--project: a member's token is for one project");
    server
        .stoker_as(TOKEN, "token create m --project p")
        .exited(123)
        .saying("a token named m already");
}

#[test]
fn a_token_is_kept_only_as_a_hash_and_stops_at_once_when_revoked_or_expired() {
    let mut server = Server::local(TRUSTING, &[]);
    let (secret, brief) =
        (token(&server, "ci --project p"), token(&server, "brief --project p --lifetime 1s"));
    server.restart();
    let listed = server.stoker(&["token", "list", "-o", "json"]).objects();
    assert_eq!(
        listed.iter().map(|it| it["name"].clone()).collect::<Value>(),
        json!(["brief", "ci"])
    );
    let mut written: Vec<u8> = contents(&server.path("")).into_values().flatten().collect();
    written.extend(json!(listed).to_string().bytes());
    assert!(!String::from_utf8_lossy(&written).contains(&secret["stoker_".len()..]));
    until("the token expires", || {
        server.stoker_as(&brief, "ps").stderr.contains("the token brief expired")
    });

    let events = server.request(Method::GET, "/v1/events").bearer_auth(&secret);
    let events = block_on(async { events.send().await }).unwrap();
    server.stoker(&["token", "revoke", "ci"]).succeeded();
    assert!(block_on(events.text()).is_err());
    for _ in 0..2 {
        server.stoker_as(&secret, "ps").exited(125).saying("has been revoked");
        server.restart();
    }
}

#[test]
fn changes_are_logged_with_who_asked_for_them() {
    let server = Server::local(TRUSTING, &["--log-format", "json"]);
    let (ops, member) = (token(&server, "ops --role admin"), token(&server, "ci --project p"));
    server.stoker_as(&ops, "pools pause ci-rl").succeeded();
    server.stoker_as(&member, "pools resume ci-rl").exited(123).saying("the role `admin`");
    server.stoker_as(&ops, "backup file").succeeded();
    server.stoker_as(&ops, "ps").succeeded();
    server.stoker_as(&ops, "token revoke lease").exited(123);
    let log = server.read("serve.err");
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let deeds = lines
        .filter(|it| it["message"] == "audit")
        .map(|it| json!([it["actor"], it["request"], it["status"]]));
    let expected = json!([
        ["admin", "POST /v1/tokens", 201],
        ["admin", "POST /v1/tokens", 201],
        ["ops", "POST /v1/pools/ci-rl/pause", 200],
        ["ci", "POST /v1/pools/ci-rl/resume", 403],
        ["ops", "GET /v1/backup", 200],
        ["ops", "DELETE /v1/tokens/lease", 404],
    ]);
    assert_eq!(deeds.collect::<Value>(), expected);
    assert_has(&log, r#""token":"ops","role":"admin""#);
}

#[test]
fn a_project_keeps_to_its_pools_and_images() {
    let config =
        "projects: {default: {pools: [ci-training], images: [r.example/train, r.example/team/*]}}";
    let server = Server::local(config, &[]);
    let route = |fields: &str| server.post("/v1/jobs", &format!("{{command: 'true', {fields}}}"));
    assert_eq!(route("model: ppo").1["jobs"][0]["pool"], "ci-training");
    for image in ["train-cuda:12", "r.example/train", "r.example/train:2", "r.example/team/a/b:1"] {
        assert_eq!(route(&format!("model: ppo, image: '{image}'")).0, 201, "{image}");
    }
    for (fields, field) in [
        ("model: ppo, pool: ci-rl", "pool"),
        ("kind: cpu", "pool"),
        ("model: ppo, image: r.example/trainer", "image"),
        ("model: ppo, image: r.example/train/x", "image"),
        ("model: ppo, image: r.example/teams/x", "image"),
    ] {
        let (status, problem) = route(fields);
        assert_eq!((status, &problem["field"]), (400, &json!(field)), "{fields}");
        assert_has(problem["detail"].as_str().unwrap(), &format!("`projects.default.{field}s`"));
    }
    assert_eq!(server.post("/v1/warm", "{kind: rl}").1["pool"], "ci-training");
    assert_eq!(server.post("/v1/warm", "{pool: ci-rl}").1["field"], "pool");
    assert_eq!(server.post("/v1/warm", "{kind: rl, image: elsewhere}").1["field"], "image");
}

#[test]
fn a_job_can_ask_for_no_privileges_and_inherits_no_credentials() {
    let server = Server::local("", &[]);
    for field in [
        "privileged",
        "securityContext",
        "template",
        "volumes",
        "serviceAccountName",
        "hostNetwork",
    ] {
        let (status, problem) =
            server.post("/v1/jobs", &format!("{{model: ppo, command: x, {field}: true}}"));
        assert_eq!((status, &problem["field"]), (400, &json!(field)));
    }
    let id = server.submit(json!({"command": r"env; tr '\0' '\n' </proc/$PPID/environ"}));
    assert_eq!(server.finished(&id)["state"], "succeeded");
    let log = server.log(&id);
    assert!(
        log.contains("STOKER_WORKER_URL") && !log.contains(TOKEN) && !log.contains("CLOUD_SECRET"),
        "{log}"
    );
}
