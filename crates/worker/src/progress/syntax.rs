//! The rules that every reader of text shares: what a number is, what a name is, and what a
//! launcher or a logger may put before a line.

use std::ops::Range;
use std::sync::LazyLock;

use regex_lite::Regex;
use stoker_common::{Doubt, Metric};

use super::{Metrics, Value};

const MAX_WORDS: usize = 4;
const NULLS: [&str; 7] = ["null", "none", "nil", "na", "n/a", "undefined", "<na>"];

/// How a writer rounds, as far as that is known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    /// To the digits that are shown. A whole number is taken to be one.
    Shown,
    /// tqdm gives a number three significant digits, and passes text on as it is.
    Tqdm,
    /// Hugging Face's Trainer quotes what it has cut to four significant digits.
    Trainer,
    Significant(i32),
    Decimals(i32),
    Exact,
}

/// A number as programs print one: also `1,212.5`, `91%`, `1.2k`, `nan`, `'0.5'`, `[21.]` and
/// `tensor(0.5, device='cuda:0')`. Anything else is unreadable, and never read in part.
pub(super) fn number(text: &str, format: Format) -> Value {
    let format = match format {
        Format::Trainer if text.starts_with('\'') => Format::Significant(4),
        Format::Trainer => Format::Exact,
        other => other,
    };
    read(bare(text), format).unwrap_or(Value::UNREADABLE)
}

/// Without the quotes, brackets and constructors that are around one number.
fn bare(text: &str) -> &str {
    let is_a_type = |name: &str| name.starts_with(char::is_alphabetic) && !name.contains(' ');
    let inner = match text.trim().strip_suffix(')').and_then(|it| it.split_once('(')) {
        Some((name, inner)) if is_a_type(name) => match inner.split_once(", ") {
            Some((first, rest)) if rest.split(',').next().is_some_and(|it| it.contains('=')) => {
                first
            }
            _ => inner,
        },
        _ => text,
    };
    inner.trim_matches([' ', '\'', '"', '[', ']', '(', ')'])
}

fn read(text: &str, format: Format) -> Option<Value> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let whole = r"[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d{3})*|";
        regex(&format!(r"^([-+−]?)({whole})(?:\.(\d*))?(?:[eE]([-+]?\d{{1,3}}))?([%kKMG]?)$"))
    });
    let Some(parts) = NUMBER.captures(text) else {
        return text
            .trim_end_matches('%')
            .parse()
            .ok()
            .filter(|it: &f64| !it.is_finite())
            .map(Value::exact);
    };
    let [sign, whole, decimals, exponent, unit] =
        [1, 2, 3, 4, 5].map(|index| parts.get(index).map_or("", |it| it.as_str()));
    let scale = ["kK", "M", "G"].iter().position(|it| !unit.is_empty() && it.contains(unit));
    let power = exponent.parse().unwrap_or(0) + scale.map_or(0, |index| 3 * index as i32 + 3);
    let (sign, whole) = (sign.replace('−', "-"), whole.replace([',', '_'], ""));
    let value: f64 = format!("{sign}{whole}.{decimals}e{power}").parse().ok()?;

    let half = |place: i32| 0.5 * 10f64.powi(place);
    let shown = half(power - decimals.len() as i32);
    let significant = |digits: i32| match value {
        0.0 => 0.0,
        _ => half(value.abs().log10().floor() as i32 + 1 - digits),
    };
    let is_padded = decimals.len() > 1 && decimals.ends_with('0');
    let margin = match format {
        // Lightning pads tqdm's three digits to five characters.
        Format::Tqdm if text.len() == 5 && decimals.ends_with('0') => shown.max(significant(3)),
        _ if is_padded || !unit.is_empty() => shown,
        Format::Shown if decimals.is_empty() && exponent.is_empty() => 0.0,
        Format::Tqdm if decimals.is_empty() => shown.min(significant(3)),
        Format::Shown | Format::Tqdm => shown,
        Format::Significant(digits) => shown.min(significant(digits)),
        Format::Decimals(places) => shown.min(half(-places)),
        Format::Exact | Format::Trainer => 0.0,
    };
    let doubt = match unit {
        "%" => Some(Doubt::Percent(margin)),
        _ => (margin > value.abs() * 1e-15).then_some(Doubt::Rounded(margin)),
    };
    Some(Value { number: Metric(value), doubt })
}

