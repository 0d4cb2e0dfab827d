//! `warm`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use reqwest::Method;
use stoker_common::api::{Firing, Firings, Source, WarmRequest};
use stoker_common::document::{Document, Invalid};
use stoker_common::{Packages, Timestamp};
use stoker_planner::{Planner, Stored};

use super::serve;
use crate::args::{Format, Global, Warm};
use crate::client::Client;
use crate::inputs::{self, Origin};
use crate::render::{self, or_dash, say, when};
use crate::workdir;

pub(super) async fn run(global: &Global, warm: Warm) -> anyhow::Result<()> {
    let Warm { kind, model, pool, image, gpu_memory, r#in, r#for, nodes, key, .. } = warm;
    if let Some(file) = warm.config {
        let config = Arc::new(serve::config(Some(&file), false, None)?.0);
        let planner = Planner::new(config, Stored::default(), SystemTime::now().into());
        return Ok(list(&planner.firings(), global.output)?);
    }
    let client = Client::find(global)?;
    if warm.list {
        let Firings { mut firings } = client.get("warm").await?;
        firings.retain(|firing| match (&firing.source, &global.project) {
            (Source::Announcement { project, .. }, Some(only)) => project == only,
            _ => true,
        });
        return Ok(list(&firings, global.output)?);
    }
    if let Some(id) = warm.cancel {
        if !WarmRequest::is_id(&id) {
            return Err(
                Invalid::new("--cancel", "takes an id, as `stoker warm --list` shows it").into()
            );
        }
        let request = client.in_project(Method::DELETE, &format!("warm/{id}"));
        let firing: Firing = client.json(request).await?;
        return Ok(render::result(global.output, &firing, |_| format!("{id} is cancelled"))?);
    }
    let packages = (!warm.packages.is_empty()).then_some(Packages(warm.packages));
    let here = packages.as_ref().filter(|it| it.may_name_files()).map(|_| ".".to_owned());
    let request = WarmRequest {
        kind,
        model,
        pool,
        image,
        gpu_memory,
        packages,
        workdir: warm.workdir.or(here),
        env: inputs::variables(&warm.env)?,
        secrets: inputs::secrets(&warm.secret)?,
        r#in,
        r#for,
        nodes,
        key,
    };
    let (mut request, origin) = (request.finish()?, Origin::default());
    if let Some(listing) = workdir::list(&request.job(), &origin, global)? {
        let archive = listing.pack()?;
        archive.upload(&client, &origin).await?;
        request.workdir = Some(archive.digest.to_string());
    }
    let firing = client.announce(&request).await.map_err(|error| origin.blame(error))?;
    if let Some(id) = firing.builder {
        say(format_args!("job {id} is building the packages; `stoker logs -f {id}` follows it"));
    }
    let (Firing { pool, nodes, .. }, closes) = (&firing, or_dash(firing.closes_at.map(when)));
    let nodes = if *nodes == 1 { "a node".to_owned() } else { format!("{nodes} nodes") };
    say(match (&firing.message, firing.boots_at.map(when)) {
        (Some(why), _) => format!("warning: the announcement stands, but {why}"),
        (None, Some(at)) => format!("{pool} is to warm {nodes} {at}, and to stop {closes}"),
        (None, None) => {
            format!("{pool} does not scale, so the nodes that it has are given the image")
        }
    });
    Ok(render::result(global.output, &firing, |firing| match &firing.source {
        Source::Announcement { id, .. } => id.clone(),
        _ => String::new(),
    })?)
}

fn list(firings: &[Firing], format: Format) -> std::io::Result<()> {
    if format == Format::Json {
        return firings.iter().try_for_each(render::json);
    }
    if firings.is_empty() {
        say("Nothing is planned. A pool's `warm` and `stoker warm KIND` both plan nodes.");
        return Ok(());
    }
    let row = |firing: &Firing| {
        let utc = |time: Timestamp| format!("{} UTC", time.to_string()[..16].replace('T', " "));
        let (at, what) = match &firing.source {
            Source::Window(it) => (it.local_time.clone(), format!("window `{}`", it.cron)),
            Source::Refresh(it) => (it.local_time.clone(), format!("refresh `{}`", it.cron)),
            Source::Announcement { id, project } => {
                (utc(firing.opens_at), format!("announcement {id} of {project}"))
            }
        };
        [
            firing.pool.to_string(),
            at,
            when(firing.opens_at),
            or_dash(firing.closes_at.map(|at| at.since(firing.opens_at))),
            or_dash(Some(firing.nodes).filter(|&nodes| nodes > 0)),
            or_dash(firing.boots_at.map(when)),
            what,
        ]
    };
    let header = ["POOL", "AT", "OPENS", "FOR", "NODES", "BOOTS", "WHAT"];
    render::print(render::listing(header, firings.iter().map(row)))?;
    let warnings: BTreeSet<_> =
        firings.iter().filter_map(|firing| firing.message.as_ref()).collect();
    warnings.into_iter().for_each(|warning| say(format_args!("warning: {warning}")));
    Ok(())
}
