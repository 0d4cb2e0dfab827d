//! What `/metrics` serves. Labels come from the config and from enums, never from a job's text.
//!
//! What has happened is counted here as it does. How things stand is read at each scrape. Counters
//! start at zero before their first event, because Prometheus takes a series' first value for its
//! past, and with a few jobs a day that would be most of them.
//!
//! It imports only `util`: whoever has something to count brings it here.

mod gauges;
mod jobs;
mod projects;
mod spend;

use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use secrecy::{ExposeSecret, SecretString};
use stoker_common::config::{Config, ProviderKind};
use stoker_common::document::{Invalid, ensure};
use stoker_common::{Job, KindName, PoolName, Reason, Timestamp};
use stoker_planner::{Book, FaultKind, Notice};

pub(crate) use gauges::Scrape;

use crate::util::secrets::reveal;

/// Storage is used from places that have no other need of the dispatcher's state.
pub(crate) static STORAGE_FAILURES: LazyLock<Counter> = LazyLock::new(Counter::default);
/// The requests that a provider takes.
const REQUESTS: [&str; 4] = ["list", "grow", "withdraw", "release"];

/// `catalog.txt` has each metric's name, type, labels and help. The reference is made from it too.
fn help(name: &str) -> &'static str {
    let line = include_str!("catalog.txt").lines().find(|it| it.split(' ').next() == Some(name));
    line.and_then(|it| it.rsplit("| ").next()).expect("every metric is in the catalog")
}

/// All that a dispatcher serves while it does not lead, so that nothing is counted twice.
pub(crate) fn of_a_standby() -> String {
    let help = help("leader");
    format!("# HELP stoker_leader {help}.\n# TYPE stoker_leader gauge\nstoker_leader 0\n# EOF\n")
}

/// The config's `metrics_token`. It is read anew for each scrape, so a rotated file needs no
/// restart.
pub(crate) fn token(config: &Config) -> Result<Option<SecretString>, Invalid> {
    let Some(source) = &config.metrics_token else { return Ok(None) };
    let token = reveal("metrics_token", source)?;
    let fix = "is empty; make one with `openssl rand -hex 32`";
    ensure(!token.expose_secret().is_empty(), "metrics_token", fix).map(|()| Some(token))
}

type Label<'a> = (&'static str, &'a dyn Display);
type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge>;
type Histograms = Family<Labels, Histogram>;

fn labels(pairs: &[Label]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, value.to_string())).collect()
}

trait Series<M> {
    /// The series with those labels, which starts at zero when it is first asked for.
    fn at(&self, pairs: &[Label]) -> M;
}

