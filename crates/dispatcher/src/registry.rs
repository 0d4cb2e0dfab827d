//! Looks tags up, so that a job and a warm node mean one exact image.
//!
//! Only a registry's clear word that an image is not there refuses anything. If it cannot be asked,
//! the digest that the tag last had stands in, and failing that the tag itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use secrecy::ExposeSecret;
use stoker_common::JobSpec;
use stoker_common::config::Config;
use stoker_common::document::Invalid;
use stoker_planner::Input;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::engine::Handle;
use crate::store::Store;
use crate::vault::reveal;
use crate::words::root_cause;

/// A submission waits for this at most.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a registry that did not answer is left alone, so that a queue does not wait on it.
const REST: Duration = Duration::from_secs(30);

/// An image's digest where that is known, or why the image cannot be run.
pub(crate) type Pin = Result<Option<String>, Invalid>;
/// The last lookup of an image, with when it began.
type Slot = Arc<tokio::sync::Mutex<Option<(Instant, Pin)>>>;

pub(crate) struct Registries {
    config: Arc<Config>,
    store: Arc<Store>,
    /// Made on first use, because it loads the system's certificates.
    client: tokio::sync::OnceCell<Client>,
    logins: BTreeMap<String, RegistryAuth>,
    slots: Mutex<HashMap<String, Slot>>,
    /// When each registry that is being left alone last failed.
    resting: Mutex<HashMap<String, Instant>>,
}

enum Miss {
    Absent,
    Denied,
    Unreachable(String),
}

impl Registries {
    pub(crate) fn new(config: Arc<Config>, store: Arc<Store>) -> Result<Self, Invalid> {
        let mut logins = BTreeMap::new();
        for (host, registry) in &config.registries {
            if let Some((user, source)) = registry.user.as_ref().zip(registry.password.as_ref()) {
                let password = reveal(&format!("registries.{host}.password"), source)?;
                let login = RegistryAuth::Basic(user.clone(), password.expose_secret().to_owned());
                logins.insert(host.clone(), login);
            }
        }
        let (client, slots, resting) = Default::default();
        Ok(Self { config, store, client, logins, slots, resting })
    }

    /// The image of a job that arrived at `arrived`. A job that cannot be routed has none.
    pub(crate) async fn pin_job(&self, spec: &JobSpec, arrived: Instant) -> Pin {
        let routed = stoker_planner::route(&self.config, spec).ok().filter(|resolved| {
            self.config.pools.get(&resolved.pool).is_some_and(|pool| pool.executor.uses_images())
        });
        match routed.and_then(|resolved| resolved.image) {
            Some(image) => self.pin(&image, arrived).await,
            None => Ok(None),
        }
    }

