//! Which attempts have left something in storage.

use futures::TryStreamExt;
use stoker_common::{AttemptId, JobId};

use super::builds::ARTIFACTS;
use super::files::{METRICS, OUTPUTS};
use super::logs::LOGS;
use super::{Files, describe};

impl Files {
    /// The last of a job's attempts to have a log, a history or files.
    pub(crate) async fn last_attempt(&self, job: JobId) -> Result<Option<AttemptId>, String> {
        let mut last = None;
        for table in [LOGS, METRICS, OUTPUTS, ARTIFACTS] {
            let mut objects = self.objects.list(Some(&format!("{table}/{job}").into()));
            while let Some(object) = objects.try_next().await.map_err(|it| describe(&it))? {
                let number = object.location.parts().nth(3);
                last = last.max(number.and_then(|it| it.as_ref().split('-').next()?.parse().ok()));
            }
        }
        Ok(last.map(|number| AttemptId::new(job, number)))
    }
}
