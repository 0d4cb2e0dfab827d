//! The command line.

mod doctor;
mod jobs;
mod simulate;
mod tokens;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use stoker_common::api::DIMENSIONS;
use stoker_common::{Day, Duration, GpuMemory, JobId, KindName, PoolName, Project, Ranking, State};

pub(crate) use doctor::Doctor;
pub(crate) use jobs::{Fields, Jobs};
pub(crate) use simulate::Simulate;
pub(crate) use tokens::TokenAction;

pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:7117";

/// Runs GPU training jobs on the right pool with the right image.
#[derive(Parser)]
#[command(name = "stoker", version, max_term_width = 100)]
#[command(after_help = "Try it with no server:\n  stoker run --local --model ppo -- python3 \
                        train.py\n\nThe dispatcher's token is read from STOKER_TOKEN.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options for every command")]
pub(crate) struct Global {
    /// How to print results; json is one object per line, csv is for `cost` and `metrics`, and markdown for `compare`
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Text, value_name = "FORMAT")]
    pub(crate) output: Format,
    /// The project to submit to or to list
    #[arg(long, global = true, env = "STOKER_PROJECT")]
    pub(crate) project: Option<Project>,
    /// The dispatcher, or several with commas between [default: the one that uses the data folder]
    #[arg(long, global = true, env = "STOKER_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    /// The authority that signed the dispatcher's certificate, as PEM [default: the system's]
    #[arg(long, global = true, env = "STOKER_CA_FILE", value_name = "FILE")]
    pub(crate) ca_file: Option<String>,
    /// Where `serve` keeps its state, and where clients find its token [default:
    /// ~/.local/share/stoker]
    #[arg(long, global = true, env = "STOKER_DATA_DIR", value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
    Csv,
    Markdown,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Submit jobs and follow them to their end; Ctrl-C cancels them
    Run(Run),
    /// Submit jobs and print their ids
    Submit {
        #[command(flatten)]
        jobs: Jobs,
        /// Say when each would start and what it would cost, and submit nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List unfinished jobs and the latest finished ones
    Ps(Filter),
    /// Show a job, or a sweep's results
    Show {
        id: JobId,
        /// Order a sweep by this, such as 'min val_loss'
        #[arg(long, value_name = "RANKING")]
        rank: Option<Ranking>,
    },
    /// Set two jobs or sweeps side by side, or one beside its baseline
    Compare {
        /// The one to compare against, or alone, the one to set beside its baseline
        #[arg(value_name = "A")]
        first: JobId,
        /// The one that is called better or worse than A
        #[arg(value_name = "B")]
        second: Option<JobId>,
    },
    /// Show how a job's metrics have moved
    Metrics {
        id: JobId,
        /// This attempt's [default: the latest that has any]
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
    },
    /// Download a job's outputs, and print their paths
    Outputs {
        id: JobId,
        /// Where to put them [default: stoker-outputs/ID]
        #[arg(long, value_name = "DIR")]
        to: Option<PathBuf>,
        /// This attempt's [default: the latest that has any]
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
    },
    /// Print a job's output
    Logs {
        id: JobId,
        /// Keep printing until the job has ended
        #[arg(short, long)]
        follow: bool,
        /// Only this attempt's output
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
        /// Only this node's output, of a job with several, counting from 0
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
    },
    /// Run a command in a running job, and exit as it did; with no command, open a shell there
    Exec {
        id: JobId,
        /// On this node, of a job with several [default: the first that is still open]
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// The command to run
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Fetch a file or a folder from a running job
    Cp {
        /// The job, and a path from the folder that it runs in
        #[arg(value_name = "ID:PATH")]
        source: String,
        /// The copy's name, or a folder to put it in
        #[arg(default_value = ".")]
        to: PathBuf,
        /// From this node, of a job with several [default: the first that is still open]
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
    },
    /// Show where each Python process of a running job is
    Stack {
        id: JobId,
        /// Only on this node, of a job with several
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
    },
    /// Wait for jobs to end, and exit as they did
    Wait(Ids),
    /// Cancel jobs
    Cancel(Ids),
    /// Submit finished jobs again, with any changes, and print the new ids
    Retry(Box<Retry>),
    /// Say why a job went to its pool, why it waits or failed, when it will start, and how
    /// long it has been silent
    Explain { id: JobId },
    /// Show pools and their nodes, or pause, resume, drain or check one
    Pools {
        #[command(subcommand)]
        action: Option<PoolAction>,
    },
    /// Announce a job so that a node is warm when it comes, or list what is planned
    Warm(Warm),
    /// List the Python environments that have been built, or rebuild or remove one
    Packages {
        /// Those of `run --local`, in this user's cache
        #[arg(long, global = true)]
        local: bool,
        #[command(subcommand)]
        action: Option<PackageAction>,
    },
    /// Show what has been spent on training, overhead, boots, idle nodes and builds
    Cost(Billing),
    /// Replay jobs through the planner, and compare its wait and waste with an autoscaler's
    Simulate(Simulate),
    /// Check jobs or a config, print each job's route, and run nothing
    Validate {
        #[command(flatten)]
        jobs: Jobs,
        /// Route as `run --local` would, without asking a dispatcher
        #[arg(long)]
        local: bool,
        /// Check this config and route by it, without asking a dispatcher
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print the JSON Schema of a job or of the config
    Schema {
        #[arg(value_enum, default_value_t = SchemaOf::Job)]
        of: SchemaOf,
    },
    /// Print a read-only link to a job's web page, or to the pools and every job
    Link {
        id: Option<JobId>,
        /// Instead, end every link that has been made to that page
        #[arg(long)]
        revoke: bool,
    },
    /// Try all that a config depends on, and say how to fix what fails
    Doctor(Doctor),
    /// Run the dispatcher
    Serve(Serve),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Token(TokenAction),
    /// Have the dispatcher read its config again; if that is bad, it keeps the old one
    Reload,
    /// Save the running dispatcher's jobs, keys, nodes, tokens and accounts to a file
    Backup { file: PathBuf },
    /// Put a backup in a data folder that has no store, or with failover in an empty stream
    Restore {
        file: PathBuf,
        /// The dispatcher's config, for its encryption key and its failover
        #[arg(long, value_name = "FILE", env = "STOKER_CONFIG")]
        config: Option<PathBuf>,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) jobs: Jobs,
    /// Run on this machine, with no server; images are not used
    #[arg(long)]
    pub(crate) local: bool,
    /// With --local: route by this config
    #[arg(long, value_name = "FILE", requires = "local")]
    pub(crate) config: Option<PathBuf>,
    /// With --local: how many jobs each pool runs at once [default: the number of cores]
    #[arg(long, value_name = "N", requires = "local", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) slots: Option<u32>,
    /// Where to put the outputs; several jobs get a folder each in it [default: stoker-outputs/ID]
    #[arg(long, value_name = "DIR")]
    pub(crate) download: Option<PathBuf>,
    /// Leave the outputs with the dispatcher, for `stoker outputs`
    #[arg(long, conflicts_with_all = ["download", "local"])]
    pub(crate) no_download: bool,
    /// Write result.env, junit.xml and metrics.txt here, for a CI system
    #[arg(long, value_name = "DIR")]
    pub(crate) reports: Option<PathBuf>,
    /// Cancel the jobs if this command is not heard from for so long; 0s never does [default: 2m
    /// where CI is set, else 0s]
    #[arg(long, value_name = "TIME", conflicts_with = "local")]
    pub(crate) lease: Option<Duration>,
    /// As `submit --dry-run`
    #[arg(long, conflicts_with = "local")]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Billing {
    /// What gets lines of its own, separated by commas
    #[arg(long, value_delimiter = ',', default_values = DIMENSIONS, value_parser = DIMENSIONS)]
    pub(crate) by: Vec<String>,
    /// The first day, such as 2027-01-01 [default: the first of the month]
    #[arg(long, value_name = "DAY")]
    pub(crate) since: Option<Day>,
    /// The last day [default: today, in UTC]
    #[arg(long, value_name = "DAY")]
    pub(crate) until: Option<Day>,
}

#[derive(Subcommand)]
pub(crate) enum PackageAction {
    /// Resolve and build it again, and print the new id
    Rebuild { id: JobId },
    /// Remove it, so that the next job that needs it builds it
    Remove { id: JobId },
}

#[derive(Subcommand)]
pub(crate) enum PoolAction {
    /// Start no more jobs in a pool or on a node; a pool adds no nodes
    Pause(Target),
    /// Undo a pause or a drain, or lift a node's quarantine
    Resume(Target),
    /// Pause, and release each node as soon as its jobs have ended
    Drain(Target),
    /// Run the node check again, and wait for the results
    Check {
        /// A pool or a node [default: every pool that has a check]
        name: Option<String>,
        /// NAME is a node, although a pool has that name too
        #[arg(long, requires = "name")]
        node: bool,
    },
}

#[derive(Args)]
pub(crate) struct Target {
    /// A pool or a node
    pub(crate) name: String,
    /// NAME is a node, although a pool has that name too
    #[arg(long)]
    pub(crate) node: bool,
}

#[derive(Args)]
#[command(
    group = clap::ArgGroup::new("what")
        .args(["kind", "model", "pool", "list", "cancel"]).required(true).multiple(true),
    group = clap::ArgGroup::new("job")
        .args(["kind", "model", "pool", "image", "gpu_memory", "in", "for", "nodes", "key"])
        .multiple(true).conflicts_with_all(["list", "cancel", "config"]),
    override_usage = "stoker warm KIND [--in TIME] [--for TIME] [OPTIONS]\n       \
                      stoker warm --list [--config FILE]\n       stoker warm --cancel ID",
)]
pub(crate) struct Warm {
    /// The job's kind, such as rl
    pub(crate) kind: Option<String>,
    /// The job's model, instead of its kind
    #[arg(long)]
    pub(crate) model: Option<String>,
    /// The job's pool, if it is not the kind's
    #[arg(long)]
    pub(crate) pool: Option<String>,
    /// The job's image, if it is not the kind's
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// The size of card that the job needs, such as 48GB
    #[arg(long, value_name = "SIZE")]
    pub(crate) gpu_memory: Option<GpuMemory>,
    /// The job's Python packages, to build and pull ahead; as for `stoker run`
    #[arg(long, value_name = "FILE|PACKAGE", allow_hyphen_values = true)]
    pub(crate) packages: Vec<String>,
    /// The job's workdir [default: this folder, if --packages names a file]
    #[arg(short, long, value_name = "DIR")]
    pub(crate) workdir: Option<String>,
    /// A variable of the job's that steers the build; with no value, this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub(crate) env: Vec<String>,
    /// A secret of the job's that the build needs
    #[arg(long, value_name = "NAME")]
    pub(crate) secret: Vec<String>,
    /// How long until the job comes [default: 0s]
    #[arg(long = "in", id = "in", value_name = "TIME")]
    pub(crate) r#in: Option<Duration>,
    /// How long from then the nodes are kept [default: 15m]
    #[arg(long = "for", id = "for", value_name = "TIME")]
    pub(crate) r#for: Option<Duration>,
    /// How many nodes [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) nodes: Option<u32>,
    /// The announcement's id; it replaces an earlier one with the same key
    #[arg(long)]
    pub(crate) key: Option<String>,
    /// List announcements, and the next firings of windows and refreshes
    #[arg(long, conflicts_with = "cancel")]
    pub(crate) list: bool,
    /// With --list: read this config, without asking a dispatcher
    #[arg(long, value_name = "FILE", conflicts_with = "cancel")]
    pub(crate) config: Option<PathBuf>,
    /// Cancel an announcement
    #[arg(long, value_name = "ID")]
    pub(crate) cancel: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum SchemaOf {
    Job,
    Config,
}

#[derive(Args)]
pub(crate) struct Retry {
    #[command(flatten)]
    pub(crate) of: Ids,
    /// Start from a copy of the job's checkpoint
    #[arg(long)]
    pub(crate) resume: bool,
    /// Another command to run
    #[arg(last = true)]
    pub(crate) command: Vec<String>,
    #[command(flatten)]
    pub(crate) fields: Fields,
}

#[derive(Args)]
pub(crate) struct Ids {
    /// Jobs' or sweeps' ids
    #[arg(required = true, value_name = "ID")]
    pub(crate) ids: Vec<JobId>,
}

#[derive(Args, Clone)]
#[command(group = clap::ArgGroup::new("pools").args(["config", "local"]).required(true).multiple(true))]
pub(crate) struct Serve {
    /// The config
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Run every pool's jobs on this machine; images are not used
    #[arg(long)]
    pub(crate) local: bool,
    /// How many jobs each local pool runs at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) slots: Option<u32>,
    /// The address to serve HTTP on
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = address)]
    pub(crate) listen: SocketAddr,
    /// With failover: where the other dispatchers reach this one [default: --listen]
    #[arg(long, value_name = "ADDR", value_parser = peer_address)]
    pub(crate) advertise: Option<SocketAddr>,
    /// Take jobs from this NATS server, and send events to it
    #[arg(long, value_name = "URL")]
    pub(crate) nats: Option<String>,
    /// How to write the log
    #[arg(long, value_enum, env = "STOKER_LOG_FORMAT", default_value_t = LogFormat::Text, value_name = "FORMAT")]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found =
        std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|addresses| addresses.min());
    found.ok_or_else(|| {
        format!("write it like {DEFAULT_ADDRESS}, or 0.0.0.0:7117 for every interface")
    })
}