    /// Any lookup that began after `asked` will do, so a burst of jobs shares a few. An earlier one
    /// will not: a pipeline pushes a tag and submits its job straight after.
    pub(crate) async fn pin(&self, image: &str, asked: Instant) -> Pin {
        let slot = {
            let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
            slots.retain(|_, slot| {
                let is_recent = |last: &Option<(Instant, Pin)>| {
                    last.as_ref().is_some_and(|(began, _)| began.elapsed() < REST)
                };
                Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|last| is_recent(&last))
            });
            slots.entry(image.to_owned()).or_default().clone()
        };
        let mut last = slot.lock().await;
        match &*last {
            Some((began, pin)) if *began >= asked => pin.clone(),
            _ => last.insert((Instant::now(), self.look_up(image).await)).1.clone(),
        }
    }

    async fn look_up(&self, image: &str) -> Pin {
        let refuse = |message: String| Err(Invalid::new("image", message));
        let Ok(reference) = image.parse::<Reference>() else {
            let example = "write it in lower case, like `registry.example.com/train:1`";
            return refuse(format!("`{image}` is not an image reference; {example}"));
        };
        let (host, given) = (reference.registry(), reference.digest().map(str::to_owned));
        if self.config.registries.get(host).is_some_and(|registry| !registry.resolve) {
            return Ok(given);
        }
        let miss = match self.ask(&reference).await {
            Ok(digest) => return Ok(given.or(Some(digest))),
            Err(miss) => miss,
        };
        let key = image.to_owned();
        let known = given.or(self.store.read(move |store| store.digest(&key)).await.ok().flatten());
        let why = match miss {
            Miss::Absent => {
                return refuse(format!(
                    "{image} is not in its registry; check the name, or push it"
                ));
            }
            // Some registries hide a repository that does not exist behind a denial.
            Miss::Denied if known.is_none() && self.logins.contains_key(host) => {
                return refuse(format!(
                    "{host} denies access to {image}; check the name, and `registries.{host}`"
                ));
            }
            Miss::Denied => format!("access is denied; set `registries.{host}`"),
            Miss::Unreachable(why) => why,
        };
        let instead = known.as_deref().unwrap_or("the tag");
        tracing::warn!("cannot look {image} up: {why}; going by {instead}");
        Ok(known)
    }

    async fn ask(&self, reference: &Reference) -> Result<String, Miss> {
        let host = reference.registry();
        let resting = || self.resting.lock().unwrap_or_else(PoisonError::into_inner);
        resting().retain(|_, failed| failed.elapsed() < REST);
        if resting().contains_key(host) {
            return Err(Miss::Unreachable("the registry has just failed to answer".to_owned()));
        }
        let login = self.logins.get(host).unwrap_or(&RegistryAuth::Anonymous);
        let asking = async {
            let client = self.client.get_or_try_init(async || self.connect()).await?;
            client.fetch_manifest_digest(reference, login).await
        };
        match tokio::time::timeout(LOOKUP_TIMEOUT, asking).await {
            Ok(Ok(digest)) if is_digest(&digest) => Ok(digest),
            Ok(Ok(_)) => Err(Miss::Unreachable("its answer was not a digest".to_owned())),
            Ok(Err(error)) => Err(miss(&error)),
            Err(_) => {
                resting().insert(host.to_owned(), Instant::now());
                Err(Miss::Unreachable("the registry did not answer".to_owned()))
            }
        }
    }

    fn connect(&self) -> Result<Client, OciDistributionError> {
        let plain = self.config.registries.iter().filter(|(_, registry)| registry.plain_http);
        let protocol = ClientProtocol::HttpsExcept(plain.map(|(host, _)| host.clone()).collect());
        Client::try_from(ClientConfig { protocol, ..Default::default() })
    }
}

fn is_digest(text: &str) -> bool {
    let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    matches!(text.split_once(':'), Some((algorithm, hex))
        if matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128)) && is_hex(hex))
}

fn miss(error: &OciDistributionError) -> Miss {
    use OciDistributionError::*;
    use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, NotFound, Unauthorized};

    match error {
        RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
            Some(ManifestUnknown | NameUnknown | NotFound) => Miss::Absent,
            Some(Denied | Unauthorized) => Miss::Denied,
            _ => Miss::Unreachable(root_cause(error)),
        },
        UnauthorizedError { .. } | AuthenticationFailure(_) => Miss::Denied,
        ServerError { code, .. } => Miss::Unreachable(format!("the registry answered {code}")),
        _ => Miss::Unreachable(root_cause(error)),
    }
}

/// Looks up the tags that the planner keeps warm, whenever it asks.
pub(crate) async fn serve(engine: Handle, mut images: mpsc::UnboundedReceiver<String>) {
    let mut lookups = JoinSet::new();
    while let Some(image) = images.recv().await {
        let engine = engine.clone();
        lookups.spawn(async move {
            let digest = engine.registries.pin(&image, Instant::now()).await;
            let digest = digest.inspect_err(|invalid| tracing::warn!("{}", invalid.message));
            engine.tell(Input::Resolved { image, digest: digest.ok().flatten() }).await;
        });
        while lookups.try_join_next().is_some() {}
    }
}
