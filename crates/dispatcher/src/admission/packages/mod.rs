//! Finds the environment that a job's `packages` mean, or makes the spec of a job to build it.

mod archive;
mod key;

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::path::Path;
use std::time::{Instant, SystemTime};

use futures::{StreamExt, TryStreamExt};
use ring::digest::{Context, SHA256};
use stoker_common::api::{Refusal, Resolved};
use stoker_common::config::{ExecutorKind, Pool};
use stoker_common::document::{Invalid, ensure};
use stoker_common::{
    Command, Digest, EnvName, Environment, JobSpec, Packages, PoolName, Priority, Project,
};
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use self::archive::Archive;
use self::key::{Key, is_for_builds, unreadable};
use super::Admission;
use crate::engine::{Dependency, NotAdmitted, Provenance, Stopped, Submission};
use crate::storage::workdir_path;

/// How much larger than `storage.max_workdir` a workdir may be once it is unpacked.
const MAX_EXPANSION: u64 = 8;
/// It is part of each key, so that no job is given an environment that its worker cannot read.
const FORMAT: &str = "tar+zstd";

/// What a job of GitLab's runner has in the place of a workdir and of `env`.
pub(crate) struct Checkout<'a> {
    pub(crate) tar: Option<&'a Path>,
    pub(crate) variables: BTreeMap<EnvName, String>,
}

impl Admission {
    /// The job's `packages` or else its kind's, unless there is nothing to install.
    pub(crate) fn packages_of(&self, spec: &JobSpec) -> Option<Packages> {
        let of_its_kind = || {
            let has_any = self.config.kinds.values().any(|kind| kind.packages.is_some());
            let resolved = has_any.then(|| stoker_planner::route(&self.config, spec))?.ok()?;
            self.config.kinds.get(&resolved.kind)?.packages.clone()
        };
        spec.packages.clone().or_else(of_its_kind).filter(|it| it.manifest().is_some())
    }

    /// Fills in the submission's `packages`. The engine refuses one that is wrong in any other way.
    pub(crate) async fn add_packages(
        &self,
        submission: Submission,
        checkout: Option<Checkout<'_>>,
    ) -> Submission {
        let Submission { project, spec, pin, .. } = &submission;
        if let Some(packages) = self.packages_of(spec).filter(|_| pin.is_ok())
            && let Ok(resolved) = stoker_planner::admit(&self.config, project, spec)
        {
            let packages = self.find_packages(&submission, packages, resolved, checkout).await;
            return Submission { packages: packages.map(Some), ..submission };
        }
        submission
    }

    /// The environment of a job that is yet to come. Its builder is started if need be.
    pub(super) async fn build_ahead(
        &self,
        project: Project,
        spec: JobSpec,
        provenance: Provenance,
    ) -> Result<Option<Environment>, NotAdmitted> {
        stoker_planner::admit(&self.config, &project, &spec)?;
        let mut submission = self.prepare(project, spec, provenance, Instant::now()).await;
        submission.pin.clone()?;
        match submission.packages? {
            Some(Dependency::Unbuilt { key, unbuilt_at, builder }) => {
                submission.spec = builder.0;
                submission.packages = Ok(Some(Dependency::Builds { key, unbuilt_at }));
                let answer = self.engine.submit(submission.into()).await.answer().await;
                let builder = answer.map_err(Refusal::from)?.map_err(|it| it.1)?.jobs.pop();
                Ok(builder.and_then(|it| it.packages).map(|it| *it))
            }
            Some(Dependency::Built(environment)) => Ok(Some(environment)),
            _ => Ok(None),
        }
    }

