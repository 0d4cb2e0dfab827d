//! The jobs that a sweep makes: each of its settings, once for each seed.

use std::collections::{BTreeMap, BTreeSet};

use super::{Axis, Command, EnvName, JobSpec, MAX_TEXT, Matrix, check_text};
use crate::document::{Invalid, ensure};

/// The variable that `seeds` sets. It is no part of a setting.
pub const SEED: &str = "SEED";
pub(super) const MAX_JOBS: usize = 1000;
const MAX_VARIABLES: usize = 16;
// Each job's record has its own copy of its names and values. Limits that let those come to more
// than 8 MiB would need a check of the sum.
const _: () = assert!(MAX_JOBS * MAX_VARIABLES * 2 * MAX_TEXT <= 8 << 20);
/// The length of the Sobol sequence.
const DRAWS: u32 = 1 << 16;

/// One value for each of a sweep's variables.
pub type Combination = BTreeMap<String, String>;

impl JobSpec {
    /// Whether it makes a sweep, which may be of one job.
    pub fn is_sweep(&self) -> bool {
        !self.matrix.is_empty() || self.seeds.is_some()
    }

    /// The variables that its sweep sets.
    pub fn variables(&self) -> BTreeSet<&str> {
        let names: BTreeSet<_> = self.matrix.names().map(EnvName::as_str).collect();
        names.into_iter().chain(self.seeds.map(|_| SEED)).collect()
    }

    /// One for each job that this makes, with the last variable changing fastest, and the seed faster
    /// still. A job that is not a sweep has one, which is empty.
    pub fn combinations(&self) -> Vec<Combination> {
        let settings = match self.trials {
            Some(trials) => self.matrix.draw(trials as usize),
            None => self.matrix.all(),
        };
        let Some(seeds) = self.seeds else { return settings };
        let runs = settings.iter().flat_map(|it| (1..=seeds).map(move |seed| (it, seed)));
        runs.map(|(setting, seed)| with(setting, SEED, &seed.to_string())).collect()
    }

    pub(super) fn check_matrix(&self) -> Result<(), Invalid> {
        let has_matrix = !self.matrix.is_empty();
        for (field, is_idle) in [
            ("parallel", self.parallel.is_some() && !self.is_sweep()),
            ("rank", self.rank.is_some() && !self.is_sweep()),
            ("trials", self.trials.is_some() && !has_matrix),
            ("stop_early", self.stop_early && !has_matrix),
        ] {
            ensure(!is_idle, field, "applies only to a sweep; add a `matrix`, or remove it")?;
        }
        let (names, has_seed) =
            (self.variables(), self.matrix.names().any(|it| it.as_str() == SEED));
        ensure(
            self.seeds.is_none() || !has_seed,
            "seeds",
            "sets SEED, which is also in `matrix`; keep one",
        )?;
        let too_many = format!("has too many variables; the most is {MAX_VARIABLES}");
        ensure(names.len() <= MAX_VARIABLES, "matrix", too_many)?;
        for name in names {
            let (field, subject) = match name == SEED && self.seeds.is_some() {
                true => ("seeds".to_owned(), "sets SEED, which "),
                false => (format!("matrix.{name}"), ""),
            };
            let twice = |other| format!("{subject}is also in `{other}`; keep one");
            ensure(self.env.keys().all(|it| it.as_str() != name), &field, twice("env"))?;
            ensure(self.secrets.iter().all(|it| it.as_str() != name), &field, twice("secrets"))?;
            let uses = |word: &String| {
                [format!("${name}"), format!("${{{name}}}")].iter().any(|it| word.ends_with(it))
            };
            let is_lost = matches!(&self.command, Command::Direct(words)
                if words.iter().any(uses) && !words.iter().any(|word| word.starts_with('-') && word.ends_with('c')));
            let fix = format!("a list runs with no shell to expand ${name}; give it as one text");
            ensure(!is_lost, "command", fix)?;
        }

        let size = self.matrix.check(self.trials.is_some())?;
        let settings = self.trials.map_or(size, |it| it as usize);
        let jobs = settings.saturating_mul(self.seeds.unwrap_or(1) as usize);
        let field = match self.trials {
            _ if settings <= MAX_JOBS => "seeds",
            Some(_) => "trials",
            None => "matrix",
        };
        let too_many = format!("makes {jobs} jobs, and the most is {MAX_JOBS}; split the sweep");
        ensure(jobs <= MAX_JOBS, field, too_many)?;
        let most = self.trials.map_or(settings, |_| self.matrix.draw(settings.min(size)).len());
        let fix = format!("is more than the {most} different settings that `matrix` has; lower it");
        ensure(most == settings, "trials", fix)
    }
}

