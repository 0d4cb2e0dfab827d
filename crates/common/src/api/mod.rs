//! The bodies of the HTTP API and of NATS messages, other than a job's spec and record.

mod comparison;
mod cost;
mod estimate;
mod pools;
mod report;
mod search;
mod setting;
mod sweep;
mod tokens;
mod warm;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use comparison::{Change, Comparison, Leader, Leaderboard, Reference, Side, Subject};
pub use cost::{Allowance, Costs, DIMENSIONS, Spend, Spending};
pub use estimate::{Estimate, Preview};
pub use pools::{Control, NodeFailure, NodeState, NodeStatus, PausedBy, PoolStatus, Pools};
pub use search::{Row, Rows, SweepSummary};
pub use setting::{Savings, Setting, Standing};
pub use sweep::{Found, Sweep};
pub use tokens::{NewToken, Role, Token, TokenRequest, Tokens};
pub use warm::{Firing, Firings, Scheduled, Source, WarmRequest};

use crate::document::{Document, Invalid, ensure};
use crate::{
    Job, JobId, KindName, Limits, Needs, PoolName, Progress, Project, Resources, Route, Timestamp,
};

/// The request header that makes a submission safe to repeat without giving the job a `key`.
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";

/// The response header that gives the size of the largest workdir, in bytes.
pub const MAX_WORKDIR_HEADER: &str = "stoker-max-workdir";

/// The response header that says how many bytes of a log have been skipped.
pub const LOG_OFFSET_HEADER: &str = "stoker-offset";

/// The header that is there when the bytes before [`LOG_OFFSET_HEADER`] were lost, and not left out.
pub const LOG_LOST_HEADER: &str = "stoker-lost";

/// What stands in a log for bytes that were lost, or that `storage.max_log` has taken out of it.
pub fn log_gap_note(bytes: u64, are_lost: bool) -> String {
    let why = match are_lost {
        true => "lost here, because they could not be stored",
        false => "left out here, because the log is over `storage.max_log`",
    };
    format!("\nstoker: {bytes} bytes are {why}\n")
}

/// The Python environments that have been built.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Environments {
    /// The one that was used last is first.
    pub environments: Vec<crate::environment::Built>,
}

/// Jobs that were submitted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    /// The job, or each job of a sweep. Of several, those of each in turn.
    pub jobs: Vec<Job>,
    /// Opens that job or sweep, or the first of several. Null if the config has turned links off.
    pub link: Option<Link>,
    /// Those that open the rest, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_links: Vec<Link>,
}

/// An address of the web page that needs no other token, and can change nothing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    /// Without `public_url`, only what follows the dispatcher's address.
    pub url: String,
    /// When it stops working.
    pub expires_at: Timestamp,
}

/// One page of jobs, newest first.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobPage {
    /// The jobs on this page.
    pub jobs: Vec<Job>,
    /// Pass this as `cursor` for the next page. Null on the last.
    pub next: Option<String>,
}

/// A job with its defaults filled in and its route chosen, before it is submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    /// The name it was given, or else its model or kind.
    pub name: String,
    /// Its model, in lower case.
    pub model: Option<String>,
    /// The kind it is routed as.
    pub kind: KindName,
    /// The pool it would run in.
    pub pool: PoolName,
    /// The image it would run in.
    pub image: Option<String>,
    /// Why it goes to that pool.
    pub route: Route,
    /// What it asks for.
    #[serde(flatten)]
    pub needs: Needs,
    /// What it would hold on a node of the size that the config declares.
    pub resources: Resources,
    /// Higher goes first.
    pub priority: i32,
    /// How long and how often it may try.
    #[serde(flatten)]
    pub limits: Limits,
}

