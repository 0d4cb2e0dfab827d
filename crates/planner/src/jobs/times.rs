//! Splits a job's age into needs, build, queue, boot, pull, start, setup, run, save and kept.

use stoker_common::{Duration, Job, Reason, State, Times, Timestamp};

/// `booting_since` is when the node that a queued job waits for was asked for.
pub(crate) fn of(job: &Job, booting_since: Option<Timestamp>, now: Timestamp) -> Times {
    let [mut waited, mut boot, mut pull, mut start] = [Duration::ZERO; 4];
    let [mut setup, mut run, mut save, mut kept] = [Duration::ZERO; 4];
    let end = job.finished_at.unwrap_or(now);
    let ready_at = job.awaited_builder().map(|_| end).or_else(|| job.packages.as_ref()?.ready_at);
    let unblocked_at = job.unblocked_at().unwrap_or(end);
    let mut mark = ready_at.unwrap_or_default().max(unblocked_at);
    let build = mark.since(unblocked_at);
    // An attempt that has a reason to wait has no machine yet.
    let is_unplaced = job.state == State::Starting
        && !matches!(job.reason, Some(Reason::Launching | Reason::Quota));
    for attempt in job.attempts.iter().filter(|it| it.finished_at.is_some() || !is_unplaced) {
        let ended = attempt.finished_at.unwrap_or(now);
        let started = attempt.started_at.unwrap_or(ended);
        let pulled = attempt.pulled_at.unwrap_or(started);
        waited = waited + attempt.placed_at.since(mark);
        boot = boot + attempt.boot;
        pull = pull + pulled.since(attempt.placed_at);
        start = start + started.since(pulled);
        // The time since the worker was last heard has gone on what it was doing then.
        let current = match job.reason.filter(|_| attempt.finished_at.is_none()) {
            Some(Reason::SettingUp) => &mut setup,
            _ => &mut run,
        };
        *current = *current + attempt.ran(now);
        setup = setup + attempt.setup;
        save = save + attempt.saving;
        kept = kept + ended.since(attempt.kept_at.unwrap_or(ended));
        mark = ended;
    }
    waited = waited + end.since(mark);
    boot = boot + booting_since.map_or(Duration::ZERO, |since| end.since(since.max(mark)));
    Times {
        needs_s: unblocked_at.since(job.submitted_at).as_seconds(),
        build_s: build.as_seconds(),
        queue_s: (waited - boot).as_seconds(),
        boot_s: boot.as_seconds(),
        pull_s: pull.as_seconds(),
        start_s: start.as_seconds(),
        setup_s: setup.as_seconds(),
        run_s: run.as_seconds(),
        save_s: save.as_seconds(),
        kept_s: kept.as_seconds(),
    }
}
