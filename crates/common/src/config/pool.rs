//! A pool's settings.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;

use super::{
    AzureBatch, ExecutorKind, Hook, Launcher, Provider, Pulls, Refresh, Slurm, Tpu, Volume, Window,
};
use crate::text::shown_as_serialized;
use crate::{Bytes, Cpus, Duration, GpuMemory, Gpus, Resources};

/// A group of like nodes.
#[serde_inline_default]
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// What runs the pool's jobs.
    ///
    /// `--local` makes every pool local, static and free.
    #[serde(default)]
    pub executor: ExecutorKind,
    /// The settings of `executor: slurm`.
    pub slurm: Option<Slurm>,
    /// The settings of `executor: azure_batch`.
    pub azure_batch: Option<AzureBatch>,
    /// The settings of `executor: tpu`.
    pub tpu: Option<Tpu>,
    /// On Slurm, Azure Batch and Cloud TPU, a folder that all the nodes have, for checkpoints and
    /// package caches.
    ///
    /// Slurm needs one, which its head node has too. For Azure Batch and Cloud TPU, mount it on the
    /// dispatcher at the same path, so that retention can remove old checkpoints.
    ///
    /// Python environments are kept there as on a `cache` volume, so it needs locks that work
    /// between nodes.
    pub shared_dir: Option<String>,
    /// The labels that the pool's nodes have.
    ///
    /// By default it is every node. A pool that scales needs one, with the labels that its nodes
    /// come up with.
    #[serde(default)]
    pub selector: BTreeMap<String, String>,
    /// One node, as it is sold.
    ///
    /// Routing and refusals go by this, and placement by the real nodes. If those prove too small
    /// for a job, it waits as `nodes_too_small`, and no other node is bought for it until this or
    /// `reserved` changes or the pool is resumed.
    pub node: NodeShape,
    /// How the nodes' cards are divided, for jobs that ask for part of one. A `local` pool needs none.
    ///
    /// Any other pool refuses a fraction until it has this. A fraction is rounded up to whole
    /// slices, and `stoker doctor` checks the nodes against it.
    pub gpu_sharing: Option<GpuSharing>,
    /// The nodes' processor, which `packages` are built for.
    #[serde(default)]
    pub arch: Arch,
    /// For a `local` pool: the machine's GPUs, if it has any.
    #[serde(skip)]
    pub machine_gpus: Option<u32>,
    /// What the system and its daemons take of each node.
    #[serde(default)]
    pub reserved: Reserved,
    /// The nodes that the provider keeps when there is no work.
    #[serde(default)]
    pub min: u32,
    /// The most nodes that the provider may have. In a static pool, the most that run jobs at once.
    ///
    /// A pool that scales must have it. It counts the nodes that are on their way in or out.
    pub max: Option<u32>,
    /// How many jobs a `local`, `slurm` or `tpu` pool has at once. For `local`, by default the
    /// number of CPU cores.
    pub slots: Option<u32>,
    /// What a node costs.
    pub price: Option<Price>,
    /// What adds and removes nodes.
    #[serde(default)]
    pub provider: Provider,
    /// Kubernetes tolerations for the pool's taints. `nvidia.com/gpu` is always tolerated.
    #[serde(default)]
    pub tolerations: Vec<serde_json::Map<String, serde_json::Value>>,
    /// A Kubernetes pod template to start from. The job's container is named `job`.
    ///
    /// A field that Stoker sets itself, or that Kubernetes 1.34 does not have, is refused. A
    /// sidecar goes under `initContainers`, with `restartPolicy: Always`, and its requests belong
    /// in `reserved`. Where NVIDIA's runtime is not the nodes' default, as on k3s, the `spec` needs
    /// `runtimeClassName: nvidia`.
    pub template: Option<serde_json::Map<String, serde_json::Value>>,
    /// The size of `/dev/shm`. By default half the job's memory, and never more than all of it.
    pub shm: Option<Bytes>,
    /// A volume that all the nodes can reach, on which each job's checkpoints outlast an attempt.
    ///
    /// It is any Kubernetes volume source, and must be `ReadWriteMany`. Give pools that jobs move
    /// between the same one. A job's folder there is `checkpoints/<project>/<id>`, and its pod sees
    /// no other. For an image that is not root, set `securityContext.fsGroup` in `template`.
    pub checkpoints: Option<Volume>,
    /// A volume on which each project's package cache outlasts an attempt.
    ///
    /// A pod sees only its own project's part. Python environments are unpacked here unless they
    /// are images. The four that a project has used last are kept, with any that jobs are running
    /// in, so the file system must have locks that work between nodes. Unpacking counts towards
    /// `start_timeout`. If the image's user cannot write here, each attempt unpacks a copy of its
    /// own.
    pub cache: Option<Volume>,
    /// Whether a job that has no room stops jobs of lower priority, which then run again.
    ///
    /// Priority then comes before projects' turns. A job stops others only if the pool can get no
    /// node for it and its kind no other pool, and never while its project's limits hold it back.
    /// It stops those of the lowest priority, then the fewest, then the youngest.
    ///
    /// A job that gives way has `grace` to write a checkpoint. It goes back to the queue with its
    /// age, and spends no retry. After giving way ten times, it is left to finish.
    #[serde(default)]
    pub preempt: bool,
    /// The time between SIGTERM and SIGKILL here. By default, `attempts.grace`.
    pub grace: Option<Duration>,
    /// How long an attempt may take to start, pulling its image included.
    #[serde_inline_default(Duration::minutes(15))]
    pub start_timeout: Duration,
    /// How long smaller jobs may pass one that does not fit, before a node is held for it.
    ///
    /// The room is held on the node that lacks least, against every job behind it.
    #[serde_inline_default(Duration::minutes(5))]
    pub hold_after: Duration,
    /// How many minutes of a node's price it is worth to spare one job a minute of waiting.
    ///
    /// It is from 0 to 1000.
    #[serde_inline_default(7.0)]
    pub wait_worth: f64,
    /// How long an idle node is kept, and then to the end of the time paid for. By default that is
    /// learned, and so are spare nodes.
    ///
    /// A pool that has it buys no spares, and waits for no job's end.
    pub idle_timeout: Option<Duration>,
    /// How long the provider may take to make a machine, and again how long that may take to show
    /// its GPUs. An order that brings no machine in time counts as a stock-out.
    #[serde_inline_default(Duration::minutes(15))]
    pub boot_timeout: Duration,
    /// How many new nodes may fail in a row before the pool stops adding more.
    ///
    /// It then buys none until it is resumed, or until a node that was already on its way comes up.
    #[serde_inline_default(3)]
    pub max_boot_failures: u32,
    /// The images to keep on every node. By default, those of the kinds that use the pool.
    ///
    /// A Kubernetes pool with a `min` or a `warm` window also keeps the last two Python
    /// environments that its jobs asked for, unless it lists its images here. `[]` keeps none.
    ///
    /// An image that the kubelet removes is pulled again, after 10 seconds and doubling up to 10
    /// minutes, but not under disk pressure. Pulls never keep an idle node. Their pods,
    /// `stoker-pull-…`, request nothing, see no GPU, and run only `stoker-worker --version`, so an
    /// image needs no shell.
    pub images: Option<Vec<String>>,
    /// How the nodes pull images.
    ///
    /// The GPU's driver is itself an image. With `serial`, Stoker lets that go first, and until the
    /// node is ready pulls only what its job and its check need, or with no job the pool's first
    /// image. `parallel` is better, because the job's image then starts the moment that the node
    /// joins. It takes kubelets with `serializeImagePulls: false`.
    #[serde(default)]
    pub pulls: Pulls,
    /// When to have nodes ready.
    #[serde(default, deserialize_with = "crate::text::or_empty")]
    pub warm: Vec<Window>,
    /// When to look the pool's tags up again.
    #[serde(default, deserialize_with = "crate::text::or_empty")]
    pub refresh: Vec<Refresh>,
    /// Runs as soon as a node has joined.
    pub on_node_start: Option<Hook>,
    /// Runs once on each of a node's GPUs, when they have appeared.
    ///
    /// It runs on all the GPUs that no other pod holds, at once. An image such as
    /// `nvcr.io/nvidia/k8s/cuda-sample:vectoradd-cuda12.5.0-ubuntu22.04` will do.
    pub check: Option<Hook>,
    /// Runs last, before a node takes jobs.
    pub on_node_ready: Option<Hook>,
}

