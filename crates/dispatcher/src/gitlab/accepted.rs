//! A job that has been accepted from GitLab, and what its worker may ask for.

use std::sync::OnceLock;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use futures::Stream;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use stoker_common::gitlab::{GitlabJob, Variables, Via};
use stoker_common::protocol::FILE_SUFFIX;
use stoker_common::{Duration, JobId, KindName, Reason, Revision, Timestamp, config, printable};
use stoker_planner::Input;
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::client::{CallError, JobAuth, patiently};
use super::payload::Payload;
use super::{Gitlab, checkout, logins};
use crate::admission::Checkout;

const USUAL_TIMEOUT: Duration = Duration::minutes(120);
/// How long GitLab lets a job's token outlast its timeout, and how much of its end is kept for the
/// log and the result.
const TOKEN_LEEWAY: Duration = Duration::minutes(5);
const LAST_CALL: Duration = Duration::minutes(1);
/// A GPU waits meanwhile.
const DOWNLOAD_PATIENCE: Duration = Duration::minutes(1);

/// What is stored, sealed, when a job is taken. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredJob {
    pub(super) kind: KindName,
    pub(super) at: Timestamp,
    pub(super) payload: Value,
}

pub(crate) struct AcceptedJob {
    pub(super) auth: JobAuth,
    pub(super) kind: KindName,
    /// GitLab's clock runs from then.
    pub(super) at: Timestamp,
    pub(super) payload: Payload,
    /// The field that could not be read, in which case `payload` is empty.
    pub(super) flaw: Option<String>,
    pub(super) variables: Variables,
    /// How long its token lasts, if that says.
    token_life: Option<Duration>,
    /// Once it has been submitted.
    pub(super) job: OnceLock<JobId>,
    /// The checkout as a tar, unless that has failed.
    sources: OnceCell<Option<TempPath>>,
}

impl AcceptedJob {
    /// `None` if there is not even an id and a token to report on it with.
    pub(super) fn new(StoredJob { kind, at, payload }: StoredJob) -> Option<Self> {
        let auth =
            JobAuth { id: payload["id"].as_u64()?, token: payload["token"].as_str()?.into() };
        let (payload, flaw) = match Payload::read(payload) {
            Ok(payload) => (payload, None),
            Err(field) => (Payload::default(), Some(field)),
        };
        let variables = payload.variables.iter().cloned().collect();
        let token_life = life_of(&auth.token);
        let (job, sources) = Default::default();
        let mut accepted =
            Self { auth, kind, at, payload, flaw, variables, token_life, job, sources };
        accepted.variables.set("CI_JOB_TIMEOUT", &(accepted.timeout().millis() / 1000).to_string());
        Some(accepted)
    }

    /// What its stored record is sealed to.
    pub(super) fn label(id: u64) -> String {
        format!("gitlab/{id}")
    }

    pub(super) fn timeout(&self) -> Duration {
        match self.payload.runner_info.timeout {
            0 => USUAL_TIMEOUT,
            seconds => Duration::seconds(seconds.into()),
        }
    }

    /// How long until the log and the result must go, whatever else is left to do. GitLab takes
    /// nothing once the job's token has expired.
    pub(super) fn time_left(&self) -> Duration {
        let life = self.token_life.unwrap_or(self.timeout() + TOKEN_LEEWAY);
        (self.at + life - LAST_CALL).since(SystemTime::now().into())
    }

    /// It rests on nothing that the job's author can set.
    pub(super) fn origin(&self, settings: &config::Gitlab) -> GitlabJob {
        let Payload { job_info, git_info, variables, .. } = &self.payload;
        let project = job_info.project_full_path.clone().unwrap_or_else(|| {
            let path =
                |url: &str| Url::parse(url).map(|it| it.path().to_owned()).unwrap_or_default();
            let (whole, root) = (path(&git_info.repo_url), path(settings.external()));
            let own = whole.strip_prefix(&root).unwrap_or(&whole).trim_matches('/');
            own.strip_suffix(".git").unwrap_or(own).to_owned()
        });
        // GitLab's own variables come before any that override them.
        let first = |key| variables.iter().find(|it| it.key == key).map(|it| it.value.as_str());
        GitlabJob {
            via: Via::Runner,
            url: format!("{}/{project}/-/jobs/{}", settings.external(), self.auth.id),
            project,
            project_id: job_info.project_id,
            r#ref: printable(&git_info.r#ref, 255),
            protected: git_info
                .protected
                .unwrap_or(first("CI_COMMIT_REF_PROTECTED") == Some("true")),
            commit: printable(&git_info.sha, 64),
            pipeline: job_info.pipeline_id.or_else(|| first("CI_PIPELINE_ID")?.parse().ok()),
            job: self.auth.id,
        }
    }

