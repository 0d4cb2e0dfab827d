//! Early stopping, by the median rule.
//!
//! At each tenth of its steps, a trial is compared with the others that have got as far, at that same
//! step. It is stopped if most of them are ahead both of where it is and of where it was a tenth
//! earlier, so one bad reading does not end it. The rule uses only the order of values, and so suits
//! any metric.

use stoker_common::protocol::Stage;
use stoker_common::{Cost, Job, JobId, Metric, Pruning, Ranking, Reason, joined, mean};

use super::Sweep;
use crate::cluster::Cluster;
use crate::model::entry::Phase;
use crate::model::{JobEntry, Step, requests};

const CHECKS: f64 = 10.0;
/// Past this share of its steps, a run is worth more whole than stopping it would save.
const LAST_CHECK: f64 = 0.9;
/// One other trial is no field to be behind.
const FEWEST_OTHERS: usize = 2;
/// How many of the others a message names.
const MOST_NAMED: usize = 5;

/// The runs of one setting, as one curve.
struct Curve<'a>(Vec<&'a JobEntry>);

impl Curve<'_> {
    /// The mean of the seeds that have got to `step`, if most have.
    fn at(&self, step: u64) -> Option<f64> {
        let values: Vec<_> = self.0.iter().filter_map(|it| it.trail.at(step)).collect();
        (values.len() * 2 > self.0.len()).then(|| mean(&values))
    }

    /// The step that every seed which has begun has got to.
    fn reach(&self) -> Option<u64> {
        let begun = self.0.iter().filter(|it| !it.job.attempts.is_empty());
        begun.map(|it| Some(it.trail.last()?.0)).min()?
    }

    /// The mean of each seed's latest value.
    fn latest(&self) -> f64 {
        mean(&Vec::from_iter(self.0.iter().filter_map(|it| Some(it.trail.last()?.1))))
    }

    /// A setting that has lost a seed cannot win, so no other is measured by it.
    fn is_broken(&self) -> bool {
        let has_broken = |job: &Job| job.state.is_final() && !job.has_completed();
        !self.is_pruned() && self.0.iter().any(|it| has_broken(&it.job) || it.is_kept())
    }

    fn is_pruned(&self) -> bool {
        self.0.iter().any(|it| it.job.pruning.is_some())
    }

    /// A seed that is still training, if stopping the setting would save most of it.
    fn runner(&self) -> Option<&JobEntry> {
        let is_training = |entry: &&JobEntry| matches!(&entry.phase, Phase::Running(it) if it.stop.is_none() && it.workers[0].stage == Stage::Command);
        let completed = self.0.iter().filter(|it| it.job.has_completed()).count();
        let may_stop = completed * 2 <= self.0.len() && !self.is_pruned() && !self.is_broken();
        self.0.iter().copied().find(is_training).filter(|it| may_stop && it.job.stop_early)
    }
}

/// How many steps a whole run of `job` has, as its trail counts them. A file of metrics may count
/// epochs where a bar counts batches, which a run that has finished shows.
fn length(job: &Job, finisher: Option<&JobEntry>) -> Option<f64> {
    let total = job.progress.total.map(|it| it as f64);
    let Some(finisher) = finisher else { return total };
    let (last, steps) = (finisher.trail.last()?.0 as f64, finisher.job.progress.step);
    Some(total.zip(steps.filter(|&it| it > 0)).map_or(last, |(total, it)| total * last / it as f64))
}

pub(super) fn check(sweep: &Sweep, place: usize, cluster: &mut Cluster, step: &mut Step) {
    let Some((tenth, verdict)) = compare(sweep, place, cluster) else { return };
    for &id in &sweep.trials[place] {
        cluster.update_job(step, id, |job| {
            job.entry.compared = Some(tenth);
            job.store();
            if let Some((pruning, message)) = &verdict {
                job.entry.job.pruning = Some(pruning.clone().into());
                job.halt(Reason::Pruned.because(message));
            }
        });
    }
}

