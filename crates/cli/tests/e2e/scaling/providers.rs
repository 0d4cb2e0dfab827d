//! The `command` and `autoscaler` providers, and the look that comes before a release.

use serde_json::{Value, json};

use super::{node_when, on_command, scaled, text, until_no_nodes};
use crate::support::lab::{Corner, REGISTRY, lab, pulls};
use crate::support::{eventually, gate, reasons, until};

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f06_a_pod_that_the_watch_has_missed_is_found_after_the_cordon_and_keeps_its_node() {
    let corner = Corner::new();
    let server = corner.serve(|config| on_command(&corner, config));
    let id = server.submit(json!({"command": gate("go")}));
    let node = text(&server.running(&id, 1)["attempts"][0]["node"]).to_owned();

    // Cut off from the cluster, the dispatcher decides on what it last saw.
    corner.api.set_open(false);
    server.write("go", "");
    node_when(&server, "the idle node is to go", |node| node["state"] == "draining");
    let spec = json!({
        "nodeName": node,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "c", "image": format!("{REGISTRY}/pause:1")}],
    });
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "notebook"}, "spec": spec});
    corner.apply(&pod.to_string());
    corner.api.set_open(true);
    node_when(&server, "the node is kept", |node| node["state"] == "ready");
    until("the cordon is lifted", || {
        corner.get(&format!("node {node}"))["spec"].get("unschedulable").is_none()
    });
    corner.kubectl("wait --for condition=Ready --timeout 120s pod/notebook");

    corner.kubectl("delete pod notebook");
    until_no_nodes(&server);
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f09_a_node_whose_job_is_cancelled_while_it_boots_arrives_idle_and_goes() {
    let corner = Corner::new();
    let server = corner.serve(|config| {
        on_command(&corner, config);
        config["pools"]["ci-rl"]["on_node_ready"] = super::hook(&gate("go"));
    });
    let id = server.submit(json!({"command": "true"}));
    node_when(&server, "a node is on its way", |node| node["state"] != "requested");
    server.stoker(&["cancel", &id]).succeeded();
    server.write("go", "");
    until_no_nodes(&server);
    assert_eq!(server.job(&id)["attempts"], json!([]));
    assert_eq!(server.read("serve.err").matches("the node is ready").count(), 1);
}

/// The test plays the autoscaler: it adds a node for a pod that kube-scheduler cannot place.
#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn placeholders_ask_an_autoscaler_for_a_node_hold_it_and_let_it_go() {
    let mut corner = Corner::new();
    let mut server = corner.serve(|config| {
        scaled(config, |_| json!({"type": "autoscaler", "image": format!("{REGISTRY}/pause:1")}));
    });
    let placeholders = |corner: &Corner| -> Vec<Value> {
        corner.get("pods --selector stoker/placeholder")["items"].as_array().unwrap().clone()
    };
    let [id, cancelled] = [(); 2].map(|()| server.submit(json!({"command": gate("go")})));
    until("two nodes are asked for", || placeholders(&corner).len() == 2);
    server.stoker(&["cancel", &cancelled]).succeeded();
    let ask = eventually("one ask is left, and is unschedulable", || {
        let [ask] = &placeholders(&corner)[..] else { return None };
        (ask["status"]["conditions"][0]["reason"] == "Unschedulable").then(|| ask.clone())
    });
    assert_eq!(ask["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"], "1");
    assert_eq!(ask["spec"]["nodeSelector"]["pool"], "ci-rl");

    let number = corner.node("ci-rl", 0);
    let node = format!("node-{number}");
    until("the image is pulled", || pulls(&number).iter().any(|it| it.contains("train-cuda")));
    server.restart();
    lab(&["gpus", &number, "1"]);
    server.running(&id, 1);
    let [holder] = &placeholders(&corner)[..] else { panic!("{:?}", placeholders(&corner)) };
    let evictable =
        &holder["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"];
    assert_eq!((&holder["spec"]["nodeName"], evictable), (&json!(node), &json!("false")));

    server.write("go", "");
    node_when(&server, "the node is the autoscaler's again", |node| node["owned"] == false);
    assert_eq!((placeholders(&corner), reasons(&server.job(&id))), (vec![], vec!["completed"]));
    assert_eq!(corner.get(&format!("node {node}"))["spec"].get("unschedulable"), None);
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_karpenter_node_whose_gpu_never_comes_is_deleted_and_counts_until_that_is_allowed() {
    let mut corner = Corner::new();
    let server = corner.serve(|config| {
        scaled(config, |_| json!({"type": "autoscaler", "image": format!("{REGISTRY}/pause:1")}));
    });
    let id = server.submit(json!({"command": "true"}));
    until("a node is asked for", || !corner.kubectl("get pods --output name").is_empty());
    let node = format!("node-{}", corner.node("ci-rl", 0));
    corner.kubectl(&format!("label node {node} karpenter.sh/nodepool=gpus"));
    node_when(&server, "the node is held", |it| it["name"] == node && it["owned"] == true);
    server.stoker(&["cancel", &id]).succeeded();
    server.stoker(&["pools", "drain", &node]).succeeded();
    node_when(&server, "the missing right is named", |it| {
        it["state"] == "terminating" && text(&it["message"]).contains("cannot delete resource")
    });

    let name = format!("{}-karpenter", corner.namespace);
    corner.kubectl(&format!("create clusterrole {name} --verb delete --resource nodes"));
    let account = format!("--serviceaccount {}:dispatcher", corner.namespace);
    corner.kubectl(&format!("create clusterrolebinding {name} --clusterrole {name} {account}"));
    until_no_nodes(&server);
}
