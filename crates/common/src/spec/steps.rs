//! Jobs that need one another.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::JobSpec;
use crate::document::{Invalid, ensure, nearest};
use crate::{Job, JobId, joined};

/// What one entry of `needs` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The job at this place among those that are submitted together.
    Step(usize),
    /// An earlier job or sweep.
    Job(JobId),
}

/// Gives what each of a file's jobs needs, or else a mistake and the place of the job that has it.
pub fn link(specs: &[&JobSpec]) -> Result<Vec<Vec<Need>>, (usize, Invalid)> {
    let of = |index| needs_of(specs, index).map_err(|invalid| (index, invalid));
    let needs = (0..specs.len()).map(of).collect::<Result<Vec<_>, _>>()?;
    let mut is_sound = vec![false; specs.len()];
    for index in 0..specs.len() {
        if let Some(cycle) = find_cycle(&needs, &mut vec![index], &mut is_sound) {
            let names = joined(cycle.iter().map(|&it| specs[it].title()), " needs ");
            let message = format!("{names}, so none of them could start; remove one of those");
            return Err((cycle[0], Invalid::new("needs", message)));
        }
    }
    Ok(needs)
}

fn needs_of(specs: &[&JobSpec], index: usize) -> Result<Vec<Need>, Invalid> {
    let (spec, mut needs, mut givers) = (specs[index], Vec::new(), Vec::new());
    let is_taken = spec.key.is_some() && specs[..index].iter().any(|it| it.key == spec.key);
    ensure(!is_taken, "key", "is also that of an earlier job in the file; give each its own")?;
    for name in &spec.needs {
        let mut named = (0..specs.len()).filter(|&it| specs[it].title() == name);
        needs.push(match (named.next(), named.next()) {
            (Some(step), None) => {
                givers.push(Giver::from(specs[step]));
                Need::Step(step)
            }
            (Some(_), _) => {
                let fix = format!("several jobs in the file are named {name}; give each a `name`");
                return Err(Invalid::new("needs", fix));
            }
            (None, _) => Need::Job(name.parse().map_err(|_| unknown(name, specs))?),
        });
    }
    check_outputs(&givers).map(|()| needs)
}

fn unknown(name: &str, specs: &[&JobSpec]) -> Invalid {
    let fix = match nearest(name, specs.iter().map(|it| it.title())) {
        _ if name.contains(',') => "write several like `[a, b]`".to_owned(),
        Some(guess) => format!("did you mean `{guess}`?"),
        None => "give the `name` of another job in it, or the id of an earlier one".to_owned(),
    };
    Invalid::new("needs", format!("no job in the file is named `{name}`; {fix}"))
}

/// Follows `path` further, and gives the first cycle that it meets.
fn find_cycle(
    needs: &[Vec<Need>],
    path: &mut Vec<usize>,
    is_sound: &mut [bool],
) -> Option<Vec<usize>> {
    let (&last, before) = path.split_last()?;
    if let Some(start) = before.iter().position(|&it| it == last) {
        return Some(path[start..].to_vec());
    }
    for need in &needs[last] {
        if let Need::Step(step) = *need
            && !is_sound[step]
        {
            path.push(step);
            if let Some(cycle) = find_cycle(needs, path, is_sound) {
                return Some(cycle);
            }
            path.pop();
        }
    }
    is_sound[last] = true;
    None
}

/// A job or a sweep, as far as its outputs concern a job that needs it.
pub struct Giver<'a> {
    name: String,
    outputs: &'a [String],
    /// It is several jobs, and nothing says which is the best.
    is_unranked: bool,
}

impl<'a> From<&'a JobSpec> for Giver<'a> {
    fn from(spec: &'a JobSpec) -> Self {
        let is_unranked = spec.ranking().is_none() && spec.combinations().len() > 1;
        Self { name: spec.title().to_owned(), outputs: &spec.outputs, is_unranked }
    }
}

impl<'a> Giver<'a> {
    /// `job` is the first of the `count` that `id` stands for.
    pub fn earlier(id: JobId, job: &'a Job, count: usize) -> Self {
        let is_unranked = job.rank.is_none() && count > 1;
        Self { name: format!("{} ({id})", job.name), outputs: &job.outputs, is_unranked }
    }
}

/// Refuses parents whose outputs could not all go in one folder, as far as their globs tell.
pub fn check_outputs(givers: &[Giver]) -> Result<(), Invalid> {
    let mut owners = BTreeMap::new();
    for (index, Giver { name, outputs, is_unranked }) in givers.iter().enumerate() {
        let fix = format!("{name} is a sweep with no `rank`; give it one, to say whose outputs");
        ensure(outputs.is_empty() || !is_unranked, "needs", fix + " to take")?;
        for glob in outputs.iter().filter(|it| !it.contains(['*', '?', '['])) {
            let parts = Path::new(glob).components().filter(|it| *it != Component::CurDir);
            let owner = *owners.entry(PathBuf::from_iter(parts)).or_insert(index);
            let both = format!("{} and {name} both have the output `{glob}`", givers[owner].name);
            ensure(owner == index, "needs", both + "; give each its own file or folder")?;
        }
    }
    Ok(())
}
