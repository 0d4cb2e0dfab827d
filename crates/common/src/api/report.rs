//! A comparison as people read it, in a terminal, a CI job's log or a merge request.

use std::collections::BTreeSet;

use super::{Change, Comparison, Leaderboard, Side};
use crate::layout::{Markup, extremes, or_dash, sparkline};
use crate::{Baseline, Combination, Difference, Duration, Verdict, joined};

/// More would bury the answer. The JSON has them all.
const MOST_METRICS: usize = 12;
const MOST_CURVES: usize = 3;
const MOST_COMMITS: usize = 3;

impl Comparison {
    /// Worse if anything is, or else better if anything is. Gates on the baseline have the only say if
    /// there are any. What has not succeeded is never called better.
    fn conclusion(&self, markup: Markup) -> Option<String> {
        let gates =
            self.new.gates.iter().filter(|it| self.baseline.is_some() && it.baseline.is_some());
        let verdict =
            |it: Option<&Difference>| it.and_then(|it| it.verdict).unwrap_or(Verdict::CannotTell);
        let gated: Vec<_> = gates.map(|it| verdict(it.difference.as_deref())).collect();
        let all = self.metrics.iter().filter_map(|it| it.difference?.verdict);
        let verdicts = if gated.is_empty() { all.collect() } else { gated };
        let order = [Verdict::Worse, Verdict::Better, Verdict::CannotTell];
        match order.into_iter().find(|it| verdicts.contains(it)) {
            verdict if verdict == Some(Verdict::Worse) || self.new.has_succeeded => {
                Some(verdict?.to_string())
            }
            _ => Some(markup.quote(&self.new.outcome)),
        }
    }

    /// The report.
    pub fn render(&self, markup: Markup) -> String {
        let Self { old, new, baseline, .. } = self;
        let id = |side: &Side| side.id.map(|id| markup.quote(id));
        let titles = [id(old).or(baseline.as_ref().map(|it| markup.quote(it))), id(new)];
        let titles = titles.map(Option::unwrap_or_default);
        let heading = format!(
            "{}{} {} against {}{}",
            if markup == Markup::Markdown { "### " } else { "" },
            markup.quote(&new.name),
            titles[1],
            titles[0],
            self.conclusion(markup).map(|it| format!(": {it}")).unwrap_or_default(),
        );
        let gates = new.gates.iter().filter(|_| baseline.is_some());
        let mut notes: Vec<_> = gates.map(|it| it.describe(markup)).collect();
        let is_said = new.gates.iter().any(|it| it.baseline.is_some() && it.passed == Some(true));
        let shortage = baseline.as_ref().filter(|_| !is_said);
        notes.extend(shortage.and_then(|it| Baseline::shortage(&markup.quote(it), old.runs.len())));
        if baseline.is_none() && old.runs.len() + new.runs.len() < 4 {
            notes.push("an interval takes four runs in all; give each side `seeds: 3`".to_owned());
        }
        let blocks = [
            heading,
            joined(notes.iter().map(|note| format!("- {note}")), "\n"),
            self.metric_table(markup, &titles),
            self.side_table(markup, &titles),
        ];
        let sweeps = [old, new].into_iter().zip(&titles);
        let sweeps =
            sweeps.filter_map(|(side, title)| Some(side.sweep.as_ref()?.render(markup, title)));
        joined(blocks.into_iter().chain(sweeps).filter(|it| !it.is_empty()), "\n\n")
    }

    fn metric_table(&self, markup: Markup, [old, new]: &[String; 2]) -> String {
        if self.metrics.is_empty() {
            return "No metrics have been reported.".to_owned();
        }
        let row = |it: &Change| {
            let (name, verdict) =
                (markup.quote(&it.statistic), it.difference.and_then(|it| it.verdict));
            let (amount, ends) = it.difference.map(Difference::in_words).unzip();
            [
                name,
                or_dash(it.old),
                or_dash(it.new),
                or_dash(amount),
                or_dash(ends.flatten()),
                or_dash(verdict),
            ]
        };
        let header =
            ["Metric", old, new, "Difference", "95% interval", "Verdict"].map(str::to_owned);
        markup.table([header].into_iter().chain(self.metrics.iter().take(MOST_METRICS).map(row)))
    }

