//! The files that a CI system reads a run's results from.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use stoker_common::api::{Comparison, Setting, Sweep};
use stoker_common::document::Invalid;
use stoker_common::layout::Markup;
use stoker_common::{Duration, Job, Reason, State, Statistic, joined, printable};

use crate::render;

/// GitLab refuses a larger dotenv report, unless its limits have been raised.
const MAX_VARIABLES: usize = 20;
const MAX_DOTENV: usize = 5000;

fn unwritable(folder: &Path) -> impl Fn(std::io::Error) -> Invalid {
    |error| Invalid::new("--reports", format!("cannot write to {}: {error}", folder.display()))
}

/// Makes sure, before a GPU is paid for, that there is somewhere to put them.
pub(crate) fn prepare(folder: &Path) -> Result<(), Invalid> {
    let trial = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    trial.map(drop).map_err(unwritable(folder))
}

pub(crate) fn write(
    folder: &Path,
    jobs: &[Job],
    comparisons: &[Comparison],
) -> Result<(), Invalid> {
    let first = Sweep::each(jobs).next().unwrap_or_default();
    let Some(best) = Sweep::ranked(first, None).into_iter().next().map(averaged) else {
        return Ok(());
    };
    let suites = Sweep::each(jobs).flat_map(|jobs| {
        let has_passed = Sweep::decider(jobs).is_some_and(|it| it.state == State::Succeeded);
        jobs.iter()
            .map(move |job| test_suite(job, has_passed || job.reason == Some(Reason::Pruned)))
    });
    let junit = Report::unnamed().add_test_suites(suites).to_string();
    let junit = junit.map_err(std::io::Error::other).map_err(unwritable(folder))?;
    let report = joined(comparisons.iter().map(|it| it.render(Markup::Markdown) + "\n"), "\n");
    let files = [
        ("result.env", dotenv(&best)),
        ("junit.xml", junit),
        ("metrics.txt", metrics(&best)),
        ("report.md", report),
    ];
    let write = |(name, text)| std::fs::write(folder.join(name), text);
    files.into_iter().try_for_each(write).map_err(unwritable(folder))
}

/// A setting's best run, with the setting's state, and with the mean of each metric over its seeds.
/// Its statistics are among its metrics, named like `mean_reward_20`.
fn averaged(setting: Setting) -> Job {
    let (decider, mut job) =
        (setting.decider(), setting.best(setting.decider().rank.as_ref()).clone());
    let lasts = job.progress.metrics.keys().map(|name| Statistic::last(name));
    let all = job.judged().filter(|it| !it.is_last()).cloned().chain(lasts);
    job.progress.metrics =
        all.filter_map(|it| Some((name_of(&it), setting.summary(&it)?.mean))).collect();
    Job { state: decider.state, reason: decider.reason, ..job }
}

fn name_of(statistic: &Statistic) -> String {
    let function = statistic.function.filter(|_| !statistic.is_last()).map(|it| it.to_string());
    let parts =
        [function, Some(statistic.metric.clone()), statistic.window.map(|it| it.to_string())];
    joined(parts.into_iter().flatten(), "_")
}

