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
    warming: BTreeSet<JobId>,
    groups: Index<(Project, String)>,
    sweeps: Index<JobId>,
    /// The jobs that wait for each job or sweep.
    children: Index<JobId>,
    /// Those that are in the queue or wait for parents.
    waiting: Index<Project>,
    pub(crate) queue: Queue,
    pub(crate) usage: Usage,
    /// The nodes that each of the next few queued jobs can count on. Scale-up works it out anew.
    pub(crate) nominated: BTreeMap<JobId, Vec<String>>,
}

/// Sets of jobs. None is empty.
#[derive(Clone)]
struct Index<K>(BTreeMap<K, BTreeSet<JobId>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Index<K> {
    fn get(&self, key: &K) -> &BTreeSet<JobId> {
        static NONE: BTreeSet<JobId> = BTreeSet::new();
        self.0.get(key).unwrap_or(&NONE)
    }

    fn set(&mut self, keys: impl IntoIterator<Item = K>, id: JobId, is_in: bool) {
        for key in keys {
            if is_in {
                self.0.entry(key).or_default().insert(id);
            } else if self.0.get_mut(&key).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.0.remove(&key);
            }
        }
    }
}

impl JobTable {
    fn index(&mut self, entry: &JobEntry, is_in: bool) {
        let job @ Job { id, project, .. } = &entry.job;
        self.groups.set(job.group.clone().map(|group| (project.clone(), group)), *id, is_in);
        self.sweeps.set(job.sweep, *id, is_in);
        self.children.set(job.awaited_parents(), *id, is_in);
        let is_waiting = entry.is_in_queue() || entry.is_blocked();
        self.waiting.set(is_waiting.then(|| project.clone()), *id, is_in);
    }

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
        self.warming.extend(entry.is_warming().then_some(job.id));
        self.index(&entry, true);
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
        self.warming.remove(&id);
        self.index(&entry, false);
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

    /// Those that wait for parents, and for which a node is being made ready.
    pub(crate) fn warming(&self) -> &BTreeSet<JobId> {
        &self.warming
    }

    pub(crate) fn waiting_in(&self, project: &Project) -> usize {
        self.waiting.get(project).len()
    }

    /// The job with this id, or those of the sweep.
    pub(crate) fn under(&self, id: JobId) -> impl Iterator<Item = &JobEntry> {
        self.get(id).into_iter().chain(self.among(self.sweeps.get(&id)))
    }

    /// The jobs and sweeps that others wait for, whether or not they have ended.
    pub(crate) fn parents(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.children.0.keys().copied()
    }

    pub(crate) fn children_of(&self, parent: JobId) -> &BTreeSet<JobId> {
        self.children.get(&parent)
    }

    /// The job's id and its sweep's, as far as others wait for them.
    pub(crate) fn awaited_as(&self, job: &Job) -> impl Iterator<Item = JobId> + use<'_> {
        [job.id].into_iter().chain(job.sweep).filter(|id| self.children.0.contains_key(id))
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

    /// The jobs to cancel when a new one joins their group, other than its own steps and ancestors. An
    /// earlier pipeline's job may be the later to arrive, and then this also gives its own end.
    pub(crate) fn supersession(&self, new: &Job) -> (Vec<(JobId, Cause)>, Option<Cause>) {
        // A retry is of older work, and may be of one job of a sweep that is still running.
        let Some(group) = new.group.as_ref().filter(|_| new.retry_of.is_none()) else {
            return Default::default();
        };
        let members = self.groups.get(&(new.project.clone(), group.clone()));
        let (mut kin, mut unseen) = (BTreeSet::new(), Vec::from_iter(new.awaited_parents()));
        while let Some(id) = unseen.pop() {
            let first = self.under(id).next().filter(|_| kin.insert(id));
            unseen.extend(first.iter().flat_map(|it| it.job.awaited_parents()));
        }
        kin.extend(new.steps.iter().copied().chain([new.whole()]));
        let is_kin = |old: &Job| kin.contains(&old.id) || kin.contains(&old.whole());
        let others = self.among(members).map(|entry| &entry.job).filter(|old| !is_kin(old));
        let by = |job: &Job| {
            Reason::Superseded.because(format!("superseded by {} in group {group}", job.whole()))
        };
        let is_later = |old: &Job| new.pipeline().is_some() && old.pipeline() > new.pipeline();
        let later = others.clone().find(|old| is_later(old) && old.may_cancel(new));
        let older = others.filter(|old| !is_later(old) && new.may_cancel(old));
        (older.map(|old| (old.id, by(new))).collect(), later.map(by))
    }
}
