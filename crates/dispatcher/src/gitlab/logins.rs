//! The registry credentials that come with a job.

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_client::Reference;
use serde_json::{Value, json};

use super::Taken;

const VARIABLE: &str = "DOCKER_AUTH_CONFIG";
const DOCKER_HUB: &str = "docker.io";

pub(crate) struct Login {
    host: String,
    pub(crate) user: String,
    pub(crate) password: String,
}

impl Login {
    /// As a kubelet reads it from a Secret.
    pub(crate) fn docker_config(&self) -> String {
        let host = if self.host == DOCKER_HUB { "https://index.docker.io/v1/" } else { &self.host };
        json!({"auths": {host: {"username": self.user, "password": self.password}}}).to_string()
    }
}

impl Taken {
    /// The job's login to the registry of `image`.
    pub(crate) fn login(&self, image: &str) -> Option<Login> {
        let host = host_of(image.parse::<Reference>().ok()?.registry());
        all(self).ok()?.into_iter().find(|login| login.host == host)
    }
}

/// The job's own come before GitLab's.
pub(super) fn all(taken: &Taken) -> Result<Vec<Login>, String> {
    let login = |host: &str, user: &str, password: &str| Login {
        host: host_of(host),
        user: user.to_owned(),
        password: password.to_owned(),
    };
    let mut logins = Vec::new();
    if let Some(text) = taken.variables.get(VARIABLE) {
        let example = r#"{"auths": {"HOST": {"auth": "BASE64 OF USER:PASSWORD"}}}"#;
        let malformed =
            || format!("{VARIABLE}: write it like {example}; helpers are not supported");
        let config: Value = serde_json::from_str(&text).map_err(|_| malformed())?;
        for (host, entry) in config["auths"].as_object().ok_or_else(malformed)? {
            let pair = entry["auth"].as_str().and_then(|it| BASE64_STANDARD.decode(it.trim()).ok());
            let pair = pair.and_then(|it| String::from_utf8(it).ok()).unwrap_or_default();
            let spelled_out = entry["username"].as_str().zip(entry["password"].as_str());
            let given = pair.trim_end_matches('\n').split_once(':').or(spelled_out);
            logins.extend(given.map(|(user, password)| login(host, user, password)));
        }
    }
    let registries = taken.payload.credentials.iter().filter(|it| it.r#type == "registry");
    logins.extend(registries.map(|it| login(&it.url, &it.username, &it.password)));
    Ok(logins)
}

fn host_of(address: &str) -> String {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest).to_lowercase();
    match address.split('/').next().unwrap_or_default().trim_end_matches(":443") {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        host => host.to_owned(),
    }
}
