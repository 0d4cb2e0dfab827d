//! Hides secrets in a stream, however it is cut into reads.

use std::borrow::Cow;
use std::collections::BTreeSet;

use memchr::memmem::Finder;

use crate::tokens::Tokens;

pub(crate) const MASKED: &[u8] = b"[MASKED]";
/// A line of a secret that is shorter than this, such as `{`, is too common to hide by itself.
const SHORTEST_LINE: usize = 8;

#[derive(Clone)]
pub(crate) struct Mask {
    secrets: Vec<Finder<'static>>,
    /// The end of the stream so far, which could be the start of a secret.
    pending: Vec<u8>,
    /// How much of `pending` is part of a secret that has been masked.
    hidden: usize,
    tokens: Option<Tokens>,
}

impl Mask {
    pub(crate) fn new<'a>(secrets: impl Iterator<Item = &'a String>) -> Self {
        let forms: BTreeSet<_> = secrets.flat_map(|secret| forms(secret)).collect();
        let secrets =
            forms.iter().filter(|it| !it.is_empty()).map(|it| Finder::new(it).into_owned());
        Self { secrets: secrets.collect(), pending: Vec::new(), hidden: 0, tokens: None }
    }

    /// Hides what looks like a token, too.
    pub(crate) fn with_tokens(self, prefixes: &[String]) -> Self {
        Self { tokens: Some(Tokens::new(prefixes)), ..self }
    }

    /// Masks a text that is whole.
    pub(crate) fn hide(&self, text: impl std::fmt::Display) -> String {
        let mut mask = self.clone();
        let shown = [mask.feed(text.to_string().as_bytes()).into_owned(), mask.finish()].concat();
        String::from_utf8_lossy(&shown).into_owned()
    }

    /// What can be shown, now that `bytes` have come.
    pub(crate) fn feed<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        if self.secrets.is_empty() && self.tokens.is_none() {
            return bytes.into();
        }
        self.pending.extend_from_slice(bytes);
        let text = &self.pending;
        let could_start = |secret: &Finder| {
            let secret = secret.needle();
            let mut starts = (text.len() + 1).saturating_sub(secret.len())..text.len();
            starts.find(|&start| secret.starts_with(&text[start..]))
        };
        let settled = self.secrets.iter().filter_map(could_start).min().unwrap_or(text.len());
        self.release(settled).into()
    }

    /// The rest, at the end of the stream.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.release(self.pending.len())
    }

    /// Secrets that overlap become one mask.
    fn release(&mut self, settled: usize) -> Vec<u8> {
        let (text, mut found) = (&self.pending, Vec::new());
        for secret in &self.secrets {
            let next = |from: usize| Some(from + secret.find(text.get(from..)?)?);
            let starts = std::iter::successors(next(0), |start| next(start + 1));
            let starts = starts.take_while(|&start| start < settled);
            found.extend(starts.map(|start| (start, start + secret.needle().len())));
        }
        found.sort_unstable();
        let (mut shown, mut cursor) = (Vec::new(), self.hidden);
        for (start, end) in found {
            if start >= cursor {
                shown.extend_from_slice(&text[cursor..start]);
                shown.extend_from_slice(MASKED);
            }
            cursor = cursor.max(end);
        }
        shown.extend_from_slice(text.get(cursor..settled).unwrap_or_default());
        self.hidden = cursor.saturating_sub(settled);
        self.pending.drain(..settled);
        match &mut self.tokens {
            Some(tokens) => tokens.feed(&shown),
            None => shown,
        }
    }
}

/// A secret as it is, as JSON, Python and a URL spell it, and line by line, because a logger puts
/// its own text between lines.
fn forms(secret: &str) -> Vec<String> {
    let json = serde_json::Value::from(secret).to_string();
    let python = secret.replace('\\', "\\\\").replace('\n', "\\n");
    let in_url = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let whole = [
        secret.to_owned(),
        json[1..json.len() - 1].to_owned(),
        python.replace('\'', "\\'"),
        python,
        secret.bytes().map(in_url).collect(),
    ];
    let lines = secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
    lines.map(str::to_owned).chain(whole).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn masked(secrets: &[String], text: &str, read_size: usize) -> String {
        let mut mask = Mask::new(secrets.iter());
        let reads = text.as_bytes().chunks(read_size);
        let mut shown: Vec<u8> = reads.flat_map(|part| mask.feed(part).into_owned()).collect();
        shown.extend(mask.finish());
        String::from_utf8(shown).unwrap()
    }

    #[test]
    fn a_secret_is_hidden_whole_line_by_line_and_where_it_overlaps_another() {
        let secrets = ["hunter2", "r2d2", "{\n  first line\n  second line\n}"].map(String::from);
        let text = "a hunter2d2 b hunt {\n  first line\n  second line\n} { log: second line hunter";
        for read_size in 1..=text.len() {
            let shown = masked(&secrets, text, read_size);
            assert_eq!(shown, "a [MASKED] b hunt [MASKED] { log: [MASKED] hunter");
        }
    }

    #[test]
    fn a_secret_is_hidden_as_json_python_and_a_url_spell_it() {
        let text = r#"a\"b'c\\d a"b\'c\\d a%22b%27c%5Cd"#;
        assert_eq!(masked(&[r#"a"b'c\d"#.to_owned()], text, 3), "[MASKED] [MASKED] [MASKED]");
    }

    #[test]
    fn only_what_could_be_the_start_of_a_secret_is_held_back() {
        assert_eq!(&*Mask::new(["hunter2".to_owned()].iter()).feed(b"50% hun"), b"50% ");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn just_the_bytes_of_secrets_go_however_the_stream_is_cut(
            secrets in prop::collection::vec("[ab]{1,6}", 1..4),
            text in "[abc]{0,60}",
            read_size in 1..9usize,
        ) {
            let is_secret = |at: usize| secrets.iter().any(|secret| {
                (0..=at).any(|start| at < start + secret.len() && text[start..].starts_with(secret))
            });
            let public = text.char_indices().filter(|&(at, _)| !is_secret(at));
            let public: String = public.map(|(_, c)| c).collect();
            let shown = masked(&secrets, &text, read_size);
            prop_assert_eq!(&shown, &masked(&secrets, &text, 100));
            prop_assert_eq!(shown.replace("[MASKED]", ""), public);
        }

        #[test]
        fn secrets_and_tokens_both_go_however_the_stream_is_cut(
            words in prop::collection::vec(
                "(glpat-|GLCBT-|[?&]private_token=)[0-9]{1,5}|[0-9]{0,3}s3cret|glpat|é",
                0..8,
            ),
            read_size in 1..20usize,
        ) {
            let mut mask = Mask::new(["s3cret".to_owned()].iter()).with_tokens(&["glcbt-".into()]);
            let hide = |word: &String| match word.strip_suffix("s3cret") {
                Some(before) => format!("{before}[MASKED]"),
                None if word.ends_with(char::is_numeric) => {
                    format!("{}[MASKED]", word.trim_end_matches(char::is_numeric))
                }
                None => word.clone(),
            };
            let text = words.join(" ");
            let reads = text.as_bytes().chunks(read_size);
            let mut shown: Vec<u8> = reads.flat_map(|part| mask.feed(part).into_owned()).collect();
            shown.extend(mask.finish());
            let expected = words.iter().map(hide).collect::<Vec<_>>().join(" ");
            prop_assert_eq!(String::from_utf8(shown).unwrap(), expected);
        }
    }
}
