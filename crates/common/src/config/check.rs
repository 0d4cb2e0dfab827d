//! The rules of a config that span fields.

use std::collections::BTreeMap;

use super::{Config, Pool, check_executor, check_scaling, nats, project};
use crate::document::{Invalid, ensure, nearest};
use crate::spec::check_image;
use crate::{Duration, PoolName};

pub(super) fn check(config: &Config) -> Result<(), Invalid> {
    config.public_url.iter().try_for_each(|url| check_url("public_url", url))?;
    let is_one = config.public_url.as_ref().is_none_or(|url| !url.contains(",http"));
    ensure(is_one, "public_url", "is for links, so give one; `worker_url` takes several")?;
    config.worker_urls().try_for_each(|url| check_url("worker_url", url))?;
    let is_plain = config.worker_url.as_ref().is_some_and(|urls| urls.contains("http://"));
    ensure(config.tls.is_none() || !is_plain, "worker_url", "must have `https://` with `tls`")?;
    config.worker_urls().try_for_each(|url| config.check_worker_url(url))?;
    let is_usable = config.limits.requests_per_second >= 10;
    ensure(is_usable, "limits.requests_per_second", "would starve workers; make it at least 10")?;
    ensure(config.limits.max_queued > 0, "limits.max_queued", "must be at least 1")?;
    ensure(
        config.attempts.lease >= Duration::seconds(1),
        "attempts.lease",
        "is too short to renew; make it at least `1s`",
    )?;
    ensure(
        config.attempts.node_timeout >= Duration::seconds(20),
        "attempts.node_timeout",
        "is too short to tell a dead node from a slow one; make it at least `20s`",
    )?;
    for (field, time) in [
        ("attempts.stall_timeout", Some(config.attempts.stall_timeout)),
        ("attempts.startup_timeout", config.attempts.startup_timeout),
        ("attempts.output_timeout", Some(config.attempts.output_timeout)),
    ] {
        ensure(time != Some(Duration::ZERO), field, "must be more than zero")?;
    }
    config.storage.check()?;
    project::check(config)?;
    if let Some(image) = &config.kubernetes.worker_image {
        check_image("kubernetes.worker_image", image)?;
    }
    for (name, image) in &config.images {
        ensure(
            image.worker.starts_with('/'),
            &format!("images.{name}.worker"),
            "must be an absolute path in the image",
        )?;
    }
    nats::check(config)?;
    for (host, registry) in &config.registries {
        let field = format!("registries.{host}");
        ensure(!host.contains('/'), &field, "name only the host, like `registry.example.com`")?;
        let is_whole = registry.user.is_some() == registry.password.is_some();
        ensure(is_whole, &field, "give both `user` and `password`, or neither")?;
    }
    let (mut selectors, mut cloud_pools) = (BTreeMap::new(), BTreeMap::new());
    for (name, pool) in &config.pools {
        check_pool(pool).map_err(|it| it.under(format!("pools.{name}")))?;
        if pool.provider.r#type.scales()
            && !pool.selector.is_empty()
            && let Some(other) = selectors.insert(&pool.selector, name)
        {
            let message =
                format!("pool `{other}` scales the nodes with these labels; give each its own");
            return Err(Invalid::new(format!("pools.{name}.selector"), message));
        }
        let kapsule = pool.provider.cluster().map(|it| (it, &pool.provider.pool, "provider"));
        let batch = pool.azure_batch.as_ref().map(|it| (it.url.as_str(), &it.pool, "azure_batch"));
        if let Some((account, given, block)) = kapsule.or(batch)
            && let cloud_name = given.as_deref().unwrap_or(name.as_str()).to_lowercase()
            && let Some(other) =
                cloud_pools.insert((account.trim_end_matches('/'), cloud_name), name)
        {
            let cloud = if batch.is_some() { "Batch" } else { "Kapsule" };
            let message = format!("pool `{other}` scales that {cloud} pool too; give each its own");
            return Err(Invalid::new(format!("pools.{name}.{block}.pool"), message));
        }
    }
    check_kinds(config)?;
    config.gitlab.iter().try_for_each(|gitlab| gitlab.check(config))
}

pub(super) fn check_url(field: &str, url: &str) -> Result<(), Invalid> {
    let host = url.strip_prefix("https://").or(url.strip_prefix("http://"));
    ensure(
        host.is_some_and(|host| !host.is_empty() && !host.contains(['@', ' ', '?', '#'])),
        field,
        "write it like `https://HOST` or `http://HOST:PORT`, with no password or query",
    )
}

fn check_pool(pool: &Pool) -> Result<(), Invalid> {
    let (node, usable) = (pool.node, pool.usable());
    ensure(
        node.gpus == 0 || node.gpu_memory.is_some(),
        "node.gpu_memory",
        "is missing; give each card's size, such as `24GB`",
    )?;
    ensure(
        node.gpus > 0 || node.gpu_memory.is_none(),
        "node.gpus",
        "is 0, but `gpu_memory` is set; give the number of GPUs",
    )?;
    ensure(
        usable.cpus.0 > 0,
        "node.cpus",
        "leaves nothing for jobs; make it larger than `reserved.cpus`",
    )?;
    ensure(
        usable.memory.0 > 0,
        "node.memory",
        "leaves nothing for jobs; make it larger than `reserved.memory`",
    )?;
    ensure(pool.max != Some(0), "max", "would let no job run; make it at least 1")?;
    ensure(pool.start_timeout > Duration::ZERO, "start_timeout", "must be more than zero")?;
    ensure(pool.shm.is_none_or(|shm| shm.0 > 0), "shm", "must be more than zero")?;
    let priced = pool.price.is_none_or(|price| price.hourly.is_finite() && price.hourly >= 0.0);
    ensure(priced, "price.hourly", "must be a number, zero or more")?;
    ensure(pool.slots != Some(0), "slots", "would let no job run; make it at least 1")?;
    check_executor::check(pool)?;
    check_scaling::check(pool)
}

fn check_kinds(config: &Config) -> Result<(), Invalid> {
    ensure(
        !config.kinds.is_empty(),
        "kinds",
        "is missing; add a kind that uses your pools, like `rl: {models: [ppo], pools: [NAME]}`",
    )?;
    let mut owners = BTreeMap::new();
    for (name, kind) in &config.kinds {
        kind.packages.iter().try_for_each(|it| it.check(&format!("kinds.{name}.packages")))?;
        let field = format!("kinds.{name}.pools");
        ensure(!kind.pools.is_empty(), &field, "is empty; list at least one pool")?;
        if let Some(missing) = kind.pools.iter().find(|pool| !config.pools.contains_key(pool)) {
            let fix = match nearest(missing.as_str(), config.pools.keys().map(PoolName::as_str)) {
                Some(guess) => format!("did you mean `{guess}`?"),
                None => "add it under `pools`".to_owned(),
            };
            return Err(Invalid::new(field, format!("there is no pool `{missing}`; {fix}")));
        }
        if let Some(image) = &kind.image {
            check_image(&format!("kinds.{name}.image"), image)?;
        }
        for model in &kind.models {
            if let Some(other) = owners.insert(model, name).filter(|&other| other != name) {
                let message =
                    format!("`{model}` is also a model of kind `{other}`; list it under one kind");
                return Err(Invalid::new(format!("kinds.{name}.models"), message));
            }
        }
    }
    Ok(())
}
