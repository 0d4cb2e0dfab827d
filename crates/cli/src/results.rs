//! Sweeps as text: their ids, their counts, and their ranked results.

use std::io;
use std::time::SystemTime;

use stoker_common::api::Sweep;
use stoker_common::{Cost, Job, Ranking, State, joined};

use crate::args::Format;
use crate::render::{self, or_dash};

const MAX_METRICS: usize = 4;

/// What one submission has made: each job's record, or the one id that stands for them all.
pub(crate) fn ids(format: Format, jobs: &[Job]) -> io::Result<()> {
    match format {
        Format::Json => jobs.iter().try_for_each(render::json),
        _ => jobs.iter().take(1).try_for_each(|job| render::print(job.sweep.unwrap_or(job.id))),
    }
}

/// The jobs of each submission, in order.
pub(crate) fn by_submission(jobs: &[Job]) -> impl Iterator<Item = &[Job]> {
    jobs.chunk_by(|a, b| a.sweep.is_some() && a.sweep == b.sweep)
}

pub(crate) fn print_sweeps(jobs: &[Job]) -> io::Result<()> {
    let mut sweeps = by_submission(jobs).filter_map(|jobs| Sweep::of(jobs.to_vec()));
    sweeps.try_for_each(|it| render::print(format_args!("\n{}", sweep(&it, None))))
}

/// Such as `2 running, 5 succeeded`.
pub(crate) fn state_counts(states: &[State]) -> String {
    let count = |wanted| (states.iter().filter(|&&state| state == wanted).count(), wanted);
    let counts = State::FINAL.into_iter().chain(State::UNFINISHED.into_iter().rev()).map(count);
    let counts = counts.filter(|&(count, _)| count > 0);
    joined(counts.map(|(count, state)| format!("{count} {state}")), ", ")
}

/// A heading, and a table with the best job first.
pub(crate) fn sweep(sweep: &Sweep, ranking: Option<&Ranking>) -> String {
    let jobs = sweep.ranked(ranking);
    let Some(&best) = jobs.first() else { return String::new() };
    let ranking = ranking.or(best.rank.as_ref());
    let mut metrics: Vec<_> = ranking.iter().map(|ranking| ranking.metric.as_str()).collect();
    let others = render::headline_names(best, MAX_METRICS).into_iter();
    metrics.extend(others.filter(|&name| ranking.is_none_or(|ranking| ranking.metric != name)));
    let costs: Vec<_> = jobs.iter().filter_map(|job| job.cost.as_ref()).collect();
    let total = costs
        .first()
        .map(|&it| Cost { amount: costs.iter().map(|it| it.amount).sum(), ..it.clone() });

    let header = ["RANK", "ID"].into_iter().chain(best.matrix.keys().map(String::as_str));
    let header = header.chain(metrics.iter().copied()).chain(["RAN"]);
    let header = header.chain(total.as_ref().map(|_| "COST")).chain(["STATE"]).map(str::to_owned);
    let row = |(index, job): (usize, &&Job)| {
        let is_ranked = ranking.is_some_and(|ranking| ranking.score(&job.progress).is_some());
        let mut row = vec![or_dash(is_ranked.then_some(index + 1)), job.id.to_string()];
        row.extend(job.matrix.values().cloned());
        row.extend(metrics.iter().map(|name| or_dash(job.progress.metric(name))));
        row.push(or_dash(
            job.attempts.last().map(|it| it.ran(SystemTime::now().into()).approximate()),
        ));
        row.extend(total.as_ref().map(|_| or_dash(job.cost.as_ref())));
        row.push(match job.reason.filter(|_| job.state == State::Failed) {
            Some(reason) => format!("failed: {reason}"),
            None => job.state.to_string(),
        });
        row
    };
    let states: Vec<_> = jobs.iter().map(|job| job.state).collect();
    let order = ranking.map(|ranking| match ranking.score(&best.progress) {
        Some(_) => format!("ranked by {ranking}"),
        None => format!("not ranked, because no job has a number for {}", ranking.metric),
    });
    let facts = [Some(state_counts(&states)), total.as_ref().map(Cost::to_string), order];
    let facts = joined(facts.into_iter().flatten(), "; ");
    let table =
        render::table([header.collect()].into_iter().chain(jobs.iter().enumerate().map(row)));
    format!("Sweep {} ({}): {facts}\n{table}", sweep.id, sweep.name)
}
