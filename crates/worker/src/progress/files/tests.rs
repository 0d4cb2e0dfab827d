//! `tests/fixtures/record.py` makes the event file with PyTorch's `SummaryWriter`.

use std::fs;
use std::io::Write;
use std::sync::Arc;

use stoker_common::Progress;
use tempfile::TempDir;

use super::*;
use crate::progress::{Merge, Reader};

const EVENTS: &str = "events.out.tfevents.1.host.1.0";

struct Run {
    files: Files,
    merge: Arc<Mutex<Merge>>,
    notes: Arc<Mutex<Vec<String>>>,
}

impl Run {
    fn start(dir: &TempDir, judged: &str, named: Option<&str>) -> Self {
        let merge = Arc::new(Mutex::new(Merge::new(&[judged.to_owned()])));
        let notes = Arc::new(Mutex::new(Vec::new()));
        let (into, noted) = (merge.clone(), notes.clone());
        let sink = Box::new(move |found| match found {
            Ok(reading) => _ = lock(&into).absorb(reading, Duration::ZERO),
            Err(note) => lock(&noted).push(note),
        });
        let folder = Folder::new(Some(dir.path()), Path::new("/nowhere"));
        let roots =
            [(dir.path().into(), true)].into_iter().chain(named.map(|it| (it.into(), true)));
        let mask = Mask::new(["hunter2hunter2".to_owned()].iter());
        Self { files: Files::new(folder, roots.collect(), (true, mask), sink), merge, notes }
    }

    fn print(&self, text: &str, judged: &str) {
        for reading in Reader::new(&[judged.to_owned()]).feed(text.as_bytes()) {
            lock(&self.merge).absorb(reading.unwrap(), Duration::ZERO);
        }
    }

    fn read(&mut self, is_over: bool) -> String {
        self.files.read(is_over);
        let Progress { metrics, .. } = lock(&self.merge).progress();
        metrics.iter().map(|(name, it)| format!("{name}={}", it.0)).collect::<Vec<_>>().join(" ")
    }
}

fn append(dir: &TempDir, path: &str, bytes: impl AsRef<[u8]>) {
    let path = dir.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap()
        .write_all(bytes.as_ref())
        .unwrap();
}

fn recorded() -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/summary_writer.events", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

/// Without the first record, which says when it was begun.
fn undated() -> Vec<u8> {
    let events = recorded();
    let time = events.windows(2).position(|it| it == b"\x1a\x0d").unwrap() - 8;
    let (length, mut events) = (usize::from(events[0]), events);
    events[time..time + 8].fill(0);
    let sum = tensorboard::checksum(&events[12..12 + length]);
    events[12 + length..16 + length].copy_from_slice(&sum);
    events
}

const RECORDED: &str = "charts/return=200.3125 double=0.1234567890123 eval/acc=0.9 zero=0";

#[test]
fn events_are_read_as_they_are_written() {
    let dir = TempDir::new().unwrap();
    let mut run = Run::start(&dir, "return", None);
    let mut seen = BTreeSet::new();
    for part in undated().chunks(7) {
        append(&dir, &format!("runs/a/{EVENTS}"), part);
        seen.insert(run.read(false));
    }
    assert!(seen.contains("charts/return=20.03125"), "{seen:?}");
    assert_eq!(run.read(true), RECORDED);
    assert_eq!(
        lock(&run.merge).series()["charts/return"].step,
        (1..=10).map(Some).collect::<Vec<_>>()
    );
}

#[test]
fn files_of_another_run_do_not_count_even_when_they_are_copied_or_added_to() {
    let dir = TempDir::new().unwrap();
    append(&dir, &format!("old/{EVENTS}"), undated());
    append(&dir, "old/metrics.csv", "step,old\n1,1\n");
    append(&dir, "resumed/metrics.csv", "step,a,b\n1,1,1\n");
    let mut run = Run::start(&dir, "a", None);
    append(&dir, &format!("copied/{EVENTS}"), recorded());
    append(&dir, "resumed/metrics.csv", "2,,2\n");
    assert_eq!(run.read(true), "b=2");
}

#[test]
fn a_damaged_file_gives_no_earlier_value() {
    let whole = undated();
    let (cut, mut flipped) = (whole[..whole.len() - 3].to_vec(), whole);
    *flipped.last_mut().unwrap() ^= 1;
    for damaged in [cut, flipped] {
        let dir = TempDir::new().unwrap();
        let mut run = Run::start(&dir, "return", None);
        append(&dir, EVENTS, damaged);
        assert!(run.read(true).starts_with("charts/return=NaN"));
        assert!(lock(&run.notes)[0].starts_with("cannot read all of"));
    }
}

