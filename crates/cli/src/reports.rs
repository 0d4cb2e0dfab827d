//! The files that a CI system reads a run's results from.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use stoker_common::api::Sweep;
use stoker_common::document::Invalid;
use stoker_common::{Job, State, printable};

use crate::{render, results};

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

pub(crate) fn write(folder: &Path, jobs: &[Job]) -> Result<(), Invalid> {
    let first = results::by_submission(jobs).next().unwrap_or_default();
    let sweep = Sweep::of(first.to_vec());
    let best = sweep.as_ref().and_then(|it| it.ranked(None).first().copied()).or(first.first());
    let Some(best) = best else { return Ok(()) };
    let files =
        [("result.env", dotenv(best)), ("junit.xml", junit(jobs)), ("metrics.txt", metrics(best))];
    let write = |(name, text)| std::fs::write(folder.join(name), text);
    files.into_iter().try_for_each(write).map_err(unwritable(folder))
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
    let judged =
        job.rank.iter().map(|it| &it.metric).chain(job.gates.iter().map(|it| &it.gate.metric));
    let metrics = judged.chain(job.progress.metrics.keys()).filter_map(|name| {
        Some((format!("METRIC_{}", apart(job, name)), job.progress.metric(name)?.0.to_string()))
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

/// A suite for each job, with a case for its command and one for each gate.
fn junit(jobs: &[Job]) -> String {
    let mut xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n".to_owned();
    for job in jobs {
        let failure = |message: &str, lines: &[String]| {
            let lines: Vec<_> = lines.iter().map(|line| escaped(line)).collect();
            format!("<failure message=\"{}\">{}</failure>", escaped(message), lines.join("\n"))
        };
        let was_judged = job.gates.iter().any(|result| result.passed.is_some());
        let run = (job.state != State::Succeeded && !was_judged).then(|| {
            let last_lines =
                job.attempts.iter().last().into_iter().flat_map(|it| it.last_lines.clone());
            let lines: Vec<_> =
                job.message.clone().into_iter().chain(last_lines).chain(job.hint.clone()).collect();
            failure(job.message.as_deref().unwrap_or_default(), &lines)
        });
        let mut cases = vec![("run".to_owned(), job.times.run_s, run.unwrap_or_default())];
        cases.extend(job.gates.iter().map(|result| {
            let outcome = match result.passed {
                Some(true) => String::new(),
                Some(false) => failure(&result.to_string(), &[result.to_string()]),
                None => "<skipped/>".to_owned(),
            };
            (result.gate.to_string(), 0.0, outcome)
        }));
        let (title, count) = (escaped(&render::title(job)), cases.len());
        let failures = cases.iter().filter(|(.., outcome)| outcome.starts_with("<failure")).count();
        xml +=
            &format!("  <testsuite name=\"{title}\" tests=\"{count}\" failures=\"{failures}\">\n");
        for (name, time, outcome) in cases {
            let attributes =
                format!("classname=\"{title}\" name=\"{}\" time=\"{time}\"", escaped(&name));
            xml += &format!("    <testcase {attributes}>{outcome}</testcase>\n");
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}

/// XML has no way to write a control character, or the last two of Unicode's first plane.
fn escaped(text: &str) -> String {
    let text = printable(text, usize::MAX).replace(['\u{fffe}', '\u{ffff}'], "");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
