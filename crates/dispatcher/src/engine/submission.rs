//! What is asked of the engine about jobs, and its answers.

use stoker_common::api::{Refusal, RefusalCode, Resolved};
use stoker_common::document::{Invalid, Part};
use stoker_common::gitlab::GitlabJob;
use stoker_common::steps::Need;
use stoker_common::{
    Combination, Digest, Duration, Environment, GateResult, Job, JobId, JobSpec, PoolName, Project,
    Shared, Timestamp,
};

use crate::clients::registry::Pin;

/// Jobs and sweeps that are accepted all or none.
#[derive(Default)]
pub(crate) struct Steps {
    /// Each with what it needs.
    pub(crate) new: Vec<(Submission, Vec<Need>)>,
    /// In a retry, the steps of the same file that do not run again.
    pub(crate) kept: Vec<JobId>,
}

impl From<Submission> for Steps {
    fn from(submission: Submission) -> Self {
        Self { new: vec![(submission, Vec::new())], kept: Vec::new() }
    }
}

impl Steps {
    /// Names the message or request that they have come in.
    pub(crate) fn delivered_as(mut self, name: Option<String>) -> Self {
        for (index, (step, _)) in self.new.iter_mut().enumerate() {
            let own = |name| if index == 0 { name } else { format!("{name}#{index}") };
            step.delivery = name.clone().map(own);
        }
        self
    }
}

/// A refusal has the place of the step that it is for.
pub(crate) type Verdict = Result<Admitted, (usize, NotAdmitted)>;

pub(crate) struct Submission {
    pub(crate) project: Project,
    pub(crate) spec: JobSpec,
    /// Names the message or request, so that a second delivery of it makes no second job.
    pub(crate) delivery: Option<String>,
    pub(crate) jobs: Vec<NewJob>,
    /// What the registry said of its image, or why its workdir cannot be used.
    pub(crate) pin: Pin,
    /// Its Python environment if it has one, or why that cannot be told.
    pub(crate) packages: Result<Option<Dependency>, NotAdmitted>,
    pub(crate) provenance: Provenance,
}

/// What sets one job of a submission apart.
#[derive(Default)]
pub(crate) struct NewJob {
    /// Its values of the sweep's variables.
    pub(crate) matrix: Shared<Combination>,
    pub(crate) retry_of: Option<JobId>,
    pub(crate) resumed_from: Option<JobId>,
    pub(crate) continues: Option<JobId>,
    /// Its gates with their baselines, if any has one.
    pub(crate) gates: Option<Shared<Vec<GateResult>>>,
}

impl From<Combination> for NewJob {
    fn from(matrix: Combination) -> Self {
        Self { matrix: matrix.into(), ..Self::default() }
    }
}

/// What a submission has to do with a Python environment.
pub(crate) enum Dependency {
    Built(Environment),
    /// There was none at that time. If no job is building it, one with this spec is to.
    Unbuilt {
        key: Digest,
        unbuilt_at: Timestamp,
        builder: Box<(JobSpec, Resolved)>,
    },
    /// It is to be the builder, unless another job is, or has been since that time.
    Builds {
        key: Digest,
        unbuilt_at: Timestamp,
    },
}

/// What a job's record has from the way that it came, rather than from its spec.
#[derive(Clone, Default)]
pub(crate) struct Provenance {
    pub(crate) gitlab: Option<Box<GitlabJob>>,
    pub(crate) allowed_pools: Option<Vec<PoolName>>,
    pub(crate) lease: Option<Duration>,
}

pub(crate) struct Admitted {
    pub(crate) jobs: Vec<Job>,
    /// Whether any of them is.
    pub(crate) is_new: bool,
}

#[derive(derive_more::From)]
pub(crate) enum NotAdmitted {
    Invalid(Invalid),
    #[from(skip)]
    Conflict(Invalid),
    /// The job is sound, but its project can have no more, or storage has failed.
    Refused(Refusal),
}

impl NotAdmitted {
    /// `part` is the document that the spec was read from, which gives the line.
    pub(crate) fn refusal(self, part: &Part) -> Refusal {
        match self {
            Self::Invalid(invalid) => part.locate(invalid).into(),
            Self::Refused(refusal) => refusal,
            Self::Conflict(invalid) => {
                Refusal { code: RefusalCode::Conflict, ..part.locate(invalid).into() }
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
