//! How jobs start and end.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use stoker_common::config::Config;
use stoker_common::{Duration, Job, PoolName, Reason, State};

use super::{Counters, Histograms, Label, Series, add, family, waits};

const PHASES: [&str; 4] = ["queue", "boot", "pull", "start"];
/// What a job's first node was: ready and with its image, ready without it, or still coming up.
const WARMTHS: [&str; 3] = ["warm", "pulled", "booted"];

pub(super) struct Jobs {
    pools: Vec<PoolName>,
    finished: Counters,
    retries: Counters,
    starts: Counters,
    time_to_start: Histograms,
    phases: Histograms,
    run_times: Histograms,
}

impl Jobs {
    pub(super) fn new(it: &mut Registry, config: &Config) -> Self {
        let runs: fn() -> Histogram = || Histogram::new(exponential_buckets(15.0, 2.0, 14));
        let mut histograms = |name, buckets| add(it, name, Family::new_with_constructor(buckets));
        Self {
            pools: config.pools.keys().cloned().collect(),
            run_times: histograms("run_duration_seconds", runs),
            time_to_start: histograms("time_to_start_seconds", waits),
            phases: histograms("start_phase_seconds", waits),
            finished: family(it, "jobs_finished"),
            retries: family(it, "retries"),
            starts: family(it, "starts"),
        }
    }

    /// Starts a project's series at zero.
    pub(super) fn expect(&self, project: &str) {
        for pool in &self.pools {
            let [pool, project]: [Label; 2] = [("pool", pool), ("project", &project)];
            for reason in Reason::endings() {
                let state = reason.final_state();
                self.finished.at(&[pool, project, ("state", &state), ("reason", &reason)]);
                if reason.budget().is_some()
                    || matches!(reason, Reason::Preempted | Reason::Reclaimed)
                {
                    self.retries.at(&[pool, project, ("reason", &reason)]);
                }
            }
            for warmth in WARMTHS {
                self.starts.at(&[pool, project, ("warmth", &warmth)]);
            }
            for phase in PHASES {
                self.phases.at(&[pool, project, ("phase", &phase)]);
            }
            self.time_to_start.at(&[pool, project]);
            self.run_times.at(&[pool, project]);
        }
    }

    pub(super) fn changed(&self, job: &Job, project: &str) {
        let [pool, project]: [Label; 2] = [("pool", &job.pool), ("project", &project)];
        let (state, times) = (job.state, job.times);
        match (job.attempts.last(), job.reason) {
            (_, Some(reason)) if state.is_final() => {
                self.finished.at(&[pool, project, ("state", &state), ("reason", &reason)]).inc();
                if job.started_at.is_some() {
                    self.run_times.at(&[pool, project]).observe(times.run_s);
                }
            }
            (_, Some(Reason::AwaitingSeeds | Reason::Kept)) => {}
            (Some(attempt), _) if state == State::Queued => {
                let reason = attempt.reason.unwrap_or(Reason::Unknown);
                self.retries.at(&[pool, project, ("reason", &reason)]).inc();
            }
            (Some(attempt), _)
                if state == State::Running && attempt.started_at == job.started_at =>
            {
                let [warm, pulled, booted] = WARMTHS;
                let warmth = match attempt.pulled_at == Some(attempt.placed_at) {
                    _ if attempt.boot > Duration::ZERO => booted,
                    true => warm,
                    false => pulled,
                };
                self.starts.at(&[pool, project, ("warmth", &warmth)]).inc();
                let parts = [times.queue_s, times.boot_s, times.pull_s, times.start_s];
                self.time_to_start.at(&[pool, project]).observe(parts.iter().sum());
                for (phase, time) in PHASES.into_iter().zip(parts) {
                    self.phases.at(&[pool, project, ("phase", &phase)]).observe(time);
                }
            }
            _ => {}
        }
    }
}
