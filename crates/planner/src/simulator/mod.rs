//! Replays jobs through the planner, and through models of what it is compared with.
//!
//! A machine is billed from the moment that it is asked for. It joins after `boot`, and shows its
//! GPUs `driver` later. An image takes `pull`, and can be pulled from the join on. Nothing fails, and
//! starting a pod takes no time.

mod autoscaler;
mod clairvoyant;
mod replay;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use stoker_common::api::Resolved;
use stoker_common::config::{Config, ExecutorKind, Pool, ProviderKind};
use stoker_common::document::Invalid;
use stoker_common::{Duration, JobSpec, PoolName, Project, Resources, Timestamp};

use crate::{billing, routing};
use autoscaler::Autoscaler;

/// How long after the last job a node that is still kept is billed for.
const AFTERMATH: Duration = Duration::minutes(120);
const FOR_EVER: Duration = Duration::minutes(365 * 24 * 60);
const TUNED_MINUTES: [u64; 7] = [0, 1, 2, 5, 10, 20, 30];

/// How long a new node takes.
#[derive(Clone, Copy)]
pub struct Delays {
    /// From being asked for to joining the cluster.
    pub boot: Duration,
    /// From then to showing its GPUs.
    pub driver: Duration,
    /// To pull an image.
    pub pull: Duration,
}

impl Delays {
    fn until_usable(self, pool: &Pool) -> Duration {
        self.boot + if pool.node.gpus > 0 { self.driver } else { Duration::ZERO }
    }

    /// With the image pulled from the join on.
    fn until_warm(self, pool: &Pool) -> Duration {
        self.until_usable(pool).max(self.boot + self.pull)
    }
}

/// A job that has run.
pub struct Run {
    /// When it was submitted.
    pub at: Timestamp,
    /// How long it ran.
    pub duration: Duration,
    /// Whose it was.
    pub project: Project,
    /// What it asked for.
    pub spec: JobSpec,
}

/// What a policy comes to.
#[derive(Debug, Serialize)]
pub struct Outcome {
    /// Its name.
    pub policy: String,
    /// How many jobs ran.
    pub jobs: usize,
    /// How many did not, because they fit no pool or their project's limits never let them.
    pub skipped: usize,
    /// From submission to the start of the command.
    pub mean_wait_s: f64,
    /// The wait that 95 in 100 jobs were within.
    pub p95_wait_s: f64,
    /// The GPU time that was billed and ran no job.
    pub wasted_gpu_hours: f64,
    /// The whole bill.
    pub cost: f64,
}

/// What has happened under one policy.
#[derive(Default)]
struct Totals {
    waits: Vec<Duration>,
    busy_gpu_hours: f64,
    billed_gpu_hours: f64,
    cost: f64,
}

impl Totals {
    fn ran(&mut self, waited: Duration, duration: Duration, takes: Resources) {
        self.waits.push(waited);
        self.busy_gpu_hours += duration.as_hours() * takes.gpus.as_f64();
    }

    fn bill(&mut self, pool: &Pool, lifetime: Duration) {
        self.charge(pool, pool.price.map_or(lifetime, |price| billing::billed(price, lifetime)));
    }

    fn charge(&mut self, pool: &Pool, time: Duration) {
        self.billed_gpu_hours += time.as_hours() * f64::from(pool.node.gpus);
        self.cost += time.as_hours() * pool.price.map_or(0.0, |price| price.hourly);
    }

    fn outcome(mut self, policy: impl ToString, given: usize) -> Outcome {
        self.waits.sort();
        let (jobs, waited) =
            (self.waits.len(), self.waits.iter().map(|it| it.as_seconds()).sum::<f64>());
        let p95 = self.waits.get((jobs * 95).div_ceil(100).saturating_sub(1));
        Outcome {
            policy: policy.to_string(),
            jobs,
            skipped: given - jobs,
            mean_wait_s: waited / jobs.max(1) as f64,
            p95_wait_s: p95.map_or(0.0, |it| it.as_seconds()),
            wasted_gpu_hours: (self.billed_gpu_hours - self.busy_gpu_hours).max(0.0),
            cost: self.cost,
        }
    }
}

