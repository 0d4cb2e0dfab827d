//! Tells projects' webhooks of jobs that have ended, and of budgets that are nearly spent.
//!
//! One task turns stored events into stored notices, and one for each project delivers those in order. So a
//! receiver that is down holds up only its own notices, and loses none to a restart.

mod delivery;
mod notices;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future;
use stoker_common::Project;
use stoker_common::api::Refusal;
use stoker_common::config::{Config, Notify};
use stoker_common::document::Invalid;
use tokio::sync::watch;

use crate::credentials::Links;
use crate::engine::Handle;
use crate::store::{Commit, SCAN_BATCH, Store};

/// Running jobs and idle nodes spend a budget with no event.
const BUDGET_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Notifier {
    pub(crate) config: Arc<Config>,
    pub(crate) engine: Handle,
    pub(crate) store: Arc<Store>,
    pub(crate) links: Arc<Links>,
}

fn webhooks(config: &Config) -> impl Iterator<Item = (&Project, &Notify)> {
    let projects = config.projects.iter().flatten();
    projects.filter_map(|(project, settings)| Some((project, settings.as_ref()?.notify.as_ref()?)))
}

pub(crate) fn check_secrets(config: &Config) -> Result<(), Invalid> {
    webhooks(config).try_for_each(|(project, it)| delivery::Receiver::read(project, it).map(drop))
}

impl Notifier {
    pub(crate) async fn run(self) {
        // The engine has stopped, or the store has failed and said so.
        while self.serve().await.is_err() {
            tokio::time::sleep(BUDGET_INTERVAL).await;
        }
        std::future::pending().await
    }

    async fn serve(&self) -> Result<(), Refusal> {
        let news = watch::Sender::new(());
        let deliveries = webhooks(&self.config)
            .map(|(project, settings)| self.deliver(project, settings, news.subscribe()));
        let deliveries: Vec<_> = deliveries.collect();
        if !deliveries.is_empty() {
            future::try_join(self.follow(&news), future::try_join_all(deliveries)).await?;
        } else if self.store.read(Store::notified).await?.is_some() {
            // A webhook that is added later is not to hear old news.
            let mut commit = Commit::default();
            commit.remove_notified();
            self.engine.write(commit).await?;
        }
        Ok(())
    }

    async fn follow(&self, news: &watch::Sender<()>) -> Result<(), Refusal> {
        let Self { config, engine, store, .. } = self;
        let mut last_event = engine.last_event.clone();
        let (stored, latest) = (store.read(Store::notified).await?, *last_event.borrow());
        let (mut seen, mut is_saved) = (stored.unwrap_or(latest).min(latest), stored.is_some());
        loop {
            let events = store.read(move |store| store.events(seen, SCAN_BATCH)).await?;
            seen = events.last().map_or(seen, |it| it.0);
            let ended = events.iter().map(|(_, job)| job).filter(|it| it.state.is_final());
            // Such a place is kept even when nobody is told, or a project's new webhook would hear old news.
            is_saved &= ended.clone().next().is_none();
            let is_told = |project| config.project(project).is_some_and(|it| it.notify.is_some());
            let ended = ended.filter(|job| is_told(&job.project) && !job.is_builder());
            let submissions: BTreeSet<_> = ended.map(|job| job.whole()).collect();

            let mut commit = Commit::default();
            for id in submissions {
                // A sweep's events may be in several batches, and it may have ended before the first.
                if !store.read(move |store| store.is_told(id)).await? {
                    let jobs = store.read(move |store| store.ended_submission(id)).await?;
                    notices::of_ending(id, &jobs).iter().for_each(|it| commit.put_notice(it));
                }
            }
            if self.check_budgets(&mut commit).await? || !is_saved {
                commit.put_notified(seen);
                engine.write(commit).await?;
                is_saved = true;
                news.send_replace(());
            }
            let more = last_event.wait_for(|&last| last > seen);
            if let Ok(Err(_)) = tokio::time::timeout(BUDGET_INTERVAL, more).await {
                return Ok(());
            }
        }
    }

    /// Returns whether it has added a notice.
    async fn check_budgets(&self, commit: &mut Commit) -> Result<bool, Refusal> {
        let mut has_added = false;
        let has_a_budget =
            |it: &&Project| self.config.project(it).is_some_and(|it| it.monthly_budget.is_some());
        let projects: Vec<_> = webhooks(&self.config).map(|it| it.0).filter(has_a_budget).collect();
        for project in projects {
            let (now, [asked, read]) =
                (SystemTime::now().into(), [project.clone(), project.clone()]);
            let allowance = self.engine.ask(None, move |view| view.planner.allowance(&asked, now));
            let notice = allowance
                .await?
                .and_then(|it| notices::of_budget(project, it, &self.config.currency, now));
            if let Some(notice) = notice
                && self.store.read(move |store| store.warned(&read)).await?.as_ref()
                    != Some(&notice.id)
            {
                commit.put_warned(project, &notice.id);
                commit.put_notice(&notice);
                has_added = true;
            }
        }
        Ok(has_added)
    }
}
