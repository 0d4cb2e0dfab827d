//! The log that GitLab is sent: Stoker's own text, between stretches of the attempts' logs.
//!
//! GitLab only appends, so what has been sent must read the same ever after. This is a recipe for
//! those bytes, which is small enough to store before each sending. It is a stored format.

use serde::{Deserialize, Serialize};
use stoker_common::api::Refusal;
use stoker_common::{AttemptId, Job};

use crate::storage::logs::{Cursor, LogPart, Logs};
use crate::storage::refusal;

/// The most that one call carries. A proxy's usual limit is twice this.
const MAX_PATCH: usize = 512 * 1024;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Trace {
    parts: Vec<Part>,
    /// How much GitLab has. What is stored may be behind, and GitLab then says so.
    pub(super) sent: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Text(String),
    Output {
        attempt: u32,
        start: u64,
        end: u64,
    },
    /// Bytes that GitLab has and that are not known here, as after a restore from a backup.
    Unknown(u64),
}

impl Part {
    fn length(&self) -> u64 {
        match self {
            Self::Text(text) => text.len() as u64,
            Self::Output { start, end, .. } => end - start,
            Self::Unknown(length) => *length,
        }
    }
}

impl Trace {
    pub(super) fn length(&self) -> u64 {
        self.parts.iter().map(Part::length).sum()
    }

    /// Adds lines.
    pub(super) fn say(&mut self, lines: &str) {
        match self.parts.last_mut() {
            Some(Part::Text(text)) => text.push_str(lines),
            // Output may have stopped in the middle of a line.
            Some(_) => self.parts.push(Part::Text(format!("\x1b[0m\n{lines}"))),
            None => self.parts.push(Part::Text(lines.to_owned())),
        }
    }

    pub(super) fn show(&mut self, attempt: u32, start: u64, end: u64) {
        match self.parts.last_mut() {
            _ if start >= end => {}
            Some(Part::Output { attempt: same, end: last, .. })
                if (*same, *last) == (attempt, start) =>
            {
                *last = end
            }
            _ => self.parts.push(Part::Output { attempt, start, end }),
        }
    }

    /// Takes GitLab's word for how much it has.
    pub(super) fn acknowledge(&mut self, length: u64) {
        let excess = length.saturating_sub(self.length());
        self.parts.extend((excess > 0).then_some(Part::Unknown(excess)));
        self.sent = length;
    }

    /// The next bytes from `offset`. It stops short where a worker has yet to send its output again
    /// after a restart. What no worker is left to send is blank.
    pub(super) async fn read(
        &self,
        logs: &Logs,
        job: Option<&Job>,
        offset: u64,
    ) -> Result<Vec<u8>, Refusal> {
        let (mut bytes, mut skip) = (Vec::new(), offset);
        for part in &self.parts {
            let wanted = part.length().saturating_sub(skip).min((MAX_PATCH - bytes.len()) as u64);
            let full = bytes.len() + wanted as usize;
            match (part, job) {
                _ if wanted == 0 => {}
                (Part::Text(text), _) => {
                    bytes.extend(&text.as_bytes()[skip as usize..][..wanted as usize])
                }
                (&Part::Output { attempt: number, start, .. }, Some(job)) => {
                    let mut cursor = Cursor::new(AttemptId::new(job.id, number), start + skip);
                    while bytes.len() < full
                        && let Some(more) = logs.next(&mut cursor).await.map_err(refusal)?
                    {
                        match more {
                            LogPart::Bytes(more) => bytes.extend_from_slice(&more),
                            LogPart::Gap(gap) => {
                                bytes.resize(full.min(bytes.len() + gap as usize), b' ')
                            }
                        }
                    }
                    let mut live = job.attempts.iter().filter(|it| it.finished_at.is_none());
                    if bytes.len() < full && live.any(|it| it.number == number) {
                        break;
                    }
                }
                _ => {}
            }
            bytes.resize(full, b' ');
            skip = skip.saturating_sub(part.length());
        }
        Ok(bytes)
    }

    /// The CRC-32 of the whole, once the job has ended.
    pub(super) async fn checksum(&self, logs: &Logs, job: Option<&Job>) -> Result<u32, Refusal> {
        let (mut hasher, mut offset) = (crc32fast::Hasher::new(), 0);
        loop {
            let bytes = self.read(logs, job, offset).await?;
            if bytes.is_empty() {
                return Ok(hasher.finalize());
            }
            hasher.update(&bytes);
            offset += bytes.len() as u64;
        }
    }
}
