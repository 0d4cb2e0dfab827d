//! A job as it reads back, and why it waits.

use std::collections::BTreeSet;

use stoker_common::api::{Explanation, NodeVerdict};
use stoker_common::{Cause, Digest, Duration, Job, JobId, Reason, State, listed};

use crate::jobs::{SchedulingClass, times};
use crate::model::{JobEntry, JobHistory, NodePhase};
use crate::nodes::Set;
use crate::scheduler::placement;
use crate::state::PlannerState;

/// A worker calls every five seconds.
const SILENCE: Duration = Duration::seconds(20);

impl PlannerState {
    /// An unfinished job as it is stored.
    pub fn entry(&self, id: JobId) -> Option<&JobEntry> {
        self.cluster.jobs.get(id)
    }

    /// The job that is going to build the environment with this key.
    pub fn builder_of(&self, key: &Digest) -> Option<JobId> {
        self.cluster.jobs.builder_of(key)
    }

    /// The builders of the environments that unfinished jobs need or are making.
    pub fn environments_in_use(&self) -> BTreeSet<JobId> {
        self.cluster.jobs.all().filter_map(|it| Some(it.job.packages.as_ref()?.builder)).collect()
    }

    /// The jobs and sweeps that unfinished jobs wait for.
    pub fn awaited_parents(&self) -> Vec<JobId> {
        self.cluster.jobs.parents().collect()
    }

    /// The jobs whose outputs or checkpoints unfinished jobs may start with.
    pub fn sources_in_use(&self) -> BTreeSet<JobId> {
        let used = self.cluster.jobs.all().flat_map(|JobEntry { job, .. }| {
            job.parents.iter().filter_map(|it| Some(it.outputs?.job)).chain(job.resumed_from)
        });
        used.chain(self.parents.candidates()).collect()
    }

    /// An unfinished job's record now: with its latest progress, and why it waits.
    pub fn job(&self, id: JobId) -> Option<Job> {
        let (entry, now) = (self.entry(id)?, self.cluster.now);
        let mut job = entry.job.clone();
        if let Some(attempt) = job.attempts.last_mut().filter(|_| entry.is_unplaced()) {
            attempt.placed_at = now;
        }
        self.say_why_it_waits(&mut job);
        job.times = times::of(&job, self.cluster.booting_since(id), now);
        if let Some(time) =
            entry.heard().map(|(it, _)| now.since(it)).max().filter(|&it| it >= SILENCE)
        {
            let also = job.message.map(|it| format!("; {it}")).unwrap_or_default();
            job.message =
                Some(format!("the worker has been silent for {}{also}", time.approximate()));
            job.reason.get_or_insert(Reason::WorkerSilent);
        }
        Some(job)
    }

    /// An unfinished job, its place in the queue, and what each node means for it.
    pub fn explain(&self, id: JobId, history: &JobHistory) -> Option<Explanation> {
        let (cluster, entry) = (&self.cluster, self.entry(id)?);
        let (name, mut nodes) = (&entry.job.pool, Vec::new());
        let has_a_turn = entry.is_in_queue() && !entry.is_blocked();
        if has_a_turn && let Ok(pool) = placement::open_pool(cluster, entry, name) {
            let owned = cluster.nodes.names(name, Set::Owned).iter();
            let unseen = owned.filter(|node| cluster.nodes.observed(node).is_none());
            for node in cluster.nodes.names(name, Set::Labelled).iter().chain(unseen) {
                let fit = placement::fit(cluster, &self.reservations, entry, pool, node);
                let message = fit.map_or_else(|it| it.to_string(), |_| "has room".to_owned());
                nodes.push(NodeVerdict { node: node.clone(), message });
            }
        }
        let position = || self.position(entry, &cluster.jobs.queue.of_pool(name));
        Some(Explanation {
            job: self.job(id)?,
            position: has_a_turn.then(position),
            estimate: self.estimate(entry, history),
            nodes,
            silence: entry.running().and_then(|it| it.silence(&entry.job)),
        })
    }

    pub(crate) fn wait_of(&self, entry: &JobEntry) -> Option<Cause> {
        let (cluster, Job { id, pool, .. }) = (&self.cluster, &entry.job);
        if entry.is_blocked() {
            let name = |id| Some(format!("{} ({id})", cluster.jobs.under(id).next()?.job.name));
            let parents = listed(entry.job.awaited_parents().filter_map(name));
            let also = match cluster.jobs.nominated.contains_key(id) {
                true => format!("; a node of {pool} is being made ready"),
                false => String::new(),
            };
            return Some(Reason::AwaitingParents.because(format!("waiting for {parents}{also}")));
        } else if !entry.is_in_queue() {
            return None;
        }
        if let Some(builder) = entry.job.awaited_builder() {
            let wait = self.entry(builder).and_then(|it| self.wait_of(it));
            let wait =
                wait.map(|it| format!(" (it is queued: {})", it.message)).unwrap_or_default();
            let message = format!("waiting for job {builder} to build its packages{wait}");
            return Some(Reason::BuildingPackages.because(message));
        }
        if let Some(room) = self.reservations.imminent(*id) {
            let nodes = listed(room.takes.parts.keys());
            let message = format!("waiting for jobs that are stopping to leave {nodes}");
            return Some(Reason::MakingRoom.because(message));
        }
        let Some((node, record)) = cluster.awaited_node(*id) else {
            return match cluster.jobs.nominated.get(id).map(Vec::as_slice) {
                Some([node]) if cluster.nodes.get(node).is_busy() => {
                    Some(Reason::PoolFull.because(format!(
                        "a job on {node} should end sooner than a new node of {pool} could start"
                    )))
                }
                _ => cluster.jobs.queue.wait(&SchedulingClass::of(&entry.job)).cloned(),
            };
        };
        if record.phase == NodePhase::Requested {
            if let Some(blockage) = cluster.pools.fault(pool) {
                return Some(Reason::ProviderError.because(format!("{blockage}; trying again")));
            }
            // Until the provider has made a machine, nothing shows that the shortage is over.
            if let Some(backoff) = cluster.pools.record(pool).recent_backoff(cluster.now) {
                let Cause { reason, message } = &backoff.cause;
                return Some(
                    reason.because(format!("{pool} could not get nodes: {message}; asking again")),
                );
            }
        }
        let obstacle = cluster.obstacle(pool, node)?;
        let pull = self.images.on(node).pulling().map_or("", |_| ", and is pulling an image");
        let node = if record.phase < NodePhase::Joined { "a new node" } else { node };
        Some(Reason::NodeBooting.because(format!("waiting for {pool}: {node} {obstacle}{pull}")))
    }

    /// The reason for waiting changes with every node, so it is added on the way out, not stored.
    pub(crate) fn say_why_it_waits(&self, job: &mut Job) {
        if job.state == State::Queued && job.reason.is_none() {
            job.set_cause(self.entry(job.id).and_then(|entry| self.wait_of(entry)));
        }
    }
}