impl<M: Clone> Series<M> for Family<Labels, M> {
    fn at(&self, pairs: &[Label]) -> M {
        self.get_or_create_owned(&labels(pairs))
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, metric: M) -> M {
    registry.register(name, help(name), metric.clone());
    metric
}

fn family<M: Metric + Clone + Default>(registry: &mut Registry, name: &str) -> M {
    add(registry, name, M::default())
}

/// From a warm start to a long queue.
fn waits() -> Histogram {
    Histogram::new([1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 14400.0])
}

fn calls() -> Histogram {
    Histogram::new(exponential_buckets(0.025, 3.0, 9))
}

fn moments() -> Histogram {
    Histogram::new(exponential_buckets(0.0005, 2.0, 14))
}

pub(crate) struct Metrics {
    registry: Registry,
    projects: projects::Projects,
    is_scraped: AtomicBool,
    jobs: jobs::Jobs,
    spend: spend::Meter,
    node_failures: Counters,
    prepulls: Counters,
    prepull_times: Histograms,
    provider_failures: Counters,
    provider_calls: Counters,
    provider_times: Histograms,
    gitlab_waiting: Gauges,
    gitlab_paused: Gauges,
    gitlab_failing: Gauges,
    gitlab_renewed: Gauges,
    gitlab_requests: Counters,
    expiries: Gauges,
    nats_connected: Gauges,
    nats_messages: Counters,
    /// The number of the last event that NATS has.
    pub(crate) published: AtomicU64,
    turns: Histogram,
    commits: Histogram,
}

impl Metrics {
    pub(crate) fn new(config: &Config) -> Self {
        let mut registry = Registry::with_prefix("stoker");
        let it = &mut registry;
        add(it, "storage_failures", STORAGE_FAILURES.clone());
        let metrics = Self {
            node_failures: family(it, "node_failures"),
            prepulls: family(it, "prepulls"),
            provider_failures: family(it, "provider_failures"),
            provider_calls: family(it, "provider_calls"),
            gitlab_requests: family(it, "gitlab_requests"),
            nats_messages: family(it, "nats_messages"),
            prepull_times: add(it, "prepull_duration_seconds", Family::new_with_constructor(waits)),
            provider_times: add(
                it,
                "provider_call_duration_seconds",
                Family::new_with_constructor(calls),
            ),
            gitlab_waiting: family(it, "gitlab_jobs_waiting"),
            gitlab_paused: family(it, "gitlab_polling_paused"),
            gitlab_failing: family(it, "gitlab_polling_failing"),
            gitlab_renewed: family(it, "gitlab_token_renewed"),
            expiries: family(it, "credential_expiry_timestamp_seconds"),
            nats_connected: family(it, "nats_connected"),
            turns: add(it, "engine_turn_duration_seconds", moments()),
            commits: add(it, "commit_duration_seconds", moments()),
            jobs: jobs::Jobs::new(it, config),
            projects: projects::Projects::new(config),
            spend: spend::Meter::default(),
            is_scraped: false.into(),
            published: 0.into(),
            registry,
        };
        metrics.start_at_zero(config);
        for (name, pool) in &config.pools {
            let field = format!("pools.{name}.provider.secret_key");
            metrics.expires(&field, pool.provider.key_expires_at);
        }
        metrics
    }

    fn start_at_zero(&self, config: &Config) {
        for pool in config.pools.keys() {
            self.node_failures.at(&[("pool", pool)]);
            self.prepull_times.at(&[("pool", pool)]);
            for outcome in ["pulled", "failed"] {
                self.prepulls.at(&[("pool", pool), ("outcome", &outcome)]);
            }
            for reason in [Reason::OutOfStock, Reason::ProviderError] {
                self.provider_failures.at(&[("pool", pool), ("reason", &reason)]);
            }
        }
        if config.nats.is_some() {
            self.nats_is_connected(false);
            for outcome in ["accepted", "rejected"] {
                self.nats_messages.at(&[("outcome", &outcome)]);
            }
        }
    }

    pub(crate) fn turned(&self, took: Duration) {
        self.turns.observe(took.as_secs_f64());
    }

    pub(crate) fn committed(&self, took: Duration) {
        self.commits.observe(took.as_secs_f64());
    }

    /// Takes a job's record at a change of state.
    pub(crate) fn changed(&self, job: &Job) {
        self.jobs.changed(job, &self.projects.label(&job.project));
    }

    /// Takes what the store has of this month's spending, before the first commit.
    pub(crate) fn spent_earlier(&self, book: &Book) {
        self.spend.carry_over(book, &self.projects);
    }

    pub(crate) fn posted(&self) -> spend::Posted {
        self.spend.posted()
    }

    pub(crate) fn spent(&self, book: &Book) {
        self.spend.post(book, &self.projects);
    }

    pub(crate) fn noticed(&self, pool: &PoolName, notice: &Notice) {
        let pool: Label = ("pool", pool);
        let counter = match notice {
            Notice::NodeFailed(_) => self.node_failures.at(&[pool]),
            Notice::Pulled { took, is_there: true } => {
                self.prepull_times.at(&[pool]).observe(took.as_seconds());
                self.prepulls.at(&[pool, ("outcome", &"pulled")])
            }
            Notice::Pulled { .. } => self.prepulls.at(&[pool, ("outcome", &"failed")]),
            Notice::Trouble(cause)
                if matches!(cause.reason, Reason::OutOfStock | Reason::ProviderError) =>
            {
                self.provider_failures.at(&[pool, ("reason", &cause.reason)])
            }
            _ => return,
        };
        counter.inc();
    }

