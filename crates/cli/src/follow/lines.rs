//! Cuts a job's output into whole lines, leaving out the `::progress` ones, which are shown as
//! progress.

use stoker_common::reports;

use super::live::Live;

/// A line that grows past this is let through in parts.
const MAX_PENDING: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Lines {
    pending: Vec<u8>,
    live: Live,
}

impl Lines {
    /// The lines that `bytes` completes. Each ends in `\n`, or in the `\r` of a bar being redrawn.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.pending.extend_from_slice(bytes);
        // A final `\r` waits, in case it is the first half of `\r\n`.
        let searched = self.pending.strip_suffix(b"\r").unwrap_or(&self.pending);
        let whole =
            searched.iter().rposition(|&byte| byte == b'\n' || byte == b'\r').map(|last| last + 1);
        let end =
            whole.unwrap_or(if self.pending.len() > MAX_PENDING { self.pending.len() } else { 0 });
        let lines = self.live.feed(&self.pending[..end]);
        self.pending.drain(..end);
        reports::strip(&lines)
    }

    /// The line being written, which is a bar's latest frame if the job draws one.
    pub(super) fn unfinished(&self) -> &[u8] {
        &self.pending
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let rest = if self.pending.is_empty() { Vec::new() } else { self.feed(b"\n") };
        [rest, reports::strip(&self.live.finish())].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_display_that_rich_redraws_only_the_last_frame_is_shown() {
        let output = b"a\n\x1b[?25lbar 1\nmore 1\r\x1b[2K\x1b[1A\x1b[2Ksaid\r\nbar 2\nmore 2\
                       \r\x1b[2K\x1b[1A\x1b[2Kbar 3\n\x1b[?25hb\n";
        for size in 1..output.len() {
            let mut lines = Lines::default();
            let shown: Vec<u8> = output.chunks(size).flat_map(|part| lines.feed(part)).collect();
            assert_eq!(String::from_utf8_lossy(&shown), "a\nsaid\r\nbar 3\nb\n");
        }
    }

    #[test]
    fn output_passes_unchanged_but_for_progress_lines() {
        let output = b"one\r\n::progress {\"step\": 1}\r\n\r10%\r20%\n\xff ::progress {}\nlast";
        for size in 1..output.len() {
            let mut lines = Lines::default();
            let mut shown: Vec<u8> =
                output.chunks(size).flat_map(|part| lines.feed(part)).collect();
            shown.extend(lines.finish());
            assert_eq!(shown, b"one\r\n\r10%\r20%\n\xff \nlast\n");
        }
    }
}
