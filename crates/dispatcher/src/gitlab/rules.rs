//! What one of `gitlab.rules` lets a job ask for.

use stoker_common::config::{Config, Rule};
use stoker_common::document::Invalid;
use stoker_common::{JobSpec, listed};

/// Holds a job from GitLab to its rule, and fills in the priority and pool that the rule decides.
pub(crate) fn confine(config: &Config, rule: &Rule, mut spec: JobSpec) -> Result<JobSpec, Invalid> {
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
    let Some(allowed) = &rule.pools else { return Ok(spec) };
    let mut allowed = allowed.clone();
    allowed.retain(|pool| config.opens_pool(&rule.project, pool));
    stoker_planner::move_within(config, &allowed, spec)?.or_else(|pool| {
        refuse("pool", format!("may use only {}, not {pool}", listed(&allowed)), "pools")
    })
}
