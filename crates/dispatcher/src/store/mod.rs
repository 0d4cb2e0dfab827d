//! All durable state, changed only by numbered, atomic commits. With it are the data folder that it
//! is in and the vault that seals its private records. It imports only `util`.
//!
//! | Key | Value |
//! |---|---|
//! | `meta` | [`Meta`] |
//! | `job/<number>` | The planner's [`JobEntry`] |
//! | `id/<job id>` | The job's number |
//! | `live/<number>` | The job's number, while it is unfinished |
//! | `sweep/<sweep id>` | The first and last numbers of its jobs |
//! | `baseline/<hash>/<time>/<number>` | The number of a job that has joined a [baseline](baselines) |
//! | `payload/<job or sweep id>` | The sealed spec |
//! | `key/<project>/<key>`, `delivery/<project>/<id>` | A [`Receipt`] |
//! | `event/<number>` | A job's record at a change of state |
//! | `common/<sweep id, or an event's number>` | What [`abridged`] jobs or events have in common |
//! | `node/<name>`, `pool/<name>` | The planner's `NodeRecord` and `PoolRecord` |
//! | `swept/<pool>` | Jobs that ended by this time have no checkpoints left in the pool |
//! | `spent/<day>/<pool>/<project, or nothing>` | A [`Spend`] |
//! | `token/<name>` | A [`StoredToken`] |
//! | `tenant/<project>` | That the project has had a token, which has been removed |
//! | `links/<job or sweep id, or all>` | How often the links to that page have been revoked |
//! | `image/<reference>` | The digest that a tag last had |
//! | `gitlab/<id>` | The sealed payload of a job taken from GitLab, until GitLab has its result |
//! | `journal/<id>` | What GitLab has been told of that job |
//! | `commented` | Merge requests have had the reports that follow from the events up to this one |
//! | `notified`, `notice/<project>/<time>/<subject>`, `told/<sweep id>`, `warned/<project>` | The [outbox](outbox) of webhooks |
//! | `runner/<fingerprint>` | The sealed runner token that is used in place of the one in the config |
//!
//! Each value is one byte of format version, then JSON (or, for a payload, ciphertext). Reads
//! block, and never see a commit that has not been synced.

mod abridged;
pub(crate) mod backup;
mod baselines;
mod commit;
mod data_dir;
mod disk;
mod outbox;
mod vault;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stoker_common::api::{Refusal, RefusalCode, Spend, Token};
use stoker_common::{Day, Job, JobId, PoolName, Project, Timestamp, TokenName};
use stoker_planner::{Account, Book, JobEntry, Stored};

pub(crate) use baselines::Lineage;
pub(crate) use commit::Commit;
pub(crate) use data_dir::DataDir;
pub use data_dir::{CA_FILE, TOKEN_FILE, URL_FILE};
pub(crate) use outbox::Notice;
pub(crate) use vault::Vault;

use crate::util::{self, lock};
use abridged::Reader;

const FORMAT: u8 = 1;
const META: &str = "meta";
/// Jobs are read this many at a time, because a commit waits for a read to end.
pub(crate) const SCAN_BATCH: usize = 256;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the store failed: {0}")]
    Sled(#[from] sled::Error),
    #[error("the store failed: {0}")]
    Io(#[from] std::io::Error),
    #[error("the stored record `{0}` is damaged; put a backup in its place with `stoker restore`")]
    Damaged(String),
    #[error("the store is damaged: {0}")]
    Corrupt(&'static str),
    #[error(
        "the store is checked on a copy before it is opened, and its disk has no room for one; \
         free as much as {} takes",
        .0.display()
    )]
    NoRoom(std::path::PathBuf),
    #[error("the file {0}")]
    BadBackup(&'static str),
    #[error(
        "the store has format {0} and this Stoker knows only {FORMAT}; run the release that wrote \
         it, or a later one"
    )]
    Newer(u8),
}

impl Error {
    fn is_for_lack_of_room(&self) -> bool {
        matches!(self, Self::Io(error) | Self::Sled(sled::Error::Io(error))
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    }
}

impl From<Error> for util::Error {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        tracing::error!("{error}");
        RefusalCode::Unavailable.because(error.to_string())
    }
}

