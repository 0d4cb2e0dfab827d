//! Turns GitLab's job into Stoker's: a spec for the planner, and a build for the worker. An error
//! is for the job's log, and names what its author wrote.

use std::fmt::Display;
use std::str::FromStr;

use stoker_common::config::{self, Config, Rule};
use stoker_common::document::{Document, Invalid, nearest};
use stoker_common::gitlab::{
    Archive, Artifact, Build, Cache, Dependency, GitlabJob, Step, Variable,
};
use stoker_common::{Command, Duration, Gate, JobSpec, Packages, printable, protocol, substitute};

use super::payload::{self, is_given};
use super::{AcceptedJob, checkout, logins};

const PREFIX: &str = "STOKER_";
/// The fields of a spec that variables set, each named like `STOKER_GPUS`.
const FIELDS: [&str; 15] = [
    "gpus",
    "gpu_memory",
    "cpus",
    "memory",
    "priority",
    "gates",
    "metrics",
    "pool",
    "secrets",
    "mounts",
    "stall_timeout",
    "queue_timeout",
    "group",
    "packages",
    "baseline",
];
/// A runner's job is one run, so these are for the train component.
const OF_SWEEPS: [&str; 6] = ["seeds", "matrix", "trials", "parallel", "rank", "stop_early"];
/// How the names of other variables of Stoker's go on, which a pipeline may have for its other jobs.
const FOR_OTHERS: [&str; 8] =
    ["url", "token", "data_dir", "log", "image", "input_", "result_", "metric_"];
