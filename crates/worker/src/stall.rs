//! Watches for a job that holds its GPU and does nothing.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_common::GpuUse;
use stoker_common::protocol::{Quiet, Stall};

use crate::gpus::Gpus;
use crate::latest::Latest;
use crate::spool::Spool;
use crate::supervisor::Event;
use crate::{lock, processes};

/// The time between two looks, unless the job's limit calls for less.
const INTERVAL: Duration = Duration::from_secs(5);
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
/// The first look comes soon, but a job that ends at once is spared it.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
/// A loop that only polls for something uses less of a core than this.
const BUSY_CORES: f64 = 0.1;
/// A quiet download writes more bytes a second than this.
const BUSY_BYTES: f64 = 10_000.0;

pub(crate) struct Watchdog {
    pub(crate) limits: Stall,
    /// One rank may wait quietly for another, so the dispatcher judges them all together.
    pub(crate) is_a_rank: bool,
    pub(crate) latest: Arc<Latest>,
    pub(crate) gpus: Option<Arc<Mutex<Gpus>>>,
    pub(crate) spool: Arc<Spool>,
}

/// What one look has found.
#[derive(Clone, Default)]
struct Activity {
    has_written: bool,
    has_progress: bool,
    is_computing: bool,
    /// It may be a visitor who is using the GPU.
    has_visitor: bool,
    /// `None` if the job has no GPU, or none whose readings are about it alone.
    gpu: Option<GpuUse>,
}

#[derive(Default)]
struct IdleTimer {
    length: Duration,
    has_used_gpu: bool,
    /// How much longer the job may stay as it is, unless it is busy.
    left: Option<Duration>,
}

impl IdleTimer {
    /// Returns the limit that the job is now past, if any.
    fn note(
        &mut self,
        activity: &Activity,
        elapsed: Duration,
        limits: Stall,
    ) -> Option<stoker_common::Duration> {
        let utilization = activity.gpu.as_ref().and_then(|gpu| gpu.utilization);
        self.has_used_gpu |= utilization > Some(0) && !activity.has_visitor;
        let is_unread = |gpu: &GpuUse| gpu.utilization.is_none() && gpu.fault.is_none();
        // A job that works without its GPU is not hung; one that has left its GPU and spins is.
        let is_active = utilization > Some(0)
            || activity.gpu.as_ref().is_some_and(is_unread)
            || (activity.is_computing && !self.has_used_gpu);
        self.length =
            if is_active || activity.has_written { Duration::ZERO } else { self.length + elapsed };
        let limit =
            if activity.has_progress || self.has_used_gpu { limits.later } else { limits.at_first };
        self.left = (!is_active).then(|| limit.to_std().saturating_sub(self.length));
        (self.length >= limit.to_std()).then_some(limit)
    }
}

impl Watchdog {
    /// Runs for as long as the worker does.
    pub(crate) fn keep(self, events: &Sender<Event>) {
        let shortest = self.limits.later.min(self.limits.at_first).to_std() / 4;
        let interval = shortest.clamp(LEAST_INTERVAL, INTERVAL);
        let (mut idle_timer, mut looked, mut pause) =
            (IdleTimer::default(), Instant::now(), interval.min(FIRST_INTERVAL));
        let is_shared = self.gpus.as_ref().is_some_and(|gpus| lock(gpus).are_shared);
        let (mut writes, mut work, mut silence) = (0, [0; 2], Duration::ZERO);
        loop {
            std::thread::sleep(std::mem::replace(&mut pause, interval));
            let before = self.latest.renewal().progress;
            let gpu = self.gpus.as_ref().map(|gpus| lock(gpus).read());
            if let Some(reading) = gpu.clone() {
                let was_sound = before.gpu.as_ref().is_none_or(|gpu| gpu.fault.is_none());
                if let Some(fault) = reading.fault.as_ref().filter(|_| was_sound) {
                    self.spool.note(format_args!("a GPU has a fault: {fault}"));
                }
                self.latest.note_gpus(reading);
            }
            let elapsed = std::mem::replace(&mut looked, Instant::now()).elapsed();
            let earlier = std::mem::replace(&mut work, processes::work_done());
            let [ticks, bytes] = [0, 1]
                .map(|it| work[it].saturating_sub(earlier[it]) as f64 / elapsed.as_secs_f64());
            let activity = Activity {
                has_written: self.latest.has_written(&mut writes),
                has_progress: before.step.is_some() || !before.metrics.is_empty(),
                is_computing: ticks / 100.0 > BUSY_CORES || bytes > BUSY_BYTES,
                has_visitor: processes::was_visited_within(INTERVAL),
                gpu: gpu.filter(|_| !is_shared),
            };
            let limit = idle_timer.note(&activity, elapsed, self.limits);
            silence = if activity.has_written { Duration::ZERO } else { silence + elapsed };
            let quiet =
                Quiet { silent_for: silence.into(), stalls_in: idle_timer.left.map(Into::into) };
            let verdict = (silence >= self.limits.later.to_std(), limit.is_some());
            self.latest.note_quiet(
                writes,
                quiet,
                if self.is_a_rank { verdict } else { (false, false) },
            );
            if let Some(limit) = limit.filter(|_| !self.is_a_rank) {
                let _ = events.send(Event::Stalled(limit));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(utilization: Option<u32>) -> Activity {
        Activity { gpu: Some(GpuUse { utilization, ..GpuUse::default() }), ..Activity::default() }
    }

    /// After how many minutes of `then` the job has stalled, if it ever does.
    fn minutes(first: Activity, then: Activity) -> Option<usize> {
        let [at_first, later] = [30, 10].map(stoker_common::Duration::minutes);
        let mut idle_timer = IdleTimer::default();
        let mut note = |activity: &Activity| {
            idle_timer.note(activity, Duration::from_secs(60), Stall { at_first, later })
        };
        note(&Activity { has_written: true, ..first });
        (1..1000).find(|_| note(&then).is_some())
    }

    #[test]
    fn f21_start_up_has_its_own_allowance() {
        assert_eq!(minutes(gpu(Some(90)), gpu(Some(0))), Some(10));
        assert_eq!(
            minutes(gpu(Some(0)), Activity { has_progress: true, ..gpu(Some(0)) }),
            Some(10)
        );
        assert_eq!(minutes(gpu(Some(0)), gpu(Some(0))), Some(30));
    }

    #[test]
    fn f21_output_gpu_use_or_a_missing_reading_keeps_a_job_alive() {
        for then in [Activity { has_written: true, ..gpu(Some(0)) }, gpu(Some(1)), gpu(None)] {
            assert_eq!(minutes(gpu(Some(90)), then), None);
        }
    }

    #[test]
    fn the_cpu_counts_unless_the_job_has_left_its_gpu() {
        let spinning = |activity| Activity { is_computing: true, ..activity };
        assert_eq!(minutes(gpu(Some(90)), spinning(gpu(Some(0)))), Some(10));
        let lost = Activity {
            gpu: Some(GpuUse { fault: Some(String::new()), ..GpuUse::default() }),
            ..Activity::default()
        };
        assert_eq!(minutes(gpu(Some(90)), spinning(lost)), Some(10));
        assert_eq!(minutes(gpu(Some(0)), spinning(gpu(Some(0)))), None);
        let visited = Activity { has_visitor: true, ..gpu(Some(90)) };
        assert_eq!(minutes(visited, spinning(gpu(Some(0)))), None);
        assert_eq!(minutes(Activity::default(), spinning(Activity::default())), None);
        assert_eq!(minutes(Activity::default(), Activity::default()), Some(30));
    }
}
