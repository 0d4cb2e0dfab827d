//! Warm windows, their cron, and announcements.

use stoker_common::api::Source;
use stoker_common::document::read;
use stoker_common::{Project, Times};
use stoker_planner::{Input, check_schedules};

use crate::cloud::{Cloud, config};
use crate::world::World;

fn window(cron: &str, zone: &str, length: &str) -> String {
    config(&format!("warm: [{{cron: '{cron}', timezone: '{zone}', for: {length}}}]"))
}

/// The next three firings, on the zone's clocks.
fn firings(from: &str, cron: &str, zone: &str) -> Vec<String> {
    let firings = World::at(from, &window(cron, zone, "1s")).planner.firings().into_iter();
    firings
        .map(|firing| match firing.source {
            Source::Window(scheduled) => scheduled.local_time,
            other => panic!("{other:?}"),
        })
        .collect()
}

const WARM: Times = Times {
    needs_s: 0.0,
    kept_s: 0.0,
    build_s: 0.0,
    queue_s: 0.0,
    boot_s: 0.0,
    pull_s: 0.0,
    start_s: 0.0,
    setup_s: 0.0,
    run_s: 0.0,
    save_s: 0.0,
};

#[test]
fn a_window_s_node_is_warm_when_it_opens_and_boots_as_late_as_was_measured_to_be_safe() {
    let mut cloud = Cloud::new(&window("30 * * * *", "UTC", "15m"));
    for wait in ["30m", "1h"] {
        cloud.pass(wait);
        let job = cloud.submit("kind: rl");
        assert_eq!((cloud.job(job).times, cloud.job(job).started_at), (WARM, Some(cloud.now)));
    }
    // Ten minutes ahead at first, and then the five that it took and a quarter more.
    assert_eq!(
        cloud.asked("l4"),
        ["20m: l4 grow to 1", "45m: l4 release machine n1", "1h23m45s: l4 grow to 1"]
    );
}

#[test]
fn a_dispatcher_that_starts_inside_a_window_keeps_it() {
    let config = config("warm: [{cron: '0 22 * * *', for: 4h, nodes: 2}]");
    let mut cloud = Cloud::at("2027-01-01T01:00:00Z", &config);
    cloud.submit("kind: rl");
    cloud.pass("59m");
    assert_eq!(cloud.size("l4"), 2);
    cloud.pass("2m");
    assert_eq!(cloud.size("l4"), 0);
}

#[test]
fn cron_means_what_it_means_in_crontab() {
    let days = |cron| -> Vec<String> {
        firings("2027-01-01T12:00:00Z", cron, "UTC").iter().map(|at| at[..14].to_owned()).collect()
    };
    for sunday in ["0 9 * * 0", "0 9 * * 7", "0 9 * * sun", "@weekly"] {
        assert_eq!(days(sunday), ["Sun 2027-01-03", "Sun 2027-01-10", "Sun 2027-01-17"]);
    }
    assert_eq!(days("30 8 * * 1-5"), ["Mon 2027-01-04", "Tue 2027-01-05", "Wed 2027-01-06"]);
    assert_eq!(days("0 9 * * 6-7"), ["Sat 2027-01-02", "Sun 2027-01-03", "Sat 2027-01-09"]);
    assert_eq!(days("0 9 13 * 5"), ["Fri 2027-01-08", "Wed 2027-01-13", "Fri 2027-01-15"]);
    assert_eq!(days("0 9 29 2 *"), ["Tue 2028-02-29", "Sun 2032-02-29", "Fri 2036-02-29"]);
}

#[test]
fn a_schedule_that_cannot_be_meant_is_refused_with_its_field_and_a_fix() {
    for (cron, zone, expected) in [
        ("0 30 8 * * 1-5", "UTC", "cron: has 6 fields; write minute, hour"),
        ("0 25 * * *", "UTC", "cron: `25` is not an hour (0-23)"),
        ("0 9 30 2 *", "UTC", "cron: names a day that does not exist"),
        (
            "0 9 * * *",
            "Europe/Amsterdm",
            "timezone: `Europe/Amsterdm` is unknown; write it like `Europe/Amsterdam`",
        ),
    ] {
        let error =
            check_schedules(&read(window(cron, zone, "1h").as_bytes()).unwrap()).unwrap_err();
        assert!(error.to_string().starts_with(&format!("pools.l4.warm[0].{expected}")), "{error}");
    }
}

