//! Finds the files that a job's `outputs` name, and streams them to the dispatcher as one tar.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, PipeWriter, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use glob::{MatchOptions, Pattern};
use stoker_common::protocol::{Assignment, DOWNLOADS};
use stoker_common::{Bytes, Outputs};
use walkdir::WalkDir;

use crate::client::{Backoff, Client, Failure};
use crate::supervisor::{DELIVERY_PATIENCE, Event, Supervisor};

const MAX_FILES: usize = 100_000;
/// As in a shell: `*` stops at a `/`, and does not match a name that starts with a dot.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// Each file's size, by its path from the job's folder.
type Files = BTreeMap<PathBuf, u64>;

/// Gives what was stored, if anything matched, or why it could not be.
pub(crate) fn save(
    supervisor: &mut Supervisor,
    assignment: &Assignment,
    folder: &Path,
) -> Result<Option<Outputs>, String> {
    let mut files = Files::new();
    for glob in &assignment.outputs {
        let mut matches = find(folder, glob).take(MAX_FILES + 1).peekable();
        if matches.peek().is_none() {
            supervisor.spool.note(format_args!("no file matches the output `{glob}`"));
        }
        files.extend(matches);
    }
    let outputs = Outputs { files: files.len() as u64, bytes: files.values().sum() };
    if files.len() > MAX_FILES {
        return Err(format!("they are more than {MAX_FILES} files; put them in an archive"));
    } else if Bytes(outputs.bytes) > assignment.max_outputs {
        let most = assignment.max_outputs;
        return Err(format!("they are {outputs}, and `storage.max_outputs` is {most}"));
    } else if files.is_empty() {
        return Ok(None);
    }
    supervisor.spool.note(format_args!("storing outputs: {outputs}"));
    let limit = assignment.terms.saving;
    persist(supervisor, Arc::new((folder.to_owned(), files)), limit).map(|()| Some(outputs))
}

/// Tries for `limit`. Time in which the dispatcher is away does not count, unless the worker has
/// been told to stop: giving up would mean training again.
fn persist(
    supervisor: &mut Supervisor,
    load: Arc<(PathBuf, Files)>,
    limit: stoker_common::Duration,
) -> Result<(), String> {
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    let (mut deadline, mut pause) = (began + limit.to_std(), Duration::ZERO);
    let mut last_failure = String::new();
    loop {
        let (client, load) = (supervisor.client.clone(), load.clone());
        supervisor.spawn(move |events| {
            std::thread::sleep(pause);
            let _ = events.send(Event::Saved(upload(&client, load, limit.to_std())));
        });
        let failure = loop {
            match supervisor.next(deadline) {
                _ if supervisor.heard.unwanted => return Err(Failure::Gone.to_string()),
                Some(Event::Saved(Ok(()))) => return Ok(()),
                Some(Event::Saved(Err(failure))) => break failure,
                Some(_) => {}
                None => {
                    return Err(format!(
                        "that took more than `attempts.output_timeout` ({limit}){last_failure}"
                    ));
                }
            }
        };
        if let Failure::Unreadable(_) | Failure::Gone = failure {
            return Err(failure.to_string());
        }
        (last_failure, pause) = (format!(": {failure}"), backoff.after(&failure));
        let is_away = !supervisor.client.is_there();
        if is_away && !supervisor.heard.told_to_stop && began.elapsed() < DELIVERY_PATIENCE {
            deadline = Instant::now() + pause + limit.to_std();
        }
    }
}

