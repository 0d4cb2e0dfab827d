//! Making, listing and revoking tokens. Only a hash of each is stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use ring::digest;
use secrecy::{ExposeSecret, SecretString};
use stoker_common::api::{NewToken, Refusal, RefusalCode, Role, Token, TokenRequest, Tokens};
use stoker_common::{Timestamp, TokenName, document};
use tokio_util::sync::CancellationToken;

use super::access::Who;
use super::extract::{Body, Id};
use super::{Answer, App, Shared};
use crate::engine::Stopped;
use crate::lock;
use crate::store::{self, Commit, Store, StoredToken};
use crate::vault::random;

/// So that a secret scanner can know one.
const PREFIX: &str = "stoker_";
/// What the dispatcher's own token is logged as.
const ADMIN: &str = "admin";
const MOST: usize = 10_000;

pub(super) struct Key {
    pub(super) token: Token,
    revoked: CancellationToken,
}

impl Key {
    /// Returns when it is revoked or expires.
    pub(super) async fn lapsed(self: Arc<Self>) {
        let left = self.token.expires_at.map(|it| it.since(SystemTime::now().into()).to_std());
        let _ = tokio::time::timeout(
            left.unwrap_or(std::time::Duration::MAX),
            self.revoked.cancelled(),
        )
        .await;
    }
}

/// Every token, by its hash. Looking a hash up tells nothing of a secret, however long it takes.
pub(crate) struct Keyring {
    keys: Mutex<HashMap<String, Arc<Key>>>,
    /// Held from a look at the keys until the store has the change.
    changing: tokio::sync::Mutex<()>,
}

impl Keyring {
    pub(crate) fn load(store: &Store, admin: &SecretString) -> Result<Self, store::Error> {
        let token = Token {
            name: ADMIN.parse().expect("it is a slug"),
            role: Role::Admin,
            project: None,
            created_at: Timestamp::default(),
            created_by: String::new(),
            expires_at: None,
        };
        let own = StoredToken { token, sha256: hash(admin.expose_secret()) };
        let keyring = Self { keys: Mutex::default(), changing: Default::default() };
        store.tokens()?.into_values().chain([own]).for_each(|it| keyring.insert(it));
        Ok(keyring)
    }

    fn insert(&self, StoredToken { token, sha256 }: StoredToken) {
        lock(&self.keys).insert(sha256, Arc::new(Key { token, revoked: CancellationToken::new() }));
    }

    pub(super) fn find(&self, secret: &str) -> Result<Option<Arc<Key>>, Refusal> {
        let key = lock(&self.keys).get(&hash(secret)).cloned();
        let refuse = |why: String| {
            Err(RefusalCode::Unauthorized
                .because(why + "; an admin makes one with `stoker token create`"))
        };
        match key.as_ref().map(|key| &key.token) {
            Some(Token { name, expires_at: Some(end), .. }) if *end <= SystemTime::now().into() => {
                refuse(format!("the token {name} expired at {end}"))
            }
            None if secret.starts_with(PREFIX) => {
                refuse("the token has been revoked, or is not this dispatcher's".to_owned())
            }
            _ => Ok(key),
        }
    }

    fn given_out(&self) -> Vec<Token> {
        let mut tokens: Vec<_> = lock(&self.keys).values().map(|key| key.token.clone()).collect();
        tokens.retain(|token| token.name.as_str() != ADMIN);
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }
}

fn hash(secret: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, secret.as_bytes()))
}

pub(super) async fn list(State(app): App) -> Json<Tokens> {
    Json(Tokens { tokens: app.keyring.given_out() })
}

pub(super) async fn create(
    State(app): App,
    Extension(caller): Who,
    Body(source): Body,
) -> Answer<(StatusCode, Json<NewToken>)> {
    let TokenRequest { name, role, project, lifetime } = document::read(&source)?;
    project.iter().try_for_each(|project| app.engine.config.admit_project(project))?;
    let (created_at, created_by) = (Timestamp::from(SystemTime::now()), caller.name());
    let expires_at = lifetime.map(|time| created_at + time);
    let token = Token { name, role, project, created_at, created_by, expires_at };
    let secret = format!("{PREFIX}{}", hex::encode(random::<32>()));
    let stored = StoredToken { token: token.clone(), sha256: hash(&secret) };
    // In a task of its own, so that a dropped connection cannot leave it half done.
    tokio::spawn(add(app, stored)).await.map_err(|_| Stopped)??;
    Ok((StatusCode::CREATED, Json(NewToken { token, secret })))
}

async fn add(app: Arc<Shared>, stored: StoredToken) -> Result<(), Refusal> {
    let (_turn, Token { name, role, project, created_by, .. }) =
        (app.keyring.changing.lock().await, &stored.token);
    let (others, conflict) =
        (app.keyring.given_out(), |why| Err(RefusalCode::Conflict.because(why)));
    if name.as_str() == ADMIN || others.iter().any(|other| other.name == *name) {
        return conflict(format!("there is a token named {name} already; choose another name"));
    }
    if others.len() >= MOST {
        return conflict(format!("there are {MOST} tokens, which is the most; revoke some"));
    }
    let mut commit = Commit::default();
    commit.set_token(name, Some(&stored));
    app.engine.write(commit).await?;
    let project = project.as_ref().map(|it| it.as_str());
    tracing::info!(target: super::audit::TARGET, actor = created_by, token = %name, %role, project, "made a token");
    app.keyring.insert(stored);
    Ok(())
}

pub(super) async fn revoke(State(app): App, Id(name): Id<TokenName>) -> Answer<Json<Token>> {
    let revoking = async move {
        let _turn = app.keyring.changing.lock().await;
        let token = app.keyring.given_out().into_iter().find(|token| token.name == name);
        let token = token.ok_or_else(|| {
            RefusalCode::NotFound.because(match name.as_str() {
                ADMIN => "the dispatcher's own token is changed with STOKER_TOKEN".to_owned(),
                _ => format!("there is no token {name}; `stoker token list` lists them"),
            })
        })?;
        let mut commit = Commit::default();
        commit.set_token(&name, None);
        app.engine.write(commit).await?;
        let mut keys = lock(&app.keyring.keys);
        keys.extract_if(|_, key| key.token.name == name).for_each(|(_, key)| key.revoked.cancel());
        Ok::<_, Refusal>(token)
    };
    Ok(Json(tokio::spawn(revoking).await.map_err(|_| Stopped)??))
}
