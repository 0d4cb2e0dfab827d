//! One frame of a progress bar, as tqdm, rich and Keras draw it.

use super::{Metrics, is_a_name, number};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Tqdm,
    /// Lightning's, whose epochs count from 0 up to and including the second number.
    Rich,
    Keras,
}

pub(super) struct Bar {
    pub(super) style: Style,
    pub(super) label: String,
    pub(super) done: u64,
    pub(super) total: Option<u64>,
    /// It is drawn below another.
    pub(super) is_nested: bool,
    pub(super) metrics: Metrics,
}

/// `12`, `1,200` or `1.20k`.
fn count(text: &str) -> Option<u64> {
    let scales = [('k', 1e3), ('M', 1e6), ('G', 1e9)];
    let scaled = scales.iter().find_map(|&(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (digits, scale) = scaled.unwrap_or((text, 1.0));
    let value: f64 = digits.replace(',', "").parse().ok()?;
    digits.starts_with(|c: char| c.is_ascii_digit()).then_some((value * scale).round() as u64)
}

/// `3/10`, or `3/?` and `3/Unknown`.
fn fraction(text: &str) -> Option<(u64, Option<u64>)> {
    let (done, total) = text.split_once('/')?;
    let is_open = matches!(total, "?" | "--" | "Unknown");
    Some((count(done)?, if is_open { None } else { Some(count(total)?) }))
}

/// The `name=value` and `name: value` in free text, and the text without them. An epoch's number is
/// in both.
fn pairs(text: &str) -> (String, Metrics) {
    let (mut others, mut metrics, mut from) = (String::new(), Metrics::new(), 0);
    for (at, _) in text.match_indices(['=', ':']) {
        let Some(before) = text.get(from..at).map(str::trim_end) else { continue };
        let rest = text[at + 1..].trim_start();
        let value = rest.split([' ', ',', '|', ']']).next().unwrap_or_default();
        // After a comma, all of it is the name, as in `train loss=0.5`.
        let name = match before.rsplit_once([',', '|', ':']) {
            Some((_, name)) if is_a_name(name.trim()) => name.trim(),
            _ => before.rsplit(' ').next().unwrap_or_default(),
        };
        if let Some(metric) = number(value.trim_end_matches(':')).filter(|_| is_a_name(name)) {
            let (end, is_epoch) =
                (text.len() - rest.len() + value.len(), name.eq_ignore_ascii_case("epoch"));
            others +=
                if is_epoch { &text[from..end] } else { &before[..before.len() - name.len()] };
            metrics
                .push((if is_epoch { "epoch".to_owned() } else { name.replace(' ', "_") }, metric));
            from = end;
        }
    }
    (others + &text[from..], metrics)
}

/// `Epoch 1: 40%|██ | 4/10 [00:01<00:02, 3it/s, loss=0.5]`, or with no total `4it [00:01, …]`.
/// A bar that counts bytes is a download, and is left out.
pub(super) fn tqdm(line: &str, is_nested: bool) -> Option<Bar> {
    memchr::memchr(b']', line.as_bytes())?;
    line.match_indices(" [").find_map(|(at, _)| {
        let (before, (inside, _)) = (line[..at].trim_end(), line[at + 2..].rsplit_once(']')?);
        let (time, rest) = inside.split_once(',')?;
        let (rate, postfix) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
        let is_a_bar = time.trim_start().starts_with(|c: char| c.is_ascii_digit())
            && time.contains(':')
            && (rate.contains("/s") || rate.contains("s/"))
            && !rate.contains("B/s")
            && !rate.contains("s/B");
        let (head, counts) = before.rsplit_once(' ').unwrap_or(("", before));
        let endless = || Some((count(counts.trim_end_matches(char::is_lowercase))?, None));
        let (done, total) = fraction(counts).or_else(endless).filter(|_| is_a_bar)?;
        // The drawn part is last, and has the percentage before it.
        let head = head.trim_end_matches([' ', '━', '╸', '╺']);
        let head =
            head.strip_suffix('|').and_then(|it| it.rsplit_once('|')).map_or(head, |it| it.0);
        let percent = head.strip_suffix('%').map(|it| it.trim_end_matches(char::is_numeric));
        let label = percent.unwrap_or(head).trim_end_matches([' ', ':']);
        let (label, mut metrics) = pairs(label);
        metrics.extend(pairs(postfix).1);
        Some(Bar { style: Style::Tqdm, label, done, total, is_nested, metrics })
    })
}

/// `Epoch 0/2 ━━━╺━━ 4/10 0:00:01 • 0:00:02 3.1it/s`, and the text after that, which has metrics.
pub(super) fn rich(line: &str) -> Option<(Bar, &str)> {
    let (before, after) = Some(line).filter(|it| !it.is_ascii())?.split_once(" • ")?;
    let (head, counts) = before.trim_end().rsplit_once(' ')?.0.trim_end().rsplit_once(' ')?;
    let ((done, total), (_, rest)) = (fraction(counts)?, after.split_once("it/s")?);
    let (label, metrics) = (head.trim_end_matches([' ', '━', '╸', '╺']).to_owned(), Metrics::new());
    Some((Bar { style: Style::Rich, label, done, total, is_nested: false, metrics }, rest))
}

/// `4/16 ━━━━ 1s 7ms/step - loss: 0.78`, `16/16 - 0s - 4ms/step - loss: 0.78`, or Keras 2's
/// `4/16 [==>...] - ETA: 1s - loss: 0.78`.
pub(super) fn keras(line: &str) -> Option<Bar> {
    let (counts, rest) = line.trim_start().split_once(' ')?;
    let (done, total) = fraction(counts)?;
    let metric = |part: &str| {
        let (name, value) = part.split_once(": ").filter(|(name, _)| is_a_name(name))?;
        Some((name.to_owned(), number(value)?))
    };
    (rest.contains("s/step") || rest.contains("] - ETA: ")).then(|| {
        let metrics = rest.split(" - ").filter_map(metric).collect();
        Bar { style: Style::Keras, label: String::new(), done, total, is_nested: false, metrics }
    })
}
