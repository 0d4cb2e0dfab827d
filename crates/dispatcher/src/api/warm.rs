//! Announcing jobs, and reading what is planned.

use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use stoker_common::api::{Firing, Firings, RefusalCode};
use stoker_planner::Input;

use super::extract::{Body, Id, Parameters};
use super::jobs::{InProject, delivery};
use super::pools::Name;
use super::{Answer, App};
use crate::announce;

pub(super) async fn announce(
    State(app): App,
    Parameters(query): Parameters<InProject>,
    headers: HeaderMap,
    Body(source): Body,
) -> Answer<(StatusCode, Json<Firing>)> {
    let (project, now) = (query.project.unwrap_or_default(), SystemTime::now().into());
    let firing = announce::admit(&app.engine, project, &source, delivery(&headers)?, now).await??;
    Ok((StatusCode::CREATED, Json(firing)))
}

pub(super) async fn list(State(app): App) -> Answer<Json<Firings>> {
    Ok(Json(Firings { firings: app.engine.ask(None, |view| view.planner.firings()).await? }))
}

pub(super) async fn retract(
    State(app): App,
    Parameters(query): Parameters<InProject>,
    Id(Name(id)): Id<Name>,
) -> Answer<Json<Firing>> {
    let project = query.project.unwrap_or_default();
    let firings = app.engine.ask(None, |view| view.planner.firings()).await?;
    let firing = announce::find(firings, &project, &id).ok_or_else(|| {
        let advice = "`stoker warm --list` shows those that are still open";
        RefusalCode::NotFound
            .because(format!("project {project} has no announcement {id}; {advice}"))
    })?;
    app.engine.ask(Some(Input::Retract { project, id }), |_| ()).await?;
    Ok(Json(firing))
}
