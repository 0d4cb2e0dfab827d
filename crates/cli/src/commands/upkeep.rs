//! `reload`, `backup` and `restore`.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use reqwest::Method;
use stoker_common::document::{Invalid, ensure};
use stoker_common::joined;
use stoker_dispatcher::Restored;

use super::serve;
use crate::args::{Format, Global};
use crate::client::Client;
use crate::inputs;
use crate::render::{self, say};

pub(super) async fn reload(client: &Client) -> anyhow::Result<()> {
    client.send(client.request(Method::POST, "reload")).await?;
    say("The config is reloaded.");
    Ok(())
}

/// An earlier backup at `path` is replaced only by one that has been read back whole.
pub(super) async fn backup(client: &Client, path: &Path, format: Format) -> anyhow::Result<()> {
    let shown = path.display();
    let is_a_file = path != Path::new("-") && (!path.exists() || path.is_file());
    ensure(is_a_file, "FILE", format!("{shown} is not a file; give one, like stoker.backup"))?;
    let is_another = path.metadata().is_ok_and(|it| it.len() > 0)
        && stoker_dispatcher::check_backup(path).is_err();
    ensure(!is_another, "FILE", format!("{shown} is there, and is no backup; give another name"))?;
    let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    ensure(folder.is_dir(), "FILE", format!("there is no folder {}", folder.display()))?;
    let unwritable = |error: std::io::Error| {
        Invalid::new("FILE", format!("cannot write in {}: {}", folder.display(), error.kind()))
    };
    let mut draft = tempfile::NamedTempFile::new_in(folder).map_err(unwritable)?;
    let mut response =
        client.with_retries(|| client.send(client.request(Method::GET, "backup"))).await?;
    let failed = || format!("cannot write {shown}");
    while let Some(bytes) = response.chunk().await.map_err(|error| client.failure(&error))? {
        draft.write_all(&bytes).with_context(failed)?;
    }
    let contents = stoker_dispatcher::check_backup(draft.path())?;
    draft.as_file().sync_all().with_context(failed)?;
    draft.persist(path).with_context(failed)?;
    say("It holds neither logs and outputs, nor the encryption key that restoring it takes.");
    Ok(render::result(format, &contents, |it| {
        format!("{shown} has the store as of commit {}", it.commit)
    })?)
}

pub(super) async fn restore(
    global: &Global,
    file: &Path,
    config: Option<&Path>,
) -> anyhow::Result<()> {
    let ((config, origin), data_dir) = (inputs::config(config)?, serve::data_dir(global)?);
    let restored = stoker_dispatcher::restore(&config, &data_dir, file).await;
    let Restored { unfinished, suspended } =
        restored.map_err(|error| serve::explain(error, &origin))?;
    match config.failover {
        Some(_) => say("The backup is in the stream. Start the dispatchers."),
        None => say(format_args!("The backup is in {}. Start the dispatcher.", data_dir.display())),
    }
    if !suspended.is_empty() {
        let names = joined(&suspended, " ");
        say(format_args!(
            "Nothing here says which of its tokens have been revoked since, so they are suspended. \
             Revoke those again, and give the rest to `stoker token resume`: {names}"
        ));
    }
    if unfinished > 0 {
        say(format_args!(
            "Its unfinished jobs ({unfinished}) may have run since it was made, so every pool will be \
             paused. See `stoker ps`, cancel what is done, and then `stoker pools resume POOL`."
        ));
    }
    Ok(())
}
