//! Chooses a job's kind, pool and image, or says why there is none.

use stoker_common::api::{Resolved, WarmRequest};
use stoker_common::config::{Config, ExecutorKind, Kind, Pool};
use stoker_common::document::{Invalid, ensure, nearest};
use stoker_common::{
    Combination, Duration, GateResult, Gpus, Job, JobId, JobSpec, KindName, Limits, Needs,
    PoolName, Progress, Project, Route, RouteReason, State, Times, Timestamp, joined, listed,
};

use crate::model::{Announcement, requests};
use crate::routing::grants;

const DEFAULT_TIMEOUT: Duration = Duration::minutes(24 * 60);
const DEFAULT_WARMTH: Duration = Duration::minutes(15);

/// Fills in a job's defaults and chooses its pool. It depends on the config alone, so the answer is
/// the same whether or not any node is running.
pub fn route(config: &Config, spec: &JobSpec) -> Result<Resolved, Invalid> {
    let (kind_name, kind) = kind_of(config, spec.kind.as_deref(), spec.model.as_deref())?;
    let candidates = candidates(config, spec.pool.as_deref(), Some(kind))?;
    let wants_gpu =
        spec.gpu_memory.is_some() || candidates.first().is_some_and(|(_, pool)| pool.node.gpus > 0);
    let needs = Needs {
        gpus: spec.gpus.unwrap_or(Gpus::whole(wants_gpu.into())),
        gpu_memory: spec.gpu_memory,
        cpus: spec.cpus,
        memory: spec.memory,
        nodes: spec.nodes,
    };

    let (pool_name, pool, passed_over) = first_fit(config, needs, &candidates)?;
    let needs = Needs { gpus: pool.granted(needs.gpus), ..needs };
    let image = spec.image.as_ref().or(kind.image.as_ref()).cloned();
    if image.is_none() && pool.uses_images() {
        return Err(Invalid::new(
            "image",
            format!("is missing, and kind {kind_name} has no default; name the image to run in"),
        ));
    }

    let (rule, why_kind) = match (&spec.kind, &spec.model) {
        (None, Some(model)) => {
            (RouteReason::Model, format!("model {model} is of kind {kind_name}"))
        }
        _ => (RouteReason::Kind, format!("the job names kind {kind_name}")),
    };
    let (reason, message) = match passed_over {
        _ if spec.pool.is_some() => (RouteReason::Pool, format!("the job names pool {pool_name}")),
        Some(misfit) => (
            RouteReason::Size,
            format!("{why_kind}, and goes to {pool_name} because it {}", misfit.message),
        ),
        None => (rule, format!("{why_kind}, which runs on {pool_name}")),
    };
    Ok(Resolved {
        name: spec.name.clone().or(spec.model.clone()).unwrap_or(kind_name.to_string()),
        model: spec.model.clone(),
        kind: kind_name.clone(),
        pool: pool_name.clone(),
        image,
        route: Route { reason, message },
        needs,
        resources: requests::declared(needs, pool),
        priority: spec.priority.unwrap_or_default().0,
        limits: Limits {
            timeout: spec.timeout.unwrap_or(DEFAULT_TIMEOUT),
            queue_timeout: spec.queue_timeout,
            stall_timeout: spec.stall_timeout.unwrap_or(config.attempts.stall_timeout),
            retries: spec.retries.unwrap_or(0),
            keep_on_failure: spec.keep_on_failure.filter(|&it| it > Duration::ZERO),
        },
    })
}

