//! Ctrl-C, and the SIGTERM that a CI runner or a service manager sends.

use std::io;

use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its creation on, these signals no longer end the process.
pub(crate) struct Interrupts(Vec<Signal>);

impl Interrupts {
    /// SIGHUP is left alone, so that a dropped SSH connection cancels no job in a cluster.
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self(vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    /// Catches SIGHUP too, unless `nohup` has set it to be ignored.
    pub(crate) fn and_hangup(mut self) -> io::Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        if ignored.is_some_and(|mask| mask & 1 == 0) {
            self.0.push(signal(SignalKind::hangup())?);
        }
        Ok(self)
    }

    pub(crate) async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
