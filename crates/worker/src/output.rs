//! Copies the job's output to the spool, and its progress to where the lease thread finds it.
//! Secrets are masked first, so nothing after that can pass one on.

use std::io::{ErrorKind, PipeReader, Read};

use stoker_common::Progress;

use crate::latest::Latest;
use crate::mask::Mask;
use crate::progress::Reader;
use crate::spool::Spool;

/// Returns when every process that could write to `pipe` has gone.
pub(crate) fn pump(
    mut pipe: PipeReader,
    mut mask: Mask,
    mut reader: Option<Reader>,
    spool: &Spool,
    latest: &Latest,
) {
    let mut buffer = vec![0; 64 * 1024];
    let mut has_complained = false;
    let mut take = |bytes: &[u8]| {
        let problem = reader.as_mut().and_then(|reader| scan(reader, bytes, latest));
        latest.writing(bytes, || match problem.filter(|_| !has_complained) {
            None => spool.append(bytes),
            // Between lines, so that it never lands inside one of the job's own.
            Some(problem) => {
                let (lines, rest) =
                    bytes.split_at(memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1));
                let note = format!("stoker: a ::progress line was not understood: {problem}\n");
                spool.append(&[lines, note.as_bytes(), rest].concat());
                has_complained = true;
            }
        });
    };
    loop {
        match pipe.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(count) => take(&mask.feed(&buffer[..count])),
        }
    }
    take(&mask.finish());
    if let Some(reader) = &mut reader {
        scan(reader, b"\n", latest);
    }
}

/// Takes in the reports that `bytes` completes, and returns what was wrong with the first bad one.
fn scan(reader: &mut Reader, bytes: &[u8], latest: &Latest) -> Option<String> {
    let mut complaint = None;
    reader.feed(bytes, |report| {
        let problem = match report.map(|report| latest.absorb(report)) {
            Ok(true) => return,
            Ok(false) => format!(
                "at most {} metrics are kept, with names of at most {} bytes",
                Progress::MAX_METRICS,
                Progress::MAX_NAME
            ),
            Err(problem) => format!("{problem}; it must be JSON, as Python's json.dumps writes it"),
        };
        complaint.get_or_insert(problem);
    });
    complaint
}
