//! The files that set the back ends up.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Desk, accepted_by, assert_has, in_repository, run_with_input, text};

#[test]
#[ignore = "needs ParallelCluster's Python package; run scripts/test backends"]
fn parallelcluster_s_own_schema_accepts_the_cluster_and_stoker_its_pools() {
    let folder = in_repository("deploy/parallelcluster");
    let cluster = std::fs::read_to_string(folder.join("cluster.yaml")).unwrap();
    accepted_by("parallelcluster_schema.py", &[], &cluster);
    for (_, script) in
        cluster.lines().filter_map(|it| it.split_once("Script: s3://your-bucket/stoker/"))
    {
        assert!(folder.join(script).exists(), "{script}");
    }
    let config = folder.join("stoker.yaml");
    Desk::new().stoker(&["validate", "--config", config.to_str().unwrap()]).succeeded();
}

/// Azure's provider is not used: the files that name no resource are run alone.
#[test]
#[ignore = "needs OpenTofu; run scripts/test backends"]
fn terraform_gives_a_pool_that_stoker_takes_and_warns_before_its_url_expires() {
    let desk = Desk::new();
    for name in ["variables.tf", "settings.tf"] {
        let path = in_repository("deploy/terraform/azure-batch").join(name);
        desk.write(name, std::fs::read(path).unwrap());
    }
    desk.write("made.tf", r#"locals { endpoint = "ml0.westeurope.batch.azure.com" }"#);
    let expires = "2020-01-31T00:00:00Z";
    let variables =
        json!({"name": "ml0", "worker_path": "w", "images": [], "bootstrap_url_expires": expires});
    desk.write("terraform.tfvars.json", variables.to_string());
    let tofu = |arguments: [&str; 2]| {
        let mut command = Command::new("tofu");
        command.args(arguments).arg("-no-color").current_dir(desk.path(""));
        run_with_input(&mut command, "").succeeded().stdout
    };
    assert_has(&tofu(["apply", "-auto-approve"]), &format!("No node can start after {expires}"));
    let outputs: Value = serde_json::from_str(&tofu(["output", "-json"])).unwrap();
    let pools = text(&outputs["stoker_config"]["value"]);
    desk.write("stoker.yaml", format!("{pools}kinds: {{rl: {{pools: [azure], image: i}}}}"));
    desk.stoker(&["validate", "--config", "stoker.yaml"]).succeeded();
}
