//! `run` and `submit`.

use std::rc::Rc;

use reqwest::Method;
use stoker_common::api::{Submitted, Sweep};
use stoker_common::config::{Config, Storage};
use stoker_common::document::Invalid;
use stoker_common::{Duration, Gate, Job, JobId, JobSpec, exit, joined};
use stoker_dispatcher::{Dispatcher, Options};

use super::{serve, show};
use crate::addresses::Addresses;
use crate::args::{Format, Global, Jobs, LogFormat, Run, packages_folder, variable};
use crate::client::{self, Client};
use crate::download::{self, Delivery, Leftovers};
use crate::follow::{self, Output};
use crate::inputs::{self, Origin};
use crate::render::{self, say};
use crate::signals::Interrupts;
use crate::workdir::{self, Archive};
use crate::{failure, reports, results};

/// A CI runner can be killed with no signal to anything that it has started.
const LEASE_IN_CI: Duration = Duration::minutes(2);
/// How long local workers are given to tidy up and go.
const WORKER_TIMEOUT: Duration = Duration::seconds(3);

/// A job that is ready to be submitted. Its `workdir` is its archive's digest.
struct Submission {
    spec: JobSpec,
    origin: Origin,
    archive: Option<Rc<Archive>>,
}

fn submissions(global: &Global, given: &Jobs) -> anyhow::Result<Vec<Submission>> {
    let mut submissions = Vec::<Submission>::new();
    for (mut spec, origin) in inputs::jobs(given)? {
        let archive = workdir::list(&spec, &origin, global)?.map(|listing| {
            let mut packed = submissions.iter().filter_map(|it| it.archive.clone());
            let earlier = packed.find(|archive| archive.listing.folder == listing.folder);
            earlier.map_or_else(|| listing.pack().map(Rc::new), Ok)
        });
        let archive = archive.transpose().map_err(|invalid| origin.place(invalid))?;
        workdir::add_revision(&mut spec, archive.as_ref().map(|it| &it.listing));
        spec.workdir = archive.as_ref().map(|it| it.digest.to_string()).or(spec.workdir);
        submissions.push(Submission { spec, origin, archive });
    }
    Ok(submissions)
}

pub(super) async fn detached(global: &Global, given: &Jobs) -> anyhow::Result<()> {
    let submissions = submissions(global, given)?;
    submit(&Client::find(global)?, &submissions, None, |jobs, _| {
        drop(results::ids(global.output, &jobs))
    })
    .await
}

pub(super) async fn dry_run(global: &Global, given: &Jobs) -> anyhow::Result<()> {
    let client = Client::find(global)?;
    for (index, (spec, origin)) in inputs::jobs(given)?.iter().enumerate() {
        let listing = workdir::list(spec, origin, global)?;
        let request = client.in_project(Method::POST, "preview").json(spec);
        let preview = client.json(request).await.map_err(|error| origin.blame(error))?;
        let gap = if index == 0 { "" } else { "\n" };
        render::result(global.output, &preview, |it| format!("{gap}{}", show::preview(it)))?;
        listing.iter().for_each(|listing| say(format_args!("It would send {listing}.")));
    }
    Ok(())
}

pub(super) async fn remotely(global: &Global, options: &Run) -> anyhow::Result<u8> {
    let (submissions, client) = (submissions(global, &options.jobs)?, Client::find(global)?);
    let delivery = &mut Delivery::new(options);
    attached(&client, &submissions, global.output, delivery, Interrupts::catch()?).await
}

