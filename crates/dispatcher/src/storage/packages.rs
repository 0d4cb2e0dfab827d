//! The Python environments that have been built.
//!
//! Each build has a record, which is written last. Of the builds with one key the newest is used,
//! and the older ones stay for the jobs that have them until their retention has passed.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStoreExt};
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::{ExecutorKind, Pool};
use stoker_common::environment::Built;
use stoker_common::{Digest, Duration, JobId, Timestamp};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use walkdir::WalkDir;

use super::files::found;
use super::{Objects, refusal};

const RECORDS: &str = "packages/v1";
const LAYERS: &str = "layers/v1";
/// How exact `used_at` is.
const USE_INTERVAL: Duration = Duration::minutes(1);
/// Files that no record names may be those of a build that is under way, for this long.
const LONGEST_BUILD: Duration = Duration::minutes(2 * 24 * 60);

/// A scope's builds share the layers that are the same.
pub(crate) fn layer_path(scope: &str, digest: &Digest) -> Path {
    format!("{LAYERS}/{scope}/{}", digest.hex()).into()
}

/// Where a local environment's files are, in the folder of its catalog.
pub(crate) fn environment_folder(catalog: &std::path::Path, builder: JobId) -> PathBuf {
    catalog.join("environments").join(builder.to_string())
}

fn record_path(key: &Digest, builder: JobId) -> Path {
    format!("{RECORDS}/{}/{builder}", key.hex()).into()
}

pub(crate) struct Catalogs {
    pub(crate) local: Catalog,
    pub(crate) remote: Catalog,
}

impl Catalogs {
    pub(crate) fn new(objects: Objects, local: &std::path::Path) -> Result<Self, Refusal> {
        let remote = Catalog { objects, folder: None, turn: Mutex::default() };
        Ok(Self { local: Catalog::local(local)?, remote })
    }

    pub(crate) fn of(&self, pool: &Pool) -> &Catalog {
        if pool.executor == ExecutorKind::Local { &self.local } else { &self.remote }
    }

    pub(crate) fn both(&self) -> [&Catalog; 2] {
        [&self.local, &self.remote]
    }
}

/// Either the environments on this machine, or those that storage has as layers.
pub struct Catalog {
    objects: Objects,
    pub(crate) folder: Option<PathBuf>,
    /// So that none is removed just as a job is given it.
    turn: Mutex<()>,
}

impl Catalog {
    /// Those in a folder, which need not exist yet.
    pub fn local(folder: &std::path::Path) -> Result<Self, Refusal> {
        let unusable = |why| RefusalCode::Storage.because(format!("{}: {why}", folder.display()));
        let folder = std::path::absolute(folder).map_err(|it| unusable(it.to_string()))?;
        let prefix = Path::from_absolute_path(&folder).map_err(|it| unusable(it.to_string()))?;
        let objects = Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix));
        Ok(Self { objects, folder: Some(folder), turn: Mutex::default() })
    }

    /// The newest build with this key, which now counts as used.
    pub(crate) async fn take(&self, key: &Digest) -> Result<Option<Built>, Refusal> {
        let (_turn, now) = (self.turn.lock().await, Timestamp::from(SystemTime::now()));
        let builds = self.under(&format!("{RECORDS}/{}", key.hex())).await?;
        let Some(built) = builds.into_iter().max_by_key(|it| it.built_at) else { return Ok(None) };
        if let Some(root) = &self.folder {
            let (folder, since) = (environment_folder(root, built.builder), built.built_at);
            if !spawn_blocking(move || is_intact(&folder, since)).await.unwrap_or(false) {
                return Ok(None);
            }
        }
        if now.since(built.used_at) >= USE_INTERVAL {
            self.put(&Built { used_at: now, ..built.clone() }).await?;
        }
        Ok(Some(built))
    }

    pub(crate) async fn get(&self, key: &Digest, builder: JobId) -> Result<Option<Built>, Refusal> {
        self.read(&record_path(key, builder)).await
    }

    pub(crate) async fn put(&self, built: &Built) -> Result<(), Refusal> {
        let json = serde_json::to_vec(built).unwrap_or_default();
        let path = record_path(&built.key, built.builder);
        self.objects.put(&path, json.into()).await.map(drop).map_err(refusal)
    }

    /// Every build.
    pub async fn list(&self) -> Result<Vec<Built>, Refusal> {
        self.under(RECORDS).await
    }

    /// A build, and the earlier ones with its key.
    pub async fn builds_up_to(&self, builder: JobId) -> Result<Vec<Built>, Refusal> {
        let mut builds = self.list().await?;
        let last = builds.iter().find(|it| it.builder == builder).cloned();
        builds.retain(|it| {
            last.as_ref().is_some_and(|last| it.key == last.key && it.built_at <= last.built_at)
        });
        Ok(builds)
    }

    /// Layers go later, once no other build has them.
    pub async fn remove(&self, built: &Built) -> Result<(), Refusal> {
        found(self.objects.delete(&record_path(&built.key, built.builder)).await)?;
        if let Some(root) = &self.folder {
            remove_folder(environment_folder(root, built.builder)).await;
        }
        Ok(())
    }

    /// Removes what is past `retention`, and what failed builds have left, unless it is `in_use`.
    pub(crate) async fn prune(
        &self,
        retention: Option<Duration>,
        in_use: &BTreeSet<JobId>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let (mut builders, mut layers) = (in_use.clone(), BTreeSet::new());
        let turn = self.turn.lock().await;
        for built in self.list().await? {
            let is_old = retention.is_some_and(|time| built.used_at + time <= now);
            if is_old && !in_use.contains(&built.builder) {
                self.remove(&built).await?;
            } else {
                builders.insert(built.builder);
                layers.extend(
                    built.contents.layers.iter().map(|it| layer_path(&built.scope, &it.digest)),
                );
            }
        }
        drop(turn);
        let is_left = |written: SystemTime| Timestamp::from(written) + LONGEST_BUILD <= now;
        for ObjectMeta { location, last_modified, .. } in self.objects_under(LAYERS).await? {
            if !layers.contains(&location) && is_left(last_modified.into()) {
                self.objects.delete(&location).await.map_err(refusal)?;
            }
        }
        let folders = self.folder.iter().flat_map(|root| root.join("environments").read_dir());
        for folder in folders.flatten().flatten().collect::<Vec<_>>() {
            let builder = folder.file_name().to_str().and_then(|name| name.parse().ok());
            let written = folder.metadata().and_then(|it| it.modified());
            if builder.is_some_and(|id| !builders.contains(&id)) && written.is_ok_and(is_left) {
                remove_folder(folder.path()).await;
            }
        }
        Ok(())
    }

    async fn objects_under(&self, folder: &str) -> Result<Vec<ObjectMeta>, Refusal> {
        self.objects.list(Some(&folder.into())).try_collect().await.map_err(refusal)
    }

    async fn under(&self, folder: &str) -> Result<Vec<Built>, Refusal> {
        let mut builds = Vec::new();
        for object in self.objects_under(folder).await? {
            builds.extend(self.read(&object.location).await?);
        }
        Ok(builds)
    }

    /// A record that is damaged counts as none, so the environment is built again.
    async fn read(&self, path: &Path) -> Result<Option<Built>, Refusal> {
        let json = found(async { self.objects.get(path).await?.bytes().await }.await)?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()))
    }
}

