//! Random histories, checked from the outside by their events alone.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stoker_common::api::Control;
use stoker_common::{AttemptId, Job, JobId, Reason, Resources, State};
use stoker_planner::{Input, Status};

use crate::cloud::{self, Cloud, Stock};
use crate::sharing::sweep;
use crate::world::{CONFIG, World, node, resources};

const NODES: [(&str, &str); 2] = [("a", "big"), ("b", "big")];

fn check(events: &[Job]) {
    let mut latest = BTreeMap::<JobId, &Job>::new();
    for job in events {
        let before = latest.insert(job.id, job);
        assert!(
            before.is_none_or(|before| !before.state.is_final() && before.state != job.state),
            "{before:?} then {job:?}"
        );
        assert!(job.attempts.iter().rev().skip(1).all(|attempt| attempt.finished_at.is_some()));
        let is_live = |job: &&&Job| matches!(job.state, State::Starting | State::Running);
        let own = latest.values().filter(is_live).filter(|it| it.project.as_str() == "a");
        assert!(own.clone().map(|it| it.needs.all_gpus().0).sum::<u64>() <= 9000);
        assert!(own.filter(|it| it.sweep == job.sweep).count() <= 2);
        for (name, _) in NODES {
            let attempts = latest.values().flat_map(|job| &job.attempts);
            let live = attempts.filter(|attempt| {
                attempt.finished_at.is_none() && attempt.nodes().any(|it| it == name)
            });
            assert!(
                live.map(|attempt| attempt.resources)
                    .sum::<Resources>()
                    .fits_in(resources(8, "64", "512Gi"))
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn no_node_is_overfilled_and_every_job_ends_once(
        moves in prop::collection::vec((0..15u8, 0..64usize), 0..80),
        preempt: bool,
    ) {
        let config = CONFIG.replace("price:", &format!("preempt: {preempt}\n    price:"))
            + "projects: {default: , a: {max_gpus: 9}, b: }";
        let mut world = World::new(&config, &NODES);
        let mut jobs = vec![world.submit("kind: big")];
        for (choice, n) in moves {
            let id = jobs[n % jobs.len()];
            let placed = world.job(id).last_attempt().is_some();
            let shape = format!("kind: big, gpus: {}, priority: {}", n % 5, n % 4);
            match choice {
                0..=2 => jobs.push(world.submit(&format!("kind: big, gpus: {}, memory: {}Gi, priority: {}, retries: 1", n % 9, 1 + n * 5, n % 3))),
                3 => world.send(Input::Cancel(id)),
                4 => world.pass(&format!("{}s", n * n / 4)),
                5 => world.restart(&config, "10s"),
                6 => world.see(node(NODES[n % 2].0, "big")),
                7 => world.send(Input::NodeGone(NODES[n % 2].0.into())),
                8 if placed => world.claim(id),
                9 if placed => world.exit(id, n as i32 % 2),
                10 if placed => world.observe(id, Status::Vanished(Reason::Lost.because(""))),
                11 if placed => world.observe(id, Status::Disrupted(Reason::Evicted.because(""))),
                12 => jobs.extend(world.submit_as("a", &sweep(3, &(shape + ", parallel: 2")))),
                13 => jobs.extend(world.submit_as("b", &format!("{shape}, group: g{}", n % 3))),
                14 => jobs.push(world.submit(&format!("{shape}, nodes: 2"))),
                _ => {}
            }
        }

        for (name, pool) in NODES {
            world.see(node(name, pool));
        }
        for _ in 0..jobs.len() + 20 {
            for &id in &jobs {
                if matches!(world.job(id).state, State::Starting | State::Running) {
                    world.exit(id, 0);
                }
            }
            world.pass("1m");
        }
        check(&world.events);
        prop_assert!(jobs.iter().all(|&id| world.job(id).state.is_final()));
        prop_assert_eq!(world.planner.next_deadline(), None);
        prop_assert!(world.planner.pools()[0].nodes.iter().all(|node| node.allocated == Resources::default()));
    }

    #[test]
    fn a_job_keeps_to_its_state_machine_and_heeds_no_stranger_or_earlier_attempt(
        moves in prop::collection::vec((0..9u8, 0..3u32, any::<bool>()), 0..60),
    ) {
        let mut world = World::new(CONFIG, &NODES);
        let id = world.submit("kind: big, retries: 3");
        for (choice, age, is_a_stranger) in moves {
            // Its worker's silence is counted up to the last step.
            world.send(Input::Attend(id));
            let (before, latest) = (world.job(id), world.attempt(id));
            let attempt = AttemptId { number: latest.number.saturating_sub(age / 2), ..latest };
            // Whoever claims first is the attempt's worker.
            let is_a_stranger = is_a_stranger && (choice > 1 || before.state != State::Starting);
            let worker = if is_a_stranger { "stranger" } else { "worker" }.to_owned();
            let lost = Reason::Lost.because("");
            let ending = [Reason::ExitCode, Reason::Evicted, Reason::Completed][age as usize].because("");
            match choice {
                0 | 1 => world.send(Input::Claim { attempt, worker, address: None }),
                2 => world.send(Input::Renew { attempt, worker, renewal: Default::default() }),
                3 | 4 => world.send(Input::Finish { attempt, worker, report: ending.into() }),
                5 => world.send(Input::Observed { attempt, status: Status::Vanished(lost) }),
                6 => world.send(Input::Observed { attempt, status: Status::Disrupted(lost) }),
                _ => world.pass(["5s", "1m", "11m"][age as usize]),
            }
            if before.state.is_final() || (choice < 7 && attempt != latest) || (choice < 5 && is_a_stranger) {
                // Its times grow with the clock alone.
                prop_assert_eq!(Job { times: before.times, ..world.job(id) }, before);
            }
        }
        for pair in world.events.windows(2) {
            use State::{Failed, Queued, Running, Starting, Succeeded};
            let step = (pair[0].state, pair[1].state);
            let is_allowed = matches!(step, (Queued, Starting) | (Starting, Running | Queued | Failed) | (Running, Queued | Succeeded | Failed));
            prop_assert!(is_allowed, "{:?}", step);
        }
    }

    #[test]
    fn whatever_happens_every_job_ends_and_every_machine_is_given_back(
        moves in prop::collection::vec((0..17u8, 0..64usize), 0..60),
        is_limited: bool,
    ) {
        scale_through(moves, is_limited);
    }
}

/// The cloud itself objects if a pool passes its `max` or loses a node that is in use.
fn scale_through(moves: Vec<(u8, usize)>, is_limited: bool) {
    let settings = format!(
        "check: {{image: check}}, gpu_sharing: {{slices: 4}}, boot_timeout: 6m, preempt: {is_limited}"
    );
    let config = cloud::config(&settings).replace("image: slim", "image: slim, fallback: true")
        + if is_limited { "\nprojects: {default: , a: {max_gpus: 2}}" } else { "" };
    let mut cloud = Cloud::new(&config);
    let mut jobs = vec![cloud.submit("kind: rl")];
    for (choice, n) in moves {
        let pool = ["l4", "l40s"][n % 2];
        let control = Control::ALL[n / 2 % 4];
        let node = cloud.pool(pool).nodes.get(n / 8 % 2).map(|node| node.name.clone());
        match (choice, node) {
            (0..=2, _) => {
                let shapes = ["rl", "supervised", "rl, gpus: 0", "rl, gpus: 0.25", "rl, nodes: 2"];
                jobs.push(cloud.submit(&format!("kind: {}", shapes[n % 5])));
            }
            (3, _) => cloud.send(Input::Cancel(jobs[n % jobs.len()])),
            (4, _) => cloud.restart(&config, "20s"),
            (5, _) => cloud.stock(
                pool,
                [Stock::Plenty, Stock::Quota(1), Stock::Unfilled, Stock::Broken, Stock::Down]
                    [n % 5],
            ),
            (6, _) => cloud.control(pool, control),
            (7, Some(node)) => cloud.control(&node, control),
            (8, Some(node)) => cloud.vanish(&node),
            (9, _) => cloud.failing_releases = n as u32 % 3,
            (10, _) => cloud.failing = ["", "check", "driver"][n % 3],
            (11, _) => drop(cloud.announce(&format!("pool: {pool}, in: {n}m, for: 5m"))),
            (12, _) => {
                jobs.extend(
                    cloud.submit_as("a", &sweep(3, &format!("kind: rl, priority: {}", n % 3))),
                );
                cloud.pass("1s");
            }
            _ => cloud.pass(&format!("{}s", n * n / 8)),
        }
    }

    cloud.failing = "";
    for _ in 0..30 {
        for pool in ["l4", "l40s"] {
            cloud.stock(pool, Stock::Plenty);
            cloud.control(pool, Control::Resume);
            for node in cloud.pool(pool).nodes {
                cloud.control(&node.name, Control::Resume);
            }
        }
        cloud.pass("10m");
        if cloud.planner.next_deadline().is_none() {
            break;
        }
    }
    cloud.pass("1m");
    assert!(jobs.iter().all(|&id| cloud.job(id).state.is_final()));
    assert_eq!((cloud.size("l4"), cloud.size("l40s"), cloud.planner.next_deadline()), (0, 0, None));
    assert!(cloud.planner.pools().iter().all(|pool| pool.nodes.is_empty()));
}
