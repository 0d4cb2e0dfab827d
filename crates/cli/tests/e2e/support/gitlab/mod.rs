//! A fake GitLab, written from the published contracts of its runner API, ID tokens, Jobs API, notes and LFS.
//! Its repositories are real, and are served by `git http-backend`.

mod keys;
mod lfs;
mod notes;
mod repositories;
mod runner_api;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Read};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use stoker_common::{Duration, Timestamp};
use tokio::task::JoinSet;

use super::{Desk, block_on, eventually};
pub(crate) use keys::Key;
pub(crate) use notes::{BOT, COMMENT_TOKEN};
pub(crate) use repositories::git;

pub(crate) const PROJECT: &str = "ml/app";
pub(crate) const API_TOKEN: &str = "glpat-reads-the-api";

/// A job, as GitLab has it.
#[derive(Clone, Default)]
pub(crate) struct Build {
    payload: Value,
    tag: String,
    /// When its token stops working, if that is a JWT.
    token_end: Option<Timestamp>,
    pub(crate) status: String,
    pub(crate) trace: Vec<u8>,
    /// The body of the call that ended it.
    pub(crate) result: Value,
    /// By type.
    pub(crate) artifacts: BTreeMap<String, Artifact>,
}

#[derive(Clone)]
pub(crate) struct Artifact {
    pub(crate) file_name: String,
    pub(crate) query: BTreeMap<String, String>,
    pub(crate) bytes: Vec<u8>,
}

impl Build {
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&self.trace).into_owned()
    }

    /// The lines of the log with no colours, other than those that echo commands.
    pub(crate) fn output(&self) -> String {
        let log = console::strip_ansi_codes(&self.log()).into_owned();
        log.lines().filter(|line| !line.starts_with("$ ")).map(|it| format!("{it}\n")).collect()
    }

    /// Its status, failure reason and exit code.
    pub(crate) fn ending(&self) -> String {
        let reason = self.result["failure_reason"].as_str().unwrap_or("-");
        format!("{} {reason} {}", self.status, self.result["exit_code"])
    }

    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.status, "success", "{}", self.log());
        self
    }

    /// The text of each file in its artifacts.
    pub(crate) fn files(&self) -> BTreeMap<String, String> {
        let mut zip = zip::ZipArchive::new(Cursor::new(&self.artifacts["archive"].bytes)).unwrap();
        let count = zip.len();
        let read = |index| {
            let mut file = zip.by_index(index).unwrap();
            let name = String::from_utf8(file.name_raw().to_vec()).unwrap();
            file.is_file().then(|| (name, std::io::read_to_string(&mut file).unwrap()))
        };
        (0..count).filter_map(read).collect()
    }

    pub(crate) fn report(&self, kind: &str) -> String {
        let mut text = String::new();
        flate2::read::MultiGzDecoder::new(&*self.artifacts[kind].bytes)
            .read_to_string(&mut text)
            .unwrap();
        text
    }
}

