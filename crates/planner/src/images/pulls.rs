//! Chooses each node's next pull, and hears of images that have arrived.

use std::collections::BTreeMap;

use stoker_common::config::Pulls;
use stoker_common::{AttemptId, JobId};

use crate::cluster::Cluster;
use crate::images::{ImageCache, key};
use crate::jobs::Rank;
use crate::model::{JobEntry, Notice, Step, Task, TaskRun};

/// Starts, replaces or stops the pull on each node that is dirty or has other jobs counting on it.
pub(crate) fn pull_ahead(images: &mut ImageCache, cluster: &mut Cluster, step: &mut Step) {
    let nominated = cluster.jobs.nominated.iter();
    let mut waiting: Vec<_> =
        nominated.filter_map(|(&id, nodes)| Some((cluster.jobs.get(id)?, nodes))).collect();
    waiting.sort_by_key(|(entry, _)| Rank::of(entry));
    let mut awaited = BTreeMap::<String, Vec<String>>::new();
    for (entry, nodes) in waiting {
        for node in nodes {
            awaited.entry(node.clone()).or_default().extend(entry.job.exact_image());
        }
    }
    let nodes = awaited.keys().chain(images.awaited.keys());
    nodes
        .filter(|&it| awaited.get(it) != images.awaited.get(it))
        .for_each(|it| cluster.nodes.touch(it));
    images.awaited = awaited;
    for node in cluster.nodes.dirty() {
        expire(images, cluster, step, &node);
        let image = next_pull(images, cluster, step, &node);
        if images.on(&node).pulling().map(key) != image.as_deref().map(key)
            && let Some(cache) = images.edit(&node)
        {
            let task = image.map(|image| Task::Pull { again: cache.has(&image), image });
            cache.pull = task.map(|task| cluster.nodes.start_task(task, step.now));
            expire(images, cluster, step, &node);
        }
    }
}

/// Gives up on a pull that is overdue, and on an image that the node never came to list.
fn expire(images: &mut ImageCache, cluster: &mut Cluster, step: &mut Step, node: &str) {
    let pool = cluster.nodes.record(node).and_then(|record| step.config.pools.get(&record.pool));
    let (Some(cache), Some(pool)) = (images.edit(node), pool) else { return };
    if cluster.nodes.observed(node).is_some_and(|it| !it.has_more_images) {
        cache.expire(step.now).inspect(|&time| step.visit_at(node, time));
    }
    if let Some(TaskRun { id, since, .. }) = cache.pull.clone()
        && step.poll_node(node, since + pool.start_timeout)
    {
        let late = format!("not pulled in {}", pool.start_timeout);
        task_ended(images, cluster, step, (node, &id), Err(late));
    }
}

fn next_pull(
    images: &ImageCache,
    cluster: &Cluster,
    step: &mut Step,
    name: &str,
) -> Option<String> {
    let (node, record) = cluster.nodes.observed(name).zip(cluster.nodes.record(name))?;
    let (pool, cache) = (step.config.pools.get(&record.pool)?, images.on(name));
    let is_staying = !record.is_condemned() && record.exit.is_none();
    if !pool.executor.runs_tasks() || !is_staying || node.disk_pressure || !node.responsive {
        return None;
    }
    let is_serial = pool.pulls == Pulls::Serial;
    let is_driver_next =
        is_serial && node.awaits_driver && pool.node.gpus > 0 && node.allocatable.gpus == 0;
    let current = cache.pulling();
    let is_current = |image: &String| current.is_some_and(|it| key(it) == key(image));
    // A job's own pod pulls its image, and nothing else is to get in the way of that.
    let placed: Vec<_> = pulling_on(cluster, name).map(|(_, image)| image).collect();
    if !placed.is_empty() || is_driver_next {
        return current.filter(|_| placed.iter().any(is_current)).map(str::to_owned);
    }

    let others =
        node.pools.keys().filter(|&it| *it != record.pool && cluster.member(it, name).is_some());
    let stock = [&record.pool].into_iter().chain(others).flat_map(|pool| images.stock(pool));
    let stock = stock.flatten().cloned();
    let mut wanted = images.awaited.get(name).cloned().unwrap_or_default();
    let mut is_wanted = |it: &String| cache.due_at(it).is_some_and(|at| step.poll_node(name, at));
    let is_new = record.ready_at.is_none();
    if is_new {
        let likeliest = stock.clone().next().filter(|_| wanted.is_empty());
        let hooks = pool.check.iter().chain(&pool.on_node_ready).map(|it| it.image.clone());
        wanted.extend(likeliest.into_iter().chain(hooks));
    }
    wanted.retain(&mut is_wanted);
    // In one queue, a guess would be ahead of whatever the node still needs to come up.
    if wanted.is_empty() && !(is_new && is_serial) {
        wanted.extend(stock.filter(is_wanted));
    }
    wanted.iter().find(|image| is_current(image)).or(wanted.first()).cloned()
}

