use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use stoker_common::JobSpec;
use stoker_common::document::read;

const CLEAN: &str = "name: café\nmodel: ppo\ngpu_memory: 24GB\ncommand: |\n  cd src\n  python \
                     train.py\nenv:\n  SEED: 7\n";

fn job(source: impl AsRef<[u8]>) -> Value {
    serde_json::to_value(read::<JobSpec>(source.as_ref()).unwrap()).unwrap()
}

pub(crate) fn error(source: impl AsRef<[u8]>) -> String {
    read::<JobSpec>(source.as_ref()).unwrap_err().in_file("job.yaml").to_string()
}

#[test]
fn a_file_gives_the_same_job_however_it_was_saved() {
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 8] = [
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace("ppo", "PPO ").into(),
        CLEAN.replace("24GB", "24 gb").into(),
        CLEAN.replace("24GB", "24Gi").into(),
        format!("# a comment\n---\n{CLEAN}\n\n...\n").into(),
    ];
    for source in saved {
        assert_eq!(job(&source), job(CLEAN), "{}", String::from_utf8_lossy(&source));
    }
}

#[test]
fn json_is_read_as_other_programs_write_it() {
    let lines = [
        r#"{"name":"\ud83d\ude00 a\/b","#,
        r#""model":"ppo","gpus":null,"command":["a",1],"#,
        r#""env":{"LR":1e-4,"ON":true}}"#,
    ];
    let source = lines.join("\n\t");
    let expected = json!({
        "name": "😀 a/b",
        "model": "ppo",
        "command": ["a", "1"],
        "env": {"LR": "1e-4", "ON": "true"},
    });
    assert_eq!(job(source), expected);
}

#[test]
fn values_are_kept_as_written() {
    for value in
        ["1e-4", "3.10", "007", "0x1F", "1_000", "True", "no", "12:30", "2027-01-01", ".inf", "+1"]
    {
        let job = job(format!(
            "kind: rl\ncommand:\n- echo\n- {value}\nenv:\n  X: {value}\nlabels:\n  x: {value}\n"
        ));
        assert_eq!([&job["env"]["X"], &job["command"][1], &job["labels"]["x"]], [value; 3]);
    }
}

#[test]
fn counts_may_be_quoted_and_a_block_may_be_commented_out() {
    let job = job("{kind: rl, command: x, gpus: '2', retries: 3.0, env: , labels: null}");
    assert_eq!(job, json!({"kind": "rl", "command": "x", "gpus": 2, "retries": 3}));
}

#[test]
fn the_program_true_is_a_command() {
    assert_eq!(job("{kind: cpu, command: true}")["command"], "true");
}

#[test]
fn a_stored_spec_reads_back_the_same() {
    let spec = read::<JobSpec>(
        format!("{CLEAN}cpus: 0.5\nmemory: 1.5Gi\npriority: high\ntimeout: 90m\n").as_bytes(),
    )
    .unwrap();
    let stored = serde_json::to_vec(&spec).unwrap();
    assert_eq!(serde_json::from_slice::<JobSpec>(&stored).unwrap(), spec);
    assert_eq!(read::<JobSpec>(&stored).unwrap(), spec);
}

