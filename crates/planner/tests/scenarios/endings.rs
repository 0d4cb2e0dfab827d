//! Gates, named failures, and where an attempt's time goes.

use stoker_common::{Duration, JobId, Reason, RouteReason, State};
use stoker_planner::{Input, Status};

use crate::world::{CONFIG, World};

const GROWING: &str = "
kinds: {rl: {pools: [l4, other-l4, l40s, h100], image: slim, retry_cuda_oom: true}}
pools:
  l4: {node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}
  other-l4: {node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}
  l40s: {node: {gpus: 1, gpu_memory: 48GB, cpus: 8, memory: 48Gi}}
  h100: {node: {gpus: 1, gpu_memory: 80GB, cpus: 8, memory: 48Gi}}
";

fn fail(world: &mut World, id: JobId, reason: Reason) {
    world.claim(id);
    world.report(id, reason, 1);
    world.pass("5s");
}

#[test]
fn a_gate_fails_a_run_whose_metric_misses_diverged_or_was_never_reported() {
    for (metrics, message) in [
        (r#""eval/reward": 195"#, None),
        (r#""reward": 194.99999"#, Some("missed `reward >= 195` (reward is 194.99999)")),
        (r#""reward": "NaN""#, Some("missed `reward >= 195` (reward is NaN)")),
        (
            r#""a/reward": 200, "b/reward": 1"#,
            Some("missed `reward >= 195` (reward may be a/reward or b/reward)"),
        ),
        (r#""rewards": 200"#, Some("missed `reward >= 195` (reward was never reported)")),
    ] {
        let mut world = World::new(CONFIG, &[("a", "small")]);
        let id = world.run("kind: small, retries: 3, gates: ['reward >= 195']");
        world.renew_with(id, &format!(r#"{{"progress": {{"metrics": {{{metrics}}}}}}}"#));
        world.exit(id, 0);
        let job = world.job(id);
        assert_eq!(job.gates[0].passed, Some(message.is_none()));
        assert_eq!(job.exit_status(), if message.is_some() { 122 } else { 0 });
        assert_eq!(job.message.as_deref().filter(|_| job.state == State::Failed), message);
    }
}

#[test]
fn f20_neither_kind_of_running_out_of_memory_is_retried_by_default_and_an_eviction_is() {
    for (reason, hint) in [
        (Reason::OutOfMemory, "it had 43.2Gi; ask for more with `memory`"),
        (
            Reason::CudaOutOfMemory,
            "use a smaller batch or mixed precision, or set `gpu_memory: 48GB`",
        ),
    ] {
        let mut world = World::new(&GROWING.replace("true", "false"), &[("a", "l4")]);
        let id = world.submit("kind: rl");
        fail(&mut world, id, reason);
        assert_eq!(world.status(id), (State::Failed, Some(reason)));
        assert!(world.job(id).hint.unwrap().starts_with(hint), "{:?}", world.job(id).hint);
    }
    let mut world = World::new(CONFIG, &[("a", "small")]);
    let id = world.submit("kind: small");
    for _ in 0..3 {
        let cause = Reason::Evicted.because("The node was low on resource: ephemeral-storage");
        world.observe(id, Status::ended(cause));
        world.pass("5s");
    }
    assert!(world.job(id).hint.unwrap().starts_with("the node's disk filled up"));
}

#[test]
fn f20_an_eviction_that_the_worker_hears_of_first_still_gets_the_kubelet_s_reason() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let [explained, unexplained] = [(); 2].map(|()| world.run("kind: small"));
    [explained, unexplained].into_iter().for_each(|id| world.report(id, Reason::Evicted, 143));
    world.observe(explained, Status::ended(Reason::Evicted.because("the disk was full")));
    world.pass("15s");
    let ending =
        |id| world.job(id).attempts.first().map(|it| (it.message.clone().unwrap(), it.exit_code));
    assert_eq!(ending(explained), Some(("the disk was full".into(), Some(143))));
    assert_eq!(ending(unexplained), Some(("the worker says so".into(), Some(143))));
}

#[test]
fn a_kind_may_retry_a_cuda_oom_once_on_its_next_larger_cards() {
    let mut world = World::new(GROWING, &[("a", "l4"), ("b", "l40s"), ("c", "h100")]);
    let id = world.submit("kind: rl, retries: 1");
    for _ in 0..3 {
        fail(&mut world, id, Reason::CudaOutOfMemory);
    }
    let job = world.job(id);
    let pools: Vec<_> = job.attempts.iter().map(|attempt| attempt.pool.as_str()).collect();
    assert_eq!((job.state, pools), (State::Failed, vec!["l4", "l40s", "l40s"]));
    assert_eq!(job.route.reason, RouteReason::CudaOutOfMemory);

    let pinned = world.submit("kind: rl, pool: l4");
    fail(&mut world, pinned, Reason::CudaOutOfMemory);
    assert_eq!(world.job(pinned).state, State::Failed);
}

#[test]
fn f23_a_job_that_lost_its_gpu_runs_again_elsewhere_at_no_cost_to_its_retries() {
    let mut world = World::new(CONFIG, &[("a", "small"), ("b", "small")]);
    let id = world.submit("kind: small");
    let first = world.node_of(id);
    fail(&mut world, id, Reason::GpuLost);
    assert_ne!(world.node_of(id), first);
}

#[test]
fn setup_and_saving_are_shown_apart_from_the_run() {
    let mut world = World::new(CONFIG, &[("a", "small")]);
    let id = world.run("kind: small, setup: x, outputs: [y]");
    let times = |world: &World| {
        let job = world.job(id);
        (job.reason, [job.times.setup_s, job.times.run_s, job.times.save_s])
    };
    let renew = |world: &mut World, after, timing: &str| {
        world.pass(after);
        world.renew_with(id, &format!(r#"{{"progress": {{}}, "timing": {{{timing}}}}}"#));
    };
    renew(&mut world, "40s", r#""stage": "setup", "setup": "39s""#);
    assert_eq!(times(&world), (Some(Reason::SettingUp), [40.0, 0.0, 0.0]));
    renew(&mut world, "30s", r#""stage": "command", "setup": "60s""#);
    assert_eq!(times(&world), (None, [60.0, 10.0, 0.0]));
    renew(&mut world, "30s", r#""stage": "saving", "setup": "60s", "saving": "5s""#);
    assert_eq!(times(&world), (Some(Reason::SavingOutputs), [60.0, 35.0, 5.0]));
}

#[test]
fn a_job_that_is_stopped_has_time_to_store_its_outputs() {
    let mut world = World::new(CONFIG, &[("a", "small")]);
    let id = world.run("kind: small, outputs: [y]");
    world.send(Input::Cancel(id));
    for _ in 0..3 {
        world.pass("5m");
        world.renew(id);
    }
    assert_eq!(world.job(id).state, State::Running);
    world.pass("1m");
    assert_eq!(world.job(id).state, State::Cancelled);
}

#[test]
fn the_finish_estimate_follows_the_recent_pace() {
    let mut world = World::new(CONFIG, &[("a", "small")]);
    let id = world.run("kind: small");
    let mut left_at = |step: u64| {
        world.pass("1m");
        world.renew_with(id, &format!(r#"{{"progress": {{"step": {step}, "total": 1000}}}}"#));
        world.job(id).progress.estimated_finish.map(|finish| finish.since(world.now))
    };
    assert_eq!([left_at(1), left_at(2)], [None, Some(Duration::minutes(998))]);
    let faster: Vec<_> = (1..=12).map(|minute| left_at(minute * 50)).collect();
    assert_eq!(faster[11], Some(Duration::minutes(8)));
    // A count that starts again is a new one.
    assert_eq!([left_at(0), left_at(100), left_at(1000)], [None, Some(Duration::minutes(9)), None]);
}
