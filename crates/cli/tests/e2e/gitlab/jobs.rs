//! What a job's author can write: variables, caches, and what is not supported.

use serde_json::{Value, json};

use super::{artifacts, record, serve, start};
use crate::support::assert_has;
use crate::support::gitlab::{Gitlab, merge};

#[test]
fn variables_are_expanded_raw_in_files_and_masked() {
    let (gitlab, server) = start();
    let id = gitlab.push(json!({
        "env": {"OUT": "$CI_PROJECT_DIR/out", "PRICE": "$$5 `id` $(id)", "CUDA_VISIBLE_DEVICES": "7", "STOKER_JOB_ID": "x"},
        "variables": [
            {"key": "RAW", "value": "$OUT", "raw": true},
            {"key": "EMPTY", "value": null},
            {"key": "KEY", "value": "line one\nline $EMPTY", "file": true},
            {"key": "PASSWORD", "value": "correct-horse", "masked": true},
        ],
        "credentials": [{"type": "registry", "url": "r.test", "username": "u", "password": "registry-pass"}],
        "script": [
            "test \"$OUT\" = \"$PWD/out\" && test \"$PWD\" = \"$CI_BUILDS_DIR/ml/app\"",
            "echo \"$PRICE|$RAW|$EMPTY|$CI_JOB_STATUS|$CUDA_VISIBLE_DEVICES|$STOKER_JOB_ID\"; cat \"$KEY\"; echo",
            format!("printf 'read\\ncorrect-'; {}; echo horse $CI_JOB_TOKEN registry-pass acme-abc gldt-abc 'x?private_token=t'", super::gate(&server, "rest")),
            "echo \"::progress {\\\"metrics\\\": {\\\"$PASSWORD\\\": 1}}\"",
        ],
        "artifacts": artifacts(&["$PASSWORD"], "on_success"),
    }));
    // The worker has then read half of the password, and must hold it back.
    gitlab.when_it_says(id, "\nread\n");
    server.write("rest", "");
    let build = gitlab.ended(id);
    let (output, job) = (build.clone().succeeded().output(), server.jobs().remove(0));
    assert_has(
        &output,
        &format!("$5 `id` (id)|$OUT||running||{}\nline one\nline \n", job["id"].as_str().unwrap())
            .replace("(id)", "$(id)"),
    );
    assert_has(
        &output,
        "[MASKED] [MASKED] [MASKED] acme-[MASKED] gldt-[MASKED] x?private_token=[MASKED]\n",
    );
    assert_has(&output, "WARNING: CUDA_VISIBLE_DEVICES is ignored");
    let everything = [
        build.log(),
        job.to_string(),
        server.log(job["id"].as_str().unwrap()),
        server.read("serve.err"),
    ];
    for secret in ["correct-horse", "glcbt-", "registry-pass"] {
        assert!(!everything.iter().any(|text| text.contains(secret)), "{secret}");
    }
}

#[test]
fn a_script_knows_its_timeout_and_hands_variables_on_through_gitlab_env() {
    let (gitlab, _server) = start();
    let build = gitlab.run(json!({
        "env": {"RUN": "none"},
        "script": [
            "echo it has $CI_JOB_TIMEOUT seconds; mkdir 'run $7'; touch 'run $7/model.pt'",
            r"printf 'RUN=run $7\n\nno variable\n=\nNUL=\0\nNOTE=a=b' >>$GITLAB_ENV",
        ],
        "after_script": ["echo \"$RUN|$NOTE\"; echo FILE=model.pt >>$GITLAB_ENV"],
        "artifacts": artifacts(&["$RUN/$FILE"], "on_success"),
    }));
    let output = build.clone().succeeded().output();
    assert_has(&output, "it has 3600 seconds\n");
    assert_has(&output, "\nrun $7|a=b\n");
    assert_eq!(Vec::from_iter(build.files().keys()), ["run $7/model.pt"]);
}

