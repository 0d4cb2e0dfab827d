//! The web page, in Chromium. `page.mjs` does the looking, and leaves screenshots in
//! `target/tmp/screenshots`.

use std::process::Command;

use serde_json::json;

use crate::support::{Server, TOKEN, gate, in_repository, run_with_input};

const MARKUP: &str = "<img src=x onerror=alert(1)></script><b>bold</b>";

#[test]
#[ignore = "needs Chromium; run scripts/test deploy"]
fn the_page_follows_a_job_live_and_shows_markup_as_text() {
    let server = Server::local("", &["--slots", "1"]);
    let report = |steps: &str| {
        let line = r#"::progress {"step": %d, "total": 40, "metrics": {"<i>loss</i>": %d}}\n"#;
        format!("for step in $(seq {steps}); do printf '{line}' $step $((400 / step)); done")
    };
    let command = [
        r#"echo "$MARKUP"; printf '\033[31mred\033[0m\nfirst frame\rlast frame\n'"#,
        &report("1 20"),
        &gate("go"),
        &report("21 40"),
        "echo the end",
    ];
    let failed =
        server.submit(json!({"name": "broken", "command": "echo CUDA out of memory; exit 1"}));
    server.finished(&failed);
    let id = server
        .submit(json!({"name": MARKUP, "command": command.join("\n"), "env": {"MARKUP": MARKUP}}));
    server.running(&id, 1);
    server.submit(json!({"name": "next", "command": "true"}));

    let scene = json!({
        "origin": format!("http://{}", server.address),
        "token": TOKEN,
        "link": server.stoker(&["link", &id]).succeeded().stdout.trim(),
        "failed": failed,
        "markup": MARKUP,
        "gate": server.path("go"),
        "screenshots": concat!(env!("CARGO_TARGET_TMPDIR"), "/screenshots"),
    });
    let mut node = Command::new("node");
    node.arg(in_repository("crates/cli/tests/e2e/deploy/page.mjs")).arg(scene.to_string());
    node.env("NODE_PATH", concat!(env!("CARGO_TARGET_TMPDIR"), "/../node-tools/node_modules"));
    assert_eq!(run_with_input(&mut node, "").succeeded().stdout, "all is well\n");
}
