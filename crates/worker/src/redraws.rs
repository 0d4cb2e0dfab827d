//! Keeps most of a bar's frames out of the log. A frame is dropped only when the next one, which
//! differs in its numbers alone, has been drawn over it.

use memchr::{memchr, memchr_iter, memmem};

/// Anything longer is not a frame.
const MAX_FRAME: usize = 4096;
/// What is shorter could be part of any data.
const LEAST_FRAME: usize = 5;
const CURSOR_UP: &[u8] = b"\x1b[A";

#[derive(Default)]
pub(crate) struct Redraws {
    /// A frame that has ended, from its `\r`.
    last: Vec<u8>,
    /// The one that is being written. It is empty while output passes straight through.
    open: Vec<u8>,
}

impl Redraws {
    /// Adds to `kept` what no later frame can replace.
    pub(crate) fn feed(&mut self, mut bytes: &[u8], kept: &mut Vec<u8>) {
        while let Some((&first, rest)) = bytes.split_first() {
            let part;
            (part, bytes) = bytes.split_at(1 + memchr(b'\r', rest).unwrap_or(rest.len()));
            if first == b'\r' && self.open.iter().any(|&byte| byte != b'\r') {
                self.end_frame(kept);
            }
            if first != b'\r' && self.open.is_empty() {
                kept.extend_from_slice(part);
                continue;
            }
            self.open.extend_from_slice(part);
            // An inner bar goes up a line after each frame, and down again before the next.
            let moves_down = || {
                memchr_iter(b'\n', &self.open).count()
                    > memmem::find_iter(&self.open, CURSOR_UP).count()
            };
            if self.open.len() > MAX_FRAME || moves_down() {
                self.flush(kept);
            }
        }
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.open.is_empty()
    }

    /// Adds the latest frame to `kept`.
    pub(crate) fn flush(&mut self, kept: &mut Vec<u8>) {
        self.end_frame(kept);
        kept.append(&mut self.last);
    }

    fn end_frame(&mut self, kept: &mut Vec<u8>) {
        let drawn = &self.open[..memchr(b'\n', &self.open).unwrap_or(self.open.len())];
        let is_replaced = words(&self.last).zip(words(drawn)).is_some_and(|(a, b)| a.eq(b));
        if !is_replaced {
            kept.extend_from_slice(&self.last);
        }
        self.last.clear();
        std::mem::swap(&mut self.last, &mut self.open);
    }
}

/// A frame's letters, if it is text with a number in it. Those of a number's exponent and of a
/// rate's unit come and go.
fn words(frame: &[u8]) -> Option<impl Iterator<Item = char>> {
    let text = str::from_utf8(frame).ok()?;
    (text.len() >= LEAST_FRAME && frame.iter().any(u8::is_ascii_digit))
        .then(|| text.chars().filter(|c| c.is_alphabetic() && !"ems".contains(*c)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(output: &[u8], read_size: usize) -> Vec<u8> {
        let (mut redraws, mut kept) = (Redraws::default(), Vec::new());
        output.chunks(read_size).for_each(|part| redraws.feed(part, &mut kept));
        redraws.flush(&mut kept);
        kept
    }

    #[test]
    fn of_a_bar_s_frames_the_last_is_kept_and_all_else_stays() {
        for (output, expected) in [
            ("a\n\r1/3 loss=9\r2/3 loss=8\r3/3 loss=1e-7\nb", "a\n\r3/3 loss=1e-7\nb"),
            ("step 1\rstep 2\rstep 3\rstep 4\r\n", "step 1\rstep 4\r\n"),
            ("\n\rin 1/3\x1b[A\n\rin 2/3\x1b[A\n\rin 3/3\x1b[A\rout 1", "\n\rin 3/3\x1b[A\rout 1"),
            ("\rread a.txt 1\rread b.txt 2\r", "\rread a.txt 1\rread b.txt 2\r"),
            ("line 1\r\nline 2\r\nline 3\r\n", "line 1\r\nline 2\r\nline 3\r\n"),
        ] {
            for read_size in 1..=output.len() {
                let kept = kept(output.as_bytes(), read_size);
                assert_eq!(String::from_utf8_lossy(&kept), expected, "{read_size}");
            }
        }
    }

    #[test]
    fn data_that_is_not_a_bar_passes_whole() {
        let scatter = |n: u64| (n.wrapping_mul(n).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
        let noise: Vec<_> = (0..500_000).map(scatter).collect();
        assert!(kept(&noise, 1000) == noise);
    }
}
