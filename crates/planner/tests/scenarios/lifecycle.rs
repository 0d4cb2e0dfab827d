use stoker_common::protocol::Renewal;
use stoker_common::{Metric, Progress, Reason, State};
use stoker_planner::{Input, Stage, Status};

use crate::world::{CONFIG, World, node};

fn one_node() -> World {
    World::new(CONFIG, &[("a", "small")])
}

fn ended(reason: Reason) -> Status {
    Status::ended(reason.because("the executor says so"))
}

#[test]
fn a_job_passes_through_each_state_once_and_is_charged_its_share() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let id = world.run("kind: big, gpus: 2");
    world.pass("6m");
    world.exit(id, 0);
    let states: Vec<_> = world.events.iter().map(|job| job.state).collect();
    assert_eq!(states, [State::Queued, State::Starting, State::Running, State::Succeeded]);
    assert_eq!(world.actions(id), ["start", "release"]);
    assert_eq!(world.job(id).cost.unwrap().to_string(), "EUR 0.4000");
}

#[test]
fn only_the_first_worker_to_claim_an_attempt_has_any_say() {
    let mut world = one_node();
    let id = world.run("kind: small");
    let attempt = world.attempt(id);
    world.send(Input::Claim { attempt, worker: "twin".into(), address: None });
    world.send(Input::Finish {
        attempt,
        worker: "twin".into(),
        report: Reason::Completed.because("").into(),
    });
    let entry = world.planner.entry(id).unwrap();
    assert!(
        entry.lease_status(attempt, "w").is_some() && entry.lease_status(attempt, "twin").is_none()
    );
}

#[test]
fn progress_is_passed_on_when_it_changes_and_costs_no_commit() {
    let mut world = one_node();
    let id = world.run("kind: small");
    let progress = Progress {
        step: Some(5),
        total: None,
        metrics: [("loss".into(), Metric(f64::NAN))].into(),
        ..Progress::default()
    };
    let renewal = Input::Renew {
        attempt: world.attempt(id),
        worker: "w".into(),
        renewal: Renewal { progress: progress.clone(), ..Default::default() },
    };
    let plan = world.planner.step([renewal.clone(), renewal], world.now);
    assert_eq!((plan.progress.len(), plan.changed.len()), (1, 0));
    assert_eq!(world.job(id).progress, progress);
}

#[test]
fn a_job_is_cancelled_at_once_until_its_command_has_started() {
    let mut world = one_node();
    let (starting, queued) = (world.submit("kind: small"), world.submit("kind: small"));
    world.send(Input::Cancel(queued));
    world.send(Input::Cancel(starting));
    world.claim(starting);
    assert_eq!([starting, queued].map(|id| world.job(id).exit_status()), [130, 130]);
    assert_eq!(
        (world.actions(starting), world.actions(queued)),
        (vec!["start", "release"], vec![])
    );
}

#[test]
fn a_cancelled_job_keeps_its_gpu_until_it_has_stopped_and_is_not_retried() {
    let mut world = one_node();
    let (id, next) = (world.run("kind: small, retries: 3"), world.submit("kind: small"));
    world.send(Input::Cancel(id));
    world.send(Input::Cancel(id));
    assert_eq!(
        (world.status(id), world.job(next).state),
        ((State::Running, Some(Reason::Stopping)), State::Queued)
    );
    world.report(id, Reason::Evicted, 143);
    assert_eq!((world.job(id).state, world.job(next).state), (State::Cancelled, State::Starting));
    assert_eq!(world.actions(id), ["start", "stop", "release"]);
}

#[test]
fn a_cancel_does_not_wait_out_the_lease_of_a_silent_worker() {
    let mut world = one_node();
    let id = world.run("kind: small");
    world.send(Input::Cancel(id));
    world.pass("1m");
    assert_eq!(world.job(id).state, State::Cancelled);
}

#[test]
fn a_job_that_finishes_as_it_is_cancelled_has_succeeded() {
    let mut world = one_node();
    let id = world.run("kind: small");
    world.send(Input::Cancel(id));
    world.exit(id, 0);
    assert_eq!(world.job(id).state, State::Succeeded);
}

#[test]
fn the_timeout_counts_from_the_start_of_the_command_and_is_not_retried() {
    let mut world = one_node();
    let id = world.submit("kind: small, timeout: 2m, retries: 3");
    world.pass("5m");
    world.claim(id);
    world.pass("119s");
    assert_eq!(world.actions(id), ["start"]);
    world.pass("1s");
    assert_eq!(world.actions(id), ["start", "stop"]);
    world.report(id, Reason::Evicted, 143);
    assert_eq!(
        (world.status(id), world.job(id).exit_status()),
        ((State::Failed, Some(Reason::Timeout)), 124)
    );
}

