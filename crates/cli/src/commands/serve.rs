//! `serve`, and what `run --local` shares with it.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Context;
use stoker_common::JobSpec;
use stoker_common::config::{Config, ExecutorKind, Nats, ProjectSettings, SecretSource};
use stoker_common::document::{Invalid, ensure};
use stoker_dispatcher::{ConfigSource, Dispatcher, Error, Options, TOKEN_FILE, WorkerProgram};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::{Global, LogFormat, Serve, variable};
use crate::failure;
use crate::inputs::{self, Origin};
use crate::signals::Interrupts;

pub(super) async fn run(global: &Global, options: Serve) -> anyhow::Result<()> {
    let flags = options.clone();
    let read = move || {
        let (mut config, origin) = config(flags.config.as_deref(), flags.local, flags.slots)?;
        if let Some(url) = flags.nats.clone() {
            config.nats = Some(Nats { url, ..config.nats.unwrap_or_default() });
        }
        Ok::<_, Invalid>((config, origin))
    };
    let (config, origin) = read()?;
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    // Standard input can be read only once, and would then be an empty config.
    let is_a_file = options.config.as_deref().is_some_and(Path::is_file);
    let source: ConfigSource = Box::new(move || Ok(read()?.0));
    let data_dir = data_dir(global)?;
    let token = variable("STOKER_TOKEN");
    let token_is = if token.is_some() {
        "STOKER_TOKEN".to_owned()
    } else {
        format!("in {}", data_dir.join(TOKEN_FILE).display())
    };
    log_to_stderr("stoker=info", options.log_format);

    let (mut interrupts, mut hangups) = (Interrupts::catch()?, signal(SignalKind::hangup())?);
    let dispatcher = Options {
        checkpoints: None,
        packages: None,
        config,
        source: is_a_file.then_some(source),
        listen: options.listen,
        advertise: options.advertise,
        data_dir,
        token: token.map(Into::into),
        worker: worker(false)?,
    };
    let dispatcher =
        Dispatcher::start(dispatcher).await.map_err(|error| explain(error, &origin))?;
    if options.local {
        tracing::info!("running every pool's jobs on this machine; images are not used");
    }
    tracing::info!("listening on {scheme}://{}; the admin token is {token_is}", dispatcher.address);
    let reloader = dispatcher.reloader();
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tracing::info!(target: "stoker::audit", actor = "signal:SIGHUP", request = "reload", "audit");
            reloader.reload().await;
        }
    });
    match dispatcher.run_until(interrupts.next()).await {
        // The runtime would wait for that thread for ever.
        Err(hung @ Error::Hung) => std::process::exit(failure::report(&hung.into()).into()),
        outcome => outcome.map_err(|error| explain(error, &origin))?,
    }
    tracing::info!(
        "stopped; running jobs carry on for one lease, and are adopted at the next start"
    );
    Ok(())
}

pub(super) fn data_dir(global: &Global) -> Result<PathBuf, Invalid> {
    global
        .data_dir()
        .ok_or_else(|| Invalid::new("--data-dir", "is needed, because there is no home folder"))
}

/// The config as the flags amend it.
pub(super) fn config(
    path: Option<&Path>,
    local: bool,
    slots: Option<u32>,
) -> Result<(Config, Origin), Invalid> {
    let (mut config, origin) = inputs::config(path)?;
    config.file = path.filter(|it| it.is_file()).map(Path::to_owned);
    if local {
        stoker_dispatcher::run_locally(&mut config);
    }
    let mut local_pools =
        config.pools.values_mut().filter(|pool| pool.executor == ExecutorKind::Local).peekable();
    ensure(
        slots.is_none() || local_pools.peek().is_some(),
        "--slots",
        "applies only to local pools, and the config has none",
    )?;
    local_pools.for_each(|pool| pool.slots = slots.or(pool.slots));
    Ok((config, origin))
}

/// With no config, the secrets that jobs name are this shell's variables of those names.
pub(super) fn grant_own_variables<'a>(
    config: &mut Config,
    global: &Global,
    specs: impl Iterator<Item = &'a JobSpec>,
) {
    let names = specs.flat_map(|spec| &spec.secrets);
    let secrets = names.map(|name| (name.clone(), SecretSource::Env(name.to_string()))).collect();
    let settings = ProjectSettings { secrets, ..ProjectSettings::default() };
    config.projects = Some([(global.project.clone().unwrap_or_default(), Some(settings))].into());
}

/// This program is its own worker.
pub(super) fn worker(tethered: bool) -> anyhow::Result<WorkerProgram> {
    let path = std::env::current_exe().context("cannot find this program's own file")?;
    Ok(WorkerProgram { path, arguments: vec!["worker".into(), "run".into()], tethered })
}

pub(super) fn explain(error: Error, config: &Origin) -> anyhow::Error {
    match error {
        Error::Config(invalid) if invalid.field.is_none() => invalid.into(),
        Error::Config(invalid) => config.place(invalid).into(),
        other => other.into(),
    }
}

/// `STOKER_LOG`, such as `stoker=debug,kube=info`, replaces `default`.
pub(super) fn log_to_stderr(default: &str, format: LogFormat) {
    let given = variable("STOKER_LOG").and_then(|it| it.parse().ok());
    let filter: Targets = given.or(default.parse().ok()).unwrap_or_default();
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}
