//! What is bought and started while a job's packages are being built.

use stoker_common::{Digest, Environment, JobId, Reason, State};
use stoker_planner::Input;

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

fn publish(cloud: &mut Cloud, builder: JobId) {
    let (versions, image) = (Some(Default::default()), Some("packages@sha256:p".to_owned()));
    cloud.send(Input::Built(Environment { versions, image, ..unbuilt(builder) }.into()));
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
