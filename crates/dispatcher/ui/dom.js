// Elements and numbers. Text only ever becomes text nodes, so a job cannot write markup.

/** @import {Job, Metric} from "./api.js" */
/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @param {string} selector A tag with any classes, such as `p.quiet`.
 * @param {Child[]} children
 */
export function h(selector, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * @param {string} address
 * @param {string} text
 */
export function link(address, text) {
  return Object.assign(document.createElement("a"), { href: address, textContent: text });
}

/**
 * Replaces only the children that differ, so that a selection or a pointer in the rest stays.
 * @param {HTMLElement} parent
 * @param {(HTMLElement | null | false)[]} children
 */
export function update(parent, ...children) {
  const wanted = children.filter((child) => child instanceof HTMLElement);
  wanted.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > wanted.length) parent.lastElementChild?.remove();
}

/** @param {[string, Child][]} pairs Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h("dl", ...known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** @param {number} fraction */
export function meter(fraction) {
  const bar = h("span");
  bar.style.width = `${Math.min(100, fraction * 100).toFixed(1)}%`;
  return h("div.meter", bar);
}

/** @type {Record<string, string>} */
const TONES = {
  succeeded: "good",
  ready: "good",
  running: "busy",
  failed: "bad",
  quarantined: "bad",
  cancelled: "quiet",
  foreign: "quiet",
};

/**
 * @param {string} state A job's or a node's.
 * @param {string} [text]
 */
export function pill(state, text = state) {
  return h(`span.pill.${TONES[state] ?? "waiting"}`, text);
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.round(seconds);
  if (seconds < 0.1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))}s`;
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h ${Math.floor(whole / 60) % 60}m`;
}

/** @param {Metric} value */
export function number(value) {
  if (typeof value === "string") return value;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return value.toLocaleString(
    "en",
    size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 },
  );
}

/** @param {Job["cost"]} cost */
export function money(cost) {
  return cost && `${cost.currency} ${cost.amount.toFixed(cost.amount < 1 ? 4 : 2)}`;
}

/** @param {Job} job */
export function title(job) {
  return [job.name, ...Object.entries(job.matrix).map((pair) => pair.join("="))].join(" ");
}

/**
 * In seconds, by the dispatcher's clock.
 * @param {Job} job
 */
export function age(job) {
  return Object.values(job.times).reduce((sum, part) => sum + part, 0);
}
