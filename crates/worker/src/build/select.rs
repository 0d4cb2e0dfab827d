//! Finds the files that `artifacts` or `cache` names, by GitLab's rules: a folder stands for all
//! that is in it, `*` matches a leading dot, and a link is taken as a link.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::path::{Component, Path, PathBuf};

use glob::{MatchOptions, Pattern};
use stoker_common::Outputs;
use stoker_common::gitlab::Archive;
use walkdir::WalkDir;

const MAX_ENTRIES: usize = 500_000;
const MAX_ALTERNATIVES: usize = 1024;
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// By path from the project's folder.
pub(super) type Entries = BTreeMap<PathBuf, Metadata>;

#[derive(Default)]
pub(super) struct Found {
    pub(super) entries: Entries,
    pub(super) warnings: Vec<String>,
}

impl Found {
    pub(super) fn total(&self) -> Outputs {
        let files = self.entries.values().filter(|it| !it.is_dir());
        Outputs { files: files.clone().count() as u64, bytes: files.map(Metadata::len).sum() }
    }
}

pub(super) fn find(
    folder: &Path,
    archive: &Archive,
    tracked: &BTreeSet<PathBuf>,
) -> Result<Found, String> {
    let mut found = Found::default();
    let excluded = archive.exclude.iter().flat_map(|it| alternatives(it));
    let excluded: Vec<_> = excluded.filter_map(|it| Glob::new(&it, folder)).collect();
    let mut take = |path: &Path, metadata| {
        if !excluded.iter().any(|glob| glob.matches(path)) {
            found.entries.insert(path.to_owned(), metadata);
        }
        let too_many =
            || format!("there are more than {MAX_ENTRIES} files; put them in an archive");
        (found.entries.len() <= MAX_ENTRIES).then_some(()).ok_or_else(too_many)
    };
    for text in &archive.paths {
        let globs = alternatives(text).into_iter().map(|it| Glob::new(&it, folder));
        let Some(globs) = globs.collect::<Option<Vec<_>>>() else {
            found
                .warnings
                .push(format!("{text} is left out, as it is not in the project's folder"));
            continue;
        };
        let mut has_matched = false;
        for glob in globs {
            glob.walk(folder, |path, metadata| {
                has_matched = true;
                take(path, metadata)
            })?;
        }
        found.warnings.extend((!has_matched).then(|| format!("no file matches {text}")));
    }
    if let Some(everything) = Glob::new(".", folder).filter(|_| archive.untracked) {
        everything.walk(folder, |path, metadata| {
            let is_git_s = tracked.contains(path) || path.iter().any(|part| part == ".git");
            if is_git_s || metadata.is_dir() { Ok(()) } else { take(path, metadata) }
        })?;
    }
    Ok(found)
}

/// Spells `{a,b}` out.
fn alternatives(glob: &str) -> Vec<String> {
    let (mut open, mut done) = (vec![glob.to_owned()], Vec::new());
    while let Some(glob) = open.pop().filter(|_| done.len() < MAX_ALTERNATIVES) {
        let innermost =
            glob.split_once('}').and_then(|(head, tail)| Some((head.rsplit_once('{')?, tail)));
        match innermost {
            Some(((head, choices), tail)) => {
                open.extend(choices.split(',').map(|choice| format!("{head}{choice}{tail}")))
            }
            None => done.push(glob),
        }
    }
    done
}

struct Glob {
    pattern: Pattern,
    /// The parts before the first wildcard.
    fixed: PathBuf,
    /// How many parts a match has, unless `**` allows any number.
    depth: Option<usize>,
}

impl Glob {
    /// `None` if it leads out of `folder`.
    fn new(text: &str, folder: &Path) -> Option<Self> {
        let mut parts = Vec::new();
        for part in Path::new(text).strip_prefix(folder).unwrap_or(Path::new(text)).components() {
            match part {
                Component::Normal(name) => parts.push(name.to_str()?),
                Component::ParentDir => drop(parts.pop()?),
                Component::CurDir => {}
                _ => return None,
            }
        }
        // An empty variable must not stand for the whole folder.
        if text.trim().is_empty() {
            return None;
        }
        let as_a_pattern = |&part: &&str| {
            let mut tidy: Vec<_> = part.replace("[^", "[!").chars().collect();
            tidy.dedup_by(|a, b| part != "**" && (*a, *b) == ('*', '*'));
            let tidy = String::from_iter(tidy);
            if Pattern::new(&tidy).is_ok() { tidy } else { Pattern::escape(part) }
        };
        Some(Self {
            pattern: Pattern::new(&parts.iter().map(as_a_pattern).collect::<Vec<_>>().join("/"))
                .ok()?,
            fixed: parts.iter().take_while(|part| !part.contains(['*', '?', '['])).collect(),
            depth: (!parts.contains(&"**")).then_some(parts.len()),
        })
    }

    fn matches(&self, path: &Path) -> bool {
        self.pattern.matches_with(&path.to_string_lossy(), OPTIONS)
    }

