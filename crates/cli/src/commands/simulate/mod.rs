//! `simulate`.

mod chart;
mod trace;

use anyhow::Context;
use reqwest::Method;
use stoker_common::config::Config;
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{Duration, Job, JobSpec, Priority, RouteReason, State, joined};
use stoker_planner::simulator::{self, Delays, Outcome, Run};

use crate::args::{Format, Global, Simulate};
use crate::client::Client;
use crate::inputs;
use crate::render::{self, say};

const ONE_POOL: &str = "
kinds: {gpu: {pools: [simulated]}}
pools:
  simulated:
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
    price: {hourly: 1, increment: 1m, minimum: 1m}
";
const LONGEST_DELAY: Duration = Duration::minutes(24 * 60);

pub(super) async fn run(global: &Global, options: &Simulate) -> anyhow::Result<()> {
    let &Simulate { boot, driver, pull, .. } = options;
    for (flag, time) in [("--boot", boot), ("--driver", driver), ("--pull", pull)] {
        ensure(time <= LONGEST_DELAY, flag, format!("must be at most {LONGEST_DELAY}"))?;
    }
    let is_svg = |path: &std::path::PathBuf| path.extension().is_some_and(|it| it == "svg");
    ensure(options.chart.iter().all(is_svg), "--chart", "give a file whose name ends in .svg")?;
    let config = config(options)?;
    if config.pools.values().any(|pool| !pool.warm.is_empty()) {
        say("Only the `stoker` policy keeps the config's warm windows, and pays for them.");
    }
    let mut runs = match &options.trace {
        Some(path) => trace::read(path)?,
        None => history(global).await?,
    };
    fit(&mut runs, &config, global, options)?;
    let currency = options.config.is_some().then(|| config.currency.clone());
    let (outcomes, refusal) = simulator::simulate(config, runs, Delays { boot, driver, pull })?;

    if let Some(path) = &options.chart {
        let failed = || format!("cannot write {}", path.display());
        std::fs::write(path, chart::draw(&outcomes)).with_context(failed)?;
    }
    if let Some((count, first)) = refusal {
        say(format_args!("Jobs that fit no pool are skipped: {count}. The first: {first}"));
    }
    match global.output {
        Format::Json => outcomes.iter().try_for_each(render::json)?,
        _ => render::print(table(&outcomes, currency))?,
    }
    Ok(())
}

fn config(options: &Simulate) -> Result<Config, Invalid> {
    let mut config = match &options.config {
        Some(path) => inputs::config(Some(path))?.0,
        None => {
            let mut config = document::read(ONE_POOL.as_bytes())?;
            // Before it has a `max`, which a static pool would keep throughout.
            simulator::let_every_pool_scale(&mut config);
            config
        }
    };
    let is_usable = options.wait_worth.is_none_or(|worth| (0.0..=1000.0).contains(&worth));
    ensure(is_usable, "--wait-worth", "must be from 0 to 1000")?;
    config.pools.values_mut().for_each(|pool| pool.max = options.max.or(pool.max));
    simulator::let_every_pool_scale(&mut config);
    for pool in config.pools.values_mut() {
        pool.min = pool.min.min(pool.max.unwrap_or(u32::MAX));
        pool.wait_worth = options.wait_worth.unwrap_or(pool.wait_worth);
        if let Some((price, minimum)) = pool.price.as_mut().zip(options.minimum) {
            price.minimum = minimum;
        }
    }
    Ok(config)
}

/// Gives each run a kind and a project that the config has.
fn fit(
    runs: &mut [Run],
    config: &Config,
    global: &Global,
    options: &Simulate,
) -> Result<(), Invalid> {
    let has_gpus = |pool| config.pools.get(pool).is_some_and(|pool| pool.node.gpus > 0);
    let usual = config.kinds.iter().find(|(_, kind)| kind.pools.iter().any(has_gpus));
    let usual =
        options.kind.as_ref().or(usual.map(|(name, _)| name)).or(config.kinds.keys().next());
    let is_known = usual.is_some_and(|kind| config.kinds.contains_key(kind));
    ensure(is_known, "--kind", "is not one of the config's `kinds`")?;
    let listed = config.projects.iter().flatten().next().map(|(project, _)| project);
    for Run { spec, project, .. } in runs {
        if options.config.is_none() {
            let JobSpec { name, gpus, priority, .. } = std::mem::take(spec);
            *spec = JobSpec { name, gpus, priority, ..JobSpec::default() };
        }
        spec.kind = spec.kind.take().or(usual.map(ToString::to_string));
        if !options.history {
            *project = global.project.as_ref().or(listed).cloned().unwrap_or_default();
        }
    }
    Ok(())
}

async fn history(global: &Global) -> anyhow::Result<Vec<Run>> {
    let (client, states) = (Client::find(global)?, joined(State::FINAL, ","));
    let request = || client.in_project(Method::GET, "jobs").query(&[("state", &states)]);
    let mut runs = client.list(request, usize::MAX, run_of).await?;
    // They come newest first, and jobs of one moment are replayed in the order given.
    runs.reverse();
    Ok(runs)
}

/// `None` for a job that never started.
fn run_of(job: Job) -> Option<Run> {
    let Job { times, needs, .. } = job;
    job.started_at?;
    let spec = JobSpec {
        name: Some(job.name),
        kind: Some(job.kind.to_string()),
        pool: (job.route.reason == RouteReason::Pool).then(|| job.pool.to_string()),
        image: job.image,
        gpus: Some(needs.gpus),
        gpu_memory: needs.gpu_memory,
        cpus: needs.cpus,
        memory: needs.memory,
        priority: Some(Priority(job.priority)),
        ..JobSpec::default()
    };
    let duration = Duration::from_seconds(times.setup_s + times.run_s + times.save_s);
    Some(Run { at: job.submitted_at, duration, project: job.project, spec })
}

fn table(outcomes: &[Outcome], currency: Option<String>) -> String {
    let stock = outcomes.iter().find(|it| it.policy == "stock");
    let row = |it: &Outcome| {
        let ratio = |of: fn(&Outcome) -> f64| {
            let whole = stock.map(of).filter(|&whole| whole > 0.0);
            render::or_dash(whole.map(|whole| format!("{:.2}", of(it) / whole)))
        };
        [
            it.policy.clone(),
            it.jobs.to_string(),
            format!("{:.0}s", it.mean_wait_s),
            format!("{:.0}s", it.p95_wait_s),
            format!("{:.1}", it.wasted_gpu_hours),
            format!("{:.2} {}", it.cost, currency.as_deref().unwrap_or_default()),
            ratio(|it| it.mean_wait_s),
            ratio(|it| it.wasted_gpu_hours),
        ]
    };
    let header =
        ["POLICY", "JOBS", "MEAN WAIT", "P95", "WASTED GPU-H", "COST", "WAIT/STOCK", "WASTE/STOCK"];
    render::listing(header, outcomes.iter().map(row))
}
