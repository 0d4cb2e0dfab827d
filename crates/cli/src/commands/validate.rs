//! `validate`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use stoker_common::api::Resolved;
use stoker_common::{Command, EnvName, JobSpec, Matrix, joined};

use super::{serve, show};
use crate::args::{Global, Jobs};
use crate::client::{self, Client};
use crate::render::{self, say, text};
use crate::{inputs, workdir};

/// The route, with the parts of the job that the caller has and a dispatcher never shows.
#[derive(Serialize)]
struct Checked<'a> {
    #[serde(flatten)]
    resolved: Resolved,
    command: &'a Command,
    env: &'a BTreeMap<EnvName, String>,
    key: &'a Option<String>,
    labels: &'a BTreeMap<String, String>,
    jobs: usize,
}

pub(super) async fn run(
    global: &Global,
    given: &Jobs,
    local: bool,
    config_file: Option<&Path>,
) -> anyhow::Result<()> {
    // The built-in config names no cluster, so it is only ever run locally.
    let (mut config, origin) = serve::config(config_file, local || config_file.is_none(), None)?;
    if let Some(file) = config_file.filter(|_| given.files.is_empty() && given.command.is_empty()) {
        match stoker_dispatcher::check_worker_source(&config) {
            Ok(()) => say(format_args!("{} is valid", file.display())),
            Err(lack) => say(format_args!(
                "{} is valid only with --local. For a cluster: {}",
                file.display(),
                origin.place(lack)
            )),
        }
        return Ok(());
    }
    let specs = inputs::jobs(given)?;
    if config_file.is_none() {
        serve::grant_own_variables(&mut config, global, specs.iter().map(|(spec, _)| spec));
    }
    let has_served_here =
        global.data_dir().is_some_and(|dir| dir.join(stoker_dispatcher::URL_FILE).exists());
    let asks = !local && config_file.is_none() && (global.url().is_some() || has_served_here);
    let dispatcher = asks.then(|| Client::find(global)).transpose()?;

    for (index, (spec, origin)) in specs.iter().enumerate() {
        let answer = match &dispatcher {
            Some(client) => Some((client.validate(spec).await, client.url())),
            None => None,
        };
        let (resolved, rules) = match answer {
            Some((Ok(resolved), url)) => (resolved, format!("the dispatcher at {url}")),
            Some((Err(error), _))
                if global.url().is_some() || !matches!(error, client::Error::Unreachable(..)) =>
            {
                return Err(origin.blame(error));
            }
            _ => {
                let project = global.project.clone().unwrap_or_default();
                let routed = stoker_planner::admit(&config, &project, spec);
                (
                    routed.map_err(|invalid| origin.place(invalid))?,
                    config_file.map_or("the built-in config".to_owned(), |file| {
                        file.display().to_string()
                    }),
                )
            }
        };
        if index == 0 {
            say(format_args!("Routed by {rules}."));
        }
        let JobSpec { command, env, key, labels, .. } = spec;
        let listing = workdir::list(spec, origin, global)?;
        let workdir = listing.map(|it| it.to_string()).or(spec.workdir.clone());
        let jobs = spec.combinations().len();
        let gap = if index == 0 { "" } else { "\n" };
        render::result(
            global.output,
            &Checked { resolved, command, env, key, labels, jobs },
            |checked| format!("{gap}{}", describe(checked, spec, workdir)),
        )?;
    }
    Ok(())
}

fn describe(checked: &Checked, spec: &JobSpec, workdir: Option<String>) -> String {
    let job = &checked.resolved;
    let spell = |command: &Command| match command {
        Command::Shell(script) => excerpt(script),
        Command::Direct(words) => {
            format!("{:?}", words.iter().map(|word| excerpt(word)).collect::<Vec<_>>())
        }
    };
    let matrix = match &spec.matrix {
        Matrix::Axes(axes) => render::pairs(axes, "\n"),
        Matrix::List(settings) => joined(settings.iter().map(|it| render::pairs(it, " ")), "\n"),
    };
    let drawn = spec.trials.map(|_| JobSpec { seeds: None, ..spec.clone() }.combinations());
    let drawn = drawn.map(|all| joined(all.iter().map(|it| render::pairs(it, " ")), "\n"));
    let has_a_baseline = spec.gates.iter().any(|it| it.uses_baseline());
    let env = checked.env.iter().map(|(name, value)| (name, excerpt(value)));
    render::fields([
        ("name", text(&job.name)),
        ("kind", text(&job.kind)),
        ("pool", text(&job.pool)),
        ("image", job.image.clone()),
        ("route", text(&job.route.message)),
        ("nodes", job.needs.nodes.and_then(text)),
        ("resources", text(job.resources)),
        ("gpu_memory", job.needs.gpu_memory.and_then(text)),
        ("limits", text(show::limits(job.priority, job.limits))),
        ("needs", text(joined(&spec.needs, ", "))),
        ("workdir", workdir),
        ("setup", spec.setup.as_ref().map(spell)),
        ("command", text(spell(checked.command))),
        ("outputs", text(joined(&spec.outputs, ", "))),
        ("secrets", text(joined(&spec.secrets, ", "))),
        ("mounts", text(joined(&spec.mounts, ", "))),
        ("gates", text(joined(&spec.gates, ", "))),
        ("metrics", spec.metrics.clone()),
        ("baseline", has_a_baseline.then(|| spec.baseline_branch().to_owned())),
        ("matrix", text(matrix)),
        ("trials", drawn),
        ("seeds", spec.seeds.and_then(text)),
        ("stop_early", spec.stop_early.then(|| "true".to_owned())),
        ("jobs", spec.is_sweep().then(|| checked.jobs.to_string())),
        ("parallel", spec.parallel.and_then(text)),
        ("rank", spec.rank.as_ref().and_then(text)),
        ("group", spec.group.clone()),
        ("env", text(render::pairs(env, "\n"))),
        ("key", checked.key.clone()),
        ("labels", text(render::pairs(checked.labels, " "))),
    ])
}

/// The first line, and how many more there are.
fn excerpt(text: &str) -> String {
    let first = text.lines().next().unwrap_or_default().replace(char::is_control, " ");
    match text.lines().count() {
        0 | 1 => first,
        lines => format!("{first} … ({lines} lines)"),
    }
}
