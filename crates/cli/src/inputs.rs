//! Reads job and config files, and points errors back at them.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::document::{self, Document, Invalid, MAX_SIZE, Part};
use stoker_common::{Command, EnvName, JobSpec, Matrix, Packages, steps};

use crate::args::{Fields, Jobs};
use crate::client;

/// Where a job or config came from: a file, or nowhere if it was made from flags or defaults.
#[derive(Default)]
pub(crate) struct Origin {
    file: Option<(String, Part)>,
    /// It is not the first job of its file.
    pub(crate) follows: bool,
    /// What the job's `workdir` is relative to.
    pub(crate) folder: PathBuf,
}

impl Origin {
    fn open(path: &Path) -> Result<Self, Invalid> {
        let name =
            if path == "-" { "(standard input)".to_owned() } else { path.display().to_string() };
        let source = read(path, MAX_SIZE as u64 + 1).map_err(|invalid| invalid.in_file(&name))?;
        let folder = path.parent().filter(|_| path.is_file()).map(Path::to_owned);
        Ok(Self {
            file: Some((name, Part::whole(source))),
            follows: false,
            folder: folder.unwrap_or_default(),
        })
    }

    /// One for each job of a file.
    fn split(self) -> Result<Vec<Self>, Invalid> {
        let Some((name, whole)) = &self.file else { return Ok(vec![self]) };
        let parts = document::split::<JobSpec>(&whole.source).map_err(|it| it.in_file(name))?;
        let own = |(index, part)| Self {
            file: Some((name.clone(), part)),
            follows: index > 0,
            folder: self.folder.clone(),
        };
        Ok(parts.into_iter().enumerate().map(own).collect())
    }

    fn parse<T: Document + Default>(&self) -> Result<T, Invalid> {
        self.file.as_ref().map_or_else(
            || Ok(T::default()),
            |(name, part)| document::parse(&part.source).map_err(|it| part.claim(it).in_file(name)),
        )
    }

    /// Adds the file and line to a mistake that names only its field.
    pub(crate) fn place(&self, invalid: Invalid) -> Invalid {
        match &self.file {
            Some((name, part)) => part.locate(invalid).in_file(name),
            None => invalid,
        }
    }

    /// The dispatcher saw the job as JSON, so the line in its refusal is not the file's.
    pub(crate) fn blame(&self, error: client::Error) -> anyhow::Error {
        match error {
            client::Error::Refused(Refusal {
                code: RefusalCode::Invalid | RefusalCode::Conflict,
                detail,
                field: Some(field),
                ..
            }) => {
                let message = detail
                    .split_once(&format!("{field}: "))
                    .map_or(detail.as_str(), |(_, message)| message);
                self.place(Invalid::new(&field, message)).into()
            }
            other => other.into(),
        }
    }
}

/// Up to `most` bytes of a file, or for `-` of standard input.
pub(crate) fn read(path: &Path, most: u64) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    let size = match path == "-" {
        true => std::io::stdin().take(most).read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes)),
    };
    size.map(|_| bytes).map_err(|error| Invalid::whole(format!("cannot be read: {error}")))
}

pub(crate) fn config(path: Option<&Path>) -> Result<(Config, Origin), Invalid> {
    let origin = path.map(Origin::open).transpose()?.unwrap_or_default();
    let check = |config: Config| {
        config.finish().and_then(|config| stoker_dispatcher::check(&config).map(|()| config))
    };
    Ok((check(origin.parse()?).map_err(|invalid| origin.place(invalid))?, origin))
}

pub(crate) fn jobs(given: &Jobs) -> Result<Vec<(JobSpec, Origin)>, Invalid> {
    if given.files.is_empty() && given.command.is_empty() {
        return Err(Invalid::whole(
            "give a job file, or a command after `--`, like `--model ppo -- python train.py`",
        ));
    }
    let has_flags = given.fields.model.is_some() || given.fields.kind.is_some();
    let is_script = |path: &Path| path.extension().is_some_and(|end| end == "py" || end == "sh");
    let may_be_a_command =
        given.command.is_empty() && (has_flags || given.files.iter().any(|path| is_script(path)));
    let with_hint = |invalid: Invalid| match invalid.field {
        None if may_be_a_command => {
            Invalid { message: invalid.message + "; a command goes after `--`", ..invalid }
        }
        _ => invalid,
    };
    let mut origins = Vec::new();
    for path in &given.files {
        origins.extend(Origin::open(path).and_then(Origin::split).map_err(with_hint)?);
    }
    if origins.is_empty() {
        origins.push(Origin::default());
    }
    let job = |mut origin: Origin| {
        if given.fields.workdir.is_some() {
            origin.folder.clear();
        }
        let spec = overridden(origin.parse().map_err(with_hint)?, &given.command, &given.fields)?;
        Ok((spec.finish().map_err(|invalid| origin.place(invalid))?, origin))
    };
    let jobs = origins.into_iter().map(job).collect::<Result<Vec<_>, Invalid>>()?;
    for file in jobs.chunk_by(|_, (_, origin)| origin.follows) {
        let needs = steps::link(&Vec::from_iter(file.iter().map(|(spec, _)| spec)));
        needs.map_err(|(step, invalid)| file[step].1.place(invalid))?;
    }
    Ok(jobs)
}

