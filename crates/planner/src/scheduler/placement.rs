//! Gives queued jobs to nodes in their turn, letting a job that fits pass one that does not,
//! until that one has waited long enough to have room reserved for it.

use std::collections::{BTreeMap, BTreeSet};

use stoker_common::api::PausedBy;
use stoker_common::config::{Config, Pool};
use stoker_common::{Cause, Job, PoolName, Reason, Resources};

use crate::cluster::Cluster;
use crate::images::ImageCache;
use crate::jobs::{Binding, SchedulingClass};
use crate::model::{JobEntry, Step, requests};
use crate::nodes::{Set, Visibility};
use crate::routing;
use crate::scheduler::fit::{self, Misfit, NodeInfo, Request, When};
use crate::scheduler::{FairShareOrder, Reservation, Reservations, hold_back, preemption};

/// Of the busy nodes that lack the GPUs for a job, this many of the roomiest are looked at, to find
/// the one that comes nearest.
const RUNNERS_UP: usize = 16;

/// Starts every queued job that can start, and returns the room that is kept for the rest.
pub(crate) fn place(cluster: &mut Cluster, images: &ImageCache, step: &mut Step) -> Reservations {
    loop {
        let (has_started, reservations) = go_round(cluster, images, step);
        // A start changes whose turn it is, and so whom a reservation keeps out.
        if !has_started || reservations.is_empty() {
            return reservations;
        }
    }
}

fn go_round(cluster: &mut Cluster, images: &ImageCache, step: &mut Step) -> (bool, Reservations) {
    let (mut has_started, mut reservations, mut full) =
        <(bool, Reservations, BTreeSet<_>)>::default();
    // It also counts the jobs whose room is about to be free, or is on a node that is coming.
    let mut usage = cluster.jobs.usage.clone();
    let mut order = FairShareOrder::new(cluster, &cluster.jobs.queue);
    while let Some((rank, class)) = order.pop(step.config, &usage) {
        let Some(entry) = cluster.jobs.get(rank.id).filter(|_| class.may_start()) else {
            continue;
        };
        if let Some(cause) = hold_back(cluster, &mut usage, entry, &class) {
            cluster.jobs.queue.set_wait(&class, cause);
            continue;
        }
        let has_node_coming =
            cluster.jobs.nominated.contains_key(&rank.id) && minds_nominations(step.config, &class);
        let is_known = has_node_coming && full.contains(&class);
        match (!is_known).then(|| choose(cluster, images, &reservations, entry)) {
            None => {}
            Some(Ok(binding)) => {
                // Until now, its nodes may have been all that could be had of several.
                let failed_at = cluster.pools.record(&class.pool).backoff.as_ref().map(|it| it.at);
                if binding.nodes.len() > 1 && failed_at.is_some_and(|at| at < binding.boot.0) {
                    cluster.pools.edit(&class.pool).backoff = None;
                }
                cluster.update_job(step, rank.id, |job| job.start(binding));
                cluster.jobs.usage.note_turn(&class);
                has_started = true;
            }
            Some(Err(Wait { cause, reservation })) => {
                let room = || preemption::room_for(cluster, &reservations, &entry.job);
                let room = lacks_room(&cause).then(room).flatten();
                let must_wait = room.is_none() && !has_node_coming;
                room.or(reservation.map(|it| *it)).into_iter().for_each(|it| reservations.add(it));
                cluster.jobs.queue.set_wait(&class, cause);
                if must_wait {
                    continue;
                }
                full.insert(class.clone());
            }
        }
        usage.serve(&class);
        order.push(cluster.jobs.queue.advance(&class, rank), class);
    }
    (has_started, reservations)
}

/// Whether it matters to other jobs that one of this class has a node coming: it then takes up
/// quota, has no need to preempt, and keeps the nodes that are ready while it waits for the rest.
pub(crate) fn minds_nominations(config: &Config, class: &SchedulingClass) -> bool {
    class.needs.ranks() > 1
        || config.pools.get(&class.pool).is_some_and(|pool| pool.preempt)
        || config.project(&class.project).is_some_and(|it| it.max_gpus.is_some())
}

/// Why a job cannot start now, and the room to keep for it.
#[derive(Debug)]
pub(crate) struct Wait {
    pub(crate) cause: Cause,
    reservation: Option<Box<Reservation>>,
}

impl From<Cause> for Wait {
    fn from(cause: Cause) -> Self {
        Self { cause, reservation: None }
    }
}

