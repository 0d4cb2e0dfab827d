//! `packages`.

use reqwest::Method;
use stoker_common::api::{Environments, Refusal};
use stoker_common::document::{Invalid, ensure};
use stoker_common::environment::Built;
use stoker_common::{Bytes, JobId};
use stoker_dispatcher::Catalog;

use crate::args::{Format, Global, PackageAction, packages_folder};
use crate::client::{Client, Error};
use crate::render::{self, say, when};
use crate::results;

pub(super) async fn run(
    global: &Global,
    local: bool,
    action: Option<PackageAction>,
) -> anyhow::Result<()> {
    let catalog = || {
        let folder =
            packages_folder().ok_or_else(|| Invalid::new("--local", "needs a home folder"))?;
        anyhow::Ok(Catalog::local(&folder).map_err(Error::Refused)?)
    };
    match action {
        None if local => list(catalog()?.list().await.map_err(Error::Refused)?, global.output)?,
        None => {
            let client = Client::find(global)?;
            let Environments { environments } =
                client.json(client.in_project(Method::GET, "packages")).await?;
            list(environments, global.output)?;
        }
        Some(PackageAction::Remove { id }) if local => {
            let has_any = remove(&catalog()?, id).await.map_err(Error::Refused)?;
            ensure(
                has_any,
                "ID",
                format!("there is no environment {id}; `stoker packages --local` lists them"),
            )?;
            say(format_args!("Environment {id} is removed."));
        }
        Some(PackageAction::Remove { id }) => {
            let client = Client::find(global)?;
            client.send(client.request(Method::DELETE, &format!("packages/{id}"))).await?;
            say(format_args!("Environment {id} is removed."));
        }
        Some(PackageAction::Rebuild { id }) => {
            ensure(!local, "--local", "remove it instead, and the next `run --local` builds it")?;
            let client = Client::find(global)?;
            let fix = format!("job {id} is no environment's builder; `stoker packages` lists them");
            ensure(client.job(id).await?.is_builder(), "ID", fix)?;
            results::ids(global.output, &client.retry(id, None, false).await?)?;
        }
    }
    Ok(())
}

async fn remove(catalog: &Catalog, id: JobId) -> Result<bool, Refusal> {
    let builds = catalog.builds_up_to(id).await?;
    for built in &builds {
        catalog.remove(built).await?;
    }
    Ok(!builds.is_empty())
}

fn list(mut environments: Vec<Built>, format: Format) -> std::io::Result<()> {
    environments.sort_by_key(|it| std::cmp::Reverse(it.used_at));
    if format == Format::Json {
        return environments.iter().try_for_each(render::json);
    }
    if environments.is_empty() {
        say("No environment has been built. A job's `packages` makes one.");
        return Ok(());
    }
    let row = |Built { builder, scope, contents, built_at, used_at, .. }: &Built| {
        let (count, size) = (contents.versions.len().to_string(), Bytes(contents.bytes).rounded());
        [
            builder.to_string(),
            scope.clone(),
            count,
            size.to_string(),
            when(*built_at),
            when(*used_at),
        ]
    };
    let header = ["ID", "FOR", "PACKAGES", "SIZE", "BUILT", "USED"];
    render::print(render::listing(header, environments.iter().map(row)))?;
    for Built { builder, warning, .. } in &environments {
        warning.iter().for_each(|it| say(format_args!("warning: {builder}: {it}")));
    }
    Ok(())
}
