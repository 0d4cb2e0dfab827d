//! Renews the lease, and carries the job's progress with each renewal.

use std::sync::mpsc::Sender;
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use stoker_common::Progress;

use crate::client::{Backoff, Client, Failure};
use crate::lock;
use crate::supervisor::Event;

/// The longest time between renewals, and so before a worker learns that it has been replaced.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The shortest time between renewals, however fast the job reports.
const PACE: Duration = Duration::from_millis(200);

/// All that the job has reported.
#[derive(Default)]
pub(crate) struct Latest {
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Latest {
    /// Returns whether the report was within the limits on metrics.
    pub(crate) fn absorb(&self, report: Progress) -> bool {
        let complete = lock(&self.progress).absorb(report);
        self.changed.notify_one();
        complete
    }

    pub(crate) fn get(&self) -> Progress {
        lock(&self.progress).clone()
    }

    fn wait_for_other_than(&self, sent: &Progress, patience: Duration) -> Progress {
        let waiting = self
            .changed
            .wait_timeout_while(lock(&self.progress), patience, |progress| progress == sent);
        waiting.unwrap_or_else(PoisonError::into_inner).0.clone()
    }
}

/// Runs until the attempt is over. The supervisor, not this thread, decides that a lease has
/// lapsed, so a call that hangs cannot keep a job alive.
pub(crate) fn keep(client: &Client, lease: Duration, latest: &Latest, events: &Sender<Event>) {
    let interval = HEARTBEAT.min(lease / 5);
    let (mut sent, mut patience, mut backoff) = (Progress::default(), interval, Backoff::default());
    loop {
        let progress = latest.wait_for_other_than(&sent, patience);
        let asked = Instant::now();
        match client.renew(progress.clone(), lease / 3) {
            Ok(reply) => {
                let _ = events.send(Event::Renewed { until: asked + lease, stop: reply.stop });
                (sent, patience, backoff) =
                    (progress, interval.saturating_sub(PACE), Backoff::default());
                sleep(PACE);
            }
            Err(Failure::Gone) => return drop(events.send(Event::Dismissed)),
            Err(failure) => {
                patience = Duration::ZERO;
                sleep(backoff.after(&failure).min(interval));
            }
        }
    }
}
