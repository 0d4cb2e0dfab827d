//! Names and ids. Each is checked once, here, and is then safe in a NATS subject, a URL and a path.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use derive_more::Display;

use crate::text::written_as_text;

/// Kubernetes' limit for a label value.
const MAX_NAME: usize = 63;

macro_rules! slug {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
        pub struct $name(Arc<str>);

        impl $name {
            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                check_slug(text, $noun).map(|()| Self(text.into()))
            }
        }

        written_as_text!($name, {"type": "string", "pattern": "^[a-z0-9_-]{1,63}$"});
    };
}

fn check_slug(text: &str, noun: &str) -> Result<(), String> {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_');
    if (1..=MAX_NAME).contains(&text.len()) && text.chars().all(allowed) {
        return Ok(());
    }
    let shown: String = text.chars().take(MAX_NAME + 1).flat_map(char::escape_debug).collect();
    if noun == "mount" && text.contains('/') {
        return Err(format!("`{shown}` is not a mount name; the config names each under `mounts`"));
    }
    Err(format!("`{shown}` is not a {noun} name; use 1 to {MAX_NAME} of a-z, 0-9, `-` and `_`"))
}

slug!(
    /// The team or repository that a job belongs to.
    Project, "project"
);
slug!(
    /// A group of like nodes.
    PoolName, "pool"
);
slug!(
    /// A class of jobs that share pools and an image.
    KindName, "kind"
);

slug!(
    /// A volume, such as a data set, that the operator has named.
    MountName, "mount"
);

slug!(
    /// What a token is listed, revoked and logged as.
    TokenName, "token"
);

impl Default for Project {
    fn default() -> Self {
        Self("default".into())
    }
}

/// Crockford's base 32, which leaves out the letters that are mistaken for digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const ID_LENGTH: usize = 10;

/// A job's id: ten characters, starting with a letter so that YAML never reads it as a number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId([u8; ID_LENGTH]);

impl JobId {
    /// Spells an id from random bits.
    pub fn from_bits(mut bits: u64) -> Self {
        Self(std::array::from_fn(|place| {
            let symbols = if place == 0 { &ALPHABET[10..] } else { &ALPHABET[..] };
            let base = symbols.len() as u64;
            let symbol = symbols[(bits % base) as usize];
            bits /= base;
            symbol
        }))
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        <[u8; ID_LENGTH]>::try_from(text.as_bytes())
            .ok()
            .filter(|id| id.iter().all(|symbol| ALPHABET.contains(symbol)))
            .map(Self)
            .ok_or_else(|| {
                "not a job id; an id is ten characters, as `stoker ps` lists them".to_owned()
            })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

written_as_text!(JobId, {"type": "string", "pattern": "^[0-9a-hjkmnp-tv-z]{10}$"});

/// One try at running a job, on one of its nodes. It is written `<job>-<number>`, and then
/// `-r<rank>` for any node but the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId {
    /// The job being tried.
    pub job: JobId,
    /// Counts from 1.
    pub number: u32,
    /// Counts the job's nodes from 0.
    pub rank: u32,
}

impl AttemptId {
    /// On the first node, which stands for the whole attempt.
    pub fn new(job: JobId, number: u32) -> Self {
        Self { job, number, rank: 0 }
    }

    /// The same attempt on another node.
    pub fn at(self, rank: u32) -> Self {
        Self { rank, ..self }
    }

    /// What follows a name to make it this rank's own.
    pub fn suffix(self) -> String {
        if self.rank == 0 { String::new() } else { format!("-r{}", self.rank) }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}{}", self.job, self.number, self.suffix())
    }
}

impl FromStr for AttemptId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('-')
            .and_then(|(job, rest)| {
                let (number, rank) = rest.split_once("-r").unwrap_or((rest, "0"));
                Some(Self::new(job.parse().ok()?, number.parse().ok()?).at(rank.parse().ok()?))
            })
            .ok_or_else(|| "not an attempt id; write a job id, `-` and a number".to_owned())
    }
}

written_as_text!(AttemptId, {"type": "string"});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_cannot_widen_a_subject_or_leave_a_folder() {
        for text in ["", "a.b", "*", ">", "a b", "../x", "Team", &"a".repeat(64)] {
            assert!(text.parse::<Project>().is_err(), "{text}");
        }
        assert!("team_a-1".parse::<Project>().is_ok());
    }

    #[test]
    fn ids_read_back_and_start_with_a_letter() {
        for bits in [0, 1, 12_345_678_901_234, u64::MAX] {
            let attempt = AttemptId::new(JobId::from_bits(bits), 2).at(bits as u32 % 3);
            assert_eq!(attempt.to_string().parse(), Ok(attempt));
            assert!(attempt.to_string().starts_with(|c: char| c.is_ascii_lowercase()));
        }
    }
}
