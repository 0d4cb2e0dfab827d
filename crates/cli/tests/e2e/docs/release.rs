//! The steps of a release that follow its build, against a fake of GitLab's packages and releases.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Redirect;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde_json::Value;

use super::guides::Guide;
use crate::support::{Desk, assert_has, in_repository, run_with_input, serve_fake, text};

#[derive(Default)]
struct Project {
    files: BTreeMap<String, Bytes>,
    release: Value,
}

type Shared = State<Arc<Mutex<Project>>>;

async fn upload(it: Shared, Path(name): Path<String>, head: HeaderMap, body: Bytes) -> StatusCode {
    assert_eq!(head["job-token"], "the-token");
    it.lock().unwrap().files.insert(name, body);
    StatusCode::CREATED
}

async fn latest(it: Shared, Path(name): Path<String>) -> Redirect {
    let links = it.lock().unwrap().release["assets"]["links"].as_array().unwrap().clone();
    let link = links.iter().find(|it| it["direct_asset_path"] == format!("/{name}")).unwrap();
    Redirect::temporary(text(&link["url"]))
}

#[test]
#[ignore = "needs Helm; run scripts/test docs"]
fn a_release_is_published_with_checksums_and_installs_as_the_guide_says() {
    let project = Arc::<Mutex<Project>>::default();
    let download =
        async |it: Shared, Path(name): Path<String>| it.lock().unwrap().files[&name].clone();
    let release = async |it: Shared, Json(body): Json<Value>| it.lock().unwrap().release = body;
    let router = Router::new()
        .route("/api/v4/projects/7/packages/generic/stoker/1.2.3/{name}", put(upload).get(download))
        .route("/api/v4/projects/7/releases", post(release))
        .route("/ml/stoker/-/releases/permalink/latest/downloads/{name}", get(latest));
    let ((url, _server), desk) = (serve_fake(router.with_state(project.clone())), Desk::new());

    // A static build takes too long, so a script stands for the program.
    let steps = r#"mkdir -p $DIST/files built; printf '#!/bin/sh\ntouch ~/installed\n' >built/stoker
        chmod +x built/stoker; tar -czf $DIST/files/stoker-x86_64-linux.tar.gz -C built stoker
        $0 chart 1.2.3 registry.example.com/ml/stoker https://example.com/runbook.md; $0 publish 1.2.3
        helm template $DIST/files/stoker-1.2.3.tgz --kube-version 1.34.0"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", steps]).arg(in_repository("scripts/release")).current_dir(desk.path(""));
    shell.env("DIST", desk.path("dist")).env("CI_API_V4_URL", format!("{url}/api/v4"));
    shell.envs([("CI_PROJECT_ID", "7"), ("CI_JOB_TOKEN", "the-token"), ("no_proxy", "*")]);
    let rendered = run_with_input(&mut shell, "").succeeded().stdout;
    assert_has(&rendered, "registry.example.com/ml/stoker/stoker:1.2.3");
    assert_eq!(project.lock().unwrap().release["tag_name"], "v1.2.3");

    Guide::read("install").follow(&desk, &format!("PROJECT={url}/ml/stoker"), "");
    assert!(desk.path("installed").exists());
    assert_has(&desk.read("work/SHA256SUMS"), "  stoker-1.2.3.tgz\n");
}
