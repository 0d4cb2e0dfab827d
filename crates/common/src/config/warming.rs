//! Getting nodes ready before their jobs come: windows, refreshes, hooks and checks.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_inline_default::serde_inline_default;

use crate::Duration;

/// A time at which a pool is to have nodes ready, with its images on them.
///
/// The nodes are asked for ahead of time, by the slowest of the pool's last ten boots and pulls and
/// a quarter more, or by 10 minutes until one has been timed.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// When it opens, in crontab's five fields.
    ///
    /// As in crontab and GitLab, Sunday is 0 or 7, and a day matches if either its date or its
    /// weekday does. When the clocks change, a set time that is skipped fires once as they jump,
    /// and one that is repeated fires the first time only.
    pub cron: String,
    /// The time zone of `cron`, such as `Europe/Amsterdam`. By default UTC.
    #[serde_inline_default("UTC".into())]
    pub timezone: String,
    /// How long it stays open.
    pub r#for: Duration,
    /// The least nodes that the pool has meanwhile, busy ones included.
    #[serde_inline_default(1)]
    pub nodes: u32,
}

/// A time at which a pool's tags are looked up again, and those that have moved are pulled.
///
/// Each window does that too, and so does a job that finds a tag moved. A refresh buys no node.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    /// When, in crontab's five fields.
    pub cron: String,
    /// The time zone of `cron`. By default UTC.
    #[serde_inline_default("UTC".into())]
    pub timezone: String,
}

/// How a pool's nodes pull images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pulls {
    /// One at a time, in order of asking, as a kubelet does by default.
    #[default]
    Serial,
    /// Several at once, so that no pull waits for another.
    Parallel,
}

/// A container that runs on a node before the node takes jobs. It must exit with 0.
///
/// It runs with no shell and no expansion, and has `STOKER_NODE` and `STOKER_POOL`. Only `check`
/// sees a GPU. Its image is not looked up beforehand, so a missing one shows as the first node's
/// failure.
///
/// In a static pool it runs once on each node that Stoker has not seen before. A node that is in
/// several pools gets the hooks of the one that bought it, or else of the first by name.
#[serde_inline_default]
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    /// The image to run.
    pub image: String,
    /// The program, with any arguments. By default, the image's entry point.
    #[serde(default)]
    pub command: Vec<String>,
    /// More arguments.
    #[serde(default)]
    pub args: Vec<String>,
    /// How long it may take, pulling its image included.
    #[serde_inline_default(Duration::minutes(10))]
    pub timeout: Duration,
    /// A pod template to use instead of the pool's. Its container is named `job`, and may set its
    /// own resources.
    ///
    /// It can grant privileges that jobs do not get, or more than 2Gi of memory.
    pub template: Option<serde_json::Map<String, serde_json::Value>>,
}

/// How the dispatcher looks tags up in one registry.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// The user to sign in as.
    pub user: Option<String>,
    /// That user's password or token.
    pub password: Option<super::SecretSource>,
    /// Whether it speaks HTTP rather than HTTPS.
    pub plain_http: bool,
    /// Whether to ask it at all. If not, its images run by tag.
    ///
    /// A job then gets whatever its node has under the tag, until a `refresh` pulls it again.
    pub resolve: bool,
}

impl Default for Registry {
    fn default() -> Self {
        Self { user: None, password: None, plain_http: false, resolve: true }
    }
}
