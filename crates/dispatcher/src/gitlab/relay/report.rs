//! The comparison of a job with its baseline, for the end of its log and for its artifacts.

use std::io::{self, Seek, Write};

use futures::TryStreamExt;
use object_store::path::Path;
use stoker_common::api::Comparison;
use stoker_common::layout::Markup;
use stoker_common::{Job, State};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::Relay;

const FILE: &str = "stoker-report.md";
/// An archive has to be on the dispatcher's disk to be added to, so a larger one is left as it is.
const LARGEST_ARCHIVE: u64 = 1 << 30;

impl Relay {
    /// `None` unless the job names a baseline, in a gate or by its branch.
    pub(super) async fn comparison(&self, job: &Job) -> Option<Comparison> {
        let is_wanted =
            job.baseline.is_some() || job.gates.iter().any(|it| it.gate.uses_baseline());
        if !is_wanted || !matches!(job.state, State::Succeeded | State::Failed) {
            return None;
        }
        let subject = (job.id, std::slice::from_ref(job));
        self.gitlab.files.compare(&self.gitlab.store, None, subject).await.ok()
    }

    /// GitLab takes one archive from a job, so the report goes into the one at `path`, or makes it.
    pub(super) async fn add_report(&self, path: &Path, comparison: &Comparison) -> io::Result<()> {
        let files = &self.gitlab.files;
        let stored = files.download(path).await.map_err(io::Error::other)?;
        if stored.as_ref().is_some_and(|it| it.size > LARGEST_ARCHIVE) {
            return Err(io::Error::other("the archive is over 1 GiB"));
        }
        let mut copy = tokio::fs::File::from_std(tempfile::tempfile_in(&self.gitlab.folder)?);
        let (is_new, mut parts) = (stored.is_none(), stored.map(|it| it.into_stream()));
        while let Some(parts) = &mut parts
            && let Some(part) = parts.try_next().await?
        {
            copy.write_all(&part).await?;
        }
        copy.flush().await?;
        let (copy, report) = (copy.into_std().await, comparison.render(Markup::Markdown) + "\n");
        let report = self.accepted.hide(&report);
        let adding = tokio::task::spawn_blocking(move || {
            let mut zip = if is_new { ZipWriter::new(copy) } else { ZipWriter::new_append(copy)? };
            zip.start_file(FILE, SimpleFileOptions::default())?;
            zip.write_all(report.as_bytes())?;
            let mut file = zip.finish()?;
            file.rewind().map(|()| file)
        });
        let parts = ReaderStream::new(tokio::fs::File::from_std(adding.await??));
        files.put_from_worker(path, parts, None).await.map_err(io::Error::other)
    }
}
