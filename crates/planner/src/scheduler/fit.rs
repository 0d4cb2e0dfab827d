//! Whether a job fits a node, and how well. Placement, preemption, scale-up and estimates all ask
//! here, of real nodes and of those that there would be, so they cannot disagree.

use std::cmp::Reverse;
use std::fmt;

use stoker_common::config::Pool;
use stoker_common::{Budget, Gpus, Job, PoolName, Project, Reason, Resources, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Holding, Quantity, requests};
use crate::nodes::{Obstacle, Set};

/// Whether the pods of attempts that have just ended still count.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum When {
    Now,
    Soon,
}

/// How many different nodes a job needs.
pub(crate) fn span(job: &Job, pool: &Pool) -> usize {
    if pool.executor.shows_nodes() { job.needs.ranks() as usize } else { 1 }
}

/// The first `count` of `choices`, in the order of their keys.
pub(crate) fn best<K: Ord, T>(mut choices: Vec<(K, T)>, count: usize) -> Vec<T> {
    if count < choices.len() {
        choices.select_nth_unstable_by(count, |a, b| a.0.cmp(&b.0));
        choices.truncate(count);
    }
    choices.sort_by(|a, b| a.0.cmp(&b.0));
    choices.into_iter().map(|(_, choice)| choice).collect()
}

/// A node as one pool's jobs find it.
#[derive(Clone, Debug, Default)]
pub(crate) struct NodeInfo {
    allocatable: Resources,
    max_attempts: u32,
    /// What work that is not Stoker's holds.
    other: Resources,
    /// What attempts hold, or are assumed to.
    pub(crate) used: Holding,
    /// What is kept for jobs ahead in the queue.
    pub(crate) reserved: Holding,
    /// The pool already uses its `max` of other nodes.
    pub(crate) is_beyond_max: bool,
    freed_at: Timestamp,
}

/// What a job takes of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    /// For each rank. A local job has all its ranks on the one node.
    pub(crate) resources: Resources,
    /// The shared card that it goes on, if it has only part of one.
    pub(crate) card: Option<u32>,
    pub(crate) holding: Holding,
}

/// Why a job cannot have a node, from the furthest miss to the nearest. It displays as the rest of
/// a sentence that starts with the node's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Misfit<'a> {
    #[error("{0}")]
    Unavailable(Obstacle<'a>),
    /// It could not take the job even if it were empty.
    #[error("{0}")]
    TooSmall(Shortage),
    /// It could if what is not Stoker's left.
    #[error("{0}")]
    Taken(Shortage),
    /// It can once some attempts have ended.
    #[error("{0}")]
    Busy(Shortage),
    #[error("is not used, because the pool is at its `max`")]
    BeyondMax,
    #[error("has room, but it is held for a job ahead in the queue")]
    Reserved,
}

impl Misfit<'_> {
    pub(crate) fn nearness(&self) -> u8 {
        match self {
            Self::Unavailable(_) => 0,
            Self::TooSmall(_) => 1,
            Self::Taken(_) => 2,
            Self::Busy(_) => 3,
            Self::BeyondMax => 4,
            Self::Reserved => 5,
        }
    }
}

/// What a job takes, and the less that there is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shortage {
    pub(crate) takes: Resources,
    pub(crate) room: Resources,
    which: &'static str,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { takes, room, which } = *self;
        let (has, needs) = if takes.gpus > room.gpus {
            (format!("{} GPU", room.gpus), takes.gpus.to_string())
        } else if takes.memory > room.memory {
            (format!("{} of memory", room.memory.approximate()), takes.memory.approximate())
        } else if takes.cpus > room.cpus {
            (format!("{} CPU", room.cpus), takes.cpus.to_string())
        } else {
            return f.write_str("runs as many pods as it can");
        };
        write!(f, "has {has} {which} and the job needs {needs}")
    }
}

