//! A job's `packages`: a file that lists them, or the lines of one.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OneOrMany, check_argument};
use crate::document::{Invalid, ensure};
use crate::text::{is_made_of, one_or_many};

/// How the names of requirements files end. Any other is written `-r NAME`.
const REQUIREMENTS: [&str; 3] = [".txt", ".in", ".lock"];

/// Python packages to install. They are private, because a URL may have a password.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Packages(
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany<String>")]
    pub Vec<String>,
);

/// What uv is to install.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Manifest {
    /// The text of a requirements file.
    Requirements(String),
    /// The project in this folder.
    Project(String),
    /// The path of a `pylock.toml`.
    Pylock(String),
}

impl Packages {
    fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|it| it.lines()).map(str::trim).filter(|it| !it.is_empty())
    }

    /// `None` if there is nothing to install.
    pub fn manifest(&self) -> Option<Manifest> {
        let first = self.lines().next()?;
        Some(match Path::new(first).parent().filter(|_| is_a_project_s(first)) {
            Some(folder) => Manifest::Project(Path::new(".").join(folder).display().to_string()),
            None if is_file(first, &[".toml"]) => Manifest::Pylock(first.to_owned()),
            None => {
                let flag = |line| if is_file(line, &REQUIREMENTS) { "-r " } else { "" };
                Manifest::Requirements(
                    self.lines().map(|it| [flag(it), it, "\n"].concat()).collect(),
                )
            }
        })
    }

    /// Whether it may name something in a workdir, rather than only packages in an index.
    pub fn may_name_files(&self) -> bool {
        let is_a_path = |word: &str| {
            let mut endings = [".toml", ".whl", ".tar.gz", ".zip"].iter().chain(&REQUIREMENTS);
            word.starts_with(['.', '-'])
                || word.contains('/')
                || endings.any(|it| word.ends_with(it))
        };
        self.lines().flat_map(str::split_whitespace).any(is_a_path)
    }

    pub(crate) fn check(&self, field: &str) -> Result<(), Invalid> {
        let (whole, is_alone) = (self.0.join("\n"), self.lines().count() == 1);
        check_argument(field, whole.len(), &whole)?;
        for line in self.lines() {
            ensure(
                is_alone || !(is_a_project_s(line) || is_file(line, &[".toml"])),
                field,
                "a project's file or a lock file must be alone; to add to a project, list `-e .`",
            )?;
            let mut words = line.split([' ', ',']).filter(|it| !it.is_empty());
            let is_a_name =
                |word: &str| word.starts_with(char::is_alphabetic) && is_made_of(word, "-_.=<>~");
            let are_several = words.clone().count() > 1 && words.all(is_a_name);
            ensure(!are_several, field, "looks like several in one; write them like `[a, b]`")?;
        }
        Ok(())
    }
}

fn is_a_project_s(line: &str) -> bool {
    let is_named = |name| Path::new(line).ends_with(name);
    is_file(line, &[""]) && ["pyproject.toml", "uv.lock"].into_iter().any(is_named)
}

/// Packages are named like files too, such as `discord.py` and `zc.lockfile`.
fn is_file(line: &str, endings: &[&str]) -> bool {
    !line.starts_with(['-', '#'])
        && !line.contains([';', '@', '='])
        && endings.iter().any(|ending| line.ends_with(ending))
}

impl std::fmt::Debug for Packages {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Packages").finish_non_exhaustive()
    }
}
