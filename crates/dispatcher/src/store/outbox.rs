//! What projects' webhooks have yet to be told.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stoker_common::{JobId, Project, Timestamp};

use super::{Commit, Error, Store, decode, get};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Notice {
    /// The same in every try.
    pub(crate) id: String,
    pub(crate) project: Project,
    pub(crate) at: Timestamp,
    pub(crate) r#type: String,
    /// The job or sweep to link to. The link is a credential, and is made only when it is sent.
    pub(crate) subject: Option<JobId>,
    pub(crate) text: String,
    pub(crate) data: Value,
}

impl Notice {
    fn key(&self) -> String {
        format!("notice/{}/{:016x}/{}", self.project, self.at.millis(), self.id)
    }
}

impl Commit {
    pub(crate) fn put_notice(&mut self, notice: &Notice) {
        self.put(notice.key(), notice);
        if let Some(sweep) = notice.subject.filter(|_| notice.r#type == "sweep.ended") {
            self.put(format!("told/{sweep}"), &());
        }
    }

    pub(crate) fn remove_notice(&mut self, notice: &Notice) {
        self.changes.extend([(notice.key(), None)]);
    }

    /// The events up to this one have had their notices made.
    pub(crate) fn put_notified(&mut self, event: u64) {
        self.put("notified".to_owned(), &event);
    }

    pub(crate) fn remove_notified(&mut self) {
        self.changes.extend([("notified".to_owned(), None)]);
    }

    /// `id` is that of the project's latest notice about its budget.
    pub(crate) fn put_warned(&mut self, project: &Project, id: &str) {
        self.put(format!("warned/{project}"), &id);
    }
}

impl Store {
    pub(crate) fn oldest_notice(&self, project: &Project) -> Result<Option<Notice>, Error> {
        let keys = format!("notice/{project}/")..format!("notice/{project}0");
        let first = self.disk().range(keys).next().transpose()?;
        first.map(|(key, value)| decode(&key, &value)).transpose()
    }

    /// Whether a sweep of that id has had its notice.
    pub(crate) fn is_told(&self, id: JobId) -> Result<bool, Error> {
        Ok(self.disk().get(&format!("told/{id}"))?.is_some())
    }

    pub(crate) fn notified(&self) -> Result<Option<u64>, Error> {
        get(&**self.disk(), "notified")
    }

    pub(crate) fn warned(&self, project: &Project) -> Result<Option<String>, Error> {
        get(&**self.disk(), &format!("warned/{project}"))
    }
}
