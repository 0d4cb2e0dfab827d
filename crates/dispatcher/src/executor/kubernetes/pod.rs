//! An attempt's pod. It is made from the job's public record alone, so nothing private can be in
//! it.

use serde_json::{Value, json};
use stoker_common::config::Config;
use stoker_common::protocol::{Terms, setting};
use stoker_common::{AttemptId, Bytes, Job, PoolName, Resources};

use super::cluster::Scope;
use super::quantity::GPU;
use super::template::{self, JOB_CONTAINER};
use super::volumes;
use crate::executor::folders::{self, ENVIRONMENTS_DIR};

pub(super) const INSTANCE_LABEL: &str = "stoker/instance";
pub(super) const ATTEMPT_LABEL: &str = "stoker/attempt";
const GANG_LABEL: &str = "stoker/gang";
pub(super) const TOKEN_KEY: &str = "token";
pub(super) const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub(super) const UNPACKER: &str = "stoker-packages";
pub(super) const WORK_DIR: &str = "/.stoker";
const TOKEN_DIR: &str = "/.stoker-token";
/// Time beyond the job's own grace period for the worker to send the last of the log.
const DELIVERY_SECONDS: u64 = 15;

/// The name of an attempt's pod, and of the Secret that holds its token.
pub(super) fn name(attempt: AttemptId) -> String {
    format!("stoker-{attempt}")
}

/// The pod for one rank of the job's last attempt, or what the config lacks to make one.
pub(super) fn render(
    config: &Config,
    scope: &Scope,
    pool: &PoolName,
    (job, id): (&Job, AttemptId),
    terms: Terms,
) -> Result<Value, String> {
    let (Some(pool), Some(image), Some(attempt)) =
        (config.pools.get(pool), &job.image, job.attempts.last())
    else {
        return Err("the job has no image; it was submitted when its pool was local".to_owned());
    };
    let mut pod = template::of(pool);
    let built_in = config.images.get(image).map(|image| image.worker.clone());
    let worker = built_in.clone().unwrap_or(format!("{WORK_DIR}/stoker-worker"));
    if built_in.is_none() {
        let lacking = || {
            format!(
                "nothing puts the worker in {image}; set `kubernetes.worker_image`, or list the \
                 image under `images`"
            )
        };
        let source = config.kubernetes.worker_image.as_ref().ok_or_else(lacking)?;
        add(&mut pod, json!({"spec": {"initContainers": [installer(source, &worker)]}}));
    }

    let mut container = pod["spec"]["containers"].get(0).cloned().unwrap_or_default();
    let mut own_mounts = container["volumeMounts"].as_array().into_iter().flatten();
    let has_own_shm = own_mounts.any(|mount| mount["mountPath"] == "/dev/shm");
    let exact = job.exact_image().unwrap_or_default();
    add(
        &mut container,
        job_container(&exact, &worker, (attempt.resources, pool.slices()), scope, id),
    );
    // For `latest` Kubernetes would ask the registry each time, and cached work would depend on it.
    if container["imagePullPolicy"].is_null() {
        container["imagePullPolicy"] = json!("IfNotPresent");
    }
    // A private image that another GitLab project's job has left on the node is not for this one.
    if job.gitlab.is_some() && has_own_image(config, job) {
        container["imagePullPolicy"] = json!("Always");
    }
    let (mut volumes, mut mounts) = volumes::of(config, pool, job).map_err(|it| it.to_string())?;
    if !has_own_shm {
        let size = pool.shm_for(attempt.resources.memory);
        let in_memory = json!({"medium": "Memory", "sizeLimit": quantity(size)});
        volumes.insert(0, json!({"name": "stoker-shm", "emptyDir": in_memory}));
        mounts.insert(0, json!({"name": "stoker-shm", "mountPath": "/dev/shm"}));
    }
    add(&mut container, json!({"volumeMounts": mounts}));
    if let Some((_, name)) = folders::environment(pool, job).filter(|_| pool.cache.is_some()) {
        let folder = variable(setting::PACKAGES, &format!("{ENVIRONMENTS_DIR}/{name}"));
        add(&mut container, json!({"env": [folder]}));
        add(&mut pod, json!({"spec": {"initContainers": [unpacker(&container, &worker)]}}));
    }
    add(&mut pod, json!({"spec": {"volumes": volumes}}));
    pod["spec"]["containers"] = json!([container]);
    pod["spec"]["tolerations"] = json!(template::tolerations(pool));

    let parting = (terms.grace + terms.saving).to_std();
    let wants_service_links = pod["spec"]["enableServiceLinks"] == true;
    add(&mut pod, base(scope, &job.pool));
    add(&mut pod, json!({"metadata": {"annotations": unevictable()}}));
    let rest = json!({
        "metadata": {
            "name": name(id),
            "labels": {
                ATTEMPT_LABEL: id,
                "stoker/job": job.id,
                "stoker/project": label_value(job.project.as_str()),
            },
            "annotations": {"stoker/name": job.name},
        },
        "spec": {
            // A second worker never runs the command. It saves what the first has left.
            "restartPolicy": "OnFailure",
            "enableServiceLinks": wants_service_links,
            "terminationGracePeriodSeconds": parting.as_secs() + DELIVERY_SECONDS,
            "nodeSelector": pool.selector,
            "affinity": pinned_to(attempt.node_of(id.rank).map(String::as_str)),
            "volumes": [
                {"name": "stoker", "emptyDir": {}},
                {"name": "stoker-token", "secret": {"secretName": name(id)}},
            ],
        },
    });
    add(&mut pod, rest);
    if job.needs.nodes.is_some() {
        pod["metadata"]["labels"][GANG_LABEL] = id.at(0).to_string().into();
    }
    Ok(pod)
}

