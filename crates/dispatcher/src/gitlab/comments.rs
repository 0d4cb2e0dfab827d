//! Keeps one comment on each merge request up to date, with a section for each job's name.
//!
//! It follows the stored events, so a report outlasts a restart and waits for a GitLab that is down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reqwest::Method;
use ring::digest;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use stoker_common::api::{Refusal, Sweep};
use stoker_common::config::SecretSource;
use stoker_common::gitlab::GitlabJob;
use stoker_common::layout::Markup;
use stoker_common::{Duration, Job, JobId, State};

use super::Gitlab;
use super::client::{CallError, patiently};
use crate::store::{Commit, SCAN_BATCH};
use crate::util::secrets::reveal;

/// What starts each section, on a line of its own. No text of a user's starts a line.
const MARK: &str = "<!-- stoker ";
/// How long one report waits for GitLab.
const PATIENCE: Duration = Duration::minutes(30);
const PAGE: usize = 100;
const MOST_PAGES: usize = 50;

pub(super) async fn run(gitlab: Arc<Gitlab>, token: SecretSource) {
    // The engine has stopped, or the store has failed and said so. The next dispatcher carries on.
    let _ = follow(&gitlab, &token).await;
    std::future::pending().await
}

async fn follow(gitlab: &Gitlab, token: &SecretSource) -> Result<(), Refusal> {
    let Gitlab { engine, store, files, .. } = gitlab;
    let mut last_event = engine.last_event.clone();
    let (stored, latest) = (store.read(|store| store.commented()).await?, *last_event.borrow());
    let (mut seen, mut is_saved) = (stored.unwrap_or(latest).min(latest), stored.is_some());
    loop {
        if !is_saved {
            let mut commit = Commit::default();
            commit.put_commented(seen);
            engine.write(commit).await?;
        }
        if last_event.wait_for(|&last| last > seen).await.is_err() {
            return Ok(());
        }
        let events = store.read(move |store| store.events(seen, SCAN_BATCH)).await?;
        let ended = events.iter().map(|(_, job)| job).filter(|it| it.state.is_final());
        let ended = ended.filter(|job| job.gitlab.is_some() && !job.is_builder());
        let ended: BTreeSet<_> = ended.map(|job| job.whole()).collect();
        (seen, is_saved) = (events.last().map_or(seen + 1, |it| it.0), true);
        for id in ended {
            let jobs = store.read(move |store| store.ended_submission(id)).await?;
            let Some((job, origin)) = worth_reporting(&jobs) else { continue };
            let report = files.compare(store, None, (id, &jobs)).await?.render(Markup::Markdown);
            let post = || comment(gitlab, token, (id, job, origin), &report);
            if let Err(error) = patiently(PATIENCE, post).await {
                let fix = "`gitlab.comment_token` needs the scope `api` and the role Reporter";
                tracing::warn!(job = %id, "cannot comment on its merge request: {error}; {fix}");
            }
            is_saved = false;
        }
    }
}

/// A run that was called off says nothing of the change, and nor does one with nothing to show.
fn worth_reporting(jobs: &[Job]) -> Option<(&Job, &GitlabJob)> {
    let job = Sweep::decider(jobs).filter(|job| job.state != State::Cancelled)?;
    let has_numbers = job.judged().next().is_some() || !job.progress.metrics.is_empty();
    let is_the_baseline_s = job.revision.as_ref()?.joins() == Some(job.baseline_branch());
    Some((job, job.gitlab.as_deref()?)).filter(|_| has_numbers && !is_the_baseline_s)
}

async fn comment(
    gitlab: &Gitlab,
    token: &SecretSource,
    (id, job, origin): (JobId, &Job, &GitlabJob),
    report: &str,
) -> Result<(), CallError> {
    let token = reveal("gitlab.comment_token", token).map_err(CallError::passing)?;
    let call = async |method, path: String, query: &[(&str, &str)], body| {
        gitlab.client.as_a_user(token.expose_secret(), method, &path, query, body).await
    };
    let requests = format!("projects/{}/merge_requests", origin.project_id);
    let Some(branch) = job.revision.as_ref().and_then(|it| it.branch.as_deref()) else {
        return Ok(());
    };
    let query = [("state", "opened"), ("source_branch", branch)];
    let open = call(Method::GET, requests.clone(), &query, None).await?;
    let named =
        origin.r#ref.strip_prefix("refs/merge-requests/").and_then(|it| it.split('/').next());
    let is_its = |it: &&Value| match named {
        Some(number) => it["iid"].as_u64() == number.parse().ok(),
        // A fork may have a branch of the same name.
        None => it["source_project_id"] == origin.project_id,
    };
    let numbers: Vec<_> =
        items(&open).iter().filter(is_its).filter_map(|it| it["iid"].as_u64()).collect();
    let name = digest::digest(&digest::SHA256, format!("{}/{}", job.project, job.name).as_bytes());
    let section = format!("{report}\n\nFrom [the CI job]({}), as `{id}`.", origin.url);
    let section = (hex::encode(&name.as_ref()[..8]), origin.job, section);
    for number in numbers {
        let notes = format!("{requests}/{number}/notes");
        let user = call(Method::GET, "user".to_owned(), &[], None).await?;
        let is_own = |it: &&Value| {
            it["author"]["id"] == user["id"]
                && it["body"].as_str().is_some_and(|it| it.starts_with(MARK))
        };
        let mut own = None;
        for page in 1..=MOST_PAGES {
            let (page, size) = (page.to_string(), PAGE.to_string());
            let query = [("sort", "asc"), ("per_page", &*size), ("page", &*page)];
            let found = call(Method::GET, notes.clone(), &query, None).await?;
            own = items(&found).iter().find(is_own).cloned();
            if own.is_some() || items(&found).len() < PAGE {
                break;
            }
        }
        let old = own.as_ref().and_then(|it| it["body"].as_str()).unwrap_or_default();
        let body = Some(json!({"body": with_section(old, &section)}));
        match own {
            Some(note) => call(Method::PUT, format!("{notes}/{}", note["id"]), &[], body).await?,
            None => call(Method::POST, notes, &[], body).await?,
        };
    }
    Ok(())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Puts a section into a comment, unless that has one of the same name from a later CI job.
fn with_section(comment: &str, (name, job, text): &(String, u64, String)) -> String {
    let (comment, start) = (format!("\n{comment}"), format!("\n{MARK}"));
    let parts = comment.split(&start).skip(1).filter_map(|part| {
        let (head, text) = part.split_once(" -->")?;
        let (name, job) = head.split_once(' ')?;
        Some((name, (job.parse::<u64>().ok()?, text.trim())))
    });
    let mut sections: BTreeMap<_, _> = parts.collect();
    if sections.get(name.as_str()).is_none_or(|old| old.0 <= *job) {
        sections.insert(name, (*job, text));
    }
    let section = |(name, (job, text))| format!("{MARK}{name} {job} -->\n{text}");
    stoker_common::joined(sections.into_iter().map(section), "\n\n")
}
