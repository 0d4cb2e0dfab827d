//! What a pod's status says about its attempt, and whose fault an ending is.

use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus,
};
use kube::ResourceExt;
use stoker_common::protocol::{KILLED, Report};
use stoker_common::{Cause, Reason};
use stoker_planner::{Stage, Status};

use super::pod::UNPACKER;
use super::template::JOB_CONTAINER;
use crate::util::messages::excerpt;

pub(crate) fn has_ended(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

pub(super) fn status(pod: &Pod, worker_url: &str) -> Status {
    let unreported = PodStatus::default();
    let status = pod.status.as_ref().unwrap_or(&unreported);
    let is_deleted = pod.metadata.deletion_timestamp.is_some();
    let deleted = is_deleted.then(|| Reason::Evicted.because("the pod was deleted"));
    let is_disturbed = is_deleted || disruption(status).is_some();
    let is_over = |container: &ContainerStatus| {
        let Some(end) = terminated(container) else { return false };
        if container.name != JOB_CONTAINER {
            return end.exit_code != 0 && !is_a_sidecar(pod, &container.name);
        }
        // The kubelet starts a worker that was killed once more, and that one saves the outputs.
        let was_killed = end.exit_code == KILLED && left_behind(end).is_none();
        !was_killed || container.restart_count > 0 || is_disturbed
    };
    if has_ended(status) || containers(status).any(is_over) {
        Status::Ended(Box::new(ending(status, disruption(status).or(deleted))))
    } else if let Some(deleted) = deleted {
        Status::Disrupted(disruption(status).unwrap_or(deleted))
    } else {
        starting(status, &pod.name_any(), worker_url)
    }
}

/// What the news of an attempt on a spot node means. An eviction may be the job's own doing, as
/// for its use of the disk, unless the node `is_draining`.
pub(super) fn on_spot(mut status: Status, is_draining: bool) -> Status {
    let cause = match &mut status {
        Status::Disrupted(cause) | Status::Vanished(cause) => cause,
        Status::Ended(report) => &mut report.cause,
        _ => return status,
    };
    if cause.reason == Reason::NodeLost
        || (is_draining && matches!(cause.reason, Reason::Evicted | Reason::Lost))
    {
        *cause =
            Reason::Reclaimed.because(format!("its spot node was taken back: {}", cause.message));
    }
    status
}

fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.container_statuses.iter().chain(&status.init_container_statuses).flatten()
}

fn is_a_sidecar(pod: &Pod, name: &str) -> bool {
    let mut inits = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    inits.any(|container| container.name == name && container.restart_policy.is_some())
}

/// How a container ended, also while the kubelet waits to start it again.
pub(super) fn terminated(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    let state = container.state.as_ref()?;
    match state.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref()) {
        Some("CrashLoopBackOff" | "RunContainerError") => terminated_before(container),
        _ => state.terminated.as_ref(),
    }
}

fn terminated_before(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.last_state.as_ref()?.terminated.as_ref()
}

/// The worker leaves its report with the kubelet, in case it cannot deliver it.
fn left_behind(end: &ContainerStateTerminated) -> Option<Report> {
    serde_json::from_str(end.message.as_ref()?).ok().map(Report::tamed)
}

fn condition<'a>(status: &'a PodStatus, kind: &str, value: &str) -> Option<&'a PodCondition> {
    let mut conditions = status.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == kind && condition.status == value)
}

/// Why the cluster, rather than the job, ended the pod.
fn disruption(status: &PodStatus) -> Option<Cause> {
    let target = condition(status, "DisruptionTarget", "True");
    let code = status.reason.as_deref().or(target.and_then(|target| target.reason.as_deref()))?;
    let message =
        excerpt(status.message.as_deref().or(target.and_then(|target| target.message.as_deref())));
    let (reason, what) = match code {
        "Terminated"
        | "Shutdown"
        | "NodeShutdown"
        | "NodeLost"
        | "TerminationByKubelet"
        | "DeletionByPodGC" => (Reason::NodeLost, "its node went down"),
        "UnexpectedAdmissionError" if message.contains("device") || message.contains("gpu") => {
            (Reason::NodeBroken, "its node could not hand over a GPU")
        }
        "UnexpectedAdmissionError" | "NodeAffinity" => {
            (Reason::Unschedulable, "its node refused it")
        }
        _ if code.starts_with("OutOf") => (Reason::Unschedulable, "its node refused it"),
        _ => (Reason::Evicted, "the pod was evicted"),
    };
    Some(reason.because(format!("{what} ({code}): {message}")))
}

