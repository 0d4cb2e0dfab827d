//! Takes in submissions. Every step is checked before any is entered, so a refusal leaves nothing.

use stoker_common::api::{Found, RefusalCode, Resolved, Sweep};
use stoker_common::document::{Invalid, ensure};
use stoker_common::steps::{Giver, Need, check_outputs};
use stoker_common::{
    Digest, Environment, Job, JobId, JobSpec, Parent, Project, Shared, Timestamp, scope,
};
use stoker_planner::Input;

use super::Transaction;
use crate::clients::registry::Pinned;
use crate::engine::{Core, Dependency, NewJob, NotAdmitted, Provenance, Steps, Submission};
use crate::storage::retention::has_expired_by;
use crate::store::{self, Receipt, ReceiptKey};

/// The outer error is the store's, which stops the engine.
type Checked<T, E = NotAdmitted> = Result<Result<T, E>, store::Error>;

enum Step {
    /// It has been submitted before.
    Known(JobId),
    New(Box<Routed>),
}

struct Routed {
    project: Project,
    spec: JobSpec,
    jobs: Vec<NewJob>,
    provenance: Provenance,
    key: Option<(ReceiptKey, String)>,
    resolved: Resolved,
    pinned: Pinned,
    packages: Option<Dependency>,
}

impl Transaction<'_> {
    /// Gives the id of each job or sweep, and whether any is new.
    pub(super) fn submit(
        &mut self,
        Steps { new, kept }: Steps,
    ) -> Checked<(Vec<JobId>, bool), (usize, NotAdmitted)> {
        let (specs, needs): (Vec<_>, Vec<_>) = match new.iter().any(|it| !it.1.is_empty()) {
            true => new.iter().map(|(step, needs)| (step.spec.clone(), needs.clone())).unzip(),
            false => Default::default(),
        };
        let (mut steps, mut count) = (Vec::new(), 0);
        for (index, (submission, needs)) in new.into_iter().enumerate() {
            let mut checked = self.check(submission)?;
            if let Ok(Step::New(routed)) = &checked {
                count += routed.jobs.len();
                let sound = self.check_parents(routed, &needs, &specs)?;
                checked = sound.and(self.check_room(&routed.project, count)).and(checked);
            }
            match checked {
                Ok(step) => steps.push(step),
                Err(refused) => return Ok(Err((index, refused))),
            }
        }

        for (index, needs) in needs.iter().enumerate() {
            if let Step::Known(id) = steps[index]
                && let Some(parent) = self.new_parent(id, needs, &steps)?
            {
                let parent = specs[parent].title();
                let why = format!(
                    "already belongs to job {id}, which followed another run of {parent}; use a new \
                     key, or give {parent} the key that it had then"
                );
                return Ok(Err((index, NotAdmitted::Conflict(Invalid::new("key", why)))));
            }
        }

        let reserve = |step: &Step| match step {
            Step::Known(id) => Ok(*id),
            Step::New(routed) => self.reserve_id(&routed.project),
        };
        let ids = steps.iter().map(reserve).collect::<Result<Vec<_>, _>>()?;
        let set = Some([kept, ids.clone()].concat()).filter(|it| it.len() > 1);
        let (set, mut awaited) = (Shared::from(set.unwrap_or_default()), Vec::new());
        for (index, step) in steps.into_iter().enumerate() {
            let Step::New(routed) = step else { continue };
            let parents = needs.get(index).into_iter().flatten().map(|need| match *need {
                Need::Step(step) => Parent::from(ids[step]),
                Need::Job(id) => id.into(),
            });
            let parents: Vec<_> = parents.collect();
            awaited.extend(parents.iter().map(|it| it.id));
            self.accept(ids[index], *routed, parents.into(), set.clone())?;
        }
        awaited.sort();
        awaited.dedup();
        for id in awaited {
            let news = self.core.view().parent(id, self.entered(id).cloned().collect())?;
            self.inputs.push(news);
        }
        Ok(Ok((ids, count > 0)))
    }

    fn check(&self, submission: Submission) -> Checked<Step> {
        let Submission { project, spec, delivery, jobs, pin, packages, provenance } = submission;
        let (key, field) = match (&spec.key, &delivery) {
            // A pipeline must not be handed, or take the key of, a job that it may not see.
            (Some(key), _) if let Some(it) = &provenance.gitlab => {
                let key = format!("gitlab-key/{}/{}/{key}", it.project_id, it.protected);
                (Some(ReceiptKey::delivery(&project, &key)), "key")
            }
            (Some(key), _) => (Some(ReceiptKey::key(&project, key)), "key"),
            (None, id) => {
                (id.as_ref().map(|id| ReceiptKey::delivery(&project, id)), "Idempotency-Key")
            }
        };
        let key = key.map(|key| (key, self.core.vault.fingerprint(&spec)));
        // Before routing, so that a repeat gets its first job even after the config has changed.
        if let Some((key, fingerprint)) = &key
            && let Some(earlier) = self.receipt(key)?
        {
            if earlier.fingerprint == *fingerprint {
                return Ok(Ok(Step::Known(earlier.job)));
            }
            let job = earlier.job;
            let why =
                format!("already belongs to job {job}, whose spec is different; use a new key");
            return Ok(Err(NotAdmitted::Conflict(Invalid::new(field, why))));
        }
        let route = || {
            let resolved = stoker_planner::admit(&self.core.config, &project, &spec)?;
            let (pinned, packages) = (pin?, packages?);
            if let Some(Dependency::Builds { key, unbuilt_at }) = &packages
                && let Some(environment) = self.known_environment(key, *unbuilt_at)
            {
                return Ok(Step::Known(environment.builder));
            }
            if let Some(why) = self.core.planner.over_budget(&project, self.core.clocks.wall) {
                return Err(RefusalCode::OverBudget.because(why).into());
            }
            let routed =
                Routed { project, spec, jobs, provenance, key, resolved, pinned, packages };
            Ok(Step::New(routed.into()))
        };
        Ok(route())
    }

    /// The job or sweep with this id, even if it has come in this turn.
    fn jobs_of(&self, id: JobId) -> Result<Vec<Job>, store::Error> {
        let stored = self.core.view().find(id)?.map(Found::into_jobs);
        Ok(stored.unwrap_or_else(|| self.entered(id).cloned().collect()))
    }

    /// A step that a job which is known would now need, and that is not the one that it had.
    fn new_parent(
        &self,
        id: JobId,
        needs: &[Need],
        steps: &[Step],
    ) -> Result<Option<usize>, store::Error> {
        let had = self.jobs_of(id)?.pop().map(|job| job.parents).unwrap_or_default();
        let is_same =
            |step: &Step| matches!(*step, Step::Known(id) if had.iter().any(|it| it.id == id));
        Ok(needs.iter().find_map(|need| match *need {
            Need::Step(step) if !is_same(&steps[step]) => Some(step),
            _ => None,
        }))
    }

    fn check_parents(&self, child: &Routed, needs: &[Need], steps: &[JobSpec]) -> Checked<()> {
        let (mut earlier, mut givers) = (Vec::new(), Vec::new());
        for need in needs {
            match *need {
                Need::Step(step) => givers.push(Giver::from(&steps[step])),
                Need::Job(id) => earlier.push((id, self.jobs_of(id)?)),
            }
        }
        let (project, origin) = (&child.project, child.provenance.gitlab.as_deref());
        // Outputs can replace code, so a protected ref takes none from another.
        let may_see = |job: &&Job| {
            job.project == *project && (origin.is_none() || job.scope() == scope(project, origin))
        };
        let (kept, now) = (self.core.config.storage.retention.outputs, self.core.clocks.wall);
        let mut check = || {
            for (id, jobs) in &earlier {
                let unknown = format!(
                    "no job in the file is named `{id}`, and project {project} has none with that id"
                );
                let first = jobs.first().filter(may_see).ok_or(Invalid::new("needs", unknown))?;
                let fix = format!("{id} is a job of GitLab's runner, so GitLab has its files");
                ensure(first.build().is_none(), "needs", fix + "; use GitLab's `needs`")?;
                let best = Sweep::best(jobs).filter(|it| !it.outputs.is_empty());
                let fix = format!("the outputs of {id} are past their retention; run it again");
                ensure(!best.is_some_and(|it| has_expired_by(it, kept, now)), "needs", fix)?;
                givers.push(Giver::earlier(*id, first, jobs.len()));
            }
            check_outputs(&givers)
        };
        Ok(check().map_err(Into::into))
    }

    fn check_room(&self, project: &Project, jobs: usize) -> Result<(), NotAdmitted> {
        let own = self.core.config.project(project).and_then(|it| it.max_queued);
        let most = own.unwrap_or(self.core.config.limits.max_queued);
        let queued = self.core.planner.queued(project) + self.queued.get(project).unwrap_or(&0);
        if queued + jobs <= most as usize {
            return Ok(());
        }
        let why = format!(
            "project {project} has {queued} queued, and {jobs} more would pass its `max_queued` of \
             {most}; wait for some jobs to start, or cancel some"
        );
        Err(RefusalCode::QueueFull.because(why).into())
    }

    fn accept(
        &mut self,
        id: JobId,
        routed: Routed,
        parents: Shared<Vec<Parent>>,
        steps: Shared<Vec<JobId>>,
    ) -> Result<(), store::Error> {
        let Routed { project, spec, jobs, provenance, key, resolved, pinned, packages } = routed;
        let (Provenance { gitlab, allowed_pools, lease }, now) =
            (provenance, self.core.clocks.wall);
        let (image_warning, Pinned { digest: image_digest, is_private, .. }) =
            (pinned.warning(), pinned);
        let is_retry = jobs.iter().any(|job| job.retry_of.is_some());
        if let (Some(image), Some(digest)) = (&resolved.image, &image_digest)
            && !(is_retry || is_private)
        {
            self.commit.put_digest(image, digest);
        }
        *self.queued.entry(project.clone()).or_default() += jobs.len();

        let sweep = spec.is_sweep().then_some(id);
        self.commit.put_payload(id, &self.core.vault.seal(id, &spec));
        if let Some((key, fingerprint)) = key {
            let receipt = Receipt { job: id, fingerprint };
            self.commit.put_receipt(&key, &receipt);
            self.receipts.insert(key, receipt);
        }
        let model = stoker_planner::record(id, project.clone(), &spec, resolved, now);
        let model = Job { sweep, parents, steps, image_digest, image_warning, ..model };
        let mut model = Job { gitlab, allowed_pools, lease, ..model };
        model.labels.extend(model.gitlab.iter().flat_map(|it| it.labels()));
        model.has_setup |= model.build().is_some();
        model.packages = match packages {
            None => None,
            Some(Dependency::Built(environment)) => Some(environment.into()),
            Some(Dependency::Builds { key, .. }) => {
                self.builders.insert(key.clone(), id);
                Some(Environment::unbuilt(key, id).into())
            }
            Some(Dependency::Unbuilt { key, unbuilt_at, builder }) => {
                Some(self.environment(key, unbuilt_at, *builder, &model)?.into())
            }
        };
        let (mut ids, first) = (Vec::new(), self.core.meta.job + 1);
        for NewJob { matrix, retry_of, resumed_from, continues, gates } in jobs {
            let gates = gates.unwrap_or_else(|| model.gates.clone());
            let id = if sweep.is_some() { self.reserve_id(&project)? } else { id };
            self.enter(Job {
                id,
                matrix,
                retry_of,
                resumed_from,
                continues,
                gates,
                ..model.clone()
            });
            ids.push(id);
        }
        if sweep.is_some() {
            self.commit.put_sweep(id, first..=self.core.meta.job);
            self.made.insert(id, (project, ids));
        }
        Ok(())
    }

    /// The job with this id, or those of the sweep, if they have come in this turn.
    fn entered(&self, id: JobId) -> impl Iterator<Item = &Job> {
        let inputs = self.inputs.iter().take_while(move |_| self.made.contains_key(&id));
        inputs.filter_map(move |input| match input {
            Input::Submit { job, .. } if job.id == id || job.sweep == Some(id) => Some(&**job),
            _ => None,
        })
    }

    fn enter(&mut self, job: Job) {
        self.core.meta.job += 1;
        self.commit.admit(job.id, self.core.meta.job);
        self.inputs.push(Input::Submit { number: self.core.meta.job, job: job.into() });
    }

    /// The environment with this key, if it is being built or has been since `unbuilt_at`.
    fn known_environment(&self, key: &Digest, unbuilt_at: Timestamp) -> Option<Environment> {
        let Core { planner, published, .. } = &*self.core;
        let built = published.iter().find(|(at, it)| it.key == *key && *at >= unbuilt_at);
        built.map(|(_, it)| it.clone()).or_else(|| {
            let builder = self.builders.get(key).copied().or_else(|| planner.builder_of(key))?;
            Some(Environment::unbuilt(key.clone(), builder))
        })
    }

    /// The environment with this key. Unless it is built or being built, this makes a job to do that.
    fn environment(
        &mut self,
        key: Digest,
        unbuilt_at: Timestamp,
        (spec, resolved): (JobSpec, Resolved),
        first: &Job,
    ) -> Result<Environment, store::Error> {
        if let Some(environment) = self.known_environment(&key, unbuilt_at) {
            return Ok(environment);
        }
        let id = self.reserve_id(&first.project)?;
        let environment = Environment::unbuilt(key.clone(), id);
        self.commit.put_payload(id, &self.core.vault.seal(id, &spec));
        self.builders.insert(key, id);
        self.enter(Job {
            image_digest: first.image_digest.clone(),
            gitlab: first.gitlab.clone(),
            allowed_pools: first.allowed_pools.clone(),
            packages: Some(environment.clone().into()),
            ..stoker_planner::record(id, first.project.clone(), &spec, resolved, first.submitted_at)
        });
        Ok(environment)
    }
}
