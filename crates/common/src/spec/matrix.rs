//! A sweep's combinations.

use std::collections::BTreeMap;

use super::{Command, JobSpec, MAX_TEXT, check_text};
use crate::document::{Invalid, ensure};

const MAX_JOBS: usize = 1000;
const MAX_VARIABLES: usize = 16;
// Each job's record has its own copy of its names and values. Limits that let those come to more
// than 8 MiB would need a check of the sum.
const _: () = assert!(MAX_JOBS * MAX_VARIABLES * 2 * MAX_TEXT <= 8 << 20);

/// One value for each of a sweep's variables.
pub type Combination = BTreeMap<String, String>;

impl JobSpec {
    /// One for each job that this makes, with the last variable changing fastest. A job with no
    /// `matrix` has one, which is empty.
    pub fn combinations(&self) -> Vec<Combination> {
        self.matrix.iter().fold(vec![Combination::new()], |so_far, (name, values)| {
            let pairs = so_far.iter().flat_map(|base| values.iter().map(move |it| (base, it)));
            let extend = |(base, value): (&Combination, &String)| {
                base.clone().into_iter().chain([(name.to_string(), value.clone())]).collect()
            };
            pairs.map(extend).collect()
        })
    }

    pub(super) fn check_matrix(&self) -> Result<(), Invalid> {
        for (field, is_given) in
            [("parallel", self.parallel.is_some()), ("rank", self.rank.is_some())]
        {
            let fix = "applies only to a sweep; add a `matrix`, or remove it";
            ensure(!is_given || !self.matrix.is_empty(), field, fix)?;
        }
        ensure(
            self.matrix.len() <= MAX_VARIABLES,
            "matrix",
            format!("has too many variables; the most is {MAX_VARIABLES}"),
        )?;
        for (name, values) in &self.matrix {
            let field = format!("matrix.{name}");
            ensure(!values.is_empty(), &field, "has no values, so nothing would run; list some")?;
            ensure(!self.env.contains_key(name), &field, "is also in `env`; keep one")?;
            ensure(!self.secrets.contains(name), &field, "is also in `secrets`; keep one")?;
            let uses = |word: &String| {
                [format!("${name}"), format!("${{{name}}}")].iter().any(|it| word.ends_with(it))
            };
            let is_lost = matches!(&self.command, Command::Direct(words)
                if words.iter().any(uses) && !words.iter().any(|word| word.starts_with('-') && word.ends_with('c')));
            let fix = format!("a list runs with no shell to expand ${name}; give it as one text");
            ensure(!is_lost, "command", fix)?;
            values.iter().try_for_each(|value| check_text(&field, value))?;
        }
        let jobs = self.matrix.values().map(Vec::len).fold(1, usize::saturating_mul);
        let too_many = format!("makes {jobs} jobs, and the most is {MAX_JOBS}; split the sweep");
        ensure(jobs <= MAX_JOBS, "matrix", too_many)
    }
}