    fn side_table(&self, markup: Markup, [old, new]: &[String; 2]) -> String {
        let sides = [&self.old, &self.new];
        let fact = |name: &str, of: &dyn Fn(&Side) -> Option<String>| {
            (name.to_owned(), sides.map(|side| of(side).filter(|_| !side.runs.is_empty())))
        };
        let commits = |side: &Side| {
            let shown = side.revisions.iter().take(MOST_COMMITS).map(|it| markup.quote(it));
            let more = side.revisions.len().checked_sub(MOST_COMMITS).filter(|&it| it > 0);
            Some(joined(shown.chain(more.map(|it| format!("{it} more"))), "; "))
        };
        let mut curves: Vec<_> = self.metrics.iter().collect();
        curves.retain(|it| it.curves.iter().any(|curve| curve.len() > 1));
        let mut seen = BTreeSet::new();
        curves.retain(|it| seen.insert(&it.metric));
        let curves = curves.into_iter().take(MOST_CURVES).map(|it| {
            let range = extremes(it.curves.iter().flatten().map(|it| it.0));
            let lines =
                it.curves.each_ref().map(|it| Some(sparkline(it.iter().map(|it| it.0), range)));
            (format!("Curve of {}", markup.quote(&it.metric)), lines)
        });
        let facts = [
            fact("Name", &|it| {
                (self.old.name != self.new.name && self.baseline.is_none())
                    .then(|| markup.quote(&it.name))
            }),
            fact("State", &|it| Some(markup.quote(&it.outcome))),
            fact("Runs", &|it| Some(it.runs.len().to_string())),
            fact("Steps", &|it| Some(it.steps?.to_string())),
            fact("Setting", &|it| Some(setting(markup, &it.setting))),
            fact("Commit", &commits),
            fact("Time for each run", &|it| Some(time(it.run_s))),
            fact("Cost of each run", &|it| Some(it.cost.as_ref()?.to_string())),
        ];
        let rows = curves
            .chain(facts)
            .map(|(name, cells)| (name, cells.map(|it| it.filter(|it| !it.is_empty()))));
        let rows = rows.filter(|(_, cells)| cells.iter().any(Option::is_some));
        let rows = rows.map(|(name, [old, new])| [name, or_dash(old), or_dash(new)]);
        markup.table([[String::new(), old.clone(), new.clone()]].into_iter().chain(rows))
    }
}

impl Leaderboard {
    fn render(&self, markup: Markup, title: &str) -> String {
        let Self { rank, settings, leaders, run_s, cost, saved } = self;
        let facts = [
            Some(format!("{settings} settings")),
            Some(format!("{} in all", time(*run_s))),
            cost.as_ref().map(|it| it.to_string()),
            saved.as_ref().map(|it| it.to_string()),
        ];
        let rank = rank.as_ref().map_or("Score".to_owned(), |it| markup.quote(it));
        let header = ["Rank", "Setting", &rank, "State"].map(str::to_owned);
        let rows = leaders.iter().zip(1..).map(|(it, place): (_, u32)| {
            let outcome = markup.quote(&it.outcome);
            [place.to_string(), setting(markup, &it.setting), or_dash(it.score), outcome]
        });
        let table = markup.table([header].into_iter().chain(rows));
        format!("Sweep {title}: {}\n\n{table}", joined(facts.into_iter().flatten(), "; "))
    }
}

fn setting(markup: Markup, setting: &Combination) -> String {
    joined(setting.iter().map(|(name, value)| markup.quote(format!("{name}={value}"))), " ")
}

fn time(seconds: f64) -> String {
    Duration::from_seconds(seconds).approximate().to_string()
}
