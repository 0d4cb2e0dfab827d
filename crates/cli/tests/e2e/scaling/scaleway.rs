//! The Scaleway provider, against a fake Kapsule API.

use serde_json::{Value, json};

use super::{node_when, pool, scaled, seconds, text, until_no_nodes};
use crate::support::kapsule::{CLUSTER, Kapsule, SECRET_KEY, Stock};
use crate::support::lab::{Corner, lab, pulls};
use crate::support::{Desk, Server, accepted_by, assert_has, eventually, gate, reasons, until};

fn serve(corner: &Corner, kapsule: &Kapsule, amend: impl FnOnce(&mut Value)) -> (Server, Desk) {
    let secrets = Desk::new();
    secrets.write("key", format!("{SECRET_KEY}\n"));
    let server = corner.serve(|config| {
        scaled(config, |_| {
            json!({
                "type": "scaleway",
                "url": kapsule.url,
                "region": "fr-par",
                "cluster_id": format!("fr-par/{CLUSTER}"),
                "secret_key": {"file": secrets.path("key")},
            })
        });
        amend(config);
    });
    (server, secrets)
}

/// Waits for the pool to have `count` kubelets, and gives each its GPU only once it has `image`.
fn give_gpus_after_the_pull(kapsule: &Kapsule, pool: &str, count: usize, image: &str) {
    let joined = || Some(kapsule.kubelets(pool)).filter(|kubelets| kubelets.len() == count);
    for number in eventually("the nodes have joined", joined) {
        until("the node has the image", || pulls(&number).iter().any(|it| it.contains(image)));
        lab(&["gpus", &number, "1"]);
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_burst_grows_both_pools_from_zero_pulls_before_the_gpus_come_and_leaves_nothing() {
    let corner = Corner::new();
    let kapsule = Kapsule::start(&corner.namespace);
    kapsule.account().throttled = 3;
    let (server, _secrets) = serve(&corner, &kapsule, |_| {});
    let ids = ["ppo", "mlp", "ppo", "ppo", "mlp"]
        .map(|model| server.submit(json!({"model": model, "command": "cat /etc/image"})));

    give_gpus_after_the_pull(&kapsule, "ci-rl", 2, "train-cuda");
    give_gpus_after_the_pull(&kapsule, "ci-training", 2, "train-cudnn");
    let jobs = ids.each_ref().map(|id| server.finished(id));
    for (id, job) in ids.iter().zip(&jobs) {
        assert_eq!(reasons(job), ["completed"]);
        assert!(text(&job["image"]).ends_with(server.log(id).trim()));
        assert!(seconds(job, "boot") > 0.0 && seconds(job, "run") > 0.0, "{job:#}");
    }
    let shown = server.stoker(&["show", &ids[0]]).succeeded().stdout;
    for part in ["queue ", ", boot ", ", pull ", ", run ", "sha256:"] {
        assert_has(&shown, part);
    }

    until("nothing is billed for", || kapsule.is_empty());
    until_no_nodes(&server);
    let changes = kapsule.account().changes.clone();
    for name in ["ci-rl", "ci-training"] {
        let own: Vec<_> =
            changes.iter().filter_map(|it| it.strip_prefix(&format!("{name} "))).collect();
        assert!(
            own == ["size 2", "delete", "delete"]
                || own == ["size 1", "size 2", "delete", "delete"],
            "{changes:?}"
        );
    }
    corner.assert_cleaned_up();
    assert!(!server.read("serve.err").contains(SECRET_KEY));
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f04_every_form_of_stock_out_backs_off_is_withdrawn_and_falls_back() {
    let corner = Corner::new();
    let kapsule = Kapsule::start(&corner.namespace);
    let (server, _secrets) = serve(&corner, &kapsule, |config| {
        config["kinds"]["rl"]["pools"] = json!(["ci-rl", "ci-training"]);
        config["kinds"]["rl"]["fallback"] = true.into();
    });
    for (stock, words, changes) in [
        (Stock::Refused, "Scaleway is out of L4-1-24G", &["ci-rl size 1"][..]),
        (Stock::OverQuota, "no more L4-1-24G (1 of 1 in use)", &["ci-rl size 1"]),
        (Stock::Warning, "no L4 is left in the zone", &["ci-rl size 1", "ci-rl size 0"]),
        (Stock::CreationError, "no server is available", &["ci-rl size 1", "ci-rl delete"]),
    ] {
        kapsule.account().stock.insert("ci-rl".into(), stock);
        let id = server.submit(json!({"command": "true", "pool": "ci-rl"}));
        server.job_when(&id, "it says why", |job| job["reason"] == "out_of_stock");
        assert_has(&server.stoker(&["explain", &id]).succeeded().stdout, words);
        until("the order is withdrawn", || kapsule.is_empty());
        server.stoker(&["cancel", &id]).succeeded();
        assert_eq!(std::mem::take(&mut kapsule.account().changes), changes);
        server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    }

    let id = server.submit(json!({"command": "cat /etc/image"}));
    give_gpus_after_the_pull(&kapsule, "ci-training", 1, "train-cuda");
    assert_eq!(
        (&server.finished(&id)["pool"], server.log(&id)),
        (&json!("ci-training"), "train-cuda:12\n".into())
    );
    assert_has(
        &server.stoker(&["explain", &id]).stdout,
        "fell back to ci-training, because ci-rl cannot get nodes",
    );
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f08_f07_a_node_is_adopted_after_a_kill_and_its_release_is_tried_until_it_is_gone() {
    let mut corner = Corner::new();
    let (stranger, kapsule) = (corner.node("ci-rl", 1), Kapsule::start(&corner.namespace));
    let (mut server, _secrets) = serve(&corner, &kapsule, |_| {});
    let id = server.submit(json!({"command": gate("go")}));
    until("a node is ordered", || !kapsule.account().changes.is_empty());
    server.restart();
    give_gpus_after_the_pull(&kapsule, "ci-rl", 1, "train-cuda");
    let node = format!("node-{}", kapsule.kubelets("ci-rl")[0]);
    assert_eq!(server.running(&id, 1)["attempts"][0]["node"], node);

    kapsule.account().failing_deletes = 3;
    server.write("go", "");
    let stuck =
        node_when(&server, "the release has failed", |it| text(&it["message"]).contains("oops"));
    assert_eq!((&stuck["name"], &stuck["state"]), (&json!(node), &json!("terminating")));
    assert_eq!(corner.get(&format!("node {node}"))["spec"]["unschedulable"], true);
    until("nothing is billed for", || kapsule.is_empty());
    assert_eq!(kapsule.account().changes[..2], ["ci-rl size 1", "ci-rl delete"]);
    assert_eq!(kapsule.account().changes.len(), 5);

    let foreign =
        node_when(&server, "the stranger is listed", |it| it["name"] == format!("node-{stranger}"));
    assert_eq!((&foreign["state"], pulls(&stranger)), (&json!("foreign"), vec![]));
    assert_eq!(corner.get(&format!("node node-{stranger}"))["spec"].get("unschedulable"), None);
    server
        .stoker(&["pools", "drain", &format!("node-{stranger}")])
        .exited(123)
        .saying("left alone");
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_pool_that_kapsule_s_autoscaler_controls_is_refused_and_so_is_a_wrong_key() {
    let corner = Corner::new();
    let kapsule = Kapsule::start(&corner.namespace);
    kapsule.account().pool("ci-rl")["autoscaling"] = true.into();
    let (mut server, secrets) = serve(&corner, &kapsule, |config| {
        config["pools"]["ci-training"]["provider"]["pool"] = "ci-train".into();
    });
    let id = server.submit(json!({"command": "true"}));
    let says = |server: &Server, words: &str| {
        server.job_when(&id, words, |job| {
            job["reason"] == "provider_error" && text(&job["message"]).contains(words)
        });
    };
    says(&server, "turn its `autoscaling` off");
    until("the missing pool is named", || {
        text(&pool(&server, "ci-training")["message"]).contains("has no pool named ci-train;")
    });
    secrets.write("key", "not-the-key");
    server.restart();
    says(&server, "check `provider.secret_key`");
    assert!(
        kapsule.account().changes.is_empty() && !server.read("serve.err").contains("not-the-key")
    );
}

#[test]
#[ignore = "needs Scaleway's Python SDK; run scripts/test scaling"]
fn scaleway_s_own_sdk_accepts_the_fake_s_replies() {
    let kapsule = Kapsule::start("sdk");
    let stock = [("ci-rl".into(), Stock::CreationError), ("ci-training".into(), Stock::OverQuota)];
    kapsule.account().stock.extend(stock);
    accepted_by("kapsule_sdk.py", &[&kapsule.url, CLUSTER, SECRET_KEY], "");
}
