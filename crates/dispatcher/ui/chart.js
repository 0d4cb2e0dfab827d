// One chart, drawn by uPlot. A value that is not a number leaves a gap.

import { useEffect, useRef } from "preact/hooks";
import { number } from "./format.js";
import { html } from "./parts.js";

/** @import {Metric} from "./types.js" */
/** @import Plot from "uplot" */
/**
 * @typedef {object} Line
 * @property {string} label
 * @property {number[]} x
 * @property {(Metric | undefined)[]} y
 * @property {number[][]} [band] Its upper edge, and its lower.
 * @property {boolean} [isDashed]
 * @property {boolean} [isCutOff] Its end is marked.
 * @property {boolean} [hasPoints]
 * @property {string} [oddity] What one of its runs ends as, if that is not a number.
 */

/** They can be told apart on a light page and on a dark one. */
export const COLOURS = [
  "#3d87e8",
  "#e8862a",
  "#3aa864",
  "#d9538f",
  "#9d7be8",
  "#2fb0b0",
  "#b8a01e",
  "#8a94a0",
];
const HEIGHT = 200;

/** @type {Plot.Axis.DynamicValues} Each has as many digits as it takes to differ from the next. */
const labels = (_plot, ticks, _axis, _space, step) => {
  const size = Math.max(...ticks.map(Math.abs), step);
  const notation =
    size >= 1e15 || size < 1e-3 ? "scientific" : size >= 1e4 ? "compact" : "standard";
  const maximumSignificantDigits = Math.min(15, Math.ceil(Math.log10(size / step)) + 2 || 4);
  return ticks.map(new Intl.NumberFormat("en", { notation, maximumSignificantDigits }).format);
};

/** @param {Line[]} lines */
function dataOf(lines) {
  const finite = (/** @type {Line["y"]} */ y) =>
    y.map((it) => (Number.isFinite(it) ? Number(it) : null));
  return uPlot.join(lines.map(({ x, y, band = [] }) => [x, ...[y, ...band].map(finite)]));
}

/**
 * @param {{name: string, axis: string, lines: Line[]}} props
 * @param {HTMLElement} element
 * @returns {Plot.Options}
 */
function optionsOf({ name, axis, lines }, element) {
  /** @type {(plot: Plot, series: number) => number} */
  const last = (plot, series) =>
    Array.from(plot.data[series] ?? []).findLastIndex((it) => it != null);
  /** @type {Plot.Series["value"]} With no pointer on the chart, the legend has the last values. */
  const value = (plot, it, series, at) => {
    const shown = at === null ? plot.data[series]?.[last(plot, series)] : it;
    return shown == null ? "–" : number(shown);
  };
  /** @type {[Plot.Series[], Plot.Band[]]} */
  const [series, bands] = [[{ label: axis, value }], []];
  lines.forEach(({ label, band, isDashed, isCutOff, hasPoints, x }, index) => {
    const stroke = COLOURS[index];
    const show = !!(isCutOff || hasPoints || x.length === 1);
    /** @type {Plot.Series.Points} */
    const points = {
      show,
      size: 7,
      fill: stroke,
      filter: isCutOff ? (plot, it) => [last(plot, it)] : undefined,
    };
    series.push({ label, value, stroke, width: 1.75, dash: isDashed ? [5, 4] : [], points });
    if (!band) return;
    bands.push({ series: [series.length, series.length + 1], fill: `${stroke}2e` });
    series.push(
      ...band.map(() => ({ class: "edge", stroke: "transparent", points: { show: false } })),
    );
  });
  const [stroke, grid] = [() => getComputedStyle(element).color, { stroke: "#8884", width: 1 }];
  const [font, labelFont] = ["11px system-ui", "12px system-ui"];
  /** @type {Plot.Axis.Size} */
  const size = (_, texts) => 14 + 7 * Math.max(3, ...(texts ?? []).map((it) => it.length));
  const common = {
    stroke,
    grid,
    ticks: { show: false },
    font,
    labelFont,
    labelSize: 16,
    values: labels,
  };
  const wholes = [1, 2, 5].flatMap((it) =>
    Array.from({ length: 13 }, (_, power) => it * 10 ** power),
  );
  return {
    width: element.clientWidth,
    height: HEIGHT,
    scales: { x: { time: false } },
    cursor: { points: { show: false } },
    series,
    bands,
    axes: [
      {
        ...common,
        label: axis,
        size: 22,
        space: 45,
        incrs: axis === "Seconds" ? undefined : wholes.sort((a, b) => a - b),
      },
      { ...common, label: name.length > 28 ? `…${name.slice(-27)}` : name, size },
    ],
  };
}

/** @param {{name: string, axis: string, lines: Line[]}} props */
export function Chart(props) {
  const { name, axis, lines } = props;
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {Plot | null} */ (null));
  const looks = lines.map(({ label, band, x }) => [label, !!band, x.length === 1]);
  useEffect(() => {
    const parent = /** @type {HTMLElement} */ (element.current);
    const made = new uPlot(optionsOf(props, parent), dataOf(lines), parent);
    const sizes = new ResizeObserver(() =>
      made.setSize({ width: parent.clientWidth, height: HEIGHT }),
    );
    const scheme = matchMedia("(prefers-color-scheme: dark)");
    sizes.observe(parent);
    scheme.onchange = () => made.redraw(false, true);
    plot.current = made;
    return () => {
      sizes.disconnect();
      scheme.onchange = null;
      made.destroy();
    };
  }, [JSON.stringify([name, axis, looks])]);
  useEffect(() => {
    const made = /** @type {Plot} */ (plot.current);
    const [{ min, max } = {}, [x]] = [made.scales.x, made.data];
    const isZoomed =
      Number(min ?? Number.NaN) > Number(x[0]) ||
      Number(max ?? Number.NaN) < Number(x[x.length - 1]);
    made.setData(dataOf(lines), !isZoomed);
    if (isZoomed) made.redraw();
  }, [JSON.stringify(lines)]);

  const odd = lines.filter((it) => it.oddity);
  const oddity = odd
    .map((it) => `${lines.length > 1 ? it.label : ""} ends as ${it.oddity}`)
    .join(", ");
  return html`<figure class="card" aria-label="${name} by ${axis.toLowerCase()}">
    <figcaption>${name} ${oddity && html`<span class="bad">${oddity}</span>`}</figcaption>
    <div class="quiet" ref=${element} />
  </figure>`;
}