/// The files that match, and those in folders that do. A link to a file counts as that file.
fn find(folder: &Path, glob: &str) -> impl Iterator<Item = (PathBuf, u64)> {
    let parts: Vec<_> = glob.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let pattern = Pattern::new(&parts.join("/")).unwrap_or_default();
    // Only the part of the tree that could match is walked.
    let fixed = parts.iter().take_while(|part| !part.contains(['*', '?', '[']));
    let start = folder.join(fixed.collect::<PathBuf>());
    let depth = parts.iter().position(|part| *part == "**").unwrap_or(parts.len());
    let leading: Vec<_> =
        parts[..depth].iter().filter_map(|part| Pattern::new(part).ok()).collect();
    let relative = move |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
    let could_match = move |entry: &walkdir::DirEntry| {
        let path = relative(entry.path());
        let mut pairs = leading.iter().zip(&path);
        (entry.depth() == 0 || entry.file_name() != DOWNLOADS)
            && pairs.all(|(part, name)| part.matches_with(&name.to_string_lossy(), AS_A_SHELL))
    };
    let entries = WalkDir::new(start).same_file_system(true).into_iter().filter_entry(could_match);
    entries.flatten().filter_map(move |entry| {
        let path = relative(entry.path());
        let is_wanted =
            path.ancestors().any(|it| pattern.matches_with(&it.to_string_lossy(), AS_A_SHELL));
        let metadata = is_wanted.then(|| entry.path().metadata())?.ok()?;
        metadata.is_file().then_some((path, metadata.len()))
    })
}

fn upload(client: &Client, load: Arc<(PathBuf, Files)>, patience: Duration) -> Result<(), Failure> {
    let (reader, writer) = io::pipe().map_err(|error| client.passing("outputs", error))?;
    let packer = std::thread::spawn(move || pack(&load.0, &load.1, writer));
    let mut tar = reader.chain(Verdict { packer: Some(packer), failure: None });
    let sent = client.outputs(&mut tar, patience);
    tar.into_inner().1.failure.map_or(sent, |failure| Err(Failure::Unreadable(failure)))
}

fn pack(folder: &Path, files: &Files, pipe: PipeWriter) -> io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(256 * 1024, pipe));
    for (path, &size) in files {
        let mut add = || {
            let (mut file, mut header) = (File::open(folder.join(path))?, tar::Header::new_gnu());
            header.set_metadata(&file.metadata()?);
            header.set_size(size);
            tar.append_data(&mut header, path, (&file).take(size))?;
            let is_whole = file.stream_position()? == size;
            if is_whole { Ok(()) } else { Err(io::Error::other("it changed while it was read")) }
        };
        add().map_err(crate::context(path.display()))?;
    }
    tar.into_inner()?.into_inner().map(drop).map_err(Into::into)
}

/// Ends the stream in an error if packing has failed, so that half a tar is not taken for a whole.
struct Verdict {
    packer: Option<JoinHandle<io::Result<()>>>,
    failure: Option<String>,
}

impl Read for Verdict {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        let Some(packer) = self.packer.take() else { return Ok(0) };
        let packed = packer.join().unwrap_or_else(|_| Err(io::Error::other("packing failed")));
        self.failure = packed.as_ref().err().map(ToString::to_string);
        packed.map(|()| 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_means_what_it_does_in_a_shell_and_a_folder_brings_all_that_is_in_it() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a.pt", "b.txt", "runs/1/c.pt", "runs/1/.d", ".venv/e.pt"] {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, name).unwrap();
        }
        std::os::unix::fs::symlink("runs/1/c.pt", folder.path().join("best")).unwrap();
        std::os::unix::fs::symlink("..", folder.path().join("runs/loop")).unwrap();
        for (glob, expected) in [
            ("*.pt", "a.pt"),
            ("./**/*.pt", "a.pt runs/1/c.pt"),
            ("runs/", "runs/1/.d runs/1/c.pt"),
            ("r?ns/[0-9]/*", "runs/1/c.pt"),
            ("best", "best"),
            (".", ".venv/e.pt a.pt b.txt best runs/1/.d runs/1/c.pt"),
            ("missing/*", ""),
        ] {
            let files: Files = find(folder.path(), glob).collect();
            let names: Vec<_> = files.keys().map(|path| path.to_str().unwrap()).collect();
            assert_eq!(names.join(" "), expected, "{glob}");
        }
    }
}
