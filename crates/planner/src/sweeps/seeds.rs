//! Judges a setting's gates once all its seeds have run, so that they pass or fail together.

use stoker_common::{Job, JobId, Reason, SEED};

use super::Sweep;
use crate::cluster::Cluster;
use crate::jobs::judge_gates;
use crate::model::Step;

pub(super) fn judge(sweep: &Sweep, place: usize, cluster: &mut Cluster, step: &mut Step) {
    let seeds = sweep.seeds(place, cluster);
    let waiting = seeds.iter().filter(|it| it.awaits_seeds()).map(|it| it.job.id);
    let waiting: Vec<JobId> = waiting.collect();
    if waiting.is_empty() {
        return;
    }
    let (mut gates, jobs) = (seeds[0].job.gates.clone(), seeds.iter().map(|it| &it.job));
    // A seed that has only shared another's fate is not the one to name.
    let ended = jobs.clone().filter(|job| job.state.is_final());
    let miss = match ended.min_by_key(|job| job.has_completed()) {
        Some(Job { reason: Some(Reason::Pruned), message, .. }) => {
            Some(Reason::Pruned.because(message.clone().unwrap_or_default()))
        }
        Some(Job { id, matrix, state, message, .. }) => {
            let [seed, why] = [matrix.get(SEED), message.as_ref()].map(|it| it.map_or("", |it| it));
            Some(Reason::GateMissed.because(format!(
                "its gates cannot be judged without seed {seed}, job {id}, which has {state}: {why}"
            )))
        }
        None if waiting.len() < seeds.len() => return,
        None => judge_gates(&mut gates, &Vec::from_iter(jobs.map(|job| &job.progress))),
    };
    for id in waiting {
        cluster.update_job(step, id, |job| job.judged(gates.clone(), miss.clone()));
    }
}