impl Pool {
    /// Whether its jobs run in their image.
    pub fn uses_images(&self) -> bool {
        self.executor != ExecutorKind::Local
            && self.slurm.as_ref().is_none_or(|slurm| slurm.launcher != Launcher::None)
    }

    /// Whether a Python environment that is in a registry reaches its jobs as an image. Slurm's
    /// launchers convert an image whole, and each TPU is new, so there the layers would save nothing.
    pub fn pulls_environments(&self) -> bool {
        matches!(self.executor, ExecutorKind::Kubernetes | ExecutorKind::AzureBatch)
    }

    /// Whether nodes that wait for work are given the environments of its latest jobs.
    pub fn keeps_environments(&self) -> bool {
        let has_waiting_nodes = self.min > 0 || !self.warm.is_empty();
        has_waiting_nodes && self.images.is_none() && self.executor.runs_tasks()
    }

    /// What a Python environment depends on here, besides the job's image. Pools that give the same
    /// can use one another's.
    pub fn platform(&self) -> String {
        match self.executor {
            ExecutorKind::Local => "local".to_owned(),
            _ if self.uses_images() => self.arch.to_string(),
            _ => format!("{} {}", self.arch, self.shared_dir.as_deref().unwrap_or_default()),
        }
    }

    /// The size of `/dev/shm` for a job that has that much `memory`.
    pub fn shm_for(&self, memory: Bytes) -> Bytes {
        self.shm.unwrap_or(Bytes(memory.0 / 2)).min(memory)
    }

    /// Whether a mount is its `volume` here, rather than a folder of the machine's.
    pub fn mounts_volumes(&self) -> bool {
        self.executor == ExecutorKind::Kubernetes
    }

