//! Leaves out the frames that rich draws and then erases, so that only what a terminal would be
//! left with is shown. Its cursor moves would otherwise erase Stoker's lines, and other jobs'.

use memchr::memmem;

const HIDE_CURSOR: &[u8] = b"\x1b[?25l";
const SHOW_CURSOR: &[u8] = b"\x1b[?25h";
const ERASE_LINE: &[u8] = b"\x1b[2K";
const CURSOR_UP: &[u8] = b"\x1b[1A";
/// No terminal is this tall, so lines further up cannot be erased.
const MAX_HELD: usize = 200;

#[derive(Default)]
pub(super) struct Live {
    /// The cursor is hidden, as it is while rich has a display open.
    is_open: bool,
    /// The lines since the last erasure. The next shows which of them were a frame.
    held: Vec<Vec<u8>>,
}

impl Live {
    /// Takes whole lines and frames, and gives those that are there to stay.
    pub(super) fn feed(&mut self, lines: &[u8]) -> Vec<u8> {
        if !self.is_open && memmem::find(lines, HIDE_CURSOR).is_none() {
            return lines.to_vec();
        }
        let mut shown = Vec::new();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            let (body, end) =
                line.split_at(line.len() - if line.ends_with(b"\r\n") { 2 } else { 0 });
            let mut frames = body.split_inclusive(|&byte| byte == b'\r').peekable();
            while let Some(frame) = frames.next() {
                let end = if frames.peek().is_none() { end } else { &[] };
                self.take(&[frame, end].concat(), &mut shown);
            }
            shown.extend(if body.is_empty() { end } else { &[] });
        }
        shown
    }

    fn take(&mut self, frame: &[u8], shown: &mut Vec<u8>) {
        let [hidden, restored, erased] = [HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE]
            .map(|code| memmem::rfind(frame, code).map(|at| at + code.len()));
        if !self.is_open && hidden.is_none() {
            return shown.extend(frame);
        }
        let ups = memmem::find_iter(frame, CURSOR_UP).count();
        self.held.truncate(self.held.len().saturating_sub(ups));
        if erased.or(restored).is_some() || self.held.len() > MAX_HELD {
            shown.extend(self.finish());
        }
        self.is_open = hidden >= restored;
        let text = &frame[hidden.max(restored).max(erased).unwrap_or(0)..];
        match self.is_open {
            true => self.held.extend(text.ends_with(b"\n").then(|| text.to_vec())),
            false => shown.extend(text),
        }
    }

    pub(super) fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held).concat()
    }
}
