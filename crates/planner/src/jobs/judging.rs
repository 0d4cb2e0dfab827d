//! Holds a job's metrics to its gates, alone or with its other seeds'.

use stoker_common::{Cause, Function, GateResult, Job, Progress, Reason, Shared, State};

use crate::jobs::Change;
use crate::model::entry::Phase;

/// Why `runs` together fail, if they do.
pub(crate) fn judge_gates(gates: &mut [GateResult], runs: &[&Progress]) -> Option<Cause> {
    let miss = |it: &mut GateResult| it.judge(runs).map(|why| format!("`{}` ({why})", it.gate));
    let misses: Vec<_> = gates.iter_mut().filter_map(miss).collect();
    (!misses.is_empty())
        .then(|| Reason::GateMissed.because(format!("missed {}", misses.join(", "))))
}

/// An attempt that has resumed from a checkpoint keeps the least and greatest values of those before
/// it. One that has started again is another model's, and keeps nothing.
pub(super) fn carry_over(job: &Job, earlier: &Progress, progress: &mut Progress) {
    let halfway = earlier.step.map(|step| step / 2);
    if progress.first_step <= earlier.first_step.max(halfway) {
        return;
    }
    for statistic in job.judged().filter(|it| it.window.is_none()) {
        let (Ok((old, doubt)), Some(new)) = (statistic.read(earlier), statistic.value(progress))
        else {
            continue;
        };
        let is_beyond = match statistic.function {
            Some(Function::Min) => old.0 < new,
            Some(Function::Max) => old.0 > new,
            _ => false,
        };
        if is_beyond {
            let name = statistic.to_string();
            progress.doubts.remove(&name);
            progress.doubts.extend(doubt.map(|doubt| (name.clone(), doubt)));
            progress.statistics.insert(name, old);
        }
    }
    progress.first_step = earlier.first_step;
}

impl Change<'_> {
    /// It stays `running`, because a job that has succeeded has passed its gates.
    pub(super) fn await_seeds(&mut self) {
        let cause = Reason::AwaitingSeeds.because("done, and waiting for its other seeds");
        self.enter(Phase::AwaitingSeeds, State::Running, Some(cause));
    }

    /// Ends a job that has waited for its other seeds.
    pub(crate) fn judged(&mut self, gates: Shared<Vec<GateResult>>, miss: Option<Cause>) {
        let own = self.entry.job.attempts.last().and_then(|it| it.message.clone());
        self.entry.job.gates = gates;
        self.end_job(miss.unwrap_or(Reason::Completed.because(own.unwrap_or_default())), Some(0));
    }
}
