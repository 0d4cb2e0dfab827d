//! Whether the cluster lets the dispatcher do its work, and has the nodes that its pools select.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use stoker_common::PoolName;
use stoker_common::config::{Config, ExecutorKind, Pool, ProviderKind};

use super::calls::{Failure, within_deadline};
use super::cluster::Cluster;
use super::nodes::{NodeView, Pools};
use super::quantity::{self, GPU};
use super::template;
use crate::util::doctor::{self, Check, Finding};

const POLICIES: &str = "networkpolicies";

pub(crate) async fn examine(config: &Config) -> Vec<Finding> {
    let (check, pools) =
        (Check("cluster"), Vec::from_iter(config.pools_on(ExecutorKind::Kubernetes)));
    if pools.is_empty() {
        return Vec::new();
    }
    let connecting = Cluster::connect(&config.kubernetes, String::new(), Default::default());
    let Cluster { client, url, scope, .. } = match connecting.await {
        Ok(cluster) => cluster,
        Err(invalid) => return vec![check.invalid(invalid)],
    };
    let mut findings = vec![match within_deadline(client.apiserver_version()).await {
        Ok(it) if it.minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < 34) => {
            let found = format!("it is Kubernetes {}", it.git_version);
            check.failed(found, "upgrade to 1.34 or later")
        }
        Ok(it) => check.ok(format_args!("Kubernetes {} answers at {url}", it.git_version)),
        Err(Failure { message, .. }) => {
            let fix = "check `kubernetes.kubeconfig`, and that its token has not expired";
            return vec![check.failed(format_args!("cannot use {url}: {message}"), fix)];
        }
    }];
    let scales = pools.iter().any(|(_, pool)| pool.provider.r#type.scales());
    let deletes_nodes = pools.iter().any(|it| it.1.provider.r#type == ProviderKind::Autoscaler)
        && within_deadline(client.list_api_groups())
            .await
            .is_ok_and(|apis| apis.groups.iter().any(|it| it.name == "karpenter.sh"));
    findings.push(rights(&client, config, &scope.namespace, scales, deletes_nodes).await);
    let Ok(nodes) =
        within_deadline(Api::<Node>::all(client.clone()).list(&ListParams::default())).await
    else {
        findings
            .push(Check("selectors").skipped("nodes cannot be listed", "mend the rights first"));
        return findings;
    };
    let membership = Pools::of(config);
    let views: Vec<_> = nodes.iter().map(|node| membership.view(node, "")).collect();
    for (name, pool) in pools {
        let members: Vec<_> = views.iter().filter(|node| node.pools.contains_key(name)).collect();
        findings.push(selector(name, pool, &members, &nodes.items));
        let labelled = nodes.iter().zip(&views).filter(|(_, it)| it.pools.contains_key(name));
        findings.extend(sharing(name, pool, labelled.map(|(node, _)| node)));
        findings.extend(runtime(name, pool, &nodes.items));
        // Kapsule says that for nodes that are yet to come.
        if pool.provider.r#type != ProviderKind::Scaleway {
            let node = members.iter().find(|it| it.responsive).copied();
            findings.push(pulls(&client, name, pool, node).await);
        }
    }
    findings
}

async fn rights(
    client: &Client,
    config: &Config,
    namespace: &str,
    scales: bool,
    deletes_nodes: bool,
) -> Finding {
    let mut needs = ["create", "get", "delete"].map(|verb| ("pods", verb, namespace)).to_vec();
    needs.push(("secrets", "create", namespace));
    needs.extend(config.kubernetes.network_policies.then_some((POLICIES, "create", namespace)));
    needs
        .extend(["nodes", "pods"].into_iter().flat_map(|it| [(it, "list", ""), (it, "watch", "")]));
    needs.extend([("nodes", "get", ""), ("nodes", "patch", "")].into_iter().filter(|_| scales));
    needs.extend(deletes_nodes.then_some(("nodes", "delete", "")));
    let (check, reviews) = (Check("rbac"), Api::<SelfSubjectAccessReview>::all(client.clone()));
    let mut lacking = Vec::new();
    for (resource, verb, namespace) in needs {
        let group = if resource == POLICIES { "networking.k8s.io" } else { "" };
        let asked =
            json!({"group": group, "resource": resource, "verb": verb, "namespace": namespace});
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": asked}}))
            .unwrap_or_default();
        match within_deadline(reviews.create(&PostParams::default(), &review)).await {
            Ok(answer) if answer.status.as_ref().is_some_and(|it| it.allowed) => {}
            Ok(_) if namespace.is_empty() => {
                lacking.push(format!("{verb} {resource} across the cluster"))
            }
            Ok(_) => lacking.push(format!("{verb} {resource} in {namespace}")),
            Err(Failure { message, .. }) => {
                let message = format!("cannot ask about rights: {message}");
                return check.failed(message, "check the credentials");
            }
        }
    }
    match lacking.is_empty() {
        true => check.ok(format_args!("it may watch nodes, and run pods in {namespace}")),
        false => check.failed(
            format_args!("it may not {}", lacking.join(", ")),
            "grant that, as the Helm chart and examples/cluster/rbac.yaml do",
        ),
    }
}

