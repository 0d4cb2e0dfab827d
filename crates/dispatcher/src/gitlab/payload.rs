//! A job as GitLab hands it to a runner. Any field may be absent or null, and unknown ones are
//! ignored.

use serde::Deserialize;
use serde_json::Value;
use stoker_common::gitlab::{Format, Variable, When};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Payload {
    pub(super) job_info: JobInfo,
    pub(super) git_info: GitInfo,
    pub(super) runner_info: RunnerInfo,
    pub(super) variables: Vec<Variable>,
    pub(super) steps: Vec<Step>,
    pub(super) image: Image,
    pub(super) artifacts: Vec<Artifact>,
    pub(super) cache: Vec<Cache>,
    pub(super) dependencies: Vec<Dependency>,
    pub(super) credentials: Vec<Credential>,
    pub(super) features: Features,
    // These are only looked at to refuse them.
    pub(super) services: Value,
    pub(super) hooks: Value,
    pub(super) secrets: Value,
    pub(super) run: Value,
    pub(super) inputs: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct JobInfo {
    pub(super) name: String,
    pub(super) project_id: u64,
    pub(super) project_full_path: Option<String>,
    pub(super) pipeline_id: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GitInfo {
    pub(super) repo_url: String,
    pub(super) r#ref: String,
    pub(super) ref_type: String,
    pub(super) sha: String,
    pub(super) refspecs: Vec<String>,
    pub(super) depth: u32,
    /// Only GitLab 18.3 and later says.
    pub(super) protected: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RunnerInfo {
    pub(super) timeout: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Step {
    pub(super) name: String,
    pub(super) script: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Image {
    pub(super) name: String,
    pub(super) entrypoint: Value,
    pub(super) executor_opts: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Artifact {
    pub(super) name: String,
    pub(super) paths: Vec<String>,
    pub(super) exclude: Vec<String>,
    pub(super) untracked: bool,
    pub(super) when: When,
    artifact_type: Option<String>,
    pub(super) artifact_format: Format,
    pub(super) expire_in: Option<String>,
}

impl Artifact {
    pub(super) fn r#type(&self) -> &str {
        self.artifact_type.as_deref().unwrap_or("archive")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Cache {
    pub(super) key: String,
    pub(super) fallback_keys: Vec<String>,
    pub(super) paths: Vec<String>,
    pub(super) untracked: bool,
    pub(super) policy: String,
    pub(super) when: When,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Dependency {
    pub(super) id: u64,
    pub(super) name: String,
    pub(super) token: Option<String>,
    pub(super) artifacts_file: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Credential {
    pub(super) r#type: String,
    pub(super) url: String,
    pub(super) username: String,
    pub(super) password: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Features {
    pub(super) failure_reasons: Vec<String>,
    pub(super) token_mask_prefixes: Vec<String>,
}

impl Payload {
    /// The error is the field at fault. The parser's own words could quote a secret.
    pub(super) fn read(mut json: Value) -> Result<Self, String> {
        drop_nulls(&mut json);
        serde_path_to_error::deserialize(json).map_err(|error| error.path().to_string())
    }
}

fn drop_nulls(json: &mut Value) {
    match json {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

/// Whether there is anything in it but empty texts, lists and objects.
pub(super) fn is_given(json: &Value) -> bool {
    match json {
        Value::Null => false,
        Value::String(text) => !["", "[]", "null"].contains(&text.as_str()),
        Value::Array(items) => items.iter().any(is_given),
        Value::Object(fields) => fields.values().any(is_given),
        _ => true,
    }
}
