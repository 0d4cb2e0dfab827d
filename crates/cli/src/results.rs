//! Sweeps as text: their ids, their counts, their ranked results, and how they compare with their baselines.

use std::collections::BTreeSet;
use std::io;
use std::time::SystemTime;

use stoker_common::api::{Comparison, Setting, Sweep};
use stoker_common::layout::Markup;
use stoker_common::{Cost, Duration, Job, Ranking, Reason, SEED, State, joined};

use crate::args::Format;
use crate::client::Client;
use crate::render::{self, or_dash, say};

const MAX_METRICS: usize = 4;

/// What one submission has made: each job's record, or the id of each job or sweep.
pub(crate) fn ids(format: Format, jobs: &[Job]) -> io::Result<()> {
    match format {
        Format::Json => jobs.iter().try_for_each(render::json),
        _ => Sweep::each(jobs).try_for_each(|jobs| render::print(jobs[0].whole())),
    }
}

pub(crate) fn print_sweeps(jobs: &[Job]) -> io::Result<()> {
    let mut sweeps = Sweep::each(jobs).filter_map(|jobs| Sweep::of(jobs.to_vec()));
    sweeps.try_for_each(|it| render::print(format_args!("\n{}", sweep(&it, None))))
}

/// Such as `2 running, 5 succeeded`.
pub(crate) fn state_counts(jobs: &[(State, Option<Reason>)]) -> String {
    let pruned = jobs.iter().filter(|it| it.1 == Some(Reason::Pruned)).count();
    let count =
        |wanted| jobs.iter().filter(|it| it.0 == wanted && it.1 != Some(Reason::Pruned)).count();
    let counts = State::FINAL.into_iter().chain(State::UNFINISHED.into_iter().rev());
    let counts =
        counts.map(|it| (count(it), it.to_string())).chain([(pruned, Reason::Pruned.to_string())]);
    joined(counts.filter(|it| it.0 > 0).map(|(count, state)| format!("{count} {state}")), ", ")
}

/// A heading, and a table with the best setting first.
pub(crate) fn sweep(sweep: &Sweep, ranking: Option<&Ranking>) -> String {
    let settings = Sweep::ranked(&sweep.jobs, ranking);
    let Some(&leader) = settings.first() else { return String::new() };
    let ranking = ranking.or(leader.decider().rank.as_ref());
    let (best, now) = (leader.best(ranking), SystemTime::now().into());
    let mut metrics: Vec<_> = ranking.iter().map(|ranking| ranking.statistic.clone()).collect();
    let others = best.headline(MAX_METRICS).into_iter();
    metrics.extend(others.filter(|it| ranking.is_none_or(|ranking| ranking.statistic != *it)));
    let cost = |jobs: &[Job]| Cost::total(jobs.iter().filter_map(|job| job.cost.clone()));
    let (total, seeds) = (cost(&sweep.jobs), best.seeds);
    let names = sweep.jobs.iter().flat_map(|job| job.matrix.keys());
    let names: BTreeSet<_> = names.filter(|name| seeds.is_none() || *name != SEED).collect();

    let header = ["RANK", "ID"].into_iter().chain(names.iter().map(|it| it.as_str()));
    let mut header: Vec<_> = header.chain(seeds.map(|_| "SEEDS")).map(str::to_owned).collect();
    header.extend(metrics.iter().map(ToString::to_string));
    header.extend(
        ["RAN"]
            .into_iter()
            .chain(total.as_ref().map(|_| "COST"))
            .chain(["STATE"])
            .map(str::to_owned),
    );
    let row = |(index, &setting): (usize, &Setting)| {
        let is_ranked = ranking.is_some_and(|ranking| setting.score(ranking).is_some());
        // The one to look at is the run that crashed, or else the best.
        let is_to_blame = |it: &&Job| {
            it.state.is_final()
                && !matches!(
                    it.reason,
                    Some(Reason::Completed | Reason::GateMissed | Reason::Pruned)
                )
        };
        let job = Some(setting.decider()).filter(is_to_blame);
        let job = job.unwrap_or(setting.best(ranking));
        let mut row = vec![or_dash(is_ranked.then_some(index + 1)), job.id.to_string()];
        row.extend(
            names.iter().map(|&name| job.matrix.get(name).map_or("-".to_owned(), String::clone)),
        );
        row.extend(seeds.map(|seeds| format!("{}/{seeds}", setting.completed())));
        row.extend(metrics.iter().map(|it| or_dash(setting.summary(it))));
        let times = setting.jobs().iter().filter_map(|it| Some(it.attempts.last()?.ran(now)));
        row.push(or_dash(times.reduce(|sum, it| sum + it).map(Duration::approximate)));
        row.extend(total.as_ref().map(|_| or_dash(cost(setting.jobs()))));
        row.push(setting.outcome());
        row
    };
    let states: Vec<_> = sweep.jobs.iter().map(|job| (job.state, job.reason)).collect();
    let order = ranking.map(|ranking| match leader.score(ranking) {
        Some(_) => format!("ranked by {ranking}"),
        None => format!("not ranked, because no job has a number for {}", ranking.statistic),
    });
    let saved = sweep.saved.as_ref().map(ToString::to_string);
    let facts = [Some(state_counts(&states)), total.as_ref().map(Cost::to_string), order, saved];
    let facts = joined(facts.into_iter().flatten(), "; ");
    let table = render::table([header].into_iter().chain(settings.iter().enumerate().map(row)));
    let is_decided = matches!(sweep.state, State::Succeeded | State::Failed)
        && ranking.is_some_and(|it| best.rank.as_ref() == Some(it) && leader.score(it).is_some());
    let verdict = (best.trials.is_some() && is_decided)
        .then(|| format!("\nA search goes by its best setting, so it has {}.", sweep.state));
    format!("Sweep {} ({}): {facts}\n{table}{}", sweep.id, sweep.name, verdict.unwrap_or_default())
}

/// Sets each submission that has a gate on its baseline beside that, or else every one if `all`.
pub(crate) async fn compare(client: &Client, jobs: &[Job], all: bool) -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    for job in Sweep::each(jobs).filter_map(<[Job]>::first) {
        if all || job.gates.iter().any(|it| it.gate.uses_baseline()) {
            let id = job.whole();
            match client.with_retries(|| client.compare(id, None)).await {
                Ok(comparison) => comparisons.push(comparison),
                Err(error) => {
                    say(format_args!("warning: cannot compare {id} with its baseline: {error}"))
                }
            }
        }
    }
    comparisons
}

/// Those that have anything to say. Their sweeps' own tables have just been printed.
pub(crate) fn print_comparisons(comparisons: Vec<Comparison>) {
    for mut it in comparisons {
        let is_gated = it.new.gates.iter().any(|it| it.gate.uses_baseline());
        let is_proposed = it.new.revisions.iter().any(|it| it.merge_request);
        it.new.sweep = None;
        if is_gated || (!it.metrics.is_empty() && (is_proposed || !it.old.runs.is_empty())) {
            say(format_args!("\n{}", it.render(Markup::Plain)));
        }
    }
}
