//! `pools`.

use stoker_common::api::{NodeStatus, PoolStatus, Pools};
use stoker_common::config::{ExecutorKind, Price};
use stoker_common::{Cpus, Resources, joined};

use crate::args::Format;
use crate::client::Client;
use crate::render::{self, or_dash, when};

pub(super) async fn run(client: &Client, format: Format) -> anyhow::Result<()> {
    let Pools { pools } = client.get("pools").await?;
    if format == Format::Json {
        return Ok(pools.iter().try_for_each(render::json)?);
    }
    render::print(render::listing(
        ["POOL", "EXECUTOR", "PROVIDER", "NODE", "READY", "RUNNING", "QUEUED", "PRICE"],
        pools.iter().map(pool_row),
    ))?;
    let nodes: Vec<_> = pools
        .iter()
        .flat_map(|pool| pool.nodes.iter().filter_map(move |node| node_row(pool, node)))
        .collect();
    if !nodes.is_empty() {
        let header = ["NODE", "POOL", "STATE", "GPUS", "CPUS", "MEMORY", "NOTE"];
        render::print(format_args!("\n{}", render::listing(header, nodes)))?;
    }
    for pool in &pools {
        let failures =
            pool.failures.iter().map(|it| format!("{}, {} {}", when(it.at), it.node, it.message));
        let notes = pool.message.iter().cloned().chain(failures).chain(pool.policy.clone());
        let is_named = |note: &str| note.starts_with(&format!("{} ", pool.name));
        let notes = notes.map(|it| {
            if is_named(&it) { format!("\n{it}") } else { format!("\n{}: {it}", pool.name) }
        });
        let notes: String = notes.collect();
        if !notes.is_empty() {
            render::print(notes)?;
        }
    }
    Ok(())
}

fn pool_row(pool: &PoolStatus) -> [String; 8] {
    let node = pool.node;
    let cards =
        node.gpu_memory.map(|size| format!("{} x {size} GPU, ", node.gpus)).unwrap_or_default();
    let pretence = if pool.executor == ExecutorKind::Local { "routed as " } else { "" };
    let ready = pool.nodes.iter().filter(|node| node.ready).count();
    let limits = match (pool.min, pool.max) {
        (0, None) => String::new(),
        (0, Some(max)) => format!(" (max {max})"),
        (min, None) => format!(" (min {min})"),
        (min, Some(max)) => format!(" (min {min}, max {max})"),
    };
    let slots = pool.slots.map(|slots| format!("/{slots}")).unwrap_or_default();
    let price = pool.price.map(|Price { hourly, increment, minimum }| {
        let least =
            if minimum > increment { format!(", at least {minimum}") } else { String::new() };
        format!("{} {hourly}/h, billed per {increment}{least}", pool.currency)
    });
    [
        pool.name.to_string(),
        pool.executor.to_string(),
        pool.provider.to_string(),
        format!("{pretence}{cards}{} CPU, {}", node.cpus, node.memory),
        if pool.executor.places() {
            "-".into()
        } else {
            format!("{ready}/{}{limits}", pool.nodes.len())
        },
        format!("{}{slots}", pool.running),
        pool.queued.to_string(),
        or_dash(price),
    ]
}

/// What is in use of what there is. A node that is no real machine has no row.
fn node_row(pool: &PoolStatus, node: &NodeStatus) -> Option<[String; 7]> {
    let (all, used) = (node.allocatable, node.allocated + node.other);
    let usage = |amount: fn(Resources) -> String| {
        or_dash(all.map(|all| format!("{}/{}", amount(used), amount(all))))
    };
    let others = (node.other - node.leaving).gpus;
    let notes = [
        node.message.clone(),
        (others > 0).then(|| format!("other pods hold {others} GPU")),
        node.pulling.as_ref().and_then(|it| Some(format!("pulling {}", it.split('@').next()?))),
        (node.warm && node.ready).then(|| "warm".to_owned()),
        node.release_at.map(|at| format!("released {} if idle", when(at))),
    ];
    (pool.executor.shows_nodes() || !node.ready).then(|| {
        [
            node.name.clone(),
            pool.name.to_string(),
            node.state.to_string(),
            usage(|it| it.gpus.to_string()),
            usage(|it| Cpus(it.cpus.0 / 100 * 100).to_string()),
            usage(|it| it.memory.approximate()),
            or_dash(Some(joined(notes.into_iter().flatten(), "; "))),
        ]
    })
}