/// A `name=value` or a `name: value`.
pub(super) struct Pair<'a> {
    /// In a sentence, it may start with words that are no part of it.
    pub(super) name: &'a str,
    pub(super) value: Value,
    pub(super) span: Range<usize>,
}

/// The pairs whose value is a number, or stands where a number should.
pub(super) fn pairs(text: &str, format: Format) -> Vec<Pair<'_>> {
    let (mut pairs, mut from) = (Vec::new(), 0);
    for (at, sign) in text.match_indices(['=', ':']) {
        let (Some(head), after) = (text.get(from..at), &text[at + 1..]) else { continue };
        if sign == ":" && is_inside_a_name(head, after) {
            continue;
        }
        let (bare_head, rest) = (head.trim_end().trim_end_matches(['\'', '"']), after.trim_start());
        let (name, start) = (last_name(bare_head), from + bare_head.len());
        let is_tight = sign == "=" && !head.ends_with(' ');
        from = at + 1;
        if name.is_empty() || after.starts_with(['=', '>', ':']) {
            continue;
        }
        let word = first_value(rest);
        let end = text.len() - rest.len() + word.len();
        let (word, tail) = (without_punctuation(word), text[end..].trim_start());
        let value = match tail.starts_with('%') {
            true => number(&format!("{word}%"), format),
            false if goes_on(tail) => Value::UNREADABLE,
            false => number(word, format),
        };
        let inner = bare(word).trim_start_matches(['-', '+']);
        let is_numeric = value.is_readable()
            || inner.starts_with(|c: char| c.is_ascii_digit())
            || inner.starts_with("nan,")
            || NULLS.iter().any(|null| null.eq_ignore_ascii_case(inner));
        // After a colon, a word is as likely to start a sentence, or the next name.
        let is_a_word = word.trim_start_matches(['\'', '"']).starts_with(char::is_alphabetic);
        if is_numeric || is_tight || (sign == ":" && !is_a_word) {
            // Brackets may hold pairs of their own.
            let end = if is_numeric || !word.contains(['=', ':']) { end } else { from };
            from = end;
            if !is_a_file(word) {
                pairs.push(Pair { name, value, span: start - name.len()..end });
            }
        }
    }
    pairs
}

/// Whether a number is only the first of two, as in `45 / 100`, `0.1 -> 0.9`, or a meter's last value
/// and average, `0.20 (0.91)`.
fn goes_on(tail: &str) -> bool {
    let second = ["/", "of ", "out of ", "->", "→"].iter().find_map(|it| tail.strip_prefix(it));
    let bracketed = tail.starts_with('(').then(|| first_value(tail).trim_matches(['(', ')', ' ']));
    second.is_some_and(|it| it.trim_start().starts_with(|c: char| c.is_ascii_digit()))
        || bracketed.is_some_and(|it| it.parse::<f64>().is_ok())
}

pub(super) fn metrics(text: &str, format: Format) -> Metrics {
    pairs(text, format).into_iter().map(|pair| (pair.name.to_owned(), pair.value)).collect()
}

/// As the first colon in `mAP_50:95: 0.15` is.
fn is_inside_a_name(head: &str, after: &str) -> bool {
    let rest = after.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_closed = rest.trim_start_matches([']', ')', '\'', '"']);
    head.ends_with(|c: char| c.is_ascii_digit())
        && rest.len() < after.len()
        && (is_closed.starts_with(": ") || is_closed.trim_start().starts_with('='))
}

