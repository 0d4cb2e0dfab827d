//! Terraform's output, through the chart, into Stoker. Scaleway's provider is not used: the files
//! that name no resource are run alone, with stand-ins for what the others would make.

use std::process::Command;

use serde_json::{Value, json};

use super::{Release, helm};
use crate::support::{Desk, Ran, in_repository, run_with_input, text};

const MADE: &str = r#"
locals {
  made = {
    cluster_id = "fr-par/00000000-0000-0000-0000-000000000000"
    registry   = "r.example.com/ml"
    bucket     = "stoker-0000"
    access_key = "SCW0"
    secret_key = "hunter2"
    pull_key   = "hunter3"
  }
}
output "helm_values" { value = yamlencode(local.helm_values) }
output "pools" { value = merge(local.always_on_pools, local.pools_from_zero) }
"#;

fn tofu(desk: &Desk, arguments: &[&str]) -> Ran {
    let mut command = Command::new("tofu");
    run_with_input(command.args(arguments).arg("-no-color").current_dir(desk.path("")), "")
}

fn apply(variables: Value) -> (Desk, Ran) {
    let desk = Desk::new();
    for name in ["variables.tf", "pools.tf", "values.tf"] {
        let path = in_repository("deploy/terraform/kapsule").join(name);
        desk.write(name, std::fs::read(path).unwrap());
    }
    desk.write("made.tf", MADE);
    desk.write("terraform.tfvars.json", variables.to_string());
    let ran = tofu(&desk, &["apply", "-auto-approve"]);
    (desk, ran)
}

/// Each Kapsule pool's type and limit, and the release.
fn deploy(variables: Value) -> (Value, Release) {
    let (desk, ran) = apply(variables);
    ran.succeeded();
    let outputs: Value = serde_json::from_str(&tofu(&desk, &["output", "-json"]).stdout).unwrap();
    let pools = outputs["pools"]["value"].as_object().unwrap().iter();
    let pools = pools.map(|(name, it)| (name, json!([it["node_type"], it["max_size"]])));
    let values = outputs["helm_values"]["value"].as_str().unwrap();
    (pools.collect(), Release::of(helm(&["template", "--kube-version", "1.36.0"], "ml", values)))
}

#[test]
#[ignore = "needs OpenTofu and Helm; run scripts/test deploy"]
fn the_defaults_give_a_config_with_three_pools_that_scale() {
    let (pools, release) = deploy(json!({}));
    let expected = json!({
        "services": ["DEV1-M", 2],
        "ci-rl": ["L4-1-24G", 1],
        "ci-training": ["L40S-1-48G", 1],
        "ci-compile-cpu": ["POP2-32C-128G", 1],
    });
    assert_eq!(pools, expected);
    assert_eq!(release.route("ppo")[0], "ci-rl");
    assert_eq!(release.route("cnn")[0], "ci-training");
    assert_eq!(release.config()["pools"]["ci-rl"]["provider"]["type"], "scaleway");
    assert_eq!(release.config()["pools"]["ci-rl"]["pulls"], "parallel");
    assert!(!release.config_text().contains("hunter"));
    assert_eq!(
        release.get("ClusterRole", "ml:stoker")["rules"][1]["verbs"],
        json!(["get", "patch"])
    );
    // Each file that the config names is in the Secret that is mounted there.
    let files: Vec<_> = release.config_text().split("/etc/stoker/secrets/").skip(1).collect();
    assert!(!files.is_empty());
    for name in files.iter().filter_map(|rest| rest.lines().next()) {
        assert!(release.get("Secret", "stoker")["data"][name].is_string(), "{name}");
    }
}

#[test]
#[ignore = "needs OpenTofu and Helm; run scripts/test deploy"]
fn pools_are_switched_and_resized() {
    let (pools, release) = deploy(json!({
        "ci_rl": {"enabled": false},
        "ci_compile_cpu": {"enabled": false},
        "ci_training": {"node_type": "H100-1-80G", "max_size": 3},
        "gitlab": {"enabled": true},
        "dev": {"enabled": true},
    }));
    let expected = json!({
        "services": ["DEV1-M", 2],
        "ci-training": ["H100-1-80G", 3],
        "gitlab": ["DEV1-L", 1],
        "dev": ["GP1-L", 1],
    });
    assert_eq!(pools, expected);
    assert_eq!(release.route("ppo")[0], "ci-training");
    let pool = &release.config()["pools"]["ci-training"];
    assert_eq!((&pool["max"], &pool["node"]["gpu_memory"]), (&json!(3), &json!("80GB")));
}

#[test]
#[ignore = "needs OpenTofu and Helm; run scripts/test deploy"]
fn a_pool_s_slices_reach_its_nodes_label_the_device_plugin_and_stoker() {
    let variables = json!({"ci_rl": {"gpu_slices": 4}});
    let (desk, (_, release)) = (apply(variables.clone()).0, deploy(variables));
    let pools: Value =
        serde_json::from_str(&tofu(&desk, &["output", "-json", "pools"]).stdout).unwrap();
    let (label, entry) = text(&pools["ci-rl"]["tags"][0]).rsplit_once('=').unwrap();
    assert_eq!(
        (label, &pools["ci-training"]["tags"]),
        ("noprefix=nvidia.com/device-plugin.config", &json!([]))
    );
    let map = release.get("ConfigMap", "stoker-time-slicing");
    let plugin: Value = serde_saphyr::from_str(text(&map["data"][entry])).unwrap();
    assert_eq!(
        plugin["sharing"]["timeSlicing"]["resources"],
        json!([{"name": "nvidia.com/gpu", "replicas": 4}])
    );
    assert_eq!(map["metadata"]["namespace"], "kube-system");
    assert_eq!(release.config()["pools"]["ci-rl"]["gpu_sharing"], json!({"slices": 4}));
    assert_eq!(release.route("ppo")[0], "ci-rl");
}

#[test]
#[ignore = "needs OpenTofu and Helm; run scripts/test deploy"]
fn the_keys_last_30_days_are_a_warning_and_stoker_is_told_of_their_end() {
    let today = stoker_common::Timestamp::from(std::time::SystemTime::now());
    let [soon, later] =
        [29, 31].map(|days| today + stoker_common::Duration::minutes(days * 24 * 60));
    for (end, is_told) in [(Some(soon), true), (Some(later), false), (None, false)] {
        let said = apply(json!({"keys_expire_at": end})).1.succeeded().stdout;
        assert_eq!(said.contains("The API keys expire"), is_told, "{said}");
    }
    let (_, release) = deploy(json!({"keys_expire_at": later}));
    assert_eq!(release.config()["pools"]["ci-rl"]["provider"]["key_expires_at"], json!(later));
    assert_eq!(release.route("ppo")[0], "ci-rl");
}

#[test]
#[ignore = "needs OpenTofu; run scripts/test deploy"]
fn a_bad_variable_is_refused_with_its_fix() {
    for (variables, complaint) in [
        (json!({"kubernetes_version": "1.33"}), "must be 1.34 or later"),
        (json!({"keys_expire_at": "2028"}), "keys_expire_at must be a time"),
        (json!({"zone": "fr-par"}), "zone must be a zone"),
        (json!({"ci_rl": {"node_type": "L5"}}), "ci_rl.node_type is not a type"),
        (json!({"ci_training": {"max_size": 0}}), "ci_training.max_size must be 1 or more"),
    ] {
        apply(variables).1.exited(1).saying(complaint);
    }
}
