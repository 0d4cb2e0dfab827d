//! The operator's `stoker.yaml`.

mod access;
mod check;
mod check_executor;
mod check_scaling;
mod executor;
mod gitlab;
mod nats;
mod pool;
mod project;
mod provider;
mod secrets;
mod storage;
mod warming;

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_inline_default::serde_inline_default;

pub use access::{ApiLimits, Tls};
pub use executor::{AzureBatch, Entra, ExecutorKind, Launcher, Slurm, Ssh, Tpu};
pub use gitlab::{Expected, Gitlab, Rule, Runner, Webhook};
pub use nats::{Failover, Nats, NatsTls};
pub use pool::{Arch, GpuSharing, NodeShape, Pool, Price, Reserved};
pub use project::{Mount, Notify, NotifyFormat, ProjectSettings, Volume};
pub use provider::{Provider, ProviderKind};
pub use storage::{Bucket, Retention, Storage, WebIdentity};
pub use warming::{Hook, Pulls, Refresh, Registry, Window};

use crate::document::{self, Document, Invalid};
use crate::inspect::Tool;
use crate::{Duration, KindName, Limits, MountName, Packages, PoolName, Project};

/// Stoker's config. Every field has a default.
///
/// A secret is given as `{file: PATH}` or `{env: NAME}`. Paths are relative to the dispatcher's
/// working folder. The name of a project, a pool or a kind is up to 63 of `a-z`, `0-9`, `-` and
/// `_`.
///
/// `stoker reload` takes up any change but one to `encryption_key`, `failover`, `storage.path` or
/// `storage.s3`, to whether there is `tls`, or with failover to `nats`. Those need a restart.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Stoker config")]
pub struct Config {
    /// Where clients reach the dispatcher.
    pub public_url: Option<String>,
    /// Where workers reach the dispatcher, if not at `public_url`. They try several in turn, with
    /// commas between.
    ///
    /// With neither, it is a `--listen` address that is neither loopback nor a wildcard. A config
    /// with a pool on Azure Batch or Cloud TPU is refused unless it is HTTPS, because those workers
    /// call from another network.
    pub worker_url: Option<String>,
    /// Serves HTTPS rather than HTTP.
    pub tls: Option<Tls>,
    /// How much may be asked of the dispatcher.
    #[serde(default, deserialize_with = "crate::text::or_empty")]
    pub limits: ApiLimits,
    /// How long a link to the web page works. By default 7 days; null makes and takes none.
    ///
    /// A shorter time ends the links that have longer than that to go.
    #[serde_inline_default(Some(Duration::minutes(7 * 24 * 60)))]
    pub link_lifetime: Option<Duration>,
    /// The commands that may look inside running jobs. By default all three; `[]` turns them off.
    ///
    /// Without `exec` or `cp`, a job that has `keep_on_failure` is refused.
    #[serde_inline_default(vec![Tool::Exec, Tool::Cp, Tool::Stack])]
    pub inspect: Vec<Tool>,
    /// A token that opens `/metrics` and nothing else, for Prometheus.
    ///
    /// It is read anew for each scrape. An admin's token works too, as does a `read_only` one with
    /// no project.
    pub metrics_token: Option<SecretSource>,
    /// The currency that prices are in.
    #[serde_inline_default("EUR".into())]
    pub currency: String,
    /// The projects that may submit jobs. Without this block, any may.
    pub projects: Option<BTreeMap<Project, Option<ProjectSettings>>>,
    /// Routing. By default `rl`, `supervised` and `cpu`, as far as their pools exist.
    ///
    /// This block replaces the default whole. A model belongs to one kind. The default images,
    /// `train-cuda:12` and `train-cudnn:12`, are only names, so for a cluster give your own.
    #[serde(default)]
    pub kinds: BTreeMap<KindName, Kind>,
    /// Where jobs run. By default `ci-rl`, `ci-training` and `ci-compile-cpu`.
    ///
    /// This block replaces the default whole. Queued jobs whose pool has left the config wait for
    /// it to come back. The dispatcher refuses to start without a pool that has a running job, or a
    /// node that it bought.
    #[serde(default)]
    pub pools: BTreeMap<PoolName, Pool>,
    /// Volumes, such as data sets, that projects can be allowed.
    #[serde(default, deserialize_with = "crate::text::or_empty")]
    pub mounts: BTreeMap<MountName, Mount>,
    /// Where logs, workdirs and outputs are kept, and for how long.
    #[serde(default, deserialize_with = "crate::text::or_empty")]
    pub storage: Storage,
    /// What is known about images, by their exact reference.
    #[serde(default)]
    pub images: BTreeMap<String, Image>,
    /// How to look tags up, by the registry's host as images name it.
    ///
    /// Docker Hub is `docker.io`. These logins are the dispatcher's, so nodes still need
    /// `imagePullSecrets` in the pool's `template`. A password is read at each look-up, so one that
    /// expires, as ECR's does, can be kept fresh in a file.
    ///
    /// If a registry fails, denies access or takes over 5 seconds, a job runs the digest that its
    /// tag last had, or else the tag, and says so in `image_warning`. If it denies the configured
    /// login for a tag that has never been seen, the job is refused.
    #[serde(default)]
    pub registries: BTreeMap<String, Registry>,
    /// Leases and retries.
    #[serde(default)]
    pub attempts: Attempts,
    /// The cluster that `kubernetes` pools are in.
    #[serde(default)]
    pub kubernetes: Kubernetes,
    /// How `local` pools run jobs.
    #[serde(default)]
    pub local: Local,
    /// The NATS server to take jobs from and send events to.
    pub nats: Option<Nats>,
    /// Commits to NATS first, so that another dispatcher can take over.
    #[serde(default, deserialize_with = "given")]
    pub failover: Option<Failover>,
    /// The GitLab to take jobs from.
    pub gitlab: Option<Gitlab>,
    /// 64 hex digits that encrypt commands and `env` at rest. By default, a file in the data
    /// folder.
    ///
    /// A key in the data folder protects nothing from someone who has all of that. So in production
    /// set this before the first start, or move the file and name it here.
    pub encryption_key: Option<SecretSource>,
    /// The file that it was read from.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

/// A block that is there and empty turns its feature on.
fn given<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    crate::text::or_empty(deserializer).map(Some)
}

