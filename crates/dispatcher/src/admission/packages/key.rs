//! Hashes all that an environment is made from: its manifest, with what that includes or installs
//! from the workdir, and the variables that steer the build. Comments, encodings, passwords and the
//! rest of the workdir are left out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;
use ring::digest::{Context, SHA256};
use stoker_common::document::{self, Invalid, ensure};
use stoker_common::{Digest, EnvName, Manifest, printable, substitute};

use super::archive::{Archive, inside};

const FIELD: &str = "packages";
/// The most that the files which are read as text may come to.
const MAX_TEXT: u64 = 32 << 20;
/// How the names of the variables that a build is given begin.
const BUILD_VARIABLES: &str = "UV_ PIP_ CMAKE_ CUDA_HOME TORCH_CUDA_ARCH_LIST FORCE_CUDA MAX_JOBS \
    CFLAGS CXXFLAGS LDFLAGS PATH NETRC SSL_CERT_ GIT_CONFIG_ GIT_SSH HTTP_PROXY HTTPS_PROXY NO_PROXY";
/// The keys of a TOML file that may name files to install from.
const PATH_KEYS: [&str; 6] = ["path", "directory", "file", "find-links", "url", "registry"];

static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(^|\s)#.*"));
static LOGIN: LazyLock<Regex> = LazyLock::new(|| pattern(r"://[^/\s]*@"));
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{(\w+)\}"));
/// A line's option if it has one, and then its path or name, without extras, markers or hashes.
static LINE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^(--[\w-]+|-\w)?[\s=]*(?:[\w.\[\], -]+@\s*)?["']?(?:file:(?://)?)?(.*?)["']?\s*(?:[;#\[].*|\s--.*)?$"#,
    )
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

pub(super) struct Key<'a> {
    hash: Context,
    archive: Option<&'a Archive>,
    env: &'a BTreeMap<EnvName, String>,
    /// Whether a file outside the workdir is in an image, which the key covers.
    has_image: bool,
    /// The variables that requirements name.
    named: BTreeSet<String>,
    /// The files and folders whose every byte counts.
    installed: BTreeSet<PathBuf>,
    /// Whether a project in the workdir is installed, or has its dependencies installed.
    has_projects: bool,
    text_left: u64,
}

/// Whether a build is given this variable, when its requirements name those in `named`.
pub(super) fn is_for_builds(name: &str, named: &BTreeSet<String>) -> bool {
    let upper = name.to_uppercase();
    let is_known = BUILD_VARIABLES.split_whitespace().any(|start| upper.starts_with(start));
    named.contains(name) || (is_known && !name.ends_with("_CACHE_DIR"))
}

impl<'a> Key<'a> {
    pub(super) fn new(
        archive: Option<&'a Archive>,
        env: &'a BTreeMap<EnvName, String>,
        has_image: bool,
    ) -> Self {
        let (named, installed, hash) = (BTreeSet::new(), BTreeSet::new(), Context::new(&SHA256));
        Self {
            hash,
            archive,
            env,
            has_image,
            named,
            installed,
            has_projects: false,
            text_left: MAX_TEXT,
        }
    }

    pub(super) fn add(&mut self, part: impl AsRef<[u8]>) {
        self.hash.update(&(part.as_ref().len() as u64).to_be_bytes());
        self.hash.update(part.as_ref());
    }

    /// Gives the key, and the variables that requirements name.
    pub(super) fn finish(
        mut self,
        manifest: &Manifest,
        secrets: &[EnvName],
    ) -> Result<(Digest, BTreeSet<String>), Invalid> {
        match manifest {
            Manifest::Requirements(text) => self.requirements(text)?,
            Manifest::Project(folder) => {
                self.required(&Path::new(folder).join("pyproject.toml"))?;
                self.add(format!("project {folder}"));
                self.installed.insert(Path::new(folder).join(".python-version"));
                self.has_projects = true;
            }
            Manifest::Pylock(path) => {
                let text = self.required(path.as_ref())?;
                self.toml(path.as_ref(), &text);
                // It may install a project as editable.
                self.has_projects |= text.contains("editable");
            }
        }
        self.settings()?;
        self.projects()?;
        self.files().map_err(unreadable)?;
        let is_a_login =
            |name: &str| ["PASSWORD", "USERNAME", "TOKEN"].iter().any(|it| name.ends_with(it));
        let secrets = secrets.iter().map(|name| (name, ""));
        for (name, value) in self.env.iter().map(|(name, it)| (name, it.as_str())).chain(secrets) {
            if is_for_builds(name.as_str(), &self.named) && !is_a_login(name.as_str()) {
                self.add(format!("{name}={}", LOGIN.replace_all(value, "://")));
            }
        }
        Ok((Digest::of(self.hash.finish().as_ref()), self.named))
    }

