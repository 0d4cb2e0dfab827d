//! What the chart renders, and what it refuses.

use serde_json::{Value, json};

use super::{Release, helm};
use crate::support::gitlab::merge;
use crate::support::lab::Corner;
use crate::support::{Desk, Ran, assert_has, in_repository};

fn template(namespace: &str, more: Value, flags: &[&str]) -> Ran {
    let mut values = json!({"images": {"registry": "r.example.com/ml", "tag": "7"}});
    merge(&mut values, &more);
    let verb = [&["template", "--kube-version", "1.34.0"], flags].concat();
    helm(&verb, namespace, &values.to_string())
}

fn render(values: Value) -> Release {
    Release::of(template("ml", values, &[]))
}

/// Helm follows no reference to another file, so the config's schema is copied in.
#[test]
fn the_values_schema_has_the_config_s() {
    fn drop_descriptions(schema: &mut Value) {
        match schema {
            Value::Array(items) => items.iter_mut().for_each(drop_descriptions),
            Value::Object(fields) => {
                fields.retain(|name, value| !(name == "description" && value.is_string()));
                fields.values_mut().for_each(drop_descriptions);
            }
            _ => {}
        }
    }
    let printed = Desk::new().stoker(&["schema", "config"]).succeeded().stdout;
    let mut config: Value = serde_json::from_str(&printed).unwrap();
    drop_descriptions(&mut config);
    config["$id"] = "urn:stoker:config".into();

    let path = in_repository("deploy/helm/stoker/values.schema.json");
    let old = std::fs::read_to_string(&path).unwrap();
    let (by_hand, _) = old.split_once(r#"    "config": "#).unwrap();
    let new = format!("{by_hand}    \"config\": {config}\n  }}\n}}\n");
    match std::env::var("INSTA_UPDATE").as_deref() {
        Ok("always") => std::fs::write(path, new).unwrap(),
        _ => assert!(old == new, "it is out of date; run this with INSTA_UPDATE=always"),
    }
}

#[test]
#[ignore = "needs Helm; run scripts/test deploy"]
fn the_defaults_are_the_three_pools() {
    let release = render(json!({}));
    assert_eq!(release.route("ppo"), json!(["ci-rl", "r.example.com/ml/train-cuda:7"]));
    assert_eq!(release.route("cnn"), json!(["ci-training", "r.example.com/ml/train-cudnn:7"]));
    let config = release.config();
    assert_eq!(config["kinds"]["cpu"]["pools"], json!(["ci-compile-cpu"]));
    assert_eq!(
        config["pools"]["ci-rl"]["selector"],
        json!({"k8s.scaleway.com/pool-name": "ci-rl"})
    );
    assert_eq!(config["kubernetes"]["namespace"], "ml-jobs");
    assert_eq!(config["kubernetes"]["network_policies"], true);
    assert_eq!(release.get("Role", "stoker")["rules"][2]["resources"], json!(["networkpolicies"]));
    // Nothing scales, so nothing is cordoned.
    assert_eq!(
        release.get("ClusterRole", "ml:stoker")["rules"],
        json!([{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list", "watch"]}])
    );
}

#[test]
#[ignore = "needs Helm; run scripts/test deploy"]
fn nodes_may_be_deleted_where_an_autoscaler_adds_them() {
    let verbs = |rbac: Value| {
        let pools = json!({"ci-rl": {"provider": {"type": "autoscaler"}, "max": 1}});
        let release = render(json!({"config": {"pools": pools}, "rbac": rbac}));
        release.get("ClusterRole", "ml:stoker")["rules"][1]["verbs"].clone()
    };
    assert_eq!(verbs(json!({})), json!(["get", "patch", "delete"]));
    assert_eq!(verbs(json!({"deleteNodes": false})), json!(["get", "patch"]));
}

#[test]
#[ignore = "needs Helm; run scripts/test deploy"]
fn everything_that_calls_the_dispatcher_uses_tls_unless_that_is_turned_off() {
    let apis = ["--api-versions", "monitoring.coreos.com/v1,traefik.io/v1alpha1"];
    for (tls, scheme) in [(json!({}), "https"), (json!({"enabled": false}), "http")] {
        let values = json!({"tls": tls, "ingress": {"host": "stoker.example.com"}});
        let release = Release::of(template("ml", values, &apis));
        assert_eq!(release.config()["worker_url"], format!("{scheme}://stoker.ml.svc:7117"));
        let annotations = &release.get("Ingress", "stoker")["metadata"]["annotations"];
        assert_eq!(
            annotations["nginx.ingress.kubernetes.io/backend-protocol"],
            scheme.to_uppercase()
        );
        let endpoint = &release.get("ServiceMonitor", "stoker")["spec"]["endpoints"][0];
        let has_transport = release.0.iter().any(|it| it["kind"] == "ServersTransport");
        let is_secure = [
            has_transport,
            endpoint["scheme"] == "https",
            release.config()["nats"]["tls"].is_object(),
        ];
        assert_eq!(is_secure, [scheme == "https"; 3]);
    }
}

#[test]
#[ignore = "needs Helm; run scripts/test deploy"]
fn the_operator_s_config_wins_over_the_chart_s() {
    let release = render(json!({
        "nats": {"builtIn": false},
        "config": {
            "nats": {"url": "nats://own:4222"},
            "link_lifetime": null,
            "pools": {"ci-rl": null, "ci-training": {"selector": {"gpu": "l40s"}}},
            "kinds": {"rl": {"image": "own:1"}},
        },
    }));
    assert_eq!(release.route("ppo"), json!(["ci-training", "own:1"]));
    let config = release.config();
    assert_eq!(config["pools"]["ci-training"]["selector"], json!({"gpu": "l40s"}));
    assert_eq!(config["nats"], json!({"url": "nats://own:4222"}));
    assert_eq!(config.get("link_lifetime"), Some(&Value::Null));
    assert!(release.0.iter().all(|it| it["kind"] != "StatefulSet"));
}

#[test]
#[ignore = "needs Helm; run scripts/test deploy"]
fn a_mistake_in_the_values_is_named_before_anything_is_installed() {
    for (values, complaint) in [
        (json!({"images": {"registry": ""}}), "images.registry is required"),
        (json!({"ingres": {}}), "'ingres' not allowed"),
        (json!({"config": {"pools": {"ci-rl": {"maks": 2}}}}), "'maks' not allowed"),
        (json!({"config": {"pools": {"ci-rl": {"max": "many"}}}}), "/config/pools/ci-rl/max"),
        (json!({"config": {"nats": {"url": "nats://own"}}}), "set nats.builtIn to false"),
        (json!({"replicas": 2}), "needs config.failover"),
        (json!({"existingKeys": "own"}), "give tls.secret too"),
        (json!({"tls": {"enabled": false, "secret": "own"}}), "remove one"),
        (json!({"jobs": {"namespace": "ml"}}), "jobs.namespace must differ"),
    ] {
        template("ml", values, &[]).exited(1).saying(complaint);
    }
}

#[test]
#[ignore = "needs the lab; run scripts/test deploy"]
fn with_everything_on_the_api_server_takes_it_and_no_secret_is_outside_a_secret() {
    let corner = Corner::new();
    let jobs = Corner::new();
    let values = json!({
        "images": {"login": {"user": "puller", "password": "hunter2"}},
        "secrets": {"hf-token": "hunter2"},
        "jobs": {"namespace": jobs.namespace, "createNamespace": false},
        "ingress": {"host": "stoker.example.com", "className": "traefik"},
        "networkPolicy": {"clients": [{"podSelector": {}}], "natsClients": [{"podSelector": {}}]},
        "monitoring": {"labels": {"release": "monitoring"}, "runbookUrl": "https://example.com/run"},
        "config": {"currency": "USD", "failover": {}},
        "replicas": 2,
        "tls": {"secret": "own-tls"},
    });
    let flags = ["--api-versions", "monitoring.coreos.com/v1"];
    let release = Release::of(template(&corner.namespace, values, &flags));
    for object in &release.0 {
        assert!(!object.to_string().contains("hunter2"), "{object}");
        // The lab has no Prometheus operator.
        if object["apiVersion"] != "monitoring.coreos.com/v1" {
            let is_for_jobs = object["metadata"]["namespace"] == jobs.namespace;
            let create = "create --dry-run=server --validate=strict --filename -";
            if is_for_jobs { &jobs } else { &corner }.kubectl_with(create, &object.to_string());
        }
    }

    assert_eq!(release.config()["public_url"], "https://stoker.example.com");
    let ingress = &release.get("Ingress", "stoker")["spec"];
    assert_eq!(
        ingress["tls"],
        json!([{"hosts": ["stoker.example.com"], "secretName": "stoker-tls"}])
    );
    assert!(!ingress.to_string().contains("/metrics"));

    let (monitor, service) =
        (release.get("ServiceMonitor", "stoker"), release.get("Service", "stoker"));
    assert_eq!(monitor["metadata"]["labels"]["release"], "monitoring");
    for (label, value) in monitor["spec"]["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&service["metadata"]["labels"][label], value);
    }
    let alert = &release.get("PrometheusRule", "stoker")["spec"]["groups"][0]["rules"][0];
    assert_eq!(alert["annotations"]["runbook_url"], "https://example.com/run#stokerdown");
    let dashboards = &release.get("ConfigMap", "stoker-dashboards")["data"];
    assert_eq!(dashboards.as_object().unwrap().len(), 3);
    assert_has(dashboards["stoker-cost.json"].as_str().unwrap(), "currencyUSD");
}
