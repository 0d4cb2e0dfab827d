//! The fake GitLab's signing keys, which `openssl` makes and signs with.

use std::process::Command;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde_json::{Value, json};

use super::{Gitlab, PROJECT, merge};
use crate::support::{Desk, run_with_input};

pub(crate) struct Key {
    pub(crate) kid: String,
    issuer: String,
    desk: Desk,
}

impl Gitlab {
    /// Makes a key, and publishes it beside the others.
    pub(crate) fn add_key(&self, kid: &str) -> Key {
        let key = Key { kid: kid.to_owned(), issuer: self.url.clone(), desk: Desk::new() };
        key.openssl("genrsa -out key 2048", "");
        let modulus = key.openssl("rsa -in key -noout -modulus", "");
        let modulus = hex::decode(modulus.trim().trim_start_matches("Modulus=")).unwrap();
        let jwk = json!({"kty": "RSA", "kid": kid, "e": "AQAB", "n": BASE64.encode(modulus), "alg": "RS256"});
        self.site().keys.push(jwk);
        key
    }
}

impl Key {
    pub(crate) const AUDIENCE: &str = "https://stoker.test";

    fn openssl(&self, words: &str, input: &str) -> String {
        let mut command = Command::new("openssl");
        run_with_input(command.args(words.split(' ')).current_dir(self.desk.path("")), input)
            .succeeded()
            .stdout
    }

    /// An ID token for a job on an unprotected branch, unless `changes` say otherwise.
    pub(crate) fn token(&self, changes: Value) -> String {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let mut claims = json!({
            "iss": self.issuer, "aud": Self::AUDIENCE, "iat": now, "nbf": now - 5, "exp": now + 3600,
            "project_id": "7", "project_path": PROJECT, "pipeline_id": "50", "job_id": "900",
            "ref": "topic", "ref_type": "branch", "ref_protected": "false", "sha": "c0ffee",
            "runner_id": 1,
        });
        merge(&mut claims, &changes);
        let header = json!({"alg": "RS256", "typ": "JWT", "kid": self.kid});
        let message = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = self.openssl("dgst -sha256 -sign key -hex", &message);
        format!(
            "{message}.{}",
            BASE64.encode(hex::decode(signature.split_whitespace().last().unwrap()).unwrap())
        )
    }
}
