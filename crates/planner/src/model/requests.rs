//! How much of a node a job takes, and what that costs.

use stoker_common::config::Pool;
use stoker_common::{Attempt, Bytes, Cpus, Gpus, Needs, Resources};

/// A job that asks for neither GPUs nor CPUs gets this fraction of a node.
const DEFAULT_FRACTION: (u64, u64) = (1, 4);

/// What `needs` takes of a node that has `room`: what it names, and of the rest the same fraction
/// as it takes of the GPUs, or failing that of the CPUs.
fn of(needs: Needs, room: Resources) -> Resources {
    let (part, whole) = match (needs.gpus, needs.cpus) {
        (Gpus(0), Some(cpus)) => (cpus.0, room.cpus.0),
        (Gpus(0), None) => DEFAULT_FRACTION,
        (gpus, _) => (gpus.0, room.gpus.0),
    };
    let fraction = |amount: u64| {
        (u128::from(amount) * u128::from(part) / u128::from(whole.max(part).max(1))) as u64
    };
    Resources {
        gpus: needs.gpus,
        cpus: needs.cpus.unwrap_or(Cpus(fraction(room.cpus.0).max(1))),
        memory: needs
            .memory
            .unwrap_or(Bytes(fraction(room.memory.0).max(1 << 20)).whole_mebibytes()),
    }
}

/// What `needs` takes of a node that is as the config says.
pub(crate) fn declared(needs: Needs, pool: &Pool) -> Resources {
    let needs = Needs { gpus: pool.granted(needs.gpus), ..needs };
    if pool.executor.gives_whole_nodes() { pool.usable() } else { of(needs, pool.usable()) }
}

/// What `needs` takes of a node that offers `allocatable`, of which others hold `other`.
///
/// A default share is a fraction of what is really there, so a node that is a little smaller than
/// declared, or carries more daemons than `reserved` allows for, is still used. Other pods may
/// shrink it by half at most; past that the job waits rather than run starved.
pub(crate) fn on_node(
    needs: Needs,
    pool: &Pool,
    allocatable: Resources,
    other: Resources,
) -> Resources {
    let declared = declared(needs, pool);
    if !pool.executor.shows_nodes() || pool.executor.gives_whole_nodes() {
        return declared;
    }
    let needs = Needs { gpus: declared.gpus, ..needs };
    let unhindered = declared.min(of(needs, allocatable));
    let least = Resources {
        gpus: needs.gpus,
        cpus: Cpus(unhindered.cpus.0 / 2),
        memory: Bytes(unhindered.memory.0 / 2).whole_mebibytes(),
    };
    declared.min(of(needs, allocatable - other)).max(least)
}

/// The part of a node's price that `held` stands for.
pub(crate) fn fraction(pool: &Pool, held: Resources) -> f64 {
    let node = pool.usable();
    match held.gpus {
        Gpus(0) => (held.cpus.0 as f64 / node.cpus.0 as f64)
            .max(held.memory.0 as f64 / node.memory.0 as f64),
        gpus => gpus.as_f64() / node.gpus.max(gpus).as_f64(),
    }
}

/// How many nodes' prices an attempt stands for.
pub(crate) fn nodes_held(pool: &Pool, attempt: &Attempt) -> f64 {
    fraction(pool, attempt.resources) * f64::from(attempt.width())
}

/// An ended attempt's part of its node's price, from placement to its end.
pub(crate) fn cost(pool: &Pool, attempt: &Attempt) -> Option<f64> {
    let hours = attempt.finished_at?.since(attempt.placed_at).as_hours();
    Some(pool.price?.hourly * hours * nodes_held(pool, attempt))
}
