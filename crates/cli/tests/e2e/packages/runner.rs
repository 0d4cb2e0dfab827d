//! `STOKER_PACKAGES`.

use serde_json::json;

use super::{builders, wheel};
use crate::support::gitlab::{Gitlab, Key};
use crate::support::{Server, assert_has};

#[test]
#[ignore = "needs uv; run scripts/test packages"]
fn a_runner_s_job_builds_from_its_checkout_and_protected_refs_get_their_own_build() {
    let gitlab = Gitlab::start();
    let (settings, local) = (gitlab.settings(&["rl"]), json!({"trust_projects": true}));
    let config = json!({"public_url": Key::AUDIENCE, "local": local, "gitlab": settings});
    let server = Server::local(&config.to_string(), &[]);
    wheel(&server, "index", "alpha", "1");
    let run = |packages: &str, protected: bool| {
        let env = json!({"STOKER_PACKAGES": packages, "UV_FIND_LINKS": server.path("index")});
        gitlab.run(json!({"env": env, "script": ["alpha"], "git_info": {"protected": protected}}))
    };
    gitlab.commit("ml/app", &[("requirements.txt", "--no-index\nalpha")]);
    for (protected, builds) in [(false, 1), (false, 1), (true, 2)] {
        gitlab.commit("ml/app", &[("train.py", &format!("# {builds}"))]);
        assert_has(&run("requirements.txt", protected).succeeded().output(), "alpha 1\n");
        assert_eq!(builders(&server).len(), builds);
    }
    assert_has(
        &run("other.txt", false).output(),
        "STOKER_PACKAGES: the workdir has no `other.txt`",
    );

    let settings = format!("no-index = true\nfind-links = [{}]", json!(server.path("index")));
    let variables = json!([
        {"key": "STOKER_PACKAGES", "value": "$HIDDEN"},
        {"key": "HIDDEN", "value": "alpha==1.0.0", "masked": true},
        {"key": "UV_CONFIG_FILE", "value": settings, "file": true},
    ]);
    let job = json!({"env": {"UV_OFFLINE": "1"}, "variables": variables, "script": ["alpha"]});
    assert_has(&gitlab.run(job).succeeded().output(), "alpha 1\n");
    let unresolved = run("--no-index\ngamma", false).output();
    assert_has(&unresolved, "Building its packages");
    assert_has(&unresolved, "No solution found");
}