/// One key's new value, or its removal.
pub(crate) type Change = (String, Option<Vec<u8>>);
pub(crate) type Pairs<'a> =
    Box<dyn DoubleEndedIterator<Item = Result<(String, Vec<u8>), Error>> + 'a>;

/// An ordered map that outlasts the process. Every key sorts before `~`.
pub(crate) trait Map: Send + Sync {
    /// Makes all of `changes` durable, or after a crash none of them. A key's last change counts.
    fn apply(&mut self, changes: Vec<Change>) -> Result<(), Error>;
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error>;
    fn range(&self, keys: Range<String>) -> Pairs<'_>;
    fn size(&self) -> Result<u64, Error>;
}

/// The store's header, rewritten by every commit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Meta {
    /// Tells this store's pods and events from another dispatcher's.
    pub(crate) instance: String,
    /// Shows whether an encryption key is the right one.
    pub(crate) key_check: String,
    /// The numbers of the last commit, job and event. Each counts from 1.
    pub(crate) commit: u64,
    pub(crate) job: u64,
    pub(crate) event: u64,
    /// Events up to this one have been removed.
    pub(crate) trimmed: u64,
    /// Events up to this one are in NATS.
    pub(crate) published: u64,
    /// Names the spell of leadership in which the last commit was made, if it went to a stream.
    pub(crate) term: Option<String>,
    /// It has come from a backup, and no dispatcher has run on it since.
    #[serde(default)]
    pub(crate) is_restored: bool,
    /// The last restore, if there has been one.
    pub(crate) restoration: Option<Restoration>,
}

/// Where a store's history has parted from what followed its backup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Restoration {
    /// Tells the links and events that have been made since from the earlier ones.
    pub(crate) id: String,
    /// The backup's last event. The numbers after it have been used twice.
    pub(crate) event: u64,
}

impl Meta {
    pub(crate) fn point(&self) -> Point {
        Point { instance: self.instance.clone(), commit: self.commit, term: self.term.clone() }
    }
}

/// A moment in a store's history. Two stores at one point hold the same. An empty one is at the
/// default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) instance: String,
    pub(crate) commit: u64,
    pub(crate) term: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredToken {
    pub(crate) token: Token,
    /// Of the secret, which is too random to be guessed from it.
    pub(crate) sha256: String,
    /// The identity of the log that would have its revocation.
    pub(crate) revocations: Option<String>,
}

/// Proof that a submission has been seen before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// Or the sweep.
    pub(crate) job: JobId,
    pub(crate) fingerprint: String,
}

/// What a receipt is filed under.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReceiptKey(String);

impl ReceiptKey {
    /// A job's own `key`.
    pub(crate) fn key(project: &Project, key: &str) -> Self {
        Self(format!("key/{project}/{key}"))
    }

    /// The latest retry of a job or a sweep. Its fingerprint is the request's own name.
    pub(crate) fn retry(project: &Project, of: JobId) -> Self {
        Self::delivery(project, &format!("retry/{of}"))
    }

    /// One message or request, which its transport may deliver twice.
    pub(crate) fn delivery(project: &Project, id: &str) -> Self {
        Self(format!("delivery/{project}/{id}"))
    }
}

pub(crate) struct Store {
    disk: RwLock<Box<dyn Map>>,
    /// For each backup that is being made, what has changed since it began.
    taps: Mutex<Vec<Weak<Mutex<Vec<Change>>>>>,
}

impl Store {
    pub(crate) fn open(dir: &Path) -> Result<Self, Error> {
        Self::on(disk::Disk::open(dir)?)
    }

    pub(crate) fn on(map: impl Map + 'static) -> Result<Self, Error> {
        if get::<Meta>(&map, META)?.is_none()
            && map.range(String::new().."~".into()).next().is_some()
        {
            return Err(Error::Corrupt("it has only part of a backup"));
        }
        Ok(Self { disk: RwLock::new(Box::new(map)), taps: Mutex::default() })
    }

