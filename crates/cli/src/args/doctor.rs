//! The options of `doctor`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use stoker_common::PoolName;

#[derive(Args)]
#[command(group = ArgGroup::new("subject").args(["config", "local", "job"]).required(true).multiple(true))]
pub(crate) struct Doctor {
    /// The dispatcher's config
    #[arg(long, value_name = "FILE", env = "STOKER_CONFIG")]
    pub(crate) config: Option<PathBuf>,
    /// As `serve --local` would use it, or with no config its defaults
    #[arg(long)]
    pub(crate) local: bool,
    /// Run a small job through each pool of the running dispatcher, which may buy a node for it
    ///
    /// It needs only STOKER_URL and a token. A pool with no free node buys one, and is billed for
    /// its boot, or for `price.minimum` if that is longer. The job has the lowest priority, and is
    /// cancelled at its first setback.
    ///
    /// Its steps are `node`, which allows 30 minutes, and then `pull`, `start`, `gpu`, `log`,
    /// `output` and `release`. A node that was bought for it is drained at once, which takes an
    /// admin's token. A node stays if it was there before, if other jobs use or await it, or if
    /// `min` or a window keeps it. Slurm, Cloud TPU and an autoscaler remove their own. Ctrl-C
    /// cancels the jobs and drains those nodes, and if `doctor` is killed, its jobs end a minute
    /// later.
    #[arg(long)]
    pub(crate) job: bool,
    /// Run that job only in this pool; may be repeated
    #[arg(long, requires = "job")]
    pub(crate) pool: Vec<PoolName>,
}
