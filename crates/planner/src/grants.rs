//! Holds a job to what the operator has allowed its project.

use stoker_common::api::Resolved;
use stoker_common::config::{Config, ProjectSettings, Rule};
use stoker_common::document::{Invalid, ensure};
use stoker_common::{EnvName, JobSpec, PoolName, Project};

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

/// Holds a job from GitLab to its rule, and fills in the priority and pool that the rule decides.
pub fn confine(config: &Config, rule: &Rule, mut spec: JobSpec) -> Result<JobSpec, Invalid> {
    let refuse = |field: &str, what: String, setting: &str| {
        let fix = format!("the operator sets `{setting}` in its rule under `gitlab.rules`");
        Err(Invalid::new(field, format!("this GitLab project and ref {what}; {fix}")))
    };
    if let Some(name) = spec.secrets.iter().find(|name| !rule.secrets.contains(name)) {
        return refuse("secrets", format!("may not use {}", name.as_a_secret_s()), "secrets");
    }
    let is_withheld = |name: &&_| rule.mounts.as_ref().is_some_and(|it| !it.contains(name));
    if let Some(name) = spec.mounts.iter().find(is_withheld) {
        return refuse("mounts", format!("may not use `{name}`"), "mounts");
    }
    spec.priority = spec.priority.or(rule.priority);
    let most = rule.max_priority.or(rule.priority).unwrap_or_default();
    if spec.priority.unwrap_or_default().0 > most.0 {
        return refuse("priority", format!("may have at most {most}"), "max_priority");
    }
    let (Some(allowed), routed) = (&rule.pools, route(config, &spec)?) else { return Ok(spec) };
    if allowed.contains(&routed.pool) {
        return Ok(spec);
    }
    let others = config.kinds.get(&routed.kind).filter(|_| spec.pool.is_none());
    let others = others.into_iter().flat_map(|it| &it.pools).filter(|it| allowed.contains(it));
    let mut moved = others.map(|pool| JobSpec { pool: Some(pool.to_string()), ..spec.clone() });
    moved.find(|spec| route(config, spec).is_ok()).map_or_else(
        || {
            let names: Vec<_> = allowed.iter().map(PoolName::as_str).collect();
            let what = format!("may use only {}, not {}", names.join(", "), routed.pool);
            refuse("pool", what, "pools")
        },
        Ok,
    )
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
