//! `stoker run` as a step on another runner: signing in, what it may then do, and its lease.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{gate, serve};
use crate::support::gitlab::{Gitlab, Key};
use crate::support::proxy::Proxy;
use crate::support::{Ran, Server, assert_has, eventually, run_with_input, until};

/// A dispatcher that is no runner, and takes ID tokens from `ml/*`.
pub(super) fn start() -> (Gitlab, Key, Server) {
    let gitlab = Gitlab::start();
    let config = json!({
        "projects": {"vision": {"secrets": {"WANDB": gitlab.secret("wandb-key-1")}}, "speech": {}},
        "gitlab": {"runners": null, "rules": [
            {"path": "ml/*", "protected": true, "project": "vision", "priority": 10, "secrets": ["WANDB"]},
            {"path": "ml/*", "project": "vision", "pools": ["ci-rl"]},
        ]},
    });
    let (key, server) = (gitlab.add_key("first"), serve(&gitlab, config, &["--slots", "4"]));
    (gitlab, key, server)
}

pub(super) fn with(server: &Server, token: &str, arguments: &[&str]) -> Ran {
    run_with_input(server.command(arguments).env("STOKER_TOKEN", token), "")
}

fn ask(server: &Server, token: &str, method: Method, path: &str) -> (u16, Value) {
    server.send(server.request(method, &format!("/v1/{path}")).bearer_auth(token))
}

