//! What a build of packages means for its builder, and for a job that waits for it.

use stoker_common::{Environment, Job, Reason, joined};

use crate::jobs::Change;

impl Change<'_> {
    /// A builder has published its environment.
    pub(crate) fn built(&mut self, environment: Environment) {
        self.entry.job.packages = Some(environment.into());
        self.store();
    }

    /// What has been published counts, however its builder went on to end.
    pub(crate) fn builder_ended(&mut self, builder: &Job) {
        if let Some(built) = builder.packages.as_deref().filter(|it| it.versions.is_some()) {
            return self.built(Environment { ready_at: Some(self.now), ..built.clone() });
        }
        let last = builder.attempts.last().filter(|it| it.reason == Some(Reason::PackagesFailed));
        let why = match last.map(|it| &it.last_lines).filter(|it| !it.is_empty()) {
            Some(lines) => joined(lines.iter().map(|line| line.trim()), " "),
            None => builder.message.clone().unwrap_or_default(),
        };
        let message = format!("job {} could not build its packages: {why}", builder.id);
        self.halt(Reason::PackagesFailed.because(message));
    }
}