/// The best place for a queued job.
pub(crate) fn choose(
    cluster: &Cluster,
    images: &ImageCache,
    reservations: &Reservations,
    entry: &JobEntry,
) -> Result<Binding, Wait> {
    let (job, name) = (&entry.job, &entry.job.pool);
    let pool = open_pool(cluster, entry, name)?;
    let image = job.exact_image().filter(|_| pool.uses_images());
    if pool.executor.places() {
        let resources = requests::declared(job.needs, pool);
        return Ok(Binding { resources, has_image: image.is_none(), ..Binding::default() });
    }
    if cluster.pools.provider(name).is_shrinking_blindly(pool) {
        let message = format!("{name} is taking back an order that was not filled");
        return Err(Reason::NoNodes.because(message).into());
    }

    let span = fit::span(job, pool);
    let (mut fits, mut busy, mut nearest) = (Vec::new(), Vec::new(), None::<(&String, Misfit)>);
    // In a pool that has more nodes than its `max`, only so many more may be put to use.
    let in_use = cluster.nodes.count(name, Set::Busy);
    let mut unused =
        0..pool.max.filter(|_| span > 1).map_or(u32::MAX, |it| it.saturating_sub(in_use));
    for (node, headroom) in cluster.nodes.roomiest(name) {
        if headroom.gpus < job.needs.gpus && busy.len() >= RUNNERS_UP.max(span) {
            break;
        }
        match fit(cluster, reservations, entry, pool, node) {
            Ok(_) if !cluster.nodes.get(node).is_busy_for(name) && unused.next().is_none() => {}
            Ok((info, request)) => {
                let has_image = image.as_ref().is_none_or(|image| images.on(node).has(image));
                let score = info.score(node, job, &request, has_image);
                fits.push(((score, node), (node, request, has_image)));
            }
            Err(misfit) => {
                if let Misfit::Busy(shortage) = misfit {
                    let lack = shortage.takes - shortage.room;
                    busy.push(((lack.gpus, lack.memory, lack.cpus, node), node));
                }
                if nearest.as_ref().is_none_or(|(_, it)| it.nearness() < misfit.nearness()) {
                    nearest = Some((node, misfit));
                }
            }
        }
    }
    let fits = fit::best(fits, span);
    if fits.len() == span {
        return Ok(binding(cluster, job, &fits));
    }
    // The nodes that lack least are reserved. They only gain room from then on, so the choice is
    // steady. Nothing is kept for a job that could not have the rest.
    let missing = span - fits.len();
    let has_aged = cluster.has_aged(entry)
        && (busy.len() >= missing
            || (span > 1 && busy.len() + cluster.growth(name, pool) >= missing));
    let draining = fit::best(busy, if has_aged { missing } else { 0 });
    let keeps_fits = has_aged || cluster.jobs.nominated.contains_key(&job.id);
    let held = fits.iter().map(|it| it.0).filter(|_| keeps_fits).chain(draining.iter().copied());
    let part = |node: &String| {
        (node.clone(), NodeInfo::of(cluster, name, node, When::Now).request(job, pool).holding)
    };
    let parts = Some(held.map(part).collect::<BTreeMap<_, _>>()).filter(|it| !it.is_empty());
    let cause = match fits.len() {
        0 => wait_cause(name, pool, nearest, draining.first().copied()),
        count => Reason::PoolFull.because(format!(
            "{name} has room on {count} of the {span} nodes that the job needs{}",
            nearest.map(|(node, misfit)| format!("; {node} {misfit}")).unwrap_or_default()
        )),
    };
    Err(Wait { cause, reservation: parts.map(|it| Reservation::new(job, it, false).into()) })
}

/// Every rank gets the same. The flag beside each node is whether it has the image.
fn binding(cluster: &Cluster, job: &Job, fits: &[(&String, Request, bool)]) -> Binding {
    let nodes = fits.iter().map(|it| it.0);
    let records = nodes.clone().filter_map(|node| cluster.nodes.record(node));
    let last = records.max_by_key(|it| it.ready_at);
    Binding {
        nodes: nodes.cycle().take(job.needs.ranks() as usize).cloned().collect(),
        resources: fits.iter().map(|it| it.1.resources).reduce(Resources::min).unwrap_or_default(),
        card: fits.first().and_then(|it| it.1.card),
        boot: last.map(|it| (it.since, it.ready_at.unwrap_or_default())).unwrap_or_default(),
        has_image: fits.iter().all(|it| it.2),
    }
}