fn ending(status: &PodStatus, disruption: Option<Cause>) -> Report {
    let job = containers(status).find(|container| container.name == JOB_CONTAINER);
    let ends = [terminated, terminated_before].map(|end| job.and_then(end));
    let report = ends.into_iter().flatten().find_map(left_behind);
    let is_out_of_memory =
        ends.iter().flatten().any(|end| end.reason.as_deref() == Some("OOMKilled"));
    let failure = containers(status).find_map(|container| {
        Some((&container.name, terminated(container).filter(|end| end.exit_code != 0)?))
    });
    match (report, disruption, failure) {
        (Some(report), ..) if report.cause.reason == Reason::Completed => report,
        (Some(report), Some(cause), _) => Report { cause, last_lines: Vec::new(), ..report },
        (None, Some(cause), _) => cause.into(),
        (report, ..) if is_out_of_memory => {
            let cause = Reason::OutOfMemory.because("was killed for using more than its memory");
            let report = report.unwrap_or_else(|| cause.clone().into());
            Report { cause, exit_code: Some(KILLED), ..report }
        }
        (Some(report), ..) => report,
        (_, _, Some((name, end))) if end.reason.as_deref() == Some("StartError") => {
            let message = excerpt(end.message.as_deref());
            // The same error also comes from a node's own faults, such as a broken GPU runtime.
            let is_missing = message.contains("exec:")
                && (message.contains("no such file") || message.contains("not found"));
            let reason = if is_missing { Reason::Configuration } else { Reason::WorkerFailed };
            reason.because(format!("container {name} could not start: {message}")).into()
        }
        (_, _, Some((name, end))) => Reason::WorkerFailed
            .because(format!("container {name} ended with code {} and no result", end.exit_code))
            .into(),
        _ => Reason::Lost.because("the pod ended without a result").into(),
    }
}

