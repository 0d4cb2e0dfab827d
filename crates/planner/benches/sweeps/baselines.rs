//! How often a gate on the baseline fails a setting against itself, and against a better one.

use std::collections::BTreeMap;

use stoker_common::{Baseline, Gate, GateResult, Metric, Progress, Summary, mean};

use crate::{Fallible, Task, last};

/// How many seeds stand for a change. Up to `OLD` of the others are the baseline.
const NEW: usize = 3;
const OLD: usize = 7;
/// How many times each setting's seeds are dealt out against one another.
const DEALS: usize = 50;
/// Student's t for a one-sided test at 2.5%, with 1 to 8 degrees of freedom.
const CRITICAL: [f64; 8] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306];

/// Whether `new` is called worse than `old`.
type Rule<'a> = &'a dyn Fn(&[f64], &[f64]) -> bool;

/// Gives Stoker's shares of false alarms and of drops caught.
pub(crate) fn report(tasks: &BTreeMap<String, Task>) -> Fallible<[f64; 2]> {
    let gate: Gate = "reward >= baseline".parse()?;
    let rules: [(&str, Rule); 5] = [
        ("One run each; worse by 5%", &|old, new| new[0] < old[0] - 0.05 * old[0].abs()),
        ("Pooled t-test at 2.5%, with one new run", &|old, new| t_test(old, &new[..1])),
        ("The same, with three", &t_test),
        ("Stoker, with one seed", &|old, new| misses(&gate, old, &new[..1])),
        ("Stoker, with three seeds", &|old, new| misses(&gate, old, new)),
    ];
    println!("\n{:39} False alarms  Caught", "Comparing with a baseline");
    let mut figures = [0.0; 2];
    for (name, rule) in rules {
        let each: Vec<_> = tasks.values().map(|task| shares(task, rule)).collect();
        figures = [0, 1].map(|at| mean(&Vec::from_iter(each.iter().filter_map(|it| it[at]))));
        println!("{name:44} {:7.3} {:7.3}", figures[0], figures[1]);
    }
    Ok(figures)
}

/// Each is `None` if the task has no such case.
fn shares(task: &Task, rule: Rule) -> [Option<f64>; 2] {
    let ends = task.values().map(|seeds| Vec::from_iter(seeds.values().map(|it| last(it))));
    let settings: Vec<_> = ends.filter(|it| it.len() >= NEW + Baseline::LEAST).collect();
    let mut random = fastrand::Rng::with_seed(0);
    let mut deal = |setting: &Vec<f64>| {
        let mut seeds = setting.clone();
        random.shuffle(&mut seeds);
        let old = seeds.split_off(NEW).into_iter().take(OLD);
        (old.collect::<Vec<_>>(), seeds)
    };
    let (mut alarms, mut catches) = (Vec::new(), Vec::new());
    for better in &settings {
        alarms.extend((0..DEALS).map(|_| deal(better)).map(|(old, new)| rule(&old, &new)));
        for worse in &settings {
            let spread = ((variance(better) + variance(worse)) / 2.0).sqrt();
            if mean(better) - mean(worse) > 2.0 * spread {
                catches.push(rule(&deal(better).0, &deal(worse).1));
            }
        }
    }
    let share =
        |cases: Vec<bool>| cases.iter().filter(|&&it| it).count() as f64 / cases.len() as f64;
    [alarms, catches].map(|cases| (!cases.is_empty()).then(|| share(cases)))
}

fn variance(values: &[f64]) -> f64 {
    Summary::of(values).and_then(|it| it.spread).map_or(0.0, |it| it.0.powi(2))
}

fn t_test(old: &[f64], new: &[f64]) -> bool {
    let (m, n) = (old.len() as f64, new.len() as f64);
    let pooled = ((m - 1.0) * variance(old) + (n - 1.0) * variance(new)) / (m + n - 2.0);
    mean(old) - mean(new) > CRITICAL[old.len() + new.len() - 3] * (pooled / m + pooled / n).sqrt()
}

/// Judges the gate as the planner does.
fn misses(gate: &Gate, old: &[f64], new: &[f64]) -> bool {
    let run = |&it: &f64| Progress {
        metrics: [("reward".into(), Metric(it))].into(),
        ..Progress::default()
    };
    let runs: Vec<_> = new.iter().map(run).collect();
    let baseline = Some(Baseline { values: old.to_vec(), ..Baseline::default() }.into());
    GateResult { baseline, ..gate.clone().into() }.judge(&Vec::from_iter(&runs)).is_some()
}
