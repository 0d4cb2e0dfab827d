//! Decides what to buy, by placing the jobs that are left on the nodes that there will be.
//!
//! A job that fits a node on its way is nominated for it, and buys nothing. Nominations are worked
//! out anew each time and promise nothing: the job takes whichever node is free first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use stoker_common::config::Pool;
use stoker_common::{Cause, Gpus, Job, JobId, Needs, PoolName, Project, Reason, Timestamp};

use crate::autoscaler::Autoscaler;
use crate::cluster::Cluster;
use crate::jobs::SchedulingClass;
use crate::model::entry::Phase;
use crate::model::{JobEntry, NodePhase, NodeRecord, Purchase, Step};
use crate::nodes::{Blockage, NodeTable, Obstacle, Set};
use crate::scheduler::fit::{self, NodeInfo, When};
use crate::scheduler::{FairShareOrder, Reservations, hold_back, placement, preemption};
use crate::{packages, routing};

/// What a job can look forward to.
enum Offer {
    /// Nodes that there are or will be, and those to buy, as each will be with the job on it.
    Nodes(Vec<String>, Vec<NodeInfo>),
    /// The room that a job on this node will have left by that time.
    Ending(String, Timestamp),
    /// A slot in a pool whose executor finds machines itself.
    Slot,
}

/// Why a job has nothing to look forward to.
enum Blocked {
    /// For now. Placement's reason stands unless there is a better one.
    Waiting(Option<Cause>),
    /// Until something changes, so it may as well go to another pool.
    Stuck(Blockage),
}

/// The room that pools will have, less what the jobs that have had their turn are counting on.
struct Forecast<'a> {
    autoscaler: &'a Autoscaler,
    /// The fewest GPUs that any of the jobs needs. Nodes with fewer free are not looked at.
    least_gpus: Gpus,
    /// The soonest first.
    nodes: BTreeMap<PoolName, Vec<(String, NodeInfo)>>,
    /// The room that running jobs will leave, and when, the soonest first.
    endings: BTreeMap<PoolName, Vec<(Timestamp, String, NodeInfo)>>,
    /// The room that the parents of jobs will leave them.
    handovers: BTreeMap<(PoolName, Vec<JobId>), BTreeMap<String, NodeInfo>>,
    /// How many jobs count on each pool that has `slots`.
    slots: BTreeMap<PoolName, u32>,
    /// How many of `nodes` are known to have no room for jobs of each size.
    full: BTreeMap<(PoolName, Needs, Option<Project>), usize>,
    /// The pools in which what is left below `max` is kept for a job of several nodes.
    held: BTreeSet<PoolName>,
    /// Whether a job has moved, a node has been called back, or jobs have given way.
    may_place: bool,
}

/// Finds each queued job something to wait for, in its turn: a node that is coming, a new one,
/// another pool, or jobs that give way. Returns whether placement could now do more.
pub(crate) fn nominate(
    cluster: &mut Cluster,
    autoscaler: &Autoscaler,
    reservations: &mut Reservations,
    step: &mut Step,
) -> bool {
    let before = nominations_that_matter(cluster);
    let earlier = std::mem::take(&mut cluster.jobs.nominated);
    let least_gpus = cluster.jobs.queue.heads().map(|(_, class)| class.needs.gpus).min();
    let mut forecast = Forecast::new(autoscaler, least_gpus.unwrap_or_default());
    let mut usage = cluster.jobs.usage.clone();
    let mut order = FairShareOrder::new(cluster, &cluster.jobs.queue);
    let mut deferred = Vec::new();
    for is_last_pass in [false, true] {
        deferred.drain(..).for_each(|(rank, class)| order.push(Some(rank), class));
        while let Some((rank, class)) = order.pop(step.config, &usage) {
            let Some(entry) = cluster.jobs.get(rank.id) else { continue };
            if cluster.jobs.nominated.contains_key(&rank.id) {
                // It has fallen back, and has come up again in its new pool.
            } else if class
                .builder
                .is_some_and(|it| !packages::may_boot_beside(cluster, it, &class.pool))
            {
                continue;
            } else if let Some(cause) = hold_back(cluster, &mut usage, entry, &class) {
                cluster.jobs.queue.set_wait(&class, cause);
                continue;
            } else if !is_last_pass
                && (entry.is_blocked()
                    || would_displace(cluster, &entry.job)
                    || (would_hog(cluster, &entry.job) && !earlier.contains_key(&rank.id)))
            {
                deferred.push((rank, class));
                continue;
            } else if forecast.find_room(cluster, reservations, step, rank.id, &class) {
                usage.serve(&class);
            } else {
                continue;
            }
            order.push(cluster.jobs.queue.advance(&class, rank), class);
        }
    }
    keep_floors(cluster, autoscaler, step);
    forecast.may_place || before != nominations_that_matter(cluster)
}

