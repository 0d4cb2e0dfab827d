//! Jobs that ask for part of a GPU.

use stoker_common::api::Control;
use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::{Gpus, JobId, Reason, Resources, State};
use stoker_planner::{Input, Node, admit};

use crate::cloud::{self, Cloud};
use crate::sharing::sweep;
use crate::world::{World, node, resources, spec};

const CONFIG: &str = "
attempts: {lease: 1h}
projects: {default: , a: {max_gpus: 1}, b: }
kinds:
  rl: {pools: [small], image: i}
  split: {pools: [mig, small], image: i}
  whole: {pools: [big], image: i}
  here: {pools: [here]}
  far: {pools: [far]}
pools:
  small:
    node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
    reserved: {cpus: 0, memory: 0}
    gpu_sharing: {slices: 4}
    price: {hourly: 4}
    preempt: true
  mig: {node: {gpus: 2, gpu_memory: 80GB, cpus: 8, memory: 48Gi}, gpu_sharing: {slices: 7, mig: true}}
  big: {node: {gpus: 8, gpu_memory: 48GB, cpus: 64, memory: 512Gi}}
  here: {executor: local, node: {gpus: 2, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}
  far:
    executor: slurm
    slurm: {partition: p, launcher: none}
    shared_dir: /s
    slots: 9
    gpu_sharing: {slices: 4}
    node: {gpus: 2, gpu_memory: 24GB, cpus: 8, memory: 48Gi}
";

fn with_two_cards(pool: &str) -> World {
    let mut world = World::new(CONFIG, &[]);
    world.see(Node { allocatable: resources(2, "8", "48Gi"), ..node("n", pool) });
    world
}

fn are_placed<const N: usize>(world: &World, ids: [JobId; N]) -> [bool; N] {
    ids.map(|id| matches!(world.job(id).state, State::Starting | State::Running))
}

#[test]
fn four_quarters_buy_one_node_and_another_project_s_buys_its_own() {
    let mut cloud = Cloud::new(&cloud::config("gpu_sharing: {slices: 4}"));
    let ids = [(); 4].map(|()| cloud.submit("kind: rl, gpus: 0.25"));
    assert_eq!(cloud.size("l4"), 1);
    cloud.send(Input::Cancel(ids[3]));
    let other = cloud.submit_as("b", "kind: rl, gpus: 0.25")[0];
    cloud.pass("8m");
    assert_eq!(
        [ids[0], ids[1], ids[2], other].map(|id| cloud.node_of(id)),
        ["n1", "n1", "n1", "n2"]
    );
}

#[test]
fn a_part_is_whole_slices_and_gets_that_much_of_the_node_the_quota_and_the_bill() {
    let mut world = World::new(CONFIG, &[("m", "small"), ("n", "small")]);
    let ids = world.submit_as("a", &sweep(5, "kind: rl, gpus: 0.2"));
    let quarter = Resources { gpus: Gpus(250), ..resources(0, "2", "12Gi") };
    assert_eq!(world.job(ids[3]).attempts[0].resources, quarter);
    assert_eq!(world.status(ids[4]), (State::Queued, Some(Reason::GpuQuota)));
    world.claim(ids[0]);
    world.pass("30m");
    world.exit(ids[0], 0);
    assert_eq!(world.job(ids[0]).cost.unwrap().amount, 0.5);
}

#[test]
fn a_card_is_one_project_s_and_a_whole_gpu_is_never_made_of_parts() {
    let mut world = with_two_cards("here");
    let mut submit =
        |project, gpus| world.submit_as(project, &format!("kind: here, gpus: {gpus}"))[0];
    let ids = [submit("b", 0.5), submit("b", 0.75), submit("b", 0.25), submit("default", 0.25)];
    let whole = submit("b", 1.0);
    assert_eq!(ids.map(|id| world.job(id).attempts.pop()?.card), [Some(0), Some(1), Some(1), None]);
    assert!(
        world.message(ids[3]).ends_with("has 0 GPU free for this project and the job needs 0.25")
    );
    world.restart(CONFIG, "1s");
    world.see(Node { allocatable: resources(2, "8", "48Gi"), ..node("n", "here") });
    world.exit(ids[1], 0);
    assert_eq!(are_placed(&world, [ids[3], whole]), [false; 2]);
    world.exit(ids[0], 0);
    assert_eq!(are_placed(&world, [ids[3], whole]), [true, false]);
}

#[test]
fn parts_do_not_keep_a_card_from_a_job_that_has_waited_long() {
    for (project, gpus) in [("b", "1"), ("default", "0.25")] {
        let mut world = World::new(CONFIG, &[("n", "small")]);
        let first = world.submit_as("b", "kind: rl, gpus: 0.25")[0];
        let waiting = world.submit_as(project, &format!("kind: rl, gpus: {gpus}"))[0];
        world.pass("5m");
        let later = world.submit_as("b", "kind: rl, gpus: 0.25")[0];
        world.exit(first, 0);
        assert_eq!(are_placed(&world, [waiting, later]), [true, false]);
    }
}

#[test]
fn a_card_is_not_shared_with_a_pod_that_is_not_stoker_s() {
    let mut world = World::new(CONFIG, &[]);
    world.see(Node {
        other: Resources { gpus: Gpus(250), ..Resources::default() },
        ..node("n", "small")
    });
    let id = world.submit("kind: rl, gpus: 0.25");
    assert_eq!(world.status(id), (State::Queued, Some(Reason::PoolFull)));
}

#[test]
fn four_urgent_quarters_stop_one_job_between_them() {
    let mut world = World::new(CONFIG, &[("m", "small"), ("n", "small")]);
    let running = [(); 2].map(|()| world.run("kind: rl"));
    world.submit_as("b", &sweep(4, "kind: rl, gpus: 0.25, priority: high"));
    assert_eq!(running.map(|id| world.job(id).reason), [Some(Reason::Stopping), None]);
}

#[test]
fn under_mig_a_node_is_one_project_s_and_more_than_an_instance_goes_elsewhere() {
    let mut world = with_two_cards("mig");
    let ids = world.submit_as("b", &sweep(8, "kind: split, gpus: 0.1"));
    world.exit(ids[7], 0);
    let other = world.submit("kind: split, gpus: 0.1");
    assert_eq!(are_placed(&world, [ids[6], other]), [true, false]);
    let larger = world.submit("kind: split, gpus: 0.25");
    assert!(world.job(larger).route.message.ends_with("one MIG instance, which is 0.142"));
    world.claim(ids[0]);
    world.report(ids[0], Reason::CudaOutOfMemory, 1);
    let moved = world.job(ids[0]);
    assert_eq!((moved.pool.as_str(), moved.needs.gpus), ("small", Gpus(500)));
}

#[test]
fn on_slurm_projects_take_turns_at_sharing() {
    let mut world = World::new(CONFIG, &[]);
    world.send(Input::PoolTrouble { pool: "far".parse().unwrap(), message: None });
    let first = world.submit_as("b", "kind: far, gpus: 0.25")[0];
    let [waiting, whole] = [("default", 0.25), ("a", 1.0)]
        .map(|(project, gpus)| world.submit_as(project, &format!("kind: far, gpus: {gpus}"))[0]);
    assert_eq!(are_placed(&world, [waiting, whole]), [false, true]);
    world.pass("5m");
    let later = world.submit_as("b", "kind: far, gpus: 0.25")[0];
    world.exit(first, 0);
    assert_eq!(are_placed(&world, [waiting, later]), [true, false]);
}

#[test]
fn a_part_that_runs_out_of_memory_doubles_at_no_cost_to_its_retries() {
    let mut world = World::new(CONFIG, &[("n", "small")]);
    let id = world.submit("kind: rl, gpus: 0.25, retries: 1");
    for _ in 0..4 {
        world.claim(id);
        world.report(id, Reason::CudaOutOfMemory, 1);
        let is_told = world.message(id).contains(", so it gets ");
        assert_eq!(is_told, world.job(id).attempts.len() < 3);
        world.pass("1m");
    }
    let job = world.job(id);
    let held: Vec<_> = job.attempts.iter().map(|it| it.resources.gpus.0).collect();
    assert_eq!((held, job.state), (vec![250, 500, 1000, 1000], State::Failed));
}

#[test]
fn a_job_that_used_little_of_a_whole_gpu_is_told_what_would_do() {
    let hint = |fields: &str, busy: u32, peak: u64| {
        let mut world = World::new(CONFIG, &[("m", "big"), ("n", "small")]);
        let id = world.run(fields);
        let gpu = format!(
            r#""mean_utilization": {busy}, "peak_memory_bytes": {}, "memory_total_bytes": {}"#,
            peak << 30,
            24u64 << 30
        );
        world.renew_with(id, &format!(r#"{{"progress": {{"gpu": {{{gpu}}}}}}}"#));
        world.exit(id, 0);
        world.job(id).hint.unwrap_or_default()
    };
    assert!(
        hint("kind: rl", 9, 2).contains("9% busy, with at most 2Gi of memory in use; `gpus: 0.25`")
    );
    assert!(hint("kind: whole", 9, 6).contains("`gpus: 0.5` would do, once big has `gpu_sharing`"));
    let none = [("kind: rl", 45, 2), ("kind: rl", 9, 12), ("kind: rl, gpus: 0.5", 9, 2)];
    assert_eq!(none.map(|(fields, busy, peak)| hint(fields, busy, peak)), [""; 3]);
}

#[test]
fn a_pool_that_cannot_share_says_how_it_could() {
    let config: Config = read(CONFIG.as_bytes()).unwrap();
    let refusal = admit(&config, &Default::default(), &spec("kind: whole, gpus: 0.5")).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "gpus: the job could never start: it needs 0.5 GPU and big does not share its cards (that \
         takes NVIDIA's time-slicing or MIG on its nodes, and `pools.big.gpu_sharing: {slices: 4}`). \
         Ask for `gpus: 1`, or set `pool: far`"
    );
    let several = read::<Config>(CONFIG.replace(", mig: true", "").as_bytes()).unwrap_err();
    assert!(several.to_string().contains("pools.mig.gpu_sharing: takes nodes with one GPU"));
}

#[test]
fn a_job_that_falls_back_takes_whole_slices_of_its_new_pool() {
    let config = CONFIG.replace("[mig, small], image: i", "[mig, small], image: i, fallback: true");
    let mut world = World::new(&config, &[("n", "small")]);
    world.send(Input::ControlPool("mig".parse().unwrap(), Control::Pause));
    let id = world.submit("kind: split, gpus: 1/7");
    assert_eq!(world.job(id).needs.gpus, Gpus(250));
}
