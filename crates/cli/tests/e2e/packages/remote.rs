//! Environments that travel: through a registry or storage to pods, and to Slurm.

use std::process::Command;

use serde_json::{Value, json};

use super::{builders, code, spec, succeed, wheel};
use crate::support::lab::{Corner, HUB, REGISTRY, next_port, pulls};
use crate::support::slurm::Slurm;
use crate::support::{Desk, Server, assert_has, run_with_input, text};

/// The lab's images have no uv, so this machine's comes in the workdir, with the libraries it needs.
fn code_with_uv(desk: &Desk) {
    code(desk);
    let script = r#"mkdir tools; cp "$(command -v uv)" tools/real
        cp $(ldd tools/real | grep -o '/[^ ]*lib\(gcc_s\|pthread\|rt\|dl\)\.so[^ ]*') tools
        printf '#!/bin/sh\nLD_LIBRARY_PATH=/desk/tools exec /desk/tools/real "$@"' >tools/uv
        chmod +x tools/uv"#;
    run_with_input(Command::new("sh").args(["-ec", script]).current_dir(desk.path("")), "")
        .succeeded();
}

fn in_a_pod(packages: Value, command: &str) -> Value {
    let mut job = spec(packages, command);
    job["env"] = json!({"PATH": "/desk/tools:$PATH"});
    job
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn a_cpu_node_builds_an_image_whose_unchanged_layers_the_next_build_shares() {
    let mut corner = Corner::new();
    let [cpu, gpu] = [("cpu", 0), ("ci-rl", 1)].map(|(pool, gpus)| corner.node(pool, gpus));
    let repository = format!("{REGISTRY}/{}/packages", corner.namespace);
    let server = corner.serve(|config| {
        let mut pool = config["pools"]["ci-rl"].clone();
        (pool["selector"]["pool"], pool["node"]) =
            ("cpu".into(), json!({"cpus": 1, "memory": "4Gi"}));
        config["pools"]["cpu"] = pool;
        config["storage"] = json!({"packages_repository": repository});
    });
    code_with_uv(&server);
    // Its name puts it in another layer than `alpha`.
    wheel(&server, "code/wheels", "delta", "1");
    let vandal = "alpha; delta; rm -r /.stoker-packages/lib";
    let (job, log) = succeed(&server, in_a_pod(json!(["alpha==1", "delta"]), vandal));
    assert_eq!(log, "alpha 1\ndelta 1\n");
    assert_eq!(builders(&server)[0]["attempts"][0]["node"], format!("node-{cpu}"));
    let image = text(&job["packages"]["image"]);
    assert!(pulls(&gpu).iter().any(|it| it == image), "{:?}", pulls(&gpu));

    let (again, log) = succeed(&server, in_a_pod(json!(["alpha==1", "delta"]), "delta"));
    assert_eq!((&log[..], &again["times"]["pull_s"]), ("delta 1\n", &json!(0.0)));
    assert_eq!(succeed(&server, in_a_pod(json!(["alpha==2", "delta"]), "alpha")).1, "alpha 2\n");
    let listed = server.stoker(&["packages", "-o", "json"]).objects();
    let [new, old] = [0, 1].map(|index| listed[index]["layers"].as_array().unwrap());
    assert_eq!(new.iter().filter(|it| old.contains(it)).count(), 1, "{listed:#?}");

    server
        .stoker(&["submit", "--model", "ppo", "--image", image, "--", "true"])
        .saying("is in `storage");
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn with_no_cpu_pool_and_a_registry_that_refuses_the_job_s_node_builds_and_storage_delivers() {
    let mut corner = Corner::new();
    corner.node("ci-rl", 1);
    let server = corner.serve(|config| {
        let private = format!("{HUB}:5443");
        config["registries"][&private] = json!({"plain_http": true});
        config["storage"] = json!({"packages_repository": format!("{private}/packages")});
    });
    code_with_uv(&server);
    let (job, log) = succeed(&server, in_a_pod(json!(["alpha"]), "alpha"));
    assert_eq!((&log[..], &job["packages"]["image"]), ("alpha 2\n", &Value::Null));
    assert_eq!(builders(&server)[0]["attempts"][0]["resources"]["gpus"], 0);
    server.stoker(&["packages"]).saying("cannot push it to `storage.packages_repository`");
}

#[test]
#[ignore = "needs the lab; run scripts/test packages"]
fn on_slurm_one_job_builds_and_the_next_unpack_it_in_their_own_folders() {
    let (slurm, desk) = (Slurm::start(), Desk::new());
    slurm.equip(&desk);
    let config = json!({"kinds": {"rl": {"models": ["ppo"], "pools": ["hpc"]}}, "pools": {"hpc": slurm.pool("none")}});
    let server = Server::secure(desk, format!("{HUB}:{}", next_port()), config);
    code(&server);
    for _ in 0..2 {
        let (_, log) =
            succeed(&server, spec(json!(["alpha"]), "alpha; echo job $SLURM_JOB_PARTITION"));
        assert_has(&log, "alpha 2\njob gpu\n");
    }
    assert_eq!(builders(&server).len(), 1);
}
