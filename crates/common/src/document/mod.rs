//! Reads job and config files, as YAML or JSON, the way people save them.
//!
//! Every mistake becomes an [`Invalid`] that names the line and field. None repeats a value from
//! `env` or `command`, because errors are published and logged.

mod encoding;
mod explain;
mod limits;
mod lines;
mod parts;

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use encoding::decode;
pub use explain::nearest;
pub use parts::{Part, split};

/// The largest job or config that is read. It is also NATS's default limit for a message.
pub const MAX_SIZE: usize = 1 << 20;

/// A kind of file that Stoker reads.
pub trait Document: DeserializeOwned {
    /// What messages call it.
    const NOUN: &'static str;
    /// What to write for a field that is missing, unknown or of the wrong shape, by the field's own
    /// name. The empty name is the whole document.
    const HINTS: &'static [(&'static str, &'static str)];

    /// Normalises the value and checks the rules that span fields.
    fn finish(self) -> Result<Self, Invalid>;
}

/// Reads and checks a document.
pub fn read<T: Document>(source: &[u8]) -> Result<T, Invalid> {
    parse::<T>(source)?.finish().map_err(|invalid| invalid.located_in(source))
}

/// Reads a document that the caller will change, and then [finish](Document::finish).
pub fn parse<T: Document>(source: &[u8]) -> Result<T, Invalid> {
    check_size::<T>(source)?;
    let text = encoding::decode(source)?;
    limits::check_copies(&text, T::NOUN)?;
    let mut track = serde_path_to_error::Track::new();
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(&text, options(), |yaml| {
        T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
    });
    parsed.map_err(|error| explain::explain::<T>(&error, &track.path(), &text))
}

fn check_size<T: Document>(source: &[u8]) -> Result<(), Invalid> {
    let message = || format!("the {} is larger than 1 MiB; move data out of it", T::NOUN);
    if source.len() > MAX_SIZE { Err(Invalid::whole(message())) } else { Ok(()) }
}

/// Reads what it can of a document that may be invalid, ignoring fields that `T` does not have.
pub fn glean<T: DeserializeOwned>(source: &[u8]) -> Option<T> {
    serde_saphyr::from_str_with_options(&affordable(source)?, options()).ok()
}

/// The text of a document that may have been refused, unless it would cost too much to look into.
fn affordable(source: &[u8]) -> Option<String> {
    let text = encoding::decode((source.len() <= limits::MAX_TEXT).then_some(source)?).ok()?;
    limits::check_copies(&text, "document").is_ok().then_some(text)
}

fn options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        budget: limits::budget(),
        alias_limits: limits::aliases(),
        strict_booleans: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
        // A tag such as `!secret` promises something that Stoker would not do.
        reject_unsupported_tags: true,
        // A snippet could quote a secret.
        with_snippet: false,
    }
}

/// A mistake in a job or config, and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Invalid {
    /// The file, where the reader knows it.
    pub file: Option<String>,
    /// Counts from 1.
    pub line: Option<u64>,
    /// A path such as `pools.ci-rl.node.gpus`.
    pub field: Option<String>,
    /// What is wrong and what to do.
    pub message: String,
}

impl Invalid {
    /// A mistake in one field.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..Self::whole(message) }
    }

    /// A mistake that belongs to no one field.
    pub fn whole(message: impl Into<String>) -> Self {
        Self { file: None, line: None, field: None, message: message.into() }
    }

    /// Takes the field to be one of `parent`'s, for a check that knows only its own block.
    pub fn under(self, parent: impl fmt::Display) -> Self {
        let field = self.field.map_or_else(|| parent.to_string(), |it| format!("{parent}.{it}"));
        Self { field: Some(field), ..self }
    }

    /// Sets the line to that of the field in `source`, or of its nearest parent there.
    pub fn located_in(self, source: &[u8]) -> Self {
        Self { line: self.field.as_deref().and_then(|field| lines::line_of(source, field)), ..self }
    }

    /// Names the file.
    pub fn in_file(self, file: impl fmt::Display) -> Self {
        Self { file: Some(file.to_string()), ..self }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        if let Some(field) = &self.field {
            write!(f, "{field}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// Refuses `field` with `message` unless `holds`.
pub fn ensure(holds: bool, field: &str, message: impl Into<String>) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid::new(field, message)) }
}