    /// Whether Stoker can have images put on its nodes before a job needs them.
    pub fn pulls_ahead(&self) -> bool {
        self.uses_images() && (self.executor.runs_tasks() || self.executor.wakes())
    }

    /// The hooks and the check that the pool has, by field name, in the order that they run.
    pub fn hooks(&self) -> impl Iterator<Item = (&'static str, &Hook)> {
        let hooks = [
            ("on_node_start", &self.on_node_start),
            ("check", &self.check),
            ("on_node_ready", &self.on_node_ready),
        ];
        hooks.into_iter().filter_map(|(field, hook)| Some((field, hook.as_ref()?)))
    }

    /// `selector`, as Kubernetes writes one: `a=b,c=d`.
    pub fn labels(&self) -> String {
        let pairs = self.selector.iter().map(|(name, value)| format!("{name}={value}"));
        pairs.collect::<Vec<_>>().join(",")
    }

    /// What one node can give to jobs: its shape less what is reserved.
    pub fn usable(&self) -> Resources {
        let NodeShape { gpus, cpus, memory, .. } = self.node;
        let reserved = Resources {
            gpus: Gpus(0),
            cpus: self.reserved.cpus.unwrap_or(Cpus((cpus.0 / 10).min(1000))),
            memory: self.reserved.memory.unwrap_or(Bytes(memory.0 / 10).whole_mebibytes()),
        };
        Resources { gpus: Gpus::whole(gpus), cpus, memory } - reserved
    }

    /// How many of its executor's units one card is.
    pub fn slices(&self) -> u32 {
        self.gpu_sharing.map_or(1, |it| it.slices)
    }

    /// Whether its cards are split by MIG.
    pub fn has_mig(&self) -> bool {
        self.gpu_sharing.is_some_and(|it| it.mig)
    }

    /// What a job that asks for `gpus` is given here, which is whole slices.
    pub fn granted(&self, gpus: Gpus) -> Gpus {
        self.gpu_sharing.map_or(gpus, |it| Gpus::of_slices(gpus.slices(it.slices), it.slices))
    }
}

/// How a pool's cards are divided.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GpuSharing {
    /// Each card's time-slicing replicas, MIG instances or Slurm shards.
    ///
    /// Time-slicing takes NVIDIA's device plugin with that many `replicas`, and with
    /// `renameByDefault` and `failRequestsGreaterThanOne` off. It allows up to 30 slices, and only
    /// nodes with one GPU, because a pod cannot choose which card its slices are on. A job does not
    /// share with pods that are not Stoker's.
    ///
    /// Slurm allows up to 1,000 shards. Its GPUs need a `Type` or `Cores` in `gres.conf`. Without
    /// one Stoker refuses to share them, because Slurm 22.05 gives a card whose shards are in use
    /// to a whole-GPU job. Slurm picks the card, so only one project at a time runs fractions in a
    /// pool.
    pub slices: u32,
    /// Whether they are MIG instances, of which a job can use only one.
    ///
    /// Each card needs up to seven equal instances, under the `single` strategy. A node then serves
    /// one project at a time.
    #[serde(default)]
    pub mig: bool,
}

impl GpuSharing {
    /// With more slices than this, thousandths of a card would not count them exactly.
    pub const MOST_COUNTED: u32 = 30;
}

/// A kind of processor, as images name it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Arch {
    /// x86-64.
    #[default]
    Amd64,
    /// 64-bit Arm, such as Graviton and Grace.
    Arm64,
}

impl Arch {
    /// The one that this program runs on.
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };
}

shown_as_serialized!(Arch);

/// One node, as it is sold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeShape {
    /// Whole GPUs.
    #[serde(default)]
    pub gpus: u32,
    /// Each card's nominal size.
    pub gpu_memory: Option<GpuMemory>,
    /// The major version of NVIDIA's driver, such as 580. By default, what jobs have lately found.
    ///
    /// A job whose packages need a later driver fails as `driver_mismatch` before it is given a
    /// node. CUDA 13 needs 580, and CUDA 12 needs 525. That does not apply in an image that has
    /// NVIDIA's `cuda-compat` for that version, or if some framework in the environment would work.
    ///
    /// Without this field, Stoker goes by the driver that a job of the same project, repository and
    /// kind of ref last found in the pool, for a week or until the pool is resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<u32>,
    /// CPU cores.
    pub cpus: Cpus,
    /// Host memory.
    pub memory: Bytes,
}

/// What the system and its daemons take of each node.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reserved {
    /// By default a tenth of the node's, up to one core.
    pub cpus: Option<Cpus>,
    /// By default a tenth of the node's.
    pub memory: Option<Bytes>,
}

/// What a node costs.
#[serde_inline_default]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// For one node for one hour.
    pub hourly: f64,
    /// The unit that a node's time is billed in.
    #[serde_inline_default(Duration::minutes(1))]
    pub increment: Duration,
    /// The least time that a node is billed for.
    ///
    /// Scaleway's docs disagree on whether its GPUs have a 60-minute minimum. Check an invoice, and
    /// set `1h` if they do, so that Stoker uses the hour that it has paid for.
    #[serde_inline_default(Duration::minutes(1))]
    pub minimum: Duration,
}
