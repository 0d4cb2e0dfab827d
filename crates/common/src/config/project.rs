//! What a project is given and is limited to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, SecretSource};
use crate::document::{Invalid, ensure};
use crate::text::{count, one_or_many, or_empty};
use crate::{EnvName, MountName, PoolName, Priority};

/// A Kubernetes volume without its name, such as `{persistentVolumeClaim: {claimName: data}}`.
pub type Volume = serde_json::Map<String, serde_json::Value>;

/// A project's grants and limits.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectSettings {
    /// The secrets that its jobs may ask for, each by the name of the variable that it becomes.
    ///
    /// Each is read when an attempt starts, without the space around it, so a rotated file needs no
    /// restart. It goes from the dispatcher to the worker, and is in no pod spec, record or store.
    #[serde(deserialize_with = "or_empty")]
    pub secrets: BTreeMap<EnvName, SecretSource>,
    /// The `mounts` that its jobs may ask for.
    #[serde(deserialize_with = "one_or_many")]
    pub mounts: Vec<MountName>,
    /// The most GPUs that its jobs hold at once, over all pools.
    ///
    /// Further jobs wait as `gpu_quota`, and buy no node. After the pool's `hold_after`, smaller
    /// ones no longer pass a large one.
    #[serde(deserialize_with = "count")]
    pub max_gpus: Option<u32>,
    /// What it may spend in a calendar month, in UTC.
    ///
    /// Once that is spent, new jobs are refused and queued ones wait as `over_budget`. Running jobs
    /// finish, so it can be overshot by what they still cost.
    pub monthly_budget: Option<f64>,
    /// The highest `priority` that its jobs may have.
    pub max_priority: Option<Priority>,
    /// The most jobs that it may have queued. By default, `limits.max_queued`.
    #[serde(deserialize_with = "count")]
    pub max_queued: Option<u32>,
    /// The only pools that its jobs may run in. By default, any.
    ///
    /// A job goes to the first of its kind's pools that is listed, and falls back to no other. This
    /// list and `images` also hold announcements. They are checked at submission, and leave queued
    /// jobs as they are.
    pub pools: Option<Vec<PoolName>>,
    /// The only images that its jobs may name, besides their kinds' own. One with no tag stands for
    /// all its tags, and one may end in `*`. By default, any.
    ///
    /// The `*` must follow a `/`. Images are compared as they are written, and `[]` allows only the
    /// kinds' own.
    pub images: Option<Vec<String>>,
    /// A webhook that is told when its jobs end, and when its budget is nearly spent.
    pub notify: Option<Notify>,
}

/// A project's webhook.
///
/// It is told once of each job or whole sweep that ends. It is told once a month when 80% of
/// `monthly_budget` is spent, and again if that is changed. A message has a link if the config has
/// `public_url` and `link_lifetime`, and whoever reads it can then see the job.
///
/// A plain delivery is JSON. Its `type` is `job.ended`, `sweep.ended` or `budget.nearly_spent`, and
/// it has a `timestamp`, a `text`, a `link` and `data`. For a job, `data` has the record's `id`,
/// `name`, `project`, `state`, `reason`, `message`, `hint`, `gates` and `cost`. A sweep has its
/// whole cost, and the rest from the job that decides it. For a budget, `data` has `project`,
/// `spent`, `monthly_budget` and `currency`.
///
/// Notices are stored, and sent in order. One that gets no 2xx answer in 30 seconds is tried again
/// until it is a day old, after a pause that doubles from a second to five minutes. One that gets
/// 400, 413 or 422 is dropped, and the dispatcher's log says so. Redirects are not followed. A
/// notice can arrive twice, with the same `webhook-id`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    /// Its address, which is given as a secret because it often is one.
    pub url: SecretSource,
    /// What it is sent.
    #[serde(default)]
    pub format: NotifyFormat,
    /// The key that deliveries are signed with: `whsec_`, and then base64. Slack needs none.
    ///
    /// Deliveries are signed as Standard Webhooks are, so that project's libraries can verify them.
    /// Make a key with `echo whsec_$(openssl rand -base64 32)`.
    pub secret: Option<SecretSource>,
}