#[test]
fn a_docker_config_with_only_helpers_is_a_warning() {
    let (gitlab, _server) = start();
    for config in [json!({"credHelpers": {"r.test": "ecr-login"}}), json!({"credsStore": "pass"})] {
        let env = json!({"DOCKER_AUTH_CONFIG": config.to_string()});
        let build = gitlab.run(json!({"env": env, "script": ["true"]})).succeeded();
        assert_has(&build.output(), "WARNING: DOCKER_AUTH_CONFIG names credential helpers");
    }
}

#[test]
fn stoker_variables_set_the_job_s_fields_within_its_rule() {
    let gitlab = Gitlab::start();
    let config = json!({
        "projects": {"vision": {"secrets": {"WANDB": gitlab.secret("wandb-key-1")}}},
        "gitlab": {"rules": [
            {"path": "ml/*", "protected": true, "project": "vision", "max_priority": 10, "secrets": ["WANDB"]},
            {"path": "ml/*", "project": "vision", "priority": -5, "pools": ["ci-rl"]},
        ]},
    });
    let server = serve(&gitlab, config, &[]);
    let env = json!({"STOKER_GPU_MEMORY": "48GB", "STOKER_MEMORY": "1Gi", "STOKER_PRIORITY": "10", "STOKER_SECRETS": "WANDB"});
    let id = gitlab
        .push(json!({"git_info": {"protected": true}, "env": env, "script": ["echo key $WANDB"]}));
    assert_has(&gitlab.ended(id).succeeded().output(), "key [MASKED]\n");
    let job = record(&server, id);
    assert_eq!(
        json!([job["project"], job["pool"], job["memory"], job["priority"]]),
        json!(["vision", "ci-training", "1Gi", 10])
    );

    for (name, words) in [
        ("STOKER_GPU_MEMORY", "pool: this GitLab project and ref may use only ci-rl"),
        ("STOKER_PRIORITY", "STOKER_PRIORITY: this GitLab project and ref may have at most -5"),
        ("STOKER_SECRETS", "STOKER_SECRETS: this GitLab project and ref may not use `WANDB`"),
    ] {
        // Only GitLab's own word on the ref counts.
        let env = json!({name: env[name], "CI_COMMIT_REF_PROTECTED": "true"});
        assert_has(&gitlab.run(json!({"env": env, "script": ["true"]})).output(), words);
    }
    let stranger = json!({"job_info": {"project_full_path": "web/shop"}, "env": {"CI_PROJECT_PATH": "ml/app"}, "script": ["true"]});
    assert_has(&gitlab.run(stranger).output(), "takes no jobs from unprotected refs of web/shop");
    assert_eq!(server.jobs().len(), 1);

    // An older GitLab says so only in a variable, which comes before any that overrides it.
    for (own, other) in [(true, false), (false, true)] {
        let said = [own, other]
            .map(|it| json!({"key": "CI_COMMIT_REF_PROTECTED", "value": it.to_string()}));
        let id = gitlab
            .push(json!({"git_info": {"protected": null}, "variables": said, "script": ["true"]}));
        assert_eq!(record(&server, id)["gitlab"]["protected"], own);
    }
}

