//! Every unfinished job, with the indexes that spare a step from looking at them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stoker_common::{Cause, Digest, Job, JobId, Project, Reason};

use crate::jobs::{Queue, Rank, SchedulingClass, Usage};
use crate::model::JobEntry;

/// A job is changed by taking it out and putting it back, which keeps the indexes in step.
#[derive(Clone, Default)]
pub(crate) struct JobTable {
    /// Snapshots share the entries.
    entries: BTreeMap<JobId, Arc<JobEntry>>,
    live: BTreeSet<JobId>,
    stopping: BTreeSet<JobId>,
    fenced: BTreeSet<JobId>,
    builders: BTreeSet<JobId>,
    groups: BTreeMap<(Project, String), BTreeSet<JobId>>,
    pub(crate) queue: Queue,
    pub(crate) usage: Usage,
    /// The nodes that each of the next few queued jobs can count on. Scale-up works it out anew.
    pub(crate) nominated: BTreeMap<JobId, Vec<String>>,
}

impl JobTable {
    pub(crate) fn insert(&mut self, entry: Arc<JobEntry>) {
        let (job, class) = (&entry.job, SchedulingClass::of(&entry.job));
        if entry.is_in_queue() {
            self.queue.add(&class, Rank::of(&entry));
        }
        if entry.live_attempt().is_some() {
            self.live.insert(job.id);
            self.usage.allocate(&class);
        }
        self.stopping.extend(entry.is_stopping().then_some(job.id));
        self.fenced.extend(entry.is_fenced().then_some(job.id));
        self.builders.extend(job.is_builder().then_some(job.id));
        if let Some(group) = job.group.clone() {
            self.groups.entry((class.project, group)).or_default().insert(job.id);
        }
        self.entries.insert(job.id, entry);
    }

    pub(crate) fn remove(&mut self, id: JobId) -> Option<Arc<JobEntry>> {
        let entry = self.entries.remove(&id)?;
        let class = SchedulingClass::of(&entry.job);
        self.queue.remove(&class, Rank::of(&entry));
        if self.live.remove(&id) {
            self.usage.release(&class);
        }
        self.stopping.remove(&id);
        self.fenced.remove(&id);
        self.builders.remove(&id);
        if let Some(key) = entry.job.group.clone().map(|group| (class.project, group))
            && self.groups.get_mut(&key).is_some_and(|jobs| jobs.remove(&id) && jobs.is_empty())
        {
            self.groups.remove(&key);
        }
        Some(entry)
    }

    pub(crate) fn get(&self, id: JobId) -> Option<&JobEntry> {
        self.entries.get(&id).map(Arc::as_ref)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &JobEntry> {
        self.entries.values().map(Arc::as_ref)
    }

    /// Those that have an attempt which holds resources.
    pub(crate) fn live(&self) -> impl Iterator<Item = &JobEntry> {
        self.among(&self.live)
    }

    /// Those whose attempt has been told to stop.
    pub(crate) fn stopping(&self) -> impl Iterator<Item = &JobEntry> {
        self.among(&self.stopping)
    }

    /// Those whose last attempt has been given up, and may still be running.
    pub(crate) fn fenced(&self) -> impl Iterator<Item = &JobEntry> {
        self.among(&self.fenced)
    }

    /// The job that is going to build the environment with this key.
    pub(crate) fn builder_of(&self, key: &Digest) -> Option<JobId> {
        let builds_it = |it: &JobEntry| it.job.packages.as_ref().is_some_and(|it| it.key == *key);
        self.among(&self.builders).find(|it| builds_it(it) && !it.is_stopping()).map(|it| it.job.id)
    }

    pub(crate) fn among<'a>(
        &'a self,
        ids: &'a BTreeSet<JobId>,
    ) -> impl Iterator<Item = &'a JobEntry> + Clone {
        ids.iter().filter_map(|&id| self.get(id))
    }

    /// The nodes that queued jobs are counting on.
    pub(crate) fn awaited_nodes(&self) -> BTreeSet<&String> {
        self.nominated.values().flatten().collect()
    }

    /// The jobs to cancel when a new one joins their group, other than those of its own sweep. An
    /// earlier pipeline's job may be the later to arrive, and then this also gives its own end.
    pub(crate) fn supersession(&self, new: &Job) -> (Vec<(JobId, Cause)>, Option<Cause>) {
        // A retry is of older work, and may be of one job of a sweep that is still running.
        let Some(group) = new.group.as_ref().filter(|_| new.retry_of.is_none()) else {
            return Default::default();
        };
        let members = self.groups.get(&(new.project.clone(), group.clone()));
        let others = members.into_iter().flat_map(|ids| self.among(ids)).map(|entry| &entry.job);
        let others = others.filter(|old| new.sweep.is_none() || old.sweep != new.sweep);
        let by = |job: &Job| {
            let id = job.sweep.unwrap_or(job.id);
            Reason::Superseded.because(format!("superseded by {id} in group {group}"))
        };
        let is_later = |old: &Job| new.pipeline().is_some() && old.pipeline() > new.pipeline();
        let later = others.clone().find(|old| is_later(old) && old.may_cancel(new));
        let older = others.filter(|old| !is_later(old) && new.may_cancel(old));
        (older.map(|old| (old.id, by(new))).collect(), later.map(by))
    }
}