impl Default for Config {
    fn default() -> Self {
        document::glean(include_bytes!("defaults.yaml")).expect("the built-in config is valid")
    }
}

impl Document for Config {
    const NOUN: &'static str = "config";
    const HINTS: &'static [(&'static str, &'static str)] = &[
        ("nats", "write it like `nats: {url: nats://nats.example.com:4222}`"),
        ("projects", "write it like `projects: {vision: {}, speech: {}}`"),
        ("node", "a pool has `node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}`"),
        ("price", "a pool has `price: {hourly: 0.79}`"),
        ("provider", "a pool has `provider: {type: static}`"),
        ("warm", "a pool has `warm: [{cron: \"30 8 * * 1-5\", for: 9h}]`"),
        ("for", "a warm window has a length, like `for: 9h`"),
        ("check", "a pool has `check: {image: IMAGE}`"),
        ("on_node_start", "a pool has `on_node_start: {image: IMAGE, command: [PROGRAM, ARG]}`"),
        ("on_node_ready", "a pool has `on_node_ready: {image: IMAGE, command: [PROGRAM, ARG]}`"),
        ("secrets", "a project has `secrets: {WANDB_API_KEY: {file: PATH}}`, under `projects`"),
        ("mounts", "write it like `mounts: {coco: {path: /data/coco}}`"),
        ("retention", "`storage` has `retention: {logs: 90d, outputs: 30d, workdirs: 7d}`"),
        ("gitlab", "write it like `gitlab: {url: URL, runners: {rl: {token: {file: PATH}}}}`"),
        ("runners", "`gitlab` has `runners: {rl: {token: {file: PATH}}}`, by kind"),
        ("rules", "`gitlab` has `rules: [{path: group/project, project: vision}]`"),
        ("failover", "write it like `failover: {}`, beside `nats`"),
        (
            "tls",
            "write it like `tls: {certificate: PATH, key: PATH}`, or in `nats` `tls: {ca: PATH}`",
        ),
        ("slurm", "a pool has `slurm: {partition: gpu, launcher: pyxis}`"),
        ("launcher", "`slurm` has `launcher: pyxis`, `apptainer` or `none`"),
        ("ssh", "`slurm` has `ssh: {host: USER@HOST, key: PATH, known_hosts: PATH}`"),
        ("azure_batch", "a pool has `azure_batch: {url: URL, key: {file: PATH}}`"),
        ("tpu", "a pool has `tpu:`, with `project`, `zones`, `accelerator_type` and more"),
        ("zones", "`tpu` has `zones: [europe-west4-a, us-east5-*]`"),
        ("fallback", "a kind has `fallback: true`"),
    ];

    fn finish(mut self) -> Result<Self, Invalid> {
        let defaults = Self::default();
        if self.pools.is_empty() {
            self.pools = defaults.pools;
        }
        if self.kinds.is_empty() {
            self.kinds = defaults.kinds;
            self.kinds.retain(|_, kind| {
                kind.pools.retain(|pool| self.pools.contains_key(pool));
                !kind.pools.is_empty()
            });
        }
        for model in self.kinds.values_mut().flat_map(|kind| &mut kind.models) {
            *model = model.trim().to_lowercase();
        }
        for pool in self.pools.values_mut().filter(|it| it.executor == ExecutorKind::AzureBatch) {
            if pool.provider.r#type == ProviderKind::Static {
                pool.provider.r#type = ProviderKind::AzureBatch;
            }
        }
        check::check(&self)?;
        Ok(self)
    }
}