#[test]
fn what_is_not_supported_fails_at_once_and_says_why() {
    let (gitlab, server) = start();
    for (mut job, words) in [
        (json!({"services": [{"name": "postgres"}]}), "services: is not supported"),
        (json!({"secrets": {"DB": {"vault": {"path": "x"}}}}), "secrets: is not supported"),
        (json!({"run": "[{\"name\": \"x\"}]"}), "run: is not supported"),
        (json!({"inputs": [{"key": "x"}]}), "inputs: is not supported"),
        (json!({"hooks": [{"name": "pre_get_sources_script"}]}), "hooks: is not supported"),
        (json!({"steps": [{"name": "release", "script": []}]}), "release: is not supported"),
        (json!({"image": {"name": "x", "entrypoint": ["init"]}}), "image:entrypoint: is not"),
        (json!({"image": {"name": "not an image"}}), "image: is not an image reference"),
        (json!({"git_info": {"depth": "deep"}}), "GitLab has sent `git_info.depth` in a form"),
        (json!({"cache": [{"paths": ["x"], "policy": "pul"}]}), "cache:policy: write `pull`"),
        (json!({"env": {"STOKER_GPUS": "two"}}), "STOKER_GPUS: expected a whole number"),
        (json!({"env": {"STOKER_GPUS": "64"}}), "STOKER_GPUS: "),
        (json!({"env": {"STOKER_GATE": "a > 1"}}), "did you mean STOKER_GATES?"),
        (
            json!({"env": {"STOKER_GATES": "$CI_JOB_TOKEN"}}),
            "STOKER_GATES: `[MASKED]` is not a gate",
        ),
        (json!({"env": {"GIT_STRATEGY": "copy"}}), "GIT_STRATEGY: write `clone`"),
        (
            json!({"env": {"GIT_FETCH_EXTRA_FLAGS": "--upload-pack=id"}}),
            "GIT_FETCH_EXTRA_FLAGS: takes only",
        ),
        (json!({"env": {"DOCKER_AUTH_CONFIG": "hunter2"}}), "DOCKER_AUTH_CONFIG: write it like"),
        (json!({"env": {"BIG": "x".repeat(200_000)}}), "BIG: must be text of at most 127 KiB"),
    ] {
        job["script"] = json!(["true"]);
        let build = gitlab.run(job);
        assert_has(&build.output(), words);
        assert_eq!(build.ending(), "failed script_failure 123");
    }
    assert_eq!(server.jobs(), Vec::<Value>::new());
}

#[test]
fn a_cache_is_kept_apart_for_each_project_and_for_protected_refs() {
    let (gitlab, _server) = start();
    let found = |mark: &str, changes: Value| {
        let mut job = json!({
            "env": {"NAME": "pip", "PIP_CACHE_DIR": "$CI_PROJECT_DIR/.cache"},
            "script": ["mkdir -p .cache", "echo found $(cat .cache/marks 2>/dev/null)", format!("echo {mark} >>.cache/marks")],
            "cache": [{"key": "../$NAME", "paths": ["$PIP_CACHE_DIR"]}],
        });
        if let Some(cache) = changes.get("own") {
            merge(&mut job["cache"][0], cache);
        }
        merge(&mut job, &changes);
        let output = gitlab.run(job).succeeded().output();
        output.lines().find(|line| line.starts_with("found")).unwrap().to_owned()
    };
    assert_eq!(found("a", json!({})), "found");
    assert_eq!(found("b", json!({"own": {"policy": "pull"}})), "found a");
    assert_eq!(
        found("c", json!({"own": {"key": "new", "fallback_keys": ["none", "../pip"]}})),
        "found a"
    );
    assert_eq!(found("d", json!({"git_info": {"protected": true}})), "found");
    assert_eq!(found("e", json!({"job_info": {"project_id": 8}})), "found");
    assert_eq!(found("f", json!({})), "found a");
    assert_eq!(found("g", json!({"own": {"key": "new"}})), "found a c");
}

#[test]
fn a_log_over_the_limit_keeps_its_start_and_its_end() {
    let gitlab = Gitlab::start();
    let server = serve(&gitlab, json!({"gitlab": {"max_log": "64Ki"}}), &[]);
    let id = gitlab.push(json!({"script": ["seq 100000"]}));
    let build = gitlab.ended(id).succeeded();
    assert!(build.trace.len() <= 64 * 1024);
    for words in
        ["\n1\n2\n", "the log is near `gitlab.max_log`", "\n99999\n100000\n", "Job succeeded"]
    {
        assert_has(&build.output(), words);
    }
    assert_has(&server.log(record(&server, id)["id"].as_str().unwrap()), "\n50000\n");
}
