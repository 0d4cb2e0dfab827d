use std::collections::VecDeque;

use stoker_common::{Gpus, Reason, Resources, State};
use stoker_planner::Node;

use crate::world::{CONFIG, World, node, resources};

#[test]
fn jobs_start_by_priority_then_age_whatever_their_size() {
    let mut world = World::new(CONFIG, &[]);
    let [old, low, young, urgent] = ["", "priority: low", "cpus: 1", "priority: 5"]
        .map(|more| world.submit(&format!("kind: small, {more}")));
    assert_eq!(
        [urgent, old, young, low].map(|id| world.explain(id).position),
        [1, 2, 3, 4].map(Some)
    );
    assert_eq!(world.status(old), (State::Queued, Some(Reason::NoNodes)));

    world.see(node("a", "small"));
    for id in [urgent, old, young, low] {
        assert_eq!(world.job(id).state, State::Starting);
        world.exit(id, 0);
    }
}

#[test]
fn each_of_gpus_cpus_and_memory_can_fill_a_node() {
    for (size, lacking) in [
        ("gpus: 3", "2 GPU free and the job needs 3"),
        ("cpus: 24", "16 CPU free and the job needs 24"),
        ("memory: 200Gi", "112Gi of memory free and the job needs 200Gi"),
    ] {
        let mut world = World::new(CONFIG, &[("a", "big")]);
        let jobs = [(); 3].map(|()| world.submit(&format!("kind: big, {size}")));
        assert_eq!(
            jobs.map(|id| world.job(id).state),
            [State::Starting, State::Starting, State::Queued]
        );
        assert!(world.message(jobs[2]).contains(lacking), "{}", world.message(jobs[2]));
    }
}

#[test]
fn small_jobs_are_packed_so_that_a_whole_node_stays_free() {
    let mut world = World::new(CONFIG, &[("a", "big"), ("b", "big")]);
    let small = [(); 8].map(|()| world.submit("kind: big"));
    let whole = world.submit("kind: big, gpus: 8");
    assert!(small.iter().all(|&id| world.node_of(id) == "a"));
    assert_eq!(world.node_of(whole), "b");
}

#[test]
fn what_other_pods_hold_is_not_given_out() {
    let mut world = World::new(CONFIG, &[]);
    world.see(Node { other: resources(7, "1", "1Gi"), ..node("a", "big") });
    let (two, one) = (world.submit("kind: big, gpus: 2"), world.submit("kind: big"));
    assert_eq!(
        world.message(two),
        "big is full; a has 1 GPU left by other pods and the job needs 2"
    );
    assert_eq!(world.job(one).attempts[0].resources, resources(1, "8", "64Gi"));
}

#[test]
fn a_default_share_shrinks_to_a_real_node_but_not_to_nothing() {
    let mut world = World::new(CONFIG, &[]);
    let real = Node { allocatable: resources(1, "4", "40Gi"), ..node("a", "small") };
    world.see(Node { other: resources(0, "1", "39Gi"), ..real.clone() });
    let (default, exact) = (world.submit("kind: small"), world.submit("kind: small, cpus: 6"));
    assert_eq!(world.status(default), (State::Queued, Some(Reason::PoolFull)));
    assert_eq!(world.status(exact), (State::Queued, Some(Reason::NodesTooSmall)));

    world.see(Node { other: resources(0, "1", "2Gi"), ..real });
    assert_eq!(world.job(default).attempts[0].resources, resources(1, "3", "38Gi"));
    assert!(
        world.planner.pools()[1].nodes[0]
            .message
            .as_ref()
            .unwrap()
            .contains("smaller than the config declares")
    );
}

#[test]
fn a_node_that_is_not_ready_gets_nothing_and_is_named() {
    let mut world = World::new(CONFIG, &[]);
    world.see(Node {
        pools: [("small".parse().unwrap(), Some("is cordoned".into()))].into(),
        ..node("a", "small")
    });
    let id = world.submit("kind: small");
    assert_eq!(world.message(id), "no node of small is ready; a is cordoned");
    assert_eq!(world.events[0].message, world.job(id).message);
}

