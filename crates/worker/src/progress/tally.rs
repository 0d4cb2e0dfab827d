//! Works statistics out as a metric's values arrive, so that they are over every one of them.

use std::collections::VecDeque;

use stoker_common::{Doubt, Function, Metric, Statistic, Trail};

use super::Value;

/// The statistics that a job is judged by.
#[derive(Default)]
pub(crate) struct Wanted {
    pub(crate) statistics: Vec<Statistic>,
    pub(crate) pruned_by: Option<Statistic>,
}

/// What is kept of one metric's values.
#[derive(Default)]
pub(super) struct Tally {
    all: Fold,
    /// As many of the last as the longest window takes.
    recent: VecDeque<Value>,
    pub(super) first_step: Option<u64>,
    pub(super) trail: Trail,
    bar: Bar,
}

/// How a bar has shown the metric.
#[derive(Default)]
struct Bar {
    step: Option<u64>,
    /// How many steps it has been drawn at since the one at which the value last changed.
    held: u32,
    /// The value has changed at two steps in a row, so it is one for each step.
    is_for_each_step: bool,
}

impl Tally {
    /// A bar shows a value until there is another, and an epoch's loss counts only once. A value for
    /// each step counts again at each step that leaves it as it was, as a reward at its ceiling does.
    pub(super) fn add_frame(
        &mut self,
        name: &str,
        value: Value,
        step: Option<u64>,
        wanted: &Wanted,
    ) {
        if step != self.bar.step {
            if let Some(last) =
                self.last().filter(|_| self.bar.is_for_each_step && self.bar.held > 0)
            {
                self.add(name, last, self.bar.step, wanted);
            }
            (self.bar.step, self.bar.held) = (step, self.bar.held + 1);
        }
        if self.last() != Some(value) {
            self.bar.is_for_each_step |= self.bar.held == 1 && self.all.count > 0;
            self.bar.held = 0;
            self.add(name, value, step, wanted);
        }
    }

    pub(super) fn add(&mut self, name: &str, value: Value, step: Option<u64>, wanted: &Wanted) {
        let is_its = |it: &&Statistic| super::may_mean(&it.metric, name);
        let windows = wanted.statistics.iter().filter(is_its).filter_map(|it| it.window);
        if self.all.count == 0 {
            self.first_step = step;
        }
        self.all = self.all.and(value);
        self.recent.truncate(windows.max().unwrap_or(1) - 1);
        self.recent.push_front(value);
        if let Some(value) = wanted.pruned_by.as_ref().filter(is_its).and_then(|it| self.get(it)) {
            self.trail.add(step.unwrap_or(self.all.count), value.number);
        }
    }

    fn last(&self) -> Option<Value> {
        self.recent.front().copied()
    }

    /// With fewer values than its window, it is over those that there are.
    pub(super) fn get(&self, statistic: &Statistic) -> Option<Value> {
        let last = |count| self.recent.iter().take(count).copied().fold(Fold::default(), Fold::and);
        let fold = statistic.window.map_or(self.all, last);
        let (least, most) = fold.extremes?;
        match statistic.function {
            None | Some(Function::Last) => self.last(),
            Some(Function::Min) => Some(least),
            Some(Function::Max) => Some(most),
            Some(Function::Mean) => {
                let mean = fold.origin + fold.excess / fold.count as f64;
                Some(Value { number: Metric(mean), doubt: fold.doubt })
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Fold {
    count: u64,
    /// A value that is not a number stays as both, because a run that has diverged must not pass.
    extremes: Option<(Value, Value)>,
    /// The sum is taken from the first value, so the mean of equal values is exactly that value.
    origin: f64,
    excess: f64,
    doubt: Option<Doubt>,
}

impl Fold {
    fn and(self, value: Value) -> Self {
        let ((least, most), Metric(number)) =
            (self.extremes.unwrap_or((value, value)), value.number);
        let pick = |is_beyond: bool, old| if is_beyond || number.is_nan() { value } else { old };
        let origin = if self.count == 0 && number.is_finite() { number } else { self.origin };
        Self {
            count: self.count + 1,
            extremes: Some((
                pick(number < least.number.0, least),
                pick(number > most.number.0, most),
            )),
            origin,
            excess: self.excess + (number - origin),
            doubt: Doubt::greater(self.doubt, value.doubt),
        }
    }
}
