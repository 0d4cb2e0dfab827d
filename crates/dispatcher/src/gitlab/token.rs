//! A runner's token, which is renewed before it expires.
//!
//! Renewing ends the token that the operator gave, and the dispatcher cannot write to where that is
//! kept. So the newest is stored, sealed, under the given one's fingerprint. It is used for as long
//! as the config has that token, and a different one there takes its place.

use std::sync::atomic::Ordering;
use std::time::SystemTime;

use reqwest::StatusCode;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use stoker_common::{Duration, KindName, Timestamp};

use super::Gitlab;
use super::client::CallError;
use super::poller::Poller;
use crate::store::{self, Commit};
use crate::util::secrets::reveal;

/// The time between two tries to renew. GitLab's tokens last at least two hours.
const RETRY: Duration = Duration::minutes(5);

pub(super) fn field(kind: &KindName) -> String {
    format!("gitlab.runners.{kind}.token")
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    token: String,
    /// When it was made, or for the operator's, first seen.
    since: Timestamp,
}

/// A token that GitLab has been told the features of.
pub(super) struct Verified {
    /// The fingerprint of the token in the config.
    origin: String,
    record: Record,
    expiry: Option<Timestamp>,
    renew_at: Option<Timestamp>,
}

impl Poller<'_> {
    /// The token to ask for jobs with, which is first renewed if that is due.
    pub(super) async fn token(&mut self) -> Result<SecretString, CallError> {
        let given = reveal(&field(self.kind), &self.runner.token).map_err(CallError::passing)?;
        let origin = self.gitlab.vault.mark(&given);
        let mut held = match self.verified.take().filter(|it| it.origin == origin) {
            Some(held) => held,
            None => self.verify(origin, &given).await?,
        };
        if held.renew_at.is_some_and(|at| at <= now()) {
            match self.renew(&held).await {
                Ok(()) => held = self.verify(held.origin, &given).await?,
                Err(error) => {
                    tracing::warn!(kind = %self.kind, "cannot renew the runner's token: {error}");
                    self.gitlab.metrics.expires(&field(self.kind), held.expiry);
                    held.renew_at = Some(now() + RETRY);
                }
            }
        }
        Ok(self.verified.insert(held).record.token.as_str().into())
    }

    async fn verify(&self, origin: String, given: &SecretString) -> Result<Verified, CallError> {
        let (Gitlab { client, metrics, .. }, given) = (self.gitlab, given.expose_secret());
        let stored = self.load(&origin).await.map_err(CallError::passing)?;
        let is_new = stored.is_none();
        let record = stored.unwrap_or_else(|| Record { token: given.to_owned(), since: now() });
        let expiry = match client.verify(&record.token).await {
            Err(CallError::Refused(StatusCode::NOT_FOUND, _)) => None,
            answer => answer?,
        };
        let after_three_quarters =
            |end: Timestamp| end - Duration::from_millis(end.since(record.since).millis() / 4);
        let renew_at = expiry.filter(|_| self.runner.renew).map(after_three_quarters);
        if is_new && renew_at.is_some() {
            self.save(&origin, &record).await?;
        }
        metrics.expires(&field(self.kind), expiry.filter(|_| !self.runner.renew));
        metrics.holds_renewed_token(self.kind, record.token != given);
        Ok(Verified { origin, record, expiry, renew_at })
    }

    async fn renew(&self, Verified { origin, record, .. }: &Verified) -> Result<(), CallError> {
        // GitLab gives the new token once, so ask only while a shutdown would wait for the answer,
        // and the store is taking commits.
        let _polling = self.gitlab.polling.read().await;
        if self.gitlab.is_closed.load(Ordering::SeqCst) {
            return Err(CallError::passing("the dispatcher is stopping"));
        }
        self.save(origin, record).await?;
        let token = self.gitlab.client.reset(&record.token).await?;
        self.save(origin, &Record { token, since: now() }).await?;
        tracing::info!(kind = %self.kind, "the runner's token is renewed");
        Ok(())
    }

    async fn load(&self, origin: &str) -> Result<Option<Record>, store::Error> {
        let key = origin.to_owned();
        let sealed = self.gitlab.store.read(move |store| store.runner_token(&key)).await?;
        let damaged = || store::Error::Damaged(format!("runner/{origin}"));
        sealed.map(|sealed| self.gitlab.vault.open(origin, sealed).ok_or_else(damaged)).transpose()
    }

    async fn save(&self, origin: &str, record: &Record) -> Result<(), CallError> {
        let mut commit = Commit::default();
        commit.put_runner_token(origin, &self.gitlab.vault.seal(origin, record));
        self.gitlab.engine.write(commit).await.map_err(CallError::passing)
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}
