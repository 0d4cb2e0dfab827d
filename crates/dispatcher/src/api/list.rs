//! Listing jobs.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use stoker_common::api::JobPage;
use stoker_common::document::{Invalid, ensure};
use stoker_common::{Job, JobId, KindName, PoolName, Project};

use super::access::Who;
use super::extract::Parameters;
use super::{Answer, App, many};
use crate::store::SCAN_BATCH;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// After this many jobs a page comes back short, with a cursor, so that a rare filter is bounded.
const MAX_SCAN: usize = 10_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Only this project's jobs.
    project: Option<Project>,
    /// Only jobs in these states, separated by commas.
    state: Option<String>,
    /// Only this pool's jobs.
    pool: Option<PoolName>,
    /// Only jobs of this kind.
    kind: Option<KindName>,
    /// Only this sweep's jobs.
    sweep: Option<JobId>,
    /// Only jobs in this group.
    group: Option<String>,
    /// Only jobs with this key.
    key: Option<String>,
    /// Only jobs with all these labels, as a JSON object or as one `name=value`.
    label: Option<String>,
    /// The most jobs on a page. By default 100.
    #[schemars(range(min = 1, max = MAX_PAGE))]
    limit: Option<usize>,
    /// The last page's `next`.
    cursor: Option<String>,
}

pub(super) fn states(text: Option<&str>) -> Result<Option<Vec<stoker_common::State>>, Invalid> {
    let states = text.map(|states| states.split(',').map(str::parse).collect());
    let unknown = |error: serde::de::value::Error| Invalid::new("state", error.to_string());
    states.transpose().map_err(unknown)
}

pub(super) fn labels(text: Option<&str>) -> Result<BTreeMap<String, String>, Invalid> {
    let Some(text) = text else { return Ok(BTreeMap::new()) };
    let pair = text.split_once('=').map(|(name, value)| [(name.into(), value.into())].into());
    let malformed = || Invalid::new("label", "write it as `name=value`, or as a JSON object");
    serde_json::from_str(text).ok().or(pair).ok_or_else(malformed)
}

pub(super) async fn list(
    State(app): App,
    Extension(caller): Who,
    Parameters(query): Parameters<Listing>,
) -> Answer<Response> {
    let (states, labels) = (states(query.state.as_deref())?, labels(query.label.as_deref())?);
    let limit = query.limit.unwrap_or(DEFAULT_PAGE);
    ensure((1..=MAX_PAGE).contains(&limit), "limit", format!("must be 1 to {MAX_PAGE}"))?;
    caller.scope(query.project.clone())?;
    let cursor = query.cursor.as_deref().map_or(Ok(u64::MAX), str::parse);
    let before =
        cursor.map_err(|_| Invalid::new("cursor", "is not the `next` of an earlier page"))?;
    let unfinished_only =
        states.as_ref().is_some_and(|states| !states.iter().any(|state| state.is_final()));
    let matches = |job: &Job| {
        caller.may_see(job)
            && query.project.as_ref().is_none_or(|project| *project == job.project)
            && query.pool.as_ref().is_none_or(|pool| *pool == job.pool)
            && query.kind.as_ref().is_none_or(|kind| *kind == job.kind)
            && (query.key.is_none() || query.key == job.key)
            && (query.sweep.is_none() || query.sweep == job.sweep)
            && (query.group.is_none() || query.group == job.group)
            && states.as_ref().is_none_or(|states| states.contains(&job.state))
            && labels.iter().all(|(name, value)| job.labels.get(name) == Some(value))
    };

    let (mut found, mut before, mut scanned, mut more) = (Vec::new(), before, 0, true);
    while more && found.len() < limit && scanned < MAX_SCAN {
        let batch =
            app.store.read(move |store| store.jobs(before, SCAN_BATCH, unfinished_only)).await?;
        (more, scanned) = (batch.len() == SCAN_BATCH, scanned + SCAN_BATCH);
        for entry in batch {
            if found.len() == limit {
                more = true;
                break;
            }
            before = entry.number;
            found.extend(Some(entry.job).filter(matches));
        }
    }
    let page = JobPage {
        jobs: app.engine.ask(None, |view| view.freshen(found)).await?,
        next: more.then(|| before.to_string()),
    };
    Ok(many::respond(page, |it| &mut it.jobs))
}
