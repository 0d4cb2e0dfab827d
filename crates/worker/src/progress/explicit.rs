//! `::progress` lines.

use serde::Deserialize;
use serde_json::Value;
use stoker_common::{Metric, Progress};

const MARK: &[u8] = b"::progress";

/// The report on a line, if it has one. `is_redrawn` says that the line began with `\r`.
pub(super) fn read(line: &[u8], is_redrawn: bool) -> Option<Result<Progress, String>> {
    // A bar leaves the cursor at its own end, so a report printed next shares its line.
    let start = if is_redrawn { memchr::memmem::find(line, MARK)? } else { 0 };
    let json = line[start..].trim_ascii_start().strip_prefix(MARK)?;
    (json.starts_with(b" ") || json.starts_with(b"{")).then(|| parse(json))
}

/// What looks like a bar's frame, on a line that it shares with a report.
pub(super) fn frame_before(line: &[u8]) -> Option<&[u8]> {
    Some(&line[..memchr::memmem::find(line, MARK)?]).filter(|frame| frame.ends_with(b"]"))
}

/// Takes what is sound from a line, so that one odd metric does not hide the step.
fn parse(json: &[u8]) -> Result<Progress, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Line {
        step: Option<f64>,
        total: Option<f64>,
        metrics: Option<serde_json::Map<String, Value>>,
    }

    let json = quote_non_finite(&String::from_utf8_lossy(json));
    let line: Line = serde_json::from_str(&json).map_err(|error| error.to_string())?;
    // Python writes `1e6` steps as `1000000.0`.
    let count =
        |number: Option<f64>| number.filter(|&number| number >= 0.0).map(|number| number as u64);
    let metrics = line
        .metrics
        .into_iter()
        .flatten()
        .filter_map(|(name, value)| Some((name, Metric::deserialize(value).ok()?)));
    Ok(Progress {
        step: count(line.step),
        total: count(line.total),
        metrics: metrics.collect(),
        ..Progress::default()
    })
}

/// Python's `json` and C's `printf` write a diverged loss as a bare word, which is not JSON.
fn quote_non_finite(json: &str) -> String {
    let mut quoted = String::with_capacity(json.len());
    let (mut in_string, mut escaped, mut rest) = (false, false, json);
    while let Some(c) = rest.chars().next() {
        let words = ["-Infinity", "Infinity", "NaN", "-inf", "inf", "-nan", "nan"];
        if let Some(word) = words.iter().find(|&&word| !in_string && rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= c == '"' && !escaped;
        escaped = in_string && c == '\\' && !escaped;
        quoted.push(c);
        rest = &rest[c.len_utf8()..];
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diverged_loss_is_a_value_and_text_is_left_out() {
        let line = br#"{"metrics": {"loss": NaN, "a \" NaN": -Infinity, "c": -nan, "phase": "warm-up", "none": null}}"#;
        let metrics = serde_json::to_string(&parse(line).unwrap().metrics).unwrap();
        assert_eq!(metrics, r#"{"a \" NaN":"-Infinity","c":"NaN","loss":"NaN"}"#);
    }

    #[test]
    fn a_mistaken_report_says_what_is_wrong() {
        assert!(parse(b" {'step': 1}").is_err());
        assert!(
            parse(br#" {"reward": 1}"#)
                .unwrap_err()
                .contains("expected one of `step`, `total`, `metrics`")
        );
    }
}
