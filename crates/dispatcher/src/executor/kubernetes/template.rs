//! A pool's pod template and tolerations: what the operator may set, and what Stoker adds.

use k8s_openapi::api::core::v1::{PodTemplateSpec, Toleration};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stoker_common::PoolName;
use stoker_common::config::Pool;
use stoker_common::document::{Invalid, ensure};

use super::quantity::GPU;

/// The container that runs the job.
pub(super) const JOB_CONTAINER: &str = "job";
/// Kubernetes would evict a pod after five minutes of either. The lease decides that instead.
pub(super) const OUTAGE_TAINTS: [&str; 2] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

const BY_STOKER: &str = "is set by Stoker; remove it";
const BY_SELECTOR: &str = "would hide nodes from Stoker's planning; use the pool's `selector`";
const POD_FIELDS: [(&str, &str); 9] = [
    ("/metadata/name", BY_STOKER),
    ("/metadata/namespace", "is set by `kubernetes.namespace`; remove it"),
    ("/spec/restartPolicy", BY_STOKER),
    ("/spec/automountServiceAccountToken", BY_STOKER),
    ("/spec/terminationGracePeriodSeconds", "follows `attempts.grace`; remove it"),
    ("/spec/activeDeadlineSeconds", "follows the job's `timeout`; remove it"),
    ("/spec/nodeName", BY_SELECTOR),
    ("/spec/nodeSelector", BY_SELECTOR),
    ("/spec/affinity/nodeAffinity", BY_SELECTOR),
];
const CONTAINER_FIELDS: [&str; 8] = [
    "/image",
    "/command",
    "/args",
    "/terminationMessagePath",
    "/resources/requests/cpu",
    "/resources/requests/memory",
    "/resources/limits/memory",
    "/resources/limits/nvidia.com~1gpu",
];

/// Refuses what Kubernetes does not know, and what Stoker would have to override.
pub(crate) fn check(name: &PoolName, pool: &Pool) -> Result<(), Invalid> {
    let field = format!("pools.{name}");
    check_shape::<Vec<Toleration>>(&format!("{field}.tolerations"), &json!(pool.tolerations))?;
    for (name, hook) in pool.hooks() {
        let template = Value::Object(hook.template.clone().unwrap_or_default());
        let fixed =
            CONTAINER_FIELDS.iter().filter(|it| !it.ends_with("cpu") && !it.ends_with("memory"));
        check_template(&format!("{field}.{name}.template"), &template, fixed)?;
    }
    check_template(&format!("{field}.template"), &of(pool), CONTAINER_FIELDS.iter())
}

/// `fixed` are the fields of the container that it may not set.
fn check_template<'a>(
    field: &str,
    template: &Value,
    fixed: impl Iterator<Item = &'a &'static str> + Clone,
) -> Result<(), Invalid> {
    check_shape::<PodTemplateSpec>(field, template)?;
    let dotted = |pointer: &str| pointer.replace('/', ".").replace("~1", "/");
    for (pointer, why) in POD_FIELDS {
        ensure(template.pointer(pointer).is_none(), &format!("{field}{}", dotted(pointer)), why)?;
    }
    let containers = template["spec"]["containers"].as_array().into_iter().flatten();
    for (index, container) in containers.enumerate() {
        let field = format!("{field}.spec.containers[{index}]");
        let why =
            "must be `job`; put a sidecar under `initContainers`, with `restartPolicy: Always`";
        ensure(container["name"] == JOB_CONTAINER && index == 0, &format!("{field}.name"), why)?;
        for pointer in fixed.clone() {
            let field = format!("{field}{}", dotted(pointer));
            ensure(container.pointer(pointer).is_none(), &field, "comes from the job; remove it")?;
        }
    }
    Ok(())
}

/// Kubernetes' types skip a field that they do not know, so what does not come back was not read.
pub(super) fn check_shape<T: DeserializeOwned + Serialize>(
    field: &str,
    given: &Value,
) -> Result<(), Invalid> {
    let typed: T = serde_path_to_error::deserialize(given).map_err(|error| {
        let path = error.path().to_string();
        let dot = if path.starts_with('[') { "" } else { "." };
        Invalid::new(format!("{field}{dot}{path}"), error.inner().to_string())
    })?;
    let Some(path) = first_missing(given, &json!(typed)) else { return Ok(()) };
    let why = "Kubernetes 1.34 has no such field; check its spelling and place";
    Err(Invalid::new(format!("{field}{path}"), why))
}

fn first_missing(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match kept.get(name) {
            Some(kept) => Some(format!(".{name}{}", first_missing(value, kept)?)),
            None => (!value.is_null()).then(|| format!(".{name}")),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", first_missing(item, &kept[index])?))
        }),
        _ => None,
    }
}

pub(super) fn of(pool: &Pool) -> Value {
    Value::Object(pool.template.clone().unwrap_or_default())
}

/// All that the pool's pods tolerate.
pub(super) fn tolerations(pool: &Pool) -> Vec<Toleration> {
    let template = of(pool);
    let given = template["spec"]["tolerations"].as_array().into_iter().flatten().cloned();
    let given = given.chain(pool.tolerations.iter().cloned().map(Value::Object));
    let gpu = (pool.node.gpus > 0).then_some((GPU, "NoSchedule"));
    let added = gpu.into_iter().chain(OUTAGE_TAINTS.map(|key| (key, "NoExecute")));
    let added =
        added.map(|(key, effect)| json!({"key": key, "operator": "Exists", "effect": effect}));
    given.chain(added).filter_map(|toleration| serde_json::from_value(toleration).ok()).collect()
}

#[cfg(test)]
mod tests {
    use stoker_common::config::Config;
    use stoker_common::document::read;

    #[test]
    fn a_template_is_refused_at_the_line_of_its_mistake() {
        for (spec, expected) in [
            ("imagePullSecret: []", "imagePullSecret: Kubernetes 1.34 has no such field"),
            (
                "volumes: [{name: d, hostPath: {paht: /d}}]",
                "volumes[0].hostPath.paht: Kubernetes 1.34 has no such field",
            ),
            ("hostNetwork: maybe", "hostNetwork: invalid type"),
            ("nodeSelector: {a: b}", "nodeSelector: would hide nodes"),
            (
                "automountServiceAccountToken: true",
                "automountServiceAccountToken: is set by Stoker",
            ),
            ("containers: [{name: main}]", "containers[0].name: must be `job`"),
            ("containers: [{name: job, image: x}]", "containers[0].image: comes from the job"),
        ] {
            let source = format!(
                "pools:\n  ci-rl:\n    node: {{cpus: 8, memory: 8Gi}}\n    template:\n      \
                 spec:\n        {spec}\n"
            );
            let config: Config = read(source.as_bytes()).unwrap();
            let error = crate::executor::check(&config)
                .unwrap_err()
                .located_in(source.as_bytes())
                .to_string();
            assert!(
                error.starts_with(&format!("line 6: pools.ci-rl.template.spec.{expected}")),
                "{error}"
            );
        }
    }
}
