//! Jobs that run on several nodes together.

use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::protocol::{GangStatus, Milestone, RankStatus, Renewal, Report};
use stoker_common::{AttemptId, JobId, Reason, State};
use stoker_planner::{Action, Input, Stage, Status, admit};

use crate::cloud::{self, Cloud, Stock};
use crate::world::{CONFIG, World, node, spec};

const PAIR: &str = "kind: small, nodes: 2";
const NODES: [(&str, &str); 3] = [("a", "small"), ("b", "small"), ("c", "small")];

/// A job of two ranks, whose workers have it.
fn running(fields: &str) -> (World, JobId, [AttemptId; 2]) {
    let mut world = World::new(CONFIG, &NODES);
    let id = world.run(&format!("{PAIR}, {fields}"));
    let ranks = [0, 1].map(|rank| world.attempt(id).at(rank));
    (world, id, ranks)
}

fn say(world: &mut World, attempt: AttemptId, rank: RankStatus) -> GangStatus {
    let renewal = Renewal { rank, ..Renewal::default() };
    world.send(Input::Renew { attempt, worker: "w".into(), renewal });
    world.planner.entry(attempt.job).unwrap().lease_status(attempt, "w").unwrap().gang
}

fn at(milestone: Milestone) -> RankStatus {
    RankStatus { milestone, ..RankStatus::default() }
}

fn stopped(world: &World) -> Vec<u32> {
    let stops = world.effects.iter().filter(|it| it.action == Action::Stop);
    stops.map(|it| it.attempt.rank).collect()
}

fn nodes(world: &World, id: JobId) -> Option<String> {
    world.job(id).attempts.last().filter(|it| it.finished_at.is_none())?.place()
}

#[test]
fn no_rank_has_the_attempt_until_all_have_asked_or_starts_until_all_are_set_up() {
    let mut world = World::new(CONFIG, &NODES);
    let id = world.submit(PAIR);
    let [first, second] = [0, 1].map(|rank| world.attempt(id).at(rank));
    for (attempt, stage) in [(first, Stage::Connecting), (second, Stage::Launching)] {
        world.send(Input::Observed { attempt, status: Status::Starting(stage, "pulling".into()) });
    }
    world.claim_rank(first);
    world.pass("10m");
    assert_eq!(world.message(id), "waiting for rank 1: pulling");
    assert_eq!(world.planner.entry(id).unwrap().lease_status(first, "w"), None);

    world.claim_rank(second);
    assert!(!say(&mut world, first, at(Milestone::Ready)).is_ready);
    world.restart(CONFIG, "1s");
    assert_eq!(world.planner.entry(id).unwrap().addresses()[1].to_string(), "10.0.0.1:1");
    assert!(!say(&mut world, second, at(Milestone::Ready)).is_ready);
    assert!(say(&mut world, first, at(Milestone::Ready)).is_ready);
}

#[test]
fn two_jobs_do_not_wait_for_ever_with_half_of_a_namespace_s_quota_each() {
    let mut world = World::new(CONFIG, &NODES);
    let id = world.submit(PAIR);
    let status = Status::Starting(Stage::Quota, "no room".into());
    world.claim_rank(world.attempt(id));
    world.send(Input::Observed { attempt: world.attempt(id).at(1), status });
    world.pass("15m");
    assert_eq!(world.job(id).attempts[0].reason, Some(Reason::StartTimeout));
}

#[test]
fn the_first_rank_to_fail_is_the_cause_even_if_it_is_the_last_to_end() {
    let (mut world, id, [first, second]) = running("");
    say(&mut world, second, at(Milestone::Failed));
    assert_eq!(stopped(&world), [0]);
    world.report_rank(first, Reason::ExitCode, 1);
    world.restart(CONFIG, "1s");
    assert_eq!(world.job(id).state, State::Running);
    world.report_rank(second, Reason::OutOfMemory, 137);
    let job = world.job(id);
    assert_eq!((job.reason, job.exit_code), (Some(Reason::OutOfMemory), Some(137)));
    assert_eq!(job.message.unwrap(), "rank 1 on b: the worker says so");
}

#[test]
fn a_rank_that_only_missed_its_peer_is_not_blamed_for_a_failure_or_a_timeout() {
    let miss_a_peer = |world: &mut World, attempt| {
        let cause = Reason::ExitCode.because("closed by peer");
        let report = Report { exit_code: Some(1), blames_a_peer: true, ..cause.into() };
        world.send(Input::Finish { attempt, worker: "w".into(), report });
    };
    let (mut world, id, [first, second]) = running("");
    miss_a_peer(&mut world, first);
    world.report_rank(second, Reason::ExitCode, 7);
    assert_eq!(world.job(id).exit_code, Some(7));

    let (mut world, id, [first, second]) = running("timeout: 1m, retries: 1");
    world.pass("1m");
    miss_a_peer(&mut world, first);
    world.report_rank(second, Reason::Evicted, 143);
    assert_eq!(world.status(id), (State::Failed, Some(Reason::Timeout)));
}

