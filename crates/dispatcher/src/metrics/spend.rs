//! Spending, as counters that never fall.
//!
//! The books do fall a little, as when time that was taken for training turns out to have been
//! setup. Prometheus would take that for a restart, and count the whole sum again.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use stoker_common::api::Spend;
use stoker_common::{Day, PoolName};
use stoker_planner::{Account, Book};

use super::projects::{Projects, SHARED};
use crate::util::lock;

pub(super) const PARTS: [&str; 5] = ["training", "overhead", "boot", "idle", "build"];

/// Hours and cost, by pool, project and part.
pub(super) type Sums = BTreeMap<(PoolName, String, &'static str), [f64; 2]>;

fn add_up<'a>(
    sums: &mut Sums,
    book: impl IntoIterator<Item = (&'a Account, &'a Spend)>,
    projects: &Projects,
) {
    for (account, it) in book {
        let project = account.project.as_ref().map_or(SHARED.to_owned(), |it| projects.label(it));
        for (part, [hours, cost]) in PARTS.into_iter().zip(it.parts()) {
            let sum = sums.entry((account.pool.clone(), project.clone(), part)).or_default();
            *sum = [sum[0] + hours, sum[1] + cost];
        }
    }
}

/// What has been committed, so that a scrape need not read the store.
#[derive(Clone, Default)]
pub(crate) struct Posted {
    /// Since the dispatcher started.
    recent: Sums,
    /// By the first day of the month.
    months: BTreeMap<Day, Sums>,
}

impl Posted {
    /// All that has been spent in the month of `today`.
    pub(super) fn month(mut self, today: Day, unposted: &Book, projects: &Projects) -> Sums {
        self.add_to_months(unposted, projects);
        self.months.remove(&today.month().start).unwrap_or_default()
    }

    fn add_to_months(&mut self, book: &Book, projects: &Projects) {
        for line @ (account, _) in book {
            add_up(self.months.entry(account.day.month().start).or_default(), [line], projects);
        }
    }
}

#[derive(Default)]
pub(super) struct Meter {
    posted: Mutex<Posted>,
    /// The first reading, which has time that an earlier dispatcher has counted.
    first: OnceLock<Sums>,
    highest: Mutex<Sums>,
}

impl Meter {
    pub(super) fn carry_over(&self, book: &Book, projects: &Projects) {
        lock(&self.posted).add_to_months(book, projects);
    }

    pub(super) fn post(&self, book: &Book, projects: &Projects) {
        let mut posted = lock(&self.posted);
        add_up(&mut posted.recent, book, projects);
        posted.add_to_months(book, projects);
    }

    pub(super) fn posted(&self) -> Posted {
        lock(&self.posted).clone()
    }

    /// What has been spent since the first reading. `posted` and `unposted` must be of one turn.
    pub(super) fn read(&self, posted: &Posted, unposted: &Book, projects: &Projects) -> Sums {
        // Whose a boot is, is known only at its end, and a counter could not give it back.
        let mut settled = unposted.clone();
        settled.values_mut().for_each(|it| (it.boot_hours, it.boot_cost) = (0.0, 0.0));
        let mut now = posted.recent.clone();
        add_up(&mut now, &settled, projects);
        let (first, mut highest) = (self.first.get_or_init(|| now.clone()), lock(&self.highest));
        for (key, sum) in now {
            let before = first.get(&key).copied().unwrap_or_default();
            let most = highest.entry(key).or_default();
            *most = [0, 1].map(|index| most[index].max(sum[index] - before[index]));
        }
        highest.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn book(project: Option<&str>, spend: Spend) -> Book {
        let account = Account {
            day: "2027-01-01".parse().unwrap(),
            project: project.map(|it| it.parse().unwrap()),
            pool: "p".parse().unwrap(),
        };
        Book::from([(account, spend)])
    }

    fn total(sums: &Sums) -> f64 {
        sums.values().map(|[_, cost]| cost).sum()
    }

    #[test]
    fn a_counter_starts_at_zero_and_waits_out_a_fall() {
        let (meter, projects) = (Meter::default(), Projects::new(&Default::default()));
        let idle = |idle_cost| book(None, Spend { idle_cost, ..Spend::default() });
        let read = |unposted| total(&meter.read(&meter.posted(), &idle(unposted), &projects));
        assert_eq!([read(100.0), read(103.0), read(102.0)], [0.0, 3.0, 3.0]);
        meter.post(&idle(104.0), &projects);
        assert_eq!(read(1.0), 5.0);
    }

    #[test]
    fn a_month_has_what_an_earlier_dispatcher_spent_and_nothing_of_another_month() {
        let (meter, projects) = (Meter::default(), Projects::new(&Default::default()));
        let idle = |idle_cost| book(None, Spend { idle_cost, ..Spend::default() });
        meter.carry_over(&idle(100.0), &projects);
        meter.post(&idle(20.0), &projects);
        let month =
            |day: &str| total(&meter.posted().month(day.parse().unwrap(), &idle(3.0), &projects));
        assert_eq!([month("2027-01-31"), month("2027-02-01")], [123.0, 0.0]);
    }

    #[test]
    fn a_boot_that_turns_out_to_be_a_project_s_is_counted_once() {
        let (meter, projects) = (Meter::default(), Projects::new(&Default::default()));
        let boot = |project, boot_cost| book(project, Spend { boot_cost, ..Spend::default() });
        meter.read(&meter.posted(), &Book::new(), &projects);
        meter.read(&meter.posted(), &boot(None, 5.0), &projects);
        meter.post(&boot(Some("vision"), 6.0), &projects);
        assert_eq!(total(&meter.read(&meter.posted(), &Book::new(), &projects)), 6.0);
    }
}
