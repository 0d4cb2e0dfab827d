//! Follows the stream, and claims the lead when its leader falls silent.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stoker_common::config::Failover;
use stoker_common::document::Invalid;

use super::entry::{Base, Header, Leader};
use super::follower::{Follower, SyncState};
use super::jetstream::Commits;
use super::writer::Writer;
use super::{Failure, Leadership, Snapshots, TAKEOVER};
use crate::store::{DataDir, Point, Store, Vault};
use crate::util::Error;
use crate::util::messages::FailureLog;
use crate::util::secrets::random;

const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(500);
/// A NATS server that has only just been elected may answer from a moment ago.
const DOUBTS: u32 = 10;
const BIDDING: Duration = Duration::from_secs(15);

pub(crate) struct Standby {
    pub(crate) settings: Failover,
    pub(crate) stream: Commits,
    pub(crate) store: Arc<Store>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) snapshots: Snapshots,
}

/// What has been seen of the stream.
struct Watch {
    follower: Follower,
    /// The last message, and since when it has been that, with the stream in sight throughout.
    silence: Option<(u64, Instant)>,
    doubts: u32,
    /// The snapshot that it offers an empty stream, and since when.
    bid: Option<(Base, Instant)>,
}

impl Watch {
    fn has_been_silent(&mut self, sequence: u64) -> bool {
        self.silence.take_if(|(last, _)| *last != sequence);
        self.silence.get_or_insert((sequence, Instant::now())).1.elapsed() >= TAKEOVER
    }
}

