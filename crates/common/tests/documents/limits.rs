//! Small files that would take much memory or time.

use serde::Deserialize;
use stoker_common::JobSpec;
use stoker_common::document::{Invalid, MAX_SIZE, glean, nearest, read};

fn job(rest: &str) -> Vec<u8> {
    format!("kind: rl\ncommand: x\n{rest}\n").into()
}

fn error(rest: &str) -> String {
    read::<JobSpec>(&job(rest)).unwrap_err().to_string()
}

/// Whether `glean` and the line finder each read on, past `rest`.
fn is_looked_into(rest: &str) -> [bool; 2] {
    #[derive(Deserialize)]
    struct Keyed {
        key: String,
    }

    let source = job(&format!("{rest}\nkey: k"));
    [
        glean::<Keyed>(&source).is_some_and(|it| it.key == "k"),
        Invalid::new("key", "").located_in(&source).line.is_some(),
    ]
}

#[track_caller]
fn assert_refused(rest: &str, expected: &str) {
    let error = error(rest);
    assert!(error.contains(expected) && error.len() < 200, "{error}");
    assert_eq!(is_looked_into(rest), [false; 2]);
}

fn nested(open: &str, inside: &str, close: &str, depth: usize) -> String {
    format!("gpus: {}{inside}{}", open.repeat(depth), close.repeat(depth))
}

#[test]
fn deep_nesting_is_refused() {
    let expected = "the job is nested more than 32 deep; flatten it";
    for depth in [32, 300, 100_000] {
        assert_refused(&nested("[", "", "]", depth), expected);
        assert_refused(&nested("{a: ", "1", "}", depth), expected);
        assert_refused(&format!("gpus:\n{}x", "- ".repeat(depth)), expected);
    }
    assert_eq!(is_looked_into(&nested("[", "", "]", 20)), [true; 2]);
}

#[test]
fn too_many_values_are_refused() {
    let values = format!("setup: [{}]", "x,".repeat(50_000));
    assert_refused(&values, "setup: the job has more than 50000 keys and values");
}

#[test]
fn aliases_of_aliases_are_refused() {
    for (open, close) in [("[", "]"), ("{<<: [", "]}")] {
        let level = |n| format!(", &a{} {open}{}{close}", n + 1, format!("*a{n},").repeat(9));
        let levels: String = (0..9).map(level).collect();
        assert_refused(&format!("gpus: [&a0 {{a: b}}{levels}]"), "more than 100000 copies");
    }
}

#[test]
fn a_value_is_aliased_a_thousand_times_only_if_it_is_short() {
    let aliased = |value: &str, times| format!("setup: [&a {value}{}]", ", *a".repeat(times));
    assert!(read::<JobSpec>(&job(&aliased("x", 1000))).is_ok());
    assert_refused(&aliased("x", 1001), "setup: the job has more than 1000 aliases; write");
    assert_refused(&aliased(&"x".repeat(100_000), 1000), "the job has more than 2 MiB of text");
}

#[test]
fn anchors_merges_and_keys_inside_each_other_are_refused() {
    let many: String = (0..2500).map(|n| format!("k{n}: x,")).collect();
    for inside in [format!("{{{many}}}"), format!("{{a: {}}}", "x".repeat(600_000))] {
        for open in ["&a {a: ", "{<<: ", "{!!merge <<: ", "{? "] {
            assert_refused(&nested(open, &inside, "}", 28), "line 3: the job's anchors, merges");
        }
    }
}

#[test]
fn an_alias_counts_the_merges_inside_it_again() {
    let merged = format!("{}{{a: [{}]}}{}", "{<<: ".repeat(20), "x,".repeat(400), "}".repeat(20));
    assert_refused(&format!("gpus: [&a {merged}{}]", ", *a".repeat(100)), "100000 copies");
}

#[test]
fn a_large_block_may_be_anchored_and_merged() {
    let variables: String = (0..10_000).map(|n| format!("V{n}: x,")).collect();
    let spec = read::<JobSpec>(&job(&format!("env: &all {{<<: &base {{{variables}}}, A: b}}")));
    assert_eq!(spec.unwrap().env.len(), 10_001);
}

#[test]
fn a_file_that_is_too_large_is_looked_into_only_up_to_twice_the_limit() {
    let comment = |size| "#".repeat(size);
    assert!(error(&comment(MAX_SIZE)).contains("larger than 1 MiB"));
    assert_eq!(is_looked_into(&comment(MAX_SIZE)), [true; 2]);
    assert_eq!(is_looked_into(&comment(2 * MAX_SIZE)), [false; 2]);
}

#[test]
fn a_long_value_is_not_repeated_whole_and_the_fix_is_kept() {
    let error = error(&format!("timeout: {}", "é".repeat(100_000)));
    assert!(error.len() < 1000 && error.ends_with("like `90s`, `2h` or `1h30m`"), "{error}");
}

#[test]
fn a_word_longer_than_any_name_is_compared_with_none() {
    let known = std::iter::from_fn(|| panic!("it was compared"));
    assert_eq!(nearest(&"k".repeat(256), known), None);
}

#[test]
fn a_sweep_s_names_and_values_come_to_less_than_8_mib_over_all_its_jobs() {
    let sweep = |variables: usize, length: usize| {
        let values = |count| (0..count).map(|n| format!("{n:x<length$},")).collect::<String>();
        let variable = |n| format!("V{n:_<254}: [{}],", values(if n < 3 { 10 } else { 1 }));
        format!("matrix: {{{}}}", (0..variables).map(variable).collect::<String>())
    };
    let jobs = read::<JobSpec>(&job(&sweep(16, 255))).unwrap().combinations();
    let size: usize = jobs.iter().flatten().map(|(name, value)| name.len() + value.len()).sum();
    assert!(jobs.len() == 1000 && size <= 8 << 20, "{size}");
    assert!(error(&sweep(16, 256)).ends_with("is 256 bytes long; the most is 255"));
    assert!(error(&sweep(17, 255)).ends_with("matrix: has too many variables; the most is 16"));
}
