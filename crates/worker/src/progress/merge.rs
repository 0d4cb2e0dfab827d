//! Makes one account of a run out of the readings of every source.
//!
//! A report outranks a file, and a file outranks text. Within a rank, the last value counts.

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_common::{Doubt, Progress, Series, Trail};

use super::tally::Tally;
use super::{ALIAS, Reading, Source, Value, Wanted, is_judged};
use crate::history::Curve;

#[derive(Default)]
pub(crate) struct Merge {
    judged: Vec<String>,
    pub(crate) wanted: Wanted,
    entries: BTreeMap<String, Entry>,
    /// The step and the total that the job has reported.
    given: (Option<u64>, Option<u64>),
    /// Those of its bars.
    drawn: Option<(u64, Option<u64>)>,
    /// The furthest step in its files.
    logged: Option<u64>,
    /// The step or a value has changed since this was last cleared.
    pub(crate) has_moved: bool,
}

struct Entry {
    value: Value,
    source: Source,
    role: Role,
    curve: Curve,
    tally: Tally,
}

/// When a value came.
#[derive(Clone, Copy)]
struct Moment {
    time: Duration,
    step: Option<u64>,
    is_a_frame: bool,
}

/// When there is no room, a metric gives way to one with a greater role or a better source.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Unjudged,
    /// A gate or `rank` may mean it by the end of its name.
    Candidate,
    Judged,
}

impl Source {
    /// All text ranks the same.
    fn rank(self) -> Self {
        self.max(Self::Library)
    }

    fn is_a_file(self) -> bool {
        matches!(self, Self::TensorBoard | Self::Csv)
    }
}

impl Merge {
    pub(crate) fn new(judged: &[String]) -> Self {
        Self { judged: judged.to_vec(), ..Self::default() }
    }

    /// Returns whether there was room for all that the job itself has reported.
    pub(crate) fn absorb(&mut self, reading: Reading, time: Duration) -> bool {
        let (Reading { source, step, total, metrics, renamed, is_a_frame }, before) =
            (reading, self.position());
        match source {
            Source::Report => self.given = (step.or(self.given.0), total.or(self.given.1)),
            Source::TensorBoard | Source::Csv => self.logged = self.logged.max(step),
            _ => self.drawn = step.map(|step| (step, total)).or(self.drawn),
        }
        self.has_moved |= self.position().0 != before.0;
        for (old, new) in renamed {
            if self.entries.get(&old).is_some_and(|entry| entry.source == source) {
                self.rename(&old, &new);
            }
        }
        let step = if source.is_a_file() { step } else { self.position().0 };
        let when = Moment { time, step, is_a_frame };
        let mut is_whole = true;
        for (name, value) in metrics {
            let is_the_alias = Progress::is_spelled(&name, ALIAS.1);
            if source == Source::Prose && is_the_alias && self.entries.contains_key(ALIAS.0) {
                continue;
            }
            let is_kept = self.set(&name, value, source, when);
            if is_kept && name == ALIAS.0 && source != Source::Report {
                self.set(ALIAS.1, value, Source::Library, when);
            }
            is_whole &= is_kept || source != Source::Report || !value.is_readable();
        }
        is_whole
    }

    fn rename(&mut self, old: &str, new: &str) {
        if let Some(entry) = self.entries.remove(old).filter(|_| Progress::is_a_metric_name(new)) {
            self.entries.insert(new.to_owned(), Entry { role: self.role(new), ..entry });
        }
    }

    fn role(&self, name: &str) -> Role {
        match is_judged(name, &self.judged) {
            true if self.judged.iter().any(|it| Progress::is_spelled(it, name)) => Role::Judged,
            true => Role::Candidate,
            false => Role::Unjudged,
        }
    }

    /// Returns whether the value counts.
    fn set(&mut self, name: &str, value: Value, source: Source, when: Moment) -> bool {
        // Where sources spell a name differently, as `val loss` and `Val_Loss`, it is one metric.
        let is_twin = |(other, entry): &(&String, &Entry)| {
            Progress::is_spelled(other, name) && (entry.source != source || source == Source::Prose)
        };
        let twin = (!self.entries.contains_key(name)).then(|| self.entries.iter().find(is_twin));
        let name = match twin.flatten().map(|(twin, entry)| (twin.clone(), entry.source)) {
            Some((twin, own)) if source == Source::Prose || source.rank() < own.rank() => twin,
            Some((twin, _)) => {
                self.rename(&twin, name);
                name.to_owned()
            }
            None => name.to_owned(),
        };
        if !self.entries.contains_key(&name) {
            let role = self.role(&name);
            let is_wanted = value.is_readable() || role != Role::Unjudged;
            if !(is_wanted && Progress::is_a_metric_name(&name) && self.make_room((role, source))) {
                return false;
            }
            self.has_moved = true;
            let (curve, tally) = Default::default();
            self.entries.insert(name.clone(), Entry { value, source, role, curve, tally });
        }
        let entry = self.entries.get_mut(&name);
        let Some(entry) = entry.filter(|it| it.source.rank() <= source.rank()) else {
            return false;
        };
        if entry.source.rank() < source.rank() {
            (entry.curve, entry.tally) = Default::default();
        }
        self.has_moved |= entry.value != value;
        (entry.value, entry.source) = (value, source);
        if value.is_readable() {
            entry.curve.add(when.time, when.step, value.number);
            let add = if when.is_a_frame { Tally::add_frame } else { Tally::add };
            add(&mut entry.tally, &name, value, when.step, &self.wanted);
        }
        true
    }

