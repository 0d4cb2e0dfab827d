//! Half-written objects in a storage folder. An object is written as `<name>#<number>` and then
//! renamed, so a dispatcher that is killed leaves those behind, and no listing shows them.

use std::path::Path;
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use super::builds::{ARTIFACTS, CACHES};
use super::files::{METRICS, OUTPUTS, WORKDIRS};
use super::logs::LOGS;
use super::snapshots::SNAPSHOTS;

/// Removes those that were last written to before `cutoff`.
pub(super) fn remove(folder: &Path, cutoff: SystemTime) {
    let is_abandoned = |entry: &DirEntry| {
        let number = entry.file_name().to_str().and_then(|name| name.rsplit_once('#'));
        number.is_some_and(|(_, number)| number.parse::<u64>().is_ok())
            && entry.metadata().is_ok_and(|it| it.modified().is_ok_and(|time| time < cutoff))
    };
    let tables = [OUTPUTS, WORKDIRS, ARTIFACTS, CACHES, SNAPSHOTS, METRICS, LOGS];
    let entries = tables.into_iter().flat_map(|table| WalkDir::new(folder.join(table))).flatten();
    for draft in entries.filter(is_abandoned) {
        if let Err(error) = std::fs::remove_file(draft.path()) {
            tracing::warn!("cannot remove {}: {error}", draft.path().display());
        }
    }
}
