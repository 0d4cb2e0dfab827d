// The dispatcher's API, and the parts of its answers that the page reads.

/**
 * @typedef {number | string} Metric A string stands for NaN or an infinity.
 * @typedef {{time_s: number[], step: (number | null)[], value: Metric[]}} Series
 * @typedef {{metrics: Record<string, Series>, gpu: Record<string, Series>}} History
 * @typedef {object} Attempt
 * @property {number} number
 * @property {string | null} node
 * @property {string} placed_at
 * @property {string | null} pulled_at
 * @property {string | null} started_at
 * @property {string | null} finished_at
 * @property {string} boot
 * @property {string} setup
 * @property {string} saving
 * @property {string} [kept_at]
 * @property {string | null} message
 * @typedef {object} Job
 * @property {string} id
 * @property {string} name
 * @property {string} project
 * @property {string} pool
 * @property {string | null} image
 * @property {number} gpus
 * @property {number} [nodes]
 * @property {string} state
 * @property {string | null} reason
 * @property {string | null} message
 * @property {string | null} hint
 * @property {Record<string, string>} matrix
 * @property {{url: string, ref: string, commit: string} | null} gitlab
 * @property {{gate: string, passed: boolean | null}[]} gates
 * @property {Attempt[]} attempts
 * @property {{step: number | null, total: number | null, metrics: Record<string, Metric>,
 *   estimated_finish?: string}} progress
 * @property {string} submitted_at
 * @property {string | null} finished_at
 * @property {Record<string, number>} times
 * @property {{amount: number, currency: string} | null} cost
 * @typedef {{id: string, name: string, state: string, jobs: Job[]}} Sweep
 * @typedef {{name: string, state: string, ready: boolean, message: string | null,
 *   allocatable: {gpus: number} | null, allocated: {gpus: number}}} Node
 * @typedef {{name: string, max: number | null, queued: number, running: number, nodes: Node[],
 *   node: {gpus: number, gpu_memory: string | null, cpus: number}, message: string | null,
 *   price: {hourly: number} | null, currency: string}} Pool
 *
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {() => Promise<boolean>} refresh Gives whether anything more can change.
 */

/** An answer that asking again would not change. */
export class Refusal extends Error {}

/** The token is not, or no longer, one that the dispatcher takes. */
export class Unauthorized extends Refusal {}

/** The address is `#TOKEN`, `#TOKEN/JOB` or, once signed in, `#/JOB`. */
export function place() {
  const [link = "", job] = location.hash.slice(1).split("/");
  const scope = link.split(".")[1];
  const home = scope === "all" ? undefined : scope;
  return { link, job: job || home };
}

/** @param {string} id */
export function addressOf(id) {
  return `#${place().link}/${id}`;
}

export function token() {
  return place().link || sessionStorage.getItem("token");
}

/** @param {string} path */
export async function get(path) {
  const headers = { authorization: `Bearer ${token()}` };
  const response = await fetch(`../v1/${path}`, { headers, cache: "no-store" });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const isFinal = response.status < 500 && problem.detail;
  if (isFinal && response.status === 401) throw new Unauthorized(problem.detail);
  throw isFinal ? new Refusal(problem.detail) : new Error(`${response.status}`);
}

/** @param {string} path */
export async function json(path) {
  return (await get(path)).json();
}
