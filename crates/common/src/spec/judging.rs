//! Refuses, before a GPU is paid for, what could only end in a missed gate or an unranked sweep.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error};

use super::JobSpec;
use crate::document::{Invalid, ensure};
use crate::protocol::is_set_by_stoker;
use crate::text::{one_or_many, parse};
use crate::{Gate, Progress, substitute};

/// An item of `gates`: a gate, or the start of one whose bracket is still open.
struct Item(String);

impl Item {
    fn is_open(&self) -> bool {
        self.0.contains('(') && !self.0.contains([')', '<', '>', '='])
    }
}

impl FromStr for Item {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let item = Self(text.to_owned());
        if item.is_open() { Ok(item) } else { text.parse().map(|_: Gate| item) }
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse(deserializer)
    }
}

/// Reads `gates`. YAML cuts `[mean(reward, 20) >= 195]` in two at its comma, so that is put back.
pub(super) fn gates<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Gate>, D::Error> {
    let mut items = one_or_many::<Item, D>(deserializer)?;
    items.dedup_by(|rest, start| {
        start.is_open().then(|| start.0 += &format!(", {}", rest.0)).is_some()
    });
    items.iter().map(|item| item.0.parse().map_err(D::Error::custom)).collect()
}

impl JobSpec {
    /// The branch whose runs it is compared with.
    pub fn baseline_branch(&self) -> &str {
        super::baseline_branch(self.baseline.as_deref(), self.revision.as_ref())
    }

    pub(super) fn check_judging(&self) -> Result<(), Invalid> {
        if let Some(gates) = Gate::contradiction(&self.gates) {
            let gates: Vec<_> = gates.iter().map(|gate| format!("`{gate}`")).collect();
            let problem =
                format!("no value can meet {}; correct a sign or a number", gates.join(" and "));
            return Err(Invalid::new("gates", problem));
        }
        let ranked = self.rank.iter().map(|it| ("rank", &it.statistic));
        for (field, statistic) in self.gates.iter().map(|it| ("gates", &it.statistic)).chain(ranked)
        {
            statistic.check().map_err(|problem| Invalid::new(field, problem))?;
        }
        ensure(
            !self.stop_early || self.rank.is_some(),
            "stop_early",
            "has nothing to compare trials by; add a `rank`, like `rank: max mean(reward, 20)`",
        )?;
        let rank = self.rank.as_ref().map(|rank| rank.statistic.metric.as_str());
        let is_several = |name: &str| {
            name.contains([',', ';'])
                || name.split(' ').any(|word| ["and", "then", "asc", "desc"].contains(&word))
        };
        ensure(
            !rank.is_some_and(is_several),
            "rank",
            "takes one metric; write it like `max reward`",
        )?;
        let names: BTreeSet<_> =
            self.gates.iter().map(|it| it.statistic.metric.as_str()).chain(rank).collect();
        let too_many = format!(
            "and `gates` name over {} metrics, which is the most that a job keeps",
            Progress::MAX_METRICS
        );
        ensure(names.len() <= Progress::MAX_METRICS, "rank", too_many)?;

        let path = self.metrics.as_deref().unwrap_or_default();
        let literal = substitute(path, |name| is_set_by_stoker(name).then(String::new));
        ensure(
            !path.starts_with('~') && !literal.contains(['$', '*', '?']),
            "metrics",
            "is one folder or file, with no `~`, glob or variable but Stoker's own; write it like \
             `/mnt/runs/$STOKER_JOB_ID`",
        )
    }
}
