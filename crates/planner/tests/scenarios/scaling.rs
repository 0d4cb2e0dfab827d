//! Buying nodes and giving them back.

use stoker_common::api::{Control, NodeState::*, PausedBy};
use stoker_common::{Duration, Gpus, Reason, State, Times};
use stoker_planner::{Identity, Input, Listing, Machine, MachineState, Node, Order};

use crate::cloud::{Cloud, config};
use crate::world::{node, resources};

#[test]
fn f01_a_node_that_is_ready_before_its_gpu_is_bought_once_and_waited_for() {
    let mut cloud = Cloud::new(&config(""));
    let job = cloud.submit("kind: rl");
    assert_eq!(
        (cloud.states("l4"), cloud.status(job).1),
        (vec![Booting], Some(Reason::NodeBooting))
    );
    cloud.pass("299s");
    assert_eq!((cloud.states("l4"), cloud.status(job).0), (vec![Joined], State::Queued));
    assert_eq!(cloud.message(job), "waiting for l4: n1 is waiting for its GPUs");
    cloud.pass("1s");
    assert_eq!((cloud.states("l4"), cloud.status(job).0), (vec![Ready], State::Running));
    assert_eq!(cloud.asked("grow"), ["0s: l4 grow to 1"]);
}

#[test]
fn f02_an_empty_pool_is_grown_by_the_step_that_admits_the_job() {
    let mut cloud = Cloud::new(&config(""));
    let world = &mut *cloud;
    world.submit("kind: rl, gpu_memory: 48GB");
    assert_eq!(world.orders, [("l40s".parse().unwrap(), Order::Grow { target: 1 })]);
    assert_eq!(world.events[0].reason, Some(Reason::NodeBooting));
}

#[test]
fn a_burst_buys_up_to_max_and_the_pool_then_returns_to_zero() {
    let mut cloud = Cloud::new(&config(""));
    let jobs = [(); 5].map(|()| cloud.submit("kind: rl"));
    assert_eq!((cloud.size("l4"), cloud.size("l40s")), (3, 0));
    assert_eq!(cloud.message(jobs[3]), "l4 is full, at its `max` of 3");
    cloud.pass("31m");
    assert!(jobs.iter().all(|&job| cloud.status(job).0 == State::Succeeded));
    assert_eq!((cloud.size("l4"), cloud.planner.next_deadline()), (0, None));
    let times = Times { queue_s: 600.0, boot_s: 300.0, run_s: 600.0, ..Times::default() };
    assert_eq!(cloud.job(jobs[0]).times, Times { queue_s: 0.0, ..times });
    assert_eq!(cloud.job(jobs[4]).times, times);
}

#[test]
fn jobs_that_can_share_a_node_buy_one() {
    let mut cloud =
        Cloud::new(&config("").replace("gpus: 1, gpu_memory: 24", "gpus: 4, gpu_memory: 24"));
    for gpus in [2, 1, 1] {
        cloud.submit(&format!("kind: rl, gpus: {gpus}"));
    }
    assert_eq!(cloud.size("l4"), 1);
    cloud.submit("kind: rl");
    assert_eq!(cloud.size("l4"), 2);
}

#[test]
fn f03_a_node_that_proves_too_small_is_reported_and_no_other_is_bought_for_the_job() {
    let mut cloud = Cloud::new(&config(""));
    cloud.offer = resources(1, "8", "40Gi");
    let job = cloud.submit("kind: rl, memory: 42Gi");
    cloud.pass("20m");
    cloud.restart(&config(""), "1m");
    cloud.pass("20m");
    assert_eq!((cloud.asked("grow").len(), cloud.size("l4")), (1, 0));
    assert_eq!(cloud.status(job), (State::Queued, Some(Reason::NodesTooSmall)));
    assert!(
        cloud.message(job).contains("leave jobs only 1 GPU, 7.2 CPU, 40Gi"),
        "{}",
        cloud.message(job)
    );

    let modest = cloud.submit("kind: rl");
    cloud.pass("21m");
    assert_eq!(cloud.status(modest).0, State::Succeeded);
    cloud.offer = resources(1, "8", "48Gi");
    cloud.control("l4", Control::Resume);
    cloud.pass("5m");
    assert_eq!(cloud.status(job).0, State::Running);
}