#[test]
fn f29_a_time_that_is_skipped_or_repeated_fires_once() {
    assert_eq!(
        firings("2027-03-13T00:00:00Z", "30 2 * * *", "America/New_York"),
        ["Sat 2027-03-13 02:30 EST", "Sun 2027-03-14 03:00 EDT", "Mon 2027-03-15 02:30 EDT"]
    );
    assert_eq!(
        firings("2027-11-06T00:00:00Z", "30 1 * * *", "America/New_York"),
        ["Sat 2027-11-06 01:30 EDT", "Sun 2027-11-07 01:30 EDT", "Mon 2027-11-08 01:30 EST"]
    );
}

#[test]
fn f29_it_fires_once_whenever_the_dispatcher_restarts() {
    // Each night starts at 01:00 on the clock, before the change.
    for (night, cron) in
        [("2027-11-07T05:00:00Z", "30 1 * * *"), ("2027-03-14T06:00:00Z", "30 2 * * *")]
    {
        let config = window(cron, "America/New_York", "10m");
        let mut cloud = Cloud::at(night, &config);
        for _ in 0..180 {
            cloud.pass("59s");
            cloud.restart(&config, "1s");
        }
        assert_eq!((cloud.asked("grow").len(), cloud.asked("release").len()), (1, 1), "{night}");
    }
}

#[test]
fn an_announced_job_finds_its_node_and_its_own_image_and_buys_no_other() {
    let mut cloud = Cloud::new(&config(""));
    cloud.announce("kind: rl, image: own, in: 18m, for: 20m");
    cloud.restart(&config(""), "1s");
    cloud.pass("17m59s");
    let job = cloud.submit("kind: rl, image: own");
    assert_eq!((cloud.job(job).times, cloud.job(job).started_at), (WARM, Some(cloud.now)));
    cloud.pass("30m");
    assert_eq!(cloud.asked("l4"), ["8m: l4 grow to 1", "38m: l4 release machine n1"]);
    assert_eq!(
        (cloud.asked("pull")[0].as_str(), cloud.planner.firings()),
        ("9m30s: n1 pull own", vec![])
    );
}

#[test]
fn an_announcement_does_not_count_a_node_that_earlier_work_is_using() {
    let mut cloud = Cloud::new(&config(""));
    cloud.submit("kind: rl");
    cloud.pass("6m");
    cloud.announce("kind: rl, key: pipeline-1");
    cloud.announce("kind: rl, key: pipeline-1");
    assert_eq!(cloud.size("l4"), 2);
    cloud.announce("kind: rl, key: pipeline-2, nodes: 3");
    assert_eq!(cloud.size("l4"), 3);
}

#[test]
fn an_announcement_that_is_retracted_in_time_costs_nothing() {
    let mut cloud = Cloud::new(&config(""));
    let id = cloud.announce("kind: rl, in: 1h");
    cloud.send(Input::Retract { project: "another".parse().unwrap(), id: id.clone() });
    assert_eq!(cloud.planner.firings().len(), 1);
    cloud.send(Input::Retract { project: Project::default(), id });
    cloud.pass("2h");
    assert_eq!(cloud.asked(""), [""; 0]);
}

#[test]
fn a_node_that_comes_up_sooner_than_expected_is_kept_rather_than_bought_twice() {
    let mut cloud = Cloud::new(&config("idle_timeout: 1s, warm: [{cron: '10 0 * * *', for: 1m}]"));
    cloud.announce("kind: rl, in: 10m, for: 1m, nodes: 2");
    cloud.pass("10m");
    assert_eq!((cloud.asked("release"), cloud.states("l4").len()), (vec![], 2));
}

#[test]
fn a_boot_that_the_dispatcher_slept_through_is_not_taken_as_a_measure() {
    let config = window("0 9 * * *", "UTC", "9h");
    let mut cloud = Cloud::new(&config);
    cloud.submit("kind: rl");
    cloud.restart(&config, "8h");
    cloud.pass("5m");
    let firing = cloud.planner.firings().remove(0);
    assert_eq!(firing.opens_at.since(firing.boots_at.unwrap()).to_string(), "10m");
}
