//! Calls to Scaleway's Kubernetes API: signing in, paging, rate limits, and what an error means.

use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, StatusCode, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;
use stoker_planner::{Fault, FaultKind};

use crate::words::{quote, root_cause};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const PAGE_SIZE: &str = "100";
const MOST_PAGES: u32 = 100;
const RATE_LIMIT_TRIES: u32 = 4;
const LONGEST_RATE_LIMIT_PAUSE: u64 = 120;

pub(super) struct Api {
    client: Client,
    base: String,
    key: SecretString,
}

impl Api {
    pub(super) fn new(url: &str, region: &str, key: SecretString) -> Result<Self, String> {
        let mut token = (HeaderValue::from_str(key.expose_secret()).ok())
            .filter(|token| !token.is_empty())
            .ok_or("is not a Scaleway secret key; it must be one line, with the key alone")?;
        token.set_sensitive(true);
        let mut headers = HeaderMap::new();
        headers.insert("x-auth-token", token);
        let client = Client::builder()
            .default_headers(headers)
            .user_agent(concat!("stoker/", env!("CARGO_PKG_VERSION")))
            // A redirect would take the key with it.
            .redirect(redirect::Policy::none())
            .timeout(CALL_TIMEOUT)
            .build()
            .map_err(|error| format!("cannot be used: {}", root_cause(&error)))?;
        let base = format!("{}/k8s/v1/regions/{region}", url.trim_end_matches('/'));
        Ok(Self { client, base, key })
    }

    /// `None` if there is no such thing.
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Fault> {
        self.call(Method::GET, path, &[], None).await
    }

    /// Every page of a list, whose items are under `field`.
    pub(super) async fn all<T: DeserializeOwned>(
        &self,
        path: &str,
        filter: (&str, &str),
        field: &str,
    ) -> Result<Vec<T>, Fault> {
        let (mut items, mut total) = (Vec::<Value>::new(), None);
        for number in 1..=MOST_PAGES {
            let query = [filter, ("page", &number.to_string()), ("page_size", PAGE_SIZE)];
            let page = self.call::<Value>(Method::GET, path, &query, None).await?;
            let page = page.ok_or_else(|| {
                let advice = "check `provider.cluster_id` and `provider.region`";
                FaultKind::Refused.because(format!("Scaleway knows no such cluster; {advice}"))
            })?;
            let (Some(found), Some(count)) = (page[field].as_array(), page["total_count"].as_u64())
            else {
                return Err(unreadable(format!("it lacks `{field}` or `total_count`")));
            };
            if *total.get_or_insert(count) != count {
                break;
            }
            let fresh = found.iter().filter(|new| !items.iter().any(|it| it["id"] == new["id"]));
            items.extend(fresh.cloned().collect::<Vec<_>>());
            if items.len() as u64 >= count {
                return serde_json::from_value(items.into()).map_err(unreadable);
            }
            if found.is_empty() {
                break;
            }
        }
        // A node that slipped between two pages must not be taken to be gone.
        Err(FaultKind::Transient.because(format!("Scaleway's {field} changed while being listed")))
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Option<T>, Fault> {
        let unreachable = |error: reqwest::Error| {
            FaultKind::Transient.because(format!("cannot reach Scaleway: {}", root_cause(&error)))
        };
        let mut tries = 0;
        loop {
            let mut request =
                self.client.request(method.clone(), format!("{}/{path}", self.base)).query(query);
            if let Some(body) = &body {
                request = request.json(body);
            }
            let response = request.send().await.map_err(unreachable)?;
            let status = response.status();
            tries += 1;
            if status == StatusCode::TOO_MANY_REQUESTS && tries < RATE_LIMIT_TRIES {
                let asked = response.headers().get(RETRY_AFTER);
                let asked = asked.and_then(|value| value.to_str().ok()?.parse().ok());
                let pause = asked.unwrap_or(1 << tries).min(LONGEST_RATE_LIMIT_PAUSE);
                tokio::time::sleep(Duration::from_secs(pause)).await;
                continue;
            }
            let text = response.text().await.map_err(unreachable)?;
            if status.is_success() {
                return serde_json::from_str(&text).map(Some).map_err(unreadable);
            }
            let text = text.replace(self.key.expose_secret(), "[secret]");
            return fault(status, &text).map_or(Ok(None), Err);
        }
    }
}

fn unreadable(why: impl std::fmt::Display) -> Fault {
    FaultKind::Transient.because(format!("cannot read Scaleway's answer: {why}"))
}

/// `None` for the API's own word that a thing does not exist, which a proxy's 404 is not.
fn fault(status: StatusCode, text: &str) -> Option<Fault> {
    let body: Value = serde_json::from_str(text).unwrap_or_default();
    let word = |value: &Value| quote(value.as_str());
    let details = |describe: &dyn Fn(&Value) -> String| {
        let details = body["details"].as_array().into_iter().flatten();
        details.take(5).map(describe).collect::<Vec<_>>().join(", ")
    };
    let said =
        format!("Scaleway answered {status}: {}", quote(body["message"].as_str().or(Some(text))));
    let (kind, message) = match body["type"].as_str().unwrap_or_default() {
        "not_found" => return None,
        "out_of_stock" => {
            (FaultKind::Shortage, format!("Scaleway is out of {}", word(&body["resource"])))
        }
        "quotas_exceeded" => {
            let quotas = details(&|it| {
                format!("{} ({} of {} in use)", word(&it["resource"]), it["current"], it["quota"])
            });
            (FaultKind::Shortage, format!("the Scaleway quota allows no more {quotas}"))
        }
        "denied_authentication" => {
            (FaultKind::Refused, format!("{said}; check `provider.secret_key`"))
        }
        "permissions_denied" => {
            (FaultKind::Refused, format!("{said}; the key needs KubernetesFullAccess"))
        }
        "invalid_arguments" => {
            let help = details(&|it| {
                format!("{} {}", word(&it["argument_name"]), word(&it["help_message"]))
            });
            (FaultKind::Refused, format!("{said} ({help})"))
        }
        "precondition_failed" => {
            (FaultKind::Refused, format!("{said} ({})", word(&body["help_message"])))
        }
        "transient_state" => (FaultKind::Transient, said),
        _ if status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429) => {
            (FaultKind::Transient, said)
        }
        _ => (FaultKind::Refused, said),
    };
    Some(kind.because(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_told_by_its_type_before_its_status() {
        let quota = r#"{"type": "quotas_exceeded", "message": "quota(s) exceeded",
            "details": [{"resource": "L4-1-24G", "quota": 1, "current": 1}]}"#;
        for (status, body, kind, words) in [
            (403, quota, FaultKind::Shortage, "no more L4-1-24G (1 of 1 in use)"),
            (
                503,
                r#"{"type": "out_of_stock", "resource": "L4"}"#,
                FaultKind::Shortage,
                "out of L4",
            ),
            (403, r#"{"type": "permissions_denied"}"#, FaultKind::Refused, "KubernetesFullAccess"),
            (
                400,
                r#"{"type": "transient_state", "message": "busy"}"#,
                FaultKind::Transient,
                "busy",
            ),
            (502, "<html>\nBad gateway</html>", FaultKind::Transient, "<html> Bad gateway"),
            (404, "nothing here", FaultKind::Refused, "404 Not Found: nothing here"),
        ] {
            let fault = fault(StatusCode::from_u16(status).unwrap(), body).unwrap();
            assert!(fault.kind == kind && fault.message.contains(words), "{fault:?}");
        }
        assert_eq!(fault(StatusCode::NOT_FOUND, r#"{"type": "not_found"}"#), None);
    }
}