/// Why a job waits, if it would get no node even at the head of the queue. `wait` is placement's
/// reason.
pub(crate) fn without_hope(
    cluster: &Cluster,
    autoscaler: &Autoscaler,
    entry: &JobEntry,
    wait: Cause,
) -> Option<Cause> {
    let mut forecast = Forecast::new(autoscaler, entry.job.needs.gpus);
    match forecast.offer(cluster, &Reservations::default(), entry, &entry.job.pool) {
        Err(Blocked::Waiting(cause)) => cause.or(Some(wait)),
        _ => None,
    }
}

/// Whether a job that may fall back could take the node of one that has done so before it. They
/// would then all move, one after another, however little room there was.
fn would_displace(cluster: &Cluster, job: &Job) -> bool {
    let pools = routing::fallbacks(&cluster.config, job);
    let is_there = |class: &SchedulingClass| {
        pools.contains(&&class.pool) && class.kind.as_ref() == Some(&job.kind)
    };
    !pools.is_empty()
        && cluster.pools.blockage(&job.pool, cluster.now).is_some()
        && cluster.jobs.queue.heads().any(|(_, class)| is_there(class))
}

/// Whether a job would use up each try of a pool that is short of nodes, and that may have one for a
/// smaller job.
fn would_hog(cluster: &Cluster, job: &Job) -> bool {
    job.needs.ranks() > 1 && cluster.pools.backoff(&job.pool, cluster.now).is_some()
}

fn nominations_that_matter(cluster: &Cluster) -> Vec<JobId> {
    let matters = |it: &JobEntry| {
        it.is_in_queue()
            && placement::minds_nominations(&cluster.config, &SchedulingClass::of(&it.job))
    };
    let ids = cluster.jobs.nominated.keys().copied();
    ids.filter(|&id| cluster.jobs.get(id).is_some_and(matters)).collect()
}

impl<'a> Forecast<'a> {
    fn new(autoscaler: &'a Autoscaler, least_gpus: Gpus) -> Self {
        let (nodes, endings, handovers, slots, full, held) = Default::default();
        Self {
            autoscaler,
            least_gpus,
            nodes,
            endings,
            handovers,
            slots,
            full,
            held,
            may_place: false,
        }
    }

