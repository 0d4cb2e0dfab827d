// Where a job's time has gone: a lane for each attempt, on one scale.

import { age, duration, h } from "./dom.js";

/** @import {Attempt, Job} from "./api.js" */

const PHASES = ["needs", "build", "queue", "boot", "pull", "start", "setup", "run", "save", "kept"];
/** @type {Record<string, number>} */
const UNITS = { ms: 0.001, s: 1, m: 60, h: 3600, d: 86400 };

/** @param {string} text Such as `1m30s`. */
function seconds(text) {
  const parts = [...text.matchAll(/([\d.]+)([a-z]+)/g)];
  return parts.reduce((sum, [, count, unit = ""]) => sum + Number(count) * (UNITS[unit] ?? 0), 0);
}

/**
 * When the job's waits for its parents and for its packages end.
 * @param {Job} job
 */
function waits({ times: { needs_s = 0, build_s = 0 } }) {
  return [needs_s, needs_s + build_s];
}

/**
 * When each of an attempt's phases ends, in seconds since the job was submitted.
 * @param {Job} job
 * @param {Attempt} attempt
 */
function ends(job, attempt) {
  const at = (/** @type {string | null} */ time) =>
    time ? (Date.parse(time) - Date.parse(job.submitted_at)) / 1000 : null;
  const [placed, ended] = [at(attempt.placed_at) ?? 0, at(attempt.finished_at) ?? age(job)];
  const started = at(attempt.started_at) ?? ended;
  const isSettingUp = job.reason === "setting_up" && !attempt.finished_at;
  const setUp = isSettingUp ? ended : started + seconds(attempt.setup);
  const saved = at(attempt.kept_at ?? null) ?? ended;
  return [
    ...waits(job),
    placed - seconds(attempt.boot),
    placed,
    at(attempt.pulled_at) ?? started,
    started,
    setUp,
    saved - seconds(attempt.saving),
    saved,
    ended,
  ];
}

/** @param {Job} job */
export function timeline(job) {
  const whole = Math.max(age(job), 0.001);
  let mark = 0;
  const lane = (/** @type {number[]} */ times) => {
    const bars = times.map((end, index) => {
      if (end <= mark) return null;
      const bar = h(`span.phase-${PHASES[index]}`);
      bar.title = `${PHASES[index]} ${duration(end - mark)}`;
      bar.style.left = `${(mark / whole) * 100}%`;
      bar.style.width = `${((end - mark) / whole) * 100}%`;
      mark = end;
      return bar;
    });
    return h("div.lane", ...bars);
  };
  const lanes = job.attempts.map((attempt) => {
    const words = [
      `Attempt ${attempt.number}`,
      attempt.node && ` on ${attempt.node}`,
      attempt.message && `: ${attempt.message}`,
    ];
    return h("div", h("p.quiet", ...words), lane(ends(job, attempt)));
  });
  if (job.state === "queued" || !lanes.length) {
    const booted = job.attempts.reduce((sum, attempt) => sum + seconds(attempt.boot), 0);
    lanes.push(lane([...waits(job), whole - ((job.times.boot_s ?? 0) - booted), whole]));
  }
  const legend = PHASES.map((phase) => {
    const time = job.times[`${phase}_s`] ?? 0;
    return (
      time >= Math.min(0.05, whole / 20) &&
      h("span", h(`span.swatch.phase-${phase}`), `${phase} `, h("b", duration(time)))
    );
  });
  return h("div.card", ...lanes, h("div.legend", ...legend));
}
