//! What has been spent, and on what.

use std::collections::BTreeMap;

use derive_more::AddAssign;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Day, PoolName, Project};

/// What a bill can be split by.
pub const DIMENSIONS: [&str; 3] = ["day", "project", "pool"];

/// Nodes' time and its price, by what it went on. A job that has half a node for an hour counts
/// half an hour. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, AddAssign)]
#[serde(default)]
pub struct Spend {
    /// Running jobs' commands.
    pub training_hours: f64,
    /// What that cost.
    pub training_cost: f64,
    /// Held by jobs for anything else: pull, start, setup and storing outputs.
    pub overhead_hours: f64,
    /// What that cost.
    pub overhead_cost: f64,
    /// Coming up.
    pub boot_hours: f64,
    /// What that cost.
    pub boot_cost: f64,
    /// Paid for, and held by no job.
    pub idle_hours: f64,
    /// What that cost.
    pub idle_cost: f64,
    /// Held by jobs that build packages.
    pub build_hours: f64,
    /// What that cost.
    pub build_cost: f64,
}

impl Spend {
    /// Hours and cost, for training, overhead, boot, idle and builds.
    pub fn parts(&self) -> [[f64; 2]; 5] {
        [
            [self.training_hours, self.training_cost],
            [self.overhead_hours, self.overhead_cost],
            [self.boot_hours, self.boot_cost],
            [self.idle_hours, self.idle_cost],
            [self.build_hours, self.build_cost],
        ]
    }

    /// What all of it cost.
    pub fn total_cost(&self) -> f64 {
        self.training_cost + self.overhead_cost + self.boot_cost + self.idle_cost + self.build_cost
    }
}

/// One line of a bill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spending {
    /// In UTC. Null if the line is for all days.
    pub day: Option<Day>,
    /// Null if the line is for all projects, or is time that no project's job caused.
    pub project: Option<Project>,
    /// Null if the line is for all pools.
    pub pool: Option<PoolName>,
    /// The parts.
    #[serde(flatten)]
    pub spend: Spend,
    /// Their sum.
    pub total_cost: f64,
    /// As the config names it.
    pub currency: String,
}

/// A bill, up to this moment.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Costs {
    /// Its first day.
    pub since: Day,
    /// Its last day.
    pub until: Day,
    /// In order of day, project and pool.
    pub lines: Vec<Spending>,
    /// Of each project that has one.
    pub budgets: BTreeMap<Project, Allowance>,
}

/// A project's budget, in this calendar month.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Allowance {
    /// As the config has it.
    pub monthly_budget: f64,
    /// So far, running jobs included.
    pub spent: f64,
}
