//! Runs `git` on a repository that is not trusted: with no config but Stoker's, no hooks, no
//! protocol but HTTP, and the job's token only in its environment.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Stdio;

use stoker_common::document::{Invalid, ensure};
use tokio::process::Command;

use crate::words::last_words;

/// What git needs of the dispatcher's environment to reach a server.
const INHERITED: [&str; 11] = [
    "PATH",
    "GIT_SSL_CAINFO",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "GIT_EXEC_PATH",
];
const SETTINGS: [&str; 10] = [
    "protocol.allow=never",
    "protocol.http.allow=always",
    "protocol.https.allow=always",
    "core.hooksPath=/dev/null",
    "fetch.recurseSubmodules=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=120",
    "init.defaultBranch=main",
];
/// It is left in each repository too, so that the job's own `git fetch` works.
const HELPER: &str = r#"!f() { echo username=gitlab-ci-token; echo "password=$CI_JOB_TOKEN"; }; f"#;

pub(super) async fn check() -> Result<(), Invalid> {
    let version = Command::new("git").arg("--version").stdout(Stdio::null()).status().await;
    let fix = "needs `git` on the dispatcher's PATH, to check jobs' commits out; install it";
    ensure(version.is_ok_and(|status| status.success()), "gitlab.runners", fix)
}

#[derive(Clone)]
pub(super) struct Repository<'a> {
    pub(super) folder: PathBuf,
    /// GitLab as the dispatcher reaches it, and as jobs do. Only it is shown the token.
    pub(super) server: (&'a str, &'a str),
    pub(super) token: &'a str,
}

impl Repository<'_> {
    /// Makes an empty repository that `sha` can be fetched into from `url`.
    pub(super) async fn create(&self, url: &str, sha: &str) -> Result<(), String> {
        let format =
            if sha.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" };
        self.git(["init", "--quiet", "--template=", format]).await?;
        self.git(["remote", "add", "--", "origin", url]).await.map(drop)
    }

    /// Points the repository at the address that jobs know GitLab by.
    pub(super) async fn hand_over(&self, url: &str) -> Result<(), String> {
        let (own, external) = self.server;
        let Some(path) = url.strip_prefix(&format!("{own}/")) else { return Ok(()) };
        self.git(["config", "remote.origin.url", &format!("{external}/{path}")]).await?;
        self.git(["config", &format!("credential.{external}.helper"), HELPER]).await.map(drop)
    }

    /// Gives its standard output, or its last words.
    pub(super) async fn git(
        &self,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String, String> {
        let helper = format!("credential.{}.helper={HELPER}", self.server.0);
        let mut command = Command::new("git");
        command
            .args(SETTINGS.into_iter().chain([helper.as_str()]).flat_map(|setting| ["-c", setting]))
            .args(arguments)
            .current_dir(&self.folder)
            .env_clear()
            .envs(INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_DIR", ".git")])
            .env("CI_JOB_TOKEN", self.token);
        let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = running.await.map_err(|error| format!("cannot run git: {error}"))?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            false => Err(last_words(&String::from_utf8_lossy(&output.stderr))),
        }
    }
}
