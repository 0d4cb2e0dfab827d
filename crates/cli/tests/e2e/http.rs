//! The HTTP API.

use std::collections::BTreeSet;

use eventsource_stream::{Event, Eventsource};
use futures::StreamExt;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Desk, Server, TOKEN, TRUSTING, assert_has, block_on, gate, private_address};

const JOB: &str = "{model: ppo, command: 'true'}";

/// Subscribes, and returns a function that gives the next event.
fn events(
    server: &Server,
    query: &str,
    last_id: Option<&str>,
) -> impl FnMut() -> (Event, Value) + use<> {
    let request = server.request(Method::GET, &format!("/v1/events?{query}")).bearer_auth(TOKEN);
    let request =
        last_id.into_iter().fold(request, |request, id| request.header("last-event-id", id));
    let mut stream =
        block_on(async { request.send().await }).unwrap().bytes_stream().eventsource().boxed();
    move || {
        let event = block_on(stream.next()).unwrap().unwrap();
        let data = serde_json::from_str(&event.data).unwrap();
        (event, data)
    }
}

#[test]
fn every_documented_route_exists_and_needs_the_token() {
    let server = Server::local("", &[]);
    let id = server.submit(json!({"command": "touch m", "outputs": "m"}));
    server.finished(&id);
    server.post("/v1/tokens", "{name: kept, role: admin}");
    let hash = ring::digest::digest(&ring::digest::SHA256, JOB.as_bytes());
    let digest = stoker_common::Digest::of(hash.as_ref()).to_string();
    let document = server.send(server.request(Method::GET, "/openapi.json")).1;
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 42);
    for (path, methods) in paths {
        // Backwards, so that `put` comes before `head`.
        for method in methods.as_object().unwrap().keys().rev() {
            let is_warm = path.starts_with("/v1/warm");
            let name = match path.as_str() {
                "/v1/tokens/{name}/resume" => "kept",
                path if path.starts_with("/v1/nodes") => "local",
                _ => "ci-rl",
            };
            let target =
                path.replace("{id}", if is_warm { "k" } else { &id }).replace("{name}", name);
            let target = target.replace("{digest}", &digest);
            let body = match path.as_str() {
                "/v1/tokens" => "{name: ci-rl, role: admin}",
                "/v1/jobs/{id}/exec" => r#"{"command": ["true"]}"#,
                "/v1/sessions/{id}" => "",
                _ if is_warm => "{kind: rl, key: k}",
                _ => JOB,
            };
            let request =
                || server.request(method.to_uppercase().parse().unwrap(), &target).body(body);
            assert_eq!(server.send(request()).0, 401, "{path}");
            let (status, problem) = server.send(request().bearer_auth("wrong"));
            assert!(
                status == 401 && (problem["code"] == "unauthorized" || method == "head"),
                "{path}"
            );
            let request = request().bearer_auth(TOKEN);
            let status = block_on(async { request.send().await }).unwrap().status();
            // A local pool cannot have a check. This job has ended, and has built no environment.
            let is_as_it_should_be = match path.rsplit('/').next() {
                _ if ["/v1/packages/{id}", "/v1/sessions/{id}"].contains(&&**path) => status == 404,
                Some("check" | "exec" | "cp" | "stack") => status == 409,
                _ => status.is_success(),
            };
            assert!(is_as_it_should_be, "{method} {path}: {status}");
        }
    }
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference}");
    }
}

#[test]
fn a_new_project_s_counters_start_at_zero_even_if_its_job_ends_between_two_scrapes() {
    let server = Server::local("", &[]);
    let scrape = || server.get("/metrics").as_str().unwrap().to_owned();
    scrape();
    server.stoker_as(TOKEN, "run --project new --model ppo -- true").succeeded();
    for (metrics, count) in [(scrape(), 0), (scrape(), 1)] {
        let labels = r#"pool="ci-rl",project="new""#;
        let ending = r#"state="succeeded",reason="completed""#;
        assert_has(&metrics, &format!("stoker_jobs_finished_total{{{labels},{ending}}} {count}\n"));
        assert_has(&metrics, &format!("stoker_run_duration_seconds_count{{{labels}}} {count}\n"));
    }
}

