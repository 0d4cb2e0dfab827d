//! Finds what a job's gates are held to. It is fixed now, so that the planner reads no history.

use std::collections::BTreeMap;
use std::time::SystemTime;

use stoker_common::api::Refusal;
use stoker_common::{Baseline, GateResult, Shared};

use super::Admission;
use crate::engine::Submission;
use crate::store::Lineage;

impl Admission {
    /// Gives each job's gates their baseline, if any is held to one.
    pub(crate) async fn add_baselines(&self, mut submission: Submission) -> Submission {
        let Submission { project, spec, provenance, .. } = &submission;
        if !spec.gates.iter().any(|it| it.uses_baseline()) {
            return submission;
        }
        let Ok(name) = stoker_planner::route(&self.config, spec).map(|it| it.name) else {
            return submission;
        };
        let (project, spec, origin) = (project.clone(), spec.clone(), provenance.gitlab.clone());
        let (mut jobs, now) = (std::mem::take(&mut submission.jobs), SystemTime::now().into());
        let reading = self.store.read(move |store| {
            let mut known = BTreeMap::<_, Shared<Vec<GateResult>>>::new();
            for job in &mut jobs {
                let (branch, size) = (spec.baseline_branch(), Baseline::size(spec.seeds));
                let lineage = Lineage::new(&project, &name, &job.matrix, branch);
                if !known.contains_key(&lineage) {
                    let runs = store.baseline(&lineage, origin.as_deref(), now)?;
                    let gates = spec.gates.iter().map(|gate| GateResult {
                        baseline: (gate.uses_baseline())
                            .then(|| Baseline::of(branch, &gate.statistic, &runs, size).into()),
                        ..gate.clone().into()
                    });
                    known.insert(lineage.clone(), gates.collect::<Vec<_>>().into());
                }
                job.gates = known.get(&lineage).cloned();
            }
            Ok(jobs)
        });
        match reading.await {
            Ok(jobs) => submission.jobs = jobs,
            Err(error) => submission.packages = Err(Refusal::from(error).into()),
        }
        submission
    }
}