    fn make_room(&mut self, worth: (Role, Source)) -> bool {
        if self.entries.len() < Progress::MAX_METRICS {
            return true;
        }
        let worths = self.entries.iter().map(|(name, it)| ((it.role, it.source), name));
        let least = worths.min().filter(|(least, _)| *least < worth).map(|(_, name)| name.clone());
        least.is_some_and(|name| self.entries.remove(&name).is_some())
    }

    /// A step that the job counts has nothing to do with a library's total.
    fn position(&self) -> (Option<u64>, Option<u64>) {
        match (self.given, self.drawn) {
            ((None, given), Some((step, total))) => (Some(step), given.or(total)),
            ((step, total), _) => (step.or(self.logged), total),
        }
    }

    /// All but a sentence's version of what a file or a report has under another name.
    fn shown(&self) -> impl Iterator<Item = (&String, &Entry)> {
        let has_better = |judged: &String| {
            let mut better = self.entries.iter().filter(|(_, it)| it.source > Source::Library);
            better.any(|(name, _)| Progress::stands_for(judged, name))
        };
        let unanswered: Vec<_> = self.judged.iter().filter(|it| !has_better(it)).collect();
        self.entries.iter().filter(move |(name, entry)| {
            entry.source != Source::Prose
                || unanswered.iter().any(|it| Progress::stands_for(it, name))
        })
    }

    /// Libraries print `loss` and `eval_loss`, and log `train/loss` and `eval/loss`. Where the
    /// logged number rounds to the printed one, it has the digits that were not printed.
    fn refined(&self, name: &str, value: Value) -> Value {
        let Some(Doubt::Rounded(margin)) = value.doubt else { return value };
        let logged_as = name.replacen('_', "/", 1);
        let mut twins = self.entries.iter().filter(|(long, it)| {
            it.source.is_a_file()
                && (Progress::stands_for(name, long) || **long == logged_as)
                && (it.value.number.0 - value.number.0).abs() <= margin
        });
        twins.next().filter(|_| twins.next().is_none()).map_or(value, |(_, it)| it.value)
    }

    pub(crate) fn progress(&self) -> Progress {
        let (step, total) = self.position();
        let mut progress = Progress { step, total, ..Progress::default() };
        for (name, entry) in self.shown() {
            let Value { number, doubt } = self.refined(name, entry.value);
            progress.metrics.insert(name.clone(), number);
            let doubt = doubt.filter(|_| entry.role != Role::Unjudged);
            progress.doubts.extend(doubt.map(|doubt| (name.clone(), doubt)));
        }
        for statistic in &self.wanted.statistics {
            let Some(entry) = self.meant_by(&statistic.metric, &progress) else { continue };
            let value = entry.tally.get(statistic).filter(|_| entry.value.is_readable());
            let Value { number, doubt } = value.unwrap_or(Value::UNREADABLE);
            progress.statistics.insert(statistic.to_string(), number);
            progress.doubts.extend(doubt.map(|doubt| (statistic.to_string(), doubt)));
            progress.first_step =
                progress.first_step.into_iter().chain(entry.tally.first_step).min();
        }
        progress
    }

    /// That of the statistic which early stopping goes by.
    pub(crate) fn trail(&self, progress: &Progress) -> Trail {
        let entry =
            self.wanted.pruned_by.as_ref().and_then(|it| self.meant_by(&it.metric, progress));
        entry.map(|it| it.tally.trail.clone()).unwrap_or_default()
    }

    /// The alias hears of some values twice, from the table and then from the file, so its original
    /// stands in for it.
    fn meant_by(&self, name: &str, progress: &Progress) -> Option<&Entry> {
        let [full] = progress.meant_by(name)[..] else { return None };
        let own = self.entries.get(full)?;
        let is_an_alias = full == ALIAS.1 && own.source == Source::Library;
        let original = self.entries.get(ALIAS.0).filter(|it| it.source != Source::Report);
        original.filter(|_| is_an_alias).or(Some(own))
    }

    pub(crate) fn step(&self) -> Option<u64> {
        self.position().0
    }

    pub(crate) fn series(&self) -> BTreeMap<String, Series> {
        let all = self.shown().map(|(name, entry)| (name.clone(), entry.curve.series()));
        all.filter(|(_, series)| !series.value.is_empty()).collect()
    }
}
