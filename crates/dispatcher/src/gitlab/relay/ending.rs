//! Hands an ended job in: its artifacts, the rest of its log, and then its result. The GPU is free
//! by now.

use std::time::{Instant, SystemTime};

use reqwest::StatusCode;
use serde_json::json;
use stoker_common::api::Comparison;
use stoker_common::gitlab::Format;
use stoker_common::{AttemptId, Bytes, Duration, Job, State, Timestamp, exit};
use tokio::time::{sleep, timeout};

use super::{Break, Relay, TICK};
use crate::gitlab::client::{CallError, Upload, patiently};
use crate::gitlab::payload::Artifact;
use crate::gitlab::result::{DEPENDENCY, JobResult, TIMEOUT};
use crate::storage::artifact_path;

/// How long after a job's timeout GitLab is sure to have given up on it.
const AFTERLIFE: Duration = Duration::minutes(30);
/// How long one artifact is tried for.
const UPLOAD_PATIENCE: Duration = Duration::minutes(10);
/// How long a result is held up for a log that cannot be read, or that GitLab does not take.
pub(super) const STORAGE_PATIENCE: Duration = Duration::minutes(2);
const EXPIRING: &str = "the job's token is about to expire";

impl Relay {
    /// `job` is `None` if it was refused.
    pub(super) async fn conclude(&mut self, job: Option<&Job>) -> Result<(), Break> {
        if let Some(job) = job.filter(|_| self.journal.result.is_none()) {
            let comparison = self.comparison(job).await;
            let (result, failure) = self.judge(job, comparison.as_ref()).await?;
            self.writer().summary(job, comparison.as_ref());
            self.writer().end(failure.as_deref());
            self.journal.result = Some(result);
            self.save().await?;
        }
        let mut held_up = None;
        while let Some(pause) = self.hand_in(job, &mut held_up).await? {
            if self.patience() == Duration::ZERO {
                tracing::warn!(gitlab_job = self.accepted.auth.id, "giving up on telling GitLab");
                break;
            }
            sleep(pause).await;
        }
        Ok(())
    }

    /// Uploads the artifacts, which the result depends on. Gives that, and the words of a failure.
    async fn judge(
        &mut self,
        job: &Job,
        comparison: Option<&Comparison>,
    ) -> Result<(JobResult, Option<String>), Break> {
        if !job.state.is_final() {
            let why = format!(
                "it has not ended, and {EXPIRING}; `stoker outputs {}` will fetch any artifacts",
                job.id
            );
            return Ok((JobResult::failure(&self.accepted, TIMEOUT, exit::TIMEOUT), Some(why)));
        }
        self.upload_all(job, comparison).await?;
        Ok(match self.journal.upload_failure.clone() {
            _ if job.state != State::Succeeded => {
                (JobResult::of(&self.accepted, job), job.message.clone())
            }
            None => (JobResult::of(&self.accepted, job), None),
            lost => (JobResult::failure(&self.accepted, DEPENDENCY, exit::INFRASTRUCTURE), lost),
        })
    }

    /// How long GitLab may still be listening.
    fn patience(&self) -> Duration {
        (self.accepted.at + self.accepted.timeout() + AFTERLIFE).since(SystemTime::now().into())
    }

    /// One try. Gives the time to wait before the next, unless GitLab has the result.
    async fn hand_in(
        &mut self,
        job: Option<&Job>,
        held_up: &mut Option<Instant>,
    ) -> Result<Option<std::time::Duration>, Break> {
        if self.journal.trace.sent < self.journal.trace.length()
            && let Err(pause) = self.report(job).await?
        {
            return Ok(Some(pause));
        }
        let trace = &self.journal.trace;
        if trace.sent < trace.length()
            && self.accepted.time_left() > Duration::ZERO
            && held_up.get_or_insert_with(Instant::now).elapsed() < STORAGE_PATIENCE.to_std()
        {
            return Ok(Some(TICK));
        }
        let checksum = trace.checksum(&self.gitlab.logs, job).await.ok();
        let output = checksum.map(|checksum| (checksum, trace.length()));
        let Some(body) = self.journal.result.as_ref().map(|it| it.body(output)) else {
            return Ok(None);
        };
        let answer = self.gitlab.client.update(&self.accepted.auth, body).await;
        Ok(match self.weigh(answer)? {
            Ok((StatusCode::OK, _)) => None,
            Ok((status, word)) => {
                if status == StatusCode::PRECONDITION_FAILED {
                    self.journal.trace.acknowledge(0);
                }
                Some(word.interval.unwrap_or_default().max(TICK))
            }
            Err(pause) => Some(pause),
        })
    }

