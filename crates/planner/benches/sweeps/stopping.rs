//! How much of a sweep each rule runs, and how far short of the best it then falls.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::protocol::{Renewal, Report};
use stoker_common::{AttemptId, Job, JobId, JobSpec, Metric, Reason, Timestamp, mean};
use stoker_planner::{Input, Node, Planner, Stored, record, route};

use crate::{Curve, Fallible, Task, last};

const SWEEPS: usize = 200;
const SETTINGS: usize = 32;
const STEPS_IN_A_PART: u64 = 1000;

/// Runs curves one after another, and gives as much of each as was run.
type Rule = for<'a> fn(&[&'a Curve]) -> Fallible<Vec<&'a [f64]>>;

const RULES: [(&str, Rule); 6] = [
    ("No stopping, and only half of the settings", |it| {
        Ok(it[..it.len() / 2].iter().map(|it| &it[..]).collect())
    }),
    ("Halving by 4, at 10% and 40%", |it| Ok(halving(it, 4, &[1, 4]))),
    ("Halving by 2, at 30% and 60%", |it| Ok(halving(it, 2, &[3, 6]))),
    ("Halving by 2, at 20%, 40% and 70%", |it| Ok(halving(it, 2, &[2, 4, 7]))),
    ("Under the median, once five have finished", |it| Ok(median(it))),
    ("Stoker", planner),
];

/// Gives Stoker's compute and regret.
pub(crate) fn report(tasks: &BTreeMap<String, Task>) -> Fallible<[f64; 2]> {
    let mut sweeps = BTreeMap::<_, Vec<Vec<&Curve>>>::new();
    for (name, task) in tasks {
        let seed = task.values().flat_map(BTreeMap::keys).min();
        let mut runs: Vec<_> = task.values().filter_map(|it| it.get(seed?)).collect();
        let mut random = fastrand::Rng::with_seed(0);
        for _ in (0..SWEEPS).take_while(|_| seed.is_some()) {
            random.shuffle(&mut runs);
            sweeps.entry(name).or_default().push(runs.iter().take(SETTINGS).copied().collect());
        }
    }
    println!("{:44} Compute  Regret", "Stopping early");
    let mut figures = [0.0; 2];
    for (name, rule) in RULES {
        let mut each = Vec::new();
        for of_task in sweeps.values() {
            let scores = of_task.iter().map(|it| Ok(score(it, &rule(it)?)));
            each.push(means(&scores.collect::<Fallible<Vec<_>>>()?));
        }
        figures = means(&each);
        println!("{name:44} {:7.3} {:7.3}", figures[0], figures[1]);
        for (task, [compute, regret]) in sweeps.keys().zip(each).filter(|_| name == "Stoker") {
            println!("  {task:42} {compute:7.3} {regret:7.3}");
        }
    }
    Ok(figures)
}

fn means(scores: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|at| mean(&Vec::from_iter(scores.iter().map(|it| it[at]))))
}

fn score(curves: &[&Curve], ran: &[&[f64]]) -> [f64; 2] {
    let (whole, ends) = (curves[0].len(), curves.iter().map(|it| last(it)));
    let (best, worst) = (ends.clone().fold(f64::MIN, f64::max), ends.fold(f64::MAX, f64::min));
    let found = ran.iter().filter(|it| it.len() == whole).map(|it| last(it)).fold(worst, f64::max);
    let compute =
        ran.iter().map(|it| it.len()).sum::<usize>() as f64 / (whole * curves.len()) as f64;
    [compute, if best > worst { (best - found) / (best - worst) } else { 0.0 }]
}

/// `stops` is given a run so far, and the values of the earlier runs that got to that point.
fn in_turn<'a>(
    curves: &[&'a Curve],
    stops: impl Fn(&[f64], Vec<f64>, &[&[f64]]) -> bool,
) -> Vec<&'a [f64]> {
    let mut ran: Vec<&[f64]> = Vec::new();
    for curve in curves {
        let others = |at: usize| ran.iter().filter_map(|it| it.get(at - 1).copied()).collect();
        let end = (1..curve.len()).find(|&at| stops(&curve[..at], others(at), &ran));
        ran.push(&curve[..end.unwrap_or(curve.len())]);
    }
    ran
}

/// Asynchronous successive halving, with rungs in tenths.
fn halving<'a>(curves: &[&'a Curve], factor: usize, rungs: &[usize]) -> Vec<&'a [f64]> {
    in_turn(curves, |run, others, _| {
        let ahead = others.iter().filter(|&&it| it > last(run)).count();
        rungs.iter().any(|rung| run.len() == rung * curves[0].len() / 10)
            && ahead >= ((others.len() + 1) / factor).max(1)
    })
}

fn median<'a>(curves: &[&'a Curve]) -> Vec<&'a [f64]> {
    in_turn(curves, |run, mut others, earlier| {
        others.sort_by(f64::total_cmp);
        let middle = || (others[others.len() / 2] + others[(others.len() - 1) / 2]) / 2.0;
        earlier.iter().filter(|it| it.len() == curves[0].len()).count() >= 5 && last(run) < middle()
    })
}

/// Submits a sweep to the planner itself, and plays each job's worker.
fn planner<'a>(curves: &[&'a Curve]) -> Fallible<Vec<&'a [f64]>> {
    let (config, now) = (Arc::new(read::<Config>(b"{}")?), Timestamp::default());
    let spec = format!(
        "{{kind: rl, command: x, matrix: {{N: 1..{}}}, parallel: 1, rank: max reward, stop_early: true}}",
        curves.len()
    );
    let (spec, sweep): (JobSpec, _) = (read(spec.as_bytes())?, JobId::from_bits(u64::MAX));
    let model = record(sweep, <_>::default(), &spec, route(&config, &spec)?, now);
    let mut planner = Planner::new(config, Stored::default(), now);
    let submit = |(matrix, number): (BTreeMap<_, _>, _)| {
        let job = Job {
            id: JobId::from_bits(number),
            sweep: Some(sweep),
            matrix: matrix.into(),
            ..model.clone()
        };
        Input::Submit { number, job: job.into() }
    };
    let node = Input::NodeSeen(Node::boundless("node".into(), [model.pool.clone()]).into());
    planner
        .step([node].into_iter().chain(spec.combinations().into_iter().zip(0..).map(submit)), now);

    let mut ran = Vec::new();
    for (curve, number) in curves.iter().zip(0..) {
        let (attempt, worker) = (AttemptId::new(JobId::from_bits(number), 1), "worker");
        planner.step([Input::Claim { attempt, worker: worker.into(), address: None }], now);
        let (mut renewal, mut done, mut stop) = (Renewal::default(), 0, None);
        renewal.progress.total = Some(curve.len() as u64 * STEPS_IN_A_PART);
        while done < curve.len() && stop.is_none() {
            let (step, value) = ((done as u64 + 1) * STEPS_IN_A_PART, Metric(curve[done]));
            renewal.progress.step = Some(step);
            renewal.progress.metrics.insert("reward".into(), value);
            renewal.trail.add(step, value);
            planner.step(
                [Input::Renew { attempt, worker: worker.into(), renewal: renewal.clone() }],
                now,
            );
            let lease = planner.entry(attempt.job).and_then(|it| it.lease_status(attempt, worker));
            (done, stop) =
                (done + 1, lease.ok_or("the planner did not start a job in its turn")?.stop);
        }
        let report = Report::from(stop.map_or(Reason::Completed, |_| Reason::Evicted).because(""));
        planner.step([Input::Finish { attempt, worker: worker.into(), report }], now);
        ran.push(&curve[..done]);
    }
    Ok(ran)
}