/// What follows `--`, if anything does.
pub(crate) fn command(words: &[String]) -> Option<Command> {
    match words {
        [] => None,
        // No program has spaces in its name as often as a quoted command line does.
        [line] if line.contains(char::is_whitespace) => Some(Command::Shell(line.clone())),
        words => Some(Command::Direct(words.to_vec())),
    }
}

pub(crate) fn overridden(
    mut spec: JobSpec,
    words: &[String],
    flags: &Fields,
) -> Result<JobSpec, Invalid> {
    spec.command = command(words).unwrap_or(spec.command);
    spec.env.extend(variables(&flags.env)?);
    spec.labels.extend(flags.label.iter().cloned());
    spec.needs.extend(flags.needs.iter().cloned());
    for (name, values) in &flags.matrix {
        let refuse = |problem: String| Invalid::new("--matrix", problem);
        let Matrix::Axes(axes) = &mut spec.matrix else {
            return Err(refuse(
                "cannot add to the file's list of settings; change the file".into(),
            ));
        };
        let name = name.parse().map_err(refuse)?;
        let axis = values.parse().map_err(|problem| refuse(format!("{name}: {problem}")))?;
        axes.insert(name, axis);
    }
    let secrets = secrets(&flags.secret)?;
    fn or_else<T: Clone>(flags: &[T], file: Vec<T>) -> Vec<T> {
        if flags.is_empty() { file } else { flags.to_vec() }
    }
    Ok(JobSpec {
        name: flags.name.clone().or(spec.name),
        model: flags.model.clone().or(spec.model),
        kind: flags.kind.clone().or(spec.kind),
        pool: flags.pool.clone().or(spec.pool),
        image: flags.image.clone().or(spec.image),
        gpus: flags.gpus.or(spec.gpus),
        nodes: flags.nodes.or(spec.nodes),
        gpu_memory: flags.gpu_memory.or(spec.gpu_memory),
        cpus: flags.cpus.or(spec.cpus),
        memory: flags.memory.or(spec.memory),
        priority: flags.priority.or(spec.priority),
        timeout: flags.timeout.or(spec.timeout),
        queue_timeout: flags.queue_timeout.or(spec.queue_timeout),
        retries: flags.retries.or(spec.retries),
        key: flags.key.clone().or(spec.key),
        workdir: flags.workdir.clone().or(spec.workdir),
        outputs: or_else(&flags.outputs, spec.outputs),
        packages: (!flags.packages.is_empty())
            .then(|| Packages(flags.packages.clone()))
            .or(spec.packages),
        setup: flags.setup.clone().map(Command::Shell).or(spec.setup),
        secrets: or_else(&secrets, spec.secrets),
        mounts: or_else(&flags.mount, spec.mounts),
        stall_timeout: flags.stall_timeout.or(spec.stall_timeout),
        keep_on_failure: flags.keep_on_failure.or(spec.keep_on_failure),
        gates: or_else(&flags.gate.concat(), spec.gates),
        baseline: flags.baseline.clone().or(spec.baseline),
        seeds: flags.seeds.or(spec.seeds),
        trials: flags.trials.or(spec.trials),
        stop_early: flags.stop_early.unwrap_or(spec.stop_early),
        metrics: flags.metrics.clone().or(spec.metrics),
        group: flags.group.clone().or(spec.group),
        parallel: flags.parallel.or(spec.parallel),
        rank: flags.rank.clone().or(spec.rank),
        ..spec
    })
}

/// Parsed here rather than by clap, whose errors would repeat the value.
pub(crate) fn variables(settings: &[String]) -> Result<BTreeMap<EnvName, String>, Invalid> {
    let parse = |setting: &String| {
        let (name, value) = setting
            .split_once('=')
            .map_or((setting.as_str(), None), |(name, value)| (name, Some(value.to_owned())));
        let variable = name.parse().map_err(|problem: String| {
            Invalid::new("--env", problem.replace("NAME: value", "NAME=VALUE"))
        })?;
        let unset =
            || Invalid::new("--env", format!("{name} is not set here; write `{name}=VALUE`"));
        Ok((variable, value.or_else(|| std::env::var(name).ok()).ok_or_else(unset)?))
    };
    settings.iter().map(parse).collect()
}

/// Parsed here for the same reason as [`variables`].
pub(crate) fn secrets(names: &[String]) -> Result<Vec<EnvName>, Invalid> {
    let fix = "give only the name; the value is kept in the dispatcher's config";
    names.iter().map(|name| name.parse().map_err(|_| Invalid::new("--secret", fix))).collect()
}
