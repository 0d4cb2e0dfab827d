// What several views are made of. Values only ever become text, so a job cannot write markup.

import htm from "htm";
import { h } from "preact";
import { useState } from "preact/hooks";
import { change } from "./address.js";
import { shortened } from "./format.js";

/** @import {ComponentChildren} from "preact" */

export const html = htm.bind(h);

/** @type {Record<string, string>} */
const TONES = {
  succeeded: "good",
  ready: "good",
  running: "busy",
  failed: "bad",
  quarantined: "bad",
  cancelled: "quiet",
  pruned: "quiet",
  foreign: "quiet",
};

/** @param {{state: string, reason?: string | null}} thing A job, a setting or a node. */
export function pill({ state, reason }, text = reason === "pruned" ? reason : state) {
  return html`<span class="pill ${TONES[reason === "pruned" ? reason : state] ?? "waiting"}">${text}</span>`;
}

/** @param {string | null | undefined} message The dispatcher's, which has code in backticks. */
export function prose(message) {
  const parts = (message ?? "").split(/`([^`]+)`/);
  return parts.map((it, at) => (at % 2 ? html`<code>${it}</code>` : shortened(it)));
}

/** @param {[string, ComponentChildren][]} pairs Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return html`<dl>${known.map(([name, it]) => html`<div key=${name}><dt>${name}</dt><dd>${it}</dd></div>`)}</dl>`;
}

/**
 * @param {string} title
 * @param {ComponentChildren} content
 */
export function section(title, content) {
  return html`<section key=${title} aria-label=${title}><h2>${title}</h2>${content}</section>`;
}

/** @param {Error | undefined} error */
export function complaint(error) {
  return error && html`<p class="bad" role="alert">${prose(error.message)}</p>`;
}

/**
 * On a narrow screen each row becomes a card, with its columns' names beside the values.
 * @template T
 * @param {[string, (row: T) => ComponentChildren, string?][]} columns A name, a cell and a class.
 * @param {T[]} rows
 * @param {(row: T) => string} key
 */
export function table(columns, rows, key) {
  const cells = (/** @type {T} */ row) =>
    columns.map(
      ([name, cell, kind]) => html`<td data-name=${name} class=${kind}>${cell(row)}</td>`,
    );
  return html`<div class="card table"><table>
    <thead><tr>${columns.map(([name, , kind]) => html`<th class=${kind}>${name}</th>`)}</tr></thead>
    <tbody>${rows.map((row) => html`<tr key=${key(row)}>${cells(row)}</tr>`)}</tbody>
  </table></div>`;
}

/**
 * A choice that is kept in the address.
 * @param {string} label
 * @param {string} name The parameter's.
 * @param {string | number} value
 * @param {[string | number, string][]} options
 * @param {string[]} [outdated] The parameters that a new choice clears.
 */
export function choice(label, name, value, options, outdated = []) {
  const choose = (/** @type {{target: HTMLSelectElement}} */ { target }) =>
    change({ ...Object.fromEntries(outdated.map((it) => [it, null])), [name]: target.value });
  const all = options.some(([it]) => `${it}` === `${value}`)
    ? options
    : [...options, [value, value]];
  return html`<label><span>${label}</span><select aria-label=${label} value=${`${value}`} onChange=${choose}>
    ${all.map(([it, text]) => html`<option key=${it} value=${`${it}`}>${text}</option>`)}
  </select></label>`;
}

/**
 * A button that cannot be pressed again while it works, and that says why it has failed.
 * @param {{act: () => Promise<unknown>, children: ComponentChildren}} props
 */
export function Action({ act, children }) {
  const [state, setState] = useState(/** @type {{isBusy?: boolean, error?: Error}} */ ({}));
  function press() {
    if (state.isBusy) return;
    setState({ isBusy: true });
    act().then(
      () => setState({}),
      (error) => setState({ error }),
    );
  }
  return html`<button type="button" aria-disabled=${!!state.isBusy} onClick=${press}>${children}</button>
    ${complaint(state.error)}`;
}