/// Whether a local environment is as it was built. It is read-only, but that does not stop root.
fn is_intact(folder: &std::path::Path, built_at: Timestamp) -> bool {
    let is_unchanged = |entry: walkdir::Result<walkdir::DirEntry>| {
        let changed_at = |it: std::fs::Metadata| it.ctime() * 1000 + it.ctime_nsec() / 1_000_000;
        entry
            .and_then(|it| it.metadata())
            .is_ok_and(|it| changed_at(it) <= built_at.millis() as i64)
    };
    // Python and Numba add to these as they run.
    let is_source = |entry: &walkdir::DirEntry| entry.file_name() != "__pycache__";
    let mut entries = WalkDir::new(folder).into_iter().filter_entry(is_source);
    folder.join("bin/python").exists()
        && (!rustix::process::geteuid().is_root() || entries.all(is_unchanged))
}

async fn remove_folder(folder: PathBuf) {
    let remove = move || stoker_worker::remove_environment(&folder);
    if let Ok(Err(error)) = spawn_blocking(remove).await {
        tracing::warn!("cannot remove an environment's files: {error}");
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;
    use stoker_common::environment::{Contents, Layer};

    use super::*;

    #[tokio::test]
    async fn what_is_old_and_unused_goes_and_a_layer_only_with_its_last_build() {
        let objects = Arc::new(InMemory::new());
        let catalog = Catalogs::new(objects.clone(), "/nowhere".as_ref()).unwrap().remote;
        let (start, days) =
            (Timestamp::from(SystemTime::now()), |n: u64| Duration::minutes(n * 24 * 60));
        let digest = |n: u8| Digest::of(&[n; 32]);
        for (n, used, layers) in [(1, 0, [10, 11]), (2, 0, [11, 12]), (3, 20, [11, 13])] {
            for layer in layers {
                objects.put(&layer_path("p", &digest(layer)), "".into()).await.unwrap();
            }
            let layers =
                layers.map(|it| Layer { digest: digest(it), diff_id: digest(it), bytes: 0 });
            let built = Built {
                key: digest(n),
                builder: JobId::from_bits(n.into()),
                project: Default::default(),
                scope: "p".into(),
                built_at: start,
                used_at: start + days(used),
                contents: Contents { layers: layers.into(), ..Contents::default() },
                image: None,
                warning: None,
            };
            catalog.put(&built).await.unwrap();
        }
        let in_use = [JobId::from_bits(2)].into();
        catalog.prune(Some(days(30)), &in_use, start + days(31)).await.unwrap();

        let keys = catalog.list().await.unwrap().into_iter().map(|it| it.key);
        assert_eq!(Vec::from_iter(keys), [digest(2), digest(3)]);
        let layers = catalog.objects_under(LAYERS).await.unwrap().into_iter().map(|it| it.location);
        assert_eq!(Vec::from_iter(layers), [11, 12, 13].map(|it| layer_path("p", &digest(it))));
    }
}
