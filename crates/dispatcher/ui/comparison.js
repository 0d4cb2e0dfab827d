// Jobs side by side. A sweep stands there as its best setting.

import { askedFor, to } from "./address.js";
import { json } from "./api.js";
import { Curves, MOST_GROUPS, swatch } from "./curves.js";
import { commit, costOf, duration, number, shortened, sum, title, values, when } from "./format.js";
import { complaint, html, pill, table } from "./parts.js";
import { usePoll } from "./poll.js";
import { settingsOf } from "./sweep.js";

/** @import {ComponentChildren} from "preact" */
/** @import {Job, Sweep} from "./types.js" */
/** @typedef {{id: string, state: string, reason: string | null, first: Job, jobs: Job[], all: Job[]}} Side */

/**
 * @param {string} id
 * @param {AbortSignal} signal
 * @returns {Promise<Side[]>}
 */
async function side(id, signal) {
  /** @type {Job | Sweep} */
  const found = await json(`jobs/${encodeURIComponent(id)}`, signal);
  if (!("jobs" in found)) return [{ ...found, first: found, jobs: [found], all: [found] }];
  return settingsOf(found)
    .slice(0, 1)
    .map((best) => ({ ...best, id, all: found.jobs }));
}

/** @param {(number | string | undefined)[]} each One value for each seed. */
function mean(each) {
  const numbers = each.filter((it) => typeof it === "number");
  const text = each.find((it) => typeof it === "string");
  if (text || !numbers.length) return text;
  return (
    number(sum(numbers) / numbers.length) + (each.length > 1 ? ` (mean of ${numbers.length})` : "")
  );
}

/** @param {Side[]} sides */
function lines(sides) {
  const names = (/** @type {(job: Job) => string[]} */ of) => [
    ...new Set(sides.flatMap((it) => of(it.first))),
  ];
  /** @typedef {[string, (side: Side) => ComponentChildren]} Line */
  /** @type {Line[]} */
  const variables = names((job) => Object.keys(job.matrix)).map((name) => [
    name,
    ({ jobs }) => shortened([...new Set(jobs.map((job) => job.matrix[name]))].join(", ")),
  ]);
  /** @type {Line[]} */
  const metrics = names((job) => [...values(job).keys()]).map((name) => [
    name,
    ({ jobs }) => mean(jobs.map((job) => values(job).get(name))),
  ]);
  return /** @type {Line[]} */ ([
    [
      "Job",
      (it) =>
        html`${swatch(sides.indexOf(it))}<a href=${to(it.id)}>${it.jobs.length > 1 ? it.first.name : title(it.first)}</a>`,
    ],
    ["State", (it) => pill(it)],
    ...variables,
    ...metrics,
    ["Steps", ({ jobs }) => mean(jobs.map((job) => job.progress.step ?? undefined))],
    ["Run time", ({ jobs }) => duration(sum(jobs.map((job) => job.times.run_s ?? 0)))],
    ["Cost", ({ jobs }) => costOf(jobs)],
    ["Commit", ({ first }) => commit(first)],
    ["Pool", ({ first }) => first.pool],
    ["Submitted", ({ first }) => when(first.submitted_at)],
  ]).filter(([, cell]) => sides.some(cell));
}

export function Comparison() {
  const ids = askedFor("jobs");
  const { value: sides = [], refusal } = usePoll(
    async (signal) =>
      (await Promise.all(ids.slice(0, MOST_GROUPS).map((id) => side(id, signal)))).flat(),
    [ids.join()],
    (sides) => sides.every((it) => it.all.every((job) => job.finished_at)),
  );
  const groups = sides.map(({ jobs, reason }, index) => ({
    label: `#${index + 1}`,
    isPruned: reason === "pruned",
    runs: jobs.map((job) => ({ id: job.id, hasEnded: !!job.finished_at })),
  }));
  const rows = lines(sides).map(([name, cell], index) => ({ name, cell, index }));
  /** @type {[string, (row: (typeof rows)[number]) => ComponentChildren][]} */
  const columns = sides.map((it, index) => [`#${index + 1}`, ({ cell }) => cell(it)]);
  return html`<h1>Comparison</h1>${complaint(refusal)}
    ${!ids.length && html`<p>Tick some <a href=${to("")}>jobs</a> to see them side by side.</p>`}
    ${ids.length > MOST_GROUPS && html`<p class="waiting">Only the first ${MOST_GROUPS} are shown.</p>`}
    ${sides.length > 0 && table([["", (row) => row.name, "first"], ...columns], rows, (row) => `${row.index}`)}
    <${Curves} title="Metrics" groups=${groups} />`;
}
