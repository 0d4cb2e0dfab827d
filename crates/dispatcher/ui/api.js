// The dispatcher's API, and whose token it is called with.

import { address, encode } from "./address.js";

/** @import {Token} from "./types.js" */

/** An answer that asking again would not change. */
export class Refusal extends Error {}

/** The token is not, or no longer, one that the dispatcher takes. */
export class Unauthorized extends Refusal {}

/** Dispatchers behind one proxy each have their own. */
const STORED = `token ${location.pathname}`;

/** @type {{secret: string, token: Token | null}} With a link there is no `token`. */
export const session = { secret: "", token: null };

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
export async function request(path, options, secret = session.secret) {
  const headers = { authorization: `Bearer ${secret}` };
  const response = await fetch(`../v1/${path}`, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const { code, detail } = await response.json().catch(() => ({}));
  if (!detail || code === "rate_limited" || response.status >= 500) {
    throw new Error(detail ?? `the answer had status ${response.status}`);
  }
  throw code === "unauthorized" ? new Unauthorized(detail) : new Refusal(detail);
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function json(path, signal) {
  return (await request(path, { signal })).json();
}

/**
 * @param {string} path
 * @param {string} name The file's.
 */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {string | null} secret It is kept for every tab, until someone signs out. */
export function storeToken(secret) {
  if (secret) localStorage.setItem(STORED, secret);
  else localStorage.removeItem(STORED);
  dispatchEvent(new Event("storage"));
}

export function storedToken() {
  return localStorage.getItem(STORED) ?? "";
}

/**
 * A token allows more than a job's link does, so it is used if it can see that job.
 * @param {AbortSignal} signal
 */
export async function openSession(signal) {
  const [{ link, linkedJob, view, query }, secret] = [address(), storedToken()];
  Object.assign(session, { secret: "", token: null });
  try {
    if (secret && (!link || linkedJob)) {
      const token = await (await request("whoami", { signal }, secret)).json();
      if (linkedJob) await request(`jobs/${linkedJob}`, { signal }, secret);
      if (link) location.replace(`#/${view}${encode(Object.fromEntries(query))}`);
      return Object.assign(session, { secret, token });
    }
  } catch (error) {
    if (!link || !(error instanceof Refusal)) throw error;
  }
  return Object.assign(session, { secret: link, token: null });
}

export function mayChange() {
  return !!session.token && session.token.role !== "read_only";
}

/** Whether there is more to see than one job or sweep. */
export function maySearch() {
  return !!session.token || !address().linkedJob;
}
