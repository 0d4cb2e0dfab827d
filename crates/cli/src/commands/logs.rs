//! `stoker logs`.

use std::io;

use futures::future::try_join_all;
use stoker_common::api::Found;
use stoker_common::document::ensure;
use stoker_common::{Job, JobId};

use crate::client::Client;
use crate::follow::RankLabel;
use crate::render;

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) attempt: Option<u32>,
    pub(super) rank: Option<u32>,
    pub(super) follow: bool,
}

pub(super) async fn run(client: &Client, id: JobId, choice: Choice) -> anyhow::Result<()> {
    let sweep = match client.look_up(id).await? {
        Found::Job(job) => return of_job(client, &job, choice).await,
        Found::Sweep(sweep) => sweep,
    };
    ensure(choice.attempt.is_none(), "--attempt", "a sweep has none; give one job's id")?;
    for job in &sweep.jobs {
        render::print(format_args!("==> {} {} <==", job.id, render::title(job)))?;
        of_job(client, job, choice).await?;
    }
    Ok(())
}

/// One attempt at a time: a lost attempt's log can end up shorter than what was seen of it.
async fn of_job(client: &Client, job: &Job, choice: Choice) -> anyhow::Result<()> {
    let last = job.needs.ranks() - 1;
    ensure(choice.rank <= Some(last), "--rank", format!("the job's last rank is {last}"))?;
    if choice.attempt.is_some() || (!choice.follow && last == 0) {
        return of_attempt(client, job, choice).await;
    }
    for number in (1..).take_while(|&it| choice.follow || it as usize <= job.attempts.len()) {
        of_attempt(client, job, Choice { attempt: Some(number), ..choice }).await?;
        let job = client.with_retries(|| client.job(job.id)).await?;
        if job.state.is_final() && job.attempts.len() <= number as usize {
            break;
        }
    }
    Ok(())
}

/// Ranks that are followed come mixed, and otherwise one after another.
async fn of_attempt(client: &Client, job: &Job, choice: Choice) -> anyhow::Result<()> {
    let ranks = choice.rank.map_or(0..job.needs.ranks(), |rank| rank..rank + 1);
    let count = ranks.len();
    let readers = ranks.map(async |rank| {
        let mut label = RankLabel::new(rank, count);
        let write = |bytes: &[u8]| render::write(io::stdout(), &label.feed(bytes));
        client.log(job.id, (choice.attempt, rank), choice.follow, write).await?;
        anyhow::Ok(render::write(io::stdout(), &label.finish())?)
    });
    if choice.follow {
        return try_join_all(readers).await.map(drop);
    }
    for reader in readers {
        reader.await?;
    }
    Ok(())
}
