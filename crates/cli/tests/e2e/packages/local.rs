//! When an environment is built, who shares it, and what can change it.

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{WHEELS, builders, code, locally, run_locally, spec, succeed, wheel, wheel_with};
use crate::support::{Desk, Server, assert_has, gate, in_repository, serve_fake, text};

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn an_environment_outlasts_run_local_and_only_its_own_inputs_rebuild_it() {
    let desk = Desk::new();
    code(&desk);
    desk.write("code/wheels.py", std::fs::read(in_repository(WHEELS)).unwrap());
    let project = "build-system = {requires = [], build-backend = 'wheels', backend-path = ['.']}";
    desk.write("code/pyproject.toml", project);
    desk.write("code/requirements.txt", "-r pins.txt\n-e .\n");
    let job = spec("requirements.txt".into(), "alpha; own; python -c 'import alpha'");
    let run = |pins: &str, says: &str| {
        desk.write("code/pins.txt", pins);
        desk.write("code/src/own.py", format!("def main():\n    print('{says}')\n"));
        let ran = run_locally(&desk, &job).succeeded();
        (ran.stderr.contains("[packages]"), ran.stdout)
    };
    assert_eq!(run("alpha==1", "first"), (true, "alpha 1\nfirst\n".into()));
    assert_eq!(run("alpha==1 # still", "edited"), (false, "alpha 1\nedited\n".into()));
    assert_eq!(run("alpha==2", "edited"), (true, "alpha 2\nedited\n".into()));

    let listed = locally(&desk, &["packages", "--local", "-o", "json"], "").succeeded().objects();
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it["versions"]["alpha"])), ["2", "1"]);
    locally(&desk, &["packages", "--local", "remove", text(&listed[0]["builder"])], "").succeeded();
    assert_eq!(desk.path("cache/stoker/environments").read_dir().unwrap().count(), 1);
    assert!(run("alpha==2", "edited").0);
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_sweep_has_one_builder_which_takes_no_gpu_and_outlasts_a_restart() {
    let mut server = Server::local(
        "kinds: {rl: {models: [ppo], pools: [ci-rl], image: i, packages: [alpha]}}",
        &[],
    );
    code(&server);
    server.stoker(&["pools", "pause", "ci-compile-cpu"]).succeeded();
    let job = json!({"workdir": "code", "command": "alpha"});
    let (mut sweep, seeds) = (job.clone(), Vec::from_iter(1..=20));
    sweep["matrix"] = json!({"SEED": seeds});
    let (sweep, other) = (server.submit(sweep), server.submit(job));
    let waiting = server.job(&other);
    assert_eq!(waiting["reason"], "building_packages");
    assert_has(text(&waiting["message"]), "paused");
    server.restart();
    server.stoker(&["pools", "resume", "ci-compile-cpu"]).succeeded();
    server.stoker(&["wait", &sweep, &other]).succeeded();

    let ([builder], job) = (&builders(&server)[..], server.job(&other)) else { panic!("not one") };
    assert_eq!((&builder["pool"], &builder["gpus"]), (&json!("ci-compile-cpu"), &json!(0)));
    assert_eq!(job["packages"]["versions"]["alpha"], "2");
    assert!(job["times"]["build_s"].as_f64() >= builder["times"]["queue_s"].as_f64());
    assert_has(&server.log(text(&builder["id"])), "+ alpha==2");
    let bill = server.get("/v1/cost?by=pool")["lines"].as_array().unwrap().clone();
    let line = bill.iter().find(|it| it["pool"] == "ci-compile-cpu").unwrap();
    assert!(line["build_hours"].as_f64() > Some(0.0) && line["training_hours"] == 0.0, "{line}");

    let (_, log) = succeed(&server, spec(json!([]), "command -v alpha || echo none"));
    assert_eq!(log, "none\n");
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_requirement_that_cannot_be_resolved_fails_the_job_unstarted_in_the_resolver_s_words() {
    let server = Server::local("{}", &[]);
    code(&server);
    let job = server.finished(&server.submit(spec(json!(["alpha>=3"]), "true")));
    assert_eq!((&job["reason"], &job["attempts"]), (&json!("packages_failed"), &json!([])));
    assert_has(text(&job["message"]), "No solution found");
    assert_has(text(&job["message"]), "alpha>=3");
    assert_eq!(server.get("/v1/packages")["environments"], json!([]));
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn what_a_job_installs_or_overwrites_reaches_no_other() {
    let server = Server::local("{}", &[]);
    code(&server);
    let job = |command: &str| succeed(&server, spec(json!(["alpha==1"]), command)).1;
    assert_eq!(job("uv pip install --quiet alpha==2 beta; alpha; beta"), "alpha 2\nbeta 1\n");
    assert_eq!(job("alpha; command -v beta || echo no beta"), "alpha 1\nno beta\n");
    assert_eq!(builders(&server).len(), 1);

    // Root can, and the environment is then built again. An isolated job cannot, even as root.
    let overwrite =
        "echo 'main = print' >$(python -c 'import alpha; print(alpha.__file__)') || true";
    job(overwrite);
    assert_eq!(job("alpha"), "alpha 1\n");
    server.stoker(&["token", "create", "t", "--project", "default"]).succeeded();
    assert_has(&job(overwrite), "Permission denied");
    assert_eq!(succeed(&server, spec(json!(["beta"]), "beta")).1, "beta 1\n");
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn unpinned_requirements_are_resolved_once_until_a_rebuild_and_projects_share_nothing() {
    let server = Server::local("{}", &[]);
    wheel(&server, "index", "alpha", "1");
    let env = json!({"UV_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_FIND_LINKS": server.path("index")});
    let job = json!({"model": "ppo", "packages": "alpha", "env": env, "command": "alpha"});
    let (first, _) = succeed(&server, job.clone());
    wheel(&server, "index", "alpha", "2");
    assert_eq!(succeed(&server, job.clone()).1, "alpha 1\n");
    server.write("job.json", job.to_string());
    assert_has(&server.stoker(&["run", "--project", "other", "job.json"]).stdout, "alpha 2");

    let old = text(&first["packages"]["builder"]);
    let new = server.stoker(&["packages", "rebuild", old]).succeeded().stdout.trim().to_owned();
    server.stoker(&["wait", &new]).succeeded();
    let mut lasting = job.clone();
    lasting["command"] = format!("alpha; {}", gate("go")).into();
    let id = server.submit(lasting);
    server.stoker(&["packages", "remove", &new]).saying("unfinished jobs have");
    server.write("go", "");
    server.finished(&id);
    assert_has(&server.log(&id), "alpha 2");

    let token = server.stoker(&["token", "create", "t", "--project", "other"]).succeeded().stdout;
    server.stoker_as(token.trim(), &format!("packages remove {new}")).saying("no environment");
    assert_eq!(server.stoker_as(token.trim(), "packages -o json").objects().len(), 1);
    server.stoker(&["packages", "remove", &new]).succeeded();
    let left = server.stoker(&["packages", "-o", "json"]).objects();
    assert_eq!(Vec::from_iter(left.iter().map(|it| &it["project"])), ["other"]);
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_private_index_s_password_comes_from_a_secret_and_is_in_no_file_log_or_record() {
    const PASSWORD: &str = "correct-horse-battery";
    let desk = Desk::new();
    ["alpha", "beta"].into_iter().for_each(|name| wheel(&desk, "index", name, "1"));
    let index = desk.path("index");
    let answer = async move |Path(path): Path<String>, headers: HeaderMap| {
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("ci:{PASSWORD}")));
        let page = br#"<a href="/alpha-1-py3-none-any.whl">alpha-1-py3-none-any.whl</a>"#;
        let body = std::fs::read(index.join(path)).unwrap_or(page.into());
        let is_known = headers.get(header::AUTHORIZATION).is_some_and(|it| *it == *login);
        is_known
            .then_some(([(header::CONTENT_TYPE, "text/html")], body))
            .ok_or(StatusCode::UNAUTHORIZED)
    };
    let (url, _index) =
        serve_fake(axum::Router::new().route("/{*path}", axum::routing::get(answer)));
    desk.write("password", PASSWORD);
    let config =
        json!({"projects": {"default": {"secrets": {"PW": {"file": desk.path("password")}}}}});
    let server = Server::local(&config.to_string(), &[]);
    let url = url.replace("://", "://ci:${PW}@");
    let packages = [
        format!("-i {url}/simple"),
        "alpha".into(),
        format!("{url}/beta-1-py3-none-any.whl?key=${{PW}}"),
    ];
    let (job, log) =
        succeed(&server, json!({"packages": packages, "secrets": "PW", "command": "alpha; beta"}));
    assert_eq!(log, "alpha 1\nbeta 1\n");

    let folders =
        ["data/packages", "data/objects"].map(|it| walkdir::WalkDir::new(server.path(it)));
    let files = folders.into_iter().flatten().flatten().filter(|it| it.file_type().is_file());
    for path in files.map(walkdir::DirEntry::into_path) {
        let bytes = std::fs::read(&path).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(PASSWORD), "{path:?}");
    }
    assert!(!job.to_string().contains(PASSWORD));
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn the_cuda_that_an_environment_needs_is_that_of_its_oldest_framework() {
    let server = Server::local("{}", &[]);
    code(&server);
    let version = "torch/version.py=__version__ = '2.11.0'\ncuda: Optional[str] = '13.0'\n";
    wheel_with(&server, "code/wheels", &["torch", "2", version]);
    wheel(&server, "code/wheels", "jax_cuda12_plugin", "1");
    let cuda = |packages| succeed(&server, spec(packages, "true")).0["packages"]["cuda"].as_u64();
    let all = [json!(["torch"]), json!(["torch", "jax-cuda12-plugin"]), json!(["alpha"])];
    assert_eq!(all.map(cuda), [Some(13), Some(12), None]);
}

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn warming_builds_once_what_the_job_will_need_and_refuses_what_the_job_would_be_refused_for() {
    let kinds = "kinds: {rl: {models: [ppo], pools: [ci-rl], image: i, packages: pins.txt}}";
    let server = Server::local(kinds, &[]);
    code(&server);
    server.write("code/pins.txt", "alpha==1");
    server.stoker(&["pools", "pause", "ci-compile-cpu"]).succeeded();
    server.stoker(&["warm", "rl"]).succeeded().saying("no packages are built ahead");
    assert_eq!(builders(&server).len(), 0);
    server
        .stoker(&["warm", "rl", "--packages", "pins.txt"])
        .exited(123)
        .saying("has no `pins.txt`");
    for _ in 0..2 {
        server.stoker(&["warm", "rl", "--workdir", "code"]).succeeded().saying("is building");
    }
    server.stoker(&["pools", "resume", "ci-compile-cpu"]).succeeded();
    server.stoker(&["wait", text(&builders(&server)[0]["id"])]).succeeded();
    server.write("code/train.py", "");
    let (job, log) = succeed(&server, json!({"workdir": "code", "command": "alpha"}));
    assert_eq!((&log[..], &job["times"]["build_s"]), ("alpha 1\n", &json!(0.0)));
    assert_eq!(builders(&server).len(), 1);
}