fn with(setting: &Combination, name: &str, value: &str) -> Combination {
    setting.clone().into_iter().chain([(name.to_owned(), value.to_owned())]).collect()
}

fn spelled(setting: &BTreeMap<EnvName, String>) -> Combination {
    setting.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()
}

impl Matrix {
    fn names(&self) -> Box<dyn Iterator<Item = &EnvName> + '_> {
        match self {
            Self::Axes(axes) => Box::new(axes.keys()),
            Self::List(settings) => Box::new(settings.iter().flat_map(BTreeMap::keys)),
        }
    }

    /// Gives how many settings it has.
    fn check(&self, is_a_search: bool) -> Result<usize, Invalid> {
        let nothing = "has no values, so nothing would run; list some";
        match self {
            Self::List(settings) => {
                ensure(!settings.is_empty(), "matrix", nothing)?;
                for (index, setting) in settings.iter().enumerate() {
                    let check = |(name, it): (_, &String)| {
                        check_text(&format!("matrix[{index}].{name}"), it)
                    };
                    setting.iter().try_for_each(check)?;
                }
                Ok(settings.len())
            }
            Self::Axes(axes) => axes.iter().try_fold(1, |size: usize, (name, axis)| {
                let field = format!("matrix.{name}");
                let Axis::Values(values) = axis else {
                    let fix = "is a range to draw from; say how many settings in `trials`, like 24";
                    return ensure(is_a_search, &field, fix).map(|()| usize::MAX);
                };
                ensure(!values.is_empty(), &field, nothing)?;
                values.iter().try_for_each(|value| check_text(&field, value))?;
                Ok(size.saturating_mul(values.len()))
            }),
        }
    }

    fn all(&self) -> Vec<Combination> {
        match self {
            Self::List(settings) => settings.iter().map(spelled).collect(),
            Self::Axes(axes) => {
                axes.iter().fold(vec![Combination::new()], |so_far, (name, axis)| {
                    let Axis::Values(values) = axis else { return so_far };
                    let pairs =
                        so_far.iter().flat_map(|base| values.iter().map(move |it| (base, it)));
                    pairs.map(|(base, value)| with(base, name.as_str(), value)).collect()
                })
            }
        }
    }

    /// Up to `count` different settings, from a scrambled Sobol sequence. Any first few are evenly
    /// spread, and asking for more gives those same ones first.
    fn draw(&self, count: usize) -> Vec<Combination> {
        let setting = |index| {
            let share = |dimension| f64::from(sobol_burley::sample(index, dimension, 0));
            match self {
                Self::List(settings) => {
                    spelled(&settings[(share(0) * settings.len() as f64) as usize])
                }
                Self::Axes(axes) => {
                    let axes = axes.iter().zip(0..);
                    axes.map(|((name, axis), at)| (name.to_string(), axis.at(share(at)))).collect()
                }
            }
        };
        let mut seen = BTreeSet::new();
        // A few dozen draws for each are enough to find the last setting of a grid.
        let draws = (0..DRAWS.min(64 * count as u32 + 1024)).map(setting);
        draws.filter(|it| seen.insert(it.clone())).take(count).collect()
    }
}