/// What lets one rank's pod and the others of its attempt reach one another, on any port.
pub(super) fn network_policy(id: AttemptId) -> Value {
    let gang = json!([{"podSelector": {"matchLabels": {GANG_LABEL: id.at(0)}}}]);
    json!({
        "podSelector": {"matchLabels": {ATTEMPT_LABEL: id}},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": gang}],
        "egress": [{"to": gang}],
    })
}

/// Whether its image is its author's choice, rather than the operator's.
pub(super) fn has_own_image(config: &Config, job: &Job) -> bool {
    !config.kinds.values().any(|kind| kind.image == job.image)
}

/// What every pod of this dispatcher's has: its labels, and no credentials.
pub(super) fn base(scope: &Scope, pool: &PoolName) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"labels": {
            "app.kubernetes.io/managed-by": "stoker",
            INSTANCE_LABEL: scope.instance,
            "stoker/pool": label_value(pool.as_str()),
        }},
        "spec": {"automountServiceAccountToken": false, "enableServiceLinks": false},
    })
}

/// Straight onto a node, whatever its taints.
pub(super) fn forced_onto(node: &str) -> Value {
    json!({"nodeName": node, "tolerations": [{"operator": "Exists"}]})
}

/// CUDA images ask for every GPU, and get them unless this says otherwise. Version 1.18.1 of
/// NVIDIA's container toolkit takes `none` for `all`.
pub(super) fn no_gpus() -> Value {
    variable("NVIDIA_VISIBLE_DEVICES", "void")
}

/// The annotations that keep cluster-autoscaler and Karpenter from removing a pod's node.
pub(super) fn unevictable() -> Value {
    json!({SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"})
}

/// Affinity rather than `nodeName`, so that kube-scheduler still checks the fit.
pub(super) fn pinned_to(node: Option<&str>) -> Value {
    let is_the_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let terms = json!({"nodeSelectorTerms": [{"matchFields": [is_the_node]}]});
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}})
}

pub(super) fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

