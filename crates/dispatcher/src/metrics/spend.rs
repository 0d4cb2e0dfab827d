//! Spending, as counters that never fall.
//!
//! The books do fall a little, as when time that was taken for training turns out to have been
//! setup. Prometheus would take that for a restart, and count the whole sum again.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use stoker_common::PoolName;
use stoker_planner::Book;

use super::projects::{Projects, SHARED};

pub(super) const PARTS: [&str; 4] = ["training", "overhead", "boot", "idle"];

/// Hours and cost, by pool, project and part.
pub(super) type Sums = BTreeMap<(PoolName, String, &'static str), [f64; 2]>;

pub(super) fn add_up(sums: &mut Sums, book: &Book, projects: &Projects) {
    for (account, it) in book {
        let project = account.project.as_ref().map_or(SHARED.to_owned(), |it| projects.label(it));
        let hours = [it.training_hours, it.overhead_hours, it.boot_hours, it.idle_hours];
        let costs = [it.training_cost, it.overhead_cost, it.boot_cost, it.idle_cost];
        for ((part, hours), cost) in PARTS.into_iter().zip(hours).zip(costs) {
            let sum = sums.entry((account.pool.clone(), project.clone(), part)).or_default();
            *sum = [sum[0] + hours, sum[1] + cost];
        }
    }
}

#[derive(Default)]
pub(super) struct Meter(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    /// Since the dispatcher started.
    posted: Sums,
    /// The first reading, which has time that an earlier dispatcher has counted.
    first: Option<Sums>,
    highest: Sums,
}

impl Meter {
    pub(super) fn post(&self, book: &Book, projects: &Projects) {
        add_up(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner).posted, book, projects);
    }

    /// What has been spent since the first reading. Nothing may be posted between the making of
    /// `unposted` and this.
    pub(super) fn read(&self, unposted: &Book, projects: &Projects) -> Sums {
        let Readings { posted, first, highest } =
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Whose a boot is, is known only at its end, and a counter could not give it back.
        let mut settled = unposted.clone();
        settled.values_mut().for_each(|it| (it.boot_hours, it.boot_cost) = (0.0, 0.0));
        let mut now = posted.clone();
        add_up(&mut now, &settled, projects);
        let first = first.get_or_insert_with(|| now.clone());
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
    use stoker_common::api::Spend;
    use stoker_planner::Account;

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
        let read = |unposted| total(&meter.read(&idle(unposted), &projects));
        assert_eq!([read(100.0), read(103.0), read(102.0)], [0.0, 3.0, 3.0]);
        meter.post(&idle(104.0), &projects);
        assert_eq!(read(1.0), 5.0);
    }

    #[test]
    fn a_boot_that_turns_out_to_be_a_project_s_is_counted_once() {
        let (meter, projects) = (Meter::default(), Projects::new(&Default::default()));
        let boot = |project, boot_cost| book(project, Spend { boot_cost, ..Spend::default() });
        meter.read(&Book::new(), &projects);
        meter.read(&boot(None, 5.0), &projects);
        meter.post(&boot(Some("vision"), 6.0), &projects);
        assert_eq!(total(&meter.read(&Book::new(), &projects)), 6.0);
    }
}