#[test]
fn slow_uploads_after_a_failure_do_not_pass_for_a_lost_node() {
    let (mut world, id, [first, second]) = running("outputs: model");
    let mut renewal = Renewal::default();
    renewal.timing.stage = stoker_common::protocol::Stage::Saving;
    world.send(Input::Renew { attempt: second, worker: "w".into(), renewal });
    for minute in 0..20 {
        say(&mut world, second, at(Milestone::Failed));
        if minute < 16 {
            say(&mut world, first, at(Milestone::Failed));
        }
        world.pass("1m");
    }
    world.report_rank(second, Reason::ExitCode, 7);
    assert_eq!((world.job(id).state, world.job(id).exit_code), (State::Failed, Some(7)));
}

#[test]
fn a_rank_that_outlives_the_news_of_its_eviction_does_not_wait_for_ever_for_those_stopped_for_it() {
    let (mut world, id, [first, second]) = running("");
    world.observe(id, Status::Disrupted(Reason::Evicted.because("")));
    world.report_rank(second, Reason::Evicted, 143);
    say(&mut world, first, at(Milestone::Ready));
    world.pass("2m");
    assert_eq!(world.job(id).attempts[0].reason, Some(Reason::Evicted));
}

#[test]
fn a_job_succeeds_only_if_every_rank_does() {
    let (mut world, id, [first, second]) = running("");
    world.report_rank(first, Reason::Completed, 0);
    assert_eq!((world.job(id).state, stopped(&world)), (State::Running, vec![]));
    world.report_rank(second, Reason::ExitCode, 3);
    assert_eq!(world.job(id).exit_code, Some(3));

    // The rank that was being evicted got to its end, but the other was stopped for it.
    let (mut world, id, [first, second]) = running("");
    world.observe(id, Status::Disrupted(Reason::Evicted.because("")));
    world.report_rank(first, Reason::Completed, 0);
    world.report_rank(second, Reason::Evicted, 143);
    assert_eq!(world.status(id), (State::Queued, Some(Reason::Backoff)));
}

#[test]
fn a_cancel_after_a_rank_has_failed_is_not_retried() {
    let (mut world, id, [first, second]) = running("retries: 1");
    world.report_rank(second, Reason::ExitCode, 1);
    world.send(Input::Cancel(id));
    world.report_rank(first, Reason::Evicted, 143);
    assert_eq!(world.job(id).state, State::Cancelled);
}

#[test]
fn a_lost_node_outranks_the_failure_that_it_causes_and_the_retry_waits_for_every_old_rank() {
    let mut world = World::new(CONFIG, &NODES);
    let id = world.run("kind: small, nodes: 3");
    let ranks = [0, 1, 2].map(|rank| world.attempt(id).at(rank));
    world.report_rank(ranks[0], Reason::ExitCode, 1);
    for attempt in [ranks[1], ranks[2]] {
        world.send(Input::Observed {
            attempt,
            status: Status::Vanished(Reason::NodeLost.because("gone")),
        });
    }
    world.restart(CONFIG, "1s");
    NODES.iter().for_each(|(name, pool)| world.see(node(name, pool)));
    assert_eq!(world.job(id).attempts[0].message.as_deref(), Some("rank 1 on b: gone"));
    world.report_rank(ranks[1], Reason::Evicted, 137);
    world.pass("5m");
    assert_eq!(world.status(id), (State::Queued, Some(Reason::Fencing)));
    world.report_rank(ranks[2], Reason::Evicted, 137);
    assert_eq!(world.attempt(id).number, 2);
}

#[test]
fn a_node_that_dies_under_one_rank_is_replaced_and_the_whole_job_runs_again() {
    let mut cloud = Cloud::new(&cloud::config(""));
    cloud.renews = true;
    let id = cloud.submit("kind: rl, nodes: 2");
    cloud.pass("7m");
    cloud.cut_off("n2");
    // This cloud would object to a machine going while the other rank has yet to stop.
    cloud.failing_releases = 1;
    cloud.pass("25m");
    let job = cloud.job(id);
    let outline: Vec<_> =
        job.attempts.iter().map(|it| (it.place().unwrap(), it.reason.unwrap())).collect();
    assert_eq!(
        outline,
        [("n1, n2".into(), Reason::NodeLost), ("n3, n1".into(), Reason::Completed)]
    );
}

