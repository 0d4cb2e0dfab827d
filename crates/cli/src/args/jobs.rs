//! How jobs are given on the command line.

use std::path::PathBuf;

use clap::Args;
use stoker_common::{Bytes, Cpus, Duration, Gate, GpuMemory, Gpus, MountName, Priority, Ranking};

use super::label;

/// Jobs from files, from flags, or from files that flags override.
#[derive(Args)]
pub(crate) struct Jobs {
    /// Job files, as YAML or JSON; `-` is standard input
    #[arg(value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// The command to run
    #[arg(last = true)]
    pub(crate) command: Vec<String>,
    #[command(flatten)]
    pub(crate) fields: Fields,
}

#[derive(Args)]
pub(crate) struct Fields {
    /// The model being trained, such as ppo; it decides the kind
    #[arg(long, help_heading = FIELDS)]
    pub(crate) model: Option<String>,
    /// The kind of job, such as rl, supervised or cpu
    #[arg(long, help_heading = FIELDS)]
    pub(crate) kind: Option<String>,
    /// A name for people
    #[arg(long, help_heading = FIELDS)]
    pub(crate) name: Option<String>,
    /// A pool to use instead of the kind's
    #[arg(long, help_heading = FIELDS)]
    pub(crate) pool: Option<String>,
    /// An image to use instead of the kind's
    #[arg(long, help_heading = FIELDS)]
    pub(crate) image: Option<String>,
    /// Whole GPUs, or a part of one such as 0.25
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) gpus: Option<Gpus>,
    /// Run the command on this many nodes together, each with --gpus, --cpus and --memory
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) nodes: Option<u32>,
    /// The size of card needed, such as 24GB
    #[arg(long, help_heading = FIELDS, value_name = "SIZE")]
    pub(crate) gpu_memory: Option<GpuMemory>,
    /// CPU cores
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) cpus: Option<Cpus>,
    /// Host memory, such as 16Gi
    #[arg(long, help_heading = FIELDS, value_name = "SIZE")]
    pub(crate) memory: Option<Bytes>,
    /// A variable for the job; with no value, this shell's
    #[arg(short, long, help_heading = FIELDS, value_name = "NAME[=VALUE]")]
    pub(crate) env: Vec<String>,
    /// A label, for search
    #[arg(short, long, help_heading = FIELDS, value_name = "NAME=VALUE", value_parser = label)]
    pub(crate) label: Vec<(String, String)>,
    /// -1000 to 1000, or low, normal or high
    #[arg(long, help_heading = FIELDS, allow_negative_numbers = true)]
    pub(crate) priority: Option<Priority>,
    /// How long each attempt may run, such as 1h30m
    #[arg(long, help_heading = FIELDS, value_name = "TIME")]
    pub(crate) timeout: Option<Duration>,
    /// How long the job may wait for a node
    #[arg(long, help_heading = FIELDS, value_name = "TIME")]
    pub(crate) queue_timeout: Option<Duration>,
    /// How often the job's own failures are retried
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) retries: Option<u32>,
    /// Submitting the same key again returns the first job
    #[arg(long, help_heading = FIELDS)]
    pub(crate) key: Option<String>,
    /// An earlier job or sweep that must succeed first, and whose outputs this starts with
    #[arg(long, help_heading = FIELDS, value_name = "ID", value_delimiter = ',')]
    pub(crate) needs: Vec<String>,
    /// A folder to send and to run in
    #[arg(short, long, help_heading = FIELDS, value_name = "DIR")]
    pub(crate) workdir: Option<String>,
    /// Files to bring back; quote the glob
    #[arg(long, help_heading = FIELDS, value_name = "GLOB")]
    pub(crate) outputs: Vec<String>,
    /// A requirements.txt, pyproject.toml or pylock.toml in the workdir, or one package
    #[arg(long, help_heading = FIELDS, value_name = "FILE|PACKAGE", allow_hyphen_values = true)]
    pub(crate) packages: Vec<String>,
    /// A command to run first
    #[arg(long, help_heading = FIELDS, value_name = "COMMAND")]
    pub(crate) setup: Option<String>,
    /// A secret that the project has been given; with --local and no config, this shell's variable
    #[arg(long, alias = "secrets", help_heading = FIELDS, value_name = "NAME")]
    pub(crate) secret: Vec<String>,
    /// A volume that the project is allowed
    #[arg(long, alias = "mounts", help_heading = FIELDS, value_name = "NAME")]
    pub(crate) mount: Vec<MountName>,
    /// How long the job may be silent and idle
    #[arg(long, help_heading = FIELDS, value_name = "TIME")]
    pub(crate) stall_timeout: Option<Duration>,
    /// If the job fails, keep its place open this long for `exec` and `cp`, at its own cost
    #[arg(long, help_heading = FIELDS, value_name = "TIME")]
    pub(crate) keep_on_failure: Option<Duration>,
    /// A condition on a metric, such as 'reward >= 195' or 'mean(reward, 20) >= baseline'
    #[arg(long, alias = "gates", help_heading = FIELDS, value_name = "CONDITION", value_parser = Gate::list)]
    pub(crate) gate: Vec<std::vec::Vec<Gate>>,
    /// The branch whose runs are the baseline [default: GitLab's default branch, or main]
    #[arg(long, help_heading = FIELDS, value_name = "BRANCH")]
    pub(crate) baseline: Option<String>,
    /// Where the job writes TensorBoard or CSV files, if not in its own folder
    #[arg(long, help_heading = FIELDS, value_name = "PATH")]
    pub(crate) metrics: Option<String>,
    /// A newer submission in the group cancels the older ones
    #[arg(long, help_heading = FIELDS)]
    pub(crate) group: Option<String>,
    /// Run once for each value, and each combination if this is repeated; also NAME=1..3, and for a
    /// search NAME=uniform(0.1,0.3) or NAME=log_uniform(1e-5,1e-2). A comma inside brackets belongs to
    /// its value
    #[arg(long, help_heading = FIELDS, value_name = "NAME=A,B", value_parser = label)]
    pub(crate) matrix: Vec<(String, String)>,
    /// Run each setting this many times, with SEED from 1, and judge it by the mean
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) seeds: Option<u32>,
    /// Search: draw this many settings from the matrix
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) trials: Option<u32>,
    /// Stop the trials that fall behind the others in --rank
    #[arg(long, help_heading = FIELDS, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) stop_early: Option<bool>,
    /// The most jobs of the sweep that run at once
    #[arg(long, help_heading = FIELDS, value_name = "N")]
    pub(crate) parallel: Option<u32>,
    /// What orders the sweep's results, such as 'max mean(reward, 20)' or 'min val_loss'
    #[arg(long, help_heading = FIELDS, value_name = "RANKING")]
    pub(crate) rank: Option<Ranking>,
}

const FIELDS: &str = "Job fields, which override a file's or an earlier job's";