#[test]
fn a_node_goes_just_before_the_end_of_the_time_that_is_paid_for() {
    // The job ends 15 minutes after the node was made.
    for (settings, expected) in [
        ("idle_timeout: 90s", "16m30s"),
        ("idle_timeout: 70s, price: {hourly: 1}", "16m27s"),
        ("idle_timeout: 90s, price: {hourly: 1, increment: 1s}", "16m30s"),
        ("price: {hourly: 1, minimum: 1h}", "59m27s"),
        ("price: {hourly: 1, increment: 1h}", "57m30s"),
        ("idle_timeout: 50m, price: {hourly: 1, increment: 1h}", "1h57m30s"),
    ] {
        let mut cloud = Cloud::new(&config(settings));
        cloud.submit("kind: rl");
        cloud.pass("16m");
        let planned = cloud.status_of("n1").release_at.unwrap().since(cloud.began);
        cloud.pass("2h");
        assert_eq!(planned.to_string(), expected);
        assert_eq!(cloud.asked("cordon"), [format!("{expected}: n1 cordon")]);
        assert_eq!(cloud.asked("release"), [format!("{expected}: l4 release machine n1")]);
    }
}

#[test]
fn a_pool_learns_how_long_its_releases_take_and_then_pays_for_no_minute_more() {
    let config = config("idle_timeout: 70s, price: {hourly: 1}");
    // The job ends 15 minutes after its node was made. Each pair is when the node is released, and
    // when it is gone.
    for (termination, expected) in [
        (1, [("16m27s", "16m28s"), ("16m56s", "16m57s")]),
        (36, [("16m27s", "17m3s"), ("16m12s", "16m48s")]),
        (100, [("16m27s", "18m7s"), ("16m10s", "17m50s")]),
    ] {
        let mut cloud = Cloud::new(&config);
        cloud.termination = Duration::seconds(termination);
        for (released, gone) in expected {
            (cloud.began, cloud.log) = (cloud.now, Vec::new());
            cloud.submit("kind: rl");
            while cloud.size("l4") > 0 {
                cloud.pass("1s");
            }
            assert!(
                cloud.asked("release")[0].starts_with(released),
                "{:?}",
                cloud.asked("release")
            );
            assert_eq!(cloud.now.since(cloud.began).to_string(), gone);
            cloud.restart(&config, "1s");
        }
    }
}

#[test]
fn a_release_that_the_provider_has_held_up_teaches_nothing() {
    let mut cloud = Cloud::new(&config("price: {hourly: 1, increment: 1h}"));
    cloud.failing_releases = 10;
    cloud.submit("kind: rl");
    cloud.pass("80m");
    let began = cloud.now;
    cloud.submit("kind: rl");
    cloud.pass("16m");
    assert_eq!(cloud.status_of("n2").release_at.unwrap().since(began).to_string(), "57m30s");
}

#[test]
fn the_node_with_the_image_is_preferred_and_then_the_one_freed_last() {
    let mut cloud = Cloud::new(&config("idle_timeout: 1h"));
    for fields in ["kind: rl, image: own", "kind: rl", "kind: rl"] {
        cloud.submit(fields);
        cloud.pass("30s");
    }
    cloud.pass("20m");
    let jobs = ["kind: rl, image: own", "kind: rl", "kind: rl"].map(|fields| cloud.submit(fields));
    assert_eq!(jobs.map(|job| cloud.node_of(job)), ["n1", "n3", "n2"]);
}

#[test]
fn min_nodes_are_kept_and_one_that_dies_is_replaced() {
    let mut cloud = Cloud::new(&config("min: 1"));
    cloud.pass("1h");
    assert_eq!((cloud.states("l4"), cloud.status_of("n1").release_at), (vec![Ready], None));
    let dead = [("l4".parse().unwrap(), Some("is not ready".to_owned()))];
    cloud.node("n1").pools = dead.into();
    cloud.pass("4m");
    assert_eq!(cloud.asked("l4").len(), 1, "a blip changes nothing");
    cloud.pass("10m");
    assert_eq!((cloud.status_of("n2").state, cloud.size("l4")), (Ready, 1));
}

#[test]
fn f06_a_pod_that_comes_between_the_decision_and_the_removal_keeps_its_node() {
    let mut cloud = Cloud::new(&config(""));
    cloud.submit("kind: rl");
    cloud.unseen_guests = 1;
    cloud.pass("1h");
    assert_eq!(cloud.asked("cordon"), ["20m: n1 cordon", "20m: n1 uncordon"]);
    assert_eq!((cloud.states("l4"), cloud.asked("release")), (vec![Ready], vec![]));
    cloud.node("n1").guests = 0;
    cloud.pass("6m");
    assert_eq!(cloud.asked("release"), ["1h5m1s: l4 release machine n1"]);
}

#[test]
fn f06_a_job_that_comes_during_the_cordon_gets_the_node() {
    let mut cloud = Cloud::new(&config(""));
    cloud.submit("kind: rl");
    cloud.pass("19m59s");
    (*cloud).pass("1s");
    assert_eq!(cloud.states("l4"), [Draining]);
    let job = cloud.submit("kind: rl");
    cloud.pass("10m");
    assert_eq!((cloud.node_of(job).as_str(), cloud.status(job).0), ("n1", State::Succeeded));
    assert_eq!((cloud.asked("l4").len(), cloud.node("n1").is_cordoned), (1, false));
}