#[test]
fn a_failure_that_is_heard_of_after_the_timeout_is_still_a_failure() {
    let mut world = one_node();
    let id = world.run("kind: small, timeout: 2m, retries: 1");
    world.restart(CONFIG, "5m");
    world.observe(id, Status::Disrupted(Reason::Evicted.because("Stoker deleted the pod")));
    world.exit(id, 3);
    assert_eq!(
        (world.job(id).state, world.job(id).attempts[0].reason),
        (State::Queued, Some(Reason::ExitCode))
    );
}

#[test]
fn a_queue_timeout_says_what_the_job_was_waiting_for() {
    let mut world = World::new(CONFIG, &[]);
    let id = world.submit("kind: small, queue_timeout: 90s");
    world.pass("90s");
    assert_eq!(
        world.message(id),
        "waited for longer than its queue_timeout of 1m30s: small has no nodes"
    );
    assert_eq!(world.job(id).exit_status(), 124);
}

#[test]
fn f12_a_vanished_pod_frees_its_gpu_and_is_retried_once_it_must_be_dead() {
    let mut world = one_node();
    let (id, other) = (world.run("kind: small"), world.submit("kind: small"));
    world.observe(id, Status::Vanished(Reason::Lost.because("the pod is gone")));
    assert_eq!(world.job(id).attempts[0].reason, Some(Reason::Lost));
    world.exit(other, 0);
    world.pass("9m");
    let (attempt, report) = (world.attempt(id), Reason::Evicted.because("").into());
    world.send(Input::Finish { attempt, worker: "a stranger".into(), report });
    assert_eq!(world.status(id), (State::Queued, Some(Reason::Fencing)));
    world.report(id, Reason::Completed, 0);
    assert_eq!(
        (world.attempt(id).number, world.job(id).attempts[0].reason),
        (2, Some(Reason::Lost))
    );
}

#[test]
fn a_vanished_pod_whose_worker_is_silent_is_fenced_for_its_whole_lease_on_any_clock() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.run("kind: small");
    world.observe(id, Status::Vanished(Reason::Lost.because("the pod is gone")));
    world.now = world.now + "1h".parse::<stoker_common::Duration>().unwrap();
    world.send(Input::ClockJumped);
    world.pass("10m30s");
    assert_eq!(world.attempt(id).number, 1);
    world.pass("2s");
    assert_eq!(world.attempt(id).number, 2);
}

#[test]
fn f13_a_blip_changes_nothing_and_a_long_silence_moves_the_job() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.run("kind: small");
    let first = world.attempt(id);
    world.pass("9m");
    world.renew(id);
    world.pass("10m30s");
    assert_eq!((world.job(id).state, world.attempt(id)), (State::Running, first));

    world.pass("3s");
    assert_eq!(
        (world.job(id).attempts[0].reason, world.node_of(id).as_str()),
        (Some(Reason::LeaseExpired), "b")
    );
    assert_eq!(world.planner.pools()[1].nodes[0].allocated.gpus, 0);

    world.claim(id);
    world.send(Input::Finish {
        attempt: first,
        worker: "w".into(),
        report: Reason::Completed.because("late").into(),
    });
    world.send(Input::Observed { attempt: first, status: ended(Reason::Lost) });
    assert_eq!(world.job(id).state, State::Running);
    assert!(world.planner.entry(id).unwrap().lease_status(first, "w").is_none());
}

#[test]
fn f14_infrastructure_failures_have_their_own_bounded_budget() {
    let mut world = one_node();
    let id = world.run("kind: small");
    for reason in [Reason::NodeLost, Reason::Evicted, Reason::NodeLost] {
        assert!(!world.job(id).state.is_final());
        world.observe(id, ended(reason));
        world.pass("1m");
    }
    let job = world.job(id);
    assert_eq!((job.state, job.attempts.len(), job.exit_status()), (State::Failed, 3, 125));
}

#[test]
fn f14_a_plain_exit_1_is_not_retried() {
    let mut world = one_node();
    let id = world.submit("kind: small");
    world.exit(id, 1);
    assert_eq!((world.job(id).state, world.job(id).exit_status()), (State::Failed, 1));
}