/// Runs a dispatcher of its own for as long as the jobs take, and keeps only what they made.
pub(super) async fn locally(global: &Global, options: &Run) -> anyhow::Result<u8> {
    let mut submissions = submissions(global, &options.jobs)?;
    if submissions.iter_mut().filter_map(|it| it.spec.keep_on_failure.take()).count() > 0 {
        say(
            "note: nothing can reach a job of --local, so `keep_on_failure` needs `stoker serve --local`",
        );
    }
    let (mut config, origin) = serve::config(options.config.as_deref(), true, options.slots)?;
    if options.config.is_none() {
        require_variables(&submissions)?;
        serve::grant_own_variables(&mut config, global, submissions.iter().map(|it| &it.spec));
    }
    for Submission { spec, origin, .. } in &submissions {
        let project = global.project.clone().unwrap_or_default();
        stoker_planner::admit(&config, &project, spec).map_err(|invalid| origin.place(invalid))?;
    }
    isolate(&mut config, global, &submissions);
    serve::log_to_stderr("stoker=warn", LogFormat::Text);
    // Dying of a closed terminal would leave the folder behind, with the jobs' `env` in it.
    let interrupts = Interrupts::catch()?.and_hangup()?;
    let (folder, leftovers) = (
        stoker_dispatcher::private_folder(&std::env::temp_dir())?,
        Leftovers::new(global.data_dir())?,
    );
    config.storage.path = Some(leftovers.objects.path().to_owned());
    let (listen, data_dir) = (([127, 0, 0, 1], 0).into(), folder.path().to_owned());
    let dispatcher = Dispatcher::start(Options {
        config,
        source: None,
        listen,
        advertise: None,
        data_dir,
        checkpoints: Some(leftovers.checkpoints()),
        packages: packages_folder(),
        token: None,
        worker: serve::worker(true)?,
    })
    .await;
    let dispatcher = dispatcher.map_err(|error| serve::explain(error, &origin))?;
    let client = Client::new(
        Addresses::new(&dispatcher.url, None)?,
        Some(dispatcher.token.clone()),
        global.project.clone(),
    );
    let delivery = &mut Delivery::new(options);

    say("Running on this machine: routing is as on a cluster, but images are not used.");
    if submissions.iter().flat_map(|it| &it.spec.gates).any(Gate::uses_baseline) {
        say(
            "note: --local keeps no runs, so it has no baseline; use `stoker serve --local` for one",
        );
    }
    let (mut outcome, workers_gone) = (Ok(exit::INFRASTRUCTURE), dispatcher.workers_gone());
    let served = dispatcher
        .run_until(async {
            outcome = attached(&client, &submissions, global.output, delivery, interrupts).await;
            // Only then is it known which checkpoints stay.
            if !matches!(outcome, Ok(exit::CANCELLED)) {
                let _ = tokio::time::timeout(WORKER_TIMEOUT.to_std(), workers_gone).await;
            }
        })
        .await;
    leftovers.keep(delivery);
    served?;
    outcome
}

fn require_variables(submissions: &[Submission]) -> Result<(), Invalid> {
    for Submission { spec, origin, .. } in submissions {
        if let Some(name) = spec.secrets.iter().find(|name| variable(name.as_str()).is_none()) {
            let fix = format!(
                "with --local and no config, each is this shell's variable of that name, and {} is \
                 not set; export it",
                name.as_a_secret_s()
            );
            return Err(origin.place(Invalid::new("secrets", fix)));
        }
    }
    Ok(())
}

/// Leaves out what belongs to the real dispatcher: its address, queues and key, its storage, and the
/// secrets that these jobs do not name.
fn isolate(config: &mut Config, global: &Global, submissions: &[Submission]) {
    (config.nats, config.gitlab, config.encryption_key) = (None, None, None);
    (config.public_url, config.tls, config.failover) = (None, None, None);
    let Storage { max_workdir, max_outputs, max_log, .. } = config.storage;
    config.storage = Storage { max_workdir, max_outputs, max_log, ..Storage::default() };
    let own = global.project.clone().unwrap_or_default();
    for (project, settings) in config.projects.iter_mut().flatten() {
        let is_named = |name: &_| {
            *project == own && submissions.iter().any(|it| it.spec.secrets.contains(name))
        };
        settings.iter_mut().for_each(|settings| settings.secrets.retain(|name, _| is_named(name)));
    }
}

fn lease(options: &Run) -> Option<Duration> {
    let is_in_ci = !options.local && variable("CI").is_some_and(|it| it != "false");
    options.lease.or(is_in_ci.then_some(LEASE_IN_CI)).filter(|&it| it > Duration::ZERO)
}

