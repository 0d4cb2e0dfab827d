//! Files of several jobs, and `needs`.

use serde_json::{Value, json};

use super::{files_in, text};
use crate::support::{
    Desk, Ran, Server, TRUSTING, assert_has, gate, in_repository, reasons, run_with_input, until,
};

/// Each step runs in a folder of its own.
fn file(server: &Server, steps: &[Value]) -> String {
    server.write("code/README", "");
    let document = |step: &Value| {
        let mut job = json!({"model": "ppo", "workdir": "code"});
        job.as_object_mut().unwrap().extend(step.as_object().unwrap().clone());
        job.to_string()
    };
    steps.iter().map(document).collect::<Vec<_>>().join("\n---\n")
}

fn send(server: &Server, steps: &[Value]) -> Ran {
    run_with_input(&mut server.command(&["submit", "-"]), &file(server, steps))
}

fn ids<const N: usize>(ran: Ran) -> [String; N] {
    Vec::from_iter(ran.succeeded().stdout.lines().map(str::to_owned)).try_into().unwrap()
}

fn last_line(server: &Server, id: &str) -> String {
    let job = server.finished(id);
    assert_eq!(job["state"], "succeeded", "{job:#}\n{}", server.log(id));
    server.log(id).lines().last().unwrap().to_owned()
}

#[test]
fn the_example_prepares_trains_and_evaluates_in_one_run() {
    let (desk, example) = (Desk::new(), in_repository("examples/steps/job.yaml"));
    let ran = desk.stoker(&["run", "--local", "-o", "json", example.to_str().unwrap()]).succeeded();
    let jobs = ran.saying("waiting for prepare (").objects();
    assert_eq!(jobs[2]["gates"][0]["passed"], true);
    let model = format!("stoker-outputs/{}", text(&jobs[1], "id"));
    assert_eq!(files_in(&desk, &model), ["model.json"]);
}

#[test]
fn a_file_is_accepted_whole_or_not_at_all_and_once() {
    let server = Server::local(&format!("{TRUSTING}limits: {{max_queued: 2}}"), &[]);
    let other =
        ids::<1>(server.stoker(&["submit", "--project", "x", "--model", "ppo", "--", "true"]));
    let first = json!({"name": "a", "command": "true", "key": "a", "group": "g"});
    let child = |needs: &str| json!({"command": "true", "needs": needs, "key": "b", "group": "g"});
    let refusal = format!("(standard input):3: needs: no job in the file is named `{}`", other[0]);
    send(&server, &[first.clone(), child(&other[0])]).exited(123).saying(&refusal);
    send(&server, &[first.clone(), child("a"), json!({"command": "true"})])
        .exited(123)
        .saying("max_queued");
    let (status, problem) =
        server.post("/v1/jobs", "model: ppo\ncommand: x\n---\nkind: cpus\ncommand: x\n");
    assert_eq!((status, &problem["field"], &problem["line"]), (400, &json!("kind"), &json!(4)));
    assert_eq!(server.jobs().len(), 1);

    let steps = [first, child("a")];
    let made = ids::<2>(send(&server, &steps));
    assert_eq!(ids(send(&server, &steps)), made);
    server.stoker(&["wait", &made[0], &made[1]]).succeeded();
    let other_parent = [json!({"name": "a", "command": "true"}), child("a")];
    send(&server, &other_parent).exited(123).saying(":3: key: already belongs to job");
}

#[test]
fn outputs_are_the_parents_own_and_are_not_taken_for_the_child_s_work() {
    let server = Server::local("", &[]);
    server.write("code/data/old", "stale");
    let make =
        "echo new >data/old; printf 'step,loss\\n1,5\\n' >data/metrics.csv; chmod +x data/old";
    let [parent, idle] = ids(send(
        &server,
        &[
            json!({"name": "a", "command": make, "outputs": "data"}),
            json!({"needs": "a", "command": "test -x data/old; echo $(cat data/old; ls -A)", "gates": "loss < 9"}),
        ],
    ));
    assert_eq!(reasons(&server.finished(&idle)), ["gate_missed"]);
    let said = format!("stoker: starting with the outputs of job {parent}: 2 files");
    assert!(
        server.log(&idle).starts_with(&said) && server.log(&idle).ends_with("new README data\n")
    );

    // With no workdir, they go where the job runs.
    let flags = ["submit", "--model", "ppo", "--needs", &parent, "--", "cat data/old"];
    assert_eq!(last_line(&server, &ids::<1>(server.stoker(&flags))[0]), "new");

    server.write("data/old", "the user's own");
    let job = server.finished(&ids::<1>(server.stoker(&flags))[0]);
    assert_has(text(&job, "message"), "the folder is shared, and has another `data/old`");
    assert_eq!(server.read("data/old"), "the user's own");

    let passes_on =
        json!({"name": "b", "needs": parent, "command": "echo >data/b", "outputs": "data/*"});
    let [_, both] = ids(send(
        &server,
        &[passes_on, json!({"needs": [parent, "b"], "command": "cat data/old"})],
    ));
    assert_eq!(last_line(&server, &both), "new");
    let twin = json!({"name": "b", "command": "echo >data/old", "outputs": "data/*"});
    let [twin, both] =
        ids(send(&server, &[twin, json!({"needs": [parent, "b"], "command": "true"})]));
    let job = server.finished(&both);
    assert_eq!(job["reason"], "parent_failed");
    for words in ["has also made `data/old`", &parent, &twin] {
        assert_has(text(&job, "message"), words);
    }
}

