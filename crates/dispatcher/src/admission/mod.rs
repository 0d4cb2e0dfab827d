//! What a job or an announcement goes through before the engine, whether it came by HTTP, by NATS
//! or from GitLab. It asks registries and storage, which the engine must never wait for.

mod baseline;
mod packages;
mod warm;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use stoker_common::config::Config;
use stoker_common::document::{self, Invalid, Part, ensure};
use stoker_common::{JobSpec, Project, steps};
use tokio::sync::Semaphore;

pub(crate) use packages::Checkout;
pub(crate) use warm::find_firing;

use crate::clients::registry::Registries;
use crate::engine::{Handle, Provenance, Steps, Submission};
use crate::storage::Files;
use crate::storage::packages::Catalogs;
use crate::store::Store;

pub(crate) struct Admission {
    pub(crate) config: Arc<Config>,
    pub(crate) registries: Registries,
    pub(crate) files: Arc<Files>,
    pub(crate) store: Arc<Store>,
    pub(crate) catalogs: Catalogs,
    pub(crate) engine: Handle,
    /// Where a workdir is kept while it is read, and the turns to read one.
    pub(crate) scratch: PathBuf,
    pub(crate) readers: Semaphore,
}

impl Admission {
    /// Makes what [`Handle::submit`] takes of a file's jobs. It has no effect.
    pub(crate) async fn prepare_file(
        &self,
        project: Project,
        parts: &[Part],
        (confine, provenance): (impl Fn(JobSpec) -> Result<JobSpec, Invalid>, Provenance),
        arrived: Instant,
    ) -> Result<Steps, Invalid> {
        let read = |part: &Part| {
            let spec = document::read(&part.source).map_err(|it| part.claim(it))?;
            confine(spec).map_err(|it| part.locate(it))
        };
        let specs = parts.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let needs = steps::link(&Vec::from_iter(&specs));
        let needs = needs.map_err(|(step, invalid)| parts[step].locate(invalid))?;
        let mut steps = Steps::default();
        for (spec, needs) in specs.into_iter().zip(needs) {
            let step = self.prepare(project.clone(), spec, provenance.clone(), arrived).await;
            steps.new.push((step, needs));
        }
        Ok(steps)
    }

    async fn prepare(
        &self,
        project: Project,
        spec: JobSpec,
        provenance: Provenance,
        arrived: Instant,
    ) -> Submission {
        // The registry of an image that the project may not run is not called.
        let admit = |_| stoker_planner::admit(&self.config, &project, &spec);
        let pin = match spec.image.as_ref().map(admit) {
            Some(Err(invalid)) => Err(invalid),
            _ => self.registries.pin_job(&spec, arrived).await,
        };
        let pin = self.check_workdir(&project, &spec).await.and(pin);
        let jobs = spec.combinations().into_iter().map(Into::into).collect();
        let (delivery, packages) = (None, Ok(None));
        let submission = Submission { project, spec, delivery, jobs, pin, packages, provenance };
        self.add_baselines(self.add_packages(submission, None).await).await
    }

    pub(crate) async fn check_workdir(
        &self,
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
        let is_there = self.files.has_workdir(project, &digest).await.unwrap_or(true);
        let missing = format!(
            "project {project} has no such upload, or it is past its retention; submit the job \
             from its folder, or {upload}"
        );
        ensure(is_there, "workdir", missing)
    }
}