#[test]
fn errors_name_the_file_the_line_the_field_and_the_fix() {
    for (line, expected) in [
        ("gpu_mem: 24GB", "gpu_mem: unknown field; did you mean `gpu_memory`?"),
        ("gpu: 1", "gpu: unknown field; did you mean `gpus`?"),
        ("Timeout: 1h", "Timeout: unknown field; did you mean `timeout`?"),
        ("environment: {}", "environment: unknown field; did you mean `env`?"),
        ("zzz: 1", "zzz: unknown field; the known ones are name, command,"),
        ("gpus: -1", "gpus: expected a whole number"),
        ("gpus: 1.5", "gpus: must be a whole number, or less than 1"),
        ("memory: 16", "memory: `16` has no unit; write `16GB`"),
        ("timeout: 0s", "timeout: must be more than zero"),
        ("priority: urgent", "priority: `urgent` is not a priority"),
        ("retries: 1000", "retries: is too many; the most is 100"),
        ("image: my image", "image: is not an image reference"),
        ("name: \"a\\u001b[2J\"", "name: must be one line"),
        ("resources: {gpus: 1}", "resources: unknown field here; give `gpus`"),
        ("memory: 16KB", "memory: is too little"),
        ("env: [A=1]", "env: expected a mapping; write it like `env: {SEED: 7}`"),
        ("env: {A: null}", "env.A: has no value"),
        ("env: {A: }", "env.A: has no value"),
        ("env: {A: [1]}", "env.A: expected a single value"),
        (
            "env: {NVIDIA_VISIBLE_DEVICES: all}",
            "env.NVIDIA_VISIBLE_DEVICES: NVIDIA_VISIBLE_DEVICES could reach another job's GPU",
        ),
        ("model: dqn", "`model` is given twice"),
    ] {
        let error = error(format!("model: ppo\ncommand: x\n{line}\n"));
        assert!(error.starts_with(&format!("job.yaml:3: {expected}")), "{error}");
    }
}

#[test]
fn a_file_that_is_not_one_job_says_so() {
    for (source, expected) in [
        (&b""[..], "the job is empty"),
        (b"model: ppo", "job.yaml: command: is missing"),
        (b"command: x", "job.yaml: model: is missing"),
        (b"model: ppo\ncommand:\n", "job.yaml:2: command: is empty"),
        (b"- model: ppo", "job.yaml:1: expected a mapping; a job is fields such as"),
        (b"model: ppo\ncommand: x\n---\nmodel: dqn\n", "only one job is taken"),
        ("model:\u{a0}ppo\ncommand: x".as_bytes(), "no-break space"),
        (b"model: ppo\nenv:\n\tA: b\n", "indent with spaces"),
        (b"model: ppo\nname: caf\xe9\n", "job.yaml:2: this is not UTF-8"),
        (b"\xff\xfea\0\n\0b", "job.yaml:2: this is not UTF-16LE"),
    ] {
        assert!(error(source).contains(expected), "{}", error(source));
    }
}

#[test]
fn a_metrics_path_has_only_variables_that_the_worker_will_replace() {
    let source = |path| format!("{{model: ppo, command: x, metrics: '{path}'}}");
    read::<JobSpec>(source("$STOKER_MOUNT_RUNS/${STOKER_JOB_ID}.csv").as_bytes()).unwrap();
    for path in ["$HOME/runs", "${STOKER_JOB_ID:-x}", "${STOKER_JOB_ID", "~/runs", "runs/*"] {
        assert!(error(source(path).as_bytes()).contains("metrics: is one folder"), "{path}");
    }
}

