//! Keeps most of a bar's frames out of the log. Frames are dropped only when as many others, which
//! differ in their numbers alone, have been drawn over them.

use memchr::{memchr, memchr_iter, memmem};

/// The most bars that take turns to be drawn.
const MAX_BARS: usize = 4;
/// Anything longer is not a frame.
const MAX_FRAME: usize = 4096;
/// What is shorter could be part of any data.
const LEAST_FRAME: usize = 5;
const CURSOR_UP: [&[u8]; 2] = [b"\x1b[A", b"\x1b[1A"];

#[derive(Default)]
pub(crate) struct Redraws {
    /// The latest frames that have ended, each from its `\r`.
    held: Vec<Vec<u8>>,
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
            // A bar may leave the cursor on a lower line for the next, but text there is no frame.
            let has_moved_on = || !self.open.ends_with(b"\n") && descent(&self.open) > 0;
            if self.open.len() > MAX_FRAME || has_moved_on() {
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
        kept.extend(self.held.drain(..).flatten());
    }

    fn end_frame(&mut self, kept: &mut Vec<u8>) {
        self.held.push(std::mem::take(&mut self.open));
        let is_replaced = |(old, new): (&Vec<u8>, &Vec<u8>)| {
            let first_line = &new[..memchr(b'\n', new).unwrap_or(new.len())];
            [first_line, new]
                .iter()
                .any(|new| words(old).zip(words(new)).is_some_and(|(a, b)| a.eq(b)))
        };
        let replaced = (1..=self.held.len() / 2).find_map(|count| {
            let start = self.held.len() - 2 * count;
            let (old, new) = self.held[start..].split_at(count);
            (old.iter().map(|it| descent(it)).sum::<isize>() == 0
                && old.iter().zip(new).all(is_replaced))
            .then_some(start..start + count)
        });
        match replaced {
            Some(frames) => drop(self.held.drain(frames)),
            None if self.held.len() == 2 * MAX_BARS => kept.extend(self.held.remove(0)),
            None => {}
        }
    }
}

/// How many lines further down a frame leaves the cursor.
fn descent(frame: &[u8]) -> isize {
    let up: usize = CURSOR_UP.iter().map(|up| memmem::find_iter(frame, up).count()).sum();
    memchr_iter(b'\n', frame).count() as isize - up as isize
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
            (
                "\rout 1\n\rin 1\x1b[A\rout 2\n\rin 2\x1b[A\rout 3\n\rin 3\x1b[A\rdone",
                "\rout 3\n\rin 3\x1b[A\rdone",
            ),
            ("\rround 1\n\rround 2\n\rround 3\n", "\rround 1\n\rround 2\n\rround 3\n"),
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