    /// Visits what matches, and all that is in a folder that does.
    fn walk(
        &self,
        folder: &Path,
        mut visit: impl FnMut(&Path, Metadata) -> Result<(), String>,
    ) -> Result<(), String> {
        let has_wildcards = self.depth != Some(self.fixed.iter().count());
        let walk = WalkDir::new(folder.join(&self.fixed)).follow_root_links(has_wildcards);
        let mut entries = walk.into_iter();
        while let Some(entry) = entries.next() {
            let Some((metadata, entry)) = entry.ok().and_then(|it| Some((it.metadata().ok()?, it)))
            else {
                continue;
            };
            let path = entry.path().strip_prefix(folder).unwrap_or(entry.path());
            let is_plain = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
            if path.as_os_str().is_empty() || (has_wildcards && entry.depth() == 0) {
                continue;
            } else if is_plain && path.ancestors().any(|it| self.matches(it)) {
                visit(path, metadata)?;
            } else if metadata.is_dir() && self.depth.is_some_and(|it| path.iter().count() >= it) {
                entries.skip_current_dir();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn found(paths: &[&str], exclude: &[&str], untracked: bool) -> (String, Vec<String>) {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a.pt", ".b.pt", "out/c.pt", "out/deep/d.log", "src/e.py", ".git/HEAD"] {
            std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(folder.path().join(name), "x").unwrap();
        }
        std::os::unix::fs::symlink("out", folder.path().join("link")).unwrap();
        let owned = |globs: &[&str]| {
            globs.iter().map(|it| it.replace("ROOT", folder.path().to_str().unwrap())).collect()
        };
        let archive = Archive {
            paths: owned(paths),
            exclude: owned(exclude),
            untracked,
            ..Archive::default()
        };
        let found = find(folder.path(), &archive, &["src/e.py".into()].into()).unwrap();
        let files = found.entries.iter().filter(|(_, it)| !it.is_dir());
        (
            files.map(|(path, _)| path.to_str().unwrap()).collect::<Vec<_>>().join(" "),
            found.warnings,
        )
    }

    #[test]
    fn globs_match_as_gitlab_s_do() {
        for (glob, expected) in [
            ("*.pt", ".b.pt a.pt"),
            ("**/*.pt", ".b.pt a.pt out/c.pt"),
            ("**.pt", ".b.pt a.pt"),
            ("./out/", "out/c.pt out/deep/d.log"),
            ("ROOT/src/../out/*", "out/c.pt out/deep/d.log"),
            ("{a.pt,src/{e,f}.py}", "a.pt src/e.py"),
            ("link", "link"),
            ("link/*.pt", "link/c.pt"),
        ] {
            assert_eq!(found(&[glob], &[], false), (expected.to_owned(), vec![]), "{glob}");
        }
    }

    #[test]
    fn untracked_takes_what_git_does_not_have_less_what_is_excluded() {
        assert_eq!(found(&[], &["**/*.log", ".*.pt"], true).0, "a.pt link out/c.pt");
    }

    #[test]
    fn a_path_that_is_empty_outside_or_unmatched_gets_a_warning() {
        let (files, warnings) = found(&["../x", "/etc/passwd", "", "none[", "a.pt"], &[], false);
        assert_eq!((files.as_str(), warnings.len()), ("a.pt", 4));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn braces_stand_for_each_of_their_choices_up_to_the_limit(
            groups in prop::collection::vec(prop::collection::vec("[ab/*é]{0,2}", 1..6), 0..7),
        ) {
            let glob: String = groups.iter().map(|it| format!("{{{}}}-", it.join(","))).collect();
            let all = groups.iter().fold(vec![String::new()], |heads, group| {
                let join = |head| group.iter().map(move |choice| format!("{head}{choice}-"));
                heads.iter().flat_map(join).collect()
            });
            let spelled = alternatives(&glob);
            prop_assert_eq!(spelled.len(), all.len().min(MAX_ALTERNATIVES));
            prop_assert!(BTreeSet::from_iter(spelled).is_subset(&BTreeSet::from_iter(all)));
        }

        #[test]
        fn no_glob_starts_its_walk_outside_the_folder(
            text in "(/|/top/)?((\\.\\.|\\.|a|top|\\*|\\*\\*|\\[)/{1,2}){0,6}",
        ) {
            if let Some(glob) = Glob::new(&text, Path::new("/top")) {
                prop_assert!(glob.fixed.components().all(|it| matches!(it, Component::Normal(_))));
            }
        }

        #[test]
        fn a_star_stays_in_one_folder_and_two_cross_any_number(
            parts in prop::collection::vec("\\.?[a-cé]{1,3}", 1..5),
        ) {
            let path = parts.join("/");
            let matches =
                |text: &str| Glob::new(text, Path::new("/top")).unwrap().matches(Path::new(&path));
            prop_assert!(matches(&path) && matches("./**/*"));
            for stars in 1..5 {
                prop_assert_eq!(matches(&"*/".repeat(stars)), stars == parts.len());
            }
        }
    }
}
