//! Follows jobs to their end: their state, their progress and, for `run`, their output.

mod bar;
mod lines;
mod live;
mod ranks;
mod screen;
mod sweeps;
mod tracker;

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{FusedFuture, try_join_all};
use stoker_common::api::Sweep;
use stoker_common::{Job, JobId, Reason};
use tokio::sync::{Semaphore, watch};

pub(crate) use ranks::RankLabel;
pub(crate) use screen::Output;

use crate::client::Client;
use crate::render::say;
use lines::Lines;
use screen::{Panel, Screen};

/// How many logs of attempts that have ended are read at once. A sweep may have a thousand.
static REPLAYS: Semaphore = Semaphore::const_new(16);
/// How long the log of a build that has failed is waited for.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Returns each job's final record, in the order given.
pub(crate) async fn follow(
    client: &Client,
    jobs: Vec<Job>,
    output: Output,
    is_fleeting: bool,
) -> anyhow::Result<Vec<Job>> {
    let screen = Screen::new(&jobs, output, is_fleeting);
    let builders =
        jobs.iter().filter(|_| output != Output::Nowhere).filter_map(Job::awaited_builder);
    let builders: BTreeSet<_> = builders.collect();
    let records: Vec<_> = jobs.into_iter().map(watch::Sender::new).collect();
    let shown =
        try_join_all(records.iter().map(|record| show(client, &screen, record.subscribe())));
    let shown = async {
        let mut builds =
            pin!(try_join_all(builders.iter().map(|&id| print_build(client, id))).fuse());
        let mut shown = pin!(shown);
        let jobs = loop {
            tokio::select! {
                jobs = &mut shown => break jobs?,
                // The jobs say how their builds have ended.
                _ = &mut builds => {}
            }
        };
        // The end of a failed build's log says why.
        if !builds.is_terminated()
            && jobs.iter().any(|job| job.reason == Some(Reason::PackagesFailed))
        {
            let _ = tokio::time::timeout(LAST_WORDS, builds).await;
        }
        Ok(jobs)
    };
    tokio::select! {
        biased;
        finished = shown => finished,
        never = sweeps::summarise(&records) => match never {},
        error = tracker::track(client, &records) => Err(error.into()),
    }
}

/// What `run` and `wait` exit with: the status of the first job or sweep that did not succeed.
pub(crate) fn exit_status(jobs: &[Job]) -> u8 {
    let failed = Sweep::each(jobs).filter_map(Sweep::decider).filter(|it| it.exit_status() != 0);
    // A step that has only shared its parent's fate is not the one to go by.
    failed.min_by_key(|it| it.unblocked_at().is_none()).map_or(0, Job::exit_status)
}

async fn show(
    client: &Client,
    screen: &Screen,
    mut record: watch::Receiver<Job>,
) -> anyhow::Result<Job> {
    let panel = screen.panel(&record.borrow());
    let for_output = record.clone();
    let status = async {
        loop {
            let job = record.borrow_and_update().clone();
            if job.state.is_final() {
                return anyhow::Ok(job);
            }
            panel.update(&job);
            record.changed().await?;
        }
    };
    let (job, ()) = futures::try_join!(status, print_output(client, &panel, for_output))?;
    panel.finish(&job);
    Ok(job)
}

/// A build's log is talk, and no part of the jobs' own output.
async fn print_build(client: &Client, builder: JobId) -> anyhow::Result<()> {
    let mut lines = Lines::default();
    let write = |bytes: &[u8]| {
        let whole = lines.feed(bytes);
        String::from_utf8_lossy(&whole).lines().for_each(|it| say(format_args!("[packages] {it}")));
        Ok(())
    };
    client.log(builder, (None, 0), true, write).await
}

/// One attempt at a time, so that each one's offsets are its own.
async fn print_output(
    client: &Client,
    panel: &Panel<'_>,
    mut record: watch::Receiver<Job>,
) -> anyhow::Result<()> {
    let (id, ranks) = (record.borrow().id, record.borrow().needs.ranks());
    for index in (0..).take_while(|_| panel.wants_output()) {
        let has_begun = |job: &Job| {
            job.attempts
                .get(index)
                .is_some_and(|attempt| attempt.started_at.or(attempt.finished_at).is_some())
        };
        if !has_begun(&*record.wait_for(|job| has_begun(job) || job.state.is_final()).await?) {
            break;
        }
        let has_ended =
            record.borrow().attempts.get(index).is_some_and(|it| it.finished_at.is_some());
        let _turn = if has_ended { Some(REPLAYS.acquire().await?) } else { None };
        let of_rank = async |rank| {
            let (mut lines, mut label) = (Lines::default(), RankLabel::new(rank, ranks as usize));
            let write = |bytes: &[u8]| {
                panel.print(&label.feed(&lines.feed(bytes)));
                if rank == 0 {
                    panel.preview(lines.unfinished());
                }
                Ok(())
            };
            client.log(id, (Some(index as u32 + 1), rank), true, write).await?;
            panel.print(&label.feed(&lines.finish()));
            anyhow::Ok(())
        };
        try_join_all((0..ranks).map(of_rank)).await?;
    }
    Ok(())
}
