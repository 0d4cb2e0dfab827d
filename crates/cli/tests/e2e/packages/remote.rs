//! Environments that travel: through a registry or storage to pods, and to Slurm.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{builders, code, spec, succeed, wheel, wheel_with};
use crate::scaling::{on_command, until_no_nodes};
use crate::support::lab::{Corner, HUB, REGISTRY, next_port, pulls};
use crate::support::slurm::Slurm;
use crate::support::{Desk, Server, assert_has, eventually, run_with_input, text};

/// Prints the inode and the path of a file of the environment, and tries to change it.
const WHERE_AND_WHETHER_WRITABLE: &str = r#"file=$(python -c 'import alpha; print(alpha.__file__)')
    ls -i "$file"; (echo >"$file") 2>/dev/null || echo read-only; alpha"#;

/// The lab's images have no uv, so they are given this machine's, with the libraries that it needs.
fn copy_uv(folder: &Path) {
    let script = r#"cp "$(command -v uv)" real
        cp $(ldd real | grep -o '/[^ ]*lib\(gcc_s\|pthread\|rt\|dl\)\.so[^ ]*') .
        printf '#!/bin/sh\nLD_LIBRARY_PATH=${0%%/*} exec "${0%%/*}/real" "$@"' >uv
        chmod +x uv"#;
    std::fs::create_dir_all(folder).unwrap();
    run_with_input(Command::new("sh").args(["-ec", script]).current_dir(folder), "").succeeded();
}

fn code_with_uv(desk: &Desk) {
    code(desk);
    copy_uv(&desk.path("tools"));
}

