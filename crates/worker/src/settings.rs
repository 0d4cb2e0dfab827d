//! What the worker is started with, and the files it keeps.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, fs};

use ring::rand::{SecureRandom, SystemRandom};
use stoker_common::protocol::{Report, setting};
use stoker_common::{AttemptId, Progress};

use crate::sandbox::Sandbox;
use crate::{context, json, warn};

/// Kubernetes keeps no more of a termination log than this.
const RESULT_FILE_LIMIT: usize = 2048;
const ID_FILE: &str = "worker-id";

pub(crate) struct Settings {
    /// Never empty.
    pub(crate) urls: Vec<String>,
    pub(crate) ca: Option<String>,
    pub(crate) attempt: AttemptId,
    pub(crate) token: String,
    pub(crate) dir: PathBuf,
    pub(crate) tethered: bool,
    /// `all`, or a list. `None` if the job has no GPU.
    pub(crate) gpus: Option<String>,
    pub(crate) result_file: Option<PathBuf>,
    /// Where the job's environment is kept, if it can be.
    pub(crate) packages: Option<PathBuf>,
    /// Once the worker has entered it.
    pub(crate) sandbox: Option<Arc<Sandbox>>,
}

/// The name that a worker claims an attempt under.
pub(crate) struct Identity {
    pub(crate) id: String,
    /// An earlier worker left this id behind, and may have started the command.
    pub(crate) inherited: bool,
}

impl Settings {
    pub(crate) fn from_env() -> io::Result<Self> {
        let required =
            |name| env::var(name).map_err(|error| io::Error::other(format!("{name}: {error}")));
        let token = env::var(setting::TOKEN).or_else(|_| {
            let file = required(setting::TOKEN_FILE)?;
            fs::read_to_string(&file).map_err(context(&file))
        })?;
        let others = env::var(setting::OTHER_URLS).unwrap_or_default();
        let others = others.split(',').filter(|url| !url.is_empty()).map(str::to_owned);
        Ok(Self {
            urls: [required(setting::URL)?].into_iter().chain(others).collect(),
            ca: env::var(setting::CA).ok(),
            attempt: required(setting::ATTEMPT)?.parse().map_err(io::Error::other)?,
            token: token.trim().to_owned(),
            dir: required(setting::DIR)?.into(),
            tethered: env::var_os(setting::TETHERED).is_some(),
            gpus: env::var(setting::GPUS).ok().filter(|gpus| !gpus.is_empty()),
            result_file: env::var_os(setting::RESULT_FILE).map(PathBuf::from),
            packages: env::var_os(setting::PACKAGES).map(PathBuf::from),
            sandbox: None,
        })
    }

    pub(crate) fn has_had_a_worker(&self) -> bool {
        self.dir.join(ID_FILE).exists()
    }

    pub(crate) fn identity(&self) -> io::Result<Identity> {
        let path = self.dir.join(ID_FILE);
        if let Ok(id) = fs::read_to_string(&path) {
            return Ok(Identity { id, inherited: true });
        }
        let mut random = [0; 16];
        SystemRandom::new()
            .fill(&mut random)
            .map_err(|_| io::Error::other("the system has no source of randomness"))?;
        let id = hex::encode(random);
        fs::create_dir_all(&self.dir)
            .and_then(|()| fs::write(&path, &id))
            .map_err(context(path.display()))?;
        Ok(Identity { id, inherited: false })
    }

    pub(crate) fn is_in_a_pod(&self) -> bool {
        self.result_file.is_some()
    }

    /// Lets a later worker find the job if this one dies.
    pub(crate) fn save_first_process(&self, identity: &str) {
        let _ = fs::write(self.dir.join("first-process"), identity);
    }

    /// The time that the attempt's first worker has saved. If this is the first, it saves `own`.
    pub(crate) fn command_start(&self, own: SystemTime) -> SystemTime {
        let file = self.dir.join("command-start");
        let saved = fs::read(&file).ok().and_then(|it| serde_json::from_slice(&it).ok());
        saved.unwrap_or_else(|| {
            let _ = fs::write(file, json(&own));
            own
        })
    }

    pub(crate) fn saved_first_process(&self) -> Option<String> {
        fs::read_to_string(self.dir.join("first-process")).ok()
    }

    /// Keeps the result where it can be found if this process dies before delivering it. The
    /// `judged` metrics are the last to be left out.
    pub(crate) fn save_result(&self, report: &Report, judged: &[String]) {
        let whole = json(report);
        if let Err(error) = fs::write(self.dir.join("result"), &whole) {
            warn(format_args!("cannot keep the result on disk: {error}"));
        }
        if let Some(path) = &self.result_file {
            let (mut short, mut fitting) = (report.clone(), whole);
            if fitting.len() > RESULT_FILE_LIMIT {
                (short.last_lines, short.gpus_found, short.trail) = Default::default();
                fitting = json(&short);
            }
            if fitting.len() > RESULT_FILE_LIMIT {
                // Without its metrics, a success could be taken to have missed its gates.
                let kept: Vec<_> =
                    judged.iter().flat_map(|it| report.progress.meant_by(it)).collect();
                short.progress.metrics.retain(|name, _| kept.contains(&name));
                short.progress = Progress { gpu: None, ..short.progress }.tamed();
                fitting = json(&short);
            }
            if let Err(error) = fs::write(path, fitting) {
                warn(format_args!("cannot write {}: {error}", path.display()));
            }
        }
    }

    pub(crate) fn saved_result(&self) -> Option<Report> {
        serde_json::from_slice(&fs::read(self.dir.join("result")).ok()?).ok()
    }
}
