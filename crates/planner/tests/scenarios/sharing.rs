//! Fair share, quotas, budgets, sweeps and groups.

use stoker_common::{JobId, Reason, State};
use stoker_planner::{Input, admit};

use crate::cloud::{self, Cloud};
use crate::world::{CONFIG, World, spec};

/// A sweep of `count` jobs.
pub(crate) fn sweep(count: usize, fields: &str) -> String {
    format!("matrix: {{N: {:?}}}, {fields}", (0..count).collect::<Vec<_>>())
}

fn started(world: &World, ids: &[JobId]) -> Vec<JobId> {
    let is_live = |id: &JobId| matches!(world.job(*id).state, State::Starting | State::Running);
    ids.iter().copied().filter(is_live).collect()
}

#[test]
fn a_500_job_sweep_holds_another_project_s_job_up_only_until_the_next_free_gpu() {
    for nodes in [&[("a", "small")][..], &[("a", "small"), ("b", "small"), ("c", "small")]] {
        let mut world = World::new(CONFIG, nodes);
        let many = world.submit_as("vision", &sweep(500, "kind: small, priority: high"));
        // Having been served before costs a project nothing.
        for _ in 0..3 {
            let single = world.submit_as("speech", "kind: small")[0];
            assert_eq!(world.explain(single).position, Some(1));
            world.exit(started(&world, &many)[0], 0);
            assert_eq!(world.job(single).state, State::Starting);
            world.exit(single, 0);
            assert_eq!(started(&world, &many).len(), nodes.len());
        }
    }
}

#[test]
fn two_sweeps_end_up_with_half_each_and_a_restart_keeps_it_so() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let first = world.submit_as("vision", &sweep(30, "kind: big"));
    let second = world.submit_as("speech", &sweep(30, "kind: big"));
    for round in 0..8 {
        if round == 2 {
            world.restart(CONFIG, "1s");
            world.see(crate::world::node("a", "big"));
        }
        world.exit(started(&world, &first)[0], 0);
    }
    assert_eq!([started(&world, &first).len(), started(&world, &second).len()], [4, 4]);
}

#[test]
fn what_a_project_holds_in_one_pool_does_not_count_against_it_in_another() {
    let mut world = World::new(CONFIG, &[("a", "big"), ("b", "small")]);
    world.submit_as("speech", "kind: big, gpus: 8");
    let many = world.submit_as("vision", &sweep(5, "kind: small"));
    let single = world.submit_as("speech", "kind: small")[0];
    world.exit(many[0], 0);
    assert_eq!(world.job(single).state, State::Starting);
}

#[test]
fn a_sweep_keeps_to_its_parallel_and_is_not_in_the_way() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let many = world.submit_as("default", &sweep(20, "kind: big, parallel: 2"));
    assert_eq!(started(&world, &many), many[..2]);
    assert_eq!(world.status(many[2]), (State::Queued, Some(Reason::ParallelLimit)));
    assert_eq!(world.preview("default", "kind: big").position, 1);
    world.exit(many[1], 1);
    assert_eq!(started(&world, &many), [many[0], many[2]]);
}

#[test]
fn a_quota_spans_pools_and_spares_jobs_without_gpus() {
    let config = format!("{CONFIG}projects: {{vision: {{max_gpus: 3}}, speech: }}");
    let mut world = World::new(&config, &[("a", "big"), ("b", "small")]);
    let jobs = ["kind: small", "kind: big, gpus: 2", "kind: big", "kind: big, gpus: 0"]
        .map(|fields| world.submit_as("vision", fields)[0]);
    let other = world.submit_as("speech", "kind: big")[0];
    assert_eq!(world.status(jobs[2]), (State::Queued, Some(Reason::GpuQuota)));
    assert_eq!(started(&world, &[jobs[3], other]).len(), 2);
    world.exit(jobs[0], 0);
    assert_eq!(world.job(jobs[2]).state, State::Starting);
}

#[test]
fn no_node_is_bought_for_a_job_that_a_limit_would_keep_off_it() {
    for (projects, fields) in [("{max_gpus: 2}", ""), ("{}", "parallel: 2")] {
        let mut cloud = Cloud::new(&format!("{}\nprojects: {{a: {projects}}}", cloud::config("")));
        let jobs = cloud.submit_as("a", &sweep(6, &format!("kind: rl, {fields}")));
        cloud.pass("1m");
        assert_eq!(cloud.size("l4"), 2);
        assert_ne!(cloud.job(jobs[2]).reason, Some(Reason::NodeBooting));
    }
}

#[test]
fn a_spent_budget_lets_running_jobs_finish_and_starts_no_more_until_the_next_month() {
    let config = format!("{CONFIG}projects: {{default: {{monthly_budget: 2}}}}");
    let mut world = World::new(&config, &[("a", "big")]);
    let running = world.run("kind: big, gpus: 6");
    for _ in 0..2 {
        assert_eq!(world.planner.over_budget(&Default::default(), world.now), None);
        world.pass("6m");
        world.renew(running);
    }
    let late = world.submit("kind: big");
    assert_eq!(world.status(late), (State::Queued, Some(Reason::OverBudget)));
    assert!(world.message(late).contains("EUR 2; it starts nothing until 2027-02-01"));
    world.exit(running, 0);
    world.restart(&config, "30d");
    world.see(crate::world::node("a", "big"));
    assert_eq!(world.status(late), (State::Queued, Some(Reason::OverBudget)));
    world.pass("23h50m");
    assert_eq!(world.job(late).attempts[0].placed_at.to_string(), "2027-02-01T00:00:00.000Z");
}

