//! Packs an environment as OCI layers. The same files give the same bytes, and a large package is a
//! layer of its own, so a node that has it from another environment does not pull it again.

use std::cmp::Reverse;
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
    let groups = Mutex::new(split(environment)?.into_iter().enumerate());
    let (next, packed) = (|| lock(&groups).next(), Mutex::new(BTreeMap::new()));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, files)) = next() {
                    let path = folder.join(format!("layer-{index}"));
                    let layer = write(environment, &files, &path).map(|layer| (layer, path));
                    lock(&packed).insert(index, layer);
                }
            });
        }
    });
    std::mem::take(&mut *lock(&packed)).into_values().collect()
}

/// The files of each layer. A node unpacks again every layer above one that has changed, so the
/// largest are the lowest, and the list of versions is at the top.
fn split(environment: &Path) -> io::Result<Vec<Vec<PathBuf>>> {
    let mut packages = BTreeMap::<String, (u64, Vec<PathBuf>)>::new();
    for entry in WalkDir::new(environment).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let path = entry.path().strip_prefix(environment).map_err(io::Error::other)?;
        let (size, files) = packages.entry(package_of(path)).or_default();
        *size += entry.metadata()?.len();
        files.push(path.to_owned());
    }
    let top = packages.remove("").map(|(_, files)| files);
    let mut large: Vec<_> =
        packages.iter().map(|(name, it)| (Reverse(it.0), name.clone())).collect();
    large.retain(|&(Reverse(size), _)| size >= LARGE);
    large.sort();
    let large = large.iter().take(MOST_LARGE).filter_map(|(_, name)| packages.remove(name));
    let large: Vec<_> = large.map(|(_, files)| files).collect();
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for (name, (_, files)) in packages {
        buckets.entry(crc32c::crc32c(name.as_bytes()) % BUCKETS).or_default().extend(files);
    }
    Ok(large.into_iter().chain(buckets.into_values()).chain(top).collect())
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

    #[test]
    fn the_largest_packages_are_lowest_and_what_every_change_touches_is_at_the_top() {
        let environment = tempfile::tempdir().unwrap();
        let sizes = [("a.py", 1), ("b.so", LARGE), ("c.so", 2 * LARGE), ("../contents.json", 1)];
        let packages = environment.path().join("site-packages");
        fs::create_dir(&packages).unwrap();
        for (name, size) in sizes {
            File::create(packages.join(name)).unwrap().set_len(size).unwrap();
        }
        let layers = split(environment.path()).unwrap();
        let firsts: Vec<_> = layers.iter().filter_map(|it| it[0].file_name()).collect();
        assert_eq!(firsts, ["c.so", "b.so", "a.py", "contents.json"]);
    }
}
