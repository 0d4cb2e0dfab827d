//! Copies the job's output to the spool, and its progress to where the lease thread finds it.

use std::io::{ErrorKind, PipeReader, Read};

use stoker_common::Progress;

use crate::lease::Latest;
use crate::progress::Scanner;
use crate::spool::Spool;

/// Returns when every process that could write to `pipe` has gone.
pub(crate) fn pump(mut pipe: PipeReader, spool: &Spool, latest: &Latest) {
    let mut scanner = Scanner::default();
    let mut buffer = vec![0; 64 * 1024];
    let mut complaint = None;
    let mut scan = |bytes: &[u8]| {
        scanner.feed(bytes, |report| {
            let problem = match report.map(|report| latest.absorb(report)) {
                Ok(true) => return,
                Ok(false) => format!(
                    "at most {} metrics are kept, with names of at most {} bytes",
                    Progress::MAX_METRICS,
                    Progress::MAX_NAME
                ),
                Err(problem) => problem,
            };
            complaint.get_or_insert(problem);
        });
        complaint.take()
    };
    // Said once, and only between lines, so that it never lands inside the job's own output.
    let (mut unsaid, mut said) = (None, false);
    loop {
        let bytes = match pipe.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => break,
            Ok(count) => &buffer[..count],
        };
        spool.append(bytes);
        unsaid = unsaid.or(scan(bytes));
        if let Some(problem) = unsaid.take_if(|_| !said && bytes.ends_with(b"\n")) {
            spool.append(
                format!("stoker: a ::progress line was not understood: {problem}\n").as_bytes(),
            );
            said = true;
        }
    }
    scan(b"\n");
}
