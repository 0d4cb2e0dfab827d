//! `stoker retry`.

use stoker_common::JobSpec;
use stoker_common::document::ensure;

use super::for_each;
use crate::args::{Global, Retry};
use crate::client::Client;
use crate::inputs::{self, Origin};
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
    for_each(global, &options.of.ids, async |client: &Client, id, format| {
        if let Some(archive) = &archive {
            // A workdir belongs to a project, which for an admin need not be the job's.
            let project = client.look_up(id).await?.into_jobs().pop().map(|job| job.project);
            let client = Client::find(&Global { project, ..global.clone() })?;
            archive.upload(&client, &origin).await?;
        }
        Ok(results::ids(format, &client.retry(id, changes.as_ref(), options.resume).await?)?)
    })
    .await
}