fn in_a_pod(packages: Value, command: &str) -> Value {
    let mut job = spec(packages, command);
    job["env"] = json!({"PATH": "/desk/tools:$PATH"});
    job
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn from_zero_nodes_a_cpu_node_builds_an_image_whose_unchanged_layers_the_next_build_shares() {
    let corner = Corner::new();
    let repository = format!("{REGISTRY}/{}/packages", corner.namespace);
    let server = corner.serve(|config| {
        on_command(&corner, config);
        config["pools"]["ci-training"]["node"] = json!({"cpus": 1, "memory": "4Gi"});
        for pool in ["ci-rl", "ci-training"] {
            config["pools"][pool]["idle_timeout"] = "1h".into();
        }
        config["storage"] = json!({"packages_repository": repository});
    });
    code_with_uv(&server);
    // Its name puts it in another layer than `alpha`.
    wheel(&server, "code/wheels", "delta", "1");
    let vandal = "alpha; delta; rm -r /.stoker-packages/lib";
    let (job, log) = succeed(&server, in_a_pod(json!(["alpha==1", "delta"]), vandal));
    assert_eq!(log, "alpha 1\ndelta 1\n");
    assert_eq!(builders(&server)[0]["pool"], "ci-training");
    let (image, node) = (text(&job["packages"]["image"]), text(&job["attempts"][0]["node"]));
    let has_pulled = |image: &str| pulls(&node["node-".len()..]).iter().any(|it| it == image);
    assert!(has_pulled(image));

    let (again, log) = succeed(&server, in_a_pod(json!(["alpha==1", "delta"]), "delta"));
    assert_eq!((&log[..], &again["times"]["pull_s"]), ("delta 1\n", &json!(0.0)));

    let warm = "warm rl -w code -e PATH=/desk/tools:$PATH --packages alpha==2 --packages delta";
    server.stoker(&Vec::from_iter(warm.split(' '))).saying("is building the packages");
    let listed = eventually("the node has what was announced", || {
        let listed = server.stoker(&["packages", "-o", "json"]).objects();
        (listed.len() == 2 && listed.iter().all(|it| has_pulled(text(&it["image"]))))
            .then_some(listed)
    });
    assert_eq!(succeed(&server, in_a_pod(json!(["alpha==2", "delta"]), "alpha")).1, "alpha 2\n");
    assert_eq!(builders(&server).len(), 2);
    let [new, old] = [0, 1].map(|index| listed[index]["layers"].as_array().unwrap());
    assert_eq!(new.iter().filter(|it| old.contains(it)).count(), 1, "{listed:#?}");

    server
        .stoker(&["submit", "--model", "ppo", "--image", image, "--", "true"])
        .saying("is in `storage");
    for pool in ["ci-rl", "ci-training"] {
        server.stoker(&["pools", "drain", pool]).succeeded();
    }
    until_no_nodes(&server);
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn with_no_cpu_pool_and_a_registry_that_refuses_the_job_s_node_builds_and_storage_delivers() {
    let (mut corner, cache) = (Corner::new(), Desk::new());
    corner.node("ci-rl", 1);
    corner.node("ci-training", 1);
    let server = corner.serve(|config| {
        let private = format!("{HUB}:5443");
        config["registries"][&private] = json!({"plain_http": true});
        config["storage"] = json!({"packages_repository": format!("{private}/packages")});
        config["pools"]["ci-training"]["cache"] = json!({"hostPath": {"path": cache.path("")}});
    });
    code_with_uv(&server);
    // The image has CUDA 12, with another cuBLAS and these versions of the rest.
    let wheels = [
        ["nvidia_cublas_cu12", "12.9.1.4", "nvidia/libcublas.so.12=wheel "],
        ["nvidia_cudnn_cu12", "9.10.2.21", "nvidia/libcudnn.so.9=wheel "],
        ["nvidia_nccl_cu13", "2.27.5", "nvidia/libnccl.so.2=wheel "],
    ];
    wheels.iter().for_each(|it| wheel_with(&server, "code/wheels", it));
    let packages = Value::from_iter(wheels.map(|it| it[0]).into_iter().chain(["alpha"]));
    let show = "cat $(python -c 'import nvidia; print(*nvidia.__path__)')/*";
    let (job, log) = succeed(&server, in_a_pod(packages.clone(), show));
    assert_eq!(log.trim(), "wheel imagewheel");
    assert_eq!(job["packages"]["image"], Value::Null);

    let mut job = in_a_pod(packages, WHERE_AND_WHETHER_WRITABLE);
    job["pool"] = "ci-training".into();
    let [first, second] = [(); 2].map(|()| succeed(&server, job.clone()).1);
    assert_has(&first, " /.stoker/environments/");
    assert_has(&first, "read-only\nalpha 2\n");
    assert_eq!(first, second);
    assert_eq!(builders(&server)[0]["attempts"][0]["resources"]["gpus"], 0);
    server.stoker(&["packages"]).saying("cannot push it to `storage.packages_repository`");
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn on_slurm_it_is_unpacked_once_in_the_shared_folder_where_no_job_can_change_it() {
    for launcher in ["none", "apptainer"] {
        let (slurm, desk) = (Slurm::start(), Desk::new());
        slurm.equip(&desk);
        let kind = json!({"models": ["ppo"], "pools": ["hpc"], "image": format!("{REGISTRY}/train-cuda:12")});
        let config = json!({
            "kinds": {"rl": kind},
            "pools": {"hpc": slurm.pool(launcher)},
            "registries": {REGISTRY: {"plain_http": true}},
        });
        let server = Server::secure(desk, format!("{HUB}:{}", next_port()), config);
        code(&server);
        // A builder's container is shown this folder.
        let tools = slurm.desk.path("shared/cache/default.builders/tools");
        copy_uv(&tools);
        if launcher == "none" {
            server.stoker(&["token", "create", "t", "--project", "default"]).succeeded();
        }
        let mut job = spec(json!(["alpha"]), WHERE_AND_WHETHER_WRITABLE);
        job["env"] = json!({"PATH": format!("{}:/usr/bin:/bin", tools.display())});
        let [first, second] = [(); 2].map(|()| succeed(&server, job.clone()).1);
        assert_has(&first, "/shared/environments/default/");
        assert_has(&first, "read-only\n");
        assert_eq!((first, builders(&server).len()), (second, 1));
    }
}
