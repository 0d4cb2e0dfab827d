//! Tokens and links: making, checking and revoking them. The API says what each allows.

mod keyring;
mod links;
mod revocations;

pub(crate) use keyring::{Key, Keyring};
pub(crate) use links::{Links, Pass};
pub(crate) use revocations::Revocations;