/// The name that `head` ends with: a few words, each of which starts with a letter.
fn last_name(head: &str) -> &str {
    let mut depth = 0;
    let is_outside = |&(_, c): &(usize, char)| {
        depth += i32::from(")]".contains(c)) - i32::from("([".contains(c));
        depth < 0 || !(c.is_alphanumeric() || "_-/@.:+%()[] ".contains(c))
    };
    let run = head.char_indices().rev().find(is_outside);
    let run = run.map_or(head, |(at, c)| &head[at + c.len_utf8()..]);
    let (mut words, mut length) = (run.rsplit(' ').take(MAX_WORDS).peekable(), 0);
    while let Some(word) = words.next() {
        let is_a_rank = word.parse::<u8>().is_ok()
            && words.peek().is_some_and(|before| before.eq_ignore_ascii_case("top"));
        // Such as the end of `Accuracy (%)`.
        let is_a_unit = length == 0 && word.starts_with('(') && word.ends_with(')');
        // What is run together with the name, such as a row of dots or `[rank0]`, is left out.
        let tag = word.strip_prefix('[').and_then(|it| it.split_once(']')).map(|it| it.1);
        let own = tag.or(word.rsplit("..").next()).unwrap_or(word);
        if !own.starts_with(char::is_alphabetic) && !is_a_rank && !is_a_unit {
            break;
        }
        length += own.len() + usize::from(length > 0);
        if own.len() < word.len() {
            break;
        }
    }
    Some(&run[run.len() - length..]).filter(|it| it.starts_with(char::is_alphabetic)).unwrap_or("")
}

/// Up to the first space or separator that is not inside brackets, or between digits.
fn first_value(text: &str) -> &str {
    let mut depth = 0;
    let is_end = |&(at, c): &(usize, char)| {
        depth += i32::from("([".contains(c)) - i32::from(")]".contains(c));
        let is_grouping = c == ',' && text[at + 1..].starts_with(|c: char| c.is_ascii_digit());
        // A bracket that stays open is not searched to the end, once for each pair inside it.
        at > 200 || depth < 0 || (depth == 0 && " ,;|{}±".contains(c) && !is_grouping)
    };
    &text[..text.char_indices().find(is_end).map_or(text.len(), |(at, _)| at)]
}

fn without_punctuation(word: &str) -> &str {
    word.split("+/-").next().unwrap_or(word).trim_end_matches(['.', ':', '!'])
}

/// As in `epoch=2-val_loss=0.10.ckpt`, which names an earlier value.
fn is_a_file(word: &str) -> bool {
    let extension = word.trim_end_matches(['\'', '"']).rsplit_once('.').map_or("", |it| it.1);
    let has_extension = extension.len() > 1
        && extension.starts_with(char::is_alphabetic)
        && extension.chars().all(char::is_alphanumeric);
    word.starts_with(|c: char| c.is_ascii_digit()) && (word.contains('=') || has_extension)
}

/// The part of a run that a word names, if it names one.
pub(super) fn phase(word: &str) -> Option<&'static str> {
    Some(match &*word.to_ascii_lowercase() {
        "train" | "training" => "train",
        "val" | "valid" | "validation" => "val",
        "eval" | "evaluation" => "eval",
        "test" | "testing" => "test",
        _ => return None,
    })
}

/// A line less the ranks, times, levels and loggers' names before it.
pub(super) fn unprefixed(line: &str) -> &str {
    static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
        let level = "(?:DEBUG|INFO|WARNING|WARN)";
        let marks = [
            // torchrun, mpirun, kubectl, Hydra, and the loggers that use brackets.
            &format!(r"\[(?:[a-zA-Z]* ?[\d,]+|pod/\S+|[^\]]*(?:\d:\d\d|\.py:\d|{level})[^\]]*)\](?:<std\w+>)?:? ?"),
            // Ray.
            r"\([^()]*pid=[^()]*\) ",
            r"(?:[\d/-]{5,10}[T ])?\d\d:\d\d:\d\d[\d.,:+Z]*:? ",
            // glog and absl.
            r"[IW]\d{4} [\d:.]+ +\d* ?\S+\] ",
            &format!(r"{level}(?::[\w.]+:|:? +)"),
            // srun, pdsh and Docker Compose.
            r" {0,3}\d+: |[\w.-]+-\d+(?:: | +\| )",
        ]
        .join("|");
        let fillers =
            r"(?:[-|]|>>) |\[[\w.]+\]:? ?|[\w.:<>]+ - |(?:root|__main__|[a-z_]+\.[a-z_.]+): ";
        regex(&format!("^(?:{marks})(?:{marks}|{fillers})*"))
    });
    PREFIX.find(line).map_or(line, |prefix| &line[prefix.end()..])
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is fixed, and tested")
}
