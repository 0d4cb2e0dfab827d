//! Statistics, seeds and searches as people write them.

use std::collections::BTreeSet;

use stoker_common::document::read;
use stoker_common::{Axis, Gate, JobSpec, joined};

use crate::job::error;

fn spec(fields: &str) -> JobSpec {
    let spec: JobSpec = read(format!("model: ppo\ncommand: x\n{fields}").as_bytes()).unwrap();
    let json = serde_json::to_vec(&spec).unwrap();
    assert!(read::<JobSpec>(&json).unwrap() == spec, "the CLI sends another job");
    assert!(serde_json::from_slice::<JobSpec>(&json).unwrap() == spec, "another job is stored");
    spec
}

fn jobs(fields: &str) -> Vec<String> {
    spec(fields).combinations().iter().map(|it| joined(it.values(), " ")).collect()
}

const SEARCH: &str =
    "matrix: {LR: {log_uniform: [1e-5, 1e-2]}, CLIP: {uniform: [0.1, 0.3]}, BATCH: [64, 256]}";

#[test]
fn a_statistic_is_read_however_it_is_spaced_and_whatever_has_cut_its_list() {
    let expected = "mean(reward, 20) >= baseline; min(val loss) < 0.3; acc(%) > 9; last(f(x)) > 1";
    let list = "MEAN (reward,20)>=Baseline, min( val loss ) < 0.3, acc(%) > 9, last(f(x)) > 1";
    assert_eq!(joined(spec(&format!("gates: [{list}]")).gates, "; "), expected);
    assert_eq!(joined(Gate::list(&format!("\n{list},\r\n")).unwrap(), "; "), expected);
    // It can no longer be submitted, but a stored job may have it.
    assert_eq!("loss(avg) < 1".parse::<Gate>().unwrap().statistic.metric, "loss(avg)");
}

#[test]
fn seeds_ranges_and_lists_of_settings_make_their_jobs_in_order() {
    assert_eq!(jobs("seeds: 2"), ["1", "2"]);
    assert_eq!(
        jobs("seeds: 2\nmatrix: {LR: [1e-3, 0.10]}"),
        ["1e-3 1", "1e-3 2", "0.10 1", "0.10 2"]
    );
    assert_eq!(jobs("matrix: {N: -1..1}"), ["-1", "0", "1"]);
    assert_eq!(jobs("matrix: {N: [1..3]}"), ["1..3"]);
    assert_eq!(jobs("matrix: [{LR: 1e-3, NET: big}, {LR: 0.10}]"), ["1e-3 big", "0.10"]);
    let flags = [
        "1..3",
        "a..b",
        "uniform,xavier_uniform(1,2)",
        "log_uniform(1e-5, 1)",
        "{uniform: [0, 1]}",
    ];
    assert_eq!(
        flags.map(|it| it.parse::<Axis>().unwrap().to_string()),
        [
            "1,2,3",
            "a..b",
            "uniform,xavier_uniform(1,2)",
            "log_uniform(1e-5,1.0)",
            "uniform(0.0,1.0)"
        ]
    );
}

#[test]
fn a_search_is_evenly_spread_and_the_same_in_every_release() {
    let drawn = spec(&format!("{SEARCH}\ntrials: 32")).combinations();
    let parts = |name: &str, share: &dyn Fn(f64) -> f64| {
        let part = |value: &String| (share(value.parse().unwrap()) * 32.0).floor() as i32;
        BTreeSet::from_iter(drawn.iter().map(|it| part(&it[name])))
    };
    assert_eq!(parts("LR", &|it| (it.log10() + 5.0) / 3.0), BTreeSet::from_iter(0..32));
    assert_eq!(parts("CLIP", &|it| (it - 0.1) / 0.2), BTreeSet::from_iter(0..32));
    assert_eq!(drawn.iter().filter(|it| it["BATCH"] == "64").count(), 16);

    let first = jobs(&format!("{SEARCH}\ntrials: 2"));
    assert_eq!(first, ["64 0.2074 0.001402", "256 0.1921 1.684e-5"]);
    assert_eq!(first, jobs(&format!("{SEARCH}\ntrials: 24"))[..2]);
    let different = |fields| BTreeSet::from_iter(jobs(fields)).len();
    assert_eq!(different("matrix: {GAMMA: {uniform: [0.9999, 0.99999]}}\ntrials: 1000"), 1000);
    assert_eq!(different("matrix: {A: 1..10, B: 1..10, C: 1..10}\ntrials: 1000"), 1000);
    assert_eq!(different("matrix: [{A: 1}, {A: 2}, {B: 3}]\ntrials: 2"), 2);
}

