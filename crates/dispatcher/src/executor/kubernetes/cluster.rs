//! Calls to the API server. Each has a deadline, and each is safe to repeat.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;
use stoker_common::Reason;
use stoker_common::config::{Config, ExecutorKind};
use stoker_common::document::{Invalid, ensure};
use stoker_planner::{Stage, Status};

use super::pod::{INSTANCE_LABEL, TOKEN_KEY};
use super::status::quote;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);
/// The server ends a watch after this long, so a longer silence means a dead connection.
const WATCH_SECONDS: u32 = 60;

/// Where this dispatcher's pods live, and how they are told from any other's.
pub(super) struct Site {
    pub(super) namespace: String,
    pub(super) instance: String,
    pub(super) worker_url: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Removal {
    /// The kubelet stops the pod, with its grace period, and then confirms.
    Graceful,
    /// The pod is forgotten without waiting for its kubelet.
    Forced,
}

pub(crate) struct Cluster {
    client: Client,
    pub(super) site: Site,
}

impl Cluster {
    /// Reads the credentials. It contacts nothing, so workers are served even while the cluster is
    /// down.
    pub(crate) async fn connect(
        config: &Config,
        instance: String,
        listening: SocketAddr,
    ) -> Result<Self, Invalid> {
        let own_address = (!listening.ip().is_loopback() && !listening.ip().is_unspecified())
            .then(|| format!("http://{listening}"));
        let worker_url = config.worker_url.clone().or(config.public_url.clone()).or(own_address);
        let worker_url = worker_url.ok_or_else(|| {
            Invalid::new(
                "worker_url",
                "is missing; give the URL at which pods reach this dispatcher, or pass --local",
            )
        })?;
        let is_loopback =
            ["://localhost", "://127.", "://[::1]"].iter().any(|host| worker_url.contains(host));
        if is_loopback
            || (listening.ip().is_loopback()
                && worker_url.ends_with(&format!(":{}", listening.port())))
        {
            tracing::warn!(
                "pods are unlikely to reach {worker_url} with the dispatcher on {listening}; \
                 check `worker_url` and --listen"
            );
        }
        check_worker_source(config)?;

        let settings = &config.kubernetes;
        let unusable = |error: &dyn std::error::Error| {
            Invalid::new(
                "kubernetes.kubeconfig",
                format!("no usable credentials for the cluster: {error}"),
            )
        };
        let options = KubeConfigOptions { context: settings.context.clone(), ..Default::default() };
        let mut access = match &settings.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(|error| unusable(&error))?;
                kube::Config::from_custom_kubeconfig(file, &options)
                    .await
                    .map_err(|error| unusable(&error))?
            }
            None if settings.context.is_some() => {
                kube::Config::from_kubeconfig(&options).await.map_err(|error| unusable(&error))?
            }
            None => kube::Config::infer().await.map_err(|error| unusable(&error))?,
        };
        access.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + CALL_TIMEOUT);
        access.default_retry = false;
        let namespace =
            settings.namespace.clone().unwrap_or_else(|| access.default_namespace.clone());
        tracing::info!(namespace, "running pods on {}", access.cluster_url);
        Ok(Self {
            client: Client::try_from(access).map_err(|error| unusable(&error))?,
            site: Site { namespace, instance, worker_url },
        })
    }

    pub(super) fn watch<K>(&self) -> BoxStream<'static, watcher::Result<watcher::Event<K>>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        watcher(Api::all(self.client.clone()), watcher::Config::default().timeout(WATCH_SECONDS))
            .default_backoff()
            .boxed()
    }

    /// Makes a pod and its token's Secret, telling `news` of whatever stands in the way. It keeps
    /// trying until both exist or the cluster refuses for good; the planner holds the deadline.
    pub(super) async fn launch(
        &self,
        pod: Result<Value, String>,
        token: &SecretString,
        news: impl Fn(Status),
    ) {
        let misconfigured =
            |message: String| news(Status::Ended(Reason::Configuration.because(message).into()));
        let pod = match pod
            .and_then(|pod| serde_json::from_value::<Pod>(pod).map_err(|error| error.to_string()))
        {
            Ok(pod) => pod,
            Err(message) => return misconfigured(message),
        };
        let mut created = None;
        loop {
            let (code, message) =
                match within_deadline(self.create(&pod, token, &mut created)).await {
                    Ok(()) => return,
                    Err(failure) => failure,
                };
            match code {
                403 if message.contains("exceeded quota")
                    || message.contains("status unknown for quota") =>
                {
                    news(Status::Starting(Stage::Quota, format!("waiting for quota: {message}")));
                }
                400 | 403 | 404 | 422 => {
                    return misconfigured(format!(
                        "Kubernetes refused the pod, and the operator must fix that: {message}"
                    ));
                }
                _ => news(Status::Starting(
                    Stage::Launching,
                    format!("cannot make the pod yet: {message}"),
                )),
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// The pod comes first so that the Secret can name it as its owner. Kubernetes then removes the
    /// Secret with the pod, and Stoker needs no right to read or delete Secrets.
    async fn create(
        &self,
        pod: &Pod,
        token: &SecretString,
        created: &mut Option<Pod>,
    ) -> kube::Result<()> {
        let owner = match created {
            Some(owner) => owner,
            None => {
                created.insert(match self.api::<Pod>().create(&PostParams::default(), pod).await {
                    Ok(made) => made,
                    // A quota is checked before the name, so a pod can be refused for the room that
                    // it holds itself.
                    Err(error @ kube::Error::Api(_)) => {
                        let found = self.api::<Pod>().get_opt(&pod.name_any()).await.ok().flatten();
                        found
                            .filter(|found| {
                                found.labels().get(INSTANCE_LABEL) == Some(&self.site.instance)
                            })
                            .ok_or(error)?
                    }
                    Err(error) => return Err(error),
                })
            }
        };
        let secret = Secret {
            metadata: ObjectMeta {
                name: pod.metadata.name.clone(),
                labels: pod.metadata.labels.clone(),
                owner_references: Some(owner.owner_ref(&()).into_iter().collect()),
                ..Default::default()
            },
            string_data: Some([(TOKEN_KEY.to_owned(), token.expose_secret().to_owned())].into()),
            immutable: Some(true),
            ..Default::default()
        };
        match self.api::<Secret>().create(&PostParams::default(), &secret).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Removes the pod with this name and uid, trying until it is going or gone.
    pub(super) async fn remove(&self, name: &str, uid: String, removal: Removal) {
        let parameters = DeleteParams {
            grace_period_seconds: (removal == Removal::Forced).then_some(0),
            preconditions: Some(Preconditions { uid: Some(uid), resource_version: None }),
            ..Default::default()
        };
        let mut pause = RETRY;
        while let Err((code, message)) =
            within_deadline(self.api::<Pod>().delete(name, &parameters)).await
            && !matches!(code, 404 | 409)
        {
            tracing::warn!(pod = name, "cannot remove the pod: {message}; trying again");
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(CALL_TIMEOUT);
        }
    }

    fn api<K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.site.namespace)
    }
}

/// Refuses a kind whose pods would have no worker.
pub fn check_worker_source(config: &Config) -> Result<(), Invalid> {
    let in_cluster =
        |pool| config.pools.get(pool).is_some_and(|pool| pool.executor == ExecutorKind::Kubernetes);
    let images = config
        .kinds
        .values()
        .filter(|kind| kind.pools.iter().any(in_cluster))
        .filter_map(|kind| kind.image.as_ref());
    for image in images {
        let has_worker =
            config.kubernetes.worker_image.is_some() || config.images.contains_key(image);
        ensure(
            has_worker,
            "kubernetes.worker_image",
            format!(
                "is missing, so nothing puts the worker in {image}; set it, or list that image \
                 under `images`"
            ),
        )?;
    }

    Ok(())
}

/// A failure is its HTTP status, or 0 if there was none, and its message.
async fn within_deadline<T>(
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, (u16, String)> {
    let answer = tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .map_err(|_| (0, "the API server did not answer".to_owned()))?;
    answer.map_err(|error| describe(&error))
}

fn describe(error: &kube::Error) -> (u16, String) {
    match error {
        kube::Error::Api(status) => (status.code, quote(Some(&status.message))),
        other => {
            let root = std::iter::successors(Some(other as &dyn std::error::Error), |error| {
                error.source()
            })
            .last();
            (0, quote(root.map(ToString::to_string).as_deref()))
        }
    }
}

pub(super) fn describe_watch(error: &watcher::Error) -> String {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => describe(error).1,
        watcher::Error::WatchError(status) => quote(Some(&status.message)),
        other => other.to_string(),
    }
}
