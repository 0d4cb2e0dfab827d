//! Looks tags up, so that a job and a warm node mean one exact image.
//!
//! Only a registry's clear word that an image is not there refuses anything. If it cannot be asked,
//! the digest that the tag last had stands in, and failing that the tag itself.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use secrecy::ExposeSecret;
use serde_json::json;
use stoker_common::JobSpec;
use stoker_common::config::Config;
use stoker_common::document::Invalid;

use crate::store::Store;
use crate::util::lock;
use crate::util::messages::root_cause;
use crate::util::secrets::reveal;

pub(crate) const DOCKER_HUB: &str = "docker.io";
/// A submission waits for this at most.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a registry that did not answer is left alone, so that a queue does not wait on it.
const REST: Duration = Duration::from_secs(30);

/// What a job is to run, or why its image cannot be run.
pub(crate) type Pin = Result<Pinned, Invalid>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Pinned {
    pub(crate) digest: Option<String>,
    /// Why that may be out of date, or is not known.
    pub(crate) failure: Option<String>,
    /// It was looked up with one job's login, so it is not to be kept for others.
    pub(crate) is_private: bool,
}

/// One job's own credentials for a registry.
pub(crate) struct Login {
    pub(crate) host: String,
    pub(crate) user: String,
    pub(crate) password: String,
}

impl Login {
    /// As a kubelet reads it from a Secret.
    pub(crate) fn docker_config(&self) -> String {
        let host = if self.host == DOCKER_HUB { "https://index.docker.io/v1/" } else { &self.host };
        json!({"auths": {host: {"username": self.user, "password": self.password}}}).to_string()
    }
}

impl Pinned {
    /// The failure, and what the job goes by instead.
    pub(crate) fn warning(&self) -> Option<String> {
        let instead = if self.digest.is_some() { "the digest that it last had" } else { "the tag" };
        self.failure.as_ref().map(|failure| format!("{failure}; going by {instead}"))
    }
}

/// The last lookup of an image, with when it began.
type Slot = Arc<tokio::sync::Mutex<Option<(Instant, Pin)>>>;

pub(crate) struct Registries {
    config: Arc<Config>,
    /// It has the digests that tags last had.
    store: Option<Arc<Store>>,
    /// One for each registry that has a login, and one for the rest. A client keeps the first login
    /// that it is given, so that is kept beside it.
    clients: Mutex<HashMap<Option<String>, (RegistryAuth, Client)>>,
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
    pub(crate) fn new(config: Arc<Config>, store: Option<Arc<Store>>) -> Result<Self, Invalid> {
        let (clients, slots, resting) = Default::default();
        let registries = Self { config, store, clients, slots, resting };
        for host in registries.config.registries.keys() {
            registries.login(host)?;
        }
        Ok(registries)
    }

    /// It is read at each lookup, because some registries' passwords last only hours.
    pub(super) fn login(&self, host: &str) -> Result<RegistryAuth, Invalid> {
        let given = self.config.registries.get(host);
        let Some((user, source)) = given.and_then(|it| it.user.clone().zip(it.password.as_ref()))
        else {
            return Ok(RegistryAuth::Anonymous);
        };
        let password = reveal(&format!("registries.{host}.password"), source)?;
        Ok(RegistryAuth::Basic(user, password.expose_secret().to_owned()))
    }

    /// A job that cannot be routed has none.
    pub(crate) fn image_of(&self, spec: &JobSpec) -> Option<String> {
        let routed = stoker_planner::route(&self.config, spec).ok().filter(|resolved| {
            self.config.pools.get(&resolved.pool).is_some_and(|pool| pool.uses_images())
        });
        routed?.image
    }

    /// Looks an image up with a job's own login, and shares nothing with other lookups.
    pub(crate) async fn pin_as(&self, image: &str, Login { user, password, .. }: Login) -> Pin {
        let pinned = self.look_up(image, Some(&RegistryAuth::Basic(user, password))).await?;
        Ok(Pinned { is_private: true, ..pinned })
    }

    /// The image of a job that arrived at `arrived`.
    pub(crate) async fn pin_job(&self, spec: &JobSpec, arrived: Instant) -> Pin {
        match self.image_of(spec) {
            Some(image) => self.pin(&image, arrived).await,
            None => Ok(Pinned::default()),
        }
    }

    /// Any lookup that began after `asked` will do, so a burst of jobs shares a few. An earlier one
    /// will not: a pipeline pushes a tag and submits its job straight after.
    pub(crate) async fn pin(&self, image: &str, asked: Instant) -> Pin {
        let slot = {
            let mut slots = lock(&self.slots);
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
            _ => last.insert((Instant::now(), self.look_up(image, None).await)).1.clone(),
        }
    }