impl Config {
    /// Where workers reach the dispatcher, in the order that they try.
    pub fn worker_urls(&self) -> impl Iterator<Item = &str> {
        let urls = self.worker_url.as_ref().or(self.public_url.as_ref());
        urls.into_iter().flat_map(|it| it.split(',')).map(|it| it.trim().trim_end_matches('/'))
    }

    /// Refuses a URL that workers would call in the clear from another network.
    pub fn check_worker_url(&self, url: &str) -> Result<(), Invalid> {
        let afar = self.pools.iter().find(|(_, it)| it.executor.calls_from_afar());
        let Some((name, _)) = afar else { return Ok(()) };
        let fix = format!(
            "the workers of pool `{name}` call from another network, and {url} would send their \
             secrets in the clear; set `tls`, or give the `https://` address of a proxy"
        );
        document::ensure(!url.starts_with("http:"), "worker_url", fix)
    }

    /// The pools whose jobs `executor` runs.
    pub fn pools_on(&self, executor: ExecutorKind) -> impl Iterator<Item = (&PoolName, &Pool)> {
        self.pools.iter().filter(move |(_, pool)| pool.executor == executor)
    }

    /// The images to keep on a pool's nodes, those of the kinds that prefer the pool first.
    pub fn images_of(&self, name: &PoolName) -> Vec<&str> {
        let Some(pool) = self.pools.get(name).filter(|pool| pool.pulls_ahead()) else {
            return Vec::new();
        };
        if let Some(images) = &pool.images {
            return images.iter().map(String::as_str).collect();
        }
        let mut ranked: Vec<_> = (self.kinds.values())
            .filter_map(|kind| {
                Some((kind.pools.iter().position(|pool| pool == name)?, kind.image.as_deref()?))
            })
            .collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, image)| image).collect()
    }

    /// What the operator has set for a project, if anything.
    pub fn project(&self, project: &Project) -> Option<&ProjectSettings> {
        self.projects.as_ref()?.get(project)?.as_ref()
    }

    /// Whether a project's jobs may run in a pool.
    pub fn opens_pool(&self, project: &Project, pool: &PoolName) -> bool {
        self.project(project).and_then(|it| it.pools.as_ref()).is_none_or(|it| it.contains(pool))
    }

    /// A mount that a job was accepted with, unless the config has since taken it away.
    pub fn granted_mount(&self, project: &Project, name: &MountName) -> Result<&Mount, Invalid> {
        let is_granted = self.project(project).is_some_and(|it| it.mounts.contains(name));
        self.mounts.get(name).filter(|_| is_granted).ok_or_else(|| {
            Invalid::new(format!("projects.{project}.mounts"), format!("no longer has `{name}`"))
        })
    }

    /// Refuses a project that the `projects` block leaves out.
    pub fn admit_project(&self, project: &Project) -> Result<(), Invalid> {
        let listed = self.projects.as_ref().is_none_or(|projects| projects.contains_key(project));
        document::ensure(
            listed,
            "project",
            format!(
                "`{project}` is not a project here; pass --project with one that is under `projects`"
            ),
        )
    }
}

/// A class of jobs that share pools and an image.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    /// The models that mean this kind.
    #[serde(default)]
    pub models: Vec<String>,
    /// In order of preference. A job goes to the first whose nodes are large enough.
    pub pools: Vec<PoolName>,
    /// Whether a job may go to another of those pools while its own cannot get nodes.
    ///
    /// A job moves while its pool is out of stock, refused by its provider, too small or paused,
    /// and keeps its image. A pool that is merely full sends no job to a dearer one.
    #[serde(default)]
    pub fallback: bool,
    /// Whether a job that runs out of GPU memory is tried once more, in the next of those pools
    /// that has larger cards.
    ///
    /// That costs none of its `retries`. A job that names its `pool` stays there.
    #[serde(default)]
    pub retry_cuda_oom: bool,
    /// The image for jobs that name none.
    pub image: Option<String>,
    /// The Python packages for jobs that name none.
    pub packages: Option<Packages>,
}

