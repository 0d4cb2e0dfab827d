//! What each project and sweep holds, which decides whose turn it is and who has had enough.

use std::collections::BTreeMap;

use stoker_common::config::Config;
use stoker_common::{Cause, Gpus, JobId, PoolName, Project, Reason};

use crate::jobs::SchedulingClass;

/// A project's part in a pool. The smaller goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Share {
    /// GPUs, with a job that has none counting as one.
    held: Gpus,
    /// When it last started a job. This is what makes projects take turns on a single GPU.
    turn: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Usage {
    shares: BTreeMap<(PoolName, Project), Share>,
    gpus: BTreeMap<Project, Gpus>,
    /// How many live attempts have part of a GPU. No count is zero.
    sharers: BTreeMap<(PoolName, Project), u32>,
    /// The live attempts of each sweep that has a limit. No count is zero.
    sweeps: BTreeMap<JobId, u32>,
    turns: u64,
    /// The projects that may start nothing, with why.
    pub(crate) overspent: BTreeMap<Project, String>,
}

impl Usage {
    pub(crate) fn allocate(&mut self, class: &SchedulingClass) {
        let share = self.share_mut(class);
        share.held = share.held + class.needs.weight();
        self.reserve_quota(class);
        self.reserve_shards(class);
        if let Some((sweep, _)) = class.sweep {
            *self.sweeps.entry(sweep).or_default() += 1;
        }
    }

    pub(crate) fn release(&mut self, class: &SchedulingClass) {
        let share = self.share_mut(class);
        share.held = share.held - class.needs.weight();
        self.gpus
            .entry(class.project.clone())
            .and_modify(|held| *held = *held - class.needs.all_gpus());
        if class.needs.gpus.is_fraction() {
            count_down(&mut self.sharers, &(class.pool.clone(), class.project.clone()));
        }
        class.sweep.inspect(|(sweep, _)| count_down(&mut self.sweeps, sweep));
    }

    pub(crate) fn note_turn(&mut self, class: &SchedulingClass) {
        self.turns += 1;
        self.share_mut(class).turn = self.turns;
    }

    /// Counts one more job of the class as started.
    pub(crate) fn serve(&mut self, class: &SchedulingClass) {
        self.allocate(class);
        self.note_turn(class);
    }

    /// Over pools that draw on the same GPUs.
    pub(crate) fn share(&self, pools: &[PoolName], project: &Project) -> Share {
        let shares =
            pools.iter().filter_map(|pool| self.shares.get(&(pool.clone(), project.clone())));
        shares.fold(Share::default(), |sum, it| Share {
            held: sum.held + it.held,
            turn: sum.turn.max(it.turn),
        })
    }

    /// Keeps part of a project's quota for a job that is waiting for it.
    pub(crate) fn reserve_quota(&mut self, class: &SchedulingClass) {
        let held = self.gpus.entry(class.project.clone()).or_default();
        *held = *held + class.needs.all_gpus();
    }

    /// Keeps other projects from sharing a Slurm pool's cards.
    pub(crate) fn reserve_shards(&mut self, class: &SchedulingClass) {
        if class.needs.gpus.is_fraction() {
            *self.sharers.entry((class.pool.clone(), class.project.clone())).or_default() += 1;
        }
    }

    /// The limit of its project or sweep that keeps one more job of the class from starting.
    pub(crate) fn limit(&self, config: &Config, class: &SchedulingClass) -> Option<Cause> {
        let project = &class.project;
        if let Some(message) = self.overspent.get(project) {
            return Some(Reason::OverBudget.because(message));
        }
        let quota = config.project(project).and_then(|settings| settings.max_gpus);
        let (held, needs) =
            (self.gpus.get(project).copied().unwrap_or_default(), class.needs.all_gpus());
        if let Some(quota) = quota.filter(|&quota| needs > 0 && held + needs > quota) {
            return Some(Reason::GpuQuota.because(format!(
                "the job's {needs} GPU would take project {project} past its `max_gpus` of {quota}"
            )));
        }
        // Slurm chooses the card, and would put two projects on one.
        let partition = |pool| Some(&config.pools.get(pool)?.slurm.as_ref()?.partition);
        if let Some(own) = partition(&class.pool).filter(|_| needs.is_fraction())
            && self.sharers.keys().any(|(pool, it)| it != project && partition(pool) == Some(own))
        {
            return Some(Reason::PoolFull.because(format!(
                "one project at a time shares the GPUs of {}, and it is another's turn",
                class.pool
            )));
        }
        let (sweep, most) = class.sweep?;
        (self.sweeps.get(&sweep) >= Some(&most)).then(|| {
            Reason::ParallelLimit
                .because(format!("the sweep runs {most} at once, which is its `parallel`"))
        })
    }

    fn share_mut(&mut self, class: &SchedulingClass) -> &mut Share {
        self.shares.entry((class.pool.clone(), class.project.clone())).or_default()
    }
}

fn count_down<K: Ord>(counts: &mut BTreeMap<K, u32>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}