/// Routes an announcement as its job will be. `id` is for one that has no `key`.
pub fn route_announcement(
    config: &Config,
    project: Project,
    request: WarmRequest,
    id: String,
    made_at: Timestamp,
) -> Result<Announcement, Invalid> {
    config.admit_project(&project)?;
    let WarmRequest { kind, model, pool, image, gpu_memory, r#in, r#for, nodes, key, .. } = request;
    if let Some(name) =
        kind.as_ref().filter(|&name| !config.kinds.keys().any(|it| it.as_str() == name))
    {
        let is_model = config.kinds.values().any(|kind| kind.models.contains(name));
        ensure(!is_model, "kind", format!("`{name}` is a model; give it as `model`"))?;
    }
    let is_routed = kind.is_some() || model.is_some();
    let kind = is_routed.then(|| kind_of(config, kind.as_deref(), model.as_deref())).transpose()?;
    grants::check_image(config, &project, image.as_deref())?;
    let (candidates, closed): (Vec<_>, Vec<_>) =
        candidates(config, pool.as_deref(), kind.map(|(_, kind)| kind))?
            .into_iter()
            .partition(|(name, _)| config.opens_pool(&project, name));
    if let ([], [(name, _), ..]) = (&candidates[..], &closed[..]) {
        return Err(grants::closed(config, &project, name));
    }
    let needs = Needs {
        gpus: Gpus::whole(gpu_memory.is_some().into()),
        gpu_memory,
        cpus: None,
        memory: None,
        nodes: None,
    };
    let (name, pool, _) = first_fit(config, needs, &candidates)?;
    let (nodes, max) = (nodes.unwrap_or(1), pool.max.unwrap_or(u32::MAX));
    ensure(nodes <= max, "nodes", format!("is more than the `max` of {name}, which is {max}"))?;
    let image = image.or_else(|| kind?.1.image.clone()).filter(|_| pool.uses_images());
    let may_move = kind.is_some_and(|(_, kind)| kind.fallback);
    let fallbacks =
        candidates.iter().filter(|(name, it)| may_move && misfit(needs, name, it).is_none());
    let fallbacks = fallbacks.map(|&(name, _)| name.clone()).collect();
    let opens_at = made_at + r#in.unwrap_or_default();
    let closes_at = opens_at + r#for.unwrap_or(DEFAULT_WARMTH);
    let (id, pool) = (key.unwrap_or(id), name.clone());
    Ok(Announcement {
        id,
        project,
        pool,
        image,
        builder: None,
        environment: None,
        fallbacks,
        nodes,
        made_at,
        booted_at: None,
        opens_at,
        closes_at,
    })
}

/// The pool that is named, or else the kind's pools in order of preference.
fn candidates<'a>(
    config: &'a Config,
    pool: Option<&str>,
    kind: Option<&Kind>,
) -> Result<Vec<(&'a PoolName, &'a Pool)>, Invalid> {
    let preferred = kind.into_iter().flat_map(|kind| &kind.pools);
    match pool {
        Some(name) => Ok(vec![named("pool", name, config.pools.iter(), PoolName::as_str)?]),
        None => Ok(preferred.filter_map(|name| config.pools.get_key_value(name)).collect()),
    }
}

/// The first pool whose nodes are large enough, with why the one before it is not.
fn first_fit<'a>(
    config: &Config,
    needs: Needs,
    candidates: &[(&'a PoolName, &'a Pool)],
) -> Result<(&'a PoolName, &'a Pool, Option<Invalid>), Invalid> {
    let mut misfits: Vec<_> =
        candidates.iter().map_while(|(name, pool)| misfit(needs, name, pool)).collect();
    let &(name, pool) =
        candidates.get(misfits.len()).ok_or_else(|| too_large(config, needs, &misfits))?;
    Ok((name, pool, misfits.pop()))
}

