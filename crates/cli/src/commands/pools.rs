//! `pools`.

use stoker_common::Cpus;
use stoker_common::api::{NodeStatus, PoolStatus, Pools};

use stoker_common::config::ExecutorKind;

use crate::args::Format;
use crate::client::Client;
use crate::render::{self, or_dash};

pub(super) async fn run(client: &Client, format: Format) -> anyhow::Result<()> {
    let Pools { pools } = client.get("pools").await?;
    if format == Format::Json {
        return Ok(pools.iter().try_for_each(render::json)?);
    }
    render::print(render::listing(
        ["POOL", "EXECUTOR", "NODE", "READY", "RUNNING", "QUEUED", "PRICE"],
        pools.iter().map(pool_row),
    ))?;
    let nodes: Vec<_> = pools
        .iter()
        .flat_map(|pool| pool.nodes.iter().filter_map(move |node| node_row(pool, node)))
        .collect();
    if !nodes.is_empty() {
        render::print(format_args!(
            "\n{}",
            render::listing(["NODE", "POOL", "GPUS", "CPUS", "MEMORY", "NOTE"], nodes)
        ))?;
    }
    for (pool, message) in
        pools.iter().filter_map(|pool| Some((&pool.name, pool.message.as_ref()?)))
    {
        render::print(format_args!("\n{pool}: {message}"))?;
    }
    Ok(())
}

fn pool_row(pool: &PoolStatus) -> [String; 7] {
    let node = pool.node;
    let cards =
        node.gpu_memory.map(|size| format!("{} x {size} GPU, ", node.gpus)).unwrap_or_default();
    let pretence = if pool.executor == ExecutorKind::Local { "routed as " } else { "" };
    let ready = pool.nodes.iter().filter(|node| node.ready).count();
    [
        pool.name.to_string(),
        pool.executor.to_string(),
        format!("{pretence}{cards}{} CPU, {}", node.cpus, node.memory),
        format!(
            "{ready}/{}{}",
            pool.nodes.len(),
            pool.max.map(|max| format!(" (max {max})")).unwrap_or_default()
        ),
        format!(
            "{}{}",
            pool.running,
            pool.slots.map(|slots| format!("/{slots}")).unwrap_or_default()
        ),
        pool.queued.to_string(),
        or_dash(pool.price.map(|price| {
            let minimum = if price.minimum > price.increment {
                format!(", at least {}", price.minimum)
            } else {
                String::new()
            };
            format!("{} {}/h, billed per {}{minimum}", pool.currency, price.hourly, price.increment)
        })),
    ]
}

/// What is in use of what there is. A node that shares nothing out has no row.
fn node_row(pool: &PoolStatus, node: &NodeStatus) -> Option<[String; 6]> {
    let (all, used) = (node.allocatable?, node.allocated + node.other);
    let others = (node.other.gpus > 0).then(|| format!("other pods hold {} GPU", node.other.gpus));
    let tenths = |cpus: Cpus| Cpus(cpus.0 / 100 * 100);
    Some([
        node.name.clone(),
        pool.name.to_string(),
        format!("{}/{}", used.gpus, all.gpus),
        format!("{}/{}", tenths(used.cpus), tenths(all.cpus)),
        format!("{}/{}", used.memory.approximate(), all.memory.approximate()),
        or_dash(node.message.clone().or(others)),
    ])
}
