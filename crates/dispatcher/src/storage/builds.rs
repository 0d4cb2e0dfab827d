//! GitLab jobs' artifacts and caches.

use bytes::Bytes;
use futures::Stream;
use object_store::path::Path;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::{AttemptId, Digest, Job, JobId};

use super::files::attempt_path;
use super::{Download, Files};

pub(super) const ARTIFACTS: &str = "artifacts/v1";
pub(super) const CACHES: &str = "caches/v1";

fn artifact_path(attempt: AttemptId, index: usize) -> Path {
    format!("{}/{index}", attempt_path(ARTIFACTS, attempt)).into()
}

/// A job chooses only the key, so it cannot reach another project's caches, or a protected ref's.
fn cache_path(job: &Job, key: &Digest) -> Result<Path, Refusal> {
    let origin = job.gitlab.as_ref().filter(|_| job.build().is_some());
    let origin = origin.ok_or_else(|| RefusalCode::Invalid.because("it is not a GitLab job"))?;
    let refs = if origin.protected { "protected" } else { "unprotected" };
    Ok(format!("{CACHES}/{}/{}/{refs}/{}", job.project, origin.project_id, key.hex()).into())
}

impl Files {
    pub(crate) async fn put_artifact<E>(
        &self,
        attempt: AttemptId,
        index: usize,
        body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<(), Refusal> {
        self.put_from_worker(&artifact_path(attempt, index), body).await
    }

    pub(crate) async fn artifact(
        &self,
        attempt: AttemptId,
        index: usize,
    ) -> Result<Option<Download>, Refusal> {
        self.download(&artifact_path(attempt, index)).await
    }

    /// What a failure leaves is for the janitor.
    pub(crate) async fn remove_artifacts(&self, job: JobId) {
        let _ = self.remove_all(&format!("{ARTIFACTS}/{job}").into()).await;
    }

    pub(crate) async fn put_cache<E>(
        &self,
        job: &Job,
        key: &Digest,
        body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<(), Refusal> {
        self.put_from_worker(&cache_path(job, key)?, body).await
    }

    pub(crate) async fn cache(&self, job: &Job, key: &Digest) -> Result<Option<Download>, Refusal> {
        self.download(&cache_path(job, key)?).await
    }
}
