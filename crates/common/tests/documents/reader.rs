//! What holds for every document, whatever is in it and however it was saved.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;
use stoker_common::JobSpec;
use stoker_common::document::{Invalid, read};

/// Bits of YAML that change how what follows them is read.
const SYNTAX: &str =
    "([\\[\\]{}:,\"'&*!|>%@`#?\\\\ \t-]|: |!!int |!!binary |<<: |\\\\x|\\\\0){0,4}";

/// A line end and an encoding.
fn ways_to_save() -> impl Strategy<Value = (&'static str, u8)> {
    (select(&["\n", "\r\n", "\r"][..]), 0..4u8)
}

fn save(text: &str, (line_end, encoding): (&str, u8)) -> Vec<u8> {
    let text = text.replace('\n', line_end);
    let marked = format!("\u{feff}{text}");
    match encoding {
        0 => text.into(),
        1 => marked.into(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_job_or_the_error_is_the_same_however_the_file_was_saved(
        syntax in SYNTAX,
        text in "\\PC{0,10}",
        way in ways_to_save(),
    ) {
        let source = format!("kind: rl\ncommand: |\n  a\n  {text}\nenv:\n  A: {syntax}{text}\n");
        prop_assert_eq!(read::<JobSpec>(&save(&source, way)), read(source.as_bytes()));
    }

    #[test]
    fn a_field_is_found_on_its_own_line(
        gaps in prop::collection::vec("(\n| *# V1: é\n){0,2}", 1..12),
        wanted: Index,
        way in ways_to_save(),
    ) {
        // `V1` is also the start of `V10`, a label, a comment and a line of the command.
        let mut source = "command: |\n  env:\n    V1: x\nlabels: {V1: x}\nenv:\n".to_owned();
        let mut lines = Vec::new();
        for (n, gap) in gaps.iter().enumerate().rev() {
            source += &format!("{gap}  V{n}: x\n");
            lines.push((format!("env.V{n}"), source.lines().count() as u64));
        }
        let (field, line) = wanted.get(&lines);
        for field in [field.clone(), format!("{field}[0].absent")] {
            let found = Invalid::new(field, "").located_in(&save(&source, way));
            prop_assert_eq!(found.line, Some(*line));
        }
    }

    #[test]
    fn an_error_never_quotes_a_private_value(before in SYNTAX, after in SYNTAX) {
        let value = format!("{before}hunter2{after}");
        for rest in [format!("command: x\nenv:\n  A: {value}"), format!("command: {value}")] {
            if let Err(error) = read::<JobSpec>(format!("kind: rl\n{rest}\n").as_bytes()) {
                prop_assert!(!error.to_string().contains("hunter2"), "{error}");
            }
        }
    }

    #[test]
    fn an_error_is_one_short_line(
        field in select(&["timeout", "memory", "cpus", "priority", "gates", "mounts", "name"][..]),
        text in "[0-9a-zé\\x00-\\x1f]{1,5}",
        times in 1..1000usize,
    ) {
        let source = json!({"kind": "rl", "command": "x", field: text.repeat(times)}).to_string();
        if let Err(error) = read::<JobSpec>(source.as_bytes()) {
            let error = error.to_string();
            prop_assert!(error.len() < 1000 && !error.contains(char::is_control), "{error}");
        }
    }
}
