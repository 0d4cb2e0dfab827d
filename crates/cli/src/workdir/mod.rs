//! Packs a job's folder, and uploads it unless the dispatcher has it.
//!
//! The same files always make the same archive, whatever their times and owners.

mod repository;
mod revision;
mod selection;

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::path::{Component, Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::{Method, StatusCode, header};
use ring::digest;
use stoker_common::api::MAX_WORKDIR_HEADER;
use stoker_common::document::{Invalid, ensure};
use stoker_common::{Bytes, Digest, JobSpec, Outputs};
use tar::HeaderMode;

pub(crate) use revision::add_revision;

use crate::args::Global;
use crate::client::Client;
use crate::inputs::Origin;
use crate::render::say;

/// Has the same syntax as `.gitignore`, and outranks it.
const OWN_IGNORE_FILE: &str = ".stokerignore";
/// A folder this large has most likely got data or a virtual environment in it.
const LARGE: u64 = 100 << 20;

/// What is to be sent of a folder.
pub(crate) struct Listing {
    pub(crate) folder: PathBuf,
    /// Paths within it, in order, with the size of each that is not a folder.
    entries: Vec<(PathBuf, Option<u64>)>,
}

pub(crate) struct Archive {
    pub(crate) listing: Listing,
    pub(crate) digest: Digest,
    file: File,
    size: u64,
}

/// `None` if the job has no workdir, or names one that has been uploaded.
pub(crate) fn list(
    spec: &JobSpec,
    origin: &Origin,
    global: &Global,
) -> Result<Option<Listing>, Invalid> {
    let Some(given) = spec.workdir.as_ref().filter(|it| it.parse::<Digest>().is_err()) else {
        return Ok(None);
    };
    let data_dir = global.data_dir().and_then(|dir| dir.canonicalize().ok());
    walk(&origin.folder.join(given), data_dir).map(Some).map_err(|invalid| origin.place(invalid))
}

fn unreadable(path: &Path, error: impl fmt::Display) -> Invalid {
    Invalid::new("workdir", format!("cannot read {}: {error}", path.display()))
}

/// `data_dir` has the dispatcher's token and key in it, and is never sent.
fn walk(given: &Path, data_dir: Option<PathBuf>) -> Result<Listing, Invalid> {
    let folder = given.canonicalize().map_err(|error| {
        unreadable(
            given,
            format_args!("{error}; in a job's file, it is relative to that file, and has no `~`"),
        )
    })?;
    ensure(folder.is_dir(), "workdir", "is a file; give the folder that it is in")?;
    let selected = selection::select(&folder, data_dir.as_deref())
        .map_err(|error| unreadable(&folder, format_args!("{error:#}")))?;
    let mut entries = Vec::new();
    for (path, metadata) in selected {
        let path = path.strip_prefix(&folder).unwrap_or(&path).to_owned();
        if metadata.is_symlink() && leads_out(&folder, &path) {
            say(format_args!(
                "warning: {} is a link out of the workdir; only the link is sent",
                path.display()
            ));
        }
        entries.push((path, (!metadata.is_dir()).then_some(metadata.len())));
    }
    let listing = Listing { folder, entries };
    let nothing = format!("{} has no files, or all of them are ignored", listing.folder.display());
    ensure(listing.total().files > 0, "workdir", nothing)?;
    Ok(listing)
}

fn leads_out(folder: &Path, link: &Path) -> bool {
    let target = folder.join(link).read_link().unwrap_or_default();
    let step = |depth: usize, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        _ => None,
    };
    target.components().try_fold(link.components().count() - 1, step).is_none()
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.folder.display(), self.total())
    }
}

impl Listing {
    fn total(&self) -> Outputs {
        let sizes = self.entries.iter().filter_map(|&(_, size)| size);
        Outputs { files: sizes.clone().count() as u64, bytes: sizes.sum() }
    }

    /// The largest thing at the top of the folder, and what to do about it.
    fn advice(&self) -> String {
        let tops = self.entries.chunk_by(|(a, _), (b, _)| a.iter().next() == b.iter().next());
        let sized =
            tops.map(|top| (top.iter().filter_map(|&(_, size)| size).sum::<u64>(), &top[0].0));
        let largest = sized
            .max()
            .map(|(size, top)| format!("{} is {}; ", top.display(), Bytes(size).rounded()));
        format!(
            "{}list what is not code in .gitignore or {OWN_IGNORE_FILE}",
            largest.unwrap_or_default()
        )
    }

    pub(crate) fn pack(self) -> Result<Archive, Invalid> {
        if self.total().bytes > LARGE {
            say(format_args!("warning: the workdir {self} is large: {}", self.advice()));
        }
        let no_room = |error: io::Error| {
            Invalid::new("workdir", format!("cannot write its archive: {error}; check TMPDIR"))
        };
        let file = BufWriter::new(tempfile::tempfile().map_err(no_room)?);
        let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
        tar.mode(HeaderMode::Deterministic);
        tar.follow_symlinks(false);
        for (path, _) in &self.entries {
            let source = self.folder.join(path);
            let added = match source.symlink_metadata().is_ok_and(|it| it.is_file()) {
                true => stoker_worker::append(&mut tar, &source, path, HeaderMode::Deterministic),
                false => tar.append_path_with_name(&source, path),
            };
            added.map_err(|error| unreadable(&source, error))?;
        }
        let finish = || tar.into_inner()?.finish()?.into_inner().map_err(io::Error::from);
        let mut file = finish().map_err(no_room)?;
        let (digest, size) = hash(&mut file).map_err(no_room)?;
        Ok(Archive { listing: self, digest, file, size })
    }
}

fn hash(file: &mut File) -> io::Result<(Digest, u64)> {
    file.rewind()?;
    let (mut context, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok((Digest::of(context.finish().as_ref()), file.stream_position()?)),
            count => context.update(&buffer[..count]),
        }
    }
}

impl Archive {
    pub(crate) async fn upload(&self, client: &Client, origin: &Origin) -> anyhow::Result<()> {
        let path = format!("workdirs/{}", self.digest);
        let ask = || client.exchange(client.in_project(Method::HEAD, &path));
        let answer = client.with_retries(ask).await?;
        if answer.status() == StatusCode::OK {
            return Ok(());
        }
        let limit =
            answer.headers().get(MAX_WORKDIR_HEADER).and_then(|it| it.to_str().ok()?.parse().ok());
        if let Some(limit) = limit.filter(|&limit| self.size > limit) {
            let (size, limit, advice) =
                (Bytes(self.size).rounded(), Bytes(limit), self.listing.advice());
            let message =
                format!("packs to {size}, and `storage.max_workdir` is {limit}: {advice}");
            return Err(origin.place(Invalid::new("workdir", message)).into());
        }
        say(format_args!("Sending {}.", self.listing));
        let send = async || {
            let request =
                client.in_project(Method::PUT, &path).header(header::CONTENT_LENGTH, self.size);
            client.send(request.body(reqwest::Body::wrap_stream(self.parts()))).await
        };
        Ok(client.with_retries(send).await.map(drop)?)
    }

    /// Each try has its own place in the file.
    fn parts(&self) -> impl futures::Stream<Item = io::Result<Vec<u8>>> + use<> {
        use std::os::unix::fs::FileExt;
        const PART: u64 = 1 << 18;
        let (file, size) = (self.file.try_clone(), self.size);
        futures::stream::iter((0..size).step_by(PART as usize).map(move |offset| {
            let mut part = vec![0; PART.min(size - offset) as usize];
            file.as_ref().map_err(io::Error::kind)?.read_exact_at(&mut part, offset).map(|()| part)
        }))
    }
}