fn selector(name: &PoolName, pool: &Pool, members: &[&NodeView], all: &[Node]) -> Finding {
    let check = Check("selectors");
    if members.is_empty() && pool.provider.r#type.scales() {
        return check.ok(format_args!("{name} has no nodes now, and gets them when it has jobs"));
    }
    let Some(first) = members.first() else {
        let seen = |(key, wanted): (&String, &String)| {
            let values: BTreeSet<_> =
                all.iter().filter_map(|node| node.labels().get(key)).take(200).collect();
            let values: Vec<_> = values.into_iter().take(8).map(String::as_str).collect();
            match values.is_empty() {
                true => format!("no node has the label {key}"),
                false => format!("it wants {key}={wanted}, and nodes have {}", values.join(", ")),
            }
        };
        let seen: Vec<_> = pool.selector.iter().map(seen).collect();
        let fix =
            format!("correct `pools.{name}.selector`, label a node, or give the pool a `provider`");
        return check.failed(format_args!("{name} selects no node: {}", seen.join("; ")), fix);
    };
    let gpus = pool.node.gpus;
    let trouble = |node: &NodeView| match node.pools.get(name).cloned().flatten() {
        Some(obstacle) => {
            Some((obstacle, format!("mend the node, or add to `pools.{name}.tolerations`")))
        }
        None if node.allocatable.gpus < gpus => Some((
            format!("offers {} GPUs, and the config says {gpus}", node.allocatable.gpus),
            format!(
                "install NVIDIA's GPU operator or device plugin, or correct `pools.{name}.node`"
            ),
        )),
        None if !pool.usable().fits_in(node.allocatable) => Some((
            format!("offers {}, and the config counts on {}", node.allocatable, pool.usable()),
            format!("correct `pools.{name}.node`, or raise its `reserved`"),
        )),
        None => None,
    };
    let sound = members.iter().filter(|node| trouble(node).is_none()).count();
    match trouble(first).filter(|_| sound == 0) {
        // A node that is coming up looks the same.
        Some((what, fix)) if pool.provider.r#type.scales() => {
            check.warning(format_args!("{name}: {} {what}", first.name), fix)
        }
        Some((what, fix)) => check.failed(format_args!("{name}: {} {what}", first.name), fix),
        None => {
            check.ok(format_args!("{name}: {sound} of its {} nodes can take jobs", members.len()))
        }
    }
}

/// Whether the nodes' cards are divided as the pool says. NVIDIA's feature discovery labels them.
fn sharing<'a>(
    name: &PoolName,
    pool: &Pool,
    nodes: impl Iterator<Item = &'a Node>,
) -> Option<Finding> {
    let (check, field) = (Check("gpu_sharing"), format!("`pools.{name}.gpu_sharing`"));
    let (wanted, mut seen) = (pool.node.gpus * pool.slices(), 0);
    for node in nodes.filter(|_| wanted > 0) {
        let offers = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let (count, called) = (quantity::amount(offers, GPU) as u32, node.name_any());
        let is_another = |it: &&String| {
            (it.starts_with("nvidia.com/mig-") || it.ends_with("/gpu.shared"))
                && quantity::amount(offers, it) > 0.0
        };
        let replicas = node.labels().get("nvidia.com/gpu.replicas").and_then(|it| it.parse().ok());
        let (what, fix) = match (pool.gpu_sharing, replicas.filter(|&it: &u32| it > 1)) {
            (None, Some(slices)) if count > pool.node.gpus => (
                format!("has {slices} time slices of each card, so jobs may share one unawares"),
                format!("set {field} to `{{slices: {slices}}}`"),
            ),
            (None, _) => continue,
            _ if let Some(other) = offers.into_iter().flat_map(BTreeMap::keys).find(is_another) => (
                format!("offers its cards as {other}"),
                "give NVIDIA's device plugin `renameByDefault: false`, or the MIG strategy `single`"
                    .to_owned(),
            ),
            _ if count == 0 => continue,
            _ if count != wanted => (
                format!("offers {count} of {GPU}, and the config counts on {wanted}"),
                format!("have NVIDIA's device plugin divide each card as {field} says"),
            ),
            _ => {
                seen += 1;
                continue;
            }
        };
        return Some(check.failed(format_args!("{name}: {called} {what}"), fix));
    }
    let slices = pool.gpu_sharing?.slices;
    Some(match seen {
        0 => check.skipped(format_args!("{name} has no node with GPUs"), "run this while it has"),
        _ => check.ok(format_args!("{name}: its nodes have {slices} slices of each card")),
    })
}

