//! A fake of Cloud TPU and of Google's token endpoint, written from their published contracts. Each
//! node runs its startup script, with real containers.
//!
//! Pages are short, empty fields are left out, and a zone says that it has no capacity only inside
//! an operation. The world moves on when it is asked about.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::docker::Docker;
use super::lab::REGISTRY;
use super::{Process, now, run_with_input, serve_fake, text};

const ZONES: [&str; 3] = ["asia-east1-c", "europe-west4-a", "europe-west4-b"];
const STEP: Duration = Duration::from_millis(300);

/// What becomes of a request for a node.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stock {
    /// Its operation fails with code 8.
    None,
    /// Its operation never ends.
    Stuck,
    /// Every request about the zone gets a 503.
    Down,
}

pub(crate) struct Project {
    /// By name.
    pub(crate) nodes: BTreeMap<String, Value>,
    /// A zone that is not here has plenty.
    pub(crate) stock: HashMap<&'static str, Stock>,
    /// How many of the next requests get a 429.
    pub(crate) throttled: u32,
    /// Each change that was asked for, such as `create europe-west4-a`.
    pub(crate) changes: Vec<String>,
    /// The last node that was asked for, as it was sent.
    pub(crate) last_request: String,
    pub(crate) most_nodes: usize,
    /// The last operation that was asked about.
    pub(crate) polled: Value,
    operations: Vec<(Value, Instant)>,
    running: HashMap<String, Process>,
    pub(crate) docker: Docker,
}

pub(crate) struct Tpus {
    pub(crate) url: String,
    _server: JoinSet<()>,
    project: Arc<Mutex<Project>>,
}

impl Tpus {
    pub(crate) fn start() -> Self {
        let (nodes, stock, changes, last_request, operations, running) = Default::default();
        let project = Arc::new(Mutex::new(Project {
            nodes,
            stock,
            throttled: 0,
            changes,
            last_request,
            most_nodes: 0,
            polled: Value::Null,
            operations,
            running,
            docker: Docker::start(),
        }));
        let (url, _server) = serve_fake(Router::new().fallback(answer).with_state(project.clone()));
        let tpus = Self { url, _server, project };
        let project = tpus.project();
        let docker = &project.docker;
        let mut make = docker.shell("", "openssl genpkey -algorithm RSA | tee key.pem");
        let key = json!({
            "type": "service_account", "client_email": "stoker@ml.iam.gserviceaccount.com",
            "private_key": run_with_input(&mut make, "").succeeded().stdout, "private_key_id": "1",
            "token_uri": format!("{}/token", tpus.url),
        });
        docker.desk.write("key.json", key.to_string());
        drop(project);
        tpus
    }

    pub(crate) fn project(&self) -> MutexGuard<'_, Project> {
        self.project.lock().unwrap()
    }

    pub(crate) fn pool(&self) -> Value {
        let tpu = json!({
            "url": self.url, "project": "ml", "zones": ["europe-west4-*"], "spot": true,
            "accelerator_type": "v6e-1", "runtime_version": "v2-alpha-tpuv6e",
            "service_account": "jobs@ml.iam.gserviceaccount.com",
            "key": {"file": self.project().docker.desk.path("key.json")},
            "worker_image": format!("{REGISTRY}/stoker-worker:1"),
        });
        let (node, price) = (json!({"cpus": 44, "memory": "176Gi"}), json!({"hourly": 3600}));
        json!({"executor": "tpu", "tpu": tpu, "node": node, "slots": 1, "price": price})
    }

    pub(crate) fn preempt_all(&self) {
        let project = &mut *self.project();
        for name in project.nodes.keys().cloned().collect::<Vec<_>>() {
            project.stop(&name, "PREEMPTED");
        }
    }

    pub(crate) fn leftovers(&self) -> Vec<String> {
        let project = self.project();
        project.nodes.keys().cloned().chain(project.docker.containers()).collect()
    }
}

fn zone_of(name: &str) -> &str {
    name.split('/').nth(3).unwrap()
}

impl Project {
    fn stop(&mut self, name: &str, state: &str) {
        self.running.remove(name);
        self.docker.cut_power(name);
        self.nodes.get_mut(name).unwrap()["state"] = state.into();
    }

    fn begin(&mut self, verb: &str, name: &str) -> Response {
        let (zone, number) = (zone_of(name), self.operations.len());
        self.changes.push(format!("{verb} {zone}"));
        let kind = "type.googleapis.com/google.cloud.tpu.v2.OperationMetadata";
        let operation = json!({
            "name": format!("projects/ml/locations/{zone}/operations/{number}"),
            "metadata": {"@type": kind, "createTime": now(), "target": name, "verb": verb},
        });
        self.operations.push((operation.clone(), Instant::now()));
        Json(operation).into_response()
    }

