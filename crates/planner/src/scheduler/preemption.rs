//! Room that a job can have because attempts are stopping, or by having them stopped.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use stoker_common::{Job, JobId, Reason, Timestamp};

use crate::cluster::Cluster;
use crate::model::{Holding, JobEntry, Step};
use crate::nodes::Set;
use crate::scheduler::fit::{self, NodeInfo, When};
use crate::scheduler::{Reservation, Reservations};

/// A job that has given way this often is left to finish.
const MAX_PREEMPTIONS: usize = 10;

/// Sets the timers for when room that is expected soon can no longer be counted on.
pub(crate) fn set_timers(cluster: &Cluster, step: &mut Step) {
    cluster.jobs.stopping().filter_map(JobEntry::stopped_by).for_each(|at| step.wake_at(at));
    for node in cluster.nodes.dirty() {
        cluster.nodes.get(&node).clearing_until().inspect(|&at| step.visit_at(&node, at));
    }
}

/// Room that a job is about to have, or could take. No node is bought for the first, and a job that
/// it would only have to stop again is kept out of the second.
pub(crate) fn room_for(
    cluster: &Cluster,
    reservations: &Reservations,
    job: &Job,
) -> Option<Reservation> {
    let pool = cluster.config.pools.get(&job.pool)?;
    let span = fit::span(job, pool);
    let stopping = cluster.jobs.stopping().filter_map(JobEntry::allocation);
    let mut nodes: Vec<_> = stopping.flat_map(|held| held.parts.into_keys()).collect();
    // The rest of its nodes may be free already.
    if span > 1 && !nodes.is_empty() {
        nodes = cluster.nodes.names(&job.pool, Set::Labelled).iter().cloned().collect();
    }
    let room =
        |node: String| room_without(cluster, reservations, job, &node, &[]).map(|it| (node, it));
    let parts: BTreeMap<_, _> = nodes.into_iter().filter_map(room).take(span).collect();
    if parts.len() == span {
        return Some(Reservation::new(job, parts, true));
    }
    let has_no_node_coming = !cluster.jobs.nominated.contains_key(&job.id);
    let (room, victims) = has_no_node_coming.then(|| victims(cluster, reservations, job))??;
    Some(Reservation { is_imminent: room.is_imminent && victims.is_empty(), ..room })
}

/// The attempts whose end would make room at the least loss: the lowest priorities, then the
/// fewest, then those that have run for the shortest time. A job of several nodes gets room on all
/// that it cannot buy, or on none.
pub(crate) fn victims(
    cluster: &Cluster,
    reservations: &Reservations,
    job: &Job,
) -> Option<(Reservation, Vec<JobId>)> {
    let pool = cluster.config.pools.get(&job.pool).filter(|pool| pool.preempt)?;
    let span = fit::span(job, pool);
    let wanted = if span > 1 { span.saturating_sub(cluster.growth(&job.pool, pool)) } else { 1 };
    let (mut parts, mut going) = (BTreeMap::new(), Vec::new());
    while parts.len() < wanted.max(1) {
        let nodes = cluster.nodes.names(&job.pool, Set::Labelled).iter();
        let choices = nodes
            .filter(|it| !parts.contains_key(*it))
            .filter_map(|node| Some((node, victims_on(cluster, reservations, job, node, &going)?)));
        let (node, (room, victims)) = choices.min_by_key(|(_, (_, victims))| {
            let dearest = victims.first();
            let ranks: u32 = victims.iter().map(|it| it.job.needs.ranks()).sum();
            (
                dearest.map(|it| it.job.priority),
                ranks,
                Reverse(dearest.and_then(|it| placed_at(it))),
            )
        })?;
        parts.insert(node.clone(), room);
        going.extend(victims);
    }
    let is_whole = parts.len() == span;
    Some((Reservation::new(job, parts, is_whole), going.iter().map(|it| it.job.id).collect()))
}

