//! A builder's attempt: it runs `build.py`, and publishes what that has made.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use serde_json::json;
use stoker_common::environment::{Contents, Layer};
use stoker_common::protocol::{FILE_SUFFIX, PACKAGES_DIR, Report, Stage};
use stoker_common::{Cause, Command, Manifest, Reason};
use walkdir::WalkDir;

use super::files::{empty, seal};
use super::{FOLDER, layers};
use crate::attempt::Attempt;
use crate::{json, upload};

/// With `in_place`, the environment is built there and stays. Without, it is sent as layers.
pub(crate) fn build(
    attempt: &mut Attempt,
    manifest: &Manifest,
    in_place: Option<&Path>,
    is_image_pinned: bool,
) -> Result<Report, Cause> {
    let root = attempt.settings.dir.join(FOLDER);
    let folder = in_place.map_or_else(|| root.join(PACKAGES_DIR), Path::to_owned);
    let [script, request] = ["build.py", "request.json"].map(|name| root.join(name));
    let work = attempt.folder.get_or_insert_with(|| attempt.settings.dir.join("work"));
    let mut prepare = || {
        [&root, &folder, &*work].into_iter().try_for_each(fs::create_dir_all)?;
        empty(&folder)?;
        let files = attempt.variables.extract_if(.., |name, _| name.ends_with(FILE_SUFFIX));
        for (name, text) in files.collect::<Vec<_>>() {
            let (path, name) = (root.join(&name), name.trim_end_matches(FILE_SUFFIX).to_owned());
            fs::write(&path, text)?;
            attempt.variables.insert(name, path.to_string_lossy().into_owned());
        }
        fs::write(&script, include_str!("build.py"))?;
        let asked = json!({
            "manifest": manifest,
            "folder": folder.to_string_lossy(),
            "extends_image": in_place.is_none(),
            "is_image_pinned": is_image_pinned,
        });
        fs::write(&request, json(&asked))
    };
    prepare().map_err(unwritable)?;

    attempt.get_ready();
    for (step, next) in [("resolve", Stage::Command), ("install", Stage::Saving)] {
        let words = ["python3", "-I", &script.to_string_lossy(), step, &request.to_string_lossy()];
        let report = attempt.execute(&Command::Direct(words.map(Into::into).into()), Stage::Setup);
        if report.cause.reason != Reason::Completed {
            let _ = empty(&folder);
            return Ok(named(report));
        }
        attempt.latest.enter(next);
    }

    // The watchdog is for commands, and packing is silent.
    attempt.is_tidying_up = true;
    let ((sender, receiver), stays) = (mpsc::channel(), in_place.is_some());
    attempt.fetch(move |_| {
        let _ = sender.send(finish(&folder, (!stays).then_some(&root)).map_err(unwritable)?);
        Ok(())
    })?;
    let (contents, layers) = receiver.recv().map_err(|it| unwritable(io::Error::other(it)))?;
    let (limit, body) = (attempt.assignment.terms.saving, json(&contents));
    let unstored = |why| Reason::PackagesFailed.because(format!("they could not be stored: {why}"));
    for (Layer { digest, bytes, .. }, path) in layers {
        let call = format!("put-layer?digest={digest}&size={bytes}");
        let copy = move |mut to| io::copy(&mut File::open(&path)?, &mut to).map(drop);
        upload::send(attempt.supervisor, &call, copy, limit).map_err(unstored)?;
    }
    let publish = move |mut to: io::PipeWriter| to.write_all(&body);
    upload::send(attempt.supervisor, "publish", publish, limit).map_err(unstored)?;
    Ok(Report { exit_code: Some(0), ..Reason::Completed.because("built its packages").into() })
}

/// Packs the environment in `layers_folder`, or else makes it read-only and durable where it is.
fn finish(
    environment: &Path,
    layers_folder: Option<&Path>,
) -> io::Result<(Contents, Vec<(Layer, PathBuf)>)> {
    let mut contents: Contents =
        serde_json::from_slice(&fs::read(environment.join("contents.json"))?)?;
    for entry in WalkDir::new(environment) {
        contents.bytes += entry?.metadata()?.len();
    }
    let Some(folder) = layers_folder else {
        return seal(environment).map(|()| (contents, Vec::new()));
    };
    let layers = layers::pack(environment, folder)?;
    contents.layers = layers.iter().map(|(layer, _)| layer.clone()).collect();
    Ok((contents, layers))
}

/// Gives a failed step its reason, and keeps only the resolver's own words of its last lines.
fn named(mut report: Report) -> Report {
    let Report { cause, last_lines, .. } = &mut report;
    match cause.reason {
        Reason::CommandNotFound => {
            *cause = Reason::PackagesFailed.because("`packages` needs `python3` on the PATH");
        }
        Reason::ExitCode => {
            let is_the_error =
                |it: &String| ["error", "×"].iter().any(|word| it.trim().starts_with(word));
            last_lines.drain(..last_lines.iter().position(is_the_error).unwrap_or(0));
            *cause = Reason::PackagesFailed.because(format!("the build {}", cause.message));
        }
        _ => {}
    }
    report
}

fn unwritable(error: io::Error) -> Cause {
    Reason::PackagesFailed.because(format!("cannot write the environment: {error}"))
}