/// The first record of a routed job.
pub fn record(
    id: JobId,
    project: Project,
    spec: &JobSpec,
    resolved: Resolved,
    now: Timestamp,
) -> Job {
    let Resolved { name, model, kind, pool, image, route, needs, priority, limits, resources: _ } =
        resolved;
    Job {
        id,
        name,
        project,
        sweep: None,
        matrix: Combination::new().into(),
        parallel: spec.parallel,
        rank: spec.ranking(),
        seeds: spec.seeds,
        trials: spec.trials,
        stop_early: spec.stop_early,
        pruning: None,
        baseline: spec.baseline.clone(),
        revision: spec.revision.clone().map(Into::into),
        group: spec.group.clone(),
        key: spec.key.clone(),
        retry_of: None,
        resumed_from: None,
        continues: None,
        parents: Default::default(),
        steps: Default::default(),
        gitlab: None,
        lease: None,
        model,
        kind,
        pool,
        allowed_pools: None,
        image,
        image_digest: None,
        image_warning: None,
        route,
        needs,
        priority,
        limits,
        labels: spec.labels.clone().into(),
        workdir: spec.workdir.as_ref().and_then(|digest| digest.parse().ok()),
        packages: None,
        has_setup: spec.setup.is_some(),
        outputs: spec.outputs.clone().into(),
        mounts: spec.mounts.clone(),
        gates: spec.gates.iter().cloned().map(GateResult::from).collect::<Vec<_>>().into(),
        state: State::Queued,
        reason: None,
        message: None,
        hint: None,
        exit_code: None,
        attempts: Vec::new(),
        progress: Progress::default(),
        submitted_at: now,
        started_at: None,
        finished_at: None,
        times: Times::default(),
        cost: None,
    }
}

fn kind_of<'a>(
    config: &'a Config,
    kind: Option<&str>,
    model: Option<&str>,
) -> Result<(&'a KindName, &'a Kind), Invalid> {
    if let Some(kind) = kind {
        return named("kind", kind, config.kinds.iter(), KindName::as_str);
    }
    let models =
        config.kinds.iter().flat_map(|kind| kind.1.models.iter().map(move |model| (model, kind)));
    let model = model.unwrap_or_default();
    named("model", model, models, String::as_str).map(|(_, kind)| kind).map_err(|invalid| {
        let kinds = listed(config.kinds.keys());
        let message = format!("{}. For another model, give its `kind`: {kinds}", invalid.message);
        Invalid { message, ..invalid }
    })
}

/// Finds `wanted` among `known`, or refuses it with the known names.
fn named<'a, K, V>(
    field: &str,
    wanted: &str,
    known: impl Iterator<Item = (&'a K, V)> + Clone,
    name: fn(&K) -> &str,
) -> Result<(&'a K, V), Invalid> {
    known.clone().find(|(key, _)| name(key) == wanted).ok_or_else(|| {
        let names = known.map(|(key, _)| name(key));
        let guess = nearest(wanted, names.clone())
            .map(|guess| format!(" (did you mean `{guess}`?)"))
            .unwrap_or_default();
        let names = listed(names);
        Invalid::new(field, format!("`{wanted}` is not a known {field}{guess}. Known: {names}"))
    })
}

/// The pools that a job may go to while its own cannot get nodes, in order.
pub(crate) fn fallbacks<'a>(config: &'a Config, job: &Job) -> Vec<&'a PoolName> {
    let may_move = |kind: &&Kind| kind.fallback && job.route.reason != RouteReason::Pool;
    let pools = config.kinds.get(&job.kind).filter(may_move).into_iter().flat_map(|it| &it.pools);
    pools.filter(|&name| *name != job.pool && suits(config, job, name)).collect()
}

/// Whether a job that was routed elsewhere could run in a pool.
pub(crate) fn suits(config: &Config, job: &Job, name: &PoolName) -> bool {
    let platform = || config.pools.get(&job.pool).map(Pool::platform);
    config.pools.get(name).is_some_and(|pool| {
        misfit(job.needs, name, pool).is_none()
            && job.allowed_pools.as_ref().is_none_or(|allowed| allowed.contains(name))
            && config.opens_pool(&job.project, name)
            && (job.image.is_some() || !pool.uses_images())
            && (job.packages.is_none() || platform() == Some(pool.platform()))
    })
}

