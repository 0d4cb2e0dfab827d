//! A fake of Azure Batch and of Entra's token endpoint, written from their published contracts. Its
//! nodes run the real start task, and its tasks are real containers.
//!
//! Pages are short, and each change takes a few steps. The world moves on when it is asked about.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::docker::Docker;
use super::lab::static_worker;
use super::{Process, in_repository, now, run_with_input, serve_fake, text};

pub(crate) const KEY: &str = "dGhlIEJhdGNoIGFjY291bnQncyBrZXk=";
pub(crate) const CLIENT_SECRET: &str = "the~application&s=secret";
const STEP: Duration = Duration::from_millis(200);
const SHARED: &str = "/mnt/batch/tasks/shared";

pub(crate) struct Account {
    pub(crate) pool: Value,
    pub(crate) nodes: Vec<Value>,
    pub(crate) tasks: Vec<Value>,
    pub(crate) is_out_of_stock: bool,
    /// Whether a task goes to the last free node, whatever it has asked for.
    pub(crate) ignores_affinity: bool,
    /// Each change of size that was accepted, such as `resize 1 2`.
    pub(crate) changes: Vec<String>,
    /// How many were refused, because another was under way.
    pub(crate) clashes: u32,
    /// Each request that had a shared key's signature.
    pub(crate) signed: Vec<Value>,
    jobs: Vec<String>,
    running: HashMap<String, Process>,
    made: u32,
    stepped: Instant,
    pub(crate) docker: Docker,
}

pub(crate) struct Batch {
    pub(crate) url: String,
    _server: JoinSet<()>,
    account: Arc<Mutex<Account>>,
}

impl Batch {
    pub(crate) fn start() -> Self {
        let docker = Docker::start();
        docker.desk.write("key", KEY);
        docker.desk.program("nvidia-smi", "echo 'GPU 0: Tesla T4'");
        std::os::unix::fs::symlink(static_worker(), docker.desk.path("stoker-worker")).unwrap();
        let containers = json!({"type": "dockerCompatible", "containerImageNames": ["train:1"]});
        let pool = json!({
            "id": "gpus", "state": "active", "vmSize": "standard_nc4as_t4_v3", "creationTime": now(),
            "allocationState": "steady", "enableAutoScale": false, "taskSlotsPerNode": 1,
            "targetDedicatedNodes": 0, "targetLowPriorityNodes": 0,
            "virtualMachineConfiguration": {"containerConfiguration": containers},
        });
        let (nodes, tasks, changes, signed, jobs, running) = Default::default();
        let account = Arc::new(Mutex::new(Account {
            pool,
            nodes,
            tasks,
            is_out_of_stock: false,
            ignores_affinity: false,
            changes,
            clashes: 0,
            signed,
            jobs,
            running,
            made: 0,
            stepped: Instant::now(),
            docker,
        }));
        let (url, _server) = serve_fake(Router::new().fallback(answer).with_state(account.clone()));
        Self { url, _server, account }
    }

    pub(crate) fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }

    pub(crate) fn pool(&self) -> Value {
        let key = json!({"file": self.account().docker.desk.path("key")});
        json!({
            "executor": "azure_batch",
            "azure_batch": {"url": self.url, "account": "ml", "pool": "gpus", "key": key},
            "node": {"gpus": 1, "gpu_memory": "16GB", "cpus": 4, "memory": "28Gi"},
            "max": 3,
            "idle_timeout": "3s",
            "price": {"hourly": 3600, "increment": "1s", "minimum": "1s"},
        })
    }

    /// The node stays listed, and its task goes back to the queue.
    pub(crate) fn preempt(&self, id: &str) {
        let account = &mut *self.account();
        account.docker.cut_power(id);
        account.nodes.iter_mut().find(|it| it["id"] == id).unwrap()["state"] = "preempted".into();
        for task in account.tasks.iter_mut().filter(|it| it["nodeInfo"]["nodeId"] == id) {
            account.running.remove(text(&task["id"]));
            (task["state"], task["executionInfo"]["requeueCount"]) = ("active".into(), 1.into());
            task.as_object_mut().unwrap().remove("nodeInfo");
        }
    }

    pub(crate) fn leftovers(&self) -> Vec<String> {
        let account = self.account();
        let ids = account.nodes.iter().chain(&account.tasks).map(|it| it["id"].to_string());
        let targets = TARGETS.iter().filter(|it| account.pool[it.0] != 0).map(|it| it.0.to_owned());
        ids.chain(targets).chain(account.docker.containers()).collect()
    }
}