    pub(crate) fn apply(&self, changes: Vec<Change>) -> Result<(), Error> {
        let mut disk = self.disk.write().unwrap_or_else(PoisonError::into_inner);
        lock(&self.taps)
            .retain(|tap| tap.upgrade().map(|tap| lock(&tap).extend(changes.clone())).is_some());
        disk.apply(changes)
    }

    /// Runs `read` off the async threads, because it may wait for a commit's sync.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.clone();
        tokio::task::spawn_blocking(move || read(&store)).await.map_err(std::io::Error::other)?
    }

    /// `None` if nothing has ever been committed.
    pub(crate) fn meta(&self) -> Result<Option<Meta>, Error> {
        get(&**self.disk(), META)
    }

    pub(crate) fn point(&self) -> Result<Point, Error> {
        Ok(self.meta()?.map(|meta| meta.point()).unwrap_or_default())
    }

    /// All that the planner starts from.
    pub(crate) fn for_planner(&self, today: Day) -> Result<Stored, Error> {
        let jobs = self.jobs(u64::MAX, usize::MAX, true)?;
        let spent = self.spent(today.month().start..=today)?;
        let (nodes, pools) = (self.table("node", decode)?, self.table("pool", decode)?);
        let mut ended = Vec::new();
        for sweep in BTreeSet::from_iter(jobs.iter().filter_map(|it| it.job.judged_in())) {
            ended.extend(
                self.sweep_entries(sweep)?.into_iter().filter(|it| it.job.state.is_final()),
            );
        }
        Ok(Stored { jobs, ended, nodes, pools, spent })
    }

    pub(crate) fn spend(&self, account: &Account) -> Result<Spend, Error> {
        Ok(get(&**self.disk(), &account_key(account))?.unwrap_or_default())
    }

    pub(crate) fn spent(&self, days: RangeInclusive<Day>) -> Result<Book, Error> {
        let account = |key: &str| {
            let [_, day, pool, project] = key.split('/').collect::<Vec<_>>().try_into().ok()?;
            Some(Account {
                day: day.parse().ok()?,
                pool: pool.parse().ok()?,
                project: project.parse().ok(),
            })
        };
        let read = |(key, value): (String, Vec<u8>)| {
            Ok((account(&key).ok_or_else(|| Error::Damaged(key.clone()))?, decode(&key, &value)?))
        };
        let keys = format!("spent/{}/", days.start())..format!("spent/{}0", days.end());
        self.disk().range(keys).map(|pair| read(pair?)).collect()
    }

    /// Every record of a table, by what follows the table's name in its key.
    fn table<K: FromStr + Ord, V>(
        &self,
        table: &str,
        decode: fn(&str, &[u8]) -> Result<V, Error>,
    ) -> Result<BTreeMap<K, V>, Error> {
        let read = |(key, value): (String, Vec<u8>)| {
            let name = key[table.len() + 1..].parse().map_err(|_| Error::Damaged(key.clone()))?;
            Ok((name, decode(&key, &value)?))
        };
        // `0` is the character after `/`.
        let keys = format!("{table}/")..format!("{table}0");
        self.disk().range(keys).map(|pair| read(pair?)).collect()
    }

    pub(crate) fn pruned_until(&self, pool: &PoolName) -> Result<Timestamp, Error> {
        Ok(get(&**self.disk(), &format!("swept/{pool}"))?.unwrap_or_default())
    }

    pub(crate) fn digest(&self, image: &str) -> Result<Option<String>, Error> {
        get(&**self.disk(), &format!("image/{image}"))
    }

    pub(crate) fn job(&self, id: JobId) -> Result<Option<Job>, Error> {
        Ok(self.entry(id)?.map(|entry| entry.job))
    }

    pub(crate) fn entry(&self, id: JobId) -> Result<Option<JobEntry>, Error> {
        let disk = self.disk();
        let read = |number| entry(&mut Reader::default(), &**disk, number);
        get(&**disk, &format!("id/{id}"))?.map(read).transpose()
    }

    /// A sweep's jobs, in order. None if `id` is not a sweep's.
    pub(crate) fn sweep(&self, id: JobId) -> Result<Vec<Job>, Error> {
        Ok(self.sweep_entries(id)?.into_iter().map(|entry| entry.job).collect())
    }

    pub(crate) fn sweep_entries(&self, id: JobId) -> Result<Vec<JobEntry>, Error> {
        let numbers: Option<RangeInclusive<u64>> = get(&**self.disk(), &format!("sweep/{id}"))?;
        let mut reader = Reader::default();
        // It may pass its retention between two of these.
        let read = |number| reader.get(&**self.disk(), &numbered("job", number));
        let entries: Option<_> =
            numbers.into_iter().flatten().map(read).collect::<Result<_, _>>()?;
        Ok(entries.unwrap_or_default())
    }

    /// A job, or a sweep's jobs. None until all have ended.
    pub(crate) fn ended_submission(&self, id: JobId) -> Result<Vec<Job>, Error> {
        let numbers: Option<RangeInclusive<u64>> = get(&**self.disk(), &format!("sweep/{id}"))?;
        let Some((first, last)) = numbers.map(RangeInclusive::into_inner) else {
            return Ok(Vec::from_iter(self.job(id)?.filter(|job| job.state.is_final())));
        };
        let live = numbered("live", first)..numbered("live", last + 1);
        let has_ended = self.disk().range(live).next().is_none();
        if has_ended { self.sweep(id) } else { Ok(Vec::new()) }
    }

    pub(crate) fn commented(&self) -> Result<Option<u64>, Error> {
        get(&**self.disk(), "commented")
    }

    /// Whether a job or a sweep has that id.
    pub(crate) fn knows(&self, id: JobId) -> Result<bool, Error> {
        let disk = self.disk();
        Ok(disk.get(&format!("id/{id}"))?.is_some() || disk.get(&format!("sweep/{id}"))?.is_some())
    }

    /// Up to [`SCAN_BATCH`] jobs numbered above `after`, oldest first.
    pub(crate) fn jobs_after(&self, after: u64) -> Result<Vec<JobEntry>, Error> {
        let keys = numbered("job", after + 1)..numbered("job", u64::MAX);
        let (disk, mut reader) = (self.disk(), Reader::default());
        let mut read = |(key, value): (String, Vec<u8>)| reader.decode(&**disk, &key, &value);
        disk.range(keys).take(SCAN_BATCH).map(|pair| read(pair?)).collect()
    }

    /// Up to [`SCAN_BATCH`] receipts that follow `after`.
    pub(crate) fn receipts(
        &self,
        after: Option<&ReceiptKey>,
    ) -> Result<Vec<(ReceiptKey, Receipt)>, Error> {
        let (disk, start) =
            (self.disk(), after.map(|it| format!("{}\0", it.0)).unwrap_or_default());
        let tables =
            ["delivery", "key"].map(|it| format!("{it}/").max(start.clone())..format!("{it}0"));
        let pairs = tables.into_iter().filter(|it| !it.is_empty()).flat_map(|it| disk.range(it));
        let read = |(key, value): (String, Vec<u8>)| {
            decode(&key, &value).map(|receipt| (ReceiptKey(key), receipt))
        };
        pairs.take(SCAN_BATCH).map(|pair| read(pair?)).collect()
    }

    pub(crate) fn tokens(&self) -> Result<BTreeMap<TokenName, StoredToken>, Error> {
        self.table("token", decode)
    }

    pub(crate) fn has_had_project_tokens(&self) -> Result<bool, Error> {
        let former: BTreeMap<String, bool> = self.table("tenant", decode)?;
        Ok(!former.is_empty() || self.tokens()?.values().any(|it| it.token.project.is_some()))
    }

    pub(crate) fn link_revocations(&self) -> Result<BTreeMap<String, u64>, Error> {
        self.table("links", decode)
    }

    /// Up to `count` jobs numbered below `before`, newest first.
    pub(crate) fn jobs(
        &self,
        before: u64,
        count: usize,
        unfinished_only: bool,
    ) -> Result<Vec<JobEntry>, Error> {
        let (disk, mut reader) = (self.disk(), Reader::default());
        let table = if unfinished_only { "live" } else { "job" };
        let mut read = |(key, value): (String, Vec<u8>)| {
            if unfinished_only {
                entry(&mut reader, &**disk, decode(&key, &value)?)
            } else {
                reader.decode(&**disk, &key, &value)
            }
        };
        let keys = numbered(table, 0)..numbered(table, before);
        disk.range(keys).rev().take(count).map(|pair| read(pair?)).collect()
    }

    pub(crate) fn payload(&self, id: JobId) -> Result<Vec<u8>, Error> {
        let key = format!("payload/{id}");
        let stored = self.disk().get(&key)?.unwrap_or_default();
        body(&key, &stored).map(<[u8]>::to_vec)
    }

    pub(crate) fn gitlab_jobs(&self) -> Result<BTreeMap<u64, Vec<u8>>, Error> {
        self.table("gitlab", |key, value| body(key, value).map(<[u8]>::to_vec))
    }

    pub(crate) fn runner_token(&self, origin: &str) -> Result<Option<Vec<u8>>, Error> {
        let key = format!("runner/{origin}");
        self.disk().get(&key)?.map(|stored| body(&key, &stored).map(<[u8]>::to_vec)).transpose()
    }

    pub(crate) fn has_gitlab_job(&self, id: u64) -> Result<bool, Error> {
        Ok(self.disk().get(&format!("gitlab/{id}"))?.is_some())
    }

    pub(crate) fn journal<T: DeserializeOwned>(&self, id: u64) -> Result<Option<T>, Error> {
        get(&**self.disk(), &format!("journal/{id}"))
    }

    pub(crate) fn receipt(&self, key: &ReceiptKey) -> Result<Option<Receipt>, Error> {
        get(&**self.disk(), &key.0)
    }

    /// Up to `count` of the events that are still kept and are numbered above `after`, in order.
    pub(crate) fn events(&self, after: u64, count: usize) -> Result<Vec<(u64, Job)>, Error> {
        let (disk, mut reader) = (self.disk(), Reader::default());
        let mut read = |(key, value): (String, Vec<u8>)| {
            let number = key.rsplit('/').next().and_then(|hex| u64::from_str_radix(hex, 16).ok());
            let number = number.ok_or_else(|| Error::Damaged(key.clone()))?;
            Ok((number, reader.decode(&**disk, &key, &value)?))
        };
        let keys = numbered("event", after.saturating_add(1))..numbered("event", u64::MAX);
        disk.range(keys).take(count).map(|pair| read(pair?)).collect()
    }

    pub(crate) fn size(&self) -> Result<u64, Error> {
        self.disk().size()
    }

    fn disk(&self) -> RwLockReadGuard<'_, Box<dyn Map>> {
        self.disk.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fixed-width hex, so that keys sort as their numbers do.
