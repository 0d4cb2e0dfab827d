//! Tokens that the admin gives out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::{Document, Invalid, ensure};
use crate::text::shown_as_serialized;
use crate::{Duration, Project, Timestamp, TokenName};

/// What a token allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Submits, reads, cancels and retries one project's jobs, and looks inside them.
    #[default]
    Member,
    /// Reads one project's jobs, or with no project everyone's.
    ReadOnly,
    /// Does anything.
    Admin,
}

shown_as_serialized!(Role);

/// The body of `POST /v1/tokens`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// Who or what it is for.
    pub name: TokenName,
    /// By default, `member`.
    #[serde(default)]
    pub role: Role,
    /// The one project that it is good for.
    pub project: Option<Project>,
    /// How long it works. By default, until it is revoked.
    pub lifetime: Option<Duration>,
}

impl Document for TokenRequest {
    const NOUN: &'static str = "request";
    const HINTS: &'static [(&'static str, &'static str)] =
        &[("", r#"send `{"name": "ci", "project": "vision"}`"#)];

    fn finish(self) -> Result<Self, Invalid> {
        let has_project = self.project.is_some();
        let whose = "a member's token is for one project; name it";
        ensure(has_project || self.role != Role::Member, "project", whose)?;
        let all = "an admin's token is for every project; name none";
        ensure(!has_project || self.role != Role::Admin, "project", all)?;
        ensure(self.lifetime != Some(Duration::ZERO), "lifetime", "must be more than zero")?;
        Ok(self)
    }
}

/// A token, without its secret. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// Who or what it is for.
    pub name: TokenName,
    /// What it allows.
    pub role: Role,
    /// The one project that it is good for. Null for all.
    pub project: Option<Project>,
    /// When it was made.
    pub created_at: Timestamp,
    /// Who made it.
    pub created_by: String,
    /// When it stops working.
    pub expires_at: Option<Timestamp>,
    /// It comes from a backup and may have been revoked since, so it is refused until it is resumed.
    #[serde(default)]
    pub suspended: bool,
}

/// A token that has just been made.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    /// How it is listed.
    #[serde(flatten)]
    pub token: Token,
    /// What to send as the bearer token. It is never shown again.
    pub secret: String,
}

/// Every token that has not been revoked.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    /// In order of name.
    pub tokens: Vec<Token>,
}