#[test]
fn a_retry_runs_only_what_did_not_succeed_with_the_new_code_in_every_step() {
    let server = Server::local("", &[]);
    server.write("code/train.sh", "echo 1 >$STOKER_CHECKPOINT_DIR/last; exit 3");
    let steps = file(
        &server,
        &[
            json!({"name": "evaluate", "needs": "train", "command": "echo $(cat model version)"}),
            json!({"name": "prepare", "command": "echo $STOKER_JOB_ID >data", "outputs": "data"}),
            json!({"name": "train", "needs": "prepare", "command": "sh train.sh", "outputs": "model"}),
        ],
    );
    let ran = run_with_input(&mut server.command(&["run", "-o", "json", "-"]), &steps).exited(3);
    let jobs = ran.saying("it needs train (").objects();
    let [evaluate, prepare, train] = [0, 1, 2].map(|it| text(&jobs[it], "id"));

    server.write("code/train.sh", "cat data $STOKER_CHECKPOINT_DIR/last >model");
    server.write("code/version", "v2");
    let ran = server.stoker(&["retry", prepare, train, evaluate, "--resume", "--workdir", "code"]);
    let [evaluate, train] = ids(ran.saying("These steps run again: evaluate, train."));
    assert_eq!(last_line(&server, &evaluate), format!("{prepare} 1 v2"));

    // What follows from a step that has succeeded runs again with it, and from the beginning.
    let [evaluate, _] = ids(server.stoker(&["retry", &train, "--", "echo other >model"]));
    assert_eq!(last_line(&server, &evaluate), "other v2");
}

#[test]
fn a_branch_that_has_been_retried_is_not_run_again_with_one_that_fails_later() {
    let server = Server::local("", &["--slots", "4"]);
    let fails_once = |name: &str, first: &str| {
        let mark = server.path(&format!("{name}.ran")).display().to_string();
        let command = format!(
            "[ -e {mark} ] || {{ touch {mark}; {first}; exit 3; }}; echo $STOKER_JOB_ID >{name}"
        );
        json!({"name": name, "command": command, "outputs": name})
    };
    let slow = gate(&server.path("go").display().to_string());
    let both = json!({"needs": ["a", "b"], "command": "echo $(cat a b)"});
    let [a, b, _] = ids(send(&server, &[fails_once("a", ":"), fails_once("b", &slow), both]));
    server.finished(&a);
    let [a, _] = ids(server.stoker(&["retry", &a]));
    server.write("go", "");
    server.finished(&b);
    let [b, both] = ids(server.stoker(&["retry", &b]));
    assert_eq!(last_line(&server, &both), format!("{a} {b}"));
}

#[test]
fn flags_reach_each_step_that_is_named_and_an_old_id_still_finds_what_has_failed() {
    let server = Server::local("", &[]);
    let step = |name| json!({"name": name, "command": format!("echo $FIX >{name}; test $FIX"), "outputs": name});
    let both = json!({"needs": ["a", "b"], "command": "echo $(cat a b)"});
    let [.., last] = ids::<3>(send(&server, &[step("a"), step("b"), both]));
    let again = || {
        until("all have ended", || server.jobs().iter().all(|job| job["state"] == "failed"));
        ids::<3>(server.stoker(&["retry", &last]))
    };
    let [a, b, last] = [again(), again()][1].clone();
    [&a, &b, &last].iter().for_each(|id| drop(server.finished(id)));
    let [_, doomed, _, last] = ids(server.stoker(&["retry", &a, &b, &last, "-e", "FIX=1"]));
    assert_has(text(&server.finished(&doomed), "message"), &format!("it needs b ({b})"));
    assert_eq!(last_line(&server, &last), "1 1");
}

#[test]
fn a_chain_that_starts_from_a_failed_job_names_each_link_and_follows_that_job_s_retry() {
    let server = Server::local("", &[]);
    let mended = server.path("mended").display().to_string();
    let command = format!("[ $R = 3 ] || test -e {mended}; echo r=$R | tee model");
    let [sweep] = ids(send(
        &server,
        &[
            json!({"command": command, "matrix": {"R": [3, 2]}, "rank": "max r", "outputs": "model"}),
        ],
    ));
    server.stoker(&["wait", &sweep]).exited(1);
    let link = |n: u32| {
        let needs = if n == 0 { sweep.clone() } else { format!("s{}", n - 1) };
        json!({"name": format!("s{n}"), "needs": needs, "command": "tail model", "outputs": "model"})
    };
    let chain = ids::<8>(send(&server, &Vec::from_iter((0..8).map(link))));
    assert_has(
        text(&server.finished(&chain[7]), "message"),
        &format!("it needs ppo ({sweep}), which failed"),
    );
    server.write("mended", "");
    server.stoker(&["retry", &sweep]).succeeded();
    let chain = ids::<8>(server.stoker(&["retry", &chain[0]]));
    server.finished(&chain[7]);
    assert_has(&server.log(&chain[7]), "\nr=3\n");
}