    async fn find_packages(
        &self,
        Submission { project, spec, pin, provenance, .. }: &Submission,
        packages: Packages,
        resolved: Resolved,
        checkout: Option<Checkout<'_>>,
    ) -> Result<Dependency, NotAdmitted> {
        let pool = &self.config.pools[&resolved.pool];
        let (tar, mut env) = checkout.map_or((None, spec.env.clone()), |it| (it.tar, it.variables));
        let digest = pin.as_ref().ok().and_then(|it| it.digest.as_deref());
        let base = match &resolved.image {
            Some(image) if pool.uses_images() => digest.unwrap_or(image).to_owned(),
            _ if pool.executor == ExecutorKind::Local => local_python().await?,
            _ => String::new(),
        };
        let scope = stoker_common::scope(project, provenance.gitlab.as_deref());
        let parts = [FORMAT.to_owned(), scope, pool.platform(), base];

        let turn = self.readers.acquire().await;
        let archive = self.read_workdir(project, spec, tar).await?;
        let given = (packages.manifest(), env.clone(), spec.secrets.clone(), pool.uses_images());
        let hashing = spawn_blocking(move || {
            let (manifest, env, secrets, has_image) = given;
            let mut key = Key::new(archive.as_ref(), &env, has_image);
            parts.iter().for_each(|part| key.add(part));
            manifest.map(|manifest| key.finish(&manifest, &secrets))
        });
        let (key, named) = hashing.await.ok().flatten().ok_or(Refusal::from(Stopped))??;
        drop(turn);
        for name in spec.variables() {
            let fix =
                "would change `packages`, which a sweep's jobs share; submit a job for each value";
            ensure(!is_for_builds(name, &named), &format!("matrix.{name}"), fix)?;
        }

        let is_for_builds = |name: &EnvName| is_for_builds(name.as_str(), &named);
        let unbuilt_at = SystemTime::now().into();
        if let Some(built) = self.catalogs.of(pool).take(&key).await? {
            let mut environment = built.environment();
            // The registry has its own retention. Storage still has the layers.
            if let Some(image) = &built.image
                && self.registries.pin(image, Instant::now()).await.is_err()
            {
                environment.image = None;
            }
            return Ok(Dependency::Built(environment));
        }
        let workdir = match tar {
            Some(tar) => Some(self.store_checkout(project, tar).await?.to_string()),
            None => spec.workdir.clone(),
        };
        env.retain(|name, _| is_for_builds(name));
        let pool = self.builder_pool(project, &resolved.pool, provenance.allowed_pools.as_deref());
        let builder = JobSpec {
            name: Some("packages".to_owned()),
            // A spec must have one. The worker builds instead.
            command: Command::Shell("false".to_owned()),
            kind: Some(resolved.kind.to_string()),
            pool: Some(pool.to_string()),
            image: spec.image.clone(),
            gpus: Some(Default::default()),
            priority: Some(Priority(resolved.priority)),
            secrets: spec.secrets.iter().filter(|name| is_for_builds(name)).cloned().collect(),
            packages: Some(packages),
            env,
            workdir,
            ..JobSpec::default()
        };
        let resolved = stoker_planner::admit(&self.config, project, &builder)?;
        Ok(Dependency::Unbuilt { key, unbuilt_at, builder: (builder, resolved).into() })
    }

    /// A pool without accelerators that builds for `own`, the nearest to it first, or else `own`.
    fn builder_pool<'a>(
        &'a self,
        project: &Project,
        own: &'a PoolName,
        allowed: Option<&[PoolName]>,
    ) -> &'a PoolName {
        let (pools, target) = (self.config.pools.iter(), &self.config.pools[own]);
        let suits = |(name, pool): &(&PoolName, &Pool)| {
            pool.node.gpus == 0
                && pool.executor != ExecutorKind::Tpu
                && pool.platform() == target.platform()
                && self.config.opens_pool(project, name)
                && allowed.is_none_or(|pools| pools.contains(name))
        };
        let distance =
            |(name, pool): &(&PoolName, &Pool)| (*name != own, pool.executor != target.executor);
        pools.filter(suits).min_by_key(distance).map_or(own, |(name, _)| name)
    }

    async fn read_workdir(
        &self,
        project: &Project,
        spec: &JobSpec,
        checkout: Option<&Path>,
    ) -> Result<Option<Archive>, NotAdmitted> {
        let parts = match (checkout, spec.workdir.as_ref().and_then(|it| it.parse().ok())) {
            (Some(tar), _) => read(tar).await?.boxed(),
            (None, Some(digest)) => {
                let download = self.files.download(&workdir_path(project, &digest)).await?;
                download.ok_or_else(|| unreadable(io::ErrorKind::NotFound.into()))?.into_stream()
            }
            (None, None) => return Ok(None),
        };
        let tar = BufReader::new(SyncIoBridge::new(StreamReader::new(parts)));
        let spool = tempfile::tempfile_in(&self.scratch).map_err(unreadable)?;
        let most = self.config.storage.max_workdir.0.saturating_mul(MAX_EXPANSION);
        let archive = spawn_blocking(move || Archive::read(tar, spool, most)).await;
        Ok(Some(archive.map_err(|_| Refusal::from(Stopped))?.map_err(unreadable)?))
    }

    /// Makes a checkout the builder's workdir.
    async fn store_checkout(&self, project: &Project, tar: &Path) -> Result<Digest, NotAdmitted> {
        let (mut hash, mut parts) = (Context::new(&SHA256), read(tar).await?);
        while let Some(part) = parts.try_next().await.map_err(unreadable)? {
            hash.update(&part);
        }
        let digest = Digest::of(hash.finish().as_ref());
        self.files.put_workdir(project, &digest, read(tar).await?).await?;
        Ok(digest)
    }
}

async fn read(path: &Path) -> Result<ReaderStream<tokio::fs::File>, Invalid> {
    Ok(ReaderStream::with_capacity(
        tokio::fs::File::open(path).await.map_err(unreadable)?,
        256 << 10,
    ))
}

/// Which Python local builders will find. It stands in for the image.
async fn local_python() -> Result<String, Invalid> {
    let mut python = tokio::process::Command::new("python3");
    python.args(["-ISc", "import sys; print(sys.version, sys.base_prefix)"]);
    let answer = python.output().await.ok().filter(|it| it.status.success());
    let fix = "needs a `python3` that works on the dispatcher's PATH; install one";
    let answer = answer.ok_or_else(|| Invalid::new("packages", fix))?;
    Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
}
