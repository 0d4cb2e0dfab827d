//! Jobs that share a GPU. `nvidia-smi` is a stand-in, and so are the lab's time slices.

use serde_json::json;

use super::gpus::{change_reading, with_gpus};
use super::text;
use crate::support::lab::{Corner, lab};
use crate::support::{assert_has, eventually, gate, reasons, until};

const BUSY: &str = "100, 9000, 23034, 0, P0, 580.65.06, NVIDIA L4\n";
/// By default there are only as many slots as cores.
const SLOTS: &str = "kinds: {rl: {models: [ppo], pools: [ci-rl], image: i}}
pools: {ci-rl: {executor: local, slots: 3, node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 8Gi}}}";

#[test]
fn local_jobs_share_a_card_across_a_restart_and_their_frameworks_are_told() {
    let mut server = with_gpus(BUSY);
    let command = format!(
        "echo $CUDA_VISIBLE_DEVICES $XLA_PYTHON_CLIENT_MEM_FRACTION $TF_FORCE_GPU_ALLOW_GROWTH; {}",
        gate("go")
    );
    let seen = [0.25, 1.0, 0.5].map(|gpus| {
        let id = server.submit(json!({"command": command, "gpus": gpus}));
        let log = eventually("it has a GPU", || Some(server.log(&id)).filter(|it| !it.is_empty()));
        if gpus == 1.0 {
            server.write("stoker.yaml", SLOTS);
            server.restart();
        }
        log
    });
    assert_eq!(seen, ["0 0.1875 true\n", "1\n", "0 0.3750 true\n"]);
    server.write("go", "");
}

#[test]
fn a_neighbour_s_use_of_the_card_hides_neither_a_stall_nor_a_run_on_the_cpu() {
    let server = with_gpus(BUSY);
    let hung = server.submit(json!({"command": "sleep 600", "gpus": 0.5, "stall_timeout": "1s"}));
    assert_eq!(reasons(&server.finished(&hung)), ["stalled"]);
    let command = "echo '100, 20000, 23034, 0' >next; mv next reading; echo Using cpu device";
    let on_cpu = server.submit(json!({"command": command, "gpus": 0.5}));
    assert_eq!(reasons(&server.finished(&on_cpu)), ["cpu_fallback"]);
}

#[test]
fn a_job_that_has_hardly_used_its_gpu_ends_with_a_hint() {
    let server = with_gpus("0, 1, 23034, 0\n");
    let id = server.submit(json!({"command": gate("go"), "stall_timeout": "2s"}));
    until("its GPU has been found", || server.stoker(&["logs", &id]).stdout.contains("found"));
    change_reading(&server, "7, 1024, 23034, 0\n");
    server.job_when(&id, "it has a mean", |job| job["progress"]["gpu"]["mean_utilization"] == 7);
    server.write("go", "");
    let told = server.stoker(&["wait", &id]).succeeded().stdout;
    assert_has(&told, "7% busy, with at most 1Gi of memory in use; `gpus: 0.25` would do");
}

#[test]
#[ignore = "needs the lab; run scripts/test training"]
fn pods_take_time_slices_and_a_whole_job_takes_them_all() {
    let mut corner = Corner::new();
    let node = corner.node("ci-rl", 8);
    let server = corner.serve(|config| {
        let pool = &mut config["pools"]["ci-rl"];
        (pool["node"]["gpus"], pool["gpu_sharing"]) = (1.into(), json!({"slices": 4}));
    });
    let examined = || {
        let findings = server.stoker(&["doctor", "--config", "stoker.yaml", "-o", "json"]);
        findings.objects().into_iter().find(|it| it["check"] == "gpu_sharing").unwrap()
    };
    let ids = [0.25, 0.75, 1.0].map(|it| server.submit(json!({"command": gate("go"), "gpus": it})));
    let miscount = "offers 8 of nvidia.com/gpu";
    server.job_when(&ids[0], "the node is refused", |job| {
        job["message"].to_string().contains(miscount)
    });
    assert_has(&examined().to_string(), miscount);

    lab(&["gpus", &node, "4"]);
    let slices = |id: &String| {
        server.running(id, 1);
        let pod = corner.get(&format!("pod stoker-{id}-1"));
        pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"].clone()
    };
    assert_eq!([&ids[0], &ids[1]].map(slices), ["1", "3"]);
    assert_eq!(
        (text(&server.job(&ids[2]), "reason"), text(&examined(), "verdict")),
        ("pool_full", "ok")
    );
    ids[..2].iter().for_each(|id| _ = server.stoker(&["cancel", id]).succeeded());
    assert_eq!(slices(&ids[2]), "4");
    server.write("go", "");
    assert_eq!(reasons(&server.finished(&ids[2])), ["completed"]);
}