/// Why an empty node of `pool` could not take the job, with both numbers.
pub(crate) fn misfit(needs: Needs, name: &PoolName, pool: &Pool) -> Option<Invalid> {
    let (node, usable) = (pool.node, pool.usable());
    let (field, message) = if needs.gpus > node.gpus {
        ("gpus", format!("needs {} GPU and a node of {name} has {}", needs.gpus, node.gpus))
    } else if let Some(why) = too_few(needs, name, pool) {
        ("nodes", format!("needs {} nodes and {why}", needs.ranks()))
    } else if let Some(why) = indivisible(needs.gpus, name, pool) {
        ("gpus", format!("needs {} GPU and {why}", needs.gpus))
    } else if let Some((wanted, card)) =
        needs.gpu_memory.zip(node.gpu_memory).filter(|(wanted, card)| wanted > card)
    {
        ("gpu_memory", format!("needs {wanted} of GPU memory and the cards in {name} have {card}"))
    } else if let Some(cpus) = needs.cpus.filter(|&cpus| cpus > usable.cpus) {
        (
            "cpus",
            format!(
                "needs {cpus} CPUs and a node of {name} can give {} (its {} less what is reserved)",
                usable.cpus, node.cpus
            ),
        )
    } else if let Some(memory) = needs.memory.filter(|&memory| memory > usable.memory) {
        let (usable, whole) = (usable.memory.approximate(), node.memory);
        (
            "memory",
            format!(
                "needs {memory} of memory and a node of {name} can give {usable} (its {whole} \
                 less what is reserved)"
            ),
        )
    } else {
        return None;
    };
    Some(Invalid::new(field, message))
}

/// Why a pool could never give a job all its nodes.
fn too_few(needs: Needs, name: &PoolName, pool: &Pool) -> Option<String> {
    match pool.executor {
        _ if needs.ranks() == 1 => None,
        ExecutorKind::Slurm => None,
        ExecutorKind::Kubernetes => pool
            .max
            .filter(|&max| max < needs.ranks())
            .map(|max| format!("{name} has a `max` of {max}")),
        ExecutorKind::Local => pool.machine_gpus.filter(|&all| needs.all_gpus() > all).map(|all| {
            format!("they would all be this machine, which has {all} GPU (`gpus: 0` needs none)")
        }),
        other => Some(format!("{name} runs each job on one, as it is on {other}")),
    }
}

/// Why a pool's cards do not come in that amount.
fn indivisible(gpus: Gpus, name: &PoolName, pool: &Pool) -> Option<String> {
    let how = match pool.executor {
        _ if pool.has_mig() && gpus.slices(pool.slices()) > 1 => {
            let instance = Gpus::of_slices(1, pool.slices());
            return Some(format!("a job in {name} has one MIG instance, which is {instance}"));
        }
        _ if !gpus.is_fraction() || pool.gpu_sharing.is_some() => return None,
        ExecutorKind::Local => return None,
        ExecutorKind::Kubernetes => "NVIDIA's time-slicing or MIG on its nodes",
        ExecutorKind::Slurm => "Slurm's shards",
        other => return Some(format!("{name} gives each job a whole node, as it is on {other}")),
    };
    Some(format!(
        "{name} does not share its cards (that takes {how}, and `pools.{name}.gpu_sharing: \
         {{slices: 4}}`)"
    ))
}

fn too_large(config: &Config, needs: Needs, misfits: &[Invalid]) -> Invalid {
    let mut reasons: Vec<_> = misfits.iter().map(|misfit| &misfit.message).collect();
    reasons.dedup();
    let reasons = joined(reasons, "; it ");
    let field = misfits.last().and_then(|misfit| misfit.field.clone());
    let is_part = needs.gpus.is_fraction() && field.as_deref() == Some("gpus");
    let fix = match config.pools.iter().find(|(name, pool)| misfit(needs, name, pool).is_none()) {
        Some((name, _)) if is_part => format!("Ask for `gpus: 1`, or set `pool: {name}`"),
        None if is_part && reasons.contains("MIG instance") => {
            "Ask for no more than that".to_owned()
        }
        None if is_part => "Ask for `gpus: 1`".to_owned(),
        None if field.as_deref() == Some("nodes") => "Ask for fewer".to_owned(),
        Some((name, _)) => format!("Ask for less, or set `pool: {name}`, which is large enough"),
        None => "Ask for less, or add a pool with larger nodes".to_owned(),
    };
    Invalid { field, ..Invalid::whole(format!("the job could never start: it {reasons}. {fix}")) }
}
