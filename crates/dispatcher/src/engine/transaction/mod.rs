//! Turns one turn's messages into planner inputs: gives out ids, and settles keys.

mod admit;

use std::collections::HashMap;

use stoker_common::api::Found;
use stoker_common::{Digest, JobId, Project};
use stoker_planner::Input;

use super::handle::{Message, Reply};
use super::{Admitted, Core, Target};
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
    /// How many jobs each project that has submitted has added to the queue.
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
            Message::Submit(steps, sender) => {
                let verdict = self.submit(steps)?;
                // If the job cannot be read back there is no answer, and the caller tries again.
                Some(Box::new(move |view| match verdict {
                    Ok((ids, is_new)) => {
                        let found = ids.into_iter().map(|id| view.find(id).ok().flatten());
                        if let Some(found) = found.collect::<Option<Vec<_>>>() {
                            let jobs = found.into_iter().flat_map(Found::into_jobs).collect();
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