const TARGETS: [(&str, bool); 2] =
    [("targetDedicatedNodes", true), ("targetLowPriorityNodes", false)];

impl Account {
    fn step(&mut self) {
        for node in &mut self.nodes {
            let id = text(&node["id"]).to_owned();
            match text(&node["state"]) {
                "creating" => node["state"] = "starting".into(),
                "starting" => node["state"] = "waitingforstarttask".into(),
                "waitingforstarttask" => {
                    let script = in_repository("deploy/terraform/azure-batch/bootstrap.sh");
                    let script = format!(
                        "mkdir {id} && AZ_BATCH_NODE_SHARED_DIR={id} sh {} 1 \
                         >{id}.stdout.txt 2>{id}.stderr.txt",
                        script.display()
                    );
                    let is_up =
                        run_with_input(&mut self.docker.shell(&id, &script), "").code == Some(0);
                    node["state"] = if is_up { "idle" } else { "starttaskfailed" }.into();
                    let failure = (!is_up).then(|| failure("FailureExitCode"));
                    node["startTaskInfo"] = json!({"state": "completed", "failureInfo": failure});
                }
                _ => {}
            }
        }
        if self.pool["allocationState"] != "steady" {
            self.resize();
        }
        for index in 0..self.tasks.len() {
            let id = text(&self.tasks[index]["id"]).to_owned();
            match self.running.get_mut(&id).map(Process::has_ended) {
                Some(true) => {
                    let code = self.running.remove(&id).unwrap().exit_code();
                    self.complete(index, (code != Some(0)).then_some("FailureExitCode"));
                }
                None if self.tasks[index]["state"] == "active" => self.schedule(index),
                _ => {}
            }
        }
    }

    /// It takes a step for each node.
    fn resize(&mut self) {
        if let Some(index) = self.nodes.iter().position(|it| it["state"] == "leavingpool") {
            return drop(self.nodes.remove(index));
        }
        for (target, is_dedicated) in TARGETS {
            let has =
                self.nodes.iter().filter(|it| it["isDedicated"] == is_dedicated).count() as u64;
            let wants = self.pool[target].as_u64().unwrap();
            assert!(wants >= has, "Batch would choose a node to remove");
            if wants > has && self.is_out_of_stock {
                let message = "Desired number of dedicated nodes could not be allocated";
                self.pool["resizeErrors"] =
                    json!([{"code": "AllocationFailed", "message": message}]);
            } else if wants > has && self.pool["allocationState"] == "resizing" {
                self.made += 1;
                let id = format!("tvmps_{:04}_{}", self.made, if is_dedicated { "d" } else { "p" });
                return self.nodes.push(json!({
                    "id": id, "affinityId": format!("TVM:{id}"), "isDedicated": is_dedicated,
                    "state": "creating", "schedulingState": "enabled", "allocationTime": now(),
                    "runningTasksCount": 0,
                }));
            }
        }
        self.pool["allocationState"] = "steady".into();
    }

    fn schedule(&mut self, index: usize) {
        let task = &mut self.tasks[index];
        let free = self.nodes.iter_mut().filter(|it| it["state"] == "idle");
        let is_wanted = |it: &&mut Value| it["affinityId"] == task["affinityInfo"]["affinityId"];
        let Some(node) = free.max_by_key(|it| is_wanted(it) != self.ignores_affinity) else {
            return;
        };
        (node["state"], node["runningTasksCount"]) = ("running".into(), 1.into());
        (task["state"], task["nodeInfo"]) = ("running".into(), json!({"nodeId": node["id"]}));
        let (container, id) = (&task["containerSettings"], text(&task["id"]));
        assert!(!text(&container["containerRunOptions"]).contains("--gpus"));
        let settings = task["environmentSettings"].as_array().unwrap().iter();
        let mut variables: Vec<_> =
            settings.map(|it| (text(&it["name"]), text(&it["value"]))).collect();
        variables.push(("AZ_BATCH_NODE_SHARED_DIR", SHARED));
        let passed: String = variables.iter().map(|(name, _)| format!("--env {name} ")).collect();
        let script = format!(
            "exec docker run --network=host --volume $PWD/$MACHINE:{SHARED}:ro {passed}{} {} {} \
             2>{id}.stderr.txt",
            text(&container["containerRunOptions"]),
            text(&container["imageName"]),
            text(&task["commandLine"]),
        );
        let mut command = self.docker.shell(text(&node["id"]), &script);
        self.running
            .insert(id.to_owned(), self.docker.desk.start("tasks", command.envs(variables)));
    }