    fn requirements(&mut self, first: &str) -> Result<(), Invalid> {
        let (mut files, mut seen) =
            (VecDeque::from([(PathBuf::new(), first.to_owned())]), BTreeSet::new());
        while let Some((folder, text)) = files.pop_front() {
            self.add("requirements");
            let lines: Vec<_> = text.lines().map(|line| COMMENT.replace(line, "")).collect();
            for line in lines.join("\n").replace("\\\n", " ").lines().map(str::trim) {
                if line.is_empty() {
                    continue;
                }
                self.add(LOGIN.replace_all(line, "://").as_ref());
                self.named.extend(VARIABLE.captures_iter(line).map(|it| it[1].to_owned()));
                let line = substitute(&line.replace("/${PROJECT_ROOT}", "."), |name| {
                    self.env.get(&name.parse().ok()?).cloned()
                });
                let Some(parts) = LINE.captures(&line).filter(|it| !it[2].contains("://")) else {
                    continue;
                };
                let (option, value) = (parts.get(1).map_or("", |it| it.as_str()), &parts[2]);
                let is_a_path = value.starts_with('.')
                    || value.contains('/')
                    || [".whl", ".tar.gz", ".zip"].iter().any(|end| value.ends_with(end));
                match option {
                    _ if self.has_image && value.starts_with('/') => {}
                    "-r" | "-c" | "--requirement" | "--constraint" => {
                        let path = self.within(&folder.join(value))?;
                        if seen.insert(path.clone()) {
                            files.push_back((path.with_file_name(""), self.required(&path)?));
                        }
                    }
                    "-e" | "--editable" => {
                        self.within(value.as_ref())?;
                        self.has_projects = true;
                    }
                    "" if is_a_path => {
                        self.installed.insert(self.within(value.as_ref())?);
                        self.has_projects |= !value.ends_with(".whl");
                    }
                    "-f" | "-i" | "--find-links" | "--index-url" | "--extra-index-url" => {
                        self.installed.extend([folder.join(value), value.into()]);
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// uv's own settings, which it reads whatever it installs.
    fn settings(&mut self) -> Result<(), Invalid> {
        self.installed.insert(".python-version".into());
        if let Some(text) = self.text("uv.toml".as_ref())? {
            self.toml("uv.toml".as_ref(), &text);
        }
        let project = self.text("pyproject.toml".as_ref())?.unwrap_or_default();
        let project = toml::from_str::<serde_json::Value>(&project).unwrap_or_default();
        self.add(project["tool"]["uv"].to_string());
        self.paths_in("".as_ref(), "", &project["tool"]["uv"]);
        Ok(())
    }

    /// Every project counts, because one may be in another's workspace or among its sources.
    fn projects(&mut self) -> Result<(), Invalid> {
        let all = self
            .archive
            .filter(|_| self.has_projects)
            .into_iter()
            .flat_map(|it| it.under("".as_ref()));
        for (path, _) in all {
            let (name, whole) = (path.file_name().unwrap_or_default(), path.to_string_lossy());
            if name == "pyproject.toml" || name == "uv.lock" {
                let text = self.text(path)?.unwrap_or_default();
                self.toml(path, &text);
            } else if name == "setup.py" || name == "setup.cfg"
                // A `setup.py` commonly reads these.
                || (whole.contains("requirements") && whole.ends_with(".txt"))
            {
                self.installed.insert(path.clone());
            }
        }
        Ok(())
    }

    /// One that is not TOML is left for uv to refuse.
    fn toml(&mut self, path: &Path, text: &str) {
        self.add(path.as_os_str().as_encoded_bytes());
        match toml::from_str::<serde_json::Value>(text) {
            Ok(value) => {
                self.add(LOGIN.replace_all(&value.to_string(), "://").as_ref());
                self.paths_in(&path.with_file_name(""), "", &value);
            }
            Err(_) => self.add(text),
        }
    }

    fn paths_in(&mut self, folder: &Path, key: &str, value: &serde_json::Value) {
        use serde_json::Value::{Array, Object, String};
        match value {
            Object(fields) if value["editable"] != true => {
                fields.iter().for_each(|(key, it)| self.paths_in(folder, key, it));
            }
            Array(items) => items.iter().for_each(|it| self.paths_in(folder, key, it)),
            String(path) if PATH_KEYS.contains(&key) => {
                _ = self.installed.insert(folder.join(path))
            }
            String(dependency) if dependency.contains('@') => {
                let line = dependency.replace("/${PROJECT_ROOT}", ".").replace("{root:uri}", ".");
                let parts = LINE.captures(&line).filter(|it| it[2].starts_with('.'));
                self.installed.extend(parts.map(|it| folder.join(&it[2])));
            }
            _ => {}
        }
    }

    fn files(&mut self) -> io::Result<()> {
        let Some(archive) = self.archive else { return Ok(()) };
        let (mut roots, mut files) = (std::mem::take(&mut self.installed), BTreeSet::new());
        while let Some(root) = roots.pop_first() {
            for (path, is_a_link) in archive.under(&root) {
                roots.extend((files.insert(path) && is_a_link).then(|| path.clone()));
            }
        }
        let mut buffer = vec![0; 64 << 10];
        for path in files {
            let Some(mut file) = archive.open(path)? else { continue };
            let mut hash = Context::new(&SHA256);
            while let count @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..count]);
            }
            self.add(path.as_os_str().as_encoded_bytes());
            self.add(hash.finish());
        }
        Ok(())
    }

    fn within(&self, path: &Path) -> Result<PathBuf, Invalid> {
        let name = shown(path);
        let fix = format!("names {name}, and the job has no `workdir`; add `workdir: .`");
        ensure(self.archive.is_some(), FIELD, fix)?;
        let fix = format!("names {name}, which is outside the workdir; move it there");
        inside(path).ok_or_else(|| Invalid::new(FIELD, fix))
    }

    fn required(&mut self, path: &Path) -> Result<String, Invalid> {
        let path = self.within(path)?;
        let fix = "give its path from the workdir, and see that git does not ignore it";
        let missing = format!("the workdir has no {}; {fix}", shown(&path));
        self.text(&path)?.ok_or_else(|| Invalid::new(FIELD, missing))
    }

    fn text(&mut self, path: &Path) -> Result<Option<String>, Invalid> {
        let file = self.archive.map(|it| it.open(path)).transpose().map_err(unreadable)?;
        let (Some(file), mut bytes) = (file.flatten(), Vec::new()) else { return Ok(None) };
        self.text_left -=
            file.take(self.text_left).read_to_end(&mut bytes).map_err(unreadable)? as u64;
        let too_large =
            format!("its files come to over {} MiB with {}", MAX_TEXT >> 20, shown(path));
        ensure(self.text_left > 0, FIELD, too_large)?;
        let located = |it: Invalid| {
            Invalid::new(
                FIELD,
                format!("{}, line {}: {}", shown(path), it.line.unwrap_or(1), it.message),
            )
        };
        document::decode(&bytes).map(Some).map_err(located)
    }
}

fn shown(path: &Path) -> String {
    format!("`{}`", printable(&path.to_string_lossy(), 200))
}

pub(super) fn unreadable(error: io::Error) -> Invalid {
    Invalid::new("workdir", format!("cannot be read for `packages`: {error}"))
}

#[cfg(test)]
mod tests {
    use stoker_common::Packages;

    use super::*;

    /// A file whose text starts with `->` is a link.
    fn key(
        packages: &str,
        files: &[(&str, &[u8])],
        env: &[(&str, &str)],
    ) -> Result<Digest, String> {
        let mut tar = tar::Builder::new(Vec::new());
        for (name, bytes) in files {
            let mut header = tar::Header::new_gnu();
            if let Some(target) = bytes.strip_prefix(b"->") {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_size(0);
                tar.append_link(&mut header, name, str::from_utf8(target).unwrap()).unwrap();
            } else {
                header.set_size(bytes.len() as u64);
                tar.append_data(&mut header, name, *bytes).unwrap();
            }
        }
        let spool = tempfile::tempfile().unwrap();
        let archive = Archive::read(&tar.into_inner().unwrap()[..], spool, 1 << 20).unwrap();
        let env = env.iter().map(|(name, it)| (name.parse().unwrap(), it.to_string())).collect();
        let manifest = Packages(vec![packages.into()]).manifest().unwrap();
        let key = Key::new(Some(&archive), &env, false).finish(&manifest, &[]);
        key.map(|it| it.0).map_err(|it| it.message)
    }

    /// Of `files`, those whose text makes a difference.
    fn what_counts<'a>(packages: &str, files: &[(&'a str, &str)]) -> Vec<&'a str> {
        let with_a_change_to = |changed: &str| {
            let more = |name| if name == changed { "\nx = 1" } else { "" };
            let texts: Vec<_> =
                files.iter().map(|&(name, it)| (name, it.to_owned() + more(name))).collect();
            key(packages, &Vec::from_iter(texts.iter().map(|it| (it.0, it.1.as_bytes()))), &[])
                .unwrap()
        };
        let names = files.iter().filter(|it| !it.1.starts_with("->")).map(|it| it.0);
        names.filter(|name| with_a_change_to(name) != with_a_change_to("")).collect()
    }

    #[test]
    fn all_that_requirements_include_or_install_counts_and_nothing_else() {
        let first = "-r deps/base.txt\n--constraint=pins.txt # ok\n./lib[gpu] ; os_name == 'posix'\n\
                     x @ file:wheels/x-1.whl \\\n --hash=sha256:00\n-e .\ngit+https://h/train.py";
        let counted = [
            ("requirements.txt", first),
            ("real/base.txt", "-r ../requirements.txt\n-rmore\n-f found"),
            ("real/more", "numpy"),
            ("real/found/y-1.whl", ""),
            ("pins.txt", "numpy<2"),
            ("lib/a.py", ""),
            ("linked/b.py", ""),
            ("wheels/x-1.whl", ""),
            ("setup.py", ""),
            ("uv.toml", ""),
        ];
        let links = [("deps", "->real"), ("lib/b", "->../linked")];
        let others =
            [("train.py", ""), ("wheels/z-1.whl", ""), ("lib/.git/HEAD", ""), ("data.txt", "")];
        let files = [&counted[..], &links, &others].concat();
        assert_eq!(what_counts("requirements.txt", &files), counted.map(|it| it.0));
    }

    #[test]
    fn a_project_s_sources_count_unless_they_are_editable() {
        let project = "tool.uv.sources = {a = {path = '../a'}, b = {path = '../b', editable = true}}\n\
             project.dependencies = ['c @ file:///${PROJECT_ROOT}/c']";
        let counted = [
            ("p/pyproject.toml", project),
            ("p/uv.lock", ""),
            ("a/a.py", ""),
            ("p/c/c.py", ""),
            ("b/pyproject.toml", ""),
        ];
        let files = [&counted[..], &[("p/train.py", ""), ("b/b.py", "")]].concat();
        assert_eq!(what_counts("p/pyproject.toml", &files), counted.map(|it| it.0));
    }

    #[test]
    fn a_file_has_one_key_however_it_was_saved() {
        let of = |bytes: &[u8]| key("r.txt", &[("r.txt", bytes)], &[]).unwrap();
        let text = "\u{feff}\r\n# in C:\\pins\\\r\nnumpy==2.1  # why\r\n  tqdm";
        let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(
            [of(text.as_bytes()), of(&wide)],
            [of(b"numpy==2.1\ntqdm\n"), of(b"numpy==2.1\ntqdm")]
        );
        assert_ne!(of(text.as_bytes()), of(b"numpy==2.2\ntqdm\n"));
    }

    #[test]
    fn index_settings_and_named_variables_count_and_logins_do_not() {
        let of = |env: &[_]| key("torch==${TORCH}", &[], env).unwrap();
        let index = of(&[("UV_INDEX_URL", "https://u:one@h/simple")]);
        let same = [
            ("UV_INDEX_URL", "https://u:two@h/simple"),
            ("UV_INDEX_A_PASSWORD", "x"),
            ("SEED", "1"),
        ];
        assert_eq!(index, of(&same));
        assert_ne!(index, of(&[("UV_INDEX_URL", "https://u:one@other/simple")]));
        assert_ne!(of(&[("TORCH", "2.8")]), of(&[("TORCH", "2.9")]));
    }

    #[test]
    fn a_file_that_is_missing_outside_or_unreadable_is_named() {
        let files =
            [("a.txt", &b"-r b.txt"[..]), ("l.txt", b"->/etc/passwd"), ("x.txt", b"a\n\xe9")];
        let why = |packages| key(packages, &files, &[]).unwrap_err();
        assert!(why("a.txt").starts_with("the workdir has no `b.txt`"));
        assert!(why("l.txt").starts_with("the workdir has no `l.txt`"));
        assert!(why("-e ../lib").starts_with("names `../lib`, which is outside the workdir"));
        assert!(why("x.txt").starts_with("`x.txt`, line 2: this is not UTF-8"));
    }
}
