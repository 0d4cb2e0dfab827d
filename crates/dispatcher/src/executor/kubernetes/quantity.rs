//! Kubernetes quantities, and what a pod holds of its node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use stoker_common::{Bytes, Cpus, Gpus, Resources};

pub(super) const GPU: &str = "nvidia.com/gpu";

type Quantities = BTreeMap<String, Quantity>;

/// The API server has checked the quantity, so one that cannot be read counts as nothing.
pub(super) fn amount(quantities: Option<&Quantities>, name: &str) -> f64 {
    let Some(Quantity(text)) = quantities.and_then(|quantities| quantities.get(name)) else {
        return 0.0;
    };
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip(1..)
        .map(|(suffix, power)| (suffix, 1024f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip(-3..)
        .map(|(suffix, power)| (suffix, 1000f64.powi(power)));
    binary
        .chain(decimal)
        .find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit))
        .unwrap_or(0.0)
}

pub(super) fn resources(quantities: Option<&Quantities>) -> Resources {
    Resources {
        gpus: Gpus::whole(amount(quantities, GPU) as u32),
        cpus: Cpus((amount(quantities, "cpu") * 1000.0).round() as u64),
        memory: Bytes(amount(quantities, "memory").round() as u64),
    }
}

/// On a node whose cards are divided, what Kubernetes counts as a GPU is one slice.
pub(super) fn in_cards(resources: Resources, slices: u32) -> Resources {
    Resources { gpus: Gpus::of_slices(resources.gpus.cards().into(), slices), ..resources }
}

/// As kube-scheduler counts it: sidecars add to the containers, an init container runs beside only
/// the sidecars before it, and a request for the whole pod replaces its containers'.
pub(super) fn held_by(pod: &PodSpec) -> Resources {
    let requests = |container: &Container| {
        resources(container.resources.as_ref().and_then(|given| given.requests.as_ref()))
    };
    let (mut sidecars, mut start_up) = (Resources::default(), Resources::default());
    for container in pod.init_containers.iter().flatten() {
        start_up = start_up.max(sidecars + requests(container));
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars = sidecars + requests(container);
        }
    }
    let containers = start_up.max(sidecars + pod.containers.iter().map(requests).sum());
    let whole_pod = resources(pod.resources.as_ref().and_then(|given| given.requests.as_ref()));
    containers.max(whole_pod) + resources(pod.overhead.as_ref())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, expected) in [
            ("8", 8.0),
            ("500m", 0.5),
            ("1.5Gi", 1_610_612_736.0),
            ("129e6", 129e6),
            ("2k", 2e3),
            ("1E", 1e18),
            ("1E3", 1e3),
        ] {
            assert_eq!(
                amount(Some(&[("x".to_owned(), Quantity(text.into()))].into()), "x"),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn a_pod_holds_the_larger_of_its_start_up_and_its_steady_state() {
        let container = |requests| json!({"name": "c", "resources": {"requests": requests}});
        let mut sidecar = container(json!({"cpu": "1", "memory": "1Gi"}));
        sidecar["restartPolicy"] = "Always".into();
        let pod = json!({
            "initContainers": [sidecar, container(json!({"cpu": "4"}))],
            "containers": [
                container(json!({"cpu": "1", "memory": "2Gi", GPU: "1"})),
                container(json!({GPU: "2"})),
            ],
            "overhead": {"cpu": "250m"},
        });
        assert_eq!(
            held_by(&serde_json::from_value(pod).unwrap()),
            Resources { gpus: Gpus::whole(3), cpus: Cpus(5250), memory: Bytes(3 << 30) }
        );
    }
}
