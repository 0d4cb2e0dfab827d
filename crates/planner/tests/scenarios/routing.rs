use stoker_common::api::Resolved;
use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::{JobSpec, RouteReason};
use stoker_planner::route;

use crate::world::{CONFIG, resources};

fn resolve(config: &str, fields: &str) -> Result<Resolved, String> {
    let spec: JobSpec = read(format!("{{command: x, {fields}}}").as_bytes()).unwrap();
    route(&read::<Config>(config.as_bytes()).unwrap(), &spec).map_err(|invalid| invalid.to_string())
}

#[test]
fn each_job_gets_its_pool_and_image_with_the_reason() {
    for (fields, pool, image, reason) in [
        ("model: PPO", "ci-rl", "train-cuda:12", RouteReason::Model),
        ("model: lstm", "ci-training", "train-cudnn:12", RouteReason::Model),
        ("model: dreamer, kind: rl", "ci-rl", "train-cuda:12", RouteReason::Kind),
        ("model: ppo, kind: supervised", "ci-training", "train-cudnn:12", RouteReason::Kind),
        ("model: ppo, gpu_memory: 24Gi", "ci-rl", "train-cuda:12", RouteReason::Model),
        ("model: ppo, gpu_memory: 32GB", "ci-training", "train-cuda:12", RouteReason::Size),
        ("model: ppo, memory: 64Gi", "ci-training", "train-cuda:12", RouteReason::Size),
        ("model: cnn, pool: ci-rl, image: mine", "ci-rl", "mine", RouteReason::Pool),
        ("kind: cpu, image: rust", "ci-compile-cpu", "rust", RouteReason::Kind),
    ] {
        let job = resolve("", fields).unwrap();
        assert_eq!(
            (job.pool.as_str(), job.image.as_deref(), job.route.reason),
            (pool, Some(image), reason),
            "{fields}"
        );
    }
}

#[test]
fn a_move_to_a_larger_pool_gives_both_numbers() {
    let expected = "model ppo is of kind rl, and goes to ci-training because it needs 32GB of GPU \
                    memory and the cards in ci-rl have 24GB";
    assert_eq!(resolve("", "model: ppo, gpu_memory: 32GB").unwrap().route.message, expected);
}

#[test]
fn an_unknown_model_is_never_guessed() {
    let error = resolve("", "model: ppo2").unwrap_err();
    assert!(
        error.starts_with(
            "model: `ppo2` is not a known model (did you mean `ppo`?). Known: dqn, ppo,"
        ),
        "{error}"
    );
    assert!(error.ends_with("give its `kind`: cpu, rl, supervised"), "{error}");
}

#[test]
fn a_job_that_could_never_fit_is_refused_with_both_numbers() {
    for (fields, expected) in [
        (
            "model: cnn, gpus: 4",
            "gpus: the job could never start: it needs 4 GPU and a node of ci-training has 1. Ask \
             for less, or add",
        ),
        (
            "model: ppo, gpu_memory: 80GB",
            "cards in ci-rl have 24GB; it needs 80GB of GPU memory and the cards in ci-training \
             have 48GB",
        ),
        (
            "model: cnn, memory: 96Gi",
            "needs 96Gi of memory and a node of ci-training can give 86.4Gi (its 96Gi less what \
             is reserved)",
        ),
        ("model: cnn, cpus: 8", "needs 8 CPUs and a node of ci-training can give 7.2"),
        (
            "kind: cpu, gpu_memory: 40GB",
            "needs 1 GPU and a node of ci-compile-cpu has 0. Ask for less, or set `pool: \
             ci-training`",
        ),
    ] {
        let error = resolve("", fields).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_job_for_a_cluster_needs_an_image() {
    assert!(resolve("", "kind: cpu").unwrap_err().starts_with("image: is missing"));
}

#[test]
fn what_a_job_leaves_out_is_its_share_of_the_node() {
    for (fields, expected) in [
        ("kind: big", resources(1, "8", "64Gi")),
        ("kind: big, gpus: 4, cpus: 2", resources(4, "2", "256Gi")),
        ("kind: big, gpus: 0", resources(0, "16", "128Gi")),
        ("kind: big, gpus: 0, cpus: 2", resources(0, "2", "16Gi")),
    ] {
        assert_eq!(resolve(CONFIG, fields).unwrap().resources, expected, "{fields}");
    }
}
