//! The fixtures are what the libraries really printed; `tests/fixtures/record.py` makes them.

use std::time::Duration;

use stoker_common::{Gate, Progress};

use super::*;

/// The progress after each reading.
fn read_for(judged: &[String], output: &[u8], read_size: usize) -> Vec<Progress> {
    let (mut reader, mut merge) = (Reader::new(judged), Merge::new(judged));
    let statistics =
        |name| ["min({})", "max({})", "mean({})", "mean({}, 3)"].map(|it| it.replace("{}", name));
    merge.wanted.statistics = judged
        .iter()
        .flat_map(|it| statistics(it.as_str()))
        .map(|it| it.parse().unwrap())
        .collect();
    let readings = output.chunks(read_size).chain([&b"\n"[..]]).flat_map(|part| reader.feed(part));
    let states = readings.flatten().map(|reading| {
        merge.absorb(reading, Duration::ZERO);
        merge.progress()
    });
    [Progress::default()].into_iter().chain(states).collect()
}

fn read(output: &[u8], read_size: usize) -> Vec<Progress> {
    read_for(&[], output, read_size)
}

/// Why the output fails the gate, or `passed`.
fn verdict(gate: &str, output: &str) -> String {
    let gate: Gate = gate.parse().unwrap();
    let states = read_for(std::slice::from_ref(&gate.statistic.metric), output.as_bytes(), 4096);
    gate.miss(states.last().unwrap()).unwrap_or("passed".to_owned())
}

