//! The clock, and every choice that a seed makes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use super::STORM;
use crate::util::lock;

macro_rules! faults {
    ($($fault:ident: $odds:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Fault { $($fault),* }

        pub(super) const FAULTS: [Fault; [$($odds),*].len()] = [$(Fault::$fault),*];

        impl Fault {
            pub(super) fn name(self) -> &'static str {
                [$(stringify!($fault)),*][self as usize]
            }

            /// It comes once in this many chances, before the seed has its say.
            fn odds(self) -> u32 {
                [$($odds),*][self as usize]
            }
        }
    };
}

faults! {
    CrashBetweenTurns: 300,
    CrashBeforeAppend: 150,
    CrashBeforeSync: 100,
    CrashAfterSync: 100,
    CrashBeforeEffects: 150,
    Pause: 120,
    DiskLost: 4,
    ClockJump: 150,
    AppendLost: 25,
    AppendLate: 25,
    AppendUnanswered: 25,
    StrayMessage: 60,
    StreamDown: 300,
    MessageLost: 12,
    MessageLate: 12,
    MessageRepeated: 12,
    ApiServerDown: 200,
    WatchLate: 4,
    ProviderFails: 8,
    ProviderUnanswered: 8,
    OutOfStock: 10,
    MachineStillborn: 12,
    NodeVanishes: 300,
    NodePartitioned: 120,
    NodeLosesPower: 300,
    EveryNodeCutOff: 200,
    DispatcherCutOff: 200,
    PodEvicted: 200,
    PodDeleted: 120,
    WorkerKilled: 200,
}

/// Something wrong that is put in on purpose, to show that it would be noticed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    AcknowledgesBeforeSyncing,
    StreamIsNotFenced,
    WorkerIgnoresItsLease,
    RankStartsAlone,
    OldLeaderStillActs,
    ProviderHidesAMachine,
}

struct State {
    random: fastrand::Rng,
    now: u64,
    counts: BTreeMap<&'static str, u64>,
}

#[derive(Clone)]
pub(super) struct Fate {
    state: Arc<Mutex<State>>,
    /// Each seed leaves some faults out and makes others common, which finds more than an even mix.
    weights: Arc<[u32]>,
    bug: Option<Bug>,
    is_told: bool,
}

impl Fate {
    pub(super) fn new(seed: u64, bug: Option<Bug>, is_told: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let weights = FAULTS.iter().map(|_| [0, 0, 1, 1, 3][random.usize(..5)]).collect();
        let state = Arc::new(Mutex::new(State { random, now: 0, counts: BTreeMap::new() }));
        Self { state, weights, bug, is_told }
    }

    pub(super) fn calm() -> Self {
        Self { weights: [0; FAULTS.len()].into(), ..Self::new(0, None, false) }
    }

    pub(super) fn tick(&self) {
        lock(&self.state).now += 1;
    }

    pub(super) fn now(&self) -> u64 {
        lock(&self.state).now
    }

    pub(super) fn is_calm(&self) -> bool {
        self.now() > STORM
    }

    pub(super) fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    pub(super) fn between(&self, range: RangeInclusive<u64>) -> u64 {
        lock(&self.state).random.u64(range)
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.between(0..=choices.len() as u64 - 1) as usize]
    }

    pub(super) fn strikes(&self, fault: Fault) -> bool {
        let weight = self.weights[fault as usize];
        let strikes =
            weight > 0 && !self.is_calm() && self.between(1..=fault.odds().into()) <= weight.into();
        if strikes {
            self.count(fault.name());
            if !fault.name().starts_with("Message") && !matches!(fault, Fault::WatchLate) {
                self.tell(format_args!("FAULT {fault:?}"));
            }
        }
        strikes
    }

    /// When each copy of a message that is sent now arrives.
    pub(super) fn arrivals(&self) -> Vec<u64> {
        let late = || self.now() + self.between(1..=10);
        let first = if self.strikes(Fault::MessageLate) { late() } else { self.now() };
        let first = (!self.strikes(Fault::MessageLost)).then_some(first);
        first.into_iter().chain(self.strikes(Fault::MessageRepeated).then(late)).collect()
    }

    pub(super) fn count(&self, what: &'static str) {
        *lock(&self.state).counts.entry(what).or_default() += 1;
    }

    pub(super) fn counts(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.state).counts.clone()
    }

    pub(super) fn tell(&self, what: impl Display) {
        if self.is_told {
            println!("{:>5}s {what}", self.now());
        }
    }
}

/// Messages on their way, which may be lost, late or repeated.
pub(super) struct Wire<T>(Vec<(u64, T)>);

impl<T> Default for Wire<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> Wire<T> {
    pub(super) fn send(&mut self, fate: &Fate, message: T) {
        self.0.extend(fate.arrivals().into_iter().map(|at| (at, message.clone())));
    }

    pub(super) fn arrived(&mut self, fate: &Fate) -> Vec<T> {
        let now = fate.now();
        self.0.extract_if(.., |(at, _)| *at <= now).map(|(_, message)| message).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
