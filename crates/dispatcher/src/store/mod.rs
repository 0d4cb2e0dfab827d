//! All durable state, changed only by numbered, atomic commits.
//!
//! | Key | Value |
//! |---|---|
//! | `meta` | [`Meta`] |
//! | `job/<number>` | The planner's [`Entry`] |
//! | `id/<job id>` | The job's number |
//! | `live/<number>` | The job's number, while it is unfinished |
//! | `sweep/<sweep id>` | The first and last numbers of its jobs |
//! | `payload/<job or sweep id>` | The sealed spec |
//! | `key/<project>/<key>`, `delivery/<project>/<id>` | A [`Receipt`] |
//! | `event/<number>` | A job's record at a change of state |
//! | `node/<name>`, `pool/<name>` | The planner's [`NodeRecord`] and [`PoolRecord`] |
//! | `spent/<day>/<pool>/<project, or nothing>` | A [`Spend`] |
//! | `image/<reference>` | The digest that a tag last had |
//! | `gitlab/<id>` | The sealed payload of a job taken from GitLab, until GitLab has its result |
//! | `journal/<id>` | What GitLab has been told of that job |
//!
//! Each value is one byte of format version, then JSON (or, for a payload, ciphertext). Reads
//! block, and never see a commit that has not been synced.

mod disk;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stoker_common::api::Spend;
use stoker_common::{Day, Job, JobId, PoolName, Project};
use stoker_planner::{Account, Book, Entry, NodeRecord, PoolRecord, Stored};

use disk::{Change, Disk};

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
    #[error("the stored record `{0}` is damaged; restore the data folder from a backup")]
    Damaged(String),
    #[error(
        "the store has format {0} and this Stoker knows only {FORMAT}; run the release that wrote \
         it, or a later one"
    )]
    Newer(u8),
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

    /// One message or request, which its transport may deliver twice.
    pub(crate) fn delivery(project: &Project, id: &str) -> Self {
        Self(format!("delivery/{project}/{id}"))
    }
}

/// Changes that become durable together.
#[derive(Default)]
pub(crate) struct Commit {
    changes: Vec<Change>,
}

impl Commit {
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(crate) fn include(&mut self, other: Self) {
        self.changes.extend(other.changes);
    }

    pub(crate) fn put_pickup(&mut self, id: u64, sealed: &[u8]) {
        self.changes.push((format!("gitlab/{id}"), Some([&[FORMAT], sealed].concat())));
    }

    pub(crate) fn put_journal(&mut self, id: u64, journal: &impl Serialize) {
        self.put(format!("journal/{id}"), journal);
    }

    pub(crate) fn remove_pickup(&mut self, id: u64) {
        self.changes.extend(["gitlab", "journal"].map(|table| (format!("{table}/{id}"), None)));
    }

    pub(crate) fn admit(&mut self, id: JobId, number: u64) {
        self.put(format!("id/{id}"), &number);
        self.put(numbered("live", number), &number);
    }

    pub(crate) fn put_sweep(&mut self, id: JobId, numbers: RangeInclusive<u64>) {
        self.put(format!("sweep/{id}"), &numbers);
    }

    pub(crate) fn put_payload(&mut self, id: JobId, payload: &[u8]) {
        self.changes.push((format!("payload/{id}"), Some([&[FORMAT], payload].concat())));
    }

    pub(crate) fn put_spend(&mut self, account: &Account, spend: Spend) {
        self.put(account_key(account), &spend);
    }

    pub(crate) fn put_job(&mut self, entry: &Entry) {
        self.put(numbered("job", entry.number), entry);
        if entry.job.state.is_final() {
            self.changes.push((numbered("live", entry.number), None));
        }
    }

    pub(crate) fn set_node(&mut self, name: &str, record: Option<&NodeRecord>) {
        match record {
            Some(record) => self.put(format!("node/{name}"), record),
            None => self.changes.push((format!("node/{name}"), None)),
        }
    }

    pub(crate) fn put_pool(&mut self, name: &PoolName, record: &PoolRecord) {
        self.put(format!("pool/{name}"), record);
    }

    pub(crate) fn put_digest(&mut self, image: &str, digest: &str) {
        self.put(format!("image/{image}"), &digest);
    }

    pub(crate) fn put_receipt(&mut self, key: &ReceiptKey, receipt: &Receipt) {
        self.put(key.0.clone(), receipt);
    }

    pub(crate) fn put_event(&mut self, number: u64, job: &Job) {
        self.put(numbered("event", number), job);
    }

    pub(crate) fn remove_event(&mut self, number: u64) {
        self.changes.push((numbered("event", number), None));
    }

    fn put(&mut self, key: String, value: &impl Serialize) {
        let mut bytes = vec![FORMAT];
        serde_json::to_writer(&mut bytes, value).expect("stored records have only text keys");
        self.changes.push((key, Some(bytes)));
    }
}

pub(crate) struct Store {
    disk: RwLock<Disk>,
}

impl Store {
    pub(crate) fn open(dir: &Path) -> Result<Self, Error> {
        Ok(Self { disk: RwLock::new(Disk::open(dir)?) })
    }