    /// Gives a job something to wait for. Returns whether it could.
    fn find_room(
        &mut self,
        cluster: &mut Cluster,
        reservations: &mut Reservations,
        step: &mut Step,
        id: JobId,
        class: &SchedulingClass,
    ) -> bool {
        if reservations.imminent(id).is_some() {
            return true;
        }
        let Some(entry) = cluster.jobs.get(id) else { return false };
        let (cause, is_lasting) = match self.offer(cluster, reservations, entry, &class.pool) {
            Ok(offer) => {
                self.accept(cluster, step, id, &class.pool, offer);
                return true;
            }
            Err(Blocked::Waiting(cause)) => {
                let is_lasting = cause.as_ref().is_none_or(placement::lacks_room);
                (cause, is_lasting)
            }
            Err(Blocked::Stuck(blockage)) => {
                let mut pools = routing::fallbacks(step.config, &entry.job).into_iter();
                let open =
                    |pool| Some((pool, self.offer(cluster, reservations, entry, pool).ok()?));
                if let Some((pool, offer)) = pools.find_map(open) {
                    cluster.update_job(step, id, |job| job.reroute(pool.clone(), &blockage));
                    self.accept(cluster, step, id, pool, offer);
                    self.may_place = true;
                    return true;
                }
                (Some(blockage.cause()), true)
            }
        };
        if class.needs.ranks() > 1 && reservations.of(id).is_some() {
            self.held.insert(class.pool.clone());
        }
        // No node is to be had. If that will last, jobs of lower priority may have to give way.
        // The class's reason may be that of a job further back, which a limit keeps waiting.
        let is_full = reservations.of(id).is_some()
            || cluster.jobs.queue.wait(class).is_some_and(placement::lacks_room);
        if is_full
            && is_lasting
            && class.may_start()
            && let Some(may_place) = preemption::preempt(cluster, reservations, step, id)
        {
            self.may_place |= may_place;
            return true;
        }
        cause.into_iter().for_each(|cause| cluster.jobs.queue.set_wait(class, cause));
        false
    }