#[test]
fn health_needs_no_token_and_metrics_one_that_may_see_every_project() {
    let desk = Desk::new();
    desk.write("scraper", "the-scraper-s\n");
    let config = format!("{TRUSTING}metrics_token: {{file: scraper}}");
    let server = Server::start(desk, private_address(), &config, &["--local"]);
    server.finished(&server.submit(json!({"command": "exit 1"})));
    let bare = |path| server.send(server.request(Method::GET, path)).0;
    assert_eq!(["/healthz", "/readyz", "/metrics"].map(bare), [200, 200, 401]);
    let get = |token: &str, path| server.send(server.request(Method::GET, path).bearer_auth(token));
    assert_has(
        get("the-scraper-s", "/metrics").1.as_str().unwrap(),
        "stoker_jobs_finished_total{pool=\"ci-rl\",project=\"default\",\
         state=\"failed\",reason=\"exit_code\"} 1",
    );
    assert_eq!(get("the-scraper-s", "/v1/jobs").0, 401);

    let made = |fields| server.post("/v1/tokens", fields).1["secret"].as_str().unwrap().to_owned();
    let link = server.post("/v1/link", "").1["url"].as_str().unwrap().replace("/ui/#", "");
    for (token, status) in [
        (TOKEN.to_owned(), 200),
        (made("{name: all, role: read_only}"), 200),
        (made("{name: one, role: read_only, project: default}"), 403),
        (link, 401),
    ] {
        assert_eq!(get(&token, "/metrics").0, status, "{token}");
    }
    server.write("scraper", "rotated");
    assert_eq!(["the-scraper-s", "rotated"].map(|it| get(it, "/metrics").0), [401, 200]);
    server.write("scraper", "");
    server.stoker(&["reload"]).exited(123).saying("metrics_token: is empty");
}

#[test]
fn every_refusal_is_a_problem_document() {
    let server = Server::local("", &[]);
    let (status, problem) = server.post("/v1/jobs", "model: ppo\ncommand: x\ngpu_mem: 1GB\n");
    let detail = "line 3: gpu_mem: unknown field; did you mean `gpu_memory`?";
    let expected = json!({
        "type": "about:blank",
        "title": "Bad Request",
        "status": 400,
        "code": "invalid",
        "detail": detail,
        "field": "gpu_mem",
        "line": 3,
    });
    assert_eq!((status, problem), (400, expected));
    for (path, body, expected) in [
        ("/v1/jobs", "#".repeat((1 << 20) + 1), 413),
        ("/v1/jobs?project=Not.A.Slug", JOB.into(), 400),
        ("/v1/jobs?porject=a", JOB.into(), 400),
        ("/v1/jobs/nonsense/cancel", String::new(), 404),
        ("/v1/nothing", String::new(), 404),
        ("/v1/pools", String::new(), 405),
    ] {
        let (status, problem) = server.post(path, &body);
        assert_eq!((status, &problem["status"]), (expected, &json!(expected)), "{path}: {problem}");
    }
}

#[test]
fn a_key_makes_one_job_for_each_project_however_many_race_for_it() {
    let server = Server::local("", &[]);
    let spec = "{model: ppo, command: 'true', key: k, env: {A: 1, B: 2}}";
    let answers: Vec<_> = std::thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| server.post("/v1/jobs", spec)))
            .map(|thread| thread.join().unwrap())
    })
    .into();
    assert_eq!(answers.iter().filter(|(status, _)| *status == 201).count(), 1);
    assert_eq!(
        answers
            .iter()
            .map(|(_, body)| body["jobs"][0]["id"].as_str().unwrap())
            .collect::<BTreeSet<_>>()
            .len(),
        1
    );

    assert_eq!(
        server
            .post(
                "/v1/jobs",
                r#"{"env": {"B": "2", "A": "1"}, "key": "k", "command": "true", "model": "PPO"}"#
            )
            .0,
        200
    );
    assert_eq!(server.post("/v1/jobs", &spec.replace("B: 2", "B: 3")).0, 409);
    assert_eq!(server.post("/v1/jobs?project=other", spec).0, 201);
}

