//! The volumes that a job's pod has for checkpoints, the package cache, its environment and mounts.

use serde_json::{Value, json};
use stoker_common::Job;
use stoker_common::config::{Config, Pool, Volume};
use stoker_common::document::{Invalid, ensure};

use super::template::check_shape;
use crate::executor::folders::{self, CACHE_DIR, CHECKPOINT_DIR, ENVIRONMENTS_DIR, RESUMED_DIR};

/// The pod's `volumes`, and its container's `volumeMounts`. A job is shown only its own folder of a
/// shared volume.
pub(super) fn of(
    config: &Config,
    pool: &Pool,
    job: &Job,
) -> Result<(Vec<Value>, Vec<Value>), Invalid> {
    let [checkpoints, cache] = folders::in_shared(job);
    let checkpoints = json!({"mountPath": CHECKPOINT_DIR, "subPath": checkpoints});
    let cache = json!({"mountPath": CACHE_DIR, "subPath": cache});
    let mut wanted = vec![(pool.checkpoints.as_ref(), checkpoints), (pool.cache.as_ref(), cache)];
    if let Some(part) = folders::resumed(job) {
        let place = json!({"mountPath": RESUMED_DIR, "subPath": part, "readOnly": true});
        wanted.push((pool.checkpoints.as_ref(), place));
    }
    if let Some((part, _)) = folders::environment(pool, job) {
        let place = json!({"mountPath": ENVIRONMENTS_DIR, "subPath": part, "readOnly": true});
        wanted.push((pool.cache.as_ref(), place));
    }
    for name in &job.mounts {
        let mount = config.granted_mount(&job.project, name)?;
        ensure(mount.volume.is_some(), &format!("mounts.{name}.volume"), "has been removed")?;
        let place = json!({"mountPath": mount.path, "readOnly": !mount.writable});
        wanted.push((mount.volume.as_ref(), place));
    }
    // A pod that names one claim in two volumes never starts.
    let (mut sources, mut mounts) = (Vec::<&Volume>::new(), Vec::new());
    for (source, mut mount) in wanted.into_iter().filter_map(|(it, mount)| Some((it?, mount))) {
        let index = sources.iter().position(|&it| it == source).unwrap_or(sources.len());
        sources.extend((index == sources.len()).then_some(source));
        mount["name"] = name(index).into();
        mounts.push(mount);
    }
    let volumes = sources.into_iter().enumerate().map(|(index, it)| named(it, &name(index)));
    Ok((volumes.collect(), mounts))
}

fn name(index: usize) -> String {
    format!("stoker-volume-{index}")
}

pub(super) fn named(source: &Volume, name: &str) -> Value {
    let mut volume = Value::Object(source.clone());
    volume["name"] = name.into();
    volume
}

pub(crate) fn check(config: &Config) -> Result<(), Invalid> {
    let pools = config.pools.iter().flat_map(|(name, pool)| {
        [("checkpoints", &pool.checkpoints), ("cache", &pool.cache)]
            .map(|(field, volume)| (format!("pools.{name}.{field}"), volume))
    });
    let mounts =
        config.mounts.iter().map(|(name, it)| (format!("mounts.{name}.volume"), &it.volume));
    for (field, source) in pools.chain(mounts).filter_map(|(field, it)| Some((field, it.as_ref()?)))
    {
        check_shape::<k8s_openapi::api::core::v1::Volume>(&field, &named(source, "v"))?;
        ensure(
            source.len() == 1 && source.iter().all(|(key, it)| key != "name" && it.is_object()),
            &field,
            "give one source and no name, like `{persistentVolumeClaim: {claimName: data}}`",
        )?;
    }
    Ok(())
}