#[test]
fn a_token_is_checked_for_its_signature_issuer_audience_times_and_project() {
    let (gitlab, key, server) = start();
    let good = key.token(json!({}));
    assert_eq!(ask(&server, &good, Method::GET, "jobs").0, 200);

    let mut impostor = Gitlab::start().add_key("first");
    let forged = impostor.token(json!({"iss": gitlab.url}));
    impostor.kid = "unheard-of".into();
    let [_, claims, signature] = good.split('.').collect::<Vec<_>>().try_into().unwrap();
    let symmetric =
        format!("{}.{claims}.{signature}", BASE64.encode(r#"{"alg":"HS256","kid":"first"}"#));
    for (token, status, words) in [
        (forged, 401, "has a signature that does not match"),
        (impostor.token(json!({})), 401, "is not signed with a key of"),
        (symmetric, 401, "is not RS256"),
        (
            format!("{}.{claims}.", BASE64.encode(r#"{"alg":"none"}"#)),
            401,
            "is not this dispatcher's",
        ),
        (key.token(json!({"iss": "https://gitlab.test"})), 401, "is not issued by"),
        (
            key.token(json!({"aud": "https://vault.test"})),
            401,
            "give it `aud: https://stoker.test`",
        ),
        (key.token(json!({"aud": null})), 401, "is not a CI job's"),
        (key.token(json!({"exp": 1000})), 401, "has expired"),
        (key.token(json!({"nbf": 1u64 << 40})), 401, "is not valid yet"),
        (
            key.token(json!({"project_path": "web/shop"})),
            403,
            "takes no jobs from unprotected refs of web/shop",
        ),
        (key.token(json!({"project_path": "ml/deep/er"})), 403, "takes no jobs"),
    ] {
        let (answer, problem) = ask(&server, &token, Method::GET, "jobs");
        assert_has(problem["detail"].as_str().unwrap(), words);
        assert_eq!(answer, status);
    }
}

#[test]
fn a_new_key_is_learned_a_withdrawn_one_is_dropped_and_known_ones_outlast_an_outage() {
    let (gitlab, old, server) = start();
    let status = |key: &Key| ask(&server, &key.token(json!({})), Method::GET, "jobs").0;
    assert_eq!(status(&old), 200);
    gitlab.site().keys.clear();
    let new = gitlab.add_key("second");
    gitlab.site().broken.insert("keys", 502);
    assert_eq!([status(&new), status(&old)], [503, 200]);
    gitlab.site().broken.clear();
    assert_eq!([status(&new), status(&old)], [200, 401]);
}

#[test]
fn the_rule_decides_project_pools_priority_and_secrets_and_the_job_is_linked() {
    let (gitlab, key, server) = start();
    let (topic, main) = (key.token(json!({})), key.token(json!({"ref_protected": "true"})));
    let run = |token, flags: &[&str]| {
        with(&server, token, &[&["run", "-o", "json"], flags, &["--", "echo key $WANDB"]].concat())
    };
    let job = run(&main, &["--model", "mlp", "--secret", "WANDB", "-l", "gitlab.ref=forged"])
        .succeeded()
        .saying("key [MASKED]");
    let job = job.objects().remove(0);
    assert_eq!(
        json!([job["project"], job["priority"], job["labels"]["gitlab.ref"]]),
        json!(["vision", 10, "topic"])
    );
    let origin = &job["gitlab"];
    let link = format!("{}/ml/app/-/jobs/900", gitlab.url);
    assert_eq!(
        json!([origin["pipeline"], origin["commit"], origin["url"]]),
        json!([50, "c0ffee", link])
    );

    run(&topic, &["--model", "ppo", "--secret", "WANDB"]).exited(123).saying("may not use `WANDB`");
    run(&topic, &["--model", "mlp"]).exited(123).saying("may use only ci-rl");
    run(&topic, &["--model", "ppo", "--priority", "1"]).exited(123).saying("may have at most 0");
    run(&topic, &["--model", "ppo", "--project", "speech"])
        .exited(123)
        .saying("belong to project vision");
    // A fork's merge request, run in the project that it is for.
    let fork = key.token(
        json!({"ref_protected": "true", "project_path": "ml/fork", "job_project_path": "ml/app"}),
    );
    run(&fork, &["--model", "ppo", "--secret", "WANDB"]).exited(123).saying("may not use `WANDB`");
    assert_eq!(server.jobs().len(), 1);
}

#[test]
fn a_pipeline_sees_only_its_own_project_s_jobs_and_controls_nothing() {
    let (_gitlab, key, server) = start();
    let (topic, main) = (key.token(json!({})), key.token(json!({"ref_protected": "true"})));
    let neighbour =
        key.token(json!({"project_id": "8", "project_path": "ml/other", "ref_protected": "true"}));
    let wait = gate(&server, "go");
    let submit = |token: &str| {
        let arguments = [
            "submit",
            "--project",
            "vision",
            "--model",
            "ppo",
            "--key",
            "k",
            "--group",
            "g",
            "--",
            &wait,
        ];
        with(&server, token, &arguments).succeeded().stdout.trim().to_owned()
    };
    // The key and the group are the same, and none is taken for or replaced by another.
    let [admin_s, main_s, neighbour_s, own] =
        [crate::support::TOKEN, &main, &neighbour, &topic].map(submit);
    for id in [&admin_s, &main_s, &neighbour_s] {
        for (method, end) in [
            (Method::GET, ""),
            (Method::GET, "/logs"),
            (Method::GET, "/outputs"),
            (Method::POST, "/cancel"),
        ] {
            assert_eq!(ask(&server, &topic, method, &format!("jobs/{id}{end}")).0, 404);
        }
        server.running(id, 1);
    }
    let listed = with(&server, &topic, &["ps", "-o", "json"]).succeeded().objects();
    assert_eq!(Vec::from_iter(listed.iter().map(|job| job["id"].as_str().unwrap())), [&own]);
    let first_event = crate::support::block_on(async {
        let request = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let mut events = request
            .get(format!("http://{}/v1/events?after=0", server.address))
            .bearer_auth(&topic)
            .send()
            .await
            .unwrap();
        let mut text = String::new();
        while !text.contains(&own) {
            text += &String::from_utf8_lossy(&events.chunk().await.unwrap().unwrap());
        }
        text
    });
    assert!(![&admin_s, &main_s, &neighbour_s].iter().any(|id| first_event.contains(*id)));
    for (method, path) in [
        (Method::GET, "cost"),
        (Method::POST, "pools/ci-rl/pause"),
        (Method::POST, &format!("jobs/{own}/retry")),
    ] {
        assert_eq!(ask(&server, &topic, method, path).0, 403);
    }
    with(&server, &main, &["cancel", &own]).succeeded();
    server.finished(&own);
    server.stoker(&["retry", &own, "--", "env"]).exited(123).saying("can be retried only as it is");
}

#[test]
fn a_newer_pipeline_supersedes_an_older_one_whichever_comes_first() {
    let (_gitlab, key, server) = start();
    let wait = gate(&server, "go");
    let submit = |pipeline: &str| {
        let token = key.token(json!({"pipeline_id": pipeline}));
        with(&server, &token, &["submit", "--model", "ppo", "--group", "topic", "--", &wait])
            .succeeded()
            .stdout
            .trim()
            .to_owned()
    };
    let [first, third, second] = ["1", "3", "2"].map(submit);
    assert_eq!(server.finished(&first)["reason"], "superseded");
    assert_eq!(server.finished(&second)["reason"], "superseded");
    server.write("go", "");
    assert_eq!(server.finished(&third)["state"], "succeeded");
}

#[test]
fn f10_a_signal_or_a_lapsed_lease_cancels_the_job_and_a_detached_one_carries_on() {
    let (_gitlab, key, server) = start();
    let (token, wait) = (key.token(json!({})), gate(&server, "go"));
    let detached =
        with(&server, &token, &["submit", "--model", "ppo", "--", &wait]).succeeded().stdout;
    for (signal, flags, lease, reason) in [
        (Signal::TERM, &[][..], "2m", "cancelled"),
        (Signal::KILL, &["--lease", "3s"][..], "3s", "abandoned"),
    ] {
        let mut command = server.command(
            &[&["run", "--model", "ppo", "--name", reason], flags, &["--", &wait]].concat(),
        );
        let client = server.start(reason, command.env("STOKER_TOKEN", &token).env("CI", "true"));
        let job = eventually("it runs", || {
            server.jobs().into_iter().find(|job| job["name"] == reason && job["state"] == "running")
        });
        client.signal(signal);
        let job = server.finished(job["id"].as_str().unwrap());
        assert_eq!(
            json!([job["state"], job["reason"], job["lease"]]),
            json!(["cancelled", reason, lease])
        );
    }
    assert_eq!(server.job(detached.trim())["state"], "running");
}

#[test]
fn a_client_outlasts_its_lease_a_dropped_connection_and_a_restart() {
    let (_gitlab, key, mut server) = start();
    let proxy = Proxy::new("127.0.0.1:0", &server.address);
    let script = format!("echo before; {}; echo after", gate(&server, "go"));
    let mut command = server.command(&["run", "--model", "ppo", "--lease", "5s", "--", &script]);
    command
        .env("STOKER_TOKEN", key.token(json!({})))
        .env("STOKER_URL", format!("http://{}", proxy.address));
    let mut client = server.start("run", &mut command);
    until("it has run for longer than its lease", || {
        server.jobs().iter().any(|job| job["times"]["run_s"].as_f64() > Some(6.0))
    });
    proxy.set_open(false);
    until("the client has noticed", || server.read("run.err").contains("lost touch"));
    server.restart();
    proxy.set_open(true);
    server.write("go", "");
    assert_eq!((client.exit_code(), server.read("run.out").as_str()), (Some(0), "before\nafter\n"));
}

#[test]
fn reports_keep_a_job_s_text_as_text_and_fit_gitlab_s_limits() {
    let desk = crate::support::Desk::new();
    let mut metrics: serde_json::Map<_, _> =
        (0..30).map(|it| (format!("m{it:02}"), json!(it))).collect();
    metrics.extend([("z/reward".into(), json!(12.5)), ("9 \"odd\"".into(), json!("NaN"))]);
    let report = format!("echo '::progress {}'", json!({"metrics": metrics}));
    let flags =
        ["--name", "<a&\"b>", "--gate", "reward > 100", "--gate", "m01 < 2", "--reports", "out"];
    desk.stoker(&[&["run", "--local", "--model", "ppo"], &flags[..], &["--", &report]].concat())
        .exited(122);

    let dotenv = desk.read("out/result.env");
    assert_has(
        &dotenv,
        "STOKER_RESULT_REASON=gate_missed\nSTOKER_METRIC_REWARD=12.5\nSTOKER_METRIC_M01=1\n",
    );
    assert_eq!(dotenv.lines().count(), 20);
    assert_has(&desk.read("out/metrics.txt"), "metric_9__odd_ NaN\n");
    let read = "import xml.etree.ElementTree as x\n\
                for case in x.parse('out/junit.xml').iter('testcase'):\n  \
                print(case.get('classname'), case.get('name'), [it.get('message') for it in case])";
    let cases =
        run_with_input(std::process::Command::new("python3").current_dir(desk.path("")), read)
            .succeeded()
            .stdout;
    let expected = "<a&\"b> run []\n<a&\"b> reward > 100 ['reward > 100: missed, at 12.5']\n<a&\"b> m01 < 2 []\n";
    assert_eq!(cases, expected);
}

#[test]
fn a_protected_ref_s_job_is_closed_to_pipelines_and_to_all_but_stack_for_members() {
    let (_gitlab, key, server) = start();
    let [protected, other] = ["true", "false"].map(|it| key.token(json!({"ref_protected": it})));
    let submit = |token, flags: &[&str]| {
        with(&server, token, &[&["submit", "--model", "ppo"], flags, &["--", "sleep 170"]].concat())
    };
    let id = submit(&protected, &[]).succeeded().stdout.trim().to_owned();
    server.running(&id, 1);
    submit(&other, &["--needs", &id]).exited(123).saying("has none with that id");
    let unprotected = submit(&other, &[]).succeeded().stdout;
    submit(&protected, &["--needs", unprotected.trim()]).exited(123);
    let member = server.stoker(&["token", "create", "m", "--project", "vision"]).succeeded().stdout;
    let exec = ["exec", &id, "--", "true"];
    with(&server, &protected, &exec).exited(123).saying("not a GitLab job's");
    with(&server, member.trim(), &exec).exited(123).saying("only an admin may `exec`");
    with(&server, member.trim(), &["stack", &id]).succeeded();
    server.stoker(&exec).succeeded();
}
