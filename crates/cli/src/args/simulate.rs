//! `simulate`'s options.

use std::path::PathBuf;

use clap::Args;
use stoker_common::{Duration, KindName};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("jobs").args(["trace", "history"]).required(true))]
pub(crate) struct Simulate {
    /// A CSV file with the columns submit_s and duration_s, and any of gpus, user, name and kind
    pub(crate) trace: Option<PathBuf>,
    /// Replay the dispatcher's own finished jobs instead
    #[arg(long)]
    pub(crate) history: bool,
    /// Use this config's pools [default: one unlimited pool of 1-GPU nodes, at 1 an hour]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The kind of a trace's jobs that name none [default: the config's first that has GPUs]
    #[arg(long, requires = "config", conflicts_with = "history")]
    pub(crate) kind: Option<KindName>,
    /// From asking for a node until it joins
    #[arg(long, value_name = "TIME", default_value = "65s")]
    pub(crate) boot: Duration,
    /// From then until it shows its GPUs
    #[arg(long, value_name = "TIME", default_value = "120s")]
    pub(crate) driver: Duration,
    /// To pull an image
    #[arg(long, value_name = "TIME", default_value = "100s")]
    pub(crate) pull: Duration,
    /// Give every pool this `max`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) max: Option<u32>,
    /// Bill every node for at least this long
    #[arg(long, value_name = "TIME")]
    pub(crate) minimum: Option<Duration>,
    /// Give every pool this `wait_worth`
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) wait_worth: Option<f64>,
    /// Draw wait against waste in this SVG file
    #[arg(long, value_name = "FILE")]
    pub(crate) chart: Option<PathBuf>,
}