/// On k3s, NVIDIA's runtime is there for the asking, and is the default only if someone has made it so.
fn runtime(name: &PoolName, pool: &Pool, nodes: &[Node]) -> Option<Finding> {
    let mut systems = nodes.iter().filter_map(|node| node.status.as_ref()?.node_info.as_ref());
    let is_k3s = systems.any(|system| system.kubelet_version.contains("+k3s"));
    let names_none = template::of(pool)["spec"]["runtimeClassName"].is_null();
    (is_k3s && names_none && pool.node.gpus > 0).then(|| {
        Check("cluster").warning(
            format_args!("{name}: on k3s a pod sees its GPUs only under NVIDIA's runtime"),
            format!(
                "put `runtimeClassName: nvidia` in the `spec` of `pools.{name}.template`, unless \
                 that is the nodes' default"
            ),
        )
    })
}

/// Only a kubelet knows. The dispatcher is not given the right to ask one, because that would let
/// it run commands in any pod.
async fn pulls(client: &Client, name: &PoolName, pool: &Pool, node: Option<&NodeView>) -> Finding {
    let unknown = |why: &str, fix: &str| {
        Check("pulls")
            .skipped(format_args!("{name}: cannot tell whether pulls are serial, {why}"), fix)
    };
    let Some(NodeView { name: node, .. }) = node else {
        return unknown("with no node", "run this while the pool has one");
    };
    let asking = async {
        let request = Request::new("/api/v1/nodes").get_subresource("proxy/configz", node);
        client.request::<Value>(request.map_err(kube::Error::BuildRequest)?).await
    };
    match within_deadline(asking).await {
        Ok(it) => {
            let are_parallel = it["kubeletconfig"]["serializeImagePulls"] == false;
            let how = "set `serializeImagePulls: false` in the kubelets' config";
            doctor::pulls(name, pool, node, are_parallel, how)
        }
        Err(Failure { code: 403, .. }) => {
            let ask = format!("kubectl get --raw /api/v1/nodes/{node}/proxy/configz");
            let fix = format!("as an admin, look for `serializeImagePulls` in `{ask}`");
            unknown("with no right to ask a kubelet", &fix)
        }
        Err(Failure { message, .. }) => unknown(
            &format!("as {node} does not say: {message}"),
            "look for `serializeImagePulls` in its config",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_pool_on_k3s_is_told_to_name_nvidia_s_runtime() {
        let fix = |version: &str, gpus: u32, class: Option<&str>| {
            let node = json!({"status": {"nodeInfo": {"kubeletVersion": version}}});
            let size = json!({"gpus": gpus, "cpus": "8", "memory": "8Gi"});
            let pool = json!({"node": size, "template": {"spec": {"runtimeClassName": class}}});
            let pool = serde_json::from_value(pool).unwrap();
            runtime(&"rl".parse().unwrap(), &pool, &[serde_json::from_value(node).unwrap()])?.fix
        };
        assert!(fix("v1.34.1+k3s1", 1, None).unwrap().contains("`runtimeClassName: nvidia`"));
        assert_eq!(fix("v1.34.1+k3s1", 1, Some("nvidia")), None);
        assert_eq!((fix("v1.34.1+k3s1", 0, None), fix("v1.34.1", 1, None)), (None, None));
    }
}
