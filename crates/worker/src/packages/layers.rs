//! Packs an environment as OCI layers. The same files give the same bytes, and a large package is a
//! layer of its own, so a node that has it from another environment does not pull it again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use ring::digest::{Context, SHA256};
use stoker_common::Digest;
use stoker_common::environment::Layer;
use stoker_common::protocol::PACKAGES_DIR;
use walkdir::WalkDir;

use crate::lock;

/// A package of this size is a layer of its own, if it is among the largest.
const LARGE: u64 = 32 << 20;
/// With the buckets and the image's own, this stays under the 127 layers that a runtime can mount.
const MOST_LARGE: usize = 40;
/// The other packages are spread over this many layers, by name.
const BUCKETS: u32 = 12;
/// zstd's default. A node unpacks it several times as fast as gzip, which is most of a pull.
const LEVEL: i32 = 3;

/// Writes each layer of `environment` to a file in `folder`.
pub(super) fn pack(environment: &Path, folder: &Path) -> io::Result<Vec<(Layer, PathBuf)>> {
    let (groups, packed) =
        (Mutex::new(split(environment)?.into_iter()), Mutex::new(BTreeMap::new()));
    let next = || lock(&groups).next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((name, files)) = next() {
                    let path = folder.join(format!("layer-{name}"));
                    let layer = write(environment, &files, &path).map(|layer| (layer, path));
                    lock(&packed).insert(name, layer);
                }
            });
        }
    });
    std::mem::take(&mut *lock(&packed)).into_values().collect()
}

/// The files of each layer, by a name for it.
fn split(environment: &Path) -> io::Result<BTreeMap<String, Vec<PathBuf>>> {
    let mut packages = BTreeMap::<String, (u64, Vec<PathBuf>)>::new();
    for entry in WalkDir::new(environment).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let path = entry.path().strip_prefix(environment).map_err(io::Error::other)?;
        let (size, files) = packages.entry(package_of(path)).or_default();
        *size += entry.metadata()?.len();
        files.push(path.to_owned());
    }
    let mut sizes: Vec<_> = packages.values().map(|&(size, _)| size).collect();
    sizes.sort_unstable();
    let large = sizes.iter().rev().nth(MOST_LARGE).map_or(LARGE, |size| LARGE.max(size + 1));
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for (name, (size, files)) in packages {
        let bucket = || format!("small-{}", crc32c::crc32c(name.as_bytes()) % BUCKETS);
        let layer = if size >= large || name.is_empty() { format!("own-{name}") } else { bucket() };
        layers.entry(layer).or_default().extend(files);
    }
    Ok(layers)
}

/// `torch` for `torch/` and for `torch-2.9.dist-info/`, and nothing outside `site-packages`.
fn package_of(path: &Path) -> String {
    let mut parts = path.iter().skip_while(|&part| part != "site-packages").skip(1);
    // CUDA's libraries are many packages in one folder.
    let name = parts.find(|&part| part != "nvidia").unwrap_or_default();
    name.to_string_lossy().split(['-', '.']).next().unwrap_or_default().to_lowercase()
}

fn write(environment: &Path, files: &[PathBuf], to: &Path) -> io::Result<Layer> {
    let file = Hashed::new(BufWriter::new(File::create(to)?));
    let mut tar = tar::Builder::new(Hashed::new(zstd::Encoder::new(file, LEVEL)?));
    tar.mode(tar::HeaderMode::Deterministic);
    tar.follow_symlinks(false);
    tar.sparse(false);
    for name in files {
        tar.append_path_with_name(environment.join(name), Path::new(PACKAGES_DIR).join(name))?;
    }
    let (encoder, diff_id) = tar.into_inner()?.finish();
    let (file, digest) = encoder.finish()?.finish();
    Ok(Layer { digest, diff_id, bytes: file.into_inner()?.metadata()?.len() })
}

struct Hashed<W>(W, Context);

impl<W> Hashed<W> {
    fn new(writer: W) -> Self {
        Self(writer, Context::new(&SHA256))
    }

    fn finish(self) -> (W, Digest) {
        (self.0, Digest::of(self.1.finish().as_ref()))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;

    use super::*;

    fn digests(files: &[(&str, &str)]) -> BTreeSet<Digest> {
        let [environment, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let packages = environment.path().join("lib/python3.12/site-packages");
        for (name, text) in files {
            fs::create_dir_all(packages.join(name).parent().unwrap()).unwrap();
            fs::write(packages.join(name), text).unwrap();
        }
        let layers = pack(environment.path(), folder.path()).unwrap();
        layers.into_iter().map(|(layer, _)| layer.digest).collect()
    }

    #[test]
    fn a_new_version_of_one_package_changes_one_layer() {
        let others = [("numpy/a.py", "1"), ("numpy-2.dist-info/M", "2"), ("yaml/b.py", "3")];
        let old =
            digests(&[&others[..], &[("tqdm/c.py", "4"), ("tqdm-4.dist-info/M", "")]].concat());
        let new =
            digests(&[&[("tqdm-5.dist-info/M", ""), ("tqdm/c.py", "5")], &others[..]].concat());
        assert_eq!((old.len(), new.difference(&old).count()), (4, 1));
    }
}
