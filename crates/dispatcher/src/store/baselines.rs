//! An index of the runs that baselines are made of, so that finding one takes no search.

use ring::digest;
use stoker_common::gitlab::GitlabJob;
use stoker_common::{Baseline, Combination, Job, Project, SEED, State, Timestamp};

use super::abridged::Reader;
use super::{Error, Store, decode, entry};

/// How many runs are looked through for those of one GitLab project.
const MOST_READ: usize = 2000;

/// What the runs of one baseline have in common: a project, a name, a setting and a branch.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lineage(String);

impl Lineage {
    pub(crate) fn new(project: &Project, name: &str, matrix: &Combination, branch: &str) -> Self {
        let setting: Vec<_> = matrix.iter().filter(|(name, _)| *name != SEED).collect();
        let parts = serde_json::json!([project, name, setting, branch]).to_string();
        Self(hex::encode(digest::digest(&digest::SHA256, parts.as_bytes())))
    }

    fn key(&self, finished_at: Timestamp) -> String {
        format!("baseline/{}/{:016x}", self.0, finished_at.millis())
    }
}

/// Where a job is in the index, if it has joined a baseline.
pub(super) fn key(job: &Job, number: u64) -> Option<String> {
    // One that has resumed began with other code, and has seen only the end of its curves.
    let is_whole = job.state == State::Succeeded && job.resumed_from.is_none();
    let branch = job.revision.as_ref()?.joins().filter(|_| is_whole)?;
    let lineage = Lineage::new(&job.project, &job.name, &job.matrix, branch);
    Some(format!("{}/{number:016x}", lineage.key(job.finished_at?)))
}

impl Store {
    /// The latest runs that had succeeded by `until`, newest first. A job from GitLab is given only
    /// those from its own GitLab project.
    pub(crate) fn baseline(
        &self,
        lineage: &Lineage,
        origin: Option<&GitlabJob>,
        until: Timestamp,
    ) -> Result<Vec<Job>, Error> {
        let (disk, mut reader) = (self.disk(), Reader::default());
        let keys = lineage.key(Timestamp::default())..lineage.key(until);
        let runs = disk.range(keys).rev().take(MOST_READ).map(|pair| {
            let (key, value) = pair?;
            Ok(entry(&mut reader, &**disk, decode(&key, &value)?)?.job)
        });
        let is_foreign = |run: &Job| {
            origin.is_some_and(|it| {
                run.gitlab.as_ref().is_none_or(|run| run.project_id != it.project_id)
            })
        };
        runs.filter(|run| !run.as_ref().is_ok_and(is_foreign)).take(Baseline::LOOK_BACK).collect()
    }

    /// The baseline of a job, as it was when the job was accepted.
    pub(crate) fn baseline_of(&self, job: &Job) -> Result<Vec<Job>, Error> {
        let lineage = Lineage::new(&job.project, &job.name, &job.matrix, job.baseline_branch());
        self.baseline(&lineage, job.gitlab.as_deref(), job.submitted_at)
    }
}
