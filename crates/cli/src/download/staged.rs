//! Unpacks an archive beside its destination, and gives the files their names only once all of them
//! are whole.

use std::fs;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use stoker_worker::Links;
use tar::EntryType;
use tempfile::TempDir;

/// Files that have arrived, named by their numbers. They are removed if this is dropped.
pub(crate) struct Staged {
    folder: PathBuf,
    drafts: TempDir,
    /// Each file's path within the folder, and its size.
    files: Vec<(PathBuf, u64)>,
}

impl Staged {
    pub(crate) fn unpack(archive: impl BufRead, folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let drafts = TempDir::with_prefix_in(".stoker-download-", folder)?;
        // What a killed process leaves is then neither committed nor sent with a workdir.
        fs::write(drafts.path().join(".gitignore"), "*\n")?;
        let mut files = Vec::new();
        // A job's files are not to be trusted with a link to the user's own.
        stoker_worker::read_tar(archive, Links::Refused, |path, entry| {
            if entry.header().entry_type() != EntryType::Directory {
                entry.unpack(drafts.path().join(files.len().to_string()))?;
                files.push((path.to_owned(), entry.size()));
            }
            Ok(())
        })?;
        Ok(Self { folder: folder.to_owned(), drafts, files })
    }

    /// Puts `name` in the place of the first part of every path.
    pub(crate) fn rooted_at(mut self, name: &Path) -> Self {
        for (path, _) in &mut self.files {
            *path = name.components().chain(path.components().skip(1)).collect();
        }
        self
    }

    /// Gives each file's path and size. If something is in the way of one, none is replaced.
    pub(crate) fn commit(self) -> io::Result<Vec<(PathBuf, u64)>> {
        let Self { folder, drafts, files } = self;
        let (files, inside): (Vec<_>, _) = (
            files.into_iter().map(|(path, size)| (folder.join(path), size)).collect(),
            folder.canonicalize()?,
        );
        let make_way = |path: &Path| {
            let parent = path.parent().unwrap_or(&folder);
            let existing = parent.ancestors().find_map(|it| it.canonicalize().ok());
            if !existing.is_some_and(|it| it.starts_with(&inside)) {
                return Err(io::Error::other("a link on its path leads out of the folder"));
            }
            match path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                true => Err(io::Error::other("a folder of that name is in the way")),
                false => fs::create_dir_all(parent),
            }
        };
        let blame = |path: &Path, error| {
            io::Error::other(format!("`{}` cannot be written: {error}", path.display()))
        };
        files.iter().try_for_each(|(path, _)| make_way(path).map_err(|it| blame(path, it)))?;
        for (number, (path, _)) in files.iter().enumerate() {
            fs::rename(drafts.path().join(number.to_string()), path)
                .map_err(|it| blame(path, it))?;
        }
        Ok(files)
    }
}
