//! What the planner stores about each pool: pauses, backoffs, and what its nodes have taught it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stoker_common::api::{NodeFailure, PausedBy};
use stoker_common::config::Pool;
use stoker_common::{Cause, Duration, JobId, PoolName, Project, Resources, Timestamp};

use crate::model::history;
use crate::model::lessons::Lessons;

const FIRST_BACKOFF: Duration = Duration::seconds(30);
const LONGEST_BACKOFF: Duration = Duration::minutes(10);
/// After this long without asking, a refusal says nothing about the next try.
const BACKOFF_MEMORY: Duration = Duration::minutes(60);
/// How early nodes are asked for until one has been timed.
const UNMEASURED_LEAD: Duration = Duration::minutes(10);
/// How long a release is allowed until one has been timed.
const UNMEASURED_RELEASE: Duration = Duration::seconds(30);
const UNMEASURED_BOOT: Duration = Duration::minutes(3);
const BOOT_RANGE: (Duration, Duration) = (Duration::seconds(30), Duration::minutes(20));
const TIMES_KEPT: usize = 10;
const FAILURES_KEPT: usize = 5;

/// One pool's history. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolRecord {
    pub(crate) paused: Option<PausedBy>,
    /// Whether a machine that still turns up is to go at once.
    pub(crate) is_draining: bool,
    /// Nodes from before this say nothing about the size of the next.
    pub(crate) resumed_at: Option<Timestamp>,
    /// How many new nodes in a row have failed.
    pub(crate) strikes: u32,
    /// How many nodes have been quarantined for a job that found no GPU, since one last found its own.
    pub(crate) gpu_strikes: u32,
    pub(crate) failures: Vec<NodeFailure>,
    #[serde(rename = "setback")]
    pub(crate) backoff: Option<ScaleUpBackoff>,
    pub(crate) shortfall: Option<Shortfall>,
    /// How long the last few nodes took from being asked for to being warm.
    boots: Vec<Duration>,
    /// How long the last few idle nodes took from being given up to leaving the provider's list.
    releases: Vec<Duration>,
    pub(crate) announcements: Vec<Announcement>,
    /// By machine, or by name for a node that the pool did not buy.
    pub(crate) meters: BTreeMap<String, Meter>,
    pub(crate) lessons: Lessons,
    /// The images of the last few Python environments that its jobs had, the latest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) environments: Vec<String>,
    /// The driver that each scope's jobs last found, and when. A job can forge its word, so that
    /// counts only for the jobs that it shares environments with.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) drivers: BTreeMap<String, (u32, Timestamp)>,
}

/// The provider's last refusal to add nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScaleUpBackoff {
    pub(crate) cause: Cause,
    pub(crate) at: Timestamp,
    /// Nothing is asked for before this.
    pub(crate) until: Timestamp,
    backoffs: u32,
}

/// The pool's nodes have proved smaller than the config said.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shortfall {
    declared: Resources,
    found: Resources,
}

/// One node's time. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Meter {
    /// When billing began, for a node that Stoker saw being made.
    pub(crate) billed_from: Option<Timestamp>,
    pub(crate) booked_until: Timestamp,
    pub(crate) is_booting: bool,
}

/// Word that a job is coming. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    /// Unique in its project.
    pub id: String,
    /// The project whose job it is.
    pub project: Project,
    /// The pool that the job will go to.
    pub pool: PoolName,
    /// The job's image, where the pool uses images.
    pub image: Option<String>,
    /// The job that is building the job's packages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builder: Option<JobId>,
    /// The image that has those packages, once there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// Every pool that the job could fall back to, or from.
    pub(crate) fallbacks: Vec<PoolName>,
    pub(crate) nodes: u32,
    pub(crate) made_at: Timestamp,
    /// When its nodes were asked for. They are kept from then on, even if they come up early.
    pub(crate) booted_at: Option<Timestamp>,
    pub(crate) opens_at: Timestamp,
    pub(crate) closes_at: Timestamp,
}

impl Announcement {
    /// Keeps it from moving to any pool but these.
    pub fn confine(&mut self, pools: &[PoolName]) {
        self.fallbacks.retain(|pool| pools.contains(pool));
    }
}

impl PoolRecord {
    /// The backoff, while it is recent enough to go by. Nodes are then asked for one at a time.
    pub(crate) fn recent_backoff(&self, now: Timestamp) -> Option<&ScaleUpBackoff> {
        self.backoff.as_ref().filter(|it| now < it.until + BACKOFF_MEMORY)
    }

    /// `may_try_fewer` is for a refusal of several nodes, which says nothing about one.
    pub(crate) fn back_off(&mut self, cause: Cause, may_try_fewer: bool, now: Timestamp) {
        let backoffs = self.recent_backoff(now).map_or(0, |it| it.backoffs);
        let (until, backoffs) = match may_try_fewer {
            true => (now, backoffs),
            false => (now + FIRST_BACKOFF.doubled(backoffs, LONGEST_BACKOFF), backoffs + 1),
        };
        self.backoff = Some(ScaleUpBackoff { cause, at: now, until, backoffs });
    }

    pub(crate) fn note_failure(&mut self, failure: NodeFailure) {
        push_keeping(&mut self.failures, failure, FAILURES_KEPT);
    }

    pub(crate) fn note_boot(&mut self, took: Duration) {
        push_keeping(&mut self.boots, took, TIMES_KEPT);
    }

    pub(crate) fn usual_boot(&self) -> Option<Duration> {
        history::median(&self.boots)
    }

    /// How long before they are needed nodes are asked for.
    pub(crate) fn lead(&self) -> Duration {
        allowance(&self.boots).unwrap_or(UNMEASURED_LEAD)
    }

    pub(crate) fn note_release(&mut self, took: Duration) {
        push_keeping(&mut self.releases, took, TIMES_KEPT);
    }

    /// How long before a node is to be gone its release starts.
    pub(crate) fn release_lead(&self) -> Duration {
        allowance(&self.releases).unwrap_or(UNMEASURED_RELEASE)
    }

    /// How long a job that has to wait for a new node waits.
    pub(crate) fn cold_start(&self) -> Duration {
        self.usual_boot().unwrap_or(UNMEASURED_BOOT).clamp(BOOT_RANGE.0, BOOT_RANGE.1)
    }

    /// The announcements whose nodes have been asked for.
    pub(crate) fn open_announcements(&self) -> impl Iterator<Item = &Announcement> + Clone {
        self.announcements.iter().filter(|it| it.booted_at.is_some())
    }

    /// What there is to remember of a new node that offers this much.
    pub(crate) fn shortfall_of(pool: &Pool, offered: Resources) -> Option<Shortfall> {
        let declared = pool.usable();
        // A node that lacks GPUs is broken, not small.
        let found = Resources { gpus: declared.gpus, ..declared.min(offered) };
        (found != declared).then_some(Shortfall { declared, found })
    }

    /// What the pool's next node will offer. A changed config outdates what was found.
    pub(crate) fn expected_size(&self, pool: &Pool) -> Resources {
        let current = self.shortfall.filter(|shortfall| shortfall.declared == pool.usable());
        current.map_or(pool.usable(), |shortfall| shortfall.found)
    }
}

/// The slowest of some times, and a quarter.
fn allowance(times: &[Duration]) -> Option<Duration> {
    times.iter().max().map(|time| Duration::from_millis(time.millis() * 5 / 4))
}

fn push_keeping<T>(items: &mut Vec<T>, item: T, most: usize) {
    items.push(item);
    items.drain(..items.len().saturating_sub(most));
}
