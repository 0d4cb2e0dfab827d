//! Several dispatchers, one of which leads.
//!
//! One stream is both the record and the election. Every message is appended on the condition that
//! it follows the last one that its writer knows of. So a leader's commits, its heartbeats and a
//! standby's claim all race for the same place, and whoever wins it has read all that came before.
//! A leader that has lost it once can append nothing more.
//!
//! [`Follower`] and [`Writer`] are that protocol, with no clock, and the simulation runs them as
//! they are. [`Standby`] and [`Leadership`] add the waiting, and [`Fence`] holds back the effects of
//! a leader that may have been replaced.
//!
//! It uses the store, storage and NATS. The engine calls it, and is never called by it.

mod entry;
mod fence;
mod follower;
pub(crate) mod jetstream;
mod leadership;
mod snapshots;
mod standby;
mod writer;

use std::time::Duration;

#[cfg(test)]
pub(crate) use entry::Base;
pub(crate) use entry::{Leader, Message};
pub(crate) use fence::Fence;
#[cfg(test)]
pub(crate) use follower::{Follower, SyncState};
pub(crate) use leadership::Leadership;
pub(crate) use snapshots::Snapshots;
pub(crate) use standby::Standby;
#[cfg(test)]
pub(crate) use writer::Writer;

use crate::store;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a leader may act after it began to send a message that was stored.
pub(crate) const LEASE: Duration = Duration::from_secs(4);
/// How long a standby must have seen no new message before it claims the lead. What it has over
/// [`LEASE`] allows for clocks that run at different speeds.
pub(crate) const TAKEOVER: Duration = Duration::from_secs(6);

/// Messages numbered from 1, in the order that they were stored.
pub(crate) trait Stream {
    /// The most of a commit that goes in one message.
    fn part_size(&self) -> usize;

    /// The number of the last message that there has been.
    async fn last(&self) -> Result<u64, Failure>;

    async fn get(&self, sequence: u64) -> Result<Option<Message>, Failure>;

    /// Returns `false`, having stored nothing, unless the last message is the one numbered `after`
    /// and no other is on its way in. After a failure the message may be there or not, or may yet arrive.
    async fn append(&self, after: u64, message: Message) -> Result<bool, Failure>;
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// It is worth trying again.
    #[error("{0}")]
    Passing(String),
    #[error("another dispatcher leads")]
    Deposed,
    #[error("the stream of commits was written with another key; give every dispatcher the same")]
    WrongKey,
    #[error("the stream of commits has a later release's messages; run that release")]
    Newer,
    #[error(
        "this data folder and the stream STOKER_COMMITS have different histories, and both are left \
         as they are; to go by the stream, move the folder's `store` away, and to go by the folder, \
         stop every dispatcher and delete the stream"
    )]
    Unrelated,
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Failure {
    pub(crate) fn passing(error: impl std::fmt::Display) -> Self {
        Self::Passing(error.to_string())
    }
}
