//! Submits a job that has been taken, or says in its log why it cannot be.

use std::time::Instant;

use ring::digest;
use stoker_common::Job;

use super::Relay;
use crate::engine::{NotAdmitted, Provenance, Stopped, Submission};
use crate::gitlab::result::JobResult;
use crate::gitlab::translate::{self, Translation};

/// Why a job was not let in, and whether its image is to blame.
struct Refused(String, bool);

impl Relay {
    pub(super) async fn admit(&mut self) -> Result<(), Stopped> {
        let (version, kind) = (env!("CARGO_PKG_VERSION"), self.accepted.kind.clone());
        self.writer().line(format_args!("Running with Stoker {version}, as kind {kind}"));
        match self.submit().await? {
            Ok(job) => {
                self.journal.job = Some(job.id);
                let pool = self.gitlab.config.pools.get(&job.pool);
                let uses_images = pool.is_some_and(|pool| pool.uses_images());
                self.writer().begin(&job, uses_images);
                if let Some(link) = self.gitlab.links.make(None, Some(job.id))
                    && self.gitlab.config.public_url.is_some()
                {
                    self.writer().line(format_args!("Watch it at {}", link.url));
                }
            }
            Err(Refused(why, is_the_image_s)) => {
                let why = stoker_common::printable(&self.accepted.hide(&why), 1000);
                tracing::info!(gitlab_job = self.accepted.auth.id, "refused: {why}");
                self.writer().end(Some(&why));
                self.journal.result = Some(JobResult::refusal(&self.accepted, is_the_image_s));
            }
        }
        self.save().await
    }

    async fn submit(&mut self) -> Result<Result<Job, Refused>, Stopped> {
        let (gitlab, accepted) = (self.gitlab.clone(), self.accepted.clone());
        let (registries, origin) =
            (&gitlab.admission.registries, accepted.origin(&gitlab.settings));
        let Translation { rule, spec, warnings } =
            match translate::translate(&gitlab.config, &gitlab.settings, &accepted, &origin) {
                Ok(translation) => translation,
                Err(why) => return Ok(Err(Refused(why, false))),
            };
        warnings.iter().for_each(|warning| self.writer().warning(warning));
        let image = registries.image_of(&spec).filter(|_| spec.image.is_some());
        let pin = match image.as_ref().and_then(|image| Some((image, accepted.login(image)?))) {
            Some((image, login)) => registries.pin_as(image, login).await,
            None => registries.pin_job(&spec, Instant::now()).await,
        };
        // Another GitLab could give the same id, and never the same token.
        let token = digest::digest(&digest::SHA256, accepted.auth.token.as_bytes());
        let delivery = Some(format!("gitlab/{}/{}", origin.job, hex::encode(token)));
        let provenance =
            Provenance { gitlab: Some(origin.into()), allowed_pools: rule.pools, lease: None };
        let (project, jobs) = (rule.project, vec![Default::default()]);
        let mut submission =
            Submission { project, spec, delivery, jobs, pin, packages: Ok(None), provenance };
        if gitlab.admission.packages_of(&submission.spec).is_some() {
            submission = match gitlab.for_packages(&accepted).await {
                Ok(checkout) => gitlab.admission.add_packages(submission, Some(checkout)).await,
                Err(why) => return Ok(Err(Refused(why, false))),
            };
        }
        let submission = gitlab.admission.add_baselines(submission).await;
        Ok(match gitlab.engine.submit(submission.into()).await.answer().await?.map_err(|it| it.1) {
            Ok(admitted) => Ok(admitted.jobs.into_iter().next().ok_or(Stopped)?),
            Err(NotAdmitted::Refused(refusal)) => Err(Refused(refusal.detail, false)),
            Err(NotAdmitted::Invalid(invalid) | NotAdmitted::Conflict(invalid)) => {
                let is_the_image_s = invalid.field.as_deref() == Some("image");
                Err(Refused(translate::in_gitlab_s_terms(invalid), is_the_image_s))
            }
        })
    }
}
