//! What `/metrics` serves. Labels come from the config and from enums, never from a job's text.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use stoker_common::api::{NodeState, PoolStatus};
use stoker_common::{Job, KindName, PoolName, Reason};
use stoker_planner::Notice;

type Labels<const N: usize> = [(&'static str, String); N];

pub(crate) struct Metrics {
    registry: Registry,
    queued: Family<Labels<1>, Gauge>,
    running: Family<Labels<1>, Gauge>,
    finished: Family<Labels<3>, Counter>,
    nodes: Family<Labels<2>, Gauge>,
    paused: Family<Labels<1>, Gauge>,
    node_failures: Family<Labels<1>, Counter>,
    provider_failures: Family<Labels<2>, Counter>,
    gitlab_waiting: Family<Labels<1>, Gauge>,
    gitlab_paused: Family<Labels<1>, Gauge>,
    gitlab_requests: Family<Labels<2>, Counter>,
    commits: Histogram,
    store_size: Gauge,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("stoker"),
            queued: Family::default(),
            running: Family::default(),
            finished: Family::default(),
            nodes: Family::default(),
            paused: Family::default(),
            node_failures: Family::default(),
            provider_failures: Family::default(),
            gitlab_waiting: Family::default(),
            gitlab_paused: Family::default(),
            gitlab_requests: Family::default(),
            commits: Histogram::new(exponential_buckets(0.0005, 2.0, 12)),
            store_size: Gauge::default(),
        };
        let registry = &mut metrics.registry;
        registry.register("jobs_queued", "Jobs waiting for a node", metrics.queued.clone());
        registry.register("jobs_running", "Jobs starting or running", metrics.running.clone());
        registry.register(
            "jobs_finished",
            "Jobs that have reached a final state",
            metrics.finished.clone(),
        );
        registry.register("nodes", "Nodes in each state", metrics.nodes.clone());
        registry.register("pool_paused", "Whether a pool is paused", metrics.paused.clone());
        registry.register("node_failures", "Nodes quarantined", metrics.node_failures.clone());
        registry.register(
            "provider_failures",
            "Orders that a provider did not carry out",
            metrics.provider_failures.clone(),
        );
        registry.register(
            "gitlab_jobs_waiting",
            "Jobs taken from GitLab that have no node, and none on its way",
            metrics.gitlab_waiting.clone(),
        );
        registry.register(
            "gitlab_polling_paused",
            "Whether so many wait that no more are taken",
            metrics.gitlab_paused.clone(),
        );
        registry.register("gitlab_requests", "Calls to GitLab", metrics.gitlab_requests.clone());
        registry.register_with_unit(
            "commit_duration",
            "Time to write and sync one commit",
            Unit::Seconds,
            metrics.commits.clone(),
        );
        registry.register_with_unit(
            "store_size",
            "The store's size on disk",
            Unit::Bytes,
            metrics.store_size.clone(),
        );
        metrics
    }

    pub(crate) fn committed(&self, took: Duration) {
        self.commits.observe(took.as_secs_f64());
    }

    pub(crate) fn polling(&self, kind: &KindName, waiting: usize, is_paused: bool) {
        let labels = [("kind", kind.to_string())];
        self.gitlab_waiting.get_or_create_owned(&labels).set(waiting as i64);
        self.gitlab_paused.get_or_create_owned(&labels).set(is_paused.into());
    }

    pub(crate) fn asked_gitlab(&self, call: &'static str, status: Option<u16>) {
        let status = status.map_or("none".to_owned(), |status| status.to_string());
        self.gitlab_requests
            .get_or_create_owned(&[("call", call.to_owned()), ("status", status)])
            .inc();
    }

    pub(crate) fn changed(&self, job: &Job) {
        if let Some(reason) = job.reason.filter(|_| job.state.is_final()) {
            let labels = [
                ("pool", job.pool.to_string()),
                ("state", job.state.to_string()),
                ("reason", reason.to_string()),
            ];
            self.finished.get_or_create_owned(&labels).inc();
        }
    }

    pub(crate) fn noticed(&self, pool: &PoolName, notice: &Notice) {
        let pool = ("pool", pool.to_string());
        match notice {
            Notice::NodeFailed(_) => drop(self.node_failures.get_or_create_owned(&[pool]).inc()),
            Notice::Trouble(cause)
                if matches!(cause.reason, Reason::OutOfStock | Reason::ProviderError) =>
            {
                let labels = [pool, ("reason", cause.reason.to_string())];
                self.provider_failures.get_or_create_owned(&labels).inc();
            }
            _ => {}
        }
    }

    pub(crate) fn render(&self, pools: &[PoolStatus], store_size: u64) -> String {
        for pool in pools {
            let labels = [("pool", pool.name.to_string())];
            self.queued.get_or_create_owned(&labels).set(pool.queued as i64);
            self.running.get_or_create_owned(&labels).set(pool.running as i64);
            self.paused.get_or_create_owned(&labels).set(pool.paused.is_some().into());
            self.node_failures.get_or_create_owned(&labels);
            for state in NodeState::ALL {
                let count = pool.nodes.iter().filter(|node| node.state == state).count();
                let labels = [("pool", pool.name.to_string()), ("state", state.to_string())];
                self.nodes.get_or_create_owned(&labels).set(count as i64);
            }
        }
        self.store_size.set(store_size as i64);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}
