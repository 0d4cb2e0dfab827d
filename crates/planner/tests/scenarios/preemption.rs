//! Jobs of lower priority giving way, in pools that allow it.

use stoker_common::{Duration, Gpus, JobId, Reason, State};
use stoker_planner::{Action, Input};

use crate::cloud::{self, Cloud};
use crate::sharing::sweep;
use crate::world::{CONFIG, World};

fn preempting(nodes: &[(&str, &str)]) -> World {
    World::new(&CONFIG.replace("    node:", "    preempt: true\n    grace: 2m\n    node:"), nodes)
}

fn stopped(world: &World, ids: &[JobId]) -> Vec<bool> {
    ids.iter().map(|&id| world.actions(id).contains(&"stop")).collect()
}

#[test]
fn nothing_is_preempted_unless_the_pool_says_so_and_the_priority_is_lower() {
    for (mut world, priority) in
        [(World::new(CONFIG, &[("a", "small")]), "high"), (preempting(&[("a", "small")]), "low")]
    {
        let running = world.run("kind: small, priority: low");
        let waiting = world.submit(&format!("kind: small, priority: {priority}"));
        assert_eq!(world.status(waiting), (State::Queued, Some(Reason::PoolFull)));
        assert_eq!(world.actions(running), ["start"]);
    }
}

#[test]
fn a_preempted_job_has_the_pool_s_grace_and_runs_again_at_no_cost_to_its_retries() {
    let mut world = preempting(&[("a", "small")]);
    let low = world.submit_as("vision", &sweep(3, "kind: small, priority: low"));
    let Action::Start(_, terms) = world.effects[0].action else { panic!() };
    assert_eq!(terms.grace, Duration::minutes(2));
    for attempt in 1..=4 {
        world.claim(low[0]);
        assert_eq!(world.preview("speech", "kind: small").estimate.queue_s, 120.0);
        let urgent = world.submit_as("speech", "kind: small")[0];
        world.pass("2m");
        assert_eq!(world.status(urgent), (State::Queued, Some(Reason::MakingRoom)));
        world.report(low[0], Reason::Evicted, 0);
        assert_eq!(world.job(low[0]).attempts[attempt - 1].reason, Some(Reason::Preempted));
        world.exit(urgent, 0);
    }
    world.exit(low[0], 0);
    assert_eq!(world.job(low[0]).state, State::Succeeded);
}

#[test]
fn the_lowest_and_youngest_give_way_and_no_more_than_must() {
    let mut world = preempting(&[("a", "big")]);
    let running = ["gpus: 4", "gpus: 1, priority: -5", "gpus: 1", "gpus: 1", "gpus: 1"].map(|it| {
        world.pass("1s");
        world.run(&format!("kind: big, {it}"))
    });
    let urgent = world.submit("kind: big, gpus: 2, priority: 1");
    assert_eq!(stopped(&world, &running), [false, true, false, false, true]);

    // The first GPU to come free is not given to a small job meanwhile.
    let small = world.submit("kind: big");
    world.report(running[1], Reason::Evicted, 143);
    assert_eq!([small, running[1]].map(|id| world.job(id).state), [State::Queued; 2]);
    world.report(running[4], Reason::Evicted, 143);
    assert_eq!(world.job(urgent).state, State::Starting);
    assert_eq!(stopped(&world, &running), [false, true, false, false, true]);
}

#[test]
fn nothing_gives_way_to_a_job_that_would_still_not_fit() {
    let mut world = preempting(&[("a", "big")]);
    let running =
        ["priority: high", "priority: low"].map(|it| world.run(&format!("kind: big, {it}")));
    world.submit("kind: big, gpus: 8");
    assert_eq!(stopped(&world, &running), [false, false]);
}

#[test]
fn each_of_many_urgent_jobs_stops_one() {
    let mut world = preempting(&[("a", "big")]);
    let low = world.submit_as("a", &sweep(8, "kind: big, priority: low"));
    low.iter().for_each(|&id| world.claim(id));
    world.submit_as("b", &sweep(6, "kind: big"));
    assert_eq!(stopped(&world, &low).iter().filter(|&&it| it).count(), 6);
}

