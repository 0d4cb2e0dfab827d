//! What a job runs: a script for a shell, or a program and its arguments.

use std::fmt;

use schemars::JsonSchema;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::check_argument;
use super::values::Scalar;
use crate::document::{Invalid, ensure};

/// What a job runs.
#[derive(Clone, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Command {
    /// A script for a shell.
    Shell(#[schemars(extend("type" = ["string", "boolean"]))] String),
    /// A program and its arguments, with no shell between.
    Direct(#[schemars(with = "Vec<Scalar>", length(min = 1))] Vec<String>),
}

impl Command {
    /// The script, or the program and its arguments.
    pub fn words(&self) -> &[String] {
        match self {
            Self::Shell(script) => std::slice::from_ref(script),
            Self::Direct(words) => words,
        }
    }

    pub(super) fn check(&self, field: &str, example: &str) -> Result<(), Invalid> {
        let has_program = self.words().first().is_some_and(|word| !word.trim().is_empty());
        ensure(
            has_program,
            field,
            format!("is empty; give something to run, such as `{example}`"),
        )?;
        self.words().iter().try_for_each(|word| check_argument(field, word.len(), word))
    }
}

impl Default for Command {
    fn default() -> Self {
        Self::Direct(Vec::new())
    }
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would buffer the list, and turn the argument `007` into `7`.
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Command;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text or a list; put quotes around a command that contains `: `")
            }

            fn visit_str<E: de::Error>(self, script: &str) -> Result<Command, E> {
                Ok(Command::Shell(script.to_owned()))
            }

            fn visit_bool<E: de::Error>(self, program: bool) -> Result<Command, E> {
                Ok(Command::Shell(program.to_string()))
            }

            fn visit_unit<E: de::Error>(self) -> Result<Command, E> {
                Ok(Command::default())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Command, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(words)).map(Command::Direct)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