/// They could reach another job's GPU.
const GPU_VARIABLES: [&str; 2] = ["NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
/// Linux passes no longer variable to a program.
const MAX_VARIABLE: usize = 127 * 1024;
const AFTER_SCRIPT_TIMEOUT: Duration = Duration::minutes(5);

/// A job that is ready to be submitted.
pub(super) struct Translation {
    pub(super) rule: Rule,
    pub(super) spec: JobSpec,
    pub(super) warnings: Vec<String>,
}

pub(super) fn translate(
    config: &Config,
    settings: &config::Gitlab,
    accepted: &AcceptedJob,
    origin: &GitlabJob,
) -> Result<Translation, String> {
    if let Some(field) = &accepted.flaw {
        return Err(format!("GitLab has sent `{field}` in a form that this Stoker does not know"));
    }
    // With no rules, whoever GitLab lets use the runner may.
    let anyone = settings.rules.is_empty().then(Rule::default);
    let rule = settings.rule(&origin.project, origin.protected).cloned().or(anyone);
    let rule = rule.ok_or_else(|| unmapped(origin))?;
    refuse_unsupported(accepted)?;
    checkout::CheckoutOptions::of(accepted)?;
    logins::all(accepted)?;
    let build = accepted.build(origin)?;
    let warnings = check_variables(accepted)?;

    let image = accepted.variables.expand(&accepted.payload.image.name);
    let spec = JobSpec {
        name: Some(printable(&accepted.payload.job_info.name, 60))
            .filter(|it| !it.trim().is_empty()),
        // A spec must have one. The worker runs the build instead.
        command: Command::Shell("false".to_owned()),
        kind: Some(accepted.kind.to_string()),
        image: (!accepted.payload.image.name.is_empty()).then_some(image),
        timeout: Some(accepted.timeout()),
        gpus: one(accepted, "STOKER_GPUS")?,
        gpu_memory: one(accepted, "STOKER_GPU_MEMORY")?,
        cpus: one(accepted, "STOKER_CPUS")?,
        memory: one(accepted, "STOKER_MEMORY")?,
        priority: one(accepted, "STOKER_PRIORITY")?,
        pool: one(accepted, "STOKER_POOL")?,
        group: one(accepted, "STOKER_GROUP")?,
        stall_timeout: one(accepted, "STOKER_STALL_TIMEOUT")?,
        queue_timeout: one(accepted, "STOKER_QUEUE_TIMEOUT")?,
        secrets: many(accepted, "STOKER_SECRETS")?,
        mounts: many(accepted, "STOKER_MOUNTS")?,
        gates: build.gates,
        metrics: one(accepted, "STOKER_METRICS")?,
        packages: packages(accepted),
        baseline: one(accepted, "STOKER_BASELINE")?,
        revision: Some(accepted.revision(origin)),
        ..JobSpec::default()
    };
    let spec = spec.finish().and_then(|spec| super::rules::confine(config, &rule, spec));
    Ok(Translation { spec: spec.map_err(in_gitlab_s_terms)?, rule, warnings })
}

/// A masked variable or one of Stoker's secrets is left for uv to fill in, and is then masked.
fn packages(accepted: &AcceptedJob) -> Option<Packages> {
    let find = |name: &str| accepted.variables.iter().filter(|it| it.key == name).last();
    let lines = substitute(&find("STOKER_PACKAGES")?.value, |name| match find(name) {
        Some(variable) if !variable.masked => Some(accepted.variables.text_of(variable)),
        _ => (!name.is_empty()).then(|| format!("${{{name}}}")),
    });
    (!lines.trim().is_empty()).then(|| Packages(vec![lines]))
}

pub(super) fn unmapped(GitlabJob { project, protected, .. }: &GitlabJob) -> String {
    let refs = if *protected { "protected" } else { "unprotected" };
    format!(
        "Stoker takes no jobs from {refs} refs of {project}; the operator can add a rule for them \
         under `gitlab.rules`"
    )
}

/// Advice that is in terms of a job's file, in those of a GitLab job.
pub(super) fn with_variables(advice: &str) -> String {
    FIELDS.iter().fold(advice.to_owned(), |advice, field| {
        let variable = format!("`{PREFIX}{}", field.to_uppercase());
        let [alone, set] =
            ['`', ':'].map(|end| (format!("`{field}{end}"), format!("{variable}{end}")));
        advice.replace(&alone.0, &alone.1).replace(&set.0, &set.1)
    })
}

/// Names the variable rather than the spec's field.
pub(super) fn in_gitlab_s_terms(invalid: Invalid) -> String {
    let field = invalid.field.as_deref().and_then(|field| field.split(['[', '.']).next());
    // A job can come to a pool without naming it.
    match field.filter(|&field| FIELDS.contains(&field) && field != "pool") {
        Some(field) => format!("{PREFIX}{}: {}", field.to_uppercase(), invalid.message),
        None => invalid.to_string(),
    }
}

fn refuse_unsupported(accepted: &AcceptedJob) -> Result<(), String> {
    let job = &accepted.payload;
    let has_release = job.steps.iter().any(|it| !["script", "after_script"].contains(&&*it.name));
    let elsewhere = "use another runner for this job, and the train component for its training";
    let in_the_script = "start them in `before_script`, or use the train component";
    let variable = |name| accepted.variables.get(name);
    let unsupported = [
        (is_given(&job.services), "services", in_the_script),
        (is_given(&job.secrets), "secrets", "use masked variables, or STOKER_SECRETS"),
        (is_given(&job.run), "run", "use `script`"),
        (is_given(&job.inputs), "inputs", "use `variables`"),
        (is_given(&job.hooks), "hooks", "move the commands to `before_script`"),
        (has_release, "release", elsewhere),
        (is_given(&job.image.entrypoint), "image:entrypoint", "move it to `before_script`"),
        (
            is_given(&job.image.executor_opts),
            "image:docker and image:kubernetes",
            "the operator sets a pod's user in the pool's `template`",
        ),
        (variable("GIT_CLONE_PATH").is_some(), "GIT_CLONE_PATH", "use $CI_PROJECT_DIR"),
        (
            variable("AFTER_SCRIPT_IGNORE_ERRORS").is_some_and(|it| it == "false"),
            "AFTER_SCRIPT_IGNORE_ERRORS",
            "move what must not fail to `script`",
        ),
    ];
    match unsupported.into_iter().find(|&(is_used, ..)| is_used) {
        Some((_, what, fix)) => Err(format!("{what}: is not supported by Stoker's runner; {fix}")),
        None => Ok(()),
    }
}

/// Gives the warnings.
fn check_variables(accepted: &AcceptedJob) -> Result<Vec<String>, String> {
    let mut warnings = Vec::from_iter(logins::warning(accepted));
    for variable @ Variable { key, .. } in accepted.variables.iter() {
        let text = accepted.variables.text_of(variable);
        if !variable.file && (text.len() > MAX_VARIABLE || text.contains('\0')) {
            let fix = "must be text of at most 127 KiB; make it a variable of type File";
            return Err(format!("{key}: {fix}"));
        }
        if GPU_VARIABLES.contains(&key.as_str()) {
            warnings.push(format!("{key} is ignored; the job sees just its STOKER_GPUS"));
        }
        let itself = [format!("${key}:"), format!(":${key}"), format!("${{{key}}}")];
        if !variable.raw && itself.iter().any(|it| variable.value.contains(it)) {
            warnings.push(format!(
                "{key} refers to itself, and not to the image's; export it in the script"
            ));
        }
        if key == "CI_DEBUG_TRACE" && text == "true" {
            warnings.push(format!("{key} is ignored; put `set -x` in the script"));
        }
        let Some(name) = key.strip_prefix(PREFIX).map(str::to_lowercase) else { continue };
        let is_known = FIELDS.contains(&name.as_str())
            || FOR_OTHERS.iter().any(|start| name.starts_with(start))
            || protocol::is_set_by_stoker(key);
        match nearest(&name, FIELDS) {
            _ if is_known => {}
            _ if OF_SWEEPS.contains(&name.as_str()) => {
                return Err(format!("{key}: a runner's job is one run; use the train component"));
            }
            _ if name == "nodes" => {
                return Err(format!("{key}: a runner's job is one machine's; use the train component"));
            }
            // A gate or a size that is silently not applied costs a whole run.
            Some(meant) => {
                let meant = meant.to_uppercase();
                return Err(format!("{key}: is not a setting; did you mean {PREFIX}{meant}?"));
            }
            None => warnings.push(format!("{key} is not a setting; the tag decides the kind, and `timeout` and `retry` the limits")),
        }
    }
    Ok(warnings)
}

pub(super) fn one<T: FromStr<Err: Display>>(
    accepted: &AcceptedJob,
    name: &str,
) -> Result<Option<T>, String> {
    accepted.variables.get(name).map(|text| parse(name, &text)).transpose()
}

/// Commas or new lines part them.
fn many<T: FromStr<Err: Display>>(accepted: &AcceptedJob, name: &str) -> Result<Vec<T>, String> {
    let text = accepted.variables.get(name).unwrap_or_default();
    let items = text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| parse(name, item)).collect()
}

