//! `keep_on_failure`, and how long a job has been silent.

use stoker_common::protocol::{Quiet, Renewal};
use stoker_common::{Duration, JobId, Reason, State};
use stoker_planner::{Input, Status};

use crate::world::{CONFIG, World, node};

const KEPT: (State, Option<Reason>) = (State::Running, Some(Reason::Kept));
const FAILED: (State, Option<Reason>) = (State::Failed, Some(Reason::ExitCode));

/// It has run for a minute on the whole node, which costs 16 an hour.
fn kept(config: &str) -> (World, JobId) {
    let mut world = World::new(config, &[("b", "big")]);
    let id = world.run("kind: big, gpus: 8, keep_on_failure: 14m");
    world.pass("1m");
    world.exit(id, 3);
    assert_eq!(world.status(id), KEPT);
    (world, id)
}

#[test]
fn a_place_is_kept_across_a_restart_is_paid_for_and_is_given_up_by_itself() {
    let (mut world, id) = kept(CONFIG);
    let next = world.submit("kind: big");
    world.restart(CONFIG, "0s");
    world.see(node("b", "big"));
    for _ in 0..14 {
        assert_eq!((world.status(id), world.job(next).state), (KEPT, State::Queued));
        // The worker may say either again.
        world.renew(id);
        world.report(id, Reason::ExitCode, 3);
        world.pass("1m");
    }
    let job = world.job(id);
    assert_eq!(
        (world.status(id), job.exit_code, world.job(next).state),
        (FAILED, Some(3), State::Starting)
    );
    assert_eq!((job.times.run_s, job.times.kept_s, job.cost.unwrap().amount), (60.0, 840.0, 4.0));
}

#[test]
fn whatever_ends_the_keeping_early_leaves_the_failure_as_it_was() {
    let ends: [fn(&mut World, JobId); 4] = [
        |world, id| world.send(Input::Cancel(id)),
        |world, id| world.observe(id, Status::Vanished(Reason::NodeLost.because(""))),
        |world, _| world.pass("2m"),
        |world, _| _ = world.submit("kind: big, priority: high"),
    ];
    for end in ends {
        let (mut world, id) = kept(&CONFIG.replace("price:", "preempt: true\n    price:"));
        end(&mut world, id);
        assert_eq!((world.status(id), world.actions(id)), (FAILED, vec!["start", "release"]));
    }
}

#[test]
fn only_the_last_attempt_is_kept_and_only_for_a_failure_of_its_own() {
    let mut world = World::new(CONFIG, &[("b", "big")]);
    let id = world.run("kind: big, keep_on_failure: 5m, retries: 1");
    world.exit(id, 3);
    assert_eq!(world.status(id), (State::Queued, Some(Reason::Backoff)));
    world.pass("1s");
    world.exit(id, 3);
    assert_eq!(world.status(id), KEPT);

    let [good, missed, cancelled] = ["", "gates: r > 1", ""]
        .map(|it| world.run(&format!("kind: big, keep_on_failure: 5m, {it}")));
    world.send(Input::Cancel(cancelled));
    [(good, 0), (missed, 0), (cancelled, 3)]
        .into_iter()
        .for_each(|(id, code)| world.exit(id, code));
    let states = [good, missed, cancelled].map(|id| world.job(id).state);
    assert_eq!(states, [State::Succeeded, State::Failed, State::Cancelled]);
}

#[test]
fn of_several_ranks_the_one_that_failed_is_kept() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.run("kind: small, nodes: 2, keep_on_failure: 5m");
    let ranks = [0, 1].map(|rank| world.attempt(id).at(rank));
    world.report_rank(ranks[1], Reason::ExitCode, 3);
    world.report_rank(ranks[0], Reason::Evicted, 143);
    world.observe(id, Status::ended(Reason::Evicted.because("")));
    assert_eq!((world.status(id), world.job(id).attempts[0].failed_rank), (KEPT, Some(1)));
    assert_eq!(ranks.map(|it| world.planner.entry(id).unwrap().has_worker(it)), [false, true]);
    world.send(Input::Cancel(id));
    assert_eq!(world.message(id), "rank 1 on b: the worker says so");
}

#[test]
fn a_job_is_silent_since_its_last_rank_wrote_and_stalls_when_all_have() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.run("kind: small, nodes: 2");
    world.pass("9m");
    let say = |world: &mut World, rank, silent_for, stalls_in: Option<u64>| {
        let (silent_for, stalls_in) =
            (Duration::minutes(silent_for), stalls_in.map(Duration::minutes));
        let renewal =
            Renewal { quiet: Some(Quiet { silent_for, stalls_in }), ..Renewal::default() };
        world.send(Input::Renew {
            attempt: world.attempt(id).at(rank),
            worker: "w".into(),
            renewal,
        });
        let silence = world.explain(id).silence?;
        let stalls_in = silence.stalls_at.map(|it| it.since(world.now).to_string());
        Some((world.now.since(silence.since).to_string(), stalls_in))
    };
    assert_eq!(say(&mut world, 0, 8, Some(2)), None);
    assert_eq!(say(&mut world, 1, 5, Some(7)), Some(("5m".into(), Some("7m".into()))));
    assert_eq!(say(&mut world, 1, 5, None), Some(("5m".into(), None)));
    // Once it has reported progress, being busy no longer counts.
    world.renew_with(id, r#"{"progress": {"step": 1}}"#);
    assert_eq!(say(&mut world, 0, 8, None), Some(("5m".into(), Some("25m".into()))));
}