    async fn look_up(&self, image: &str, own: Option<&RegistryAuth>) -> Pin {
        let refuse = |message: String| Err(Invalid::new("image", message));
        let Ok(reference) = image.parse::<Reference>() else {
            let example = "write it in lower case, like `registry.example.com/train:1`";
            return refuse(format!("`{image}` is not an image reference; {example}"));
        };
        let (host, given) = (reference.registry(), reference.digest().map(str::to_owned));
        let registry = self.config.registries.get(host);
        if registry.is_some_and(|it| !it.resolve) {
            return Ok(Pinned { digest: given, ..Pinned::default() });
        }
        let miss = match self.ask(&reference, own).await {
            Ok(digest) => {
                return Ok(Pinned { digest: given.or(Some(digest)), ..Pinned::default() });
            }
            Err(miss) => miss,
        };
        let (key, is_exact) = (image.to_owned(), given.is_some());
        let last = async { self.store.as_ref()?.read(move |store| store.digest(&key)).await.ok()? };
        let known = given.or(last.await);
        let why = match miss {
            Miss::Absent => {
                let fix = "check the name, or push it";
                return refuse(format!("{image} is not in its registry; {fix}"));
            }
            Miss::Denied if own.is_some() => {
                let fix = "check the name, and the job's login";
                return refuse(format!("{host} denies this job access to {image}; {fix}"));
            }
            // Some registries hide a repository that does not exist behind a denial.
            Miss::Denied if known.is_none() && registry.is_some_and(|it| it.password.is_some()) => {
                let fix = "check the name, and the registry's user and password";
                return refuse(format!("{host} denies access to {image}; {fix}"));
            }
            Miss::Denied => format!("access is denied; set `registries.{host}`"),
            Miss::Unreachable(why) => why,
        };
        let failure = (!is_exact).then(|| format!("cannot look {image} up ({why})"));
        let pinned = Pinned { digest: known, failure, is_private: false };
        pinned.warning().inspect(|warning| tracing::warn!("{warning}"));
        Ok(pinned)
    }