#[test]
fn a_table_that_gains_a_column_keeps_each_row_once() {
    let dir = TempDir::new().unwrap();
    let mut run = Run::start(&dir, "loss", None);
    append(&dir, "metrics.csv", "\u{feff}loss,step\r\n1,0\r\n0.5,1\r\n0.2");
    assert_eq!(run.read(false), "loss=0.5");
    let widened = "hunter2hunter2,loss,step\r\n,1,0\r\n,0.5,1\r\n,0.25,2\r\n0.75,,2";
    fs::write(dir.path().join("metrics.csv"), widened).unwrap();
    assert_eq!(run.read(true), "[MASKED]=0.75 loss=0.25");
    assert_eq!(lock(&run.merge).series()["loss"].step, [0, 1, 2].map(Some));
}

#[test]
fn a_table_with_no_steps_is_read_only_when_it_is_named() {
    for (named, expected) in [(None, ""), (Some("out/metrics.csv"), "f1=0.5")] {
        let dir = TempDir::new().unwrap();
        let mut run = Run::start(&dir, "f1", named);
        append(&dir, "out/metrics.csv", "class, f1\ncat, 0.5\n");
        assert_eq!(run.read(true), expected);
    }
}

#[test]
fn one_tag_in_two_kinds_of_folder_is_two_metrics() {
    for (folders, expected) in
        [(["run_1", "run_2"], "loss=2"), (["train", "val"], "train/loss=1 val/loss=2")]
    {
        let dir = TempDir::new().unwrap();
        let mut run = Run::start(&dir, "loss", None);
        append(&dir, &format!("{}/metrics.csv", folders[0]), "step,loss\n1,1\n");
        run.read(false);
        append(&dir, &format!("{}/metrics.csv", folders[1]), "step,loss\n1,2\n");
        assert_eq!(run.read(true), expected);
    }
}

#[test]
fn a_report_outranks_a_file_and_a_file_outranks_text() {
    let dir = TempDir::new().unwrap();
    let mut run = Run::start(&dir, "return", None);
    run.print("::progress {\"metrics\": {\"zero\": 7}}\n", "return");
    append(&dir, EVENTS, undated());
    run.read(false);
    run.print("return=3\n{'double': '5', 'eval_acc': '0.90', 'eval_runtime': '1'}\n", "return");
    let expected = RECORDED.replace("zero=0", "eval_acc=0.9 zero=7");
    assert_eq!(run.read(true), expected);
}

#[test]
fn a_file_that_may_be_another_job_s_is_left_alone() {
    let dir = TempDir::new().unwrap();
    let mut runs = [(); 2].map(|()| Run::start(&dir, "loss", None));
    append(&dir, "metrics.csv", "step,loss\n1,1\n");
    for run in &mut runs {
        assert_eq!(run.read(true), "");
        assert!(lock(&run.notes)[0].ends_with("give the job a `workdir`"));
    }
}

#[test]
fn a_file_that_the_job_moves_or_removes_is_read_to_its_end() {
    let moved: fn(&Path) = |folder| fs::rename(folder, folder.with_file_name("final")).unwrap();
    for tidy in [moved, |folder| fs::remove_dir_all(folder).unwrap()] {
        let dir = TempDir::new().unwrap();
        let mut run = Run::start(&dir, "loss", None);
        append(&dir, "tmp/metrics.csv", "step,loss\n1,1\n");
        run.read(false);
        append(&dir, "tmp/metrics.csv", "2,9\n");
        tidy(&dir.path().join("tmp"));
        assert_eq!(run.read(true), "loss=9");
    }
}

#[test]
fn an_empty_cell_is_a_gap_only_in_a_table_that_has_gaps() {
    for (rows, expected) in
        [("1,1,2\n2,3,\n3,4,\n", "a=4 b=NaN"), ("1,1,\n1,,2\n2,3,\n", "a=3 b=2")]
    {
        let dir = TempDir::new().unwrap();
        let mut run = Run::start(&dir, "b", None);
        append(&dir, "metrics.csv", format!("step,a,b\n{rows}"));
        assert_eq!(run.read(true), expected);
    }
}
