//! What runs a pool's jobs, what each can do, and the settings of those outside Kubernetes.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;

use super::SecretSource;
use crate::text::shown_as_serialized;

/// What runs a pool's jobs.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ExecutorKind {
    /// One pod per attempt.
    #[default]
    Kubernetes,
    /// Child processes of the dispatcher. Images are not used.
    Local,
    /// One Slurm job per attempt.
    Slurm,
    /// One container task per attempt, on a node of its own.
    AzureBatch,
    /// One Cloud TPU VM per attempt.
    Tpu,
}

impl ExecutorKind {
    /// Whether it shows Stoker real machines, whose time can be billed. Only `slots` bounds the
    /// others.
    pub fn shows_nodes(self) -> bool {
        matches!(self, Self::Kubernetes | Self::AzureBatch)
    }

    /// Whether it finds each attempt a machine itself, which costs nothing until it has.
    pub fn places(self) -> bool {
        matches!(self, Self::Slurm | Self::Tpu)
    }

    /// Whether an attempt has a whole node, however little it asks for.
    pub fn gives_whole_nodes(self) -> bool {
        matches!(self, Self::AzureBatch | Self::Tpu)
    }

    /// Whether its workers are in a cloud's network, and not the dispatcher's.
    pub fn calls_from_afar(self) -> bool {
        matches!(self, Self::AzureBatch | Self::Tpu)
    }

    /// Whether it can run a pull, a hook or a check on a given node.
    pub fn runs_tasks(self) -> bool {
        self == Self::Kubernetes
    }

    /// Whether it has nodes of its own that it can be asked to wake.
    pub fn wakes(self) -> bool {
        self == Self::Slurm
    }

    /// Whether it can tell what stopped a worker.
    pub fn knows_evictions(self) -> bool {
        self != Self::Local
    }
}

shown_as_serialized!(ExecutorKind);

/// A partition of a Slurm cluster.
///
/// A job's `--time` is its `timeout`, `keep_on_failure`, `start_timeout`, grace and time to store
/// outputs, and 5 minutes. By default that is 21 minutes more than its `timeout`, or 36 with
/// outputs.
///
/// Stoker polls `squeue`, from twice a second while things change to every 30 seconds when idle. It
/// never uses `sacct`, because a worker also leaves its result in `shared_dir`.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Slurm {
    /// The partition to submit to.
    ///
    /// A job fails within 30 seconds as `configuration` if it asks for more than any node there
    /// has, or than a limit on each job allows. If this lists several, Slurm reports on only one of
    /// them, so such a job stays pending until its `queue_timeout`.
    pub partition: String,
    /// What runs a job in its image.
    ///
    /// Under Pyxis, a job that has GPUs gets the driver's `compute`, `utility`, `video` and
    /// `graphics` libraries, whatever its image asks for.
    pub launcher: Launcher,
    /// How to reach the head node. By default, the dispatcher is on it.
    ///
    /// The dispatcher's own SSH config applies, so `ControlMaster` there saves a login for each
    /// poll.
    pub ssh: Option<Ssh>,
    /// What to ask GPUs by, such as `gpu:l4`.
    #[serde_inline_default("gpu".into())]
    pub gres: String,
    /// Where `stoker-worker` is on the nodes.
    #[serde_inline_default("/usr/local/bin/stoker-worker".into())]
    pub worker: String,
    /// A folder on each node for workdirs.
    #[serde_inline_default("/tmp".into())]
    pub scratch: String,
    /// More arguments for `sbatch`, such as `--account=ml`. They override Stoker's own.
    #[serde(default)]
    pub options: Vec<String>,
    /// More of the nodes' folders for isolated jobs to read, such as the cluster's software.
    #[serde(default)]
    pub readable: Vec<PathBuf>,
    /// Jobs are not isolated, so every project can do whatever their one Unix user can.
    #[serde(default)]
    pub trust_projects: bool,
}

/// What runs a Slurm job in its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Launcher {
    /// NVIDIA's plugin for `srun`, with Enroot.
    Pyxis,
    /// `apptainer exec`.
    Apptainer,
    /// Nothing: the job runs on the node itself, and its image is not used.
    None,
}