async fn attached(
    client: &Client,
    submissions: &[Submission],
    format: Format,
    delivery: &mut Delivery<'_>,
    mut interrupts: Interrupts,
) -> anyhow::Result<u8> {
    let (options, reports) = (delivery.options, delivery.options.reports.as_deref());
    let wants_outputs =
        !options.no_download && submissions.iter().any(|it| !it.spec.outputs.is_empty());
    if wants_outputs {
        download::prepare(options.download.as_deref())?;
    }
    reports.map(reports::prepare).transpose()?;
    let (mut jobs, mut ids, mut made) = (Vec::new(), Vec::new(), Vec::new());
    let submitting = submit(client, submissions, lease(options), |accepted, is_new| {
        let id = accepted.first().map(|job| job.whole());
        ids.extend(id);
        made.extend(id.filter(|_| is_new));
        delivery.jobs.extend(accepted.iter().map(|job| job.id));
        jobs.extend(accepted);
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

    let cancel_on_interrupt = async {
        if !was_interrupted {
            interrupts.next().await;
        }
        say("cancelling; interrupt again to leave without waiting");
        tokio::select! {
            () = cancel(client, &ids) => interrupts.next().await,
            () = interrupts.next() => {
                let fix = format!("run `stoker cancel {}`", joined(&ids, " "));
                say(format_args!("the cancel has not reached the dispatcher; {fix}"));
            }
        }
    };
    let output = if format == Format::Json { Output::Stderr } else { Output::Stdout };
    let jobs = tokio::select! {
        jobs = follow::follow(client, jobs.clone(), output, options.local) => jobs?,
        never = client.keep_leases(&jobs) => match never {},
        () = cancel_on_interrupt => {
            say("left without waiting; jobs may take their grace period to stop");
            return Ok(exit::CANCELLED);
        }
    };
    let mut status = follow::exit_status(&jobs);
    let comparisons = results::compare(client, &jobs, reports.is_some()).await;
    if let Some(Err(error)) = reports.map(|folder| reports::write(folder, &jobs, &comparisons)) {
        say(format_args!("error: {error}"));
        status = if status == 0 { exit::INFRASTRUCTURE } else { status };
    }
    if wants_outputs {
        let fetched = tokio::select! {
            fetched = delivery.fetch_all(client, &jobs) => fetched,
            () = interrupts.next() => return Ok(exit::CANCELLED),
        };
        let failure = fetched.err().map(|error| failure::report(&error));
        if status == 0 && failure.is_some() {
            status = exit::INFRASTRUCTURE;
        }
    }
    // A reader that has gone must not turn a failed job into a success.
    let _ = match format {
        Format::Json => jobs.iter().try_for_each(render::json),
        _ => results::print_sweeps(&jobs),
    };
    results::print_comparisons(comparisons);
    Ok(status)
}

/// Checks every job before submitting any, so that a mistake in the last file starts nothing.
async fn submit(
    client: &Client,
    submissions: &[Submission],
    lease: Option<Duration>,
    mut accepted: impl FnMut(Vec<Job>, bool),
) -> anyhow::Result<()> {
    let files = || submissions.chunk_by(|_, next| next.origin.follows);
    for Submission { spec, origin, .. } in submissions {
        match client.validate(spec).await {
            // Its key may belong to a job from before a change of config, which only submitting
            // tells.
            Err(client::Error::Refused(_)) if files().count() == 1 && spec.key.is_some() => {}
            checked => drop(checked.map_err(|error| origin.blame(error))?),
        }
    }
    for Submission { archive, origin, .. } in submissions {
        if let Some(archive) = archive {
            archive.upload(client, origin).await?;
        }
    }
    for file in files() {
        let blame = |error: client::Error| {
            let line = if let client::Error::Refused(it) = &error { it.line } else { None };
            file.get(line.unwrap_or(0) as usize / 2).unwrap_or(&file[0]).origin.blame(error)
        };
        let (Submitted { jobs, link, other_links }, is_new) =
            client.submit(file.iter().map(|it| &it.spec), lease).await.map_err(blame)?;
        let mut links = link.into_iter().chain(other_links);
        for jobs in Sweep::each(&jobs) {
            announce(jobs, is_new, links.next().map(|it| client.whole(&it)));
            accepted(jobs.to_vec(), is_new);
        }
    }
    Ok(())
}

fn announce(jobs: &[Job], is_new: bool, link: Option<String>) {
    let job @ Job { name, pool, route, .. } = &jobs[0];
    let what = match job.sweep {
        Some(sweep) => format!("sweep {sweep} of {} jobs", jobs.len()),
        None => format!("job {}", job.id),
    };
    let image = job.image.as_ref().map(|it| format!(" with image {it}")).unwrap_or_default();
    let repeat = if is_new { "" } else { ", submitted before" };
    say(format_args!("[{name}] {what}{repeat}: pool {pool}{image} ({})", route.message));
    job.image_warning.iter().for_each(|it| say(format_args!("[{name}] warning: {it}")));
    link.iter().for_each(|it| say(format_args!("[{name}] watch it at {it}")));
}

/// Last first, so that no cancelled job's node is given to the next.
async fn cancel(client: &Client, ids: &[JobId]) {
    for &id in ids.iter().rev() {
        if let Err(error) = client.with_retries(|| client.cancel(id)).await {
            say(format_args!("job {id} could not be cancelled: {error}"));
        }
    }
}