#[test]
fn an_empty_pool_shows_the_selector_that_matched_nothing() {
    let mut world = World::new(&format!("{CONFIG}    selector: {{pool: smal}}"), &[]);
    let id = world.submit("kind: small");
    assert_eq!(world.message(id), "small has no nodes: no node is labelled pool=smal");
}

#[test]
fn a_pool_uses_no_more_nodes_than_its_max() {
    let mut world = World::new(&format!("{CONFIG}    max: 1"), &[("a", "small"), ("b", "small")]);
    let (first, second) = (world.submit("kind: small"), world.submit("kind: small"));
    assert!(world.message(second).contains("at its `max`"));
    world.exit(first, 0);
    assert_eq!(world.job(second).state, State::Starting);
}

#[test]
fn pools_that_share_a_machine_have_their_own_slots_and_the_same_gpus() {
    let pool =
        "{executor: local, slots: 2, node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}";
    let mut world = World::new(
        &format!("{{kinds: {{k: {{pools: [x]}}}}, pools: {{x: {pool}, y: {pool}}}}}"),
        &[],
    );
    let pools = ["x", "y"].map(|name| (name.parse().unwrap(), None)).into();
    world.see(Node {
        pools,
        allocatable: Resources { gpus: Gpus::whole(3), ..Resources::UNLIMITED },
        ..node("local", "x")
    });
    let jobs =
        ["x", "x", "x", "y", "y"].map(|pool| world.submit(&format!("kind: k, pool: {pool}")));
    assert_eq!(
        jobs.map(|id| world.job(id).state == State::Starting),
        [true, true, false, true, false]
    );
    assert!(world.message(jobs[2]).contains("every slot"));
    assert!(world.message(jobs[4]).contains("0 GPU free"));
}

#[test]
fn f18_a_large_job_amid_endless_small_ones_gets_a_node_after_the_ageing_limit() {
    let mut world = World::new(CONFIG, &[("a", "big"), ("b", "big"), ("c", "small")]);
    let mut small: VecDeque<_> = (0..16).map(|_| world.submit("kind: big")).collect();
    // Oldest first would empty node a in one go; alternating never lets either node empty.
    small = (0..8).flat_map(|n| [small[n], small[n + 8]]).collect();
    let large = world.submit("kind: big, gpus: 8");
    let mut passed_it = 0;
    let mut met_the_hold = false;

    for _ in 0..100 {
        world.pass("10s");
        let next = world.submit("kind: big");
        small.push_back(next);
        let done = small.pop_front().unwrap();
        world.exit(done, 0);
        if world.job(large).state != State::Queued {
            break;
        }
        passed_it += usize::from(world.job(next).state == State::Starting);
        met_the_hold |= world.job(next).reason == Some(Reason::NodeHeld);

        let elsewhere = world.submit("kind: small");
        assert_eq!(world.node_of(elsewhere), "c");
        world.exit(elsewhere, 0);
    }

    let job = world.job(large);
    let waited = job.attempts[0].placed_at.since(job.submitted_at).to_std().as_secs();
    assert!((300..=460).contains(&waited), "{waited}");
    assert!(passed_it >= 29, "small jobs use the gaps until the limit: {passed_it}");
    assert!(met_the_hold);
}

#[test]
fn a_hold_does_not_stop_a_job_of_higher_priority() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    world.submit("kind: big");
    world.submit("kind: big, gpus: 8");
    world.pass("6m");
    let (plain, urgent) = (world.submit("kind: big"), world.submit("kind: big, priority: high"));
    assert_eq!(world.status(plain), (State::Queued, Some(Reason::NodeHeld)));
    assert_eq!(world.job(urgent).state, State::Starting);
}

#[test]
fn queued_jobs_outlive_a_slip_in_the_config() {
    let mut world = World::new(CONFIG, &[]);
    let id = world.submit("kind: small");
    world.restart(&CONFIG.replace("small", "smal"), "1m");
    assert_eq!(world.status(id), (State::Queued, Some(Reason::Configuration)));
    world.restart(CONFIG, "1m");
    world.see(node("a", "small"));
    assert_eq!(world.job(id).state, State::Starting);
}