/// The job's room on `node`, and who must go for it besides those that are `going`, dearest first.
fn victims_on<'a>(
    cluster: &'a Cluster,
    reservations: &Reservations,
    job: &Job,
    node: &str,
    going: &[&JobEntry],
) -> Option<(Holding, Vec<&'a JobEntry>)> {
    let may_go = |entry: &&JobEntry| {
        let attempts = entry.job.attempts.iter();
        entry.job.priority < job.priority
            && entry.job.pool == job.pool
            && entry.can_be_stopped()
            && attempts.filter(|it| it.reason == Some(Reason::Preempted)).count() < MAX_PREEMPTIONS
    };
    let room = |victims: &[&JobEntry]| {
        room_without(cluster, reservations, job, node, &[victims, going].concat())
    };
    let mut victims: Vec<_> = cluster.jobs_on(node).filter(may_go).collect();
    let mut part = room(&victims)?;
    // From the dearest down, each that need not go is spared.
    victims.sort_by_key(|it| (Reverse(it.job.priority), placed_at(it), it.number));
    for candidate in victims.clone() {
        let mut others = victims.clone();
        others.retain(|other| other.number != candidate.number);
        if let Some(room) = room(&others) {
            (part, victims) = (room, others);
        }
    }
    Some((part, victims))
}

fn placed_at(entry: &JobEntry) -> Option<Timestamp> {
    entry.live_attempt().map(|attempt| attempt.placed_at)
}

/// Stops jobs of lower priority for one that has no other hope. If that gives it room, returns
/// whether placement could now do more.
pub(crate) fn preempt(
    cluster: &mut Cluster,
    reservations: &mut Reservations,
    step: &mut Step,
    id: JobId,
) -> Option<bool> {
    let JobEntry { job, .. } = cluster.jobs.get(id)?;
    let (room, victims) = victims(cluster, reservations, job)?;
    let message = format!("gave way to job {id}, which has priority {}", job.priority);
    for &victim in &victims {
        cluster.update_job(step, victim, |job| job.halt(Reason::Preempted.because(&message)));
    }
    let may_place = room.is_imminent || !victims.is_empty();
    reservations.add(room);
    Some(may_place)
}

/// The job's room on `node` once `victims` have gone, and all that is stopping.
fn room_without(
    cluster: &Cluster,
    reservations: &Reservations,
    job: &Job,
    node: &str,
    victims: &[&JobEntry],
) -> Option<Holding> {
    let pool = cluster.config.pools.get(&job.pool)?;
    let mut info = NodeInfo::ready(cluster, &job.pool, node, When::Soon).ok()?;
    let mut slots = cluster.nodes.attempts(&job.pool);
    let goes = |entry: &&JobEntry| {
        entry.stopped_by() > Some(cluster.now) || victims.iter().any(|it| it.number == entry.number)
    };
    for held in cluster.jobs_on(node).filter(goes).filter_map(JobEntry::allocation) {
        info.used -= &held.on(node);
        slots -= u32::from(held.pool == job.pool);
    }
    let is_ahead =
        |it: &&Reservation| it.job != job.id && (!pool.preempt || it.priority >= job.priority);
    for ahead in reservations.on(node).filter(is_ahead) {
        info.reserved += &ahead.takes.on(node);
        slots += u32::from(ahead.takes.pool == job.pool);
    }
    let takes = info.filter(job, pool).ok()?.holding;
    pool.slots.is_none_or(|most| slots < most).then_some(takes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{submit, with};
    use crate::scheduler::placement::place;

    #[test]
    fn only_the_attempts_that_must_go_are_victims() {
        with("preempt: true", &["a"], |cluster, step| {
            let running = [(4, 1), (2, 0), (2, 2)].map(|(gpus, priority)| {
                submit(cluster, step, "x", &format!("gpus: {gpus}, priority: {priority}"))
            });
            let reservations = place(cluster, &Default::default(), step);
            let id = submit(cluster, step, "x", "gpus: 4, priority: 3");
            let found = victims(cluster, &reservations, &cluster.jobs.get(id).unwrap().job);
            assert_eq!(found.unwrap().1, [running[0]]);
        });
    }
}
