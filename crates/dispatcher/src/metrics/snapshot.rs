//! How things stand at a scrape.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use stoker_common::api::{Allowance, NodeState, PoolStatus, Refusal};
use stoker_common::config::Config;
use stoker_common::{Day, PoolName, Project};
use stoker_planner::Load;

use super::projects::{Projects, SHARED};
use super::spend::{self, PARTS, Sums};
use super::{Labels, add, labels};
use crate::engine::{Handle, View};
use crate::store;

type Amounts = Family<Labels, Gauge<f64, AtomicU64>>;
type Totals = Family<Labels, Counter<f64, AtomicU64>>;

pub(crate) struct Snapshot {
    pools: Vec<PoolStatus>,
    loads: BTreeMap<(PoolName, Project), Load>,
    budgets: Vec<(Project, Allowance)>,
    month: Sums,
    spent: Sums,
    inbox: usize,
    unpublished: u64,
    store_size: u64,
}

impl Snapshot {
    /// All in one turn, so that no job or cost is counted twice or not at all.
    pub(crate) async fn take(engine: &Handle) -> Result<Self, Refusal> {
        let (metrics, config, inbox) =
            (engine.metrics.clone(), engine.config.clone(), engine.backlog());
        let last_event = *engine.last_event.borrow();
        let read = move |View { planner, store }: &View| {
            let now = SystemTime::now().into();
            let (today, mut unposted, mut month) = (Day::of(now), planner.unposted(), Sums::new());
            let spent = metrics.spend.read(&unposted, &metrics.projects);
            unposted.retain(|account, _| today.month().contains(&account.day));
            for book in [store.spent(today.month().start..=today)?, unposted] {
                spend::add_up(&mut month, &book, &metrics.projects);
            }
            let projects = config.projects.iter().flat_map(BTreeMap::keys);
            let budgets = projects.filter_map(|it| Some((it.clone(), planner.allowance(it, now)?)));
            Ok::<_, store::Error>(Self {
                pools: planner.pools(),
                loads: planner.loads(now),
                budgets: budgets.collect(),
                month,
                spent,
                inbox,
                unpublished: last_event.saturating_sub(metrics.published.load(Relaxed)),
                store_size: store.size()?,
            })
        };
        Ok(engine.ask(None, read).await??)
    }

    pub(super) fn gauges(&self, config: &Config, projects: &Projects) -> Registry {
        let mut registry = Registry::with_prefix("stoker");
        self.add_pools(&mut registry);
        self.add_loads(&mut registry, projects);
        self.add_money(&mut registry, projects);
        let mut one = |name, help, labels: Labels, value: f64| {
            add(&mut registry, name, help, Amounts::default())
                .get_or_create_owned(&labels)
                .set(value);
        };
        let about =
            labels(&[("version", &env!("CARGO_PKG_VERSION")), ("currency", &config.currency)]);
        one("build_info", "Always 1", about, 1.0);
        one("engine_inbox", "Messages waiting for the engine", vec![], self.inbox as f64);
        one("store_size_bytes", "The store's size on disk", vec![], self.store_size as f64);
        if config.failover.is_some() {
            one("leader", super::LEADER_HELP, vec![], 1.0);
        }
        if config.nats.is_some() {
            one(
                "nats_events_pending",
                "Events that NATS has yet to take",
                vec![],
                self.unpublished as f64,
            );
        }
        registry
    }