    fn complete(&mut self, index: usize, code: Option<&str>) {
        let task = &mut self.tasks[index];
        task["state"] = "completed".into();
        task["executionInfo"]["result"] = if code.is_some() { "failure" } else { "success" }.into();
        task["executionInfo"]["failureInfo"] = code.map(failure).into();
        if let Some(node) = self.nodes.iter_mut().find(|it| it["id"] == task["nodeInfo"]["nodeId"])
        {
            (node["state"], node["runningTasksCount"]) = ("idle".into(), 0.into());
        }
    }

    fn change(&mut self, verb: &str, body: &Value) -> Response {
        if (self.pool["allocationState"] == "steady") == (verb == "stopresize") {
            self.clashes += u32::from(verb != "stopresize");
            return error(409, "OperationInvalidForCurrentState");
        }
        self.pool["allocationState"] =
            if verb == "stopresize" { "stopping" } else { "resizing" }.into();
        self.pool.as_object_mut().unwrap().remove("resizeErrors");
        let mut said = verb.to_owned();
        for (target, is_dedicated) in TARGETS {
            if let Some(count) = body[target].as_u64() {
                (self.pool[target], said) = (count.into(), format!("{said} {count}"));
            }
            let doomed = body["nodeList"].as_array().into_iter().flatten();
            for id in doomed {
                let node = self.nodes.iter_mut().find(|it| it["id"] == *id).unwrap();
                assert_ne!(node["state"], "running", "a node was removed under a task");
                if node["isDedicated"] == is_dedicated {
                    node["state"] = "leavingpool".into();
                    self.pool[target] = (self.pool[target].as_u64().unwrap() - 1).into();
                }
            }
        }
        self.changes.push(said);
        StatusCode::ACCEPTED.into_response()
    }
}

fn failure(code: &str) -> Value {
    let url = "https://ml.blob.core.windows.net/bootstrap/bootstrap.sh?sp=r&sig=hunter2%2F";
    let details = json!([{"name": "BlobSource", "value": url}]);
    json!({"category": "usererror", "code": code, "message": "The task failed", "details": details})
}

fn error(status: u16, code: &str) -> Response {
    let message = json!({"lang": "en-US", "value": format!("It cannot be.\nTime:{}", now())});
    (StatusCode::from_u16(status).unwrap(), Json(json!({"code": code, "message": message})))
        .into_response()
}

fn sign_in(form: &str) -> Response {
    let url = reqwest::Url::parse(&format!("http://form/?{form}")).unwrap();
    let form: HashMap<_, _> = url.query_pairs().collect();
    assert_eq!(form["scope"], "https://batch.core.windows.net//.default");
    let proof = form.get("client_secret").or(form.get("client_assertion")).unwrap();
    if proof == CLIENT_SECRET {
        return Json(json!({"access_token": "from-entra", "expires_in": 3599})).into_response();
    }
    let why = json!({"error": "invalid_client", "error_description": format!("{proof} is wrong")});
    (StatusCode::UNAUTHORIZED, Json(why)).into_response()
}