#[test]
fn f14_neither_budget_is_spent_by_the_other_s_failures() {
    let mut world = one_node();
    let id = world.submit("kind: small, retries: 2");
    for _ in 0..2 {
        world.exit(id, 7);
        world.pass("1m");
        world.observe(id, ended(Reason::Evicted));
        world.pass("1m");
    }
    world.exit(id, 7);
    assert_eq!((world.job(id).attempts.len(), world.job(id).exit_status()), (5, 7));
}

#[test]
fn f14_a_job_that_dies_of_an_eviction_is_not_blamed_for_it() {
    let mut world = one_node();
    let id = world.run("kind: small");
    world.observe(id, Status::Disrupted(Reason::Evicted.because("drained")));
    world.restart(CONFIG, "1s");
    world.exit(id, 1);
    assert_eq!(
        (world.job(id).state, world.job(id).attempts[0].reason),
        (State::Queued, Some(Reason::Evicted))
    );
}

#[test]
fn f16_a_pull_that_keeps_failing_ends_at_the_deadline_with_the_registry_s_words() {
    let mut world = one_node();
    let (id, next) = (world.submit("kind: small"), world.submit("kind: small"));
    world.observe(id, Status::Starting(Stage::PullFailing, "pull access denied".into()));
    world.pass("15m");
    assert_eq!(world.status(id), (State::Failed, Some(Reason::ImagePull)));
    assert!(world.message(id).ends_with("pull access denied"));
    assert_eq!(world.job(next).state, State::Starting);
}

#[test]
fn f16_a_pull_that_recovers_inside_the_deadline_costs_nothing() {
    let mut world = one_node();
    let id = world.submit("kind: small");
    world.observe(id, Status::Starting(Stage::PullFailing, "connection refused".into()));
    assert_eq!(world.job(id).attempts[0].pull_failure.as_deref(), Some("connection refused"));
    world.pass("14m");
    world.exit(id, 0);
    assert_eq!((world.job(id).state, world.job(id).attempts.len()), (State::Succeeded, 1));
}

#[test]
fn f17_a_full_quota_is_waited_for_and_spends_no_retry() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let (patient, hurried) =
        (world.submit("kind: big"), world.submit("kind: big, queue_timeout: 1h"));
    for id in [patient, hurried] {
        world.observe(id, Status::Starting(Stage::Quota, "exceeded quota".into()));
    }
    world.pass("5h");
    assert_eq!(world.status(patient), (State::Starting, Some(Reason::Quota)));
    assert_eq!(world.status(hurried), (State::Failed, Some(Reason::QueueTimeout)));

    world.observe(patient, Status::Starting(Stage::Launching, "pulling".into()));
    world.pass("14m");
    world.exit(patient, 0);
    assert_eq!(
        (world.job(patient).state, world.job(patient).attempts.len()),
        (State::Succeeded, 1)
    );
}

#[test]
fn a_pod_that_its_node_will_not_take_moves_to_another() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.submit("kind: small");
    world.observe(id, Status::Starting(Stage::Unschedulable, "Insufficient nvidia.com/gpu".into()));
    world.pass("61s");
    assert_eq!(
        (world.job(id).attempts[0].reason, world.node_of(id).as_str()),
        (Some(Reason::Unschedulable), "b")
    );
}

#[test]
fn a_worker_that_never_calls_does_not_keep_a_gpu_for_long() {
    let mut world = one_node();
    let id = world.submit("kind: small");
    world.observe(id, Status::Starting(Stage::Connecting, "check `worker_url`".into()));
    world.pass("2m");
    assert_eq!(world.job(id).attempts[0].reason, Some(Reason::StartTimeout));
}

#[test]
fn a_restart_adopts_attempts_and_gives_their_workers_a_new_lease() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let [running, stopping] = [(); 2].map(|()| world.run("kind: big, gpus: 3"));
    let [starting, queued] = [(); 2].map(|()| world.submit("kind: big, gpus: 2"));
    world.send(Input::Cancel(stopping));
    world.effects.clear();

    world.restart(CONFIG, "1h");
    world.see(node("a", "big"));
    let actions = [running, stopping, starting, queued].map(|id| world.actions(id));
    assert_eq!(actions, [vec!["adopt"], vec!["adopt", "stop"], vec!["start"], vec![]]);
    world.pass("10m");
    world.exit(running, 0);
    assert_eq!(
        (world.job(running).state, world.job(running).attempts.len()),
        (State::Succeeded, 1)
    );
}

#[test]
fn a_clock_that_jumps_forward_lapses_no_lease() {
    let mut world = one_node();
    let id = world.run("kind: small");
    world.now = world.now + "2h".parse().unwrap();
    world.send(Input::ClockJumped);
    assert_eq!(world.job(id).state, State::Running);
}
