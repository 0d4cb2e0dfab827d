//! Keeps each metric's curve in a bounded number of points, and sends the curves now and then.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::{History, Metric, Series};

use crate::client::{Client, Failure};
use crate::latest::Latest;
use crate::lock;

/// The curves are sent this often at first, and thin out to the second.
const PACE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

#[derive(Clone, Copy)]
struct Point {
    /// Its place among all the points ever offered.
    index: u64,
    time: Duration,
    step: Option<u64>,
    value: Metric,
}

/// Keeps every point whose index is a multiple of a stride that doubles when the curve is full.
#[derive(Default)]
struct Curve {
    points: Vec<Point>,
    doublings: u32,
    /// The point at which the metric first diverged, which is never dropped.
    diverged_at: Option<u64>,
}

impl Curve {
    fn add(&mut self, time: Duration, step: Option<u64>, value: Metric) {
        let last = self.points.last().copied();
        // A bar is often drawn several times for one step.
        let is_redrawn =
            step.is_some() && last.is_some_and(|it| (it.step, it.value) == (step, value));
        if is_redrawn {
            return;
        }
        let index = last.map_or(0, |last| last.index + 1);
        if !value.0.is_finite() {
            self.diverged_at.get_or_insert(index);
        }
        if last.is_some_and(|last| !self.keeps(last.index)) {
            self.points.pop();
        }
        if self.points.len() == Series::MAX_POINTS {
            self.doublings += 1;
            let points = std::mem::take(&mut self.points).into_iter();
            self.points = points.filter(|point| self.keeps(point.index)).collect();
        }
        self.points.push(Point { index, time, step, value });
    }

    fn keeps(&self, index: u64) -> bool {
        index.trailing_zeros() >= self.doublings || self.diverged_at == Some(index)
    }
}

#[derive(Default)]
pub(crate) struct Curves(BTreeMap<String, Curve>);

impl Curves {
    pub(crate) fn add(&mut self, name: String, time: Duration, step: Option<u64>, value: Metric) {
        self.0.entry(name).or_default().add(time, step, value);
    }

    pub(crate) fn series(&self) -> BTreeMap<String, Series> {
        let series = |Curve { points, .. }: &Curve| Series {
            time_s: points.iter().map(|it| it.time.as_millis() as f64 / 1000.0).collect(),
            step: points.iter().map(|it| it.step).collect(),
            value: points.iter().map(|it| it.value).collect(),
        };
        self.0.iter().map(|(name, curve)| (name.clone(), series(curve))).collect()
    }
}

/// Sends the history whenever it has changed.
pub(crate) struct Courier {
    latest: Arc<Latest>,
    /// Locked during a call, so that an older history cannot overtake a newer one.
    sent: Mutex<History>,
}

impl Courier {
    pub(crate) fn new(latest: Arc<Latest>) -> Self {
        Self { latest, sent: Mutex::default() }
    }

    pub(crate) fn send(&self, client: &Client) -> Result<(), Failure> {
        let mut sent = lock(&self.sent);
        let history = self.latest.history();
        if history != *sent {
            client.history(&history)?;
            *sent = history;
        }
        Ok(())
    }

    pub(crate) fn send_regularly(&self, client: &Client) {
        let began = Instant::now();
        while !matches!(self.send(client), Err(Failure::Gone)) {
            std::thread::sleep((began.elapsed() / 20).clamp(PACE.0, PACE.1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_keeps_its_ends_its_first_nan_and_even_steps_between() {
        let mut curves = Curves::default();
        for step in 0..100_003 {
            let value = Metric(if step == 777 { f64::NAN } else { step as f64 });
            curves.add("loss".into(), Duration::ZERO, Some(step), value);
        }
        let steps: Vec<_> = curves.series()["loss"].step.iter().flatten().copied().collect();
        let mut expected: Vec<_> = (0..100_003).step_by(512).chain([777, 100_002]).collect();
        expected.sort();
        assert_eq!(steps, expected);
    }
}
