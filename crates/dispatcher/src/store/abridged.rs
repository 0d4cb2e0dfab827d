//! What the jobs of a sweep have in common is stored once, where it is large.
//!
//! An abridged record is the JSON `[key, record]`, and its [`Common`] is under that key.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stoker_common::{Combination, GateResult, Job, Shared};
use stoker_planner::JobEntry;

use super::{Error, Map, body, decode, get};

/// With fewer bytes in common, a record is stored whole, and is read in one step.
const LARGE: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Common {
    labels: Shared<BTreeMap<String, String>>,
    outputs: Shared<Vec<String>>,
    /// As they are until they are judged.
    gates: Shared<Vec<GateResult>>,
    /// One job's. The others have only the values in which they differ.
    matrix: Shared<Combination>,
}

impl Common {
    pub(super) fn is_large_in(job: &Job) -> bool {
        let labels = job.labels.iter().chain(&*job.matrix).flat_map(|(name, value)| [name, value]);
        let texts =
            labels.chain(&*job.outputs).chain(job.gates.iter().map(|it| &it.gate.statistic.metric));
        texts.map(String::len).sum::<usize>() >= LARGE
    }

    pub(super) fn of(job: &Job) -> Self {
        let gates = job.gates.iter().map(|result| GateResult::from(result.gate.clone()));
        let (labels, outputs, matrix) =
            (job.labels.clone(), job.outputs.clone(), job.matrix.clone());
        Self { labels, outputs, matrix, gates: gates.collect::<Vec<_>>().into() }
    }

    pub(super) fn take_from(&self, job: &mut Job) {
        (job.labels, job.outputs) = Default::default();
        job.matrix.retain(|name, value| self.matrix.get(name) != Some(value));
        if job.gates == self.gates {
            job.gates = Shared::default();
        }
    }

    fn give_to(&self, job: &mut Job) {
        (job.labels, job.outputs) = (self.labels.clone(), self.outputs.clone());
        let own = std::mem::replace(&mut job.matrix, self.matrix.clone());
        job.matrix.extend(Combination::clone(&own));
        if job.gates.is_empty() {
            job.gates = self.gates.clone();
        }
    }
}

/// A stored value that has a job in it.
pub(super) trait Record: Clone + Serialize + DeserializeOwned {
    fn job(&mut self) -> &mut Job;
}

impl Record for Job {
    fn job(&mut self) -> &mut Job {
        self
    }
}

impl Record for JobEntry {
    fn job(&mut self) -> &mut Job {
        &mut self.job
    }
}

/// Makes records whole. Those that one reader gives share what they have in common.
#[derive(Default)]
pub(super) struct Reader(BTreeMap<String, Common>);

impl Reader {
    pub(super) fn get<T: Record>(&mut self, disk: &dyn Map, key: &str) -> Result<Option<T>, Error> {
        disk.get(key)?.map(|value| self.decode(disk, key, &value)).transpose()
    }

    pub(super) fn decode<T: Record>(
        &mut self,
        disk: &dyn Map,
        key: &str,
        value: &[u8],
    ) -> Result<T, Error> {
        if !body(key, value)?.starts_with(b"[") {
            return decode(key, value);
        }
        let (key, mut record): (String, T) = decode(key, value)?;
        if !self.0.contains_key(&key) {
            let common = get(disk, &key)?.ok_or_else(|| Error::Damaged(key.clone()))?;
            self.0.insert(key.clone(), common);
        }
        self.0[&key].give_to(record.job());
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use stoker_common::document::read;
    use stoker_common::{JobId, JobSpec, Timestamp};
    use stoker_planner::{Input, Planner, record, route};

    use super::*;
    use crate::store::{Commit, Meta, Store};

    #[test]
    fn events_stay_whole_while_their_jobs_and_earlier_events_go_and_then_nothing_is_left() {
        let config = std::sync::Arc::new(read(b"{}").unwrap());
        let mut spec: JobSpec = read(b"{kind: rl, command: x, gates: a > 1}").unwrap();
        spec.labels.extend((0..64).map(|n| (n.to_string(), "x".repeat(255))));
        let (sweep, now) = (JobId::from_bits(99), Timestamp::default());
        let model = record(sweep, <_>::default(), &spec, route(&config, &spec).unwrap(), now);
        let submit = |number| {
            let mut job = Job { id: JobId::from_bits(number), sweep: Some(sweep), ..model.clone() };
            job.matrix
                .extend([("A".into(), "same".into()), ("B".into(), (number % 2).to_string())]);
            Input::Submit { number, job: job.into() }
        };
        let inputs = Vec::from_iter((1..=20).map(submit));
        let plan = Planner::new(config, Default::default(), now).step(inputs, now);

        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let apply = |change: &dyn Fn(&mut Commit)| {
            let mut commit = Commit::default();
            change(&mut commit);
            store.apply(commit.close(&Meta::default())).unwrap();
            let disk = store.disk();
            disk.range(String::new().."~".into()).map(|pair| pair.unwrap().1.len()).sum::<usize>()
        };
        let empty = apply(&|_| {});
        let size = apply(&|commit| {
            plan.changed.values().for_each(|entry| commit.put_job(entry, &store).unwrap());
            commit.put_events(1, &plan.events);
        });
        assert!(size < 100_000, "{size}");
        apply(&|commit| commit.put_job(&plan.changed[&JobId::from_bits(2)], &store).unwrap());
        let stored = store.jobs_after(0).unwrap().into_iter().map(|entry| (entry.job.id, entry));
        assert!(BTreeMap::from_iter(stored) == plan.changed);
        apply(&|commit| {
            plan.changed.values().for_each(|entry| commit.remove_job(entry));
            (1..20).for_each(|number| commit.remove_event(number));
        });
        assert_eq!(store.events(0, 99).unwrap(), [(20, plan.events[19].clone())]);
        assert_eq!(apply(&|commit| commit.remove_event(20)), empty);
    }
}