    async fn upload_all(
        &mut self,
        job: &Job,
        comparison: Option<&Comparison>,
    ) -> Result<(), Break> {
        let (Some(attempt), accepted) = (job.last_attempt(), self.accepted.clone()) else {
            return Ok(());
        };
        let (own, for_the_report) = (&accepted.payload.artifacts, Artifact::default());
        let has_none = comparison.is_some() && own.iter().all(|it| it.r#type() != "archive");
        let artifacts = own.iter().chain(has_none.then_some(&for_the_report));
        for (index, artifact) in artifacts.enumerate().skip(self.journal.uploaded) {
            let is_archive = artifact.r#type() == "archive";
            let began = Timestamp::from(SystemTime::now());
            // Whoever is watching need not wait for a large upload to see the end of the output.
            let _ = self.report(Some(job)).await?;
            let sending = async {
                if let Some(comparison) = comparison.filter(|_| is_archive)
                    && let Err(error) =
                        self.add_report(&artifact_path(attempt, index), comparison).await
                {
                    tracing::warn!(job = %job.id, "cannot add the report to its artifacts: {error}");
                }
                self.upload(attempt, index, artifact).await
            };
            let outcome = tokio::select! {
                outcome = sending => outcome,
                gone = self.keep_alive() => return Err(Break::Unwanted(gone)),
            };
            let what = match artifact.r#type() {
                "archive" => "the artifacts".to_owned(),
                report => format!("the {report} report"),
            };
            self.journal.is_delivered |= is_archive && outcome.is_ok();
            if !matches!(outcome, Ok(None)) {
                self.writer().section("upload", "Uploading artifacts", false, began);
            }
            match outcome {
                Ok(None) => {}
                Ok(Some(size)) => {
                    self.writer().line(format_args!("Uploaded {what}: {}", size.rounded()))
                }
                // The log has the report too, and the job asked for no artifacts.
                Err(error) if index == own.len() => {
                    self.writer().warning(format_args!("cannot upload the report: {error}"))
                }
                Err(error) => {
                    let advice = match error {
                        CallError::Refused(StatusCode::PAYLOAD_TOO_LARGE, _) => {
                            "; raise GitLab's maximum artifacts size"
                        }
                        _ => "",
                    };
                    let why = accepted.hide(&format!("cannot upload {what}: {error}{advice}"));
                    self.writer().error(&why);
                    if is_archive {
                        let id = job.id;
                        self.writer()
                            .line(format_args!("Stoker has kept them: `stoker outputs {id}`"));
                    }
                    self.journal.upload_failure.get_or_insert(why);
                }
            }
            self.journal.uploaded = index + 1;
            self.save().await?;
        }
        Ok(())
    }

    /// Gives its size, unless the worker has stored no such artifact.
    async fn upload(
        &self,
        attempt: AttemptId,
        index: usize,
        artifact: &Artifact,
    ) -> Result<Option<Bytes>, CallError> {
        let (files, path) = (&self.gitlab.files, artifact_path(attempt, index));
        let find = async || files.download(&path).await.map_err(CallError::passing);
        let patience = UPLOAD_PATIENCE.min(self.accepted.time_left());
        let Some(size) = patiently(patience, find).await?.map(|it| it.size) else {
            return Ok(None);
        };
        let open =
            async || find().await?.ok_or_else(|| CallError::passing("they have gone from storage"));

        let (format, ending) = match artifact.artifact_format {
            Format::Zip => ("zip", ".zip"),
            Format::Gzip => ("gzip", ".gz"),
            Format::Raw => ("raw", ""),
        };
        let name = self.accepted.variables.expand(&artifact.name);
        let name = name.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("artifacts");
        let name = name.replace(|c: char| c.is_control() || "\"\\".contains(c), "_") + ending;
        let expire_in = artifact.expire_in.as_ref().map(|it| self.accepted.variables.expand(it));
        let upload = Upload { name, r#type: artifact.r#type(), format, expire_in };
        let auth = &self.accepted.auth;
        let send = async || {
            let sent = self.gitlab.client.upload(auth, &upload, open).await;
            sent.inspect_err(|error| {
                let why = self.accepted.hide(&error.to_string());
                tracing::warn!(job = %attempt.job, attempt = attempt.number, gitlab_job = auth.id, "cannot upload an artifact: {why}")
            })
        };
        let sending = timeout(self.accepted.time_left().to_std(), patiently(UPLOAD_PATIENCE, send));
        sending.await.map_err(|_| CallError::passing(EXPIRING))??;
        Ok(Some(Bytes(size)))
    }

    /// Returns only if GitLab ends the job.
    async fn keep_alive(&self) -> CallError {
        loop {
            sleep(self.gitlab.settings.heartbeat.to_std()).await;
            let answer =
                self.gitlab.client.update(&self.accepted.auth, json!({"state": "running"})).await;
            if let Err(gone @ CallError::Gone { .. }) = answer {
                return gone;
            }
        }
    }
}
