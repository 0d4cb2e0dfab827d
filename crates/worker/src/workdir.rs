//! Fetches the job's workdir.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use stoker_common::{Cause, Reason};

use crate::archive::{self, Links};
use crate::client::{Backoff, Client, Failure};

/// The GPU is paid for meanwhile, so storage that stays down is not waited out.
const STORAGE_TRIES: u32 = 30;

/// By way of a file, so that a dropped connection is not mistaken for a bad archive.
pub(crate) fn fetch(client: &Client, folder: &Path) -> Result<(), Cause> {
    let unwritable = |error: io::Error| {
        Reason::WorkerFailed.because(format!("cannot write the workdir: {error}"))
    };
    let path = folder.with_extension("tar");
    let (mut backoff, mut refusals) = (Backoff::default(), 0);
    let file = loop {
        let mut options = File::options();
        let mut file = options
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(&path)
            .map_err(unwritable)?;
        let failure = match download(client, &mut file).map_err(unwritable)? {
            Ok(()) => break file.rewind().map(|()| file).map_err(unwritable)?,
            Err(failure) => failure,
        };
        refusals += u32::from(matches!(failure, Failure::Storage));
        let reason = match failure {
            Failure::Missing => Reason::WorkdirFailed,
            Failure::Gone => Reason::Evicted,
            _ if refusals == STORAGE_TRIES => Reason::WorkerFailed,
            _ => {
                std::thread::sleep(backoff.after(&failure));
                continue;
            }
        };
        return Err(reason.because(format!("cannot fetch the workdir: {failure}")));
    };
    let _ = fs::remove_file(path);
    archive::unpack(BufReader::new(file), folder, Links::Allowed, |_, _| {}).map_err(|error| {
        Reason::WorkdirFailed.because(format!("cannot unpack the workdir: {error}"))
    })
}

/// The outer error is the disk's, and the inner one the network's.
fn download(client: &Client, file: &mut File) -> io::Result<Result<(), Failure>> {
    let mut source = match client.workdir() {
        Ok(source) => source,
        Err(failure) => return Ok(Err(failure)),
    };
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match source.read(&mut buffer) {
            Ok(0) => return Ok(Ok(())),
            Ok(count) => file.write_all(&buffer[..count])?,
            Err(error) => return Ok(Err(client.passing("workdir", error))),
        }
    }
}
