//! Makes one count of steps out of the many bars that a run draws.
//!
//! The bar that counts is the outermost one that is not for data, validation or saving. A bar for
//! each epoch becomes a count over all of them.

use stoker_common::Metric;

use super::bars::{self, Bar, Style};
use super::lines::Edge;
use super::{Metrics, Reading, is_a_name, number};

/// The starts of words that mark a bar as not being training's, with the prefix that its metrics
/// are given. Those with none are dropped.
const ASIDES: [(&[&str], Option<&str>); 4] = [
    (&["val"], Some("val_")),
    (&["eval"], Some("eval_")),
    (&["test"], Some("test_")),
    (
        &[
            "sanity",
            "predict",
            "download",
            "upload",
            "load",
            "fetch",
            "resolv",
            "extract",
            "map",
            "filter",
            "cast",
            "token",
            "generating",
            "preprocess",
            "writ",
            "sav",
        ],
        None,
    ),
];

#[derive(Clone, Copy)]
struct Epoch {
    number: u64,
    last: Option<u64>,
}

#[derive(Default)]
pub(super) struct Steps {
    /// The length of the bar that counts, while it is unfinished.
    unfinished: Option<Option<u64>>,
    /// From a line such as `Epoch 2/5`, until that epoch's bar has ended.
    announced: Option<Epoch>,
    /// The latest epoch's number, and how far it has got.
    furthest: Option<(u64, (u64, Option<u64>))>,
    /// The length of the bar that last counted.
    length: Option<u64>,
    /// The job has reported some, so it has been training.
    pub(super) has_metrics: bool,
    counts_from_zero: bool,
    /// Inside the metrics of a rich bar, which wrap over lines: a name that has no value yet.
    wrapped: Option<Option<String>>,
}

impl Steps {
    pub(super) fn expects_more(&self) -> bool {
        self.wrapped.is_some()
    }

    pub(super) fn read(&mut self, line: &str, is_nested: bool, edge: Edge) -> Option<Reading> {
        if let Some((mut bar, rest)) = bars::rich(line) {
            self.wrapped = Some(None);
            bar.metrics = self.unwrap_metrics(rest);
            return Some(self.take(bar, edge));
        }
        if self.wrapped.is_some() && line.starts_with("    ") {
            return Some(Reading { position: None, metrics: self.unwrap_metrics(line) });
        }
        self.wrapped = None;
        if let Some(bar) = bars::tqdm(line, is_nested).or_else(|| bars::keras(line)) {
            return Some(self.take(bar, edge));
        }
        if line.split_whitespace().take(3).count() == 2 {
            self.announced = epoch_in(line).or(self.announced);
        }
        None
    }

    fn unwrap_metrics(&mut self, text: &str) -> Metrics {
        let name = self.wrapped.get_or_insert_default();
        let read = |word: &str| match word.strip_suffix(':').filter(|it| is_a_name(it)) {
            Some(next) => name.replace(next.to_owned()).and(None),
            None => name.take().filter(|name| name != "v_num").zip(number(word)),
        };
        text.split_whitespace().filter_map(read).collect()
    }

    pub(super) fn take(&mut self, mut bar: Bar, edge: Edge) -> Reading {
        // Lightning's name for the folder that it logs to.
        self.counts_from_zero |= bar.metrics.iter().any(|(name, _)| name == "v_num");
        bar.metrics.retain(|(name, _)| name != "v_num");
        // Between epochs, a bar with no label is an evaluation, as Keras' `evaluate` draws one.
        // Keras also draws an epoch's last frame again if a callback has printed.
        let is_between =
            bar.label.is_empty() && self.furthest.is_some() && self.announced.is_none();
        if is_between && bar.metrics.iter().any(|(name, _)| name.starts_with("val_")) {
            return Reading { position: None, metrics: bar.metrics };
        }
        let is_evaluation = is_between && !bar.is_nested && self.unfinished.is_none();
        if let Some(prefix) = aside(&bar.label).or(is_evaluation.then_some(Some("eval_"))) {
            let rename = |(name, value): (String, Metric)| {
                let prefix = prefix.filter(|_| name != "epoch")?;
                let is_marked = name.starts_with(prefix.trim_end_matches('_'));
                Some((if is_marked { name } else { format!("{prefix}{name}") }, value))
            };
            return Reading {
                position: None,
                metrics: bar.metrics.into_iter().filter_map(rename).collect(),
            };
        }
        // What marks an inner bar is not on its last frame, and may yet come on an open one.
        let is_another = self.unfinished != Some(bar.total)
            && (edge.is_open || (self.unfinished.is_some() && bar.done > 0));
        // Such as that of Hugging Face's `evaluate`, after its `train`.
        let is_an_afterthought = self.has_metrics
            && bar.label.is_empty()
            && bar.metrics.is_empty()
            && bar.total < self.length;
        let is_inner =
            bar.style == Style::Tqdm && (bar.is_nested || is_another || is_an_afterthought);
        let position = (!is_inner).then(|| self.position(&mut bar, edge));
        Reading { position, metrics: bar.metrics }
    }

    fn position(&mut self, bar: &mut Bar, edge: Edge) -> (u64, Option<u64>) {
        let is_done = Some(bar.done) >= bar.total && bar.total.is_some();
        self.length = bar.total;
        self.unfinished = (!is_done).then_some(bar.total);
        let epoch = epoch_in(&bar.label).or(self.announced);
        if is_done && edge.is_final {
            self.announced = None;
        }
        let Some((epoch, length)) = epoch.zip(bar.total) else { return (bar.done, bar.total) };
        self.counts_from_zero |= epoch.number == 0 || bar.style == Style::Rich;
        bar.metrics.push(("epoch".to_owned(), Metric(epoch.number as f64)));
        let before = epoch.number.saturating_sub((!self.counts_from_zero).into());
        let epochs = epoch.last.map(|last| last.saturating_add((bar.style == Style::Rich).into()));
        let step = before.saturating_mul(length).saturating_add(bar.done);
        let position = (step, epochs.map(|epochs| epochs.saturating_mul(length)));
        // Lightning empties its bar before it changes the label.
        let earlier = self
            .furthest
            .filter(|&(number, (reached, _))| number == epoch.number && reached > step);
        self.furthest.insert(earlier.unwrap_or((epoch.number, position))).1
    }
}

/// `None` for training's own bar, and otherwise the prefix for the bar's metrics.
fn aside(label: &str) -> Option<Option<&'static str>> {
    let label = label.to_lowercase();
    let has =
        |start: &str| label.split(|c: char| !c.is_alphabetic()).any(|it| it.starts_with(start));
    let found = ASIDES.iter().find(|(starts, _)| starts.iter().any(|start| has(start)));
    let is_training = label.starts_with("train") || has("value");
    found.filter(|_| !is_training).map(|&(_, prefix)| prefix)
}

/// `Epoch 3`, `epoch 3/10` or `Epoch [3/10]`.
fn epoch_in(label: &str) -> Option<Epoch> {
    let (_, rest) = label.split_once("Epoch").or_else(|| label.split_once("epoch"))?;
    let rest = rest.trim_start_matches([' ', '[', ':', '=']);
    let counts = rest.split(|c: char| !c.is_ascii_digit() && c != '/').next()?;
    let (number, last) = counts.split_once('/').unwrap_or((counts, ""));
    Some(Epoch { number: number.parse().ok()?, last: last.parse().ok() })
}
