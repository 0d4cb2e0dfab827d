//! Reads progress from a job's output: from `::progress` lines, and from what tqdm,
//! Stable-Baselines3, Keras, Lightning and Hugging Face's Trainer print.
//!
//! What a job says in a `::progress` line is never overwritten by what is read from a library.

mod bars;
mod explicit;
mod lines;
#[cfg(test)]
mod properties;
mod steps;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use stoker_common::{Metric, Progress};

pub(crate) use lines::plain;
use lines::{Edge, Splitter};
use steps::Steps;
use tables::Tables;

/// Libraries' metrics leave the rest of the room to those that the job reports or is judged by.
const MAX_INFERRED: usize = Progress::MAX_METRICS * 3 / 4;

type Metrics = Vec<(String, Metric)>;

/// What one line says.
#[derive(Default)]
struct Reading {
    /// The step, and the total if that is known.
    position: Option<(u64, Option<u64>)>,
    metrics: Metrics,
}

#[derive(Default)]
pub(crate) struct Reader {
    splitter: Splitter,
    interpreter: Interpreter,
}

#[derive(Default)]
struct Interpreter {
    steps: Steps,
    tables: Tables,
    /// The step and total that the job has given.
    given: (Option<u64>, Option<u64>),
    given_names: BTreeSet<String>,
    inferred: Option<(u64, Option<u64>)>,
    inferred_names: BTreeSet<String>,
    judged: Vec<String>,
}

impl Reader {
    /// There is always room for the `judged` metrics.
    pub(crate) fn new(judged: &[String]) -> Self {
        let interpreter = Interpreter { judged: judged.to_vec(), ..Interpreter::default() };
        Self { interpreter, ..Self::default() }
    }

    /// Calls `found` with the step and total as they then stand, and the metrics that are new.
    pub(crate) fn feed(&mut self, bytes: &[u8], mut found: impl FnMut(Result<Progress, String>)) {
        self.splitter.feed(bytes, |line, edge| {
            // It has been seen only if a read happened to end with it.
            if edge.is_redrawn
                && let Some(frame) = explicit::frame_before(line)
            {
                let open = Edge { is_final: false, is_open: true, ..edge };
                self.interpreter.read(frame, open).into_iter().for_each(&mut found);
            }
            self.interpreter.read(line, edge).into_iter().for_each(&mut found);
        });
    }
}

impl Interpreter {
    fn read(&mut self, line: &[u8], edge: Edge) -> Option<Result<Progress, String>> {
        let report = if edge.is_open { None } else { explicit::read(line, edge.is_redrawn) };
        let metrics = match report {
            Some(Err(problem)) => return Some(Err(problem)),
            Some(Ok(Progress { step, total, metrics, .. })) => {
                self.given = (step.or(self.given.0), total.or(self.given.1));
                let room = Progress::MAX_METRICS.saturating_sub(self.given_names.len());
                let new = metrics.keys().filter(|name| !self.given_names.contains(*name));
                self.given_names.extend(new.take(room).cloned().collect::<Vec<_>>());
                metrics
            }
            None => {
                let is_partial = self.tables.is_open();
                let Reading { position, metrics } = self.infer(line, edge)?;
                self.steps.has_metrics |= !metrics.is_empty();
                // Stable-Baselines3's table has the step, and its bar the total.
                let total = self.inferred.filter(|_| is_partial).and_then(|(_, total)| total);
                self.inferred = position.map(|(step, own)| (step, own.or(total))).or(self.inferred);
                metrics.into_iter().filter(|(name, _)| self.admit(name)).collect()
            }
        };
        // A step that the job counts has nothing to do with a library's total.
        let (step, total) = match (self.given, self.inferred) {
            ((None, given), Some((step, total))) => (Some(step), given.or(total)),
            (given, _) => given,
        };
        Some(Ok(Progress { step, total, metrics, ..Progress::default() }))
    }

    fn infer(&mut self, line: &[u8], edge: Edge) -> Option<Reading> {
        // Most lines are none of these, and a job may print gigabytes. 0xE2 starts a drawn rule.
        let is_candidate = memchr::memchr3(b'/', b'{', 0xE2, line).is_some()
            || line.ends_with(b"---")
            || self.tables.is_open()
            || self.steps.expects_more();
        let text = is_candidate.then(|| plain(line))?;
        let is_nested = line.ends_with(b"\x1b[A");
        if edge.is_open {
            return Some(self.steps.take(bars::tqdm(&text, is_nested)?, edge));
        }
        self.tables.read(&text).or_else(|| self.steps.read(&text, is_nested, edge))
    }

    fn admit(&mut self, name: &str) -> bool {
        let is_judged = || self.judged.iter().any(|judged| name.ends_with(judged));
        let is_known = self.inferred_names.contains(name);
        let has_room = self.inferred_names.len() < MAX_INFERRED
            || (is_judged() && self.inferred_names.len() < Progress::MAX_METRICS);
        if !is_known && has_room && name.len() <= Progress::MAX_NAME {
            self.inferred_names.insert(name.to_owned());
        }
        self.inferred_names.contains(name) && !self.given_names.contains(name)
    }
}

/// A number as Python prints one: also `nan`, `'0.5'`, `tensor(0.5` and `np.float32(0.5)`.
fn number(text: &str) -> Option<Metric> {
    let inner = text.rsplit('(').next()?.trim_matches([' ', '\'', '"', ')', ',']);
    inner.trim_end_matches('%').parse().ok().map(Metric)
}

/// Whether text could be a metric's name, rather than a piece of a sentence.
fn is_a_name(text: &str) -> bool {
    text.starts_with(char::is_alphabetic)
        && text.split(' ').count() <= 3
        && text.chars().all(|c| c.is_alphanumeric() || "_-/@. ".contains(c))
}
