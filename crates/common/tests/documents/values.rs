//! What holds for every value that is written as text.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use stoker_common::{
    AttemptId, Bytes, Cpus, Day, Digest, Duration, EnvName, Gate, GpuMemory, JobId, Metric,
    Priority, Progress, Project, Ranking, Timestamp,
};

const DAY: u64 = 86_400_000;
/// In the year 9999.
const LAST_MILLISECOND: u64 = 253_400_000_000_000;

/// A record is stored as text, so whatever is accepted must read back as it was.
fn reads_back<T>(text: &str) -> Result<(), TestCaseError>
where
    T: FromStr<Err = String> + Display + Debug + PartialEq,
{
    if let Ok(value) = text.parse::<T>() {
        prop_assert_eq!(value.to_string().parse(), Ok(value));
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_duration_is_the_sum_of_its_parts(
        parts in prop::collection::vec((0..500u64, select(&[
            ("ms", 1), ("s", 1000), (" Min", 60_000), (" hours ", 3_600_000), ("D", DAY),
        ][..])), 1..5),
    ) {
        let text: String = parts.iter().map(|(n, (unit, _))| format!("{n}{unit}")).collect();
        let sum = parts.iter().map(|(n, (_, size))| n * size).sum();
        prop_assert_eq!(text.parse(), Ok(Duration::from_millis(sum)));
        reads_back::<Duration>(&text)?;
    }

    #[test]
    fn timestamps_read_back_and_sort_as_their_text_does(
        millis in prop::array::uniform2(0..LAST_MILLISECOND),
    ) {
        let [a, b] = millis.map(Timestamp::from_millis);
        prop_assert_eq!(a.to_string().parse(), Ok(a));
        prop_assert_eq!(a.to_string().cmp(&b.to_string()), a.cmp(&b));
    }

    #[test]
    fn a_day_holds_its_instants_and_is_in_its_month(millis in 0..LAST_MILLISECOND - 31 * DAY) {
        let time = Timestamp::from_millis(millis);
        let day = Day::of(time);
        prop_assert_eq!(time.to_string()[..10].parse(), Ok(day));
        prop_assert!((day.start()..day.next().start()).contains(&time));
        let month = day.month();
        prop_assert!(month.contains(&day));
        prop_assert!([month.start, month.end].iter().all(|it| it.to_string().ends_with("-01")));
    }

    #[test]
    fn any_amount_that_is_accepted_reads_back(
        number in "[0-9]{1,19}(\\.[0-9]{0,6})?",
        unit in "( ?[kKmMgGtT]i?[bB]?|B)?",
    ) {
        let text = format!("{number}{unit}");
        reads_back::<Bytes>(&text)?;
        reads_back::<GpuMemory>(&text)?;
        reads_back::<Cpus>(&text)?;
    }

    #[test]
    fn a_fraction_of_a_unit_is_exact(n in 0..1u64 << 32) {
        let number = format!("{}.{:03}", n / 1000, n % 1000);
        prop_assert_eq!(format!("{number}GB").parse(), Ok(Bytes(n * 1_000_000)));
        prop_assert_eq!(number.parse::<Cpus>(), format!("{n}m").parse());
    }

    #[test]
    fn a_gate_keeps_its_metric_and_its_exact_bound(
        metric in "[a-zé][a-z0-9/_. -]{0,20}[a-z]",
        sign in select(&[">=", ">", "<=", "<", "==", "!="][..]),
        space in " {0,2}",
        bound in prop::num::f64::NORMAL | prop::num::f64::ZERO | prop::num::f64::NEGATIVE
            | prop::num::f64::POSITIVE,
    ) {
        let text = format!("{metric}{space}{sign}{space}{bound:e}");
        let gate: Gate = text.parse().unwrap();
        prop_assert_eq!(&gate.statistic.metric, &metric);
        let run = Progress { metrics: [(metric.clone(), Metric(bound))].into(), ..Progress::default() };
        prop_assert_eq!(gate.miss(&run).is_none(), [">=", "<=", "=="].contains(&sign));
        reads_back::<Gate>(&text)?;
        let best = [('>', "max"), ('<', "min")].into_iter().find(|it| sign.starts_with(it.0));
        let ranking = best.map(|(_, end)| format!("{end} {metric}").parse().unwrap());
        prop_assert_eq!(gate.ranking(), ranking);
    }

    #[test]
    fn any_ranking_or_priority_that_is_accepted_reads_back(
        ranking in " ?(max|MIN) {1,2}\\PC{0,10}",
        priority in " ?([+-]?[0-9]{1,4}|Low|normal|HIGH)",
    ) {
        reads_back::<Ranking>(&ranking)?;
        reads_back::<Priority>(&priority)?;
    }

    #[test]
    fn a_name_is_kept_as_written_and_is_safe_in_a_subject_a_path_and_a_shell(
        text in "[a-z0-9_]{0,3}[ -~é\\n]?[a-z0-9_]{0,3}",
    ) {
        let is_plain = !text.is_empty() && !text.contains(|c| " .*>/\\%?#=$é\n".contains(c));
        if let Ok(project) = text.parse::<Project>() {
            prop_assert!(is_plain && project.as_str() == text);
        }
        if let Ok(name) = text.parse::<EnvName>() {
            prop_assert!(is_plain && name.as_str() == text && !text.as_bytes()[0].is_ascii_digit());
        }
    }

    #[test]
    fn ids_and_digests_read_back_and_no_part_of_one_does(
        bits: u64,
        number: u32,
        hash: [u8; 32],
        cut in 1..10usize,
    ) {
        let (job, digest) = (JobId::from_bits(bits), Digest::of(&hash));
        let attempt = AttemptId::new(job, number);
        prop_assert_eq!(attempt.to_string().parse(), Ok(attempt));
        prop_assert!(job.to_string()[..cut].parse::<JobId>().is_err());
        prop_assert!(digest.to_string()[..71 - cut].parse::<Digest>().is_err());
        prop_assert_eq!(digest.to_string().parse(), Ok(digest));
    }
}