#[test]
fn a_job_has_stalled_when_all_its_ranks_have_and_then_busy_gpus_are_no_excuse() {
    let (mut world, id, [first, second]) = running("");
    let silent = RankStatus { is_silent: true, ..at(Milestone::Ready) };
    say(&mut world, second, RankStatus { is_idle: true, ..silent });
    assert!(!say(&mut world, first, silent).is_stalled, "it has yet to report progress");
    world.renew_with(id, r#"{"progress": {"step": 1}}"#);
    assert!(!say(&mut world, first, at(Milestone::Ready)).is_stalled);
    assert!(say(&mut world, first, silent).is_stalled);
    say(&mut world, first, at(Milestone::Completed));
    assert!(
        !say(&mut world, second, silent).is_stalled,
        "the only rank that prints has just ended"
    );
    world.report_rank(first, Reason::Completed, 0);
    let verdicts = [(); 3].map(|()| {
        world.pass("10m");
        say(&mut world, second, silent).is_stalled
    });
    assert_eq!(verdicts, [false, false, true]);
}

#[test]
fn two_jobs_never_hold_half_each_and_small_ones_cannot_starve_them() {
    let mut world = World::new(CONFIG, &NODES);
    let small = [(); 3].map(|()| world.run("kind: small"));
    let [one, other] = [(); 2].map(|()| world.submit(PAIR));
    world.exit(small[0], 0);
    assert!(
        world.message(one).starts_with("small has room on 1 of the 2 nodes that the job needs")
    );
    let passing = world.run("kind: small");
    world.pass("5m");
    let later = world.submit("kind: small");
    world.exit(passing, 0);
    assert_eq!([one, other, later].map(|id| nodes(&world, id)), [None, None, None]);
    world.exit(small[1], 0);
    assert_eq!([one, other, later].map(|id| nodes(&world, id)), [Some("a, b".into()), None, None]);
}

#[test]
fn a_job_that_could_never_have_enough_nodes_holds_none() {
    let mut world = World::new(CONFIG, &NODES);
    world.submit("kind: small, nodes: 4");
    world.pass("1h");
    let small = world.submit("kind: small");
    assert_eq!(world.job(small).state, State::Starting);
}

#[test]
fn a_pool_s_max_and_a_project_s_quota_count_every_node() {
    let config = CONFIG.replace("  small:\n", "  small:\n    max: 2\n")
        + "projects: {default: {max_gpus: 5}}";
    let mut world = World::new(&config, &[&NODES[..], &[("d", "big"), ("e", "big")]].concat());
    world.submit("kind: small");
    let [beyond_max, first, beyond_quota] =
        [PAIR, "kind: big, nodes: 2", "kind: big, nodes: 2, gpus: 2"].map(|it| world.submit(it));
    let reasons = [beyond_max, first, beyond_quota].map(|id| world.job(id).reason.unwrap());
    assert_eq!(reasons, [Reason::PoolFull, Reason::Launching, Reason::GpuQuota]);
}

#[test]
fn nodes_are_bought_together_are_kept_for_the_job_and_make_one_bill() {
    let mut cloud = Cloud::new(&cloud::config("price: {hourly: 6}"));
    let preview = cloud.preview("default", "kind: rl, nodes: 2").estimate;
    assert_eq!((preview.hourly.unwrap().amount, preview.boot_s), (12.0, 300.0));
    cloud.announce("pool: l4");
    cloud.pass("2m");
    let [id, other] = [(); 2].map(|()| cloud.submit("kind: rl, nodes: 2"));
    assert!(cloud.message(other).contains("cannot add the 2 nodes that the job lacks"));
    cloud.send(Input::Cancel(other));
    cloud.pass("210s");
    let small = cloud.submit("kind: rl");
    cloud.pass("100s");
    assert_eq!((nodes(&cloud, id), nodes(&cloud, small)), (Some("n2, n1".into()), None));
    cloud.pass("15m");
    // Three minutes of one boot and five of the other, and twice its own time.
    let attempt = cloud.job(id).attempts.remove(0);
    let minutes =
        8.0 + 2.0 * attempt.finished_at.unwrap().since(attempt.placed_at).as_hours() * 60.0;
    assert!(
        (cloud.job(id).cost.unwrap().amount - minutes / 10.0).abs() < 1e-6,
        "{:?}",
        cloud.job(id).cost
    );
}

#[test]
fn small_jobs_cannot_buy_what_a_waiting_job_needs_to_add() {
    let mut cloud = Cloud::new(&cloud::config(""));
    cloud.submit("kind: rl");
    cloud.pass("1m");
    let id = cloud.submit("kind: rl, nodes: 3");
    cloud.pass("10m");
    let small = cloud.submit("kind: rl");
    assert_eq!((cloud.size("l4"), cloud.job(small).reason), (1, Some(Reason::NodeHeld)));
    cloud.pass("11m");
    assert_eq!((nodes(&cloud, id).is_some(), nodes(&cloud, small)), (true, None));
}

#[test]
fn when_only_some_nodes_can_be_had_they_are_not_kept_and_small_jobs_still_get_one() {
    for stock in [Stock::Scarce(1), Stock::Quota(1)] {
        let mut cloud = Cloud::new(&cloud::config(""));
        cloud.stock("l4", stock);
        let (id, mut billed) = (cloud.submit("kind: rl, nodes: 2"), 0);
        for _ in 0..120 {
            cloud.pass("10s");
            billed += 10 * cloud.vms.len();
        }
        assert!(billed <= 120, "{billed} s of 20 minutes: {:?}", cloud.asked("l4"));
        let small = cloud.submit("kind: rl");
        cloud.pass("40m");
        assert_eq!([small, id].map(|it| cloud.job(it).state), [State::Succeeded, State::Queued]);
    }
}

#[test]
fn a_job_that_gets_all_its_nodes_shows_that_the_pool_has_stock_again() {
    let mut cloud = Cloud::new(&cloud::config(""));
    cloud.stock("l4", Stock::Scarce(1));
    let id = cloud.submit("kind: rl, nodes: 2");
    cloud.pass("20m");
    cloud.stock("l4", Stock::Plenty);
    while nodes(&cloud, id).is_none() {
        cloud.pass("10s");
    }
    // Nothing would be held for a job that counts on a pool which cannot grow.
    cloud.submit("kind: rl, nodes: 3");
    cloud.pass("6m");
    let small = cloud.submit("kind: rl");
    assert_eq!(cloud.job(small).reason, Some(Reason::NodeHeld));
}

#[test]
fn a_job_falls_back_whole() {
    let config = cloud::config("").replace("image: slim", "image: slim, fallback: true");
    let mut cloud = Cloud::new(&config);
    cloud.stock("l4", Stock::Scarce(1));
    let id = cloud.submit("kind: rl, nodes: 2");
    cloud.pass("6m");
    assert_eq!((nodes(&cloud, id), cloud.size("l4")), (Some("n2, n3".into()), 0));
}

#[test]
fn preemption_takes_whole_jobs_and_only_for_a_whole_job() {
    let config = CONFIG.replace("  small:\n", "  small:\n    preempt: true\n");
    let mut world = World::new(&config, &NODES);
    let (pair, single) = (world.run(PAIR), world.run("kind: small, priority: 1"));
    let hopeless = world.submit("kind: small, nodes: 3, priority: 1");
    assert_eq!(stopped(&world), [0; 0]);
    world.send(Input::Cancel(hopeless));
    let urgent = world.submit(&format!("{PAIR}, priority: 2"));
    assert_eq!((stopped(&world), world.job(single).reason), (vec![0, 1], None));
    assert_eq!(world.message(urgent), "waiting for jobs that are stopping to leave a, b");
    world.report(pair, Reason::Evicted, 143);
    assert_eq!(nodes(&world, urgent), Some("a, b".into()));
    assert_eq!(world.job(pair).attempts[0].reason, Some(Reason::Preempted));
}

#[test]
fn a_job_preempts_for_the_nodes_that_it_cannot_buy() {
    let mut cloud = Cloud::new(&cloud::config("preempt: true"));
    cloud.submit("kind: rl");
    cloud.pass("7m");
    let id = cloud.submit("kind: rl, nodes: 3, priority: high");
    cloud.pass("330s");
    assert_eq!(cloud.job(id).attempts.len(), 1);
}

#[test]
fn an_estimate_waits_for_the_last_node() {
    let mut world = World::new(CONFIG, &NODES[..2]);
    _ = ["10m", "30m"].map(|timeout| world.run(&format!("kind: small, timeout: {timeout}")));
    let id = world.submit(PAIR);
    assert_eq!(world.explain(id).estimate.unwrap().queue_s, 1800.0);
}

#[test]
fn what_no_pool_could_run_is_refused_with_the_cause() {
    let config = cloud::config("").replace("kinds:", "kinds:\n  t: {pools: [t], image: i}")
        + "\n  t: {executor: azure_batch, max: 2, azure_batch: {url: 'https://a.b', key: {env: K}},
         node: {cpus: 1, memory: 1Gi}}";
    let config: Config = read(config.as_bytes()).unwrap();
    let refusal =
        |fields| admit(&config, &Default::default(), &spec(fields)).unwrap_err().to_string();
    assert!(refusal("kind: rl, nodes: 4").contains("needs 4 nodes and l4 has a `max` of 3"));
    assert!(
        refusal("kind: t, nodes: 2").contains("t runs each job on one, as it is on azure_batch")
    );
}
