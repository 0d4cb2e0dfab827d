//! Providers add and remove nodes.
//!
//! Each pool that scales has a task that carries out the planner's orders, one at a time, and keeps
//! telling it what the provider has. A provider decides nothing, and stores nothing.
//!
//! A new one implements [`Provider`], and gets an arm in [`task`]. One for a system that also runs
//! jobs borrows that executor's client.

mod autoscaler;
mod azure_batch;
mod command;
pub(crate) mod doctor;
mod scaleway;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use stoker_common::PoolName;
use stoker_common::config::{Config, ProviderKind};
use stoker_common::document::Invalid;
use stoker_planner::{Fault, Input, Listing, Machine, MachineState, Order};
use tokio::sync::mpsc;

use crate::engine::Handle;
use crate::executor::PoolContext;
use crate::executor::kubernetes::Cluster;
use crate::metrics::Metrics;
use crate::store::DataDir;
use autoscaler::Placeholders;
use azure_batch::BatchPool;
use command::Programs;
use scaleway::Kapsule;

/// The pause between listings grows from the first of these while nothing changes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_IN_FLUX: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

trait Provider: Send + Sync + 'static {
    /// It may be dropped half-way, and may run while an order does.
    fn list(&self) -> impl Future<Output = Result<Listing, Fault>> + Send;

    fn carry_out(&self, order: &Order) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Where the pool's machines are, once the provider has said.
    fn zone(&self) -> Option<String> {
        None
    }
}

/// Reads every pool's credentials.
pub(crate) fn check(config: &Config) -> Result<(), Invalid> {
    let mut kapsules =
        config.pools.iter().filter(|it| it.1.provider.r#type == ProviderKind::Scaleway);
    kapsules.try_for_each(|(name, pool)| Kapsule::new(name, &pool.provider).map(drop))
}

/// The pool's task, unless it is static. Credentials are read now, and nothing is contacted yet.
/// There is a `cluster` if any pool is in one.
pub(crate) fn task(
    pool: &PoolContext,
    cluster: Option<&Arc<Cluster>>,
    data_dir: &DataDir,
    engine: Handle,
    metrics: Arc<Metrics>,
    orders: mpsc::UnboundedReceiver<Order>,
) -> Result<Option<BoxFuture<'static, ()>>, Invalid> {
    let PoolContext { name, settings, .. } = pool;
    let (kind, zone) = (settings.provider.r#type, settings.selector.get(ZONE_LABEL).cloned());
    let (last, changed) = (None, Instant::now());
    let driver = Driver { pool: name.clone(), kind, zone, engine, metrics, last, changed };
    Ok(Some(match (kind, cluster, &settings.azure_batch) {
        (ProviderKind::Scaleway, ..) => {
            driver.run(Kapsule::new(name, &settings.provider)?, orders).boxed()
        }
        (ProviderKind::Autoscaler, Some(cluster), _) => {
            driver.run(Placeholders::new(name, settings, cluster.clone()), orders).boxed()
        }
        (ProviderKind::Command, ..) => {
            let programs = Programs::new(name, &settings.provider, data_dir.provider_lock(name));
            driver.run(programs, orders).boxed()
        }
        (ProviderKind::AzureBatch, _, Some(batch)) => {
            driver.run(BatchPool::new(pool, batch)?, orders).boxed()
        }
        _ => return Ok(None),
    }))
}

struct Driver {
    pool: PoolName,
    kind: ProviderKind,
    /// As the pool's selector has it.
    zone: Option<String>,
    engine: Handle,
    metrics: Arc<Metrics>,
    last: Option<Result<Listing, Fault>>,
    changed: Instant,
}

impl Driver {
    async fn run(mut self, provider: impl Provider, mut orders: mpsc::UnboundedReceiver<Order>) {
        loop {
            let order = tokio::select! {
                order = orders.recv() => order,
                never = self.keep_listing(&provider, false) => match never {},
            };
            let Some(order) = order else { return };
            tracing::info!(pool = %self.pool, "asking the provider to {order}");
            // A slow order must not hide a node that has joined meanwhile. A listing that is under
            // way when it ends is dropped, so the next one that the planner gets is a fresh one.
            self.changed = Instant::now();
            let asked = self.changed;
            let answer = tokio::select! {
                answer = provider.carry_out(&order) => answer,
                never = self.keep_listing(&provider, true) => match never {},
            };
            let request = match order {
                Order::Grow { .. } => "grow",
                Order::Withdraw { .. } => "withdraw",
                Order::Release { .. } => "release",
            };
            self.count(&provider, request, &answer, asked);
            self.changed = Instant::now();
            self.engine.tell(Input::Answered { pool: self.pool.clone(), answer }).await;
        }
    }

    fn count<T>(&self, to: &impl Provider, request: &str, got: &Result<T, Fault>, asked: Instant) {
        let zone = to.zone().or(self.zone.clone()).unwrap_or("unknown".to_owned());
        let callee = (&self.pool, self.kind, zone.as_str());
        let fault = got.as_ref().err().map(|it| it.kind);
        self.metrics.asked_provider(callee, request, fault, asked.elapsed());
    }

    async fn keep_listing(&mut self, provider: &impl Provider, is_ordering: bool) -> Infallible {
        if is_ordering {
            tokio::time::sleep(SHORTEST_PAUSE).await;
        }
        loop {
            let asked = Instant::now();
            let listing = provider.list().await;
            self.count(provider, "list", &listing, asked);
            if self.last.as_ref() != Some(&listing) {
                if let Err(fault) = &listing {
                    tracing::warn!(pool = %self.pool, "cannot list the nodes: {}", fault.message);
                }
                (self.last, self.changed) = (Some(listing.clone()), Instant::now());
            }
            let is_in_flux = is_ordering || listing.as_ref().is_ok_and(is_in_flux);
            self.engine.tell(Input::Listed { pool: self.pool.clone(), listing }).await;
            let longest = if is_in_flux { LONGEST_PAUSE_IN_FLUX } else { LONGEST_PAUSE };
            tokio::time::sleep((self.changed.elapsed() / 8).clamp(SHORTEST_PAUSE, longest)).await;
        }
    }
}

fn is_in_flux(listing: &Listing) -> bool {
    let is_unsettled = |it: &Machine| it.identity.is_none() || it.state != MachineState::Present;
    listing.unfilled() > 0 || listing.machines.iter().any(is_unsettled)
}