#[test]
fn a_mistake_in_a_search_names_its_field_and_the_fix() {
    for (fields, expected) in [
        ("matrix: {S: 3..1}", "matrix.S: `3..1` is backwards, so it is empty; write `1..3`"),
        ("matrix: {S: 0.1..0.3}", "matrix.S: `0.1..0.3` is not a range of whole numbers"),
        ("matrix: {S: 1..999999999999}", "matrix.S: `1..999999999999` has over 1000 values"),
        ("matrix: {A: {uniform: [3, 1]}}", "matrix.A: is backwards; write `[1.0, 3.0]`"),
        ("matrix: {A: {uniform: [1, 1]}}", "matrix.A: is an empty range; widen it"),
        ("matrix: {A: {uniform: []}}", "matrix.A: takes two numbers"),
        ("matrix: {A: {uniform: [0, .inf]}}", "matrix.A: takes two numbers"),
        ("matrix: {A: {log_uniform: [0, 1]}}", "matrix.A: `log_uniform` must start above zero"),
        ("matrix: {A: {normal: [0, 1]}}", "matrix.A: `normal` is not a distribution; write"),
        ("matrix: {A: {uniform: [0, 1]}}", "matrix.A: is a range to draw from; say how many"),
        ("matrix: []", "matrix: has no values"),
        ("trials: 3\nmatrix: {A: [1, 2, 2]}", "trials: is more than the 2 different settings"),
        ("trials: 4000000000\nmatrix: {A: [1]}", "trials: makes 4000000000 jobs"),
        ("trials: 3", "trials: applies only to a sweep"),
        ("trials: 0\nmatrix: {A: [1]}", "trials: must be more than zero"),
        ("seeds: 0", "seeds: must be more than zero"),
        ("seeds: 501\nmatrix: {A: [1, 2]}", "seeds: makes 1002 jobs"),
        ("seeds: 2\nmatrix: {SEED: [1]}", "seeds: sets SEED, which is also in `matrix`"),
        ("seeds: 2\nenv: {SEED: 1}", "seeds: sets SEED, which is also in `env`"),
        (
            "stop_early: true\nmatrix: {A: [1]}",
            "stop_early: has nothing to compare trials by; add a `rank`",
        ),
        ("gates: [median(a) > 1]", "gates: `median` is not a function; use `min`, `max` or `mean`"),
        ("rank: max avg(a, 5)\nseeds: 2", "rank: `avg` is not a function"),
        ("gates: [mean(a, 0) > 1]", "gates: `mean(a, 0)` is not a statistic; write it like"),
        ("gates: [mean(max(a)) > 1]", "gates: `mean(max(a))` is not a statistic"),
        ("stop_early: yes", "stop_early: expected `true` or `false`"),
        ("stop_early: 'true'", "stop_early: expected `true` or `false`"),
        ("gates: [max() > 1]", "gates: `max()` is not a statistic"),
        (
            "gates: [a == baseline]",
            "gates[0]: `a == baseline` is not a gate; write it like `reward >= b",
        ),
    ] {
        let error = error(format!("model: ppo\ncommand: x\n{fields}"));
        assert!(error.starts_with(&format!("job.yaml:3: {expected}")), "{error}");
    }
}
