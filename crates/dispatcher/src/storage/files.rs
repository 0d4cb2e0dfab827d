//! Workdirs, outputs and metric histories.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, ObjectStoreExt};
use ring::digest;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::{AttemptId, Digest, JobId, Project, config};
use tokio::sync::{Mutex, Semaphore};

use super::parts::{self, Writer};
use super::{Objects, refusal};

pub(super) const METRICS: &str = "metrics/v1";
pub(super) const OUTPUTS: &str = "outputs/v1";
pub(super) const WORKDIRS: &str = "workdirs/v1";

/// This many of each kind run at once.
const UPLOADS: usize = 8;
/// How long a sender may be silent.
const SENDER_PATIENCE: Duration = Duration::from_secs(60);
/// Room beyond the files' own size for a tar's headers and padding.
const TAR_OVERHEAD: u64 = 256 << 20;
/// How long a workdir that someone has asked after is safe, so that their job can be submitted.
const PROMISE: Duration = Duration::from_secs(15 * 60);

pub(crate) struct Files {
    pub(super) objects: Objects,
    pub(super) settings: config::Storage,
    /// The turns and the memory of outputs, and those of workdirs, so that a sweep that is ending
    /// holds up no submission.
    uploads: [(Semaphore, Arc<Semaphore>); 2],
    /// The workdirs that have lately been said to exist.
    promised: Mutex<HashMap<Path, Instant>>,
}

/// An object on its way out.
pub(crate) struct Download {
    pub(crate) size: u64,
    pub(crate) parts: BoxStream<'static, object_store::Result<Bytes>>,
}

impl Download {
    /// Its parts, with errors that leave the store's own words out.
    pub(crate) fn into_stream(self) -> BoxStream<'static, std::io::Result<Bytes>> {
        self.parts.map_err(|_| std::io::Error::other("storage has failed")).boxed()
    }
}

/// Per project, so that a digest tells nothing of another project's code.
pub(crate) fn workdir_path(project: &Project, digest: &Digest) -> Path {
    format!("{WORKDIRS}/{project}/{}", digest.hex()).into()
}

pub(super) fn attempt_path(table: &str, attempt: AttemptId) -> Path {
    format!("{table}/{}/{}{}", attempt.job, attempt.number, attempt.suffix()).into()
}

pub(crate) fn outputs_path(attempt: AttemptId) -> Path {
    attempt_path(OUTPUTS, attempt)
}

/// Where in storage a job's outputs are: a tar for each attempt, named by its number.
pub fn outputs_folder(job: JobId) -> String {
    format!("{OUTPUTS}/{job}")
}

impl Files {
    pub(crate) fn new(objects: Objects, settings: config::Storage) -> Self {
        let limits = || (Semaphore::new(UPLOADS), Semaphore::new(parts::MEMORY).into());
        Self { objects, settings, uploads: [limits(), limits()], promised: Mutex::default() }
    }

    pub(crate) async fn has_workdir(
        &self,
        project: &Project,
        digest: &Digest,
    ) -> Result<bool, Refusal> {
        let path = workdir_path(project, digest);
        self.promise(&path).await;
        Ok(found(self.objects.head(&path).await)?.is_some())
    }

    async fn promise(&self, path: &Path) {
        let mut promised = self.promised.lock().await;
        promised.retain(|_, since| since.elapsed() < self.promise_length());
        promised.insert(path.clone(), Instant::now());
    }

    fn promise_length(&self) -> Duration {
        self.settings.retention.workdirs.map_or(PROMISE, |time| time.to_std().min(PROMISE))
    }

    /// Removes a workdir, unless it may have been promised to a job since `checked`.
    pub(super) async fn remove_workdir(
        &self,
        path: &Path,
        checked: Instant,
    ) -> object_store::Result<()> {
        let promised = self.promised.lock().await;
        match promised.get(path).is_some_and(|&since| since + self.promise_length() > checked) {
            true => Ok(()),
            false => self.objects.delete(path).await,
        }
    }

