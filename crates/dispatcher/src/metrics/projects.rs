//! Keeps the `project` label bounded. Without a `projects` block, anyone who submits names one.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stoker_common::Project;
use stoker_common::config::Config;

/// How many projects that the config does not list get a label of their own.
const MOST_UNLISTED: usize = 32;
/// No project's name has brackets.
const OTHER: &str = "(other)";
/// Stands for no project.
pub(super) const SHARED: &str = "(shared)";

pub(super) struct Projects {
    known: Mutex<BTreeSet<String>>,
    most: usize,
}

impl Projects {
    pub(super) fn new(config: &Config) -> Self {
        let known: BTreeSet<_> = match &config.projects {
            Some(listed) => listed.keys().map(Project::to_string).collect(),
            None => [Project::default().to_string()].into(),
        };
        Self { most: known.len() + MOST_UNLISTED, known: Mutex::new(known) }
    }

    /// The project's label, and whether that has not been given before.
    pub(super) fn note(&self, project: &Project) -> (String, bool) {
        let mut known = self.known();
        let has_room = known.len() < self.most || known.contains(project.as_str());
        let label = if has_room { project.as_str() } else { OTHER }.to_owned();
        (label.clone(), known.insert(label))
    }

    pub(super) fn label(&self, project: &Project) -> String {
        self.note(project).0
    }

    pub(super) fn all(&self) -> Vec<String> {
        self.known().iter().cloned().collect()
    }

    fn known(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn projects_past_the_limit_share_one_label_and_earlier_ones_keep_theirs() {
        let projects = Projects::new(&Config::default());
        let label = |number: u32| projects.label(&format!("p{number}").parse().unwrap());
        let labels: BTreeSet<_> = (0..1000).map(label).collect();
        assert_eq!(
            (labels.len(), label(0), label(999)),
            (MOST_UNLISTED + 1, "p0".into(), OTHER.into())
        );
    }
}