fn numbered(table: &str, number: u64) -> String {
    format!("{table}/{number:016x}")
}

fn account_key(Account { day, project, pool }: &Account) -> String {
    format!("spent/{day}/{pool}/{}", project.as_ref().map_or("", Project::as_str))
}

fn entry(reader: &mut Reader, disk: &dyn Map, number: u64) -> Result<JobEntry, Error> {
    let key = numbered("job", number);
    reader.get(disk, &key)?.ok_or(Error::Damaged(key))
}

fn get<T: DeserializeOwned>(disk: &dyn Map, key: &str) -> Result<Option<T>, Error> {
    disk.get(key)?.map(|value| decode(key, &value)).transpose()
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(body(key, value)?).map_err(|_| Error::Damaged(key.to_owned()))
}

fn body<'a>(key: &str, value: &'a [u8]) -> Result<&'a [u8], Error> {
    match value.split_first() {
        Some((&FORMAT, body)) => Ok(body),
        Some((&format, _)) if format > FORMAT => Err(Error::Newer(format)),
        _ => Err(Error::Damaged(key.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_from_a_later_release_is_refused_rather_than_misread() {
        let error = decode::<Meta>(META, b"\x02{}").unwrap_err().to_string();
        assert!(error.starts_with("the store has format 2"), "{error}");
    }
}