/// A container's security context that passes the `restricted` pod security standard.
pub(super) fn harmless() -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": 65532,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn job_container(
    image: &str,
    worker: &str,
    (resources, slices): (Resources, u32),
    scope: &Scope,
    attempt: AttemptId,
) -> Value {
    let mut env = Vec::from_iter(scope.endpoints.variables().map(|it| variable(it.0, &it.1)));
    env.extend([
        variable(setting::ATTEMPT, &attempt.to_string()),
        variable(setting::TOKEN_FILE, &format!("{TOKEN_DIR}/{TOKEN_KEY}")),
        variable(setting::DIR, &format!("{WORK_DIR}/attempt")),
        variable(setting::RESULT_FILE, "/dev/termination-log"),
        if resources.gpus > 0 { variable(setting::GPUS, "all") } else { no_gpus() },
    ]);
    // There is no CPU limit: cores that nobody else wants may as well feed the GPU.
    let mut limits = json!({"memory": quantity(resources.memory)});
    if resources.gpus > 0 {
        limits[GPU] = resources.gpus.slices(slices).to_string().into();
    }
    let mut requests = limits.clone();
    requests["cpu"] = format!("{}m", resources.cpus.0).into();
    json!({
        "name": JOB_CONTAINER,
        "image": image,
        "command": [worker, "run"],
        "env": env,
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [
            {"name": "stoker", "mountPath": WORK_DIR},
            {"name": "stoker-token", "mountPath": TOKEN_DIR, "readOnly": true},
        ],
    })
}

/// Like the job's container, but it may write to the folder of environments.
fn unpacker(job: &Value, worker: &str) -> Value {
    let mut unpacker = json!({"name": UNPACKER, "command": [worker, "unpack"]});
    for field in ["image", "imagePullPolicy", "env", "resources", "securityContext", "volumeMounts"]
    {
        unpacker[field] = job[field].clone();
    }
    let mounts = unpacker["volumeMounts"].as_array_mut().into_iter().flatten();
    for mount in mounts.filter(|it| it["mountPath"] == ENVIRONMENTS_DIR) {
        mount["readOnly"] = false.into();
    }
    unpacker
}

/// It passes a quota that demands requests and limits.
pub(super) fn installer(image: &str, destination: &str) -> Value {
    json!({
        "name": "stoker-worker",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/stoker-worker", "install", destination],
        "resources": {
            "requests": {"cpu": "1m", "memory": "1Mi"},
            "limits": {"cpu": "1", "memory": "64Mi"},
        },
        "securityContext": harmless(),
        "volumeMounts": [{"name": "stoker", "mountPath": WORK_DIR}],
    })
}

/// Merges objects, appends to lists, and replaces anything else.
pub(super) fn add(base: &mut Value, addition: Value) {
    match (base, addition) {
        (Value::Object(base), Value::Object(fields)) => {
            fields
                .into_iter()
                .for_each(|(name, value)| add(base.entry(name).or_insert(Value::Null), value));
        }
        (Value::Array(base), Value::Array(items)) => base.extend(items),
        (base, addition) => *base = addition,
    }
}

fn quantity(bytes: Bytes) -> String {
    if bytes == bytes.whole_mebibytes() {
        format!("{}Mi", bytes.0 >> 20)
    } else {
        bytes.0.to_string()
    }
}

