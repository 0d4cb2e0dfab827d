//! Gathers what a comparison is made of: a baseline's runs from the store, and curves from storage.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_common::api::{Comparison, Reference, Refusal, RefusalCode, Setting, Subject, Sweep};
use stoker_common::{Baseline, History, Job, JobId};

use super::Files;
use crate::store::Store;

/// How many runs on each side a curve is the mean of.
const MOST_CURVES: usize = 12;

/// A job, or a sweep's jobs, with the id that they go by.
pub(crate) type Submitted<'a> = (JobId, &'a [Job]);

impl Files {
    /// Sets the best setting of `new` beside that of `old`. With no `old`, it sets the setting that
    /// has decided how `new` ended beside its baseline.
    pub(crate) async fn compare(
        &self,
        store: &Arc<Store>,
        old: Option<Submitted<'_>>,
        new: Submitted<'_>,
    ) -> Result<Comparison, Refusal> {
        let new = subject(new, old.is_none())?;
        let (job, baseline) = (new.setting.decider().clone(), &mut Vec::new());
        let old = match old {
            Some(old) => Reference::Other(subject(old, false)?),
            None => {
                let size = Baseline::size(job.seeds);
                *baseline = store.read(move |store| store.baseline_of(&job)).await?;
                baseline.truncate(size);
                Reference::Baseline(baseline)
            }
        };
        let mut runs = Vec::from_iter(new.setting.counted().take(MOST_CURVES));
        runs.extend(old.runs().into_iter().take(MOST_CURVES));
        let mut histories = BTreeMap::new();
        for attempt in Vec::from_iter(runs.into_iter().filter_map(Job::last_attempt)) {
            // The numbers are worth having without their curves.
            let json = self.history(attempt).await.ok().flatten();
            let history = json.and_then(|it| serde_json::from_slice::<History>(&it).ok());
            histories.extend(history.map(|it| (attempt.job, it)));
        }
        Ok(Comparison::new(old, new, &histories))
    }
}

fn subject((id, jobs): Submitted, by_its_decider: bool) -> Result<Subject, Refusal> {
    let has_ended = jobs.iter().all(|job| job.state.is_final());
    let job = if by_its_decider && has_ended { Sweep::decider(jobs) } else { Sweep::best(jobs) };
    let has_it = |it: &Setting| it.jobs().iter().any(|it| Some(it.id) == job.map(|job| job.id));
    let gone = || RefusalCode::NotFound.because(format!("there is no job {id}"));
    Ok(Subject { id, jobs, setting: Setting::all(jobs).find(has_it).ok_or_else(gone)? })
}
