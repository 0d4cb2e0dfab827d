//! The commit that a job runs, which decides whether its result joins a baseline.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::check_text;
use crate::document::Invalid;

/// Where a job's code is from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    /// The commit's id.
    pub commit: String,
    /// The branch. Null for a tag or a detached head.
    pub branch: Option<String>,
    /// Whether the workdir was just as that commit has it.
    #[serde(default)]
    pub clean: bool,
    /// Whether it is from a merge request's pipeline.
    #[serde(default)]
    pub merge_request: bool,
    /// The repository's default branch, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_branch: Option<String>,
}

impl Revision {
    /// The branch whose baseline a successful run of it joins.
    pub fn joins(&self) -> Option<&str> {
        self.branch.as_deref().filter(|_| self.clean && !self.merge_request)
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        check_text("revision.commit", &self.commit)?;
        self.branch.iter().try_for_each(|it| check_text("revision.branch", it))?;
        self.default_branch.iter().try_for_each(|it| check_text("revision.default_branch", it))
    }
}

impl fmt::Display for Revision {
    /// Such as `1a2b3c4d on main, with changes`.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.8}", self.commit)?;
        self.branch.iter().try_for_each(|branch| write!(f, " on {branch}"))?;
        f.write_str(if self.merge_request { ", in a merge request" } else { "" })?;
        f.write_str(if self.clean { "" } else { ", with changes" })
    }
}

pub(crate) fn baseline_branch<'a>(
    named: Option<&'a str>,
    revision: Option<&'a Revision>,
) -> &'a str {
    named.or_else(|| revision?.default_branch.as_deref()).unwrap_or("main")
}