pub(super) fn starting(status: &PodStatus, name: &str, worker_url: &str) -> Status {
    if let Some(unscheduled) = condition(status, "PodScheduled", "False")
        .filter(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    {
        let why = excerpt(unscheduled.message.as_deref());
        return Status::Starting(
            Stage::Unschedulable,
            format!("waiting for kube-scheduler: {why}"),
        );
    }
    for container in containers(status) {
        let Some(waiting) = container.state.as_ref().and_then(|state| state.waiting.as_ref())
        else {
            continue;
        };
        let message = excerpt(waiting.message.as_deref());
        // Each layer of the runtime adds `failed to ... "image": `; the registry's words come last.
        let answer = message.rsplit("\": ").next().unwrap_or_default();
        let answer = answer.strip_prefix(&format!("{}: ", container.image)).unwrap_or(answer);
        let cannot_pull = format!("cannot pull {}: {answer}", container.image);
        // The GPU is paid for meanwhile, so an answer that will not change is not waited out.
        let is_missing = message.contains("code = NotFound")
            || message.contains("manifest unknown")
            || message.ends_with(": not found");
        return match waiting.reason.as_deref().unwrap_or_default() {
            "" | "ContainerCreating" | "PodInitializing" => continue,
            "InvalidImageName" | "ErrImageNeverPull" => {
                Status::ended(Reason::ImagePull.because(cannot_pull))
            }
            "ErrImagePull" | "ImagePullBackOff" if is_missing => {
                Status::ended(Reason::ImagePull.because(cannot_pull))
            }
            "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" => {
                Status::Starting(Stage::PullFailing, cannot_pull)
            }
            other => Status::Starting(
                Stage::Launching,
                format!("container {} is waiting ({other}): {message}", container.name),
            ),
        };
    }
    let is_running =
        |it: &ContainerStatus| it.state.as_ref().is_some_and(|it| it.running.is_some());
    if containers(status).any(|it| it.name == UNPACKER && is_running(it)) {
        return Status::Starting(Stage::Launching, "unpacking its packages".to_owned());
    }
    if status.phase.as_deref() == Some("Running") {
        let advice = "if this lasts, check `worker_url`, --listen and `kubectl logs`";
        let message = format!("waiting for the worker in {name} to reach {worker_url}; {advice}");
        return Status::Starting(Stage::Connecting, message);
    }
    Status::Starting(Stage::Launching, format!("pulling the image and starting pod {name}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reason(pod_status: Value) -> Reason {
        match status(
            &serde_json::from_value(json!({"metadata": {}, "status": pod_status})).unwrap(),
            "",
        ) {
            Status::Ended(report) => report.cause.reason,
            other => panic!("{other:?}"),
        }
    }

    fn job_ended(end: Value) -> Value {
        json!([{"name": "job", "state": {"terminated": end}}])
    }

    fn left_behind(reason: &str) -> Value {
        job_ended(json!({
            "exitCode": 1,
            "message": json!({"reason": reason, "message": "", "exit_code": 1}).to_string(),
        }))
    }

    #[test]
    fn f14_the_cluster_s_doing_is_never_the_job_s_fault() {
        let killed = job_ended(json!({"exitCode": 137, "reason": "Error"}));
        for (code, expected) in [
            ("Terminated", Reason::NodeLost),
            ("Evicted", Reason::Evicted),
            ("OutOfnvidia.com/gpu", Reason::Unschedulable),
        ] {
            assert_eq!(
                reason(json!({"phase": "Failed", "reason": code, "containerStatuses": killed})),
                expected
            );
        }
        let preempted = json!([{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]);
        assert_eq!(
            reason(json!({
                "phase": "Failed",
                "conditions": preempted,
                "containerStatuses": left_behind("exit_code"),
            })),
            Reason::Evicted
        );
        assert_eq!(
            reason(json!({"phase": "Failed", "containerStatuses": killed})),
            Reason::WorkerFailed
        );
    }

    #[test]
    fn f22_a_node_that_cannot_allocate_its_gpu_is_broken() {
        let refused = |message| {
            let code = "UnexpectedAdmissionError";
            reason(json!({"phase": "Failed", "reason": code, "message": message}))
        };
        let gpu = "Allocate failed due to no healthy devices present; cannot allocate unhealthy \
                   devices nvidia.com/gpu";
        assert_eq!((refused(gpu), refused("other")), (Reason::NodeBroken, Reason::Unschedulable));
    }

    #[test]
    fn running_out_of_memory_is_the_job_s_fault() {
        let killed = job_ended(json!({"exitCode": 137, "reason": "OOMKilled"}));
        assert_eq!(
            reason(json!({"phase": "Failed", "containerStatuses": killed})),
            Reason::OutOfMemory
        );
    }

    #[test]
    fn a_killed_worker_is_waited_for_once_and_no_other_failure_is() {
        let outcome = |list: &str, name: &str, restarts: u32, state: Value, last: &Value| {
            let container = json!({
                "name": name, "restartCount": restarts, "state": state, "lastState": {"terminated": last},
            });
            let inits =
                json!([{"name": "install"}, {"name": "sidecar", "restartPolicy": "Always"}]);
            let pod = json!({
                "spec": {"containers": [], "initContainers": inits},
                "status": {"phase": "Running", list: [container]},
            });
            match status(&serde_json::from_value(pod).unwrap(), "") {
                Status::Ended(report) => Some(report.cause.reason),
                _ => None,
            }
        };
        let job =
            |restarts, state, last| outcome("containerStatuses", "job", restarts, state, last);
        let (oom, failed) =
            (json!({"exitCode": 137, "reason": "OOMKilled"}), json!({"exitCode": 1}));
        let looping = || json!({"waiting": {"reason": "CrashLoopBackOff"}});
        assert_eq!(job(0, json!({"terminated": oom}), &Value::Null), None);
        assert_eq!(job(1, json!({"running": {}}), &oom), None);
        assert_eq!(job(1, json!({"terminated": {"exitCode": 0}}), &oom), Some(Reason::OutOfMemory));
        assert_eq!(job(1, looping(), &oom), Some(Reason::OutOfMemory));
        assert_eq!(job(0, looping(), &failed), Some(Reason::WorkerFailed));
        let init = |name| outcome("initContainerStatuses", name, 1, looping(), &failed);
        assert_eq!((init("install"), init("sidecar")), (Some(Reason::WorkerFailed), None));
    }

    #[test]
    fn a_result_that_the_worker_could_not_deliver_is_taken_from_the_pod() {
        assert_eq!(
            reason(json!({
                "phase": "Failed",
                "reason": "Evicted",
                "containerStatuses": left_behind("completed"),
            })),
            Reason::Completed
        );
        assert_eq!(
            reason(json!({"phase": "Failed", "containerStatuses": left_behind("exit_code")})),
            Reason::ExitCode
        );
    }
}
