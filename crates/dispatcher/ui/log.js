// The end of a job's log, as a terminal would have left it.

import { get } from "./api.js";
import { h } from "./dom.js";

const MOST_BYTES = 256 * 1024;
const MOST_LINES = 3000;
const LONGEST_LINE = 10_000;
const ESCAPE = "\x1b";
/** The dispatcher's note, which stands for bytes that count towards offsets. */
const GAP = /\nstoker: (\d+) bytes are (?:lost|left out) here, .*\n/g;
/** What follows an escape: a control sequence, or a title or a link. */
const SEQUENCE = /^(?:\[([\d;?]*)([A-Za-z])|\][^\p{Cc}]*\p{Cc}?|\\)?/u;

/**
 * What the last redrawing of a line has left of it.
 * @param {string} line
 */
function lastFrame(line) {
  const frames = line.replaceAll(/[\b]+/g, "\r").split("\r");
  return frames.findLast((frame) => frame !== "") ?? "";
}

/**
 * Colours are kept, and every other control sequence is dropped.
 * @param {string} line
 */
function render(line) {
  const [first = "", ...rest] = line.slice(0, LONGEST_LINE).split(ESCAPE);
  let colour = 0;
  const spans = rest.map((part) => {
    const [sequence = "", codes = "", verb] = SEQUENCE.exec(part) ?? [];
    const isExtended = /(^|;)[34]8;/.test(codes);
    for (const code of verb !== "m" ? [] : isExtended ? [0] : codes.split(";").map(Number)) {
      if (code === 0 || code === 39) colour = 0;
      else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = code % 10;
    }
    const text = part.slice(sequence.length);
    return text && h(`span.c${colour}`, text);
  });
  return h("div", first, ...spans);
}

/** @param {string} path The job's. */
export function logView(path) {
  const element = h("div.card.log");
  element.tabIndex = 0;
  const decoder = new TextDecoder();
  let offset = 0;
  let unfinished = "";
  /** @type {HTMLElement | undefined} */
  let draft;

  async function refresh() {
    const response = await get(`${path}/logs?offset=${offset}&last=${MOST_BYTES}`);
    const [bytes, start] = [
      await response.arrayBuffer(),
      Number(response.headers.get("stoker-offset")),
    ];
    if (!bytes.byteLength) return;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    const text = decoder.decode(bytes, { stream: true });
    const lines = (unfinished + text).split("\n");
    draft?.remove();
    if (start > offset) {
      lines.shift();
      element.replaceChildren(h("div.quiet", "… `stoker logs` has what came before"));
    }
    offset = start + bytes.byteLength;
    for (const [note, missing] of text.matchAll(GAP)) offset += Number(missing) - note.length;
    unfinished = (lines.pop() ?? "").slice(-LONGEST_LINE);
    const frames = lines.slice(-MOST_LINES).map(lastFrame);
    // A GitLab section's end is a line with nothing to see.
    const shown = frames.filter(
      (line) => !line.startsWith("::progress ") && line !== `${ESCAPE}[0K`,
    );
    draft = unfinished ? render(lastFrame(unfinished)) : undefined;
    element.append(...shown.map(render), ...(draft ? [draft] : []));
    while (element.childElementCount > MOST_LINES) element.firstElementChild?.remove();
    if (isAtEnd) element.scrollTop = element.scrollHeight;
  }
  return { element, refresh };
}
