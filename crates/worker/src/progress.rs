//! Finds `::progress` lines in a job's output.

use serde::Deserialize;
use serde_json::Value;
use stoker_common::{Metric, Progress};

const MARK: &[u8] = b"::progress";
/// A longer line is passed to the log and not looked at.
const MAX_LINE: usize = 64 * 1024;

/// Splits output into lines, however it was cut into reads.
#[derive(Default)]
pub(crate) struct Scanner {
    line: Vec<u8>,
    overlong: bool,
    /// The line began with `\r`, as a redrawn bar does.
    redrawn: bool,
}

impl Scanner {
    /// Calls `found` for each progress line that `bytes` completes.
    pub(crate) fn feed(
        &mut self,
        mut bytes: &[u8],
        mut found: impl FnMut(Result<Progress, String>),
    ) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            self.keep(&bytes[..end]);
            // A bar leaves the cursor at its own end, so a report printed next shares its line.
            let start = if self.redrawn { memchr::memmem::find(&self.line, MARK) } else { Some(0) };
            let report =
                start.and_then(|start| self.line[start..].trim_ascii_start().strip_prefix(MARK));
            if let Some(json) = report
                .filter(|json| !self.overlong && json.starts_with(b" ") | json.starts_with(b"{"))
            {
                found(parse(json));
            }
            self.line.clear();
            (self.overlong, self.redrawn) = (false, bytes[end] == b'\r');
            bytes = &bytes[end + 1..];
        }
        self.keep(bytes);
    }

    fn keep(&mut self, part: &[u8]) {
        self.overlong |= self.line.len() + part.len() > MAX_LINE;
        if !self.overlong {
            self.line.extend_from_slice(part);
        }
    }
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
    Ok(Progress { step: count(line.step), total: count(line.total), metrics: metrics.collect() })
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

    fn scan(output: &[u8], read_size: usize) -> Vec<Result<Progress, String>> {
        let (mut scanner, mut reports) = (Scanner::default(), Vec::new());
        output.chunks(read_size).for_each(|part| scanner.feed(part, |report| reports.push(report)));
        reports
    }

    fn steps(output: &str) -> Vec<u64> {
        scan(output.as_bytes(), 4096)
            .into_iter()
            .map(|report| report.unwrap().step.unwrap())
            .collect()
    }

    #[test]
    fn a_report_is_found_however_the_output_is_cut() {
        let output = b"\xff\xfe\n::progress {\"step\": 1200, \"total\": 5e3, \"metrics\": {\"reward\": 187.5}}\r\nend";
        let expected = Progress {
            step: Some(1200),
            total: Some(5000),
            metrics: [("reward".into(), Metric(187.5))].into(),
        };
        for read_size in 1..=output.len() {
            assert_eq!(scan(output, read_size), [Ok(expected.clone())]);
        }
    }

    #[test]
    fn a_report_after_a_redrawn_bar_counts_and_a_mention_does_not() {
        assert_eq!(steps("\r 40%|####  | 4/10::progress {\"step\": 4}\n"), [4]);
        assert_eq!(steps("+ echo ::progress {\"step\": 5}\n::progressive {}\n"), [0; 0]);
    }

    #[test]
    fn an_endless_line_is_not_kept_and_hides_nothing_after_it() {
        assert_eq!(
            steps(&format!("::progress {}\n::progress {{\"step\": 2}}\n", " ".repeat(1 << 20))),
            [2]
        );
    }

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