    fn add_pools(&self, registry: &mut Registry) {
        let mut gauge = |name, help| add(registry, name, help, Amounts::default());
        let nodes = gauge("nodes", "Nodes in each state");
        let most = gauge("pool_max_nodes", "A pool's `max`");
        let paused = gauge("pool_paused", "Whether a pool is paused");
        let ready = gauge("gpus_ready", "GPUs on nodes that take jobs or still run some");
        for pool in &self.pools {
            let (name, key) = (&pool.name, labels(&[("pool", &pool.name)]));
            for state in NodeState::ALL {
                let count = pool.nodes.iter().filter(|node| node.state == state).count();
                nodes
                    .get_or_create_owned(&labels(&[("pool", name), ("state", &state)]))
                    .set(count as f64);
            }
            if let Some(max) = pool.max {
                most.get_or_create_owned(&key).set(max.into());
            }
            paused.get_or_create_owned(&key).set(u8::from(pool.paused.is_some()).into());
            let gpus = pool.nodes.iter().map(|node| match node.allocatable {
                Some(offer) if node.ready => offer.gpus.saturating_sub(node.other.gpus),
                // A local pool has as many as it is asked for, up to its slots.
                None if node.ready => (pool.slots.unwrap_or(0) * pool.node.gpus.min(1))
                    .max(node.allocated.gpus.min(pool.running as u32)),
                _ => node.allocated.gpus,
            });
            ready.get_or_create_owned(&key).set(gpus.sum::<u32>().into());
        }
    }

    fn add_loads(&self, registry: &mut Registry, projects: &Projects) {
        let mut gauge = |name, help| add(registry, name, help, Amounts::default());
        let sums = [
            gauge("jobs_queued", "Jobs waiting for a node"),
            gauge("jobs_running", "Jobs starting or running"),
            gauge("gpus_allocated", "GPUs that jobs hold"),
            gauge("gpus_used", "GPUs that jobs hold, each counted by how busy it is"),
            gauge("gpus_unread", "GPUs that jobs hold and that have no reading"),
        ];
        let oldest = gauge("queue_oldest_wait_seconds", "The longest that a queued job has waited");
        let reasons = gauge("queue_reasons", "Queued jobs, by why they wait");
        let (known, none) = (projects.all(), Load::default());
        let empty = self
            .pools
            .iter()
            .flat_map(|pool| known.iter().map(|it| (&pool.name, it.clone(), &none)));
        let loads =
            self.loads.iter().map(|((pool, project), load)| (pool, projects.label(project), load));
        for (pool, project, load) in empty.chain(loads) {
            let key: [(_, &dyn Display); 2] = [("pool", pool), ("project", &project)];
            let Load { waiting, running, gpus, used_gpus, unread_gpus, .. } = load;
            let values = [
                waiting.len() as f64,
                (*running).into(),
                (*gpus).into(),
                *used_gpus,
                (*unread_gpus).into(),
            ];
            for (sum, value) in sums.iter().zip(values) {
                sum.get_or_create_owned(&labels(&key)).inc_by(value);
            }
            let oldest = oldest.get_or_create_owned(&labels(&key));
            oldest.set(oldest.get().max(load.oldest_wait.as_seconds()));
            for reason in waiting {
                reasons.get_or_create_owned(&labels(&[key[0], key[1], ("reason", reason)])).inc();
            }
        }
    }

    fn add_money(&self, registry: &mut Registry, projects: &Projects) {
        let cost = add(registry, "spend", "Money spent on nodes", Totals::default());
        let time = add(registry, "node_seconds", "The time that it paid for", Totals::default());
        let mut gauge = |name, help| add(registry, name, help, Amounts::default());
        let month = gauge("month_spend", "Money spent in this calendar month, in UTC");
        let payers = [projects.all(), vec![SHARED.to_owned()]].concat();
        for (pool, project) in
            self.pools.iter().flat_map(|pool| payers.iter().map(move |it| (&pool.name, it)))
        {
            for part in PARTS {
                let key = labels(&[("pool", pool), ("project", project), ("part", &part)]);
                let of = |sums: &Sums| {
                    sums.get(&(pool.clone(), project.clone(), part)).copied().unwrap_or_default()
                };
                time.get_or_create_owned(&key).inc_by(of(&self.spent)[0] * 3600.0);
                cost.get_or_create_owned(&key).inc_by(of(&self.spent)[1]);
                month.get_or_create_owned(&key).set(of(&self.month)[1].max(0.0));
            }
        }
        let budget = gauge("budget", "A project's `monthly_budget`");
        let spent = gauge("budget_spent", "How much of that it has spent");
        for (project, allowance) in &self.budgets {
            let key = labels(&[("project", project)]);
            budget.get_or_create_owned(&key).set(allowance.monthly_budget);
            spent.get_or_create_owned(&key).set(allowance.spent);
        }
    }
}