/// The body of a delivery to a webhook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NotifyFormat {
    /// Stoker's own JSON.
    #[default]
    Plain,
    /// A message for one of Slack's incoming webhooks.
    Slack,
}

impl ProjectSettings {
    /// Whether `images` has room for this one.
    pub fn allows_image(&self, image: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => image.starts_with(start),
            // What follows `:` would be a port, and another image's name, if it had a `/`.
            None => image.strip_prefix(pattern).is_some_and(|rest| {
                rest.is_empty() || (rest.starts_with([':', '@']) && !rest.contains('/'))
            }),
        };
        self.images.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
    }

    fn check(&self, config: &Config) -> Result<(), Invalid> {
        let is_an_amount = self.monthly_budget.is_none_or(|it| it.is_finite() && it >= 0.0);
        ensure(is_an_amount, "monthly_budget", "must be a number, zero or more")?;
        let is_signed = |it: &Notify| it.secret.is_some() || it.format == NotifyFormat::Slack;
        let fix = "is needed to sign deliveries; for Slack, set `format: slack` instead";
        ensure(self.notify.as_ref().is_none_or(is_signed), "notify.secret", fix)?;
        for pool in self.pools.iter().flatten() {
            let missing = format!("there is no pool `{pool}`; add it under `pools`");
            ensure(config.pools.contains_key(pool), "pools", missing)?;
        }
        for pattern in self.images.iter().flatten() {
            // `registry.example.com*` would take in registry.example.com.elsewhere.org.
            let is_sound = match pattern.split_once('*') {
                Some((start, rest)) => rest.is_empty() && start.contains('/'),
                None => !pattern.is_empty(),
            };
            let fix = "write each like `registry.example.com/train`, `registry.example.com/train:1` \
                       or `registry.example.com/team/*`";
            ensure(is_sound, "images", fix)?;
        }
        let mut paths = BTreeSet::new();
        for wanted in &self.mounts {
            let missing = format!("there is no mount `{wanted}`; add it under `mounts`");
            let mount = config.mounts.get(wanted).ok_or_else(|| Invalid::new("mounts", missing))?;
            let clash = format!("has two mounts at {}; give each its own `path`", mount.path);
            ensure(paths.insert(mount.path.trim_end_matches('/')), "mounts", clash)?;
        }
        Ok(())
    }
}

/// A volume that jobs can ask for by name.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// Where a job finds it.
    pub path: String,
    /// What is mounted there in a pod.
    ///
    /// It is any Kubernetes volume source.
    pub volume: Option<Volume>,
    /// Whether a job in a container may write to it.
    #[serde(default)]
    pub writable: bool,
    /// Where it is on a machine that is not in Kubernetes, if not at `path`.
    ///
    /// Nothing is mounted there, so the folder must exist.
    pub local: Option<PathBuf>,
}

impl Mount {
    /// Where it is on a machine that is not in Kubernetes.
    pub fn on_host(&self) -> PathBuf {
        self.local.clone().unwrap_or_else(|| self.path.clone().into())
    }
}

pub(super) fn check(config: &Config) -> Result<(), Invalid> {
    for (name, mount) in &config.mounts {
        let path = mount.path.trim_end_matches('/');
        ensure(
            path.starts_with('/') && !path.starts_with("/.stoker") && path != "/dev/shm",
            &format!("mounts.{name}.path"),
            "must be an absolute path of its own, like `/data/imagenet`",
        )?;
    }
    let projects = config.projects.iter().flatten();
    for (name, project) in projects.filter_map(|(name, project)| Some((name, project.as_ref()?))) {
        project.check(config).map_err(|it| it.under(format!("projects.{name}")))?;
    }
    Ok(())
}
