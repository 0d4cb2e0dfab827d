//! Estimates, against what then happens.

use stoker_common::Reason;
use stoker_planner::Input;

use crate::cloud::{self, Cloud, Stock};
use crate::sharing::sweep;
use crate::world::{CONFIG, World};

/// Within a few seconds.
#[track_caller]
fn assert_near(estimated: f64, real: f64) {
    assert!((estimated - real).abs() <= 5.0, "estimated {estimated}, and it was {real}");
}

/// A pool at one a second that has booted one node, run one job, and gone back to zero.
fn practised() -> Cloud {
    let mut cloud = Cloud::new(&cloud::config("price: {hourly: 3600}"));
    cloud.submit("kind: rl");
    cloud.pass("30m");
    // As a request does, this wakes the planner and tells it the time.
    cloud.send(Input::NodeGone(String::new()));
    cloud
}

#[test]
fn a_first_job_s_estimate_says_what_it_assumes() {
    let cloud = Cloud::new(&cloud::config("price: {hourly: 3600}"));
    let preview = cloud.preview("default", "kind: rl, image: own");
    assert_eq!((preview.reason, preview.position), (Some(Reason::NodeBooting), 1));
    let estimate = preview.estimate;
    assert_eq!((estimate.boot_s, estimate.pull_s, estimate.run_s), (300.0, 120.0, None));
    assert_eq!((estimate.cost.unwrap().amount.round(), estimate.assumptions.len()), (420.0, 2));
}

#[test]
fn a_cold_start_and_its_cost_come_out_as_estimated() {
    let mut cloud = practised();
    let estimate = cloud.preview("default", "kind: rl").estimate;
    let id = cloud.submit("kind: rl");
    cloud.pass("2m");
    assert_eq!(cloud.explain(id).estimate.unwrap().starts_at, estimate.starts_at);
    cloud.pass("20m");
    let job = cloud.job(id);
    assert_near(estimate.boot_s, job.times.boot_s + job.times.pull_s);
    assert_near(estimate.cost.unwrap().amount, job.cost.unwrap().amount);
    assert_eq!(estimate.assumptions, ["it runs as long as the project's last jobs named rl"]);
}

#[test]
fn a_sweep_that_outgrows_its_pool_ends_as_estimated() {
    let mut cloud = practised();
    let (fields, asked) = (sweep(7, "kind: rl"), cloud.now);
    let estimate = cloud.preview("default", &fields).estimate;
    let ids = cloud.submit_as("default", &fields);
    let last = cloud.explain(ids[6]);
    cloud.pass("1h");
    let (job, since) = (cloud.job(ids[6]), |time: Option<stoker_common::Timestamp>| {
        time.unwrap().since(asked).as_seconds()
    });
    assert_eq!(last.position, Some(7));
    assert_near(since(last.estimate.unwrap().starts_at), since(job.started_at));
    assert_near(since(estimate.finishes_at), since(job.finished_at));
    let cost: f64 = ids.iter().map(|&id| cloud.job(id).cost.unwrap().amount).sum();
    assert_near(estimate.cost.unwrap().amount / 7.0, cost / 7.0);
}

#[test]
fn a_job_ahead_counts_by_its_progress_or_else_by_its_timeout() {
    let mut world = World::new(CONFIG, &[("a", "small")]);
    let ahead = world.run("kind: small, timeout: 2h");
    let waiting = world.submit("kind: small, name: next");
    let outlook = |world: &World| {
        let estimate = world.explain(waiting).estimate.unwrap();
        (estimate.queue_s / 60.0, estimate.is_latest)
    };
    assert_eq!(outlook(&world), (120.0, true));
    for step in [0, 10] {
        world.pass("1m");
        world.renew_with(ahead, &format!(r#"{{"progress": {{"step": {step}, "total": 100}}}}"#));
    }
    assert_eq!(outlook(&world), (9.0, false));
}

#[test]
fn no_start_is_promised_while_there_is_no_stock() {
    let mut cloud = Cloud::new(&cloud::config(""));
    cloud.stock("l4", Stock::Quota(0));
    cloud.submit("kind: rl");
    cloud.pass("10s");
    let preview = cloud.preview("default", "kind: rl");
    assert_eq!((preview.reason, preview.estimate.starts_at), (Some(Reason::OutOfStock), None));
}

#[test]
fn a_dry_run_shows_the_pool_that_a_job_would_fall_back_to() {
    let mut cloud =
        Cloud::new(&cloud::config("").replace("image: slim", "image: slim, fallback: true"));
    cloud.stock("l4", Stock::Quota(0));
    cloud.submit("kind: rl");
    cloud.pass("10s");
    let preview = cloud.preview("default", "kind: rl");
    assert_eq!(
        (preview.resolved.pool.as_str(), preview.reason),
        ("l40s", Some(Reason::NodeBooting))
    );
}
