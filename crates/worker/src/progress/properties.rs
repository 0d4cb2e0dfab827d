//! What holds for any output, wherever the reads cut it.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stoker_common::Progress;

use super::lines::Splitter;
use super::*;

/// The sizes of reads, which are used in turn.
fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..40usize, 1..6)
}

fn cut<'a>(output: &'a str, sizes: &[usize]) -> impl Iterator<Item = &'a [u8]> {
    let mut rest = output.as_bytes();
    sizes.iter().cycle().map_while(move |&size| {
        rest.split_off(..size.min(rest.len())).filter(|part| !part.is_empty())
    })
}

fn reports(output: &str, sizes: &[usize]) -> Vec<Result<Reading, String>> {
    let mut reader = Reader::new(&[]);
    cut(output, sizes).flat_map(|part| reader.feed(part)).collect()
}

fn outcome(output: &str, sizes: &[usize]) -> Progress {
    let mut merge = Merge::default();
    for report in reports(output, sizes) {
        merge.absorb(report.unwrap(), Duration::ZERO);
    }
    merge.progress()
}

/// A line or a table such as a job or a library prints, or one that only looks like it.
fn line() -> impl Strategy<Value = String> {
    prop_oneof![
        r#"::progress \{"step": [0-9]{1,3}(, "metrics": \{"[ab]": ([0-9]|NaN)\})?\}?"#,
        r"Epoch [0-3]/3",
        r"(Epoch [0-3]: |val: )?50%\|██ \| [0-9]/9 \[00:01<00:02, 3it/s(, loss=[0-9])?\]",
        r"[0-9]/9 ━━━ 1s 7ms/step - loss: 0\.[0-9]",
        r"\{'loss': '0\.[0-9]', 'epoch': [0-9]\}",
        r"-{10}\n\| time/ \| \|\n\|    total_timesteps \| [0-9]{3} \|\n-{10}",
        r"[a-z0-9/{}\[\]─\x1b ]{0,20}",
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_lines_that_have_ended_are_the_same(output in "[a\\]é\r\n]{0,60}", sizes in sizes()) {
        let (mut splitter, mut lines) = (Splitter::default(), Vec::new());
        for part in cut(&output, &sizes) {
            splitter.feed(part, |line, edge| lines.extend((!edge.is_open).then(|| line.to_vec())));
        }
        let (ended, _) = output.rsplit_once(['\r', '\n']).unwrap_or_default();
        let ended = ended.split(['\r', '\n']).filter(|it| !it.is_empty());
        prop_assert_eq!(lines, ended.map(Vec::from).collect::<Vec<_>>());
    }

    #[test]
    fn whole_lines_give_the_same_reports(
        lines in prop::collection::vec(line(), 0..12),
        end in "\r?\n",
        sizes in sizes(),
    ) {
        let output = lines.join(&end) + &end;
        prop_assert_eq!(reports(&output, &sizes), reports(&output, &[usize::MAX]));
    }

    #[test]
    fn redrawn_bars_end_at_their_last_frame(
        epochs in 1..4u64,
        length in 1..6u64,
        label in "Epoch (N/3|\\[N/3\\])",
        sizes in sizes(),
    ) {
        let bar = |epoch: u64| {
            let label = label.replace('N', &epoch.to_string());
            let frame =
                |n| format!("\r{label}: 50%|██ | {n}/{length} [00:01<00:02, 3it/s, loss={n}]");
            (0..=length).map(frame).collect::<String>() + "\n"
        };
        let output: String = (1..=epochs).map(bar).collect();
        let progress = outcome(&output, &sizes);
        prop_assert_eq!((progress.step, progress.total), (Some(epochs * length), Some(3 * length)));
        prop_assert_eq!(progress, outcome(&output, &[usize::MAX]));
    }

    #[test]
    fn a_frame_and_a_report_that_share_a_line_are_both_read(size in 1..100usize) {
        let output = "\r0/9 [00:00<?, ?it/s]\
                      \r4/9 [00:01<00:02, 3it/s, loss=1]::progress {\"metrics\": {\"a\": 2}}\n";
        let progress = outcome(output, &[size]);
        prop_assert_eq!((progress.step, progress.metrics.len()), (Some(4), 2));
    }

    #[test]
    fn no_library_overwrites_what_the_job_has_said(
        lines in prop::collection::vec(line(), 0..12),
        end in "[\r\n]",
        sizes in sizes(),
    ) {
        let others: Vec<_> = lines.into_iter().filter(|it| !it.starts_with("::")).collect();
        let said = r#"::progress {"step": 7, "metrics": {"loss": -1}}"#;
        let progress = outcome(&format!("{said}\n{}\n", others.join(&end)), &sizes);
        prop_assert_eq!((progress.step, progress.metric("loss")), (Some(7), Some(Metric(-1.0))));
    }

    #[test]
    fn libraries_add_only_so_many_metrics(names in prop::collection::vec("[a-z]{3}", 0..90)) {
        let frame = |name| format!("\r1/9 [00:01<00:02, 3it/s, {name}=1]\n");
        let output: String = names.iter().map(frame).collect();
        let distinct = names.iter().collect::<BTreeSet<_>>().len();
        prop_assert_eq!(outcome(&output, &[4096]).metrics.len(), distinct.min(Progress::MAX_METRICS));
    }
}
