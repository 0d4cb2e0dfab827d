//! Which image is pulled when.

use stoker_common::{Reason, Times};
use stoker_planner::{Node, Status};

use crate::cloud::{Cloud, config};
use crate::world::{CONFIG, node};

const SLIM: &str = "slim@sha256:slim1";

#[test]
fn the_waiting_job_s_image_is_pulled_behind_the_driver_s_and_before_the_gpu_comes() {
    let mut cloud = Cloud::new(&config(""));
    let job = cloud.submit("kind: rl, pool: l40s");
    cloud.pass("16m");
    // The pool's own image is a guess, so it waits until the node needs nothing else.
    assert_eq!(
        cloud.asked("pull"),
        [format!("1m30s: n1 pull {SLIM}"), "5m: n1 pull cudnn@sha256:cudnn1".into()]
    );
    assert_eq!(cloud.job(job).times, Times { boot_s: 300.0, run_s: 600.0, ..Times::default() });
}

#[test]
fn a_node_that_pulls_in_parallel_starts_the_moment_it_joins_and_takes_one_image_at_a_time() {
    let mut cloud = Cloud::new(&config("pulls: parallel, images: [a, b]"));
    cloud.submit("kind: rl");
    cloud.pass("10m");
    assert_eq!(
        cloud.asked("pull"),
        [&format!("1m: n1 pull {SLIM}"), "2m40s: n1 pull a", "4m20s: n1 pull b"]
    );
}

#[test]
fn no_guess_is_pulled_while_a_job_pulls_its_own_image() {
    let mut cloud = Cloud::new(&config("min: 1, images: [slim, a, b]"));
    cloud.pass("5m50s");
    let job = cloud.submit("kind: rl, image: own");
    cloud.pass("15m");
    // The pull of `a` cannot be stopped, but `b` is not put between it and the job's.
    assert_eq!(cloud.asked("pull")[1..], ["5m: n1 pull a", "8m20s: n1 pull b"]);
    assert_eq!(cloud.job(job).times, Times { pull_s: 150.0, run_s: 600.0, ..Times::default() });
}

#[test]
fn f26_a_moved_tag_is_pulled_again_and_a_retry_keeps_its_job_s_digest() {
    let mut cloud = Cloud::new(&config("min: 2"));
    cloud.pass("6m");
    cloud.tags.insert("slim".into(), "sha256:slim2".into());
    let job = cloud.submit("kind: rl");
    assert_eq!(cloud.asked("slim2"), ["6m: n2 pull slim@sha256:slim2"]);
    cloud.pass("2m");
    cloud.tags.insert("slim".into(), "sha256:slim3".into());
    cloud.observe(job, Status::ended(Reason::Evicted.because("")));
    cloud.pass("11m");
    let job = cloud.job(job);
    assert_eq!((job.attempts.len(), job.exact_image().unwrap()), (2, "slim@sha256:slim2".into()));
    assert_eq!(job.attempts[1].pulled_at, Some(job.attempts[1].placed_at));
}

#[test]
fn a_refresh_pulls_the_tags_that_have_moved_and_those_that_only_the_node_can_look_up() {
    let settings = "min: 1, images: [slim, cudnn, private], refresh: [{cron: '0 * * * *'}]";
    let mut cloud = Cloud::new(&config(settings));
    cloud.pass("30m");
    cloud.tags.insert("slim".into(), "sha256:slim2".into());
    cloud.pass("40m");
    assert_eq!(
        cloud.asked("pull")[3..],
        ["1h: n1 pull private again", "1h5s: n1 pull slim@sha256:slim2"]
    );
}

#[test]
fn f27_an_image_that_is_collected_is_pulled_again_with_backoff_but_not_under_disk_pressure() {
    let mut cloud = Cloud::new(&config("min: 1"));
    for _ in 0..2 {
        cloud.pass("10m");
        assert!(cloud.status_of("n1").warm);
        cloud.node("n1").images.clear();
    }
    cloud.pass("10m");
    cloud.node("n1").images.clear();
    cloud.node("n1").disk_pressure = true;
    cloud.pass("10m");
    assert!(!cloud.status_of("n1").warm);
    cloud.node("n1").disk_pressure = false;
    cloud.pass("1s");
    let times = ["1m30s", "10m11s", "20m21s", "40m1s"];
    assert_eq!(cloud.asked("pull"), times.map(|at| format!("{at}: n1 pull {SLIM}")));
}

#[test]
fn an_image_that_drops_off_a_full_list_is_not_taken_to_be_gone() {
    let mut cloud = Cloud::new(&config("min: 1"));
    cloud.pass("10m");
    cloud.node("n1").images.clear();
    cloud.node("n1").has_more_images = true;
    cloud.pass("10m");
    assert_eq!((cloud.asked("pull").len(), cloud.status_of("n1").warm), (1, true));
}

#[test]
fn f28_a_node_that_is_added_by_hand_is_warmed_at_once_with_what_it_lacks() {
    let config =
        format!("{CONFIG}    images: [ubuntu, slim]\n    refresh: [{{cron: '0 3 * * *'}}]");
    let mut cloud = Cloud::new(&config);
    cloud.pass("7m");
    cloud
        .see(Node { images: vec!["docker.io/library/ubuntu:latest".into()], ..node("a", "small") });
    cloud.pass("1s");
    assert_eq!(cloud.asked(""), [format!("7m1s: a pull {SLIM}")]);
    let job = (*cloud).submit("kind: small");
    assert_eq!(cloud.node_of(job), "a");
}

#[test]
fn f28_pulls_do_not_keep_an_idle_node() {
    let mut cloud = Cloud::new(&config("images: [a, b, c, d, e, f], idle_timeout: 1m"));
    cloud.announce("pool: l4, for: 1m");
    cloud.pass("7m");
    assert_eq!(
        (cloud.asked("release"), cloud.size("l4")),
        (vec!["6m: l4 release machine n1".into()], 0)
    );
}

#[test]
fn a_pull_that_fails_is_shown_and_makes_way_for_the_next() {
    let mut cloud = Cloud::new(&config("min: 1, images: [a, b], pulls: parallel"));
    cloud.failing = "pull";
    cloud.pass("6m");
    assert_eq!(cloud.asked("pull")[..3], ["1m: n1 pull a", "1m5s: n1 pull b", "1m15s: n1 pull a"]);
    assert_eq!(cloud.status_of("n1").message.unwrap(), "is not warm: it said no");
}
