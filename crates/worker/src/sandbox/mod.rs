//! Keeps a job from the dispatcher's files and processes, and from other projects'.
//!
//! There are two layers. The worker is in the outer one, because it opens files on the job's behalf
//! and could be led to any by a link. The job is in the inner one too, so that it can neither signal
//! the worker nor change the files that the dispatcher and a later worker go by.

#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod kernel;
mod paths;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io, thread};

use stoker_common::sandbox::{self, TMP};

pub(crate) use kernel::check;

use crate::settings::Settings;
use crate::{context, inspect, packages, supervisor};

/// What may be done with a file, or with everything in a folder.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Right {
    Read,
    Write,
    /// Using files by name, without learning what names there are.
    WriteUnlisted,
    /// Writing to files that exist.
    Overwrite,
    RemoveEmptyFolders,
}

type Rules = Vec<(PathBuf, Right)>;
type Variables = BTreeMap<String, String>;

pub(crate) struct Sandbox {
    job: Rules,
    /// They point the job's tools at folders that it may write to.
    variables: Variables,
}

impl Sandbox {
    /// Confines this process for good. It must have no other thread yet.
    pub(crate) fn enter(file: &Path, settings: &Settings) -> io::Result<Self> {
        let spec: sandbox::Sandbox =
            serde_json::from_slice(&fs::read(file).map_err(context(file.display()))?)?;
        // No signal could reach them from inside another sandbox.
        if settings.has_had_a_worker() {
            supervisor::end_leftovers(settings);
        }
        let own =
            ["work", "builds", packages::FOLDER, "home", TMP].map(|name| settings.dir.join(name));
        let kept = [spec.checkpoints.clone(), spec.cache.clone()];
        // One that cannot be made is not granted, and whatever needs it says so.
        own.iter().chain(&kept).for_each(|folder| _ = fs::create_dir_all(folder));
        let [work, _, _, home, tmp] = &own;
        let variables = prepare_home(home, &fs::read_link(tmp).unwrap_or(tmp.clone()), &spec.cache);

        paths::make_gpu_devices();
        let mut job = paths::shared(&spec)?;
        job.extend(own.iter().chain(&kept).map(|folder| (folder.clone(), Right::Write)));
        job.extend([settings.dir.clone(), inspect::PROGRAM.into()].map(|it| (it, Right::Read)));
        if let Some((folder, builds_it)) = spec.packages.clone() {
            let _ = builds_it.then(|| fs::create_dir_all(&folder));
            job.push((folder, if builds_it { Right::Write } else { Right::Read }));
        }
        let mut worker = job.clone();
        worker.push((settings.dir.clone(), Right::Write));
        worker.extend(["/dev/ptmx", "/dev/pts"].map(|it| (it.into(), Right::WriteUnlisted)));
        worker.extend(spec.resumed.clone().filter(|it| it.exists()).map(|it| (it, Right::Read)));
        if let Some(result) = &settings.result_file {
            fs::File::options().create(true).append(true).open(result)?;
            worker.push((result.clone(), Right::Overwrite));
        }
        worker.extend(spec.checkpoints.parent().map(|it| (it.into(), Right::RemoveEmptyFolders)));

        // An image's own working folder has its code.
        let here = env::current_dir().unwrap_or_default();
        if !(spec.in_image && job.iter().any(|(path, _)| here.starts_with(path))) {
            env::set_current_dir(work)?;
        }
        let fix =
            "this job cannot be isolated from other projects', and `trust_projects` is not set";
        check().and_then(|()| kernel::restrict_thread(&worker)).map_err(context(fix))?;
        Ok(Self { job, variables })
    }

    /// Calls `start` on a thread whose children are in the inner layer, with the variables to give them.
    pub(crate) fn inside<T: Send>(
        &self,
        job_s: &Variables,
        start: impl FnOnce(&Variables) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let variables = self.variables.clone().into_iter().chain(job_s.clone()).collect();
        let confined = || kernel::restrict_thread(&self.job).and_then(|()| start(&variables));
        thread::scope(|scope| scope.spawn(confined).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Gives a job a home that ends with it, and whose `.cache` is its project's.
fn prepare_home(home: &Path, tmp: &Path, cache: &Path) -> Variables {
    // Either may be there from an earlier worker or job.
    let _ = fs::create_dir(cache.join("home"));
    let _ = std::os::unix::fs::symlink(cache.join("home"), home.join(".cache"));
    let folders = [
        ("HOME", home.into()),
        ("TMPDIR", tmp.into()),
        ("XDG_RUNTIME_DIR", tmp.into()),
        ("XDG_CACHE_HOME", home.join(".cache")),
        ("XDG_CONFIG_HOME", home.join(".config")),
        ("XDG_DATA_HOME", home.join(".local/share")),
        ("XDG_STATE_HOME", home.join(".local/state")),
    ];
    folders.map(|(name, path): (_, PathBuf)| (name.into(), path.display().to_string())).into()
}