#[test]
fn a_project_gets_only_what_it_was_given() {
    let config = format!(
        "{CONFIG}mounts: {{coco: {{path: /coco, volume: {{}}}}, here: {{path: /here}}}}
projects:
  a: {{secrets: {{KEY: {{env: K}}}}, mounts: [coco, here], max_gpus: 2, max_priority: 5}}
  b: {{}}"
    );
    let world = World::new(&config, &[]);
    let verdict = |project: &str, fields: &str| {
        let spec = spec(&format!("kind: big, {fields}"));
        admit(&world.config, &project.parse().unwrap(), &spec).err().map(|it| it.to_string())
    };
    assert_eq!(verdict("a", "secrets: KEY, mounts: coco, gpus: 2, priority: 5"), None);
    for (project, fields, expected) in [
        ("b", "secrets: KEY", "secrets: project b has not been given `KEY` (it has none)"),
        (
            "a",
            "secrets: hf_hunter2",
            "secrets: project a has not been given one of these (it has KEY)",
        ),
        ("b", "mounts: coco", "mounts: project b has not been given `coco`"),
        ("a", "mounts: here", "mounts: `here` is only for local jobs"),
        ("a", "gpus: 3", "gpus: the job could never start"),
        ("a", "priority: high", "priority: is 100, and project a may have at most 5"),
    ] {
        let refusal = verdict(project, fields).unwrap();
        assert!(refusal.starts_with(expected), "{refusal}");
    }
}

#[test]
fn a_newer_submission_supersedes_its_own_project_s_group_and_not_its_own_sweep() {
    let mut world = World::new(CONFIG, &[("a", "big")]);
    let old = world.submit_as("a", &sweep(3, "kind: big, group: main, parallel: 2"));
    world.claim(old[0]);
    let others = [("b", "main"), ("a", "dev")]
        .map(|(project, group)| world.submit_as(project, &format!("kind: big, group: {group}"))[0]);
    assert_eq!(started(&world, &old), old[..2]);

    let new = world.submit_as("a", "kind: big, group: main")[0];
    world.report(old[0], Reason::Evicted, 143);
    for id in old {
        assert_eq!(world.status(id), (State::Cancelled, Some(Reason::Superseded)));
        assert_eq!(world.message(id), format!("superseded by {new} in group main"));
    }
    assert_eq!(started(&world, &[others[0], others[1], new]).len(), 3);
}

#[test]
fn no_node_is_bought_for_a_job_that_gets_the_gpu_of_one_that_is_stopping() {
    let mut cloud = Cloud::new(&cloud::config(""));
    let old = cloud.submit("kind: rl, group: main");
    cloud.pass("8m");
    let new = cloud.submit_as("default", "kind: rl, group: main")[0];
    assert_eq!(cloud.status(new), (State::Queued, Some(Reason::MakingRoom)));
    cloud.send(Input::Cancel(old));
    cloud.pass("2m");
    assert_eq!((cloud.size("l4"), cloud.node_of(new)), (1, cloud.node_of(old)));
}

#[test]
fn projects_take_turns_on_a_gpu_that_two_pools_share() {
    let mut world = World::new(CONFIG, &[]);
    let mut shared = crate::world::node("a", "small");
    shared.pools.insert("big".parse().unwrap(), None);
    world.see(shared);
    let many = world.submit_as("vision", &sweep(9, "kind: small"));
    world.submit_as("vision", "kind: big");
    let single = world.submit_as("speech", "kind: big")[0];
    world.exit(many[0], 0);
    assert_eq!(world.job(single).state, State::Starting);
}

#[test]
fn small_jobs_do_not_keep_a_large_one_from_its_project_s_quota_for_ever() {
    let config = format!("{CONFIG}projects: {{a: {{max_gpus: 2}}}}");
    let mut world = World::new(&config, &[("a", "big")]);
    let many = world.submit_as("a", &sweep(9, "kind: big"));
    let large = world.submit_as("a", "kind: big, gpus: 2, priority: high")[0];
    world.pass("5m");
    many[..2].iter().for_each(|&id| world.exit(id, 0));
    assert_eq!(world.job(large).state, State::Starting);
}

#[test]
fn a_job_whose_node_is_booting_keeps_its_part_of_the_quota() {
    let mut cloud =
        Cloud::new(&format!("{}\nprojects: {{a: {{max_gpus: 1}}, default: }}", cloud::config("")));
    cloud.submit("kind: supervised");
    cloud.pass("1030s");
    let [first, second] = ["kind: rl", "kind: supervised"].map(|it| cloud.submit_as("a", it)[0]);
    cloud.pass("10s");
    assert_eq!(
        [first, second].map(|id| cloud.job(id).reason),
        [Reason::NodeBooting, Reason::GpuQuota].map(Some)
    );
}