#[test]
fn a_cancel_during_a_preemption_is_final_and_finishing_during_one_counts() {
    let mut world = preempting(&[("a", "small"), ("b", "small")]);
    let low = [(); 2].map(|()| world.run("kind: small, priority: low"));
    world.submit_as("default", &sweep(2, "kind: small"));
    world.send(Input::Cancel(low[0]));
    world.report(low[0], Reason::Evicted, 143);
    world.report(low[1], Reason::Completed, 0);
    assert_eq!(low.map(|id| world.job(id).state), [State::Cancelled, State::Succeeded]);
}

#[test]
fn a_silent_victim_does_not_run_again_until_its_lease_has_passed() {
    let mut world = preempting(&[("a", "small")]);
    let low = world.run("kind: small, priority: low");
    world.submit("kind: small");
    world.pass("3m");
    assert_eq!(world.status(low), (State::Queued, Some(Reason::Fencing)));
}

#[test]
fn a_job_that_has_given_way_ten_times_is_left_to_finish() {
    let mut world = preempting(&[("a", "small")]);
    let low = world.submit("kind: small, priority: low");
    for _ in 0..10 {
        let urgent = world.submit("kind: small");
        world.exit(urgent, 0);
    }
    let urgent = world.submit("kind: small");
    assert_eq!(world.status(urgent), (State::Queued, Some(Reason::PoolFull)));
    assert_eq!(world.job(low).attempts.len(), 11);
}

#[test]
fn a_pool_grows_to_its_max_before_it_preempts() {
    let mut cloud = Cloud::new(&cloud::config("preempt: true"));
    let low = cloud.submit("kind: rl, priority: low");
    cloud.pass("8m");
    cloud.submit_as("default", &sweep(2, "kind: rl"));
    cloud.pass("1m");
    assert_eq!((cloud.size("l4"), stopped(&cloud, &[low])), (3, vec![false]));
    cloud.submit("kind: rl");
    assert_eq!(stopped(&cloud, &[low]), [true]);
}

#[test]
fn a_sweep_with_a_limit_preempts_up_to_that() {
    let mut world = preempting(&[("a", "big")]);
    let low = world.submit_as("a", &sweep(8, "kind: big, priority: low"));
    low.iter().for_each(|&id| world.claim(id));
    world.submit_as("b", &sweep(5, "kind: big, parallel: 2"));
    assert_eq!(stopped(&world, &low).iter().filter(|&&it| it).count(), 2);
}

#[test]
fn a_job_that_has_a_node_coming_keeps_nobody_off_the_room_that_it_could_have_taken() {
    let mut cloud = Cloud::new(&cloud::config("preempt: true").replace("gpus: 1,", "gpus: 4,"));
    cloud.offer.gpus = Gpus::whole(4);
    let low = cloud.submit("kind: rl, priority: low");
    cloud.pass("8m");
    let [large, small] =
        ["gpus: 4", "priority: low"].map(|it| cloud.submit(&format!("kind: rl, {it}")));
    cloud.pass("1m");
    assert_eq!(cloud.job(large).reason, Some(Reason::NodeBooting));
    assert_eq!((cloud.size("l4"), cloud.node_of(small)), (2, cloud.node_of(low)));
}

#[test]
fn no_node_is_bought_while_the_last_job_s_pod_is_leaving() {
    let mut cloud = Cloud::new(&cloud::config("preempt: true"));
    let first = cloud.submit("kind: rl");
    cloud.pass("1000s");
    let (name, held) = (cloud.node_of(first), cloud.job(first).attempts[0].resources);
    let node = cloud.node(&name);
    (node.other, node.leaving) = (held, held);
    cloud.pass("1s");
    cloud.submit("kind: rl");
    cloud.pass("10s");
    assert_eq!((cloud.job(first).state, cloud.size("l4")), (State::Succeeded, 1));
}

#[test]
fn a_job_that_is_slow_to_store_its_outputs_is_not_waited_for() {
    let mut world = preempting(&[("a", "small"), ("b", "small")]);
    let [cancelled, low] =
        ["outputs: m", "priority: low"].map(|it| world.run(&format!("kind: small, {it}")));
    world.send(Input::Cancel(cancelled));
    world.submit("kind: small");
    assert_eq!(stopped(&world, &[low]), [false]);
    world.pass("151s");
    assert_eq!(stopped(&world, &[low]), [true]);
}
