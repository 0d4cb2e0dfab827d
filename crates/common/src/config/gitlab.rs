//! The GitLab that jobs come from, and what each of its projects may do.

use std::collections::BTreeMap;

use glob::{MatchOptions, Pattern};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_inline_default::serde_inline_default;

use super::check::check_url;
use super::{Config, SecretSource};
use crate::api::WarmRequest;
use crate::document::{Document, Invalid, ensure};
use crate::text::{is_made_of, listed, one_or_many, or_empty};
use crate::{Bytes, Duration, EnvName, KindName, MountName, PoolName, Priority, Project};

/// A GitLab instance.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gitlab {
    /// Where the dispatcher reaches it, such as `https://gitlab.example.com`.
    ///
    /// Its certificate must be in the system's store, or in both `SSL_CERT_FILE` and
    /// `GIT_SSL_CAINFO`.
    pub url: String,
    /// The address that it calls itself by, in ID tokens and links, if that is not `url`.
    pub external_url: Option<String>,
    /// The `aud` that an ID token must have. By default, `public_url`.
    pub audience: Option<String>,
    /// The runner of each kind that takes jobs from it.
    #[serde(default, deserialize_with = "or_empty")]
    pub runners: BTreeMap<KindName, Runner>,
    /// Which project a pipeline's jobs belong to, and what they may do. The first match decides.
    ///
    /// A job that no rule matches is refused. With no rules at all, a runner's jobs belong to
    /// `default`, at priority 0 or less, and ID tokens are refused.
    #[serde(default, deserialize_with = "or_empty")]
    pub rules: Vec<Rule>,
    /// Warms nodes for pipelines that GitLab reports.
    pub webhook: Option<Webhook>,
    /// An access token with `api`, with which to keep a comment on each merge request up to date.
    ///
    /// It is a project's or a group's, with the role Reporter, and jobs never see it. The comment
    /// has a section for each job's name. It covers any job that has metrics, in a merge request's
    /// pipeline or in that of its source branch. A cancelled job changes nothing, and an earlier
    /// job never overwrites a later one's section.
    ///
    /// If GitLab is down, the comment is tried for 30 minutes. A failure is in the dispatcher's
    /// log, and fails no job. A pipeline that runs in a fork gets no comment, and nor do the train
    /// component's jobs from a fork.
    pub comment_token: Option<SecretSource>,
    /// Other servers that submodules and LFS files may come from, such as `https://github.com`.
    ///
    /// They get no token. Any other server that is not this GitLab fails the checkout.
    #[serde(default, deserialize_with = "one_or_many")]
    pub submodule_urls: Vec<String>,
    /// The time between two requests for a job, unless GitLab holds them open.
    #[serde_inline_default(Duration::seconds(3))]
    pub poll_interval: Duration,
    /// The longest time between two reports on a job, and so before a cancel is noticed.
    #[serde_inline_default(Duration::seconds(10))]
    pub heartbeat: Duration,
    /// The most of a job's output that GitLab is sent. Keep it under GitLab's own limit.
    ///
    /// That limit fails a job. A longer log loses its middle there, and `stoker logs` has it all.
    #[serde_inline_default(Bytes(64 << 20))]
    pub max_log: Bytes,
}

/// A runner that has been made in GitLab.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Runner {
    /// Its authentication token, which starts with `glrt-`.
    ///
    /// It is read at each poll, so it can be rotated without a restart.
    pub token: SecretSource,
    /// How many more jobs it takes than can start.
    ///
    /// GitLab's clock starts when a job is taken, and a job cannot be given back. So the runner
    /// stops asking once this many of its jobs wait for room, and the rest stay pending in GitLab.
    /// A job whose node is booting does not count. Nor does one that waits for its project's quota
    /// or budget, or for a pool other than the kind's first, up to four times this many in all.
    #[serde_inline_default(2)]
    #[schemars(range(min = 1))]
    pub lookahead: u32,
    /// Whether a token that expires is exchanged for a new one in time, which ends the old one.
    ///
    /// That is done after three quarters of its life, as GitLab Runner does, and is tried every
    /// five minutes if it fails. Leave the old token where it is. The dispatcher keeps the new one
    /// encrypted in its store, and uses it for as long as the config has the original.
    ///
    /// GitLab gives a new token only once. It is lost if the dispatcher crashes in that instant, if
    /// the store is lost, or if an earlier backup is restored. `StokerGitlabUnreachable` then
    /// fires, and you must reset the token in GitLab and put it in the file.
    ///
    /// Set this to `false` if something else rotates the token, or if another runner shares it.
    /// Then, or when a renewal fails, `stoker doctor` and an alert warn during the token's last 30
    /// days.
    #[serde_inline_default(true)]
    pub renew: bool,
}

