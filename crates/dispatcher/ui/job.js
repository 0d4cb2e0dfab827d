// One job, or a sweep's jobs.

import { json, Refusal } from "./api.js";
import { chart } from "./chart.js";
import { age, duration, facts, h, link, meter, money, number, pill, title, update } from "./dom.js";
import { logView } from "./log.js";
import { jobTable } from "./overview.js";
import { timeline } from "./timeline.js";

/** @import {History, Job, Series, Sweep, View} from "./api.js" */

/** @param {Job} job */
function progress(job) {
  const { step, total, estimated_finish } = job.progress;
  if (step === null) return null;
  const left =
    (Date.parse(estimated_finish ?? "") - Date.parse(job.submitted_at)) / 1000 - age(job);
  const words = `Step ${number(step)}${total ? ` of ${number(total)}` : ""}`;
  return h(
    "div",
    !!total && meter(step / total),
    h("p.quiet", words, left > 0 && `, about ${duration(left)} left`),
  );
}

/** @param {Job} job */
function summary(job) {
  const origin = job.gitlab;
  const gates = job.gates.map(({ gate, passed }) =>
    passed === null
      ? pill("cancelled", gate)
      : pill(passed ? "succeeded" : "failed", `${gate}: ${passed ? "passed" : "missed"}`),
  );
  return h(
    "div",
    h("h1", title(job), pill(job.state)),
    job.state !== "succeeded" &&
      job.message &&
      h(job.state === "failed" ? "p.bad" : "p", job.message),
    job.hint && h("p", h("b", "Hint: "), job.hint),
    facts([
      ["Job", h("span.mono", job.id)],
      ["Project", job.project],
      ["Pool", job.pool],
      ["GPUs", (job.nodes ?? 1) > 1 ? `${job.gpus} on each of ${job.nodes} nodes` : `${job.gpus}`],
      ["Image", job.image],
      [
        "Submitted",
        new Date(job.submitted_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
      ],
      ["Cost", money(job.cost)],
      [
        "GitLab",
        origin &&
          /^https?:/.test(origin.url) &&
          link(origin.url, `${origin.ref} at ${origin.commit.slice(0, 8)}`),
      ],
      ["Gates", gates.length > 0 && h("span.legend", ...gates)],
    ]),
  );
}

/** @param {History} history */
function charts({ metrics, gpu }) {
  const inGiB = (/** @type {Series} */ series) => ({
    ...series,
    value: series.value.map((bytes) => Number(bytes) / 2 ** 30),
  });
  return [
    ...Object.entries(metrics).map(([name, series]) => chart(name, series)),
    gpu.utilization ? chart("GPU use, %", { ...gpu.utilization, step: [] }) : null,
    gpu.memory_used_bytes
      ? chart("GPU memory, GiB", { ...inGiB(gpu.memory_used_bytes), step: [] })
      : null,
  ];
}

/**
 * @param {string} id
 * @returns {View}
 */
export function jobView(id) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const [top, curves, log] = [h("div"), h("div.grid"), logView(path)];
  const [metrics, output] = [
    h("section", h("h2", "Metrics"), curves),
    h("section", h("h2", "Log"), log.element),
  ];
  metrics.hidden = output.hidden = true;

  async function refresh() {
    /** @type {Job | Sweep} */
    const found = await json(path);
    document.title = `${found.name} · ${found.state} · Stoker`;
    if ("jobs" in found) {
      update(
        top,
        h("h1", found.name, pill(found.state)),
        h("h2", `${found.jobs.length} jobs`),
        jobTable(found.jobs),
      );
      return found.jobs.some((job) => !job.finished_at);
    }
    update(top, summary(found), progress(found), h("h2", "Timeline"), timeline(found));
    output.hidden = false;
    try {
      const [history] = await Promise.all([json(`${path}/metrics`), log.refresh()]);
      update(curves, ...charts(history));
      metrics.hidden = curves.childElementCount === 0;
    } catch (error) {
      // They are past their retention, and the rest is still worth seeing.
      if (!(error instanceof Refusal)) throw error;
      log.element.textContent = error.message;
    }
    return !found.finished_at;
  }
  return { element: h("div", top, metrics, output), refresh };
}