/// How to sign in to a head node.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ssh {
    /// As `USER@HOST`, or a name from the dispatcher's own SSH config.
    pub host: String,
    /// By default 22.
    pub port: Option<u16>,
    /// A file with a private key that has no passphrase.
    pub key: Option<PathBuf>,
    /// A file that has the head node's key. An unknown key is never accepted.
    pub known_hosts: Option<PathBuf>,
}

/// A pool of an Azure Batch account, all of which is Stoker's.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AzureBatch {
    /// The account's address, such as `https://ACCOUNT.westeurope.batch.azure.com`.
    pub url: String,
    /// The account's name. By default, the first part of the address.
    pub account: Option<String>,
    /// The Batch pool's id. By default, this pool's name.
    pub pool: Option<String>,
    /// The account's shared key.
    pub key: Option<SecretSource>,
    /// An application to sign in as, instead.
    pub entra: Option<Entra>,
    /// The most nodes that are dedicated. Any more are Spot. By default, there is no limit.
    ///
    /// All are priced at the pool's `price`.
    pub max_dedicated: Option<u32>,
}

/// An application in Microsoft Entra ID.
///
/// It needs the role Azure Batch Data Contributor.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Entra {
    /// The directory's id.
    pub tenant_id: String,
    /// The application's id.
    pub client_id: String,
    /// Its secret.
    pub client_secret: Option<SecretSource>,
    /// A token that it trusts, instead, as with workload identity. It is read anew each time.
    pub federated_token: Option<SecretSource>,
    /// By default `https://login.microsoftonline.com`.
    pub url: Option<String>,
}

/// The Cloud TPU VMs that a pool makes.
///
/// VMs have the labels `stoker-instance`, `stoker-pool` and `stoker-attempt`, and one that has no
/// live attempt is deleted. Every zone of the project is searched for those at the start, and each
/// hour. A job pays the pool's `price` from when its VM is ready.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tpu {
    /// The Google Cloud project's id.
    pub project: String,
    /// The zones to try, in order. One may end in `*`.
    ///
    /// A zone that has no capacity or quota, is down, or takes longer than `boot_timeout` is passed
    /// over. If all are, the job waits as `out_of_stock`, and they are tried again after 30
    /// seconds, doubling up to 5 minutes.
    pub zones: Vec<String>,
    /// A type that is one host, such as `v6e-4`.
    ///
    /// That is `v2-8`, `v3-8`, `v4-8`, `v5p-8`, or `v5litepod-` or `v6e-` with 1, 4 or 8. Stoker
    /// uses version 2 of the Cloud TPU API, through which Google does not serve TPU7x or later
    /// types.
    pub accelerator_type: String,
    /// The VM's software, such as `v2-alpha-tpuv6e`.
    pub runtime_version: String,
    /// A service account's key, as JSON.
    ///
    /// That account is TPU Admin, and may act as the VMs' own.
    pub key: SecretSource,
    /// An image with `/stoker-worker` in it, which is copied into each job's container.
    pub worker_image: String,
    /// Whether the VMs are Spot.
    #[serde(default)]
    pub spot: bool,
    /// The address of the service account that the VMs run as. Jobs can do whatever it can.
    pub service_account: String,
    /// The VPC network. By default, `default`.
    pub network: Option<String>,
    /// Its subnetwork.
    pub subnetwork: Option<String>,
    /// Whether the VMs get public addresses. Without them, their subnetwork needs Private Google
    /// Access.
    ///
    /// They then also need Cloud NAT or a private route to the dispatcher, and to any registry that
    /// is not Google's.
    #[serde(default)]
    pub external_ips: bool,
    /// Shell to run as root on each VM first, such as to mount a bucket.
    ///
    /// Jobs can read it, so put no secret in it. If it fails, the attempt's message has the end of
    /// its output.
    pub bootstrap: Option<String>,
    /// The API's address. By default `https://tpu.googleapis.com`.
    pub url: Option<String>,
}
