//! Ctrl-C, and the SIGTERM that a CI runner or a service manager sends.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its creation on, these signals no longer end the process.
pub(crate) struct Interrupts([Signal; 2]);

impl Interrupts {
    /// SIGHUP is left alone, so that `nohup` works.
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
