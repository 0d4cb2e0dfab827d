//! Where the money goes.

use stoker_common::api::Spend;
use stoker_planner::Account;

use crate::cloud::{self, Cloud};
use crate::world::{CONFIG, World};

/// Training, overhead, boot and idle, to the cent, in the accounts that `is_wanted` picks.
fn costs(world: &World, is_wanted: impl Fn(&Account) -> bool) -> [f64; 4] {
    let (unposted, mut sum) = (world.planner.unposted(), Spend::default());
    let lines = world.spent.iter().chain(&unposted).filter(|(account, _)| is_wanted(account));
    lines.for_each(|(_, &spend)| sum += spend);
    [sum.training_cost, sum.overhead_cost, sum.boot_cost, sum.idle_cost]
        .map(|cost| (cost * 100.0).round() / 100.0)
}

#[test]
fn the_parts_add_up_to_what_the_provider_bills_and_a_restart_changes_nothing() {
    // One a second, by the hour.
    let config = cloud::config("price: {hourly: 3600, increment: 1h, minimum: 1h}");
    let bills = [false, true].map(|restarts| {
        let mut cloud = Cloud::new(&config);
        let id = cloud.submit("kind: rl");
        for _ in 0..10 {
            cloud.pass("7m");
            if restarts {
                cloud.restart(&config, "0s");
            }
        }
        let (job, bill) = (cloud.job(id), costs(&cloud, |_| true));
        assert_eq!((cloud.size("l4"), bill.iter().sum::<f64>()), (0, 3600.0));
        assert_eq!(bill[..3], [job.times.run_s, job.times.pull_s + job.times.start_s, 300.0]);
        let own = costs(&cloud, |account| account.project.is_some());
        assert_eq!((own[3], own.iter().sum()), (0.0, job.cost.unwrap().amount.round()));
        bill
    });
    assert_eq!(bills[0], bills[1]);
}

#[test]
fn a_node_that_never_comes_up_is_all_boot_and_nobody_s() {
    let mut cloud = Cloud::new(&cloud::config("price: {hourly: 60}, max_boot_failures: 1"));
    cloud.failing = "driver";
    cloud.submit("kind: rl");
    cloud.pass("30m");
    let [training, overhead, boot, idle] = costs(&cloud, |account| account.project.is_none());
    assert_eq!((training + overhead, boot.round(), (boot + idle).round()), (0.0, 15.0, 16.0));
}

#[test]
fn a_shared_node_is_split_by_gpus_and_at_midnight_and_running_jobs_count() {
    let mut world = World::at("2027-01-01T23:54:00Z", CONFIG);
    world.see(crate::world::node("a", "big"));
    let id = world.submit_as("vision", "kind: big, gpus: 2")[0];
    world.pass("3m");
    world.claim(id);
    world.pass("9m");
    world.renew(id);
    let on = |world: &World, day: &str| costs(world, |account| account.day.to_string() == day);
    for _ in ["running", "ended"] {
        assert_eq!(on(&world, "2027-01-01"), [0.2, 0.2, 0.0, 1.2]);
        assert_eq!(on(&world, "2027-01-02"), [0.4, 0.0, 0.0, 1.2]);
        world.report(id, stoker_common::Reason::Completed, 0);
    }
}

#[test]
fn a_job_pays_only_for_the_part_of_a_boot_that_it_waited_for() {
    let mut cloud = Cloud::new(&cloud::config("price: {hourly: 3600}, min: 1"));
    cloud.pass("290s");
    cloud.submit("kind: rl");
    cloud.pass("1m");
    let boots = [true, false].map(|is_own| costs(&cloud, |it| it.project.is_some() == is_own)[2]);
    assert_eq!(boots, [10.0, 290.0]);
}