/// What the jobs of some GitLab projects and refs may do.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// GitLab projects, such as `ml/vision`, `ml/*`, or `ml/**` to take in subgroups.
    pub path: String,
    /// Only protected refs, or only the others. By default, both.
    pub protected: Option<bool>,
    /// The Stoker project that the jobs belong to.
    pub project: Project,
    /// The pools that they may run in. By default, any.
    pub pools: Option<Vec<PoolName>>,
    /// The priority of a job that names none. By default 0.
    pub priority: Option<Priority>,
    /// The highest that a job may name. By default, `priority`.
    pub max_priority: Option<Priority>,
    /// Those of the project's secrets that they may ask for. By default, none.
    #[serde(default, deserialize_with = "one_or_many")]
    pub secrets: Vec<EnvName>,
    /// Those of the project's mounts that they may ask for. By default, all.
    pub mounts: Option<Vec<MountName>>,
}

/// GitLab's pipeline webhook.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// The webhook's secret token.
    pub secret: SecretSource,
    /// An access token with `read_api`. A private project's job tags cannot be read without one.
    pub api_token: Option<SecretSource>,
    /// The jobs to warm nodes for.
    pub warm: Vec<Expected>,
}

/// Jobs that are worth a warm node. Give `tags` or `jobs`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    /// GitLab projects, as in a rule.
    pub path: String,
    /// Jobs with any of these tags.
    ///
    /// The event has no tags, so they are read from GitLab's API. `jobs` needs no such call.
    #[serde(default, deserialize_with = "one_or_many")]
    pub tags: Vec<String>,
    /// Jobs with any of these names, in which `*` stands for anything.
    #[serde(default, deserialize_with = "one_or_many")]
    pub jobs: Vec<String>,
    /// Their kind.
    pub kind: KindName,
    /// How long after a pipeline's start they come. By default, no time.
    pub r#in: Option<Duration>,
    /// How long from then the nodes are kept. By default 15 minutes.
    pub r#for: Option<Duration>,
    /// The most nodes for one pipeline. There is one for each such job. By default 1.
    pub nodes: Option<u32>,
}

impl Expected {
    /// Whether it is about the GitLab project at `path`.
    pub fn covers(&self, path: &str) -> bool {
        is_path(&self.path, path)
    }

    /// Whether it is about such a job.
    pub fn is_job(&self, name: &str, tags: &[String]) -> bool {
        let is_named = |glob: &String| {
            glob == name || Pattern::new(glob).is_ok_and(|pattern| pattern.matches(name))
        };
        self.jobs.iter().any(is_named) || self.tags.iter().any(|tag| tags.contains(tag))
    }

    /// The announcement of `count` such jobs.
    pub fn request(&self, count: u32) -> WarmRequest {
        let (kind, nodes) = (Some(self.kind.to_string()), Some(self.nodes.unwrap_or(1).min(count)));
        WarmRequest { kind, nodes, r#in: self.r#in, r#for: self.r#for, ..WarmRequest::default() }
    }
}

/// GitLab's paths are not case-sensitive.
fn is_path(glob: &str, path: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::default() };
    Pattern::new(&glob.to_lowercase())
        .is_ok_and(|pattern| pattern.matches_with(&path.to_lowercase(), options))
}

impl Gitlab {
    /// `url`, with no `/` at its end.
    pub fn base(&self) -> &str {
        self.url.trim_end_matches('/')
    }

    /// The same for the address that GitLab calls itself by.
    pub fn external(&self) -> &str {
        self.external_url.as_deref().unwrap_or(&self.url).trim_end_matches('/')
    }

    /// The first rule for a ref of the project at `path`.
    pub fn rule(&self, path: &str, is_protected: bool) -> Option<&Rule> {
        let is_for_ref = |rule: &&Rule| rule.protected.is_none_or(|it| it == is_protected);
        self.rules.iter().filter(is_for_ref).find(|rule| is_path(&rule.path, path))
    }

