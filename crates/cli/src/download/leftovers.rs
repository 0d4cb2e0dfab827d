//! Keeps what `run --local` has made and not delivered, since its dispatcher ends with it.

use std::fs::{self, DirBuilder, File};
use std::io::BufReader;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use stoker_common::AttemptId;
use stoker_dispatcher::private_folder;
use tempfile::TempDir;

use super::Delivery;
use super::staged::Staged;
use crate::render::say;

pub(crate) struct Leftovers {
    root: PathBuf,
    is_root_new: bool,
    /// While it is among the checkpoints, no other run takes their folder for an empty one.
    claim: TempDir,
    /// The dispatcher's storage.
    pub(crate) objects: TempDir,
}

impl Leftovers {
    /// With no data folder that can be written, they are kept among the temporary files.
    pub(crate) fn new(data_dir: Option<PathBuf>) -> anyhow::Result<Self> {
        let temporary = || private_folder(&std::env::temp_dir());
        let within = |root: PathBuf| {
            let (checkpoints, is_root_new) = (root.join("checkpoints"), !root.exists());
            DirBuilder::new().recursive(true).mode(0o700).create(&checkpoints)?;
            let (claim, objects) = (private_folder(&checkpoints)?, temporary()?);
            anyhow::Ok(Self { root: root.canonicalize()?, is_root_new, claim, objects })
        };
        let elsewhere = || Ok(Self { is_root_new: true, ..within(temporary()?.keep())? });
        data_dir.and_then(|it| within(it).ok()).map_or_else(elsewhere, Ok)
    }

    /// Jobs write here from the start, so that a checkpoint outlasts even a `kill -9`.
    pub(crate) fn checkpoints(&self) -> PathBuf {
        self.root.join("checkpoints")
    }

    /// Says where each thing is, and removes the folders that have nothing in them.
    pub(crate) fn keep(mut self, delivery: &Delivery) {
        for &job in &delivery.jobs {
            let checkpoint = self.checkpoints().join(job.to_string());
            if fs::remove_dir(&checkpoint).is_err() && checkpoint.exists() {
                say(format_args!("Job {job}'s checkpoint is kept in {}", checkpoint.display()));
            }
            let stored = self.objects.path().join(stoker_dispatcher::outputs_folder(job));
            for archive in fs::read_dir(stored).into_iter().flatten().flatten() {
                let number = archive.file_name().to_str().and_then(|it| it.parse().ok());
                let attempt = number.map(|number| AttemptId::new(job, number));
                if let Some(attempt) = attempt.filter(|it| !delivery.fetched.contains(it)) {
                    self.keep_outputs(attempt, &archive.path());
                }
            }
        }
        let checkpoints = self.checkpoints();
        drop(self.claim);
        if fs::remove_dir(checkpoints).is_ok() && self.is_root_new {
            let _ = fs::remove_dir(self.root);
        }
    }

    fn keep_outputs(&mut self, AttemptId { job, number, .. }: AttemptId, archive: &Path) {
        let folder = self.root.join(format!("outputs/{job}/{number}"));
        let unpack = || Staged::unpack(BufReader::new(File::open(archive)?), &folder)?.commit();
        let place = match unpack() {
            Ok(_) => format!("in {}", folder.display()),
            Err(error) => {
                self.objects.disable_cleanup(true);
                say(format_args!("warning: cannot write to {}: {error}", folder.display()));
                format!("as the tar file {}", archive.display())
            }
        };
        say(format_args!("Job {job}'s outputs of attempt {number} are kept {place}"));
    }
}
