//! Admits announcements, and looks up the tags of the images that are kept warm.

use std::sync::Arc;
use std::time::Instant;

use ring::digest;
use stoker_common::api::{Firing, Refusal, RefusalCode, Source, WarmRequest};
use stoker_common::config::Rule;
use stoker_common::document::Part;
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{Duration, Environment, JobId, JobSpec, Project, Timestamp};
use stoker_planner::{Announcement, Input};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Admission;
use crate::engine::{Provenance, Stopped};
use crate::util::secrets::random;

impl Admission {
    /// `delivery` names the request, so that a second delivery replaces the first. `in` counts from
    /// `sent_at`, because the job is coming whether or not the dispatcher was listening.
    pub(crate) async fn announce(
        &self,
        project: Project,
        source: &[u8],
        delivery: Option<String>,
        sent_at: Timestamp,
    ) -> Result<Result<Firing, Refusal>, Stopped> {
        let seed = delivery.map_or_else(|| random::<16>().to_vec(), String::into_bytes);
        let hash = digest::digest(&digest::SHA256, &seed);
        let bits = u64::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default());
        let id = JobId::from_bits(bits).to_string();
        let routing = async {
            let request: WarmRequest = document::read(source)?;
            let job = (request.job(), Provenance::default());
            Ok::<_, Invalid>((self.route(project, request, id, sent_at).await?, job))
        };
        match routing.await {
            Ok((announcement, job)) => self.enter(announcement, Some(job), source).await,
            Err(invalid) => Ok(Err(invalid.located_in(source).into())),
        }
    }

    /// Admits a pipeline's announcement, which has a `key`. Without `job`, no packages are built.
    pub(crate) async fn announce_under_rule(
        &self,
        rule: &Rule,
        request: WarmRequest,
        job: Option<(JobSpec, Provenance)>,
        now: Timestamp,
    ) -> Result<Firing, Refusal> {
        let project = rule.project.clone();
        let mut announcement = self.route(project.clone(), request, String::new(), now).await?;
        if let Some(pools) = &rule.pools {
            let pool = &announcement.pool;
            let fix =
                format!("this GitLab project and ref may not use {pool}; name one that it may");
            ensure(pools.contains(pool), "pool", fix)?;
            announcement.confine(pools);
        }
        match self.over_budget(&project, now).await? {
            Some(refusal) => Err(refusal),
            None => self.enter(announcement, job, &[]).await?,
        }
    }

    pub(crate) async fn over_budget(
        &self,
        project: &Project,
        now: Timestamp,
    ) -> Result<Option<Refusal>, Stopped> {
        let project = project.clone();
        let why =
            self.engine.ask(None, move |view| view.planner.over_budget(&project, now)).await?;
        Ok(why.map(|why| RefusalCode::OverBudget.because(why)))
    }

    async fn route(
        &self,
        project: Project,
        request: WarmRequest,
        id: String,
        sent_at: Timestamp,
    ) -> Result<Announcement, Invalid> {
        // A later stage of the pipeline may be what pushes it.
        let is_yet_to_come = request.image.is_some() && request.r#in > Some(Duration::ZERO);
        let routed =
            stoker_planner::route_announcement(&self.config, project, request, id, sent_at)?;
        if let Some(image) = routed.image.as_ref().filter(|_| !is_yet_to_come) {
            self.registries.pin(image, Instant::now()).await?;
        }
        Ok(routed)
    }

    async fn enter(
        &self,
        mut announcement: Announcement,
        job: Option<(JobSpec, Provenance)>,
        source: &[u8],
    ) -> Result<Result<Firing, Refusal>, Stopped> {
        let (project, id) = (announcement.project.clone(), announcement.id.clone());
        let mut warning = None;
        if let Some((job, provenance)) = job.filter(|it| self.packages_of(&it.0).is_some()) {
            let are_named = job.packages.is_some();
            let job = JobSpec { pool: Some(announcement.pool.to_string()), ..job };
            let environment = self.build_ahead(project.clone(), job, provenance).await;
            match environment.map_err(|it| it.refusal(&Part::whole(source.to_vec()))) {
                Ok(Some(Environment { builder, versions, image, .. })) => {
                    announcement.builder = versions.is_none().then_some(builder);
                    announcement.environment = image;
                }
                Ok(None) => {}
                Err(it) if are_named && it.field.as_deref() != Some("image") => return Ok(Err(it)),
                // The image may be yet to come, and the kind's packages may need the job's workdir.
                Err(it) => warning = Some(format!("no packages are built ahead: {}", it.detail)),
            }
        }
        let firings =
            self.engine.ask(Some(Input::Announce(announcement)), |view| view.planner.firings());
        let firing = find_firing(firings.await?, &project, &id);
        Ok(firing.map(|it| Firing { message: it.message.or(warning), ..it }).ok_or_else(|| {
            RefusalCode::Conflict.because(
                "the announcement was over before it was read, or its pool has too many already",
            )
        }))
    }

    /// Looks up the tags that the planner keeps warm, whenever it asks.
    pub(crate) async fn resolve_tags(self: Arc<Self>, mut images: mpsc::UnboundedReceiver<String>) {
        let mut lookups = JoinSet::new();
        while let Some(image) = images.recv().await {
            let this = self.clone();
            lookups.spawn(async move {
                let pin = this.registries.pin(&image, Instant::now()).await;
                let pin = pin.inspect_err(|invalid| tracing::warn!("{}", invalid.message));
                let digest = pin.unwrap_or_default().digest;
                this.engine.tell(Input::Resolved { image, digest }).await;
            });
            while lookups.try_join_next().is_some() {}
        }
    }
}

pub(crate) fn find_firing(firings: Vec<Firing>, project: &Project, id: &str) -> Option<Firing> {
    let wanted = Source::Announcement { id: id.to_owned(), project: project.clone() };
    firings.into_iter().find(|firing| firing.source == wanted)
}