    /// A merge request's pipeline is for a ref under `refs/`, and has that request's number.
    pub(super) fn revision(&self, origin: &GitlabJob) -> Revision {
        let text = |name| self.variables.get(name).map(|it| printable(&it, 255));
        let merge_request =
            origin.r#ref.starts_with("refs/") || text("CI_MERGE_REQUEST_IID").is_some();
        let own = (self.payload.git_info.ref_type != "tag").then(|| origin.r#ref.clone());
        let source = text("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME").filter(|_| merge_request);
        let (commit, default_branch) = (origin.commit.clone(), text("CI_DEFAULT_BRANCH"));
        Revision { commit, branch: source.or(own), clean: true, merge_request, default_branch }
    }

    /// The tokens and passwords in the payload, and the variables that are marked as masked.
    pub(super) fn secrets(&self) -> Vec<String> {
        let variables = self.payload.variables.iter().filter(|it| it.masked);
        let mut secrets: Vec<_> = variables.map(|it| it.value.clone()).collect();
        secrets.push(self.auth.token.clone());
        secrets.extend(self.payload.dependencies.iter().filter_map(|it| it.token.clone()));
        secrets.extend(logins::all(self).into_iter().flatten().map(|login| login.password));
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets
    }

    /// Makes Stoker's own words, which may quote the job's, fit for a log or a record.
    pub(super) fn hide(&self, text: &str) -> String {
        self.secrets().iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[MASKED]"))
    }
}

/// How long a token lasts, if it is a JWT. Both times are GitLab's, whose clock may differ.
fn life_of(token: &str) -> Option<Duration> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    Some(Duration::seconds(claims["exp"].as_u64()?.checked_sub(claims["iat"].as_u64()?)?))
}

impl Gitlab {
    /// The job's checkout, as a tar. It is made once. If that fails, the job is ended.
    pub(crate) async fn sources<'a>(
        &self,
        accepted: &'a AcceptedJob,
        job: JobId,
    ) -> Option<&'a TempPath> {
        let make = async || match checkout::make(self, accepted).await {
            Ok(tar) => Some(tar),
            Err(why) => {
                self.fail(accepted, job, format!("cannot check the commit out: {why}")).await
            }
        };
        accepted.sources.get_or_init(make).await.as_ref()
    }

    /// What a job's packages are built from. The checkout is then made before the job is submitted.
    pub(super) async fn for_packages<'a>(
        &self,
        accepted: &'a AcceptedJob,
    ) -> Result<Checkout<'a>, String> {
        let make = async || checkout::make(self, accepted).await.map(Some);
        let tar = match checkout::CheckoutOptions::of(accepted)? {
            Some(_) => {
                let made = accepted.sources.get_or_try_init(make).await;
                made.map_err(|why| format!("cannot check the commit out: {why}"))?.as_deref()
            }
            None => None,
        };
        let variables = accepted.variables.iter().filter_map(|it| {
            let name = [it.key.as_str(), if it.file { FILE_SUFFIX } else { "" }].concat();
            Some((name.parse().ok()?, accepted.variables.text_of(it)))
        });
        Ok(Checkout { tar, variables: variables.collect() })
    }

    /// The artifacts of a job that this one depends on. If GitLab is down, the job is ended.
    pub(crate) async fn dependency(
        &self,
        accepted: &AcceptedJob,
        job: JobId,
        id: u64,
    ) -> Option<impl Stream<Item = reqwest::Result<Bytes>> + use<>> {
        let dependency = accepted.payload.dependencies.iter().find(|it| it.id == id)?;
        let token = dependency.token.clone().unwrap_or_else(|| accepted.auth.token.clone());
        let auth = JobAuth { id, token };
        match patiently(DOWNLOAD_PATIENCE, || self.client.download(&auth)).await {
            Ok(response) => Some(response.bytes_stream()),
            Err(CallError::Passing { why, .. }) => {
                let name = &dependency.name;
                self.fail(accepted, job, format!("cannot fetch the artifacts of {name}: {why}"))
                    .await
            }
            Err(_) => None,
        }
    }

    async fn fail<T>(&self, accepted: &AcceptedJob, job: JobId, why: String) -> Option<T> {
        let cause = Reason::WorkdirFailed.because(printable(&accepted.hide(&why), 1000));
        self.engine.tell(Input::Halt(job, cause)).await;
        None
    }
}