    fn step(&mut self) {
        let is_due = |(it, at): &&mut (Value, Instant)| it["done"] != true && at.elapsed() >= STEP;
        for (operation, _) in self.operations.iter_mut().filter(is_due) {
            let about = operation["metadata"].clone();
            let name = text(&about["target"]);
            let mut node = self.nodes.remove(name).unwrap_or_default();
            match self.stock.get(zone_of(name)) {
                _ if about["verb"] == "delete" => {
                    operation["response"] =
                        json!({"@type": "type.googleapis.com/google.protobuf.Empty"});
                }
                _ if about["cancelRequested"] == true || node["state"] != "CREATING" => {
                    operation["error"] =
                        json!({"code": 1, "message": "The operation was cancelled"});
                }
                Some(Stock::None) => {
                    let message =
                        format!("There is no more capacity in the zone {}", zone_of(name));
                    operation["error"] = json!({"code": 8, "message": message});
                }
                Some(Stock::Stuck | Stock::Down) => {
                    self.nodes.insert(name.to_owned(), node);
                    continue;
                }
                None => {
                    let mut script =
                        self.docker.shell(name, text(&node["metadata"]["startup-script"]));
                    self.running
                        .insert(name.to_owned(), self.docker.desk.start("boot", &mut script));
                    node["state"] = "READY".into();
                    self.nodes.insert(name.to_owned(), node.clone());
                    node["@type"] = "type.googleapis.com/google.cloud.tpu.v2.Node".into();
                    operation["response"] = node;
                }
            }
            operation["done"] = true.into();
        }
    }

    fn sign_in(&self, form: &str) -> Response {
        let (claims, signature) = form
            .split("assertion=")
            .nth(1)
            .unwrap()
            .split('&')
            .next()
            .unwrap()
            .rsplit_once('.')
            .unwrap();
        self.docker.desk.write(
            "signature",
            BASE64_URL_SAFE_NO_PAD.decode(signature.replace("%3D", "")).unwrap(),
        );
        let mut check =
            self.docker.shell("", "openssl dgst -sha256 -prverify key.pem -signature signature");
        if run_with_input(&mut check, &claims.replace("%3D", "=")).code != Some(0) {
            let why =
                json!({"error": "invalid_grant", "error_description": "Invalid JWT Signature."});
            return (StatusCode::BAD_REQUEST, Json(why)).into_response();
        }
        Json(json!({"access_token": "from-google", "expires_in": 3599})).into_response()
    }
}

fn error(code: u16, status: &str) -> Response {
    let error = json!({"code": code, "message": format!("It is {status}"), "status": status});
    (StatusCode::from_u16(code).unwrap(), Json(json!({"error": error}))).into_response()
}

async fn answer(
    State(shared): State<Arc<Mutex<Project>>>,
    method: Method,
    uri: Uri,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let project = &mut *shared.lock().unwrap();
    let Some(path) = uri.path().strip_prefix("/v2/") else { return project.sign_in(&body) };
    if headers.get("authorization").is_none_or(|it| it != "Bearer from-google") {
        return error(401, "UNAUTHENTICATED");
    }
    if project.throttled > 0 {
        project.throttled -= 1;
        return ([("retry-after", "1")], error(429, "RESOURCE_EXHAUSTED")).into_response();
    }
    project.step();
    if project.stock.iter().any(|(zone, &stock)| stock == Stock::Down && path.contains(zone)) {
        return error(503, "UNAVAILABLE");
    }

    let page = |field: &str, all: Vec<&Value>| {
        let after = query.get("pageToken").map_or("", String::as_str);
        let rest: Vec<_> = all.into_iter().filter(|it| text(&it["name"]) > after).collect();
        Json(match rest[..] {
            [] => json!({}),
            [only] => json!({field: [only]}),
            [first, ..] => json!({field: [first], "nextPageToken": first["name"]}),
        })
        .into_response()
    };
    let place = |id| json!({"name": format!("projects/ml/locations/{id}"), "locationId": id});
    let Some(rest) = path.strip_prefix("projects/ml/") else {
        return error(403, "PERMISSION_DENIED");
    };
    match (method.as_str(), &rest.split(['/', ':']).collect::<Vec<_>>()[..]) {
        ("GET", ["locations"]) => page("locations", ZONES.map(place).iter().collect()),
        ("GET", [_, _, "nodes"]) => {
            let there = project.nodes.iter().filter(|(name, _)| name.starts_with(path));
            page("nodes", there.map(|(_, node)| node).collect())
        }
        ("POST", [_, _, "nodes"]) => {
            let name = format!("{path}/{}", query["nodeId"]);
            if project.nodes.contains_key(&name) {
                return error(409, "ALREADY_EXISTS");
            }
            let mut node: Value = serde_json::from_str(&body).unwrap();
            (node["name"], node["state"]) = (name.clone().into(), "CREATING".into());
            node["createTime"] = now().replace('Z', "123456Z").into();
            project.nodes.insert(name.clone(), node);
            (project.last_request, project.most_nodes) =
                (body, project.most_nodes.max(project.nodes.len()));
            project.begin("create", &name)
        }
        (_, [_, _, "nodes", _]) if !project.nodes.contains_key(path) => error(404, "NOT_FOUND"),
        ("GET", [_, _, "nodes", _]) => Json(&project.nodes[path]).into_response(),
        ("DELETE", [_, _, "nodes", _]) => {
            project.stop(path, "DELETING");
            project.begin("delete", path)
        }
        (_, [_, zone, "operations", number, rest @ ..]) => {
            let (operation, _) = &mut project.operations[number.parse::<usize>().unwrap()];
            if rest.is_empty() {
                project.polled = operation.clone();
                return Json(operation).into_response();
            }
            operation["metadata"]["cancelRequested"] = true.into();
            project.changes.push(format!("cancel {zone}"));
            Json(json!({})).into_response()
        }
        _ => error(404, "NOT_FOUND"),
    }
}
