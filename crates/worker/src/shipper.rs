//! Sends the spool to the dispatcher, from whichever offset the dispatcher asks for.

use std::thread::sleep;
use std::time::Duration;

use stoker_common::protocol::{LogChunk, LogReceipt, MAX_LOG_CHUNK};

use crate::client::{Backoff, Client, Failure};
use crate::spool::Spool;
use crate::warn;

/// How long small writes are gathered for.
const GATHER: Duration = Duration::from_millis(50);
/// How often a quiet job asks whether its tail is stored. That also finds a restarted dispatcher.
const CHECK: Duration = Duration::from_secs(2);
/// A finished job's result is worth more than the end of a log that storage keeps refusing.
const STORAGE_TRIES: u32 = 30;

/// Returns `true` when the spool is closed and all of it is stored, or `false` when that can never
/// be.
pub(crate) fn ship(client: &Client, spool: &Spool) -> bool {
    let (mut receipt, mut backoff, mut refusals) = (LogReceipt::default(), Backoff::default(), 0);
    let mut chunk = Vec::new();
    // The first call carries nothing if an earlier worker has trimmed the spool, and learns the
    // offset.
    let mut is_first = true;
    loop {
        let extent = spool.wait_past(receipt.received, CHECK);
        if receipt.stored >= extent.written {
            if extent.closed {
                return true;
            }
            continue;
        }
        if let Err(error) = spool.read(receipt.received, extent.written, &mut chunk) {
            if !is_first {
                spool.set_bounded(false);
                warn(format_args!("cannot read the log back from disk: {error}"));
                return false;
            }
            chunk.clear();
        }
        let offset = receipt.received;
        let is_behind = offset + (chunk.len() as u64) < extent.written;
        let (last, more) = (extent.closed && !is_behind, is_behind && !extent.is_held);
        match client.log(LogChunk { offset, last, more }, &chunk) {
            Ok(reply) => {
                (receipt, backoff, refusals, is_first) = (reply, Backoff::default(), 0, false);
                spool.trim(receipt.stored);
                if receipt.received >= extent.written {
                    spool.wait_past(receipt.received + MAX_LOG_CHUNK as u64, GATHER);
                }
            }
            Err(Failure::Gone) => return false,
            Err(failure) => {
                refusals += u32::from(extent.closed && matches!(failure, Failure::Storage(_)));
                if refusals == STORAGE_TRIES {
                    warn("giving up on the end of the log");
                    return false;
                }
                sleep(backoff.after(&failure));
            }
        }
    }
}
