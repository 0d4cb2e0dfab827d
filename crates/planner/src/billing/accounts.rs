//! What each project has spent of its budget.

use std::collections::BTreeMap;

use stoker_common::api::Allowance;
use stoker_common::{Day, Job, Project, Timestamp};

use crate::billing::charges;
use crate::cluster::Cluster;
use crate::model::{Account, Book, Step};

#[derive(Clone, Default)]
pub(crate) struct Accounting {
    /// What each project has been charged in the month that starts on that day.
    spent: BTreeMap<(Day, Project), f64>,
    /// The midnight up to which every idle meter has been booked, once all have been looked at.
    pub(super) swept_until: Option<Timestamp>,
}

impl Accounting {
    /// Counts what has been stored against budgets.
    pub(crate) fn count(&mut self, book: &Book) {
        for (Account { day, project, .. }, spend) in book {
            if let Some(project) = project {
                let month = day.month().start;
                *self.spent.entry((month, project.clone())).or_default() += spend.total_cost();
            }
        }
    }

    /// Has `book` stored with this step.
    pub(super) fn post(&mut self, step: &mut Step, book: Book) {
        self.count(&book);
        for (account, spend) in book {
            *step.plan.spent.entry(account).or_default() += spend;
        }
    }

    /// Charges for a job's last attempt, which has ended.
    pub(crate) fn charge(&mut self, cluster: &Cluster, step: &mut Step, job: &Job) {
        let Some(attempt) = job.attempts.last() else { return };
        let mut book = Book::new();
        charges::enter_attempt(&mut book, cluster, (job, attempt), step.now);
        self.post(step, book);
    }

    pub(crate) fn allowance(
        &self,
        cluster: &Cluster,
        project: &Project,
        now: Timestamp,
    ) -> Option<Allowance> {
        let monthly_budget = cluster.config.project(project)?.monthly_budget?;
        let (month, live) = (Day::of(now).month(), charges::live(cluster, Some(project), now));
        let live = live.iter().filter(|(it, _)| it.project.is_some() && month.contains(&it.day));
        let spent = self.spent.get(&(month.start, project.clone())).copied().unwrap_or(0.0)
            + live.map(|(_, spend)| spend.total_cost()).sum::<f64>();
        Some(Allowance { monthly_budget, spent })
    }

    pub(crate) fn over_budget(
        &self,
        cluster: &Cluster,
        project: &Project,
        now: Timestamp,
    ) -> Option<String> {
        let Allowance { monthly_budget: budget, spent } = self.allowance(cluster, project, now)?;
        (spent >= budget).then(|| {
            format!(
                "project {project} has spent its `monthly_budget` of {} {budget}; it starts \
                 nothing until {}, unless the operator raises that",
                cluster.config.currency,
                Day::of(now).month().end
            )
        })
    }

    /// Keeps the projects that have spent their budgets from starting jobs until the month ends.
    pub(crate) fn check_budgets(&self, cluster: &mut Cluster, step: &mut Step) {
        let projects = step.config.projects.iter().flat_map(BTreeMap::keys);
        let why = |it: &Project| Some((it.clone(), self.over_budget(cluster, it, step.now)?));
        cluster.jobs.usage.overspent = projects.filter_map(why).collect();
        if !cluster.jobs.usage.overspent.is_empty() {
            step.wake_at(Day::of(step.now).month().end.start());
        }
    }
}