impl Standby {
    /// Returns when this dispatcher leads. `tell` is told of the leader whenever the store is found
    /// to be up to date, and of none when that cannot be found out.
    pub(crate) async fn stand_by(
        &self,
        data_dir: &DataDir,
        own: impl Fn() -> Leader,
        tell: impl Fn(Option<&Leader>),
    ) -> Result<Arc<Leadership>, Error> {
        let follower = Follower::new(self.store.clone(), self.vault.clone());
        let mut watch = Watch { follower, silence: None, doubts: 0, bid: None };
        let mut failure_log = FailureLog::default();
        loop {
            match self.look(&mut watch, data_dir, &tell).await {
                Ok(None) => failure_log = FailureLog::default(),
                Ok(Some(place)) => {
                    if let Ok(leadership) = Leadership::claim(self.writer(Some(own()), place)).await
                    {
                        return Ok(leadership);
                    }
                }
                Err(Failure::Passing(why)) => {
                    // The leader may be cut off too, and gets its whole time again.
                    watch.silence = None;
                    tell(None);
                    failure_log.warn("follow the stream of commits", why);
                    tokio::time::sleep(RETRY).await;
                }
                Err(failure) => return Err(fatal(failure)),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Gives the place for a claim, if it is time for one.
    async fn look(
        &self,
        watch: &mut Watch,
        data_dir: &DataDir,
        tell: &impl Fn(Option<&Leader>),
    ) -> Result<Option<(u64, Base, Point)>, Failure> {
        let state = watch.follower.catch_up(&self.stream).await?;
        let (own, doubts) =
            (self.store.read(Store::point).await?, std::mem::take(&mut watch.doubts));
        match state {
            SyncState::InStep(sequence, Header { leader, base, .. }) => {
                tell(leader.as_ref());
                watch.bid = None;
                let is_vacant = watch.has_been_silent(sequence) || leader.is_none();
                return Ok(is_vacant.then_some((sequence, base, own)));
            }
            SyncState::Empty(sequence) => {
                tell(None);
                return self.start_anew(watch, data_dir, sequence, own).await;
            }
            SyncState::Astray(_) if doubts < DOUBTS => watch.doubts = doubts + 1,
            SyncState::Astray(head) if own == head.base.point => {
                let why = "a commit is missing from it; delete it while a dispatcher that is up to \
                           date is running, and that one starts it anew";
                return Err(Failure::passing(why));
            }
            SyncState::Astray(head) => {
                require_kinship(&own, &head)?;
                let path = data_dir.set_aside("astray.backup");
                let file = File::create_new(&path).map_err(Failure::passing)?;
                self.store.read(move |store| store.back_up(file)).await?;
                tracing::error!(
                    "the stream lacks commits that this data folder has, as after a restore; going \
                     by the stream, and keeping the folder's as {}",
                    path.display()
                );
                self.snapshots.load(&self.store, &head.base).await?;
            }
            SyncState::Behind(head) => {
                require_kinship(&own, &head)?;
                self.snapshots.load(&self.store, &head.base).await?;
                tracing::info!(
                    commit = head.base.point.commit,
                    "rebuilt the store from a snapshot"
                );
            }
        }
        tell(None);
        Ok(None)
    }

    /// The place for an empty stream's first claim, if it is this dispatcher's to make.
    ///
    /// If the stream has been lost, the data folder that has the most must start it. So each puts its
    /// store among the snapshots, and gives the others time to do so too.
    async fn start_anew(
        &self,
        watch: &mut Watch,
        data_dir: &DataDir,
        sequence: u64,
        own: Point,
    ) -> Result<Option<(u64, Base, Point)>, Failure> {
        if let Some(name) = self.snapshots.later_than(own.commit).await? {
            return Err(Failure::passing(format_args!(
                "it is empty, and storage has more than this data folder; start the dispatcher that \
                 is up to date, or give `stoker restore` the file snapshots/v1/{name}"
            )));
        }
        if own.commit == 0 {
            let why = "it is empty, and the store was damaged; give `stoker restore` a backup";
            let place = (sequence, Base { sequence, ..Base::default() }, own);
            return if data_dir.has_a_damaged_store() {
                Err(Failure::passing(why))
            } else {
                Ok(Some(place))
            };
        }
        let (base, since) = match watch.bid.take().filter(|(base, _)| base.point == own) {
            Some(bid) => bid,
            None => (self.snapshots.take(&self.store, sequence).await?, Instant::now()),
        };
        if own.term.is_some() && since.elapsed() < BIDDING {
            watch.bid = Some((base, since));
            return Ok(None);
        }
        tracing::info!("starting the stream of commits from this data folder");
        Ok(Some((sequence, Base { sequence, ..base }, own)))
    }

    /// Does what a leader must do besides committing, until its term ends.
    pub(crate) async fn keep(&self, leadership: &Leadership, own: impl Fn() -> Leader) {
        let every = self.settings.snapshot_every;
        tokio::select! {
            () = leadership.keep(own) => {}
            () = leadership.take_snapshots(&self.store, &self.snapshots, every) => {}
        }
    }

    /// Starts an empty stream from the store, and leaves the lead to whoever comes.
    pub(crate) async fn found(&self) -> Result<(), Error> {
        let mut follower = Follower::new(self.store.clone(), self.vault.clone());
        let in_use = || {
            let fix = "stop every dispatcher, and delete it with `nats stream rm STOKER_COMMITS`";
            Error::Failed(format!("the stream of commits is in use; {fix}"))
        };
        let sequence = match follower.catch_up(&self.stream).await {
            Ok(SyncState::Empty(sequence)) => sequence,
            Ok(_) => return Err(in_use()),
            Err(failure) => return Err(fatal(failure)),
        };
        let base = self.snapshots.take(&self.store, sequence).await.map_err(fatal)?;
        let place = (sequence, base, self.store.point()?);
        Leadership::claim(self.writer(None, place)).await.map(drop).map_err(|_| in_use())
    }

    fn writer(&self, leader: Option<Leader>, place: (u64, Base, Point)) -> Writer<Commits> {
        let term = hex::encode(random::<8>());
        Writer::new((self.stream.clone(), self.vault.clone()), (term, leader), place)
    }
}

/// A store is replaced only if it is empty, or is itself a copy of this stream's.
fn require_kinship(own: &Point, head: &Header) -> Result<(), Failure> {
    let is_a_copy = own.term.is_some() && own.instance == head.outcome().instance;
    if own.commit == 0 || is_a_copy { Ok(()) } else { Err(Failure::Unrelated) }
}

fn fatal(failure: Failure) -> Error {
    match failure {
        Failure::WrongKey => Invalid::new("encryption_key", failure.to_string()).into(),
        failure => Error::Failed(failure.to_string()),
    }
}
