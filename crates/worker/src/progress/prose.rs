//! `name=value` and `name: value` in lines that no library is known to print. Too much looks like
//! that to keep it all, so only the names that the job is judged by are read.

use stoker_common::Progress;

use super::syntax::{self, Format};
use super::{Reading, Source};

/// Words that make another quantity of the name after them.
const OTHERS: [&str; 14] = [
    "best",
    "worst",
    "min",
    "minimum",
    "max",
    "maximum",
    "target",
    "goal",
    "threshold",
    "expected",
    "baseline",
    "previous",
    "initial",
    "std",
];

pub(super) fn read(line: &str, judged: &[String]) -> Reading {
    // After `$ ` or `+ `, a shell is echoing a command.
    if line.starts_with("$ ") || line.starts_with("+ ") || judged.is_empty() {
        return Reading::default();
    }
    let pairs = syntax::pairs(line, Format::Shown);
    let found = judged.iter().flat_map(|wanted| {
        let named = pairs.iter().filter_map(|pair| Some((name_for(pair.name, wanted)?, pair)));
        let named: Vec<_> = named.collect();
        // Such as `policy loss` and `value loss`, of which neither is plain `loss`.
        let are_several = named.iter().any(|(_, pair)| pair.name != named[0].1.name);
        named.into_iter().map(move |(name, pair)| {
            (if are_several { pair.name.to_owned() } else { name }, pair.value)
        })
    });
    Reading::of(Source::Prose, found.collect())
}

/// What to call the metric that `words` ends with, if that is the `wanted` one. `Final loss` is
/// `loss`, `final val loss` is `val loss`, and `best loss` is neither.
fn name_for(words: &str, wanted: &str) -> Option<String> {
    let start = words.len().checked_sub(wanted.len())?;
    let (before, own) = words.split_at_checked(start)?;
    if !Progress::is_spelled(&own.to_lowercase(), &wanted.to_lowercase()) {
        return None;
    }
    if before.ends_with('/') {
        return Some(format!("{}{wanted}", before.rsplit(' ').next()?));
    }
    let before = if before.is_empty() { before } else { before.strip_suffix(' ')? };
    let mut before = before.rsplit(' ').peekable();
    let phase = before.next_if(|word| syntax::is_a_phase(word));
    let is_other = |word: &str| OTHERS.iter().any(|other| other.eq_ignore_ascii_case(word));
    (!before.any(is_other))
        .then(|| phase.map_or(wanted.to_owned(), |it| format!("{} {wanted}", it.to_lowercase())))
}
