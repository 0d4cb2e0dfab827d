//! The happy path against `gitlab-runner-mock`, which others wrote from the same contract.

use std::io::Cursor;

use gitlab_runner_mock::{
    GitlabRunnerMock, MockJob, MockJobState, MockJobStepName, MockJobStepWhen,
};
use serde_json::json;

use crate::support::{Desk, Server, TRUSTING, assert_has, block_on, until};

/// Runs a job that keeps the file `made`.
fn run(mock: &GitlabRunnerMock, command: &str, dependency: Option<MockJob>) -> MockJob {
    let mut job = mock.job_builder("job".into());
    dependency.into_iter().for_each(|it| job.dependency(it));
    // The mock has no repository.
    job.add_variable("GIT_STRATEGY".into(), "none".into(), true, false);
    job.add_variable("KEY".into(), "correct-horse".into(), false, true);
    job.add_step(
        MockJobStepName::Script,
        vec![command.into()],
        3600,
        MockJobStepWhen::OnSuccess,
        false,
    );
    job.add_artifact_paths(vec!["made".into()]);
    let job = job.build();
    mock.enqueue_job(job.clone());
    until("the mock has the result", || job.finished());
    assert_eq!(job.state(), MockJobState::Success, "{}", String::from_utf8_lossy(&job.log()));
    job
}

#[test]
fn a_job_takes_its_dependency_runs_and_hands_in_its_log_and_artifacts() {
    let (mock, desk) = (block_on(GitlabRunnerMock::start()), Desk::new());
    desk.write("token", mock.runner_token());
    let runners = json!({"rl": {"token": {"file": desk.path("token")}}});
    let gitlab = json!({"url": mock.uri().as_str(), "runners": runners, "poll_interval": "100ms"});
    let _server = Server::local(&format!("{TRUSTING}gitlab: {gitlab}"), &[]);

    let build = run(&mock, "echo samples >made", None);
    let train = run(&mock, "echo $KEY with $(cat made); echo weights >made", Some(build));
    assert_has(&String::from_utf8_lossy(&train.log()), "[MASKED] with samples\n");
    let uploaded = train.uploaded_artifacts().next().unwrap();
    let mut zip = zip::ZipArchive::new(Cursor::new(uploaded.data.to_vec())).unwrap();
    assert_eq!(std::io::read_to_string(zip.by_name("made").unwrap()).unwrap(), "weights\n");
}
