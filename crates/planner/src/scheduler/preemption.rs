//! Room that a job can have because attempts are stopping, or by having them stopped.

use std::cmp::Reverse;

use stoker_common::{Job, JobId, Reason};

use crate::cluster::Cluster;
use crate::model::{JobEntry, Step};
use crate::nodes::Set;
use crate::scheduler::fit::{NodeInfo, When};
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
    let stopping = cluster.jobs.stopping().filter_map(JobEntry::allocation);
    let mut nodes = stopping.flat_map(|held| held.parts).map(|(node, _)| node);
    nodes.find_map(|node| room_without(cluster, reservations, job, &node, &[])).or_else(|| {
        let has_no_node_coming = !cluster.jobs.nominated.contains_key(&job.id);
        let (room, victims) = has_no_node_coming.then(|| victims(cluster, reservations, job))??;
        Some(Reservation { is_imminent: victims.is_empty(), ..room })
    })
}

/// The attempts whose end would make room at the least loss: the lowest priorities, then the
/// fewest, then those that have run for the shortest time.
pub(crate) fn victims(
    cluster: &Cluster,
    reservations: &Reservations,
    job: &Job,
) -> Option<(Reservation, Vec<JobId>)> {
    cluster.config.pools.get(&job.pool).filter(|pool| pool.preempt)?;
    let placed_at = |entry: &JobEntry| entry.live_attempt().map(|attempt| attempt.placed_at);
    let may_go = |entry: &&JobEntry| {
        let attempts = entry.job.attempts.iter();
        entry.job.priority < job.priority
            && entry.job.pool == job.pool
            && entry.can_be_stopped()
            && attempts.filter(|it| it.reason == Some(Reason::Preempted)).count() < MAX_PREEMPTIONS
    };
    let on_node = |node: &String| {
        let room = |victims: &[&JobEntry]| room_without(cluster, reservations, job, node, victims);
        let mut victims: Vec<_> = cluster.jobs_on(node).filter(may_go).collect();
        let reservation = room(&victims)?;
        // From the dearest down, each that need not go is spared.
        victims.sort_by_key(|it| (Reverse(it.job.priority), placed_at(it), it.number));
        for candidate in victims.clone() {
            let mut others = victims.clone();
            others.retain(|other| other.number != candidate.number);
            if room(&others).is_some() {
                victims = others;
            }
        }
        let dearest = victims.first();
        let age = Reverse(dearest.and_then(|it| placed_at(it)));
        let loss = (dearest.map(|it| it.job.priority), victims.len(), age);
        Some((loss, reservation, victims.iter().map(|entry| entry.job.id).collect()))
    };
    let choices = cluster.nodes.names(&job.pool, Set::Labelled).iter().filter_map(on_node);
    choices.min_by_key(|&(loss, ..)| loss).map(|(_, room, victims)| (room, victims))
}

/// Stops jobs of lower priority for one that has no other hope. Returns whether it has room now.
pub(crate) fn preempt(
    cluster: &mut Cluster,
    reservations: &mut Reservations,
    step: &mut Step,
    id: JobId,
) -> bool {
    let Some(JobEntry { job, .. }) = cluster.jobs.get(id) else { return false };
    let Some((room, victims)) = victims(cluster, reservations, job) else { return false };
    let message = format!("gave way to job {id}, which has priority {}", job.priority);
    for victim in victims {
        cluster.update_job(step, victim, |job| job.halt(Reason::Preempted.because(&message)));
    }
    reservations.add(room);
    true
}

/// The job's room on `node` once `victims` have gone, and all that is stopping.
fn room_without(
    cluster: &Cluster,
    reservations: &Reservations,
    job: &Job,
    node: &str,
    victims: &[&JobEntry],
) -> Option<Reservation> {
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
        info.reserved += &ahead.takes;
        slots += u32::from(ahead.pool == job.pool);
    }
    let takes = info.filter(job, pool).ok()?.holding;
    pool.slots.is_none_or(|most| slots < most).then(|| Reservation::new(job, node, takes, true))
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
