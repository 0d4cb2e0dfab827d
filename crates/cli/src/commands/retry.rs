//! `stoker retry`.

use stoker_common::api::Sweep;
use stoker_common::document::ensure;
use stoker_common::{JobId, JobSpec, State, joined};

use super::for_each;
use crate::args::{Global, Retry};
use crate::client::Client;
use crate::inputs::{self, Origin};
use crate::render::say;
use crate::{results, workdir};

pub(super) async fn run(global: &Global, options: &Retry) -> anyhow::Result<u8> {
    let fix = "cannot change in a retry; submit the job anew";
    ensure(options.fields.stop_early.is_none(), "--stop-early", fix)?;
    let mut changes = inputs::overridden(JobSpec::default(), &options.command, &options.fields)?;
    let origin = Origin::default();
    let archive = workdir::list(&changes, &origin, global)?.map(|it| it.pack()).transpose()?;
    if let Some(archive) = &archive {
        workdir::add_revision(&mut changes, Some(&archive.listing));
        changes.workdir = Some(archive.digest.to_string());
    }
    let changes = Some(changes).filter(|it| *it != JobSpec::default());
    let is_own = |it: &JobSpec| {
        JobSpec { workdir: None, revision: None, ..it.clone() } != JobSpec::default()
    };
    let ids = to_name(&Client::find(global)?, &options.of.ids, changes.iter().any(is_own)).await;
    for_each(global, &ids, async |client: &Client, id, format| {
        if let Some(archive) = &archive {
            // A workdir belongs to a project, which for an admin need not be the job's.
            let project = client.look_up(id).await?.into_jobs().pop().map(|job| job.project);
            let client = Client::find(&Global { project, ..global.clone() })?;
            archive.upload(&client, &origin).await?;
        }
        let jobs = client.retry(id, changes.as_ref(), options.resume).await?;
        if !jobs.iter().all(|it| it.steps.is_empty()) {
            let names = Sweep::each(&jobs).map(|it| &it[0].name);
            say(format_args!("These steps run again: {}.", joined(names, ", ")));
        }
        Ok(results::ids(format, &jobs)?)
    })
    .await
}

/// A retry of one step is for its whole file, so only one of each is named. If `flags_are_own`, so is
/// every other that has failed by itself.
async fn to_name(client: &Client, ids: &[JobId], flags_are_own: bool) -> Vec<JobId> {
    let (mut steps, mut chosen) = (Vec::new(), ids.to_vec());
    // An id that cannot be looked up is left for the retry to refuse.
    for &id in ids.iter().filter(|_| ids.len() > 1) {
        if let Ok(found) = client.look_up(id).await {
            let (state, job) = (found.state(), found.into_jobs().swap_remove(0));
            steps.push(((state == State::Succeeded, job.unblocked_at().is_none()), id, job));
        }
    }
    steps.sort_by_key(|it| it.0);
    for (index, (standing, id, job)) in steps.iter().enumerate() {
        let is_covered = steps[..index].iter().any(|it| job.steps.contains(&it.1) && it.1 != *id);
        if is_covered && job.steps.contains(id) && !(flags_are_own && *standing == (false, false)) {
            chosen.retain(|it| it != id);
        }
    }
    chosen
}