/// What one node of its pool means for a queued job at this moment.
pub(crate) fn fit<'a>(
    cluster: &'a Cluster,
    reservations: &Reservations,
    JobEntry { job, .. }: &JobEntry,
    pool: &Pool,
    node: &str,
) -> Result<(NodeInfo, Request), Misfit<'a>> {
    let mut info = NodeInfo::ready(cluster, &job.pool, node, When::Now)?;
    info.reserved = reservations.total_on(node);
    info.filter(job, pool).map(|request| (info, request))
}

/// A pool's settings, unless something that holds for the whole pool would keep a job waiting there.
pub(crate) fn open_pool<'a>(
    cluster: &'a Cluster,
    entry: &JobEntry,
    name: &PoolName,
) -> Result<&'a Pool, Cause> {
    // A slip in the config must not cost the queue, so these jobs wait for it to be mended.
    let changed = |what: String| {
        let message = format!("the config has changed: {what}; restore it or cancel the job");
        Reason::Configuration.because(message)
    };
    let missing = || changed(format!("there is no pool {name}"));
    let pool = cluster.config.pools.get(name).ok_or_else(missing)?;
    if let Some(misfit) = routing::misfit(entry.job.needs, name, pool) {
        return Err(changed(format!("the job {}", misfit.message)));
    }
    if let Visibility::Lost(trouble) = &cluster.pools.get(name).visibility {
        let message = format!("the nodes of {name} cannot be seen: {trouble}");
        return Err(Reason::NoNodes.because(message));
    }
    if cluster.pools.record(name).paused == Some(PausedBy::Operator) {
        return cluster.pools.pause(name).map_or(Ok(pool), |pause| Err(pause.cause()));
    }
    if pool.executor.places() && !cluster.pools.is_seen(name) {
        return Err(unheard(name));
    }
    match pool.slots {
        Some(slots) if cluster.nodes.attempts(name) >= slots => Err(Reason::PoolFull
            .because(format!("every slot of {name} is in use ({slots} of {slots})"))),
        _ => Ok(pool),
    }
}

pub(crate) fn unheard(pool: &PoolName) -> Cause {
    Reason::NoNodes.because(format!("{pool} has yet to hear of its nodes"))
}

/// Whether a job waits only for other jobs to end.
pub(crate) fn lacks_room(cause: &Cause) -> bool {
    matches!(cause.reason, Reason::PoolFull | Reason::NodeHeld)
}

/// Why a pool has no nodes, if its selector could be to blame.
pub(crate) fn unmatched(pool: &Pool) -> Option<String> {
    (!pool.selector.is_empty()).then(|| format!("no node is labelled {}", pool.labels()))
}

/// Sums up, by the node that came nearest, why none took the job.
fn wait_cause(
    pool: &PoolName,
    settings: &Pool,
    nearest: Option<(&String, Misfit)>,
    reserved: Option<&String>,
) -> Cause {
    let Some((node, misfit)) = nearest else {
        let why = unmatched(settings).map(|why| format!(": {why}")).unwrap_or_default();
        return Reason::NoNodes.because(format!("{pool} has no nodes{why}"));
    };
    match (&misfit, reserved) {
        (Misfit::Unavailable(_), _) => {
            Reason::NoNodes.because(format!("no node of {pool} is ready; {node} {misfit}"))
        }
        (Misfit::TooSmall(_), _) => Reason::NodesTooSmall
            .because(format!("no node of {pool} is large enough; {node} {misfit}")),
        (_, Some(held)) => Reason::PoolFull.because(format!(
            "{pool} is full; room on {held} is being held for the oldest job of this size"
        )),
        (Misfit::Reserved, _) => Reason::NodeHeld.because(format!("{node} {misfit}")),
        _ => Reason::PoolFull.because(format!("{pool} is full; {node} {misfit}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{submit, with};

    #[test]
    fn a_job_that_must_wait_names_and_reserves_the_node_that_comes_nearest() {
        with("hold_after: 0s", &["a", "b", "c"], |cluster, step| {
            let ids = [8, 6, 7, 4].map(|it| submit(cluster, step, "x", &format!("gpus: {it}")));
            let reservations = place(cluster, &ImageCache::default(), step);
            assert_eq!(
                reservations.of(ids[3]).unwrap().takes.parts.keys().collect::<Vec<_>>(),
                ["b"]
            );
            let (_, class) = cluster.jobs.queue.heads().next().unwrap();
            assert!(cluster.jobs.queue.wait(class).unwrap().message.contains("room on b"));
        });
    }
}