    /// `request` is one of [`REQUESTS`].
    pub(crate) fn asked_provider(
        &self,
        (pool, provider, zone): (&PoolName, ProviderKind, &str),
        request: &str,
        fault: Option<FaultKind>,
        took: Duration,
    ) {
        let [pool, provider, zone]: [Label; 3] =
            [("pool", pool), ("provider", &provider), ("zone", &zone)];
        let outcomes = [
            (None, "ok"),
            (Some(FaultKind::Shortage), "shortage"),
            (Some(FaultKind::Transient), "transient"),
            (Some(FaultKind::Refused), "refused"),
        ];
        for other in REQUESTS {
            let asked: Label = ("request", &other);
            self.provider_times.at(&[pool, provider, zone, asked]);
            for (kind, outcome) in outcomes {
                let key: [Label; 5] = [pool, provider, zone, asked, ("outcome", &outcome)];
                self.provider_calls.at(&key).inc_by(u64::from(other == request && kind == fault));
            }
        }
        let times = self.provider_times.at(&[pool, provider, zone, ("request", &request)]);
        times.observe(took.as_secs_f64());
    }

    pub(crate) fn polling(&self, kind: &KindName, waiting: usize, is_paused: bool) {
        self.gitlab_waiting.at(&[("kind", kind)]).set(waiting as i64);
        self.gitlab_paused.at(&[("kind", kind)]).set(is_paused.into());
    }

    pub(crate) fn polled(&self, kind: &KindName, has_failed: bool) {
        self.gitlab_failing.at(&[("kind", kind)]).set(has_failed.into());
    }

    pub(crate) fn holds_renewed_token(&self, kind: &KindName, is_renewed: bool) {
        self.gitlab_renewed.at(&[("kind", kind)]).set(is_renewed.into());
    }

    /// When the credential in the config's `field` stops working, unless someone replaces it.
    pub(crate) fn expires(&self, field: &str, at: Option<Timestamp>) {
        let key: [Label; 1] = [("credential", &field)];
        match at {
            Some(at) => _ = self.expiries.at(&key).set((at.millis() / 1000) as i64),
            None => _ = self.expiries.remove(&labels(&key)),
        }
    }

    pub(crate) fn asked_gitlab(&self, call: &'static str, status: Option<u16>) {
        let status = status.map_or("none".to_owned(), |status| status.to_string());
        self.gitlab_requests.at(&[("call", &call), ("status", &status)]).inc();
    }

    pub(crate) fn nats_is_connected(&self, is_connected: bool) {
        self.nats_connected.at(&[]).set(is_connected.into());
    }

    pub(crate) fn took_from_nats(&self, is_accepted: bool) {
        let outcome = if is_accepted { "accepted" } else { "rejected" };
        self.nats_messages.at(&[("outcome", &outcome)]).inc();
    }

    pub(crate) fn render(&self, config: &Config, scrape: Scrape) -> String {
        let (mut text, gauges) = (String::new(), scrape.gauges(config, self));
        let new = self.projects.take_new();
        new.iter().for_each(|project| self.jobs.expect(project));
        encode_registry(&mut text, &gauges)
            .and_then(|()| encode_registry(&mut text, &self.registry))
            .and_then(|()| encode_eof(&mut text))
            .expect("writing to a string cannot fail");
        // At the very first scrape, what has been counted is this dispatcher's past.
        match self.is_scraped.swap(true, Ordering::Relaxed) && !new.is_empty() {
            true => text.lines().map(|line| at_zero(line, &new)).collect(),
            false => text,
        }
    }
}

/// Shows a count of one of `projects` as zero, so that all of it is an increase at the next scrape.
fn at_zero(line: &str, projects: &[String]) -> String {
    let name = line.split('{').next().unwrap_or_default();
    let counts = ["_total", "_bucket", "_sum", "_count"].iter().any(|end| name.ends_with(end));
    let is_new = || projects.iter().any(|it| line.contains(&format!("project=\"{it}\"")));
    match line.rsplit_once(' ') {
        Some((series, _)) if counts && is_new() => format!("{series} 0\n"),
        _ => format!("{line}\n"),
    }
}
