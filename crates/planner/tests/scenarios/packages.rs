//! What is bought and started while a job's packages are being built.

use stoker_common::api::Control;
use stoker_common::document::read;
use stoker_common::protocol::Report;
use stoker_common::{Digest, Environment, JobId, Reason, State, Times};
use stoker_planner::{Announcement, Input, route_announcement};

use crate::cloud::{Cloud, config};

const RESOLVED: &str = r#"{"timing": {"stage": "command"}}"#;

/// `l40s` builds for `l4`, with none of its GPUs. Gives the builder and its job.
fn submit(cloud: &mut Cloud, builder_pool: &str) -> (JobId, JobId) {
    let fields = format!("kind: rl, pool: {builder_pool}, gpus: 0");
    let builder = cloud.submit_with(&fields, |job| job.packages = Some(unbuilt(job.id).into()));
    (builder, cloud.submit_with("kind: rl", |job| job.packages = Some(unbuilt(builder).into())))
}

fn unbuilt(builder: JobId) -> Environment {
    Environment::unbuilt(Digest::of(&[0; 32]), builder)
}

/// For CUDA 13.
fn built(builder: JobId, digest: &str) -> Environment {
    let (versions, image) = (Some(Default::default()), Some(format!("packages@sha256:{digest}")));
    Environment { versions, image, cuda: Some(13), ..unbuilt(builder) }
}

fn submit_built(cloud: &mut Cloud, fields: &str, digest: &str) -> JobId {
    cloud.submit_with(fields, |job| job.packages = Some(built(JobId::from_bits(7), digest).into()))
}

fn publish(cloud: &mut Cloud, builder: JobId) {
    cloud.send(Input::Built(built(builder, "p").into()));
    cloud.report(builder, Reason::Completed, 0);
}

fn with_a_warm_builder() -> (Cloud, JobId, JobId) {
    let mut cloud =
        Cloud::new(&config("").replace("{a: l40s},", "{a: l40s}, min: 1, images: [slim],"));
    cloud.pass("10m");
    let (builder, job) = submit(&mut cloud, "l40s");
    cloud.pass("2m");
    (cloud, builder, job)
}

#[test]
fn no_gpu_node_is_bought_for_requirements_that_do_not_resolve() {
    let (mut cloud, builder, job) = with_a_warm_builder();
    assert_eq!(
        (cloud.status(job), cloud.size("l4")),
        ((State::Queued, Some(Reason::BuildingPackages)), 0)
    );
    cloud.report(builder, Reason::PackagesFailed, 1);
    cloud.pass("1m");
    assert_eq!(
        (cloud.status(job), cloud.size("l4")),
        ((State::Failed, Some(Reason::PackagesFailed)), 0)
    );
}

#[test]
fn the_gpu_node_boots_while_packages_install_and_waits_for_them() {
    let (mut cloud, builder, job) = with_a_warm_builder();
    cloud.renew_with(builder, RESOLVED);
    cloud.pass("8m");
    assert_eq!((cloud.job(job).attempts.len(), cloud.size("l4")), (0, 1));
    publish(&mut cloud, builder);
    cloud.pass("15m");
    let job = cloud.job(job);
    assert_eq!((job.state, job.times.build_s, job.times.boot_s), (State::Succeeded, 600.0, 0.0));
    assert!(job.times.pull_s > 0.0, "it pulls the image that has its packages");
}

#[test]
fn from_zero_both_nodes_boot_at_once() {
    let mut cloud = Cloud::new(&config(""));
    submit(&mut cloud, "l40s");
    cloud.pass("1s");
    assert_eq!((cloud.size("l40s"), cloud.size("l4")), (1, 1));
}

#[test]
fn a_job_takes_over_the_node_that_its_builder_has_in_its_own_pool() {
    let mut cloud = Cloud::new(&config(""));
    let (builder, job) = submit(&mut cloud, "l4");
    cloud.pass("6m");
    cloud.renew_with(builder, RESOLVED);
    publish(&mut cloud, builder);
    cloud.pass("1s");
    assert_eq!((cloud.node_of(job), cloud.size("l4")), (cloud.node_of(builder), 1));
}