#[test]
fn a_step_whose_outputs_are_gone_runs_again_for_one_that_needs_them() {
    let mut server = Server::local("", &[]);
    let steps = [
        json!({"name": "a", "command": "echo >m", "outputs": "m"}),
        json!({"needs": "a", "command": "false"}),
    ];
    let [parent, child] = ids(send(&server, &steps));
    server.finished(&child);
    server.write("stoker.yaml", "storage: {retention: {outputs: 1s}}");
    server.restart();
    until("they are gone", || server.get(&format!("/v1/jobs/{parent}/outputs"))["status"] == 410);
    server.stoker(&["retry", &child]).succeeded().saying("run again: a, ppo.");
}

#[test]
fn the_best_job_of_a_retried_sweep_may_be_one_that_did_not_run_again() {
    let mut server = Server::local("", &[]);
    let [mended, go] = ["mended", "go"].map(|it| server.path(it).display().to_string());
    let command = format!(
        "[ $R != 2 ] || {{ [ -e {mended} ] || exit 3; {}; }}; echo r=$R | tee model",
        gate(&go)
    );
    let [sweep, child] = ids(send(
        &server,
        &[
            json!({"name": "s", "command": command, "matrix": {"R": [1, 3, 2]}, "rank": "max r", "outputs": "model"}),
            json!({"needs": "s", "command": "cat model"}),
        ],
    ));
    assert_has(
        text(&server.finished(&child), "message"),
        &format!("it needs s ({sweep}), which failed: job "),
    );
    server.write("mended", "");
    let [sweep, child] = ids(server.stoker(&["retry", &child]));
    assert_eq!(server.job(&sweep)["jobs"].as_array().unwrap().len(), 1);
    server.restart();
    server.write("go", "");
    assert_eq!(last_line(&server, &child), "r=3");

    // Once it has succeeded, a change is for all its settings.
    let [_, child] = ids(server.stoker(&["retry", &sweep, "--", "echo r=${R}0 | tee model"]));
    assert_eq!(last_line(&server, &child), "r=30");
}

#[test]
fn retention_spares_what_a_waiting_job_is_to_start_with() {
    let mut server = Server::local("", &[]);
    let make = |name| json!({"command": format!("echo {name} | tee m $STOKER_CHECKPOINT_DIR/c; [ {name} != saver ]"), "outputs": "m"});
    let [parent, saver, unneeded] = ids(send(&server, &["parent", "saver", "unneeded"].map(make)));
    [&parent, &saver, &unneeded].iter().for_each(|id| drop(server.finished(id)));
    server.stoker(&["pools", "pause", "ci-rl"]).succeeded();
    let [child] = ids(send(&server, &[json!({"needs": parent, "command": "cat m"})]));
    let load = "cat $STOKER_CHECKPOINT_DIR/c >m; cat m >&2";
    let [resumed] = ids(server.stoker(&["retry", &saver, "--resume", "--", load]));
    server.write("stoker.yaml", "storage: {retention: {outputs: 1s, jobs: 1s, logs: 1s}}");
    server.restart();
    until("retention has been round", || server.job(&unneeded)["status"] == 404);
    send(&server, &[json!({"needs": parent, "command": "true"})])
        .exited(123)
        .saying("past their retention");
    server.write("stoker.yaml", "");
    server.restart();
    server.stoker(&["pools", "resume", "ci-rl"]).succeeded();
    assert_eq!(last_line(&server, &child), "parent");
    server.finished(&resumed);
    assert_has(&server.log(&resumed), "checkpoint\nsaver\n");
}

#[test]
fn the_step_that_failed_has_the_hint_unless_the_dispatcher_ends_with_the_run() {
    let server = Server::local("", &[]);
    let steps =
        [json!({"name": "a", "command": "false"}), json!({"command": "true", "needs": "a"})];
    let [parent, child] = ids(send(&server, &steps));
    assert_eq!(server.finished(&child)["hint"], Value::Null);
    let hint =
        format!("`stoker retry {parent}` runs the steps that have not succeeded, with the same");
    assert_has(text(&server.job(&parent), "hint"), &hint);

    let file = file(&server, &steps);
    let ran = run_with_input(&mut server.command(&["run", "--local", "-"]), &file).exited(1);
    assert!(!ran.stderr.contains("hint"), "{}", ran.stderr);
}
