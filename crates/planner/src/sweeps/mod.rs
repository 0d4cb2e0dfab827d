//! What a sweep's jobs decide about one another: gates that a setting's seeds share, and early stopping.
//!
//! All that it goes by is in the jobs' own entries, so a restart loses nothing. It keeps those of the
//! jobs that have ended until the whole sweep has.

mod pruning;
mod seeds;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stoker_common::api::Setting;
use stoker_common::{Job, JobId};

use crate::cluster::Cluster;
use crate::model::{JobEntry, Step};

#[derive(Clone, Default)]
pub(crate) struct Sweeps(BTreeMap<JobId, Sweep>);

#[derive(Clone, Default)]
struct Sweep {
    /// The jobs of each setting.
    trials: Vec<Vec<JobId>>,
    /// Each job's place in `trials`.
    places: BTreeMap<JobId, usize>,
    ended: BTreeMap<JobId, Arc<JobEntry>>,
    /// The job that was added last.
    latest: Option<Job>,
    /// The first job to have run to its end, which shows how long a run is.
    finisher: Option<Arc<JobEntry>>,
}

impl Sweeps {
    pub(crate) fn restore(unfinished: &[JobEntry], ended: Vec<JobEntry>) -> Self {
        let unfinished = unfinished.iter().filter(|it| it.job.judged_in().is_some()).cloned();
        let (mut entries, mut sweeps) = (Vec::from_iter(unfinished.chain(ended)), Self::default());
        entries.sort_by_key(|entry| entry.number);
        for entry in entries {
            sweeps.add(&entry.job);
            sweeps.note(&entry.into());
        }
        sweeps
    }

    /// A sweep's jobs are added in order, and all in one step.
    pub(crate) fn add(&mut self, job: &Job) {
        let Some(id) = job.judged_in() else { return };
        let sweep = self.0.entry(id).or_default();
        if !sweep.latest.replace(job.clone()).is_some_and(|it| Setting::is_shared(&it, job)) {
            sweep.trials.push(Vec::new());
        }
        let place = sweep.trials.len() - 1;
        sweep.trials[place].push(job.id);
        sweep.places.insert(job.id, place);
    }

    /// Gives the job's sweep, and its setting's place in that.
    fn note(&mut self, entry: &Arc<JobEntry>) -> Option<(JobId, usize)> {
        let id = entry.job.judged_in()?;
        let sweep = self.0.get_mut(&id)?;
        if entry.job.state.is_final() {
            sweep.ended.insert(entry.job.id, entry.clone());
        }
        if entry.job.has_completed() && !entry.trail.is_empty() {
            sweep.finisher.get_or_insert_with(|| entry.clone());
        }
        Some((id, *sweep.places.get(&entry.job.id)?))
    }

    /// Acts on what has happened to sweeps' jobs in this step.
    pub(crate) fn settle(&mut self, cluster: &mut Cluster, step: &mut Step) {
        while !step.trials.is_empty() {
            let changed: BTreeSet<_> =
                step.trials.drain(..).filter_map(|it| self.note(&it)).collect();
            for (id, place) in changed {
                let Some(sweep) = self.0.get(&id) else { continue };
                if sweep.ended.len() == sweep.places.len() {
                    self.0.remove(&id);
                } else {
                    seeds::judge(sweep, place, cluster, step);
                    pruning::check(sweep, place, cluster, step);
                }
            }
        }
    }
}

impl Sweep {
    /// The entries of a setting's jobs.
    fn seeds<'a>(&'a self, place: usize, cluster: &'a Cluster) -> Vec<&'a JobEntry> {
        let entry = |id| self.ended.get(id).map(Arc::as_ref).or_else(|| cluster.jobs.get(*id));
        self.trials[place].iter().filter_map(entry).collect()
    }
}
