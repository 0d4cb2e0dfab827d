//! The data folder: its lock, its layout, and the secrets kept in it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use secrecy::SecretString;
use stoker_common::config::SecretSource;
use stoker_common::{PoolName, Timestamp};

use super::Store;
use crate::util::secrets::{random, reveal};
use crate::util::{Error, create_private};

/// The file in the data folder that holds the admin token.
pub const TOKEN_FILE: &str = "token";
/// The file in the data folder that says where the dispatcher last listened.
pub const URL_FILE: &str = "url";
/// The file in the data folder with the authority that signed the dispatcher's certificate.
pub const CA_FILE: &str = "ca.pem";
const DAMAGED: &str = "damaged-store";
const KEY_FILE: &str = "encryption-key";
/// A dispatcher that was just killed may hold its lock for a moment more.
const LOCK_TRIES: u32 = 20;

/// A data folder that no other dispatcher can use while this exists.
pub(crate) struct DataDir {
    pub(crate) root: PathBuf,
    pub(crate) checkpoints: PathBuf,
    /// Local jobs' Python environments.
    pub(crate) packages: PathBuf,
    _lock: File,
}

impl DataDir {
    pub(crate) async fn open(root: &Path) -> Result<Self, Error> {
        let unusable =
            || Error::when::<io::Error>(format!("cannot use the data folder {}", root.display()));
        create_private(root).map_err(unusable())?;
        let lock = File::create(root.join("lock")).map_err(unusable())?;
        for _ in 0..LOCK_TRIES {
            match lock.try_lock() {
                Ok(()) => {
                    let root = root.canonicalize().map_err(unusable())?;
                    let [checkpoints, packages] =
                        ["checkpoints", "packages"].map(|it| root.join(it));
                    let folder = Self { checkpoints, packages, root, _lock: lock };
                    for part in [folder.store(), folder.attempts()] {
                        create_private(&part).map_err(unusable())?;
                    }
                    return Ok(folder);
                }
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                Err(TryLockError::Error(error)) => return Err(unusable()(error)),
            }
        }
        Err(Error::Failed(format!(
            "another dispatcher is using {}; stop it, or choose another folder with --data-dir",
            root.display()
        )))
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.root.join("store")
    }

    /// With failover a damaged store is put aside, to be rebuilt. Without, it is the only copy.
    pub(crate) fn open_store(&self, has_a_stream: bool) -> Result<Store, Error> {
        use super::Error::{Corrupt, Damaged};
        let path = self.store();
        let why = match Store::open(&path) {
            Err(Corrupt(why)) => why,
            Err(Damaged(_)) => "part of a record is missing",
            opened => return Ok(opened?),
        };
        let shown = path.display();
        if !has_a_stream {
            return Err(Error::Failed(format!(
                "the store in {shown} is damaged: {why}. It has been left as it is; move it away, \
                 and put a backup in its place with `stoker restore`"
            )));
        }
        let aside = self.set_aside(DAMAGED);
        let moved = fs::rename(&path, &aside).and_then(|()| create_private(&path));
        moved.map_err(Error::when(format!("cannot move the damaged store in {shown} away")))?;
        tracing::error!(
            "the store is damaged: {why}; rebuilding it from the stream, and keeping it as {}",
            aside.display()
        );
        Ok(Store::open(&path)?)
    }

    /// A new place for something that is kept only for the operator to look at.
    pub(crate) fn set_aside(&self, what: &str) -> PathBuf {
        self.root.join(format!("{}.{what}", Timestamp::from(SystemTime::now()).millis()))
    }

    pub(crate) fn has_a_damaged_store(&self) -> bool {
        let mut entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        entries.any(|entry| entry.path().extension().is_some_and(|it| it == DAMAGED))
    }

    pub(crate) fn objects(&self) -> PathBuf {
        self.root.join("objects")
    }

    pub(crate) fn attempts(&self) -> PathBuf {
        self.root.join("attempts")
    }

    pub(crate) fn caches(&self) -> PathBuf {
        self.root.join("caches")
    }

    pub(crate) fn checkouts(&self) -> PathBuf {
        self.root.join("checkouts")
    }

    pub(crate) fn revocations(&self) -> PathBuf {
        self.root.join("revoked-tokens")
    }

    pub(crate) fn provider_lock(&self, pool: &PoolName) -> PathBuf {
        self.root.join(format!("provider-{pool}.lock"))
    }

    pub(crate) fn admin_token(&self) -> Result<SecretString, Error> {
        self.secret(TOKEN_FILE, true)
    }

    /// A key is only ever made for a new store: for any other, a missing key is a mistake.
    pub(crate) fn encryption_key(
        &self,
        configured: Option<&SecretSource>,
        store_is_new: bool,
    ) -> Result<SecretString, Error> {
        match configured {
            Some(source) => Ok(reveal("encryption_key", source)?),
            None => self.secret(KEY_FILE, store_is_new),
        }
    }

    pub(crate) fn write_address(&self, url: &str, ca: Option<&str>) -> Result<(), Error> {
        let before = fs::read_to_string(self.root.join(URL_FILE)).unwrap_or_default();
        let has_workers =
            fs::read_dir(self.attempts()).is_ok_and(|mut folders| folders.next().is_some());
        if has_workers && !before.is_empty() && before.trim() != url {
            tracing::warn!(
                "running jobs still call {}; listen there, or they are run again after their lease",
                before.trim()
            );
        }
        match ca {
            Some(ca) => self.write(CA_FILE, ca)?,
            None => drop(fs::remove_file(self.root.join(CA_FILE))),
        }
        self.write(URL_FILE, url)
    }

    fn secret(&self, name: &str, create: bool) -> Result<SecretString, Error> {
        let path = self.root.join(name);
        if create && !path.exists() {
            self.write(name, &hex::encode(random::<32>()))?;
        }
        let text = fs::read_to_string(&path)
            .map_err(Error::when(format!("cannot read {}", path.display())))?;
        match text.trim() {
            "" => Err(Error::Failed(format!("{} is empty; restore it", path.display()))),
            secret => Ok(secret.into()),
        }
    }

    /// Replaces a file whole and durably, for its owner's eyes only.
    fn write(&self, name: &str, line: &str) -> Result<(), Error> {
        let (draft, path) = (self.root.join(format!("{name}.new")), self.root.join(name));
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            writeln!(file, "{line}")?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.root)?.sync_all()
        };
        write().map_err(Error::when(format!("cannot write {}", path.display())))
    }
}