/// Letters, digits and `_`.
fn identifier(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// A metric's name as an identifier that no other of the job's metrics has, in any case. Beside
/// `val_loss`, `val/loss` is `val__loss`.
fn apart(job: &Job, name: &str) -> String {
    let key = |name: &str| identifier(name).to_uppercase();
    let mut alike: Vec<_> = job.progress.metrics.keys().filter(|it| key(it) == key(name)).collect();
    alike.sort_by_key(|it| (identifier(it) != **it, Reverse(*it)));
    let mut own = identifier(name);
    let at = own.rfind('_').unwrap_or(own.len());
    own.insert_str(at, &"_".repeat(alike.iter().position(|it| *it == name).unwrap_or(0)));
    own
}

/// The metrics that are judged come first, because there may not be room for all.
fn dotenv(job: &Job) -> String {
    let facts = [
        ("ID", Some(job.id.to_string())),
        ("STATE", Some(job.state.to_string())),
        ("REASON", job.reason.map(|reason| reason.to_string())),
        ("COST", job.cost.as_ref().map(|cost| format!("{:.4}", cost.amount))),
    ];
    let facts = facts.into_iter().filter_map(|(name, it)| Some((format!("RESULT_{name}"), it?)));
    let matrix =
        job.matrix.iter().map(|(name, value)| (format!("RESULT_MATRIX_{name}"), value.clone()));
    let metrics =
        job.judged().map(name_of).chain(job.progress.metrics.keys().cloned()).filter_map(|name| {
            Some((
                format!("METRIC_{}", apart(job, &name)),
                job.progress.metric(&name)?.0.to_string(),
            ))
        });
    let (mut names, mut text) = (Vec::new(), String::new());
    for (name, value) in facts.chain(matrix).chain(metrics) {
        let name = identifier(&name).to_uppercase();
        let line = format!("STOKER_{name}={}\n", printable(&value, 400));
        if !names.contains(&name)
            && names.len() < MAX_VARIABLES
            && text.len() + line.len() <= MAX_DOTENV
        {
            names.push(name);
            text += &line;
        }
    }
    text
}

/// OpenMetrics text.
fn metrics(job: &Job) -> String {
    let own =
        [("run_seconds", Some(job.times.run_s)), ("cost", job.cost.as_ref().map(|it| it.amount))];
    let own = own.into_iter().filter_map(|(name, value)| Some((format!("stoker_{name}"), value?)));
    let reported = job.progress.metrics.iter().map(|(name, value)| {
        let is_sound = name.starts_with(|c: char| c.is_ascii_alphabetic());
        (format!("{}{}", if is_sound { "" } else { "metric_" }, apart(job, name)), value.0)
    });
    let line = |(name, value): (String, f64)| match value {
        f64::INFINITY => format!("{name} +Inf\n"),
        f64::NEG_INFINITY => format!("{name} -Inf\n"),
        _ => format!("{name} {value}\n"),
    };
    reported.chain(own).collect::<BTreeMap<_, _>>().into_iter().map(line).collect::<String>()
        + "# EOF\n"
}

/// A case for the job's command, and one for each gate. What has gone wrong with a job that
/// `is_excused`, such as one of a search that has passed, is a skip and not a failure.
fn test_suite(job: &Job, is_excused: bool) -> TestSuite {
    let title = for_xml(&render::title(job));
    let mut suite = TestSuite::new(&title);
    let mut add = |name: &str, seconds, mut status| {
        if let (TestCaseStatus::NonSuccess { message, description, .. }, true) =
            (&status, is_excused)
        {
            let (message, description) = (message.clone(), description.clone());
            status = TestCaseStatus::Skipped { message, ty: None, description };
        }
        let mut case = TestCase::new(for_xml(name), status);
        case.set_classname(&title).set_time(Duration::from_seconds(seconds).to_std());
        suite.add_test_case(case);
    };
    let status = if job.state == State::Succeeded || job.gates.iter().any(|it| it.passed.is_some())
    {
        TestCaseStatus::success()
    } else {
        let last_lines = job.attempts.last().into_iter().flat_map(|it| &it.last_lines);
        failure(job.message.iter().chain(last_lines).chain(&job.hint))
    };
    add("run", job.times.run_s, status);
    for result in job.gates.iter() {
        let status = match result.passed {
            Some(true) => TestCaseStatus::success(),
            Some(false) => failure([&result.to_string()]),
            None => TestCaseStatus::skipped(),
        };
        add(&result.gate.to_string(), 0.0, status);
    }
    suite
}

/// The first line is its message.
fn failure<'a>(lines: impl IntoIterator<Item = &'a String>) -> TestCaseStatus {
    let lines: Vec<_> = lines.into_iter().map(|line| for_xml(line)).collect();
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
    status.set_message(lines.first().map_or("", String::as_str)).set_description(lines.join("\n"));
    status
}

/// XML has no way to write a control character, or the last two of Unicode's first plane.
fn for_xml(text: &str) -> String {
    printable(text, usize::MAX).replace(['\u{fffe}', '\u{ffff}'], "")
}
