//! The OpenAPI document. Its schemas come from the types that the handlers use.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use stoker_common::api::{
    Explanation, JobPage, Pools, Problem, ProgressUpdate, Resolved, Submitted,
};
use stoker_common::{Job, JobId, JobSpec};

use super::{events, jobs, logs};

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
        if path.contains("{id}") {
            parameters.push(json!({
                "name": "id",
                "in": "path",
                "required": true,
                "schema": self.schemas.subschema_for::<JobId>(),
            }));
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
    let spec = json!({"schema": api.schemas.subschema_for::<JobSpec>()});
    let spec =
        json!({"required": true, "content": {"application/json": spec, "application/yaml": spec}});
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

    api.add::<jobs::InProject>("post", "/v1/jobs", ["submit", "Submit a job"], submitted.clone())
        ["requestBody"] = spec.clone();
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
    api.add::<jobs::Listing>("get", "/v1/jobs", ["list", "List jobs"], responses);
    let job = json!({"200": api.json::<Job>("The job")});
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