impl NodeInfo {
    /// A node that takes the pool's jobs, or else why it does not.
    pub(crate) fn ready<'a>(
        cluster: &'a Cluster,
        pool: &PoolName,
        name: &str,
        when: When,
    ) -> Result<Self, Misfit<'a>> {
        match cluster.obstacle(pool, name) {
            Some(obstacle) => Err(Misfit::Unavailable(obstacle)),
            None => Ok(Self::of(cluster, pool, name, when)),
        }
    }

    /// A node as it would be if nothing kept jobs off it. One that has not been seen has no room.
    pub(crate) fn of(cluster: &Cluster, pool: &PoolName, name: &str, when: When) -> Self {
        let entry = cluster.nodes.get(name);
        let Some(node) = &entry.observed else { return Self::default() };
        let is_clearing = when == When::Soon && entry.clearing_until() > Some(cluster.now);
        let max = cluster.config.pools.get(pool).and_then(|pool| pool.max);
        Self {
            allocatable: node.allocatable,
            max_attempts: node.max_attempts,
            other: if is_clearing { node.other - node.leaving } else { node.other },
            used: entry.used().clone(),
            reserved: Holding::default(),
            is_beyond_max: !entry.is_busy_for(pool)
                && max.is_some_and(|max| cluster.nodes.count(pool, Set::Busy) >= max),
            freed_at: entry.record.as_ref().map(|record| record.freed_at).unwrap_or_default(),
        }
    }

    /// The pool's next node. Its limit on pods is not known until it has joined.
    pub(crate) fn hypothetical(cluster: &Cluster, name: &PoolName, pool: &Pool) -> Self {
        let allocatable = cluster.pools.record(name).expected_size(pool);
        Self { allocatable, max_attempts: u32::MAX, ..Self::default() }
    }

    /// The same node once an attempt has given `room` back, with no other resources free.
    pub(crate) fn with_only(&self, room: &Holding) -> Self {
        let mut info = self.clone();
        info.used -= room;
        let attempts = info.used.total.attempts;
        info.used.total = self.offer() - room.total;
        info.used.total.attempts = attempts;
        info
    }

    fn offer(&self) -> Quantity {
        Quantity::new(self.allocatable - self.other, self.max_attempts)
    }

    /// What a job would take of the node, whether or not that is free.
    pub(crate) fn request(&self, job: &Job, pool: &Pool) -> Request {
        let resources = requests::on_node(job.needs, pool, self.allocatable, self.other);
        let part = Some(resources.gpus).filter(|it| it.is_fraction());
        let card = part.and_then(|part| self.used.card_for(&job.project, part));
        let mut holding = Holding::default();
        for _ in 0..job.needs.ranks() as usize / span(job, pool) {
            holding += &Holding::new(&job.project, resources, card);
        }
        Request { resources, card, holding }
    }

    /// The same, if it is free.
    pub(crate) fn filter(&self, job: &Job, pool: &Pool) -> Result<Request, Misfit<'static>> {
        let (request, left) = (self.request(job, pool), self.allocatable - self.other);
        let takes = request.holding.total.resources();
        let short = |room, which| Shortage { takes, room, which };
        let lack_beside = |held: &Holding| {
            let room = self.room_beside(held, &job.project, request.card, pool);
            (!request.holding.total.fits_in(room)).then(|| room.resources())
        };
        let mut promised = self.used.clone();
        promised += &self.reserved;
        if !takes.fits_in(self.allocatable) {
            Err(Misfit::TooSmall(short(self.allocatable, "in all")))
        } else if !takes.fits_in(left) {
            Err(Misfit::Taken(short(left, "left by other pods")))
        } else if self.is_beyond_max {
            Err(Misfit::BeyondMax)
        } else if let Some(room) = lack_beside(&self.used) {
            let which = if request.card.is_some() { "free for this project" } else { "free" };
            Err(Misfit::Busy(short(room, which)))
        } else if lack_beside(&promised).is_some() {
            Err(Misfit::Reserved)
        } else {
            Ok(request)
        }
    }

    /// What is free for a job that takes whole GPUs, or part of its project's `card`.
    fn room_beside(
        &self,
        held: &Holding,
        project: &Project,
        card: Option<u32>,
        pool: &Pool,
    ) -> Quantity {
        let (offer, taken) = (self.offer(), held.footprint());
        let mut room = offer - taken;
        room.gpus = room.gpus.floor();
        if card.is_some() {
            let own = held.room_on_cards(project).filter(|&(_, it)| Some(it) == card);
            room.gpus = own.map(|(left, _)| left).fold(room.gpus, Gpus::max);
            // The card is wanted by another, or under MIG there is no saying which card it would be.
            if taken.gpus > offer.gpus || (pool.has_mig() && held.is_shared_beyond(project)) {
                room.gpus = Gpus(0);
            }
        }
        room
    }

    /// How good a place the node called `name` is for a job that fits it. The least is the best.
    pub(crate) fn score(
        &self,
        name: &str,
        job: &Job,
        request: &Request,
        has_image: bool,
    ) -> impl Ord + use<> {
        let has_failed_it = job.attempts.last().is_some_and(|last| {
            last.failed_node().is_some_and(|it| it == name)
                && last.reason.and_then(Reason::budget) == Some(Budget::Infrastructure)
        });
        // Packing tightly keeps whole nodes free for large jobs. Of those that are idle, using the
        // one freed last lets the others run out their timeouts.
        let is_idle = self.used == Holding::default();
        let leaves = (self.offer() - self.used.total - self.reserved.total - request.holding.total)
            .resources();
        let packing = (is_idle, leaves.gpus, Some(leaves.cpus).filter(|_| !is_idle));
        (has_failed_it, !has_image, packing, Reverse(self.freed_at))
    }

    /// Counts a job as placed on the node.
    pub(crate) fn assume(&mut self, request: &Request) {
        self.used += &request.holding;
    }

    /// Counts a job as placed on the node, if it fits, and returns whether it does.
    pub(crate) fn try_assume(&mut self, job: &Job, pool: &Pool) -> bool {
        self.filter(job, pool).map(|request| self.assume(&request)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{pool, submit, with};

    #[test]
    fn a_real_node_and_one_that_is_yet_to_be_bought_fill_alike() {
        with("", &["a"], |cluster, step| {
            let settings = &step.config.pools[&pool()];
            let id = submit(cluster, step, "x", "");
            let needs = |gpus| {
                let mut job = cluster.jobs.get(id).unwrap().job.clone();
                job.needs.gpus = Gpus::whole(gpus);
                job
            };
            let real = NodeInfo::of(cluster, &pool(), "a", When::Now);
            for mut info in [real, NodeInfo::hypothetical(cluster, &pool(), settings)] {
                assert_eq!(
                    [3, 3, 3].map(|it| info.try_assume(&needs(it), settings)),
                    [true, true, false]
                );
                let why = |info: &NodeInfo, gpus| {
                    info.filter(&needs(gpus), settings).unwrap_err().to_string()
                };
                assert_eq!(why(&info, 3), "has 2 GPU free and the job needs 3");
                assert_eq!(why(&info, 9), "has 8 GPU in all and the job needs 9");
                info.reserved.total.gpus = Gpus(500);
                assert_eq!(info.filter(&needs(2), settings), Err(Misfit::Reserved));
                assert!(info.try_assume(&needs(1), settings));
            }
        });
    }
}
