//! Decides which local and Slurm jobs get a sandbox, and what is in it. The worker enforces it.
//!
//! Jobs that only an admin can have sent need none: whoever sends them has every secret already.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use stoker_common::Job;
use stoker_common::config::{Config, ExecutorKind, Mount, Nats, Pool, Slurm};
use stoker_common::document::{Invalid, ensure};
use stoker_common::sandbox::{CHECK_FLAG, Sandbox};

use super::folders;
use super::local::WorkerProgram;
use crate::storage::packages::environment_folder;
use crate::store::{self, DataDir, Store};
use crate::util::messages::output_tail;

pub(crate) struct Isolation {
    config: Arc<Config>,
    worker: WorkerProgram,
    /// Someone other than an admin can send jobs, or once could.
    has_tenants: AtomicBool,
    checkpoints: PathBuf,
    caches: PathBuf,
    packages: PathBuf,
    /// What every job's sandbox starts from.
    base: Sandbox,
}

impl Isolation {
    pub(crate) fn new(
        config: Arc<Config>,
        worker: WorkerProgram,
        (store, data_dir): (&Store, &DataDir),
    ) -> Result<Self, store::Error> {
        // A NATS server that takes a login may hold each of its clients to one project.
        let keeps_projects_apart = |nats: &Nats| match &config.projects {
            Some(projects) => projects.len() > 1,
            None => nats.user.is_some() || nats.credentials.is_some(),
        };
        let has_tenants = config.gitlab.is_some()
            || config.nats.as_ref().is_some_and(keeps_projects_apart)
            || store.has_had_project_tokens()?;
        let shared = config.pools.values().filter_map(|pool| pool.shared_dir.as_deref());
        let parts = |dir| {
            ["attempts", "checkpoints", "cache", "environments"].map(|it| Path::new(dir).join(it))
        };
        let secret = config.secret_files().into_iter().chain(config.storage.path.as_deref());
        let secret = secret.chain([&*data_dir.root]).map(absolute).chain(shared.flat_map(parts));
        let scratch = config.pools.values().filter_map(|pool| Some(&pool.slurm.as_ref()?.scratch));
        let private = config.mounts.values().map(Mount::on_host).chain(scratch.map(Into::into));
        let private = private.chain([".".into(), std::env::temp_dir()]);
        let base = Sandbox {
            secret: secret.collect(),
            private: private.map(absolute).collect(),
            ..Sandbox::default()
        };
        let (checkpoints, caches) = (data_dir.checkpoints.clone(), data_dir.caches());
        let (has_tenants, packages) = (has_tenants.into(), data_dir.packages.clone());
        Ok(Self { config, worker, has_tenants, checkpoints, caches, packages, base })
    }

    /// Refuses to go on where local jobs need a sandbox that this machine cannot give them.
    pub(crate) async fn check(&self) -> Result<(), Invalid> {
        if self.has_tenants.load(Ordering::SeqCst) { self.try_sandbox().await } else { Ok(()) }
    }

