//! All that is known of the running job, shared between the worker's threads.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use stoker_common::protocol::{Renewal, Stage, Timing};
use stoker_common::{GpuUse, History, Metric, Progress};

use crate::history::Curves;
use crate::lock;

/// How much of the end of the output is kept, to name a failure by.
const TAIL: usize = 64 * 1024;
const ERASE_LINE: &[u8] = b"\x1b[2K";

pub(crate) struct Latest {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    progress: Progress,
    /// Counts the changes that the dispatcher is to hear of.
    version: u64,
    /// Up to `stage_since`.
    timing: Timing,
    began: Instant,
    stage_since: Instant,
    metrics: Curves,
    gpu: Curves,
    tail: Vec<u8>,
    /// Counts the times that the job has written.
    writes: u64,
    is_storing: bool,
    /// Its step or a metric has changed since its last write was counted.
    has_moved: bool,
}

impl State {
    fn timing(&self) -> Timing {
        let (mut timing, spent) = (self.timing, self.stage_since.elapsed().into());
        match timing.stage {
            Stage::Setup => timing.setup = spent,
            Stage::Command => {}
            Stage::Saving => timing.saving = spent,
        }
        timing
    }
}

impl Latest {
    pub(crate) fn new(stage: Stage) -> Self {
        let state = State {
            progress: Progress::default(),
            version: 0,
            timing: Timing { stage, ..Timing::default() },
            began: Instant::now(),
            stage_since: Instant::now(),
            metrics: Curves::default(),
            gpu: Curves::default(),
            tail: Vec::new(),
            writes: 0,
            is_storing: false,
            has_moved: false,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        state.version += 1;
        self.changed.notify_all();
        change(&mut state)
    }

    pub(crate) fn enter(&self, stage: Stage) {
        if lock(&self.state).timing.stage != stage {
            self.change(|state| {
                (state.timing, state.stage_since) =
                    (Timing { stage, ..state.timing() }, Instant::now());
            });
        }
    }

    /// Takes `report`'s step and total as they are, and adds its metrics. Returns whether they were
    /// within the limits.
    pub(crate) fn absorb(&self, report: Progress) -> bool {
        self.change(|state| {
            let (step, time, metrics) =
                (report.step, state.began.elapsed(), report.metrics.clone());
            let is_known = |(name, value)| state.progress.metrics.get(name) == Some(value);
            state.has_moved |= step != state.progress.step || !metrics.iter().all(is_known);
            state.progress.total = report.total;
            let is_whole = state.progress.absorb(report);
            for (name, value) in metrics {
                if state.progress.metrics.contains_key(&name) {
                    state.metrics.add(name, time, step, value);
                }
            }
            is_whole
        })
    }

    pub(crate) fn note_gpus(&self, reading: GpuUse) {
        let mut state = lock(&self.state);
        let (step, time) = (state.progress.step, state.began.elapsed());
        let values = [
            ("utilization", reading.utilization.map(u64::from)),
            ("memory_used_bytes", reading.memory_used_bytes),
        ];
        for (name, value) in values.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            state.gpu.add(name.to_owned(), time, step, Metric(value as f64));
        }
        let is_news = state.progress.gpu.as_ref() != Some(&reading);
        drop(state);
        if is_news {
            self.change(|state| state.progress.gpu = Some(reading));
        }
    }

    /// Runs `store`, which takes in what the job has written. A job that is kept waiting meanwhile
    /// is not silent. One whose bar rich redraws from a thread, with nothing new in it, is.
    pub(crate) fn writing(&self, bytes: &[u8], store: impl FnOnce()) {
        let mut state = lock(&self.state);
        if state.tail.len() > 2 * TAIL {
            let excess = state.tail.len() - TAIL;
            state.tail.drain(..excess);
        }
        state.tail.extend_from_slice(bytes);
        let has_moved = std::mem::take(&mut state.has_moved);
        state.writes += u64::from(has_moved || memchr::memmem::find(bytes, ERASE_LINE).is_none());
        state.is_storing = true;
        drop(state);
        store();
        lock(&self.state).is_storing = false;
    }

    /// Whether the job has written since the call that left `mark`.
    pub(crate) fn has_written(&self, mark: &mut u64) -> bool {
        let state = lock(&self.state);
        std::mem::replace(mark, state.writes) != state.writes || state.is_storing
    }

    pub(crate) fn take_tail(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.state).tail)
    }

    pub(crate) fn renewal(&self) -> Renewal {
        let state = lock(&self.state);
        Renewal { progress: state.progress.clone(), timing: state.timing() }
    }

    pub(crate) fn history(&self) -> History {
        let state = lock(&self.state);
        History { metrics: state.metrics.series(), gpu: state.gpu.series() }
    }

    /// Waits for a change since `version`, or for `patience`, and gives the version then.
    pub(crate) fn wait_past(&self, version: u64, patience: Duration) -> u64 {
        let is_stale = |state: &mut State| state.version == version;
        let waiting = self.changed.wait_timeout_while(lock(&self.state), patience, is_stale);
        waiting.unwrap_or_else(PoisonError::into_inner).0.version
    }
}