fn bar(postfix: &str) -> String {
    format!("\r100%|##| 2/2 [00:01<00:00, 2.00it/s, {postfix}]\n")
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
            "12/? train loss=0.5",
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
    let reported: String = (0..100).map(|n| format!(r#""r{n}": 1, "#)).collect();
    let log = format!("{{{entries}'score': 2, 'epoch': 1}}\n");
    let report = format!("::progress {{\"metrics\": {{{reported}\"z/own\": 3}}}}\n");
    assert_eq!(last(&format!("{log}{report}")).matches(" r").count(), 64);
    assert_eq!(verdict("score < 0", &format!("{report}{log}{report}")), "score is 2");
    assert_eq!(verdict("own < 0", &format!("{log}{report}")), "own is 3");
}

#[test]
fn a_number_is_read_whole_or_not_at_all() {
    for (text, value) in [
        ("1,212.5", "1212.5"),
        ("-1,212,000", "-1212000"),
        ("1_000", "1000"),
        ("1.2k", "1200"),
        ("2.5e+3", "2500"),
        ("−0.5", "-0.5"),
        (".5", "0.5"),
        ("[21.]", "21"),
        ("0.5±0.1", "0.5"),
        ("np.float32(0.5)", "0.5"),
        ("array([0.5], dtype=float32)", "0.5"),
        ("tensor(0.5, device='cuda:0', grad_fn=<NllLossBackward0>)", "0.5"),
        ("-inf", "-inf"),
    ] {
        for output in [bar(&format!("x={text}, y=1")), format!("got x: {text}, and y: 1.\n")] {
            assert_eq!(verdict("x > 1e9", &output), format!("x is {value}"), "{output}");
        }
    }
    for text in [
        "0,5",
        "0,212",
        "12,12",
        "[1, 2]",
        "tensor([1., 2.])",
        "9/10",
        "1:30",
        "5ms",
        "1.2.3",
        "None",
    ] {
        for output in [bar("x=0.25") + &bar(&format!("x={text}")), format!("x: 0\nx: {text}\n")] {
            assert_eq!(
                verdict("x < 1e9", &output),
                "the last value of x was null or unreadable",
                "{output}"
            );
        }
    }
}

#[test]
fn a_garbled_report_spoils_a_metric_however_the_gate_spells_it() {
    let output = "val loss: 1\n::progress {'metrics': {'Val Loss': 9}}\n";
    assert_eq!(
        verdict("val_loss < 2", output),
        "the last value of val_loss was null or unreadable"
    );
}

#[test]
fn a_name_is_the_same_to_every_reader() {
    for name in [
        "Val Loss",
        "val/mAP_50:95",
        "metrics/mAP50(B)",
        "acc@1",
        "top 5",
        "rouge-l",
        "AP@0.5:0.95",
    ] {
        for output in [
            bar(&format!("a=1, {name}=0.25")),
            format!("\rrun ({name}=0.25): 100%|##| 2/2 [00:01<00:00, 2.00it/s]\n"),
            format!("2/2 ━━ 1s 7ms/step - a: 1 - {name}: 0.25\n"),
            format!("Epoch 0/0 ━━ 2/2 0:00:00 • 0:00:00 1.70it/s a: 1.000 {name}: 0.250\n"),
            format!("{{'{name}': 0.25, 'eval_runtime': 1}}\n"),
            format!("***** test metrics *****\n  {name}   =   0.25\n"),
            format!("  Test metric   DataLoader 0\n-----------\n  {name}    0.25\n"),
        ] {
            let progress = read(output.as_bytes(), 4096).pop().unwrap();
            assert_eq!(progress.metrics.get(name), Some(&Metric(0.25)), "{output}");
        }
    }
    let wrapped =
        "Epoch 0/0 ━━ 2/2 0:00:00 • 0:00:00 1.70it/s Val\n          Loss:\n          2.500\n";
    assert_eq!(last(wrapped), "2/2 Val Loss=2.5 epoch=0");
    assert_eq!(last(&bar("val/loss=1, val_loss=2")), "2/2 val/loss=1 val_loss=2");
}

#[test]
fn what_a_launcher_or_a_logger_puts_before_a_line_changes_nothing() {
    for name in ["sb3", "keras_lines", "lightning_rich", "trainer_diverged"] {
        let output = String::from_utf8(recording(name)).unwrap() + "::progress {\"total\": 999}\n";
        for prefix in [
            "[rank0]: ",
            "[default0]:",
            "[1,0]<stdout>:",
            " 0: ",
            "worker-0: ",
            "\x1b[36m(RayTrainWorker pid=81, ip=10.0.0.1)\x1b[0m ",
            "INFO:root:",
            "2026-01-02T03:04:05.678Z ",
            "2026-01-02 03:04:05,678 - train - INFO - ",
            "01/02/2026 03:04:05 - INFO - __main__ - ",
            "2026-01-02 03:04:05.678 | INFO     | __main__:main:12 - ",
            "[2026-01-02 03:04:05,678][__main__][INFO] - ",
            "[INFO|trainer.py:123] 2026-01-02 03:04:05,678 >> ",
            "I0102 03:04:05.678901 1234 train.py:12] ",
        ] {
            let prefixed: String = output.lines().map(|line| format!("{prefix}{line}\n")).collect();
            assert_eq!(last(&prefixed), last(&output), "{name} after {prefix}");
        }
    }
}

#[test]
fn one_epoch_s_bar_or_a_side_task_s_is_not_the_run_s() {
    let drawn = |label: &str, total: u64, postfix: &str| {
        let frame = |done| format!("\r{label}50%|# | {done}/{total} [00:01<00:00, 2it/s{postfix}]");
        frame(0) + &frame(total) + "\n"
    };
    for (output, expected) in [
        (
            drawn("   2/10   6.7G   1.4   640: ", 16, "") + &drawn("  Class  mAP50-95): ", 8, ""),
            "32/160 epoch=2",
        ),
        (drawn("train [2/10]: ", 16, ""), "32/160 epoch=2"),
        (drawn("Epoch 2/2 (saved best): ", 16, ", a=1"), "32/32 a=1 epoch=2"),
        (drawn("Epoch 2/2 val loss 0.5: ", 16, ", a=1"), "32/32 a=1 epoch=2"),
        (drawn("Epoch 2/2 | val loss: 0.5: ", 16, ""), "32/32 epoch=2 val loss=0.5"),
        ("== Starting epoch 2 of 10 ==\n".to_owned() + &drawn("", 16, ""), "32/160 epoch=2"),
        (drawn("train: ", 16, "").repeat(3), "48/?"),
        (drawn("train: ", 16, ", a=1") + &drawn("Sampling: ", 1000, ""), "16/16 a=1"),
        (drawn("Epoch 1/9: ", 16, "") + &drawn("FID: ", 50, ", fid=3"), "16/144 epoch=1 fid=3"),
        (drawn("Building vocab: ", 900, "") + &drawn("train: ", 16, ""), "16/16"),
    ] {
        assert_eq!(last(&output), expected, "{output}");
    }
}

#[test]
fn every_column_of_a_table_of_results_is_kept() {
    let table = "┃ Test metric ┃ DataLoader 0 ┃ DataLoader 1 ┃\n┡━━━━━━━━━━━━━╇━━━━━━━━━━━━━━╇━━━━━━━━━━━━━━┩\n\
                 │  test/acc   │     0.9      │     0.2      │\n│   ood f1    │              │     0.5      │\n";
    let expected = "?/? ood f1=0.5 test/acc/dataloader_idx_0=0.9 test/acc/dataloader_idx_1=0.2";
    assert_eq!(last(table), expected);
    assert_eq!(last(&table.replace(['┃', '│'], " ").replace(['┡', '╇', '┩', '━'], "-")), expected);
}

#[test]
fn a_plain_pair_is_read_for_a_name_that_is_judged() {
    let earlier = "loss=1\n";
    for (line, expected) in [
        ("step 5 | lr 3 | loss = 2 | took: 3s", "loss is 2"),
        ("Done (final Loss: 2).", "loss is 2"),
        (r#"{"step": 1, "loss": 2}"#, "loss is 2"),
        ("mode=fast loss=2", "loss is 2"),
        ("......loss=2", "loss is 2"),
        ("\r1/9 [00:01<00:02, 3it/s]loss: 2", "loss is 2"),
        ("val_loss=2 lossy=2 loss_scale=2 --loss=2", "loss is 1"),
        ("best loss: 2, target val loss: 2", "loss is 1"),
        ("saved epoch=3-loss=2.ckpt and loss=2.pt", "loss is 1"),
        ("+ echo loss=2", "loss is 1"),
        ("  loss = F.mse_loss(a, b)", "loss is 1"),
        ("Epoch 2 Loss: 2, Val Loss: 3", "loss is 2"),
        ("\r9/9 [00:01<00:00, 3it/s, Loss=2]", "loss is 2"),
        ("result: (loss=2)", "loss is 2"),
        ("Best model at epoch 3, loss: 2", "loss is 1"),
        ("Test: loss: 2", "loss is 1"),
        ("loss: nan%", "loss is NaN"),
        ("loss=", "the last value of loss was null or unreadable"),
    ] {
        assert_eq!(verdict("loss < 0", &format!("{earlier}{line}\n")), expected, "{line}");
    }
    assert_eq!(verdict("val_loss < 0", "Epoch 1 train loss: 1 val loss: 2\n"), "val_loss is 2");
    assert_eq!(
        verdict("loss < 9", "train loss: 1\nval loss: 2\n"),
        "loss may be train loss or val loss"
    );
    assert_eq!(verdict("reward > 0", "target reward: 195\n"), "reward was never reported");
    assert_eq!(verdict("loss < 0", &format!("{} loss=2\n", ".".repeat(200_000))), "loss is 2");
    assert_eq!(last("loss=1\n"), "?/?");
}

#[test]
fn a_part_of_the_run_that_a_line_names_is_part_of_its_names() {
    for line in [
        "val Loss: 9 Acc: 2",
        "Val: loss=9 acc=2",
        "[val] acc: 2",
        "Validation set - Acc: 2",
        "Epoch: 3 | train loss: 9, acc: 7 | validation loss: 9, acc: 2",
        "[3] valid_0's acc: 2  training's acc: 7",
    ] {
        assert_eq!(verdict("val_acc < 0", &format!("{line}\n")), "val_acc is 2", "{line}");
    }
    assert_eq!(
        verdict("acc > 0", "Test: acc: 1\nTrain: acc: 2\n"),
        "acc may be test acc or train acc"
    );
}

#[test]
fn the_first_of_two_numbers_is_not_the_value() {
    for text in
        ["0.2012 (0.9123)", "45 / 100", "45 out of 100", "0.1 -> 0.9", "[nan nan]", "--", ""]
    {
        let verdict = verdict("x < 99", &format!("x: 0\nx: {text}\n"));
        assert_eq!(verdict, "the last value of x was null or unreadable", "{text}");
    }
    assert!(verdict("x > 0.9", "x: 54 %\n").contains("a percentage or a fraction"));
    assert_eq!(verdict("x < 0", "x: 2 (best 1) / y: 3\n"), "x is 2");
}

#[test]
fn a_frame_that_tqdm_has_cut_short_counts_and_gives_no_part_of_a_number() {
    let whole = "\r1/3 [00:01<00:02, 3.00it/s, acc=0.512, loss=0.125]";
    for cut in ["0", "0.9", "3.00i", "<00:0", "acc=0.512, lo"] {
        let frame = "\r3/3 [00:01<00:00, 3.00it/s, acc=0.512, loss=0.987";
        let output = format!("{whole}{}\n", &frame[..frame.rfind(cut).unwrap() + cut.len()]);
        assert_eq!(
            verdict("loss < 1", &output),
            "the last value of loss was null or unreadable",
            "{output}"
        );
        assert!(last(&output).starts_with("3/3 "), "{output}");
    }
}

#[test]
fn a_gate_passes_only_on_digits_that_decide_it() {
    let sb3 = "----------\n| rollout/ | |\n|    ep_rew_mean | 195 |\n----------\n";
    for (gate, output, expected) in [
        ("x < 0.0001", &*bar("x=0.000"), "x was printed as 0 ± 5.000e-4, too few digits to tell"),
        ("x < 0.001", &bar("x=0.000"), "passed"),
        ("x >= 12.29", &bar("x=12.30"), "x was printed as 12.3 ± 0.05, too few digits to tell"),
        ("reward >= 195", sb3, "reward was printed as 195 ± 0.5, too few digits to tell"),
        ("reward >= 194.5", sb3, "passed"),
        ("x == 3", "x=3\n", "passed"),
        (
            "x >= 0.5",
            "{'x': '0.5', 'eval_runtime': '1'}\n",
            "x was printed as 0.5 ± 5.000e-5, too few digits to tell",
        ),
        ("x >= 0.5", "{'x': 0.5, 'eval_runtime': 1}\n", "passed"),
        ("x >= 0.5", "::progress {\"metrics\": {\"x\": 0.5}}\n", "passed"),
        (
            "x > 0.9",
            "x: 12%\n",
            "x was printed as 12%, and the gate may mean a percentage or a fraction",
        ),
        ("x > 90", "x: 92.5%\n", "passed"),
    ] {
        assert_eq!(verdict(gate, output), expected);
    }
}

#[test]
fn an_earlier_report_never_stands_in_for_a_last_one_that_cannot_be_read() {
    let after = |last: &str| {
        verdict("loss < 1", &format!("::progress {{\"metrics\": {{\"loss\": 0}}}}\n{last}\n"))
    };
    for last in [
        r#"::progress {"metrics": {"loss": null}}"#,
        r#"::progress {"metrics": {"loss": "tensor(9.)"}}"#,
        r#"::progress {"metrics": {"loss": }}"#,
        r#"::progress {"metrics": {"lo"#,
        r#"::progress {"loss": 9}"#,
        "::progress {'metrics': {'loss': 9}}",
    ] {
        assert_eq!(after(last), "the last value of loss was null or unreadable", "{last}");
    }
    for last in [
        r#"epoch 2... ::progress {"metrics": {"loss": 9}} ok"#,
        r#"::progress {"step": 2}::progress {"metrics": {"loss": 9}}"#,
        "\x1b[32m::progress {\"metrics\": {\"loss\": 9}}\x1b[0m",
    ] {
        assert_eq!(after(last), "loss is 9", "{last}");
    }
    assert_eq!(after("::progress {'step': 3}"), "passed");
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
        output in "(\r|\n| \\[|\\]|\\||%|/|=|:|,| |é|−|\\(|\\)|\\.|::progress |DataLoader 0|  |━| • |it/s|s/step| - |Epoch |loss|\
                   00:01|[0-9]{1,25}|\\{'|': |\\}|\n----------\n\\| ){0,60}",
    ) {
        let progress = read_for(&["loss".to_owned()], output.as_bytes(), 5).pop().unwrap();
        proptest::prop_assert_eq!(progress.clone().tamed(), progress);
    }
}

#[test]
fn a_statistic_is_over_every_value_and_counts_a_bar_s_only_once() {
    let report = |value: &str| format!("::progress {{\"metrics\": {{\"a\": {value}}}}}\n");
    let reports = |values: &[&str]| values.iter().map(|it| report(it)).collect::<String>();
    let long: String = (1..=5000).map(|it| report(&(it % 1000).to_string())).collect();
    for (gate, output, expected) in [
        ("mean(a) < 0", long.clone(), "mean(a) is 499.5"),
        ("max(a) < 0", long, "max(a) is 999"),
        ("mean(a, 3) < 0", reports(&["100", "1", "4", "4"]), "mean(a, 3) is 3"),
        ("mean(a, 3) < 0", reports(&["1", "null", "2"]), "mean(a, 3) is 1.5"),
        ("mean(a, 3) >= 0.1", reports(&["0.1", "0.1", "0.1"]), "passed"),
        ("mean(a, 3) > 0", reports(&["NaN", "1", "1", "1"]), "passed"),
        ("min(a) < 5", reports(&["1", "NaN", "2"]), "min(a) is NaN"),
        ("min(a) < 5", reports(&["1", "null"]), "the last value of a was null or unreadable"),
        (
            "min(a) < 0.5",
            "a=0.50\na=0.912\n".into(),
            "min(a) was printed as 0.5 ± 0.005, too few digits to tell",
        ),
        (
            "mean(a, 3) < 0",
            ["a=1.25", "a=3.25", "a=3.25", "a=3.25"].map(bar).concat(),
            "mean(a, 3) is 2.25",
        ),
        ("min(a) < 0", "a=0.125\n".to_owned() + &report("7"), "min(a) is 7"),
    ] {
        assert_eq!(verdict(gate, &output), expected);
    }
}

#[test]
fn the_reward_that_stable_baselines_both_prints_and_logs_is_counted_once() {
    let mut merge = Merge::new(&["reward".into()]);
    let mean: stoker_common::Statistic = "mean(reward, 5)".parse().unwrap();
    merge.wanted = Wanted { statistics: vec![mean.clone()], pruned_by: Some(mean.clone()) };
    for (source, step, value) in
        [(Source::Library, 1, 10.0), (Source::TensorBoard, 1, 10.0), (Source::TensorBoard, 2, 40.0)]
    {
        let reading = Reading::of(source, vec![(ALIAS.0.into(), Value::exact(value))]);
        merge.absorb(Reading { step: Some(step), ..reading }, Duration::ZERO);
    }
    let progress = merge.progress();
    assert_eq!(
        (mean.value(&progress), merge.trail(&progress).last()),
        (Some(25.0), Some((2, 25.0)))
    );
}

#[test]
fn a_bar_s_value_for_each_step_counts_when_it_repeats_and_one_for_each_epoch_does_not() {
    let drawn = |value: fn(u32) -> u32| {
        let frame =
            |step, value| format!("\r 10%|#| {step}/99 [00:01<00:09, 2.00it/s, a={value}.25]");
        // As tqdm does, it draws each value when it is set, and again when the step is done.
        (0..60)
            .map(|step| frame(step, value(step)) + &frame(step + 1, value(step)))
            .collect::<String>()
    };
    assert_eq!(verdict("mean(a, 3) < 0", &drawn(|step| step)), "mean(a, 3) is 58.25");
    assert_eq!(verdict("mean(a, 3) < 0", &drawn(|step| step.min(30))), "mean(a, 3) is 30.25");
    assert_eq!(verdict("mean(a, 3) < 0", &drawn(|step| step / 20)), "mean(a, 3) is 1.25");
}
