//! GitLab: Stoker as its runner, its ID tokens, and its pipeline webhook.
//!
//! A poller for each kind takes jobs. Each is stored before anything else is done with it, and then
//! has a relay of its own, which submits it as an ordinary job and reports on it to GitLab. Only
//! the dispatcher talks to GitLab. All that a relay has told it is in a journal first, so that
//! another dispatcher can carry on from the same byte.
//!
//! It reaches jobs only through `admission` and the engine, and knows no executor.

mod accepted;
mod checkout;
mod client;
mod comments;
pub(crate) mod doctor;
mod git;
pub(crate) mod identity;
mod lfs;
mod logins;
mod payload;
mod poller;
mod relay;
mod result;
pub(crate) mod rules;
mod submodules;
mod token;
mod trace;
mod trace_writer;
mod translate;
pub(crate) mod webhook;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use secrecy::ExposeSecret;
use stoker_common::api::Refusal;
use stoker_common::config::{self, Config};
use stoker_common::document::{Invalid, ensure};
use stoker_common::{Job, JobId};
use tokio::sync::{RwLock, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

pub(crate) use accepted::AcceptedJob;

use crate::admission::Admission;
use crate::credentials::Links;
use crate::engine::Handle;
use crate::failover::Fence;
use crate::metrics::Metrics;
use crate::storage::Files;
use crate::storage::logs::Logs;
use crate::store::{self, Store, Vault};
use crate::util::secrets::reveal;
use crate::util::{Error, create_private, lock};
use client::Client;
use identity::Keys;

/// How many repositories are fetched at once.
const CHECKOUTS: usize = 4;
/// How long a request for a job that is under way at a shutdown is waited for.
const LAST_POLL: Duration = Duration::from_secs(5);

/// What every part that deals with GitLab shares.
pub(crate) struct Gitlab {
    settings: config::Gitlab,
    client: Client,
    config: Arc<Config>,
    admission: Arc<Admission>,
    engine: Handle,
    metrics: Arc<Metrics>,
    files: Arc<Files>,
    store: Arc<Store>,
    vault: Arc<Vault>,
    logs: Arc<Logs>,
    links: Arc<Links>,
    keys: Keys,
    /// The jobs that GitLab is waiting to hear of, by its ids.
    accepted: Mutex<BTreeMap<u64, Arc<AcceptedJob>>>,
    /// Where checkouts are made and kept until their jobs end.
    folder: PathBuf,
    checkouts: Semaphore,
    /// No more jobs are wanted.
    is_closed: AtomicBool,
    /// Read for as long as a job or a runner's new token may be on its way here.
    polling: RwLock<()>,
}

/// A job for a relay, and whom to tell once it has been submitted or refused.
type Handover = (Arc<AcceptedJob>, Option<oneshot::Sender<()>>);

impl Gitlab {
    /// Reads back the jobs that were taken, so that workers can be answered from the first call on.
    /// It contacts nothing.
    pub(crate) async fn open(
        admission: &Arc<Admission>,
        (store, vault, logs): (&Arc<Store>, &Arc<Vault>, &Arc<Logs>),
        links: &Arc<Links>,
        metrics: &Arc<Metrics>,
        instance: &str,
        folder: PathBuf,
    ) -> Result<Option<Arc<Self>>, Error> {
        let (Admission { config, engine, files, .. }, stored) =
            (&**admission, store.gitlab_jobs()?);
        let Some(settings) = config.gitlab.clone() else {
            let keep = "is missing, but GitLab waits to hear of jobs that were taken from it; \
                        remove only `gitlab.runners` until they have ended";
            return Ok(ensure(stored.is_empty(), "gitlab", keep).map(|()| None)?);
        };
        if !settings.runners.is_empty() {
            git::check().await?;
        }
        let _ = std::fs::remove_dir_all(&folder);
        create_private(&folder)
            .map_err(Error::when(format!("cannot make {}", folder.display())))?;
        let open = |(id, sealed)| {
            let accepted = vault.open(AcceptedJob::label(id), sealed).and_then(AcceptedJob::new);
            let accepted = accepted.ok_or_else(|| store::Error::Damaged(AcceptedJob::label(id)))?;
            Ok((id, Arc::new(accepted)))
        };
        Ok(Some(Arc::new(Self {
            accepted: Mutex::new(stored.into_iter().map(open).collect::<Result<_, Error>>()?),
            client: Client::new(&settings, instance, metrics.clone())?,
            settings,
            config: config.clone(),
            admission: admission.clone(),
            engine: engine.clone(),
            metrics: metrics.clone(),
            files: files.clone(),
            store: store.clone(),
            vault: vault.clone(),
            logs: logs.clone(),
            links: links.clone(),
            keys: Keys::default(),
            folder,
            checkouts: Semaphore::new(CHECKOUTS),
            is_closed: false.into(),
            polling: RwLock::default(),
        })))
    }

    /// Runs the pollers and the relays.
    pub(crate) async fn run(self: Arc<Self>, fence: Fence) {
        let (handover, mut handed) = mpsc::unbounded_channel::<Handover>();
        let mut tasks = JoinSet::new();
        for accepted in self.all_accepted().values() {
            tasks.spawn(fence.clone().guard(relay::run(self.clone(), accepted.clone(), None)));
        }
        for (kind, runner) in self.settings.runners.clone() {
            let polling = poller::run(self.clone(), kind, runner, handover.clone());
            tasks.spawn(fence.clone().guard(polling));
        }
        if let Some(token) = self.settings.comment_token.clone() {
            tasks.spawn(fence.clone().guard(comments::run(self.clone(), token)));
        }
        loop {
            tokio::select! {
                Some((accepted, admitted)) = handed.recv() => {
                    tasks.spawn(fence.clone().guard(relay::run(self.clone(), accepted, admitted)));
                }
                Some(ended) = tasks.join_next() => {
                    if let Err(panic) = ended {
                        return tracing::error!("{panic}");
                    }
                }
            }
        }
    }

    /// GitLab takes a job to be running once it has sent it, so a reply that is on its way must not
    /// be dropped.
    pub(crate) async fn stop_polling(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let _ = tokio::time::timeout(LAST_POLL, self.polling.write()).await;
    }

    /// `None` if it is not a runner's job, or GitLab will hear no more of it.
    pub(crate) fn accepted(&self, job: &Job) -> Option<Arc<AcceptedJob>> {
        self.all_accepted().get(&job.build()?).cloned()
    }

    async fn job(&self, id: JobId) -> Result<Job, Refusal> {
        self.engine.job(id, &self.store).await
    }

    fn all_accepted(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<AcceptedJob>>> {
        lock(&self.accepted)
    }
}

/// They are read anew at each use, so a rotated file needs no restart.
pub(crate) fn check_secrets(settings: &config::Gitlab) -> Result<(), Invalid> {
    let runners =
        settings.runners.iter().map(|(kind, it)| (format!("runners.{kind}.token"), &it.token));
    let webhook = settings.webhook.iter().flat_map(|it| {
        let api_token = it.api_token.iter().map(|token| ("webhook.api_token".to_owned(), token));
        api_token.chain([("webhook.secret".to_owned(), &it.secret)])
    });
    let comments = settings.comment_token.iter().map(|it| ("comment_token".to_owned(), it));
    let mut seen = Vec::new();
    for (name, source) in runners.chain(webhook).chain(comments) {
        let field = format!("gitlab.{name}");
        let secret = reveal(&field, source)?.expose_secret().to_owned();
        let is_plain = !secret.is_empty() && secret.chars().all(|c| c.is_ascii_graphic());
        ensure(is_plain, &field, "is empty, or has spaces or other odd characters; give it alone")?;
        let twice = "is used for something else too; each kind needs a runner of its own in GitLab";
        // One access token may both read jobs and write comments.
        ensure(!seen.contains(&secret) || name == "comment_token", &field, twice)?;
        seen.push(secret);
    }
    Ok(())
}
