//! What `stoker exec`, `cp` and `stack` say to a job's worker, and what it says back.
//!
//! A session is two streams of JSON, with a message on each line, which the dispatcher passes on
//! unread. An empty line only shows that the other end is still there.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Command;
use crate::text::shown_as_serialized;

/// The response header that gives a session's id.
pub const SESSION_HEADER: &str = "stoker-session";
/// How often each end of a session shows that it is there.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// A session is over when an end has been silent for this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The most bytes of data that one message carries.
pub const MAX_DATA: usize = 64 * 1024;

/// A way of looking inside a running job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tool {
    /// Running a command or a shell in it.
    Exec,
    /// Fetching its files.
    Cp,
    /// Reading where its Python processes are.
    Stack,
}

shown_as_serialized!(Tool);

/// What a session is for.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// To run a command.
    Exec(Exec),
    /// To send a tar of this file or folder, whose own name in it is `file`.
    Cp(String),
    /// To say where each Python process is.
    Stack,
}

impl Task {
    /// The tool that asks for it.
    pub fn tool(&self) -> Tool {
        match self {
            Self::Exec(_) => Tool::Exec,
            Self::Cp(_) => Tool::Cp,
            Self::Stack => Tool::Stack,
        }
    }
}

/// A command to run in a job.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// By default, a shell.
    pub command: Option<Command>,
    /// The terminal that it is to have, if any.
    pub terminal: Option<Terminal>,
}

/// The user's terminal.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Terminal {
    /// Its `TERM`.
    pub name: String,
    /// Its rows and columns.
    pub size: (u16, u16),
}

/// The first message to the worker.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// What the worker sends its output under.
    pub id: String,
    /// What it is to do.
    pub task: Task,
}

/// Each later message to the worker.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// For the command to read.
    Stdin(Data),
    /// There is no more of that.
    End,
    /// The terminal now has these rows and columns.
    Resize((u16, u16)),
}

/// A message from the worker.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    /// The result, or all that a terminal shows.
    Stdout(Data),
    /// Talk.
    Stderr(Data),
    /// The task has ended with this exit code, and so has the session.
    Exit(u8),
}

/// Bytes, which are sent as base64.
pub struct Data(pub Vec<u8>);

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        BASE64_STANDARD.decode(text).map(Self).map_err(serde::de::Error::custom)
    }
}

/// A message as it is sent.
pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}
