//! What a worker is given when it claims an attempt: the private parts of its job, and its folders.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secrecy::ExposeSecret;
use stoker_common::config::{Config, ExecutorKind, Pool};
use stoker_common::document::{Invalid, ensure};
use stoker_common::protocol::{self, Assignment, Stall, Terms};
use stoker_common::{AttemptId, Duration, EnvName, Job, JobSpec, Project};

use crate::executor::Isolation;
use crate::util::secrets::reveal;

/// Start-up is given this many of a job's `stall_timeout`, unless the config says otherwise.
const STARTUP_FACTOR: f64 = 3.0;
/// The variable that moves each package manager's cache, with its folder in the project's.
const PACKAGE_CACHES: [(&str, &str); 3] =
    [("PIP_CACHE_DIR", "pip"), ("UV_CACHE_DIR", "uv"), ("CONDA_PKGS_DIRS", "conda")];
/// The part of a card that JAX takes by default. It gets the same part of a job's share.
const JAX_MEMORY: f64 = 0.75;
/// Linux passes no longer variable to a program.
const MAX_SECRET: usize = 127 * 1024;

/// Reads every project's secrets once, so that a mistake is found before a GPU is paid for.
pub(crate) fn check_secrets(config: &Config) -> Result<(), Invalid> {
    for project in config.projects.iter().flat_map(BTreeMap::keys) {
        for name in config.project(project).iter().flat_map(|settings| settings.secrets.keys()) {
            secret(config, project, name)?;
        }
    }
    Ok(())
}

/// It is read anew for each attempt, so a rotated file needs no restart.
fn secret(config: &Config, project: &Project, name: &EnvName) -> Result<String, Invalid> {
    let field = format!("projects.{project}.secrets.{name}");
    let source = config.project(project).and_then(|settings| settings.secrets.get(name));
    let value = reveal(&field, source.ok_or_else(|| Invalid::new(&field, "has been removed"))?)?;
    let value = value.expose_secret();
    ensure(!value.is_empty(), &field, "is empty; give it a value")?;
    let fits = value.len() <= MAX_SECRET && !value.contains('\0');
    ensure(fits, &field, "cannot be a variable; it must be text of at most 127 KiB")?;
    Ok(value.to_owned())
}

/// An error is something that the operator has to mend.
pub(crate) fn make(
    config: &Config,
    isolation: &Isolation,
    attempt: AttemptId,
    (job, spec): (Job, JobSpec),
    terms: Terms,
) -> Result<Assignment, Invalid> {
    let remote = config.pools.get(&job.pool).filter(|pool| pool.executor != ExecutorKind::Local);
    let (is_local, is_contained) = (remote.is_none(), remote.is_some_and(|it| it.uses_images()));
    let shares_folder = is_local && job.workdir.is_none() && job.build().is_none();
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let [checkpoints, cache] = isolation.folders(&job).map(text);
    let mut env = BTreeMap::new();
    // The user's own package caches are of more use than one that is about to go.
    if !(is_local && isolation.is_temporary()) {
        env.extend(
            PACKAGE_CACHES.map(|(name, folder)| (name.to_owned(), format!("{cache}/{folder}"))),
        );
    }
    let part = job.attempts.last().map(|it| it.resources.gpus).filter(|it| it.is_fraction());
    // A MIG instance has its own memory. JAX refuses to be given both of its names for the limit.
    if let Some(part) = part.filter(|_| !remote.is_some_and(Pool::has_mig)) {
        if !spec.env.keys().any(|name| name.as_str() == "XLA_CLIENT_MEM_FRACTION") {
            let limit = format!("{:.4}", part.as_f64() * JAX_MEMORY);
            env.insert("XLA_PYTHON_CLIENT_MEM_FRACTION".to_owned(), limit);
        }
        env.insert("TF_FORCE_GPU_ALLOW_GROWTH".to_owned(), "true".to_owned());
    }
    env.extend(spec.env.into_iter().map(|(name, value)| (name.to_string(), value)));
    env.extend(BTreeMap::clone(&job.matrix));
    let judged = job.judged().map(|it| it.metric.clone()).collect();
    let statistics = job.judged().filter(|it| !it.is_last()).cloned().collect();
    let pruned_by = job.rank.as_ref().filter(|_| job.stop_early).map(|it| it.statistic.clone());
    let about = [job.id.to_string(), job.name, job.project.to_string(), attempt.number.to_string()];
    env.extend(protocol::JOB_VARIABLES.map(str::to_owned).into_iter().zip(about));
    env.extend(job.sweep.map(|sweep| (protocol::SWEEP_VARIABLE.to_owned(), sweep.to_string())));
    env.insert(protocol::CHECKPOINT_VARIABLE.to_owned(), checkpoints);
    env.insert(protocol::CACHE_VARIABLE.to_owned(), cache);
    for name in &job.mounts {
        let mount = config.granted_mount(&job.project, name)?;
        let path = if is_contained { mount.path.clone().into() } else { mount.on_host() };
        let missing =
            format!("{} is not on this machine; `local` says where it is", path.display());
        ensure(!is_local || path.exists(), &format!("mounts.{name}"), missing)?;
        let variable = name.as_str().to_uppercase().replace('-', "_");
        let path = std::path::absolute(&path).unwrap_or(path);
        env.insert(format!("{}{variable}", protocol::MOUNT_VARIABLE), text(path));
    }

    let secret = |name: &EnvName| Ok((name.to_string(), secret(config, &job.project, name)?));
    let later = job.limits.stall_timeout;
    let at_first = config.attempts.startup_timeout.map(|time| time.max(later));
    let at_first = at_first.unwrap_or(Duration::from_seconds(later.as_seconds() * STARTUP_FACTOR));
    Ok(Assignment {
        command: spec.command,
        env,
        timeout: job.limits.timeout,
        terms,
        gpus: job.needs.gpus.cards(),
        shares_gpu: part.is_some(),
        secrets: spec.secrets.iter().map(secret).collect::<Result<_, Invalid>>()?,
        has_workdir: job.workdir.is_some(),
        shares_folder,
        loses_checkpoints: remote
            .is_some_and(|it| it.checkpoints.is_none() && it.shared_dir.is_none()),
        inputs: job.parents.iter().filter_map(|it| Some(it.outputs?.job)).collect(),
        setup: spec.setup,
        outputs: job.outputs.to_vec(),
        max_outputs: config.storage.max_outputs,
        judged,
        statistics,
        pruned_by,
        metrics: spec.metrics,
        stall: Stall { at_first, later },
        addresses: Vec::new(),
        resume: None,
        build: None,
        packages: None,
    })
}
