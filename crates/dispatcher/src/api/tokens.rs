//! Making, listing, resuming and revoking tokens.

use std::time::SystemTime;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use stoker_common::api::{NewToken, RefusalCode, Token, TokenRequest, Tokens};
use stoker_common::{Timestamp, TokenName, document};

use super::access::Who;
use super::extract::{Body, Id};
use super::{Answer, App, to_its_end};

pub(super) async fn list(State(app): App) -> Json<Tokens> {
    Json(Tokens { tokens: app.keyring.given_out() })
}

pub(super) async fn whoami(Extension(caller): Who) -> Answer<Json<Token>> {
    let key = caller.key().ok_or_else(|| RefusalCode::Forbidden.because("this takes a token"))?;
    Ok(Json(key.token.clone()))
}

pub(super) async fn create(
    State(app): App,
    Extension(caller): Who,
    Body(source): Body,
) -> Answer<(StatusCode, Json<NewToken>)> {
    let TokenRequest { name, role, project, lifetime } = document::read(&source)?;
    project.iter().try_for_each(|project| app.config.admit_project(project))?;
    if project.is_some() {
        let admitted = app.isolation.admit_tenant().await;
        admitted.map_err(|why| RefusalCode::Conflict.because(why.to_string()))?;
    }
    let (created_at, created_by) = (Timestamp::from(SystemTime::now()), caller.name());
    let expires_at = lifetime.map(|time| created_at + time);
    let token = Token { name, role, project, created_at, created_by, expires_at, suspended: false };
    let making = async move {
        let made = app.keyring.add(token).await?;
        let Token { name, role, project, created_by, .. } = &made.token;
        let project = project.as_ref().map(|it| it.as_str());
        tracing::info!(target: super::audit::TARGET, actor = created_by, token = %name, %role, project, "made a token");
        Ok(made)
    };
    Ok((StatusCode::CREATED, Json(to_its_end(making).await?)))
}

pub(super) async fn resume(State(app): App, Id(name): Id<TokenName>) -> Answer<Json<Token>> {
    to_its_end(async move { app.keyring.resume(&name).await }).await.map(Json)
}

pub(super) async fn revoke(State(app): App, Id(name): Id<TokenName>) -> Answer<Json<Token>> {
    to_its_end(async move { app.keyring.revoke(&name).await }).await.map(Json)
}
