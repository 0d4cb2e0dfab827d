//! Calls to the API server. Each has a deadline, and each is safe to repeat.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{LocalObjectReference, Node, Pod, Secret};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{
    DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stoker_common::Reason;
use stoker_common::config::{Config, ExecutorKind, Kubernetes};
use stoker_common::document::{Invalid, ensure};
use stoker_planner::{Stage, Status};

use super::calls::{CALL_TIMEOUT, Failure, Outage, RETRY, persist, unless, within_deadline};
use super::nodes::{self, CORDON_ANNOTATION};
use super::pod::{INSTANCE_LABEL, TOKEN_KEY};
use crate::clients::registry::Login;
use crate::executor::Endpoints;

/// The server ends a watch after this long, so a longer silence means a dead connection.
const WATCH_SECONDS: u32 = 60;

/// Where this dispatcher's pods live, and how they are told from any other's.
pub(crate) struct Scope {
    pub(super) namespace: String,
    pub(super) instance: String,
    pub(super) endpoints: Endpoints,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Removal {
    /// The kubelet stops the pod, with its grace period, and then confirms.
    Graceful,
    /// The pod is forgotten without waiting for its kubelet.
    Forced,
}

/// What is made with an attempt's pod, and goes with it. The first two are its Secret.
pub(super) struct Companions {
    pub(super) token: SecretString,
    /// For the kubelet to pull the job's image with.
    pub(super) login: Option<Login>,
    /// The `spec` of a NetworkPolicy.
    pub(super) policy: Option<Value>,
}

pub(crate) struct Cluster {
    pub(super) client: Client,
    /// The API server's.
    pub(super) url: String,
    pub(crate) scope: Scope,
    pub(super) outage: Outage,
}

impl Cluster {
    /// Reads the credentials. It contacts nothing, so workers are served even while the cluster is
    /// down.
    pub(crate) async fn connect(
        settings: &Kubernetes,
        instance: String,
        endpoints: Endpoints,
    ) -> Result<Self, Invalid> {
        let options = KubeConfigOptions { context: settings.context.clone(), ..Default::default() };
        let mut access = match &settings.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(unusable)?;
                kube::Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
            }
            None if settings.context.is_some() => {
                kube::Config::from_kubeconfig(&options).await.map_err(unusable)?
            }
            None => kube::Config::infer().await.map_err(unusable)?,
        };
        access.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + CALL_TIMEOUT);
        access.default_retry = false;
        let namespace = settings.namespace.as_ref().unwrap_or(&access.default_namespace).clone();
        let (scope, url) =
            (Scope { namespace, instance, endpoints }, access.cluster_url.to_string());
        let client = Client::try_from(access).map_err(unusable)?;
        Ok(Self { client, url, scope, outage: Outage::default() })
    }

    /// Whether it is no use trying again.
    pub(super) fn means_it(&self, failure: &Failure) -> bool {
        failure.is_final() && !self.outage.may_explain(failure, Instant::now())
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
        companions: &Companions,
        news: impl Fn(Status),
    ) {
        let misconfigured =
            |message: String| news(Status::ended(Reason::Configuration.because(message)));
        let read = |pod| serde_json::from_value::<Pod>(pod).map_err(|error| error.to_string());
        let mut pod = match pod.and_then(read) {
            Ok(pod) => pod,
            Err(message) => return misconfigured(message),
        };
        if let Some(spec) = pod.spec.as_mut().filter(|_| companions.login.is_some()) {
            let name = pod.metadata.name.clone().unwrap_or_default();
            let secrets = spec.image_pull_secrets.get_or_insert_default();
            secrets.insert(0, LocalObjectReference { name });
        }
        let mut created = None;
        while let Err(failure) = within_deadline(self.create(&pod, companions, &mut created)).await
        {
            let message = &failure.message;
            match (failure.is_quota(), self.means_it(&failure)) {
                (true, _) => {
                    news(Status::Starting(Stage::Quota, format!("waiting for quota: {message}")));
                }
                (_, true) => {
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
        companions: &Companions,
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
                        let is_ours = |it: &Pod| {
                            it.labels().get(INSTANCE_LABEL) == Some(&self.scope.instance)
                        };
                        found.filter(is_ours).ok_or(error)?
                    }
                    Err(error) => return Err(error),
                })
            }
        };
        let Companions { token, login, policy } = companions;
        let metadata = ObjectMeta {
            name: pod.metadata.name.clone(),
            labels: pod.metadata.labels.clone(),
            owner_references: Some(owner.owner_ref(&()).into_iter().collect()),
            ..Default::default()
        };
        // It comes first, because the pod starts once it has its Secret.
        if let Some(spec) = policy {
            let spec = serde_json::from_value(spec.clone()).map_err(kube::Error::SerdeError)?;
            self.ensure(&NetworkPolicy { metadata: metadata.clone(), spec }).await?;
        }
        let token = (TOKEN_KEY.to_owned(), token.expose_secret().to_owned());
        let login = login.as_ref().map(|it| (".dockerconfigjson".to_owned(), it.docker_config()));
        let secret = Secret {
            type_: login.as_ref().map(|_| "kubernetes.io/dockerconfigjson".to_owned()),
            metadata,
            string_data: Some([token].into_iter().chain(login).collect()),
            immutable: Some(true),
            ..Default::default()
        };
        self.ensure(&secret).await
    }

    async fn ensure<K>(&self, object: &K) -> kube::Result<()>
    where
        K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned + serde::Serialize,
    {
        match self.api().create(&PostParams::default(), object).await {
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
        let pods = self.api::<Pod>();
        let remove =
            async || unless(&[404, 409], within_deadline(pods.delete(name, &parameters)).await);
        persist(&format!("remove pod {name}"), remove).await;
    }

    /// Makes a pod that needs no Secret, unless it exists.
    pub(crate) async fn add_pod(&self, pod: &Value) -> Result<(), Failure> {
        let pod = serde_json::from_value::<Pod>(pod.clone())
            .map_err(|error| Failure { code: 400, message: error.to_string() })?;
        unless(&[409], within_deadline(self.api().create(&PostParams::default(), &pod)).await)
    }

    /// Forgets a pod that has nothing to lose.
    pub(crate) async fn discard(&self, name: &str) -> Result<(), Failure> {
        let at_once = DeleteParams::default().grace_period(0);
        unless(&[404], within_deadline(self.api::<Pod>().delete(name, &at_once)).await)
    }

    /// This dispatcher's pods that match a label selector.
    pub(crate) async fn own_pods(&self, selector: &str) -> Result<Vec<Pod>, Failure> {
        let selector = format!("{selector},{INSTANCE_LABEL}={}", self.scope.instance);
        Ok(within_deadline(self.api().list(&ListParams::default().labels(&selector))).await?.items)
    }

    /// Every pod on a node, from the API server's own store rather than from a watch.
    pub(super) async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Failure> {
        let on_it = ListParams::default().fields(&format!("spec.nodeName={node}"));
        Ok(within_deadline(Api::all(self.client.clone()).list(&on_it)).await?.items)
    }

    pub(crate) async fn nodes(&self, selector: &str) -> Result<Vec<Node>, Failure> {
        let labelled = ListParams::default().labels(selector);
        Ok(within_deadline(Api::all(self.client.clone()).list(&labelled)).await?.items)
    }

    /// Sets or lifts Stoker's cordon, and gives the node if there is one. A cordon that is
    /// someone else's is left as it is.
    pub(super) async fn cordon(
        &self,
        name: &str,
        is_wanted: bool,
    ) -> Result<Option<Node>, Failure> {
        let api = Api::<Node>::all(self.client.clone());
        let Some(node) = within_deadline(api.get_opt(name)).await? else { return Ok(None) };
        let is_set = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        let is_ours = nodes::is_cordoned_by(&node, &self.scope.instance);
        let must_change = if is_wanted { !is_set } else { is_ours };
        if must_change {
            let mark = is_wanted.then_some(&self.scope.instance);
            let patch = Patch::Merge(json!({
                "metadata": {"annotations": {CORDON_ANNOTATION: mark}},
                "spec": {"unschedulable": is_wanted},
            }));
            let outcome = within_deadline(api.patch(name, &PatchParams::default(), &patch)).await;
            unless(&[404], outcome)?;
        }
        Ok(Some(node))
    }

    /// Deletes a Node that Stoker has cordoned, and leaves any other.
    pub(crate) async fn delete_if_cordoned(&self, node: &Node) -> Result<(), Failure> {
        if !nodes::is_cordoned_by(node, &self.scope.instance) {
            return Ok(());
        }
        let (api, name) = (Api::<Node>::all(self.client.clone()), node.name_any());
        unless(&[404], within_deadline(api.delete(&name, &DeleteParams::default())).await)
    }

    fn api<K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.scope.namespace)
    }
}

fn unusable(error: impl std::error::Error) -> Invalid {
    Invalid::new("kubernetes.kubeconfig", format!("no usable credentials for the cluster: {error}"))
}

/// Refuses a kind whose pods would have no worker.
pub fn check_worker_source(config: &Config) -> Result<(), Invalid> {
    let in_cluster =
        |pool| config.pools.get(pool).is_some_and(|pool| pool.executor == ExecutorKind::Kubernetes);
    let kinds = config.kinds.values().filter(|kind| kind.pools.iter().any(in_cluster));
    for image in kinds.filter_map(|kind| kind.image.as_ref()) {
        let has_worker =
            config.kubernetes.worker_image.is_some() || config.images.contains_key(image);
        let fix = "set it, or list that image under `images`";
        let message = format!("is missing, so nothing puts the worker in {image}; {fix}");
        ensure(has_worker, "kubernetes.worker_image", message)?;
    }
    Ok(())
}