#[test]
fn f07_a_node_that_cannot_be_released_still_counts_and_is_tried_until_it_is_gone() {
    let config = config("").replace("max: 3", "max: 1");
    let mut cloud = Cloud::new(&config);
    cloud.submit("kind: rl");
    cloud.failing_releases = 3;
    cloud.pass("20m1s");
    let job = cloud.submit("kind: rl");
    assert_eq!(cloud.states("l4"), [Terminating]);
    assert_eq!(
        cloud.status_of("n1").message.unwrap(),
        "is being released; the last try failed: busy"
    );
    assert_eq!(cloud.status_of("n1").release_failure.unwrap(), "busy");
    assert_eq!(cloud.message(job), "l4 is full, at its `max` of 1; n1 is being released");
    cloud.pass("1m");
    let times: Vec<_> =
        cloud.asked("l4").iter().map(|line| line.replace(" machine n1", "")).collect();
    let releases = ["20m", "20m2s", "20m6s", "20m14s"].map(|at| format!("{at}: l4 release"));
    assert_eq!((&times[1..5], times[5].as_str()), (&releases[..], "20m24s: l4 grow to 1"));
}

#[test]
fn f08_a_node_ordered_just_before_a_crash_is_adopted_and_a_stranger_s_is_left_alone() {
    let mut cloud = Cloud::new(&config(""));
    let job = (*cloud).submit("kind: rl");
    let (pool, order) = cloud.orders.remove(0);
    cloud.carry_out(&pool, order).unwrap();
    cloud.restart(&config(""), "10s");
    cloud.see(node("stranger", "l4"));
    cloud.pass("30m");
    assert_eq!((cloud.node_of(job).as_str(), cloud.status(job).0), ("n1", State::Succeeded));
    assert_eq!((cloud.asked("grow").len(), cloud.asked("stranger")), (1, vec![]));
    assert_eq!((cloud.states("l4"), cloud.size("l4")), (vec![Foreign], 0));
}

#[test]
fn f08_an_order_that_was_committed_and_never_sent_is_sent_after_the_crash() {
    let mut cloud = Cloud::new(&config(""));
    (*cloud).submit("kind: rl");
    cloud.restart(&config(""), "10s");
    assert_eq!(cloud.asked("grow"), ["10s: l4 grow to 1"]);
}

#[test]
fn f09_a_node_whose_job_is_cancelled_arrives_idle_and_is_released() {
    let mut cloud = Cloud::new(&config(""));
    let job = cloud.submit("kind: rl");
    cloud.pass("30s");
    cloud.send(Input::Cancel(job));
    cloud.pass("9m");
    assert_eq!((cloud.states("l4"), cloud.actions(job)), (vec![Ready], vec![]));
    cloud.pass("1m");
    assert_eq!((cloud.states("l4"), cloud.size("l4")), (vec![], 0));
}

#[test]
fn a_paused_pool_starts_and_buys_nothing_and_a_drained_one_empties_as_its_jobs_end() {
    let config = config("min: 1, price: {hourly: 1, increment: 1h}");
    let mut cloud = Cloud::new(&config);
    let first = cloud.submit("kind: rl");
    cloud.pass("6m");
    cloud.control("l4", Control::Pause);
    let second = cloud.submit("kind: rl");
    cloud.restart(&config, "1s");
    assert_eq!((cloud.status(second).1, cloud.size("l4")), (Some(Reason::PoolPaused), 1));
    assert_eq!(cloud.pool("l4").paused, Some(PausedBy::Operator));

    cloud.control("l4", Control::Drain);
    assert_eq!(cloud.states("l4"), [Draining]);
    cloud.pass("10m");
    assert_eq!((cloud.status(first).0, cloud.size("l4")), (State::Succeeded, 0));
    cloud.control("l4", Control::Resume);
    cloud.pass("5m");
    assert_eq!(cloud.status(second).0, State::Running);
}

#[test]
fn a_paused_node_is_kept_for_its_operator_and_its_work_goes_to_another() {
    let mut cloud = Cloud::new(&config(""));
    cloud.submit("kind: rl");
    cloud.pass("16m");
    cloud.control("n1", Control::Pause);
    let job = cloud.submit("kind: rl");
    cloud.pass("1h");
    assert_eq!((cloud.node_of(job).as_str(), cloud.states("l4")), ("n2", vec![Paused]));
    cloud.control("n1", Control::Drain);
    cloud.pass("10s");
    assert_eq!(cloud.size("l4"), 0);
}