    /// Sets room in a pool aside for a job, on all the nodes that it needs or on none.
    fn offer(
        &mut self,
        cluster: &Cluster,
        reservations: &Reservations,
        entry: &JobEntry,
        name: &PoolName,
    ) -> Result<Offer, Blocked> {
        let pool = placement::open_pool(cluster, entry, name).map_err(|cause| {
            let pause = cluster.pools.pause(name).filter(|_| cause.reason == Reason::PoolPaused);
            pause.map_or(Blocked::Waiting(None), Blocked::Stuck)
        })?;
        if let Some(most) = pool.slots {
            let taken = self.slots.entry(name.clone()).or_default();
            *taken += 1;
            if cluster.nodes.attempts(name) + *taken > most {
                return Err(Blocked::Waiting(None));
            }
        }
        if pool.executor.places() {
            return Ok(Offer::Slot);
        }
        let (job, record) = (&entry.job, cluster.pools.record(name));
        if let Some(nodes) = self.take_over(cluster, job, name, pool) {
            return Ok(Offer::Nodes(nodes, Vec::new()));
        }
        let coming = || coming(cluster, reservations, name, pool, self.least_gpus);
        let nodes = self.nodes.entry(name.clone()).or_insert_with(coming);
        let sharer = job.needs.gpus.is_fraction().then(|| job.project.clone());
        let full = self.full.entry((name.clone(), job.needs, sharer)).or_default();
        let (span, own) = (fit::span(job, pool), reservations.of(job.id));
        let with_the_job = |(node, info): &(String, NodeInfo)| {
            let mut info = info.clone();
            own.filter(|_| span > 1).inspect(|it| info.reserved -= &it.takes.on(node));
            info.try_assume(job, pool).then_some(info)
        };
        let open = nodes.iter().enumerate().skip(*full);
        let found: Vec<_> =
            open.filter_map(|(index, it)| Some((index, with_the_job(it)?))).take(span).collect();
        // A later job of this size may have its own room kept on a node that this one has passed over.
        if span == 1 {
            *full = found.first().map_or(nodes.len(), |&(index, _)| index);
        }
        let missing = span - found.len();
        let take = |new| {
            let assume = |(index, info): (usize, NodeInfo)| {
                nodes[index].1 = info;
                nodes[index].0.clone()
            };
            Offer::Nodes(found.into_iter().map(assume).collect(), new)
        };
        if missing == 0 {
            return Ok(take(Vec::new()));
        }
        if !pool.provider.r#type.scales() {
            return Err(Blocked::Waiting(None));
        }
        let mut new = NodeInfo::hypothetical(cluster, name, pool);
        if !new.try_assume(job, pool) {
            return Err(Blocked::Stuck(Blockage::TooSmall(
                name.clone(),
                record.expected_size(pool),
            )));
        }
        // A job waits for another's end only if that is no later than a new node would have been
        // ready, so a wrong guess costs it one boot at most.
        if let Phase::Queued { since } = entry.phase
            && span == 1
            && !entry.is_blocked()
            && pool.max.is_none_or(|max| cluster.nodes.count(name, Set::Owned) < max)
        {
            let endings = || endings(cluster, self.autoscaler, name);
            for (end, node, info) in self.endings.entry(name.clone()).or_insert_with(endings) {
                if *end <= since + record.cold_start() && info.try_assume(job, pool) {
                    return Ok(Offer::Ending(node.clone(), *end));
                }
            }
        }
        may_buy(cluster, name, pool, missing as u32)?;
        if self.held.contains(name) {
            let message = format!("what {name} can still add is held for a job ahead in the queue");
            return Err(Blocked::Waiting(Some(Reason::NodeHeld.because(message))));
        }
        Ok(take(vec![new; missing]))
    }

    /// The nodes of a job's parents, if it will fit there once they have ended.
    fn take_over(
        &mut self,
        cluster: &Cluster,
        job: &Job,
        name: &PoolName,
        pool: &Pool,
    ) -> Option<Vec<String>> {
        let parents = Some(Vec::from_iter(job.awaited_parents())).filter(|it| !it.is_empty())?;
        let rooms = self.handovers.entry((name.clone(), parents)).or_insert_with(|| {
            let mut rooms = BTreeMap::new();
            let held = job.awaited_parents().flat_map(|id| cluster.jobs.under(id));
            for (node, part) in held.filter_map(JobEntry::allocation).flat_map(|it| it.parts) {
                if cluster.nodes.names(name, Set::Labelled).contains(&node)
                    && let Ok(info) = NodeInfo::ready(cluster, name, &node, When::Now)
                {
                    rooms.entry(node).or_insert(info).used -= &part;
                }
            }
            rooms
        });
        let span = fit::span(job, pool);
        let fits = rooms.iter_mut().filter(|(_, info)| info.filter(job, pool).is_ok()).take(span);
        let fits = Some(Vec::from_iter(fits)).filter(|it| it.len() == span)?.into_iter();
        Some(
            fits.filter_map(|(node, info)| info.try_assume(job, pool).then(|| node.clone()))
                .collect(),
        )
    }

    fn accept(
        &mut self,
        cluster: &mut Cluster,
        step: &mut Step,
        id: JobId,
        pool: &PoolName,
        offer: Offer,
    ) {
        let nodes = match offer {
            Offer::Slot => return,
            Offer::Ending(node, end) => {
                step.wake_at(end);
                vec![node]
            }
            Offer::Nodes(mut nodes, new) => {
                let is_for_gang = nodes.len() + new.len() > 1;
                for info in new {
                    let node = buy(cluster, pool, is_for_gang);
                    self.nodes.entry(pool.clone()).or_default().push((node.clone(), info));
                    nodes.push(node);
                }
                nodes
            }
        };
        nodes.iter().for_each(|node| self.may_place |= recall(&mut cluster.nodes, node));
        cluster.jobs.nominated.insert(id, nodes);
    }
}

