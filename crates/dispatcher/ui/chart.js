// One metric's curve. A value that is not a number leaves a gap.

import { duration, h, number } from "./dom.js";

/** @import {Series} from "./api.js" */

const SVG = "http://www.w3.org/2000/svg";
const SIDE = 1000;

/**
 * Maps values to 0 to 1. One value alone is in the middle.
 * @param {number[]} values
 */
function scale(values) {
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const of = (/** @type {number} */ value) => (high > low ? (value - low) / (high - low) : 0.5);
  return { low, high, of };
}

/**
 * @param {string} name
 * @param {Series} series
 */
export function chart(name, { time_s, step, value }) {
  const steps = step.filter((it) => it !== null);
  // Steps start again with each epoch in some libraries.
  const hasSteps =
    steps.length === value.length && steps.every((it, index) => it > (steps[index - 1] ?? -1));
  const places = hasSteps ? steps : time_s;
  const where = (/** @type {number} */ place) =>
    hasSteps ? `step ${number(place)}` : duration(place);
  const [x, y] = [scale(places), scale(value.filter((it) => typeof it === "number"))];
  const strokes = value.map((it, index) => {
    if (typeof it !== "number") return "";
    const point = `${(x.of(places[index] ?? 0) * SIDE).toFixed(1)} ${((1 - y.of(it)) * SIDE).toFixed(1)}`;
    return typeof value[index - 1] === "number" ? `L${point}` : `M${point}h0`;
  });

  const svg = document.createElementNS(SVG, "svg");
  const [line, cursor] = [
    document.createElementNS(SVG, "path"),
    document.createElementNS(SVG, "path"),
  ];
  svg.setAttribute("viewBox", `0 0 ${SIDE} ${SIDE}`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", `${name}, from ${number(y.low)} to ${number(y.high)}`);
  line.setAttribute("d", strokes.join(""));
  cursor.classList.add("cursor");
  svg.append(line, cursor);

  const last = value.at(-1) ?? "";
  const reading = h(typeof last === "number" ? "span" : "span.bad", number(last));
  svg.addEventListener("pointermove", ({ offsetX }) => {
    const distances = places.map((place) => Math.abs(x.of(place) - offsetX / svg.clientWidth));
    const index = distances.indexOf(Math.min(...distances));
    cursor.setAttribute("d", `M${x.of(places[index] ?? 0) * SIDE} 0v${SIDE}`);
    reading.textContent = `${number(value[index] ?? "")} at ${where(places[index] ?? 0)}`;
  });
  svg.addEventListener("pointerleave", () => {
    cursor.removeAttribute("d");
    reading.textContent = number(last);
  });
  return h(
    "div.card.curve",
    h("h3", Object.assign(h("span.quiet", name), { title: name }), reading),
    h(
      "div.plot",
      h("div.axis.y", h("span", number(y.high)), h("span", number(y.low))),
      svg,
      h("div.axis.x", h("span", where(x.low)), h("span", where(x.high))),
    ),
  );
}
