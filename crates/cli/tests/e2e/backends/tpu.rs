//! Against a fake of Cloud TPU.

use serde_json::json;

use super::{examined, serve, submit, until_none};
use crate::support::tpu::{Stock, Tpus};
use crate::support::{Desk, accepted_by, assert_has, gate, reasons, text, until};

#[test]
#[ignore = "needs the lab and Google's Python SDK; run scripts/test backends"]
fn a_zone_with_no_capacity_is_passed_over_and_google_s_sdk_agrees_with_it_all() {
    let tpus = Tpus::start();
    tpus.project().stock.insert("europe-west4-a", Stock::None);
    tpus.project().throttled = 2;
    let server = serve(Desk::new(), tpus.pool());
    assert_has(
        text(&examined(&server, "executor")["message"]),
        "has europe-west4-a, europe-west4-b",
    );
    let id = submit(&server, &gate("go"));
    let is_there = |node: &str| node.ends_with(".europe-west4-b");
    server.job_when(&id, "its zone is known", |job| is_there(text(&job["attempts"][0]["node"])));
    server.write("go", "");
    assert_eq!(reasons(&server.finished(&id)), ["completed"]);
    until_none(|| tpus.leftovers());
    let changes = std::mem::take(&mut tpus.project().changes);
    assert_eq!(
        changes,
        ["create europe-west4-a", "create europe-west4-b", "delete europe-west4-b"]
    );

    tpus.project().stock.insert("europe-west4-b", Stock::None);
    let id = submit(&server, "true");
    let job = server.job_when(&id, "it says why", |job| job["reason"] == "out_of_stock");
    assert_has(text(&job["message"]), "no more capacity in the zone europe-west4-b");
    server.stoker(&["cancel", &id]).succeeded();
    assert_eq!(server.finished(&id)["cost"]["amount"], 0.0);

    tpus.project().stock.insert("europe-west4-b", Stock::Stuck);
    let id = submit(&server, "true");
    server.job_when(&id, "it is being made", |job| {
        job["message"] == "making a TPU in europe-west4-b"
    });
    until("it is asked about", || {
        let target = tpus.project().polled["metadata"]["target"].clone();
        text(&target).ends_with(&format!("west4-b/nodes/stoker-{id}-1"))
    });
    server.stoker(&["cancel", &id]).succeeded();
    until("that is cancelled", || tpus.project().changes.contains(&"cancel europe-west4-b".into()));
    until_none(|| tpus.leftovers());

    tpus.project().stock.remove("europe-west4-b");
    let (request, key) = {
        let project = tpus.project();
        (project.last_request.clone(), project.docker.desk.path("key.json"))
    };
    accepted_by("tpu_sdk.py", &[&tpus.url, key.to_str().unwrap()], &request);
}

#[test]
#[ignore = "needs the lab; run scripts/test backends"]
fn with_a_zone_down_a_vm_that_cannot_start_says_why_and_an_orphan_is_found_in_any_zone() {
    let tpus = Tpus::start();
    tpus.project().stock.insert("europe-west4-a", Stock::Down);
    let mut pool = tpus.pool();
    pool["tpu"]["bootstrap"] = "echo \"the bucket's gone\"; false; echo never".into();
    let mut server = serve(Desk::new(), pool);
    let id = submit(&server, "true");
    let job =
        server.job_when(&id, "it has failed once", |job| !job["attempts"][0]["reason"].is_null());
    assert_eq!(job["attempts"][0]["message"], "did not start: the bucket's gone");
    server.stoker(&["cancel", &id]).succeeded();
    until_none(|| tpus.leftovers());

    server.kill();
    let request: serde_json::Value = serde_json::from_str(&tpus.project().last_request).unwrap();
    let mut theirs = request["labels"].clone();
    theirs["stoker-instance"] = "another".into();
    let name = |id| format!("projects/ml/locations/asia-east1-c/nodes/{id}");
    for (id, labels) in [("bare", &json!({})), ("orphan", &request["labels"]), ("theirs", &theirs)]
    {
        let node = json!({"name": name(id), "state": "READY", "labels": labels});
        tpus.project().nodes.insert(name(id), node);
    }
    server.restart();
    until("the orphan has gone", || tpus.leftovers() == [name("bare"), name("theirs")]);
}
