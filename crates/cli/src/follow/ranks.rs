//! Puts its rank before each line of a job's output, so that several ranks' can be mixed.

/// A line that grows past this is broken.
const MAX_PENDING: usize = 64 * 1024;

pub(crate) struct RankLabel {
    /// `None` if only one rank is shown, whose output passes as it is.
    label: Option<String>,
    pending: Vec<u8>,
}

impl RankLabel {
    /// For one of `count` ranks that are shown.
    pub(crate) fn new(rank: u32, count: usize) -> Self {
        Self { label: (count > 1).then(|| format!("[rank {rank}] ")), pending: Vec::new() }
    }

    /// The lines that `bytes` completes. Of a bar that is redrawn, that is its last frame.
    pub(crate) fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(label) = &self.label else { return bytes.to_vec() };
        let mut text = Vec::new();
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.pending.extend(part);
            if part.ends_with(b"\n") || self.pending.len() > MAX_PENDING {
                let mut frames = self.pending.rsplit(|byte| b"\r\n".contains(byte));
                let frame = frames.find(|it| !it.is_empty()).unwrap_or_default();
                text.extend([label.as_bytes(), frame, b"\n"].concat());
                self.pending.clear();
            }
        }
        text
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        if self.pending.is_empty() { Vec::new() } else { self.feed(b"\n") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_labelled_once_however_it_arrives() {
        let output = b"one\r\n\n\r10%\r20%\nlast";
        for size in 1..output.len() {
            let mut label = RankLabel::new(1, 2);
            let mut shown: Vec<u8> = output.chunks(size).flat_map(|it| label.feed(it)).collect();
            shown.extend(label.finish());
            assert_eq!(shown, b"[rank 1] one\n[rank 1] \n[rank 1] 20%\n[rank 1] last\n");
        }
    }
}
