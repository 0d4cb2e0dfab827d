//! How the statistic that a sweep is ranked by has moved, for early stopping to compare trials by.

use serde::{Deserialize, Serialize};

use crate::Metric;

/// A statistic's value at each of a bounded number of steps, in order. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trail(Vec<(u64, Metric)>);

impl Trail {
    const MAX_POINTS: usize = 100;

    /// Whether it has no points.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The furthest step, with its value.
    pub fn last(&self) -> Option<(u64, f64)> {
        self.0.last().map(|&(step, value)| (step, value.0))
    }

    /// A step that goes back is left out, because no other trial's could be called equal to it.
    pub fn add(&mut self, step: u64, value: Metric) {
        self.0.pop_if(|last| last.0 == step);
        if self.0.last().is_none_or(|last| last.0 < step) {
            self.0.push((step, value));
        }
        if self.0.len() > Self::MAX_POINTS {
            let stride = (step - self.0[0].0).div_ceil(64).next_power_of_two();
            self.0.dedup_by(|next, kept| next.0 / stride == kept.0 / stride && next.0 != step);
        }
    }

    /// Its value at `step`, on the line between the points on either side.
    pub fn at(&self, step: u64) -> Option<f64> {
        let next = self.0.partition_point(|point| point.0 < step);
        let &(to, Metric(after)) = self.0.get(next)?;
        if to == step {
            return Some(after);
        }
        let (from, Metric(before)) = self.0[next.checked_sub(1)?];
        Some(before + (after - before) * ((step - from) as f64 / (to - from) as f64))
    }

    /// Takes a worker's whole trail, which job code can forge. What an earlier attempt did before
    /// that begins is kept.
    pub fn continue_with(&mut self, latest: &Self) {
        let Some(&(first, _)) = latest.0.first() else { return };
        self.0.retain(|point| point.0 < first);
        latest.0.iter().for_each(|&(step, value)| self.add(step, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_trail_stays_short_and_even_and_a_resumed_one_keeps_its_start() {
        let line = |steps: std::ops::Range<u64>, slope: f64| {
            let mut trail = Trail::default();
            steps.for_each(|step| trail.add(step, Metric(step as f64 * slope)));
            trail
        };
        let mut trail = line(7..100_000, 1.0);
        assert!(trail.0.len() <= 100 && trail.0.windows(2).all(|it| it[1].0 - it[0].0 <= 2048));
        trail.continue_with(&line(60_000..70_000, 2.0));
        trail.add(5, Metric(0.0));
        let values = [6, 7, 30_001, 65_001, 70_000].map(|step| trail.at(step).map(f64::round));
        assert_eq!(values, [None, Some(7.0), Some(30_001.0), Some(130_002.0), None]);
    }
}
