//! One pool, and what its attempts are started with.

use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use stoker_common::config::{Config, Pool};
use stoker_common::protocol::{Terms, setting};
use stoker_common::{AttemptId, Job, PoolName, Resources};
use stoker_planner::{Fault, FaultKind};

use super::{Endpoints, folders};

#[derive(Clone)]
pub(crate) struct PoolContext {
    pub(super) config: Arc<Config>,
    pub(crate) name: PoolName,
    pub(crate) settings: Pool,
    /// Tells this dispatcher's work from any other's.
    pub(super) instance: String,
    pub(super) endpoints: Endpoints,
}

/// An attempt that is to be started.
pub(super) struct Launch {
    pub(super) attempt: AttemptId,
    pub(super) job: Box<Job>,
    pub(super) terms: Terms,
    /// One for each rank.
    pub(super) tokens: Vec<SecretString>,
}

impl Launch {
    pub(super) fn resources(&self) -> Resources {
        self.job.attempts.last().map(|attempt| attempt.resources).unwrap_or_default()
    }

    pub(super) fn node(&self) -> Option<&String> {
        self.job.attempts.last()?.node.as_ref()
    }

    pub(super) fn image(&self, pool: &Pool) -> Result<String, Fault> {
        let none = "the job has no image; it was submitted when its pool used none";
        let image = self.job.environment_image_in(pool).cloned().or_else(|| self.job.base_image());
        image.ok_or_else(|| FaultKind::Refused.because(none))
    }
}

impl PoolContext {
    /// One for each pool.
    pub(crate) fn all(config: &Arc<Config>, instance: &str, endpoints: &Endpoints) -> Vec<Self> {
        let pool = |(name, settings): (&PoolName, &Pool)| Self {
            config: config.clone(),
            name: name.clone(),
            settings: settings.clone(),
            instance: instance.to_owned(),
            endpoints: endpoints.clone(),
        };
        config.pools.iter().map(pool).collect()
    }

    /// The path of one of its executor's settings.
    pub(crate) fn field(&self, name: &str) -> String {
        format!("pools.{}.{}.{name}", self.name, self.settings.executor)
    }

    /// What every worker is told, less where to keep its files.
    pub(super) fn variables(&self, launch: &Launch, rank: u32) -> Vec<(&'static str, String)> {
        let attempt = (setting::ATTEMPT, launch.attempt.at(rank).to_string());
        let token = (setting::TOKEN, launch.tokens[rank as usize].expose_secret().to_owned());
        self.endpoints.variables().chain([attempt, token]).collect()
    }

    /// The node's folders that a job's container is given, each as `FROM:TO` or `FROM:TO:ro`.
    pub(super) fn binds(&self, job: &Job) -> Result<Vec<String>, Fault> {
        let own = self.settings.shared_dir.iter().flat_map(|_| folders::of(&self.settings, job));
        let mut binds: Vec<_> = own.map(|path| format!("{path}:{path}")).collect();
        binds
            .extend(folders::shared_resumed(&self.settings, job).map(|it| format!("{it}:{it}:ro")));
        for name in &job.mounts {
            let mount = self.config.granted_mount(&job.project, name);
            let mount = mount.map_err(|invalid| FaultKind::Refused.because(invalid.to_string()))?;
            let (from, to) = (mount.on_host().display().to_string(), &mount.path);
            let is_plain = |c: char| c.is_alphanumeric() || "/._-".contains(c);
            if !from.starts_with('/') || !from.chars().chain(to.chars()).all(is_plain) {
                return Err(FaultKind::Refused.because(format!(
                    "mounts.{name}: {} needs absolute paths of letters, digits, `.`, `-` and `_`",
                    self.name
                )));
            }
            binds.push(format!("{from}:{to}{}", if mount.writable { "" } else { ":ro" }));
        }
        Ok(binds)
    }

    /// What Docker is told of a job. No word needs quoting.
    pub(super) fn docker_options(&self, launch: &Launch) -> Result<Vec<String>, Fault> {
        let shm = format!("--shm-size={}", self.settings.shm_for(launch.resources().memory).0);
        let volumes = self.binds(&launch.job)?.into_iter().map(|bind| format!("--volume={bind}"));
        Ok(["--rm".to_owned(), shm].into_iter().chain(volumes).collect())
    }
}

/// Words for a POSIX shell, each of which stays one word and means only itself.
pub(super) fn quoted<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    let words: Vec<_> = words.into_iter().collect();
    let line = shlex::Quoter::new().allow_nul(true).join(words.iter().map(T::as_ref));
    line.expect("only a NUL can be refused")
}

/// A line of shell for each.
pub(super) fn exports(variables: &[(&str, String)]) -> String {
    variables.iter().map(|(name, value)| format!("export {name}={}\n", quoted([value]))).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use stoker_common::document::read;
    use stoker_common::{JobId, JobSpec, Timestamp};
    use stoker_planner::{Action, Input, Planner, record, route};

    use super::*;

    /// The only pool of a config with those `fields`, and a job that it has been given.
    pub(in crate::executor) fn launch_in(fields: &str) -> (PoolContext, Launch) {
        let config = format!(
            "mounts: {{coco: {{path: /coco, local: /data/coco}}}}
projects: {{lab: {{mounts: [coco]}}}}
kinds: {{rl: {{pools: [far], image: 'r.pkg.dev/ml/train:1'}}}}
pools: {{far: {{shared_dir: /shared, {fields}}}}}"
        );
        let config = Arc::new(read::<Config>(config.as_bytes()).unwrap());
        let endpoints = Endpoints { url: "https://stoker".into(), ..Endpoints::default() };
        let pool = PoolContext::all(&config, "abc123", &endpoints).remove(0);
        let spec: JobSpec = read(b"{kind: rl, command: hunter2, mounts: coco}").unwrap();
        let (routed, now) = (route(&config, &spec).unwrap(), Timestamp::default());
        let mut job = record(JobId::from_bits(1), "lab".parse().unwrap(), &spec, routed, now);
        job.image_digest = Some(format!("sha256:{}", "00ff".repeat(16)));
        let seen = Input::PoolTrouble { pool: pool.name.clone(), message: None };
        let inputs = [seen, Input::Submit { number: 1, job: Box::new(job) }];
        let mut planner = Planner::new(config, Default::default(), now);
        let effect = planner.step(inputs, now).effects.remove(0);
        let Action::Start(job, terms) = effect.action else { panic!("{effect:?}") };
        (pool, Launch { attempt: effect.attempt, job, terms, tokens: vec!["the-token".into()] })
    }

    #[test]
    fn quoted_words_reach_a_program_as_they_were() {
        let words = ["", "a b", "it's", "$(reboot) `id` $HOME", "*", "two\nlines", "~", "\\", "#"];
        let script = format!("printf '[%s]' {}", quoted(words));
        let said = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        assert_eq!(String::from_utf8(said).unwrap(), words.map(|it| format!("[{it}]")).concat());
    }
}