#[test]
fn a_single_item_needs_no_brackets_and_a_sweep_s_values_stay_as_written() {
    let source = "model: ppo\ncommand: x\noutputs: model.pt\ngates: reward>=195\nsecrets: KEY\n\
                  mounts:\nmatrix: {SEED: [007, true], LR: [1e-4, 0.10]}\nrank: MIN val/loss";
    let spec = read::<JobSpec>(source.as_bytes()).unwrap();
    let values = |it: &stoker_common::Combination| format!("{} {}", it["LR"], it["SEED"]);
    let combinations: Vec<_> = spec.combinations().iter().map(values).collect();
    assert_eq!(combinations, ["1e-4 007", "1e-4 true", "0.10 007", "0.10 true"]);
    let json = serde_json::to_value(&spec).unwrap();
    assert_eq!(
        ["outputs", "gates", "secrets", "rank"].map(|field| json[field].to_string()),
        [r#"["model.pt"]"#, r#"["reward >= 195"]"#, r#"["KEY"]"#, r#""min val/loss""#]
    );
    assert!(serde_json::from_value::<JobSpec>(json).unwrap() == spec);
}

#[test]
fn a_sweep_s_variable_that_nothing_would_expand_is_refused() {
    let source = |command: &str| format!("model: ppo\ncommand: {command}\nmatrix: {{LR: [1]}}");
    assert!(error(source("[python, t.py, --lr=$LR]")).contains("no shell to expand $LR"));
    assert!(read::<JobSpec>(source("[bash, -ec, t.py --lr=$LR]").as_bytes()).is_ok());
}

#[test]
fn a_mistake_in_what_goes_in_or_out_names_its_field_and_the_fix() {
    let large = format!("matrix: {{A: &n {:?}, B: *n}}", (0..40).collect::<Vec<_>>());
    for (field, expected) in [
        ("outputs: [a, ../b]", "outputs[1]: must be inside the folder"),
        ("outputs: /tmp/model.pt", "outputs[0]: must be inside the folder"),
        ("outputs: '*.{pt,onnx}'", "outputs[0]: takes only `*`"),
        ("outputs: a.pt, b.pt", "outputs[0]: looks like several"),
        ("mounts: [/data/coco]", "mounts[0]: `/data/coco` is not a mount name"),
        ("outputs: a**b", "outputs[0]: is not a glob"),
        ("setup: [pip install a, pip install b]", "setup: a list is one program"),
        ("gates: [reward = 195]", "gates[0]: `reward = 195` is not a gate"),
        ("gates: {reward: 195}", "gates: expected a list"),
        ("secrets: [KEY=hunter2]", "secrets[0]: a variable's name takes"),
        ("secrets: {KEY: hunter2}", "secrets: expected a list"),
        ("matrix: {LR: []}", "matrix.LR: has no values"),
        ("matrix: {LR: 0.1}", "matrix.LR: expected a list"),
        ("matrix: [a, b]", "matrix[0]: expected a mapping; write it like"),
        (&large, "matrix: makes 1600 jobs, and the most is 1000"),
        ("matrix: {A: [1]}\nenv: {A: 2}", "matrix.A: is also in `env`"),
        ("parallel: 2", "parallel: applies only to a sweep"),
        ("rank: reward", "rank: say which end is best"),
        ("workdir: ''", "workdir: is empty"),
        ("stall_timeout: 0s", "stall_timeout: must be more than zero"),
        (
            "env: {STOKER_CHECKPOINT_DIR: /}",
            "env.STOKER_CHECKPOINT_DIR: STOKER_CHECKPOINT_DIR is set by",
        ),
    ] {
        let error = error(format!("model: ppo\ncommand: x\n{field}"));
        assert!(error.starts_with(&format!("job.yaml:3: {expected}")), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn errors_never_repeat_a_private_value() {
    for line in [
        "env: TOKEN=hunter2",
        "env: [TOKEN=hunter2]",
        "env: {TOKEN=hunter2}",
        "env: {TOKEN:hunter2}",
        "env: {TOKEN hunter2}",
        "env: {A=hunter2, A=hunter2}",
        "env: {TOKEN: !hunter2}",
        "env: {TOKEN: *hunter2}",
        "env: {TOKEN: {hunter2}}",
        "env: {TOKEN: \"hunter2\\0\"}",
        "env: {TOKEN: \"hunter2}",
        "TOKEN=hunter2: x",
        "command: {login: hunter2}",
    ] {
        let error = error(format!(
            "model: ppo\n{line}\n{}",
            if line.starts_with("command") { "" } else { "command: x" }
        ));
        assert!(!error.contains("hunter2"), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_text_survives_the_trip_through_json(value in "[^\\x00]{0,40}") {
        let spec = json!({"kind": "rl", "command": ["echo", value], "env": {"X": value}});
        prop_assert_eq!(job(spec.to_string()), spec);
    }
}