/// A label must start and end with a letter or digit, which a slug need not.
pub(super) fn label_value(slug: &str) -> &str {
    slug.trim_matches(['-', '_'])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use stoker_common::document::read;
    use stoker_common::{JobId, JobSpec, Timestamp};
    use stoker_planner::{Action, Input, Node, Planner, record, route};

    use super::*;

    const CONFIG: &str = "
kubernetes: {worker_image: stoker-worker:1}
images: {ready-made:1: {worker: /usr/bin/stoker-worker}}
mounts: {coco: {path: /coco, volume: {nfs: {server: files, path: /coco}}}}
projects: {_lab: {mounts: [coco], secrets: {KEY: {env: hunter2}}}}
pools:
  ci-rl:
    selector: {pool: rl}
    node: {gpus: 2, gpu_memory: 24GB, cpus: 16, memory: 100Gi}
    tolerations: [{key: team, value: ml}]
    checkpoints: {persistentVolumeClaim: {claimName: shared}}
    cache: {persistentVolumeClaim: {claimName: shared}}
    template:
      metadata: {labels: {team: ml}}
      spec:
        imagePullSecrets: [{name: registry}]
        volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
        containers: [{name: job, volumeMounts: [{name: data, mountPath: /data}]}]
";

    fn pod(job: &str) -> Value {
        let config = Arc::new(read::<Config>(CONFIG.as_bytes()).unwrap());
        crate::executor::check(&config).unwrap();
        let (spec, now): (JobSpec, _) = (read(job.as_bytes()).unwrap(), Timestamp::default());
        let job = record(
            JobId::from_bits(1),
            "_lab".parse().unwrap(),
            &spec,
            route(&config, &spec).unwrap(),
            now,
        );
        let pools = [(job.pool.clone(), None)].into();
        let node = Node {
            name: "n1".into(),
            pools,
            responsive: true,
            allocatable: config.pools[&job.pool].usable(),
            max_attempts: 1,
            ..Node::default()
        };
        let inputs =
            [Input::NodeSeen(Box::new(node)), Input::Submit { number: 1, job: Box::new(job) }];
        let effect = Planner::new(config.clone(), Default::default(), now)
            .step(inputs, now)
            .effects
            .remove(0);
        let Action::Start(job, terms) = effect.action else { panic!("{effect:?}") };
        let scope = Scope {
            namespace: "ml".into(),
            instance: "abc123".into(),
            endpoints: crate::executor::Endpoints {
                url: "http://stoker:7117".into(),
                ..Default::default()
            },
        };
        render(&config, &scope, &effect.pool, (&job, effect.attempt), terms).unwrap()
    }

    #[test]
    fn a_gpu_job_s_pod() {
        let pod = pod("{name: 'a \"name\" $(HOME)', model: ppo, command: train --password \
                       hunter2, env: {TOKEN: hunter2}, setup: hunter2, secrets: KEY, \
                       mounts: coco, outputs: model.pt}");
        assert!(!pod.to_string().contains("hunter2"));
        insta::assert_json_snapshot!(pod);
    }

    #[test]
    fn f19_shared_memory_is_in_memory_sized_and_within_the_job_s_limit() {
        let spec = &pod("{model: ppo, command: x, memory: 8Gi}")["spec"];
        let named = |list: &Value| {
            list.as_array().unwrap().iter().find(|it| it["name"] == "stoker-shm").cloned().unwrap()
        };
        assert_eq!(named(&spec["containers"][0]["volumeMounts"])["mountPath"], "/dev/shm");
        assert_eq!(
            named(&spec["volumes"])["emptyDir"],
            json!({"medium": "Memory", "sizeLimit": "4096Mi"})
        );
        assert_eq!(spec["containers"][0]["resources"]["limits"]["memory"], "8192Mi");
    }

    #[test]
    fn an_image_that_has_the_worker_needs_no_init_container() {
        let spec = &pod("{model: ppo, command: x, image: 'ready-made:1'}")["spec"];
        assert_eq!(
            (&spec["initContainers"], &spec["containers"][0]["command"]),
            (&Value::Null, &json!(["/usr/bin/stoker-worker", "run"]))
        );
    }

    #[test]
    fn a_job_without_gpus_sees_none() {
        let container = &pod("{model: ppo, command: x, gpus: 0}")["spec"]["containers"][0];
        assert!(
            container["env"]
                .as_array()
                .unwrap()
                .contains(&json!({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}))
        );
        assert_eq!(container["resources"]["limits"].get(GPU), None);
    }
}
