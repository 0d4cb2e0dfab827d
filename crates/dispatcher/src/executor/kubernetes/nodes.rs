//! Which pools a node is in, and whether it can take their pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint, Toleration};
use kube::ResourceExt;
use stoker_common::PoolName;
use stoker_common::config::{Config, ExecutorKind};

use super::quantity::{self, GPU};
use super::template;

/// Marks a cordon as Stoker's. Its value is the dispatcher's instance.
pub(super) const CORDON_ANNOTATION: &str = "stoker/cordoned-by";
/// How Karpenter, EKS, GKE, AKS and others label a node that the cloud may take back.
const SPOT_LABELS: [(&str, &str); 6] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
    ("node.kubernetes.io/lifecycle", "spot"),
];
/// What Karpenter and GKE put on a node that is about to go, where others cordon it.
const DRAIN_TAINTS: [&str; 2] =
    ["karpenter.sh/disrupted", "cloud.google.com/impending-node-termination"];
/// A kubelet lists no more images than this by default.
const MOST_IMAGES: usize = 50;

/// What a node says of itself, before its pods are counted. Its heartbeats leave this unchanged,
/// and so cause no work.
pub(super) type NodeView = stoker_planner::Node;

pub(super) fn is_cordoned_by(node: &Node, instance: &str) -> bool {
    node.annotations().get(CORDON_ANNOTATION).is_some_and(|by| by == instance)
}

pub(super) fn has_condition(node: &Node, kind: &str) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == kind && condition.status == "True")
}

struct Membership {
    pool: PoolName,
    selector: BTreeMap<String, String>,
    tolerations: Vec<Toleration>,
    /// The slices of each card, and the cards, if they are shared.
    sharing: Option<(u32, u32)>,
}

#[derive(Default)]
pub(super) struct Pools(Vec<Membership>);

impl Pools {
    pub(super) fn of(config: &Config) -> Self {
        let pools = config.pools_on(ExecutorKind::Kubernetes).map(|(name, pool)| Membership {
            pool: name.clone(),
            selector: pool.selector.clone(),
            tolerations: template::tolerations(pool),
            sharing: pool.gpu_sharing.map(|it| (it.slices, pool.node.gpus)),
        });
        Self(pools.collect())
    }

    /// How many slices each card of a node in these pools is.
    pub(super) fn slices<T>(&self, pools: &BTreeMap<PoolName, T>) -> u32 {
        let mut members = self.0.iter().filter(|member| pools.contains_key(&member.pool));
        members.find_map(|member| member.sharing).map_or(1, |(slices, _)| slices)
    }

    pub(super) fn view(&self, node: &Node, instance: &str) -> NodeView {
        let (status, responsive) = (node.status.as_ref(), has_condition(node, "Ready"));
        // The planner lifts its own cordon when it wants the node back, so that is no obstacle.
        let is_cordoned = is_cordoned_by(node, instance);
        let spec = node.spec.as_ref();
        let is_closed = !is_cordoned && spec.is_some_and(|spec| spec.unschedulable == Some(true));
        let taints = || spec.into_iter().flat_map(|spec| spec.taints.iter().flatten());
        let obstacle = |tolerations: &[Toleration]| {
            // Pods tolerate these two so as to ride out a blip, but a new one must not be sent
            // there.
            let repels = |taint: &&Taint| {
                template::OUTAGE_TAINTS.contains(&taint.key.as_str())
                    || !tolerations.iter().any(|toleration| tolerates(toleration, taint))
            };
            let mut taints = taints()
                .filter(|taint| taint.effect != "PreferNoSchedule")
                .filter(|taint| taint.key != "node.kubernetes.io/unschedulable");
            if !responsive {
                Some("is not ready".to_owned())
            } else if is_closed {
                Some("is cordoned".to_owned())
            } else {
                let Taint { key, effect, .. } = taints.find(repels)?;
                Some(format!("has the taint {key}:{effect}, which the pool does not tolerate"))
            }
        };
        let members = self.0.iter().filter(|member| {
            member.selector.iter().all(|(name, value)| node.labels().get(name) == Some(value))
        });
        let allocatable = status.and_then(|status| status.allocatable.as_ref());
        let pools: BTreeMap<_, _> = members.map(|it| (it.pool.clone(), it)).collect();
        let (slices, offered) = (self.slices(&pools), quantity::resources(allocatable));
        // Jobs that counted its slices in two ways, or wrongly, would share a card unawares.
        let miscount = |member: &Membership| match (member.sharing, offered.gpus.cards()) {
            (_, 0) => None,
            (Some((own, cards)), count) if count != own * cards => Some(format!(
                "offers {count} of {GPU}, and the pool's `gpu_sharing` counts on {}",
                own * cards
            )),
            (own, _) => (own.map_or(1, |it| it.0) != slices)
                .then(|| "is in another pool too, whose `gpu_sharing` differs".to_owned()),
        };
        let images = status.and_then(|status| status.images.as_deref()).unwrap_or_default();
        NodeView {
            name: node.name_any(),
            provider_id: node.spec.as_ref().and_then(|spec| spec.provider_id.clone()),
            is_cordoned,
            is_draining: is_closed || taints().any(|it| DRAIN_TAINTS.contains(&it.key.as_str())),
            is_spot: SPOT_LABELS
                .iter()
                .any(|&(name, value)| node.labels().get(name).is_some_and(|it| it == value)),
            images: images.iter().flat_map(|image| image.names.iter().flatten()).cloned().collect(),
            has_more_images: images.len() >= MOST_IMAGES,
            disk_pressure: has_condition(node, "DiskPressure"),
            responsive,
            pools: (pools.into_iter())
                .map(|(pool, it)| (pool, obstacle(&it.tolerations).or_else(|| miscount(it))))
                .collect(),
            allocatable: quantity::in_cards(offered, slices),
            max_attempts: quantity::amount(allocatable, "pods") as u32,
            ..NodeView::default()
        }
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let (key, effect) = (text(&toleration.key), text(&toleration.effect));
    (key.is_empty() || key == taint.key)
        && (effect.is_empty() || effect == taint.effect)
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use stoker_common::document::read;

    use super::*;

    fn obstacle(spec: Value) -> Option<String> {
        let config = "pools: {ci-rl: {selector: {pool: rl}, tolerations: [{key: team, value: \
                      ml}], node: {gpus: 1, gpu_memory: 24GB, cpus: 8, memory: 48Gi}}}";
        let node = json!({
            "metadata": {"labels": {"pool": "rl"}},
            "spec": spec,
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        let view = Pools::of(&read(config.as_bytes()).unwrap())
            .view(&serde_json::from_value(node).unwrap(), "abc");
        view.pools.into_values().next().unwrap()
    }

    #[test]
    fn a_node_takes_pods_unless_it_is_cordoned_or_has_a_taint_that_the_pool_does_not_tolerate() {
        let taint = |key, value, effect| {
            obstacle(json!({"taints": [{"key": key, "value": value, "effect": effect}]}))
        };
        assert_eq!(taint("nvidia.com/gpu", "present", "NoSchedule"), None);
        assert_eq!(taint("team", "ml", "NoExecute"), None);
        assert_eq!(taint("other", "", "PreferNoSchedule"), None);
        assert_eq!(
            taint("team", "web", "NoSchedule").unwrap(),
            "has the taint team:NoSchedule, which the pool does not tolerate"
        );
        assert!(taint("node.kubernetes.io/unreachable", "", "NoExecute").is_some());
        assert_eq!(obstacle(json!({"unschedulable": true})).unwrap(), "is cordoned");
    }
}
