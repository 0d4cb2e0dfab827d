//! Listing and removing Python environments.

use axum::extract::State;
use axum::{Extension, Json};
use stoker_common::JobId;
use stoker_common::api::{Environments, RefusalCode};

use super::access::Who;
use super::extract::{Id, Parameters};
use super::jobs::InProject;
use super::{Answer, App, to_its_end};

pub(super) async fn list(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<InProject>,
) -> Answer<Json<Environments>> {
    let (project, mut environments) = (caller.scope(query.project)?, Vec::new());
    for catalog in app.admission.catalogs.both() {
        environments.extend(catalog.list().await?);
    }
    environments.retain(|it| project.as_ref().is_none_or(|project| it.project == *project));
    environments.sort_by_key(|it| std::cmp::Reverse(it.used_at));
    Ok(Json(Environments { environments }))
}

/// Earlier builds with the same key go too, or the next job would be given one of them.
pub(super) async fn remove(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
) -> Answer<Json<Environments>> {
    let removing = async move {
        for catalog in app.admission.catalogs.both() {
            let mut environments = catalog.builds_up_to(id).await?;
            environments.retain(|it| caller.own_project().is_none_or(|own| it.project == *own));
            let in_use = app.engine.query(|planner| planner.environments_in_use()).await?;
            if let Some(used) = environments.iter().find(|it| in_use.contains(&it.builder)) {
                let fix = "wait for them to end, or cancel them";
                let why = format!("unfinished jobs have environment {}; {fix}", used.builder);
                return Err(RefusalCode::Conflict.because(why));
            }
            for built in &environments {
                catalog.remove(built).await?;
            }
            if !environments.is_empty() {
                return Ok(Environments { environments });
            }
        }
        let why = format!("there is no environment {id}; `stoker packages` lists them");
        Err(RefusalCode::NotFound.because(why))
    };
    Ok(Json(to_its_end(removing).await?))
}
