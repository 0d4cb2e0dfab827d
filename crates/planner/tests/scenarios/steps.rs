//! Jobs that need others: what they wait for, how they end, and when their nodes are bought.

use stoker_common::protocol::Report;
use stoker_common::{JobId, Outputs, Reason, State};
use stoker_planner::Input;

use crate::cloud::{Cloud, config};
use crate::world::{CONFIG, World, node};

const WAITING: (State, Option<Reason>) = (State::Queued, Some(Reason::AwaitingParents));

fn succeed(world: &mut World, id: JobId, reward: Option<f64>) {
    world.claim(id);
    if let Some(reward) = reward {
        world.renew_with(id, &format!(r#"{{"progress": {{"metrics": {{"r": {reward}}}}}}}"#));
    }
    let outputs = Some(Outputs { files: 1, bytes: 1 });
    let report = Report { exit_code: Some(0), outputs, ..Reason::Completed.because("").into() };
    world.send(Input::Finish { attempt: world.attempt(id), worker: "w".into(), report });
}

#[test]
fn a_child_waits_with_no_clock_running_and_then_has_its_parent_s_node_before_a_later_job() {
    let mut world = World::new(CONFIG, &[("n", "small"), ("b", "big")]);
    let (one, other) = (world.run("kind: small, name: one"), world.run("kind: big, name: other"));
    let child = world.submit(&format!("kind: small, queue_timeout: 1m, needs: [{one}, {other}]"));
    let later = world.submit("kind: small");
    world.pass("5m");
    succeed(&mut world, other, None);
    assert_eq!(world.status(child), WAITING);
    assert_eq!(world.message(child), format!("waiting for one ({one})"));
    assert_eq!((world.explain(child).position, world.explain(later).position), (None, Some(1)));
    assert_eq!(world.planner.queued(&Default::default()), 2);
    assert!(world.planner.sources_in_use().contains(&other));

    succeed(&mut world, one, None);
    let job = world.job(child);
    assert_eq!((job.state, job.times.needs_s, job.times.queue_s), (State::Starting, 300.0, 0.0));
    world.exit(child, 0);
    assert!(world.planner.sources_in_use().is_empty());
}

#[test]
fn a_failure_or_a_cancel_runs_down_the_chain_and_is_named() {
    let mut world = World::new(CONFIG, &[("b", "big")]);
    let first = world.run("kind: big, name: prepare, retries: 1");
    let second = world.submit(&format!("kind: big, name: train, needs: {first}"));
    let third = world.submit(&format!("kind: big, needs: {second}"));
    world.exit(first, 3);
    world.pass("1m");
    assert_eq!(world.status(second), WAITING);
    world.exit(first, 3);
    let late = world.submit(&format!("kind: big, needs: {first}"));
    for id in [second, third, late] {
        assert_eq!(world.status(id), (State::Failed, Some(Reason::ParentFailed)));
    }
    let why = format!("it needs prepare ({first}), which failed: the worker says so");
    assert_eq!(world.message(third), format!("it needs train ({second}), which failed: {why}"));

    let parent = world.submit("kind: big");
    let child = world.submit(&format!("kind: big, needs: {parent}"));
    world.send(Input::Cancel(parent));
    assert_eq!(world.status(child), (State::Cancelled, Some(Reason::ParentCancelled)));
}

#[test]
fn a_sweep_gives_its_best_job_even_if_that_ended_before_the_child_came_and_before_a_restart() {
    let mut world = World::new(CONFIG, &[("b", "big")]);
    let jobs = world.submit_as("default", "kind: big, matrix: {A: [1, 2, 3]}, rank: max r");
    succeed(&mut world, jobs[1], Some(9.0));
    let child = world.submit(&format!("kind: big, needs: {}", world.job(jobs[0]).whole()));
    succeed(&mut world, jobs[0], Some(1.0));
    world.restart(CONFIG, "1s");
    world.see(node("b", "big"));
    assert!(world.status(child) == WAITING && world.planner.sources_in_use().contains(&jobs[1]));
    succeed(&mut world, jobs[2], Some(5.0));
    assert_eq!(world.job(child).parents[0].outputs, Some(world.attempt(jobs[1])));

    let silent = world.submit_as("default", "kind: big, matrix: {A: [1, 2]}, rank: max r");
    let child = world.submit(&format!("kind: big, needs: {}", world.job(silent[0]).whole()));
    silent.into_iter().for_each(|id| succeed(&mut world, id, None));
    assert!(
        world
            .message(child)
            .ends_with("has no best job, because none has ended with a number for r")
    );
}

#[test]
fn a_child_supersedes_its_group_but_not_its_ancestors() {
    let mut world = World::new(CONFIG, &[("b", "big")]);
    let first = world.run("kind: big, group: g");
    let parent = world.submit(&format!("kind: big, group: g, needs: {first}"));
    let [old, new] =
        [(); 2].map(|()| world.submit(&format!("kind: big, group: g, needs: {parent}")));
    let statuses = [first, old, new].map(|id| world.status(id));
    assert_eq!(
        statuses,
        [(State::Running, None), (State::Cancelled, Some(Reason::Superseded)), WAITING]
    );
}

/// The parent runs on `l40s` for ten minutes from now. A boot of `l4` has been timed, and it has no node.
fn with_a_parent(child: &str) -> (Cloud, JobId, JobId) {
    let mut cloud = Cloud::new(&config("idle_timeout: 1m"));
    cloud.submit("kind: rl");
    cloud.pass("20m");
    let parent = cloud.submit("kind: supervised");
    let child = cloud.submit(&format!("{child}, needs: {parent}"));
    while cloud.job(parent).state != State::Running {
        cloud.pass("1s");
    }
    assert_eq!(cloud.size("l4"), 0);
    (cloud, parent, child)
}

/// Takes a step every ten seconds.
fn train(cloud: &mut Cloud, id: JobId, steps: std::ops::Range<u32>, total: u32) {
    for step in steps {
        // What pools have learned waits for a reconciliation to be saved, and would seem overlooked.
        cloud.send(Input::PoolTrouble { pool: "none".parse().unwrap(), message: None });
        cloud.renew_with(id, &format!(r#"{{"progress": {{"step": {step}, "total": {total}}}}}"#));
        cloud.pass("10s");
    }
}

#[test]
fn a_child_s_node_is_bought_one_boot_before_its_parent_s_end_and_has_its_image_by_then() {
    let (mut cloud, parent, child) = with_a_parent("kind: rl, image: own");
    // A boot takes five minutes, and a quarter more is allowed.
    train(&mut cloud, parent, 0..22, 60);
    assert_eq!((cloud.size("l4"), cloud.status(child)), (0, WAITING));
    assert_eq!(
        cloud.explain(child).estimate.unwrap().starts_at,
        cloud.job(parent).progress.estimated_finish
    );
    train(&mut cloud, parent, 22..59, 60);
    assert_eq!((cloud.size("l4"), cloud.status(child)), (1, WAITING));
    assert!(cloud.message(child).ends_with("a node of l4 is being made ready"));
    cloud.pass("20s");
    let job = cloud.job(child);
    assert_eq!((job.state, job.times.boot_s, job.times.pull_s), (State::Running, 0.0, 0.0));
}

#[test]
fn children_take_their_parent_s_node_over_and_only_the_rest_are_bought() {
    let (mut cloud, parent, child) = with_a_parent("kind: supervised, image: own");
    train(&mut cloud, parent, 0..30, 60);
    assert_eq!(cloud.size("l40s"), 1);
    cloud.submit(&format!("kind: supervised, needs: {parent}"));
    train(&mut cloud, parent, 30..59, 60);
    assert_eq!(cloud.size("l40s"), 2);
    cloud.pass("20s");
    assert_eq!((cloud.node_of(child), cloud.job(child).times.pull_s), (cloud.node_of(parent), 0.0));
}

#[test]
fn a_parent_that_reports_nothing_has_no_node_bought_and_one_that_fails_has_it_given_back() {
    let (mut cloud, parent, _) = with_a_parent("kind: rl");
    cloud.pass("2m");
    assert_eq!(cloud.size("l4"), 0);
    train(&mut cloud, parent, 0..35, 36);
    assert_eq!(cloud.size("l4"), 1);
    cloud.report(parent, Reason::ExitCode, 1);
    cloud.pass("3m");
    assert_eq!(cloud.size("l4"), 0);
}

#[test]
fn a_parent_that_is_always_about_to_end_keeps_a_node_only_for_a_while() {
    let (mut cloud, parent, _) = with_a_parent("kind: rl");
    cloud.run_time = "3h".parse().unwrap();
    (0..10).for_each(|_| train(&mut cloud, parent, 0..6, 6));
    assert_eq!(cloud.size("l4"), 1);
    (0..20).for_each(|_| train(&mut cloud, parent, 0..6, 6));
    assert_eq!(cloud.size("l4"), 0);
    // A long bar is believed again, and its node is let go if the end moves away.
    train(&mut cloud, parent, 0..70, 100);
    assert_eq!(cloud.size("l4"), 1);
    train(&mut cloud, parent, 70..120, 1000);
    assert_eq!(cloud.size("l4"), 0);
}