#[test]
fn an_announced_node_pulls_the_environment_as_soon_as_it_is_built() {
    let mut cloud = Cloud::new(&config(""));
    let fields = "kind: rl, pool: l40s, gpus: 0";
    let builder = cloud.submit_with(fields, |job| job.packages = Some(unbuilt(job.id).into()));
    let (request, now) = (read(b"{kind: rl, for: 1h}").unwrap(), cloud.now);
    let routed = route_announcement(&cloud.config, Default::default(), request, "a".into(), now);
    let mut announcement: Announcement = routed.unwrap();
    announcement.builder = Some(builder);
    cloud.send(Input::Announce(announcement));
    cloud.pass("7m");
    publish(&mut cloud, builder);
    cloud.pass("5m");
    let job = submit_built(&mut cloud, "kind: rl", "p");
    cloud.pass("15m");
    let Times { boot_s, pull_s, .. } = cloud.job(job).times;
    assert_eq!((cloud.status(job).0, boot_s, pull_s), (State::Succeeded, 0.0, 0.0));
}

#[test]
fn a_window_s_node_has_the_last_two_environments_that_its_pool_ran() {
    let mut cloud = Cloud::new(&config("warm: [{cron: '0 12 * * *', for: 1h}], idle_timeout: 1m"));
    for digest in ["a", "b", "a", "c"] {
        submit_built(&mut cloud, "kind: rl", digest);
        cloud.pass("30m");
    }
    assert_eq!(cloud.size("l4"), 0);
    let before = cloud.asked("pull").len();
    cloud.pass("22h");
    let pulls = cloud.asked("pull").split_off(before);
    let images: Vec<_> = pulls.iter().filter_map(|it| it.rsplit(':').next()).collect();
    assert_eq!(images, ["slim1", "c", "a"]);
}

#[test]
fn a_build_that_the_declared_driver_is_too_old_for_never_gets_a_gpu() {
    let mut cloud = Cloud::new(&config("").replace("24GB,", "24GB, driver: 570,"));
    let (builder, first) = submit(&mut cloud, "l40s");
    cloud.pass("6m");
    publish(&mut cloud, builder);
    let second = submit_built(&mut cloud, "kind: rl", "p");
    for job in [first, second].map(|id| cloud.job(id)) {
        assert_eq!((job.reason, job.attempts.len()), (Some(Reason::DriverMismatch), 0));
        assert!(job.message.unwrap().contains("580 or later, and l4 has 570; ask for"));
    }
    let without_a_gpu = submit_built(&mut cloud, "kind: rl, gpus: 0", "p");
    assert!(!cloud.status(without_a_gpu).0.is_final());
}

#[test]
fn the_driver_that_a_job_finds_counts_for_its_own_project_until_it_may_have_been_upgraded() {
    let mut cloud = Cloud::new(&config(""));
    let find = |cloud: &mut Cloud, driver| {
        let job = cloud.submit("kind: rl");
        cloud.pass("6m");
        let report = Report { driver: Some(driver), ..Reason::Completed.because("").into() };
        let attempt = cloud.attempt(job);
        cloud.send(Input::Finish { attempt, worker: "w".into(), report });
    };
    let is_refused = |cloud: &mut Cloud, project: &str| {
        let job = cloud.submit_with("kind: rl", |job| {
            job.packages = Some(built(JobId::from_bits(7), "p").into());
            job.project = project.parse().unwrap();
        });
        cloud.send(Input::Cancel(job));
        cloud.job(job).reason == Some(Reason::DriverMismatch)
    };
    find(&mut cloud, 570);
    assert!(is_refused(&mut cloud, "default") && !is_refused(&mut cloud, "other"));
    cloud.control("l4", Control::Resume);
    assert!(!is_refused(&mut cloud, "default"));
    find(&mut cloud, 580);
    assert!(!is_refused(&mut cloud, "default"));
}