/// `None` unless a comparison is due. Otherwise its tenth, and why the trial is to stop if it is.
fn compare(
    sweep: &Sweep,
    place: usize,
    cluster: &Cluster,
) -> Option<(u32, Option<(Pruning, String)>)> {
    // A seed that has only just ended has yet to be noted, and there will be another call then.
    let own = Some(Curve(sweep.seeds(place, cluster)));
    let own = own.filter(|it| it.0.len() == sweep.trials[place].len())?;
    let job = &own.runner()?.job;
    let (ranking, length) = (job.rank.as_ref()?, length(job, sweep.finisher.as_deref())?);
    let counted = job.progress.step.zip(job.progress.total).map(|(a, b)| a as f64 / b as f64);
    let share = |step: u64| (step as f64 / length).min(counted.unwrap_or(1.0));
    let compared = own.0.iter().filter_map(|it| it.compared).max().unwrap_or(0);
    let due = |step| Some((share(step) * CHECKS + 1e-9) as u32).filter(|&tenth| tenth > compared);
    let reach = own.reach().filter(|&it| due(it).is_some())?;
    let done = counted.unwrap_or(share(reach));
    if done > LAST_CHECK {
        return None;
    }

    let others = (0..sweep.trials.len()).filter(|&it| it != place);
    let others: Vec<_> =
        others.map(|it| Curve(sweep.seeds(it, cluster))).filter(|it| !it.is_broken()).collect();
    // A trial that is out in front is compared where the next few are.
    let mut reaches: Vec<_> = others.iter().filter_map(Curve::reach).collect();
    reaches.sort_unstable();
    let step = reach.min(reaches.into_iter().nth_back(FEWEST_OTHERS - 1)?);
    let (tenth, value) = (due(step)?, own.at(step)?);
    let field: Vec<_> =
        others.iter().filter_map(|it| Some((it.0.first()?.job.id, it.at(step)?))).collect();
    if field.len() < FEWEST_OTHERS {
        return None;
    }

    let earlier = own.at(step.saturating_sub((length / CHECKS).round() as u64));
    let score = ranking.score(value).min(ranking.score(earlier.unwrap_or(value)));
    let ahead = field.iter().filter(|(_, other)| ranking.score(*other) < score).count();
    let is_outdone = |by: &Curve| ranking.score(by.latest()) < ranking.score(own.latest());
    let is_the_best = !others.iter().any(|it| !it.is_pruned() && is_outdone(it));
    if ahead * 2 <= field.len() || is_the_best {
        return Some((tenth, None));
    }
    let (whole_s, hourly) = outlay(job, done, sweep.finisher.as_deref(), cluster);
    let pruning =
        Pruning { step, value: Metric(value), others: field.len(), ahead, whole_s, hourly };
    let message = explain(&pruning, ranking, field);
    Some((tenth, Some((pruning, message))))
}

/// How long a whole run of a job that is `done` of the way would take, and what an hour of it costs.
fn outlay(
    job: &Job,
    done: f64,
    finisher: Option<&JobEntry>,
    cluster: &Cluster,
) -> (f64, Option<Cost>) {
    let ran: f64 = job.attempts.iter().map(|it| it.ran(cluster.now).as_seconds()).sum();
    let left = job.progress.estimated_finish.map(|it| it.since(cluster.now).as_seconds());
    let hourly =
        cluster.config.pools.get(&job.pool).zip(job.attempts.last()).and_then(|(pool, it)| {
            let amount = pool.price?.hourly * requests::fraction(pool, it.resources);
            Some(Cost { amount, currency: cluster.config.currency.clone() })
        });
    // Its own time so far has its start-up in it, so that is the last resort.
    let whole = left.map(|left| ran + left).or(finisher.map(|it| it.job.times.run_s));
    (whole.unwrap_or(ran / done), hourly)
}

fn explain(pruning: &Pruning, ranking: &Ranking, mut field: Vec<(JobId, f64)>) -> String {
    let Pruning { step, value, others, ahead, .. } = pruning;
    field.sort_by(|a, b| ranking.score(a.1).total_cmp(&ranking.score(b.1)));
    let named = field
        .iter()
        .take(MOST_NAMED.min(*ahead))
        .map(|&(id, it)| format!("{id} at {}", Metric(it)));
    let more = if *ahead > MOST_NAMED {
        format!(" and {} more", ahead - MOST_NAMED)
    } else {
        String::new()
    };
    format!(
        "pruned at step {step}, where its {} was {value}, behind {ahead} of the {others} other trials \
         that had got that far: {}{more}",
        ranking.statistic,
        joined(named, ", ")
    )
}