async fn answer(
    State(shared): State<Arc<Mutex<Account>>>,
    method: Method,
    uri: Uri,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
    body: String,
) -> Response {
    if uri.path().ends_with("/oauth2/v2.0/token") {
        return sign_in(&body);
    }
    let header = |name| headers.get(name).map_or("", |it| it.to_str().unwrap());
    let (account, host) = (&mut *shared.lock().unwrap(), header("host"));
    if header("authorization").starts_with("SharedKey ml:") {
        let all = headers.keys().map(|name| (name.as_str(), header(name.as_str())));
        let (url, headers) = (format!("http://{host}{uri}"), all.collect::<Value>());
        account.signed.push(json!({"method": method.as_str(), "url": url, "headers": headers}));
    } else if header("authorization") != "Bearer from-entra" {
        return error(403, "AuthenticationFailed");
    }
    if account.stepped.elapsed() >= STEP {
        account.step();
        account.stepped = Instant::now();
    }

    let page = |all: &[Value]| {
        // It goes by id, so that nothing slips between two pages.
        let after = query.get("$skiptoken").map_or("", |it| it.trim_start_matches("after "));
        let mut rest: Vec<_> = all.iter().filter(|it| text(&it["id"]) > after).collect();
        rest.sort_by_key(|it| text(&it["id"]));
        let mut page = json!({"value": rest.first().into_iter().collect::<Vec<_>>()});
        if rest.len() > 1 {
            let (path, version, id) = (uri.path(), &query["api-version"], text(&rest[0]["id"]));
            let link = format!("http://{host}{path}?api-version={version}&$skiptoken=after%20{id}");
            page["odata.nextLink"] = link.into();
        }
        Json(page).into_response()
    };
    let file = |name: String| {
        let whole = account.docker.desk.read_so_far(&name);
        let range = header("ocp-range").trim_start_matches("bytes=").split_once('-');
        let range = range.map(|(from, to)| from.parse().unwrap()..to.parse::<usize>().unwrap() + 1);
        whole[range.unwrap_or(0..whole.len())].to_owned().into_response()
    };
    let mut body: Value = serde_json::from_str(&body).unwrap_or_default();
    let find = |all: &[Value], id: &str| all.iter().position(|it| it["id"] == id);
    let path = uri.path().replace("%2F", "/");
    match (method.as_str(), &path.split('/').skip(1).collect::<Vec<_>>()[..]) {
        (_, ["pools", pool, ..]) if *pool != "gpus" => error(404, "PoolNotFound"),
        ("GET", ["pools", _]) => Json(&account.pool).into_response(),
        ("GET", ["pools", _, "nodes"]) => page(&account.nodes),
        (_, ["pools", _, "nodes", id, rest @ ..]) => match (find(&account.nodes, id), rest) {
            (Some(_), ["files", "startup", name]) => file(format!("{id}.{name}")),
            (Some(index), _) => Json(&account.nodes[index]).into_response(),
            (None, _) => error(404, "NodeNotFound"),
        },
        ("POST", ["pools", _, verb]) => account.change(verb, &body),
        ("POST", ["jobs"]) if account.jobs.iter().any(|it| body["id"] == **it) => {
            error(409, "JobExists")
        }
        ("POST", ["jobs"]) => {
            account.jobs.push(text(&body["id"]).to_owned());
            StatusCode::CREATED.into_response()
        }
        (_, ["jobs", job, ..]) if !account.jobs.iter().any(|it| it == job) => {
            error(404, "JobNotFound")
        }
        ("GET", ["jobs", _, "tasks"]) => page(&account.tasks),
        ("POST", ["jobs", _, "tasks"]) if find(&account.tasks, text(&body["id"])).is_some() => {
            error(409, "TaskExists")
        }
        ("POST", ["jobs", _, "tasks"]) => {
            (body["state"], body["executionInfo"]) =
                ("active".into(), json!({"retryCount": 0, "requeueCount": 0}));
            account.tasks.push(body);
            StatusCode::CREATED.into_response()
        }
        (method, ["jobs", _, "tasks", id, rest @ ..]) => {
            match (find(&account.tasks, id), method, rest) {
                (None, ..) => error(404, "TaskNotFound"),
                (_, _, ["files", name]) => file(format!("{id}.{name}")),
                (Some(index), "DELETE", []) => {
                    assert_eq!(account.tasks.remove(index)["state"], "completed");
                    StatusCode::OK.into_response()
                }
                (Some(index), "POST", _) if account.tasks[index]["state"] == "completed" => {
                    error(409, "TaskCompleted")
                }
                (Some(index), "POST", _) => {
                    if account.running.remove(*id).is_some() {
                        account.docker.cut_power(text(&account.tasks[index]["nodeInfo"]["nodeId"]));
                    }
                    account.complete(index, Some("TaskEnded"));
                    StatusCode::NO_CONTENT.into_response()
                }
                (Some(index), ..) => Json(&account.tasks[index]).into_response(),
            }
        }
        _ => error(400, "InvalidUri"),
    }
}
