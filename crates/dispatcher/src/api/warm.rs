//! Announcing jobs, and reading what is planned.

use std::time::SystemTime;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use stoker_common::Duration;
use stoker_common::api::{Firing, Firings, RefusalCode, Source, WarmRequest};
use stoker_common::document::{self, Document, ensure};
use stoker_common::gitlab::GitlabJob;
use stoker_planner::Input;

use super::access::Who;
use super::extract::{Body, Id, Parameters};
use super::jobs::{InProject, delivery};
use super::pools::Name;
use super::{Answer, App};
use crate::admission::find_firing;
use crate::gitlab::identity::Pipeline;

/// Anyone who can push a branch can announce, and an announcement costs money with no job.
const LONGEST_FOR_A_PIPELINE: Duration = Duration::minutes(60);
const FURTHEST_FOR_A_PIPELINE: Duration = Duration::minutes(120);

/// A pipeline's announcements have ids of their own, so that it can touch no other's.
fn own_id(pipeline: &Pipeline, key: &str) -> String {
    let prefix = GitlabJob::announcement_prefix(pipeline.job.pipeline.unwrap_or_default());
    format!("{prefix}{}", key.strip_prefix(&prefix).unwrap_or(key))
}

pub(super) async fn announce(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<InProject>,
    headers: HeaderMap,
    Body(source): Body,
) -> Answer<(StatusCode, Json<Firing>)> {
    let (project, now) = (caller.project(query.project)?, SystemTime::now().into());
    let firing = match caller.pipeline() {
        None if caller.own_project().is_some()
            && let Some(why) = app.admission.over_budget(&project, now).await? =>
        {
            return Err(why.into());
        }
        None => app.admission.announce(project, &source, delivery(&headers)?, now).await??,
        Some(pipeline) => {
            let request: WarmRequest = document::read(&source)?;
            let is_short = request.r#for <= Some(LONGEST_FOR_A_PIPELINE);
            ensure(is_short, "for", "is too long; from a pipeline, the most is 1h")?;
            let is_soon = request.r#in <= Some(FURTHEST_FOR_A_PIPELINE);
            ensure(is_soon, "in", "is too far ahead; from a pipeline, the most is 2h")?;
            ensure(request.key.is_none(), "key", "a pipeline has one for each kind; remove it")?;
            let most = app.config.project(&project).and_then(|it| it.max_gpus);
            let is_within = most.is_none_or(|most| request.nodes.unwrap_or(1) <= most.max(1));
            let why = format!("is more than the `max_gpus` of project {project}");
            ensure(is_within, "nodes", why)?;
            let WarmRequest { kind, model, pool, .. } = &request;
            let name = [kind, model, pool].into_iter().flatten().find(|it| WarmRequest::is_id(it));
            let key = Some(own_id(pipeline, name.map_or("job", String::as_str)));
            let request = WarmRequest { key, ..request }.finish()?;
            let job = Some(request.job()).filter(|it| app.admission.packages_of(it).is_some());
            let job = job.map(|it| caller.confine(&app.config, it)).transpose()?;
            let job = job.map(|it| (it, caller.provenance()));
            app.admission.announce_under_rule(&pipeline.rule, request, job, now).await?
        }
    };
    Ok((StatusCode::CREATED, Json(firing)))
}

pub(super) async fn list(State(app): App, Extension(caller): Who) -> Answer<Json<Firings>> {
    let mut firings = app.engine.ask(None, |view| view.planner.firings()).await?;
    if let Some(own) = caller.own_project() {
        firings.retain(
            |it| !matches!(&it.source, Source::Announcement { project, .. } if project != own),
        );
    }
    if let Some(pipeline) = caller.pipeline() {
        firings.retain(|it| matches!(&it.source, Source::Announcement { id, .. } if *id == own_id(pipeline, id)));
    }
    Ok(Json(Firings { firings }))
}

pub(super) async fn retract(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<InProject>,
    Id(Name(id)): Id<Name>,
) -> Answer<Json<Firing>> {
    let project = caller.project(query.project)?;
    let id = caller.pipeline().map(|pipeline| own_id(pipeline, &id)).unwrap_or(id);
    let firings = app.engine.ask(None, |view| view.planner.firings()).await?;
    let firing = find_firing(firings, &project, &id).ok_or_else(|| {
        let advice = "`stoker warm --list` shows those that are still open";
        RefusalCode::NotFound
            .because(format!("project {project} has no announcement {id}; {advice}"))
    })?;
    app.engine.ask(Some(Input::Retract { project, id }), |_| ()).await?;
    Ok(Json(firing))
}
