//! Turns one turn's messages into planner inputs: gives out ids, and settles keys.

use std::collections::HashMap;

use stoker_common::api::{Found, RefusalCode, Resolved};
use stoker_common::document::Invalid;
use stoker_common::{Digest, Environment, Job, JobId, JobSpec, Project, Timestamp};
use stoker_planner::Input;

use super::handle::{Message, Reply};
use super::{Admitted, Core, Dependency, NewJob, NotAdmitted, Provenance, Submission, Target};
use crate::clients::registry::Pinned;
use crate::store::{self, Commit, Receipt, ReceiptKey};

const PUBLISHED_KEPT: usize = 64;

pub(super) struct Transaction<'a> {
    core: &'a mut Core,
    pub(super) inputs: Vec<Input>,
    pub(super) commit: Commit,
    // What this turn has admitted, which the store does not have yet.
    receipts: HashMap<ReceiptKey, Receipt>,
    /// For each job or sweep, its project and its jobs.
    made: HashMap<JobId, (Project, Vec<JobId>)>,
    builders: HashMap<Digest, JobId>,
    /// How many jobs each project that has submitted now has in the queue.
    queued: HashMap<Project, usize>,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(core: &'a mut Core, inputs: Vec<Input>) -> Self {
        let (commit, receipts, made, builders, queued) = Default::default();
        Self { core, inputs, commit, receipts, made, builders, queued }
    }

    /// Even a refusal waits for the commit, because it may rest on a key from this same turn.
    pub(super) fn take(&mut self, message: Message) -> Result<Option<Reply>, store::Error> {
        Ok(match message {
            Message::Submit(submission, sender) => {
                let verdict = self.submit(*submission)?;
                // If the job cannot be read back there is no answer, and the caller tries again.
                Some(Box::new(move |view| match verdict {
                    Ok((id, is_new)) => {
                        if let Ok(Some(jobs)) = view.find(id).map(|it| it.map(Found::into_jobs)) {
                            let _ = sender.send(Ok(Admitted { jobs, is_new }));
                        }
                    }
                    Err(refused) => drop(sender.send(Err(refused))),
                }))
            }
            Message::Cancel(target, sender) => {
                let (id, jobs) = self.find(target)?.unzip();
                self.inputs.extend(jobs.into_iter().flatten().map(Input::Cancel));
                Some(Box::new(move |view| {
                    if let Ok(found) = id.map_or(Ok(None), |id| view.find(id)) {
                        let _ = sender.send(found);
                    }
                }))
            }
            Message::Tell(input) => {
                if let Input::Resolved { image, digest: Some(digest) } = &input {
                    self.commit.put_digest(image, digest);
                }
                self.inputs.push(input);
                None
            }
            Message::Ask(input, reply) => {
                if let Some(Input::Built(built)) = &input {
                    self.core.published.truncate(PUBLISHED_KEPT);
                    self.core.published.push_front((self.core.clocks.wall, *built.clone()));
                }
                self.inputs.extend(input);
                Some(reply)
            }
            Message::AskAround(input, prepare) => {
                self.inputs.push(input);
                Some(prepare(&self.core.view()))
            }
            Message::Write(commit, sender) => {
                self.commit.include(commit);
                Some(Box::new(move |_| sender.send(()).unwrap_or(())))
            }
            // A key may have been given to a new job since the janitor looked.
            Message::Forget(keys) => {
                for key in keys {
                    if self.receipt(&key)?.is_none() {
                        self.commit.remove_receipt(key);
                    }
                }
                None
            }
            // It rides along with the next commit. The stream itself says how far it has got.
            Message::Published(number) => {
                self.core.meta.published = number;
                None
            }
            Message::ShutDown => None,
        })
    }

    /// Gives the id of the job or the sweep, and whether it is new.
    fn submit(
        &mut self,
        submission: Submission,
    ) -> Result<Result<(JobId, bool), NotAdmitted>, store::Error> {
        let Submission { project, spec, delivery, jobs, pin, packages, provenance } = submission;
        let (Provenance { gitlab, allowed_pools, lease }, now) =
            (provenance, self.core.clocks.wall);
        let (key, field) = match (&spec.key, &delivery) {
            // A pipeline must not be handed, or take the key of, a job that it may not see.
            (Some(key), _) if let Some(it) = &gitlab => {
                let key = format!("gitlab-key/{}/{}/{key}", it.project_id, it.protected);
                (Some(ReceiptKey::delivery(&project, &key)), "key")
            }
            (Some(key), _) => (Some(ReceiptKey::key(&project, key)), "key"),
            (None, id) => {
                (id.as_ref().map(|id| ReceiptKey::delivery(&project, id)), "Idempotency-Key")
            }
        };
        let fingerprint = self.core.vault.fingerprint(&spec);
        // Before routing, so that a repeat gets its first job even after the config has changed.
        if let Some(key) = &key
            && let Some(earlier) = self.receipt(key)?
        {
            if earlier.fingerprint == fingerprint {
                return Ok(Ok((earlier.job, false)));
            }
            let job = earlier.job;
            let why =
                format!("already belongs to job {job}, whose spec is different; use a new key");
            return Ok(Err(NotAdmitted::Conflict(Invalid::new(field, why))));
        }
        let routed =
            stoker_planner::admit(&self.core.config, &project, &spec).and_then(|it| Ok((it, pin?)));
        let (resolved, pinned) = match routed {
            Ok(routed) => routed,
            Err(invalid) => return Ok(Err(NotAdmitted::Invalid(invalid))),
        };
        let packages = match packages {
            Ok(packages) => packages,
            Err(refused) => return Ok(Err(refused)),
        };
        if let Some(Dependency::Builds { key, unbuilt_at }) = &packages
            && let Some(environment) = self.known_environment(key, *unbuilt_at)
        {
            return Ok(Ok((environment.builder, false)));
        }
        let (image_warning, Pinned { digest: image_digest, is_private, .. }) =
            (pinned.warning(), pinned);
        if let Some(why) = self.core.planner.over_budget(&project, now) {
            return Ok(Err(NotAdmitted::Refused(RefusalCode::OverBudget.because(why))));
        }
        if let Err(why) = self.make_room(&project, jobs.len()) {
            return Ok(Err(NotAdmitted::Refused(RefusalCode::QueueFull.because(why))));
        }
        let is_retry = jobs.iter().any(|job| job.retry_of.is_some());
        if let (Some(image), Some(digest)) = (&resolved.image, &image_digest)
            && !(is_retry || is_private)
        {
            self.commit.put_digest(image, digest);
        }

        let id = self.reserve_id(&project)?;
        let sweep = spec.is_sweep().then_some(id);
        self.commit.put_payload(id, &self.core.vault.seal(id, &spec));
        if let Some(key) = key {
            let receipt = Receipt { job: id, fingerprint };
            self.commit.put_receipt(&key, &receipt);
            self.receipts.insert(key, receipt);
        }
        let model = stoker_planner::record(id, project.clone(), &spec, resolved, now);
        let mut model =
            Job { sweep, image_digest, image_warning, gitlab, allowed_pools, lease, ..model };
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
        for NewJob { matrix, retry_of, resumed_from, gates } in jobs {
            let gates = gates.unwrap_or_else(|| model.gates.clone());
            let id = if sweep.is_some() { self.reserve_id(&project)? } else { id };
            self.enter(Job { id, matrix, retry_of, resumed_from, gates, ..model.clone() });
            ids.push(id);
        }
        if sweep.is_some() {
            self.commit.put_sweep(id, first..=self.core.meta.job);
            self.made.insert(id, (project, ids));
        }
        Ok(Ok((id, true)))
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

    fn make_room(&mut self, project: &Project, jobs: usize) -> Result<(), String> {
        let own = self.core.config.project(project).and_then(|it| it.max_queued);
        let (most, planner) =
            (own.unwrap_or(self.core.config.limits.max_queued), &self.core.planner);
        let queued = self.queued.entry(project.clone()).or_insert_with(|| planner.queued(project));
        if *queued + jobs > most as usize {
            return Err(format!(
                "project {project} has {queued} queued, and {jobs} more would pass its `max_queued` \
                 of {most}; wait for some jobs to start, or cancel some"
            ));
        }
        *queued += jobs;
        Ok(())
    }

    /// The id of the job or the sweep, and its jobs.
    fn find(&self, target: Target) -> Result<Option<(JobId, Vec<JobId>)>, store::Error> {
        let (id, project) = match target {
            Target::Key(project, key) => {
                (self.receipt(&ReceiptKey::key(&project, &key))?.map(|receipt| receipt.job), None)
            }
            Target::Id(id, project) => (Some(id), project),
        };
        let Some(id) = id else { return Ok(None) };
        let is_allowed = |(owner, _): &(Project, _)| project.as_ref().is_none_or(|it| it == owner);
        Ok(self.look_up(id)?.filter(is_allowed).map(|(_, jobs)| (id, jobs)))
    }

    fn reserve_id(&mut self, project: &Project) -> Result<JobId, store::Error> {
        loop {
            let id = JobId::from_bits((self.core.random)());
            if self.look_up(id)?.is_none() {
                self.made.insert(id, (project.clone(), vec![id]));
                return Ok(id);
            }
        }
    }

    fn look_up(&self, id: JobId) -> Result<Option<(Project, Vec<JobId>)>, store::Error> {
        if let Some(made) = self.made.get(&id) {
            return Ok(Some(made.clone()));
        }
        let jobs = self.core.view().find(id)?.map(Found::into_jobs).unwrap_or_default();
        let ids = jobs.iter().map(|job| job.id).collect();
        Ok(jobs.first().map(|first| (first.project.clone(), ids)))
    }

    /// A receipt counts for as long as its job is kept.
    fn receipt(&self, key: &ReceiptKey) -> Result<Option<Receipt>, store::Error> {
        if let Some(receipt) = self.receipts.get(key) {
            return Ok(Some(receipt.clone()));
        }
        let Some(receipt) = self.core.store.receipt(key)? else { return Ok(None) };
        Ok(self.core.store.knows(receipt.job)?.then_some(receipt))
    }
}