/// A run that has a pool.
type Routed = (Run, Resolved);

/// How many jobs fit no pool, and why the first did not.
pub type Misfits = Option<(usize, Invalid)>;

/// Stoker's outcome first, and then the others'. It is an error if no job fits.
pub fn simulate(
    config: Config,
    mut runs: Vec<Run>,
    delays: Delays,
) -> Result<(Vec<Outcome>, Misfits), Invalid> {
    let (config, given) = (Arc::new(made_up(config)), runs.len());
    runs.sort_by_key(|run| run.at);
    let (mut routed, mut refusal) = (Vec::new(), None);
    for mut run in runs {
        run.spec.timeout = Some(FOR_EVER);
        match routing::admit(&config, &run.project, &run.spec) {
            Ok(resolved) => routed.push((run, resolved)),
            Err(why) => drop(refusal.get_or_insert(why)),
        }
    }
    if routed.is_empty() {
        return Err(refusal.unwrap_or_else(|| Invalid::whole("there are no jobs to replay")));
    }
    let mut by_pool = BTreeMap::<&PoolName, Vec<&Routed>>::new();
    routed.iter().for_each(|it| by_pool.entry(&it.1.pool).or_default().push(it));
    let start = routed[0].0.at;
    let pool_by_pool = |name: String, model: &dyn Fn(&Pool, &[&Routed], &mut Totals)| {
        let mut totals = Totals::default();
        for (name, pool) in &config.pools {
            model(pool, by_pool.get(name).map_or(&[], Vec::as_slice), &mut totals);
        }
        totals.outcome(name, given)
    };
    let end = routed.iter().map(|(run, _)| run.at + run.duration).max().unwrap_or(start);

    let pulling = Autoscaler { pulls_ahead: true, ..Autoscaler::STOCK };
    let stock = [("stock".to_owned(), Autoscaler::STOCK), ("stock+daemonset".to_owned(), pulling)];
    let tune = |it| (format!("tuned-{it}m"), Autoscaler::tuned(Duration::minutes(it)));
    let mut outcomes =
        vec![replay::replay(config.clone(), &routed, delays).outcome("stoker", given)];
    for (name, autoscaler) in stock.into_iter().chain(TUNED_MINUTES.map(tune)) {
        let model = |pool: &Pool, runs: &[&Routed], totals: &mut Totals| {
            autoscaler.replay(pool, runs, (delays, start..end), totals);
        };
        outcomes.push(pool_by_pool(name, &model));
    }
    let bound = |pool: &Pool, runs: &[&Routed], totals: &mut Totals| {
        clairvoyant::bound(pool, runs, delays, totals)
    };
    outcomes.push(pool_by_pool("clairvoyant".to_owned(), &bound));
    Ok((outcomes, refusal.map(|first| (given - routed.len(), first))))
}

/// A pool that does not scale is taken to have its `max` throughout. With none, it scales here.
pub fn let_every_pool_scale(config: &mut Config) {
    for pool in config.pools.values_mut().filter(|pool| !pool.provider.r#type.scales()) {
        (pool.min, pool.provider.r#type) = (pool.max.unwrap_or(0), ProviderKind::Command);
    }
}

/// Every pool becomes one whose machines come and go as they are told, and never fail.
fn made_up(mut config: Config) -> Config {
    config.attempts.lease = FOR_EVER;
    for pool in config.pools.values_mut() {
        (pool.max, pool.slurm) = (pool.max.or(pool.slots.filter(|_| pool.executor.places())), None);
        (pool.executor, pool.provider.r#type, pool.slots) =
            (ExecutorKind::Kubernetes, ProviderKind::Command, None);
        (pool.boot_timeout, pool.start_timeout) = (FOR_EVER, FOR_EVER);
        (pool.on_node_start, pool.check, pool.on_node_ready) = (None, None, None);
    }
    for (name, kind) in &mut config.kinds {
        kind.image.get_or_insert_with(|| name.to_string());
    }
    config
}
