//! What adds and removes a pool's nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SecretSource;
use crate::text::shown_as_serialized;
use crate::{Duration, Timestamp};

// One struct rather than an enum tagged by `type`, which would lose a mistake's line and field.
/// What adds and removes a pool's nodes. Each type takes only its own fields.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    /// Which provider.
    pub r#type: ProviderKind,
    /// `scaleway`: the cluster's region, such as `fr-par`.
    pub region: Option<String>,
    /// `scaleway`: the cluster's id.
    ///
    /// It may be Terraform's `fr-par/UUID`.
    pub cluster_id: Option<String>,
    /// `scaleway`: the Kapsule pool's name. By default, this pool's.
    pub pool: Option<String>,
    /// `scaleway`: an API key's secret. By default, the variable `SCW_SECRET_KEY`.
    ///
    /// The key needs `KubernetesFullAccess`.
    pub secret_key: Option<SecretSource>,
    /// `scaleway`: when that key expires, if it does, so that `doctor` and an alert can say so in time.
    pub key_expires_at: Option<Timestamp>,
    /// `scaleway`: the API's address. By default `https://api.scaleway.com`.
    pub url: Option<String>,
    /// `autoscaler`: what placeholder pods run. By default, Kubernetes' `pause` image.
    pub image: Option<String>,
    /// `autoscaler`: the PriorityClass of placeholder pods. Its value must be -10 or more, or
    /// cluster-autoscaler ignores them.
    pub priority_class: Option<String>,
    /// `command`: a program and its arguments, which brings the pool up to `STOKER_TARGET` nodes.
    ///
    /// It starts machines until the pool has that many, not counting those that are leaving, and
    /// need not wait for them. It exits with 75 if there is no stock or quota. Any other failure
    /// backs off and falls back in the same way, as `provider_error`.
    ///
    /// The three programs run with no shell, in the dispatcher's folder and environment less
    /// `STOKER_TOKEN`, with `STOKER_POOL` set. The end of a failing one's output is shown to users,
    /// so it must print no secret. `grow` and `release` may be repeated. They run one at a time,
    /// and after a restart Stoker waits up to `timeout` for one that is still running.
    pub grow: Option<Vec<String>>,
    /// `command`: one that removes the node `STOKER_NODE`.
    ///
    /// It destroys the machine and deletes its Node object, and succeeds if that is already gone.
    pub release: Option<Vec<String>>,
    /// `command`: one that prints the pool's nodes, one to a line.
    ///
    /// It prints every machine that is billed for, from the moment that it is ordered, and nothing
    /// else. Whatever it prints is Stoker's to release. It may run beside the others, and may be
    /// killed. It runs as often as twice a second while nodes change, and otherwise every 30
    /// seconds.
    ///
    /// A line is the node's name in the cluster, or a JSON object with a `name`. With
    /// `provider_id`, the node is found by its `spec.providerID` instead. `created_at` is when
    /// billing began, in RFC 3339, and `leaving` says that it is on its way out.
    pub list: Option<Vec<String>>,
    /// `command`: how long each program may run. By default 10 minutes.
    pub timeout: Option<Duration>,
}

impl Provider {
    /// `cluster_id` without the region that Terraform puts before it.
    pub fn cluster(&self) -> Option<&str> {
        self.cluster_id.as_deref()?.rsplit('/').next()
    }
}

/// A way of adding and removing nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProviderKind {
    /// Stoker uses the nodes that are there, and neither adds nor removes any.
    #[default]
    Static,
    /// A pool of a Scaleway Kapsule cluster, through its API.
    Scaleway,
    /// The cluster's own autoscaler, through placeholder pods.
    Autoscaler,
    /// The operator's own programs.
    Command,
    /// The Batch pool of `executor: azure_batch`, which has no other.
    AzureBatch,
}

impl ProviderKind {
    /// Whether nodes can be asked for and given back.
    pub fn scales(self) -> bool {
        self != Self::Static
    }

    /// Whether Stoker alone adds and removes the pool's nodes. Releasing one then destroys it, and
    /// a node that the provider does not list is not Stoker's to use.
    pub fn is_exclusive(self) -> bool {
        matches!(self, Self::Scaleway | Self::Command | Self::AzureBatch)
    }

    /// Whether taking back an order could remove a node that exists, of the provider's choosing.
    pub fn withdraws_blindly(self) -> bool {
        self == Self::Scaleway
    }
}

shown_as_serialized!(ProviderKind);
