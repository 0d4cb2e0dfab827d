//! Warms nodes for the pipelines that GitLab reports, and lets them go when a pipeline ends.

use std::collections::BTreeMap;
use std::time::SystemTime;

use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use stoker_common::api::{Refusal, RefusalCode, Source, WarmRequest};
use stoker_common::config::{Expected, Rule, Webhook};
use stoker_common::gitlab::GitlabJob;
use stoker_common::{KindName, Project, or_empty};
use stoker_planner::Input;

use super::Gitlab;
use crate::util::secrets::{is_the_secret, reveal};

const ENDED: [&str; 6] = ["success", "failed", "canceling", "canceled", "skipped", "manual"];
/// The states of a job that no runner has yet.
const TO_COME: [&str; 4] = ["created", "waiting_for_resource", "preparing", "pending"];
const PAGE_SIZE: usize = 100;
const MOST_PAGES: u32 = 5;

#[derive(Deserialize)]
struct Event {
    object_attributes: Pipeline,
    project: Repository,
    #[serde(default, deserialize_with = "or_empty")]
    builds: Vec<Build>,
}

#[derive(Deserialize)]
struct Pipeline {
    id: u64,
    status: String,
    /// Only newer servers say.
    protected_ref: Option<bool>,
}

#[derive(Deserialize)]
struct Repository {
    id: u64,
    path_with_namespace: String,
}

#[derive(Deserialize)]
struct Build {
    id: u64,
    name: String,
    status: String,
    when: Option<String>,
    /// Only the Jobs API has them.
    #[serde(default, deserialize_with = "or_empty")]
    tag_list: Vec<String>,
}

/// The reply, which GitLab shows among the webhook's recent events.
#[derive(Default, Serialize)]
pub(crate) struct Outcome {
    announced: Vec<String>,
    withdrawn: Vec<String>,
    warnings: Vec<String>,
}

impl Gitlab {
    /// The webhook's settings, if `token` is its secret.
    pub(crate) fn webhook(&self, token: &str) -> Result<&Webhook, Refusal> {
        let unset = || RefusalCode::NotFound.because("the config has no `gitlab.webhook`");
        let webhook = self.settings.webhook.as_ref().ok_or_else(unset)?;
        let secret = reveal("gitlab.webhook.secret", &webhook.secret).ok();
        match secret.is_some_and(|it| !token.is_empty() && is_the_secret(token, &it)) {
            true => Ok(webhook),
            false => Err(RefusalCode::Unauthorized
                .because("the webhook's secret token is not `gitlab.webhook.secret`")),
        }
    }

    /// GitLab disables a webhook that keeps failing, so what goes wrong is only a warning.
    pub(crate) async fn hear(&self, webhook: &Webhook, event: Value) -> Result<Outcome, Refusal> {
        let mut outcome = Outcome::default();
        let is_a_pipeline_s = event["object_kind"] == "pipeline";
        let event = serde_json::from_value::<Event>(event).ok().filter(|_| is_a_pipeline_s);
        let Some(mut event) = event else {
            let warning = "this is not a pipeline event, and no other is of use";
            return Ok(Outcome { warnings: vec![warning.to_owned()], ..outcome });
        };
        let prefix = GitlabJob::announcement_prefix(event.object_attributes.id);
        let firings = self.engine.ask(None, |view| view.planner.firings()).await?;
        let open = firings.into_iter().filter_map(|firing| match firing.source {
            Source::Announcement { id, project } if id.starts_with(&prefix) => Some((id, project)),
            _ => None,
        });
        let open: BTreeMap<String, Project> = open.collect();
        if ENDED.contains(&event.object_attributes.status.as_str()) {
            for (id, project) in open {
                outcome.withdrawn.push(id.clone());
                self.engine.ask(Some(Input::Retract { project, id }), |_| ()).await?;
            }
            return Ok(outcome);
        }

        let key = |kind: &KindName| format!("{prefix}{kind}");
        let path = &event.project.path_with_namespace;
        let is_wanted = |it: &&Expected| it.covers(path) && !open.contains_key(&key(&it.kind));
        let wanted: Vec<_> = webhook.warm.iter().filter(is_wanted).collect();
        if wanted.iter().any(|it| !it.tags.is_empty()) {
            outcome.warnings.extend(self.read_jobs(webhook, &mut event).await.err());
        }
        for expected in wanted {
            let is_expected = |build: &&Build| {
                TO_COME.contains(&build.status.as_str())
                    && !matches!(build.when.as_deref(), Some("manual" | "on_failure" | "delayed"))
                    && expected.is_job(&build.name, &build.tag_list)
                    && !self.all_accepted().contains_key(&build.id)
            };
            let (count, key) =
                (event.builds.iter().filter(is_expected).count(), key(&expected.kind));
            if count > 0 && !outcome.announced.contains(&key) {
                let request =
                    WarmRequest { key: Some(key.clone()), ..expected.request(count as u32) };
                match self.announce(&event, request).await {
                    Ok(()) => outcome.announced.push(key),
                    Err(refusal) => outcome.warnings.push(refusal.detail),
                }
            }
        }
        let pipeline = event.object_attributes.id;
        outcome.warnings.iter().for_each(|warning| tracing::warn!(pipeline, "{warning}"));
        Ok(outcome)
    }

    async fn announce(&self, event: &Event, request: WarmRequest) -> Result<(), Refusal> {
        let (path, protected) =
            (&event.project.path_with_namespace, event.object_attributes.protected_ref);
        let mut refs =
            [false, true].into_iter().filter(|&it| protected.is_none_or(|known| known == it));
        let anyone = self.settings.rules.is_empty().then(Rule::default);
        let rule = refs.find_map(|it| self.settings.rule(path, it)).or(anyone.as_ref());
        let rule = rule.ok_or_else(|| {
            RefusalCode::Forbidden.because("no rule under `gitlab.rules` covers the pipeline")
        })?;
        let now = SystemTime::now().into();
        self.admission.announce_under_rule(rule, request, None, now).await.map(drop)
    }

    /// The event has no job's tags, and may have been overtaken by a later one.
    async fn read_jobs(&self, webhook: &Webhook, event: &mut Event) -> Result<(), String> {
        let field = "gitlab.webhook.api_token";
        let token = webhook.api_token.as_ref().map(|it| reveal(field, it));
        let token = token.transpose().map_err(|it| it.to_string())?;
        let (project, pipeline) = (event.project.id, event.object_attributes.id);
        for page in 1..=MOST_PAGES {
            let path = format!(
                "/api/v4/projects/{project}/pipelines/{pipeline}/jobs?per_page={PAGE_SIZE}&page={page}"
            );
            let jobs =
                self.client.get("jobs", &path, token.as_ref().map(|it| it.expose_secret())).await;
            let jobs = jobs
                .map_err(|error| format!("cannot read the jobs' tags: {error}; check `{field}`"))?;
            let jobs = jobs.as_array().map_or(&[][..], Vec::as_slice);
            for job in jobs.iter().filter_map(|job| Build::deserialize(job).ok()) {
                if let Some(build) = event.builds.iter_mut().find(|it| it.id == job.id) {
                    (build.status, build.tag_list) = (job.status, job.tag_list);
                }
            }
            if jobs.len() < PAGE_SIZE {
                break;
            }
        }
        Ok(())
    }
}
