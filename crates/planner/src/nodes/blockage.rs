//! Why a pool cannot get nodes.

use stoker_common::api::PausedBy;
use stoker_common::{Cause, PoolName, Reason, Resources, Timestamp};

use crate::model::FaultKind;
use crate::nodes::PoolTable;

/// It displays as what has happened, which stays true in a job's record.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Blockage {
    /// With the rest of the sentence, which says how or why.
    #[error("{0} is paused{1}")]
    Paused(PoolName, String),
    #[error("{0} cannot get nodes: {1}")]
    Provider(PoolName, String),
    /// With the time until which nothing is asked for, unless that has passed.
    #[error("{pool} cannot get nodes: {}", cause.message)]
    Backoff { pool: PoolName, cause: Cause, until: Option<Timestamp> },
    #[error("the nodes of {0} have proved to leave jobs only {1}, so none is bought for this job")]
    TooSmall(PoolName, Resources),
}

impl Blockage {
    /// What has happened, and what will or should be done about it.
    pub(crate) fn cause(&self) -> Cause {
        let (reason, next) = match self {
            Self::Paused(pool, _) => {
                (Reason::PoolPaused, format!("`stoker pools resume {pool}` resumes it"))
            }
            Self::Provider(..) => return Reason::ProviderError.because(self.to_string()),
            Self::Backoff { cause, until: Some(until), .. } => {
                (cause.reason, format!("asking again at {until}"))
            }
            Self::Backoff { cause, .. } => (cause.reason, "asking for one at a time".to_owned()),
            Self::TooSmall(pool, _) => (
                Reason::NodesTooSmall,
                format!("ask for less, or mend the pool and run `stoker pools resume {pool}`"),
            ),
        };
        reason.because(format!("{self}; {next}"))
    }
}

impl PoolTable {
    /// What keeps a pool from getting nodes, other than its `max` or a passing fault.
    pub(crate) fn blockage(&self, name: &PoolName, now: Timestamp) -> Option<Blockage> {
        let is_backing_off = |it: &Blockage| matches!(it, Blockage::Backoff { until: Some(_), .. });
        self.pause(name).or(self.refusal(name)).or(self.backoff(name, now).filter(is_backing_off))
    }

    pub(crate) fn pause(&self, name: &PoolName) -> Option<Blockage> {
        let record = self.record(name);
        let last = record.failures.last().map_or("", |it| &it.message);
        let how = match (record.paused?, record.strikes) {
            (PausedBy::Operator, _) if record.is_draining => " and drained".to_owned(),
            (PausedBy::Operator, _) => String::new(),
            (_, 1) => format!(", because a new node {last}"),
            (_, count) => format!(", because {count} new nodes in a row failed (the last {last})"),
        };
        Some(Blockage::Paused(name.clone(), how))
    }

    /// Any fault of the provider's, even one that will pass.
    pub(crate) fn fault(&self, name: &PoolName) -> Option<Blockage> {
        Some(Blockage::Provider(name.clone(), self.provider(name).trouble()?.message.clone()))
    }

    pub(crate) fn refusal(&self, name: &PoolName) -> Option<Blockage> {
        self.provider(name).trouble().filter(|it| it.kind != FaultKind::Transient)?;
        self.fault(name)
    }

    pub(crate) fn backoff(&self, name: &PoolName, now: Timestamp) -> Option<Blockage> {
        let backoff = self.record(name).recent_backoff(now)?;
        let until = Some(backoff.until).filter(|&until| until > now);
        Some(Blockage::Backoff { pool: name.clone(), cause: backoff.cause.clone(), until })
    }
}
