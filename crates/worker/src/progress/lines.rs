//! Splits output into lines, however it was cut into reads. A bar's frame is a line too.

use std::borrow::Cow;

/// A longer line is passed to the log and not looked at.
const MAX_LINE: usize = 64 * 1024;

/// How a line began and ended.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    /// It began with `\r`.
    pub(super) is_redrawn: bool,
    /// It ended with `\n`.
    pub(super) is_final: bool,
    /// It has not ended, and looks like a whole frame. It will be seen again.
    pub(super) is_open: bool,
}

#[derive(Default)]
pub(super) struct Splitter {
    line: Vec<u8>,
    overlong: bool,
    is_redrawn: bool,
}

impl Splitter {
    pub(super) fn feed(&mut self, mut bytes: &[u8], mut found: impl FnMut(&[u8], Edge)) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            self.keep(&bytes[..end]);
            let is_final = bytes[end] == b'\n';
            if !self.overlong && !self.line.is_empty() {
                found(&self.line, Edge { is_redrawn: self.is_redrawn, is_final, is_open: false });
            }
            self.line.clear();
            (self.overlong, self.is_redrawn, bytes) = (false, !is_final, &bytes[end + 1..]);
        }
        self.keep(bytes);
        // tqdm ends a frame only by starting the next, which may be minutes away.
        if self.is_redrawn && !self.overlong && self.line.ends_with(b"]") {
            found(&self.line, Edge { is_redrawn: true, is_final: false, is_open: true });
        }
    }

    fn keep(&mut self, part: &[u8]) {
        self.overlong |= self.line.len() + part.len() > MAX_LINE;
        if !self.overlong {
            self.line.extend_from_slice(part);
        }
    }
}

/// A line as text, without colours, cursor moves or other control characters.
pub(crate) fn plain(line: &[u8]) -> Cow<'_, str> {
    // Both are written for speed: a check is faster than a repair, and a fold than an early exit.
    let text = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::from);
    if !line.iter().fold(false, |found, byte| found | byte.is_ascii_control()) {
        return text;
    }
    let (mut chars, mut kept) = (text.chars(), String::new());
    while let Some(c) = chars.next() {
        match c {
            '\x1b' if chars.next() == Some('[') => drop(chars.find(|c| ('@'..='~').contains(c))),
            '\t' => kept.push(' '),
            c if c.is_control() => {}
            c => kept.push(c),
        }
    }
    kept.into()
}
