//! Makes an environment's files read-only, and removes them though they are.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use walkdir::WalkDir;

/// It is also written to the disk, because it is about to be taken for whole.
pub(super) fn seal(folder: &Path) -> io::Result<()> {
    for entry in WalkDir::new(folder) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            let mode = entry.metadata()?.permissions().mode() & !0o222;
            fs::set_permissions(entry.path(), fs::Permissions::from_mode(mode))?;
        }
    }
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(fs::File::open(folder)?)?;
    Ok(())
}

pub(super) fn empty(folder: &Path) -> io::Result<()> {
    for entry in WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_dir()) {
        fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o755))?;
    }
    for entry in WalkDir::new(folder).min_depth(1).contents_first(true) {
        let entry = entry?;
        let remove = if entry.file_type().is_dir() { fs::remove_dir } else { fs::remove_file };
        remove(entry.path())?;
    }
    Ok(())
}

/// Removes an environment's folder, though it is read-only.
pub fn remove(folder: &Path) -> io::Result<()> {
    empty(folder).and_then(|()| fs::remove_dir(folder))
}
