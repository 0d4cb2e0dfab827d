//! Puts the YAML reader's errors into words that say what to do.

use serde_path_to_error::{Path, Segment};
use serde_saphyr::Error;

use super::{Document, Invalid, limits};

/// No name is longer, and comparing a word with each known one takes time.
const MAX_WORD: usize = 255;
/// How many characters are kept at each end of a message that quotes a long value.
const MESSAGE_END: usize = 200;

/// The known word that `word` is most likely a slip for, if any is close.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > MAX_WORD {
        return None;
    }
    let word = word.to_lowercase().replace('-', "_");
    let likeness = |candidate: &str| {
        let candidate = candidate.replace('-', "_");
        // Jaro-Winkler sees a shared start (`environment`), edit distance a slip in a short word.
        let typo = if strsim::damerau_levenshtein(&word, &candidate) <= 1 { 0.9 } else { 0.0 };
        strsim::jaro_winkler(&word, &candidate).max(typo)
    };
    let scored = known.into_iter().map(|candidate| (likeness(candidate), candidate));
    scored
        .filter(|&(score, _)| score >= 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

pub(super) fn explain<T: Document>(error: &Error, path: &Path, text: &str) -> Invalid {
    let mut field = spell(path);
    let mut line = error.location().map(|location| location.line());
    let message = match error.original_error() {
        Error::SerdeUnknownField { field: name, expected, .. } => {
            unknown::<T>("unknown field", name, expected)
        }
        Error::SerdeUnknownVariant { variant, expected, .. } => {
            format!(
                "`{}`: {}",
                printable(variant),
                unknown::<T>("unknown value", variant, expected)
            )
        }
        Error::SerdeMissingField { field: name, .. } => {
            line = super::lines::line_of(text.as_bytes(), &field);
            field = if field.is_empty() { (*name).to_owned() } else { format!("{field}.{name}") };
            format!("is missing; {}", hint::<T>(name).unwrap_or("add it"))
        }
        Error::DuplicateMappingKey { key, .. } => {
            format!("`{}` is given twice; keep one", printable(key.as_deref().unwrap_or("a key")))
        }
        Error::NullIntoString { .. } => {
            "has no value; give one, or write `\"\"` for an empty one".to_owned()
        }
        Error::Eof { .. } => format!("the {} is empty, or is all one comment", T::NOUN),
        Error::MultipleDocuments { .. } => {
            format!("a second document starts here; only one {} is taken", T::NOUN)
        }
        Error::Unexpected { expected, .. } if expected.contains("mapping") => {
            // An entry that the user has named takes its block's hint.
            let fix = field.rsplit(['.', '[']).take(2).find_map(hint::<T>);
            format!("expected a mapping; {}", fix.unwrap_or("write it like `{field: value}`"))
        }
        Error::Unexpected { expected, .. } if expected.contains("sequence") => {
            "expected a list, like `[a, b]`".to_owned()
        }
        Error::Unexpected { .. } => "expected a single value; put quotes around text that starts \
                                     with `{` or `[`, or contains `: `"
            .to_owned(),
        Error::InvalidScalar { ty, .. } if ty.starts_with('u') => {
            "expected a whole number, zero or more".to_owned()
        }
        Error::InvalidScalar { ty: "boolean", .. } | Error::InvalidBooleanStrict { .. } => {
            "expected `true` or `false`, with no quotes".to_owned()
        }
        Error::InvalidScalar { .. } => "expected a number".to_owned(),
        Error::SerdeInvalidType { expected, .. } | Error::SerdeInvalidValue { expected, .. } => {
            format!("expected {expected}")
        }
        Error::UnsupportedTag { .. } => {
            "YAML tags are not supported; put quotes around text that starts with `!`".to_owned()
        }
        Error::UnknownAnchor { .. } => {
            "unknown alias; put quotes around text that starts with `*`".to_owned()
        }
        error if let Some(limit) = limits::breached(error) => {
            // The rest of the path may be thirty levels long.
            field.truncate(field.find(['.', '[']).unwrap_or(field.len()));
            format!("the {} {limit}", T::NOUN)
        }
        Error::Message { msg, .. } => abridge(&msg.replace(char::is_control, " ")),
        Error::ExternalMessage { msg, .. } => {
            // The parser reads ahead, so the field being filled is not where the mistake is.
            field.clear();
            syntax(msg, source_line(text, line))
        }
        // The reader's own wording for the rest may quote the value.
        _ => "this value cannot be read; put quotes around it if it is text".to_owned(),
    };
    // Pasted from a web page, it looks like a space and is not one to YAML.
    let hint = if source_line(text, line).contains('\u{a0}') {
        "; this line has a no-break space, so type its spaces again"
    } else {
        ""
    };
    let message = message + hint;
    Invalid { file: None, line, field: Some(field).filter(|field| !field.is_empty()), message }
}

fn unknown<T: Document>(what: &str, word: &str, known: &[&str]) -> String {
    if let Some(fix) = hint::<T>(word).filter(|_| !word.is_empty()) {
        return format!("{what} here; {fix}");
    }
    match nearest(word, known.iter().copied()) {
        Some(guess) => format!("{what}; did you mean `{guess}`?"),
        None if known.is_empty() => format!("{what}; none is expected here"),
        None => format!("{what}; the known ones are {}", known.join(", ")),
    }
}

/// Cuts the middle out, because the fix comes last.
fn abridge(message: &str) -> String {
    let starts = || message.char_indices().map(|(at, _)| at);
    match starts().nth(MESSAGE_END).zip(starts().nth_back(MESSAGE_END)) {
        Some((head, tail)) if head < tail => format!("{}…{}", &message[..head], &message[tail..]),
        _ => message.to_owned(),
    }
}

fn hint<T: Document>(name: &str) -> Option<&'static str> {
    T::HINTS.iter().find(|(field, _)| *field == name).map(|&(_, hint)| hint)
}

fn source_line(text: &str, line: Option<u64>) -> &str {
    line.and_then(|line| text.lines().nth((line as usize).saturating_sub(1))).unwrap_or_default()
}

fn syntax(complaint: &str, line: &str) -> String {
    let hint = if line.trim_start_matches(' ').starts_with('\t') {
        "indent with spaces, not tabs"
    } else {
        "check the indentation, and put quotes around text that contains `: ` or ` #`"
    };
    format!("not valid YAML or JSON: {complaint}; {hint}")
}

fn spell(path: &Path) -> String {
    let mut field = String::new();
    for segment in path {
        match segment {
            Segment::Seq { index } => field += &format!("[{index}]"),
            Segment::Map { key } if field.is_empty() => field = printable(key),
            Segment::Map { key } => field += &format!(".{}", printable(key)),
            Segment::Enum { .. } | Segment::Unknown => {}
        }
    }
    field
}

/// A key as it is safe to repeat: `TOKEN=secret` and `TOKEN:secret` are each read as one key.
fn printable(key: &str) -> String {
    let is_image = key.contains('/')
        && !key.contains(['=', ' '])
        && !key.contains("://")
        && key.find('/') < key.find(':');
    let name = if is_image { key } else { key.split(['=', ':', ' ']).next().unwrap_or_default() };
    let shown: String = name.chars().take(100).flat_map(char::escape_debug).collect();
    if name.len() < key.len() { shown + "…" } else { shown }
}
