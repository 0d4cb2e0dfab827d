//! Asks GitLab for one kind's jobs, while few enough of them are waiting.
//!
//! A job's timeout runs from when it is taken, and it cannot be given back. But a job that has not
//! been taken is not seen by fair share, or by scaling. So a few more are taken than can start.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use reqwest::StatusCode;
use secrecy::ExposeSecret;
use serde_json::Value;
use stoker_common::config::Runner;
use stoker_common::{KindName, Reason, State};
use tokio::sync::{mpsc, oneshot};

use super::accepted::StoredJob;
use super::client::CallError;
use super::token::Verified;
use super::{AcceptedJob, Gitlab, Handover};
use crate::engine::{Stopped, View};
use crate::store::Commit;

/// Jobs that wait for something that the next job would not wait for, such as their project's quota
/// or another pool, do not count towards `lookahead`. This many times that may wait in all.
const MOST_WAITING: usize = 4;
/// The longest time before a paused poller looks again.
const RECHECK: Duration = Duration::from_secs(1);

pub(super) struct Poller<'a> {
    pub(super) gitlab: &'a Gitlab,
    pub(super) kind: &'a KindName,
    pub(super) runner: Runner,
    pub(super) verified: Option<Verified>,
    last_update: Option<String>,
}

pub(super) async fn run(
    gitlab: Arc<Gitlab>,
    kind: KindName,
    runner: Runner,
    relays: mpsc::UnboundedSender<Handover>,
) {
    let interval = gitlab.settings.poll_interval.to_std();
    let mut poller =
        Poller { gitlab: &gitlab, kind: &kind, runner, verified: None, last_update: None };
    let (mut failures, mut complaint) = (0, None);
    while let Ok(has_room) = poller.has_room().await {
        let asked = Instant::now();
        let polled = poller.poll(has_room).await;
        gitlab.metrics.polled(&kind, polled.is_err());
        let news = polled.as_ref().err().map(|error| explain(&kind, error));
        match (complaint.replace(news.clone()), &news) {
            (before, _) if before.as_ref() == Some(&news) => {}
            (_, Some(news)) => tracing::warn!(%kind, "{news}"),
            (_, None) => tracing::info!(%kind, "taking jobs from {}", gitlab.settings.base()),
        }
        failures = if news.is_some() { failures + 1 } else { 0 };
        match polled {
            Ok(Some(accepted)) => {
                let (admitted, is_admitted) = oneshot::channel();
                let _ = relays.send((accepted, Some(admitted)));
                let _ = is_admitted.await;
            }
            Ok(None) if !has_room => tokio::time::sleep(interval.min(RECHECK)).await,
            // A poll that GitLab has held open is followed by the next at once.
            Ok(None) => tokio::time::sleep(interval.saturating_sub(asked.elapsed())).await,
            Err(error) => tokio::time::sleep(error.pause(failures).max(interval)).await,
        }
    }
}

pub(super) fn explain(kind: &KindName, error: &CallError) -> String {
    let advice = match error {
        CallError::Refused(StatusCode::FORBIDDEN | StatusCode::UNPROCESSABLE_ENTITY, _) => {
            format!("; check `gitlab.runners.{kind}.token`, and that its runner still exists")
        }
        CallError::Refused(..) => "; check `gitlab.url`".to_owned(),
        _ => String::new(),
    };
    format!("cannot ask for jobs: {error}{advice}")
}

impl Poller<'_> {
    async fn has_room(&self) -> Result<bool, Stopped> {
        let jobs: Vec<_> = (self.gitlab.all_accepted().values())
            .filter(|accepted| accepted.kind == *self.kind)
            .filter_map(|accepted| accepted.job.get().copied())
            .collect();
        let queued = move |view: &View| {
            let jobs = jobs.into_iter().filter_map(|id| view.planner.job(id));
            jobs.filter(|job| job.state == State::Queued)
                .map(|job| (job.pool, job.reason))
                .collect()
        };
        let mut waiting: Vec<_> = self.gitlab.engine.ask(None, queued).await?;
        waiting.retain(|(_, why)| !matches!(why, Some(Reason::NodeBooting | Reason::MakingRoom)));
        let usual = self.gitlab.config.kinds.get(self.kind).and_then(|it| it.pools.first());
        let is_held_back = |(pool, why): &&(_, _)| {
            use Reason::{Backoff, Fencing, GpuQuota, OverBudget};
            Some(pool) != usual || matches!(why, Some(GpuQuota | OverBudget | Backoff | Fencing))
        };
        let (held_back, lookahead) =
            (waiting.iter().filter(is_held_back).count(), self.runner.lookahead as usize);
        let has_room =
            waiting.len() - held_back < lookahead && waiting.len() < MOST_WAITING * lookahead;
        self.gitlab.metrics.polling(self.kind, waiting.len(), !has_room);
        Ok(has_room)
    }

    /// A token expires whether or not there is room, so it is seen to either way.
    async fn poll(&mut self, has_room: bool) -> Result<Option<Arc<AcceptedJob>>, CallError> {
        let (gitlab, token) = (self.gitlab, self.token().await?);
        let _polling = gitlab.polling.read().await;
        if !has_room || gitlab.is_closed.load(Ordering::SeqCst) {
            return Ok(None);
        }
        match gitlab.client.poll(token.expose_secret(), &mut self.last_update).await? {
            Some(payload) => self.keep(payload).await,
            None => Ok(None),
        }
    }

    async fn keep(&self, payload: Value) -> Result<Option<Arc<AcceptedJob>>, CallError> {
        let nameless = || CallError::passing("GitLab has sent a job with no id or no token");
        let id = payload["id"].as_u64().ok_or_else(nameless)?;
        if self.gitlab.all_accepted().contains_key(&id) {
            return Ok(None);
        }
        let stored = StoredJob { kind: self.kind.clone(), at: SystemTime::now().into(), payload };
        let mut commit = Commit::default();
        commit.put_gitlab_job(id, &self.gitlab.vault.seal(AcceptedJob::label(id), &stored));
        let accepted = Arc::new(AcceptedJob::new(stored).ok_or_else(nameless)?);
        self.gitlab.engine.write(commit).await.map_err(CallError::passing)?;
        self.gitlab.all_accepted().insert(id, accepted.clone());
        Ok(Some(accepted))
    }
}