/// A job, and what stands between it and a node.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    /// The job now.
    pub job: Job,
    /// Its place in its pool's queue, from 1, while it is in that queue.
    pub position: Option<usize>,
    /// When it is likely to start and to end, and what it will cost, while it is unfinished.
    pub estimate: Option<Estimate>,
    /// What each of the pool's nodes means for it, while it is queued.
    pub nodes: Vec<NodeVerdict>,
    /// How long it has been silent, while it runs.
    pub silence: Option<Silence>,
}

/// How long a running job has been silent, and when it would be stopped.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Silence {
    /// When it last wrote anything, on any of its nodes.
    pub since: Timestamp,
    /// When it is stopped as stalled if it stays as it is. Null while it is busy.
    pub stalls_at: Option<Timestamp>,
    /// When its `timeout` is up.
    pub times_out_at: Timestamp,
}

/// Why a job is not on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeVerdict {
    /// The node's name.
    pub node: String,
    /// The reason in words.
    pub message: String,
}

/// A running job's latest progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProgressUpdate {
    /// The job's id.
    pub id: JobId,
    /// Its project.
    pub project: Project,
    /// Its sweep, if it is part of one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<JobId>,
    /// The attempt's number.
    pub attempt: u32,
    /// All that the attempt has reported.
    #[serde(flatten)]
    pub progress: Progress,
}

/// An error, as an RFC 9457 problem document.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// Always `about:blank`: `code` tells problems apart.
    pub r#type: String,
    /// The status in words.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// What happened.
    #[serde(flatten)]
    pub refusal: Refusal,
}

/// Why a request or message was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    /// The kind of refusal.
    pub code: RefusalCode,
    /// What is wrong and what to do.
    pub detail: String,
    /// The field at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// The line at fault, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
}

/// A kind of refusal. Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefusalCode {
    /// 400: The job or request has a mistake.
    Invalid,
    /// 413: The body is over the limit.
    TooLarge,
    /// 401: The token is missing or wrong.
    Unauthorized,
    /// 403: The token is good, and does not allow this.
    Forbidden,
    /// 404: There is no such job, pool, node or route.
    NotFound,
    /// 405: The route does not take that method.
    MethodNotAllowed,
    /// 409: The key belongs to a different job, or the job's state does not allow this.
    Conflict,
    /// 402: The project has spent its `monthly_budget`.
    OverBudget,
    /// 429: The project has its `max_queued` jobs waiting.
    QueueFull,
    /// 429: The token is over `limits.requests_per_second`; try again.
    RateLimited,
    /// 410: The worker's attempt is over, or what was asked for is past its retention.
    Gone,
    /// 507: Storage failed.
    Storage,
    /// 503: The dispatcher cannot do this now; try again.
    Unavailable,
    /// A kind from a later release.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl RefusalCode {
    /// Attaches the sentence that a person reads.
    pub fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { code: self, detail: detail.into(), field: None, line: None }
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self {
            code: RefusalCode::Invalid,
            detail: invalid.to_string(),
            field: invalid.field,
            line: invalid.line,
        }
    }
}

/// The message on `stoker.rejected.<project>`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rejection {
    /// The subject that the refused message was sent to.
    pub subject: String,
    /// Its sequence number, as JetStream's acknowledgement gave it to the sender.
    pub sequence: u64,
    /// Its `key`, if that could be read.
    pub key: Option<String>,
    /// Its `name`, if that could be read.
    pub name: Option<String>,
    /// The cause.
    #[serde(flatten)]
    pub refusal: Refusal,
}

/// The message on `stoker.cancel.<project>`: one of `id` and `key`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CancelRequest {
    /// The job's or the sweep's id.
    pub id: Option<JobId>,
    /// The job's key.
    pub key: Option<String>,
}

impl Document for CancelRequest {
    const NOUN: &'static str = "message";
    const HINTS: &'static [(&'static str, &'static str)] =
        &[("", r#"send `{"id": "..."}` or `{"key": "..."}`"#)];

    fn finish(self) -> Result<Self, Invalid> {
        ensure(self.id.is_some() != self.key.is_some(), "id", "give either `id` or `key`")?;
        Ok(self)
    }
}