    async fn ask(&self, reference: &Reference, own: Option<&RegistryAuth>) -> Result<String, Miss> {
        let host = reference.registry();
        let resting = || lock(&self.resting);
        resting().retain(|_, failed| failed.elapsed() < REST);
        if resting().contains_key(host) {
            return Err(Miss::Unreachable("the registry has just failed to answer".to_owned()));
        }
        let login = &own.cloned().map_or_else(|| self.login(host), Ok).map_err(|_| {
            Miss::Unreachable(format!("`registries.{host}.password` cannot be read"))
        })?;
        let asking = async {
            // A client remembers logins and tokens.
            let client = if own.is_some() { self.connect()? } else { self.client(host, login)? };
            match client.fetch_manifest_digest(reference, login).await {
                // The client hides a failure to sign in, and may hold a token from before a push.
                Err(error) if matches!(miss(&error), Miss::Denied) => {
                    client.auth(reference, login, RegistryOperation::Pull).await?;
                    client.fetch_manifest_digest(reference, login).await
                }
                answer => answer,
            }
        };
        // The client panics on a token that cannot be put in a header.
        let asking = AssertUnwindSafe(asking).catch_unwind().map(|answer| {
            answer.unwrap_or_else(|_| {
                Err(OciDistributionError::GenericError(Some("its token is malformed".into())))
            })
        });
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

    fn client(&self, host: &str, login: &RegistryAuth) -> Result<Client, OciDistributionError> {
        let key = (*login != RegistryAuth::Anonymous).then(|| host.to_owned());
        let mut clients = lock(&self.clients);
        if clients.get(&key).is_none_or(|(kept, _)| kept != login) {
            clients.insert(key.clone(), (login.clone(), self.connect()?));
        }
        Ok(clients[&key].1.clone())
    }

    fn connect(&self) -> Result<Client, OciDistributionError> {
        Client::try_from(self.settings())
    }

    pub(super) fn settings(&self) -> ClientConfig {
        let plain = self.config.registries.iter().filter(|(_, registry)| registry.plain_http);
        let protocol = ClientProtocol::HttpsExcept(plain.map(|(host, _)| host.clone()).collect());
        ClientConfig { protocol, ..Default::default() }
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
        UnauthorizedError { .. } => Miss::Denied,
        // It has no status, so only its words tell a refusal from an outage.
        AuthenticationFailure(answer) => {
            let answer = answer.to_lowercase();
            match ["unauthorized", "denied", "incorrect"].iter().any(|word| answer.contains(word)) {
                true => Miss::Denied,
                false => Miss::Unreachable("its sign-in service failed".to_owned()),
            }
        }
        RegistryTokenDecodeError(_) => Miss::Unreachable("its token is malformed".to_owned()),
        ServerError { code, .. } => Miss::Unreachable(format!("the registry answered {code}")),
        _ => Miss::Unreachable(root_cause(error)),
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::http::{HeaderMap, StatusCode, Uri, header};
    use axum::response::IntoResponse;
    use stoker_common::document::read;

    use super::*;

    const DIGEST: &str = "sha256:1111111111111111111111111111111111111111111111111111111111111111";

    /// Looks an image up in a registry whose token service gives `answer`, as Docker Hub's or
    /// GitLab's would.
    async fn pin_with(answer: (u16, &'static str)) -> Pin {
        stoker_worker::install_tls_provider();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap();
        let registry = async move |uri: Uri, headers: HeaderMap| match uri.path() {
            "/token" => (StatusCode::from_u16(answer.0).unwrap(), answer.1).into_response(),
            _ if headers.get(header::AUTHORIZATION).is_some_and(|it| it == "Bearer good") => {
                [("docker-content-digest", DIGEST)].into_response()
            }
            _ => {
                let challenge = format!("Bearer realm=\"http://{host}/token\",service=\"r\"");
                (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response()
            }
        };
        tokio::spawn(async move { axum::serve(listener, Router::new().fallback(registry)).await });
        let dir = tempfile::tempdir().unwrap();
        let login = "plain_http: true, user: u, password: {env: CARGO_PKG_NAME}";
        let config = read(format!("registries: {{'{host}': {{{login}}}}}").as_bytes()).unwrap();
        let store = Arc::new(Store::open(dir.path()).unwrap());
        let registries = Registries::new(Arc::new(config), Some(store)).unwrap();
        registries.pin(&format!("{host}/train:1"), Instant::now()).await
    }

    /// ECR asks for the password itself, and one lasts 12 hours.
    #[tokio::test]
    async fn a_password_that_has_been_replaced_is_used_at_the_next_lookup() {
        use base64::prelude::{BASE64_STANDARD, Engine};

        stoker_worker::install_tls_provider();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (host, file) =
            (listener.local_addr().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let path = file.path().to_owned();
        let registry = async move |headers: HeaderMap| {
            let login = format!("AWS:{}", std::fs::read_to_string(&path).unwrap());
            let login = format!("Basic {}", BASE64_STANDARD.encode(login));
            match headers.get(header::AUTHORIZATION).is_some_and(|it| it == &login) {
                true => (StatusCode::OK, [("docker-content-digest", DIGEST)]),
                false => (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"r\"")]),
            }
        };
        tokio::spawn(async move { axum::serve(listener, Router::new().fallback(registry)).await });
        std::fs::write(&file, "morning").unwrap();
        let login = format!("plain_http: true, user: AWS, password: {{file: {:?}}}", file.path());
        let config = read(format!("registries: {{'{host}': {{{login}}}}}").as_bytes()).unwrap();
        let registries = Registries::new(Arc::new(config), None).unwrap();
        for password in ["morning", "evening"] {
            std::fs::write(&file, password).unwrap();
            let pinned = registries.pin(&format!("{host}/train:1"), Instant::now()).await.unwrap();
            assert_eq!((pinned.digest.as_deref(), pinned.warning()), (Some(DIGEST), None));
        }
    }

    #[tokio::test]
    async fn only_a_token_service_s_refusal_refuses_a_job_and_its_faults_do_not() {
        let signed_in = pin_with((200, r#"{"token": "good"}"#)).await.unwrap();
        assert_eq!((signed_in.digest.as_deref(), signed_in.warning()), (Some(DIGEST), None));
        let refusal = r#"{"errors": [{"code": "UNAUTHORIZED"}]}"#;
        for answer in [(401, refusal), (200, r#"{"token": "no access"}"#)] {
            assert!(pin_with(answer).await.unwrap_err().message.contains("denies access"));
        }
        for answer in [(503, "try later"), (200, "<html>"), (200, r#"{"token": "a\nb"}"#)] {
            let pinned = pin_with(answer).await.unwrap();
            assert!(pinned.digest.is_none() && pinned.warning().unwrap().ends_with("by the tag"));
        }
    }
}
