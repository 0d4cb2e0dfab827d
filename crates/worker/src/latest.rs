//! All that is known of the running job, shared between the worker's threads.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use stoker_common::protocol::{Assignment, Milestone, Quiet, RankStatus, Renewal, Stage, Timing};
use stoker_common::{GpuUse, History, Metric, Progress};

use crate::history::Curve;
use crate::lock;
use crate::progress::{Merge, Reading, Wanted};

/// How much of the end of the output is kept, to name a failure by.
const TAIL: usize = 64 * 1024;
const ERASE_LINE: &[u8] = b"\x1b[2K";

pub(crate) struct Latest {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    merge: Merge,
    gpu: Option<GpuUse>,
    /// Counts the changes that the dispatcher is to hear of.
    version: u64,
    /// Up to `stage_since`.
    timing: Timing,
    began: Instant,
    stage_since: Instant,
    gpu_curves: BTreeMap<&'static str, Curve>,
    tail: Vec<u8>,
    /// Counts the times that the job has written.
    writes: u64,
    is_storing: bool,
    rank: RankStatus,
    /// `writes`, when `rank` was last found to be quiet or not.
    judged_at: u64,
    has_checkpoint: bool,
    /// What the watchdog found then, and when that was.
    quiet: Option<(Instant, Quiet)>,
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
    pub(crate) fn new(stage: Stage, assignment: &Assignment) -> Self {
        let (mut merge, Assignment { statistics, pruned_by, .. }) =
            (Merge::new(&assignment.judged), assignment);
        merge.wanted = Wanted { statistics: statistics.clone(), pruned_by: pruned_by.clone() };
        let state = State {
            merge,
            gpu: None,
            version: 0,
            timing: Timing { stage, ..Timing::default() },
            began: Instant::now(),
            stage_since: Instant::now(),
            gpu_curves: BTreeMap::new(),
            tail: Vec::new(),
            writes: 0,
            is_storing: false,
            rank: RankStatus::default(),
            judged_at: 0,
            has_checkpoint: false,
            quiet: None,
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
                // The wait for other ranks is no part of the command's silence.
                state.writes += 1;
            });
        }
    }

    /// The dispatcher is asked for news at once, even if this is none.
    pub(crate) fn reach(&self, milestone: Milestone) {
        self.change(|state| state.rank.milestone = milestone);
    }

    pub(crate) fn note_checkpoint(&self) {
        self.change(|state| state.has_checkpoint = true);
    }

    /// This holds only until the job writes after `mark`.
    pub(crate) fn note_quiet(&self, mark: u64, quiet: Quiet, (is_silent, is_idle): (bool, bool)) {
        let mut state = lock(&self.state);
        state.quiet = Some((Instant::now(), quiet));
        (state.judged_at, state.rank.is_silent, state.rank.is_idle) = (mark, is_silent, is_idle);
        drop(state);
        if is_silent || is_idle {
            self.change(|_| ());
        }
    }

    /// Returns whether there was room for all that the job has reported.
    pub(crate) fn absorb(&self, reading: Reading) -> bool {
        self.change(|state| state.merge.absorb(reading, state.began.elapsed()))
    }

    /// A job that adds to a file of metrics is not silent.
    pub(crate) fn absorb_from_file(&self, reading: Reading) {
        self.absorb(reading);
        let mut state = lock(&self.state);
        (state.writes, state.merge.has_moved) = (state.writes + 1, false);
    }

    pub(crate) fn note_gpus(&self, reading: GpuUse) {
        let mut state = lock(&self.state);
        let (step, time) = (state.merge.step(), state.began.elapsed());
        let values = [
            ("utilization", reading.utilization.map(u64::from)),
            ("memory_used_bytes", reading.memory_used_bytes),
        ];
        for (name, value) in values.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            state.gpu_curves.entry(name).or_default().add(time, step, Metric(value as f64));
        }
        let is_news = state.gpu.as_ref() != Some(&reading);
        drop(state);
        if is_news {
            self.change(|state| state.gpu = Some(reading));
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
        let has_moved = std::mem::take(&mut state.merge.has_moved);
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
        let progress = Progress { gpu: state.gpu.clone(), ..state.merge.progress() };
        let is_current = state.judged_at == state.writes && !state.merge.has_moved;
        let age = |(at, quiet): (Instant, Quiet)| {
            let since = at.elapsed().into();
            Quiet {
                silent_for: quiet.silent_for + since,
                stalls_in: quiet.stalls_in.map(|it| it - since),
            }
        };
        Renewal {
            quiet: state.quiet.map(|it| if is_current { age(it) } else { Quiet::default() }),
            trail: state.merge.trail(&progress),
            progress,
            timing: state.timing(),
            log_bytes: 0,
            has_checkpoint: state.has_checkpoint,
            rank: match is_current {
                true => state.rank,
                false => RankStatus { milestone: state.rank.milestone, ..RankStatus::default() },
            },
        }
    }

    pub(crate) fn history(&self) -> History {
        let state = lock(&self.state);
        let gpu = state.gpu_curves.iter().map(|(name, curve)| (name.to_string(), curve.series()));
        History { metrics: state.merge.series(), gpu: gpu.collect() }
    }

    /// Waits for a change since `version`, or for `timeout`, and gives the version then.
    pub(crate) fn wait_past(&self, version: u64, timeout: Duration) -> u64 {
        let is_stale = |state: &mut State| state.version == version;
        let waiting = self.changed.wait_timeout_while(lock(&self.state), timeout, is_stale);
        waiting.unwrap_or_else(PoisonError::into_inner).0.version
    }
}
