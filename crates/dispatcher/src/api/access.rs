//! Who is calling, and what they may do. A token has a role, and may be held to one project. A
//! GitLab job may submit within its rule, and sees only what its own GitLab project has submitted. A
//! link may only look.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use stoker_common::api::{Refusal, RefusalCode, Role};
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use stoker_common::{Job, JobId, JobSpec, Project};

use super::extract::{Id, bearer};
use super::gateway::cut_off_when;
use super::{Answer, App, jobs};
use crate::credentials::{Key, Links, VerifiedLink};
use crate::engine::{Provenance, Target};
use crate::gitlab::identity::{Pipeline, is_an_id_token};

#[derive(Clone)]
pub(super) enum Caller {
    Token(Arc<Key>),
    Pipeline(Arc<Pipeline>),
    /// It has a link.
    Viewer(Arc<VerifiedLink>),
}

pub(super) type Who = Extension<Caller>;

impl Caller {
    pub(super) fn pipeline(&self) -> Option<&Pipeline> {
        if let Self::Pipeline(pipeline) = self { Some(pipeline) } else { None }
    }

    /// What it is logged and throttled as.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Token(key) => key.token.name.to_string(),
            Self::Pipeline(it) => format!("gitlab:{}", it.job.job),
            Self::Viewer(pass) => {
                format!("link:{}", pass.job.map_or("all".to_owned(), |id| id.to_string()))
            }
        }
    }

    pub(super) fn key(&self) -> Option<&Key> {
        if let Self::Token(key) = self { Some(key) } else { None }
    }

    fn role(&self) -> Option<Role> {
        self.key().map(|key| key.token.role)
    }

    pub(super) fn is_admin(&self) -> bool {
        self.role() == Some(Role::Admin)
    }

    /// The one project that it is held to.
    pub(super) fn own_project(&self) -> Option<&Project> {
        match self {
            Self::Token(key) => key.token.project.as_ref(),
            Self::Pipeline(pipeline) => Some(&pipeline.rule.project),
            Self::Viewer(_) => None,
        }
    }

    /// The project to keep to, if any, given the one that was `asked` for.
    pub(super) fn scope(&self, asked: Option<Project>) -> Result<Option<Project>, Refusal> {
        let whose = if self.pipeline().is_some() { "pipeline" } else { "token" };
        match self.own_project() {
            Some(own) if asked.as_ref().is_some_and(|asked| asked != own) => {
                Err(RefusalCode::Forbidden
                    .because(format!("this {whose}'s jobs belong to project {own}; name no other")))
            }
            own => Ok(own.cloned().or(asked)),
        }
    }

    /// The project to act in.
    pub(super) fn project(&self, asked: Option<Project>) -> Result<Project, Refusal> {
        Ok(self.scope(asked)?.unwrap_or_default())
    }

    pub(super) fn may_see(&self, job: &Job) -> bool {
        match self {
            Self::Token(_) => self.own_project().is_none_or(|own| *own == job.project),
            Self::Viewer(pass) => pass.job.is_none_or(|id| id == job.id || Some(id) == job.sweep),
            Self::Pipeline(it) => {
                it.rule.project == job.project && it.job.commands(job.gitlab.as_deref())
            }
        }
    }

    pub(super) fn confine(&self, config: &Config, spec: JobSpec) -> Result<JobSpec, Invalid> {
        match self.pipeline() {
            Some(pipeline) => {
                let revision = Some(pipeline.revision(spec.revision.as_ref()));
                crate::gitlab::rules::confine(config, &pipeline.rule, JobSpec { revision, ..spec })
            }
            None => Ok(spec),
        }
    }

    pub(super) fn provenance(&self) -> Provenance {
        let of = |Pipeline { job, rule, .. }: &Pipeline| Provenance {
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
        (Some(token), _) if let Some(key) = app.keyring.find(token)? => Caller::Token(key),
        (Some(token), _) if Links::is_one(token) => {
            let pass = app.links.open(token)?;
            let why = "a link is only for looking at what it was made for";
            allow_if(is_for_the_page(&request, pass.job), why)?;
            Caller::Viewer(Arc::new(pass))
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
    let places = app.throttle.admit(caller.name(), Instant::now())?;
    // A shell may stay open for hours, and must not keep its token's submissions waiting.
    let is_a_visit = matches!(request.uri().path().rsplit('/').next(), Some("exec" | "cp"));
    let place = match (request.method().is_safe() || is_a_visit, caller.role()) {
        (false, _) => Some(places.for_a_body().await),
        // A whole team may share it.
        (true, Some(Role::Admin)) => None,
        (true, _) => Some(places.for_a_response()?),
    };
    request.extensions_mut().insert(caller.clone());
    Ok(cut_off_when(next.run(request).await, async move {
        let _place = place;
        match caller {
            Caller::Token(key) => key.lapsed().await,
            Caller::Viewer(pass) => app.links.lapsed(&pass).await,
            Caller::Pipeline(_) => std::future::pending().await,
        }
    }))
}

pub(super) async fn hold_readers_to_reading(
    Extension(caller): Who,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let is_reading =
        request.method().is_safe() || matches!(request.uri().path(), "/validate" | "/preview");
    allow_if(is_reading || caller.role() != Some(Role::ReadOnly), "this token is read-only")?;
    Ok(next.run(request).await)
}

pub(super) async fn require_admin(
    Extension(caller): Who,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let why = "this takes the admin token, or one with the role `admin`";
    allow_if(caller.is_admin(), why)?;
    Ok(next.run(request).await)
}

fn allow_if(is_allowed: bool, otherwise: &str) -> Result<(), Refusal> {
    is_allowed.then_some(()).ok_or_else(|| RefusalCode::Forbidden.because(otherwise))
}

/// All that a link allows. That is not a job's outputs, because a link may be in a public log.
fn is_for_the_page(request: &Request, job: Option<JobId>) -> bool {
    let path: Vec<_> = request.uri().path().split('/').skip(1).collect();
    request.method() == Method::GET
        && match path.as_slice() {
            ["jobs", _] | ["jobs", _, "logs" | "metrics"] => true,
            ["jobs" | "pools" | "search"] => job.is_none(),
            _ => false,
        }
}

pub(super) async fn refuse_pipelines(
    Extension(caller): Who,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let refusal = "this takes the admin token or a project's, and not a GitLab job's";
    allow_if(caller.pipeline().is_none(), refusal)?;
    Ok(next.run(request).await)
}

/// A job that the caller may not see does not exist for it.
pub(super) async fn require_own_job(
    State(app): App,
    Extension(caller): Who,
    Id(id): Id<JobId>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let sees_all = caller.role().is_some() && caller.own_project().is_none();
    if !sees_all && !jobs::find(&app, id).await?.into_jobs().iter().all(|job| caller.may_see(job)) {
        return Err(Target::Id(id, None).not_found().into());
    }
    Ok(next.run(request).await)
}
