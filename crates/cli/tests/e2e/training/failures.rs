//! Stalls, GPU faults and named failures. `nvidia-smi` is a stand-in.

use serde_json::json;

use super::gpus::{change_reading, with_gpus};
use super::{run_locally, text};
use crate::support::{Desk, Server, assert_has, gate, in_repository, reasons, until};

const CUDA_OOM: &str =
    "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB'; exit 1";

fn await_readings(server: &Server, more: usize) {
    let count = || server.read_so_far("asked").lines().count();
    let before = count();
    until("the GPU has been read again", || count() >= before + more);
}

#[test]
fn f21_a_silent_job_lives_while_its_gpu_is_busy_or_unread_and_is_stopped_once_it_is_idle() {
    let server = with_gpus("87, 2048, 23034, 0\n");
    let id = server.submit(
        json!({"command": "echo waiting for a lock; exec sleep 600", "stall_timeout": "1s"}),
    );
    let gpu = |job: &serde_json::Value| job["progress"]["gpu"].clone();
    let job = server.job_when(&id, "its GPU is read", |job| gpu(job)["utilization"] == 87);
    assert_eq!(gpu(&job)["memory_used_bytes"], 2u64 << 30);
    assert_has(&server.stoker(&["show", &id]).stdout, "87% busy, 2Gi of 22.4Gi");
    assert!(server.read("asked").starts_with("--id=0\n"));
    // Four readings make one `stall_timeout`.
    await_readings(&server, 10);
    change_reading(&server, "[Unknown Error], 2048, 23034, 0\n");
    await_readings(&server, 10);
    server.job_when(&id, "its use is unknown", |job| gpu(job)["utilization"].is_null());

    change_reading(&server, "0, 2048, 23034, 0\n");
    let told = server.stoker(&["wait", &id]).exited(124).stdout;
    assert_has(
        &told,
        "was silent and idle for 1s\nhint: its log ends with where any Python process was. If it",
    );
    assert_has(&told, "  waiting for a lock");
}

#[test]
fn with_no_gpu_a_job_that_computes_in_silence_is_not_stalled_and_one_that_sleeps_is() {
    let desk = Desk::new();
    let busy = "import time\nwhile time.process_time() < 4: pass\nprint('done')";
    let command = json!(["sh", "-c", "python3 -c \"$0\"; exec sleep 600", busy]);
    let ran = run_locally(&desk, json!({"command": command, "stall_timeout": "1s"})).exited(124);
    assert_eq!(ran.objects()[0]["attempts"][0]["last_lines"], json!(["done"]));
}

#[test]
fn f23_a_gpu_that_vanishes_is_reported_and_the_job_then_runs_again_as_the_infrastructure_s_fault() {
    for ending in [format!("{}; exit 1", gate("fail")), format!("{}; exec sleep 600", gate("fail"))]
    {
        let server = with_gpus("87, 2048, 23034, 0\n");
        let talk = "(until [ -e fail ]; do echo step; sleep 0.1; done) &";
        // The second attempt finds the GPU sound again.
        server.write("reading-2", "87, 2048, 23034, 0\n");
        let command = format!("[ $STOKER_ATTEMPT = 2 ] && exit; {talk} {ending}");
        let id = server.submit(json!({"command": command, "stall_timeout": "2s"}));
        server.job_when(&id, "its GPU is read", |job| job["progress"]["gpu"]["utilization"] == 87);
        change_reading(&server, "Failed to initialize NVML: Unknown Error\n");
        let job = server
            .job_when(&id, "the fault is known", |job| job["progress"]["gpu"]["fault"].is_string());
        assert_eq!(reasons(&job), ["live"]);

        server.write("fail", "");
        assert_eq!(reasons(&server.finished(&id)), ["gpu_lost", "completed"]);
        assert_has(
            &server.log(&id),
            "stoker: a GPU has a fault: nvidia-smi: Failed to initialize NVML",
        );
    }
}

#[test]
fn a_failure_has_a_name_a_hint_and_its_lines_and_keeps_its_exit_code() {
    let desk = Desk::new();
    let recorded = |name: &str| {
        format!(
            "cat {}; exit 1",
            in_repository(&format!("crates/worker/tests/fixtures/{name}.log")).display()
        )
    };
    let no_cudnn = "echo 'ImportError: libcudnn.so.9: cannot open shared object file'; exit 1";
    for (command, reason, line, hint) in [
        (recorded("torch_shm"), "out_of_shared_memory", "Bus error", "the pool's `shm`"),
        (recorded("torch_no_driver"), "driver_mismatch", "Found no NVIDIA driver", "`nvidia-smi`"),
        (
            "cat train.py".to_owned(),
            "exit_code",
            "No such file",
            "send its folder with `workdir: .`",
        ),
        (
            "echo 'ncclSystemError: System call failed.'; exit 1".to_owned(),
            "nccl_failed",
            "ncclSystemError",
            "`NCCL_DEBUG: INFO`",
        ),
        (no_cudnn.to_owned(), "cudnn_missing", "libcudnn.so.9", "install it in `setup`"),
        (
            CUDA_OOM.to_owned(),
            "cuda_out_of_memory",
            "Tried to",
            "`gpu_memory: 48GB` to run on ci-training",
        ),
    ] {
        let job = run_locally(&desk, json!({"command": command}))
            .exited(1)
            .saying(hint)
            .objects()
            .remove(0);
        assert_eq!(reasons(&job), [reason]);
        assert_has(&job["attempts"][0]["last_lines"].to_string(), line);
    }
}

#[test]
fn a_kind_that_opts_in_retries_a_cuda_oom_on_larger_cards() {
    let config = "kinds: {rl: {models: [ppo], pools: [ci-rl, ci-training], retry_cuda_oom: true}}";
    let server = Server::local(config, &[]);
    let job = server.finished(&server.submit(json!({"command": CUDA_OOM})));
    assert_eq!((reasons(&job).len(), text(&job, "pool")), (2, "ci-training"));
}
