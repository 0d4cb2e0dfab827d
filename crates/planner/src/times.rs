//! Splits a job's age into queue, boot, pull, start and run.

use stoker_common::{Duration, Job, Times, Timestamp};

/// `booting_since` is when the node that a queued job waits for was asked for.
pub(crate) fn of(job: &Job, booting_since: Option<Timestamp>, now: Timestamp) -> Times {
    let [mut waited, mut boot, mut pull, mut start, mut run] = [Duration::ZERO; 5];
    let mut mark = job.submitted_at;
    for attempt in &job.attempts {
        let ended = attempt.finished_at.unwrap_or(now);
        let started = attempt.started_at.unwrap_or(ended);
        let pulled = attempt.pulled_at.unwrap_or(started);
        waited = waited + attempt.placed_at.since(mark);
        boot = boot + attempt.boot;
        pull = pull + pulled.since(attempt.placed_at);
        start = start + started.since(pulled);
        run = run + ended.since(started);
        mark = ended;
    }
    let end = job.finished_at.unwrap_or(now);
    waited = waited + end.since(mark);
    boot = boot + booting_since.map_or(Duration::ZERO, |since| end.since(since.max(mark)));
    let seconds = |millis: u64| millis as f64 / 1000.0;
    Times {
        queue_s: seconds(waited.millis().saturating_sub(boot.millis())),
        boot_s: seconds(boot.millis()),
        pull_s: seconds(pull.millis()),
        start_s: seconds(start.millis()),
        run_s: seconds(run.millis()),
    }
}