    pub(super) fn check(&self, config: &Config) -> Result<(), Invalid> {
        check_url("gitlab.url", &self.url)?;
        self.external_url.iter().try_for_each(|url| check_url("gitlab.external_url", url))?;
        self.submodule_urls.iter().try_for_each(|url| check_url("gitlab.submodule_urls", url))?;
        for (field, time) in [("poll_interval", self.poll_interval), ("heartbeat", self.heartbeat)]
        {
            let is_sound = (Duration::from_millis(100)..=Duration::minutes(5)).contains(&time);
            ensure(is_sound, &format!("gitlab.{field}"), "must be from `100ms` to `5m`")?;
        }
        ensure(self.max_log.0 >= 1 << 16, "gitlab.max_log", "is too small; the least is 64Ki")?;
        for (kind, runner) in &self.runners {
            let field = format!("gitlab.runners.{kind}");
            check_kind(config, &field, kind)?;
            let none = "would let no job in; make it at least 1";
            ensure(runner.lookahead > 0, &format!("{field}.lookahead"), none)?;
        }
        ensure(
            self.runners.is_empty()
                || !self.rules.is_empty()
                || config.admit_project(&Project::default()).is_ok(),
            "gitlab.rules",
            "is missing, so runners' jobs would belong to `default`, which `projects` lacks; \
             write it like `[{path: \"ml/**\", project: vision}]`",
        )?;
        for (index, rule) in self.rules.iter().enumerate() {
            let field = format!("gitlab.rules[{index}]");
            rule.check(config).map_err(|it| it.under(&field))?;
            let hides = |earlier: &Rule| {
                earlier.protected.is_none_or(|it| Some(it) == rule.protected)
                    && (earlier.path == rule.path
                        || (!rule.path.contains('*') && is_path(&earlier.path, &rule.path)))
            };
            let hidden = "would never apply, because the first match decides; move it up";
            ensure(!self.rules[..index].iter().any(hides), &field, hidden)?;
        }
        for (index, expected) in self.webhook.iter().flat_map(|it| &it.warm).enumerate() {
            let field = format!("gitlab.webhook.warm[{index}]");
            check_path(&expected.path).map_err(|it| it.under(&field))?;
            check_kind(config, &format!("{field}.kind"), &expected.kind)?;
            let is_aimed = expected.tags.is_empty() != expected.jobs.is_empty();
            ensure(is_aimed, &field, "give either `tags` or `jobs`")?;
            expected.request(u32::MAX).finish().map_err(|it| it.under(&field))?;
        }
        Ok(())
    }
}

impl Rule {
    fn check(&self, config: &Config) -> Result<(), Invalid> {
        let project = &self.project;
        check_path(&self.path)?;
        config.admit_project(project).map_err(|it| Invalid::new("project", it.message))?;
        let has_pools = self.pools.as_ref().is_none_or(|pools| !pools.is_empty());
        ensure(has_pools, "pools", "is empty; list some, or remove it to allow any")?;
        for pool in self.pools.iter().flatten() {
            let missing = format!("there is no pool `{pool}`; add it under `pools`");
            ensure(config.pools.contains_key(pool), "pools", missing)?;
        }
        let settings = config.project(project);
        for name in &self.secrets {
            let is_given = settings.is_some_and(|it| it.secrets.contains_key(name));
            let fix = format!("add {} under `projects.{project}.secrets`", name.as_a_secret_s());
            ensure(is_given, "secrets", fix)?;
        }
        for name in self.mounts.iter().flatten() {
            let fix = format!("add `{name}` under `projects.{project}.mounts`");
            ensure(settings.is_some_and(|it| it.mounts.contains(name)), "mounts", fix)?;
        }
        let usual = self.priority.unwrap_or_default().0;
        let limits = [self.max_priority, settings.and_then(|it| it.max_priority)];
        let is_allowed = limits.iter().flatten().all(|most| usual <= most.0);
        ensure(is_allowed, "priority", "is above the rule's or the project's `max_priority`")
    }
}

fn check_kind(config: &Config, field: &str, kind: &KindName) -> Result<(), Invalid> {
    let missing = format!("there is no kind `{kind}`; use one of {}", listed(config.kinds.keys()));
    ensure(config.kinds.contains_key(kind), field, missing)
}

fn check_path(path: &str) -> Result<(), Invalid> {
    let is_whole = path.contains('/') || path == "**";
    let is_trimmed = path.split('/').all(|part| !part.is_empty()) && !path.ends_with(".git");
    ensure(
        is_made_of(path, "_-./*") && is_whole && is_trimmed && Pattern::new(path).is_ok(),
        "path",
        "write it like `group/project`, `group/*`, or `group/**` to take in subgroups",
    )
}
