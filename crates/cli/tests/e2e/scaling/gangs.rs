//! Real PyTorch across two nodes.

use std::process::Command;

use serde_json::{Value, json};

use super::{on_command, until_no_nodes};
use crate::support::lab::{Corner, ddp_job, tool};
use crate::support::{Desk, assert_has, gate, in_repository, reasons, run_with_input, text};

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn torchrun_trains_on_two_nodes_from_zero_loses_one_resumes_and_passes_its_gate() {
    let (corner, volume) = (Corner::new(), Desk::new());
    let server = corner.serve(|config| {
        on_command(&corner, config);
        config["kubernetes"]["network_policies"] = true.into();
        let pool = &mut config["pools"]["ci-rl"];
        (pool["node"]["memory"], pool["idle_timeout"]) = ("4Gi".into(), "20s".into());
        pool["checkpoints"] = json!({"hostPath": {"path": volume.path("")}});
        // This spares each node the pull of an image with PyTorch in it.
        let libraries = format!("/lib/{}-linux-gnu", std::env::consts::ARCH);
        for (name, path) in [("torch", tool("torch")), ("libraries", libraries)] {
            let spec = &mut pool["template"]["spec"];
            push(&mut spec["volumes"], json!({"name": name, "hostPath": {"path": path}}));
            let mount = json!({"name": name, "mountPath": path, "readOnly": true});
            push(&mut spec["containers"][0]["volumeMounts"], mount);
        }
    });
    let file = "/desk/epochs-$STOKER_ATTEMPT";
    server.write("epochs-1", "1000000");
    let id = server.submit(ddp_job(&format!("{}; epochs=$(cat {file})", gate(file))));
    let job = server.job_when(&id, "it trains", |job| job["progress"]["step"].is_number());

    // The lab enforces no policy, so this is what they say.
    let gang = json!([{"podSelector": {"matchLabels": {"stoker/gang": format!("{id}-1")}}}]);
    let policy = &corner.get(&format!("networkpolicy stoker-{id}-1-r1"))["spec"];
    assert_eq!(
        [&policy["ingress"], &policy["egress"]],
        [&json!([{"from": gang}]), &json!([{"to": gang}])]
    );
    let selected = |(label, value): (&str, &Value)| {
        corner.kubectl(&format!("get pods --selector {label}={} --output name", text(value)))
    };
    let own = ("stoker/attempt", &policy["podSelector"]["matchLabels"]["stoker/attempt"]);
    let pods =
        [own, ("stoker/gang", &gang[0]["podSelector"]["matchLabels"]["stoker/gang"])].map(selected);
    assert_eq!(pods.map(|it| it.lines().count()), [1, 2]);

    let lost = text(&job["attempts"][0]["ranks"][1]["node"]);
    // The cloud takes the machine away, and rank 0 feels that before the cluster does.
    let mut provider = Command::new(in_repository("scripts/lab-provider"));
    run_with_input(provider.arg("release").env("STOKER_NODE", lost), "").succeeded();
    server.running(&id, 2);
    let log = server.stoker(&["logs", &id, "--rank", "0", "--attempt", "1"]).stdout;
    let saved = log.matches("::progress").count();
    server.write("epochs-2", (saved + 60).to_string());
    let job = server.finished(&id);
    assert_eq!(
        (reasons(&job), &job["gates"][0]["passed"]),
        (vec!["node_lost", "completed"], &json!(true)),
        "{job:#}"
    );
    assert_has(text(&job["attempts"][0]["message"]), &format!("rank 1 on {lost}: "));
    let log = server.stoker(&["logs", &id, "--attempt", "2"]).stdout;
    assert_has(&log, "[rank 1] Process 1 of 2\n[rank 1] Resuming at epoch ");
    assert!(!log.contains(r#""step": 1,"#));
    assert_has(&server.stoker(&["outputs", &id]).succeeded().stdout, "model.pt");
    until_no_nodes(&server);
    crate::support::until("its policies are gone", || {
        corner.kubectl("get networkpolicies --output name").is_empty()
    });
}
