//! The small values of a job: variables' names, priorities and digests.

use std::str::FromStr;

use derive_more::Display;
use schemars::JsonSchema;

use super::MAX_TEXT;
use crate::protocol;
use crate::text::{is_made_of, written_as_text};

/// Text, which may be written without quotes.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["string", "number", "boolean"]))]
pub(crate) struct Scalar;

/// The name of an environment variable that a job may set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub struct EnvName(String);

impl EnvName {
    /// The name in quotes, unless it may be a secret's value that was pasted in its place.
    pub fn as_a_secret_s(&self) -> String {
        let is_plain = self.0.len() <= 40 && self.0 == self.0.to_uppercase();
        if is_plain { format!("`{self}`") } else { "one of these".to_owned() }
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for EnvName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if !is_made_of(name, "_") || name.starts_with(|c: char| c.is_ascii_digit()) {
            // The name is not repeated: `TOKEN=secret` is the usual way to get here.
            return Err("a variable's name takes letters, digits and `_`, and no digit first; \
                        write each as `NAME: value`"
                .into());
        }
        if name.len() > MAX_TEXT {
            return Err(format!("a variable's name is at most {MAX_TEXT} bytes"));
        }
        if name == "NVIDIA_VISIBLE_DEVICES" || name == "CUDA_VISIBLE_DEVICES" {
            return Err(format!(
                "{name} could reach another job's GPU, so Stoker sets it; use `gpus` instead"
            ));
        }
        if protocol::is_set_by_stoker(name) {
            return Err(format!("{name} is set by Stoker; choose another name"));
        }
        Ok(Self(name.to_owned()))
    }
}

written_as_text!(EnvName, {"type": "string", "pattern": "^[A-Za-z_][A-Za-z0-9_]*$"});

/// A place in the queue: -1000 to 1000, or `low` (-100), `normal` (0) or `high` (100).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display)]
pub struct Priority(pub i32);

impl FromStr for Priority {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "low" => Some(-100),
            "normal" => Some(0),
            "high" => Some(100),
            number => number.parse().ok().filter(|number| (-1000..=1000).contains(number)),
        }
        .map(Self)
        .ok_or_else(|| {
            format!("`{text}` is not a priority; write -1000 to 1000, `low`, `normal` or `high`")
        })
    }
}

written_as_text!(Priority, {"anyOf": [
    {"type": "integer", "minimum": -1000, "maximum": 1000},
    {"type": "string", "examples": ["low", "normal", "high"]},
]});

/// The SHA-256 of a workdir's archive, written `sha256:<hex>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display("sha256:{_0}")]
pub struct Digest(String);

impl Digest {
    /// Names a hash.
    pub fn of(hash: &[u8]) -> Self {
        Self(hash.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// The hash alone.
    pub fn hex(&self) -> &str {
        &self.0
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_hash = |hex: &&str| {
            hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let hex = text.strip_prefix("sha256:").filter(is_hash);
        hex.map(|hex| Self(hex.to_owned()))
            .ok_or_else(|| "not a digest; write `sha256:` and 64 lower-case hex digits".to_owned())
    }
}

written_as_text!(Digest, {"type": "string", "pattern": "^sha256:[0-9a-f]{64}$"});
