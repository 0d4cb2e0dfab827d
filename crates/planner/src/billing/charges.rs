//! Turns time on nodes into amounts for accounts.

use stoker_common::config::Config;
use stoker_common::{Attempt, Day, Job, PoolName, Project, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Account, Book, Meter, requests};

#[derive(Clone, Copy)]
pub(super) enum Part {
    Training,
    Overhead,
    Boot,
    Idle,
    Build,
}

impl Part {
    /// What a node's time goes on while no job has it.
    pub(super) fn of(meter: Meter) -> Self {
        if meter.is_booting { Self::Boot } else { Self::Idle }
    }
}

/// Who pays for time on a node, or on a fraction of one.
pub(super) struct Charge<'a> {
    config: &'a Config,
    pool: &'a PoolName,
    pub(super) project: Option<&'a Project>,
    fraction: f64,
}

impl<'a> Charge<'a> {
    /// For a whole node, and to no project.
    pub(super) fn to(config: &'a Config, pool: &'a PoolName) -> Self {
        Self { config, pool, project: None, fraction: 1.0 }
    }

    /// Splits `from..to` at each midnight.
    pub(super) fn enter(&self, book: &mut Book, part: Part, mut from: Timestamp, to: Timestamp) {
        let price = self.config.pools.get(self.pool).and_then(|pool| pool.price);
        while from < to {
            let (day, pool, project) = (Day::of(from), self.pool.clone(), self.project.cloned());
            let until = to.min(day.next().start());
            let spend = book.entry(Account { day, pool, project }).or_default();
            let (hours, cost) = match part {
                Part::Training => (&mut spend.training_hours, &mut spend.training_cost),
                Part::Overhead => (&mut spend.overhead_hours, &mut spend.overhead_cost),
                Part::Boot => (&mut spend.boot_hours, &mut spend.boot_cost),
                Part::Idle => (&mut spend.idle_hours, &mut spend.idle_cost),
                Part::Build => (&mut spend.build_hours, &mut spend.build_cost),
            };
            let time = until.since(from).as_hours() * self.fraction;
            *hours += time;
            *cost += time * price.map_or(0.0, |price| price.hourly);
            from = until;
        }
    }
}

/// An attempt's time, up to `now` if it has not ended.
pub(super) fn enter_attempt(
    book: &mut Book,
    cluster: &Cluster,
    (job, attempt): (&Job, &Attempt),
    now: Timestamp,
) {
    let config = &*cluster.config;
    let Some(pool) = config.pools.get(&attempt.pool) else { return };
    let fraction = requests::nodes_held(pool, attempt);
    let charge = Charge { config, pool: &attempt.pool, project: Some(&job.project), fraction };
    let ended = attempt.finished_at.unwrap_or(now);
    let began = attempt.started_at.map_or(ended, |started| ended.min(started + attempt.setup));
    let exited = began + attempt.ran(now);
    if job.is_builder() {
        charge.enter(book, Part::Build, attempt.placed_at, ended);
    } else {
        charge.enter(book, Part::Overhead, attempt.placed_at, began);
        charge.enter(book, Part::Training, began, exited);
        charge.enter(book, Part::Overhead, exited, ended);
    }
    if pool.executor.shows_nodes() {
        let record = attempt.node.as_ref().and_then(|node| cluster.nodes.record(node));
        let pool = record.map_or(&attempt.pool, |record| &record.pool);
        let refund = Charge { config, pool, project: None, fraction: -fraction };
        refund.enter(book, Part::Idle, attempt.placed_at, ended);
    }
}

/// What live attempts have cost so far, of all projects or `only` one.
pub(super) fn live(cluster: &Cluster, only: Option<&Project>, now: Timestamp) -> Book {
    let mut book = Book::new();
    for entry in cluster.jobs.live().filter(|entry| !entry.is_unplaced()) {
        let project = &entry.job.project;
        if let Some(attempt) = entry.live_attempt().filter(|_| only.is_none_or(|it| it == project))
        {
            enter_attempt(&mut book, cluster, (&entry.job, attempt), now);
        }
    }
    book
}

/// The same for all projects, with the time of the nodes that are being paid for.
pub(crate) fn unposted(cluster: &Cluster) -> Book {
    let mut book = live(cluster, None, cluster.now);
    for (pool, record) in cluster.pools.records() {
        let charge = Charge::to(&cluster.config, pool);
        for &meter in record.meters.values() {
            charge.enter(&mut book, Part::of(meter), meter.booked_until, cluster.now);
        }
    }
    book
}