    pub(crate) async fn put_workdir<E>(
        &self,
        project: &Project,
        digest: &Digest,
        body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<(), Refusal> {
        let (path, most) = (workdir_path(project, digest), self.settings.max_workdir);
        self.promise(&path).await;
        self.receive(&path, (body, None), (most.0, self.oversized_workdir()), Some(digest)).await
    }

    pub(crate) fn oversized_workdir(&self) -> Refusal {
        RefusalCode::TooLarge.because(format!(
            "workdir: is larger than `storage.max_workdir`, which is {}; list data and models in \
             .gitignore or .stokerignore",
            self.settings.max_workdir
        ))
    }

    pub(crate) async fn put_from_worker<E>(
        &self,
        path: &Path,
        mut body: impl Stream<Item = Result<Bytes, E>> + Unpin,
        size: Option<u64>,
    ) -> Result<(), Refusal> {
        let too_large = RefusalCode::TooLarge.because("the outputs are over `storage.max_outputs`");
        let limit = (self.settings.max_outputs.0 + TAR_OVERHEAD, too_large);
        let outcome = self.receive(path, (&mut body, size), limit, None).await;
        // A worker reads the reply only once it has sent all, and would blame a broken pipe.
        if outcome.as_ref().is_err_and(|it| it.code == RefusalCode::Storage) {
            while let Ok(Some(Ok(_))) = tokio::time::timeout(SENDER_PATIENCE, body.next()).await {}
        }
        outcome
    }

    pub(crate) async fn put_layer<E>(
        &self,
        path: &Path,
        body: (impl Stream<Item = Result<Bytes, E>> + Unpin, Option<u64>),
        digest: &Digest,
    ) -> Result<(), Refusal> {
        let too_large = RefusalCode::TooLarge.because("a layer is over `storage.max_outputs`");
        self.receive(path, body, (self.settings.max_outputs.0, too_large), Some(digest)).await
    }

    pub(crate) async fn put_history(&self, attempt: AttemptId, json: Bytes) -> Result<(), Refusal> {
        let path = attempt_path(METRICS, attempt);
        self.objects.put(&path, json.into()).await.map(drop).map_err(refusal)
    }

    pub(crate) async fn history(&self, attempt: AttemptId) -> Result<Option<Bytes>, Refusal> {
        let path = attempt_path(METRICS, attempt);
        found(async { self.objects.get(&path).await?.bytes().await }.await)
    }

    pub(crate) async fn remove(&self, path: &Path) -> Result<(), Refusal> {
        found(self.objects.delete(path).await).map(drop)
    }

    pub(super) async fn remove_all(
        &self,
        folder: &Path,
        spared: Option<&Path>,
    ) -> Result<(), Refusal> {
        let mut doomed = self.objects.list(Some(folder));
        while let Some(object) = doomed.next().await.transpose().map_err(refusal)? {
            if spared != Some(&object.location) {
                self.objects.delete(&object.location).await.map_err(refusal)?;
            }
        }
        Ok(())
    }

    pub(crate) async fn download(&self, path: &Path) -> Result<Option<Download>, Refusal> {
        let object = found(self.objects.get(path).await)?;
        Ok(object.map(|object| Download { size: object.meta.size, parts: object.into_stream() }))
    }

    /// The object appears whole or not at all. `contents` is the size of the files that are being
    /// packed into it, if the sender has said.
    pub(super) async fn receive<E>(
        &self,
        path: &Path,
        (mut body, contents): (impl Stream<Item = Result<Bytes, E>> + Unpin, Option<u64>),
        (limit, too_large): (u64, Refusal),
        expected: Option<&Digest>,
    ) -> Result<(), Refusal> {
        let (turns, memory) = &self.uploads[usize::from(expected.is_some())];
        let _turn = turns.acquire().await;
        let upload = self.objects.put_multipart(path).await.map_err(refusal)?;
        let packed = contents.map_or(limit, |it| it.saturating_add(it / 16 + TAR_OVERHEAD));
        // A folder takes any number of parts.
        let planned = if self.settings.s3.is_some() { packed.min(limit) } else { 0 };
        let mut writer = Writer::new(upload, planned, memory.clone());
        let copying = async {
            let (mut size, mut hash) = (0, expected.map(|_| digest::Context::new(&digest::SHA256)));
            let cut_short =
                || RefusalCode::Unavailable.because("the upload was cut short; try again");
            let mut next = async || tokio::time::timeout(SENDER_PATIENCE, body.next()).await;
            while let Some(bytes) = next().await.map_err(|_| cut_short())? {
                let bytes = bytes.map_err(|_| cut_short())?;
                size += bytes.len() as u64;
                if size > limit {
                    return Err(too_large);
                }
                hash.iter_mut().for_each(|hash| hash.update(&bytes));
                writer.write(&bytes).await.map_err(refusal)?;
            }
            match hash.map(|hash| Digest::of(hash.finish().as_ref())) {
                Some(real) if Some(&real) != expected => Err(RefusalCode::Invalid
                    .because(format!("the archive's digest is {real}; upload it under that"))),
                _ => writer.finish().await.map_err(refusal),
            }
        };
        let outcome = copying.await;
        if outcome.is_err() {
            writer.abort().await;
        }
        outcome
    }
}

pub(super) fn found<T>(outcome: object_store::Result<T>) -> Result<Option<T>, Refusal> {
    match outcome {
        Err(Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(refusal),
    }
}
