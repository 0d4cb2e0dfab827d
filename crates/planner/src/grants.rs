//! Holds a job to what the operator has allowed its project.

use stoker_common::api::Resolved;
use stoker_common::config::{Config, ProjectSettings};
use stoker_common::document::{Invalid, ensure};
use stoker_common::{EnvName, JobSpec, Project};

use crate::route;

/// Routes a job, unless its project may not submit it.
pub fn admit(config: &Config, project: &Project, spec: &JobSpec) -> Result<Resolved, Invalid> {
    config.admit_project(project)?;
    let (resolved, nothing) = (route(config, spec)?, ProjectSettings::default());
    let settings = config.project(project).unwrap_or(&nothing);
    granted("secrets", project, &spec.secrets, settings.secrets.keys(), EnvName::as_a_secret_s)?;
    granted("mounts", project, &spec.mounts, settings.mounts.iter(), |name| format!("`{name}`"))?;
    if config.pools.get(&resolved.pool).is_some_and(|pool| pool.executor.uses_images()) {
        for name in &spec.mounts {
            ensure(
                config.mounts.get(name).is_some_and(|mount| mount.volume.is_some()),
                "mounts",
                format!(
                    "`{name}` is only for local jobs; the operator sets `mounts.{name}.volume`"
                ),
            )?;
        }
    }
    let (gpus, priority) = (resolved.needs.gpus, resolved.priority);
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

fn granted<'a, T: PartialEq + ToString + 'a>(
    field: &str,
    project: &Project,
    wanted: &[T],
    given: impl Iterator<Item = &'a T> + Clone,
    spell: fn(&T) -> String,
) -> Result<(), Invalid> {
    let is_refused = |name: &T| !given.clone().any(|it| it == name);
    let Some(index) = wanted.iter().position(is_refused) else { return Ok(()) };
    let names: Vec<_> = given.map(T::to_string).collect();
    let has = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    let name = spell(&wanted[index]);
    Err(Invalid::new(
        field,
        format!(
            "project {project} has not been given {name} (it has {has}); the operator adds it \
             under `projects.{project}.{field}`"
        ),
    ))
}
