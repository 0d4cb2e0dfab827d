//! How things stand at a scrape.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use stoker_common::api::{NodeState, PoolStatus};
use stoker_common::config::Config;
use stoker_common::{Day, Gpus, PoolName, Project, Timestamp};
use stoker_planner::{Load, PlannerState};

use super::projects::{Projects, SHARED};
use super::spend::{PARTS, Posted, Sums};
use super::{Label, Labels, Metrics, Series, family};

type Amounts = Family<Labels, Gauge<f64, AtomicU64>>;
type Totals = Family<Labels, Counter<f64, AtomicU64>>;

/// `planner` and `posted` are of one turn, so that no cost is counted twice or not at all.
pub(crate) struct Scrape {
    pub(crate) planner: PlannerState,
    pub(crate) posted: Posted,
    pub(crate) inbox: usize,
    pub(crate) last_event: u64,
    pub(crate) store_size: u64,
}

impl Scrape {
    pub(super) fn gauges(self, config: &Config, metrics: &Metrics) -> Registry {
        let Self { planner, posted, inbox, last_event, store_size } = self;
        let (now, projects) = (SystemTime::now().into(), &metrics.projects);
        let (pools, unposted) = (planner.pools(), planner.unposted());
        let spent = metrics.spend.read(&posted, &unposted, projects);
        let month = posted.month(Day::of(now), &unposted, projects);

        let mut registry = Registry::with_prefix("stoker");
        add_pools(&mut registry, &pools);
        add_loads(&mut registry, &pools, &planner.loads(now), projects);
        add_spend(&mut registry, &pools, &spent, &month, projects);
        add_budgets(&mut registry, config, &planner, now);
        let mut gauge = |name| family::<Amounts>(&mut registry, name);
        let about: [Label; 2] =
            [("version", &env!("CARGO_PKG_VERSION")), ("currency", &config.currency)];
        gauge("build_info").at(&about).set(1.0);
        gauge("engine_inbox").at(&[]).set(inbox as f64);
        gauge("store_size_bytes").at(&[]).set(store_size as f64);
        if config.failover.is_some() {
            gauge("leader").at(&[]).set(1.0);
        }
        if config.nats.is_some() {
            let unpublished = last_event.saturating_sub(metrics.published.load(Relaxed));
            let pending = gauge("nats_events_pending");
            pending.at(&[]).set(unpublished as f64);
        }
        registry
    }
}

fn add_pools(registry: &mut Registry, pools: &[PoolStatus]) {
    let mut gauge = |name| family::<Amounts>(registry, name);
    let nodes = gauge("nodes");
    let most = gauge("pool_max_nodes");
    let paused = gauge("pool_paused");
    let ready = gauge("gpus_ready");
    for pool in pools {
        let name: Label = ("pool", &pool.name);
        for state in NodeState::ALL {
            let count = pool.nodes.iter().filter(|node| node.state == state).count();
            nodes.at(&[name, ("state", &state)]).set(count as f64);
        }
        if let Some(max) = pool.max {
            most.at(&[name]).set(max.into());
        }
        paused.at(&[name]).set(u8::from(pool.paused.is_some()).into());
        let by_slots = Gpus::whole(pool.slots.unwrap_or(0) * pool.node.gpus.min(1));
        let gpus = pool.nodes.iter().map(|node| match node.allocatable {
            Some(offer) if node.ready => offer.gpus - node.other.gpus,
            // A local pool has as many as it is asked for, up to its slots.
            None if node.ready => {
                by_slots.max(node.allocated.gpus.min(Gpus::whole(pool.running as u32)))
            }
            _ => node.allocated.gpus,
        });
        let gpus =
            if pool.executor.places() { by_slots.as_f64() } else { gpus.map(Gpus::as_f64).sum() };
        ready.at(&[name]).set(gpus);
    }
}

fn add_loads(
    registry: &mut Registry,
    pools: &[PoolStatus],
    loads: &BTreeMap<(PoolName, Project), Load>,
    projects: &Projects,
) {
    let mut gauge = |name| family::<Amounts>(registry, name);
    let sums = [
        gauge("jobs_queued"),
        gauge("jobs_running"),
        gauge("gpus_allocated"),
        gauge("gpus_used"),
        gauge("gpus_unread"),
    ];
    let oldest = gauge("queue_oldest_wait_seconds");
    let reasons = gauge("queue_reasons");
    let (known, none) = (projects.all(), Load::default());
    let empty =
        pools.iter().flat_map(|pool| known.iter().map(|it| (&pool.name, it.clone(), &none)));
    let loads = loads.iter().map(|((pool, project), load)| (pool, projects.label(project), load));
    for (pool, project, load) in empty.chain(loads) {
        let key: [Label; 2] = [("pool", pool), ("project", &project)];
        let &Load { ref waiting, running, gpus, used_gpus, unread_gpus, .. } = load;
        let values =
            [waiting.len() as f64, running.into(), gpus.as_f64(), used_gpus, unread_gpus.as_f64()];
        for (sum, value) in sums.iter().zip(values) {
            sum.at(&key).inc_by(value);
        }
        let oldest = oldest.at(&key);
        oldest.set(oldest.get().max(load.oldest_wait.as_seconds()));
        for reason in waiting {
            reasons.at(&[key[0], key[1], ("reason", reason)]).inc();
        }
    }
}

fn add_spend(
    registry: &mut Registry,
    pools: &[PoolStatus],
    spent: &Sums,
    month: &Sums,
    projects: &Projects,
) {
    let cost = family::<Totals>(registry, "spend");
    let time = family::<Totals>(registry, "node_seconds");
    let monthly = family::<Amounts>(registry, "month_spend");
    let payers = [projects.all(), vec![SHARED.to_owned()]].concat();
    for (pool, project) in
        pools.iter().flat_map(|pool| payers.iter().map(move |it| (&pool.name, it)))
    {
        for part in PARTS {
            let key: [Label; 3] = [("pool", pool), ("project", project), ("part", &part)];
            let of = |sums: &Sums| {
                sums.get(&(pool.clone(), project.clone(), part)).copied().unwrap_or_default()
            };
            time.at(&key).inc_by(of(spent)[0] * 3600.0);
            cost.at(&key).inc_by(of(spent)[1]);
            monthly.at(&key).set(of(month)[1].max(0.0));
        }
    }
}

fn add_budgets(registry: &mut Registry, config: &Config, planner: &PlannerState, now: Timestamp) {
    let mut gauge = |name| family::<Amounts>(registry, name);
    let budget = gauge("budget");
    let spent = gauge("budget_spent");
    for project in config.projects.iter().flat_map(BTreeMap::keys) {
        let Some(allowance) = planner.allowance(project, now) else { continue };
        budget.at(&[("project", project)]).set(allowance.monthly_budget);
        spent.at(&[("project", project)]).set(allowance.spent);
    }
}