#[test]
fn a_request_that_is_sent_again_makes_no_second_job() {
    let server = Server::local("", &[]);
    let send = || {
        server
            .send(
                server
                    .request(Method::POST, "/v1/jobs")
                    .bearer_auth(TOKEN)
                    .header("Idempotency-Key", "r1")
                    .body(JOB),
            )
            .0
    };
    assert_eq!((send(), send(), server.jobs().len()), (201, 200, 1));
}

#[test]
fn only_listed_projects_may_submit() {
    let server = Server::local("projects: {vision: {}}", &[]);
    assert_eq!(server.post("/v1/jobs?project=vision", JOB).1["jobs"][0]["project"], "vision");
    assert_eq!(server.post("/v1/jobs", JOB).1["field"], "project");
}

#[test]
fn pages_list_each_matching_job_once_newest_first() {
    let server = Server::local("", &[]);
    for n in 0..9 {
        server.post(
            &format!("/v1/jobs?project=p{}", n % 2),
            &format!("{{name: '{n}', kind: cpu, command: 'true'}}"),
        );
    }
    let (mut pages, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(from) = cursor {
        let page = server.get(&format!("/v1/jobs?project=p0&limit=2{from}"));
        pages.push(
            page["jobs"]
                .as_array()
                .unwrap()
                .iter()
                .map(|job| job["name"].as_str().unwrap())
                .collect::<String>(),
        );
        cursor = page["next"].as_str().map(|next| format!("&cursor={next}"));
    }
    assert_eq!(pages, ["86", "42", "0"]);
}

#[test]
fn events_and_progress_arrive_in_order_and_can_be_resumed() {
    let server = Server::local("", &[]);
    let mut next = events(&server, "project=default", None);
    server.post("/v1/jobs?project=other", JOB);
    server.submit(json!({"command": format!("echo '::progress {{\"step\": 7}}'; {}", gate("go"))}));
    let seen = [(); 4].map(|()| next());
    assert_eq!(
        seen.each_ref().map(|(event, data)| data["state"].as_str().unwrap_or(&event.event)),
        ["queued", "starting", "running", "progress"]
    );
    assert_eq!(seen[3].1["step"], 7);
    server.write("go", "");
    assert_eq!(next().1["state"], "succeeded");

    let mut resumed = events(&server, "project=default", Some(&seen[1].0.id));
    assert_eq!([(); 2].map(|()| resumed().1["state"].clone()), ["running", "succeeded"]);
}

#[test]
fn a_job_s_env_and_command_are_in_no_record_event_or_file() {
    let server = Server::local("", &[]);
    let id = server.submit(
        json!({"command": "[ ${#TOKEN} = 7 ] # hunter2", "env": {"TOKEN": "hunter2"}, "key": "k"}),
    );
    assert_eq!(server.finished(&id)["state"], "succeeded");
    let said = [
        server.get("/v1/jobs"),
        events(&server, "after=0", None)().1,
        server.read("serve.err").into(),
    ];
    assert!(!json!(said).to_string().contains("hunter2"));
    let grep = |text: &str| {
        std::process::Command::new("grep")
            .args(["-rqa", text])
            .arg(server.path("data"))
            .status()
            .unwrap()
            .success()
    };
    assert!(grep(&id) && !grep("hunter2"));
}

#[test]
fn an_attempt_s_token_opens_nothing_but_its_own_attempt() {
    let server = Server::local("", &["--slots", "2"]);
    let [own, other] = [(); 2].map(|()| server.submit(json!({"command": gate("go")})));
    server.running(&own, 1);
    let token = server.read(&format!("data/attempts/{own}-1/token"));
    let call = |method, path: String| {
        server
            .send(
                server
                    .request(method, &path)
                    .bearer_auth(&token)
                    .header("stoker-worker", "impostor"),
            )
            .0
    };
    assert_eq!(call(Method::GET, "/v1/jobs".into()), 401);
    assert_eq!(call(Method::POST, format!("/worker/v1/attempts/{other}-1/claim")), 401);
    assert_eq!(
        call(Method::POST, format!("/worker/v1/attempts/{own}-1/claim")),
        410,
        "it has been claimed"
    );
    server.write("go", "");
    server.stoker(&["wait", &own, &other]).succeeded();
}
