//! `stoker doctor`: tries all that a config depends on, as the dispatcher would use it, and changes
//! nothing. Each adapter has the checks that only it can make.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use secrecy::SecretString;
use stoker_common::PoolName;
use stoker_common::config::{Config, ExecutorKind};

use crate::api::assignment;
use crate::clients::registry::{Pinned, Registries};
use crate::store::Vault;
use crate::util::doctor::{Check, Finding, gauge, get};
use crate::util::secrets::reveal;
use crate::util::tls;
use crate::{executor, gitlab, metrics, nats, provider, storage};

/// `data_dir` is not locked, so this can run beside the dispatcher that uses it. `admin` is that
/// dispatcher's token.
pub async fn examine(config: Config, data_dir: &Path, admin: Option<SecretString>) -> Vec<Finding> {
    let config = Arc::new(config);
    let pools = executor::PoolContext::all(&config, "doctor", &Default::default());
    let (address, nats, cluster, executors, providers, storage, images, gitlab) = tokio::join!(
        address(&config, admin.clone()),
        nats::doctor::examine(&config),
        executor::kubernetes::doctor::examine(&config),
        executor::doctor::examine(&pools),
        provider::doctor::examine(&pools),
        storage::doctor::examine(&config.storage, data_dir),
        images(&config),
        gitlab::doctor::examine(&config, data_dir, admin),
    );
    [settings(&config), address, nats, cluster, executors, providers, storage, images, gitlab]
        .concat()
}

fn settings(config: &Config) -> Vec<Finding> {
    let check = Check("config");
    let key =
        config.encryption_key.as_ref().map(|source| Vault::new(&reveal("encryption_key", source)?));
    let in_the_folder = key.is_none().then(|| {
        check.warning(
            "the encryption key is kept in the data folder, beside what it protects",
            "move it, and set `encryption_key`",
        )
    });
    let identity = config.tls.as_ref().map(tls::Identity::load);
    let misfit = identity.iter().flatten().find_map(|it| it.misfit(config));
    let misfit = misfit.map(|it| check.warning(it, "add that name, unless a proxy answers there"));
    let mistakes = [
        assignment::check_secrets(config).err(),
        crate::notify::check_secrets(config).err(),
        metrics::token(config).err(),
        executor::kubernetes::check_worker_source(config).err(),
        key.and_then(Result::err),
        identity.and_then(Result::err),
        tls::authority(config).err(),
    ];
    let mut findings: Vec<_> = mistakes.into_iter().flatten().map(|it| check.invalid(it)).collect();
    if findings.is_empty() {
        findings.push(check.ok("it is valid, and its secrets can be read"));
    }
    findings.into_iter().chain(misfit).chain(in_the_folder).collect()
}

async fn address(config: &Config, admin: Option<SecretString>) -> Vec<Finding> {
    let check = Check("address");
    let has_remote = config.pools.values().any(|pool| pool.executor != ExecutorKind::Local);
    let Some(url) = config.worker_urls().next() else {
        let fix = "set `worker_url` to the address at which they reach the dispatcher";
        return Vec::from_iter(
            has_remote.then(|| check.warning("jobs will be given the --listen address", fix)),
        );
    };
    let ca = tls::authority(config).unwrap_or_default();
    if let Err(why) = get(&format!("{url}/healthz"), ca.as_deref(), None).await {
        return vec![check.warning(
            format_args!("no dispatcher answers at {url} from here: {why}"),
            "if one is running, make sure that jobs can reach it at that address",
        )];
    }
    let answers = check.ok(format_args!("a dispatcher answers at {url}"));
    let token = metrics::token(config).unwrap_or_default().or(admin);
    let metrics = match get(&format!("{url}/metrics"), ca.as_deref(), token).await {
        Ok(metrics) => metrics,
        Err(why) => {
            let unread = format_args!("it does not say whether any is paused: {why}");
            return vec![answers, Check("pools").skipped(unread, "set STOKER_TOKEN")];
        }
    };
    let is_paused =
        |pool: &&PoolName| gauge(&metrics, &format!("pool_paused{{pool=\"{pool}\"}}")) == Some(1);
    let paused = config.pools.keys().filter(is_paused).map(|pool| {
        Check("pools").warning(
            format_args!("{pool} is paused, and starts no job"),
            format_args!("`stoker pools` says why, and `stoker pools resume {pool}` undoes it"),
        )
    });
    std::iter::once(answers).chain(paused).collect()
}

async fn images(config: &Arc<Config>) -> Vec<Finding> {
    let check = Check("images");
    let registries = match Registries::new(config.clone(), None) {
        Ok(registries) => registries,
        Err(invalid) => return vec![check.invalid(invalid)],
    };
    let mut images = BTreeSet::new();
    for (name, pool) in config.pools.iter().filter(|(_, pool)| pool.uses_images()) {
        let kinds = config.kinds.values().filter(|kind| kind.pools.contains(name));
        images.extend(kinds.filter_map(|kind| kind.image.as_deref()).chain(config.images_of(name)));
        images.extend(
            config.kubernetes.worker_image.as_deref().filter(|_| pool.executor.runs_tasks()),
        );
        images.extend(pool.tpu.as_ref().map(|tpu| tpu.worker_image.as_str()));
        images.extend(pool.hooks().map(|(_, hook)| hook.image.as_str()));
    }
    let look_up = async |image| match registries.pin(image, Instant::now()).await {
        Ok(Pinned { failure: Some(why), .. }) => {
            let fix = "under `registries`, give its login, `plain_http: true` if it has no TLS, or \
                       `resolve: false` if only nodes reach it";
            check.warning(why, fix)
        }
        Ok(Pinned { digest: Some(_), .. }) => check.ok(format_args!("{image} is in its registry")),
        Ok(_) => check.skipped(
            format_args!("{image} is not looked up"),
            "remove its registry's `resolve: false`",
        ),
        Err(invalid) => check.advised(invalid.message, "correct the name"),
    };
    futures::future::join_all(images.into_iter().map(look_up)).await
}
