// How a metric has moved from run to run on the baseline's branch.

import { asked, to } from "./address.js";
import { json, session } from "./api.js";
import { Chart } from "./chart.js";
import { commit, number, values, when } from "./format.js";
import { choice, html, section, table } from "./parts.js";
import { usePoll } from "./poll.js";

/** @import {Job, Sweep} from "./types.js" */

/** @param {{id: string, found: Job | Sweep, hasEnded: boolean}} props */
export function Baseline({ id, found, hasEnded }) {
  /** @type {{value?: Job[]}} */
  const { value: runs = [] } = usePoll(
    async (signal) => (session.token ? (await json(`jobs/${id}/baseline`, signal)).jobs : []),
    [hasEnded],
    () => true,
  );
  const names = [...new Set(runs.flatMap((run) => [...values(run).keys()]))];
  const name = asked("metric") || names[0];
  if (!name) return null;

  const x = runs.map((_, index) => index + 1);
  const y = runs.map((run) => values(run).get(name)).reverse();
  const own = "jobs" in found ? undefined : values(found).get(name);
  const branch = runs[0]?.revision?.branch ?? "";
  const lines = [{ label: branch, x, y, hasPoints: true }];
  const level =
    own === undefined ? [] : [{ label: "This job", x, y: x.map(() => own), isDashed: true }];
  const list = table(
    [
      ["Run", (run) => html`<a href=${to(run.id)}>${runs.length - runs.indexOf(run)}</a>`, "first"],
      ["Commit", commit],
      ["Ended", (run) => when(run.finished_at ?? "")],
      [name, (run) => number(values(run).get(name) ?? "")],
    ],
    runs,
    (run) => run.id,
  );
  return section(
    `History on ${branch}`,
    html`<div class="controls">${choice(
      "Metric",
      "metric",
      name,
      names.map((it) => [it, it]),
    )}</div>
      <div class="grid">
        <${Chart} name=${name} axis="Run" lines=${[...lines, ...level]} />
        <div class="runs">${list}</div>
      </div>`,
  );
}
