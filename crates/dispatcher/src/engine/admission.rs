//! Turns one turn's messages into planner inputs: gives out ids, and settles keys.

use std::collections::HashMap;

use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use stoker_common::{Job, JobId, JobSpec, Project, Timestamp};
use stoker_planner::Input;

use super::handle::{Message, Reply};
use crate::registry::{Pin, Pinned};
use crate::store::{self, Commit, Meta, Receipt, ReceiptKey, Store};
use crate::vault::{Vault, random};

pub(crate) struct Submission {
    pub(crate) project: Project,
    pub(crate) spec: JobSpec,
    /// Names the message or request, so that a second delivery of it makes no second job.
    pub(crate) delivery: Option<String>,
    pub(crate) retry_of: Option<JobId>,
    /// What the registry said of its image.
    pub(crate) pin: Pin,
}

pub(crate) struct Admitted {
    pub(crate) job: Job,
    pub(crate) is_new: bool,
}

pub(crate) enum NotAdmitted {
    Invalid(Invalid),
    Conflict(Invalid),
}

impl NotAdmitted {
    /// `source` is the document that the spec was read from, which gives the line.
    pub(crate) fn refusal(self, source: &[u8]) -> Refusal {
        match self {
            Self::Invalid(invalid) => invalid.located_in(source).into(),
            Self::Conflict(invalid) => {
                Refusal { code: RefusalCode::Conflict, ..invalid.located_in(source).into() }
            }
        }
    }
}

/// A job to cancel.
#[derive(Clone)]
pub(crate) enum Target {
    /// With a project, a job of any other is not found.
    Id(JobId, Option<Project>),
    Key(Project, String),
}

impl Target {
    pub(crate) fn not_found(&self) -> Refusal {
        RefusalCode::NotFound.because(match self {
            Self::Id(id, None) => format!("there is no job {id}; `stoker ps` lists jobs"),
            Self::Id(id, Some(project)) => format!("project {project} has no job {id}"),
            Self::Key(project, _) => format!("project {project} has no job with that key"),
        })
    }
}

pub(super) struct Admission<'a> {
    config: &'a Config,
    store: &'a Store,
    vault: &'a Vault,
    meta: &'a mut Meta,
    now: Timestamp,
    pub(super) inputs: Vec<Input>,
    commit: Commit,
    // What this turn has admitted, which the store does not have yet.
    receipts: HashMap<ReceiptKey, Receipt>,
    projects: HashMap<JobId, Project>,
}

impl<'a> Admission<'a> {
    pub(super) fn new(
        config: &'a Config,
        store: &'a Store,
        vault: &'a Vault,
        meta: &'a mut Meta,
        now: Timestamp,
    ) -> Self {
        Self {
            config,
            store,
            vault,
            meta,
            now,
            inputs: Vec::new(),
            commit: Commit::default(),
            receipts: HashMap::new(),
            projects: HashMap::new(),
        }
    }

    pub(super) fn finish(self) -> (Vec<Input>, Commit) {
        (self.inputs, self.commit)
    }

    /// Even a refusal waits for the commit, because it may rest on a key from this same turn.
    pub(super) fn take(&mut self, message: Message) -> Result<Option<Reply>, store::Error> {
        Ok(match message {
            Message::Submit(submission, sender) => {
                let verdict = self.submit(*submission)?;
                // If the job cannot be read back there is no answer, and the caller tries again.
                Some(Box::new(move |view| match verdict {
                    Ok((id, is_new)) => {
                        if let Ok(Some(job)) = view.job(id) {
                            let _ = sender.send(Ok(Admitted { job, is_new }));
                        }
                    }
                    Err(refused) => drop(sender.send(Err(refused))),
                }))
            }
            Message::Cancel(target, sender) => {
                let id = self.find(target)?;
                self.inputs.extend(id.map(Input::Cancel));
                Some(Box::new(move |view| {
                    if let Ok(job) = id.map_or(Ok(None), |id| view.job(id)) {
                        let _ = sender.send(job);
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
                self.inputs.extend(input);
                Some(reply)
            }
            // It rides along with the next commit. The stream itself says how far it has got.
            Message::Published(number) => {
                self.meta.published = number;
                None
            }
            Message::ShutDown => None,
        })
    }

    /// Gives the job's id, and whether it is new.
    fn submit(
        &mut self,
        submission: Submission,
    ) -> Result<Result<(JobId, bool), NotAdmitted>, store::Error> {
        let Submission { project, spec, delivery, retry_of, pin } = submission;
        let (key, field) = match (&spec.key, &delivery) {
            (Some(key), _) => (Some(ReceiptKey::key(&project, key)), "key"),
            (None, id) => {
                (id.as_ref().map(|id| ReceiptKey::delivery(&project, id)), "Idempotency-Key")
            }
        };
        let fingerprint = self.vault.fingerprint(&spec);
        // Before routing, so that a repeat gets its first job even after the config has changed.
        if let Some(key) = &key
            && let Some(earlier) = self.receipt(key)?
        {
            let message = format!(
                "already belongs to job {}, whose spec is different; use a new key",
                earlier.job
            );
            let is_repeat = earlier.fingerprint == fingerprint;
            return Ok(if is_repeat {
                Ok((earlier.job, false))
            } else {
                Err(NotAdmitted::Conflict(Invalid::new(field, message)))
            });
        }
        let routed = (self.config.admit_project(&project))
            .and_then(|()| Ok((stoker_planner::route(self.config, &spec)?, pin?)));
        let (resolved, Pinned { digest: image_digest, warning: image_warning }) = match routed {
            Ok(routed) => routed,
            Err(invalid) => return Ok(Err(NotAdmitted::Invalid(invalid))),
        };
        if let (Some(image), Some(digest), None) = (&resolved.image, &image_digest, retry_of) {
            self.commit.put_digest(image, digest);
        }

        let id = self.unused_id()?;
        self.meta.job += 1;
        self.commit.admit(id, self.meta.job, &self.vault.seal(id, &spec));
        if let Some(key) = key {
            let receipt = Receipt { job: id, fingerprint };
            self.commit.put_receipt(&key, &receipt);
            self.receipts.insert(key, receipt);
        }
        self.projects.insert(id, project.clone());
        let job = stoker_planner::record(id, project, &spec, resolved, self.now);
        let job = Job { retry_of, image_digest, image_warning, ..job };
        self.inputs.push(Input::Submit { number: self.meta.job, job: Box::new(job) });
        Ok(Ok((id, true)))
    }

    fn find(&self, target: Target) -> Result<Option<JobId>, store::Error> {
        Ok(match target {
            Target::Key(project, key) => {
                self.receipt(&ReceiptKey::key(&project, &key))?.map(|receipt| receipt.job)
            }
            Target::Id(id, None) => Some(id),
            Target::Id(id, project) => (self.project_of(id)? == project).then_some(id),
        })
    }

    fn unused_id(&self) -> Result<JobId, store::Error> {
        loop {
            let id = JobId::from_bits(u64::from_ne_bytes(random()));
            if self.project_of(id)?.is_none() {
                return Ok(id);
            }
        }
    }

    fn project_of(&self, id: JobId) -> Result<Option<Project>, store::Error> {
        match self.projects.get(&id) {
            Some(project) => Ok(Some(project.clone())),
            None => Ok(self.store.job(id)?.map(|job| job.project)),
        }
    }

    fn receipt(&self, key: &ReceiptKey) -> Result<Option<Receipt>, store::Error> {
        self.receipts
            .get(key)
            .map_or_else(|| self.store.receipt(key), |receipt| Ok(Some(receipt.clone())))
    }
}
