//! `ps`.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Method;
use stoker_common::{Job, State, joined};

use crate::args::{Filter, Format, Global};
use crate::client::Client;
use crate::render::{self, or_dash, say, span};

const MAX_METRICS: usize = 3;

pub(super) async fn run(global: &Global, filter: &Filter) -> anyhow::Result<()> {
    let client = Client::find(global)?;
    let limit = if filter.all { usize::MAX } else { filter.limit };
    // In this order, a job that ends meanwhile is seen twice rather than never.
    let mut jobs = list(&client, filter, &State::UNFINISHED, usize::MAX).await?;
    let finished = list(&client, filter, &State::FINAL, limit).await?;
    let ended: BTreeSet<_> = finished.iter().map(|job| job.id).collect();
    jobs.retain(|job| !ended.contains(&job.id));
    jobs.extend(finished);

    match global.output {
        Format::Json => jobs.iter().try_for_each(render::json)?,
        _ if jobs.is_empty() => say("no jobs"),
        _ => {
            let header = ["ID", "NAME", "PROJECT", "POOL", "STATE", "AGE", "PROGRESS", "DETAIL"];
            let width = console::Term::stdout()
                .size_checked()
                .map_or(usize::MAX, |(_, columns)| columns.into());
            render::listing(header, jobs.iter().map(row))
                .lines()
                .try_for_each(|line| render::print(render::fit(line, width)))?;
        }
    }
    Ok(())
}

/// Up to `limit` jobs, newest first, that pass the filter and are in one of `states`.
async fn list(
    client: &Client,
    filter: &Filter,
    states: &[State],
    limit: usize,
) -> anyhow::Result<Vec<Job>> {
    let wanted =
        states.iter().filter(|state| filter.state.is_empty() || filter.state.contains(state));
    let states = joined(wanted, ",");
    if states.is_empty() {
        return Ok(Vec::new());
    }
    let labels = serde_json::to_string(&filter.label.iter().cloned().collect::<BTreeMap<_, _>>())?;
    let request = || {
        client
            .in_project(Method::GET, "jobs")
            .query(&[("state", &states), ("label", &labels)])
            .query(&[("pool", &filter.pool)])
            .query(&[("kind", &filter.kind)])
            .query(&[("sweep", &filter.sweep)])
            .query(&[("group", &filter.group)])
    };
    Ok(client.list(request, limit, Some).await?)
}

fn row(job: &Job) -> [String; 8] {
    let detail = match render::explanation(job) {
        Some(message) => Some(shorten(message, 60)),
        None => Some(render::headline(job, MAX_METRICS)),
    };
    [
        job.id.to_string(),
        shorten(&render::title(job), 40),
        job.project.to_string(),
        job.pool.to_string(),
        job.state.to_string(),
        span(job.submitted_at, None).to_string(),
        or_dash(render::steps(&job.progress)),
        or_dash(detail),
    ]
}

fn shorten(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        text.to_owned()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}
