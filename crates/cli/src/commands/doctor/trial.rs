//! `doctor --job`: one small job in each pool, sent as any client would send it.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Context;
use stoker_common::api::{PoolStatus, Pools};
use stoker_common::document::Invalid;
use stoker_common::{Command, Duration, Job, JobId, JobSpec, PoolName, Priority, Reason};
use stoker_dispatcher::{Check, Finding};
use tokio_util::sync::CancellationToken;

use super::steps::{self, Failure};
use crate::args::Global;
use crate::client::{Client, Error};
use crate::inputs::Origin;
use crate::render::say;
use crate::signals::Interrupts;
use crate::{download, workdir};

/// The job prints this, and writes it to its output.
pub(super) const GREETING: &str = "Hello from the doctor";
const OUTPUT: &str = "greeting";
pub(super) const POLL: std::time::Duration = std::time::Duration::from_millis(500);
/// The job is cancelled this long after a `doctor` that was killed.
const LEASE: Duration = Duration::minutes(1);

pub(super) struct Trial<'a> {
    pub(super) client: &'a Client,
    /// As it was before the job.
    pub(super) pool: &'a PoolStatus,
    pub(super) interrupt: &'a CancellationToken,
}

/// Tries the `named` pools, or else all, side by side. It breaks if it was interrupted.
pub(super) async fn run(
    global: &Global,
    named: &[PoolName],
    tell: &impl Fn(Finding),
) -> anyhow::Result<ControlFlow<()>> {
    let client = &Client::find(global)?;
    let Pools { pools } = client.get("pools").await?;
    if let Some(name) = named.iter().find(|&name| pools.iter().all(|it| it.name != *name)) {
        let message = format!("there is no pool `{name}`; `stoker pools` lists them");
        return Err(Invalid::new("--pool", message).into());
    }
    let folder = tempfile::tempdir()?;
    let spec = &prepare(client, global, folder.path()).await?;
    let (mut interrupts, interrupt) = (Interrupts::catch()?, &CancellationToken::new());
    let trials = pools.iter().filter(|it| named.is_empty() || named.contains(&it.name));
    let trials = trials.map(async |pool| {
        let tell =
            |it: Finding| tell(Finding { message: format!("{}: {}", pool.name, it.message), ..it });
        Trial { client, pool, interrupt }.run(spec, &pools, tell).await
    });
    let interrupted_twice = async {
        interrupts.next().await;
        say("cancelling; interrupt again to leave without waiting");
        interrupt.cancel();
        interrupts.next().await;
    };
    tokio::select! {
        // One that fails must not keep the others from cleaning up.
        ends = futures::future::join_all(trials) => ends.into_iter().collect::<anyhow::Result<()>>()?,
        () = interrupted_twice => {}
    }
    Ok(if interrupt.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
}

/// Uploads the job's folder, without which a local job would write in the dispatcher's own.
async fn prepare(client: &Client, global: &Global, folder: &Path) -> anyhow::Result<JobSpec> {
    let script = format!("echo {GREETING}\necho {GREETING} >{OUTPUT}\n");
    std::fs::write(folder.join("doctor.sh"), script)?;
    let spec = JobSpec {
        name: Some("doctor".to_owned()),
        command: Command::Shell("sh doctor.sh".to_owned()),
        workdir: Some(folder.display().to_string()),
        outputs: vec![OUTPUT.to_owned()],
        // So that it preempts nobody.
        priority: Some(Priority(-1000)),
        timeout: Some(Duration::minutes(2)),
        queue_timeout: Some(Duration::minutes(30)),
        ..JobSpec::default()
    };
    let origin = Origin::default();
    let archive =
        workdir::list(&spec, &origin, global)?.context("the job has no folder")?.pack()?;
    archive.upload(client, &origin).await?;
    Ok(JobSpec { workdir: Some(archive.digest.to_string()), ..spec })
}

impl Trial<'_> {
    async fn run(
        &self,
        spec: &JobSpec,
        pools: &[PoolStatus],
        tell: impl Fn(Finding),
    ) -> anyhow::Result<()> {
        let job = match self.submit(spec, pools).await {
            Ok(job) => job,
            Err(error) => {
                let refused = format_args!("the job was refused: {error}");
                tell(Check("node").advised(refused, "check the pool's kinds, and `--project`"));
                return Ok(());
            }
        };
        let (job, failure) = tokio::select! {
            watched = self.watch(job.id) => watched?,
            never = self.client.keep_leases(std::slice::from_ref(&job)) => match never {},
        };
        // Its retries would buy more nodes, and show nothing new.
        self.end(job.id).await?;
        // The node goes while the rest is read.
        let release = self.release(&job);
        let findings = async {
            if !self.interrupt.is_cancelled() {
                self.findings(&job, failure).await.into_iter().for_each(&tell);
            }
        };
        tokio::join!(release, findings).0?.into_iter().for_each(&tell);
        Ok(())
    }

    /// It runs as the first of the pool's kinds that will do, or else as another's, for its image.
    async fn submit(&self, spec: &JobSpec, pools: &[PoolStatus]) -> anyhow::Result<Job> {
        let (pool, mut refusal) = (Some(self.pool.name.to_string()), None);
        for kind in self.pool.kinds.iter().chain(pools.iter().flat_map(|it| &it.kinds)) {
            let spec = JobSpec { kind: Some(kind.to_string()), pool: pool.clone(), ..spec.clone() };
            match self.client.submit([&spec].into_iter(), Some(LEASE)).await {
                Ok((mut submitted, _)) => return submitted.jobs.pop().context("no job was made"),
                Err(error @ Error::Refused(_)) => refusal = refusal.or(Some(error)),
                Err(error) => return Err(error.into()),
            }
        }
        Err(refusal.context("no pool has a kind; add one under `kinds`")?.into())
    }

    /// Follows the job until it ends, meets its first failure, or is interrupted.
    async fn watch(&self, id: JobId) -> anyhow::Result<(Job, Option<Failure>)> {
        let mut said = None;
        loop {
            let (job, pool) = (self.job(id).await?, self.pool_now().await?);
            let failure = Failure::of(&job, &pool);
            if failure.is_some() || job.state.is_final() || self.interrupt.is_cancelled() {
                return Ok((job, failure));
            }
            if job.message != said && job.reason != Some(Reason::SettingUp) {
                said = job.message;
                said.iter().for_each(|it| say(format_args!("[{}] job {id}: {it}", pool.name)));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn end(&self, id: JobId) -> Result<(), Error> {
        while !self.job(id).await?.state.is_final() {
            self.client.with_retries(|| self.client.cancel(id)).await?;
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn findings(&self, job: &Job, failure: Option<Failure>) -> Vec<Finding> {
        let mut log = Vec::new();
        let keep = |bytes: &[u8]| std::io::Write::write_all(&mut log, bytes);
        let log = match job.attempts.is_empty() {
            true => Ok(String::new()),
            false => (self.client.log(job.id, (Some(1), 0), false, keep).await)
                .map(|()| String::from_utf8_lossy(&log).into_owned()),
        };
        let output = async {
            let folder = tempfile::tempdir()?;
            download::fetch(self.client, job.id, Some(1), folder.path()).await?;
            Ok(std::fs::read_to_string(folder.path().join(OUTPUT))?)
        };
        steps::findings(self.pool, job, failure, log, output.await)
    }

    async fn job(&self, id: JobId) -> Result<Job, Error> {
        self.client.with_retries(|| self.client.job(id)).await
    }

    pub(super) async fn pool_now(&self) -> anyhow::Result<PoolStatus> {
        let Pools { pools } = self.client.with_retries(|| self.client.get("pools")).await?;
        let name = &self.pool.name;
        let found = pools.into_iter().find(|it| it.name == *name);
        found.with_context(|| format!("the dispatcher no longer has the pool {name}"))
    }
}
