//! Pulls, digests, windows and announcements.

use std::time::SystemTime;

use serde_json::{Value, json};
use stoker_common::{Duration, Timestamp};

use super::{node_when, on_command, pool, seconds, text, until_no_nodes};
use crate::support::lab::{Corner, HUB, REGISTRY, lab, pulls};
use crate::support::nats::Nats;
use crate::support::proxy::Proxy;
use crate::support::{Server, assert_has, eventually, gate, reasons, run_with_input, until};

fn warm_node(server: &Server) -> Value {
    node_when(server, "a node is warm", |node| node["warm"] == true && node["ready"] == true)
}

#[track_caller]
fn assert_starts_warm(server: &Server) {
    let job = server.finished(&server.submit(json!({"command": "true"})));
    assert_eq!(reasons(&job), ["completed"]);
    assert_eq!(["queue", "boot", "pull"].map(|part| seconds(&job, part)), [0.0; 3]);
    let pulled = pulls(text(&job["attempts"][0]["node"]).trim_start_matches("node-"));
    assert_eq!(pulled.iter().filter(|image| image.contains("train-cuda")).count(), 1, "{pulled:?}");
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_job_that_was_announced_waits_for_no_boot_and_no_pull() {
    let (corner, nats) = (Corner::new(), Nats::start());
    let server = corner.serve(|config| {
        on_command(&corner, config);
        config["nats"] = json!({"url": nats.url});
    });
    let id = server.stoker(&["warm", "rl", "--in", "8m", "--for", "20m"]).succeeded().stdout;
    warm_node(&server);
    assert_starts_warm(&server);
    server.stoker(&["warm", "--cancel", id.trim()]).succeeded();
    until_no_nodes(&server);

    nats.publish("stoker.warm.ml", json!({"model": "ppo", "key": "pipeline-7"}));
    warm_node(&server);
    assert_has(&server.stoker(&["warm", "--list"]).stdout, "pipeline-7 of ml");
    server.stoker(&["warm", "--cancel", "pipeline-7", "--project", "ml"]).succeeded();
    until_no_nodes(&server);
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_job_inside_a_window_waits_for_no_boot_and_no_pull() {
    let corner = Corner::new();
    let opens = (Timestamp::from(SystemTime::now()) - Duration::minutes(1)).to_string();
    let cron = format!("{} {} * * *", &opens[14..16], &opens[11..13]);
    let mut server = corner.serve(|config| {
        on_command(&corner, config);
        config["pools"]["ci-rl"]["warm"] = json!([{"cron": cron, "for": "30m"}]);
    });
    warm_node(&server);
    assert_starts_warm(&server);
    assert_eq!(pool(&server, "ci-rl")["nodes"][0]["release_at"], Value::Null);

    // A pool that is renamed would leave its node billing.
    let config = server.read("stoker.yaml");
    server.kill();
    server.write("stoker.yaml", config.replace("ci-rl", "l4"));
    run_with_input(&mut server.serve_command(), "").exited(123).saying("is paying for node");
    server.write("stoker.yaml", config);
    server.restart();
    server.stoker(&["pools", "drain", "ci-rl"]).succeeded();
    until_no_nodes(&server);
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f28_a_new_node_pulls_its_driver_first_then_the_job_s_image_and_then_the_rest() {
    let mut corner = Corner::new();
    // It has no shell, and Stoker is not told that it has the worker.
    let shell_less = format!("{REGISTRY}/stoker-worker:1");
    let server = corner.serve(|config| {
        config["kubernetes"]["driver_pods"] = json!({"app": "lab-driver"});
        config["pools"]["ci-rl"]["images"] =
            json!([format!("{REGISTRY}/train-cudnn:12"), shell_less]);
    });
    let id = server.submit(json!({"command": gate("go")}));
    let number = corner.node("ci-rl", 0);
    server.job_when(&id, "it counts on the node", |job| job["reason"] == "node_booting");
    assert_eq!(pool(&server, "ci-rl")["nodes"][0]["pulling"], Value::Null);

    lab(&["driver", &number, "0", "0"]);
    until("the job's image is pulled", || {
        pulls(&number).iter().any(|it| it.contains("train-cuda"))
    });
    assert!(!pulls(&number).iter().any(|it| it.contains("train-cudnn")));
    lab(&["gpus", &number, "1"]);
    warm_node(&server);
    let order: Vec<_> = pulls(&number)
        .iter()
        .map(|it| it.split(['/', ':', '@']).nth(2).unwrap().to_owned())
        .collect();
    assert_eq!(order[..4], ["gpu-driver", "stoker-worker", "train-cuda", "train-cudnn"]);
    server.write("go", "");
    until("the pulls' pods are gone", || {
        corner.kubectl("get pods --selector stoker/task --output name").is_empty()
    });
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f26_a_job_runs_what_its_tag_meant_when_it_was_accepted() {
    let mut corner = Corner::new();
    corner.node("ci-rl", 1);
    let (name, registry) =
        (format!("{}:latest", corner.namespace), Proxy::new(&format!("{HUB}:5002"), REGISTRY));
    let image = format!("{}/{name}", registry.address);
    lab(&["image", &name, "1"]);
    let mut server = corner.serve(|config| {
        config["kinds"]["rl"]["image"] = image.clone().into();
        config["registries"][registry.address.to_string()] = json!({"plain_http": true});
    });
    warm_node(&server);
    let run = |server: &Server, id: &str| (server.finished(id), server.log(id));
    let submit = |server: &Server| server.submit(json!({"command": "wc -c </noise"}));

    lab(&["image", &name, "2"]);
    let (job, log) = run(&server, &submit(&server));
    assert_eq!((log.as_str(), seconds(&job, "pull") > 0.0), ("2097152\n", true));

    // With the registry down, the tag is still taken to mean what the node has.
    registry.set_open(false);
    server.restart();
    let (cached, _) = run(&server, &submit(&server));
    assert_eq!(
        (&cached["image_digest"], reasons(&cached)),
        (&job["image_digest"], vec!["completed"])
    );
    assert_has(text(&cached["image_warning"]), "going by the digest that it last had");
    registry.set_open(true);

    lab(&["image", &name, "3"]);
    let again = server.stoker(&["retry", text(&job["id"])]).succeeded().stdout;
    assert_eq!(run(&server, again.trim()).1, "2097152\n");
    assert_eq!(run(&server, &submit(&server)).1, "3145728\n");
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn a_missing_image_is_refused_before_a_node_is_bought_and_a_private_one_is_signed_in_for() {
    let (corner, nats) = (Corner::new(), Nats::start());
    let private = format!("{HUB}:5443");
    let secrets = crate::support::Desk::new();
    secrets.write("password", "lab-password");
    let mut server = corner.serve(|config| {
        on_command(&corner, config);
        config["nats"] = json!({"url": nats.url});
        let password = json!({"file": secrets.path("password")});
        config["registries"][&private] =
            json!({"plain_http": true, "user": "lab", "password": password});
    });
    let submit = |server: &Server, image: &str| {
        server.stoker(&["submit", "-o", "json", "--model", "ppo", "--image", image, "--", "true"])
    };
    for host in [REGISTRY, &private] {
        for missing in [format!("{host}/train-cuda:13"), format!("{host}/nothing:1")] {
            submit(&server, &missing).exited(123).saying("is not in its registry");
            server
                .stoker(&["warm", "rl", "--image", &missing])
                .exited(123)
                .saying("is not in its registry");
        }
    }
    nats.publish(
        "stoker.submit.ml",
        json!({"model": "ppo", "command": "true", "image": format!("{REGISTRY}/nothing:1")}),
    );
    let rejected = eventually("it is rejected", || nats.stored("STOKER_REJECTED").pop());
    assert_has(text(&rejected.1["detail"]), "is not in its registry");
    assert_eq!((pool(&server, "ci-rl")["nodes"].clone(), server.jobs()), (json!([]), vec![]));

    server.stoker(&["pools", "pause", "ci-rl"]).succeeded();
    let digest = |host: &str| {
        submit(&server, &format!("{host}/train-cuda:12")).succeeded().objects()[0]["image_digest"]
            .clone()
    };
    assert!(digest(&private).is_string() && digest(&private) == digest(REGISTRY));
    secrets.write("password", "hunter2");
    server.restart();
    submit(&server, &format!("{private}/train-cudnn:12")).exited(123).saying("denies access");
    assert!(!server.read("serve.err").contains("hunter2"));
}

#[test]
#[ignore = "needs the lab; run scripts/test scaling"]
fn f27_an_image_that_is_removed_from_a_node_is_pulled_again() {
    let mut corner = Corner::new();
    let number = corner.node("ci-rl", 1);
    let server = corner.serve(|_| {});
    let images = || corner.get(&format!("node node-{number}"))["status"]["images"].to_string();
    until("the node lists the image", || images().contains("train-cuda"));
    lab(&["forget", &number, "train-cuda"]);
    node_when(&server, "the node is cold", |node| node["warm"] == false);
    warm_node(&server);
    assert_eq!(pulls(&number).iter().filter(|it| it.contains("train-cuda")).count(), 2);
}
