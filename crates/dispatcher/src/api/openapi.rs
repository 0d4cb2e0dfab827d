//! The OpenAPI document. Its schemas come from the types that the handlers use.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use stoker_common::api::{
    Control, Costs, Explanation, Firing, Firings, Found, JobPage, Link, NewToken, PoolStatus,
    Pools, Preview, Problem, ProgressUpdate, Resolved, Submitted, Token, TokenRequest, Tokens,
    WarmRequest,
};
use stoker_common::{History, JobId, JobSpec};

use super::{cost, events, files, jobs, list, logs};

struct Builder {
    schemas: SchemaGenerator,
    paths: Value,
}

impl Builder {
    fn json<T: JsonSchema>(&mut self, description: &str) -> Value {
        json!({
            "description": description,
            "content": {"application/json": {"schema": self.schemas.subschema_for::<T>()}},
        })
    }

    fn body<T: JsonSchema>(&mut self) -> Value {
        let body = json!({"schema": self.schemas.subschema_for::<T>()});
        json!({"required": true, "content": {"application/json": body, "application/yaml": body}})
    }

    fn add_scaling(&mut self) {
        let pool = json!({"200": self.json::<PoolStatus>("The pool, as that has left it")});
        for (noun, control) in
            ["pool", "node"].into_iter().flat_map(|it| Control::ALL.map(|c| (it, c)))
        {
            let (id, summary) = (format!("{control}_{noun}"), format!("Ask to {control} a {noun}"));
            let path = format!("/v1/{noun}s/{{name}}/{control}");
            self.add::<()>("post", &path, [&id, &summary], pool.clone());
        }
        let (made, body) =
            (json!({"201": self.json::<Firing>("Durable")}), self.body::<WarmRequest>());
        let announce = ["announce", "Announce a job, so that a node is warm for it"];
        self.add::<jobs::InProject>("post", "/v1/warm", announce, made)["requestBody"] = body;
        let planned = json!({"200": self.json::<Firings>("Earliest first")});
        self.add::<()>("get", "/v1/warm", ["firings", "List what is planned"], planned);
        let gone = json!({"200": self.json::<Firing>("What it was")});
        let retract = ["retract", "Cancel an announcement"];
        self.add::<jobs::InProject>("delete", "/v1/warm/{id}", retract, gone);
    }

    fn add_training(&mut self) {
        let tar = json!({"application/x-tar": {}});
        let bytes = json!({"schema": {"type": "string", "format": "binary"}});
        let (path, stored) = ("/v1/workdirs/{digest}", json!({"201": {"description": "Stored"}}));
        let upload = ["upload_workdir", "Upload a tar, plain or gzipped, under its SHA-256"];
        self.add::<jobs::InProject>("put", path, upload, stored)["requestBody"] = json!({"required": true, "content": {"application/x-tar": bytes, "application/octet-stream": bytes}});
        let known = json!({"200": {"description": "It is"}, "404": {"description": "It is not"}});
        self.add::<jobs::InProject>(
            "head",
            path,
            ["has_workdir", "Ask if a workdir is stored"],
            known,
        );
        let archive = json!({"200": {"description": "The files", "content": tar}});
        let outputs = ["outputs", "Download a job's outputs, or those of a sweep's best job"];
        self.add::<files::OfAttempt>("get", "/v1/jobs/{id}/outputs", outputs, archive);
        let curves = json!({"200": self.json::<History>("One attempt's curves")});
        let metrics = ["metrics", "Read a job's metric history, or that of a sweep's best job"];
        self.add::<files::OfAttempt>("get", "/v1/jobs/{id}/metrics", metrics, curves);
        let (outlook, body) =
            (json!({"200": self.json::<Preview>("What would happen")}), self.body::<JobSpec>());
        let preview = ["preview", "Estimate a job's start and cost without running it"];
        self.add::<jobs::InProject>("post", "/v1/preview", preview, outlook)["requestBody"] = body;
        let bill = json!({"200": self.json::<Costs>("The bill")});
        self.add::<cost::Billing>("get", "/v1/cost", ["cost", "Read what has been spent"], bill);
    }

    fn add_upkeep(&mut self) {
        let (made, body) =
            (json!({"201": self.json::<NewToken>("With its secret")}), self.body::<TokenRequest>());
        self.add::<()>("post", "/v1/tokens", ["create_token", "Make a token"], made)["requestBody"] =
            body;
        let all = json!({"200": self.json::<Tokens>("Without their secrets")});
        self.add::<()>("get", "/v1/tokens", ["tokens", "List tokens"], all);
        let gone = json!({"200": self.json::<Token>("What it was")});
        self.add::<()>("delete", "/v1/tokens/{name}", ["revoke_token", "Revoke a token"], gone);
        let resumed = json!({"200": self.json::<Token>("It works")});
        let resume = ["resume_token", "Let a token that a restore has suspended work again"];
        self.add::<()>("post", "/v1/tokens/{name}/resume", resume, resumed);
        let ended = json!({"204": {"description": "None that has been made so far works"}});
        let revoke = ["revoke_links", "Revoke the links to a job's page, and to its sweep's"];
        self.add::<()>("delete", "/v1/jobs/{id}/link", revoke, ended.clone());
        let revoke = ["revoke_links_to_all", "Revoke the links to the pools and every job"];
        self.add::<()>("delete", "/v1/link", revoke, ended);
        let file = json!({"200": {"description": "For `stoker restore`", "content": {"application/gzip": {}}}});
        self.add::<()>("get", "/v1/backup", ["backup", "Back the store up"], file);
        let done = json!({"204": {"description": "The new config is in use"}});
        self.add::<()>("post", "/v1/reload", ["reload", "Read the config again"], done);
    }

