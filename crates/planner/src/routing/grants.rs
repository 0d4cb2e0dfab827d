//! Holds a job to what the operator has allowed its project.

use std::fmt::Display;

use stoker_common::api::Resolved;
use stoker_common::config::{Config, Pool, ProjectSettings};
use stoker_common::document::{Invalid, ensure};
use stoker_common::inspect::Tool;
use stoker_common::{EnvName, JobSpec, PoolName, Project, listed};

use crate::routing::route;

/// Routes a job, unless its project may not submit it.
pub fn admit(config: &Config, project: &Project, spec: &JobSpec) -> Result<Resolved, Invalid> {
    config.admit_project(project)?;
    let nothing = ProjectSettings::default();
    let settings = config.project(project).unwrap_or(&nothing);
    let moved = settings.pools.as_ref().map(|pools| move_within(config, pools, spec.clone()));
    let moved = moved.transpose()?.transpose().map_err(|pool| closed(config, project, &pool))?;
    let resolved = route(config, moved.as_ref().unwrap_or(spec))?;
    check_image(config, project, spec.image.as_deref())?;
    granted("secrets", project, &spec.secrets, settings.secrets.keys(), EnvName::as_a_secret_s)?;
    granted("mounts", project, &spec.mounts, settings.mounts.iter(), |name| format!("`{name}`"))?;
    let is_local = |name: &&_| config.mounts.get(*name).is_none_or(|mount| mount.volume.is_none());
    let needs_volumes = config.pools.get(&resolved.pool).is_some_and(Pool::mounts_volumes);
    if let Some(name) = spec.mounts.iter().find(is_local).filter(|_| needs_volumes) {
        let fix = format!("the operator sets `mounts.{name}.volume`");
        return Err(Invalid::new("mounts", format!("`{name}` is only for local jobs; {fix}")));
    }
    let may_visit = config.inspect.iter().any(|&tool| tool != Tool::Stack);
    let fix = "is of no use, because the config's `inspect` has neither `exec` nor `cp`; remove it";
    ensure(may_visit || resolved.limits.keep_on_failure.is_none(), "keep_on_failure", fix)?;
    let (gpus, priority) = (resolved.needs.all_gpus(), resolved.priority);
    if let Some(most) = settings.max_gpus.filter(|&most| gpus > most) {
        let message = format!(
            "the job could never start: it needs {gpus} GPU and project {project} has a \
             `max_gpus` of {most}. Ask for fewer"
        );
        return Err(Invalid::new("gpus", message));
    }
    if let Some(most) = settings.max_priority.filter(|most| priority > most.0) {
        let message = format!("is {priority}, and project {project} may have at most {most}");
        return Err(Invalid::new("priority", message + "; lower it"));
    }
    Ok(resolved)
}

/// The job, moved if need be to the first of its kind's pools that is `allowed`. Failing that, the
/// pool that it would have gone to.
pub fn move_within(
    config: &Config,
    allowed: &[PoolName],
    spec: JobSpec,
) -> Result<Result<JobSpec, PoolName>, Invalid> {
    let routed = route(config, &spec)?;
    if allowed.contains(&routed.pool) {
        return Ok(Ok(spec));
    }
    let others = config.kinds.get(&routed.kind).filter(|_| spec.pool.is_none());
    let others = others.into_iter().flat_map(|it| &it.pools).filter(|it| allowed.contains(it));
    let mut moved = others.map(|pool| JobSpec { pool: Some(pool.to_string()), ..spec.clone() });
    Ok(moved.find(|spec| route(config, spec).is_ok()).ok_or(routed.pool))
}

/// The refusal of a pool that is not among a project's.
pub(crate) fn closed(config: &Config, project: &Project, pool: &PoolName) -> Invalid {
    let pools = config.project(project).and_then(|it| it.pools.as_deref()).unwrap_or_default();
    Invalid::new("pool", refusal(project, &format!("may not use {pool}"), "pools", pools))
}

/// A kind's own image is the operator's choice, and so is always allowed.
pub(crate) fn check_image(
    config: &Config,
    project: &Project,
    image: Option<&str>,
) -> Result<(), Invalid> {
    // Every project's environments are there.
    let repository = config.storage.packages_repository.as_deref();
    let is_there = image.zip(repository).is_some_and(|(image, it)| path_of(image) == path_of(it));
    let fix =
        "is in `storage.packages_repository`; give the image that it is built on, and `packages`";
    ensure(!is_there, "image", fix)?;
    let (Some(settings), Some(image)) = (config.project(project), image) else { return Ok(()) };
    let is_a_kind_s = config.kinds.values().any(|kind| kind.image.as_deref() == Some(image));
    let images = settings.images.iter().flatten();
    let message = refusal(project, &format!("may not run {image}"), "images", images);
    ensure(is_a_kind_s || settings.allows_image(image), "image", message)
}

/// An image's repository without its registry, which can be spelled in many ways.
fn path_of(image: &str) -> &str {
    let is_a_host = |it: &(&str, &str)| it.0.contains(['.', ':']) || it.0 == "localhost";
    let path = image.split_once('/').filter(is_a_host).map_or(image, |it| it.1);
    path.split([':', '@']).next().unwrap_or(path)
}

/// `list` is the project's setting that lacks it, and `has` is what is in it.
fn refusal(
    project: &Project,
    what: &str,
    list: &str,
    has: impl IntoIterator<Item: Display>,
) -> String {
    format!(
        "project {project} {what} (it has {}); the operator adds it under \
         `projects.{project}.{list}`",
        listed(has)
    )
}

fn granted<'a, T: PartialEq + Display + 'a>(
    field: &str,
    project: &Project,
    wanted: &[T],
    given: impl Iterator<Item = &'a T> + Clone,
    spell: fn(&T) -> String,
) -> Result<(), Invalid> {
    let is_refused = |name: &&T| !given.clone().any(|it| it == *name);
    let Some(name) = wanted.iter().find(is_refused).map(spell) else { return Ok(()) };
    Err(Invalid::new(field, refusal(project, &format!("has not been given {name}"), field, given)))
}
