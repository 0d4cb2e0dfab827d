//! What is said about a GitLab job: in a Stoker job's record, and to the worker that runs it.

mod build;
mod variables;

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use build::{Archive, Artifact, Build, Cache, Dependency, Format, Parting, Step, When};
pub use variables::{Variable, Variables};

use crate::Timestamp;

/// The GitLab job that a Stoker job comes from. GitLab vouches for all of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GitlabJob {
    /// How it came.
    pub via: Via,
    /// The GitLab project's path.
    pub project: String,
    /// That project's id.
    pub project_id: u64,
    /// The branch or tag.
    pub r#ref: String,
    /// Whether that is protected.
    pub protected: bool,
    /// The commit.
    pub commit: String,
    /// The pipeline's id. Null if GitLab did not say.
    pub pipeline: Option<u64>,
    /// The job's id in GitLab.
    pub job: u64,
    /// Its page.
    pub url: String,
}

/// How a job came from GitLab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// Stoker took it, as a runner.
    Runner,
    /// A job on another runner submitted it, with its ID token.
    IdToken,
}

impl GitlabJob {
    /// Whether this one may see and cancel a job from `other`.
    pub fn commands(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|it| it.project_id == self.project_id && self.protected >= it.protected)
    }

    /// How the ids of a pipeline's announcements start.
    pub fn announcement_prefix(pipeline: u64) -> String {
        format!("pipeline-{pipeline}-")
    }

    /// What `stoker ps --label` finds it by.
    pub fn labels(&self) -> impl Iterator<Item = (String, String)> {
        let labels = [
            ("project", Some(self.project.clone())),
            ("ref", Some(self.r#ref.clone())),
            ("commit", Some(self.commit.clone())),
            ("pipeline", self.pipeline.map(|id| id.to_string())),
            ("job", Some(self.job.to_string())),
        ];
        labels.into_iter().filter_map(|(name, value)| Some((format!("gitlab.{name}"), value?)))
    }
}

/// The line that opens a section of a GitLab job's log.
pub fn section_start(name: &str, title: impl Display, is_folded: bool, at: Timestamp) -> String {
    let (at, option) = (at.millis() / 1000, if is_folded { "[collapsed=true]" } else { "" });
    format!("\x1b[0Ksection_start:{at}:{name}{option}\r\x1b[0K\x1b[36;1m{title}\x1b[0m\n")
}

/// The line that closes it.
pub fn section_end(name: &str, at: Timestamp) -> String {
    format!("\x1b[0Ksection_end:{}:{name}\r\x1b[0K\n", at.millis() / 1000)
}
