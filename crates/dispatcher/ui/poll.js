// Keeps what a view shows fresh, and knows when it has not been able to.

import { useEffect, useState } from "preact/hooks";
import { Refusal, session, Unauthorized } from "./api.js";

const INTERVAL_MS = 1500;
/** With no answer after this long, the page says that it is not live. */
const LATE_MS = 5000;
/** After this long, the connection is taken for dead. */
const PATIENCE_MS = 60_000;

/** @type {Map<object, Date>} Each poll that is late, with when it was last answered. */
export const late = new Map();

/**
 * @param {object} poll
 * @param {Date | null} answered
 */
function setLate(poll, answered) {
  if (answered ? late.set(poll, answered) : late.delete(poll)) dispatchEvent(new Event("late"));
}

/** @param {number} ms */
export function pause(ms) {
  return new Promise((wake) => setTimeout(wake, ms));
}

/**
 * Calls `load` again and again while the tab can be seen. When `keys` change, the last value stands
 * until there is a new one.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @param {unknown[]} keys
 * @param {(value: T) => boolean} [isFinal]
 * @returns {{value?: T, refusal?: Refusal}}
 */
export function usePoll(load, keys, isFinal) {
  const [state, setState] = useState({});
  useEffect(() => {
    const poll = new AbortController();
    (async () => {
      for (let answered = new Date(), isDone = false; !isDone && !poll.signal.aborted; ) {
        const timer = setTimeout(() => poll.signal.aborted || setLate(poll, answered), LATE_MS);
        try {
          const value = await load(
            AbortSignal.any([poll.signal, AbortSignal.timeout(PATIENCE_MS)]),
          );
          if (poll.signal.aborted) return;
          [answered, isDone] = [new Date(), !!isFinal?.(value)];
          setState({ value });
          setLate(poll, null);
        } catch (refusal) {
          if (poll.signal.aborted) return;
          isDone = refusal instanceof Refusal;
          if (isDone) setState({ refusal });
          setLate(poll, isDone ? null : answered);
          if (refusal instanceof Unauthorized && session.token) dispatchEvent(new Event("lapsed"));
        } finally {
          clearTimeout(timer);
        }
        do await pause(INTERVAL_MS);
        while (document.hidden && !poll.signal.aborted);
      }
    })();
    return () => {
      poll.abort();
      setLate(poll, null);
    };
  }, keys);
  return state;
}

/**
 * Renders again at each of the window's events of this type, and gives how many there have been.
 * @param {string} type
 */
export function useEvents(type) {
  const [count, setCount] = useState(0);
  useEffect(() => {
    const note = () => setCount((it) => it + 1);
    addEventListener(type, note);
    return () => removeEventListener(type, note);
  }, []);
  return count;
}