fn peer_address(text: &str) -> Result<SocketAddr, &'static str> {
    address(text).or(Err("write it like stoker-1:7117, with a host that can be looked up"))
}

#[derive(Args)]
pub(crate) struct Filter {
    /// Every job there is
    #[arg(short, long, conflicts_with = "limit")]
    pub(crate) all: bool,
    /// How many finished jobs to list
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    pub(crate) limit: usize,
    /// Only these states, separated by commas
    #[arg(long, value_delimiter = ',')]
    pub(crate) state: Vec<State>,
    /// Only this pool
    #[arg(long)]
    pub(crate) pool: Option<PoolName>,
    /// Only this kind
    #[arg(long)]
    pub(crate) kind: Option<KindName>,
    /// Only this sweep's jobs
    #[arg(long, value_name = "ID")]
    pub(crate) sweep: Option<JobId>,
    /// Only this group's jobs
    #[arg(long)]
    pub(crate) group: Option<String>,
    /// Only jobs with this label
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = label)]
    pub(crate) label: Vec<(String, String)>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as NAME=VALUE")
}

impl Global {
    /// CI sets a variable that has no value to the empty string.
    pub(crate) fn url(&self) -> Option<&String> {
        self.url.as_ref().filter(|url| !url.is_empty())
    }

    pub(crate) fn data_dir(&self) -> Option<PathBuf> {
        let usual = || Some(xdg_folder("XDG_DATA_HOME", ".local/share")?.join("stoker"));
        self.data_dir.clone().or_else(usual)
    }

    /// What the dispatcher has written to this file of the data folder.
    pub(crate) fn stored(&self, name: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.data_dir()?.join(name)).ok()?.trim().to_owned())
    }
}

/// Where `run --local` keeps Python environments.
pub(crate) fn packages_folder() -> Option<PathBuf> {
    std::path::absolute(xdg_folder("XDG_CACHE_HOME", ".cache")?.join("stoker")).ok()
}

pub(crate) fn xdg_folder(name: &str, in_home: &str) -> Option<PathBuf> {
    variable(name).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

/// An empty variable counts as unset, as it does when a CI template leaves one blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
