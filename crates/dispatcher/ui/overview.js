// The pools, the queue, and the jobs that have lately ended.

import { addressOf, json } from "./api.js";
import { age, duration, facts, h, link, meter, money, number, pill, title, update } from "./dom.js";

/** @import {Job, Pool, View} from "./api.js" */

const MOST_JOBS = 100;
const MOST_NODES = 24;

/** @param {Pool} pool */
function poolCard(pool) {
  const { gpus, gpu_memory, cpus } = pool.node;
  const nodes = pool.nodes.filter((node) => node.state !== "foreign");
  const offered = nodes.reduce((sum, node) => sum + (node.allocatable?.gpus ?? 0), 0);
  const held = nodes.reduce((sum, node) => sum + node.allocated.gpus, 0);
  const shape = gpus ? `${gpus} × ${gpu_memory ?? "GPU"}` : `${cpus} CPUs`;
  const price = pool.price ? `, ${pool.currency} ${pool.price.hourly.toFixed(2)}/h` : "";
  const figures = facts([
    ["Queued", `${pool.queued}`],
    ["Running", `${pool.running}`],
    ["Nodes", pool.max ? `${nodes.length}/${pool.max}` : `${nodes.length}`],
    ["GPUs held", offered > 0 && `${held}/${offered}`],
  ]);
  figures.classList.add("figures");
  const pills = nodes
    .slice(0, MOST_NODES)
    .map(({ name, state, message }) =>
      Object.assign(pill(state, `${name}: ${state}`), { title: message ?? "" }),
    );
  return h(
    "div.card",
    h("h3", pool.name, h("span.quiet", shape + price)),
    figures,
    offered > 0 && meter(held / offered),
    h("div.pills", ...pills),
    pool.message && h("p.waiting", pool.message),
  );
}

/**
 * How far it has got, or else why it waits or has ended.
 * @param {Job} job
 */
function status({ state, message, progress: { step, total, metrics } }) {
  const values = Object.entries(metrics)
    .slice(0, 2)
    .map(([name, value]) => `${name} ${number(value)}`);
  const isTraining = state === "running" && !message;
  const text = isTraining || (state === "succeeded" && values.length) ? values.join(", ") : message;
  const cell = h("td", isTraining && !!total && meter((step ?? 0) / total), text);
  return Object.assign(cell, { title: text ?? "" });
}

/**
 * @param {Job[]} jobs
 * @param {string} [ifNone]
 */
export function jobTable(jobs, ifNone) {
  if (!jobs.length) return h("div.card.quiet", ifNone);
  const row = (/** @type {Job} */ job) =>
    h(
      "tr",
      Object.assign(h("td", link(addressOf(job.id), title(job))), { title: title(job) }),
      h("td", pill(job.state)),
      status(job),
      h("td", job.project),
      h("td", job.pool),
      h("td", duration(age(job))),
      h("td", money(job.cost)),
    );
  const names = ["Job", "State", "Status", "Project", "Pool", "Time", "Cost"];
  const head = h("thead", h("tr", ...names.map((name) => h("th", name))));
  return h("div.card.scroll", h("table", head, h("tbody", ...jobs.map(row))));
}

/** @returns {View} */
export function overview() {
  const element = h("div");
  async function refresh() {
    const [{ pools }, running, queued, ended] = await Promise.all([
      json("pools"),
      json(`jobs?state=starting,running&limit=${MOST_JOBS}`),
      json(`jobs?state=queued&limit=${MOST_JOBS}`),
      json("jobs?state=succeeded,failed,cancelled&limit=15"),
    ]);
    const some = (/** @type {{next: string | null}} */ page) =>
      page.next ? ` (the newest ${MOST_JOBS})` : "";
    update(
      element,
      h("h2", "Pools"),
      h("div.grid.wide", ...pools.map(poolCard)),
      h("h2", `Running${some(running)}`),
      jobTable(running.jobs.reverse(), "Nothing is running."),
      h("h2", `Queued${some(queued)}`),
      jobTable(queued.jobs.reverse(), "Nothing is waiting."),
      h("h2", "Ended"),
      jobTable(ended.jobs, "Nothing has ended yet."),
    );
    return true;
  }
  return { element, refresh };
}