#[test]
fn a_static_pool_s_nodes_are_never_cordoned_or_released() {
    let mut cloud = Cloud::new(crate::world::CONFIG);
    cloud.see(node("a", "small"));
    cloud.control("a", Control::Drain);
    cloud.control("small", Control::Drain);
    cloud.pass("1h");
    assert_eq!((cloud.states("small"), cloud.asked("cordon")), (vec![Paused], vec![]));
}

#[test]
fn an_autoscaler_s_pool_uses_the_nodes_that_are_there_and_lets_its_own_go_uncordoned() {
    let provider = "type: scaleway, region: r, cluster_id: 11111111-1111-1111-1111-111111111111";
    let mut cloud = Cloud::new(&config("").replace(provider, "type: autoscaler"));
    cloud.see(Node { images: vec!["slim@sha256:slim1".into()], ..node("there", "l4") });
    let jobs = [(); 2].map(|()| (*cloud).submit("kind: rl"));
    assert_eq!((cloud.node_of(jobs[0]).as_str(), cloud.orders.len()), ("there", 1));
    jobs.into_iter().for_each(|job| (*cloud).send(Input::Cancel(job)));
    cloud.pass("11m");
    assert_eq!((cloud.asked("cordon"), cloud.asked("release").len()), (vec![], 1));
    assert!(!cloud.status_of("there").owned);
}

#[test]
fn a_node_that_loses_its_gpu_does_not_keep_the_pool_s_only_place() {
    let mut cloud = Cloud::new(&config("min: 1").replace("max: 3", "max: 1"));
    cloud.pass("1h");
    cloud.node("n1").allocatable.gpus = Gpus::whole(0);
    cloud.pass("1s");
    let job = cloud.submit("kind: rl");
    cloud.pass("11m");
    assert_eq!(
        (cloud.node_of(job).as_str(), cloud.asked("cordon")),
        ("n2", vec!["1h5m1s: n1 cordon".into()])
    );
}

#[test]
fn a_machine_that_joins_with_the_wrong_labels_is_looked_at_before_it_is_released() {
    let mut cloud = Cloud::new(&config("max_boot_failures: 1"));
    let job = cloud.submit("kind: rl");
    cloud.node("n1").pools.clear();
    cloud.unseen_guests = 1;
    cloud.pass("1h");
    assert!(cloud.message(job).contains("it is not labelled a=l4"));
    assert_eq!((cloud.asked("cordon").len(), cloud.asked("release")), (1, vec![]));
    cloud.node("n1").guests = 0;
    cloud.pass("1m");
    assert_eq!(cloud.size("l4"), 0);
}

#[test]
fn a_machine_that_turns_up_after_a_drain_goes_at_once_whatever_the_min() {
    let mut cloud = Cloud::new(&config(""));
    (*cloud).restart(&config("min: 1"), "1s");
    let pool = || "l4".parse().unwrap();
    (*cloud).send(Input::PoolTrouble { pool: pool(), message: None });
    (*cloud).send(Input::Listed { pool: pool(), listing: Ok(Default::default()) });
    assert_eq!(cloud.orders.len(), 1);
    cloud.control("l4", Control::Drain);
    cloud.pass("10s");
    assert_eq!((cloud.asked("l4").len(), cloud.size("l4")), (2, 0));
}

#[test]
fn a_node_that_the_cluster_shows_before_its_autoscaler_s_listing_cancels_no_request() {
    let provider = "type: scaleway, region: r, cluster_id: 11111111-1111-1111-1111-111111111111";
    let mut cloud = Cloud::new(&config("").replace(provider, "type: autoscaler"));
    cloud.stock("l4", crate::cloud::Stock::Silent);
    for _ in 0..2 {
        cloud.submit("kind: rl");
    }
    cloud.pass("1m");
    cloud.see(Node { allocatable: resources(0, "8", "48Gi"), ..node("fresh", "l4") });
    assert_eq!(cloud.orders, []);
}

#[test]
fn a_machine_that_two_pools_list_is_not_released_by_the_one_that_is_not_using_it() {
    let mut cloud = Cloud::new(&config(""));
    cloud.submit("kind: rl");
    cloud.pass("6m");
    let identity = Some(Identity::Name("n1".into()));
    let machine =
        Machine { id: "n1".into(), identity, created_at: None, state: MachineState::Present };
    let listing = Ok(Listing { size: 1, machines: vec![machine], shortage: None });
    cloud.send(Input::Listed { pool: "l40s".parse().unwrap(), listing });
    cloud.control("l40s", Control::Drain);
    assert_eq!((cloud.states("l40s"), cloud.asked("release")), (vec![Terminating], vec![]));
}
