//! A sweep as it reads back.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Job, JobId, Project, Ranking, State};

/// The jobs that one `matrix` made.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sweep {
    /// Works wherever a job's id does.
    pub id: JobId,
    /// The name that its jobs share.
    pub name: String,
    /// The project it belongs to.
    pub project: Project,
    /// `queued` until a job has left the queue, and `running` until all have ended. Then
    /// `succeeded`, or the state of the first job that did not.
    pub state: State,
    /// In the order that they were submitted.
    pub jobs: Vec<Job>,
}

impl Sweep {
    /// Sums up a sweep's jobs, if that is what they are.
    pub fn of(jobs: Vec<Job>) -> Option<Self> {
        let first = jobs.first()?;
        let is_untouched = |job: &Job| job.state == State::Queued && job.attempts.is_empty();
        let mut states = jobs.iter().map(|job| job.state);
        let state = match states.clone().all(State::is_final) {
            true => states.find(|&state| state != State::Succeeded).unwrap_or(State::Succeeded),
            false if jobs.iter().all(is_untouched) => State::Queued,
            false => State::Running,
        };
        let (id, name, project) = (first.sweep?, first.name.clone(), first.project.clone());
        Some(Self { id, name, project, state, jobs })
    }

    /// The best first: jobs that succeeded by their score, then the others by theirs. Without a
    /// ranking, the order of submission stands in for the score.
    pub fn ranked(&self, ranking: Option<&Ranking>) -> Vec<&Job> {
        let ranking = ranking.or(self.jobs.first().and_then(|job| job.rank.as_ref()));
        let key = |job: &Job| {
            let score = ranking.map_or(Some(0.0), |ranking| ranking.score(&job.progress));
            ((score.is_none(), job.state != State::Succeeded), score.unwrap_or(0.0))
        };
        let mut jobs: Vec<_> = self.jobs.iter().map(|job| (key(job), job)).collect();
        jobs.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        jobs.into_iter().map(|(_, job)| job).collect()
    }
}

/// What an id names. Only a sweep has `jobs`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Found {
    /// A sweep.
    Sweep(Sweep),
    /// One job, which may be part of a sweep.
    Job(Box<Job>),
}

impl Found {
    /// The job, or the sweep's best.
    pub fn best(&self) -> Option<&Job> {
        match self {
            Self::Sweep(sweep) => sweep.ranked(None).first().copied(),
            Self::Job(job) => Some(job),
        }
    }

    /// The job, or each job of the sweep.
    pub fn into_jobs(self) -> Vec<Job> {
        match self {
            Self::Sweep(sweep) => sweep.jobs,
            Self::Job(job) => vec![*job],
        }
    }
}
