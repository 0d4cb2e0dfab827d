//! Calls to Cloud TPU: signing in, pacing, paging, operations, and what an error means.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use reqwest::{Method, StatusCode};
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use stoker_common::config::Tpu;
use stoker_common::document::Invalid;
use stoker_planner::{Fault, FaultKind};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::clients::rest::{self, Failure, MOST_PAGES, Reply, Rest};
use crate::executor::PoolContext;
use crate::util::messages::excerpt;
use crate::util::secrets::reveal;

/// The least time between two calls, however many operations are being followed.
const PACE: Duration = Duration::from_millis(100);
const POLL_PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub(super) struct Api {
    rest: Rest,
    base: String,
    account: Account,
    key: RsaKeyPair,
    /// The setting that has the key.
    field: String,
    next_call: Mutex<Instant>,
}

#[derive(Deserialize)]
struct Account {
    client_email: String,
    private_key_id: Option<String>,
    token_uri: String,
}

impl Api {
    pub(super) fn new(pool: &PoolContext, settings: &Tpu) -> Result<Self, Invalid> {
        let field = pool.field("key");
        let file: Value = serde_json::from_str(reveal(&field, &settings.key)?.expose_secret())
            .unwrap_or_default();
        let key = file["private_key"].as_str().and_then(|pem| {
            let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok()?;
            RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).ok()
        });
        let wrong = "is not a service account's key; give the JSON file that Google made";
        let (account, key) =
            Account::deserialize(file).ok().zip(key).ok_or(Invalid::new(&field, wrong))?;
        let url = settings.url.as_deref().unwrap_or("https://tpu.googleapis.com");
        Ok(Self {
            rest: Rest::new("Cloud TPU").map_err(|why| Invalid::new(pool.field("url"), why))?,
            base: format!("{}/v2", url.trim_end_matches('/')),
            account,
            key,
            field,
            next_call: Mutex::new(Instant::now()),
        })
    }

    fn assertion(&self) -> Result<Vec<(&'static str, String)>, Fault> {
        let Account { client_email, private_key_id, token_uri } = &self.account;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let parts = [
            json!({"alg": "RS256", "typ": "JWT", "kid": private_key_id}),
            json!({"iss": client_email, "scope": SCOPE, "aud": token_uri, "iat": now, "exp": now + 600}),
        ];
        let claims = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public().modulus_len()];
        (self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), claims.as_bytes(), &mut signature))
            .map_err(|_| {
                FaultKind::Refused.because(format!("cannot sign with `{}`", self.field))
            })?;
        let assertion = format!("{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
        let grant = "urn:ietf:params:oauth:grant-type:jwt-bearer".to_owned();
        Ok(vec![("grant_type", grant), ("assertion", assertion)])
    }

    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Value, Failure> {
        let turn = {
            let mut next = self.next_call.lock().await;
            *next = Instant::now().max(*next + PACE);
            *next
        };
        tokio::time::sleep_until(turn).await;
        let token = self.rest.bearer((&self.account.token_uri, &self.field), || self.assertion());
        let token = token.await?;
        let mut request = self.rest.client.request(method, format!("{}/{path}", self.base));
        if let Some(body) = body {
            request = request.json(body);
        }
        let request = request.query(query).bearer_auth(token.expose_secret());
        let Reply { status, text, .. } = self.rest.send(request).await?;
        if status.is_success() {
            return Ok(self.rest.read(&text)?);
        }
        let error = &serde_json::from_str::<Value>(&text).unwrap_or_default()["error"];
        let said = excerpt(error["message"].as_str().or(Some(&text)));
        let mut fault =
            rest::kind_of(status).because(format!("Cloud TPU answered {status}: {said}"));
        match (status, error["status"].as_str()) {
            (StatusCode::UNAUTHORIZED, _) => self.rest.forget_bearer().await,
            (_, Some(word)) if status.is_client_error() => {
                if word == "RESOURCE_EXHAUSTED" {
                    fault.kind = FaultKind::Shortage;
                }
                return Err(Failure { code: word.to_owned(), fault });
            }
            _ => {}
        }
        Err(passing(fault).into())
    }

    /// Every page of a list, whose items are under `field`.
    pub(super) async fn all(&self, path: &str, field: &str) -> Result<Vec<Value>, Failure> {
        let (mut items, mut token) = (Vec::new(), String::new());
        for _ in 0..MOST_PAGES {
            let query = [("pageSize", "100"), ("pageToken", &token)];
            let page = self.call(Method::GET, path, &query, None).await?;
            // What is there must not be taken to be gone.
            if page["unreachable"].as_array().is_some_and(|zones| !zones.is_empty()) {
                let fault = FaultKind::Transient.because(format!("Google cannot reach {path}"));
                return Err(fault.into());
            }
            items.extend(page[field].as_array().into_iter().flatten().cloned());
            match page["nextPageToken"].as_str() {
                None | Some("") => return Ok(items),
                Some(next) => token = next.to_owned(),
            }
        }
        Err(self.rest.unreadable("its list has no end").into())
    }

    /// Follows an operation to its end. After `limit` it is cancelled, and counts as a shortage.
    pub(super) async fn finish(
        &self,
        mut operation: Value,
        limit: Duration,
    ) -> Result<(), Failure> {
        let name =
            operation["name"].as_str().ok_or_else(|| self.rest.unreadable("it has no name"))?;
        let (name, began) = (name.to_owned(), Instant::now());
        while operation["done"] != true {
            if began.elapsed() >= limit {
                self.cancel(&name).await;
                let fault = FaultKind::Shortage.because("it was not made within `boot_timeout`");
                return Err(Failure { code: "CANCELLED".to_owned(), fault });
            }
            tokio::time::sleep((began.elapsed() / 8).clamp(POLL_PAUSES.0, POLL_PAUSES.1)).await;
            match self.call(Method::GET, &name, &[], None).await {
                Ok(newer) => operation = newer,
                Err(failure) if failure.is_certain() => return Err(passing(failure.fault).into()),
                // One poll that goes unanswered says nothing about the operation.
                Err(_) => {}
            }
        }
        let Some(error) = operation.get("error") else { return Ok(()) };
        // These are gRPC's codes.
        let kind = match error["code"].as_u64() {
            Some(8) => FaultKind::Shortage,
            Some(3 | 5 | 7 | 9 | 11 | 12) => FaultKind::Refused,
            _ => FaultKind::Transient,
        };
        let fault = kind.because(excerpt(error["message"].as_str()));
        Err(Failure { code: "FAILED".to_owned(), fault })
    }

    /// Whatever it makes all the same is found by its labels.
    pub(super) async fn cancel(&self, operation: &str) {
        let _ =
            self.call(Method::POST, &format!("{operation}:cancel"), &[], Some(&json!({}))).await;
    }
}

pub(super) fn passing(fault: Fault) -> Fault {
    Fault { kind: FaultKind::Transient, ..fault }
}
