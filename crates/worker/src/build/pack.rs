//! Packs files in the formats that GitLab takes, as a stream.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use flate2::write::DeflateEncoder;
use flate2::{Compression, GzBuilder};
use stoker_common::gitlab::Format;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipWriter};

use super::select::Entries;
use crate::context;

/// How much of a large file is tried, to see whether compressing it would be worth a GPU's time.
const SAMPLE: usize = 64 * 1024;

pub(super) fn into(
    sink: impl Write,
    format: Format,
    folder: &Path,
    entries: &Entries,
) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(256 * 1024, sink);
    if format == Format::Zip {
        zip(&mut sink, folder, entries)?;
        return sink.flush();
    }
    for path in entries.keys().filter(|path| folder.join(path).is_file()) {
        let mut file = File::open(folder.join(path)).map_err(context(path.display()))?;
        if format == Format::Raw {
            io::copy(&mut file, &mut sink)?;
        } else {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let mut member = GzBuilder::new().filename(name).write(&mut sink, Compression::fast());
            io::copy(&mut file, &mut member)?;
            member.finish()?;
        }
    }
    sink.flush()
}

fn zip(sink: impl Write, folder: &Path, entries: &Entries) -> io::Result<()> {
    let mut zip = ZipWriter::new_stream(sink);
    for (path, metadata) in entries {
        let (name, source) = (path.to_string_lossy(), folder.join(path));
        let options = SimpleFileOptions::default()
            .unix_permissions(metadata.mode())
            .last_modified_time(modified(metadata).unwrap_or_default());
        let mut add = || {
            if metadata.is_dir() {
                zip.add_directory(&*name, options)?;
            } else if metadata.is_symlink() {
                zip.add_symlink(&name, fs::read_link(&source)?.to_string_lossy(), options)?;
            } else {
                let (file, size) = (File::open(&source)?, metadata.len());
                let options = match is_compressible(&file, size)? {
                    true => options.compression_level(Some(1)),
                    false => options.compression_method(CompressionMethod::Stored),
                };
                zip.start_file(&name, options.large_file(size > 1 << 31))?;
                io::copy(&mut file.take(size), &mut zip)?;
            }
            Ok(())
        };
        add().map_err(context(path.display()))?;
    }
    Ok(zip.finish().map(drop)?)
}

/// Weights shrink by a few percent, at a fraction of the network's speed.
fn is_compressible(file: &File, size: u64) -> io::Result<bool> {
    if size < 4 * SAMPLE as u64 {
        return Ok(true);
    }
    let (mut sample, mut trial) =
        (vec![0; SAMPLE], DeflateEncoder::new(Vec::new(), Compression::fast()));
    file.read_exact_at(&mut sample, size / 2)?;
    trial.write_all(&sample)?;
    Ok(trial.finish()?.len() < SAMPLE * 3 / 4)
}

fn modified(metadata: &Metadata) -> Option<DateTime> {
    let at = jiff::Timestamp::from_second(metadata.mtime()).ok()?;
    jiff::tz::Offset::UTC.to_datetime(at).try_into().ok()
}