    /// Comes before a project is given a token.
    pub(crate) async fn admit_tenant(&self) -> Result<(), Invalid> {
        if !self.has_tenants.load(Ordering::SeqCst) {
            self.try_sandbox().await?;
            self.has_tenants.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    async fn try_sandbox(&self) -> Result<(), Invalid> {
        let has_local = self.config.pools_on(ExecutorKind::Local).next().is_some();
        if !has_local || self.config.local.trust_projects {
            return Ok(());
        }
        let mut trial = tokio::process::Command::new(&self.worker.path);
        let trial = trial.args(&self.worker.arguments).arg(CHECK_FLAG).output().await;
        let (works, why) = match trial {
            Ok(it) => (it.status.success(), output_tail(&String::from_utf8_lossy(&it.stderr))),
            Err(error) => (false, error.to_string()),
        };
        let why = why.trim_start_matches("stoker-worker: ");
        let message = format!(
            "is not set, and projects' local jobs cannot be isolated here: {why}. Set it only if \
             every project may read the admin token and the others' files"
        );
        ensure(works, "local.trust_projects", message)
    }

    /// Where a job finds its checkpoints and its package cache, which outlast an attempt.
    pub(crate) fn folders(&self, job: &Job) -> [PathBuf; 2] {
        match self.config.pools.get(&job.pool).filter(|pool| pool.executor != ExecutorKind::Local) {
            Some(pool) => folders::of(pool, job).map(PathBuf::from),
            None => [self.checkpoints.join(job.id.to_string()), self.caches.join(job.cache_name())],
        }
    }

    /// Where a job's worker finds the checkpoint folder of the job that it resumes from.
    pub(crate) fn resumed_folder(&self, job: &Job, from: stoker_common::JobId) -> PathBuf {
        match self.config.pools.get(&job.pool).filter(|pool| pool.executor != ExecutorKind::Local) {
            Some(pool) => {
                folders::shared_resumed(pool, job).unwrap_or(folders::RESUMED_DIR.into()).into()
            }
            None => self.checkpoints.join(from.to_string()),
        }
    }

    /// Whether local jobs' folders go when this dispatcher does.
    pub(crate) fn is_temporary(&self) -> bool {
        self.worker.tethered
    }

    /// `None` for a job that needs none, or whose executor has its own.
    pub(super) fn sandbox_for(&self, job: &Job) -> Option<Sandbox> {
        let pool = self.config.pools.get(&job.pool)?;
        let has_tenants = self.has_tenants.load(Ordering::SeqCst) || job.gitlab.is_some();
        let (is_needed, readable) = match (pool.executor, &pool.slurm) {
            (ExecutorKind::Local, _) => {
                (has_tenants && !self.config.local.trust_projects, &self.config.local.readable)
            }
            (_, Some(slurm)) => {
                (self.is_shared(slurm, has_tenants) && !slurm.trust_projects, &slurm.readable)
            }
            _ => return None,
        };
        if !is_needed {
            return None;
        }
        let (read, in_image) = (readable.iter().map(absolute).collect(), pool.uses_images());
        let [checkpoints, cache] = self.folders(job);
        let mut sandbox = Sandbox { read, in_image, checkpoints, cache, ..self.base.clone() };
        sandbox.resumed = job.resumed_from.map(|from| self.resumed_folder(job, from));
        let environment = match (pool.executor, &job.packages) {
            (ExecutorKind::Local, Some(it)) => Some(environment_folder(&self.packages, it.builder)),
            _ => folders::shared_environment(pool, job).map(|(folder, _)| folder.into()),
        };
        sandbox.packages = environment.map(|folder| (folder, job.is_builder()));
        for name in &job.mounts {
            // A job that has lost its grant is refused when its worker claims it.
            let Ok(mount) = self.config.granted_mount(&job.project, name) else { continue };
            let path = if in_image { mount.path.clone().into() } else { absolute(mount.on_host()) };
            if mount.writable { &mut sandbox.write } else { &mut sandbox.read }.push(path);
        }
        Some(sandbox)
    }

    /// Whether a Slurm pool's Unix user has anything that one of its jobs may not see.
    fn is_shared(&self, slurm: &Slurm, has_tenants: bool) -> bool {
        let config = &self.config;
        // All Slurm pools count together, because two of them may run as one user.
        let uses_slurm = |project: &&_| {
            let is_open = |(name, _): (_, &Pool)| config.opens_pool(project, name);
            config.pools_on(ExecutorKind::Slurm).any(is_open)
        };
        match config.projects.as_ref().map(|it| it.keys().filter(uses_slurm).count()) {
            None => has_tenants,
            // Without SSH, that user is the dispatcher's. And one project's pipelines may be of
            // several repositories, and of protected refs or not.
            Some(0 | 1) => has_tenants && (slurm.ssh.is_none() || config.gitlab.is_some()),
            Some(_) => true,
        }
    }
}

fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into())
}