    /// Adds an operation whose query is the fields of `Q`.
    fn add<Q: JsonSchema>(
        &mut self,
        method: &str,
        path: &str,
        [id, summary]: [&str; 2],
        mut responses: Value,
    ) -> &mut Value {
        let query = Q::json_schema(&mut self.schemas);
        let fields = query.get("properties").and_then(Value::as_object).into_iter().flatten();
        let mut parameters: Vec<_> = fields
            .map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema}))
            .collect();
        if let Some((before, name)) =
            path.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?.0)))
        {
            let schema = match before {
                "/v1/jobs/" => self.schemas.subschema_for::<JobId>(),
                _ => self.schemas.subschema_for::<String>(),
            };
            parameters
                .push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
        let problem = json!({"application/problem+json": {"schema": self.schemas.subschema_for::<Problem>()}});
        responses["default"] = json!({"description": "Refused", "content": problem});
        let operation = &mut self.paths[path][method];
        *operation = json!({
            "operationId": id,
            "summary": summary,
            "parameters": parameters,
            "responses": responses,
        });
        operation
    }
}

pub(super) fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = Builder { schemas: settings.into_generator(), paths: json!({}) };
    let spec = api.body::<JobSpec>();
    let submitted = json!({
        "201": api.json::<Submitted>("Accepted and durable"),
        "200": api.json::<Submitted>("Seen before; the first job"),
    });
    let text = |kind: &str, description: &str| {
        json!({"200": {
            "description": description,
            "content": {kind: {"schema": {"type": "string"}}},
        }})
    };
    api.schemas.subschema_for::<ProgressUpdate>();

    api.add::<jobs::Submitting>(
        "post",
        "/v1/jobs",
        ["submit", "Submit a job"],
        submitted.clone(),
    )["requestBody"] = spec.clone();
    api.add::<()>(
        "post",
        "/v1/jobs/{id}/retry",
        ["retry", "Submit a finished job again, as a new job"],
        submitted,
    );
    let responses = json!({"200": api.json::<Resolved>("The job's route")});
    api.add::<jobs::InProject>(
        "post",
        "/v1/validate",
        ["validate", "Check and route a job without running it"],
        responses,
    )["requestBody"] = spec;
    let responses = json!({"200": api.json::<JobPage>("One page, newest first")});
    api.add::<list::Listing>("get", "/v1/jobs", ["list", "List jobs"], responses);
    let job = json!({"200": api.json::<Found>("The job, or the sweep")});
    api.add::<()>("get", "/v1/jobs/{id}", ["get", "Read a job"], job.clone());
    api.add::<()>(
        "post",
        "/v1/jobs/{id}/cancel",
        ["cancel", "Cancel a job; a finished one is left as it is"],
        job,
    );
    let responses = json!({"200": api.json::<Explanation>("The job and what it waits for")});
    api.add::<()>("get", "/v1/jobs/{id}/explain", ["explain", "Explain a job"], responses);
    api.add::<logs::Reading>(
        "get",
        "/v1/jobs/{id}/logs",
        ["logs", "Read or follow a job's log"],
        text("text/plain", "The job's output"),
    );
    let responses = json!({"200": api.json::<Pools>("Every pool")});
    api.add::<()>("get", "/v1/pools", ["pools", "Read the pools' capacity"], responses);
    let responses = text(
        "text/event-stream",
        "`job` events with a Job, `progress` events with a ProgressUpdate, and `gap` events",
    );
    api.add::<events::Following>("get", "/v1/events", ["events", "Follow jobs"], responses);
    let renewed = json!({"204": {"description": "Renewed, if it has one"}});
    api.add::<()>("post", "/v1/jobs/{id}/lease", ["renew", "Renew a job's lease"], renewed);
    let link = json!({"200": api.json::<Link>("Read-only, until it expires")});
    api.add::<()>(
        "post",
        "/v1/jobs/{id}/link",
        ["link", "Make a link to a job's page"],
        link.clone(),
    );
    api.add::<()>(
        "post",
        "/v1/link",
        ["link_to_all", "Make a link to the pools and every job"],
        link,
    );
    api.add_scaling();
    api.add_training();
    api.add_upkeep();

    json!({
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": api.paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": api.schemas.take_definitions(true),
        },
    })
}
