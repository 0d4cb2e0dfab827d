//! Signing in to NATS, and the example of permissions for it.

use std::process::Command;

use async_nats::jetstream::{self, consumer::pull};
use async_nats::{Client, ConnectOptions, Event};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use futures::StreamExt;
use nkeys::KeyPair;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::support::certificates::{Authority, host_of};
use crate::support::{Desk, Process, Server, block_on, eventually, in_repository, private_address};

fn nats_server(
    desk: &Desk,
    address: &str,
    config: &std::path::Path,
    variables: &[(&str, String)],
) -> Process {
    let (host, port) = address.split_once(':').unwrap();
    let mut server = Command::new("nats-server");
    server
        .args(["--addr", host, "--port", port, "--config"])
        .arg(config)
        .current_dir(desk.path(""));
    desk.start("nats", server.envs(variables.iter().cloned()))
}

/// A client, and what the server has refused it.
fn connect(
    url: &str,
    authority: &Authority,
    project: &str,
) -> (Client, mpsc::UnboundedReceiver<String>) {
    let (refuse, refusals) = mpsc::unbounded_channel();
    let client = eventually("NATS answers", || {
        let refuse = refuse.clone();
        let options =
            ConnectOptions::with_user_and_password(project.into(), format!("{project}-password"))
                .add_root_certificates(authority.path("ca.crt").into())
                .custom_inbox_prefix(format!("_INBOX_{project}"))
                .event_callback(move |event| {
                    if let Event::ServerError(error) = event {
                        let _ = refuse.send(error.to_string());
                    }
                    async {}
                });
        block_on(options.connect(url)).ok()
    });
    (client, refusals)
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn with_the_example_s_permissions_a_project_reaches_only_its_own() {
    let (desk, authority, address) = (Desk::new(), Authority::new(), private_address());
    authority.issue("nats", &host_of(&address));
    let mut variables = vec![
        ("NATS_CERTIFICATE", authority.path("nats.crt")),
        ("NATS_KEY", authority.path("nats.key")),
    ];
    variables.extend(
        [
            ("STOKER_PASSWORD", "stoker"),
            ("VISION_PASSWORD", "vision"),
            ("SPEECH_PASSWORD", "speech"),
        ]
        .map(|(name, user)| (name, format!("{user}-password"))),
    );
    variables.iter_mut().for_each(|(_, value)| *value = format!("'{value}'"));
    let _nats =
        nats_server(&desk, &address, &in_repository("examples/nats/permissions.conf"), &variables);
    desk.write("password", "stoker-password");
    desk.write("key", "ab".repeat(32));
    let url = format!("tls://{address}");
    let config = json!({
        "worker_url": "http://127.0.0.1:9",
        "nats": {"url": url, "user": "stoker", "password": {"file": desk.path("password")}, "tls": {"ca": authority.path("ca.crt")}},
        "failover": {"stream_replicas": 1},
        "local": {"trust_projects": true},
        "storage": {"path": desk.path("objects")},
        "encryption_key": {"file": desk.path("key")},
    });
    let server = Server::local(&config.to_string(), &[]);
    server.log_has("taking jobs from NATS");

    let (client, mut refusals) = connect(&url, &authority, "vision");
    let job = r#"{"model": "ppo", "command": "true"}"#;
    block_on(async {
        let jetstream = jetstream::new(client.clone());
        let follow = |filter: &str| {
            let config = pull::Config {
                name: Some("vision".into()),
                filter_subject: filter.into(),
                ..Default::default()
            };
            jetstream.create_consumer_on_stream(config, "STOKER_EVENTS")
        };
        // Any client can have an acknowledgement sent anywhere, even among the commits.
        client
            .publish_with_reply("stoker.submit.vision", "_STOKER.commits", job.into())
            .await
            .unwrap();
        jetstream.publish("stoker.submit.vision", job.into()).await.unwrap().await.unwrap();
        let mut events = follow("stoker.events.vision.>").await.unwrap().messages().await.unwrap();
        for _ in 0..8 {
            events.next().await.unwrap().unwrap().double_ack().await.unwrap();
        }
        let widened = json!({"stream_name": "STOKER_EVENTS", "config": {"name": "vision", "filter_subject": "stoker.events.>"}});
        let own = "$JS.API.CONSUMER.CREATE.STOKER_EVENTS.vision.stoker.events.vision.>";
        let answer = client.request(own, widened.to_string().into()).await.unwrap();
        assert!(serde_json::from_slice::<Value>(&answer.payload).unwrap()["error"].is_object());

        for subject in [
            "stoker.submit.speech",
            "stoker.cancel.speech",
            "stoker.warm.speech",
            "stoker.events.vision.forged",
            "_STOKER.commits",
            "$JS.API.STREAM.MSG.GET.STOKER_REQUESTS",
            "$JS.API.STREAM.PURGE.STOKER_COMMITS",
            "$JS.API.CONSUMER.CREATE.STOKER_EVENTS.vision.stoker.events.speech.x",
            "$JS.API.CONSUMER.MSG.NEXT.STOKER_EVENTS.speech",
        ] {
            client.publish(subject, job.into()).await.unwrap();
            assert!(
                refusals.recv().await.unwrap().to_lowercase().contains(&subject.to_lowercase())
            );
        }
        for subject in
            ["stoker.events.speech.>", "stoker.submit.speech", "_INBOX.>", "_INBOX_speech.>", ">"]
        {
            let _subscriber = client.subscribe(subject).await.unwrap();
            assert!(
                refusals
                    .recv()
                    .await
                    .unwrap()
                    .to_lowercase()
                    .contains("violation for subscription")
            );
        }
    });
    let jobs = server.jobs();
    assert!(
        jobs.len() == 2
            && jobs.iter().all(|job| job["project"] == "vision" && job["state"] == "succeeded")
    );
    assert!(!server.read("serve.err").contains("taken the lead"));
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let body = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "name": "test", "iat": 1, "nats": claims});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), body]
        .map(|it| BASE64.encode(it.to_string()));
    let signed = parts.join(".");
    format!("{signed}.{}", BASE64.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[test]
#[ignore = "needs nats-server; run scripts/test faults"]
fn the_dispatcher_signs_in_with_a_creds_file_a_seed_or_a_certificate() {
    let (operator, system, account) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account());
    let (user, authority) = (KeyPair::new_user(), Authority::new());
    let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true, "disk_storage": -1, "streams": -1, "consumer": -1});
    let accounts = format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload: {{{1}: {}, {}: {}}}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        system.public_key(),
        jwt(&operator, &system, json!({"type": "account"})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "limits": limits})),
    );
    let (token, seed) = (
        jwt(&account, &user, json!({"type": "user", "subs": -1, "data": -1, "payload": -1})),
        user.seed().unwrap(),
    );
    let block = |name: &str, text: &str| {
        format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n")
    };
    let creds = block("NATS USER JWT", &token) + &block("USER NKEY SEED", &seed);
    let [ca, certificate, key] =
        ["ca.crt", "nats.crt", "nats.key"].map(|name| authority.path(name));
    let by_file = json!({"credentials": {"file": "secret"}});
    for (settings, mut nats, secret) in [
        (accounts, by_file.clone(), creds),
        (
            format!("authorization {{users: [{{nkey: {}}}]}}", user.public_key()),
            by_file,
            seed.clone(),
        ),
        (
            format!(
                "tls {{ca_file: '{ca}', cert_file: '{certificate}', key_file: '{key}', verify: true}}"
            ),
            json!({"tls": authority.issue("dispatcher", "DNS:dispatcher")}),
            String::new(),
        ),
    ] {
        let (desk, address) = (Desk::new(), private_address());
        authority.issue("nats", &host_of(&address));
        desk.write("nats.conf", format!("jetstream {{store_dir: store}}\n{settings}"));
        desk.write("secret", secret);
        let _nats = nats_server(&desk, &address, &desk.path("nats.conf"), &[]);
        nats["url"] = format!("nats://{address}").into();
        let server = Server::start(
            desk,
            private_address(),
            &json!({"nats": nats, "local": {"trust_projects": true}}).to_string(),
            &["--local"],
        );
        server.log_has("taking jobs from NATS");
        assert!(!server.read("serve.err").contains(&seed));
    }
}
