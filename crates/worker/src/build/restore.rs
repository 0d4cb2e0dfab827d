//! Fills the project's folder: the checkout, then caches, then earlier jobs' artifacts.

use stoker_common::gitlab::{Cache, Dependency};
use stoker_common::{Cause, Reason};

use super::{Site, unzip};
use crate::client::Client;
use crate::{download, lock};

pub(super) fn all(client: &Client, site: &Site) -> Result<(), Cause> {
    let build = &site.build;
    if build.has_sources {
        site.section("get_sources", "Getting the sources", true, || sources(client, site))?;
    }
    if build.caches.iter().any(|it| it.pull) {
        site.section("restore_cache", "Restoring caches", true, || {
            build.caches.iter().filter(|it| it.pull).for_each(|it| cache(client, site, it))
        });
    }
    if build.dependencies.is_empty() {
        return Ok(());
    }
    site.section("download_artifacts", "Downloading artifacts", true, || {
        build.dependencies.iter().try_for_each(|it| dependency(client, site, it))
    })
}

fn sources(client: &Client, site: &Site) -> Result<(), Cause> {
    let mut tracked = lock(&site.tracked);
    download::tar(client, ("sources", "the checkout"), &site.folder, |path, _| {
        tracked.extend(Some(path).filter(|path| !path.iter().any(|part| part == ".git")))
    })?;
    site.say(format_args!("Checked out {} files in {}", tracked.len(), site.folder.display()));
    Ok(())
}

/// A job runs without a cache that it cannot have.
fn cache(client: &Client, site: &Site, cache: &Cache) {
    for key in &cache.keys {
        let (key, call) = site.cache("cache", key);
        let unpacked = download::file(client, (&call, "it")).map_err(|cause| cause.message);
        let unpacked = unpacked.and_then(|file| {
            file.map(|it| unzip::into(it, &site.folder)).transpose().map_err(|it| it.to_string())
        });
        match unpacked {
            Ok(Some(files)) => return site.say(format_args!("Restored the cache {key}: {files}")),
            Ok(None) => site.say(format_args!("There is no cache {key} yet")),
            Err(why) => return site.warn(format_args!("going without the cache {key}: {why}")),
        }
    }
}

fn dependency(
    client: &Client,
    site: &Site,
    Dependency { id, name }: &Dependency,
) -> Result<(), Cause> {
    let what = format!("the artifacts of {name}");
    let failed = |why: String| Reason::WorkdirFailed.because(why);
    let file = download::file(client, (&format!("dependency?id={id}"), &what))?;
    let file = file.ok_or_else(|| {
        failed(format!(
            "GitLab does not hand over {what}, which may have expired; run that job again"
        ))
    })?;
    let files = unzip::into(file, &site.folder)
        .map_err(|error| failed(format!("cannot unpack {what}: {error}")))?;
    site.say(format_args!("Unpacked {what}: {files}"));
    Ok(())
}
