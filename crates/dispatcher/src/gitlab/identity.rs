//! Signs a job on another runner in, by the ID token that GitLab has given it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Validation};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde::Deserialize;
use serde_json::Value;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Rule;
use stoker_common::gitlab::{GitlabJob, Via};
use stoker_common::{Revision, printable};

use super::{Gitlab, translate};
use crate::util::lock;

/// A key that GitLab has withdrawn is trusted for this long at most, while GitLab answers.
const FRESH: Duration = Duration::from_secs(10 * 60);
/// Anyone can name a key that does not exist, so GitLab is asked no more often than this.
const GAP: Duration = Duration::from_secs(2);

/// A GitLab job that has shown its ID token, and the rule that it falls under.
pub(crate) struct Pipeline {
    pub(crate) job: GitlabJob,
    pub(crate) rule: Rule,
    is_a_tag_s: bool,
    is_a_merge_request_s: bool,
}

impl Pipeline {
    /// GitLab's word counts over what the job has `said`, which can only keep it out of a baseline.
    pub(crate) fn revision(&self, said: Option<&Revision>) -> Revision {
        Revision {
            commit: self.job.commit.clone(),
            branch: (!self.is_a_tag_s).then(|| self.job.r#ref.clone()),
            clean: said.is_none_or(|it| it.clean),
            merge_request: self.is_a_merge_request_s || said.is_some_and(|it| it.merge_request),
            default_branch: said.and_then(|it| it.default_branch.clone()),
        }
    }
}

#[derive(Default)]
pub(super) struct Keys {
    /// By `kid`, with when they were last asked for.
    known: Mutex<(BTreeMap<String, DecodingKey>, Option<Instant>)>,
    /// Held while GitLab is asked. It has why the last asking failed.
    asking: tokio::sync::Mutex<Option<String>>,
}

/// GitLab writes numbers and booleans as text.
#[derive(Deserialize)]
struct Claims {
    project_path: String,
    project_id: String,
    /// Where the job runs, which for a fork's merge request is not where the code is from.
    job_project_path: Option<String>,
    r#ref: String,
    ref_protected: String,
    #[serde(default)]
    sha: String,
    #[serde(default)]
    ref_type: String,
    #[serde(default)]
    pipeline_source: String,
    pipeline_id: String,
    job_id: String,
}

/// Whether a token is meant as an ID token, rather than as the admin's.
pub(crate) fn is_an_id_token(token: &str) -> bool {
    jsonwebtoken::decode_header(token).is_ok()
}

impl Gitlab {
    pub(crate) async fn sign_in(&self, token: &str) -> Result<Pipeline, Refusal> {
        let refuse = |why: &str| RefusalCode::Unauthorized.because(format!("the ID token {why}"));
        let audience = self.settings.audience.as_ref().or(self.config.public_url.as_ref());
        let audience = audience.map(|it| it.trim_end_matches('/')).ok_or_else(|| {
            refuse("cannot be checked until the operator sets `public_url` or `gitlab.audience`")
        })?;
        let header =
            jsonwebtoken::decode_header(token).ok().filter(|it| it.alg == Algorithm::RS256);
        let kid =
            header.and_then(|it| it.kid).ok_or_else(|| refuse("is not RS256 with a `kid`"))?;
        let issuer = self.settings.external();
        let unknown = || refuse(&format!("is not signed with a key of {issuer}"));
        let key = self.key(&kid).await?.ok_or_else(unknown)?;

        let mut validation = Validation::new(Algorithm::RS256);
        validation.set_issuer(&[issuer]);
        validation.set_audience(&[audience, &format!("{audience}/")]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        // An error means that it is installed already.
        let _ = RING.install_default();
        let claims = jsonwebtoken::decode::<Claims>(token, &key, &validation).map_err(|error| {
            refuse(&match error.kind() {
                ErrorKind::ExpiredSignature => "has expired; it lasts for its job's timeout".into(),
                ErrorKind::ImmatureSignature => "is not valid yet; check the clocks".into(),
                ErrorKind::InvalidAudience => {
                    format!("is for something else; give it `aud: {audience}`")
                }
                ErrorKind::InvalidIssuer => {
                    format!("is not issued by {issuer}; the operator can set `gitlab.external_url`")
                }
                ErrorKind::InvalidSignature => "has a signature that does not match".into(),
                _ => "is not a CI job's".to_owned(),
            })
        })?;
        let Claims { ref_type, pipeline_source, project_path, job_project_path, .. } =
            &claims.claims;
        let is_a_fork_s = job_project_path.as_ref().is_some_and(|it| it != project_path);
        let is_a_merge_request_s = is_a_fork_s || pipeline_source.ends_with("_request_event");
        let is_a_tag_s = ref_type == "tag";
        let job = claims.claims.job(issuer).ok_or_else(|| refuse("is not a CI job's"))?;
        match self.settings.rule(&job.project, job.protected) {
            Some(rule) => {
                Ok(Pipeline { job, rule: rule.clone(), is_a_tag_s, is_a_merge_request_s })
            }
            None => Err(RefusalCode::Forbidden.because(translate::unmapped(&job))),
        }
    }

    /// GitLab's keys are asked for again when one is not known, because it may have a new one.
    async fn key(&self, kid: &str) -> Result<Option<DecodingKey>, Refusal> {
        let (arrived, keys) = (Instant::now(), &self.keys);
        let look = || {
            let known = lock(&keys.known);
            (known.0.get(kid).cloned(), known.1)
        };
        let mut failure = match look() {
            (Some(key), Some(asked)) if asked.elapsed() < FRESH => return Ok(Some(key)),
            _ => keys.asking.lock().await,
        };
        let asked = look().1;
        if asked.is_none_or(|asked| asked < arrived) {
            tokio::time::sleep(asked.map_or(Duration::ZERO, |it| GAP.saturating_sub(it.elapsed())))
                .await;
            lock(&keys.known).1 = Some(Instant::now());
            *failure = match self.client.get("keys", "/oauth/discovery/keys", None).await {
                Ok(set) => {
                    lock(&keys.known).0 =
                        set["keys"].as_array().into_iter().flatten().filter_map(key).collect();
                    None
                }
                Err(error) => Some(format!("cannot get GitLab's keys: {error}")),
            };
            failure.iter().for_each(|failure| tracing::warn!("{failure}"));
        }
        match (look().0, failure.clone()) {
            (None, Some(failure)) => Err(RefusalCode::Unavailable.because(failure)),
            (key, _) => Ok(key),
        }
    }
}

fn key(jwk: &Value) -> Option<(String, DecodingKey)> {
    let key = DecodingKey::from_rsa_components(jwk["n"].as_str()?, jwk["e"].as_str()?).ok()?;
    Some((jwk["kid"].as_str()?.to_owned(), key))
}

impl Claims {
    fn job(self, server: &str) -> Option<GitlabJob> {
        let host = self.job_project_path.as_ref().unwrap_or(&self.project_path);
        let job = self.job_id.parse().ok()?;
        Some(GitlabJob {
            via: Via::IdToken,
            url: format!("{server}/{host}/-/jobs/{job}"),
            protected: self.ref_protected == "true" && *host == self.project_path,
            project_id: self.project_id.parse().ok()?,
            r#ref: printable(&self.r#ref, 255),
            commit: printable(&self.sha, 64),
            pipeline: Some(self.pipeline_id.parse().ok()?),
            job,
            project: self.project_path,
        })
    }
}

/// jsonwebtoken's own providers would each add a second library for what ring does.
static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |algorithm, key| match (algorithm, key.kind()) {
        (Algorithm::RS256, DecodingKeyKind::RsaModulusExponent { n, e }) => {
            Ok(Box::new(Rs256(RsaPublicKeyComponents { n: n.clone(), e: e.clone() })))
        }
        _ => Err(ErrorKind::InvalidAlgorithm.into()),
    },
    key_utils: KeyUtils::new_unimplemented(),
};

struct Rs256(RsaPublicKeyComponents<Vec<u8>>);

impl signature::Verifier<Vec<u8>> for Rs256 {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), signature::Error> {
        let verdict = self.0.verify(&RSA_PKCS1_2048_8192_SHA256, message, signature);
        verdict.map_err(|_| signature::Error::new())
    }
}

impl JwtVerifier for Rs256 {
    fn algorithm(&self) -> Algorithm {
        Algorithm::RS256
    }
}
