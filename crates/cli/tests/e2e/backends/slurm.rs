//! Against real Slurm.

use serde_json::json;

use super::{examined, pool_says, serve, serve_with, submit, until_none};
use crate::support::lab::{Corner, ddp_job, next_port, static_worker};
use crate::support::slurm::Slurm;
use crate::support::{
    Desk, assert_has, eventually, gate, in_repository, possible, reasons, text, until,
};

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn a_job_for_a_stocked_out_kubernetes_pool_finishes_on_slurm() {
    let (corner, slurm, desk) = (Corner::new(), Slurm::start(), Desk::new());
    slurm.equip(&desk);
    let server = corner.serve_at(desk, next_port(), |config| {
        config.as_object_mut().unwrap().remove("worker_url");
        let grow = ["sh", "-c", "echo no L4 is left; exit 75"];
        let provider =
            json!({"type": "command", "grow": grow, "release": ["true"], "list": ["true"]});
        let (pools, slurm) = (&mut config["pools"], slurm.pool("apptainer"));
        (pools["ci-rl"]["provider"], pools["ci-rl"]["max"], pools["hpc"]) =
            (provider, 2.into(), slurm);
        config["kinds"]["rl"]["pools"] = json!(["ci-rl", "hpc"]);
        config["kinds"]["rl"]["fallback"] = true.into();
    });
    let id = server
        .submit(json!({"command": "cat /etc/image; echo $SLURM_JOB_PARTITION $CLOUD_SECRET"}));
    let job = server.finished(&id);
    assert_eq!((reasons(&job), text(&job["pool"])), (vec!["completed"], "hpc"));
    assert_eq!(server.log(&id), "train-cuda:12\ngpu\n");
    assert_has(text(&job["route"]["message"]), "fell back to hpc, because ci-rl cannot get nodes");
    until_none(|| slurm.leftovers());
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn over_ssh_jobs_get_their_own_gpus_wait_for_free_and_are_not_blamed_for_slurm_s_doing() {
    let mut slurm = Slurm::start();
    let mut pool = slurm.pool("none");
    pool["slurm"]["ssh"] = slurm.open_to_ssh();
    let mut server = serve(Desk::new(), pool);
    assert_eq!(examined(&server, "executor")["verdict"], "ok");

    let script =
        format!("echo $CUDA_VISIBLE_DEVICES $SLURM_JOB_ID >$STOKER_JOB_ID; {}", gate("go"));
    let ids = [(); 2].map(|()| submit(&server, &script));
    let seen = ids.each_ref().map(|id| {
        let said = eventually("it has a GPU", || {
            Some(server.read_so_far(id)).filter(|it| it.ends_with('\n'))
        });
        said.split_whitespace().map(str::to_owned).collect::<Vec<_>>()
    });
    assert_ne!(seen[0][0], seen[1][0]);
    let ready = |line: &str| line.starts_with("stoker_gpus_ready{") && line.ends_with(" 3.0");
    assert!(text(&server.get("/metrics")).lines().any(ready), "its slots count as ready GPUs");
    server.job_when(&ids[0], "its node is known", |job| job["attempts"][0]["node"] == "n1");

    let [third, fourth] = [(); 2].map(|()| submit(&server, "true"));
    let pending = server
        .job_when(&third, "Slurm holds it", |job| text(&job["message"]).contains("is pending"));
    assert_eq!(
        (&pending["reason"], &pending["times"]["pull_s"]),
        (&json!("pool_full"), &json!(0.0))
    );
    assert_has(text(&server.job(&fourth)["message"]), "every slot of far is in use");

    slurm.ask(&format!("scancel {}", seen[0][1]));
    let third = server.finished(&third);
    assert!(text(&third["attempts"][0]["placed_at"]) > text(&pending["attempts"][0]["placed_at"]));
    server.write("go", "");
    let first = server.finished(&ids[0]);
    assert_eq!(reasons(&first), ["evicted", "completed"]);
    assert_has(text(&first["attempts"][0]["message"]), "was cancelled, not by Stoker");

    let too_long = server.finished(&server.submit(json!({"command": "true", "timeout": "72h"})));
    assert_has(text(&too_long["message"]), "lower the job's `timeout`");
    until_none(|| slurm.leftovers());

    slurm.desk.write("known_hosts", "");
    server.restart();
    pool_says(&server, "Host key verification failed");
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn a_result_that_was_never_delivered_is_read_from_the_shared_folder() {
    let (slurm, desk) = (Slurm::start(), Desk::new());
    slurm.equip(&desk);
    let mut server = serve(desk, slurm.pool("none"));
    let id = submit(&server, &format!("echo $SLURM_JOB_ID >job; {}; exit 7", gate("go")));
    let job = server.pid_in("job");
    server.kill();
    server.write("go", "");
    until("the worker has left its result", || {
        slurm.leftovers().iter().any(|it| it.ends_with("/result"))
    });
    slurm.ask(&format!("scancel --full --signal=KILL {job}"));
    until("the job has gone", || slurm.ask("squeue --noheader").is_empty());
    // As it is once Slurm has forgotten the job.
    server.program("squeue", "");
    server.restart();
    let job = server.finished(&id);
    assert_eq!((reasons(&job), &job["exit_code"]), (vec!["exit_code"], &json!(7)));

    // The first try fails, in a way that could pass.
    slurm.equip(&server);
    std::fs::rename(server.path("sbatch"), server.path("real-sbatch")).unwrap();
    server.program("sbatch", "mv real-sbatch sbatch; echo Stale file handle >&2; exit 1");
    assert_eq!(reasons(&server.finished(&submit(&server, "true"))), ["completed"]);

    std::fs::remove_file(slurm.desk.path("stoker-worker")).unwrap();
    let id = submit(&server, "true");
    let job =
        server.job_when(&id, "it has failed once", |job| !job["attempts"][0]["reason"].is_null());
    assert_has(text(&job["attempts"][0]["message"]), "install it, or set slurm.worker");
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn an_announcement_wakes_a_node_and_pulls_its_image() {
    let (mut slurm, desk) = (Slurm::asleep(), Desk::new());
    slurm.equip(&desk);
    let server = serve(desk, slurm.pool("apptainer"));
    server.stoker(&["warm", "rl"]).succeeded();
    until("Slurm wakes the node", || slurm.desk.read_so_far("woken") == "n1\n");
    slurm.boot();
    let cache = slurm.desk.path("cache/oci-tmp");
    until("it has the image", || std::fs::read_dir(&cache).is_ok_and(|mut it| it.next().is_some()));
    until_none(|| slurm.leftovers());
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn a_job_that_no_node_could_ever_fit_is_refused() {
    let (slurm, desk) = (Slurm::start(), Desk::new());
    slurm.equip(&desk);
    let mut pool = slurm.pool("none");
    pool["node"] = json!({"gpus": 4, "gpu_memory": "24GB", "cpus": 64, "memory": "64Gi"});
    let server = serve(desk, pool);
    // `sbatch` itself refuses too much memory and too many GPUs, and takes too many CPUs.
    for (cpus, memory, gpus) in [(1, "32Gi", 1), (1, "1Gi", 3), (16, "1Gi", 1)] {
        let spec = json!({"command": "true", "cpus": cpus, "memory": memory, "gpus": gpus});
        let job = server
            .job_when(&server.submit(spec), "Slurm has judged it", |job| job["state"] == "failed");
        assert_eq!(reasons(&job), ["configuration"], "{job:#}");
        let fix = if cpus == 16 { "lower the pool's `node`" } else { "check `pools.far`" };
        assert_has(text(&job["message"]), fix);
    }
    until_none(|| slurm.leftovers());
}

/// The test plays ParallelCluster, which takes a node down when EC2 has no instance for it.
#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn a_node_that_fails_before_its_job_starts_is_a_stock_out_and_costs_no_retry() {
    let (mut slurm, desk) = (Slurm::asleep(), Desk::new());
    slurm.equip(&desk);
    let server = serve_with(desk, slurm.pool("none"), |config| {
        config["attempts"]["infrastructure_retries"] = 0.into();
    });
    let id = submit(&server, "true");
    until("Slurm wakes the node", || slurm.desk.read_so_far("woken") == "n1\n");
    slurm.cut_power();
    server.job_when(&id, "it waits in Slurm again", |job| {
        job["reason"] == "out_of_stock" && text(&job["message"]).contains("job 2 is pending")
    });
    slurm.boot();
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
    until_none(|| slurm.leftovers());
}

#[test]
#[ignore = "needs the lab, and Linux 7.1 with Landlock; run scripts/test backends"]
fn projects_that_share_a_pool_are_kept_apart_unless_they_are_trusted() {
    for (launcher, is_trusted) in [("none", true), ("none", false), ("apptainer", false)] {
        let (slurm, desk, board) = (Slurm::start(), Desk::new(), Desk::new());
        slurm.equip(&desk);
        let mut pool = slurm.pool(launcher);
        pool["slurm"]["trust_projects"] = is_trusted.into();
        let server = serve_with(desk, pool, |config| {
            config["mounts"]["marks"]["local"] = json!(board.path(""));
            config["projects"]["speech"] = json!({"mounts": ["marks"]});
        });
        let script = format!(
            "for it in . $STOKER_CHECKPOINT_DIR $STOKER_CACHE_DIR; do echo weights >$it/model; done
             echo $PWD $STOKER_CHECKPOINT_DIR $STOKER_CACHE_DIR >$STOKER_MOUNT_MARKS/folders
             cd $STOKER_MOUNT_MARKS; echo $$ >pid; {}",
            gate("go")
        );
        let spec =
            json!({"model": "ppo", "command": script, "mounts": "marks", "outputs": "model"});
        let (_, made) = server.post("/v1/jobs?project=speech", &spec.to_string());
        let (other, folders) = (board.pid_in("pid"), board.read("folders"));

        let own = ["touch $STOKER_CHECKPOINT_DIR/last $HOME/rc new".to_owned()];
        let mut tries =
            Vec::from_iter(folders.split_whitespace().map(|it| format!("cat {it}/model")));
        tries.extend([
            format!("cat {}/*/*/job", slurm.desk.path("shared/attempts").display()),
            format!("cat {}", server.path("data/encryption-key").display()),
            format!("cat /proc/{other}/environ"),
            format!("kill -0 {other}"),
        ]);
        let reached = possible(&server, &tries, |script| submit(&server, script));
        assert_eq!(reached, if is_trusted { tries } else { Vec::new() }, "{launcher}");
        if !is_trusted {
            assert_eq!(possible(&server, &own, |script| submit(&server, script)), own);
        }
        board.write("go", "");
        let job = server.finished(text(&made["jobs"][0]["id"]));
        assert_eq!(
            (reasons(&job), &job["attempts"][0]["outputs"]["files"]),
            (vec!["completed"], &json!(1))
        );
        until_none(|| slurm.leftovers());
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn a_node_that_cannot_isolate_a_job_runs_nothing_of_it() {
    let (slurm, desk) = (Slurm::start(), Desk::new());
    slurm.equip(&desk);
    let wrapper = in_repository("crates/cli/tests/e2e/support/without_landlock.py");
    let worker = format!("exec python3 {} {} \"$@\"", wrapper.display(), static_worker());
    slurm.desk.program("stoker-worker", &worker);
    let server = serve_with(desk, slurm.pool("none"), |config| {
        (config["projects"]["speech"], config["attempts"]["infrastructure_retries"]) =
            (json!({}), 0.into());
    });
    let job = server.finished(&submit(&server, "touch ran"));
    assert_eq!((reasons(&job), server.path("ran").exists()), (vec!["worker_failed"], false));
    assert_has(text(&job["message"]), "`trust_projects` is not set: that takes Linux 6.12");
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn torchrun_trains_on_two_nodes_loses_one_and_resumes() {
    let (mut slurm, desk) = (Slurm::pair(""), Desk::new());
    slurm.equip(&desk);
    let server = serve(desk, slurm.pool("none"));
    let shell = "echo $SLURMD_NODENAME ${SLURM_NTASKS-alone}
                 [ $STOKER_ATTEMPT = 1 ] && epochs=1000000 || epochs=$(cat $STOKER_MOUNT_MARKS/epochs)";
    let mut spec = ddp_job(shell);
    spec["mounts"] = "marks".into();
    let id = server.submit(spec);
    server.job_when(&id, "it trains", |job| job["progress"]["step"].is_number());
    slurm.cut_power();
    server.job_when(&id, "it has ended", |job| !job["attempts"][0]["reason"].is_null());
    let saved = server.stoker(&["logs", &id, "--rank", "0"]).stdout.matches("::progress").count();
    // The worker may not have sent the last few.
    server.write("epochs", (saved + 100).to_string());
    slurm.boot();
    let job = server.finished(&id);
    assert_eq!(reasons(&job), ["node_lost", "completed"], "{job:#}");
    assert_eq!(
        (&job["attempts"][1]["node"], &job["gates"][0]["passed"]),
        (&json!("n[1-2]"), &json!(true))
    );
    let log = server.stoker(&["logs", &id, "--attempt", "2"]).stdout;
    assert_has(&log, "[rank 1] n2 alone\n");
    assert_has(&log, "[rank 1] Resuming at epoch ");
    until_none(|| slurm.leftovers());
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn parts_of_a_gpu_are_shards_and_doctor_finds_a_cluster_that_cannot_keep_them_apart() {
    for (gres, complaint) in
        [(None, "asked for shards"), (Some(""), "a Type or Cores"), (Some("Cores=0-7"), "")]
    {
        let slurm = gres.map_or_else(Slurm::start, Slurm::pair);
        let (desk, mut pool) = (Desk::new(), slurm.pool("none"));
        slurm.equip(&desk);
        pool["gpu_sharing"] = json!({"slices": 4});
        let server = serve(desk, pool);
        let finding = examined(&server, "executor");
        assert_eq!(finding["verdict"] == "ok", complaint.is_empty(), "{finding}");
        if !complaint.is_empty() {
            assert_has(&finding.to_string(), complaint);
            let refused = server.finished(&server.submit(json!({"command": "true", "gpus": 0.5})));
            assert_eq!(reasons(&refused), ["configuration"]);
            continue;
        }
        let command = format!(
            "cd $STOKER_MOUNT_MARKS; echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >$STOKER_JOB_ID; {}",
            gate("go")
        );
        let cards = [0.25, 0.75, 1.0].map(|gpus| {
            let id = server.submit(json!({"command": command, "gpus": gpus, "mounts": "marks"}));
            eventually("it has a GPU", || {
                Some(server.read_so_far(&id)).filter(|it| it.ends_with('\n'))
            })
        });
        assert!(cards[0] == cards[1] && cards[0] != cards[2], "{cards:?}");
        assert_has(&slurm.ask("squeue --noheader --format=%b"), "shard:3");
        server.write("go", "");
        until_none(|| slurm.leftovers());
    }
}
