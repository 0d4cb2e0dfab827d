//! The fixtures are what the libraries really printed; `tests/fixtures/record.py` makes them.

use super::*;

/// The progress after each report.
fn read(output: &[u8], read_size: usize) -> Vec<Progress> {
    let (mut reader, mut states) = (Reader::default(), vec![Progress::default()]);
    for part in output.chunks(read_size).chain([&b"\n"[..]]) {
        reader.feed(part, |report| {
            let (report, last) = (report.unwrap(), states.last().unwrap().clone());
            let mut progress = Progress { total: report.total, ..last };
            assert!(progress.absorb(report));
            states.push(progress);
        });
    }
    states
}

fn spell(progress: &Progress) -> String {
    let count = |count: Option<u64>| count.map_or("?".to_owned(), |count| count.to_string());
    let metrics = progress.metrics.iter().map(|(name, value)| format!(" {name}={value}"));
    format!("{}/{}{}", count(progress.step), count(progress.total), metrics.collect::<String>())
}

fn last(output: &str) -> String {
    spell(read(output.as_bytes(), 4096).last().unwrap())
}

fn recording(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}.log", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Also checks that the count never goes back, and that the size of reads makes no difference.
#[track_caller]
fn assert_recording(name: &str, least_steps: usize, expected: &str) {
    let output = recording(name);
    for read_size in [1, 7, 1 << 16] {
        let states = read(&output, read_size);
        assert_eq!(spell(states.last().unwrap()), expected, "{name}");
        let mut steps: Vec<_> = states.iter().filter_map(|progress| progress.step).collect();
        steps.dedup();
        assert!(steps.is_sorted() && steps.len() >= least_steps, "{name}: {steps:?}");
    }
}

#[test]
fn tqdm() {
    assert_recording("tqdm_steps", 6, "60/60 grad=NaN loss=0.0167 lr=3.000e-5");
    assert_recording("tqdm_nested", 4, "3/3 loss=0.0167");
    assert_recording("tqdm_epochs", 9, "60/60 epoch=3 loss=0.333");
}

#[test]
fn stable_baselines3() {
    let metrics = "reward=29.5 rollout/ep_len_mean=29.5 rollout/ep_rew_mean=29.5 time/fps=866 \
                   train/approx_kl=0.00441 train/clip_fraction=0.00391 train/clip_range=0.2 \
                   train/entropy_loss=-0.684 train/explained_variance=0.0515 \
                   train/learning_rate=3.000e-4 train/loss=65.8 train/n_updates=20 \
                   train/policy_gradient_loss=-0.00961 train/value_loss=132";
    assert_recording("sb3", 3, &format!("768/? {metrics}"));
    let live = read(&recording("sb3_live"), 4096);
    assert!(
        live.iter().any(|it| it.step < Some(768)
            && it.total == Some(768)
            && it.metric("reward").is_some())
    );
    assert!(spell(live.last().unwrap()).starts_with("768/768 reward=29.5 "));
    assert_recording("sb3_bar", 3, &format!("768/768 {}", metrics.replace("866", "1095")));
}

#[test]
fn keras() {
    let expected = "48/48 accuracy=0.4512 epoch=3 eval_accuracy=0.44 eval_loss=0.7456 loss=0.7457 \
                    val_accuracy=0.4219 val_loss=0.7547";
    assert_recording("keras_fit", 6, expected);
    assert_recording("keras_lines", 3, expected);
}

#[test]
fn lightning() {
    let metrics = "epoch=2 test_loss=0.05645 train_loss=0.063 val_loss=0.056";
    assert_recording("lightning_rich", 1, &format!("30/30 {metrics}"));
    assert_recording("lightning_live", 31, &format!("30/30 {metrics}"));
    let metrics = "epoch=2 test_loss=0.05645 train_loss=0.0629 val_loss=0.0565";
    assert_recording("lightning_tqdm", 31, &format!("30/? {metrics}"));
}

#[test]
fn hugging_face_s_trainer() {
    assert_recording(
        "trainer",
        6,
        "30/30 epoch=3 eval_loss=0.6932 grad_norm=0.0662 learning_rate=3.333e-4 loss=0.6946 \
         train_loss=0.6952",
    );
    assert_recording(
        "trainer_diverged",
        0,
        "?/? epoch=3 eval_loss=NaN grad_norm=NaN learning_rate=3.333e28 loss=0 train_loss=0.06918",
    );
}

