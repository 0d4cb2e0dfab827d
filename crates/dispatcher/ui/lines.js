// Reads a log as lines, each as a terminal would have left it and with its place in the log.

import { request } from "./api.js";
import { html } from "./parts.js";

/** A longer line is given in parts. */
const LONGEST_LINE = 20_000;
const decoder = new TextDecoder();
const [NEWLINE, RETURN, ESCAPE] = [10, 13, "\x1b"];
/** The dispatcher's note, between two newlines of its own, for bytes that count towards offsets. */
const GAP = /^stoker: (\d+) bytes are (?:lost|left out) here, /;
/** What follows an escape: a control sequence, or a title or a link. */
const SEQUENCE = /^(?:\[([\d;?]*)([A-Za-z])|\][^\p{Cc}]*\p{Cc}?|\\)?/u;

/** @typedef {{at: number, end: number, text: string, isOpen?: boolean}} Line */

/**
 * What the last redrawing of a line has left of it.
 * @param {Uint8Array} bytes
 */
function lastFrame(bytes) {
  const frames = decoder.decode(bytes).split(/[\r\b\n]/);
  return frames.findLast((frame) => frame !== "") ?? "";
}

/**
 * The last line is open if no newline has ended it yet.
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Line>}
 */
export async function* read(path, signal) {
  const response = await request(path, { signal });
  const reader = response.body?.getReader();
  let [at, rest] = [Number(response.headers.get("stoker-offset")), new Uint8Array()];
  let start = at;
  try {
    for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
      const joined = new Uint8Array(rest.length + chunk.value.length);
      joined.set(rest);
      joined.set(chunk.value, rest.length);
      for (rest = joined; ; ) {
        const head = rest.subarray(0, LONGEST_LINE);
        const isLong = head.length === LONGEST_LINE && !head.includes(NEWLINE);
        // Of a progress bar that has been redrawn many times, only the end is wanted.
        const redrawn = isLong ? Math.max(0, head.lastIndexOf(RETURN)) : 0;
        const length = isLong ? redrawn || LONGEST_LINE : head.indexOf(NEWLINE) + 1;
        if (!length) break;
        const text = lastFrame(head.subarray(0, length));
        const missing = GAP.exec(text)?.[1];
        const end = at + (missing ? Number(missing) - 1 : length);
        if (!redrawn) yield { at: start, end, text };
        [start, at, rest] = [redrawn ? start : end, end, rest.subarray(length)];
      }
    }
    if (rest.length)
      yield { at: start, end: at + rest.length, text: lastFrame(rest), isOpen: true };
  } finally {
    reader?.cancel().catch(() => {});
  }
}

/** @param {Line} line The end of a GitLab section is a line with nothing to see. */
export function isShown({ text }) {
  return !text.startsWith("::progress ") && text !== `${ESCAPE}[0K`;
}

/**
 * Colours are kept, and every other control sequence is dropped.
 * @param {string} text
 */
function spans(text) {
  let colour = 0;
  return text.split(ESCAPE).map((part, index) => {
    const [sequence = "", codes = "", verb] = (index && SEQUENCE.exec(part)) || [];
    const isExtended = /(^|;)[34]8;/.test(codes);
    for (const code of verb !== "m" ? [] : isExtended ? [0] : codes.split(";").map(Number)) {
      if (code === 0 || code === 39) colour = 0;
      else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = code % 10;
    }
    return { colour, text: part.slice(sequence.length) };
  });
}

/** @param {Line} line */
export function plain({ text }) {
  return text.includes(ESCAPE)
    ? spans(text)
        .map((it) => it.text)
        .join("")
    : text;
}

/** @param {Line} line */
export function coloured({ text }) {
  return spans(text).map(({ colour, text }) =>
    colour ? html`<span class="c${colour}">${text}</span>` : text,
  );
}