/// What is known about an image.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// The path of `stoker-worker` in the image. Its pods then start without an init container.
    pub worker: String,
}

/// Leases and retries.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Attempts {
    /// How long a job keeps running while its worker cannot reach the dispatcher.
    ///
    /// It is also the longest that a silent node delays a retry.
    pub lease: Duration,
    /// How long a node that Stoker bought may be silent, with its workers, before it is replaced.
    ///
    /// It is at least `20s`. The cluster must also have shown the node as not ready for half of
    /// that time.
    pub node_timeout: Duration,
    /// The time between SIGTERM and SIGKILL when a job is stopped.
    ///
    /// SIGTERM goes first to the job's shells and to the programs that they run. Their own
    /// children, such as loader workers, and what reads their output, such as `tee`, get it only
    /// once the program has exited. So a trainer can save a checkpoint first. Whatever is left when
    /// a command exits is stopped in the same way.
    pub grace: Duration,
    /// How often a job is retried for failures that are not its own.
    pub infrastructure_retries: u32,
    /// How long a job that names no `stall_timeout` may be silent and idle.
    pub stall_timeout: Duration,
    /// The same, until a job has reported progress or used a GPU. By default, three times its own.
    pub startup_timeout: Option<Duration>,
    /// How long storing an attempt's outputs may take.
    ///
    /// Only time in which the upload gets no further and the dispatcher is up counts, unless the
    /// job has been told to stop.
    pub output_timeout: Duration,
}

impl Default for Attempts {
    fn default() -> Self {
        Self {
            lease: Duration::minutes(15),
            node_timeout: Duration::minutes(2),
            grace: Duration::seconds(30),
            infrastructure_retries: 3,
            stall_timeout: Limits::usual_stall_timeout(),
            startup_timeout: None,
            output_timeout: Duration::minutes(15),
        }
    }
}

/// The cluster that `kubernetes` pools are in.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// Where job pods are made. By default, the namespace of the credentials.
    pub namespace: Option<String>,
    /// A kubeconfig file. By default `KUBECONFIG`, `~/.kube/config`, then the pod's service
    /// account.
    pub kubeconfig: Option<PathBuf>,
    /// A context in the kubeconfig. By default, its current one.
    pub context: Option<String>,
    /// An image with `/stoker-worker` in it, which an init container copies into each pod.
    pub worker_image: Option<String>,
    /// The labels of the pods that install the GPU driver. By default those of NVIDIA's operator,
    /// if the cluster runs it. `{}` means that there are none.
    pub driver_pods: Option<BTreeMap<String, String>>,
    /// Turn this on if the namespace denies traffic between pods. Each pod of a job with `nodes`
    /// then gets a NetworkPolicy that lets its other ranks in.
    #[serde(default)]
    pub network_policies: bool,
}

/// How `local` pools run jobs.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Local {
    /// More of the dispatcher's variables for jobs to inherit. A name may end in `*`.
    #[serde(default)]
    pub pass_env: Vec<String>,
    /// More folders for isolated jobs to read, such as tools that are not on `PATH`.
    #[serde(default)]
    pub readable: Vec<PathBuf>,
    /// Jobs are not isolated, so every project can read the admin token and the others' files.
    #[serde(default)]
    pub trust_projects: bool,
}

/// Where a secret is kept.
#[derive(Clone, Debug, PartialEq, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum SecretSource {
    /// In this file.
    File(PathBuf),
    /// In this environment variable.
    Env(String),
}

impl<'de> Deserialize<'de> for SecretSource {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Read as an enum, a secret pasted here would be quoted back as an unknown variant.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Either {
            file: Option<PathBuf>,
            env: Option<String>,
        }

        match Either::deserialize(deserializer) {
            Ok(Either { file: Some(path), env: None }) => Ok(Self::File(path)),
            Ok(Either { file: None, env: Some(name) }) => Ok(Self::Env(name)),
            _ => Err(serde::de::Error::custom(
                "say where the secret is kept, as `{file: PATH}` or `{env: NAME}`",
            )),
        }
    }
}
