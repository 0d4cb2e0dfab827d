//! What an attempt holds while it is live.

use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use stoker_common::{Attempt, Bytes, Cpus, Gpus, PoolName, Project, Resources};

/// An amount of what a node shares out. It sorts by GPUs first, and arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quantity {
    pub(crate) gpus: Gpus,
    memory: u64,
    cpus: u64,
    pub(crate) attempts: u64,
}

impl Quantity {
    pub(crate) fn new(resources: Resources, attempts: u32) -> Self {
        let Resources { gpus, cpus: Cpus(cpus), memory: Bytes(memory) } = resources;
        Self { gpus, memory, cpus, attempts: attempts.into() }
    }

    pub(crate) fn resources(self) -> Resources {
        Resources { gpus: self.gpus, cpus: Cpus(self.cpus), memory: Bytes(self.memory) }
    }

    pub(crate) fn fits_in(self, room: Self) -> bool {
        self - room == Self::default()
    }

    fn zip(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            gpus: Gpus(with(self.gpus.0, other.gpus.0)),
            memory: with(self.memory, other.memory),
            cpus: with(self.cpus, other.cpus),
            attempts: with(self.attempts, other.attempts),
        }
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

/// What some attempts hold of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Holding {
    pub(crate) total: Quantity,
    /// How much of that is on each card that is shared. Each project numbers its own cards.
    cards: BTreeMap<(Project, u32), Gpus>,
}

impl Holding {
    /// One worker's. It has a `card` if it has only part of a GPU.
    pub(crate) fn new(project: &Project, resources: Resources, card: Option<u32>) -> Self {
        let cards = card.map(|card| ((project.clone(), card), resources.gpus));
        Self { total: Quantity::new(resources, 1), cards: cards.into_iter().collect() }
    }

    /// What is not to be had by a job that needs a card of its own. That is all of each shared one.
    pub(crate) fn footprint(&self) -> Quantity {
        let rest = self.cards.values().map(|&used| Gpus::whole(used.cards()) - used);
        Quantity { gpus: rest.fold(self.total.gpus, Gpus::add), ..self.total }
    }

    /// The room that is left on each of a project's cards.
    pub(crate) fn room_on_cards(&self, project: &Project) -> impl Iterator<Item = (Gpus, u32)> {
        let own = self.cards.iter().filter(move |((owner, _), _)| owner == project);
        own.map(|(&(_, card), &used)| (Gpus::whole(1) - used, card))
    }

    /// The fullest of a project's cards that has room for `part`, or else a new one.
    pub(crate) fn card_for(&self, project: &Project, part: Gpus) -> Option<u32> {
        let fullest = self.room_on_cards(project).filter(|&(room, _)| room >= part).min();
        let is_unused = |&card: &u32| !self.cards.contains_key(&(project.clone(), card));
        fullest.map(|(_, card)| card).or_else(|| (0..).find(is_unused))
    }

    pub(crate) fn is_shared_beyond(&self, project: &Project) -> bool {
        self.cards.keys().any(|(owner, _)| owner != project)
    }
}

impl AddAssign<&Self> for Holding {
    fn add_assign(&mut self, other: &Self) {
        self.total = self.total + other.total;
        for (card, &part) in &other.cards {
            self.cards.entry(card.clone()).and_modify(|it| *it = *it + part).or_insert(part);
        }
    }
}

impl SubAssign<&Self> for Holding {
    fn sub_assign(&mut self, other: &Self) {
        self.total = self.total - other.total;
        for (card, &part) in &other.cards {
            self.cards.entry(card.clone()).and_modify(|it| *it = *it - part);
        }
        self.cards.retain(|_, used| *used > 0);
    }
}

/// One attempt's part of each of its nodes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub(crate) pool: PoolName,
    /// It is empty until an executor that places attempts itself has said where this one is.
    pub(crate) parts: BTreeMap<String, Holding>,
}

impl Allocation {
    pub(crate) fn of(project: &Project, attempt: &Attempt) -> Self {
        let mut parts = BTreeMap::<_, Holding>::new();
        for node in attempt.nodes() {
            *parts.entry(node.clone()).or_default() +=
                &Holding::new(project, attempt.resources, attempt.card);
        }
        Self { pool: attempt.pool.clone(), parts }
    }

    pub(crate) fn on(&self, node: &str) -> Holding {
        self.parts.get(node).cloned().unwrap_or_default()
    }
}