#[derive(Default)]
pub(crate) struct Site {
    pub(crate) builds: BTreeMap<u64, Build>,
    /// It gives each of the contract's awkward replies once for each job.
    pub(crate) is_awkward: bool,
    /// The calls that are answered with this status, whatever they say.
    pub(crate) broken: BTreeMap<&'static str, u16>,
    /// The calls that are never answered.
    pub(crate) stuck: BTreeSet<&'static str>,
    /// Each call, with each status that it has had.
    pub(crate) replies: BTreeSet<(&'static str, u16)>,
    /// What `/oauth/discovery/keys` has.
    pub(crate) keys: Vec<Value>,
    /// What the Jobs API has.
    pub(crate) pipeline_jobs: Vec<Value>,
    /// The notes on each merge request, oldest first. A note's id is its place.
    pub(crate) notes: BTreeMap<u64, Vec<Value>>,
    /// The runner tokens that are said to expire, with when.
    pub(crate) token_ends: BTreeMap<String, Timestamp>,
    /// The runner tokens that have been reset. Each one's successor has `.next` at its end.
    pub(crate) reset_tokens: BTreeSet<String>,
    pub(crate) lfs: lfs::Store,
    /// Its repositories can be read with no token.
    pub(crate) is_public: bool,
    /// The `Authorization` of each request to its repositories, which may be empty.
    pub(crate) logins: BTreeSet<String>,
    /// How often each call has been made about each job.
    counts: BTreeMap<(&'static str, u64), u32>,
    is_verified: bool,
}

#[derive(Clone)]
struct Shared {
    site: Arc<Mutex<Site>>,
    desk: Arc<Desk>,
    /// A second address, which stands for the bucket that artifacts are kept in.
    bucket: String,
}

pub(crate) struct Gitlab {
    pub(crate) url: String,
    shared: Shared,
    _servers: JoinSet<()>,
}

impl Gitlab {
    /// It has the project [`PROJECT`], with one commit.
    pub(crate) fn start() -> Self {
        let gitlab = block_on(async {
            let bind = || tokio::net::TcpListener::bind("127.0.0.1:0");
            let listeners = [bind().await.unwrap(), bind().await.unwrap()];
            let [url, bucket] =
                listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
            let shared = Shared { site: Arc::default(), desk: Arc::new(Desk::new()), bucket };
            let router =
                Router::new().fallback(runner_api::answer).layer(DefaultBodyLimit::disable());
            let mut servers = JoinSet::new();
            for listener in listeners {
                let router = router.clone().with_state(shared.clone());
                servers.spawn(async { axum::serve(listener, router).await.unwrap() });
            }
            Self { url, shared, _servers: servers }
        });
        gitlab.commit(PROJECT, &[("README.md", "first\n")]);
        gitlab
    }

    pub(crate) fn site(&self) -> MutexGuard<'_, Site> {
        self.shared.site.lock().unwrap()
    }

    /// A file with `secret` in it, as a config names one.
    pub(crate) fn secret(&self, secret: &str) -> Value {
        self.shared.desk.write(secret, secret);
        json!({"file": self.shared.desk.path(secret)})
    }

    /// Says of a runner's token that it has no time left, and gives its end. It works until reset.
    pub(crate) fn make_due(&self, token: &str) -> Timestamp {
        let end = SystemTime::now().into();
        self.site().token_ends.insert(token.to_owned(), end);
        end
    }

    /// The config's `gitlab`, with a runner for each of `kinds` that is tagged with its name.
    pub(crate) fn settings(&self, kinds: &[&str]) -> Value {
        let runner = |kind: &&str| {
            (kind.to_string(), json!({"token": self.secret(&format!("glrt-{kind}"))}))
        };
        let runners: serde_json::Map<_, _> = kinds.iter().map(runner).collect();
        json!({"url": self.url, "runners": runners, "poll_interval": "100ms", "heartbeat": "200ms"})
    }

    /// Makes a job pending, and gives its id. `job` is merged into a payload for the head of an
    /// unprotected branch, apart from `tag`, `script`, `after_script`, `env` and `token_life`. With
    /// the last, its token is a JWT that lasts that many seconds.
    pub(crate) fn push(&self, job: Value) -> u64 {
        let path = job["job_info"]["project_full_path"].as_str().unwrap_or(PROJECT);
        let sha = self.git(path, &["rev-parse", "HEAD"]);
        let mut site = self.site();
        let id = 1001 + site.builds.len() as u64;
        let (now, life) = (Timestamp::from(SystemTime::now()), job["token_life"].as_u64());
        let token = life.map_or(format!("glcbt-token-of-{id}"), |life| {
            let issued = now.millis() / 1000;
            let claims = json!({"jti": id.to_string(), "iat": issued, "exp": issued + life});
            let parts = [json!({"alg": "RS256"}), claims, json!("signature")];
            let parts = parts.map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()));
            format!("glcbt-{}", parts.join("."))
        });
        let step = |name: &str| {
            let script = job.get(name)?;
            Some(json!({"name": name, "script": script, "timeout": 3600, "when": "on_success"}))
        };
        let mut variables = vec![
            json!({"key": "CI_JOB_TOKEN", "value": token, "public": false, "masked": true}),
            json!({"key": "CI_COMMIT_SHA", "value": sha, "public": true, "masked": false}),
        ];
        let env = job["env"].as_object().into_iter().flatten();
        variables
            .extend(env.map(|(key, value)| json!({"key": key, "value": value, "public": true})));
        let mut payload = json!({
            "id": id,
            "token": token,
            "job_info": {"name": "train", "project_id": 7, "project_full_path": path, "pipeline_id": 50},
            "git_info": {
                "repo_url": format!("http://gitlab-ci-token:{token}@unused.test/{path}.git"),
                "ref": "main",
                "sha": sha,
                "refspecs": [format!("+{sha}:refs/pipelines/50"), "+refs/heads/main:refs/remotes/origin/main"],
                "depth": 20,
                "protected": false,
            },
            "runner_info": {"timeout": 3600},
            "variables": variables,
            "steps": [step("script"), step("after_script")],
            "image": null,
            "services": [],
            "cache": [null],
            "secrets": {},
            "features": {"failure_reasons": ["image_pull_failure"], "token_mask_prefixes": ["acme-"]},
            "a_field_from_a_later_release": 1,
        });
        for (name, value) in job.as_object().unwrap() {
            if !["tag", "script", "after_script", "env", "token_life"].contains(&name.as_str()) {
                merge(&mut payload[name], value);
            }
        }
        let tag = job["tag"].as_str().unwrap_or("rl").to_owned();
        let (token_end, status) = (life.map(|it| now + Duration::seconds(it)), "pending".into());
        site.builds.insert(id, Build { payload, tag, token_end, status, ..Build::default() });
        id
    }

    /// What a later job's payload says of this one.
    pub(crate) fn dependency(&self, id: u64) -> Value {
        let build = self.build(id);
        let file = build
            .artifacts
            .get("archive")
            .map(|it| json!({"filename": it.file_name, "size": it.bytes.len()}));
        let Build { payload, .. } = build;
        json!({"id": id, "name": payload["job_info"]["name"], "token": payload["token"], "artifacts_file": file})
    }

    pub(crate) fn build(&self, id: u64) -> Build {
        self.site().builds[&id].clone()
    }

    pub(crate) fn set_status(&self, id: u64, status: &str) {
        self.site().builds.get_mut(&id).unwrap().status = status.into();
    }

    #[track_caller]
    pub(crate) fn when_it_says(&self, id: u64, words: &str) -> Build {
        eventually(&format!("the log says `{words}`"), || {
            let build = self.build(id);
            let has_said = build.output().contains(words);
            assert!(
                has_said || build.result.is_null(),
                "it ended without `{words}`: {}",
                build.log()
            );
            has_said.then_some(build)
        })
    }

    /// Waits for the job's result, and holds it against the log.
    #[track_caller]
    pub(crate) fn ended(&self, id: u64) -> Build {
        let build = eventually("GitLab has the result", || {
            Some(self.build(id)).filter(|it| !it.result.is_null())
        });
        let checksum = format!("crc32:{:08x}", crc32fast::hash(&build.trace));
        assert_eq!(
            build.result["output"],
            json!({"checksum": checksum, "bytesize": build.trace.len()})
        );
        let sections = |mark| build.log().matches(mark).count();
        assert_eq!(sections("section_start:"), sections("section_end:"), "{}", build.log());
        build
    }

    #[track_caller]
    pub(crate) fn run(&self, job: Value) -> Build {
        self.ended(self.push(job))
    }
}

/// Merges objects, appends to lists, and replaces anything else.
pub(crate) fn merge(base: &mut Value, addition: &Value) {
    match (base, addition) {
        (base @ Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(name, value)| merge(&mut base[name], value))
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more.clone()),
        (base, _) => *base = addition.clone(),
    }
}