/// The pool's nodes that have room or soon will, the soonest first.
fn coming(
    cluster: &Cluster,
    reservations: &Reservations,
    name: &PoolName,
    pool: &Pool,
    least_gpus: Gpus,
) -> Vec<(String, NodeInfo)> {
    let nodes = &cluster.nodes;
    let asked_at = nodes.records(name, Set::Requested).map(|(_, record)| record.since).min();
    let forecast = |node: &String| {
        let record = cluster.member(name, node)?;
        let info = match nodes.observed(node) {
            _ if !record.is_in_service() && !record.is_recallable() => return None,
            // It takes no job until all that it runs has ended and it has been checked.
            Some(_) if record.phase < NodePhase::Ready && nodes.get(node).is_busy() => return None,
            Some(seen) if record.ready_at.is_some() => {
                let mut info = NodeInfo::of(cluster, name, node, When::Soon);
                info.reserved = reservations.total_on(node);
                seen.is_open_to(name).then_some(info)?
            }
            // It is likely to be what was asked for, which the provider will soon confirm.
            _ if !record.is_owned() && asked_at.is_some_and(|at| at <= record.since) => {
                return None;
            }
            // Nothing says that a node which nobody asked for will ever come up.
            _ if !record.is_owned() && record.since + pool.boot_timeout <= cluster.now => {
                return None;
            }
            _ => NodeInfo::hypothetical(cluster, name, pool),
        };
        Some(((Reverse(record.phase), record.exit.is_some(), record.since), (node.clone(), info)))
    };
    let roomy = nodes.roomiest(name).take_while(|(_, room)| room.gpus >= least_gpus);
    let names: BTreeSet<_> = roomy.map(|it| it.0).chain(nodes.names(name, Set::Upcoming)).collect();
    let mut found: Vec<_> = names.into_iter().filter_map(forecast).collect();
    found.sort_by_key(|&(order, _)| order);
    found.into_iter().map(|(_, node)| node).collect()
}

fn endings(
    cluster: &Cluster,
    autoscaler: &Autoscaler,
    pool: &PoolName,
) -> Vec<(Timestamp, String, NodeInfo)> {
    let mut endings = Vec::new();
    let has_learned = autoscaler.learners.has_learned(cluster, pool);
    for node in cluster.nodes.names(pool, Set::Busy).iter().take_while(|_| has_learned) {
        let Ok(info) = NodeInfo::ready(cluster, pool, node, When::Now) else { continue };
        endings.extend(cluster.jobs_on(node).filter_map(|entry| {
            let end = autoscaler.learners.foreseen_end(cluster, &entry.job)?;
            Some((end, node.clone(), info.with_only(&entry.allocation()?.on(node))))
        }));
    }
    endings.sort_by_key(|&(end, ..)| end);
    endings
}

fn may_buy(cluster: &Cluster, name: &PoolName, pool: &Pool, wanted: u32) -> Result<(), Blocked> {
    let (pools, count) = (&cluster.pools, |set| cluster.nodes.count(name, set));
    if let Some(blockage) = pools.pause(name).or(pools.refusal(name)) {
        return Err(Blocked::Stuck(blockage));
    }
    if !pools.is_known(name) {
        let cause = pools.fault(name).map_or_else(|| placement::unheard(name), |it| it.cause());
        return Err(Blocked::Waiting(Some(cause)));
    }
    let (max, size) = (pool.max.unwrap_or(u32::MAX), count(Set::Owned) + count(Set::Borrowed));
    // A machine that could not be made fills a place for a while, but is not why the job waits.
    match pools.backoff(name, cluster.now).filter(|_| size - count(Set::Leaving) + wanted <= max) {
        Some(it @ Blockage::Backoff { until: Some(_), .. }) => return Err(Blocked::Stuck(it)),
        Some(it) if count(Set::Requested) > 0 => return Err(Blocked::Waiting(Some(it.cause()))),
        _ if size + wanted <= max => return Ok(()),
        _ => {}
    }
    let out = cluster.nodes.records(name, Set::OutOfService).next();
    let out = out.and_then(|(node, it)| Some(format!("; {node} {}", Obstacle::recorded(it)?)));
    let how = match size < max {
        true => format!("cannot add the {wanted} nodes that the job lacks, with {size} and a"),
        false => "is full, at its".to_owned(),
    };
    let message = format!("{name} {how} `max` of {max}{}", out.unwrap_or_default());
    Err(Blocked::Waiting(Some(Reason::PoolFull.because(message))))
}

