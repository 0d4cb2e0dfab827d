//! What is asked of the engine about jobs, and its answers.

use std::time::Instant;

use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::document::{Invalid, ensure};
use stoker_common::gitlab::GitlabJob;
use stoker_common::{Combination, Duration, Job, JobId, JobSpec, PoolName, Project, Shared};
use stoker_planner::admit;

use super::Handle;
use crate::registry::Pin;

pub(crate) struct Submission {
    pub(crate) project: Project,
    pub(crate) spec: JobSpec,
    /// Names the message or request, so that a second delivery of it makes no second job.
    pub(crate) delivery: Option<String>,
    /// The jobs to make: each one's values of the sweep's variables, and the job that it retries.
    pub(crate) jobs: Vec<(Shared<Combination>, Option<JobId>)>,
    /// What the registry said of its image, or why its workdir cannot be used.
    pub(crate) pin: Pin,
    pub(crate) provenance: Provenance,
}

/// What a job's record has from the way that it came, rather than from its spec.
#[derive(Default)]
pub(crate) struct Provenance {
    pub(crate) gitlab: Option<Box<GitlabJob>>,
    pub(crate) allowed_pools: Option<Vec<PoolName>>,
    pub(crate) lease: Option<Duration>,
}

impl Submission {
    /// Looks up what the engine must not wait for. It has no effect.
    pub(crate) async fn new(
        engine: &Handle,
        project: Project,
        spec: JobSpec,
        arrived: Instant,
    ) -> Self {
        // The registry of an image that the project may not run is not called.
        let pin = match spec.image.as_ref().map(|_| admit(&engine.config, &project, &spec)) {
            Some(Err(invalid)) => Err(invalid),
            _ => engine.registries.pin_job(&spec, arrived).await,
        };
        let pin = check_workdir(engine, &project, &spec).await.and(pin);
        let jobs = spec.combinations().into_iter().map(|values| (values.into(), None)).collect();
        Self { project, spec, delivery: None, jobs, pin, provenance: Provenance::default() }
    }
}

pub(crate) async fn check_workdir(
    engine: &Handle,
    project: &Project,
    spec: &JobSpec,
) -> Result<(), Invalid> {
    let Some(workdir) = &spec.workdir else { return Ok(()) };
    let upload = "upload a tar of the folder with `PUT /v1/workdirs/sha256:HEX`";
    let digest = workdir.parse().map_err(|_| {
        let fix = format!("submit with the CLI, or {upload} and give that digest here");
        Invalid::new("workdir", format!("the dispatcher cannot read your folder; {fix}"))
    })?;
    // Storage that is down now may be back by the time that the job starts.
    let is_there = engine.files.has_workdir(project, &digest).await.unwrap_or(true);
    let missing = format!(
        "project {project} has no such upload, or it is past its retention; submit the job from \
         its folder, or {upload}"
    );
    ensure(is_there, "workdir", missing)
}

pub(crate) struct Admitted {
    pub(crate) jobs: Vec<Job>,
    pub(crate) is_new: bool,
}

pub(crate) enum NotAdmitted {
    Invalid(Invalid),
    Conflict(Invalid),
    /// The job is sound, and its project can have no more.
    Refused(Refusal),
}

impl NotAdmitted {
    /// `source` is the document that the spec was read from, which gives the line.
    pub(crate) fn refusal(self, source: &[u8]) -> Refusal {
        match self {
            Self::Invalid(invalid) => invalid.located_in(source).into(),
            Self::Refused(refusal) => refusal,
            Self::Conflict(invalid) => {
                Refusal { code: RefusalCode::Conflict, ..invalid.located_in(source).into() }
            }
        }
    }
}

/// A job or a sweep to cancel.
#[derive(Clone)]
pub(crate) enum Target {
    /// With a project, a job of any other is not found.
    Id(JobId, Option<Project>),
    Key(Project, String),
}

impl Target {
    pub(crate) fn not_found(&self) -> Refusal {
        RefusalCode::NotFound.because(match self {
            Self::Id(id, None) => format!("there is no job {id}; `stoker ps` lists jobs"),
            Self::Id(id, Some(project)) => format!("project {project} has no job {id}"),
            Self::Key(project, _) => format!("project {project} has no job with that key"),
        })
    }
}
