//! `run` and `submit`.

use std::path::Path;

use anyhow::Context;
use stoker_common::{Job, JobId, JobSpec, exit};
use stoker_dispatcher::{Dispatcher, Options};

use super::serve;
use crate::args::{Format, Global, Jobs};
use crate::client::{self, Client};
use crate::follow::{self, Output};
use crate::inputs::{self, Origin};
use crate::render::{self, say};
use crate::signals::Interrupts;

type Specs = [(JobSpec, Origin)];

pub(super) async fn detached(global: &Global, given: &Jobs) -> anyhow::Result<()> {
    let specs = inputs::jobs(given)?;
    submit(&Client::find(global)?, &specs, |job, _| {
        drop(render::result(global.output, &job, |job| job.id.to_string()))
    })
    .await
}

pub(super) async fn remotely(global: &Global, given: &Jobs) -> anyhow::Result<u8> {
    let specs = inputs::jobs(given)?;
    attached(&Client::find(global)?, &specs, global.output, Interrupts::catch()?).await
}

/// Runs a dispatcher of its own for as long as the jobs take, and leaves nothing behind.
pub(super) async fn locally(
    global: &Global,
    given: &Jobs,
    config: Option<&Path>,
    slots: Option<u32>,
) -> anyhow::Result<u8> {
    let specs = inputs::jobs(given)?;
    let (mut config, origin) = serve::config(config, true, slots)?;
    // Those belong to the real dispatcher, whose queue this one must not take jobs from.
    (config.nats, config.encryption_key) = (None, None);
    serve::log_to_stderr("stoker=warn");
    // Dying of a closed terminal would leave the folder behind, with the jobs' `env` in it.
    let interrupts = Interrupts::catch()?.and_hangup()?;
    let folder = tempfile::Builder::new()
        .prefix("stoker-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    let (listen, data_dir) = (([127, 0, 0, 1], 0).into(), folder.path().to_owned());
    let dispatcher = Dispatcher::start(Options {
        config,
        listen,
        data_dir,
        token: None,
        worker: serve::worker(true)?,
    })
    .await;
    let dispatcher = dispatcher.map_err(|error| serve::explain(error, &origin))?;
    let client =
        Client::new(&dispatcher.url, Some(dispatcher.token.clone()), global.project.clone())?;

    say("Running on this machine: routing is as on a cluster, but images are not used.");
    let mut outcome = Ok(exit::INFRASTRUCTURE);
    dispatcher
        .run_until(async { outcome = attached(&client, &specs, global.output, interrupts).await })
        .await?;
    outcome
}

async fn attached(
    client: &Client,
    specs: &Specs,
    format: Format,
    mut interrupts: Interrupts,
) -> anyhow::Result<u8> {
    let (mut jobs, mut made) = (Vec::new(), Vec::new());
    let submitting = submit(client, specs, |job, is_new| {
        made.extend(is_new.then_some(job.id));
        jobs.push(job);
    });
    let mut was_interrupted = false;
    let interrupted_twice = async {
        interrupts.next().await;
        was_interrupted = true;
        interrupts.next().await;
    };
    let submitted = tokio::select! {
        submitted = submitting => submitted,
        // The request in flight is seen through, because the job that it makes has to be cancelled.
        () = interrupted_twice => return Ok(exit::CANCELLED),
    };
    if let Err(error) = submitted {
        // Nobody would be watching the jobs that did get in.
        cancel(client, &made).await;
        return Err(error);
    }

    let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
    let cancel_on_interrupt = async {
        if !was_interrupted {
            interrupts.next().await;
        }
        say("cancelling; interrupt again to leave without waiting");
        tokio::select! {
            () = cancel(client, &ids) => interrupts.next().await,
            () = interrupts.next() => {
                let ids: Vec<_> = ids.iter().map(JobId::to_string).collect();
                let fix = format!("run `stoker cancel {}`", ids.join(" "));
                say(format_args!("the cancel has not reached the dispatcher; {fix}"));
            }
        }
    };
    let output = if format == Format::Json { Output::Stderr } else { Output::Stdout };
    let jobs = tokio::select! {
        jobs = follow::follow(client, jobs, output) => jobs?,
        () = cancel_on_interrupt => {
            say("left without waiting; jobs may take their grace period to stop");
            return Ok(exit::CANCELLED);
        }
    };
    for job in jobs.iter().filter(|_| format == Format::Json) {
        let _ = render::json(job);
    }
    Ok(follow::exit_status(&jobs))
}

/// Checks every job before submitting any, so that a mistake in the last file starts nothing.
async fn submit(
    client: &Client,
    specs: &Specs,
    mut accepted: impl FnMut(Job, bool),
) -> anyhow::Result<()> {
    for (spec, origin) in specs {
        match client.validate(spec).await {
            // Its key may belong to a job from before a change of config, which only submitting
            // tells.
            Err(client::Error::Refused(_)) if specs.len() == 1 => {}
            checked => drop(checked.map_err(|error| origin.blame(error))?),
        }
    }
    for (spec, origin) in specs {
        let (jobs, is_new) = client.submit(spec).await.map_err(|error| origin.blame(error))?;
        for job in jobs {
            let image =
                job.image.as_ref().map(|image| format!(" with image {image}")).unwrap_or_default();
            let repeat = if is_new { "" } else { ", submitted before" };
            say(format_args!(
                "[{}] job {}{repeat}: pool {}{image} ({})",
                job.name, job.id, job.pool, job.route.message
            ));
            job.image_warning
                .iter()
                .for_each(|it| say(format_args!("[{}] warning: {it}", job.name)));
            accepted(job, is_new);
        }
    }
    Ok(())
}

/// Last first, so that no cancelled job's node is given to the next.
async fn cancel(client: &Client, ids: &[JobId]) {
    for &id in ids.iter().rev() {
        if let Err(error) = client.patiently(|| client.cancel(id)).await {
            say(format_args!("job {id} could not be cancelled: {error}"));
        }
    }
}