fn parse<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|problem| format!("{name}: {problem}"))
}

impl AcceptedJob {
    /// What its worker is to do.
    pub(crate) fn build(&self, origin: &GitlabJob) -> Result<Build, String> {
        let (job, is_a_folder) = (&self.payload, |part: &str| !["", ".", ".."].contains(&part));
        if !origin.project.split('/').all(is_a_folder) {
            return Err("GitLab has not said which project the job is from".to_owned());
        }
        let step = |name: &str, variable, usual: Duration| -> Result<Option<Step>, String> {
            let timeout = one(self, variable)?.filter(|&it| it > Duration::ZERO).unwrap_or(usual);
            let step = job.steps.iter().find(|step| step.name == name);
            Ok(step.map(|step| Step { lines: step.script.clone(), timeout }))
        };
        let is_passed = |Variable { key, .. }: &&Variable| {
            let is_a_name = key.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
            let is_stoker_s = protocol::is_set_by_stoker(key) || GPU_VARIABLES.contains(&&**key);
            is_a_name && is_a_folder(key) && !is_stoker_s
        };
        let artifact = |it: &payload::Artifact| Artifact {
            r#type: printable(it.r#type(), 40),
            format: it.artifact_format,
            files: Archive {
                paths: it.paths.clone(),
                exclude: it.exclude.clone(),
                untracked: it.untracked,
                when: it.when,
            },
        };
        let caches = job.cache.iter().filter(|it| it.untracked || !it.paths.is_empty());
        let dependencies =
            job.dependencies.iter().filter(|it| is_given(&it.artifacts_file["filename"]));
        Ok(Build {
            path: origin.project.clone(),
            has_sources: checkout::CheckoutOptions::of(self)?.is_some(),
            variables: self.variables.iter().filter(is_passed).cloned().collect(),
            masked: self.secrets(),
            token_prefixes: job.features.token_mask_prefixes.clone(),
            caches: caches.map(|it| self.cache(it)).collect::<Result<_, _>>()?,
            dependencies: dependencies
                .map(|it| Dependency { id: it.id, name: it.name.clone() })
                .collect(),
            script: step("script", "RUNNER_SCRIPT_TIMEOUT", self.timeout())?
                .ok_or("script: is missing")?,
            after_script: step(
                "after_script",
                "RUNNER_AFTER_SCRIPT_TIMEOUT",
                AFTER_SCRIPT_TIMEOUT,
            )?,
            artifacts: job.artifacts.iter().map(artifact).collect(),
            baseline_gates: Vec::new(),
            gates: Gate::list(&self.variables.get("STOKER_GATES").unwrap_or_default())
                .map_err(|problem| format!("STOKER_GATES: {problem}"))?,
        })
    }

    fn cache(&self, cache: &payload::Cache) -> Result<Cache, String> {
        let (pull, push) = match self.variables.expand(&cache.policy).as_str() {
            "" | "pull-push" => (true, true),
            "pull" => (true, false),
            "push" => (false, true),
            _ => return Err("cache:policy: write `pull`, `push` or `pull-push`".to_owned()),
        };
        let mut keys = [std::slice::from_ref(&cache.key), &cache.fallback_keys].concat();
        keys.extend(self.variables.get("CACHE_FALLBACK_KEY"));
        let (paths, untracked, when) = (cache.paths.clone(), cache.untracked, cache.when);
        let push = push.then(|| Archive { paths, untracked, when, exclude: Vec::new() });
        Ok(Cache { keys, pull, push })
    }
}
