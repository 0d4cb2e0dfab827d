//! Renews the lease, and carries the job's progress with each renewal.

use std::sync::mpsc::Sender;
use std::thread::sleep;
use std::time::{Duration, Instant};

use stoker_common::protocol::Renewal;

use crate::client::{Backoff, Client, Failure};
use crate::inspect::Inspector;
use crate::latest::Latest;
use crate::spool::Spool;
use crate::supervisor::Event;

/// The longest time between renewals, and so before a worker learns that it has been replaced.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The shortest time between renewals, however fast the job reports.
const PACE: Duration = Duration::from_millis(200);

/// Runs until the attempt is over. The supervisor, not this thread, decides that a lease has
/// lapsed, so a call that hangs cannot keep a job alive.
pub(crate) fn keep(
    client: &Client,
    lease: Duration,
    latest: &Latest,
    spool: &Spool,
    inspector: &Inspector,
    events: &Sender<Event>,
) {
    let interval = HEARTBEAT.min(lease / 5);
    let (mut sent, mut timeout, mut backoff) = (0, interval, Backoff::default());
    loop {
        let version = latest.wait_past(sent, timeout);
        let asked = Instant::now();
        match client.renew(&Renewal { log_bytes: spool.length(), ..latest.renewal() }, lease / 3) {
            Ok(reply) => {
                if reply.has_visitor {
                    inspector.listen();
                }
                let _ = events.send(Event::Renewed { until: asked + lease, reply });
                (sent, timeout, backoff) =
                    (version, interval.saturating_sub(PACE), Backoff::default());
                sleep(PACE);
            }
            Err(Failure::Gone) => return drop(events.send(Event::Dismissed)),
            Err(failure) => {
                timeout = Duration::ZERO;
                sleep(backoff.after(&failure).min(interval));
            }
        }
    }
}
