//! Changes that become durable together.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Serialize;
use stoker_common::api::{Spend, Token};
use stoker_common::{Job, JobId, PoolName, Timestamp};
use stoker_planner::{Account, JobEntry, NodeRecord, PoolRecord};

use super::abridged::{Common, Record};
use super::{
    Change, Error, FORMAT, META, Meta, Receipt, ReceiptKey, Store, StoredToken, account_key,
    baselines, get, numbered,
};

#[derive(Default)]
pub(crate) struct Commit {
    pub(super) changes: Vec<Change>,
    /// Those that its records rest on, by their keys.
    commons: BTreeMap<String, Common>,
}

impl Commit {
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(crate) fn include(&mut self, other: Self) {
        self.changes.extend(other.changes);
    }

    pub(crate) fn put_gitlab_job(&mut self, id: u64, sealed: &[u8]) {
        self.changes.push((format!("gitlab/{id}"), Some([&[FORMAT], sealed].concat())));
    }

    pub(crate) fn put_runner_token(&mut self, origin: &str, sealed: &[u8]) {
        self.changes.push((format!("runner/{origin}"), Some([&[FORMAT], sealed].concat())));
    }

    pub(crate) fn put_journal(&mut self, id: u64, journal: &impl Serialize) {
        self.put(format!("journal/{id}"), journal);
    }

    pub(crate) fn put_commented(&mut self, event: u64) {
        self.put("commented".to_owned(), &event);
    }

    pub(crate) fn remove_gitlab_job(&mut self, id: u64) {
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

    pub(crate) fn put_job(&mut self, entry: &JobEntry, store: &Store) -> Result<(), Error> {
        let key = numbered("job", entry.number);
        match entry.job.sweep.filter(|_| Common::is_large_in(&entry.job)) {
            Some(sweep) => {
                // The sweep's other jobs rest on it, so it is never replaced.
                let common_key = format!("common/{sweep}");
                if !self.commons.contains_key(&common_key) {
                    let stored = get(&**store.disk(), &common_key)?;
                    self.commons.extend(stored.map(|common| (common_key.clone(), common)));
                }
                self.put_abridged(key, entry.clone(), common_key);
            }
            None => self.put(key, entry),
        }
        if entry.job.state.is_final() {
            self.changes.push((numbered("live", entry.number), None));
        }
        if let Some(key) = baselines::key(&entry.job, entry.number) {
            self.put(key, &entry.number);
        }
        Ok(())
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

    pub(crate) fn put_pruned_until(&mut self, pool: &PoolName, time: Timestamp) {
        self.put(format!("swept/{pool}"), &time);
    }

    pub(crate) fn put_digest(&mut self, image: &str, digest: &str) {
        self.put(format!("image/{image}"), &digest);
    }

    pub(crate) fn put_receipt(&mut self, key: &ReceiptKey, receipt: &Receipt) {
        self.put(key.0.clone(), receipt);
    }

    /// Events go oldest first and may outlast their jobs, so what a sweep's have in common is kept
    /// with the last of them.
    pub(crate) fn put_events(&mut self, first: u64, jobs: &[Job]) {
        let lasts: BTreeMap<_, _> = jobs.iter().map(|job| job.sweep).zip(first..).collect();
        for (number, job) in (first..).zip(jobs) {
            let key = numbered("event", number);
            match job.sweep.is_some() && Common::is_large_in(job) {
                true => self.put_abridged(key, job.clone(), numbered("common", lasts[&job.sweep])),
                false => self.put(key, job),
            }
        }
    }

    pub(crate) fn remove_event(&mut self, number: u64) {
        self.changes.extend(["event", "common"].map(|table| (numbered(table, number), None)));
    }

    pub(crate) fn put_token(&mut self, stored: &StoredToken) {
        self.put(format!("token/{}", stored.token.name), stored);
    }

    /// The jobs that it has sent outlast it, so the store remembers that its project had one.
    pub(crate) fn remove_token(&mut self, token: &Token) {
        self.changes.push((format!("token/{}", token.name), None));
        token.project.iter().for_each(|project| self.put(format!("tenant/{project}"), &true));
    }

    pub(crate) fn put_link_revocations(&mut self, scope: &str, count: u64) {
        self.put(format!("links/{scope}"), &count);
    }

    /// A sweep's jobs must go in one commit.
    pub(crate) fn remove_job(&mut self, JobEntry { number, job, .. }: &JobEntry) {
        let whole = job.whole();
        let own = [numbered("job", *number), format!("id/{}", job.id), format!("links/{}", job.id)];
        let shared =
            ["payload", "sweep", "links", "common", "told"].map(|table| format!("{table}/{whole}"));
        self.changes.extend(
            own.into_iter()
                .chain(shared)
                .chain(baselines::key(job, *number))
                .map(|key| (key, None)),
        );
    }

    pub(crate) fn remove_receipt(&mut self, key: ReceiptKey) {
        self.changes.push((key.0, None));
    }

    pub(crate) fn close(mut self, meta: &Meta) -> Vec<Change> {
        self.put(META.to_owned(), meta);
        self.changes
    }

    fn put_abridged(&mut self, key: String, mut record: impl Record, common_key: String) {
        if !self.commons.contains_key(&common_key) {
            let common = Common::of(record.job());
            self.put(common_key.clone(), &common);
            self.commons.insert(common_key.clone(), common);
        }
        self.commons[&common_key].take_from(record.job());
        self.put(key, &(common_key, record));
    }

    pub(super) fn put(&mut self, key: String, value: &impl Serialize) {
        let mut bytes = vec![FORMAT];
        serde_json::to_writer(&mut bytes, value).expect("stored records have only text keys");
        bytes.shrink_to_fit();
        self.changes.push((key, Some(bytes)));
    }
}
