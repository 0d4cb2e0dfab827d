//! The real engine, planner, store and failover protocol in a made-up world that goes wrong.
//!
//! A seed decides everything: the config, the jobs, and which faults come how often. After a storm
//! the faults stop, and all work must drain. The [`Checker`] sees only what is done in the world and
//! what is in the event log, and holds the promises of `docs/operating/reliability.md`.
//!
//! `STOKER_SEEDS=0..100000` picks the seeds. A single one, as `STOKER_SEEDS=42`, prints its story.

mod adapters;
mod checker;
mod clients;
mod cloud;
mod dispatchers;
mod durable;
mod fate;
mod formats;
mod workers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::document::read;

use checker::Checker;
use clients::Clients;
use cloud::Cloud;
use dispatchers::Dispatchers;
use fate::{Bug, Fate};
use workers::Workers;

/// In seconds, as all times here are.
const STORM: u64 = 240;
const LONGEST_CALM: u64 = 4 * 3600;

struct World {
    fate: Fate,
    clients: Clients,
    dispatchers: Dispatchers,
    cloud: Cloud,
    workers: Workers,
    checker: Checker,
}

fn config(fate: &Fate) -> Config {
    let mut text = format!(
        "attempts: {{lease: {}s, node_timeout: 20s, grace: {}s}}
kinds: {{rl: {{pools: [a, b], image: i, fallback: {}}}, big: {{pools: [b], image: j}}}}
pools:",
        fate.pick(&[20, 45, 150]),
        fate.pick(&[1, 8]),
        fate.pick(&[false, true])
    );
    let scaleway = "type: scaleway, region: r, cluster_id: 11111111-1111-1111-1111-111111111111";
    for pool in ["a", "b"] {
        let (gpus, sharing) = fate.pick(&[(1, ""), (1, "gpu_sharing: {slices: 4},"), (2, "")]);
        text += &format!(
            "
  {pool}: {{node: {{gpus: {gpus}, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}, selector: {{p: {pool}}},
    {sharing} max: {}, preempt: {}, idle_timeout: {}s, boot_timeout: 90s, start_timeout: 60s,
    price: {{hourly: 1, increment: 10s, minimum: 10s}}, provider: {{{}}}}}",
            fate.pick(&[1, 2, 3]),
            fate.pick(&[false, true]),
            fate.pick(&[1, 20]),
            fate.pick(&[scaleway, "type: command, grow: [g], release: [r], list: [l]"]),
        );
    }
    read(text.as_bytes()).unwrap()
}

impl World {
    fn new(fate: Fate) -> Self {
        let config = Arc::new(config(&fate));
        Self {
            clients: Clients::new(&fate, &config),
            dispatchers: Dispatchers::new(&fate, config.clone()),
            cloud: Cloud::new(&config),
            workers: Workers::default(),
            checker: Checker::new(&config),
            fate,
        }
    }

    fn tick(&mut self) {
        let Self { fate, clients, dispatchers, cloud, workers, checker } = self;
        fate.tick();
        cloud.tick(fate, workers, checker);
        workers.tick(fate, cloud, dispatchers, checker);
        clients.tick(fate, dispatchers, checker);
        dispatchers.tick(fate, cloud, checker);
    }

    fn has_drained(&self) -> bool {
        self.fate.is_calm()
            && self.clients.are_done()
            && self.checker.has_only_finished_jobs()
            && self.cloud.is_empty()
            && self.workers.are_gone()
            && self.dispatchers.are_settled()
    }

    fn run(mut self) -> Result<Self, String> {
        // Two leaders that are not fenced never settle, and each of their ticks is slow.
        let calm =
            if self.fate.has(Bug::StreamIsNotFenced) { LONGEST_CALM / 8 } else { LONGEST_CALM };
        while !self.has_drained() && self.fate.now() < STORM + calm {
            self.tick();
            self.checker.verdict()?;
        }
        self.checker.at_the_end(&self.dispatchers.stores(), self.cloud.leftovers());
        self.checker.verdict()?;
        self.has_drained().then_some(self).ok_or_else(|| "the work never drained".to_owned())
    }
}

/// How often each thing happened, and the seeds that failed.
fn run(seeds: Range<u64>, bug: Option<Bug>) -> (BTreeMap<&'static str, u64>, Vec<(u64, String)>) {
    let (mut counts, mut failures, is_told) =
        (BTreeMap::new(), Vec::new(), seeds.end - seeds.start == 1);
    for seed in seeds {
        let outcome = catch_unwind(|| {
            World::new(Fate::new(seed, bug, is_told)).run().map(|it| it.fate.counts())
        });
        match outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) {
            Ok(more) => {
                more.into_iter().for_each(|(what, n)| *counts.entry(what).or_default() += n)
            }
            Err(why) => failures.push((seed, why)),
        }
        if bug.is_some() && !failures.is_empty() {
            break;
        }
    }
    (counts, failures)
}

#[test]
fn the_promises_hold_whatever_the_seed() {
    let given = std::env::var("STOKER_SEEDS").unwrap_or("0..300".to_owned());
    let number = |text: &str| text.parse::<u64>().expect("STOKER_SEEDS is like `42` or `0..1000`");
    let seeds = match given.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&given)..number(&given) + 1,
    };
    let (counts, failures) = run(seeds.clone(), None);
    println!("seeds {seeds:?}: {} failed; {counts:#?}", failures.len());
    assert!(failures.is_empty(), "replay one with `scripts/simulate SEED`: {failures:#?}");
    for fault in fate::FAULTS.into_iter().filter(|_| seeds.end - seeds.start >= 300) {
        assert!(counts.contains_key(fault.name()), "{fault:?} never happened");
    }
}

#[test]
fn a_seed_tells_the_same_story_each_time() {
    assert_eq!(run(0..5, None), run(0..5, None));
}

#[test]
fn the_checker_catches_each_planted_bug() {
    for (bug, expected) in [
        (Bug::AcknowledgesBeforeSyncing, "promise 1"),
        (Bug::StreamIsNotFenced, "promise 1"),
        (Bug::WorkerIgnoresItsLease, "promise 2"),
        (Bug::RankStartsAlone, "promise 5"),
        (Bug::OldLeaderStillActs, "promise 3"),
        (Bug::ProviderHidesAMachine, "promise 3"),
    ] {
        let (_, failures) = run(0..2000, Some(bug));
        println!("{bug:?}: {failures:?}");
        assert!(failures.iter().any(|(_, why)| why.starts_with(expected)), "{bug:?}: {failures:?}");
    }
}
