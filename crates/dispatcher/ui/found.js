// What an id names: a job or a sweep, with what the two have in common.

import { useEffect } from "preact/hooks";
import { to } from "./address.js";
import { json, mayChange, maySearch, request } from "./api.js";
import { Baseline } from "./baseline.js";
import { title } from "./format.js";
import { JobView } from "./job.js";
import { Action, complaint, html, pill, section } from "./parts.js";
import { usePoll } from "./poll.js";
import { JobTable, picked } from "./rows.js";
import { SweepView } from "./sweep.js";

/** @import {Job, Row, Sweep} from "./types.js" */

/** @type {(found: Job | Sweep) => [Job, ...Job[]]} */
const jobsOf = (found) => ("jobs" in found ? found.jobs : [found]);
/** @type {(found: Job | Sweep) => boolean} */
const hasEnded = (found) => jobsOf(found).every((job) => job.finished_at);

/** @param {Job | Sweep} found */
function actions(found) {
  const post = (/** @type {string} */ verb) =>
    request(`jobs/${found.id}/${verb}`, { method: "POST" });
  const cancel = async () => confirm(`Cancel ${found.name}?`) && post("cancel");
  const retry = (/** @type {boolean} */ resume) => async () => {
    const [job] = (await (await post(`retry?resume=${resume}`)).json()).jobs;
    location.hash = to(job.sweep ?? job.id);
  };
  if (!hasEnded(found)) return html`<${Action} key="cancel" act=${cancel}>Cancel<//>`;
  const mayResume = "attempts" in found && found.attempts.some((it) => it.checkpoint);
  return html`<${Action} act=${retry(false)}>Retry<//>
    ${mayResume && html`<${Action} act=${retry(true)}>Resume from its checkpoint<//>`}`;
}

/** @param {{job: Job}} props */
function Steps({ job }) {
  const ids = [...new Set([...(job.steps ?? []), ...(job.needs ?? []).map((it) => it.id)])];
  /** @type {{value?: Row[]}} */
  const { value: rows } = usePoll(
    async (signal) =>
      (await Promise.all(ids.map((id) => json(`search?q=${id}`, signal)))).flatMap((it) => it.rows),
    [],
    (rows) => rows.every((row) => (row.sweep ?? row.job).finished_at),
  );
  return !!rows?.length && section("Steps", html`<${JobTable} rows=${rows} />${picked()}`);
}

/** @param {{id?: string}} props */
export function Found({ id = "" }) {
  /** @type {{value?: Job | Sweep, refusal?: Error}} */
  const { value: found, refusal } = usePoll(
    (signal) => json(`jobs/${encodeURIComponent(id)}`, signal),
    [],
    hasEnded,
  );
  useEffect(() => {
    if (found) document.title = `${found.name} · ${found.state} · Stoker`;
  }, [found?.state]);
  if (!found) return refusal && html`<h1>This job cannot be shown</h1>${complaint(refusal)}`;

  const [first] = jobsOf(found);
  const steps = maySearch() && html`<${Steps} job=${first} />`;
  const baseline = html`<${Baseline} id=${id} found=${found} hasEnded=${hasEnded(found)} />`;
  return html`<div class="heading">
      <h1>${"jobs" in found ? found.name : title(found)}${pill(found)}</h1>
      ${mayChange() && actions(found)}
    </div>
    ${"jobs" in found ? html`<${SweepView} sweep=${found} steps=${steps} />` : html`<${JobView} job=${found} steps=${steps} />`}
    ${baseline}`;
}
