//! Who is calling, and what they may do. The admin may do anything. A GitLab job may submit within
//! its rule, and sees only what its own GitLab project has submitted. A link may only look.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use stoker_common::{Job, JobId, JobSpec, Project};

use super::extract::{Id, bearer};
use super::{Answer, App, jobs};
use crate::engine::{Provenance, Target};
use crate::gitlab::identity::{Pipeline, is_an_id_token};
use crate::links;

#[derive(Clone)]
pub(super) enum Caller {
    Admin,
    Pipeline(Arc<Pipeline>),
    /// It has a link to this job or sweep, or to everything.
    Viewer(Option<JobId>),
}

pub(super) type Who = Extension<Caller>;

impl Caller {
    pub(super) fn pipeline(&self) -> Option<&Pipeline> {
        match self {
            Self::Admin | Self::Viewer(_) => None,
            Self::Pipeline(pipeline) => Some(pipeline),
        }
    }

    /// The project to act in, given the one that was `asked` for.
    pub(super) fn project(&self, asked: Option<Project>) -> Result<Project, Refusal> {
        match self.pipeline().map(|it| &it.rule.project) {
            None => Ok(asked.unwrap_or_default()),
            Some(own) if asked.is_none_or(|asked| asked == *own) => Ok(own.clone()),
            Some(own) => Err(RefusalCode::Forbidden
                .because(format!("this pipeline's jobs belong to project {own}; name no other"))),
        }
    }

    pub(super) fn may_see(&self, job: &Job) -> bool {
        match self {
            Self::Admin | Self::Viewer(None) => true,
            Self::Viewer(id) => [Some(job.id), job.sweep].contains(id),
            Self::Pipeline(it) => {
                it.rule.project == job.project && it.job.commands(job.gitlab.as_deref())
            }
        }
    }

    pub(super) fn confine(&self, config: &Config, spec: JobSpec) -> Result<JobSpec, Invalid> {
        match self.pipeline() {
            Some(Pipeline { rule, .. }) => stoker_planner::confine(config, rule, spec),
            None => Ok(spec),
        }
    }

    pub(super) fn provenance(&self) -> Provenance {
        let of = |Pipeline { job, rule }: &Pipeline| Provenance {
            gitlab: Some(Box::new(job.clone())),
            allowed_pools: rule.pools.clone(),
            lease: None,
        };
        self.pipeline().map(of).unwrap_or_default()
    }
}

pub(super) async fn sign_in(State(app): App, mut request: Request, next: Next) -> Answer<Response> {
    let refuse = |why| Err(RefusalCode::Unauthorized.because(why).into());
    let caller = match (bearer(request.headers()), &app.gitlab) {
        (Some(token), _) if app.admin.is(token) => Caller::Admin,
        (Some(token), _) if links::is_a_link_s(token) => {
            let job = links::open(&app.engine.config, &app.vault, token)?;
            if !is_for_the_page(&request, job) {
                return Err(RefusalCode::Forbidden
                    .because("a link is only for looking at what it was made for")
                    .into());
            }
            Caller::Viewer(job)
        }
        (Some(token), Some(gitlab)) if is_an_id_token(token) => {
            Caller::Pipeline(Arc::new(gitlab.sign_in(token).await?))
        }
        (Some(token), None) if is_an_id_token(token) => {
            return refuse(
                "this dispatcher takes no ID tokens, because its config has no `gitlab`",
            );
        }
        (Some(_), _) => return refuse("the token is not this dispatcher's; check STOKER_TOKEN"),
        (None, _) => {
            return refuse(
                "a token is required; set STOKER_TOKEN, or send `Authorization: Bearer TOKEN`",
            );
        }
    };
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// All that a link allows. That is not a job's outputs, because a link may be in a public log.
fn is_for_the_page(request: &Request, job: Option<JobId>) -> bool {
    let path: Vec<_> = request.uri().path().split('/').skip(1).collect();
    request.method() == Method::GET
        && match path.as_slice() {
            ["jobs", _] | ["jobs", _, "logs" | "metrics"] => true,
            ["jobs" | "pools"] => job.is_none(),
            _ => false,
        }
}

pub(super) async fn refuse_pipelines(
    Extension(caller): Who,
    request: Request,
    next: Next,
) -> Answer<Response> {
    match caller {
        Caller::Admin | Caller::Viewer(_) => Ok(next.run(request).await),
        Caller::Pipeline(_) => Err(RefusalCode::Forbidden
            .because("this takes the admin token, and not a GitLab job's")
            .into()),
    }
}

/// A job that the caller may not see does not exist for it.
pub(super) async fn require_own_job(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if !matches!(caller, Caller::Admin)
        && !jobs::find(&app, id).await?.into_jobs().iter().all(|job| caller.may_see(job))
    {
        return Err(Target::Id(id, None).not_found().into());
    }
    Ok(next.run(request).await)
}
