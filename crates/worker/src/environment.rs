//! The variables that a job's commands are given.

use std::collections::BTreeMap;

use stoker_common::protocol::{RANK_VARIABLES, is_set_by_stoker, setting};
use stoker_common::substitute;

/// Replaces `$NAME` and `${NAME}` in a variable's value where the name is its own or one of
/// Stoker's. Any other `$` may be part of a password or of a template, and stays.
pub(crate) fn expanded(env: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let expand = |(own, value): (&String, &String)| {
        let value_of = |name: &str| match name == own && !name.starts_with(setting::PREFIX) {
            true => Some(std::env::var(name).unwrap_or_default()),
            false => builtin(env, name),
        };
        let full = if is_set_by_stoker(own) { value.clone() } else { substitute(value, value_of) };
        // An empty entry in a search path would mean the working folder.
        let has_gap = own.ends_with("PATH") && full != *value;
        (own.clone(), if has_gap { full.trim_matches(':').to_owned() } else { full })
    };
    env.iter().map(expand).collect()
}

/// A path that may name Stoker's variables.
pub(crate) fn expanded_path(env: &BTreeMap<String, String>, path: &str) -> String {
    substitute(path, |name| builtin(env, name))
}

fn builtin(env: &BTreeMap<String, String>, name: &str) -> Option<String> {
    env.get(name).filter(|_| is_set_by_stoker(name) || RANK_VARIABLES.contains(&name)).cloned()
}