/// Files one more node. The order for it follows in this same step.
fn buy(cluster: &mut Cluster, pool: &PoolName, is_for_gang: bool) -> String {
    let purchase =
        Some(Purchase { machine: None, billed_from: cluster.now, is_timed: true, is_for_gang });
    let record = NodeRecord::new(pool.clone(), NodePhase::Requested, cluster.now);
    cluster.nodes.enrol(NodeRecord { purchase, ..record })
}

/// Keeps a node that was being released for want of work. Returns whether it was one.
fn recall(nodes: &mut NodeTable, name: &str) -> bool {
    nodes.record(name).is_some_and(NodeRecord::is_recallable)
        && nodes.edit(name, |record| record.exit = None).is_some()
}

/// Brings each pool up to its floor, and drops the requests that nothing needs any more.
pub(crate) fn keep_floors(cluster: &mut Cluster, autoscaler: &Autoscaler, step: &Step) {
    for (name, pool) in &step.config.pools {
        if !cluster.pools.is_known(name) {
            continue;
        }
        let is_paused = cluster.pools.record(name).paused.is_some();
        let (awaited, requests) =
            (cluster.jobs.awaited_nodes(), cluster.nodes.names(name, Set::Requested).iter());
        let mut spare: Vec<_> =
            requests.filter(|node| is_paused || !awaited.contains(node)).cloned().collect();
        let floor = autoscaler.windows.floor(cluster, name, pool);
        let floor = floor.max(autoscaler.learners.floors(cluster, name).buy);
        for _ in cluster.nodes.count(name, Set::Serving).saturating_sub(spare.len() as u32)..floor {
            let recallable = cluster.nodes.records(name, Set::Leaving).find(|(node, record)| {
                record.is_recallable() && !cluster.nodes.get(node).is_unfit(step.config)
            });
            match recallable.map(|(node, _)| node.clone()) {
                Some(node) => _ = recall(&mut cluster.nodes, &node),
                None if is_paused => break,
                None if spare.pop().is_some() => {}
                None if may_buy(cluster, name, pool, 1).is_ok() => _ = buy(cluster, name, false),
                None => break,
            }
        }
        spare.iter().for_each(|node| _ = cluster.nodes.replace(node, None));
    }
}

/// Sets the timers for when a pool may ask again, and when a stray node is no longer counted on.
pub(crate) fn set_timers(cluster: &Cluster, step: &mut Step) {
    for (name, pool) in &step.config.pools {
        cluster.pools.record(name).backoff.as_ref().inspect(|it| step.wake_at(it.until));
        let strays = cluster.nodes.records(name, Set::Upcoming).filter(|(_, it)| !it.is_owned());
        strays.for_each(|(_, record)| step.wake_at(record.since + pool.boot_timeout));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{pool, submit, with};
    use crate::nodes::Visibility;

    #[test]
    fn jobs_share_the_nodes_that_are_bought_and_none_is_bought_past_max() {
        let settings = "max: 2, selector: {a: b}, provider: {type: autoscaler}";
        with(settings, &[], |cluster, step| {
            let state = cluster.pools.get_mut(&pool());
            (state.visibility, state.provider.listing) =
                (Visibility::Seen, Some(Default::default()));
            let ids = [5, 5, 3, 5].map(|it| submit(cluster, step, "x", &format!("gpus: {it}")));
            nominate(cluster, &Autoscaler::new(cluster), &mut Reservations::default(), step);
            let nominated = ids.map(|id| cluster.jobs.nominated.get(&id).map(|it| it[0].as_str()));
            assert_eq!(nominated, [Some("new_1"), Some("new_2"), Some("new_1"), None]);
        });
    }
}