/// The attempts on `node` that are not known to have their image, with that image.
fn pulling_on<'a>(
    cluster: &'a Cluster,
    node: &str,
) -> impl Iterator<Item = (JobId, String)> + use<'a> {
    cluster.jobs_on(node).filter_map(|entry| {
        entry.live_attempt().filter(|it| it.pulled_at.is_none() && it.started_at.is_none())?;
        Some((entry.job.id, entry.job.exact_image()?))
    })
}

/// A task with this id has ended on a node, and may have been its pull.
pub(crate) fn task_ended(
    images: &mut ImageCache,
    cluster: &mut Cluster,
    step: &mut Step,
    (node, id): (&str, &str),
    outcome: Result<(), String>,
) {
    let Some(cache) = images.edit(node) else { return };
    let Some(TaskRun { task: Task::Pull { image, .. }, since, .. }) =
        cache.pull.take_if(|it| it.id == id)
    else {
        return;
    };
    let notice = Notice::Pulled { took: step.now.since(since), is_there: outcome.is_ok() };
    cluster.nodes.record(node).inspect(|record| step.notify(&record.pool, notice));
    cluster.nodes.touch(node);
    match outcome {
        Ok(()) => {
            cache.stale.remove(&key(&image));
            arrived(images, cluster, step, node, &image);
        }
        Err(failure) => cache.lose(key(&image), Some(failure), step.now),
    }
}

/// An attempt's container has started, so its node has its image.
pub(crate) fn container_started(
    images: &mut ImageCache,
    cluster: &mut Cluster,
    step: &mut Step,
    attempt: AttemptId,
) {
    let entry = cluster.jobs.get(attempt.job).filter(|it| it.job.is_at(attempt));
    let cold = entry.and_then(|entry| {
        let live = entry.live_attempt().filter(|it| it.pulled_at.is_none())?;
        live.node_of(attempt.rank).cloned().zip(entry.job.exact_image())
    });
    if let Some((node, image)) = cold {
        arrived(images, cluster, step, &node, &image);
    }
}

/// Notes that a node has an image, for its own sake and for the attempts that waited for it.
fn arrived(
    images: &mut ImageCache,
    cluster: &mut Cluster,
    step: &mut Step,
    node: &str,
    image: &str,
) {
    let Some(cache) = images.edit(node) else { return };
    cache.gain(image, step.now);
    let is_everywhere = |id| {
        let attempt = cluster.jobs.get(id).and_then(JobEntry::live_attempt);
        attempt.is_some_and(|it| it.nodes().all(|it| it == node || images.on(it).has(image)))
    };
    let waiting = pulling_on(cluster, node);
    let waiting = waiting.filter(|(id, wanted)| key(wanted) == key(image) && is_everywhere(*id));
    for (id, _) in waiting.collect::<Vec<_>>() {
        cluster.update_job(step, id, |job| job.pulled());
    }
    cluster.nodes.touch(node);
    step.must_reconcile = true;
}