#[test]
fn other_ways_of_writing_them_are_read() {
    for (output, expected) in [
        (
            "\r12it [00:01,  2.50s/it, train loss=tensor(0.5, device='cuda:0')]",
            "12/? train_loss=0.5",
        ),
        (
            "\rEpoch [2/4] loss: 0.25, acc=91%:  50%|## | 1.00k/2.00k [00:01<00:01, 9it/s]",
            "3000/8000 acc=91 epoch=2 loss=0.25",
        ),
        ("\rValidation: 100%|#| 5/5 [00:01<00:00, 5it/s, loss=2]\n", "?/? val_loss=2"),
        (
            "\rEpoch: 1 Train: 100%|#| 9/9 [00:01<00:00, 5it/s, loss=1]\n\
             \rEpoch: 1 Val: 100%|#| 4/4 [00:01<00:00, 5it/s, loss=2]\n",
            "9/? epoch=1 loss=1 val_loss=2",
        ),
        (
            "\rEpoch 1/2: 100%|#| 9/9 [00:01<00:00, 5it/s, loss=1]\n\
             \r100%|#| 4/4 [00:01<00:00, 5it/s, loss=2]\n",
            "9/18 epoch=1 eval_loss=2 loss=1",
        ),
        (
            "Epoch 1/1\n3/3 ━━ 0s 8ms/step - loss: 2\nEpoch 1: saving model\n\
             3/3 ━━ 0s 9ms/step - loss: 1 - val_loss: 3\n",
            "3/3 epoch=1 loss=1 val_loss=3",
        ),
        (
            "\r100%|#| 60/60 [00:01<00:00, 5it/s]\n{'train_runtime': 1, 'epoch': 3}\n\
             \r 0%| | 0/5 [00:00<?, ?it/s]\r100%|#| 5/5 [00:01<00:00, 5it/s]\n",
            "60/60 epoch=3",
        ),
        ("Epoch 2/2\n 4/10 [===>....] - ETA: 1s - loss: nan\n", "14/20 epoch=2 loss=NaN"),
        (
            "{'loss': 0.69, 'grad_norm': inf, 'epoch': 0.5}\n",
            "?/? epoch=0.5 grad_norm=Infinity loss=0.69",
        ),
        (
            "────\n   Test metric    DataLoader 0\n────\n   test_acc    0.75\n────\n\
             step 5\ntook 6\n",
            "?/? test_acc=0.75",
        ),
    ] {
        assert_eq!(last(output), expected);
    }
}

#[test]
fn what_only_looks_like_progress_is_not() {
    let output = "{'lr': 0.1, 'epochs': 10}\n{'val_loss': 0.1}\npaper: {'loss': 1, 'epoch': 9}\n\
                  GET /a/b [12:00:01, ok] 3/4\n1/2 done - cost: 5\n\
                  ------------\n| total | 12 |\n------------\n\
                  \rmodel.bin: 50%|# | 1.00G/2.00G [00:01<00:01, 900MB/s]\n\
                  \rMap: 100%|##| 10/10 [00:00<00:00, 9 examples/s]\n\
                  + echo ::progress {\"step\": 5}\n::progressive {}\n";
    assert_eq!(last(output), "?/?");
}

#[test]
fn what_the_job_says_is_not_overwritten_by_a_library() {
    let bar = "\r 40%|## | 4/10 [00:01<00:01, 9it/s, loss=3, lr=1]\n";
    let said = |json: &str| last(&format!("{bar}::progress {json}\n{bar}"));
    assert_eq!(said(r#"{"step": 7, "metrics": {"loss": 2}}"#), "7/? loss=2 lr=1");
    assert_eq!(said(r#"{"total": 50}"#), "4/50 loss=3 lr=1");
}

#[test]
fn a_library_s_many_metrics_leave_room_for_those_that_count() {
    let entries: String = (0..100).map(|n| format!("'m{n}_loss': 1, ")).collect();
    let (mut reader, mut progress) = (Reader::new(&["score".to_owned()]), Progress::default());
    let output = format!(
        "{{{entries}'score': 2, 'epoch': 1}}\n::progress {{\"metrics\": {{\"own\": 3}}}}\n"
    );
    reader.feed(output.as_bytes(), |report| assert!(progress.absorb(report.unwrap())));
    assert_eq!(
        ["score", "own"].map(|it| progress.metric(it)),
        [Some(Metric(2.0)), Some(Metric(3.0))]
    );
}

#[test]
fn a_report_is_found_however_the_output_is_cut() {
    let output =
        b"\xff\xfe\n::progress {\"step\": 12, \"total\": 5e3, \"metrics\": {\"a\": 1.5}}\r\nend";
    for read_size in 1..=output.len() {
        assert_eq!(
            read(output, read_size).iter().map(spell).collect::<Vec<_>>(),
            ["?/?", "12/5000 a=1.5"]
        );
    }
}

#[test]
fn a_report_counts_after_a_redrawn_bar_and_after_an_endless_line() {
    assert_eq!(last("\r 40%|####  | 4/10::progress {\"step\": 4}\n"), "4/?");
    assert_eq!(
        last(&format!("::progress {}\n::progress {{\"step\": 2}}\n", " ".repeat(1 << 20))),
        "2/?"
    );
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn no_output_upsets_the_reader_or_goes_past_its_limits(
        output in "(\r|\n| \\[|\\]|\\||%|/|=|:|,| |é|━| • |it/s|s/step| - |Epoch |loss|\
                   00:01|[0-9]{1,25}|\\{'|': |\\}|\n----------\n\\| ){0,60}",
    ) {
        let progress = read(output.as_bytes(), 5).pop().unwrap();
        proptest::prop_assert_eq!(progress.clone().tamed(), progress);
    }
}
