//! Replays that are small enough to work out by hand.

use stoker_common::document::read;
use stoker_common::{Duration, Timestamp};
use stoker_planner::simulator::{Delays, Outcome, Run, simulate};

use crate::world::spec;

const DAY: u64 = 86_400;

/// Each job is its submission and its length, in seconds. A node costs 1 a minute.
fn replay(settings: &str, jobs: impl IntoIterator<Item = (u64, u64)>) -> Vec<Outcome> {
    let node = "node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}";
    let config = format!(
        "{{kinds: {{k: {{pools: [p]}}}}, pools: {{p: {{{node}, price: {{hourly: 60}}}}}}}}"
    );
    let mut config =
        read(config.replace("price:", &format!("{settings} price:")).as_bytes()).unwrap();
    stoker_planner::simulator::let_every_pool_scale(&mut config);
    let monday: Timestamp = "2027-01-04T00:00:00Z".parse().unwrap();
    let runs = jobs.into_iter().map(|(at, length)| Run {
        at: monday + Duration::seconds(at),
        duration: Duration::seconds(length),
        project: Default::default(),
        spec: spec("kind: k"),
    });
    let [boot, driver, pull] = [65, 120, 100].map(Duration::seconds);
    simulate(config, runs.collect(), Delays { boot, driver, pull }).unwrap().0
}

/// The mean wait in seconds, and the minutes that were billed.
fn of(outcomes: &[Outcome], policy: &str) -> (f64, f64) {
    let outcome = outcomes.iter().find(|it| it.policy == policy).unwrap();
    (outcome.mean_wait_s, (outcome.cost * 100.0).round() / 100.0)
}

#[test]
fn one_job_on_an_empty_pool_comes_to_what_each_policy_says() {
    let outcomes = replay("", [(0, 600)]);
    // 35 + 65 + 120 + 100, and then 285 + 600 + 600 seconds, rounded up.
    assert_eq!(of(&outcomes, "stock"), (320.0, 25.0));
    assert_eq!(of(&outcomes, "stock+daemonset"), (220.0, 24.0));
    assert_eq!(of(&outcomes, "tuned-2m"), (185.0, 16.0));
    assert_eq!(of(&outcomes, "stoker"), (185.0, 19.0));
    assert_eq!(of(&outcomes, "clairvoyant"), (0.0, 13.08));
}

#[test]
fn a_pool_that_does_not_scale_has_its_max_throughout_and_jobs_take_turns() {
    let outcomes = replay("max: 1,", [(0, 600), (0, 600)]);
    for policy in ["stoker", "tuned-0m"] {
        assert_eq!(of(&outcomes, policy).0, 185.0 + 300.0, "{policy}");
    }
}

#[test]
fn a_node_is_ready_for_work_that_comes_at_the_same_time_each_night() {
    let weekdays = (0..28).filter(|day| day % 7 < 5);
    let nightly = weekdays.clone().map(|day| (day * DAY + 7200 + day % 3 * 20, 600));
    let erratic = weekdays.map(|day| (day * DAY + 7200 + day * 1000, 600));
    let (nightly, erratic) =
        (of(&replay("", nightly), "stoker"), of(&replay("", erratic), "stoker"));
    // Only the first ten wait, and the other ten cost little more.
    assert_eq!((nightly.0, erratic.0), (92.5, 185.0));
    assert!(nightly.1 < erratic.1 * 1.1, "{nightly:?} {erratic:?}");
}

#[test]
fn what_happens_to_a_job_does_not_depend_on_later_ones() {
    let mut random = fastrand::Rng::with_seed(8);
    let mut at = 0;
    let jobs: Vec<_> = (0..60)
        .map(|_| {
            at += random.u64(..900);
            (at, random.u64(30..900))
        })
        .collect();
    let waited =
        |jobs: &[(u64, u64)]| of(&replay("", jobs.iter().copied()), "stoker").0 * jobs.len() as f64;
    // Long after, and so far from the rest in the day that it is no routine.
    let with_one_more = [&jobs[..], &[(at + DAY / 2, 60)]].concat();
    assert_eq!((waited(&with_one_more) - waited(&jobs)).round(), 185.0);
}
