//! The file at `$GITLAB_ENV`, in which a script hands variables on to the job's later stages.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use stoker_common::is_made_of;

use crate::attempt::Attempt;

/// Linux passes no longer variable to a program, and not many times this in all.
const MOST: u64 = 127 * 1024;

/// It is beside the project's folder, where an isolated job may write.
pub(super) fn file(attempt: &Attempt) -> PathBuf {
    attempt.settings.dir.join("builds/.gitlab-env")
}

/// Its `NAME=value` lines. A value is taken as it is.
pub(super) fn read(attempt: &Attempt) -> Vec<(String, String)> {
    let (path, mut bytes) = (file(attempt), Vec::new());
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(MOST).read_to_end(&mut bytes));
    }
    let is_a_variable =
        |&(name, value): &(&str, &str)| is_made_of(name, "_") && !value.contains('\0');
    let text = String::from_utf8_lossy(&bytes);
    let variables = text.lines().filter_map(|line| line.split_once('=')).filter(is_a_variable);
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