    pub(crate) fn commit(&self, mut commit: Commit, meta: &Meta) -> Result<(), Error> {
        commit.put(META.to_owned(), meta);
        self.disk.write().unwrap_or_else(PoisonError::into_inner).apply(commit.changes)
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
        get(&self.disk(), META)
    }

    /// All that the planner starts from.
    pub(crate) fn for_planner(&self, today: Day) -> Result<Stored, Error> {
        let (jobs, spent) =
            (self.jobs(u64::MAX, usize::MAX, true)?, self.spent(today.month().start..=today)?);
        Ok(Stored { jobs, nodes: self.table("node")?, pools: self.table("pool")?, spent })
    }

    pub(crate) fn spend(&self, account: &Account) -> Result<Spend, Error> {
        Ok(get(&self.disk(), &account_key(account))?.unwrap_or_default())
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

    fn table<K: FromStr + Ord, V: DeserializeOwned>(
        &self,
        table: &str,
    ) -> Result<BTreeMap<K, V>, Error> {
        let read = |(key, value): (String, Vec<u8>)| {
            let name = key[table.len() + 1..].parse().map_err(|_| Error::Damaged(key.clone()))?;
            Ok((name, decode(&key, &value)?))
        };
        // `0` is the character after `/`.
        self.disk()
            .range(format!("{table}/")..format!("{table}0"))
            .map(|pair| read(pair?))
            .collect()
    }

    pub(crate) fn digest(&self, image: &str) -> Result<Option<String>, Error> {
        get(&self.disk(), &format!("image/{image}"))
    }

    pub(crate) fn job(&self, id: JobId) -> Result<Option<Job>, Error> {
        let disk = self.disk();
        let entry =
            get(&disk, &format!("id/{id}"))?.map(|number| entry(&disk, number)).transpose()?;
        Ok(entry.map(|entry| entry.job))
    }

    /// A sweep's jobs, in order. None if `id` is not a sweep's.
    pub(crate) fn sweep(&self, id: JobId) -> Result<Vec<Job>, Error> {
        let numbers: Option<RangeInclusive<u64>> = get(&self.disk(), &format!("sweep/{id}"))?;
        numbers.into_iter().flatten().map(|number| Ok(entry(&self.disk(), number)?.job)).collect()
    }

    /// Up to `count` jobs numbered below `before`, newest first.
    pub(crate) fn jobs(
        &self,
        before: u64,
        count: usize,
        unfinished_only: bool,
    ) -> Result<Vec<Entry>, Error> {
        let disk = self.disk();
        let table = if unfinished_only { "live" } else { "job" };
        let read = |(key, value): (String, Vec<u8>)| {
            if unfinished_only { entry(&disk, decode(&key, &value)?) } else { decode(&key, &value) }
        };
        disk.range(numbered(table, 0)..numbered(table, before))
            .rev()
            .take(count)
            .map(|pair| read(pair?))
            .collect()
    }

    pub(crate) fn payload(&self, id: JobId) -> Result<Vec<u8>, Error> {
        let key = format!("payload/{id}");
        let stored = self.disk().get(&key)?.unwrap_or_default();
        body(&key, &stored).map(<[u8]>::to_vec)
    }

    pub(crate) fn pickups(&self) -> Result<Vec<(u64, Vec<u8>)>, Error> {
        let read = |(key, value): (String, Vec<u8>)| {
            let id = key.rsplit('/').next().and_then(|id| id.parse().ok());
            Ok((id.ok_or_else(|| Error::Damaged(key.clone()))?, body(&key, &value)?.to_vec()))
        };
        self.disk()
            .range("gitlab/".to_owned().."gitlab0".to_owned())
            .map(|pair| read(pair?))
            .collect()
    }

    pub(crate) fn journal<T: DeserializeOwned>(&self, id: u64) -> Result<Option<T>, Error> {
        get(&self.disk(), &format!("journal/{id}"))
    }

    pub(crate) fn receipt(&self, key: &ReceiptKey) -> Result<Option<Receipt>, Error> {
        get(&self.disk(), &key.0)
    }

    /// Up to `count` of the events that are still kept and are numbered above `after`, in order.
    pub(crate) fn events(&self, after: u64, count: usize) -> Result<Vec<(u64, Job)>, Error> {
        let read = |(key, value): (String, Vec<u8>)| {
            let number = key.rsplit('/').next().and_then(|hex| u64::from_str_radix(hex, 16).ok());
            Ok((number.ok_or_else(|| Error::Damaged(key.clone()))?, decode(&key, &value)?))
        };
        let keys = numbered("event", after.saturating_add(1))..numbered("event", u64::MAX);
        self.disk().range(keys).take(count).map(|pair| read(pair?)).collect()
    }

    pub(crate) fn size(&self) -> Result<u64, Error> {
        self.disk().size()
    }

    fn disk(&self) -> RwLockReadGuard<'_, Disk> {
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

fn entry(disk: &Disk, number: u64) -> Result<Entry, Error> {
    let key = numbered("job", number);
    get(disk, &key)?.ok_or(Error::Damaged(key))
}

fn get<T: DeserializeOwned>(disk: &Disk, key: &str) -> Result<Option<T>, Error> {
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
